"""Operations on a tile, several to a kernel, against torch's own."""

import helion
import helion.language as hl
import pytest
import torch
import torch.nn.functional as F

import helion_pallas as hp
from tests.batches import make_ragged_rows


@helion.kernel
def map_rows(x, offsets, function):
    out = torch.zeros_like(x)
    for b in hl.grid(offsets.size(0) - 1):
        for t in hl.tile(offsets[b], offsets[b + 1]):
            out[t, :] = function(x[t, :])
    return out


def convert_to_integers(x):
    return (x * 100).to(torch.int32)


def combine_recurrence(decay, total, next_decay, next_total):
    return decay * next_decay, total * next_decay + next_total


def scan_recurrence(x):
    return hl.associative_scan(combine_recurrence, (x.sigmoid(), x), 1, reverse=True)[1]


def scan_recurrence_in_torch(x):
    totals = [x[:, -1]]
    for column in x.unbind(1)[-2::-1]:
        totals.append(totals[-1] * column.sigmoid() + column)
    return torch.stack(totals[::-1], 1)


def swap_adjacent_columns(x):
    even, odd = hl.split(x.reshape(x.size(0), 24, 2))
    return hl.join(odd, even).reshape(x.size(0), 48)


def apply_group_softmax(x):
    return x.view(x.size(0), 3, 16).softmax(-1).view(x.size(0), 48)


def swap_halves(x):
    first, second = torch.chunk(x.view(x.size(0), 3, 16), 2, dim=-1)
    return torch.cat([second, first], -1).view(x.size(0), 48)


def sort_and_select_top_k(x):
    values, sort_indices = torch.sort((x * 8).floor(), dim=1, descending=True, stable=True)
    top_values, top_indices = torch.topk(x, 4)
    return values + sort_indices + (top_values * top_indices).sum(1)[:, None]


def multiply_integer_matrices(a, b):
    return hl.dot(a, b, out_dtype=torch.int32)


def multiply_int8_matrices(x, matmul):
    rows = convert_to_integers(x * 3).to(torch.int8)
    return matmul(
        rows, (get_column_indices(x) * get_column_indices(x).T - 128).to(torch.int8)
    ).float()


FUNCTIONS = {
    "inverse trigonometry": lambda x: (
        torch.atan2(x, x.flip(1)) + (1 / x).atan() + x.tanh().asin() * x.sin().acos()
    ),
    "halves": swap_halves,
    "sort and top-k": sort_and_select_top_k,
    "int8 matmul": lambda x: multiply_int8_matrices(x, multiply_integer_matrices),
    "logarithms": lambda x: (
        (x * x + 1).log2() + (x * x + 2).log10() + (x * 1e-4).expm1() * 1e4 + (x / 2).tan()
    ),
    "hyperbolic": lambda x: x.sinh() + x.cosh() + x.square() + torch.logaddexp(x, 1 - x),
    "rounding": lambda x: (
        ((x * 8).floor() / 2).round() + (x * 4).trunc() + x.frac() + x.half().float()
    ),
    "truncating": lambda x: (
        torch.div(convert_to_integers(x), -7, rounding_mode="trunc")
        + torch.fmod(convert_to_integers(x), 5)
    ).float(),
    "activations": lambda x: (
        F.softplus(x) + F.leaky_relu(x, 0.1) + F.elu(x) + F.hardswish(x) + F.mish(x)
    ),
    "lerp, addcmul and hardtanh": lambda x: (
        torch.lerp(x, x * x, 0.3) + torch.addcmul(x, x, x, value=2) + F.hardtanh(x, -0.2, 0.1)
    ),
    "special values": lambda x: (
        x.log().isnan() + torch.nan_to_num(x.log(), 1.0) + (1 / x.relu()).isinf() * 2.0
    ),
    "bits": lambda x: (
        (convert_to_integers(x) << 3) ^ (convert_to_integers(x) >> (get_column_indices(x) % 4))
    ).float(),
    "narrow integers": lambda x: (
        convert_to_integers(x).to(torch.int8) * 7 + convert_to_integers(x).short() * 999
    ).float(),
    "statistics": lambda x: (
        x.var(1, keepdim=True) + x.std(1, correction=0)[:, None] + x.logsumexp(1)[:, None] + x
    ),
    "normalising": lambda x: (
        x.softmax(-1) + x.log_softmax(1) + F.layer_norm(x, [48]) + F.normalize(x, dim=1)
    ),
    "any and all": lambda x: x + ((x > 0.6).any(1) + 2 * (x > -0.7).all(1))[:, None],
    "arg-reductions": lambda x: (
        x + (x.argmax(1) + x.floor().argmin(1) + x.max(1)[1] + x.min(1)[0])[:, None]
    ),
    "products": lambda x: (1 + x / 8).prod(1, keepdim=True) + (1 + x / 8).cumprod(1) + x.cumsum(1),
    "flip, roll and gather": lambda x: (
        x.flip(1) + x.roll(-5, 1) + x.gather(1, (convert_to_integers(x) % 48).long())
    ),
    "chunk and cat": lambda x: torch.cat(x.chunk(3, 1)[::-1], 1),
    "groups": apply_group_softmax,
    "pairs": swap_adjacent_columns,
    "recurrence": scan_recurrence,
}
TORCH_REFERENCES = {
    "int8 matmul": lambda x: multiply_int8_matrices(x, lambda a, b: a.int() @ b.int()),
    "pairs": lambda x: x.view(-1, 24, 2).flip(2).view(-1, 48),
    "recurrence": scan_recurrence_in_torch,
}


def get_column_indices(x):
    return torch.arange(48, dtype=torch.int32, device=x.device)[None, :]


@pytest.mark.slow_on("interpret")
@pytest.mark.parametrize("name", FUNCTIONS)
def test_operations(name, target):
    x, offsets = make_ragged_rows((3, 0, 21), 1, 48)
    x, function = x[:, 0], FUNCTIONS[name]
    out = hp.compile(map_rows, target, hp.Config(block_sizes=(16, 16)))(x, offsets, function)
    torch.testing.assert_close(out, TORCH_REFERENCES.get(name, function)(x))
