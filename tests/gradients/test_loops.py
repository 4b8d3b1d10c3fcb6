"""The gradients of softmax loops, scans, gathers and updates, and their launches."""

import functools
import math

import helion
import helion.language as hl
import jax
import jax.numpy as jnp
import pytest
import torch

import helion_pallas as hp
from helion_pallas.ir.graph import find_nodes
from helion_pallas.ir.host import DirectLaunch, Launch
from helion_pallas.ir.nodes import BlockSparsity, Dot
from helion_pallas.runtime.executable import JaxExecutable
from helion_pallas.transforms.autodiff import Differentiation, TargetOptions
from tests.batches import assert_accurate
from tests.conformance import plain_helion
from tests.conformance.inputs import PATTERNS, SEQUENCE_COUNT, InputGenerator
from tests.gradients import kernels
from tests.gradients.checks import assert_gradients_match, compute_gradients

CONFIG = hp.Config(block_sizes=(16, 16))


def make_attention_inputs(gen, dtype=torch.float32):
    rows = (gen.make_rows(heads, 16, dtype=dtype) for heads in (4, 2, 2))
    return *rows, gen.offsets, 0.5


def make_scan_inputs(gen):
    log_decay = -8 * gen.make_rows(2).abs()  # Above the diagonal, `exp` then overflows.
    state = gen.make_normal(SEQUENCE_COUNT, 2, 16, 16)
    return *(gen.make_rows(2, 16) for _ in range(3)), log_decay, state, gen.offsets


def make_bias_inputs(gen):
    timestamps = gen.make_integers(0, 3, gen.tokens).cumsum(0).int()
    return *(gen.make_rows(2, 16) for _ in range(3)), gen.make_normal(8), timestamps, gen.offsets


def make_shared_range_inputs(gen):
    begins = gen.offsets[:1].repeat(SEQUENCE_COUNT)
    return gen.make_rows(16), gen.make_normal(16), begins, gen.offsets[1:]


CASES = {
    "softmax_state": (
        kernels.softmax_state,
        kernels.compute_softmax_state,
        lambda gen: (gen.make_rows(16).round(), gen.offsets),
    ),
    "attention": (
        kernels.grouped_attention,
        kernels.compute_grouped_attention,
        make_attention_inputs,
    ),
    "learned_scale": (
        kernels.grouped_attention,
        kernels.compute_grouped_attention,
        lambda gen: (*make_attention_inputs(gen)[:-1], torch.tensor(0.5)),
    ),
    "scan": (kernels.chunked_scan, kernels.compute_chunked_scan, make_scan_inputs),
    "bias_table": (kernels.biased_attention, kernels.compute_biased_attention, make_bias_inputs),
    "shared_ranges": (
        kernels.sum_shared_ranges,
        kernels.compute_shared_range_sums,
        make_shared_range_inputs,
    ),
    "update": (
        kernels.scale_in_place,
        kernels.compute_scaled_in_place,
        lambda gen: (gen.make_rows(16), gen.make_normal(16), gen.offsets),
    ),
    "large_table": (
        kernels.look_up_rows,
        lambda table, ids: table[ids],
        lambda gen: (gen.make_normal(2000, 16), gen.make_integers(0, 5, 21)),
    ),
}
for kernel in (
    kernels.attend_with_normalized_state,
    kernels.attend_to_earlier_sequences,
    kernels.overwrite_and_recur,
):
    CASES[kernel.name] = (
        kernel,
        functools.partial(plain_helion.run_kernel, kernel.fn),
        lambda gen: (*(gen.make_rows(16) for _ in range(3)), gen.offsets),
    )


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_gradients_match_the_reference(name, target):
    kernel, reference, make_inputs = CASES[name]
    for pattern in ("unaligned", "poisoned neighbours"):
        arguments = make_inputs(InputGenerator(PATTERNS[pattern]))
        assert_gradients_match(hp.compile(kernel, target, CONFIG), reference, arguments)


@pytest.mark.slow
def test_bfloat16_attention_has_at_most_twice_the_error_of_plain_torch(target):
    """The largest error of one small batch is mostly its final rounding, so this pools four."""
    function = hp.compile(kernels.grouped_attention, target, CONFIG)
    reference = kernels.compute_grouped_attention
    generators = (InputGenerator(PATTERNS["unaligned"], seed) for seed in range(4))
    batches = [make_attention_inputs(generator, torch.bfloat16) for generator in generators]

    def compute_all(implementation, dtype=None):
        gradients = (compute_gradients(implementation, batch, dtype) for batch in batches)
        return map(torch.cat, zip(*gradients, strict=True))

    results = compute_all(function), compute_all(reference, torch.float64), compute_all(reference)
    for actual, exact, naive in zip(*results, strict=True):
        assert_accurate(actual, exact, naive)


def compile_attention(token_count):
    q, kv = (jax.ShapeDtypeStruct((token_count, heads, 128), jnp.bfloat16) for heads in (8, 2))
    arguments = q, kv, kv, jax.ShapeDtypeStruct((5,), jnp.int32), 0.5
    function = hp.compile(kernels.grouped_attention, "tpu:v6e")
    return function._build_exact(dict(zip(function.parameters, arguments, strict=True)))


def derive_attention(primal, requested=("q", "k", "v"), fuses_loops=False):
    """Return the forward with its residuals, and the backward."""
    options = TargetOptions(is_parallel=False, fuses_loops=fuses_loops)
    differentiation = Differentiation(primal.source_program, requested, options)
    return differentiation.build_forward(), differentiation.build_backward([0], has_residuals=True)


def count_matmuls(program):
    launches = find_nodes(Launch, program.results)
    return sum(len(find_nodes(Dot, launch.kernel.effects)) for launch in launches)


def test_only_the_requested_gradients_are_computed():
    primal = compile_attention(1024)
    assert count_matmuls(derive_attention(primal, ["v"])[1]) == 2
    assert count_matmuls(derive_attention(primal, ["q"])[1]) == 3
    assert count_matmuls(derive_attention(primal)[1]) == 7
    assert count_matmuls(derive_attention(primal, fuses_loops=True)[1]) == 5


def test_the_launches_of_attention_are_pipelined_and_skip_blocks():
    primal = compile_attention(1024)
    for program, launch_count in zip(derive_attention(primal), (1, 2), strict=True):
        executable = JaxExecutable(program, primal.target, primal.config)
        launches = find_nodes(Launch, executable.program.results)
        assert len(launches) == launch_count
        assert not any(isinstance(launch, DirectLaunch) for launch in launches)
        assert all(find_nodes(BlockSparsity, launch.kernel.effects) for launch in launches)


@pytest.mark.slow
def test_the_arrays_of_attention_grow_linearly():
    def count_elements(token_count):
        programs = derive_attention(compile_attention(token_count))
        launches = (x for program in programs for x in find_nodes(Launch, program.results))
        shapes = (buffer.shape for launch in launches for buffer in launch.buffers)
        return sum(math.prod(shape) for shape in shapes if shape not in ((), (5,)))

    assert count_elements(163_840) == 10 * count_elements(16_384)


@helion.kernel
def take_atomic_maximum(x):
    out = x.new_zeros([x.size(1)])
    for t in hl.tile(x.size(0)):
        hl.atomic_max(out, [slice(None)], x[t, :].amax(0))  # rejected
    return out


@helion.kernel
def center_each_tile(x):
    out = torch.empty_like(x)
    for t in hl.tile(x.size(0)):
        out[t, :] = x[t, :] - x[t, :].mean(0)[None, :]  # rejected
    return out


@helion.kernel
def multiply_in_memory(x):
    out = torch.ones_like(x)
    for _ in hl.grid(1):
        for t in hl.tile(x.size(0)):
            for u in hl.tile(x.size(0)):
                out[t, :] = out[t, :] * x[u, :].prod(0)[None, :].detach() * x[t, :]  # rejected
    return out


@pytest.mark.parametrize(
    ("kernel", "message"),
    [
        (center_each_tile, "Pass `block_size`"),
        pytest.param(take_atomic_maximum, "has no derivative", marks=pytest.mark.slow),
        pytest.param(multiply_in_memory, "Keep the running value", marks=pytest.mark.slow),
    ],
)
def test_a_missing_derivative_is_reported_at_its_line_by_the_backward_pass(kernel, message):
    out = hp.compile(kernel, "xla")(torch.rand(8, 8, requires_grad=True))
    with pytest.raises(hp.CompileError, match=message) as error:
        out.sum().backward()
    assert error.value.location.text.endswith("# rejected")
