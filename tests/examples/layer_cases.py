"""Small calls of the grouped matmul, delta rule, block-sparse attention and embedding examples."""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F

from helion_pallas.examples import block_sparse_attention as sparse
from helion_pallas.examples import embedding_bag, gated_delta_rule, grouped_matmul, jagged_padding
from helion_pallas.examples.harness import make_offsets
from tests.serving import make_int32, make_normal


class LayerCase(NamedTuple):
    """A case in which `function(*inputs, **compile_options)` must equal `reference(*inputs)`."""

    function: Callable
    reference: Callable
    inputs: list


def bind_case(function, reference, inputs, *rest, **options):
    return LayerCase(
        lambda *x, **compile_options: function(*x, *rest, **options, **compile_options),
        lambda *x: reference(*x, *rest, **options),
        inputs,
    )


def make_gmm_case(is_shard=False):
    """Return a grouped matmul case with 5 groups.

    If `is_shard`, it has only groups 1 to 3, transposed weights, and an output from other shards.
    """
    group_sizes = make_int32([5, 37, 0, 3, 20])
    inputs = [
        make_normal(68, 40, seed=0),
        make_normal(*((3, 24, 40) if is_shard else (5, 40, 24)), seed=1),
    ]
    inputs[0][65:] = torch.nan
    options = {"group_offset": torch.tensor(1), "transpose_rhs": True} if is_shard else {}
    if is_shard:
        inputs.append(make_normal(68, 24, seed=2))

    def run_gmm(lhs, rhs, existing_out=None, **compile_options):
        return grouped_matmul.gmm(
            lhs,
            rhs,
            group_sizes,
            lhs.dtype,
            existing_out=existing_out,
            **options,
            **compile_options,
        )

    def run_reference(lhs, rhs, existing_out=None):
        return grouped_matmul.reference(lhs, rhs, group_sizes, existing_out=existing_out, **options)

    return LayerCase(run_gmm, run_reference, inputs)


def flatten_results(results):
    """Return the output and the final state of the delta rule as one vector."""
    out, state = results
    return torch.cat([out.flatten(), state.flatten().to(out.dtype)])


def make_delta_rule_case(variant="ragged"):
    """Return a delta rule case with two value heads per key head, and NaN around its sequences."""
    offsets = make_offsets([gated_delta_rule.CHUNK_SIZE + 6, 0, 5]) + 2
    token_count = int(offsets[-1]) + 1
    q, k = (make_normal(1, token_count, 1, 32, seed=i) for i in range(2))
    v, state = make_normal(1, token_count, 2, 16, seed=2), make_normal(3, 2, 32, 16, seed=3)
    g = F.logsigmoid(make_normal(1, token_count, 2, seed=4) + 3)
    beta = make_normal(1, token_count, 2, seed=5).sigmoid()
    if variant == "strong decay":
        g[0, 3:40:4], g[0, 44, 0] = -3e4, -torch.inf
    if variant == "repeated keys":
        k, g, beta = k[:, :1] + k / 100, g / 100, 1 - beta / 100
    for x in (q, k, v, g, beta):
        x[0, :2] = x[0, -1] = torch.nan
    options = {"use_qk_l2norm_in_kernel": True, "cu_seqlens": offsets}

    def run_delta_rule(*inputs, **compile_options):
        results = gated_delta_rule.chunk_gated_delta_rule(
            *inputs[:5], None, inputs[5], True, **options, **compile_options
        )
        return flatten_results(results)

    def run_reference(*inputs):
        return flatten_results(gated_delta_rule.reference(*inputs[:5], None, inputs[5], **options))

    return LayerCase(run_delta_rule, run_reference, [q, k, v, g, beta, state])


def make_delta_rule_options_case():
    """Return a delta rule case with a dense batch, raw gates, and value-first states."""
    shapes = *[(2, 9, 2, 32)] * 2, (2, 9, 2, 16), (2, 9, 2), (2, 9, 2), (2, 2, 16, 32), (2,), (2,)
    inputs = [make_normal(*shape, seed=i) / 6 for i, shape in enumerate(shapes)]

    def run_delta_rule(q, k, v, g, beta, state, log_rate, bias, **options):
        options |= {"use_gate_in_kernel": True, "A_log": log_rate, "dt_bias": bias}
        options |= {"use_beta_sigmoid_in_kernel": True, "allow_neg_eigval": True}
        out, state = gated_delta_rule.chunk_gated_delta_rule(
            q, k, v, g, beta, 0.5, state, True, state_v_first=True, **options
        )
        return flatten_results((out, state.mT))

    def run_reference(q, k, v, g, beta, state, log_rate, bias):
        gates = -log_rate.exp() * F.softplus(g + bias), 2 * beta.sigmoid()
        return flatten_results(gated_delta_rule.reference(q, k, v, *gates, 0.5, state.mT))

    return LayerCase(run_delta_rule, run_reference, inputs)


def make_block_sparse_case(causal=True, token_count=48):
    """Return a block-sparse case with one empty block list, and one of only a later block.

    With a `token_count` of 41, the last block is partial.
    """
    shapes = (2, 32), (1, 32), (1, 16)
    inputs = [make_normal(token_count, *shape, seed=i) for i, shape in enumerate(shapes)]
    block_indices = make_int32([[[0, 2], [-1, -1], [2, 0]], [[1, -1], [-1, 1], [1, 2]]])
    functions = sparse.block_sparse_attention, sparse.reference
    return bind_case(*functions, inputs, block_indices, block_size=16, causal=causal)


def make_bag_case(mode="sum", is_weighted=False):
    """Return an embedding bag case with repeated indices, and a NaN row that is in no bag."""
    table, offsets = make_normal(1100, 24, seed=0), make_offsets([37, 0, 3]) + 1
    table[-1] = torch.nan
    indices = make_int32([1099, *(i * i % 19 * 50 for i in range(40)), 1099])

    def bind_arguments(function):
        return lambda table, weights=None, **options: function(
            table, indices, offsets, mode, weights, **options
        )

    inputs = [table, make_normal(42, seed=1)] if is_weighted else [table]
    functions = embedding_bag.embedding_bag, embedding_bag.reference
    return LayerCase(*map(bind_arguments, functions), inputs)


PADDING_OFFSETS = make_offsets([37, 0, 3, 20]) + 2  # The first sequence exceeds 24 rows.


def make_to_padded_case():
    functions = jagged_padding.jagged_to_padded, jagged_padding.compute_padded_reference
    return bind_case(*functions, [make_normal(63, 24, seed=0)], PADDING_OFFSETS, 24, -1.0)


def make_to_jagged_case():
    padded = make_normal(4, 24, 24, seed=0)
    padded[1], padded[2, 3:] = torch.nan, torch.nan
    functions = jagged_padding.padded_to_jagged, jagged_padding.compute_jagged_reference
    return bind_case(*functions, [padded], PADDING_OFFSETS, 63)


LAYER_CASES = {
    "gmm": make_gmm_case(),
    "gmm shard": make_gmm_case(is_shard=True),
    "delta rule": make_delta_rule_case(),
    "delta rule, strong decay": make_delta_rule_case("strong decay"),
    "delta rule, repeated keys": make_delta_rule_case("repeated keys"),
    "delta rule, options": make_delta_rule_options_case(),
    "block-sparse": make_block_sparse_case(),
    "block-sparse, partial block": make_block_sparse_case(causal=False, token_count=41),
    "bag": make_bag_case(),
    "bag, weighted mean": make_bag_case("mean", is_weighted=True),
    "to padded": make_to_padded_case(),
    "to jagged": make_to_jagged_case(),
}
