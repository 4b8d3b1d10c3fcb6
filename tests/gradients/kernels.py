"""Kernels with the loop structures of training workloads, and their plain references."""

import itertools

import helion
import helion.language as hl
import torch


def get_row_slices(offsets):
    return [slice(*pair) for pair in itertools.pairwise(offsets.tolist())]


@helion.kernel
def grouped_attention(q, k, v, offsets, scale):
    """Compute causal GQA with `exp2`, and with a key loop that ends at the query tile."""
    out = torch.zeros_like(q)
    group_size = q.size(1) // k.size(1)
    for b, h in hl.grid([offsets.size(0) - 1, q.size(1)]):
        for tq in hl.tile(offsets[b], offsets[b + 1]):
            row_max = hl.full([tq], -1e30, dtype=torch.float32)
            row_sum = hl.zeros([tq], dtype=torch.float32)
            acc = hl.zeros([tq, v.size(2)], dtype=torch.float32)
            for tk in hl.tile(offsets[b], tq.end):
                s = hl.dot(q[tq, h, :], k[tk, h // group_size, :].T, out_dtype=torch.float32)
                s = s * (scale * 1.4426950408889634)
                s = torch.where(tq.index[:, None] >= tk.index[None, :], s, float("-inf"))
                new_max = torch.maximum(s.amax(1), row_max)
                p, alpha = torch.exp2(s - new_max[:, None]), torch.exp2(row_max - new_max)
                acc = hl.dot(p.to(v.dtype), v[tk, h // group_size, :], acc=alpha[:, None] * acc)
                row_sum, row_max = p.sum(1) + row_sum * alpha, new_max
            out[tq, h, :] = (acc / row_sum[:, None]).to(out.dtype)
    return out


def compute_grouped_attention(q, k, v, offsets, scale):
    out = torch.zeros_like(q)
    for rows in get_row_slices(offsets):
        keys, values = (x[rows].repeat_interleave(q.size(1) // k.size(1), 1) for x in (k, v))
        s = torch.einsum("ihd,jhd->hij", q[rows], keys) * scale
        s = s.masked_fill(torch.ones(s.shape[1:], dtype=torch.bool).triu(1), -torch.inf)
        out[rows] = torch.einsum("hij,jhd->ihd", s.softmax(-1), values)
    return out


@helion.kernel
def softmax_state(x, offsets):
    """Return the maximum and the rescaled sum themselves, which a shift does change."""
    maxima = x.new_zeros([offsets.size(0) - 1, x.size(1)])
    sums = torch.zeros_like(maxima)
    for b in hl.grid(maxima.size(0)):
        column_max = hl.full([x.size(1)], -9.0, dtype=torch.float32)
        column_sum = hl.full([x.size(1)], 1.0, dtype=torch.float32)
        for t in hl.tile(offsets[b], offsets[b + 1]):
            new_max = torch.maximum(column_max, x[t, :].amax(0))
            p = torch.exp(x[t, :] - new_max[None, :])
            column_sum = column_sum * torch.exp(column_max - new_max) + p.sum(0)
            column_max = new_max
        maxima[b, :], sums[b, :] = column_max, column_sum
    return maxima, sums


def compute_softmax_state(x, offsets):
    parts = [
        torch.cat([x[rows], x.new_full((1, x.size(1)), -9)]) for rows in get_row_slices(offsets)
    ]
    sums = [(part - part.amax(0)).exp().sum(0) for part in parts]
    return torch.stack([part.amax(0) for part in parts]), torch.stack(sums)


@helion.kernel
def chunked_scan(q, k, v, log_decay, initial_state, offsets):
    """Compute Mamba-2's state space duality, with a `[head_dim, head_dim]` state."""
    out, final_state = torch.zeros_like(v), torch.zeros_like(initial_state)
    for b, h in hl.grid([offsets.size(0) - 1, q.size(1)]):
        state = initial_state[b, h, :, :]
        for t in hl.tile(offsets[b], offsets[b + 1], block_size=16):
            cumulative, total = torch.cumsum(log_decay[t, h], 0), log_decay[t, h].sum(0)
            is_causal = t.index[:, None] >= t.index[None, :]
            decay = torch.where(
                is_causal, torch.exp(cumulative[:, None] - cumulative[None, :]), 0.0
            )
            scores = (q[t, h, :] @ k[t, h, :].T) * decay
            carried = (q[t, h, :] @ state) * torch.exp(cumulative)[:, None]
            out[t, h, :] = scores @ v[t, h, :] + carried
            decayed_keys = k[t, h, :] * torch.exp(total - cumulative)[:, None]
            state = decayed_keys.T @ v[t, h, :] + state * torch.exp(total)
        final_state[b, h, :, :] = state
    return out, final_state


def compute_chunked_scan(q, k, v, log_decay, initial_state, offsets):
    out, final_states = torch.zeros_like(v), []
    for state, rows in zip(initial_state, get_row_slices(offsets), strict=True):
        for i in range(rows.start, rows.stop):
            state = state * log_decay[i].exp()[:, None, None] + k[i, :, :, None] * v[i, :, None, :]
            out[i] = torch.einsum("hk,hkv->hv", q[i], state)
        final_states.append(state)
    return out, torch.stack(final_states)


@helion.kernel
def biased_attention(q, k, v, bias_table, timestamps, offsets):
    """Compute sigmoid attention with a bias that a difference of timestamps selects."""
    out = torch.zeros_like(v)
    for b, h in hl.grid([offsets.size(0) - 1, q.size(1)]):
        for tq in hl.tile(offsets[b], offsets[b + 1]):
            acc = hl.zeros([tq, v.size(2)], dtype=torch.float32)
            for tk in hl.tile(offsets[b], offsets[b + 1]):
                bucket = (timestamps[tq][:, None] - timestamps[tk][None, :]).clamp(0, 7)
                s = q[tq, h, :] @ k[tk, h, :].T + bias_table[bucket]
                p = torch.where(tq.index[:, None] >= tk.index[None, :], torch.sigmoid(s), 0.0)
                acc = acc + p @ v[tk, h, :]
            out[tq, h, :] = acc
    return out


def compute_biased_attention(q, k, v, bias_table, timestamps, offsets):
    out = torch.zeros_like(v)
    for rows in get_row_slices(offsets):
        bucket = (timestamps[rows, None] - timestamps[rows]).clamp(0, 7)
        s = torch.einsum("ihd,jhd->hij", q[rows], k[rows]) + bias_table[bucket]
        out[rows] = torch.einsum("hij,jhd->ihd", s.sigmoid().tril(), v[rows])
    return out


@helion.kernel
def sum_shared_ranges(x, weights, begins, ends):
    """Sum over ranges that may overlap, as the shared prefixes of sequences do."""
    out = x.new_zeros([begins.size(0), x.size(1)])
    for b in hl.grid(begins.size(0)):
        total = hl.zeros([x.size(1)], dtype=torch.float32)
        for t in hl.tile(begins[b], ends[b]):
            total = total + (x[t, :] * weights[None, :]).sin().sum(0)
        out[b, :] = total
    return out


def compute_shared_range_sums(x, weights, begins, ends):
    ranges = zip(begins.tolist(), ends.tolist(), strict=True)
    return torch.stack([(x[begin:end] * weights).sin().sum(0) for begin, end in ranges])


@helion.kernel
def scale_in_place(x, weights, offsets):
    for b in hl.grid(offsets.size(0) - 1):
        for t in hl.tile(offsets[b], offsets[b + 1]):
            x[t, :] = x[t, :].tanh() * weights[None, :]
    return x


def compute_scaled_in_place(x, weights, offsets):
    rows = slice(offsets[0], offsets[-1])
    x[rows] = x[rows].clone().tanh() * weights
    return x


@helion.kernel
def look_up_rows(table, ids):
    out = table.new_empty([ids.size(0), table.size(1)])
    for t in hl.tile(ids.size(0)):
        out[t, :] = table[ids[t], :]
    return out


@helion.kernel
def attend_with_normalized_state(q, k, v, offsets):
    """Attend with an accumulator that each iteration normalizes, which makes a sequential scan."""
    out = torch.zeros_like(q)
    for b in hl.grid(offsets.size(0) - 1):
        for tq in hl.tile(offsets[b], offsets[b + 1]):
            row_max, row_sum = hl.full([tq], float("-inf")), hl.full([tq], 0.0)
            acc = hl.full([tq, v.size(1)], 0.0)
            for tk in hl.tile(offsets[b], offsets[b + 1]):
                s = q[tq, :] @ k[tk, :].T
                new_max = torch.maximum(row_max, s.amax(1))
                p, old_sum = torch.exp(s - new_max[:, None]), row_sum * torch.exp(row_max - new_max)
                row_sum, row_max = old_sum + p.sum(1), new_max
                acc = (acc * old_sum[:, None] + p @ v[tk, :]) / row_sum[:, None]
            out[tq, :] = acc
    return out


@helion.kernel
def attend_to_earlier_sequences(q, k, v, offsets):
    """Attend with one online softmax that spans two nested loops."""
    out = torch.zeros_like(q)
    for b in hl.grid(offsets.size(0) - 1):
        for tq in hl.tile(offsets[b], offsets[b + 1]):
            row_max, row_sum = hl.full([tq], -1e30), hl.full([tq], 0.0)
            acc = hl.full([tq, v.size(1)], 0.0)
            for earlier in hl.grid(b + 1):
                for tk in hl.tile(offsets[earlier], offsets[earlier + 1]):
                    s = q[tq, :] @ k[tk, :].T
                    new_max = torch.maximum(row_max, s.amax(1))
                    p, alpha = torch.exp(s - new_max[:, None]), torch.exp(row_max - new_max)
                    acc = acc * alpha[:, None] + p @ v[tk, :]
                    row_sum, row_max = alpha * row_sum + p.sum(1), new_max
            out[tq, :] = acc / row_sum[:, None]
    return out


@helion.kernel
def overwrite_and_recur(x, y, z, offsets):
    """Overwrite an output with three stores, and pass a recurrence's state through memory."""
    products, states = torch.zeros_like(x), torch.zeros_like(x)
    for b in hl.grid(offsets.size(0) - 1):
        for factor in hl.grid(3):
            for t in hl.tile(offsets[b], offsets[b + 1]):
                products[t, :] = x[t, :] * y[t, :] * factor
        for row in hl.grid(offsets[b] + 1, offsets[b + 1]):
            states[row, :] = torch.tanh(states[row - 1, :] * z[row, :] + y[row, :])
    return products, states
