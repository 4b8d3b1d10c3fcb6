"""Rules for `torch.func` transforms, and the error for forward-mode differentiation."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.autograd import forward_ad

from helion_pallas.frontend import flatten_results
from helion_pallas.runtime.arguments import Arguments
from helion_pallas.runtime.gradients import Gradients, compute_input_gradients, save_for_backward
from helion_pallas.runtime.meta_tensors import pack_results
from helion_pallas.torch_internals import (
    are_functorch_transforms_active,
    retrieve_current_functorch_interpreter,
)

_TRANSFORM_NAMES = {
    "Vmap": "torch.vmap",
    "Grad": "torch.func.grad",
    "Jvp": "torch.func.jvp",
    "Functionalize": "torch.func.functionalize",
}


def is_active(arguments: Arguments) -> bool:
    """Return whether a `torch.func` transform applies to a call with `arguments`."""
    if not are_functorch_transforms_active():
        return False
    return any(isinstance(x, torch.Tensor) for x in arguments.values())


def reject_tangents(kernel_name: str, arguments: Arguments) -> None:
    if forward_ad._current_level < 0:
        return
    for name, x in arguments.items():
        if isinstance(x, torch.Tensor) and forward_ad.unpack_dual(x).tangent is not None:
            raise _create_forward_mode_error(kernel_name, f"the tangent of `{name}`")


def _create_forward_mode_error(kernel_name: str, cause: str) -> NotImplementedError:
    return NotImplementedError(
        f"{kernel_name} does not support forward-mode AD (torch.autograd.forward_ad, "
        f"torch.func.jvp or jacfwd), which {cause} requires. Use reverse mode, or detach the input."
    )


def call_under_transforms(
    run: Callable[[Arguments, str], Any], gradients: Gradients, arguments: Arguments
) -> Any:
    """Call `run` under the active `torch.func` transforms.

    `run` takes the unwrapped arguments and the name of the innermost transform.
    """
    transform = _TRANSFORM_NAMES[retrieve_current_functorch_interpreter().key().name]
    if transform == "torch.func.functionalize":
        raise NotImplementedError(f"{transform} does not support {gradients.name}")
    tensors = {name: x for name, x in arguments.items() if isinstance(x, torch.Tensor)}
    others = {name: None if name in tensors else x for name, x in arguments.items()}
    context = _CallContext(run, transform, gradients, others, tuple(tensors))
    return _TransformableFunction.apply(context, *tensors.values())


@dataclass(frozen=True)
class _CallContext:
    """The state of a call apart from its tensors, as one operand that transforms do not flatten."""

    run: Callable[[Arguments, str], Any]
    transform: str
    gradients: Gradients
    other_arguments: Arguments
    tensor_names: tuple[str, ...]

    def bind_tensors(self, tensors: Sequence[torch.Tensor]) -> Arguments:
        return {**self.other_arguments, **dict(zip(self.tensor_names, tensors, strict=True))}


class _TransformableFunction(torch.autograd.Function):
    @staticmethod
    def forward(context: _CallContext, *tensors: torch.Tensor) -> Any:
        return context.run(context.bind_tensors(tensors), context.transform)

    @staticmethod
    def setup_context(ctx: Any, inputs: Sequence[Any], output: Any) -> None:
        context, *tensors = inputs
        save_for_backward(
            ctx, context.gradients, context.bind_tensors(tensors), flatten_results(output)
        )
        ctx.input_names = context.tensor_names

    @staticmethod
    def backward(ctx: Any, *cotangents: Any) -> Any:
        needs_gradient = ctx.needs_input_grad[1:]
        return None, *compute_input_gradients(ctx, ctx.input_names, needs_gradient, cotangents)

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Any:
        raise _create_forward_mode_error(
            ctx.backward_pass.gradients.name, "the tangent of an argument"
        )

    @staticmethod
    def vmap(info: Any, in_dims: Sequence[int | None], *inputs: Any) -> tuple[Any, int]:
        """Run the batch elements sequentially, since each has its own trip counts."""
        context, *tensors = inputs
        if info.batch_size == 0:
            raise NotImplementedError(
                f"torch.vmap does not support {context.gradients.name} with a batch size of 0"
            )
        outputs = []
        for index in range(info.batch_size):
            pairs = zip(tensors, in_dims[1:], strict=True)
            element = [x if dim is None else x.select(dim, index) for x, dim in pairs]
            outputs.append(_TransformableFunction.apply(context, *element))
        stacked = [torch.stack(parts) for parts in zip(*map(flatten_results, outputs), strict=True)]
        return pack_results(stacked, outputs[0]), 0
