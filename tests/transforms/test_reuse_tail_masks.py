"""`reuse_tail_masks` leaves one exponential for all the uses of a softmax's probabilities."""

from helion_pallas.ir.build import apply
from helion_pallas.ir.graph import find_nodes
from helion_pallas.ir.nodes import BoundaryMask, Elementwise
from helion_pallas.transforms.reuse_tail_masks import reuse_tail_masks
from tests.transforms.builders import build_scores


def test_an_unmasked_use_gets_the_masked_value():
    scores = build_scores()
    masked_scores = BoundaryMask(scores, 1, float("-inf"))
    first, second = reuse_tail_masks([apply("exp2", scores), apply("exp2", masked_scores)])
    assert first is second
    (mask,) = find_nodes(BoundaryMask, [first])
    assert isinstance(first, Elementwise)
    assert first.args == (mask,)


def test_a_use_with_another_fill_value_keeps_its_mask():
    scores = build_scores()
    masks = [BoundaryMask(scores, 1, float("-inf")), BoundaryMask(scores, 1, 0.0)]
    assert [mask.fill for mask in reuse_tail_masks(masks)] == [float("-inf"), 0.0]
