"""Every private name of torch's that ntkit uses.

Torch may change any of them in any release, so each is probed once. If an autograd node lacks what
is read from it, it counts as an unknown operation, and the parameters behind it get explicit
gradients: that is slow but exact, and there is a warning. `ntkit doctor` lists what is missing.
"""

import functools
import importlib
import operator
import re
from collections.abc import Callable, Collection
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.nn.modules import module as all_modules

from ntkit.errors import NTKRuntimeError, warn_once

T = TypeVar("T")

# The saved values that are read, by kind of node, and then for each of its overloads in turn.
_CONVOLUTION = "input groups transposed stride padding dilation"
_GRID = "grid interpolation_mode padding_mode align_corners"
_BATCH_NORM = "input training running_mean running_var "
_SAVED = {
    **dict.fromkeys(("Add", "Sub"), ("alpha", "")),
    "Mul": ("self other", "other"),
    "Div": ("self other", "other", "self other rounding_mode", "other rounding_mode"),
    **dict.fromkeys(("Mm", "Bmm"), ("self mat2",)),
    "Mv": ("self vec",),
    "Addmm": ("mat1 mat2 alpha beta",),
    "Addmv": ("mat vec alpha beta",),
    "Baddbmm": ("batch1 batch2 alpha beta",),
    "Convolution": (_CONVOLUTION, _CONVOLUTION),
    "NativeLayerNorm": ("input normalized_shape result1 result2",),
    "FusedRmsNorm": ("input normalized_shape result1",),
    "NativeGroupNorm": ("input result1 result2",),
    "NativeBatchNorm": (_BATCH_NORM + "eps",),
    **dict.fromkeys(("CudnnBatchNorm", "MiopenBatchNorm"), (_BATCH_NORM + "epsilon",)),
    "WeightNormInterface": ("v g dim",),
    "Embedding": ("indices padding_idx scale_grad_by_freq",),
    "Index": ("indices",),
    **dict.fromkeys(("IndexSelect", "Gather", "Select"), ("dim index",)),
    "Take": ("index",),
    **dict.fromkeys(("GridSampler2D", "GridSampler3D"), (_GRID,)),
    "CudnnGridSampler": ("grid",),
    "Slice": ("dim start end step",),
    "Unbind": ("dim",),
    "Split": ("dim split_size",),
    "SplitWithSizes": ("dim split_sizes",),
    "Transpose": ("dim0 dim1", "dim0 dim1"),
    "Permute": ("dims",),
}
_NODE_RESULTS = "_input_metadata"
# Nothing exact can take the place of these.
_ESSENTIAL = (
    *("Tensor._backward_hooks", "Tensor._base", "Tensor._is_zerotensor", "Tensor._make_subclass"),
    *("_C._len_torch_function_stack", "_C._pop_torch_function_stack", "_C.DisableTorchFunction"),
    *("_C._len_torch_dispatch_stack", "_C._pop_torch_dispatch_stack", "_C._DisableFuncTorch"),
    *("_C._are_functorch_transforms_active", "_C._functorch.is_functorch_wrapped_tensor"),
    *("_C._set_cudnn_enabled", "_C._set_mkldnn_enabled", "_C._get_graph_executor_optimize"),
    *("_C._set_graph_executor_optimize", "_C._set_grad_enabled", "_C._InferenceMode"),
    *("nn.modules.module._global_forward_hooks", "nn.modules.module._global_forward_pre_hooks"),
    *("nn.modules.module._global_forward_hooks_always_called", "Tensor._version"),
    "nn.utils.parametrize._cache",
)
# Only a kernel that is attached to autograd needs these.
_TO_ATTACH = (
    *("_C._autograd._get_sequence_nr", "_C._autograd._get_current_graph_task_keep_graph"),
    "_C._functorch.is_legacy_batchedtensor",
)
_TABLES = ("_parameters", "_buffers", "_modules")
_OF_A_MODULE = (*_TABLES, "_forward_hooks", "_forward_pre_hooks", "_compiled_call_impl", "_apply")

trees: Any = importlib.import_module("torch.utils._pytree")
TorchDispatchMode: Any = importlib.import_module("torch.utils._python_dispatch").TorchDispatchMode
BatchNorm = nn.modules.batchnorm._BatchNorm
fused_weight_norm = torch._weight_norm
EVERY_MODULES = frozenset(vars(nn.Module()))  # The attributes that torch itself gives a module.


@functools.cache
def _missing_essentials(attached: bool = False) -> list[str]:
    def has(path: str) -> bool:
        try:
            return operator.attrgetter(path)(torch) is not None
        except AttributeError:
            return False

    absent = [f"nn.Module.{name}" for name in _OF_A_MODULE if not hasattr(nn.Module(), name)]
    absent += [path for path in (*_ESSENTIAL, *_TO_ATTACH * attached) if not has(path)]
    return [f"torch.{path}" for path in absent]


def require_essentials(attached: bool = False) -> None:
    """Raise if this torch lacks something without which no model can be evaluated safely, or no
    kernel be `attached` to autograd."""
    if absent := _missing_essentials(attached):
        raise NTKRuntimeError(
            f"ntk: torch {torch.__version__} has no {absent[0]}, which ntkit needs. Upgrade "
            "ntkit, or use an earlier torch."
        )


def missing() -> list[str]:
    """Probe everything at once, and return the names that this torch lacks."""
    types = vars(torch._C._functions).values()
    nodes = [name for own in types if isinstance(own, type) for name in _lacks(own)]
    return [*_missing_essentials(True), *nodes, *[_NODE_RESULTS] * (not _nodes_have_results())]


def _lacks(node_type: type) -> list[str]:
    found = re.fullmatch(r"(\w+?)Backward(\d+)", node_type.__name__)
    if found is None or found[1] not in _SAVED:
        return []
    if int(found[2]) >= len(_SAVED[found[1]]):
        return [f"the known form of {found[0]}"]
    names = (f"_saved_{name}" for name in _SAVED[found[1]][int(found[2])].split())
    return [f"{found[0]}.{name}" for name in names if not hasattr(node_type, name)]


def _warn_of(absent: str) -> None:
    warn_once(
        f"ntk: torch {torch.__version__} lacks {absent}, so some parameters get explicit "
        "gradients, which are exact but slow. Please report what `ntkit doctor` prints."
    )


@functools.lru_cache(maxsize=1024)
def kind_of(node_type: type) -> str:
    """Return "Mul" for torch's MulBackward0, and "" for a node that cannot be read. A user's own
    Function keeps its whole name, so that one called Mul is never taken for torch's."""
    if issubclass(node_type, torch.autograd.function.BackwardCFunction):
        return node_type.__name__
    if absent := _lacks(node_type):
        _warn_of(absent[0])
        return ""
    return re.sub(r"Backward\d+$", "", node_type.__name__)


@functools.cache
def _nodes_have_results() -> bool:
    with torch.inference_mode(False), torch.enable_grad():
        return hasattr(torch.ones(1, device="cpu", requires_grad=True).neg().grad_fn, _NODE_RESULTS)


def can_read_graphs() -> bool:
    """Return whether `results_of` works, and warn once if it does not."""
    if not _nodes_have_results():
        _warn_of(f"Node.{_NODE_RESULTS}")
    return _nodes_have_results()


def results_of(node: Any) -> Any:
    """Return the `shape` and `dtype` of each value that the node's operation gave."""
    return getattr(node, _NODE_RESULTS)


def saved(node: Any, name: str) -> Any:
    """Return a value that the node has kept for the backward pass."""
    value = getattr(node, f"_saved_{name}")
    return with_memory(value) if isinstance(value, Tensor) else value


def saved_index(node: Any, name: str) -> Any:
    """Return a saved axis or index, or several. Nodes give negative ones as unsigned numbers."""
    value = saved(node, name)
    if isinstance(value, tuple):
        return [one - 2**64 * (one >= 2**63) for one in value]
    return value if value is None else value - 2**64 * (value >= 2**63)


def rounds(division: Any) -> bool:
    """Return whether a Div node rounds its quotient. Only its later overloads can."""
    return division.name()[-1] in "23" and saved(division, "rounding_mode") is not None


def with_memory(tensor: Tensor) -> Tensor:
    """Replace autograd's zero that has no memory behind it by a real one."""
    if not tensor._is_zerotensor():
        return tensor
    return torch.zeros(tensor.shape, dtype=tensor.dtype, device=tensor.device)


def has_memory(tensor: Tensor) -> bool:
    """Return whether its address leads to its entries. That of autograd's zero does not, nor need
    that of a subclass which does its own arithmetic."""
    is_torchs = type(tensor).__torch_dispatch__ is Tensor.__torch_dispatch__
    return is_torchs and not tensor._is_zerotensor()


def base_of(tensor: Tensor) -> Tensor | None:
    """Return the tensor that this one is a view of, if it is a view."""
    return tensor._base


def writes_to(tensor: Tensor) -> int:
    """Count the writes to the tensor and its views. Inference mode keeps no count."""
    return 0 if tensor.is_inference() else tensor._version


def gradient_hooks(tensor: Tensor) -> Collection[Callable[..., Any]]:
    return hooks.values() if (hooks := tensor._backward_hooks) else ()


# All that a trace can learn of a tensor, and last the table of its gradient hooks, if it has one.
traits_of = operator.attrgetter("shape", "dtype", "device", "requires_grad", "_backward_hooks")


def as_leaf(kind: type[Tensor], values: Tensor, requires_grad: bool) -> Tensor:
    """Wrap values in a class of tensor, without calling its constructor."""
    return Tensor._make_subclass(kind, values, requires_grad)


def is_transformed(tensor: Tensor | None = None) -> bool:
    """Return whether a torch.func transform has wrapped the tensor, or with none, is under way."""
    if tensor is None:
        return torch._C._are_functorch_transforms_active()
    return torch._C._functorch.is_functorch_wrapped_tensor(tensor)


def is_batched(cotangent: Tensor) -> bool:
    """Return whether a backward pass was started with `is_grads_batched`."""
    return torch._C._functorch.is_legacy_batchedtensor(cotangent)


def keeps_graph() -> bool:
    """Return whether the backward pass that is under way retains its graph."""
    return torch._C._autograd._get_current_graph_task_keep_graph()


def next_node_number() -> int:
    """Return the number that this thread's next autograd node will have. They ascend."""
    return torch._C._autograd._get_sequence_nr()


def node_number(node: Any) -> int:
    """A leaf's node has the largest number that there is."""
    return node._sequence_nr()


def unobserved(function: Callable[[Any], T], argument: object) -> T:
    """Make a call that function modes, torch.func's transforms and inference mode do not see.

    These guards are native. Ctrl-C can leave one that is written in Python half done.
    """
    with (
        torch._C.DisableTorchFunction(),
        torch._C._DisableFuncTorch(),
        torch._C._InferenceMode(False),
    ):
        return function(argument)


def named_arguments(operation: Any, args: tuple[Any, ...]) -> dict[str, Any]:
    """Name the positional arguments that a dispatch mode was given."""
    return dict(zip((one.name for one in operation._schema.arguments), args, strict=False))


class DispatchMode(TorchDispatchMode):  # type: ignore[misc]
    """This is the base of ntkit's dispatch modes, which see each operation below autograd."""

    supports_higher_order_operators = True

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Otherwise torch imports its compiler, which takes seconds.


@functools.cache
def _idle_script() -> Any:
    return torch.jit.CompilationUnit("def idle():\n  return 0\n")


def script_witness() -> Callable[[], bool]:
    """Return a function that tells whether this thread has run any TorchScript since now."""
    latest = getattr(torch.jit, "last_executed_optimized_graph", lambda: None)
    if latest() is not None:  # The same script may run again, so another takes its place.
        _idle_script().idle()
    before = latest()
    return lambda: latest() is not before


def mode_restorer() -> Callable[[], None]:
    """Return a function that puts this thread's modes back as they are now."""
    core: Any = torch._C
    functions, dispatches = core._len_torch_function_stack(), core._len_torch_dispatch_stack()
    grad, optimise = torch.is_grad_enabled(), core._get_graph_executor_optimize()

    def restore() -> None:
        while core._len_torch_function_stack() > functions:
            core._pop_torch_function_stack()
        while core._len_torch_dispatch_stack() > dispatches:
            core._pop_torch_dispatch_stack(None)
        core._set_grad_enabled(grad)
        core._set_graph_executor_optimize(optimise)

    return restore


def cached_weights() -> dict[Any, Any]:
    """Return the table that is filled inside `parametrize.cached()`."""
    return nn.utils.parametrize._cache


def enable_dnn_library(on_gpu: bool, enabled: bool) -> None:
    """The public attributes refuse once `torch.backends.disable_global_flags()` has been called."""
    (torch._C._set_cudnn_enabled if on_gpu else torch._C._set_mkldnn_enabled)(enabled)


def tables_of(module: nn.Module) -> list[Any]:
    """Return the module's own parameters, buffers and children, as mutable mappings."""
    return [module._parameters, module._buffers, module._modules]


def shallow_copy(module: nn.Module) -> nn.Module:
    """Copy a module with tables of its own. The copy is not compiled, and shares its hooks."""
    twin = object.__new__(type(module))
    own = vars(twin)
    own.update(vars(module))
    own.pop("_compiled_call_impl", None)
    for name in _TABLES:
        own[name] = own[name].copy()
    return twin


def forward_hooks(module: nn.Module | None = None) -> list[Callable[..., Any]]:
    """Return the hooks around a module's call, or with none, those around every module's."""
    if module is None:
        tables = all_modules._global_forward_pre_hooks, all_modules._global_forward_hooks
    else:
        tables = module._forward_pre_hooks, module._forward_hooks
    return [*tables[0].values(), *tables[1].values()]


def remove_global_hooks(hooks: Collection[Callable[..., Any]]) -> None:
    """Remove them by value, since Ctrl-C can come before a hook's handle has been stored."""
    for table in (all_modules._global_forward_pre_hooks, all_modules._global_forward_hooks):
        for key in [key for key, hook in list(table.items()) if hook in hooks]:
            all_modules._global_forward_hooks_always_called.pop(key, None)
            del table[key]


def is_compiled(module: nn.Module) -> bool:
    return "_orig_mod" in module._modules or module._compiled_call_impl is not None


def has_backward_hooks(modules: Collection[nn.Module]) -> bool:
    """Return whether a hook, of its own or a global one, watches any module's backward pass."""
    everywhere = all_modules._global_backward_hooks or all_modules._global_backward_pre_hooks
    return bool(everywhere) or any(m._backward_hooks or m._backward_pre_hooks for m in modules)


def apply_to_tensors(module: nn.Module, change: Callable[[Tensor], Tensor]) -> nn.Module:
    """Do as `module.to` does, with any function."""
    return module._apply(change)
