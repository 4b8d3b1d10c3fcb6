"""MaxText's blocked attention against its reference."""

import jax
import numpy as np
import pytest
import torch
from jax.experimental.pallas.ops.tpu.splash_attention import CausalMask, LocalMask

import helion_pallas as hp
from helion_pallas.examples.blocked_attention import (
    SegmentIds,
    flash_attention_block_masked,
    main,
    reference,
)
from tests.batches import TINY, TRANSPOSED, check_against, mark_slow_case, to_jax

QUERIES, KEYS = SHAPE = 40, 56
SEGMENTS = SegmentIds(*(torch.arange(n).expand(2, n) // torch.tensor([[13], [30]]) for n in SHAPE))


def make_batch(dtype=torch.float32, heads=(2, 2)):
    generator = torch.Generator().manual_seed(0)
    shapes = (
        (heads[0], QUERIES, 48),
        (heads[1], KEYS, 48),
        (heads[1], KEYS, 128),
        (heads[0], QUERIES, 128),
    )
    *qkv, grad_out = (
        torch.randn(2, *shape, generator=generator).mul(0.5).to(dtype) for shape in shapes
    )
    return qkv, grad_out


def make_block_sparse_mask():
    """Return a mask with empty, full and partial blocks, and a fully masked row and column."""
    mask = torch.rand(SHAPE, generator=torch.Generator().manual_seed(1)) < 0.5
    mask[:16, :32], mask[16:32, 16:32], mask[35], mask[:, 50] = False, True, False, False
    return mask


@pytest.mark.parametrize(
    ("shape", "segments", "mask", "cap"),
    [
        mark_slow_case({"dtype": torch.bfloat16}, None, CausalMask(SHAPE), None),
        mark_slow_case({"heads": (2, 1)}, SEGMENTS, CausalMask(SHAPE, offset=-3), 2.0),
        ({}, SEGMENTS, make_block_sparse_mask(), None),
        mark_slow_case({}, None, LocalMask(SHAPE, (9, 4), offset=5), None),
    ],
    ids=["causal", "offset segments cap", "array", "local"],
)
@pytest.mark.one_case
@pytest.mark.slow_on("interpret")
def test_matches_the_reference(shape, segments, mask, cap, target):
    qkv, grad_out = make_batch(**shape)
    compiled = {"target": target, "config": TRANSPOSED if segments else TINY}
    check_against(
        reference,
        flash_attention_block_masked,
        qkv,
        segments,
        8,
        8,
        mask,
        grad_out=grad_out,
        compiled=compiled,
        cap=cap,
    )


@pytest.mark.slow
def test_residuals_and_fully_masked_keys(target):
    (q, k, v), _ = make_batch()
    rest = SEGMENTS, 8, 8, make_block_sparse_mask()
    expected = reference(q, k, v, *rest, save_residuals=True)
    k[:, :, 50] = v[:, :, 50] = torch.nan
    actual = flash_attention_block_masked(
        q.requires_grad_(), k, v, *rest, save_residuals=True, target=target, config=TINY
    )
    torch.testing.assert_close(actual, expected)
    assert not any(residual.requires_grad for residual in actual[1].values())
    assert torch.autograd.grad(actual[0].sum(), q)[0].isfinite().all()


def test_the_length_is_not_a_multiple_of_the_tiles(target):
    if target == "triton":
        pytest.skip("float32 tiles of this size do not fit a GPU's shared memory")
    v = torch.arange(192.0)[:, None].expand(1, 1, 192, 128)
    out = flash_attention_block_masked(
        v * 0,
        v,
        v,
        None,
        64,
        64,
        torch.ones(192, 192, dtype=torch.bool),
        target=target,
        config=hp.Config(block_sizes=(128, 128)),
    )
    torch.testing.assert_close(out, torch.full_like(v, 95.5))


def test_jax_arrays_with_a_traced_mask():
    qkv, _ = make_batch()
    run = jax.jit(lambda q, k, v, mask: flash_attention_block_masked(q, k, v, None, 8, 8, mask))
    out = run(*map(to_jax, (*qkv, make_block_sparse_mask())))
    np.testing.assert_allclose(
        out, reference(*qkv, None, 8, 8, make_block_sparse_mask()), atol=2e-6
    )


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"block_q": 16}, "`block_q` is 16, which does not divide the length 40"),
        ({"mask": CausalMask((40, 40))}, r"`mask` must be .* shape \[40, 56\]"),
        ({"mask": torch.ones(SHAPE)}, "`mask` must be boolean"),
        ({"mask_value": -1.0}, "`mask_value` must be at most -1e4"),
        ({"cap": 0.0}, "`cap` must be positive"),
        (
            {"segment_ids": SegmentIds(SEGMENTS.q, SEGMENTS.q)},
            r"`segment_ids.kv` must .* \[2, 56\]",
        ),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
def test_invalid_input_is_reported(change, message):
    arguments = {"segment_ids": None, "block_kv": 8, "block_q": 8, "mask": CausalMask(SHAPE)}
    with pytest.raises(ValueError, match=message):
        flash_attention_block_masked(*make_batch()[0], **arguments | change)


@pytest.mark.slow
def test_script(capfd):
    main(["--target", "xla"])
    assert "matches the reference" in capfd.readouterr().out
