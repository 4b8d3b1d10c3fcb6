"""The activations of GDPA and HSTU, with constant factors hoisted out of the inner loop."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

# These values are arbitrary, and affect no time or count. A scale of 1 could be optimised away.
QK_SCALE, ALPHA, MAX_SEQ_LEN = 0.125, 0.125, 5000

_LINEAR = math.sqrt(2 / math.pi)
_CUBIC = 0.044715 * _LINEAR


class Activation(NamedTuple):
    """The attention weights are `result_scale * evaluate(score_scale * q @ k.T)[0]`.

    Attributes:
        evaluate: Returns the activation and its derivative, which is None if it is 1. Helion
            eliminates whichever a kernel does not use.
    """

    evaluate: Callable[[Tensor], tuple[Tensor, Tensor | None]]
    score_scale: float
    result_scale: float


def _compute_identity(s: Tensor) -> tuple[Tensor, None]:
    return s, None


def _compute_doubled_gelu(s: Tensor) -> tuple[Tensor, Tensor]:
    """Return `2 * gelu(s)` and its derivative. Helion's backend rejects the tanh `F.gelu`."""
    square = s * s
    t = torch.tanh(s * (_LINEAR + _CUBIC * square))
    gate = 1 + t
    value = s * gate
    return value, gate + value * (1 - t) * (_LINEAR + 3 * _CUBIC * square)


def _compute_silu_of_double(s: Tensor) -> tuple[Tensor, Tensor]:
    """Return `silu(2 * s)` and its derivative, using one tanh, which is cheaper than a sigmoid."""
    t = torch.tanh(s)
    gate = 1 + t
    value = s * gate
    return value, gate + value * (1 - t)


# Kernels take a key of this dict, because Helion converts a NamedTuple argument to a dict.
ACTIVATIONS = {
    "raw": Activation(_compute_identity, 1, QK_SCALE),
    "gelu": Activation(_compute_doubled_gelu, 1, QK_SCALE / 2),
    "silu": Activation(_compute_silu_of_double, ALPHA / 2, 1 / MAX_SEQ_LEN),
}


def compute_weights(activation: str, s: Tensor, mask: Tensor | None) -> Tensor:
    """Return the unscaled attention weights of scores `s`, with 0 where `mask` is false."""
    return _apply_mask(ACTIVATIONS[activation].evaluate(s)[0], mask)


def compute_weights_and_ds(
    activation: str, s: Tensor, dp: Tensor, mask: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Return the weights and the gradient of scores `s`, given the weights' gradient `dp`."""
    p, derivative = ACTIVATIONS[activation].evaluate(s)
    return _apply_mask(p, mask), _apply_mask(dp if derivative is None else dp * derivative, mask)


def get_score_scale(activation: str) -> float:
    return ACTIVATIONS[activation].score_scale


def get_result_scale(activation: str) -> float:
    return ACTIVATIONS[activation].result_scale


def get_gradient_scale(activation: str) -> float:
    """Return the factor to apply to dq and dk accumulated from `compute_weights_and_ds`."""
    return get_score_scale(activation) * get_result_scale(activation)


def _apply_mask(x: Tensor, mask: Tensor | None) -> Tensor:
    return x if mask is None else torch.where(mask, x, 0.0)
