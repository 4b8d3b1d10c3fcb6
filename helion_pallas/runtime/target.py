"""Resolution of a `target` string to the backend and hardware of one call."""

import importlib.util
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax
import torch
from jax.experimental.pallas import tpu as pltpu
from jax.extend.backend import get_default_device

from helion_pallas.chips import CHIPS, DEFAULT_CHIP, Chip, Gpu
from helion_pallas.errors import PerformanceWarning

TARGETS = (
    "auto",
    "xla",
    "triton",
    *(
        f"{kind}{chip}"
        for kind in ("interpret", "tpu")
        for chip in ("", *(f":{name}" for name in CHIPS))
    ),
)


@dataclass(frozen=True)
class Target:
    """A backend: Pallas if `chip` is set, Triton if `gpu` is set, and otherwise plain JAX."""

    chip: Chip | None
    """The TPU for which Pallas code is generated."""
    interpret: bool = False
    gpu: Gpu | None = None
    is_jax_triton: bool = False
    """Whether JAX launches the Triton kernels, and not torch."""

    @property
    def is_xla(self) -> bool:
        return not (self.chip or self.gpu)


_XLA = Target(None)
_INSTALL_ADVICE = "Install helion_pallas[jax-gpu]."


def validate_target(target: str) -> None:
    """Raise `ValueError` unless `target` is one of `TARGETS`."""
    if target not in TARGETS:
        raise ValueError(f"target must be one of {', '.join(TARGETS)}; got {target!r}")


def resolve_target(target: str, arguments: Sequence[object]) -> Target:
    """Return the `Target` that `target` names. "auto" selects it by the devices of `arguments`."""
    kind, _, chip = target.partition(":")
    device = next((x.device for x in arguments if isinstance(x, torch.Tensor) and x.is_cuda), None)
    if kind == "triton" and any(isinstance(x, jax.Array) for x in arguments):
        if not _is_jax_triton_installed():
            raise ValueError(f"target 'triton' needs jax-triton for JAX arrays. {_INSTALL_ADVICE}")
        return _describe_jax_gpu_target(_find_cuda_device(arguments))
    if kind == "triton" or (kind == "auto" and device):
        return Target(None, gpu=describe_gpu(device))
    if kind == "auto":
        return _select_jax_target(arguments)
    if kind == "xla":
        return _XLA
    if kind == "interpret":
        return Target(CHIPS[chip or DEFAULT_CHIP], interpret=True)
    return Target(CHIPS[chip] if chip else _get_attached_chip(), interpret=False)


def describe_gpu(device: torch.device | None) -> Gpu:
    """Return the hardware limits of the CUDA `device`, or of an H100 if `device` is None."""
    if device is None:
        return Gpu()
    properties = torch.cuda.get_device_properties(device)
    return Gpu(
        shared_bytes=properties.shared_memory_per_block_optin,
        multiprocessors=properties.multi_processor_count,
        capability=10 * properties.major + properties.minor,
        device_index=device.index,
    )


def _describe_jax_gpu_target(device: Any) -> Target:
    """Return the target for JAX arrays on the CUDA `device`, or on an H100 if `device` is None."""
    if device is None:
        return Target(None, gpu=Gpu(), is_jax_triton=True)
    gpu = Gpu(
        shared_bytes=device.shared_memory_per_block_optin,
        multiprocessors=device.core_count,
        capability=int(device.compute_capability.replace(".", "")),
        # Checking a binary's shared memory needs torch's CUDA support to compile it.
        device_index=device.local_hardware_id if torch.cuda.is_available() else None,
    )
    return Target(None, gpu=gpu, is_jax_triton=True)


def _select_jax_target(arguments: Sequence[object]) -> Target:
    """Return Triton or Pallas if `arguments` are on a supported accelerator, else `xla`."""
    if device := _find_cuda_device(arguments):
        if _is_jax_triton_installed():
            return _describe_jax_gpu_target(device)
        reason = "Triton kernels need jax-triton for JAX arrays, and it is not installed"
        return _warn_and_select_xla(reason, _INSTALL_ADVICE)
    if not any(map(_is_on_tpu, arguments)):
        return _XLA
    if chip := _find_attached_chip():
        return Target(chip)
    return _warn_and_select_xla(
        f"Pallas code is generated only for {', '.join(CHIPS)}, and this TPU is none of them"
    )


def _warn_and_select_xla(reason: str, *advice: str) -> Target:
    sentences = f"{reason}, so the kernel uses the slower 'xla' target.", *advice
    warnings.warn(
        f"{' '.join(sentences)} Pass target='xla' to silence this.",
        PerformanceWarning,
        skip_file_prefixes=(str(Path(__file__).parents[1]),),
    )
    return _XLA


def _is_jax_triton_installed() -> bool:
    return importlib.util.find_spec("jax_triton") is not None


def _find_cuda_device(arguments: Sequence[object]) -> Any:
    """Return the first local CUDA device that a JAX array in `arguments` is on, or None.

    A tracer has no device, so it counts as being on JAX's default device.
    """
    for argument in arguments:
        if isinstance(argument, jax.core.Tracer):
            devices = [get_default_device()]
        elif isinstance(argument, jax.Array):
            devices = sorted(argument.sharding.addressable_devices, key=lambda device: device.id)
        else:
            continue
        for device in devices:
            if device.platform == "gpu" and "cuda" in device.client.platform_version:
                return device
    return None


def _is_on_tpu(argument: object) -> bool:
    if isinstance(argument, jax.core.Tracer):
        return pltpu.is_tpu_device()
    return isinstance(argument, jax.Array) and any(d.platform == "tpu" for d in argument.devices())


def _get_attached_version() -> pltpu.ChipVersion | None:
    return pltpu.get_tpu_info().chip_version if pltpu.is_tpu_device() else None


def _find_attached_chip() -> Chip | None:
    version = _get_attached_version()
    return next((chip for chip in CHIPS.values() if chip.version == version), None)


def _get_attached_chip() -> Chip:
    if chip := _find_attached_chip():
        return chip
    raise ValueError(
        f"target 'tpu' needs one of {', '.join(CHIPS)} attached, and found "
        f"{_get_attached_version() or 'no TPU'}. Name a chip, as in 'tpu:v6e', to trace or export "
        "for it, or run with 'xla' or 'interpret'."
    )
