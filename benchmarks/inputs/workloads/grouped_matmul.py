"""The grouped matmul of a mixture-of-experts layer (gmm), and its weight gradient (tgmm)."""

import itertools
from typing import Any

import helion
import helion.language as hl
import numpy as np
import torch
from torch import Tensor

from benchmarks.inputs.serving_mixes import make_abstract_array
from helion_pallas.examples import grouped_matmul as example
from helion_pallas.examples.harness import CostEstimate

TOKEN_COUNT, IN_FEATURES, OUT_FEATURES = 16_384, 4096, 14_336
# Maps the name of a case to its kernel's name and its expert count.
CASES = {f"{name}, {n} experts": (name, n) for name in ("gmm", "tgmm") for n in (8, 128)}


@helion.kernel
def tgmm(x: Tensor, grad_out: Tensor, offsets: Tensor) -> Tensor:
    grad_weights = x.new_zeros([offsets.size(0) - 1, x.size(1), grad_out.size(1)])
    for e in hl.grid(offsets.size(0) - 1):
        for tk, tn in hl.tile([x.size(1), grad_out.size(1)]):
            acc = hl.zeros([tk, tn], dtype=torch.float32)
            for tm in hl.tile(offsets[e], offsets[e + 1]):
                acc = hl.dot(x[tm, tk].T, grad_out[tm, tn], acc=acc)
            grad_weights[e, tk, tn] = acc.to(grad_weights.dtype)
    return grad_weights


KERNELS = {"gmm": example.gmm_kernel, "tgmm": tgmm}


def compute_gmm_reference(x: Tensor, weights: Tensor, offsets: Tensor) -> Tensor:
    return example.reference(x, weights, offsets.diff())


def compute_tgmm_reference(x: Tensor, grad_out: Tensor, offsets: Tensor) -> Tensor:
    bounds = itertools.pairwise(offsets.tolist())
    return torch.stack([x[begin:end].T @ grad_out[begin:end] for begin, end in bounds])


def make_arguments(case: str) -> tuple[Any, Any, np.ndarray]:
    """Return the two abstract operands of `case`, and the group sizes of a uniform routing."""
    name, expert_count = CASES[case]
    rng = np.random.default_rng(0)
    group_sizes = rng.multinomial(TOKEN_COUNT, np.full(expert_count, 1 / expert_count))
    x = make_abstract_array(TOKEN_COUNT, IN_FEATURES)
    leading_dims = (expert_count, IN_FEATURES) if name == "gmm" else (TOKEN_COUNT,)
    return x, make_abstract_array(*leading_dims, OUT_FEATURES), group_sizes.astype(np.int32)


def compute_min_cost(case: str) -> CostEstimate:
    """Return the cost of accessing the input rows, the output rows and the weights once each."""
    weight_count = CASES[case][1] * IN_FEATURES * OUT_FEATURES
    element_count = TOKEN_COUNT * (IN_FEATURES + OUT_FEATURES) + weight_count
    return CostEstimate(2 * element_count, 2 * TOKEN_COUNT * IN_FEATURES * OUT_FEATURES)
