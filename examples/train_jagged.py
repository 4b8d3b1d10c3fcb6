"""Train a small HSTU model on ragged sequences, and a copy that uses the reference attention.

It predicts the next byte of paragraphs from the language reference that comes with Python. Each
batch has a different token count, and none is padded. The attention has dropout and a learned
time bias, where a byte's timestamp is the number of its word. Only its forward kernel is written:
the compiler derives the gradients of `q`, `k`, `v` and the bias table.
"""

import argparse
import itertools
import random
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from pydoc_data.topics import topics

import helion
import helion.language as hl
import torch
import torch.nn.functional as F
from torch import Tensor, nn

import helion_pallas as hp
from helion_pallas.examples import dropout, harness

VOCABULARY_SIZE, MAX_LENGTH, HEAD_COUNT = 256, 512, 2
BUCKET_COUNT, DROPOUT_PROBABILITY = 16, 0.1
# With one tile size, the long code of the random number generator is compiled once for each loop.
CONFIG = hp.Config(block_sizes=(64, 64))
# Rounding differs between the two models, and training amplifies it.
TOLERANCE = 1e-3

type Attention = Callable[..., Tensor]
type Batch = tuple[Tensor, Tensor, Tensor]
"""`[tokens]` bytes, the `[tokens]` next bytes as labels, and `[sequences + 1]` offsets."""


@helion.kernel(static_shapes=True)
def attention_kernel(
    q: Tensor, k: Tensor, v: Tensor, bias: Tensor, times: Tensor, offsets: Tensor, seed: Tensor
) -> Tensor:
    """Return causal HSTU attention. `bias` has one entry for each difference of `times`."""
    out = torch.zeros_like(v)
    head_count, scale = q.size(1), q.size(2) ** -0.5
    for b, h in hl.grid([offsets.size(0) - 1, head_count]):
        for tq in hl.tile(offsets[b], offsets[b + 1]):
            acc = hl.zeros([tq, v.size(2)], dtype=torch.float32)
            for tk in hl.tile(offsets[b], offsets[b + 1]):
                bucket = (times[tq][:, None] - times[tk][None, :]).clamp(0, BUCKET_COUNT - 1)
                s = hl.dot(q[tq, h, :], k[tk, h, :].T, out_dtype=torch.float32) * scale
                is_causal = tq.index[:, None] >= tk.index[None, :]
                p = torch.where(is_causal, F.silu(s + bias[bucket]), 0.0)
                counters = dropout.get_counters(tq.index, tk.index, h, head_count)
                p = dropout.drop_weights(p, counters, seed, DROPOUT_PROBABILITY)
                acc = hl.dot(p.to(v.dtype), v[tk, h, :], acc=acc)
            out[tq, h, :] = (acc / MAX_LENGTH).to(out.dtype)
    return out


def compute_attention(*arguments: Tensor) -> Tensor:
    return hp.compile(attention_kernel, config=CONFIG)(*arguments)


def reference(
    q: Tensor, k: Tensor, v: Tensor, bias: Tensor, times: Tensor, offsets: Tensor, seed: Tensor
) -> Tensor:
    """Return the result of `attention_kernel` in plain torch."""
    out = torch.zeros_like(v)
    for rows in harness.get_sequence_slices(offsets):
        bucket = (times[rows, None] - times[rows]).clamp(0, BUCKET_COUNT - 1)
        s = torch.einsum("ihd,jhd->hij", q[rows], k[rows]) * q.size(2) ** -0.5
        p = F.silu(s + bias[bucket]).tril()
        p = dropout.reference(p, rows, rows, DROPOUT_PROBABILITY, int(seed))
        out[rows] = torch.einsum("hij,jhd->ihd", p, v[rows]) / MAX_LENGTH
    return out


class Layer(nn.Module):
    """HSTU's layer: one projection, attention with no softmax, and a gate in place of an MLP."""

    def __init__(self, attention: Attention, hidden_size: int) -> None:
        super().__init__()
        self.attention = attention
        self.time_bias = nn.Parameter(torch.zeros(BUCKET_COUNT))
        self.input_projection = nn.Linear(hidden_size, 4 * hidden_size)
        self.output_projection = nn.Linear(hidden_size, hidden_size)

    def forward(self, x: Tensor, times: Tensor, offsets: Tensor, seed: Tensor) -> Tensor:
        gate, *qkv = F.silu(self.input_projection(F.layer_norm(x, x.shape[1:]))).chunk(4, 1)
        q, k, v = (part.unflatten(1, (HEAD_COUNT, -1)) for part in qkv)
        attention_out = self.attention(q, k, v, self.time_bias, times, offsets, seed).flatten(1)
        return x + self.output_projection(F.layer_norm(attention_out, x.shape[1:]) * gate)


class Model(nn.Module):
    """A byte-level language model, from `[tokens]` ids to `[tokens, VOCABULARY_SIZE]` logits."""

    def __init__(self, attention: Attention, layer_count: int = 2, hidden_size: int = 64) -> None:
        super().__init__()
        self.token_embedding = nn.Embedding(VOCABULARY_SIZE, hidden_size)
        self.position_embedding = nn.Embedding(MAX_LENGTH, hidden_size)
        self.layers = nn.ModuleList(Layer(attention, hidden_size) for _ in range(layer_count))
        self.head = nn.Sequential(
            nn.LayerNorm(hidden_size), nn.Linear(hidden_size, VOCABULARY_SIZE)
        )

    def forward(self, tokens: Tensor, offsets: Tensor, generator: torch.Generator) -> Tensor:
        positions = torch.arange(len(tokens)) - offsets[:-1].repeat_interleave(offsets.diff())
        x = self.token_embedding(tokens) + self.position_embedding(positions)
        times = (tokens == ord(" ")).cumsum(0, dtype=torch.int32)
        for layer in self.layers:
            seed = torch.randint(dropout.SEED_LIMIT, [1], dtype=torch.int32, generator=generator)
            x = layer(x, times, offsets, seed)
        return self.head(x)


def generate_batches(sequence_count: int) -> Iterator[Batch]:
    """Yield an endless, seeded series of batches, each of `sequence_count` paragraphs."""
    paragraphs = (" ".join(x.split()) for text in topics.values() for x in text.split("\n\n"))
    texts = [text.encode()[: MAX_LENGTH + 1] for text in dict.fromkeys(paragraphs) if len(text) > 1]
    generator = random.Random(0)
    while True:
        rows = [torch.tensor(list(text)) for text in generator.choices(texts, k=sequence_count)]
        tokens, labels = torch.cat([x[:-1] for x in rows]), torch.cat([x[1:] for x in rows])
        yield tokens, labels, harness.make_offsets(len(x) - 1 for x in rows)


def train_model(attention: Attention, data: Iterable[Batch]) -> Iterator[float]:
    """Train a new model on `data`, from seeded initial weights, and yield each step's loss."""
    with torch.random.fork_rng():
        torch.manual_seed(0)
        model = Model(attention)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    generator = torch.Generator().manual_seed(0)
    for tokens, labels, offsets in data:
        loss = F.cross_entropy(model(tokens, offsets, generator), labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        yield loss.item()


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=harness.parse_positive_int, default=100)
    parser.add_argument(
        "--sequences", type=harness.parse_positive_int, default=16, help="in each batch"
    )
    options = parser.parse_args(argv)
    data = list(itertools.islice(generate_batches(options.sequences), options.steps))
    loss_curves = (train_model(x, data) for x in (compute_attention, reference))
    print("Step  Tokens    kernel  reference")
    differences = []
    for step, (batch, loss, expected) in enumerate(zip(data, *loss_curves, strict=True), 1):
        differences.append(abs(loss - expected))
        if step == 1 or step % max(options.steps // 10, 1) == 0:
            print(f"{step:4}  {len(batch[0]):6}  {loss:8.4f}  {expected:9.4f}", flush=True)
        if not differences[-1] <= TOLERANCE:
            sys.exit(f"MISMATCH: at step {step}, the losses are {loss} and {expected}.")
    print(f"The losses differ by at most {max(differences):.1e}.")


if __name__ == "__main__":
    main()
