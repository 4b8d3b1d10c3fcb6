"""The TPU timings that tokamax ships in `data/autotuning`, and the calls that reproduce them.

Each timing is the median of five runs of one jitted operator at its autotuned config. It is the
device time of all its XLA operations and kernels, in a profile, so it includes no host time.
"""

import functools
import random
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.baselines.tokamax_import import import_tokamax_module
from helion_pallas.chips import CHIPS
from helion_pallas.perf.abstract_interpreter import TracedFunction, trace_function

type Arguments = Mapping[str, Any]


@dataclass(frozen=True)
class Operator:
    """One of tokamax's operators. Those of one `family` are held out of a fit together."""

    name: str
    family: str
    module: str
    class_name: str
    needs_arg_spec: bool = False
    """Whether its integer inputs are lengths or page tables, which a timing's key does not record.

    They are taken from the one benchmark in the operator's `arg_specs.py` that has that key.
    """
    updated_arguments: tuple[str, ...] = ()
    """The arguments that it updates in place. Tokamax does not donate them, so XLA copies them."""
    accepts: Callable[[Arguments], bool] = lambda _: True
    sample_size: int = 6
    """The number of timings that are used for each chip."""

    @functools.cached_property
    def instance(self) -> Any:
        return getattr(import_tokamax_module(self.module), self.class_name)()

    @functools.cached_property
    def benchmark_arguments(self) -> dict[Any, list[Arguments]]:
        """The arguments of tokamax's benchmarks of this operator, by autotuning key."""
        package = self.module.rpartition(".")[0]
        arguments_by_key = defaultdict(list)
        for spec in import_tokamax_module(f"{package}.arg_specs").ARG_SPECS:
            bound = self.instance.bind(**spec.args)
            arguments_by_key[bound.autotuning_cache_key].append(bound.arguments)
        return arguments_by_key


def _is_unquantized(arguments: Arguments) -> bool:
    return all(isinstance(arguments[name], jax.ShapeDtypeStruct) for name in ("lhs", "rhs"))


def _has_supported_weights(arguments: Arguments) -> bool:
    """Return whether `rhs` has the weights of every group, stored in whole bytes."""
    rhs = arguments["rhs"]
    has_whole_bytes = jax.dtypes.itemsize_bits(jax.tree.leaves(rhs)[0].dtype) >= 8
    needs_qwix = hasattr(rhs, "as_qarray")
    has_every_group = rhs.ndim == 3 and arguments["group_offset"] is None
    return has_every_group and has_whole_bytes and not needs_qwix


OPERATORS = (
    Operator(
        "splash forward",
        "splash attention",
        "attention.pallas_mosaic_tpu",
        "PallasMosaicTpuFlashAttention",
        sample_size=24,  # Its short sequences determine `stage_cycles`, and are quick to simulate.
    ),
    Operator(
        "splash backward",
        "splash attention",
        "splash_attention.pallas_mosaic_tpu_vjp",
        "PallasMosaicTpuSplashAttentionVjp",
        accepts=lambda arguments: not arguments["dropout_rate"],
    ),
    Operator(
        "megablox",
        "ragged dot",
        "ragged_dot.pallas_mosaic_tpu",
        "PallasMosaicTpuRaggedDot",
        accepts=_is_unquantized,
    ),
    Operator(
        "gmm_v2",
        "ragged dot",
        "ragged_dot.pallas_mosaic_tpu_v2",
        "PallasMosaicTpuV2RaggedDot",
        accepts=_has_supported_weights,
    ),
    Operator(
        "batched RPA",
        "paged attention",
        "batched_rpa.pallas_mosaic_tpu",
        "PallasTpuBatchedRpa",
        needs_arg_spec=True,
        updated_arguments=("kv_cache",),
    ),
    Operator(
        "MLA",
        "paged attention",
        "experimental.mla.pallas_mosaic_tpu",
        "PallasTpuMultiHeadLatentAttention",
        needs_arg_spec=True,
        updated_arguments=("cache_kv",),
    ),
    Operator(
        "conv1d and gated delta rule",
        "gated delta rule",
        "causal_conv1d_gated_delta_rule.pallas_mosaic_tpu",
        "PallasMosaicTpuCausalConv1dGatedDeltaRule",
        needs_arg_spec=True,
        updated_arguments=("conv_state", "recurrent_state"),
    ),
    Operator(
        "Kimi delta attention",
        "gated delta rule",
        "kda.pallas_mosaic_tpu",
        "PallasMosaicTpuKimiDeltaAttention",
        needs_arg_spec=True,
    ),
    Operator(
        "cross-entropy forward",
        "linear cross-entropy",
        "linear_softmax_cross_entropy_loss.pallas_mosaic_tpu",
        "PallasMosaicTpuLinearSoftmaxCrossEntropyLoss",
    ),
)


@dataclass(frozen=True, eq=False)
class Timing:
    """The measured time of `operator` on `chip`, with `arguments` and the tile sizes `config`."""

    operator: Operator
    chip: str
    arguments: Arguments
    config: Any
    seconds: float

    @functools.cached_property
    def arrays(self) -> dict[str, Any]:
        """The arguments that contain arrays. The others are static."""
        array_types = jax.ShapeDtypeStruct, np.ndarray, jax.Array
        return {
            name: value
            for name, value in self.arguments.items()
            if any(isinstance(leaf, array_types) for leaf in jax.tree.leaves(value))
        }

    def trace_call(self) -> TracedFunction:
        def call_operator(arrays: dict[str, Any]) -> Any:
            copies = {name: jnp.copy(arrays[name]) for name in self.operator.updated_arguments}
            arguments = {**self.arguments, **arrays, **copies}
            return self.operator.instance._fwd(**arguments, config=self.config)

        return trace_function(call_operator, [self.arrays], CHIPS[self.chip])

    def __str__(self) -> str:
        largest = max(jax.tree.leaves(self.arrays), key=lambda array: array.size)
        return f"{self.operator.name}, `{largest.dtype}{list(largest.shape)}`"


def load_timings(operator: Operator, chip: str) -> list[Timing]:
    """Return every timing of `operator` on `chip` whose inputs can be reconstructed."""
    timings = []
    with CHIPS[chip].as_default():
        cache = operator.instance.get_autotuning_cache(CHIPS[chip].device_kind)
        for key, results in cache.items():
            candidates = operator.benchmark_arguments[key] if operator.needs_arg_spec else [key]
            # A key with `return_residuals` repeats the shapes of a key without it.
            if not results or len(candidates) != 1 or key.get("return_residuals"):
                continue
            if operator.accepts(key):
                config = results.fastest_config
                seconds = results[config].median_evaluation_time_ms * 1e-3
                timings.append(Timing(operator, chip, candidates[0], config, seconds))
    return timings


def sample_timings(operator: Operator, chip: str) -> list[Timing]:
    """Return a seeded random sample of `load_timings(operator, chip)`."""
    timings = load_timings(operator, chip)
    random.Random(f"{operator.name} {chip}").shuffle(timings)
    return timings[: operator.sample_size]
