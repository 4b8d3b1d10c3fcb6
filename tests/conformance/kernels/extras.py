"""Less common constructs. A backend may reject them, but must not give an incorrect result."""

import helion
import helion.language as hl
import torch
from helion._compiler.rng_utils import philox_rand_ref, philox_randint_ref
from helion.autotuner import PowerOfTwoFragment

from tests.conformance.case import case


def _make_matrix_inputs(gen):
    return (gen.make_normal(21, 16),)


@case(
    lambda gen: (gen.make_integers(0, 9, 21),),
    lambda x: (x, torch.full_like(x, 3)),
    "atomics",
)
@helion.kernel
def atomic_exchange(x):
    slots, old_values = torch.full_like(x, 3), torch.empty_like(x)
    for t in hl.tile(x.size(0)):
        old_values[t] = hl.atomic_xchg(slots, [t], x[t])
    return slots, old_values


@case(lambda gen: (gen.make_integers(0, 3, 8),), lambda x: x.where(x != 1, 7), "atomics")
@helion.kernel
def compare_and_swap(x):
    out = x.clone()
    for i in hl.grid(x.size(0)):
        hl.atomic_cas(out, [i], 1, 7)
    return out


@case(lambda gen: (gen.make_normal(21, 2),), lambda x: x.flip(1))
@helion.kernel
def swap_pairs(x):
    out = torch.empty_like(x)
    for t in hl.tile(x.size(0)):
        left, right = hl.split(x[t, :])
        out[t, :] = hl.join(right, left)
    return out


@case(_make_matrix_inputs, lambda x: x + torch.arange(21)[:, None] % 8, "tile attributes")
@helion.kernel
def position_in_the_tile(x):
    out = torch.empty_like(x)
    for t in hl.tile(x.size(0), block_size=8):
        out[t, :] = x[t, :] + (t.index % t.block_size)[:, None]
    return out


@case(_make_matrix_inputs, lambda x: 2 * x)
@helion.kernel
def tunable_block_size(x):
    out = torch.empty_like(x)
    block = hl.register_tunable("rows", PowerOfTwoFragment(8, 32, 16))
    for t in hl.tile(x.size(0), block_size=block):
        out[t, :] = 2 * x[t, :]
    return out


@case(_make_matrix_inputs, lambda x: x + 1)
@helion.kernel
def prefetch_then_load(x):
    out = torch.empty_like(x)
    for t in hl.tile(x.size(0)):
        hl.prefetch(x, [t, slice(None)])
        out[t, :] = x[t, :] + 1
    return out


def _add_reference_noise(x, seed):
    return x + philox_rand_ref(seed, torch.arange(x.numel()).view(x.shape))


@case(lambda gen: (gen.make_normal(21, 16), 7), _add_reference_noise, "random numbers")
@helion.kernel
def add_uniform_noise(x, seed):
    out = torch.empty_like(x)
    for t, u in hl.tile(x.size()):
        out[t, u] = x[t, u] + hl.rand([t, u], seed=seed)
    return out


@case(
    lambda gen: (gen.make_integers(0, 9, 21),),
    lambda x: x + philox_randint_ref(1, torch.arange(len(x)), -4, 1000),
    "random numbers",
)
@helion.kernel
def add_random_integers(x):
    out = torch.empty_like(x)
    for t in hl.tile(x.size(0)):
        out[t] = x[t] + hl.randint([t], -4, 1000, seed=1)
    return out


@case(
    lambda gen: (gen.make_normal(21, 16), gen.make_normal(21, 16).half()),
    lambda x, y: x + y,
    "host code",
)
@helion.kernel
def add_with_promoted_dtype(x, y):
    dtype = torch.promote_types(x.dtype, y.dtype)
    assert torch.can_cast(torch.result_type(y, 1.0), dtype)
    out = torch.empty(x.shape, dtype=dtype, device=x.device)
    for t in hl.tile(x.size(0)):
        out[t, :] = x[t, :] + y[t, :]
    return out


@case(
    lambda gen: (
        gen.make_integers(-99, 99, 2, 21, 16).float(),
        gen.make_integers(-99, 99, 2, 16, 16).float(),
    ),
    lambda x, y: 2 * (x @ y),
    "matmuls",
)
@helion.kernel
def batched_matmul_with_out_dtype(x, y):
    out = torch.empty_like(x)
    for b, t in hl.tile([x.size(0), x.size(1)]):
        lhs, rhs = x[b, t, :].half(), y[b, :, :].half()
        product = torch.bmm(lhs, rhs, torch.float32)
        out[b, t, :] = product + torch.bmm(lhs, rhs, out_dtype=torch.float32)
    return out


@case(_make_matrix_inputs, lambda x: x.sum(0)[None] + 3, "carried state")
@helion.kernel
def accumulate_from_new_zeros(x):
    column_count = hl.specialize(x.size(1))
    out = x.new_empty([1, column_count])
    for b in hl.grid(1):
        total = x.new_zeros(column_count)
        for t in hl.tile(x.size(0)):
            total = total + x[t, :].sum(0)
        out[b, :] = total + x.new_full([column_count], 3.0)
    return out


def _create_bias_epilogue(bias):
    return lambda values, rows: values + bias[rows, :]


@case(
    lambda gen: (gen.make_normal(21, 16), _create_bias_epilogue(gen.make_normal(21, 16))),
    lambda x, epilogue: epilogue(x, slice(None)),
    "callable arguments",
)
@helion.kernel
def add_captured_bias(x, epilogue):
    out = torch.empty_like(x)
    for t in hl.tile(x.size(0)):
        out[t, :] = epilogue(x[t, :], t)
    return out


@case(_make_matrix_inputs, lambda x: 4 * x)
@helion.kernel
def sum_along_tunable_axis(x):
    split_count = hl.register_tunable("split_count", PowerOfTwoFragment(2, 8, 4))
    weights = torch.ones([x.size(0), split_count], dtype=x.dtype, device=x.device)
    out = torch.empty_like(x)
    for t in hl.tile(x.size(0)):
        out[t, :] = x[t, :] * weights[t, :].sum(1, keepdim=True)
    return out


@case(
    lambda gen: (gen.make_normal(21, 2, 16), gen.make_normal(21, 2, 16)),
    lambda x, y: (x.flatten(0, 1).T @ y.flatten(0, 1))[None],
    "matmuls",
)
@helion.kernel
def contract_merged_tile(x, y):
    out = x.new_empty([1, 16, 16])
    for b in hl.grid(1):
        total = hl.zeros([16, 16], dtype=torch.float32)
        for t in hl.tile(x.size(0)):
            total = total + x[t, :, :].reshape(-1, 16).T @ y[t, :, :].reshape(-1, 16)
        out[b, :, :] = total
    return out


@case(lambda gen: (gen.make_normal(21, 16).half(),), lambda x: x + x, "float16")
@helion.kernel
def double_float16(x):
    out = torch.empty_like(x)
    for t in hl.tile(x.size(0)):
        out[t, :] = x[t, :] + x[t, :]
    return out
