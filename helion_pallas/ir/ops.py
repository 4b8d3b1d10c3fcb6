"""Element types, and the elementwise, reduction and atomic operations on them."""

import enum
import math
from dataclasses import dataclass
from typing import Literal

_MULTIBYTE_ITEMSIZES = {
    "int16": 2,
    "float16": 2,
    "bfloat16": 2,
    "int32": 4,
    "float32": 4,
    "int64": 8,
}


class DType(enum.Enum):
    """An element type. Its value is the name that NumPy, JAX and torch share."""

    BOOL = "bool"
    UINT8 = "uint8"
    INT8 = "int8"
    INT16 = "int16"
    INT32 = "int32"
    INT64 = "int64"
    FLOAT8_E4M3 = "float8_e4m3fn"
    FLOAT8_E5M2 = "float8_e5m2"
    FLOAT16 = "float16"
    BFLOAT16 = "bfloat16"
    FLOAT32 = "float32"

    @property
    def is_float(self) -> bool:
        return "float" in self.value

    @property
    def itemsize(self) -> int:
        return _MULTIBYTE_ITEMSIZES.get(self.value, 1)

    @property
    def limits(self) -> tuple[int, int]:
        """The smallest and the largest value of an integer or boolean type."""
        if self in (DType.BOOL, DType.UINT8):
            return 0, 1 if self is DType.BOOL else 255
        magnitude = 2 ** (8 * self.itemsize - 1)
        return -magnitude, magnitude - 1

    @property
    def is_storage_only(self) -> bool:
        """Whether values of this dtype must be cast to a wider one before any operation."""
        return self is DType.INT16 or (self.itemsize == 1 and self is not DType.BOOL)

    @property
    def widened(self) -> DType:
        """The dtype in which arithmetic on this dtype is computed."""
        if self.is_float:
            return DType.FLOAT32
        return self if self in (DType.BOOL, DType.INT64) else DType.INT32


@dataclass(frozen=True)
class Signature:
    """The operand count of an elementwise operation, and the kind that selects its type rule."""

    arity: int
    kind: Literal["arithmetic", "float", "comparison", "select"]


def _map_to_signature(names: str, signature: Signature) -> dict[str, Signature]:
    return dict.fromkeys(names.split(), signature)


# The names and semantics are NumPy's, except `rsqrt`, `erf` and `sigmoid`, which NumPy lacks.
ELEMENTWISE = {
    **_map_to_signature("negative abs sign invert", Signature(1, "arithmetic")),
    **_map_to_signature(
        "add subtract multiply floor_divide remainder minimum maximum "
        "bitwise_and bitwise_or bitwise_xor left_shift right_shift",
        Signature(2, "arithmetic"),
    ),
    **_map_to_signature(
        "exp exp2 log log1p tanh sqrt rsqrt erf sigmoid sin cos floor ceil", Signature(1, "float")
    ),
    **_map_to_signature("divide power", Signature(2, "float")),
    **_map_to_signature(
        "equal not_equal less less_equal greater greater_equal", Signature(2, "comparison")
    ),
    "where": Signature(3, "select"),
}

REDUCTIONS = ("sum", "max", "min")
ATOMICS = ("add", "max", "min", "and", "or", "xor", "xchg", "cas")


def get_identity(reduction: str, dtype: DType) -> int | float:
    """Return the identity element of `reduction` ("sum", "max" or "min") for `dtype`."""
    lowest, highest = (-math.inf, math.inf) if dtype.is_float else dtype.limits
    return {"sum": 0, "max": lowest, "min": highest}[reduction]
