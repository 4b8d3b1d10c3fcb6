"""Tokamax's splash attention kernel, called the way its `dot_product_attention` calls it."""

import functools
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp

from benchmarks.baselines.baseline import Baseline, Call, Setting, make_doubling_range
from benchmarks.baselines.tokamax_import import import_tokamax_module
from benchmarks.common.backward import build_backward
from benchmarks.inputs.serving_mixes import make_abstract_array
from benchmarks.inputs.training_kernels import DIRECTIONS
from helion_pallas.chips import Chip

# Maps the name of a case to its direction, sequence count and sequence length.
CASES = {
    f"{direction}, {count} x {length:,}": (direction, count, length)
    for direction in DIRECTIONS
    for count, length in ((16, 4096), (4, 16_384))
}


@functools.cache
def _import_splash_modules() -> tuple[ModuleType, ModuleType]:
    """Return splash attention's kernel module and mask module."""
    kernel, masks = (f"splash_attention.splash_attention_{name}" for name in ("kernel", "mask"))
    return import_tokamax_module(kernel), import_tokamax_module(masks)


@dataclass(frozen=True)
class BlockConfig:
    """The block sizes and operand layouts of splash attention."""

    q: int
    kv: int
    kv_compute: int
    token_minor: str = ""
    """The operands, as letters of "qkv", whose minor (lane) axis is tokens instead of head_dim."""
    skip_diagonal: bool = False


def build_attention(
    length: int, causal: bool, blocks: BlockConfig, head_major: bool = False
) -> Callable[..., Any]:
    """Return a function of q, k and v that runs splash attention on sequences of `length`.

    It takes `[batch, tokens, heads, head_dim]` arrays, and scales and transposes them. With
    `head_major` it takes pre-scaled `[batch, heads, tokens, head_dim]` arrays, and runs only the
    kernel.
    """
    splash, masks = _import_splash_modules()
    layouts = {f"{name}_layout": splash.QKVLayout.SEQ_MINOR for name in blocks.token_minor}
    sizes = blocks.q, blocks.kv, blocks.kv_compute
    config = splash.SplashConfig(*sizes, *sizes, qk_diag_skip=blocks.skip_diagonal, **layouts)
    mask = (masks.CausalMask if causal else masks.FullMask)((length, length))

    def run_attention(q: Any, k: Any, v: Any) -> Any:
        kernel = splash.make_splash_mha(
            mask, config=config, q_seq_shards=1, downcast_smem_data=False
        )
        if head_major:
            return jax.vmap(kernel)(q, k, v)
        operands = (jnp.swapaxes(x, 1, 2) for x in (q * q.shape[-1] ** -0.5, k, v))
        return jnp.swapaxes(jax.vmap(kernel)(*operands), 1, 2)

    return run_attention


class Splash(Baseline):
    """Causal attention over 8 heads of dimension 128, with the transposes that its callers need."""

    cases = tuple(CASES)

    def build_call(self, case: str, chip: Chip, **setting: Any) -> Call:
        direction, sequence_count, length = CASES[case]
        run_attention = build_attention(length, True, BlockConfig(**setting))
        operands = (make_abstract_array(sequence_count, length, 8, 128),) * 3
        if direction == "forward":
            return Call(run_attention, operands)
        with chip.as_default():
            function, arguments = build_backward(run_attention, operands)
        return Call(function, tuple(arguments))

    def get_default_setting(self, case: str, chip: Chip) -> dict[str, Any]:
        return asdict(BlockConfig(1024, 1024, 512))

    def get_initial_settings(self, case: str, chip: Chip) -> list[Setting]:
        default = frozendict(self.get_default_setting(case, chip))
        return [default, default | {"kv_compute": 1024, "skip_diagonal": True}]

    def get_search_space(self, case: str) -> Mapping[str, Sequence[Any]]:
        return dict.fromkeys(("q", "kv", "kv_compute"), make_doubling_range(128, 4096))

    def get_neighbors(self, case: str, setting: Setting) -> Iterator[Setting]:
        """Toggle one layout or `skip_diagonal`, or double or halve one or more block sizes."""
        for name in "qkv":
            toggled = set(setting["token_minor"]) ^ {name}
            yield setting | {"token_minor": "".join(sorted(toggled))}
        space = self.get_search_space(case)
        square_blocks = dict.fromkeys(space, setting["q"])
        yield setting | square_blocks | {"skip_diagonal": not setting["skip_diagonal"]}
        groups = ("q",), ("kv",), ("kv_compute",), ("q", "kv"), tuple(space)
        for factor, names in itertools.product((2, 0.5), groups):
            neighbor = setting | {name: int(setting[name] * factor) for name in names}
            q, kv, kv_compute = (neighbor[name] for name in space)
            if kv_compute <= kv and all(neighbor[name] in space[name] for name in names):
                is_square = q == kv == kv_compute
                yield neighbor | {"skip_diagonal": setting["skip_diagonal"] and is_square}
