"""CPU cases of grouped matmul, the delta rule, block-sparse attention and embeddings."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.cpu.cases import Batch, Case
from helion_pallas.examples import block_sparse_attention as sparse
from helion_pallas.examples import embedding_bag, gated_delta_rule, grouped_matmul, jagged_padding


def build_gmm_case(batch: Batch) -> Case:
    in_features = batch.kv_heads * batch.head_dim
    lhs = batch.make_random(sum(batch.kv_lens), in_features)
    rhs = batch.make_random(batch.sequence_count, in_features, 2 * in_features)
    return Case(grouped_matmul.gmm, [grouped_matmul.reference], [lhs, rhs, batch.kv_lens_tensor])


def build_delta_rule_case(batch: Batch) -> Case:
    """Build a delta rule case, whose baseline runs the recurrence token by token."""

    def run_forward(function: Callable[..., Any], *arguments: Any) -> Any:
        return function(*arguments[:5], use_qk_l2norm_in_kernel=True, cu_seqlens=arguments[5])[0]

    shape = 1, sum(batch.q_lens), batch.kv_heads
    qkv = [batch.make_random(*shape, batch.head_dim) for _ in range(3)]
    gates = F.logsigmoid(batch.make_random(*shape) + 3), batch.make_random(*shape).sigmoid()
    return Case(
        partial(run_forward, gated_delta_rule.chunk_gated_delta_rule),
        [partial(run_forward, gated_delta_rule.reference)],
        [*qkv, *gates, batch.q_offsets],
    )


def build_block_sparse_case(batch: Batch) -> Case:
    """Build a block-sparse attention case, whose baseline masks a dense attention."""
    token_count = max(batch.kv_lens)
    block_indices = torch.from_numpy(sparse.select_blocks(token_count, batch.heads, top_k=3))
    arguments = [*batch.make_qkv(token_count), block_indices]
    return Case(sparse.block_sparse_attention, [sparse.reference], arguments)


def build_embedding_bag_case(batch: Batch) -> Case:
    def run_baseline(table: Tensor, indices: Tensor, offsets: Tensor) -> Tensor:
        return F.embedding_bag(indices, table, offsets, mode="sum", include_last_offset=True)

    table = batch.make_random(4 * sum(batch.kv_lens), batch.head_dim)
    indices = torch.randint(len(table), [sum(batch.kv_lens)], dtype=torch.int32)
    return Case(embedding_bag.embedding_bag, [run_baseline], [table, indices, batch.kv_offsets])


def build_to_padded_case(batch: Batch) -> Case:
    max_length = max(batch.kv_lens)
    return Case(
        partial(jagged_padding.jagged_to_padded, max_length=max_length),
        [partial(jagged_padding.compute_padded_reference, max_length=max_length)],
        [batch.make_random(sum(batch.kv_lens), batch.head_dim), batch.kv_offsets],
    )


def build_to_jagged_case(batch: Batch) -> Case:
    token_count = sum(batch.kv_lens)
    padded = batch.make_random(batch.sequence_count, max(batch.kv_lens), batch.head_dim)
    return Case(
        partial(jagged_padding.padded_to_jagged, token_count=token_count),
        [partial(jagged_padding.compute_jagged_reference, token_count=token_count)],
        [padded, batch.kv_offsets],
    )
