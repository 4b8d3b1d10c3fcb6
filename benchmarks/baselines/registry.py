"""The hand-written TPU baselines, at the settings of lowest modelled time.

`python -m benchmarks.tune_baselines` regenerates those settings.

Tokamax's `nsa` is absent. It adds a compressed and a sliding-window branch to block-sparse
attention, and the kernel of its block-sparse branch has the schedule and arithmetic of `moba`.
Tpu-inference's ragged paged attention v3 is absent too, since neither JAX nor tokamax ships it.
"""

from benchmarks.baselines import best_settings, grouped_matmul
from benchmarks.baselines.baseline import Baseline, Call
from benchmarks.baselines.block_sparse_attention import Moba
from benchmarks.baselines.chunked_scan import Gdn2, Kda, SsdScan
from benchmarks.baselines.jagged_hstu import JaggedHstu
from benchmarks.baselines.serving.indexer import IndexerLogits
from benchmarks.baselines.serving.latent_attention import DenseMla, SparseMla
from benchmarks.baselines.serving.paged_attention import BatchedRpa, JaxRpa
from benchmarks.baselines.splash import Splash
from helion_pallas.chips import get_chip

CHIPS = "v6e", "7x"
SERVING_BASELINES: dict[str, Baseline] = {
    "jax rpa": JaxRpa(),
    "batched rpa": BatchedRpa(),
    "mla": DenseMla(),
    "indexer": IndexerLogits(page_size=64),
    "indexer, pages of 128": IndexerLogits(page_size=128),
    "sparse mla": SparseMla(),
}
BASELINES: dict[str, Baseline] = SERVING_BASELINES | {
    "splash": Splash(),
    "jagged_hstu": JaggedHstu(),
    "megablox": grouped_matmul.Megablox(),
    "gmm_v2": grouped_matmul.GmmV2(),
    "ssd_scan": SsdScan(),
    "gdn2": Gdn2(),
    "kda": Kda(),
    "moba": Moba(),
}


def build_tuned_call(name: str, case: str, chip: str) -> Call | None:
    """Return the call of `BASELINES[name]` at its best setting, or None if it cannot run `case`."""
    result = best_settings.load_settings()[name, case, chip]
    if isinstance(result, str):
        return None
    return BASELINES[name].build_call(case, get_chip(chip), **result)


def get_unsupported_reason(name: str, case: str, chip: str) -> str | None:
    """Return why `BASELINES[name]` cannot run `case` on `chip`, or None if it can."""
    result = best_settings.load_settings()[name, case, chip]
    return result if isinstance(result, str) else None
