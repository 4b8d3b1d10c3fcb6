"""Compile the corpus for sm_90 without a GPU, to find errors that Triton's interpreter accepts."""

import sys

import helion_pallas as hp
from benchmarks.gpu_resources import compile_launches
from tests.conformance.corpus import CASES, EXTRAS
from tests.conformance.inputs import PATTERNS


def find_compile_errors(names):
    for name in names:
        case = CASES[name]
        arguments = case.make_arguments(PATTERNS["unaligned"])
        try:
            with compile_launches() as launches:
                hp.compile(case.kernel, "triton", hp.Config(tma=True))(*arguments)
            assert launches, "nothing was launched"
        except Exception as error:
            if not (name in EXTRAS and isinstance(error, hp.CompileError)):
                yield f"{name}: {error.__cause__ or error}"


if __name__ == "__main__":
    shard_index, shard_count = map(int, sys.argv[1:] or (0, 1))
    sys.exit("\n".join(find_compile_errors([*CASES][shard_index::shard_count])) or None)
