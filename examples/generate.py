"""Serve a pretrained chat model through ragged paged attention, and compare with transformers.

Each step packs its tokens into one row with no padding: one for each sequence that is decoding,
then as much of the waiting prompts as fits. transformers runs everything except attention and its
cache.
"""

import argparse
import functools
import os
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from helion_pallas.examples import harness, paging
from helion_pallas.examples.arguments import reject_options, require_integer
from helion_pallas.examples.ragged_paged_attention import get_kv_cache_shape, ragged_paged_attention

try:
    import transformers
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        "this example needs transformers: pip install 'helion_pallas[models]'", name=error.name
    ) from None

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PAGE_SIZE, CHUNK = 16, 256

_LONG_PASSAGE = (
    "The ferry left the harbour at six with forty passengers and a cargo of flour. Fog came down "
    "an hour later, so the captain slowed to four knots and sounded the horn every two minutes. "
    "Near the lighthouse the port engine overheated, and the mate found weed in its intake. They "
    "anchored, cleared it, and reached the island at noon, three hours late. The baker was waiting "
    "on the pier with a cart, and had bread in the shop by evening."
)
PROMPTS = (
    "Why is the sky blue?",
    "Write a Python function that reverses a linked list.",
    f"Retell this as a story for children. {_LONG_PASSAGE}",
    "Give me three tips for a first marathon, with a reason for each.",
    "I have eggs, rice, two carrots and half an onion, and twenty minutes. What can I cook?",
    "Explain how a hash table works.",
    f"Write a letter of apology from the ferry company to its passengers. {_LONG_PASSAGE}",
    "My tomato plants have yellow leaves at the bottom, though I water them every morning and they "
    "get six hours of sun. What might be wrong, and what should I try first?",
)

type Tokens = list[int]


@dataclass
class Step:
    """The inputs that the attention of every layer shares in one scheduler step."""

    caches: dict[int, Tensor]
    """The KV cache of each layer, by layer index. Each is allocated on first use."""
    page_count: int
    tables: tuple[Tensor, Tensor, Tensor, Tensor]
    """`kv_lens`, `page_indices`, `cu_q_lens` and `distribution`."""
    padded_token_count: int
    """Attention's arrays are padded to this, so that it compiles for two shapes only."""
    target: str


def attend(
    module: Any, q: Tensor, k: Tensor, v: Tensor, _: None, *, step: Step, **options: Any
) -> tuple[Tensor, None]:
    """Run ragged paged attention as an attention function of transformers.

    `q`, `k` and `v` are `[1, heads, tokens, head_dim]`. Returns the `[1, tokens, heads, head_dim]`
    output, and None for the attention weights.
    """
    reject_options(s_aux=options.get("s_aux") is not None)
    (_batch, kv_head_count, token_count, head_dim), layer = k.shape, module.layer_idx
    if layer not in step.caches:
        shape = get_kv_cache_shape(step.page_count, PAGE_SIZE, kv_head_count, head_dim, k.dtype)
        step.caches[layer] = k.new_zeros(shape)
    q, k, v = (
        F.pad(x[0].transpose(0, 1), (0, 0, 0, 0, 0, step.padded_token_count - token_count))
        for x in (q, k, v)
    )
    out, _cache = ragged_paged_attention(
        *(q.contiguous(), k.contiguous(), v.contiguous(), step.caches[layer]),
        *step.tables,
        sm_scale=options.get("scaling") or head_dim**-0.5,
        sliding_window=options.get("sliding_window"),
        soft_cap=options.get("softcap"),
        target=step.target,
    )
    return out[None, :token_count], None


@contextmanager
def use_paged_attention(model: Any) -> Iterator[None]:
    """Make `attend` the attention function of `model` inside the context."""
    transformers.AttentionInterface.register("helion_pallas_serving", attend)
    previous_implementation = model.config._attn_implementation
    model.set_attn_implementation("helion_pallas_serving")
    try:
        yield
    finally:
        model.set_attn_implementation(previous_implementation)


@dataclass
class Request:
    """A prompt and its reply so far. The first `cached` of their tokens are in the KV cache."""

    prompt: Tokens
    reply: Tokens = field(default_factory=list)
    cached: int = 0
    is_done: bool = False

    def get_uncached_tokens(self) -> Tokens:
        """Return the tokens that are not yet in the KV cache, or none if the request is done."""
        return [] if self.is_done else (self.prompt + self.reply)[self.cached :]


def schedule_step(requests: Sequence[Request], chunk: int) -> list[Tokens]:
    """Return the tokens of each request to run in the next step, at most `chunk` in total.

    Requests are served in order, so those that are decoding come before those in prefill.
    """
    scheduled_tokens = []
    for request in requests:
        scheduled_tokens.append(request.get_uncached_tokens()[:chunk])
        chunk -= len(scheduled_tokens[-1])
    return scheduled_tokens


@torch.no_grad()
def generate_replies(
    model: Any, prompts: Sequence[Tokens], new_tokens: int, chunk: int = CHUNK, target: str = "auto"
) -> list[Tokens]:
    """Return the greedy reply to each prompt, computed in steps of at most `chunk` tokens."""
    require_integer("new_tokens", new_tokens, minimum=1)
    require_integer("chunk", chunk, minimum=1)
    if not prompts or not all(prompts):
        raise ValueError("`prompts` must hold at least one prompt, each of at least one token")
    requests, stop_ids = [Request(list(prompt)) for prompt in prompts], get_stop_tokens(model)
    page_table, page_count = paging.make_shuffled_page_table(
        [len(x) + new_tokens for x in prompts], PAGE_SIZE
    )
    distribution = torch.tensor([0, 0, len(requests)], dtype=torch.int32)
    caches = dict[int, Tensor]()
    with use_paged_attention(model):
        while any(scheduled_tokens := schedule_step(requests, chunk)):
            active = [
                (r, tokens) for r, tokens in zip(requests, scheduled_tokens, strict=True) if tokens
            ]
            token_ids = [token for tokens in scheduled_tokens for token in tokens]
            positions = [r.cached + i for r, tokens in active for i in range(len(tokens))]
            for request, tokens in active:
                request.cached += len(tokens)
            kv_lens = torch.tensor([request.cached for request in requests], dtype=torch.int32)
            cu_q_lens = harness.make_offsets(map(len, scheduled_tokens))
            padded_token_count = len(requests) if len(token_ids) <= len(requests) else chunk
            sampled_requests = [
                b
                for b, r in enumerate(requests)
                if scheduled_tokens[b] and not r.get_uncached_tokens()
            ]
            logits = model(
                torch.tensor([token_ids], device=model.device),
                position_ids=torch.tensor([positions], device=model.device),
                logits_to_keep=cu_q_lens[1:][sampled_requests] - 1,
                use_cache=False,
                step=Step(
                    caches,
                    page_count,
                    (kv_lens, page_table.flatten(), cu_q_lens, distribution),
                    padded_token_count,
                    target,
                ),
            ).logits
            if len(caches) != model.config.num_hidden_layers:
                raise ValueError(
                    f"{type(model).__name__} cannot be served: only {len(caches)} of its layers "
                    "use transformers' attention interface"
                )
            for b, token in zip(sampled_requests, logits[0].argmax(-1).tolist(), strict=True):
                requests[b].reply.append(token)
                requests[b].is_done = token in stop_ids or len(requests[b].reply) == new_tokens
    return [request.reply for request in requests]


def get_stop_tokens(model: Any) -> Tokens:
    """Return the end-of-sequence token ids of `model`."""
    stop_ids = model.generation_config.eos_token_id
    return [stop_ids] if isinstance(stop_ids, int) else list(stop_ids or ())


def reference(model: Any, prompts: Sequence[Tokens], new_tokens: int) -> list[Tokens]:
    """Return the greedy replies from transformers alone, on a left-padded batch."""
    ids = pad_sequence([*map(torch.tensor, prompts)], True, -1, "left").to(model.device)
    ids, mask = ids.clamp(min=0), (ids >= 0).long()
    greedy = {"do_sample": False, "repetition_penalty": 1.0, "pad_token_id": 0}
    padded = model.generate(ids, attention_mask=mask, max_new_tokens=new_tokens, **greedy)
    stop_ids = get_stop_tokens(model)
    replies = []
    for row in padded[:, ids.size(1) :].tolist():
        stop_positions = [i for i, token in enumerate(row) if token in stop_ids]
        replies.append(row[: stop_positions[0] + 1] if stop_positions else row)
    return replies


def load_model_and_prompts(name: str, texts: Sequence[str]) -> tuple[Any, Any, list[Tokens]]:
    """Return the float32 model `name`, its tokenizer, and the token ids of each of `texts`.

    Each text is a user's turn if the tokenizer has a chat template.
    """
    tokenizer: Any = transformers.AutoTokenizer.from_pretrained(name)
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    if not tokenizer.chat_template:
        return model, tokenizer, tokenizer(list(texts)).input_ids
    chats = [[{"role": "user", "content": text}] for text in texts]
    turns = tokenizer.apply_chat_template(chats, add_generation_prompt=True)
    return model, tokenizer, turns.input_ids


def report_throughput(
    runs: dict[str, Callable[[], list[Tokens]]], token_count: int, rounds: int
) -> None:
    """Time each of `runs`, which generate `token_count` tokens, and print its best rate."""
    seconds: dict[str, list[float]] = {name: [] for name in runs}
    for _ in range(rounds):
        for name, run in runs.items():
            started = time.perf_counter()
            run()
            seconds[name].append(time.perf_counter() - started)
    print(f"\nMeasured on {os.process_cpu_count()} CPU cores, prefill included, best of {rounds}:")
    for name, times in seconds.items():
        print(f"  {name}: {token_count / min(times):.1f} new tokens a second")


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompts", nargs="*", default=PROMPTS, help="default: eight built in")
    parser.add_argument("--model", default=MODEL, help=f"a name or a directory (default: {MODEL})")
    parser.add_argument(
        "--new-tokens", type=harness.parse_positive_int, default=32, help="for each prompt"
    )
    parser.add_argument(
        "--chunk", type=harness.parse_positive_int, default=CHUNK, help="tokens in a step"
    )
    parser.add_argument("--rounds", type=harness.parse_positive_int, default=2, help="of timing")
    options = parser.parse_args(argv)
    try:
        model, tokenizer, prompts = load_model_and_prompts(options.model, options.prompts)
    except OSError as error:
        sys.exit(f"Cannot load {options.model}: {error}")
    arguments = model, prompts, options.new_tokens
    runs: dict[str, Callable[[], list[Tokens]]] = {
        "ragged paged attention": functools.partial(generate_replies, *arguments, options.chunk),
        "transformers, padded": functools.partial(reference, *arguments),
    }
    replies, expected = (run() for run in runs.values())
    for text, prompt, reply in zip(options.prompts, prompts, replies, strict=True):
        print(f"\n[{len(prompt)} tokens] {text:.80}")
        print(tokenizer.decode(reply, skip_special_tokens=True))
    if replies != expected:
        sys.exit("\nMISMATCH: transformers chooses other tokens.")
    token_count = sum(map(len, replies))
    print(f"\nAll {token_count} new tokens of {len(prompts)} prompts equal those of transformers.")
    report_throughput(runs, token_count, options.rounds)


if __name__ == "__main__":
    main()
