"""The supported chips, and the tiled layout of arrays in a TPU's memory."""

import math
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import jax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

LANES = 128
SUBLANES = 8


@dataclass(frozen=True)
class Gpu:
    """The limits of a GPU. The defaults are those of an H100."""

    shared_bytes: int = 227 * 1024
    """The maximum shared memory of one program."""
    multiprocessors: int = 132
    capability: int = 90
    """The compute capability: 80 for sm_80."""
    device_index: int | None = None
    """The CUDA device for which Triton can compile, or None if there is none."""

    @property
    def has_tma(self) -> bool:
        return self.capability >= 90

    @property
    def has_float8_e4m3(self) -> bool:
        return self.capability >= 89


@dataclass(frozen=True)
class Chip:
    """One TensorCore of a TPU generation. Capacities and rates are JAX's own, per core."""

    name: str
    device_kind: str
    version: pltpu.ChipVersion
    cores: int = 1
    """TensorCores that one kernel can use. The two of a 7x are separate devices."""

    @property
    def info(self) -> pltpu.TpuInfo:
        return pltpu.get_tpu_info_for_chip(self.version, 1)

    @property
    def smem_budget_bytes(self) -> int:
        """The bytes of SMEM above which a kernel's scalar register spills go to HBM.

        XLA gives a kernel 60% of SMEM, and the spills need 32 KiB of that. The figures are those of
        `smem_budget_bytes` in tokamax's routing_moe.
        """
        return int(0.6 * self.info.smem_capacity_bytes) - (32 << 10)

    def as_default(self) -> AbstractContextManager[Any]:
        """Return a context in which JAX traces and lowers as if this chip were attached."""
        device = jax.sharding.AbstractDevice(self.device_kind, num_cores=self.cores, platform="tpu")
        mesh = jax.sharding.AbstractMesh((), (), abstract_device=device)
        return jax.sharding.use_abstract_mesh(mesh)

    def compute_roofline_seconds(self, hbm_bytes: float, flops: float) -> float:
        """Return the longer of the times for `hbm_bytes` and bfloat16 `flops`, at peak rates."""
        info = self.info
        return max(hbm_bytes / info.mem_bw_bytes_per_second, flops / info.bf16_ops_per_second)

    def get_tile_rows(self, rows: int, itemsize: int) -> int:
        """Return the row count of a memory tile, for an array whose dimension -2 has size `rows`.

        A large tile, of `SUBLANES` packed rows, is used only if it divides `rows`. An array is
        therefore never padded past the next multiple of `SUBLANES`.
        """
        packing = max(4 // itemsize, 1)
        allows_large_tiles = self.info.generation >= 7 or itemsize == 1
        if allows_large_tiles and rows % (SUBLANES * packing) == 0:
            return SUBLANES * packing
        return min(SUBLANES, max(packing, pl.next_power_of_2(max(rows, 1))))

    def get_padded_bytes(self, shape: Sequence[int], itemsize: int) -> int:
        """Return the bytes of an array in VMEM or HBM, including the padding of its tiles."""
        *leading, rows, columns = (1, 1, *shape)
        rows = round_up(rows, self.get_tile_rows(rows, itemsize))
        return math.prod(leading) * rows * round_up(columns, LANES) * itemsize


CHIPS = {
    chip.name: chip
    for chip in (
        Chip("v5e", "TPU v5 lite", pltpu.ChipVersion.TPU_V5E),
        Chip("v5p", "TPU v5", pltpu.ChipVersion.TPU_V5P, cores=2),
        Chip("v6e", "TPU v6 lite", pltpu.ChipVersion.TPU_V6E),
        Chip("7x", "TPU7x", pltpu.ChipVersion.TPU_7X),
    )
}
DEFAULT_CHIP = "v6e"


def get_chip(name: str) -> Chip:
    """Return the chip called `name`, such as `v6e`, or raise `ValueError`."""
    if name not in CHIPS:
        raise ValueError(f"unknown chip {name!r}; the chips are {', '.join(CHIPS)}")
    return CHIPS[name]


def round_up(size: int, multiple: int) -> int:
    """Return the smallest multiple of `multiple` that is at least `size`."""
    return -(-size // multiple) * multiple
