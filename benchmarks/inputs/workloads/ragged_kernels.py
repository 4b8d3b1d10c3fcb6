"""Naturally written kernels over ragged rows, each with a plain torch reference."""

import helion
import helion.language as hl
import torch
from torch import Tensor


def split_sequences(x: Tensor, offsets: Tensor) -> tuple[Tensor, ...]:
    return x.tensor_split(offsets[1:-1].tolist())


@helion.kernel
def causal_conv1d(x: Tensor, weight: Tensor, bias: Tensor, offsets: Tensor) -> Tensor:
    tap_count = hl.specialize(weight.size(0))
    out = torch.empty_like(x)
    for b in hl.grid(offsets.size(0) - 1):
        begin, end = offsets[b], offsets[b + 1]
        for t, d in hl.tile([begin, 0], [end, x.size(1)]):
            acc = hl.zeros([t, d], dtype=torch.float32) + bias[d].float()[None, :]
            for tap in hl.static_range(tap_count):
                source = t.index - (tap_count - 1 - tap)
                rows = hl.load(x, [source, d], extra_mask=(source >= begin)[:, None])
                acc += rows.float() * weight[tap, d].float()[None, :]
            out[t, d] = (acc * torch.sigmoid(acc)).to(out.dtype)
    return out


def compute_conv_reference(x: Tensor, weight: Tensor, bias: Tensor, offsets: Tensor) -> Tensor:
    results = []
    for rows in split_sequences(x, offsets):
        padded = torch.nn.functional.pad(rows, (0, 0, len(weight) - 1, 0))
        results.append(sum((padded[i : i + len(rows)] * w for i, w in enumerate(weight)), bias))
    return torch.nn.functional.silu(torch.cat(results))


@helion.kernel
def pool_sequences(x: Tensor, offsets: Tensor) -> tuple[Tensor, Tensor]:
    """Return the mean and the maximum of each sequence: 0 and -inf for an empty one."""
    means = x.new_empty([offsets.size(0) - 1, x.size(1)])
    maxima = torch.empty_like(means)
    for b in hl.grid(means.size(0)):
        begin, end = offsets[b], offsets[b + 1]
        for d in hl.tile(x.size(1)):
            total = hl.zeros([d], dtype=torch.float32)
            maximum = hl.full([d], float("-inf"), dtype=torch.float32)
            for t in hl.tile(begin, end):
                rows = x[t, d].float()
                total += rows.sum(0)
                maximum = torch.maximum(maximum, rows.amax(0))
            means[b, d] = (total / torch.clamp(end - begin, min=1)).to(x.dtype)
            maxima[b, d] = maximum.to(x.dtype)
    return means, maxima


def compute_pooling_reference(x: Tensor, offsets: Tensor) -> tuple[Tensor, Tensor]:
    sums = torch.segment_reduce(x, "sum", offsets=offsets)
    maxima = torch.segment_reduce(x, "max", offsets=offsets)
    return sums / offsets.diff().clamp(min=1)[:, None], maxima


@helion.kernel
def score_max_sim(queries: Tensor, documents: Tensor, offsets: Tensor) -> Tensor:
    """Return ColBERT's score of each document for the tokens of one query."""
    scores = torch.empty([offsets.size(0) - 1], dtype=torch.float32, device=queries.device)
    for b in hl.grid(scores.size(0)):
        query = queries[:, :]
        best = hl.full([queries.size(0)], float("-inf"), dtype=torch.float32)
        for t in hl.tile(offsets[b], offsets[b + 1]):
            similarity = hl.dot(query, documents[t, :].T, out_dtype=torch.float32)
            best = torch.maximum(best, similarity.amax(1))
        scores[b] = best.sum()
    return scores


def compute_max_sim_reference(queries: Tensor, documents: Tensor, offsets: Tensor) -> Tensor:
    return torch.segment_reduce(documents @ queries.T, "max", offsets=offsets).sum(1)


@helion.kernel
def add_lora(
    base: Tensor, x: Tensor, down: Tensor, up: Tensor, adapter_ids: Tensor, offsets: Tensor
) -> Tensor:
    out = torch.empty_like(base)
    for b in hl.grid(adapter_ids.size(0)):
        adapter = adapter_ids[b]
        for t in hl.tile(offsets[b], offsets[b + 1]):
            low_rank = hl.zeros([t, down.size(2)], dtype=torch.float32)
            for k in hl.tile(x.size(1)):
                low_rank = torch.addmm(low_rank, x[t, k], down[adapter, k, :])
            for n in hl.tile(base.size(1)):
                delta = hl.dot(low_rank.to(x.dtype), up[adapter, :, n], out_dtype=torch.float32)
                out[t, n] = (base[t, n].float() + delta).to(out.dtype)
    return out


def compute_lora_reference(
    base: Tensor, x: Tensor, down: Tensor, up: Tensor, adapter_ids: Tensor, offsets: Tensor
) -> Tensor:
    sequences = zip(split_sequences(x, offsets), adapter_ids, strict=True)
    return base + torch.cat([rows @ down[adapter] @ up[adapter] for rows, adapter in sequences])


@helion.kernel
def pairwise_ranking_loss(scores: Tensor, relevance: Tensor, offsets: Tensor) -> Tensor:
    """Return RankNet's loss for each list, summed over its pairs of unequal `relevance`."""
    losses = torch.empty([offsets.size(0) - 1], dtype=torch.float32, device=scores.device)
    for b in hl.grid(losses.size(0)):
        begin, end = offsets[b], offsets[b + 1]
        total = hl.zeros([], dtype=torch.float32)
        for i in hl.tile(begin, end):
            for j in hl.tile(begin, end):
                margin = scores[i].float()[:, None] - scores[j].float()[None, :]
                is_ordered = relevance[i][:, None] > relevance[j][None, :]
                total += torch.where(is_ordered, torch.log1p(torch.exp(-margin)), 0.0).sum(1).sum(0)
        losses[b] = total
    return losses


def compute_ranking_reference(scores: Tensor, relevance: Tensor, offsets: Tensor) -> Tensor:
    lists = zip(split_sequences(scores, offsets), split_sequences(relevance, offsets), strict=True)
    softplus = torch.nn.functional.softplus
    return torch.stack([softplus(s - s[:, None])[r[:, None] > r].sum() for s, r in lists])
