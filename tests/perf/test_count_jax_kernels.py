"""Exact results of `count` on the hand-written attention kernels that ship with JAX."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.pallas.ops.tpu import splash_attention as splash
from jax.experimental.pallas.ops.tpu.ragged_paged_attention import ragged_paged_attention

from helion_pallas.perf import check_hardware_rules, count


def make_bf16_shape(*shape):
    return jax.ShapeDtypeStruct(shape, jnp.bfloat16)


def test_splash_attention_skips_the_blocks_above_the_diagonal():
    heads, length, block = 2, 512, 128
    mask = splash.MultiHeadMask([splash.CausalMask((length, length))] * heads)
    attend = splash.make_splash_mha_single_device(mask)
    x = make_bf16_shape(heads, length, 128)
    matmul_flops, block_bytes = 2 * block * block * 128, block * 128 * 2
    visible_blocks = heads * (1 + 2 + 3 + 4)

    forward = count(attend, x, x, x)
    assert forward.flops == visible_blocks * 2 * matmul_flops
    assert forward.kernels == 1
    # Each head's first key block is reused, without a DMA, by its second query block.
    key_fetches = visible_blocks - heads
    query_positions = 4 * heads * block * 128 * 4
    expected_bytes = (2 * key_fetches + 2 * 4 * heads) * block_bytes + query_positions
    assert forward.hbm_bytes - forward.table_bytes == expected_bytes
    assert check_hardware_rules(attend, x, x, x) == []

    backward = count(lambda q, k, v, g: jax.vjp(attend, q, k, v)[1](g), x, x, x, x)
    # Two matmuls a block for the output, three for dq, and four for dk and dv. XLA takes the
    # row-wise product of the output and its gradient.
    assert backward.flops == visible_blocks * 9 * matmul_flops + 2 * heads * length * 128
    assert backward.kernels == 3


def test_ragged_paged_attention_fetches_whole_blocks_of_pages():
    query_heads, kv_heads, page_size = 8, 2, 16
    attend = functools.partial(
        ragged_paged_attention, num_kv_pages_per_block=4, num_queries_per_block=32
    )
    args = (
        make_bf16_shape(32, query_heads, 128),
        make_bf16_shape(64, page_size, 2 * kv_heads, 128),
        np.array([100, 17, 64, 0], np.int32),
        np.arange(32, dtype=np.int32).reshape(4, 8),
        np.array([0, 1, 11, 32, 32], np.int32),
        np.array([3], np.int32),
    )
    counts = count(attend, *args)
    key_blocks = 2 + 1 + 1
    query_bytes, page_bytes = 32 * query_heads * 128 * 2, page_size * 2 * kv_heads * 128 * 2
    assert counts.read_bytes - counts.table_bytes == query_bytes + key_blocks * 4 * page_bytes
    assert counts.written_bytes == query_bytes
    assert counts.flops == key_blocks * 2 * (2 * 32 * query_heads * 4 * page_size * 128)
    assert check_hardware_rules(attend, *args) == []
