"""Register a kernel as torch custom ops, which represent it in the graphs that torch traces.

There is one op for each choice of compile-time arguments. It takes the tensors and the run-time
numbers, in any sizes, and returns the results that are not arguments.
"""

import ast
import hashlib
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch.fx.experimental.symbolic_shapes import guard_scalar
from torch.utils.weak import WeakIdKeyDictionary

from helion_pallas import frontend
from helion_pallas.frontend import SYMBOLIC_SCALARS, flatten_results
from helion_pallas.runtime.arguments import (
    Arguments,
    StaticArgument,
    create_spec,
    get_object_arguments,
)
from helion_pallas.runtime.derived_gradients import ComputeGradients
from helion_pallas.runtime.gradients import (
    Gradients,
    call_under_torch,
    compute_input_gradients,
    save_for_backward,
)
from helion_pallas.runtime.meta_tensors import convert_to_meta, pack_results

_numpy_copies = WeakIdKeyDictionary()

type CustomOp = torch.library.CustomOpDef


class Kernel(Protocol):
    def __call__(self, /, **arguments: Any) -> Any:
        """Run the kernel on `arguments`, whose tensors are not fake."""

    def find_updated(self, arguments: Arguments) -> Sequence[str]: ...

    def get_gradients(self, runner: None, compute: ComputeGradients) -> Gradients:
        """Return the kernel's gradients. If they are derived, `compute` runs the backward."""

    def compute_gradients(
        self, arguments: Arguments, requested: Sequence[str], cotangents: Sequence[Any]
    ) -> list[Any]: ...


class _OpSignature(NamedTuple):
    operand_types: tuple[tuple[str, str], ...]
    """Each operand's name, and its type in torch's schemas."""
    static_arguments: tuple[tuple[str, StaticArgument], ...]
    object_ids: tuple[int, ...]
    """The ids of the object arguments, since equal objects can later be modified independently."""
    result_arguments: tuple[str | None, ...]
    """For each of the kernel's results, the updated argument that it is, if any."""

    @property
    def operand_names(self) -> list[str]:
        return [name for name, _ in self.operand_types]

    @property
    def mutated_names(self) -> list[str]:
        return [name for name, kind in self.operand_types if "!" in kind]

    @property
    def schema(self) -> str:
        operands = ", ".join(f"{kind} {name}" for name, kind in self.operand_types)
        return f"({operands}) -> ({', '.join(['Tensor'] * self.result_arguments.count(None))})"

    def bind_operands(self, operands: Sequence[Any]) -> dict[str, Any]:
        static_values = {name: x.value for name, x in self.static_arguments}
        return dict(zip(self.operand_names, operands, strict=True)) | static_values

    def get_new_results(self, returned: Any) -> list[torch.Tensor]:
        pairs = zip(flatten_results(returned), self.result_arguments, strict=True)
        return [result for result, argument in pairs if argument is None]


class CustomOps:
    """The custom ops of one kernel, with one op for each `_OpSignature`."""

    def __init__(self, source: frontend.KernelSource, identity: Hashable) -> None:
        """Create an empty registry of the custom ops of `source`.

        `identity` distinguishes ops of one source. Its `repr` must be equal in all processes.
        """
        self._source, self._identity = source, identity
        self._gradients: dict[_OpSignature, Gradients] = {}
        self._ops: dict[_OpSignature, CustomOp] = {}

    def get_op_and_operands(
        self, kernel: Kernel, arguments: Arguments
    ) -> tuple[CustomOp, tuple[Any, ...]]:
        arguments = self.normalize_arguments(arguments)
        op, signature, _ = self._get_op(kernel, arguments)
        return op, tuple(arguments[name] for name in signature.operand_names)

    def call_op(self, kernel: Kernel, arguments: Arguments) -> Any:
        """Call `kernel` through its custom op. `arguments` is a result of `normalize_arguments`."""
        op, signature, returned = self._get_op(kernel, arguments)
        if not (mutated_names := signature.mutated_names):
            return pack_results(
                flatten_results(op(*map(arguments.get, signature.operand_names))), returned
            )
        for name in mutated_names:
            if arguments[name] in _numpy_copies:
                raise ValueError(f"`{name}` is updated in place, so it must be a torch tensor")
        # Autograd also needs the updated arguments that the kernel does not return.
        unreturned = [name for name in mutated_names if name not in signature.result_arguments]
        result_arguments = [*signature.result_arguments, *unreturned]

        def run_op(arguments: Arguments) -> tuple[torch.Tensor, ...]:
            new = iter(flatten_results(op(*map(arguments.get, signature.operand_names))))
            return tuple(arguments[name] if name else next(new) for name in result_arguments)

        # Torch accepts no autograd formula for an op that mutates its operands.
        updated = {name: result_arguments.index(name) for name in mutated_names}
        results = call_under_torch(run_op, self._gradients[signature], arguments, updated)
        return pack_results(results[: len(signature.result_arguments)], returned)

    def normalize_arguments(self, arguments: Arguments) -> Arguments:
        """Convert NumPy arguments to torch, and make symbolic compile-time scalars concrete."""

        def convert_argument(name: str, x: Any) -> Any:
            if isinstance(x, SYMBOLIC_SCALARS) and name in self._source.compile_time_parameters:
                return guard_scalar(x)
            x = x.item() if isinstance(x, np.generic) else x
            return torch.as_tensor(x.copy()) if isinstance(x, np.ndarray) else x

        return {name: convert_argument(name, x) for name, x in arguments.items()}

    def _get_op(self, kernel: Kernel, arguments: Arguments) -> tuple[CustomOp, _OpSignature, Any]:
        """Return the op for `arguments`, its signature, and the results as meta tensors."""
        if self._source.captured_parameters:
            raise NotImplementedError(
                f"{self._source.name} reads a tensor through a global, a closure or a container, "
                "which torch.compile and torch.export do not support. Pass it as an argument."
            )
        with frontend.use_tracing_context():
            meta_arguments = convert_to_meta(arguments)
            updated = kernel.find_updated(meta_arguments)
            returned = frontend.infer_output_shapes(self._source, meta_arguments)
            types, static_arguments = list[tuple[str, str]](), []
            for name, x in meta_arguments.items():
                if isinstance(spec := create_spec(self._source, name, x), StaticArgument):
                    static_arguments.append((name, spec))
                elif name in updated:
                    types.append((name, f"Tensor(a{len(types)}!)"))
                else:
                    types.append((name, "Tensor" if isinstance(x, torch.Tensor) else "Scalar"))
            names = {id(meta_arguments[name]): name for name in updated}
            signature = _OpSignature(
                tuple(types),
                tuple(static_arguments),
                tuple(map(id, get_object_arguments(arguments).values())),
                tuple(names.get(id(x)) for x in flatten_results(returned)),
            )
            if signature not in self._ops:
                self._ops[signature] = self._register_op(kernel, signature)
        return self._ops[signature], signature, returned

    def _register_op(self, kernel: Kernel, signature: _OpSignature) -> CustomOp:
        op_name = f"helion_pallas::{self._create_name(signature)}"
        compute = _register_backward_op(f"{op_name}_backward", kernel, signature)
        gradients = self._gradients[signature] = kernel.get_gradients(None, compute)

        def run_kernel(*operands: Any) -> Any:
            results = signature.get_new_results(kernel(**signature.bind_operands(operands)))
            return _pack_op_results(_copy_views(results, operands))

        def run_fake(*operands: Any) -> Any:
            meta_arguments = convert_to_meta(signature.bind_operands(operands), keep_symbols=True)
            devices = [x.device for x in operands if isinstance(x, torch.Tensor)]
            device = next((x for x in devices if x.type != "cpu"), "cpu")
            results = signature.get_new_results(
                frontend.infer_output_shapes(self._source, meta_arguments)
            )
            return _pack_op_results(
                [torch.empty(x.shape, dtype=x.dtype, device=device) for x in results]
            )

        def setup_context(ctx: Any, inputs: Sequence[Any], output: Any) -> None:
            arguments = signature.bind_operands(inputs)
            save_for_backward(ctx, gradients, arguments, flatten_results(output))

        def run_backward(ctx: Any, *cotangents: Any) -> Any:
            names = signature.operand_names
            return compute_input_gradients(ctx, names, ctx.needs_input_grad, cotangents)

        op = torch.library.custom_op(
            op_name,
            run_kernel,
            mutates_args=signature.mutated_names,
            schema=signature.schema,
        )
        op.register_fake(run_fake)
        if not signature.mutated_names:
            op.register_autograd(run_backward, setup_context=setup_context)
        return op

    def _create_name(self, signature: _OpSignature) -> str:
        """Return an op name that is stable across processes, for torch's on-disk graph cache."""
        values = [
            (name, getattr(x.value, "__qualname__", x.value))
            for name, x in signature.static_arguments
        ]
        identity = ast.dump(self._source.definition), self._identity, signature.schema, values
        name = f"{self._source.name}_{hashlib.sha256(repr(identity).encode()).hexdigest()[:8]}"
        while hasattr(torch.ops.helion_pallas, name):
            name += "x"
        return name


def _register_backward_op(name: str, kernel: Kernel, signature: _OpSignature) -> ComputeGradients:
    """Register the op of the derived backward of `kernel`, and return its caller."""
    names = signature.operand_names

    def run_backward(cotangents: Sequence[Any], indices: Sequence[int], *operands: Any) -> Any:
        arguments = signature.bind_operands(operands)
        gradients = kernel.compute_gradients(arguments, [names[i] for i in indices], cotangents)
        return _copy_views(gradients, [*cotangents, *operands])

    def run_fake(_: Sequence[Any], indices: Sequence[int], *operands: Any) -> Any:
        return [operands[index].new_empty(operands[index].shape) for index in indices]

    kinds = ("Scalar" if kind == "Scalar" else "Tensor" for _, kind in signature.operand_types)
    operands = "".join(f", {kind} operand_{index}" for index, kind in enumerate(kinds))
    schema = f"(Tensor?[] cotangents, int[] indices{operands}) -> Tensor[]"
    op = torch.library.custom_op(name, run_backward, mutates_args=(), schema=schema)
    op.register_fake(run_fake)

    def call_op(arguments: Arguments, requested: Sequence[str], cotangents: Sequence[Any]) -> Any:
        return op([*cotangents], [*map(names.index, requested)], *map(arguments.get, names))

    return call_op


def copy_numpy_operand(tensor: torch.Tensor) -> torch.Tensor:
    """Copy `tensor`, which shares a NumPy buffer that may change before the backward pass."""
    copy = _clone_operand(tensor)
    _numpy_copies[copy] = True
    return copy


@torch.library.custom_op("helion_pallas::copy", mutates_args=())
def _clone_operand(tensor: torch.Tensor) -> torch.Tensor:
    """Clone `tensor` in a custom op, as torch may remove or recompute a plain `clone`."""
    return tensor.clone()


_clone_operand.register_fake(torch.empty_like)


def _copy_views(results: Sequence[torch.Tensor], operands: Sequence[Any]) -> list[torch.Tensor]:
    """Return `results`, cloning each one that is not contiguous or shares its storage."""
    addresses = {x.untyped_storage().data_ptr() for x in operands if isinstance(x, torch.Tensor)}
    copies = []
    for x in results:
        is_shared = x.untyped_storage().data_ptr() in addresses
        if is_shared or x.storage_offset() or not x.is_contiguous():
            x = x.clone(memory_format=torch.contiguous_format)
        addresses.add(x.untyped_storage().data_ptr())
        copies.append(x)
    return copies


def _pack_op_results(results: Sequence[torch.Tensor]) -> Any:
    return tuple(results) if len(results) > 1 else next(iter(results), None)
