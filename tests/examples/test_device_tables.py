"""Tables that a wrapper builds are on the caller's device, as capture in a CUDA graph requires."""

import functools

import numpy as np
import pytest
import torch
from jax.experimental.pallas.ops.tpu.splash_attention import splash_attention_mask as masks

import helion_pallas as hp
from helion_pallas.examples.blocked_attention import flash_attention_block_masked
from tests.calls import CALLS, KERNELS, call_blocked

MASKS = [
    masks.LocalMask((16, 16), (3, 2), offset=1),
    masks.ChunkedCausalMask((16, 16), 4),
    masks.FullMask((16, 16)),
]


class KernelCalledError(Exception):
    """Ends a wrapper at its kernel call. `args` holds the kernel's arguments."""


@pytest.fixture
def get_kernel_arrays(monkeypatch):
    def raise_with_arguments(*arguments):
        raise KernelCalledError(*arguments)

    def get_arrays(function, *arguments):
        with pytest.raises(KernelCalledError) as call:
            function(*arguments, target="xla")
        return [x for x in call.value.args if hasattr(x, "shape")]

    monkeypatch.setattr(hp, "compile", lambda *_: raise_with_arguments)
    return get_arrays


@pytest.mark.parametrize(
    "call",
    [CALLS[name] for name in KERNELS]
    + [CALLS["blocked"]._replace(function=functools.partial(call_blocked, mask=x)) for x in MASKS],
    ids=[*KERNELS, *(type(x).__name__ for x in MASKS)],
)
def test_kernel_arguments_stay_on_the_device(call, get_kernel_arrays):
    # A meta tensor has no values, so a read by the host raises an error.
    arguments = [x.to("meta") for x in (*call.make_floats(), *call.tables)]
    assert {str(x.device) for x in get_kernel_arrays(call.function, *arguments)} == {"meta"}


@pytest.mark.parametrize("mask", MASKS, ids=lambda x: type(x).__name__)
def test_mask_objects_keep_their_values(mask, get_kernel_arrays):
    q = torch.ones(1, 1, 16, 8)
    arrays = get_kernel_arrays(flash_attention_block_masked, q, q, q, None, 8, 8, mask)
    np.testing.assert_array_equal(arrays[-1], mask[:, :])
