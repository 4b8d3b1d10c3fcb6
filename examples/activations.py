"""The activations of GDPA and their derivatives, under upstream's names."""

import math
from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

LEAKY_SLOPE = 0.01
TORCH_FUNCTIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "raw": lambda s: s,
    "gelu": F.gelu,
    "fast_gelu": partial(F.gelu, approximate="tanh"),
    "relu": F.relu,
    "leaky_relu": partial(F.leaky_relu, negative_slope=LEAKY_SLOPE),
    "relu_square": lambda s: F.relu(s).square(),
    "silu": F.silu,
    "hardswish": F.hardswish,
}
# Upstream's other names are approximations of these functions.
ALIASES = {
    "gelu_approx": "fast_gelu",
    "fast_gelu_bf16": "fast_gelu",
    "fast_gelu_taylor_approx": "fast_gelu",
    "fast_silu": "silu",
}
ACTIVATIONS = (*TORCH_FUNCTIONS, *ALIASES)


def apply_activation(s: Tensor, activation: str) -> Tensor:
    """In a kernel, apply `activation`, a key of `TORCH_FUNCTIONS`, to each of the scores `s`."""
    if activation == "raw":
        return s
    if activation == "relu":
        return torch.relu(s)
    if activation == "leaky_relu":
        return torch.where(s > 0, s, LEAKY_SLOPE * s)
    if activation == "relu_square":
        return torch.relu(s) * torch.relu(s)
    if activation == "silu":
        return s * torch.sigmoid(s)
    if activation == "hardswish":
        return s * (s * (1 / 6) + 0.5).clamp(0.0, 1.0)
    return F.gelu(s, approximate="tanh" if activation == "fast_gelu" else "none")


def compute_activation_grad(s: Tensor, activation: str) -> Tensor | float:
    """Return the derivative of `apply_activation` at each of the scores `s`."""
    if activation == "raw":
        return 1.0
    if activation == "relu":
        return torch.where(s > 0, 1.0, 0.0)
    if activation == "leaky_relu":
        return torch.where(s > 0, 1.0, LEAKY_SLOPE)
    if activation == "relu_square":
        return 2 * torch.relu(s)
    if activation == "silu":
        sigmoid = torch.sigmoid(s)
        return sigmoid * (1 + s * (1 - sigmoid))
    if activation == "hardswish":
        return torch.where(s <= -3, 0.0, torch.where(s < 3, s * (1 / 3) + 0.5, 1.0))
    if activation == "gelu":
        density = torch.exp(-0.5 * s * s) * (2 * math.pi) ** -0.5
        return 0.5 * (1 + torch.erf(s * 0.5**0.5)) + s * density
    sqrt_2_over_pi = (2 / math.pi) ** 0.5
    tanh = torch.tanh(s * (sqrt_2_over_pi + 0.044715 * sqrt_2_over_pi * (s * s)))
    return (
        0.5
        * (1 + tanh)
        * (1 + s * (1 - tanh) * (sqrt_2_over_pi + 3 * 0.044715 * sqrt_2_over_pi * (s * s)))
    )
