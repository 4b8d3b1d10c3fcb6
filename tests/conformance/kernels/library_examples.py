"""The kernels of the introductory examples."""

import torch

from helion_pallas.examples import jagged_dense_matmul as matmul
from helion_pallas.examples import jagged_layer_norm as layer_norm
from helion_pallas.examples import jagged_softmax as softmax
from helion_pallas.examples import jagged_sum, recovered_tokens
from tests.conformance.case import case
from tests.conformance.inputs import SEQUENCE_COUNT, make_jagged_inputs

VOCABULARY_SIZE = 150


def _make_draft_inputs(gen):
    target, draft = (
        gen.make_rows(VOCABULARY_SIZE).softmax(1),
        gen.make_rows(VOCABULARY_SIZE).softmax(1),
    )
    noise = gen.make_normal(SEQUENCE_COUNT, VOCABULARY_SIZE).exp()
    return target, draft, gen.make_ids(0, VOCABULARY_SIZE), noise, gen.offsets


def _make_inputs_without_draft_probs(gen):
    """Return inputs whose draft ids are the argmax, so that the kernel must exclude them."""
    target, draft, ids, noise, offsets = _make_draft_inputs(gen)
    argmax_ids = recovered_tokens.reference(target, draft * 0, ids, noise, offsets)
    return target, None, argmax_ids, noise, offsets


sums = case(make_jagged_inputs(128, dtype=torch.bfloat16), jagged_sum.reference, "sum")(
    jagged_sum.sum_kernel
)
softmaxes = case(make_jagged_inputs(24), softmax.reference, "softmax", "sibling loops")(
    softmax.softmax_kernel
)
norms = case(
    lambda gen: (gen.make_rows(24) + 3, gen.offsets, 0.01), layer_norm.reference, "sibling loops"
)(layer_norm.layer_norm_kernel)
products = case(
    lambda gen: (
        gen.make_rows(32),
        gen.offsets,
        gen.make_normal(SEQUENCE_COUNT, 32, 16),
        gen.make_normal(SEQUENCE_COUNT, 16),
    ),
    matmul.reference,
    "matmuls",
)(matmul.matmul_kernel)
tokens = case(
    _make_draft_inputs, recovered_tokens.reference, "argmax and argmin", "static in jagged"
)(recovered_tokens.recover_kernel)
tokens_without_draft_probs = tokens._replace(
    name="recover_without_draft_probs", inputs=_make_inputs_without_draft_probs
)
