"""Every example function under JAX's transformations."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.calls import (
    CALLS,
    DERIVED_GRADIENTS,
    KERNELS,
    TRAINING,
    compute_cubic_loss,
    parametrize_calls,
    to_tuple,
)
from tests.serving import copy_to_jax

pytestmark = pytest.mark.jax


def stack_trees(*trees):
    return jax.tree.map(lambda *leaves: jnp.stack(leaves), *trees)


def assert_close(actual, expected):
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, 1e-5, 1e-5), actual, expected)


def create_training_step(call, target):
    """Return a function of `(floats, tables)` that returns any gradients and the results."""

    def run_example(floats, tables):
        results = call.bind_target(target)(*floats, *tables)
        return (compute_cubic_loss(results), results) if call.has_gradients else results

    return jax.grad(run_example, has_aux=True) if call.has_gradients else run_example


def run_each_element(run_example, call):
    return stack_trees(
        *(
            run_example(copy_to_jax(call.make_floats(seed)), copy_to_jax(call.tables))
            for seed in (0, 1)
        )
    )


@pytest.mark.slow_on("interpret")
@parametrize_calls(quick=["gdpa"])
@pytest.mark.slow
def test_vmap_and_scan(call, target):
    run_example = create_training_step(call, target)
    expected = run_each_element(run_example, call)
    floats, tables = (
        stack_trees(*copy_to_jax([call.make_floats(0), call.make_floats(1)])),
        copy_to_jax(call.tables),
    )
    assert_close(jax.vmap(run_example, (0, None))(floats, tables), expected)
    if target == "xla":
        assert_close(jax.lax.scan(lambda t, x: (t, run_example(x, t)), tables, floats)[1], expected)


@pytest.mark.slow
def test_the_gradient_of_a_vmap_over_offsets_alone(target):
    run_example = CALLS["delta_hstu"].bind_target(target)
    q, k, v = copy_to_jax(CALLS["delta_hstu"].make_floats())
    offsets = jnp.array([[0, 5, 9, 21], [1, 12, 14, 19]])
    batched_gradient = jax.grad(
        lambda q: compute_cubic_loss(jax.vmap(lambda x: run_example(q, k, v, x))(offsets))
    )(q)
    compute_gradient = jax.grad(
        lambda q, x: compute_cubic_loss(CALLS["delta_hstu"].bind_target("xla")(q, k, v, x))
    )
    assert_close(
        batched_gradient, compute_gradient(q, offsets[0]) + compute_gradient(q, offsets[1])
    )


@parametrize_calls(TRAINING, quick=["gdpa"])
@pytest.mark.slow
def test_checkpointed_layers_in_a_scan(call):
    (q, *layer), tables = copy_to_jax(call.make_floats()), copy_to_jax(call.tables)

    def run_step(q, layer):
        return q + to_tuple(call.bind_target("xla")(q, *layer, *tables))[0] / 4, None

    def run_scanned(q, layers):
        return compute_cubic_loss(jax.lax.scan(jax.checkpoint(run_step), q, layers)[0])

    def run_unrolled(q, layers):
        for i in (0, 1):
            q, _ = run_step(q, [x[i] for x in layers])
        return compute_cubic_loss(q)

    layers = stack_trees(layer, copy_to_jax(call.make_floats(1)[1:]))
    assert_close(*(jax.grad(f, (0, 1))(q, layers) for f in (run_scanned, run_unrolled)))


@pytest.mark.slow
def test_a_cache_is_carried_through_a_scan():
    call = CALLS["slab"]
    (*new, cache), (table, starts) = copy_to_jax(call.make_floats()), copy_to_jax(call.tables)

    def run_step(cache, starts):
        return call.bind_target("xla")(*new, cache, table, starts)[::-1]

    actual = jax.lax.scan(run_step, cache, jnp.stack([starts, starts + 1]))
    cache, first = run_step(cache, starts)
    cache, second = run_step(cache, starts + 1)
    assert_close(actual, (cache, jnp.stack([first, second])))


@parametrize_calls(quick=["gdpa"])
@pytest.mark.ci_only
def test_an_export_runs(call):
    run_example, arrays = (
        create_training_step(call, "xla"),
        copy_to_jax((call.make_floats(), call.tables)),
    )
    pinned_cache = jax.export.DisabledSafetyCheck.custom_call("LayoutConstraint")
    exported = jax.export.export(jax.jit(run_example), disabled_checks=[pinned_cache])(*arrays)
    assert_close(exported.call(*arrays), run_example(*arrays))


@parametrize_calls(KERNELS, quick=["paged"])
def test_every_transformation_at_once_exports_for_a_tpu(call):
    def run_example(floats, tables):
        return jax.vmap(jax.checkpoint(lambda x: call.bind_target("tpu:v6e")(*x, *tables)))(floats)

    total = (
        jax.grad(lambda *x: compute_cubic_loss(run_example(*x)))
        if call.has_gradients
        else run_example
    )
    arrays = stack_trees(*copy_to_jax([call.make_floats()] * 2)), copy_to_jax(call.tables)
    exported = jax.export.export(jax.jit(total), platforms=["tpu"])(*arrays)
    assert "tpu_custom_call" in exported.mlir_module()


def test_symbolic_sizes_are_rejected():
    x = jax.ShapeDtypeStruct(jax.export.symbolic_shape("tokens, 2, 32"), jnp.float32)
    with pytest.raises(ValueError, match=r"`q` has symbolic shape \(tokens, 2, 32\)"):
        jax.export.export(jax.jit(CALLS["gdpa"].bind_target("xla")))(x, x, x, jnp.array([0, 1]))


# Rounding to float8 is a step function at the scale of a finite difference.
@parametrize_calls([x for x in DERIVED_GRADIENTS if x != "fp8_logits"], quick=["softmax"])
def test_derived_gradients_match_central_differences(call):
    def compute_terms(q):
        rest = copy_to_jax([*call.make_floats()[1:], *call.tables])
        out = to_tuple(call.bind_target("xla")(q, *rest))[0]
        return jnp.sin(jnp.where(jnp.isfinite(out), out, 0))

    (q,) = copy_to_jax(call.make_floats()[:1])
    gradient = jax.grad(lambda q: compute_terms(q).sum())(q)
    norm = jnp.linalg.norm(gradient)
    step = 0.01 * gradient / norm
    # The terms are subtracted first, since their sums would cancel.
    slope = (compute_terms(q + step) - compute_terms(q - step)).sum() / 0.02
    np.testing.assert_allclose(norm, slope, rtol=0.02)
