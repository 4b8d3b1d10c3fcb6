"""Compare a kernel's derived gradients with torch autograd of its plain reference."""

import torch

from tests.batches import assert_accurate
from tests.conformance.case import collect_tensors


def is_float_tensor(x):
    return isinstance(x, torch.Tensor) and x.is_floating_point()


def compute_gradients(function, arguments, dtype=None):
    """Return the gradient of each float tensor in `arguments`, which are first cast to `dtype`.

    Each result, and each argument that is updated in place, has a seeded random cotangent.
    """
    inputs = [x.detach().to(dtype).requires_grad_() for x in filter(is_float_tensor, arguments)]
    copies = iter([x.clone() for x in inputs])
    arguments = [next(copies) if is_float_tensor(x) else x for x in arguments]
    tensors = collect_tensors(function, arguments)
    generator = torch.Generator().manual_seed(0)
    outputs, cotangents = [], []
    for index, tensor in enumerate(tensors):
        # Rounded, so that every dtype has the same cotangent.
        cotangent = torch.randn(tensor.shape, generator=generator).bfloat16().to(tensor.dtype)
        is_result = index < len(tensors) - sum(isinstance(x, torch.Tensor) for x in arguments)
        if tensor.requires_grad and (is_result or tensor._version):
            outputs.append(tensor)
            cotangents.append(cotangent)
    if not outputs:
        return [torch.zeros_like(x) for x in inputs]
    return torch.autograd.grad(outputs, inputs, cotangents, materialize_grads=True)


def assert_gradients_match(function, reference, arguments):
    """Assert that the gradients are accurate wherever those of `reference` are finite."""
    all_gradients = (
        compute_gradients(function, arguments),
        compute_gradients(reference, arguments, torch.float64),
        compute_gradients(reference, arguments),
    )
    for actual, exact, naive in zip(*all_gradients, strict=True):
        is_finite = exact.isfinite()
        assert_accurate(actual[is_finite], exact[is_finite], naive[is_finite])
