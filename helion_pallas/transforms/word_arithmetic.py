"""Exact int64 arithmetic on pairs of int32 words, as IR. Constant words are folded."""

import math
import operator
from collections.abc import Callable
from typing import NamedTuple

from helion_pallas.ir import build
from helion_pallas.ir.build import Operand, apply
from helion_pallas.ir.nodes import Const, Value
from helion_pallas.ir.ops import DType

_SIGN_BIT = -(2**31)
# A float32 estimate of a quotient is scaled by this, so that it is never too large. Each estimate
# then gives at least `_BITS_PER_ESTIMATE` bits.
_UNDERESTIMATE = 1 - 2**-19
_BITS_PER_ESTIMATE = 18


def _build_operator(
    op: str, fold: Callable[[int, int], int], identity: int, absorbing: int | None = None
) -> Callable[[Word, Word | int], Word]:
    """Return the method for `op`. `identity` and `absorbing` are values of its right operand."""
    is_commutative = op not in ("subtract", "left_shift", "right_shift")

    def apply_operator(left: Word, right: Word | int) -> Word:
        right = right if isinstance(right, Word) else Word(right)
        if left.constant is not None and right.constant is not None:
            return Word(fold(left.constant, right.constant))
        if is_commutative and left.constant is not None:
            left, right = right, left
        if right.constant == identity:
            return left
        if right.constant is not None and right.constant == absorbing:
            return right
        return Word(apply(op, left.value, right.value))

    return apply_operator


class Word:
    """An int32 value with wrapping operators. `>>` extends the sign."""

    def __init__(self, operand: Operand) -> None:
        self.value = build.cast_value(operand, DType.INT32)
        self.constant = int(self.value.value) if isinstance(self.value, Const) else None

    __add__ = _build_operator("add", operator.add, 0)
    __sub__ = _build_operator("subtract", operator.sub, 0)
    __mul__ = _build_operator("multiply", operator.mul, 1, 0)
    __and__ = _build_operator("bitwise_and", operator.and_, -1, 0)
    __or__ = _build_operator("bitwise_or", operator.or_, 0, -1)
    __xor__ = _build_operator("bitwise_xor", operator.xor, 0)
    __lshift__ = _build_operator("left_shift", operator.lshift, 0)
    __rshift__ = _build_operator("right_shift", operator.rshift, 0)

    def shift_right_logical(self, count: int) -> Word:
        return (self >> count) & ((1 << 32 - count) - 1)

    def compare_with(self, op: str, other: Word | int) -> Value:
        return apply(op, self.value, other.value if isinstance(other, Word) else other)

    def is_below_unsigned(self, other: Word) -> Value:
        return (self ^ _SIGN_BIT).compare_with("less", other ^ _SIGN_BIT)

    def to_float(self) -> Value:
        return build.cast_value(self.value, DType.FLOAT32)


def select_word(condition: Value, true_value: Word, false_value: Word) -> Word:
    if true_value.constant is not None and true_value.constant == false_value.constant:
        return true_value
    return Word(apply("where", condition, true_value.value, false_value.value))


class WordPair(NamedTuple):
    """The int64 value `high * 2**32 + low`, with `low` read as unsigned."""

    low: Word
    high: Word

    @staticmethod
    def from_constant(number: int) -> WordPair:
        return WordPair(Word(number), Word(number >> 32))

    @staticmethod
    def from_word(word: Word) -> WordPair:
        return WordPair(word, word >> 31)

    @property
    def constant(self) -> int | None:
        if self.low.constant is None or self.high.constant is None:
            return None
        return self.high.constant << 32 | self.low.constant & 0xFFFFFFFF


_ZERO, _ONE = WordPair.from_constant(0), WordPair.from_constant(1)


def select_pair(condition: Value, true_value: WordPair, false_value: WordPair) -> WordPair:
    low = select_word(condition, true_value.low, false_value.low)
    high = select_word(condition, true_value.high, false_value.high)
    return WordPair(low, high)


def _compute_borrow(a: Word, b: Word) -> Word:
    """Return 1 where `a` is below `b` as unsigned numbers, and otherwise 0."""
    if b.constant == 0 or a is b:
        return Word(0)
    return select_word(a.is_below_unsigned(b), Word(1), Word(0))


def add_pairs(a: WordPair, b: WordPair) -> WordPair:
    low = a.low + b.low
    return WordPair(low, a.high + b.high + _compute_borrow(low, b.low))


def subtract_pairs(a: WordPair, b: WordPair) -> WordPair:
    return WordPair(a.low - b.low, a.high - b.high - _compute_borrow(a.low, b.low))


def multiply_pairs(a: WordPair, b: WordPair) -> WordPair:
    a_low, b_low = a.low & 0xFFFF, b.low & 0xFFFF
    a_high, b_high = a.low.shift_right_logical(16), b.low.shift_right_logical(16)
    # Neither partial sum exceeds 32 unsigned bits.
    first = a_high * b_low + (a_low * b_low).shift_right_logical(16)
    second = a_low * b_high + (first & 0xFFFF)
    carry = a_high * b_high + first.shift_right_logical(16) + second.shift_right_logical(16)
    return WordPair(a.low * b.low, carry + a.low * b.high + a.high * b.low)


def is_equal(a: WordPair, b: WordPair) -> Value:
    return ((a.low ^ b.low) | (a.high ^ b.high)).compare_with("equal", 0)


def is_less(a: WordPair, b: WordPair) -> Value:
    if b.constant == 0:
        return a.high.compare_with("less", 0)
    is_low_word_less = apply(
        "bitwise_and", a.high.compare_with("equal", b.high), a.low.is_below_unsigned(b.low)
    )
    return apply("bitwise_or", a.high.compare_with("less", b.high), is_low_word_less)


def _flip_sign(a: WordPair) -> WordPair:
    """Return a pair whose signed order is the unsigned order of `a`."""
    return WordPair(a.low, a.high ^ _SIGN_BIT)


def _negate_where(sign_mask: Word, a: WordPair) -> WordPair:
    """Return `-a` where `sign_mask` is -1, and `a` where it is 0."""
    flipped = WordPair(a.low ^ sign_mask, a.high ^ sign_mask)
    return subtract_pairs(flipped, WordPair(sign_mask, sign_mask))


def _compute_magnitude(a: WordPair) -> WordPair:
    if a.constant is not None:
        return WordPair.from_constant(abs(a.constant))
    return _negate_where(a.high >> 31, a)


def _shift_by_constant(a: WordPair, count: int, is_left: bool) -> WordPair:
    if not 0 <= count < 64:  # As in torch, every bit is shifted out.
        return _ZERO if is_left else WordPair(a.high >> 31, a.high >> 31)
    if count == 0:
        return a
    if count >= 32 and is_left:
        return WordPair(Word(0), a.low << count - 32)
    if count >= 32:
        return WordPair(a.high >> count - 32, a.high >> 31)
    if is_left:
        return WordPair(a.low << count, a.high << count | a.low.shift_right_logical(32 - count))
    return WordPair(a.low.shift_right_logical(count) | a.high << 32 - count, a.high >> count)


def shift_pair(a: WordPair, count: WordPair, is_left: bool) -> WordPair:
    if count.constant is not None:
        return _shift_by_constant(a, count.constant, is_left)
    for step in (1, 2, 4, 8, 16, 32):
        is_set = (count.low & step).compare_with("not_equal", 0)
        a = select_pair(is_set, _shift_by_constant(a, step, is_left), a)
    is_valid = (count.high | count.low & ~63).compare_with("equal", 0)
    return select_pair(is_valid, a, _shift_by_constant(a, 64, is_left))


def convert_to_float(a: WordPair) -> Value:
    """Return the float32 value nearest to `a`, with a single rounding."""

    def add_fields(major: Word, minor: Word) -> Value:
        return apply("add", apply("multiply", major.to_float(), 2.0**24), minor.to_float())

    small = add_fields(_shift_by_constant(a, 24, is_left=False).low, a.low & 0xFFFFFF)
    # Of the lowest 16 bits of a large value, rounding depends only on whether any is set.
    sticky_bit = ((a.low & 0xFFFF) + 0xFFFF) >> 16
    middle = _shift_by_constant(a, 16, is_left=False).low & 0xFFFFFF | sticky_bit
    large = apply("multiply", add_fields(a.high >> 8, middle), 2.0**16)
    is_small = (a.high >> 15).compare_with("equal", a.high >> 31)
    return apply("where", is_small, small, large)


def _estimate_unsigned(a: WordPair) -> Operand:
    """Return `a`, read as unsigned, in float32 with a relative error of at most 2**-22."""
    if a.constant is not None:
        return float(a.constant % 2**64)
    total = a.high.shift_right_logical(16).to_float()
    for field in (a.high & 0xFFFF, a.low.shift_right_logical(16), a.low & 0xFFFF):
        total = apply("add", apply("multiply", total, 2.0**16), field.to_float())
    return total


def _truncate_unsigned(magnitude: Value) -> WordPair:
    """Return the integer part of a float32 from 0 to 2**63."""
    high = apply("floor", apply("multiply", magnitude, 2.0**-32))
    low = apply("subtract", magnitude, apply("multiply", high, 2.0**32))

    def convert_unsigned(x: Value) -> Word:
        is_large = apply("greater_equal", x, 2.0**31)
        return Word(apply("where", is_large, apply("subtract", x, 2.0**32), x))

    return WordPair(convert_unsigned(low), convert_unsigned(high))


def convert_from_float(value: Value) -> WordPair:
    sign_mask = select_word(apply("less", value, 0.0), Word(-1), Word(0))
    return _negate_where(sign_mask, _truncate_unsigned(apply("abs", value)))


def _divide_unsigned(dividend: WordPair, divisor: WordPair) -> tuple[WordPair, WordPair]:
    """Return the quotient and remainder of two numbers from 0 to 2**63, by long division."""
    quotient_bits = 64 - abs(divisor.constant or 1).bit_length()
    scale = apply("divide", _UNDERESTIMATE, _estimate_unsigned(divisor))
    quotient, remainder = _ZERO, dividend
    for _ in range(math.ceil(quotient_bits / _BITS_PER_ESTIMATE)):
        digit = _truncate_unsigned(apply("multiply", _estimate_unsigned(remainder), scale))
        quotient = add_pairs(digit, quotient)
        remainder = subtract_pairs(remainder, multiply_pairs(digit, divisor))
    is_reduced = is_less(_flip_sign(remainder), _flip_sign(divisor))
    return (
        select_pair(is_reduced, quotient, add_pairs(quotient, _ONE)),
        select_pair(is_reduced, remainder, subtract_pairs(remainder, divisor)),
    )


def divide_pairs(a: WordPair, b: WordPair) -> tuple[WordPair, WordPair]:
    """Return `a // b` and `a % b`, rounded as in Python."""
    if b.constant is not None and b.constant > 0 and b.constant.bit_count() == 1:
        mask = WordPair.from_constant(b.constant - 1)
        quotient = _shift_by_constant(a, b.constant.bit_length() - 1, is_left=False)
        return quotient, WordPair(a.low & mask.low, a.high & mask.high)
    quotient, remainder = _divide_unsigned(_compute_magnitude(a), _compute_magnitude(b))
    signs_differ = (a.high ^ b.high) >> 31
    quotient = _negate_where(signs_differ, quotient)
    remainder = _negate_where(a.high >> 31, remainder)
    is_floor = (signs_differ & (remainder.low | remainder.high)).compare_with("equal", 0)
    return (
        select_pair(is_floor, quotient, subtract_pairs(quotient, _ONE)),
        select_pair(is_floor, remainder, add_pairs(remainder, b)),
    )


def compute_elementwise(op: str, a: WordPair, b: WordPair = _ZERO) -> WordPair | Value:
    """Return the result of the IR's elementwise `op`. That of a comparison is a boolean value."""
    match op:
        case "add":
            return add_pairs(a, b)
        case "subtract":
            return subtract_pairs(a, b)
        case "multiply":
            return multiply_pairs(a, b)
        case "floor_divide":
            return divide_pairs(a, b)[0]
        case "remainder":
            return divide_pairs(a, b)[1]
        case "negative":
            return subtract_pairs(_ZERO, a)
        case "abs":
            return _compute_magnitude(a)
        case "sign":
            is_zero = is_equal(a, _ZERO)
            return WordPair.from_word(select_word(is_zero, Word(0), a.high >> 31 | 1))
        case "minimum":
            return select_pair(is_less(a, b), a, b)
        case "maximum":
            return select_pair(is_less(a, b), b, a)
        case "invert":
            return WordPair(a.low ^ -1, a.high ^ -1)
        case "bitwise_and":
            return WordPair(a.low & b.low, a.high & b.high)
        case "bitwise_or":
            return WordPair(a.low | b.low, a.high | b.high)
        case "bitwise_xor":
            return WordPair(a.low ^ b.low, a.high ^ b.high)
        case "left_shift" | "right_shift":
            return shift_pair(a, b, is_left=op == "left_shift")
        case "equal":
            return is_equal(a, b)
        case "not_equal":
            return apply("invert", is_equal(a, b))
        case "less":
            return is_less(a, b)
        case "greater":
            return is_less(b, a)
        case "less_equal":
            return apply("invert", is_less(b, a))
        case "greater_equal":
            return apply("invert", is_less(a, b))
    raise AssertionError(f"{op} is not an integer operation")


def sum_pairs(a: WordPair, sum_words: Callable[[Word], Word], max_count: int) -> WordPair:
    """Return a sum or a prefix sum of at most `max_count` terms, using `sum_words` on int32.

    The low word is summed in fields that are narrow enough not to overflow.
    """
    field_bits = max(min(32 - max_count.bit_length(), 16), 1)
    total = WordPair(Word(0), sum_words(a.high))
    for shift in range(0, 32, field_bits):
        field = a.low.shift_right_logical(shift) & (1 << field_bits) - 1
        field_sum = WordPair(sum_words(field), Word(0))
        total = add_pairs(_shift_by_constant(field_sum, shift, is_left=True), total)
    return total


def reduce_extreme(
    a: WordPair, op: str, reduce_words: Callable[[Word], Word], expand: Callable[[Word], Word]
) -> WordPair:
    """Return the `op` ("max" or "min") of `a`. `expand` restores the axis that is reduced."""
    high = reduce_words(a.high)
    neutral = Word(_SIGN_BIT if op == "max" else ~_SIGN_BIT)
    candidates = select_word(a.high.compare_with("equal", expand(high)), a.low ^ _SIGN_BIT, neutral)
    return WordPair(reduce_words(candidates) ^ _SIGN_BIT, high)
