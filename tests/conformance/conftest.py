import pytest

from tests.conformance.backends import TARGET_BACKENDS
from tests.conftest import enable_race_detection


@pytest.fixture
def backend(request, move_inputs_to_cuda):
    """Yield the backend's name. Race detection is enabled only for this compiler's targets."""
    yield from (
        enable_race_detection(request.param)
        if request.param in TARGET_BACKENDS
        else [request.param]
    )
