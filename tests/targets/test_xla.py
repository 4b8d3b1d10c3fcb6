"""The pure-JAX target: its tiles at the edges of arrays, and the shape of the code it emits."""

import ast
import functools
import re
import subprocess
import sys

import helion
import helion.language as hl
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

import helion_pallas as hp
from helion_pallas.examples import jagged_gdpa as gdpa
from helion_pallas.examples import ragged_paged_attention as rpa
from helion_pallas.examples import varlen_attention as varlen
from helion_pallas.targets.support.tiles import Tile
from helion_pallas.targets.xla.support.access import Slice, load, store
from tests.batches import make_ragged_rows, to_jax
from tests.kernels import ATTENTION

SMALL = hp.Config(block_sizes=(16, 16))


def run_on_xla(kernel, *arguments, config=None):
    """Run on JAX arrays, which are never padded, so that tiles cross the ends of arrays."""
    converted = [to_jax(x) if isinstance(x, torch.Tensor) else x for x in arguments]
    return jax.tree.map(torch.from_dlpack, hp.compile(kernel, "xla", config)(*converted))


@pytest.mark.parametrize("rows", [3, 8, 13])
def test_a_tile_accesses_exactly_its_rows_at_any_offset(rows):
    @jax.jit
    def load_and_store(x, begin, end):
        tile = Tile(begin, end, 0, 8)
        access = x, (tile,), Slice(begin, axis=0), 1
        return load(*access), store(*access, value=-jnp.arange(1.0, 9))

    x = np.arange(2 * rows, dtype=np.float32).reshape(rows, 2)
    for begin in range(rows):
        for end in range(begin + 1, min(begin + 8, rows) + 1):
            loaded, stored = load_and_store(x, begin, end)
            expected = x.copy()
            expected[begin:end, 1] = -np.arange(1, end - begin + 1)
            np.testing.assert_array_equal(loaded[: end - begin], x[begin:end, 1])
            np.testing.assert_array_equal(stored, expected)


@pytest.mark.parametrize("kernel", ATTENTION, ids=lambda kernel: kernel.fn.__name__)
@pytest.mark.one_case
def test_every_form_matches_its_reference_among_poisoned_rows(kernel):
    q, q_offsets = make_ragged_rows([37, 0, 16, 5], 3, 24, pad_before=2, pad_after=1)
    k, kv_offsets = make_ragged_rows([20, 9, 0, 33], 3, 24, seed=1, pad_before=3)
    arguments = q, k, k, q_offsets, kv_offsets, 0.5
    expected = ATTENTION[kernel](*arguments)
    torch.testing.assert_close(run_on_xla(kernel, *arguments, config=SMALL), expected)


def test_default_sizes_cover_every_tile_size_and_keep_a_nan_in_its_sequence():
    lengths = [1024 + 512 + 256 + 128 + 1, 70, 0, 450, 1]
    q, offsets = make_ragged_rows(lengths, 4, 16)
    q[offsets[1] : offsets[2]] = torch.nan
    out = run_on_xla(gdpa.gdpa, q, q, q, offsets, offsets, 0.01, "gelu", 700, False)
    options = {"qk_scale": 0.01, "activation": "gelu", "window_size": 700}
    exact = gdpa.reference(*[q.double()] * 3, offsets, offsets, **options)
    torch.testing.assert_close(out, exact.float(), equal_nan=True)
    assert out.isnan().any(2).any(1).sum() == 70


@helion.kernel
def access_other_layouts(x, scale, mask, offsets):
    """Access tiles on any axis of arrays of any rank, slices, and an output that is a clone."""
    out, total = x.clone(), torch.full_like(scale, -1.0)
    for b in hl.grid(offsets.size(0) - 1):
        for t in hl.tile(offsets[b], offsets[b + 1]):
            count = hl.zeros([t], dtype=torch.float32)
            for u in hl.tile(offsets[b], offsets[b + 1]):
                count = count + torch.where(mask[t, u], scale[u][None, :], 0.0).sum(1)
            out[1, 2:6, t] = x[0, :4, t] * count[None, :]
            total[t] = count
    return out, total


def test_tiles_on_any_axis_and_sliced_accesses():
    torch.manual_seed(0)
    x, scale, mask = torch.randn(2, 7, 45), torch.randn(45), torch.rand(45, 45).tril() > 0.5
    out, total = x.clone(), torch.full_like(scale, -1.0)
    for rows in (slice(2, 39), slice(39, 44)):
        total[rows] = mask[rows, rows].float() @ scale[rows]
        out[1, 2:6, rows] = x[0, :4, rows] * total[rows]
    actual = run_on_xla(
        access_other_layouts, x, scale, mask, torch.tensor([2, 39, 44]).int(), config=SMALL
    )
    torch.testing.assert_close(actual, (out, total))
    with pytest.raises(ValueError, match=r"offsets\[2\] = 44 .* 40 rows of `x` along axis 2"):
        hp.compile(access_other_layouts)(x[..., :40], scale, mask, torch.tensor([2, 39, 44]))


def test_a_kernel_that_depends_on_tile_bounds_keeps_its_block_size():
    @helion.kernel
    def add_tile_bounds(x, offsets):
        out = torch.zeros_like(x)
        for b in hl.grid(offsets.size(0) - 1):
            for t in hl.tile(offsets[b], offsets[b + 1], block_size=128):
                out[t] = x[t] + t.begin * 1000 + t.end
        return out

    out = run_on_xla(add_tile_bounds, torch.zeros(200), torch.tensor([3, 200], dtype=torch.int32))
    assert out.tolist() == [0] * 3 + [3131] * 128 + [131200] * 69


@helion.kernel
def gather_on_two_axes(x, order):
    out = torch.zeros_like(x)
    for t in hl.tile(x.size(0)):
        out[t, :] = x[order[t], order[:4]]
    return out


@helion.kernel
def store_at_dynamic_column(x, order):
    out = torch.zeros_like(x)
    for t in hl.tile(x.size(0)):
        out[t, order[0]] = x[t, 0]
    return out


def test_gathers_and_dynamic_column_stores():
    x, order = torch.arange(32.0).view(8, 4), torch.tensor([2, 0, 3, 1, 7, 7, 5, 4]).int()
    assert torch.equal(run_on_xla(gather_on_two_axes, x, order), x[order][:, order[:4]])
    assert torch.equal(
        run_on_xla(store_at_dynamic_column, x, order), x[:, :1] * (torch.arange(4) == 2)
    )


def test_invalid_traced_offsets_are_clamped():
    q, _ = make_ragged_rows([20], 2, 16)
    run = jax.jit(lambda x, offsets: gdpa.jagged_gdpa(x, x, x, offsets, offsets, target="xla"))
    clamped = torch.tensor([0, 8, 20])
    for invalid_offsets in ([-5, 8, 99], [-(2**31), 8, 2**31 - 1]):
        out = run(to_jax(q), jnp.array(invalid_offsets))
        np.testing.assert_allclose(out, gdpa.reference(q, q, q, clamped, clamped), atol=2e-5)


def test_fully_masked_tiles_are_not_computed():
    """A zero weight on a NaN value makes NaN, in any tile that runs."""
    q, offsets = make_ragged_rows([64], 1, 16)
    v = q.clone()
    v[48:] = torch.nan
    out = run_on_xla(
        varlen.attention, q, q, v, offsets, offsets, None, None, 1.0, None, 0, 0.0, config=SMALL
    )[0]
    assert out[:48].isfinite().all()


def make_causal_call(config, dtype=jnp.float32, rows=200):
    function = functools.partial(
        varlen.flash_attn_varlen_func, causal=True, target="xla", config=config
    )
    x, offsets = jax.ShapeDtypeStruct((rows, 2, 32), dtype), jax.ShapeDtypeStruct((3,), jnp.int32)
    return jax.jit(function), (x, x, x, offsets, offsets)


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
@pytest.mark.ci_only
def test_whole_arrays_are_neither_copied_nor_converted(dtype):
    function, arguments = make_causal_call(hp.Config(block_sizes=(128, 64)), dtype, rows=100_003)
    compiled = function.lower(*arguments).compile()
    full_array_ops = re.findall(r"= \w+\[100003,2,32\]\S* ([\w-]+)\(", compiled.as_text())
    assert "dynamic-update-slice" in full_array_ops
    assert not {"copy", "convert", "transpose", "pad"} & set(full_array_ops)
    assert compiled.memory_analysis().temp_size_in_bytes < 100_003 * 2 * 32


@pytest.mark.slow
def test_a_paged_kernel_does_not_copy_its_output_for_each_tile():
    def compute_attention(*arrays):
        config = hp.Config(block_sizes=(8, 64))
        return rpa.ragged_paged_attention(*arrays, update_kv_cache=False, config=config)[0]

    floats = [(1003, 4, 8), *[(1003, 2, 8)] * 2, rpa.get_kv_cache_shape(9, 16, 2, 8, "float32")]
    shapes = [jax.ShapeDtypeStruct(shape, jnp.float32) for shape in floats]
    shapes += [jax.ShapeDtypeStruct([n], jnp.int32) for n in (5, 20, 6, 3)]
    text = jax.jit(compute_attention).lower(*shapes).compile().as_text()
    full_array_ops = re.findall(r"= f32\[1003,4,8\]\S* ([\w-]+)\(", text)
    assert "scatter" in full_array_ops
    assert "copy" not in full_array_ops


def test_the_smallest_tile_size_depends_on_the_mean_length():
    def get_tile_sizes(rows, sequences):
        q = jax.ShapeDtypeStruct((rows, 2, 16), jnp.float32)
        offsets = jax.ShapeDtypeStruct([sequences + 1], jnp.int32)
        run = hp.compile(gdpa.gdpa, "xla")
        source = run.source(q, q, q, offsets, offsets, 0.5, "raw", None, False)
        sizes = ast.literal_eval(re.search(r"(\(.*\)),\s+tq_body", source)[1])
        return [size for size, _ in sizes]

    assert get_tile_sizes(3000, 10) == [1024, 256, 128, 64]
    assert get_tile_sizes(3000, 1000) == [1024, 16, 8, 4]


@pytest.mark.parametrize("constrain_layout", [False, True])
@pytest.mark.parametrize("force_fusion", [False, True])
def test_tpu_export_uses_the_requested_options(constrain_layout, force_fusion):
    options = {"constrain_layout": constrain_layout, "force_fusion": force_fusion}
    function, arguments = make_causal_call(hp.Config(block_sizes=(64, 64), **options))
    checks = [jax.export.DisabledSafetyCheck.custom_call("LayoutConstraint")]
    module = jax.export.export(function, platforms=["tpu"], disabled_checks=checks)(
        *arguments
    ).mlir_module()
    assert "tpu_custom_call" not in module
    assert ("LayoutConstraint" in module) == constrain_layout
    assert ("MUST_FUSE" in module) == force_fusion
    # A masked and an unmasked body, each with two matmuls. Fusion repeats the first.
    assert module.count("stablehlo.dot_general") == 2 * (2 + force_fusion)


@pytest.mark.slow
def test_the_options_change_no_result():
    q, offsets = make_ragged_rows([40, 7], 2, 16)
    config = hp.Config(block_sizes=(16, 16), constrain_layout=True, force_fusion=True)
    q.requires_grad_()
    out = varlen.flash_attn_varlen_func(q, q, q, offsets, offsets, causal=True, config=config)
    expected = varlen.reference(q, q, q, offsets, offsets, causal=True)
    torch.testing.assert_close(out, expected)
    torch.testing.assert_close(*(torch.autograd.grad(x.square().sum(), q) for x in (out, expected)))
    with pytest.raises(ValueError, match="force_fusion must be True or False"):
        hp.Config(force_fusion=1)


@pytest.mark.slow
def test_auto_gives_a_module_that_needs_only_plain_jax(tmp_path):
    q, offsets = make_ragged_rows([5, 40], 2, 16)
    source = hp.compile(gdpa.gdpa).source(q, q, q, offsets, offsets, 0.5, "gelu", 7, False)
    assert "pallas" not in source.replace("helion_pallas", "")
    (tmp_path / "generated.py").write_text(source)
    np.savez(tmp_path / "inputs", q=q, offsets=offsets)
    script = """
import sys
sys.modules.update(helion_pallas=None, helion=None, torch=None)  # Importing them now fails.
import numpy as np, generated
q, offsets = np.load("inputs.npz").values()
np.save("out", generated.gdpa_forward(q, q, q, offsets, offsets, 0.5))
"""
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
    options = {"qk_scale": 0.5, "activation": "gelu", "window_size": 7}
    expected = gdpa.reference(q, q, q, offsets, offsets, **options)
    np.testing.assert_allclose(np.load(tmp_path / "out.npy"), expected, atol=2e-5)
