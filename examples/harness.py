"""The shared `main` of the examples: check a kernel, lower it for a TPU, and count its work."""

import argparse
import functools
import itertools
import math
import sys
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import torch
from jax.experimental.pallas import tpu as pltpu
from torch import Tensor

import helion_pallas as hp
from helion_pallas.chips import DEFAULT_CHIP, get_chip
from helion_pallas.examples.arguments import get_dtype_name
from helion_pallas.runtime.target import TARGETS

LENGTHS = (37, 0, 910, 129, 5, 664, 90, 250)  # Includes long, short and empty sequences.


class CostEstimate(NamedTuple):
    """The minimum cost of a problem: its compulsory HBM bytes and its useful FLOPs."""

    bytes: int
    flops: int

    def compute_roofline_seconds(self, chip: str) -> float:
        """Return the roofline time on `chip`, at its peak bandwidth and matmul rate."""
        return get_chip(chip).compute_roofline_seconds(*self)


def compute_copy_cost(x: Any) -> CostEstimate:
    """Return the cost of reading and writing each element of the array `x` once."""
    return CostEstimate(2 * math.prod(x.shape) * x.dtype.itemsize, 0)


class Demo(NamedTuple):
    """One call, `function(*arguments, **options)`. `reference` takes the same arguments."""

    function: Callable[..., Any]
    reference: Callable[..., Any]
    arguments: Sequence[Any]
    options: Mapping[str, Any]
    min_cost: CostEstimate
    kernel_call: Sequence[Any]
    """The kernel that `function` calls, followed by that kernel's arguments."""


def make_sample_function(make_demo: Callable[..., Demo]) -> Callable[..., Sequence[Any]]:
    """Return the `sample` function that the `helion-pallas` command looks up in a file.

    It maps lists of sequence lengths to a kernel followed by its arguments.
    """

    @functools.wraps(make_demo)
    def sample(*lengths: Sequence[int]) -> Sequence[Any]:
        return make_demo(*lengths).kernel_call

    return sample


def make_random_tensors(*shapes: Sequence[int]) -> list[Tensor]:
    """Return a seeded, normally distributed bfloat16 tensor for each of `shapes`."""
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(*shape, generator=generator).mul(0.3).bfloat16() for shape in shapes]


def make_offsets(lengths: Iterable[int]) -> Tensor:
    """Return the `[sequences + 1]` int32 prefix sums of `lengths`, starting at 0."""
    return torch.tensor([0, *itertools.accumulate(map(int, lengths))], dtype=torch.int32)


def make_jagged_rows(hidden_size: int, lengths: Iterable[int] = LENGTHS) -> tuple[Tensor, Tensor]:
    """Return a random `[tokens, hidden_size]` tensor and the offsets of its sequences."""
    offsets = make_offsets(lengths)
    return make_random_tensors((int(offsets[-1]), hidden_size))[0], offsets


def get_sequence_slices(offsets: Tensor) -> list[slice]:
    """Return each sequence's slice of rows, given `[sequences + 1]` offsets."""
    return [slice(*pair) for pair in itertools.pairwise(offsets.tolist())]


def parse_positive_int(text: str) -> int:
    """Parse a command-line argument as an int of at least 1."""
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"must be a whole number of at least 1; got {text!r}")
    return int(text)


def make_parser(description: str | None) -> argparse.ArgumentParser:
    """Return a parser of the flags that every example takes: `--target` and `--source`."""

    def parse_target(text: str) -> str:
        if text == "tpu" and not pltpu.is_tpu_device():
            raise argparse.ArgumentTypeError("no TPU is attached; name a chip, as in tpu:v6e")
        return text

    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument(
        "--target",
        type=parse_target,
        choices=TARGETS,
        default="interpret",
        metavar="TARGET",
        help=f"one of {', '.join(TARGETS)} (default: interpret)",
    )
    parser.add_argument("--source", action="store_true", help="print the generated module and stop")
    return parser


def run_demo(demo: Demo, flags: argparse.Namespace) -> Tensor | None:
    """Run, check and count `demo`, and return its function's first result.

    With `--source`, print the generated module instead and return None.
    """
    if flags.source:
        kernel, *arguments = demo.kernel_call
        print(hp.compile(kernel, flags.target).source(*arguments))
        return None
    result = _check_against_reference(demo, flags.target)
    _report_counts(demo, flags.target.partition(":")[2] or DEFAULT_CHIP)
    return result


def _get_first_result(results: Any) -> Tensor:
    return results[0] if isinstance(results, tuple) else results


def _compute_max_error(actual: Tensor, expected: Tensor) -> float:
    """Return the largest absolute difference. Equal infinities differ by 0."""
    return (actual - expected).where(actual != expected, 0).abs().max().item()


def _check_against_reference(demo: Demo, target: str) -> Tensor:
    """Run `demo`, and exit if its error exceeds twice that of plain torch in the same dtype."""
    if target.startswith("tpu:") and not pltpu.is_tpu_device():
        print(f"No TPU is attached, so the schedule for {target} runs in the interpreter.")
        target = target.replace("tpu", "interpret")
    started = time.perf_counter()
    result = _get_first_result(demo.function(*demo.arguments, **demo.options, target=target))
    seconds = time.perf_counter() - started
    print(f"Compiled and ran {demo.function.__name__} for {target} in {seconds:.1f} s (measured).")
    float64_arguments = [x.double() if _is_float_tensor(x) else x for x in demo.arguments]
    expected = _get_first_result(demo.reference(*float64_arguments, **demo.options))
    torch_result = _get_first_result(demo.reference(*demo.arguments, **demo.options))
    error = _compute_max_error(result, expected)
    torch_error = _compute_max_error(torch_result, expected)
    summary = (
        f"largest error {error:.2g}, where plain torch in the same dtype has {torch_error:.2g}"
    )
    if not error <= 2 * torch_error:
        sys.exit(f"MISMATCH: {summary}.")
    print(f"It matches the reference: {summary}.")
    return result


def _report_counts(demo: Demo, chip: str) -> None:
    """Lower `demo` for the TPU `chip`, and print its counts relative to its minimum cost."""
    arguments = to_abstract_arguments(demo.arguments)
    options = dict(zip(demo.options, to_abstract_arguments(demo.options.values()), strict=True))
    shapes = {i: x for i, x in enumerate(arguments) if isinstance(x, jax.ShapeDtypeStruct)}

    def run_on_chip(arrays: dict[int, Any]) -> Any:
        merged_arguments = [arrays.get(i, x) for i, x in enumerate(arguments)]
        return demo.function(*merged_arguments, **options, target=f"tpu:{chip}")

    module = jax.export.export(jax.jit(run_on_chip), platforms=["tpu"])(shapes).mlir_module()
    print(f"Lowered for TPU {chip}: {module.count('@tpu_custom_call')} Mosaic kernel.")
    counts = hp.count(run_on_chip, shapes, chip=chip)
    print(f"\nCounted for {chip}, not timed on one:\n{counts}")
    roofline_seconds = demo.min_cost.compute_roofline_seconds(chip)
    print(
        f"That is {counts.hbm_bytes / demo.min_cost.bytes:.2f}x the compulsory bytes, "
        f"in {counts.seconds / roofline_seconds:.2f}x the roofline time."
    )


def _is_float_tensor(x: Any) -> bool:
    return isinstance(x, Tensor) and x.is_floating_point()


def to_abstract_arguments(arguments: Iterable[Any]) -> list[Any]:
    """Return `arguments` as `hp.count` and `jax.export` take them.

    Float tensors become `jax.ShapeDtypeStruct`s, and other tensors become NumPy arrays.
    """
    results: list[Any] = []
    for argument in arguments:
        if _is_float_tensor(argument):
            results.append(jax.ShapeDtypeStruct(argument.shape, get_dtype_name(argument.dtype)))
        else:
            results.append(argument.numpy() if isinstance(argument, Tensor) else argument)
    return results
