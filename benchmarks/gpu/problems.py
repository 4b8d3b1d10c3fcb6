"""A call of every example and workload at benchmark size, for `gpu_speed` and `gpu_resources`."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from types import ModuleType
from typing import Any, NamedTuple

import jax
import numpy as np
import torch
from jax.experimental.pallas.ops.tpu.splash_attention import CausalMask
from torch import Tensor

import helion_pallas as hp
from benchmarks import workload_speed
from benchmarks.baselines import gpu_attention, gpu_libraries
from benchmarks.baselines.helion_tpu.activations import ALPHA, MAX_SEQ_LEN
from benchmarks.inputs import serving_calls
from benchmarks.inputs.length_mixes import Offsets, make_abstract_arguments, make_length_mixes
from benchmarks.inputs.serving_mixes import MIXES, Mix, compute_offsets, make_abstract_array
from benchmarks.inputs.training_kernels import KERNELS
from benchmarks.inputs.workloads import block_sparse_attention as block_sparse
from benchmarks.inputs.workloads import chunked_scan, embedding_ops, grouped_matmul
from helion_pallas.examples import (
    embedding_bag,
    harness,
    jagged_dense_matmul,
    jagged_layer_norm,
    jagged_softmax,
    jagged_sum,
    ragged_paged_attention,
    recovered_tokens,
)
from helion_pallas.examples.block_sparse_attention import block_sparse_attention
from helion_pallas.examples.blocked_attention import flash_attention_block_masked
from helion_pallas.examples.extend_attention import PagedExtendAttention
from helion_pallas.examples.flash_attention import flash_attn_with_kvcache
from helion_pallas.examples.gated_delta_rule import chunk_gated_delta_rule
from helion_pallas.examples.grouped_matmul import gmm
from helion_pallas.examples.harness import CostEstimate
from helion_pallas.examples.hstu_attention import delta_hstu_mha
from helion_pallas.examples.jagged_padding import jagged_to_padded, padded_to_jagged
from helion_pallas.examples.microscaled_logits import fp8_fp4_paged_mqa_logits

PAGE_SIZE = 16
_HEADS, _HEAD_DIM = 8, 128

type Baselines = Iterable[tuple[str, Callable[..., Tensor]]]
"""Labels and functions. A label repeats for each setting of its baseline."""


class Problem(NamedTuple):
    """The call `function(*arguments, target=..., config=...)`, whose floats are abstract."""

    function: Callable[..., Any]
    arguments: Sequence[Any]
    min_cost: CostEstimate
    backward_cost: CostEstimate | None = None
    """The minimum cost of the gradients of all floats, or None to run only the forward pass."""
    generate_baselines: Callable[..., Baselines] = lambda *_: ()
    """Takes the tensors of `arguments`, as each baseline does."""
    reference: Callable[..., Any] | None = None
    """A plain torch function that checks the forward result, and is not timed."""

    @property
    def costs_by_pass(self) -> dict[str, CostEstimate]:
        """The minimum cost of each pass that is run."""
        backward = {"backward": self.backward_cost} if self.backward_cost else {}
        return {"forward": self.min_cost, **backward}

    def make_tensors(self, make_tensor: Callable[[Sequence[int], torch.dtype], Tensor]) -> Any:
        """Return `arguments` on the default device, with `make_tensor` for each abstract one."""

        def to_tensor(x: Any) -> Any:
            if isinstance(x, jax.ShapeDtypeStruct):
                return make_tensor(x.shape, getattr(torch, x.dtype.name))
            return torch.as_tensor(x) if isinstance(x, np.ndarray) else x

        return jax.tree.map(to_tensor, [*self.arguments])


def build_pass(
    function: Callable[..., Any], tensors: Sequence[Any], direction: str
) -> Callable[[], Sequence[Tensor]]:
    """Return a callable that runs only pass `direction` of `function`, for its first result."""
    if direction == "forward":
        return lambda: jax.tree.leaves(function(*tensors))[:1]
    tensors = [x.detach().requires_grad_() if x.is_floating_point() else x for x in tensors]
    out = jax.tree.leaves(function(*tensors))[0]
    inputs = [x for x in tensors if x.requires_grad]
    # Every implementation gets the same cotangent, whatever the strides of its result.
    row = torch.arange(out.size(-1), device=out.device).cos().to(out.dtype)
    grad_out = row.expand_as(out).contiguous()
    return lambda: torch.autograd.grad(out, inputs, grad_out, retain_graph=True)


def build_attention(name: str, offsets: Offsets, heads: int = _HEADS) -> Problem:
    kernel = KERNELS[name]
    if kernel.is_self_attention:
        offsets = offsets[0], offsets[0]
    arguments = make_abstract_arguments(*offsets, heads)
    byte_count = 4 * (arguments[0].size + arguments[1].size)
    return Problem(
        kernel.function,
        arguments,
        CostEstimate(byte_count, kernel.count_useful_flops("forward", arguments)),
        CostEstimate(2 * byte_count, kernel.count_useful_flops("backward", arguments)),
        partial(gpu_attention.generate_baselines, name),
    )


def build_blocked_attention(batch_size: int = 8, length: int = 8192) -> Problem:
    def run_attention(q: Any, k: Any, v: Any, **options: Any) -> Any:
        return flash_attention_block_masked(q, k, v, None, 512, 512, mask, **options)

    mask = CausalMask((length, length))
    q = make_abstract_array(batch_size, _HEADS, length, _HEAD_DIM)
    flops = 2 * q.size * (length + 1)
    costs = CostEstimate(8 * q.size, flops), CostEstimate(16 * q.size, 5 * flops // 2)
    return Problem(run_attention, (q, q, q), *costs, gpu_libraries.generate_sdpa_baselines)


def build_delta_hstu(offsets: np.ndarray, q_len: int = 16) -> Problem:
    q = make_abstract_array(q_len * (len(offsets) - 1), _HEADS, _HEAD_DIM)
    kv = make_abstract_array(int(offsets[-1]), _HEADS, _HEAD_DIM)
    byte_count, flops = 4 * (q.size + kv.size), 4 * q_len * kv.size
    costs = CostEstimate(byte_count, flops), CostEstimate(2 * byte_count, 5 * flops // 2)
    return Problem(partial(delta_hstu_mha, MAX_SEQ_LEN, ALPHA), (q, kv, kv, offsets), *costs)


def build_rowwise(example: ModuleType, offsets: np.ndarray, hidden_size: int = 1024) -> Problem:
    """Return the problem of an example whose function of `(x, offsets)` has its module's name."""
    x = make_abstract_array(int(offsets[-1]), hidden_size)
    function = getattr(example, example.__name__.rpartition(".")[2])
    costs = harness.compute_copy_cost(x), CostEstimate(6 * x.size, 0)
    if example is jagged_sum:
        costs = (jagged_sum.compute_min_cost(x, offsets),) * 2
    return Problem(function, (x, offsets), *costs, reference=example.reference)


def build_dense_matmul(offsets: np.ndarray, hidden_size: int = 256) -> Problem:
    x = make_abstract_array(int(offsets[-1]), hidden_size)
    weights = make_abstract_array(len(offsets) - 1, hidden_size, hidden_size)
    cost = jagged_dense_matmul.compute_min_cost(x, weights)
    return Problem(
        jagged_dense_matmul.jagged_dense_matmul,
        (x, offsets, weights),
        cost,
        CostEstimate(3 * cost.bytes // 2, 2 * cost.flops),
        gpu_libraries.generate_dense_matmul_baselines,
    )


def build_recovered_tokens(request_count: int = 256, vocabulary_size: int = 128_256) -> Problem:
    offsets = compute_offsets(np.arange(request_count, dtype=np.int32) % 5)
    probs = make_abstract_array(int(offsets[-1]), vocabulary_size, dtype="float32")
    noise = make_abstract_array(request_count, vocabulary_size, dtype="float32")
    arguments = probs, probs, np.zeros(offsets[-1], np.int32), noise, offsets
    cost = recovered_tokens.compute_min_cost(probs, noise)
    return Problem(recovered_tokens.sample_recovered_tokens, arguments, cost)


def build_paged_attention(mix: Mix, dtype: str = "bfloat16", page_size: int = PAGE_SIZE) -> Problem:
    call = serving_calls.build_paged_attention(mix, dtype, page_size)
    return Problem(*call, reference=lambda q, *x: ragged_paged_attention.reference(q.float(), *x))


def build_slab_prefill(batch_size: int = 8, q_len: int = 512, kv_len: int = 4096) -> Problem:
    def run_attention(
        q: Any, k: Any, v: Any, cache: Any, table: Any, starts: Any, **options: Any
    ) -> Any:
        return PagedExtendAttention(**sizes, **options).forward_prefill(
            q=q, k=k, v=v, cache_state=[cache], seq_block_ids=table, start_positions=starts
        )

    sizes: dict[str, Any] = {
        "transformer_block_count": 1,
        "transformer_block_index": 0,
        "attn_head_count": serving_calls.KV_HEADS,
        "attn_head_dim": _HEAD_DIM,
        "block_seq_stride": PAGE_SIZE,
    }
    mix = Mix(*(np.full(batch_size, x, np.int32) for x in (q_len, kv_len)))
    page_count, table = mix.make_page_table(PAGE_SIZE)
    q = make_abstract_array(batch_size, q_len, serving_calls.HEADS, _HEAD_DIM)
    kv = make_abstract_array(batch_size, q_len, serving_calls.KV_HEADS, _HEAD_DIM)
    cache = make_abstract_array(*PagedExtendAttention(**sizes).slab_shape(page_count))
    arguments = q, kv, kv, cache, table, mix.kv_lens - mix.q_lens
    return Problem(run_attention, arguments, serving_calls.build_paged_attention(mix).min_cost)


def build_kv_cache_decode(mix: Mix) -> Problem:
    page_count, table = mix.make_page_table(PAGE_SIZE)
    q = make_abstract_array(len(table), 1, serving_calls.HEADS, _HEAD_DIM)
    cache = make_abstract_array(page_count, PAGE_SIZE, serving_calls.KV_HEADS, _HEAD_DIM)

    def run_attention(q: Any, k: Any, v: Any, lengths: Any, table: Any, **options: Any) -> Any:
        return flash_attn_with_kvcache(q, k, v, cache_seqlens=lengths, block_table=table, **options)

    cost = serving_calls.build_paged_attention(mix).min_cost
    return Problem(run_attention, (q, cache, cache, mix.kv_lens, table), cost)


def build_mxfp4_logits(mix: Mix, page_size: int = 64) -> Problem:
    page_count, table = mix.make_page_table(page_size)
    heads, max_kv_len = serving_calls.INDEXER_HEADS, table.shape[1] * page_size
    q = make_abstract_array(len(table), 1, heads, _HEAD_DIM // 2, dtype="uint8")
    cache = make_abstract_array(page_count, page_size, 1, _HEAD_DIM // 2 + 4, dtype="uint8")
    q_pair = q, np.zeros(q.shape[:3], np.int32)
    weights = make_abstract_array(len(table), heads)
    key_count = int(mix.kv_lens.sum())
    byte_count = key_count * cache.shape[-1] + 2 * len(table) * max_kv_len
    arguments = q_pair, cache, weights, mix.kv_lens, table, None, max_kv_len
    cost = CostEstimate(byte_count, 2 * key_count * heads * _HEAD_DIM)
    return Problem(fp8_fp4_paged_mqa_logits, arguments, cost)


def build_workload(workload: workload_speed.Workload) -> Problem:
    def call_kernel(*arguments: Any, target: str, config: hp.Config | None = None) -> Any:
        return hp.compile(workload.kernel, target, config)(*arguments)

    baselines = partial(gpu_libraries.generate_workload_baselines, workload.kernel.name)
    return Problem(call_kernel, workload.arguments, workload.min_cost, None, baselines)


def build_layer(function: Callable[..., Any], cost: CostEstimate, *arguments: Any) -> Problem:
    """Return the problem of a trainable layer, whose backward pass costs twice its forward."""
    return Problem(function, arguments, cost, CostEstimate(2 * cost.bytes, 2 * cost.flops))


def make_layers() -> dict[str, Problem]:
    """Return the problems that time the backward pass of each example that is also a workload."""

    def run_delta_rule(
        q: Any, k: Any, v: Any, g: Any, beta: Any, offsets: Any, **options: Any
    ) -> Any:
        options |= {"use_qk_l2norm_in_kernel": True, "cu_seqlens": offsets}
        return chunk_gated_delta_rule(q, k, v, -abs(g), abs(beta), **options)

    gmm_case, bags = "gmm, 8 experts", embedding_ops.make_bag_arguments()
    *scan_arrays, _, scan_offsets = chunked_scan.make_delta_rule_arguments()[:7]
    offsets = make_length_mixes()["under 150"][0]
    rows = make_abstract_array(int(offsets[-1]), embedding_ops.HIDDEN_SIZE)
    padded = make_abstract_array(len(offsets) - 1, 160, embedding_ops.HIDDEN_SIZE)
    copy_cost = CostEstimate(2 * (rows.size + padded.size), 0)
    return {
        "gmm": build_layer(
            partial(gmm, preferred_element_type=torch.bfloat16),
            grouped_matmul.compute_min_cost(gmm_case),
            *grouped_matmul.make_arguments(gmm_case),
        ),
        "delta_rule": build_layer(
            run_delta_rule,
            chunked_scan.compute_min_cost(chunked_scan.DELTA_RULE_CASE),
            *(x.update(shape=(1, *x.shape)) for x in scan_arrays),
            scan_offsets,
        ),
        "block_sparse": build_layer(
            block_sparse_attention,
            block_sparse.compute_min_cost(),
            *block_sparse.make_arguments()[:4],
        ),
        "embedding_bag": build_layer(
            embedding_bag.embedding_bag, embedding_bag.compute_min_cost(*bags), *bags
        ),
        "to_padded": build_layer(
            partial(jagged_to_padded, max_length=160), copy_cost, rows, offsets
        ),
        "to_jagged": build_layer(
            partial(padded_to_jagged, token_count=rows.shape[0]), copy_cost, padded, offsets
        ),
    }


def make_examples() -> dict[str, Problem]:
    """Return the problems of the examples. A name is `kernel` or `kernel: inputs`."""
    mixes = make_length_mixes()
    skewed, long = mixes["log-normal to 5,000"][0], mixes["1,500 to 4,500"][0]
    problems = {f"{x}: {mix}": build_attention(x, mixes[mix]) for x in KERNELS for mix in mixes}
    problems["blocked"] = build_blocked_attention()
    problems["delta_hstu"] = build_delta_hstu(long)
    problems |= {f"paged: {name}": build_paged_attention(mix) for name, mix in MIXES.items()}
    hstu = Problem(*build_attention("hstu", (long, long))[:4])
    decodes, fp8 = MIXES["long decodes"], serving_calls.FP8
    return problems | {
        "paged_fp8": build_paged_attention(decodes, fp8),
        "extend": Problem(*serving_calls.build_extend_attention(MIXES["prefill and decodes"], 16)),
        "slab": build_slab_prefill(),
        "dense_mla": Problem(*serving_calls.build_dense_mla(decodes, (1, 576))),
        "sparse_mla": Problem(*serving_calls.build_sparse_mla((1, 576))),
        "sparse_mla_fp8": Problem(*serving_calls.build_sparse_mla((1, 656))),
        "logits": Problem(*serving_calls.build_mqa_logits(decodes, "bfloat16", is_native=False)),
        "logits_fp8": Problem(*serving_calls.build_mqa_logits(decodes, fp8, is_native=False)),
        "logits_mxfp4": build_mxfp4_logits(decodes),
        "kv_cache": build_kv_cache_decode(decodes),
        "hstu_softmax": hstu._replace(function=partial(hstu.function, num_softmax_heads=_HEADS)),
        "sum": build_rowwise(jagged_sum, skewed),
        "softmax": build_rowwise(jagged_softmax, skewed),
        "layer_norm": build_rowwise(jagged_layer_norm, skewed),
        "dense_matmul": build_dense_matmul(skewed),
        "recovered_tokens": build_recovered_tokens(),
        **make_layers(),
    }


def make_workloads() -> dict[str, Problem]:
    workloads = workload_speed.make_workloads() | workload_speed.make_workloads_without_baselines()
    return {name: build_workload(x) for name, x in workloads.items() if x.kernel}


def make_tiny_problems() -> dict[str, Problem]:
    """Return a few problems that Triton's interpreter runs in seconds."""
    q_offsets, kv_offsets = (compute_offsets(np.int32(x)) for x in ([20, 0, 9], [25, 3, 6]))
    problems = {}
    for name in KERNELS:
        problem = build_attention(name, (q_offsets, kv_offsets), heads=2)
        # In the interpreter, stock Helion's bfloat16 matmuls give wrong results.
        qkv = (x.update(dtype=np.float32) for x in problem.arguments[:3])
        problems[name] = problem._replace(arguments=(*qkv, *problem.arguments[3:]))
    return problems | {
        "paged": build_paged_attention(Mix(np.int32([1, 3]), np.int32([21, 5])), page_size=2),
        "softmax": build_rowwise(jagged_softmax, q_offsets, hidden_size=16),
    }
