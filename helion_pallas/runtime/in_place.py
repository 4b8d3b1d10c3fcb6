"""Give a kernel's update of a torch argument the semantics of an in-place torch operation."""

from collections.abc import Callable, Mapping
from typing import Any

import torch

from helion_pallas.runtime.arguments import Arguments
from helion_pallas.runtime.recording import record_effect
from helion_pallas.torch_internals import CreationMeta, get_creation_meta


def run_with_updates(
    run: Callable[[Arguments], tuple[Any, ...]], updated: Mapping[str, int], arguments: Arguments
) -> tuple[Any, ...]:
    """Call `run` with contiguous copies of strided `updated` arguments, and copy them back.

    `updated` maps argument names to result indices.
    """
    strided = [name for name in updated if not arguments[name].is_contiguous()]
    copies = {name: arguments[name].detach().contiguous() for name in strided}
    results = [*run({**arguments, **copies})]
    for name in strided:
        arguments[name].detach().copy_(copies[name])
        results[updated[name]] = arguments[name]
    # Triton writes through a pointer, which autograd's check of saved tensors cannot see.
    record_effect(torch.autograd.graph.increment_version, [arguments[name] for name in updated])
    return tuple(results)


def require_recordable_update(name: str, tensor: torch.Tensor) -> None:
    """Raise `RuntimeError` if autograd would reject an in-place update of the argument `name`.

    Autograd itself would raise only after `tensor` has been written.
    """
    base = tensor if tensor._base is None else tensor._base
    if base.is_leaf and base.requires_grad:
        raise RuntimeError(
            f"`{name}` is a leaf tensor that requires grad, or a view of one, so it cannot be "
            "updated in place. Call the kernel under torch.no_grad(), or pass a clone."
        )
    if base is not tensor and get_creation_meta(tensor) != CreationMeta.DEFAULT:
        raise RuntimeError(
            f"`{name}` is a view from no_grad mode or from an operation with several outputs, "
            "such as unbind, so autograd cannot record its update in place. Call the kernel under "
            "torch.no_grad(), or take the view by indexing."
        )


class RecordUpdate(torch.autograd.Function):
    """An autograd function that gives `tensor` the history of `new_value`, which it equals.

    The kernel's own node cannot do this: a function that modifies a view must have one output.
    """

    @staticmethod
    def forward(ctx: Any, tensor: torch.Tensor, new_value: torch.Tensor) -> torch.Tensor:
        ctx.mark_dirty(tensor)
        return tensor

    @staticmethod
    def backward(ctx: Any, *cotangents: Any) -> Any:
        # If `tensor` is a view, returning None would also drop the gradient of the rest of its
        # base.
        return torch.zeros_like(cotangents[0]), cotangents[0]
