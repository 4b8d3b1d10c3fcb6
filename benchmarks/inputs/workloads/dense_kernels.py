"""Naturally written kernels over dense arrays, each with a plain torch reference."""

import helion
import helion.language as hl
import torch
from torch import Tensor


@helion.kernel
def add_rms_norm(x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    out, new_residual = torch.empty_like(x), torch.empty_like(x)
    for t in hl.tile(x.size(0)):
        total = x[t, :].float() + residual[t, :].float()
        inverse_rms = torch.rsqrt(torch.mean(total * total, dim=-1, keepdim=True) + eps)
        new_residual[t, :] = total.to(x.dtype)
        out[t, :] = (total * inverse_rms * weight[:].float()[None, :]).to(x.dtype)
    return out, new_residual


def compute_rms_norm_reference(
    x: Tensor, residual: Tensor, weight: Tensor, eps: float
) -> tuple[Tensor, Tensor]:
    return torch.nn.functional.rms_norm(x + residual, weight.shape, weight, eps), x + residual


@helion.kernel
def apply_rotary(x: Tensor, cos: Tensor, sin: Tensor, positions: Tensor) -> Tensor:
    half = hl.specialize(x.size(2) // 2)
    out = torch.empty_like(x)
    for t in hl.tile(x.size(0)):
        position = positions[t]
        cosine, sine = cos[position, :].float()[:, None, :], sin[position, :].float()[:, None, :]
        first, second = x[t, :, :half].float(), x[t, :, half:].float()
        out[t, :, :half] = (first * cosine - second * sine).to(x.dtype)
        out[t, :, half:] = (second * cosine + first * sine).to(x.dtype)
    return out


def compute_rotary_reference(x: Tensor, cos: Tensor, sin: Tensor, positions: Tensor) -> Tensor:
    rotated = torch.complex(*x.chunk(2, -1)) * torch.complex(cos, sin)[positions, None]
    return torch.cat([rotated.real, rotated.imag], -1)


@helion.kernel
def cross_entropy(logits: Tensor, labels: Tensor) -> Tensor:
    losses = torch.empty([logits.size(0)], dtype=torch.float32, device=logits.device)
    for t in hl.tile(logits.size(0)):
        maximum = hl.full([t], float("-inf"), dtype=torch.float32)
        total = hl.zeros([t], dtype=torch.float32)
        label_logit = hl.zeros([t], dtype=torch.float32)
        label = labels[t]
        for v in hl.tile(logits.size(1)):
            block = logits[t, v].float()
            new_maximum = torch.maximum(maximum, block.amax(1))
            total = total * torch.exp(maximum - new_maximum)
            total = total + torch.exp(block - new_maximum[:, None]).sum(1)
            maximum = new_maximum
            label_logit += torch.where(v.index[None, :] == label[:, None], block, 0.0).sum(1)
        losses[t] = maximum + torch.log(total) - label_logit
    return losses


def compute_cross_entropy_reference(logits: Tensor, labels: Tensor) -> Tensor:
    return torch.nn.functional.cross_entropy(logits, labels.long(), reduction="none")


@helion.kernel
def combine_experts(expert_rows: Tensor, row_indices: Tensor, weights: Tensor) -> Tensor:
    top_k = hl.specialize(row_indices.size(1))
    out = expert_rows.new_empty([row_indices.size(0), expert_rows.size(1)])
    for t, d in hl.tile(out.size()):
        acc = hl.zeros([t, d], dtype=torch.float32)
        for k in hl.static_range(top_k):
            acc += expert_rows[row_indices[t, k], d].float() * weights[t, k].float()[:, None]
        out[t, d] = acc.to(out.dtype)
    return out


def compute_combine_reference(expert_rows: Tensor, row_indices: Tensor, weights: Tensor) -> Tensor:
    return (expert_rows[row_indices] * weights[:, :, None]).sum(1)


@helion.kernel
def assign_clusters(points: Tensor, centroids: Tensor) -> tuple[Tensor, Tensor]:
    assignments = torch.empty([points.size(0)], dtype=torch.int32, device=points.device)
    distances = torch.empty([points.size(0)], dtype=torch.float32, device=points.device)
    for t in hl.tile(points.size(0)):
        rows = points[t, :]
        best_score = hl.full([t], float("inf"), dtype=torch.float32)
        best_index = hl.zeros([t], dtype=torch.int32)
        for c in hl.tile(centroids.size(0)):
            block = centroids[c, :]
            norms = (block.float() * block.float()).sum(1)
            scores = norms[None, :] - 2.0 * hl.dot(rows, block.T, out_dtype=torch.float32)
            score, index = scores.amin(1), scores.argmin(1).to(torch.int32) + c.begin
            best_index = torch.where(score < best_score, index, best_index)
            best_score = torch.minimum(score, best_score)
        assignments[t] = best_index
        distances[t] = best_score + (rows.float() * rows.float()).sum(1)
    return assignments, distances


def compute_cluster_reference(points: Tensor, centroids: Tensor) -> tuple[Tensor, Tensor]:
    distances, assignments = (points[:, None] - centroids).square().sum(2).min(1)
    return assignments.int(), distances


@helion.kernel
def quantize_groups(x: Tensor, group_size: hl.constexpr) -> tuple[Tensor, Tensor]:
    row_count, hidden_size = x.size()
    out = torch.empty([row_count, hidden_size], dtype=torch.int8, device=x.device)
    scales = torch.empty(
        [row_count, hidden_size // group_size], dtype=torch.float32, device=x.device
    )
    for t, g in hl.tile([row_count, hidden_size], block_size=[None, group_size]):
        block = x[t, g].float()
        scale = block.abs().amax(1).clamp(min=1e-8) / 127.0
        out[t, g] = torch.round(block / scale[:, None]).to(torch.int8)
        scales[t, g.id] = scale
    return out, scales


def compute_quantization_reference(x: Tensor, group_size: int) -> tuple[Tensor, Tensor]:
    groups = x.unflatten(1, (-1, group_size))
    scales = groups.abs().amax(2).clamp(min=1e-8) / 127.0
    return (groups / scales[:, :, None]).round().flatten(1).to(torch.int8), scales


@helion.kernel
def swiglu_projection(x: Tensor, gate_weight: Tensor, up_weight: Tensor) -> Tensor:
    out = x.new_empty([x.size(0), gate_weight.size(1)])
    for m, n in hl.tile(out.size()):
        gate = hl.zeros([m, n], dtype=torch.float32)
        up = hl.zeros([m, n], dtype=torch.float32)
        for k in hl.tile(x.size(1)):
            rows = x[m, k]
            gate = torch.addmm(gate, rows, gate_weight[k, n])
            up = torch.addmm(up, rows, up_weight[k, n])
        out[m, n] = (gate * torch.sigmoid(gate) * up).to(out.dtype)
    return out


def compute_swiglu_reference(x: Tensor, gate_weight: Tensor, up_weight: Tensor) -> Tensor:
    return torch.nn.functional.silu(x @ gate_weight) * (x @ up_weight)
