"""Operations with torch's semantics, where Triton or its interpreter differs or lacks them."""

import triton
import triton.language as tl
from triton.language.extra import libdevice

# The interpreter has no libdevice, truncates to bfloat16, and multiplies it as if it were integers.
INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)


@triton.jit
def to_bfloat16(x: tl.tensor) -> tl.tensor:
    x = tl.cast(x, tl.float32)
    if INTERPRETED:
        bits = x.to(tl.uint32, bitcast=True)
        nearest = tl.where(x == x, (bits + 0x7FFF + (bits >> 16 & 1)) >> 16, 0x7FC0)
        return nearest.to(tl.uint16).to(tl.bfloat16, bitcast=True)
    else:
        return x.to(tl.bfloat16)


@triton.jit
def encode_float8(x: tl.tensor, mantissa_bits: tl.constexpr, max_code: tl.constexpr) -> tl.tensor:
    """Return the uint8 code of `x`, rounded to nearest even and saturated at `max_code`."""
    x = tl.cast(x, tl.float32)
    bias: tl.constexpr = (1 << 6 - mantissa_bits) - 1
    dropped_bits: tl.constexpr = 23 - mantissa_bits
    bits = tl.abs(x).to(tl.int32, bitcast=True)
    rounded = bits + ((1 << dropped_bits - 1) - 1) + (bits >> dropped_bits & 1)
    code = (rounded >> dropped_bits) - (127 - bias << mantissa_bits)
    # Adding this power of two leaves a subnormal result's code in the lowest bits.
    subnormal = (tl.abs(x) + 2.0 ** (dropped_bits + 1 - bias)).to(tl.int32, bitcast=True) & 0xFF
    code = tl.where(tl.abs(x) < 2.0 ** (1 - bias), subnormal, code)
    code = tl.where(x == x, tl.minimum(code, max_code), 0x7F)
    sign = x.to(tl.int32, bitcast=True) >> 24 & 0x80
    return (code | sign).to(tl.uint8)


@triton.jit
def encode_float8_e4m3(x: tl.tensor) -> tl.tensor:
    return encode_float8(x, 3, 0x7E)


@triton.jit
def decode_float8_e4m3(code: tl.tensor) -> tl.tensor:
    """Return the float16 value of the uint8 `code`."""
    code = code.to(tl.uint16)
    scaled = ((code & 0x80) << 8 | (code & 0x7F) << 7).to(tl.float16, bitcast=True)
    return tl.where(code & 0x7F == 0x7F, float("nan"), scaled * 256).to(tl.float16)


@triton.jit
def to_float8(x: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Round `x` to the float8 `dtype`, to nearest even, with torch's overflow behaviour.

    A GPU saturates e5m2, where torch overflows to infinity.
    """
    if dtype == tl.float8e5:
        return encode_float8(x, 2, 0x7C).to(dtype, bitcast=True)
    elif INTERPRETED:
        return encode_float8_e4m3(x).to(dtype, bitcast=True)
    else:
        return tl.cast(x, tl.float32).to(dtype)


@triton.jit
def from_float8(x: tl.tensor) -> tl.tensor:
    """Return the float8 `x` in a form that casts correctly.

    The interpreter's own cast gives no NaN or infinity.
    """
    if not INTERPRETED:
        return x
    elif x.dtype == tl.float8e5:
        return (x.to(tl.uint8, bitcast=True).to(tl.uint16) << 8).to(tl.float16, bitcast=True)
    else:
        return decode_float8_e4m3(x.to(tl.uint8, bitcast=True))


@triton.jit
def matmul(lhs: tl.tensor, rhs: tl.tensor, acc: tl.tensor = None) -> tl.tensor:
    """Return `acc + lhs @ rhs`. Three TF32 passes keep the accuracy of float32 operands."""
    if INTERPRETED:  # In float32, NumPy rounds a product and its transpose differently.
        lhs, rhs = (lhs.to(tl.float32).to(tl.float64), rhs.to(tl.float32).to(tl.float64))
        product = tl.dot(lhs, rhs, out_dtype=tl.float64).to(tl.float32)
        return product if acc is None else acc + product
    elif lhs.dtype == tl.float32:
        return tl.dot(lhs, rhs, acc, input_precision="tf32x3")
    else:
        return tl.dot(lhs, rhs, acc)


@triton.jit
def maximum(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.maximum(a, b, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def minimum(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.minimum(a, b, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def amax(x: tl.tensor, axis: tl.constexpr) -> tl.tensor:
    """Return the maximum of `x` along `axis`. Unlike `tl.max`, it propagates NaN."""
    if INTERPRETED:  # The interpreter runs a custom reduction one element at a time.
        return tl.where(tl.sum((x != x).to(tl.int32), axis) > 0, float("nan"), tl.max(x, axis))
    else:
        return tl.reduce(x, axis, maximum)


@triton.jit
def amin(x: tl.tensor, axis: tl.constexpr) -> tl.tensor:
    return -amax(-x, axis)


@triton.jit
def sign(x: tl.tensor) -> tl.tensor:
    return (x > 0).to(x.dtype) - (x < 0).to(x.dtype)


@triton.jit
def truncated_remainder(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """Return the remainder with the sign of `a`. On a GPU, `%` of floats is not exact."""
    modulus = a % b
    if not INTERPRETED and modulus.dtype == tl.float32:
        a, b = tl.broadcast(tl.cast(a, tl.float32), tl.cast(b, tl.float32))
        modulus = libdevice.fmod(a, b)
    return modulus


@triton.jit
def remainder(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """Return the remainder with the sign of `b`."""
    modulus = truncated_remainder(a, b)
    return tl.where((modulus != 0) & ((modulus < 0) != (b < 0)), modulus + b, modulus)


@triton.jit
def floor_divide(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """Return the quotient rounded down. Triton's `//` rounds toward zero."""
    modulus = truncated_remainder(a, b)
    correction = ((modulus != 0) & ((modulus < 0) != (b < 0))).to(modulus.dtype)
    if modulus.dtype == tl.float32:
        quotient = tl.div_rn(a - modulus, tl.cast(b, tl.float32)) - correction
        lower = tl.floor(quotient)
        return tl.where(quotient - lower > 0.5, lower + 1, lower)
    else:
        return a // b - correction


@triton.jit
def tanh(x: tl.tensor) -> tl.tensor:
    if INTERPRETED:
        ratio = 1 - 2 / (tl.exp(2 * x.to(tl.float64)) + 1)
        return tl.where(tl.abs(x) < 1e-4, x, ratio.to(tl.float32))
    else:
        return libdevice.tanh(x)


@triton.jit
def tanh_approx(x: tl.tensor) -> tl.tensor:
    """Return tanh in one instruction, accurate to 11 bits, for a result rounded to bfloat16."""
    if INTERPRETED:
        return tanh(x)
    else:
        return tl.inline_asm_elementwise(
            "tanh.approx.f32 $0, $1;", "=f,f", [x], dtype=tl.float32, is_pure=True, pack=1
        )


@triton.jit
def log1p(x: tl.tensor) -> tl.tensor:
    if INTERPRETED:
        return tl.log(1 + x.to(tl.float64)).to(tl.float32)
    else:
        return libdevice.log1p(x)


@triton.jit
def power(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    x, y = tl.broadcast(tl.cast(x, tl.float32), tl.cast(y, tl.float32))
    if INTERPRETED:
        is_one = (y == 0) | (x == 1) | ((x == -1) & (y == y))
        magnitude = tl.exp(y * tl.log(tl.abs(x).to(tl.float64))).to(tl.float32)
        magnitude = tl.where(is_one, 1, magnitude)
        is_negative = (x.to(tl.int32, bitcast=True) < 0) & (tl.abs(y % 2) == 1)
        is_complex = (x < 0) & (x > -float("inf")) & (tl.floor(y) != y)
        return tl.where(is_complex, float("nan"), tl.where(is_negative, -magnitude, magnitude))
    else:
        return libdevice.pow(x, y)
