"""GPU baselines from torch's libraries: dense attention, grouped matmul and embedding bag."""

from collections.abc import Callable, Iterator
from functools import partial

import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

type Baselines = Iterator[tuple[str, Callable[..., Tensor]]]

_GROUPED_MM = "torch grouped_mm"


def generate_sdpa_baselines(*_: Tensor) -> Baselines:
    """Yield causal attention on `[batch, heads, tokens, head_dim]`, with a scale of 1."""

    def run_attention(backend: SDPBackend, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        with sdpa_kernel(backend):
            return F.scaled_dot_product_attention(q, k, v, is_causal=True, scale=1.0)

    yield "torch flash", partial(run_attention, SDPBackend.FLASH_ATTENTION)
    yield "cuDNN", partial(run_attention, SDPBackend.CUDNN_ATTENTION)


def generate_dense_matmul_baselines(*_: Tensor) -> Baselines:
    yield _GROUPED_MM, lambda x, offsets, weights: F.grouped_mm(x, weights, offs=offsets[1:])


def generate_workload_baselines(kernel_name: str, *_: object) -> Baselines:
    """Yield the library function that computes what the workload `kernel_name` does, if any."""
    if kernel_name == "gmm_kernel":
        yield _GROUPED_MM, lambda x, weights, offsets: F.grouped_mm(x, weights, offs=offsets[1:])
    elif kernel_name == "tgmm":
        yield _GROUPED_MM, lambda x, grad, offsets: F.grouped_mm(x.T, grad, offs=offsets[1:])
    elif kernel_name == "embedding_bag_kernel":
        yield "torch embedding_bag", _sum_bags


def _sum_bags(table: Tensor, indices: Tensor, offsets: Tensor) -> Tensor:
    return F.embedding_bag(indices, table, offsets, mode="sum", include_last_offset=True)
