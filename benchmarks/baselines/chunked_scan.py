"""Tokamax's forward kernels for Mamba-2 SSD and for generalisations of the gated delta rule.

Each returns the output and the final `[sequences, heads, head_dim, head_dim]` state.
"""

import functools
from collections.abc import Mapping, Sequence
from typing import Any
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.baselines.baseline import Baseline, Call, make_doubling_range
from benchmarks.baselines.tokamax_import import import_tokamax_module
from benchmarks.inputs.serving_mixes import make_abstract_array
from benchmarks.inputs.workloads import chunked_scan as workload
from benchmarks.inputs.workloads.chunked_scan import HEAD_DIM, HEADS, TOKEN_COUNT
from helion_pallas.chips import Chip


def run_ssd_scan(q: Any, k: Any, v: Any, log_decay: Any, state: Any, chunk_offsets: Any) -> Any:
    """Scan `[chunks, heads, chunk_size, ...]` arrays. The state has its value axis first."""
    kernel = import_tokamax_module("experimental.ssd_scan.ssd_scan")
    is_first_chunk = jnp.isin(jnp.arange(len(q)), chunk_offsets)
    last_chunks = jnp.asarray(chunk_offsets[1:] - 1)
    return kernel.ssd_scan(v, log_decay, k, q, last_chunks, state, is_first_chunk, interpret=False)


def run_gdn2(
    q: Any, k: Any, v: Any, log_decay: Any, beta: Any, state: Any, *, chunk_size: int
) -> Any:
    """Scan `[sequences, length, heads, head_dim]` arrays, `log_decay` and `beta` included."""
    kernel = import_tokamax_module("experimental.gdn2.pallas_mosaic_tpu_kernel")
    options = {"chunk_size": chunk_size, "scale": 1.0, "output_final_state": True}
    return kernel.gdn2_pallas_fwd(q, k, v, log_decay, beta, beta, initial_state=state, **options)


def run_kda(
    q: Any, k: Any, v: Any, gate: Any, beta: Any, state: Any, segment_ids: Any, *, heads: int
) -> Any:
    """Scan `[1, tokens, heads, head_dim]` arrays, `heads` at a time, after normalising q and k.

    The log decay is `-sigmoid(gate)`. `beta` has no last axis, and `segment_ids` start at 1.
    """
    kernel = import_tokamax_module("kda.pallas_mosaic_tpu_inference_kernel")
    # This is the flag `tokamax_kda_chain_precision=default`, the fastest of its three values.
    with mock.patch.object(kernel, "get_chain_precision", return_value=jax.lax.Precision.DEFAULT):
        out, final_state = kernel._chunk_kda_fwd_native_segids(
            *(q, k, v, gate, beta, segment_ids, state),
            output_final_state=True,
            use_gate_in_kernel=True,
            A_log=jnp.zeros(q.shape[2]),
            lower_bound=-1.0,
            mini_batch=heads,
            N_max=len(state),
        )
    return out, final_state[0]


class SsdScan(Baseline):
    """A scan with float32 matmuls in four steps: two are kernels, and XLA runs the others."""

    cases = (workload.SSD_CASE,)

    def build_call(self, case: str, chip: Chip, **setting: Any) -> Call:
        chunk_size = setting["chunk_size"]
        shape = TOKEN_COUNT // chunk_size, HEADS, chunk_size
        q, log_decay = (
            make_abstract_array(*shape, HEAD_DIM),
            make_abstract_array(*shape, dtype="float32"),
        )
        *_, state, offsets = workload.make_arguments()
        return Call(run_ssd_scan, (q, q, q, log_decay, state, offsets // chunk_size))

    def get_default_setting(self, case: str, chip: Chip) -> dict[str, Any]:
        return {"chunk_size": 128}

    def get_search_space(self, case: str) -> Mapping[str, Sequence[Any]]:
        return {"chunk_size": make_doubling_range(64, 1024)}


class Gdn2(Baseline):
    """A scan with a decay and gates for each channel, which writes its backward residuals.

    Its matmuls are in float32.
    """

    cases = (workload.DELTA_RULE_CASE,)

    def build_call(self, case: str, chip: Chip, **setting: Any) -> Call:
        q = make_abstract_array(workload.SEQUENCE_COUNT, workload.SEQUENCE_LENGTH, HEADS, HEAD_DIM)
        arguments = q, q, q, q, q, workload.make_abstract_state()
        return Call(functools.partial(run_gdn2, **setting), arguments)

    def get_default_setting(self, case: str, chip: Chip) -> dict[str, Any]:
        return {"chunk_size": 64}

    def get_search_space(self, case: str) -> Mapping[str, Sequence[Any]]:
        return {"chunk_size": make_doubling_range(16, 64)}


class Kda(Baseline):
    """The inference kernel of Kimi Delta Attention, which has a decay for each channel."""

    cases = (workload.DELTA_RULE_CASE,)

    def build_call(self, case: str, chip: Chip, **setting: Any) -> Call:
        q = make_abstract_array(1, TOKEN_COUNT, HEADS, HEAD_DIM)
        beta = make_abstract_array(1, TOKEN_COUNT, HEADS)
        segment_ids = 1 + np.arange(TOKEN_COUNT, dtype=np.int32)[None] // workload.SEQUENCE_LENGTH
        arguments = q, q, q, q, beta, workload.make_abstract_state(), segment_ids
        return Call(functools.partial(run_kda, **setting), arguments)

    def get_default_setting(self, case: str, chip: Chip) -> dict[str, Any]:
        return {"heads": HEADS}

    def get_search_space(self, case: str) -> Mapping[str, Sequence[Any]]:
        return {"heads": make_doubling_range(8, HEADS)}
