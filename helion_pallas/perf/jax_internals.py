"""The private JAX names that `perf` uses. They have no public equivalent in JAX 0.12."""

from jax._src.config import use_emit_pipeline_primitive
from jax._src.pallas.core import semaphore_dtype
from jax._src.pallas.mosaic.core import AccessAssumptionTransform
from jax._src.source_info_util import user_frame
from jax._src.state.indexing import NDIndexer
from jax._src.state.types import BitcastTransform, ReshapeTransform, TransformedRef

__all__ = [
    "AccessAssumptionTransform",
    "BitcastTransform",
    "NDIndexer",
    "ReshapeTransform",
    "TransformedRef",
    "semaphore_dtype",
    "use_emit_pipeline_primitive",
    "user_frame",
]
