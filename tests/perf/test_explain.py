"""`hp.explain` agrees with the counter, the model and analytically derived rooflines."""

import dataclasses
import functools
import importlib
import itertools
import json
from xml.etree import ElementTree

import helion
import helion.language as hl
import jax
import numpy as np
import pytest
import torch

import helion_pallas as hp
from helion_pallas.examples import harness, jagged_gdpa, ragged_paged_attention
from helion_pallas.examples.blocked_attention import flash_attention_block_masked

LENGTHS = [300, 0, 5, 40]
OFFSETS = harness.make_offsets(LENGTHS).numpy()
UNUSED_ROWS = 7
ROWS = jax.ShapeDtypeStruct((sum(LENGTHS) + UNUSED_ROWS, 2, 128), "bfloat16")
ROW_BYTES = 2 * 128 * 2


@helion.kernel
def banded_attention(q, k, offsets, width: int):
    out = torch.zeros_like(q)
    for b, h in hl.grid([offsets.size(0) - 1, q.size(1)]):
        for tq in hl.tile(offsets[b], offsets[b + 1]):
            queries = q[tq, h, :]
            acc = hl.zeros([tq, q.size(2)], dtype=torch.float32)
            for tk in hl.tile(offsets[b], offsets[b + 1]):
                keys = k[tk, h, :]
                s = hl.dot(queries, keys.T, out_dtype=torch.float32)
                p = torch.where((tq.index[:, None] - tk.index[None, :]).abs() <= width, s, 0.0)
                acc = hl.dot(p.to(k.dtype), keys, acc=acc)
            out[tq, h, :] = acc.to(out.dtype)
    return out


@pytest.fixture(scope="module")
def explanation():
    return hp.explain(banded_attention, ROWS, ROWS, OFFSETS, width=9)


def get_dmas_by_key(kernel):
    return {(x.array, x.way): x for x in kernel.dmas}


def assert_consistent(explanation):
    """Assert that `explanation` matches its counts in DMAs and VMEM, and its estimate in time."""
    dmas, counts = [x for kernel in explanation.kernels for x in kernel.dmas], explanation.counts
    assert sum(x.count for x in dmas) == counts.dmas
    dma_bytes = sum(x.bytes * (1 + (x.way == "copy")) for x in dmas)
    assert dma_bytes == counts.hbm_bytes - counts.outside_bytes
    assert max(sum(kernel.vmem.values()) for kernel in explanation.kernels) == counts.vmem_bytes
    core = explanation.tracks[0].spans
    edges = [
        0,
        *(time for span in core for time in (span.start, span.end)),
        explanation.estimate.seconds,
    ]
    assert edges[::2] == pytest.approx(edges[1::2], abs=1e-10)
    line_seconds = sum(line.seconds for line in explanation.lines)
    assert line_seconds == pytest.approx(explanation.estimate.seconds)
    assert explanation.floor.bytes <= counts.hbm_bytes
    assert explanation.floor.flops <= counts.issued_flops


def test_explanation_matches_count_and_estimate(explanation):
    on_chip = functools.partial(hp.compile(banded_attention, "tpu:v6e"), width=9)
    assert explanation.counts == hp.count(on_chip, ROWS, ROWS, OFFSETS)
    assert explanation.estimate.parts == pytest.approx(
        hp.estimate(on_chip, ROWS, ROWS, OFFSETS).parts
    )
    assert_consistent(explanation)


def test_each_dma_has_its_source_line(explanation):
    dmas, sequence_bytes = get_dmas_by_key(*explanation.kernels), sum(LENGTHS) * ROW_BYTES
    for key, size, text in [
        (("q", "read"), sequence_bytes, "queries = q[tq, h, :]"),
        (("k", "read"), sequence_bytes, "keys = k[tk, h, :]"),
        (("out", "write"), sequence_bytes, "out[tq, h, :] = acc.to(out.dtype)"),
        (("out", "fill"), UNUSED_ROWS * ROW_BYTES, "out[tq, h, :] = acc.to(out.dtype)"),
    ]:
        (line,) = dmas[key].lines
        assert (dmas[key].bytes, line.text) == (size, text)
        assert f"test_explain.py:{line.line}  {text}" in str(explanation)


def test_the_floor_counts_only_sequence_rows_and_unmasked_pairs(explanation):
    pairs = sum(abs(i - j) <= 9 for n in LENGTHS for i, j in itertools.product(range(n), repeat=2))
    assert explanation.floor.flops == 2 * 2 * pairs * 2 * 128
    assert explanation.floor.bytes == (3 * sum(LENGTHS) + UNUSED_ROWS) * ROW_BYTES + OFFSETS.nbytes


def test_the_report_has_every_part_and_says_where_figures_come_from(explanation):
    text = " ".join(str(explanation).split())
    for part in [
        "us, modelled",
        "x the roofline of",
        "The lines that take the most time (modelled)",
        "Work list: one flat pipeline over 4 sequences",
        "Tiles of `tk` that are fully masked are skipped",
        "DMAs (counted)",
        "VMEM (counted)",
        "Waste against the roofline (counted)",
        f"Bound by {explanation.bound} (modelled)",
    ]:
        assert part in text


def test_the_trace_has_every_dma_and_no_overlap(explanation, tmp_path):
    explanation.save_trace(tmp_path / "trace.json")
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    spans = [x for x in events if x["ph"] == "X"]
    assert sum(x["args"].get("bytes", 0) for x in spans) == explanation.counts.hbm_bytes
    for one, other in itertools.pairwise(spans):
        assert one["tid"] != other["tid"] or one["ts"] + one["dur"] <= other["ts"] + 1e-9


def test_the_plot_keeps_a_name_as_text(explanation, tmp_path):
    name = r"<b>$\nothing$ & --></b>"
    dataclasses.replace(explanation, name=name).save_picture(tmp_path / "timeline.svg")
    assert not ElementTree.parse(tmp_path / "timeline.svg").findall(".//{*}b")


def test_the_plot_has_an_mxu_row_and_a_roofline_marker(explanation, tmp_path):
    (mxu,) = (track for track in explanation.tracks if track.name == "MXU")
    busy_seconds = sum(span.end - span.start for span in mxu.spans)
    assert busy_seconds == pytest.approx(explanation.estimate.mxu_seconds)
    explanation.save_picture(tmp_path / "timeline.svg")
    svg = (tmp_path / "timeline.svg").read_text()
    assert "<!-- MXU -->" in svg
    assert f"<!-- roofline, {explanation.roofline_seconds * 1e6:.1f} us -->" in svg


def test_a_file_is_replaced_only_with_overwrite(explanation, tmp_path):
    path = tmp_path / "old.png"
    for save in (explanation.save_picture, explanation.save_trace):
        path.write_text("mine")
        with pytest.raises(FileExistsError):
            save(path)
        assert path.read_text() == "mine"
    explanation.save_picture(path, overwrite=True)
    assert path.read_bytes().startswith(b"\x89PNG")


def test_invalid_offsets_and_targets_are_rejected():
    with pytest.raises(ValueError, match="offsets must not decrease"):
        hp.explain(banded_attention, ROWS, ROWS, OFFSETS[::-1].copy(), width=9)
    with pytest.raises(ValueError, match="only a TPU is modelled"):
        hp.explain(banded_attention, ROWS, ROWS, OFFSETS, 9, target="xla")


def test_a_long_decode_is_paged_and_bound_by_bandwidth(tmp_path, monkeypatch):
    def make_meta_tensors(*shapes):
        return [torch.empty(shape, dtype=torch.bfloat16, device="meta") for shape in shapes]

    monkeypatch.setattr(harness, "make_random_tensors", make_meta_tensors)
    explanation = hp.explain(*ragged_paged_attention.sample([30_000] * 4), target="tpu:v5e")
    assert_consistent(explanation)
    update, attention = explanation.kernels
    assert get_dmas_by_key(update)["cache", "copy"].lines[0].text.startswith("cache[slots, :, :] =")
    assert "`cache` is gathered in pages of 64 rows" in " ".join(attention.schedule.sentences)
    assert explanation.bound == "HBM bandwidth"
    explanation.save_picture(tmp_path / "long.png")


@helion.kernel
def sum_long_sequences(x, offsets, limit: int):
    out = x.new_zeros([offsets.size(0) - 1, x.size(1)])
    for b in hl.grid(offsets.size(0) - 1):
        if offsets[b + 1] - offsets[b] > limit:
            total = hl.zeros([x.size(1)], dtype=torch.float32)
            for t in hl.tile(offsets[b], offsets[b + 1]):
                total = total + x[t, :].sum(0)
            out[b, :] = total
    return out


def test_a_direct_schedule_has_its_reason_and_a_floor_without_untaken_branches():
    x = jax.ShapeDtypeStruct((sum(LENGTHS), 128), "float32")
    explanation = hp.explain(sum_long_sequences, x, OFFSETS, 20)
    assert_consistent(explanation)
    (kernel,) = explanation.kernels
    assert get_dmas_by_key(kernel)["x", "read"].lines[0].text == "total = total + x[t, :].sum(0)"
    assert kernel.schedule.reason.location.text in str(explanation).partition("has the direct")[2]
    assert explanation.floor == ((300 + 40 + len(LENGTHS)) * 128 * 4 + OFFSETS.nbytes, 0)


@helion.kernel
def copy_halved_sequences(x, offsets):
    out = torch.zeros_like(x)
    for b in hl.grid(offsets.size(0) - 1):
        end = offsets[b + 1]
        while end - offsets[b] > 8:
            end = (offsets[b] + end) // 2
        for t in hl.tile(offsets[b], end):
            out[t, :, :] = x[t, :, :]
    return out


def test_a_branch_on_a_float_is_rejected():
    x = jax.ShapeDtypeStruct((sum(LENGTHS), 128), "float32")
    with pytest.raises(ValueError, match="compiles, but cannot be explained"):
        hp.explain(sum_long_sequences, x, OFFSETS, 20.5)


def test_an_unknown_floor_is_none_with_a_reason():
    explanation = hp.explain(copy_halved_sequences, ROWS, OFFSETS)
    assert explanation.floor is None
    assert "The roofline is not known: it depends on what line" in str(explanation)


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [
        "blocked_attention",
        "extend_attention",
        "hstu_attention",
        "jagged_dense_matmul",
        "jagged_gdpa",
        "jagged_layer_norm",
        "jagged_softmax",
        "jagged_sum",
        "mla_decode",
        "mqa_logits",
        "ragged_paged_attention",
        "varlen_attention",
    ],
)
def test_an_example_has_the_floor_that_it_states(name):
    demo = importlib.import_module(f"helion_pallas.examples.{name}").make_demo([70, 900, 2, 333])
    explanation = hp.explain(*demo.kernel_call)
    assert_consistent(explanation)
    assert explanation.floor.flops == demo.min_cost.flops
    # An example's own bound excludes its index operands and its row statistics.
    assert demo.min_cost.bytes <= explanation.floor.bytes <= 1.02 * demo.min_cost.bytes


@pytest.mark.slow
def test_keys_with_no_query_are_not_in_the_floor():
    explanation = hp.explain(*jagged_gdpa.sample([5, 0], [7, 900]))
    assert explanation.floor.bytes // (8 * 128 * 2) == 2 * 5 + 2 * 7


@pytest.mark.slow
def test_the_floor_counts_only_pairs_that_a_mask_array_keeps():
    x = jax.ShapeDtypeStruct((1, 2, 256, 128), "bfloat16")
    mask = np.random.default_rng(0).random((256, 256)) < 0.3
    explanation = hp.explain(flash_attention_block_masked, x, x, x, None, 128, 128, mask)
    assert explanation.floor.flops == 2 * 2 * mask.sum() * 2 * 128


@pytest.mark.slow
def test_a_large_mask_array_has_a_floor_without_the_keys_that_it_hides():
    x = jax.ShapeDtypeStruct((1, 1, 8192, 128), "bfloat16")
    mask = np.tri(8192, dtype=bool)
    mask[:, 8000:] = False
    explanation = hp.explain(flash_attention_block_masked, x, x, x, None, 512, 512, mask)
    assert explanation.floor.flops == 2 * 2 * mask.sum() * 128
    row_statistics_bytes = 2 * 8192 * 4
    assert explanation.floor.bytes == 2 * (8192 + 8000) * 128 * 2 + mask.size + row_statistics_bytes


@helion.kernel
def segment_attention(x, segments):
    out = torch.empty_like(x)
    for b, h in hl.grid([segments.size(0), x.size(1)]):
        for tq in hl.tile(segments.size(1)):
            acc = hl.zeros([tq, x.size(2)], dtype=torch.float32)
            for tk in hl.tile(segments.size(1)):
                keys = x[tk.index + b * segments.size(1), h, :]
                mask = segments[b, tq][:, None] == segments[b, tk][None, :]
                acc = hl.dot(torch.where(mask, 1.0, 0.0).to(x.dtype), keys, acc=acc)
            out[tq.index + b * segments.size(1), h, :] = acc.to(out.dtype)
    return out


@pytest.mark.slow
def test_the_floor_counts_only_pairs_in_one_segment():
    lengths = np.array([9000, 1, 3000, 4383])
    segments = np.repeat(np.int32([3, -1, 0, 7]), lengths)[None]
    x = jax.ShapeDtypeStruct((lengths.sum(), 2, 128), "bfloat16")
    assert (
        hp.explain(segment_attention, x, segments).floor.flops == 2 * (lengths**2).sum() * 2 * 128
    )


@pytest.mark.slow
def test_a_gradient_is_explained_kernel_by_kernel():
    def compute_gradient(x, *, target, config):
        def compute_loss(x):
            out = jagged_gdpa.jagged_gdpa(x, x, x, OFFSETS, OFFSETS, target=target, config=config)
            return out.sum()

        return jax.grad(compute_loss)(x)

    explanation = hp.explain(compute_gradient, ROWS, target="tpu:7x")
    assert [x.name for x in explanation.kernels] == [
        "gdpa_backward_q_kernel",
        "gdpa_backward_kv_kernel",
    ]
    assert explanation.floor.flops == 2 * (2 + 4) * int(np.square(LENGTHS).sum()) * 2 * 128
    assert_consistent(explanation)
