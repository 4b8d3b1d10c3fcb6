"""Sentences that describe schedules, for `hp.explain`."""

from collections.abc import Iterator

from helion_pallas.ir.nest import AttentionLoopNest


def describe_block_skipping(nest: AttentionLoopNest) -> Iterator[str]:
    if nest.inner and nest.inner.sparsity:
        yield f"Tiles of `{nest.inner.index.name}` that are fully masked are skipped."


def format_count(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"
