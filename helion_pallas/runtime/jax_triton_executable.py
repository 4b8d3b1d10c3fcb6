"""Execution of Triton kernels on JAX arrays, through jax-triton."""

import os
from unittest import mock

from helion_pallas import pipelines
from helion_pallas.config import Config
from helion_pallas.ir.host import Program
from helion_pallas.runtime.executable import JaxExecutable
from helion_pallas.runtime.target import Target
from helion_pallas.runtime.triton_binaries import emit_within_shared_memory
from helion_pallas.targets.module import Module
from helion_pallas.transforms.split_int64 import check_concurrent_atomics, split_int64

with mock.patch.dict(os.environ):  # Importing jax-triton deletes TRITON_CACHE_DIR.
    from helion_pallas.targets.triton.jax_module import emit


class JaxTritonExecutable(JaxExecutable):
    """An executable for the `triton` target and JAX arrays, which runs under `jax.jit`."""

    def emit_module(
        self, traced_program: Program, target: Target, config: Config
    ) -> tuple[Program, Module]:
        assert target.gpu
        check_concurrent_atomics(traced_program)
        program = pipelines.optimize_for_triton(split_int64(traced_program))
        return program, emit_within_shared_memory(program, target.gpu, config, emit)
