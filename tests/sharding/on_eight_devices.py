"""Sharded results and gradients equal those of one device. `test_sharding.py` runs this file."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P
from jax.sharding import AxisType

import helion_pallas as hp
from helion_pallas.examples.hstu_attention import hstu_mha
from helion_pallas.examples.varlen_attention import flash_attn_split_keys, flash_attn_varlen_func
from tests.calls import CALLS, compute_cubic_loss, to_tuple
from tests.docs.test_docs import SNIPPETS
from tests.docs.test_docs import test_snippet_runs_and_checks_its_result as run_snippet
from tests.serving import make_normal

pytestmark = pytest.mark.jax
slow = pytest.mark.slow
HEADS = P(None, "x")


def make_mesh(count, kind=AxisType.Auto):
    return jax.make_mesh((count,), ("x",), (kind,), devices=jax.devices()[:count])


def make_inputs(*shapes):
    return [make_normal(*shape, seed=i).numpy() / 2 for i, shape in enumerate(shapes)]


def run_with_gradients(function, floats):
    def compute_total_loss(*floats):
        results = function(*floats)
        return compute_cubic_loss(
            tuple(jnp.where(jnp.isinf(x), 0, x) for x in to_tuple(results))
        ), results

    return jax.jit(jax.grad(compute_total_loss, range(len(floats)), has_aux=True))(*floats)


def assert_close(actual, expected):
    """Compare two pytrees with the float32 tolerance of `assert_accurate`."""

    def compare_arrays(a, b):
        np.testing.assert_allclose(a, b, rtol=1e-5, atol=2e-5, equal_nan=False)

    jax.tree.map(compare_arrays, actual, expected)


HEAD_PARTITION_SPECS = {
    "gdpa": ([HEADS] * 3, HEADS),
    "varlen": ([HEADS] * 3, (HEADS, P("x"))),
    "hstu": ([HEADS] * 3, HEADS),
    "delta_hstu": ([HEADS] * 3, HEADS),
    "blocked": ([HEADS] * 3, (HEADS, HEADS)),
    "paged": ([*[HEADS] * 3, P(None, None, "x")], (HEADS, P(None, None, "x"))),
    "extend": ([HEADS] * 5, HEADS),
    "dense_mla": ([P(None, None, "x"), P()], (P(None, None, "x"), HEADS)),
    "sparse_mla": ([P(None, None, "x"), P()], (P(None, None, "x"), HEADS)),
}


def shard_over_heads(name, target, mesh, **options):
    call, (in_specs, out_specs) = CALLS[name], HEAD_PARTITION_SPECS[name]
    in_specs = *in_specs, *[P()] * len(call.tables)
    specs = {"mesh": mesh, "in_specs": in_specs, "out_specs": out_specs}
    return jax.shard_map(call.bind_target(target), **specs, **options)


def evaluate_call(function, call):
    floats, tables = [x.numpy() for x in call.make_floats()], [x.numpy() for x in call.tables]
    if call.has_gradients:
        return run_with_gradients(lambda *floats: function(*floats, *tables), floats)
    return jax.jit(function)(*floats, *tables)


@slow
@pytest.mark.parametrize("name", HEAD_PARTITION_SPECS)
def test_over_heads(name):
    call = CALLS[name]
    assert_close(
        evaluate_call(shard_over_heads(name, "xla", make_mesh(2)), call),
        evaluate_call(call.bind_target("xla"), call),
    )


@slow
@pytest.mark.parametrize("target", ["interpret"], indirect=["target"])
@pytest.mark.parametrize("name", ["gdpa", "paged"])
def test_over_heads_in_the_interpreter(name, target):
    call = CALLS[name]
    assert_close(
        evaluate_call(shard_over_heads(name, target, make_mesh(2)), call),
        evaluate_call(call.bind_target("xla"), call),
    )


@pytest.mark.parametrize("check_vma", [True, pytest.param(False, marks=slow)])
@pytest.mark.parametrize("name", [pytest.param("varlen", marks=slow), "paged"])
def test_over_heads_exports_for_a_tpu(name, check_vma):
    call = CALLS[name]
    run_sharded = shard_over_heads(name, "tpu:v6e", make_mesh(2), check_vma=check_vma)
    run = (
        jax.grad(lambda *x: compute_cubic_loss(run_sharded(*x)))
        if call.has_gradients
        else run_sharded
    )
    export = jax.export.export(jax.jit(run), platforms=["tpu"])
    exported = export(*(x.numpy() for x in (*call.make_floats(), *call.tables)))
    assert exported.nr_devices == 2 and "tpu_custom_call" in exported.mlir_module()


@slow
def test_the_gradient_of_a_replicated_argument_is_summed():
    call = CALLS["gdpa"]
    floats, offsets = make_inputs((21, 8, 32), (21, 1, 32), (21, 1, 32)), call.tables[0].numpy()
    run = functools.partial(call.bind_target("xla"), offsets=offsets)
    run_sharded = jax.shard_map(run, mesh=make_mesh(8), in_specs=(HEADS, P(), P()), out_specs=HEADS)
    assert_close(run_with_gradients(run_sharded, floats), run_with_gradients(run, floats))
    assert_close(run_sharded(*floats), run(*floats))  # Without jit too.


def run_sharded_by_sequence(mesh):
    """Return the gradients and results on `mesh`, and those on one device."""
    lengths = np.random.default_rng(0).lognormal(2, 0.7, 40).astype(int)
    offsets, targets = np.r_[0, lengths.cumsum()], lengths // 4
    floats = make_inputs(*[(offsets[-1] + 3, 2, 32)] * 3)
    plan = hp.balance(offsets, devices=mesh.size)
    (shards,) = plan.rows

    def compute_attention(q, k, v, offsets=offsets, targets=targets):
        return hstu_mha(16, 0.5, q, k, v, offsets, num_targets=targets)

    def run_sharded(*floats):
        sharded_inputs = *map(shards.deal, floats), shards.offsets, plan.sequences.deal(targets)
        if mesh.explicit_axes:
            sharded_inputs = jax.reshard(sharded_inputs, P("x"))
        out = jax.shard_map(compute_attention, in_specs=P("x"), out_specs=P("x"))(*sharded_inputs)
        return shards.collect(out, len(floats[0]))

    with jax.set_mesh(mesh):
        actual = run_with_gradients(run_sharded, floats)
    return actual, run_with_gradients(compute_attention, floats)


@pytest.mark.parametrize("kind", [AxisType.Explicit, pytest.param(AxisType.Auto, marks=slow)])
def test_over_sequences(kind):
    assert_close(*run_sharded_by_sequence(make_mesh(8, kind)))


def run_sharded_by_key(mesh, causal):
    """Return the gradients and results with keys split over `mesh`, and those on one device.

    The batch has prefills, a decode, fewer keys than devices or queries, and no keys.
    """
    queries, keys = np.array([1, 41, 53, 54, 57, 63, 65]), np.array([2, 42, 92, 125, 128, 130, 130])
    floats = make_inputs((67, 4, 32), (133, 2, 32), (133, 2, 32))
    shards = hp.split_keys(keys, devices=mesh.size)

    @jax.shard_map(mesh=mesh, in_specs=(P(), P("x"), P("x"), P("x")), out_specs=P())
    def compute_attention(q, k, v, offsets):
        return flash_attn_split_keys(q, k, v, queries, offsets, "x", causal=causal)

    def run_sharded(q, k, v):
        return compute_attention(q, shards.deal(k), shards.deal(v), shards.offsets)

    def run_unsharded(*floats):
        options = {"causal": causal, "return_attn_probs": True}
        return flash_attn_varlen_func(*floats, queries, keys, **options)[:2]

    return run_with_gradients(run_sharded, floats), run_with_gradients(run_unsharded, floats)


@slow
@pytest.mark.parametrize("causal", [False, True])
def test_over_keys(causal):
    assert_close(*run_sharded_by_key(make_mesh(8), causal))


@slow
def test_a_latent_cache_split_by_pages():
    """The second sequence has no key on the second device, for which MLA gives an lse of +inf."""
    run = CALLS["dense_mla"].bind_target("xla")
    q, cache = make_inputs((2, 1, 8, 576), (4, 16, 576))

    @jax.shard_map(mesh=make_mesh(2), in_specs=(P(), P("x"), P("x")), out_specs=P())
    def run_sharded(q, cache, lengths):
        out, lse = run(q, cache, np.array([[0], [1]]), lengths)
        out, lse = hp.merge_by_lse(out, lse.mT, "x")
        return out, lse.mT

    expected = run(q, cache, np.array([[0, 2], [1, 3]]), np.array([19, 3]))
    assert_close(jax.jit(run_sharded)(q, cache, np.array([16, 3, 3, 0])), expected)


@slow
@pytest.mark.parametrize("code", [x for x in SNIPPETS if "shard_map" in x.values[0]])
def test_shard_map_snippets_in_the_docs(code, tmp_path):
    run_snippet(code, tmp_path)
