"""A registry of twelve kernels from domains other than attention, with inputs and minimum costs."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from benchmarks.inputs.serving_mixes import compute_offsets, make_abstract_array
from benchmarks.inputs.workloads import dense_kernels, ragged_kernels
from helion_pallas.examples.harness import CostEstimate

SMALL_LENGTHS = [37, 0, 3, 20]
SMALL_ROWS = sum(SMALL_LENGTHS)


class DomainWorkload(NamedTuple):
    """A kernel, its reference, and its arguments at two sizes.

    Floats are `jax.ShapeDtypeStruct`s in both. `min_cost` is that of `realistic_arguments`.
    """

    kernel: Any
    compute_reference: Callable[..., Any]
    small_arguments: Sequence[Any]
    realistic_arguments: Sequence[Any]
    min_cost: CostEstimate

    def make_small_tensors(self) -> list[Any]:
        """Return `small_arguments` as torch tensors, with seeded random float32 values."""
        generator = torch.Generator().manual_seed(0)
        tensors: list[Any] = []
        for argument in self.small_arguments:
            if isinstance(argument, np.ndarray):
                tensors.append(torch.from_numpy(argument))
            elif isinstance(argument, int | float):
                tensors.append(argument)
            else:
                tensors.append(torch.randn(argument.shape, generator=generator))
        return tensors


def draw_integers(low: int, high: int, *shape: int) -> Any:
    return np.random.default_rng(0).integers(low, high, shape, np.int32)


def make_rms_norm_workload() -> DomainWorkload:
    def make_arguments(rows: int, hidden_size: int) -> tuple[Any, ...]:
        x = make_abstract_array(rows, hidden_size)
        return x, x, make_abstract_array(hidden_size), 1e-6

    rows, hidden_size = 8192, 4096
    return DomainWorkload(
        dense_kernels.add_rms_norm,
        dense_kernels.compute_rms_norm_reference,
        make_arguments(SMALL_ROWS, 72),
        make_arguments(rows, hidden_size),
        CostEstimate(2 * (4 * rows + 1) * hidden_size, 0),
    )


def make_rotary_workload() -> DomainWorkload:
    def make_arguments(rows: int, heads: int, head_dim: int) -> tuple[Any, ...]:
        x, table = (
            make_abstract_array(rows, heads, head_dim),
            make_abstract_array(rows, head_dim // 2),
        )
        return x, table, table, draw_integers(0, rows, rows)

    rows, heads, head_dim = 8192, 32, 128
    return DomainWorkload(
        dense_kernels.apply_rotary,
        dense_kernels.compute_rotary_reference,
        make_arguments(SMALL_ROWS, 3, 32),
        make_arguments(rows, heads, head_dim),
        CostEstimate(2 * rows * (2 * heads + 1) * head_dim + 4 * rows, 0),
    )


def make_cross_entropy_workload() -> DomainWorkload:
    def make_arguments(rows: int, vocabulary_size: int) -> tuple[Any, ...]:
        return make_abstract_array(rows, vocabulary_size), draw_integers(0, vocabulary_size, rows)

    rows, vocabulary_size = 2048, 128_256
    return DomainWorkload(
        dense_kernels.cross_entropy,
        dense_kernels.compute_cross_entropy_reference,
        make_arguments(SMALL_ROWS, 150),
        make_arguments(rows, vocabulary_size),
        CostEstimate(rows * (2 * vocabulary_size + 8), 0),
    )


def make_combine_workload() -> DomainWorkload:
    def make_arguments(rows: int, top_k: int, hidden_size: int) -> tuple[Any, ...]:
        permutation = np.random.default_rng(0).permutation(rows * top_k).astype(np.int32)
        expert_rows = make_abstract_array(rows * top_k, hidden_size)
        return expert_rows, permutation.reshape(rows, top_k), make_abstract_array(rows, top_k)

    rows, top_k, hidden_size = 2048, 4, 4096
    return DomainWorkload(
        dense_kernels.combine_experts,
        dense_kernels.compute_combine_reference,
        make_arguments(20, 2, 40),
        make_arguments(rows, top_k, hidden_size),
        CostEstimate(rows * (2 * (top_k + 1) * hidden_size + 6 * top_k), 0),
    )


def make_cluster_workload() -> DomainWorkload:
    rows, clusters, hidden_size = 131_072, 1024, 256
    return DomainWorkload(
        dense_kernels.assign_clusters,
        dense_kernels.compute_cluster_reference,
        (make_abstract_array(SMALL_ROWS, 24), make_abstract_array(37, 24)),
        (make_abstract_array(rows, hidden_size), make_abstract_array(clusters, hidden_size)),
        CostEstimate(
            2 * (rows + clusters) * hidden_size + 8 * rows, 2 * rows * clusters * hidden_size
        ),
    )


def make_quantization_workload() -> DomainWorkload:
    rows, hidden_size, group_size = 8192, 4096, 128
    return DomainWorkload(
        dense_kernels.quantize_groups,
        dense_kernels.compute_quantization_reference,
        (make_abstract_array(SMALL_ROWS, 2 * group_size), group_size),
        (make_abstract_array(rows, hidden_size), group_size),
        CostEstimate(3 * rows * hidden_size + 4 * rows * hidden_size // group_size, 0),
    )


def make_swiglu_workload() -> DomainWorkload:
    def make_arguments(rows: int, hidden_size: int, hidden: int) -> tuple[Any, ...]:
        weight = make_abstract_array(hidden_size, hidden)
        return make_abstract_array(rows, hidden_size), weight, weight

    rows, hidden_size, hidden = 4096, 2048, 8192
    byte_count = 2 * (rows * hidden_size + 2 * hidden_size * hidden + rows * hidden)
    return DomainWorkload(
        dense_kernels.swiglu_projection,
        dense_kernels.compute_swiglu_reference,
        make_arguments(SMALL_ROWS, 24, 40),
        make_arguments(rows, hidden_size, hidden),
        CostEstimate(byte_count, 4 * rows * hidden_size * hidden),
    )


def make_conv_workload() -> DomainWorkload:
    def make_arguments(lengths: Any, hidden_size: int) -> tuple[Any, ...]:
        x, weight = (
            make_abstract_array(int(sum(lengths)), hidden_size),
            make_abstract_array(4, hidden_size),
        )
        return x, weight, make_abstract_array(hidden_size), compute_offsets(lengths)

    lengths, hidden_size = draw_integers(100, 2000, 16), 2048
    return DomainWorkload(
        ragged_kernels.causal_conv1d,
        ragged_kernels.compute_conv_reference,
        make_arguments(SMALL_LENGTHS, 24),
        make_arguments(lengths, hidden_size),
        CostEstimate(2 * (2 * int(lengths.sum()) + 5) * hidden_size, 0),
    )


def make_pooling_workload() -> DomainWorkload:
    def make_arguments(lengths: Any, hidden_size: int) -> tuple[Any, ...]:
        return make_abstract_array(int(sum(lengths)), hidden_size), compute_offsets(lengths)

    lengths, hidden_size = draw_integers(16, 512, 256), 1024
    return DomainWorkload(
        ragged_kernels.pool_sequences,
        ragged_kernels.compute_pooling_reference,
        make_arguments(SMALL_LENGTHS, 40),
        make_arguments(lengths, hidden_size),
        CostEstimate(2 * (int(lengths.sum()) + 2 * len(lengths)) * hidden_size, 0),
    )


def make_max_sim_workload() -> DomainWorkload:
    def make_arguments(lengths: Any, query_length: int, hidden_size: int) -> tuple[Any, ...]:
        documents = make_abstract_array(int(sum(lengths)), hidden_size)
        return make_abstract_array(query_length, hidden_size), documents, compute_offsets(lengths)

    lengths, query_length, hidden_size = draw_integers(40, 300, 1000), 32, 128
    rows = int(lengths.sum())
    return DomainWorkload(
        ragged_kernels.score_max_sim,
        ragged_kernels.compute_max_sim_reference,
        make_arguments(SMALL_LENGTHS, 6, 24),
        make_arguments(lengths, query_length, hidden_size),
        CostEstimate(
            2 * (rows + query_length) * hidden_size, 2 * rows * query_length * hidden_size
        ),
    )


def make_lora_workload() -> DomainWorkload:
    def make_arguments(lengths: Any, hidden_size: int, rank: int) -> tuple[Any, ...]:
        x, count = make_abstract_array(int(sum(lengths)), hidden_size), len(lengths)
        down, up = (
            make_abstract_array(count, hidden_size, rank),
            make_abstract_array(count, rank, hidden_size),
        )
        adapter_ids = np.random.default_rng(0).permutation(count).astype(np.int32)
        return x, x, down, up, adapter_ids, compute_offsets(lengths)

    lengths, hidden_size, rank = draw_integers(16, 512, 32), 4096, 16
    rows = int(lengths.sum())
    return DomainWorkload(
        ragged_kernels.add_lora,
        ragged_kernels.compute_lora_reference,
        make_arguments(SMALL_LENGTHS, 24, 4),
        make_arguments(lengths, hidden_size, rank),
        CostEstimate(
            2 * (3 * rows + 2 * len(lengths) * rank) * hidden_size, 4 * rows * hidden_size * rank
        ),
    )


def make_ranking_workload() -> DomainWorkload:
    """Return a workload that is bound by the vector unit, which the roofline omits."""

    def make_arguments(lengths: Any) -> tuple[Any, ...]:
        rows = int(sum(lengths))
        return make_abstract_array(rows), draw_integers(0, 5, rows), compute_offsets(lengths)

    lengths = draw_integers(20, 1000, 256)
    return DomainWorkload(
        ragged_kernels.pairwise_ranking_loss,
        ragged_kernels.compute_ranking_reference,
        make_arguments(SMALL_LENGTHS),
        make_arguments(lengths),
        CostEstimate(6 * int(lengths.sum()) + 8 * len(lengths), 4 * int((lengths**2).sum())),
    )


WORKLOAD_FACTORIES: dict[str, Callable[[], DomainWorkload]] = {
    "add_rms_norm": make_rms_norm_workload,
    "apply_rotary": make_rotary_workload,
    "cross_entropy": make_cross_entropy_workload,
    "combine_experts": make_combine_workload,
    "assign_clusters": make_cluster_workload,
    "quantize_groups": make_quantization_workload,
    "swiglu_projection": make_swiglu_workload,
    "causal_conv1d": make_conv_workload,
    "pool_sequences": make_pooling_workload,
    "score_max_sim": make_max_sim_workload,
    "add_lora": make_lora_workload,
    "pairwise_ranking_loss": make_ranking_workload,
}
