"""Trace a kernel to Helion's Device IR, with Helion's own lowering disabled."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any, ClassVar

import helion
import torch
from helion import backend_api
from helion._compiler.backend import DeviceIRStage
from helion._compiler.source_location import SourceLocation
from helion.language._tracing_ops import _host_tensor
from torch.overrides import TorchFunctionMode

from helion_pallas.errors import CompileError, Location
from helion_pallas.frontend.captures import convert_array_to_meta
from helion_pallas.frontend.decompose import decompose_baddbmm, get_op_name
from helion_pallas.frontend.isolation import BACKEND_NAME, patch_helion
from helion_pallas.frontend.source import KernelSource
from helion_pallas.frontend.symbol_names import replace_symbols

# These factory functions read only the dtype and the shape of their first argument.
_FACTORIES = frozenset(
    name for fill in ("empty", "zeros", "ones", "full") for name in (f"new_{fill}", f"{fill}_like")
)


class _IdentityLowering(backend_api.Lowering):
    """Replaces Inductor's lowering, so that ATen nodes stay in the graph."""

    def codegen(self, ctx: Any, node: Any) -> object:
        raise NotImplementedError("Helion generates no code for this backend")

    def get_masked_value(self, node: Any) -> None:
        return None


class _TracingBackend(backend_api.Backend):
    """A Helion backend that neither pads shapes nor decomposes operations."""

    name = BACKEND_NAME
    state = backend_api.BackendState.STABLE
    function_decorator = constexpr_type = default_launcher_name = ""
    library_imports: ClassVar[dict[str, str]] = {}
    pad_factory_tensors_to_power_of_2 = False
    max_tensor_numel = None
    lowers_chunk_unbind = True

    def dtype_str(self, dtype: torch.dtype) -> str:
        return str(dtype)

    def acc_type(self, dtype: torch.dtype) -> str:
        return "torch.float32"

    def static_rdim_size(self, numel: int) -> int:
        return numel

    def lower_dependency_phases_as_ordered_launches(self, host: Any, ir: Any) -> bool:
        return True

    def pre_inductor_lowering(self, node: Any) -> backend_api.Lowering:
        return _IdentityLowering()

    def decomp_table_overrides(self, table: dict[Any, Any]) -> None:
        # Helion replaces its own GELU entry afterwards, and fails if that is gone.
        for op in set(table) - {torch.ops.aten.gelu.default}:
            del table[op]

    def rewrite_device_ir(
        self, stage: DeviceIRStage, func: Any, device_ir: Any, analysis: Any = None
    ) -> None:
        for node in [node for info in device_ir.graphs for node in info.graph.nodes]:
            if stage is DeviceIRStage.BEFORE_RANDOM_OPS:
                _reject_unseeded_random(node)
            elif stage is DeviceIRStage.AFTER_GRAPH_LOWERINGS and node.target is _host_tensor:
                _check_host_tensor_users(node)


def _reject_unseeded_random(node: torch.fx.Node) -> None:
    if torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ()):
        raise CompileError(
            f"`torch.{get_op_name(node.target)}` uses torch's generator, which a "
            "kernel cannot access.",
            convert_location(node.meta["location"]),
            "Use `hl.rand` or `hl.randint`, with the seed as an argument.",
        )


def _check_host_tensor_users(tensor: torch.fx.Node) -> None:
    """Detach `tensor` from factory functions, and reject any other direct use of it."""
    for user in [*tensor.users]:
        if get_op_name(user.target) in _FACTORIES:
            user.update_arg(0, None)
        elif user.op == "call_function" and not getattr(user.target, "_allow_host_tensor", False):
            with user.meta["location"]:
                raise helion.exc.HostTensorDirectUsage(tensor.args[0], get_op_name(user.target))


class _BaddbmmDecomposition(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is torch.baddbmm and (len(args) > 3 or "out_dtype" in kwargs):
            func = decompose_baddbmm
        return func(*args, **kwargs)


@contextlib.contextmanager
def override_sm_count() -> Iterator[None]:
    """Make `helion.runtime.get_num_sm` accept the meta device. Without a GPU, it returns 1."""

    def get_sm_count(device: torch.device, reserved_sms: int, cluster_size: int) -> int | None:
        if device.type != "meta":
            return None
        if not torch.cuda.is_available():
            return 1
        options = {"reserved_sms": reserved_sms, "cluster_size": cluster_size}
        return helion.runtime.get_num_sm(torch.device("cuda"), **options)

    with helion.runtime._num_sm_override.set(get_sm_count):
        yield


backend_api.register_compiler_backend(_TracingBackend)


def _accept_jax_arrays(kernel: Any) -> None:
    # Helion's specialization key visits closures, and rejects the JAX arrays in them.
    get_key = kernel._specialization_key
    kernel._specialization_key = lambda obj: get_key(convert_array_to_meta(obj))


def can_lift_closure(function: object) -> bool:
    """Return whether Helion accepts each value in the closure of `function` as a kernel input."""
    kernel = helion.kernel(lambda: None, backend=BACKEND_NAME, static_shapes=True)
    _accept_jax_arrays(kernel)
    try:
        kernel._specialization_key(function)
    except TypeError:
        return False
    return True


def bind_kernel(source: KernelSource, args: Sequence[object]) -> Any:
    """Return Helion's `BoundKernel` for `args`, whose tensors are on the meta device.

    A copy of the kernel is bound, so the user's kernel object is not modified.
    """
    kernel_copy = helion.kernel(
        source.function,
        backend=BACKEND_NAME,
        static_shapes=True,
        index_dtype=torch.int64 if source.has_int64_indices else None,
        ignore_warnings=[helion.exc.BaseWarning],  # These are about Helion's own code generator.
    )
    _accept_jax_arrays(kernel_copy)
    try:
        # The default device is for a tensor that host code creates without naming one.
        with patch_helion(), torch.device("meta"), override_sm_count(), _BaddbmmDecomposition():
            return kernel_copy.bind(tuple(args))
    except CompileError:
        raise
    except Exception as error:
        problem = f"{type(error).__name__}: {error}"
        location = source.location
        if isinstance(error, helion.exc.BaseError):
            problem = str(error)[: error.base_msg_len]
            location = convert_location(error.location) or location
        problem, instead = replace_symbols(problem, error), ""
        if "convert all Tensors to FakeTensors" in problem:
            problem = "it reads a tensor through a closure that also holds an object."
            instead = "Capture only the tensor, as `bias` in place of `layer.bias`, or pass it."
        elif isinstance(error, helion.exc.InternalError):
            problem = f"it fails internally, with {problem.rstrip(': ')}"
            instead = (
                "Write this line in another form. For host code, pass its result as an argument."
            )
        raise CompileError(f"Helion rejects this kernel: {problem}", location, instead) from error


def convert_location(location: SourceLocation | None) -> Location | None:
    """Convert Helion's source location, or return None if it has no line number."""
    return Location(location.filename, location.lineno) if location and location.lineno else None
