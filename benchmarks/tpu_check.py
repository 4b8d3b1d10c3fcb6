"""On a TPU, check each example against its reference, and compare measured with modelled times.

`--rehearse` does a dry run: the same steps in JAX's interpreter, at tiny sizes, on any machine.
"""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import torch
from jax.experimental.pallas import tpu as pltpu
from jax.experimental.pallas.ops.tpu.splash_attention import CausalMask

import helion_pallas as hp
from benchmarks.baselines import helion_tpu, splash
from benchmarks.baselines.helion_tpu import Setting, best_settings
from benchmarks.common import reports
from benchmarks.common.backward import build_backward
from benchmarks.common.markdown import format_table
from benchmarks.inputs.length_mixes import make_abstract_arguments, make_length_mixes
from benchmarks.inputs.training_kernels import DIRECTIONS, KERNELS, Call
from helion_pallas.chips import CHIPS, Chip
from helion_pallas.examples import blocked_attention, harness
from helion_pallas.perf.benchmark import measure_seconds
from helion_pallas.runtime.target import resolve_target

EXAMPLES = (*KERNELS, "blocked")
# The baseline is tuned for v6e and 7x. Other chips use the settings for the same VMEM size.
_TUNED_CHIPS = {"v5e": "v6e", "v5p": "7x"}


class RunConfig(NamedTuple):
    chip: Chip
    is_dry_run: bool

    @property
    def target(self) -> str:
        return f"{'interpret' if self.is_dry_run else 'tpu'}:{self.chip.name}"

    def make_offsets(self) -> np.ndarray:
        """Return the offsets of a batch that is small enough for a float64 reference."""
        lengths = [20, 0, 9] if self.is_dry_run else [37, 0, 1500, 129, 5, 700]
        return harness.make_offsets(lengths).numpy()

    def get_blocked_shape(self, tokens: int) -> tuple[int, ...]:
        return (1, 2, 128, 128) if self.is_dry_run else (2, 8, tokens, 128)


def _call_blocked_attention(
    function: Callable[..., Any], q: Any, k: Any, v: Any, **options: Any
) -> Any:
    return function(q, k, v, None, 128, 128, CausalMask((q.shape[2],) * 2), **options)


def check_accuracy(name: str, config: RunConfig) -> list[str]:
    """Return the bfloat16 errors of out, dq, dk and dv as multiples of plain torch's errors.

    Raise `ArithmeticError` if any ratio exceeds 2.
    """
    ours: Callable[..., Any]
    if name == "blocked":
        shape, offsets = config.get_blocked_shape(1024), []
        ours = functools.partial(
            _call_blocked_attention, blocked_attention.flash_attention_block_masked
        )
        reference: Callable[..., Any] = functools.partial(
            _call_blocked_attention, blocked_attention.reference
        )
    else:
        shape = (int(config.make_offsets()[-1]), 8, 128)
        offsets = [torch.from_numpy(config.make_offsets())] * 2
        ours, reference = KERNELS[name].function, KERNELS[name].reference
    *inputs, grad_out = harness.make_random_tensors(*[shape] * 4)

    def run_with_gradients(function: Callable[..., Any], dtype: torch.dtype) -> list[torch.Tensor]:
        leaves = [x.to(dtype).requires_grad_() for x in map(torch.clone, inputs)]
        out = function(*leaves, *offsets)
        return [out.detach(), *torch.autograd.grad(out, leaves, grad_out.to(dtype))]

    actual = run_with_gradients(functools.partial(ours, target=config.target), torch.bfloat16)
    expected = run_with_gradients(reference, torch.float64)
    torch_results = run_with_gradients(reference, torch.bfloat16)
    error_ratios = [
        float((x - exact).abs().max() / (torch_result - exact).abs().max())
        for x, exact, torch_result in zip(actual, expected, torch_results, strict=True)
    ]
    if not all(ratio <= 2 for ratio in error_ratios):
        raise ArithmeticError(
            f"errors of out, dq, dk and dv are {error_ratios} times plain torch's"
        )
    return [f"{ratio:.2f}" for ratio in error_ratios]


def build_calls(
    name: str, direction: str, mix: str, config: RunConfig, target: str
) -> tuple[Call, Call]:
    """Return our call of example `name` for `target`, and the equivalent call of its baseline."""
    chip = config.chip.name
    if name == "blocked":
        shape = config.get_blocked_shape(4096)
        arrays = [jax.ShapeDtypeStruct(shape, jnp.bfloat16)] * 3
        ours = functools.partial(
            _call_blocked_attention, blocked_attention.flash_attention_block_masked
        )
        block_size = min(1024, shape[2])
        blocks = splash.BlockConfig(block_size, block_size, min(512, shape[2]))
        baseline = splash.build_attention(shape[2], True, blocks, head_major=True)
        calls: list[Call] = [(functools.partial(ours, target=target), arrays), (baseline, arrays)]
        our_call, baseline_call = (
            x if direction == "forward" else build_backward(*x) for x in calls
        )
        return our_call, baseline_call
    if config.is_dry_run:
        offsets = config.make_offsets(), config.make_offsets()
    else:
        offsets = make_length_mixes()[mix]
    arguments = make_abstract_arguments(*offsets)
    attention_pass = helion_tpu.describe_pass(name, direction, *arguments)
    if config.is_dry_run:
        settings = [Setting("emit_pipeline", 1, 16, 16)] * len(attention_pass.plans[0])
    else:
        settings = best_settings.load_settings()[_TUNED_CHIPS.get(chip, chip), name, direction, mix]
    function = helion_tpu.build_pass_function(attention_pass, settings, chip)
    our_call = KERNELS[name].build_call(direction, arguments, target=target)
    return our_call, (function, [*attention_pass.arguments.values()])


def compare_times(name: str, direction: str, mix: str, config: RunConfig) -> list[str]:
    """Return our time, the baseline's time and the speed-up, each measured and then modelled."""

    def to_device_array(x: Any) -> jax.Array:
        if isinstance(x, jax.ShapeDtypeStruct):
            return 0.3 * jax.random.normal(jax.random.key(0), x.shape, x.dtype)
        return jnp.asarray(x)

    def estimate_call(function: Callable[..., Any], arguments: Sequence[Any]) -> float:
        return hp.estimate(function, *arguments, chip=config.chip.name).seconds

    def measure_call(function: Callable[..., Any], arguments: Sequence[Any]) -> float:
        call = functools.partial(jax.jit(function), *jax.tree.map(to_device_array, arguments))
        with contextlib.ExitStack() as stack:
            if config.is_dry_run:
                stack.enter_context(pltpu.force_tpu_interpret_mode())
                stack.enter_context(config.chip.as_default())
            return measure_seconds(call)

    def format_times(get_seconds: Callable[..., float], target: str) -> list[str]:
        with config.chip.as_default():
            calls = build_calls(name, direction, mix, config, target)
        ours, baseline = itertools.starmap(get_seconds, calls)
        return [f"{ours * 1e6:,.0f}", f"{baseline * 1e6:,.0f}", f"{baseline / ours:.2f}x"]

    pairs = zip(
        format_times(measure_call, config.target),
        format_times(estimate_call, f"tpu:{config.chip.name}"),
        strict=True,
    )
    return [*itertools.chain(*pairs)]


def generate_report(
    config: RunConfig, examples: Sequence[str], directions: Sequence[str], failures: list[str]
) -> Iterator[str]:
    """Yield the report's Markdown lines. A failed case is appended to `failures`, and skipped."""

    def run_case(check: Callable[..., list[str]], *case: str) -> list[str]:
        try:
            return [*case, *check(*case, config)]
        except Exception as error:
            failures.append(f"{', '.join(case)}: {type(error).__name__}: {error}")
            return [*case, "FAILED"]

    def get_mix_names(name: str) -> list[str]:
        if config.is_dry_run:
            return ["tiny"]
        return ["2 x 4,096"] if name == "blocked" else [*make_length_mixes()]

    device = jax.devices()[0].device_kind
    if config.is_dry_run:
        device = f"JAX's interpreter on a {device}, whose times do not predict a TPU's"
    yield f"# TPU check\n\nMeasured on {device}, with jax {jax.__version__}."
    yield f"Modelled for {config.chip.name}."
    yield "The baseline is splash attention for blocked, and otherwise Helion's Pallas backend."
    yield "\nLargest errors in bfloat16, as multiples of plain torch's. The limit is 2."
    yield from format_table(
        ["Example", "out", "dq", "dk", "dv"], (run_case(check_accuracy, x) for x in examples)
    )
    yield "\nMicroseconds per call, on 8 heads of dimension 128. Measured times include dispatch."
    columns = itertools.product(("Ours", "Baseline", "Speed-up"), ("measured", "modelled"))
    cases = [(x, d, mix) for x in examples for d in directions for mix in get_mix_names(x)]
    header = ["Example", "Pass", "Lengths", *map(", ".join, columns)]
    yield from format_table(header, (run_case(compare_times, *case) for case in cases))
    yield from map(reports.format_code_block, failures)


def main(argv: Sequence[str] | None = None) -> None:
    parser = reports.create_parser("tpu_check", __doc__)
    parser.add_argument("--examples", nargs="+", choices=EXAMPLES, default=EXAMPLES)
    parser.add_argument("--passes", nargs="+", choices=DIRECTIONS, default=DIRECTIONS)
    options = parser.parse_args(argv)
    if not (options.rehearse or pltpu.is_tpu_device()):
        parser.error("JAX finds no TPU. On a TPU machine, install `jax[tpu]`; or try --rehearse.")
    reports.require_new_file(parser, options.report)
    chip = CHIPS["v6e"] if options.rehearse else resolve_target("tpu", []).chip
    assert chip
    failures: list[str] = []
    lines = generate_report(
        RunConfig(chip, options.rehearse), options.examples, options.passes, failures
    )
    reports.write_report(options.report, lines, failures)


if __name__ == "__main__":
    main()
