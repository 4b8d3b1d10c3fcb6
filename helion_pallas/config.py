"""`Config`, the performance options of a kernel."""

from dataclasses import dataclass, fields
from typing import Literal

from helion_pallas.chips import SUBLANES


@dataclass(frozen=True, kw_only=True)
class Config:
    """Overrides for the schedule. The compiler chooses each field that is None for the chip.

    Pairs are (outer tile loop, inner tile loop): (queries, keys) in a forward attention kernel.
    """

    block_sizes: tuple[int, int] | None = None
    """Rows in the largest compute tile. Partial tiles use a half or a quarter of that size."""

    fetch_sizes: tuple[int, int] | None = None
    """Rows in the largest DMA, a multiple of the block size. Short sequences share a DMA."""

    resident_rows: int | None = None
    """Inner-loop rows of a sequence kept in VMEM, rounded up to a multiple of the fetch size."""

    transpose: bool | None = None
    """On a TPU, compute with the outer tile's rows along the lanes: `v.T @ p.T` for `p @ v`."""

    scheduler: Literal["batched", "stacked"] | None = None
    """On a TPU, how blocks (pairs of an outer and an inner tile) are assigned to `lanes`.

    With "batched", each lane processes one outer tile to its end. With "stacked", the lanes take
    consecutive blocks. Setting it selects the schedule for pages, even for a kernel without pages.
    """

    lanes: int | None = None
    """On a TPU, the maximum number of blocks that one step computes together."""

    matmul_precision: Literal["float32", "bfloat16"] = "float32"
    """With "bfloat16", float32 matmul operands are rounded to it. Accumulation stays in float32."""

    constrain_layout: bool = False
    """On `xla`, lay out transposed the result of each matmul that contracts a tile, such as `P V`.
    """

    force_fusion: bool = False
    """On `xla`, fuse a matmul with the elementwise operations that produce the next one's operand.

    If a row maximum also needs the first matmul's result, that matmul is computed twice.
    """

    num_warps: int | None = None
    """On a GPU, the number of warps that compute one tile: a power of two up to 32."""

    num_stages: int | None = None
    """On a GPU, the number of software pipeline stages for the inner loop's loads."""

    tma: bool | None = None
    """On a GPU from sm_90 on, whether contiguous blocks move through TMA descriptors."""

    def __repr__(self) -> str:
        overridden = (x.name for x in fields(self) if getattr(self, x.name) != x.default)
        return f"Config({', '.join(f'{name}={getattr(self, name)!r}' for name in overridden)})"

    def __post_init__(self) -> None:
        for field in ("block_sizes", "fetch_sizes"):
            pair = getattr(self, field)
            if pair is None:
                continue
            if not (
                isinstance(pair, tuple | list)
                and len(pair) == 2
                and all(_is_positive_int(size) and size % SUBLANES == 0 for size in pair)
            ):
                raise ValueError(
                    f"{field} must be two positive multiples of {SUBLANES}, for the outer and "
                    f"the inner tile loop; got {pair!r}"
                )
            object.__setattr__(self, field, tuple(pair))
        for field in ("resident_rows", "lanes", "num_warps", "num_stages"):
            if (count := getattr(self, field)) is not None and not _is_positive_int(count):
                raise ValueError(f"{field} must be a positive int; got {count!r}")
        if self.num_warps not in (None, 1, 2, 4, 8, 16, 32):
            raise ValueError(f"num_warps must be a power of two up to 32; got {self.num_warps}")
        for field in ("transpose", "tma"):
            if (flag := getattr(self, field)) is not None and type(flag) is not bool:
                raise ValueError(f"{field} must be True, False or None; got {flag!r}")
        for field in ("constrain_layout", "force_fusion"):
            if type(getattr(self, field)) is not bool:
                raise ValueError(f"{field} must be True or False; got {getattr(self, field)!r}")
        if self.scheduler not in (None, "batched", "stacked"):
            raise ValueError(f"scheduler must be 'batched' or 'stacked'; got {self.scheduler!r}")
        if self.matmul_precision not in ("float32", "bfloat16"):
            raise ValueError(
                f"matmul_precision must be 'float32' or 'bfloat16'; got {self.matmul_precision!r}"
            )


def _is_positive_int(size: object) -> bool:
    return type(size) is int and size > 0
