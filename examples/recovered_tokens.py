"""Sample the recovered tokens of speculative decoding, with an inner loop over the vocabulary.

When a draft token is rejected, its replacement is drawn from `max(target - draft, 0)`. The argmax
of that over exponential noise is such a draw, and needs no normalising.

    target_probs  [tokens, vocabulary]
    draft_probs   [tokens, vocabulary], or None if the drafter was certain of `draft_ids`
    draft_ids     [tokens]
    noise         [requests, vocabulary], positive
    offsets       [requests + 1]; request b drafted tokens offsets[b] to offsets[b + 1]
    out           [tokens], int32
"""

from collections.abc import Sequence
from typing import Any

import helion
import helion.language as hl
import torch
from torch import Tensor

import helion_pallas as hp
from helion_pallas.examples import harness
from helion_pallas.examples.arguments import (
    apply_autocast,
    require_floats,
    require_integers,
    require_offsets,
    require_shapes,
    resolve_offsets,
)


@helion.kernel(static_shapes=True)
def recover_kernel(
    target_probs: Tensor,
    draft_probs: Tensor | None,
    draft_ids: Tensor,
    noise: Tensor,
    offsets: Tensor,
) -> Tensor:
    token_count, vocabulary_size = target_probs.size()
    out = target_probs.new_zeros([token_count], dtype=torch.int32)
    for b in hl.grid(noise.size(0)):
        for t in hl.tile(offsets[b], offsets[b + 1]):
            # Only the running maximum is kept, so on-chip memory is independent of the vocabulary.
            row_max = hl.full([t], -1.0, dtype=torch.float32)
            row_argmax = hl.zeros([t], dtype=torch.int32)
            for tv in hl.tile(vocabulary_size):
                token_ids = tv.index[None, :]
                residual_probs = target_probs[t, tv].to(torch.float32)
                if draft_probs is None:
                    residual_probs = torch.where(
                        token_ids == draft_ids[t][:, None], 0.0, residual_probs
                    )
                else:
                    residual_probs = torch.relu(
                        residual_probs - draft_probs[t, tv].to(torch.float32)
                    )
                scores = residual_probs / noise[b, tv].to(torch.float32)[None, :]
                tile_max = scores.amax(1)
                tile_argmax = torch.where(
                    scores == tile_max[:, None], token_ids, vocabulary_size
                ).amin(1)
                row_argmax = torch.where(
                    tile_max > row_max, tile_argmax.to(torch.int32), row_argmax
                )
                row_max = torch.maximum(row_max, tile_max)
            out[t] = row_argmax
    return out


@hp.cache_calls
def sample_recovered_tokens(
    target_probs: Any,
    draft_probs: Any,
    draft_ids: Any,
    noise: Any,
    offsets: Any = None,
    *,
    target: str = "auto",
    config: hp.Config | None = None,
) -> Any:
    """Return the `[tokens]` int32 id of each recovered token.

    A tie selects the lowest id. Tokens in no request are zero.
    """
    jagged_arrays = {
        "target_probs": target_probs,
        "draft_probs": draft_probs,
        "draft_ids": draft_ids,
    }
    offsets = resolve_offsets("offsets", offsets, **jagged_arrays)
    target_probs, draft_probs, noise = apply_autocast(target_probs, draft_probs, noise)
    layouts = {"target_probs": (target_probs, "T V"), "noise": (noise, "B V")}
    if draft_probs is not None:
        layouts["draft_probs"] = draft_probs, "T V"
    require_floats(**{name: array for name, (array, _) in layouts.items()})
    sizes = require_shapes(**layouts)
    require_integers("draft_ids", draft_ids, [sizes["T"]])
    require_offsets("offsets", offsets, entry_count=sizes["B"] + 1)
    compiled_kernel = hp.compile(recover_kernel, target, config)
    return compiled_kernel(target_probs, draft_probs, draft_ids, noise, offsets)


def reference(
    target_probs: Tensor,
    draft_probs: Tensor | None,
    draft_ids: Tensor,
    noise: Tensor,
    offsets: Tensor,
) -> Tensor:
    """Return the result of `sample_recovered_tokens` in plain torch, in the dtype of the inputs."""
    out = torch.zeros(len(target_probs), dtype=torch.int32)
    for b, rows in enumerate(harness.get_sequence_slices(offsets)):
        if draft_probs is None:
            residual_probs = target_probs[rows].scatter(1, draft_ids[rows, None].long(), 0)
        else:
            residual_probs = (target_probs[rows] - draft_probs[rows]).clamp(min=0)
        out[rows] = (residual_probs / noise[b]).argmax(1)
    return out


def compute_min_cost(probs: Any, noise: Any) -> harness.CostEstimate:
    """Return the cost of reading both probability tables and the noise, and writing the ids."""
    token_count, vocabulary_size = probs.shape
    rows = 2 * token_count + noise.shape[0]
    return harness.CostEstimate(rows * vocabulary_size * probs.dtype.itemsize + 4 * token_count, 0)


def make_demo(lengths: Sequence[int] = (4, 0, 7, 1, 8, 4)) -> harness.Demo:
    """Return a call on random inputs, with one sequence for each of `lengths`."""
    offsets, generator = harness.make_offsets(lengths), torch.Generator().manual_seed(0)
    target, draft = torch.randn(2, int(offsets[-1]), 5000, generator=generator).softmax(2)
    noise = torch.empty(len(offsets) - 1, 5000).exponential_(generator=generator)
    arguments = target, draft, draft.argmax(1).int(), noise, offsets
    min_cost, kernel_call = compute_min_cost(target, noise), (recover_kernel, *arguments)
    return harness.Demo(sample_recovered_tokens, reference, arguments, {}, min_cost, kernel_call)


sample = harness.make_sample_function(make_demo)


def main(argv: Sequence[str] | None = None) -> None:
    harness.run_demo(make_demo(), harness.make_parser(__doc__).parse_args(argv))


if __name__ == "__main__":
    main()
