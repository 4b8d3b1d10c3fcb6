"""The search space of Helion configs for the baseline."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Literal

import helion
import numpy as np

from helion_pallas.chips import round_up

type Loop = Literal["emit_pipeline", "fitted unroll", "single tile"]

_MAX_BLOCK_SIZE = 2048


@dataclass(frozen=True)
class Setting:
    """One Helion config, and the kernel variant that it applies to.

    Attributes:
        loop: `emit_pipeline` streams the inner loop's operands. `fitted unroll` keeps them in a
            VMEM window sized for the longest sequence. `single tile` has no inner loop.
        grouping: How many outer blocks one work item may hold.
        outer_block: Rows of the result in a tile.
        inner_block: Rows of the summed operands in a tile; 0 with no inner loop.
        transposed: Whether the outer rows run along lanes. See `tiles`.
    """

    loop: Loop
    grouping: Literal[1, 2]
    outer_block: int
    inner_block: int = 0
    transposed: bool = False

    @property
    def is_resident(self) -> bool:
        return self.loop == "fitted unroll"

    @property
    def fixed_block(self) -> int | None:
        """The tile size to pass as an argument, or None. A config allows only powers of two."""
        return self.outer_block if self.loop == "single tile" and self.grouping == 1 else None

    @property
    def config(self) -> helion.Config:
        blocks = [] if self.fixed_block else [self.outer_block, self.inner_block]
        return helion.Config(
            block_sizes=[size for size in blocks if size],
            pallas_loop_type="unroll" if self.is_resident else "emit_pipeline",
            pallas_worklist_grouping=self.grouping,
        )

    def get_neighbors(self) -> Iterator[Setting]:
        """Yield the settings that are one local search step from this one."""
        yield replace(self, transposed=not self.transposed)
        if self.loop == "single tile":
            return
        for factor in (2, 0.5):
            for field in ("inner_block", "outer_block"):
                if 16 <= (size := int(getattr(self, field) * factor)) <= _MAX_BLOCK_SIZE:
                    yield replace(self, **{field: size})  # type: ignore[arg-type]
        yield replace(self, loop="emit_pipeline" if self.is_resident else "fitted unroll")
        if self.grouping == 2:
            yield replace(self, grouping=1, outer_block=2 * self.outer_block)
        else:
            yield replace(self, grouping=2, outer_block=self.outer_block // 2)

    def __str__(self) -> str:
        blocks = f"{self.outer_block}x{self.inner_block or self.outer_block}"
        suffix = ", transposed" if self.transposed else ""
        return f"{self.loop}, grouping {self.grouping}, blocks {blocks}{suffix}"


# The settings that are compared by counts, on GDPA with no activation. Grouping 2 moves the same
# bytes as grouping 1 at twice the outer block and issues no more FLOPs, so most settings use it.
COUNTED_SETTINGS = (
    *(
        Setting("emit_pipeline", 2, outer, inner)
        for outer, inner in itertools.product((32, 64, 128, 256, 512), (32, 64, 128))
    ),
    Setting("emit_pipeline", 2, 16, 16),
    Setting("emit_pipeline", 2, 32, 16),
    Setting("emit_pipeline", 2, 512, 512),
    Setting("emit_pipeline", 2, 1024, 128),
    Setting("emit_pipeline", 2, 2048, 128),
    Setting("emit_pipeline", 1, 128, 128),
    Setting("emit_pipeline", 1, 512, 128),
    Setting("fitted unroll", 1, 16, 128),
    Setting("fitted unroll", 1, 128, 128),
    Setting("fitted unroll", 2, 32, 64),
    Setting("fitted unroll", 2, 256, 128),
    Setting("single tile", 1, 152),
    Setting("single tile", 2, 128),
)


def get_initial_settings(
    outer: np.ndarray, inner: np.ndarray, has_inner_loop: bool
) -> list[Setting]:
    """Return the local search's starting points for the loop extents `outer` and `inner`."""
    if not has_inner_loop:
        max_len = int(inner.max())
        if max_len > _MAX_BLOCK_SIZE:
            return []
        half_block = _round_down_to_power_of_two(max_len - 1)
        return [
            Setting("single tile", 1, round_up(max_len, 8)),
            Setting("single tile", 2, half_block),
        ]
    outer_block = min(_round_down_to_power_of_two(int(outer.mean())), 256)
    inner_block = min(max(_round_down_to_power_of_two(int(inner.mean())), 128), 512)
    loops: tuple[Loop, ...] = "emit_pipeline", "fitted unroll"
    return [Setting(x, 2, outer_block, inner_block, transposed=outer_block >= 128) for x in loops]


def _round_down_to_power_of_two(value: int) -> int:
    return 1 << (value.bit_length() - 1)
