"""The argument patterns of MaxText's calls to `flash_attention_block_masked`."""

import jax.numpy as jnp
import numpy as np
import pytest
import torch

from helion_pallas.examples.blocked_attention import (
    MASK_VALUE,
    SegmentIds,
    flash_attention_block_masked,
    reference,
)
from tests.batches import TINY, check_against, to_jax
from tests.serving import make_normal

QKV = [make_normal(2, heads, 24, 16, seed=seed) / 2 for seed, heads in enumerate((2, 1, 1))]
SEGMENT_IDS = torch.arange(48, dtype=torch.int32).view(2, 24) // 20
SINKS = torch.tensor([3.0, -1.0])


def make_batch_mask():
    """Return a `[2, 24, 24]` mask whose empty blocks and fully masked keys differ by sequence."""
    mask = make_normal(2, 24, 24, seed=3) > 0
    mask[0, :16, :16], mask[1, 16:], mask[0, :, 5] = False, False, False
    return mask


@pytest.mark.slow
def test_the_attention_layer_passes_sinks(target):
    def run_layer(q, k, v, sinks, **options):
        arguments = {"block_kv": 8, "block_q": 8, "mask": make_batch_mask(), "cap": 2.0}
        segment_ids = SegmentIds(SEGMENT_IDS, SEGMENT_IDS)
        if not options:
            return reference(q, k, v, segment_ids, **arguments, sinks=sinks)
        is_masked_key = ~make_batch_mask().any(1)[:, None, :, None]
        v = v.masked_fill(is_masked_key, torch.nan)
        return flash_attention_block_masked(
            q, k, v, segment_ids, **arguments, mask_value=MASK_VALUE, sinks=sinks, **options
        )

    compiled = {"target": target, "config": TINY}
    grad_out = make_normal(2, 2, 24, 16, seed=4)
    check_against(run_layer, run_layer, [*QKV, SINKS], grad_out=grad_out, compiled=compiled)


@pytest.mark.parametrize(
    "options",
    [
        {"loop_unroll": 1},
        {"logits_dtype": jnp.float32, "loop_unroll": False, "fuse_logits": False, "sinks": SINKS},
    ],
    ids=["ring attention", "custom gradient"],
)
@pytest.mark.one_case
@pytest.mark.ci_only
def test_callers_that_save_residuals(options):
    sinks = options.get("sinks")
    expected = reference(*QKV, None, 8, 8, make_batch_mask(), save_residuals=True, sinks=sinks)
    q, k, v, mask = map(to_jax, (*QKV, make_batch_mask()))
    out, residuals = flash_attention_block_masked(
        **{"q": q, "k": k, "v": v, "segment_ids": None, "block_kv": 8, "block_q": 8, "mask": mask},
        **{"mask_value": MASK_VALUE, "cap": None, "save_residuals": True},
        **options | ({} if sinks is None else {"sinks": to_jax(sinks)}),
    )
    np.testing.assert_allclose(out, expected[0], atol=2e-6)
    for name, values in expected[1].items():
        np.testing.assert_allclose(residuals[name], values, atol=2e-6)
