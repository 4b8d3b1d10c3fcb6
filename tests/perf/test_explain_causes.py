"""`hp.explain` names the line and the cause of a slow kernel, and its advice makes it faster."""

import functools

import helion
import helion.language as hl
import jax
import numpy as np
import pytest
import torch
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

import helion_pallas as hp
from helion_pallas.perf import work_budget
from helion_pallas.perf.explanation import tracks


def make_shape(*sizes, dtype="bfloat16"):
    return jax.ShapeDtypeStruct(sizes, dtype)


def get_top_cause(explanation, source_prefix, cause_name):
    """Assert that the report leads with this line and cause, and return the cause."""
    line = explanation.lines[0]
    assert line.location.text.startswith(source_prefix)
    assert line.causes[0].name == cause_name
    share = line.seconds / explanation.estimate.seconds
    title, _, _, first_row, *_ = str(explanation).splitlines()
    assert f"{share:.0%}  test_explain_causes.py:{line.location.line}  {source_prefix}" in first_row
    assert ("the roofline of" in title) == (explanation.floor is not None)
    assert line.causes[0].reason in " ".join(str(explanation).split())
    return line.causes[0]


@helion.kernel
def add_bias(x, buckets, bias_table):
    out = torch.empty_like(x)
    for t in hl.tile(x.size(0)):
        rows, bucket = x[t, :], buckets[t, :]
        bias = bias_table[bucket]
        out[t, :] = rows + bias
    return out


def test_a_lookup_in_a_long_table_is_a_serial_gather():
    x, buckets = make_shape(512, 128, dtype="float32"), np.zeros((512, 128), np.int32)
    with pytest.warns(hp.PerformanceWarning, match="`bias_table`") as warnings:
        explanation = hp.explain(add_bias, x, buckets, make_shape(4096, dtype="float32"))
    assert warnings[0].lineno == explanation.lines[0].location.line
    cause = get_top_cause(explanation, "bias = bias_table[bucket]", "serial gathers or scatters")
    assert "`bias_table`" in cause.reason
    assert f"{512 * 128:,} iterations" in cause.reason
    assert "at most 2,048" in cause.advice
    assert "block_sizes" not in str(explanation)
    advised = hp.explain(add_bias, x, buckets, make_shape(2048, dtype="float32"))
    assert advised.estimate.seconds < explanation.estimate.seconds / 100
    assert advised.floor == explanation.floor


@helion.kernel
def embedding_bag(table, indices, offsets):
    out = table.new_zeros([offsets.size(0) - 1, table.size(1)])
    for b in hl.grid(out.size(0)):
        acc = hl.zeros([table.size(1)], dtype=torch.float32)
        for t in hl.tile(offsets[b], offsets[b + 1]):
            acc = acc + table[indices[t], :].sum(0)
        out[b, :] = acc.to(out.dtype)
    return out


# 16 bags of 32 rows, each in a cache line of its own. With an odd row count, the table cannot be
# viewed as groups of rows, so it is not prefetched.
BAGS = (
    make_shape(2**20 + 1, 128),
    16 * np.arange(512, dtype=np.int32),
    32 * np.arange(17, dtype=np.int32),
)


@pytest.mark.filterwarnings("ignore::helion_pallas.PerformanceWarning")
def test_gathered_rows_wait_for_dma_latency():
    explanation = hp.explain(embedding_bag, *BAGS)
    cause = get_top_cause(explanation, "acc = acc + table[indices[t], :]", "DMA latency")
    assert "512 DMAs of `table`" in cause.reason
    assert "is gathered" in cause.reason
    assert explanation.floor == ((512 + 16) * 128 * 2 + 512 * 4 + 17 * 4, 0)


def test_too_many_iterations_are_extrapolated(monkeypatch):
    exact = hp.explain(embedding_bag, *BAGS)
    monkeypatch.setattr(work_budget, "SIMULATION_WORK_LIMIT", 600_000)
    explanation = hp.explain(embedding_bag, *BAGS)
    assert exact.simulated_fraction == 1
    assert explanation.simulated_fraction < 0.7
    assert "extrapolated" in str(explanation).splitlines()[0]
    assert explanation.estimate.seconds == pytest.approx(exact.estimate.seconds, rel=0.05)
    assert explanation.counts.dmas == pytest.approx(exact.counts.dmas, rel=0.05)
    assert explanation.lines[0].location == exact.lines[0].location
    assert explanation.floor == exact.floor


def test_a_long_timeline_keeps_totals_in_place_of_spans(monkeypatch):
    monkeypatch.setattr(tracks, "MAX_EXACT_SPANS", 10)
    track = tracks.Track("core")
    for i in range(100_000):
        track.add_span("ab"[i % 2], 1 + i * 1e-6, 1 + (i + 1) * 1e-6)
    track.close_window()
    assert len(track.spans) < 500
    assert track.exact_end == track.spans[9].end
    assert sum(x.end - x.start for x in track.spans if x.kind == "a") == pytest.approx(0.05)


@helion.kernel
def matmul(x, y):
    out = x.new_empty([x.size(0), y.size(1)])
    for tm in hl.tile(x.size(0)):
        for tn in hl.tile(y.size(1)):
            acc = hl.zeros([tm, tn], dtype=torch.float32)
            for tk in hl.tile(x.size(1)):
                acc = hl.dot(x[tm, tk], y[tk, tn], acc=acc)
            out[tm, tn] = acc.to(out.dtype)
    return out


@pytest.mark.slow
def test_small_tiles_are_fixed_by_larger_blocks():
    x = make_shape(2048, 2048)
    explanation = hp.explain(matmul, x, x, config=hp.Config(block_sizes=(128, 128)))
    assert explanation.lines[0].location.text.startswith("acc = hl.dot")
    assert any("Raise `block_sizes`" in cause.advice for cause in explanation.lines[0].causes)
    advised = hp.explain(matmul, x, x, config=hp.Config(block_sizes=(1024, 1024)))
    assert advised.estimate.seconds < 0.7 * explanation.estimate.seconds
    assert advised.floor == explanation.floor == (3 * 2048**2 * 2, 2 * 2048**3)


@helion.kernel
def cumulative_sum(x):
    out = torch.empty_like(x)
    for h in hl.grid(x.size(1)):
        for t in hl.tile(x.size(0), block_size=128):
            rows = x[t, h, :]
            out[t, h, :] = rows.cumsum(0)
    return out


@helion.kernel
def cumulative_sum_of_all_heads(x):
    out = torch.empty_like(x)
    for t in hl.tile(x.size(0), block_size=128):
        out[t, :, :] = x[t, :, :].cumsum(0)
    return out


@pytest.mark.slow
def test_a_scalar_head_index_moves_each_row_once():
    x = make_shape(1024, 16, 128)
    one_head, all_heads = (hp.explain(f, x) for f in (cumulative_sum, cumulative_sum_of_all_heads))
    assert one_head.counts.hbm_bytes == all_heads.counts.hbm_bytes == 2 * 2 * x.size
    assert one_head.floor == all_heads.floor


@helion.kernel
def attention(q, k, offsets, window: hl.constexpr, form: hl.constexpr):
    """Compute sliding-window attention in one of several forms.

    In the "bound" form, the key loop ends at the query tile, and an atomic store gives it the
    direct schedule.
    """
    out = torch.zeros_like(q)
    for b, h in hl.grid([offsets.size(0) - 1, q.size(1)]):
        for tq in hl.tile(offsets[b], offsets[b + 1]):
            acc = hl.zeros([tq, q.size(2)])
            for tk in hl.tile(offsets[b], tq.end if form == "bound" else offsets[b + 1]):
                keys = k[tk, h, :]
                s = hl.dot(q[tq, h, :], keys.T, out_dtype=torch.float32)
                distance = tq.index[:, None] - tk.index[None, :]
                if form == "activation":
                    s = torch.erf(torch.erf(torch.erf(s)))
                p = torch.where((distance >= 0) & (distance < window), s, 0.0)
                acc = hl.dot(p.to(k.dtype), keys, acc=acc)
            if form == "bound":
                hl.atomic_add(out, [tq, h, slice(None)], acc.to(out.dtype))
            else:
                out[tq, h, :] = acc.to(out.dtype)
    return out


def explain_attention(length, window, form="mask", dtype="bfloat16", **options):
    x, offsets = make_shape(2 * length, 2, 128, dtype=dtype), np.int32([0, length, 2 * length])
    return hp.explain(attention, x, x, offsets, window, form, config=hp.Config(**options))


def test_the_roofline_is_the_same_for_equivalent_forms_and_schedules():
    pair_count = 2 * 2 * sum(min(row + 1, 70) for row in range(300))
    expected = 3 * 600 * 2 * 128 * 2 + 3 * 4, pair_count * 2 * 2 * 128
    pipelined, direct = (explain_attention(300, 70, form) for form in ("mask", "bound"))
    assert direct.kernels[0].schedule.reason
    assert not pipelined.kernels[0].schedule.reason
    assert pipelined.floor == direct.floor == expected


@pytest.mark.slow
def test_float32_matmuls_are_fixed_by_the_precision():
    explanation = explain_attention(2048, 2048, dtype="float32")
    cause = get_top_cause(explanation, "s = hl.dot", "matmuls")
    assert 'matmul_precision="bfloat16"' in cause.advice
    advised = explain_attention(2048, 2048, dtype="float32", matmul_precision="bfloat16")
    assert advised.estimate.seconds < explanation.estimate.seconds / 2
    assert "matmul_precision" not in str(advised)


@pytest.mark.slow
def test_an_activation_is_vector_work():
    explanation = explain_attention(2048, 2048, "activation")
    assert "`erf`" in get_top_cause(explanation, "s = torch.erf", "vector work").reason


@helion.kernel
def sum_window(q, k, window: int):
    """Each query attends to only the last `window` keys."""
    out = torch.empty_like(q)
    for h in hl.grid(q.size(1)):
        for tq in hl.tile(q.size(0)):
            acc = hl.zeros([tq, q.size(2)])
            for tk in hl.tile(k.size(0)):
                s = hl.dot(q[tq, h, :], k[tk, h, :].T, out_dtype=torch.float32)
                p = torch.where(tk.index[None, :] >= k.size(0) - window, s, 0.0)
                acc = hl.dot(p.to(k.dtype), k[tk, h, :], acc=acc)
            out[tq, h, :] = acc.to(out.dtype)
    return out


@pytest.mark.slow
def test_keys_that_are_always_masked_are_not_compulsory():
    explanation = hp.explain(sum_window, make_shape(8, 2, 128), make_shape(9000, 2, 128), 100)
    assert explanation.floor == ((2 * 8 + 100) * 2 * 128 * 2, 8 * 100 * 2 * 2 * 2 * 128)


@pytest.mark.slow
def test_keys_that_leave_vmem_are_hbm_traffic():
    q, k = make_shape(256, 8, 128), make_shape(8192, 8, 128)
    explain = functools.partial(hp.explain, sum_window, q, k, 8192, target="tpu:v5e")
    sizes = {"block_sizes": (32, 1024), "fetch_sizes": (32, 1024)}
    explanation = explain(config=hp.Config(**sizes, resident_rows=2048))
    (cause,) = (x for x in explanation.lines[0].causes if x.name == "HBM traffic")
    assert "8.00x the 16.00 MiB that are needed" in cause.reason
    assert "`resident_rows`" in cause.advice
    advised = explain(config=hp.Config(**sizes, resident_rows=8192))
    assert advised.estimate.seconds < explanation.estimate.seconds


@helion.kernel
def scale_transposed(x):
    columns = x.transpose(0, 2).contiguous() * 3
    out = torch.empty_like(columns)
    for t in hl.tile(columns.size(0)):
        out[t, :, :] = columns[t, :, :]
    return out


@pytest.mark.slow
def test_host_code_is_xla_time():
    explanation = hp.explain(scale_transposed, make_shape(128, 8, 1 << 14))
    causes = [(x.seconds, line, x) for line in explanation.lines for x in line.causes]
    xla_seconds = sum(seconds for seconds, _, cause in causes if cause.name.startswith("XLA"))
    assert xla_seconds > 0.4 * explanation.estimate.seconds
    assert all(line.location.file == __file__ for _, line, _ in causes)


def repeat_activation(x_ref, out_ref, scratch_ref, semaphore):
    out_ref[...] = jax.lax.fori_loop(0, 1000, lambda _, y: jax.lax.erf(y), out_ref[...])


def repeat_large_matmul(x_ref, out_ref, scratch_ref, semaphore):
    out_ref[...] = jax.lax.fori_loop(0, 1000, lambda _, y: y @ y[:128], out_ref[...])


def repeat_small_reduction(x_ref, out_ref, scratch_ref, semaphore):
    out_ref[:8] = jax.lax.fori_loop(0, 1000, lambda _, y: y - y.max(1)[:, None], out_ref[:8])


def repeat_strided_load(x_ref, out_ref, scratch_ref, semaphore):
    out_ref[:64] = jax.lax.fori_loop(0, 1000, lambda *_: scratch_ref[::32], out_ref[:64])


def repeat_scalar_arithmetic(x_ref, out_ref, scratch_ref, semaphore):
    number = jax.lax.fori_loop(0, 10_000, lambda i, n: (n * 3 + i) ^ (n >> 1), 0)
    out_ref[:8] = out_ref[:8] + number


def copy_single_rows(x_ref, out_ref, scratch_ref, semaphore):
    @pl.loop(0, 2048)
    def _(i):
        pltpu.async_copy(x_ref.at[pl.ds(i, 1)], scratch_ref.at[pl.ds(i, 1)], semaphore)

    pltpu.make_async_copy(x_ref, scratch_ref, semaphore).wait()


def repeat_large_copy(x_ref, out_ref, scratch_ref, semaphore):
    @pl.loop(0, 100)
    def _(_):
        pltpu.make_async_copy(x_ref, scratch_ref, semaphore).start()

    pl.loop(0, 100)(lambda _: pltpu.make_async_copy(x_ref, scratch_ref, semaphore).wait())


def do_nothing(x_ref, out_ref, scratch_ref, semaphore):
    pass


@pytest.mark.parametrize(
    ("kernel", "source_prefix", "cause_name", "reason"),
    [
        (repeat_activation, "out_ref[...] =", "vector work", "`erf`"),
        (repeat_large_matmul, "out_ref[...] =", "matmuls", "[1024, 128] @ [128, 128], run at 25%"),
        (repeat_small_reduction, "out_ref[:8] =", "pipeline latency", "1,000 times"),
        (repeat_strided_load, "out_ref[:64] =", "bank conflicts", "stride"),
        (repeat_scalar_arithmetic, "number =", "scalar work and branches", "10,000 times"),
        (copy_single_rows, "pltpu.async_copy", "DMA issue", "2,048 DMAs of `x_ref`"),
        (repeat_large_copy, "pltpu.make_async_copy", "HBM traffic", "100x the 1.00 MiB"),
        (do_nothing, "return pl.pallas_call", "launches", "fixed time"),
    ],
)
def test_a_pallas_kernel_has_its_own_line_and_cause(kernel, source_prefix, cause_name, reason):
    x, out = make_shape(2048, 128, dtype="float32"), make_shape(1024, 128, dtype="float32")
    options = {
        "in_specs": [pl.BlockSpec(memory_space=pltpu.HBM)],
        "scratch_shapes": [pltpu.VMEM(x.shape, x.dtype), pltpu.SemaphoreType.DMA],
    }

    def run_kernel(x, *, target, config):
        return pl.pallas_call(kernel, out, **options)(x)

    explanation = hp.explain(run_kernel, x)
    assert reason in get_top_cause(explanation, source_prefix, cause_name).reason
    assert explanation.no_floor == f"{kernel.__name__} has no Helion source"
    assert not any(option in str(explanation) for option in ("_sizes", "resident_rows", "hl.tile"))
