"""Every supported operation equals torch on the boundary values of each dtype, and seeded others.

Subnormal numbers are left out: a TPU has none, and XLA flushes them to zero on a CPU.
"""

import math

import helion
import helion.language as hl
import pytest
import torch
import torch.nn.functional as F

import helion_pallas as hp
from helion_pallas.frontend import aten, elementwise
from tests.conftest import on_every_target

# Triton's interpreter computes in NumPy, which warns of each overflow and NaN.
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

FLOATS = [torch.float32, torch.bfloat16, torch.float16]
INTEGERS = [torch.int32, torch.int64, torch.int16, torch.int8, torch.uint8]
FLOAT8 = [torch.float8_e4m3fn, torch.float8_e5m2]


def generate_values(dtype):
    generator = torch.Generator().manual_seed(0)
    if dtype is torch.bool:
        return torch.tensor([False, True])
    if dtype.is_floating_point:
        info = torch.finfo(dtype)
        magnitudes = [0, info.tiny, info.eps, 0.1, 0.5, 1 - info.eps, 1, 1.5, 2, 2.5, 7, 20, 89]
        magnitudes += [470, 1000, 2**13, 1 / info.eps + 1, 2.0**31, info.max, math.inf]
        magnitudes += (torch.randn(6, generator=generator) * 3).exp().tolist()
        return torch.tensor([*magnitudes, *(-float(x) for x in magnitudes), math.nan]).to(dtype)
    info = torch.iinfo(dtype)
    magnitudes = [1, 2, 7, 8, 31, 32, 64, 100, 2**24 + 1, 1_700_000_001, 2**31, 2**32]
    values = [0, info.min, info.min + 1, info.max, *magnitudes, *(-x for x in magnitudes)]
    values += torch.randint(info.min, info.max, [6], generator=generator).tolist()
    return torch.tensor([x for x in values if info.min <= x <= info.max], dtype=dtype)


def make_divisor(a, b):
    """Return `b` without the divisors of `a` that overflow or are undefined in torch."""
    if b.is_floating_point():
        return torch.where((b != 0) & (a.abs().log() - b.abs().log() > 80), 3, b)
    return torch.where((b == 0) | (b + 1 == 0), 3, b)


def call_unary(name):
    function = getattr(torch, name, None) or getattr(F, name)
    return lambda a, b: function(a)


def call_division(function):
    return lambda a, b: function(a, make_divisor(a, b))


def clamp_for_conversion(x):
    """Clamp a float `x` to `[0, 127]`, since an out-of-range conversion to int is undefined."""
    return torch.nan_to_num(x.clamp(0, 127), 0.0) if x.is_floating_point() else x


UNARY = (
    "abs neg sign exp exp2 expm1 log log2 log10 log1p sqrt rsqrt reciprocal erf sigmoid sin cos "
    "tan asin acos atan sinh cosh tanh floor ceil trunc round isnan isinf logical_not bitwise_not "
    "relu silu"
)
BINARY = (
    "add sub rsub mul div minimum maximum clamp_min clamp_max eq ne lt le gt ge atan2 logical_and "
    "logical_or logical_xor bitwise_and bitwise_or bitwise_xor bitwise_left_shift "
    "bitwise_right_shift"
)
# A key is the name of a rule, optionally followed by the name of a variant.
ELEMENTWISE = {
    **{name: call_unary(name) for name in UNARY.split()},
    **{name: getattr(torch, name) for name in BINARY.split()},
    **{x: call_division(getattr(torch, x)) for x in ("floor_divide", "remainder", "fmod")},
    "div trunc": call_division(lambda a, b: torch.div(a, b, rounding_mode="trunc")),
    "div floor": call_division(lambda a, b: torch.div(a, b, rounding_mode="floor")),
    "__and__": lambda a, b: a & b,
    "__or__": lambda a, b: a | b,
    "__xor__": lambda a, b: a ^ b,
    "__lshift__": lambda a, b: a << 3,
    "__rshift__": lambda a, b: a >> 3,
    "pow": lambda a, b: a**b if a.is_floating_point() else a**5,
    "pow root": lambda a, b: a**0.5,
    "pow of two": lambda a, b: 2**a,
    "eq scalar": lambda a, b: a == 0.1,
    "log2 floor": lambda a, b: torch.log2(torch.where(a > 2**13, 1, a).float() // 1).floor(),
    "log10 floor": lambda a, b: torch.log10(torch.where(a > 2**13, 1, a).float() // 1).floor(),
    "clamp": lambda a, b: a.clamp(1, 100),
    "where": lambda a, b: torch.where(a > b, a, b),
    "masked_fill": lambda a, b: a.masked_fill(a > b, 1),
    "_gelu_erf": lambda a, b: F.gelu(a.clamp(-1e4, 1e4)),
    "_gelu_tanh_approx": lambda a, b: F.gelu(a, approximate="tanh"),
    **{f"to {x}": lambda a, b, x=x: a.to(x).float() for x in (*FLOATS, *FLOAT8, torch.bool)},
    **{f"to {x}": lambda a, b, x=x: clamp_for_conversion(a).to(x) for x in INTEGERS},
}
REDUCTIONS = {
    **{
        name: lambda x, name=name: getattr(torch, name)(x, 1, keepdim=True).expand_as(x)
        for name in "sum prod mean amax amin argmax argmin any all logsumexp".split()  # noqa: SIM905
    },
    "max": lambda x: x.max(1, keepdim=True)[0].expand_as(x),
    "min": lambda x: x.min(1, keepdim=True)[0].expand_as(x),
    "cumsum": lambda x: x.cumsum(1),
    "cumprod": lambda x: x.cumprod(1),
    "softmax": lambda x: x.softmax(1),
    "log_softmax": lambda x: x.log_softmax(1),
    "sort": lambda x: x.sort(dim=1, stable=True)[0],
    "sort indices": lambda x: x.sort(dim=1, stable=True)[1],
    "flip": lambda x: x.flip(1),
}


def store_results(operations, a, b, tile, integers, floats):
    for i, operation in enumerate(operations):
        result = operation(a, b)
        out = floats if result.dtype.is_floating_point else integers
        hl.store(out, [i, tile, slice(None)], result)


@helion.kernel
def apply_operations(a, b, operations):
    """Store each operation's result: integers in the first output, and floats in the second."""
    integers = torch.zeros([len(operations), a.size(0), a.size(1)], dtype=torch.int64)
    floats = torch.zeros_like(integers, dtype=torch.float32)
    for t in hl.tile(a.size(0)):
        store_results(operations, a[t, :], b[t, :], t, integers, floats)
    return integers, floats


def widen_float(x):
    return x.double() if x.dtype in (torch.bfloat16, torch.float16) else x


def is_close(actual, expected):
    tolerance = max(2 * torch.finfo(expected.dtype).eps, 1e-5)
    return torch.isclose(actual.double(), expected.double(), tolerance, 1e-6, equal_nan=True)


def find_mismatches(operations, a, b, target):
    """Return a message for each operation whose result on `a` and `b` differs from torch's."""
    expected_results = {}
    for name, operation in operations.items():
        try:
            operation(a.to("meta"), b.to("meta"))  # Helion's tracer applies these stricter checks.
            expected_results[name] = operation(a, b)
        except RuntimeError, TypeError:
            continue
    functions = tuple(operations[name] for name in expected_results)
    integers, floats = hp.compile(apply_operations, target)(a, b, functions)
    mismatches = []
    for i, (name, expected) in enumerate(expected_results.items()):
        if expected.is_floating_point():
            actual = floats[i].to(expected.dtype)
            # In 16 bits, torch rounds between the steps of some operations, and we do not.
            precise = operations[name](*map(widen_float, (a, b))).to(expected.dtype)
            is_equal = is_close(actual, expected) | is_close(actual, precise)
        else:
            actual = integers[i]
            is_equal = actual == expected
        if not is_equal.all():
            rows = torch.stack([x[~is_equal].double() for x in (a, b, expected, actual)], 1)
            mismatches.append(
                f"{name}: {len(rows)} of (a, b, expected, actual): {rows[:3].tolist()}"
            )
    return mismatches


def select_dtypes(quick):
    dtypes = [*FLOATS, *INTEGERS, torch.bool]
    cases = [
        pytest.param(x, id=str(x), marks=[pytest.mark.slow] * (x not in quick)) for x in dtypes
    ]
    return pytest.mark.parametrize("dtype", cases)


@on_every_target
@pytest.mark.slow_on("interpret")
@select_dtypes(quick=[torch.float32, torch.int32, torch.bool])
@pytest.mark.ci_only
def test_elementwise_operations_equal_torch(dtype, target):
    values = generate_values(dtype)
    a, b = (x.contiguous() for x in torch.meshgrid(values, values, indexing="ij"))
    mismatches = find_mismatches(ELEMENTWISE, a, b, target)
    assert not mismatches, "\n".join(mismatches)


@on_every_target
@pytest.mark.slow_on("interpret")
@select_dtypes(quick=[torch.float32])
def test_reductions_equal_torch(dtype, target):
    """Each row is one pair of values, so that no result depends on the order of evaluation."""
    values = generate_values(dtype)
    pairs = torch.cartesian_prod(values, values)
    operations = {name: lambda a, b, f=f: f(a) for name, f in REDUCTIONS.items()}
    mismatches = find_mismatches(operations, pairs, pairs.flip(1), target)
    assert not mismatches, "\n".join(mismatches)


def test_every_elementwise_rule_has_a_case():
    names = {name for name, rule in aten.RULES.items() if rule.__module__ == elementwise.__name__}
    assert names and names <= ELEMENTWISE.keys()
