"""Model the default config against the tuned one, on batches not used to choose the default."""

from collections.abc import Iterator

import numpy as np

import helion_pallas as hp
from benchmarks.common.tables import Table, create_table_parser, format_microseconds
from benchmarks.inputs.length_mixes import make_abstract_arguments
from benchmarks.inputs.training_kernels import KERNELS
from helion_pallas.examples import harness

TABLE = Table(
    "tpu-tuning",
    [
        "Kernel",
        "Lengths",
        "Heads",
        "Chip",
        "Default time (µs)",
        "Tuned time (µs)",
        "Gap (%)",
        "Tuned config",
    ],
)


def make_held_out_lengths() -> dict[str, np.ndarray]:
    rng = np.random.default_rng(14)
    return {
        "20 to 90": rng.integers(20, 91, 1024),
        "200 to 1,600": rng.integers(200, 1601, 64),
        "geometric, mean 550": rng.geometric(1 / 550, 128),
        "4,000 to 20,000": rng.integers(4000, 20001, 4),
    }


def tune_cases() -> Iterator[list[str]]:
    """Yield a table row for each length mix and kernel, cycling through head shapes and chips."""
    head_shapes = [(7, 128), (5, 256), (12, 64), (2, 128), (16, 128)]
    chips = ["v6e", "7x"]
    cases = [(name, *mix) for mix in make_held_out_lengths().items() for name in KERNELS]
    for index, (name, mix, lengths) in enumerate(cases):
        heads, head_dim = head_shapes[index % len(head_shapes)]
        chip = chips[index % len(chips)]
        offsets = harness.make_offsets(lengths).numpy()
        arguments = make_abstract_arguments(offsets, offsets, heads, head_dim)
        tuning = hp.tune(KERNELS[name].function, *arguments, target=f"tpu:{chip}")
        times = map(format_microseconds, (tuning.default_seconds, tuning.seconds))
        gap = f"{100 * (tuning.default_seconds / tuning.seconds - 1):.0f}"
        yield [
            KERNELS[name].title,
            mix,
            f"{heads} x {head_dim}",
            chip,
            *times,
            gap,
            str(tuning.config),
        ]


def main() -> None:
    csv_directory = create_table_parser(__doc__).parse_args().csv_directory
    print("\nModelled forward times in bfloat16.")
    TABLE.report_rows(tune_cases(), csv_directory)


if __name__ == "__main__":
    main()
