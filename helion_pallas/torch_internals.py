"""The private torch names that this package uses. They have no public equivalent in torch 2.16."""

from torch._C import DispatchKey
from torch._C import _are_functorch_transforms_active as are_functorch_transforms_active
from torch._C import _dispatch_has_kernel_for_dispatch_key as has_dispatch_kernel
from torch._C import _from_dlpack as import_dlpack
from torch._C import _len_torch_dispatch_stack as count_dispatch_modes
from torch._C import _len_torch_function_stack as count_function_modes
from torch._C._autograd import CreationMeta
from torch._C._autograd import _get_creation_meta as get_creation_meta
from torch._C._dynamo.eval_frame import get_eval_frame_callback
from torch._C._dynamo.guards import GlobalStateGuard, TensorGuards
from torch._decomp import decomposition_table
from torch._dynamo.convert_frame import compile_lock
from torch._dynamo.guards import install_guard
from torch._dynamo.source import GlobalStateSource
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch._functorch.pyfunctorch import (
    retrieve_current_functorch_interpreter,
    temporarily_clear_interpreter_stack,
)
from torch._guards import Guard, tracing
from torch._subclasses import FakeTensor, FakeTensorMode
from torch._subclasses.fake_tensor import is_fake, unset_fake_temporarily
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.fx.graph_module import _loader as fx_source_loader
from torch.nested._internal.nested_tensor import NestedTensor, nested_view_from_values_offsets
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._python_dispatch import _disable_current_modes as disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

__all__ = [
    "CreationMeta",
    "DispatchKey",
    "FakeTensor",
    "FakeTensorMode",
    "FunctionalTensor",
    "GlobalStateGuard",
    "GlobalStateSource",
    "Guard",
    "InstructionTranslator",
    "NestedTensor",
    "TensorGuards",
    "TorchDispatchMode",
    "are_functorch_transforms_active",
    "compile_lock",
    "count_dispatch_modes",
    "count_function_modes",
    "decomposition_table",
    "disable_current_modes",
    "fx_source_loader",
    "get_creation_meta",
    "get_eval_frame_callback",
    "has_dispatch_kernel",
    "import_dlpack",
    "install_guard",
    "is_fake",
    "nested_view_from_values_offsets",
    "retrieve_current_functorch_interpreter",
    "temporarily_clear_interpreter_stack",
    "tracing",
    "tree_leaves",
    "tree_map",
    "tree_map_only",
    "unset_fake_temporarily",
]
