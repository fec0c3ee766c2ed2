"""Every private name of PyTorch's that the package's Python uses. Look here first when a new torch breaks something."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch._subclasses.fake_tensor import FakeTensor as FakeTensor
from torch.autograd import forward_ad
from torch.nn.modules import module as torch_module
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks
from torch.utils import _python_dispatch, _pytree

Function = TypeVar("Function", bound=Callable[..., Any])

pytree = _pytree
GRAD_MODE_DECORATORS = "torch.utils._contextlib"  # where the function that `@torch.no_grad()` returns is written
# By where a wrapper's `forward` is written, the child that it calls.
DISTRIBUTED_WRAPPERS = {
    "torch.distributed.algorithms._checkpoint.": "_checkpoint_wrapped_module",
    "torch.distributed.fsdp.": "_fsdp_wrapped_module",
}

# The dispatcher and the compiler.

TorchDispatchMode: Any = _python_dispatch.TorchDispatchMode
dispatch_modes = _python_dispatch._get_current_dispatch_mode_stack
without_dispatch_modes = _python_dispatch._disable_current_modes
count_dispatch_modes = torch._C._len_torch_dispatch_stack
has_kernel_for = torch._C._dispatch_has_kernel_for_dispatch_key
jit_tracing = torch._C._is_tracing
jit_trace = torch._C._get_tracing_state  # None outside one; unlike `jit_tracing`, torch.compile can follow it
any_autocast = torch._C._is_any_autocast_enabled
functorch_active = torch._C._are_functorch_transforms_active
never_compiled = torch._disable_dynamo  # unlike torch.compiler.disable, this does not import the compiler


class UncompiledDispatchMode(TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or the first use would import torch.compile


def constant_when_compiled(function: Function) -> Function:
    """What `torch.compiler.assume_constant_result` does, without importing the compiler."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def schema_arguments(op: Any) -> list[Any]:
    return op._schema.arguments


# Autograd.

graph_task = torch._C._current_graph_task_id  # -1 outside a backward pass
keeps_graph = torch._C._autograd._get_current_graph_task_keep_graph  # true outside a backward pass too
next_sequence_number = torch.autograd._get_sequence_nr


def running_node() -> Any:
    """The autograd node whose backward is running, or None."""
    return torch._C._current_autograd_node()


def sequence_number(node: Any) -> int:
    """Each thread numbers the nodes that it makes for itself."""
    return node._sequence_nr()


def transforms_active() -> bool:
    """Whether a torch.func transform or forward-mode differentiation is."""
    return forward_ad._current_level >= 0 or functorch_active()


FORWARD_AD_LEVEL = vars(forward_ad), "_current_level"  # where C++ reads it


def direct_apply(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """`function.apply`, without the Python that it runs for torch.func's sake."""
    return vars(torch._C._FunctionBase)["apply"].__get__(None, function)


# Tensors.

is_alias = torch._C._is_alias_of  # type: ignore[attr-defined]
wrapper_subclass: Any = Tensor._make_wrapper_subclass  # a tensor with no memory of its own
no_torch_function: Any = torch._C._disabled_torch_function_impl
without_torch_function = torch._C.DisableTorchFunctionSubclass
copy_to = torch.ops.aten._to_copy.default


def base_of(view: Tensor) -> Tensor | None:
    return view._base


def version_of(tensor: Tensor) -> int:
    return tensor._version


def writes_to(tensor: Tensor) -> int | None:
    """Its version, which an inference tensor lacks."""
    return None if tensor.is_inference() else tensor._version


def is_zero_tensor(tensor: Tensor) -> bool:
    """Some of PyTorch's derivatives give zeros that have no memory."""
    return tensor._is_zerotensor()


def is_mapped(tensor: Tensor) -> bool:
    """Whether `vmap` has batched it, under however many other transforms. Its values cannot then be read."""
    functorch = torch._C._functorch
    while functorch.is_functorch_wrapped_tensor(tensor):
        if functorch.is_batchedtensor(tensor):
            return True
        tensor = functorch.get_unwrapped(tensor)
    return False


# Flags and kernels.

float32_precision = torch._C._get_fp32_precision_getter
cublas_sums_in_float16 = torch._C._get_cublas_allow_fp16_accumulation
stock_sdpa = torch._C._nn.scaled_dot_product_attention
grouped_mm = torch._grouped_mm
spin_gpu = torch.cuda._sleep


def onednn_linear(x: Tensor, weight: Tensor) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(x, weight, None, "none", [], "")


# Optimizers.


class ScalingOptimizer(torch.optim.Optimizer):
    """`GradScaler` gives it `grad_scale` and `found_inf` for each step, and neither unscales nor synchronises."""

    _step_supports_amp_scaling = True


def leave_skipping_to_scaler(optimizer: ScalingOptimizer) -> None:
    optimizer._step_supports_amp_scaling = False


def has_step_hooks(optimizer: torch.optim.Optimizer) -> bool:
    own = optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks
    return bool(own or _global_optimizer_pre_hooks or _global_optimizer_post_hooks)


# Distributed.


def is_pending_collective(tensor: Any) -> bool:
    from torch.distributed._functional_collectives import AsyncCollectiveTensor

    return isinstance(tensor, AsyncCollectiveTensor)


def flatten_mesh(mesh: Any) -> Any:
    return mesh._flatten()


def is_managed_by_fsdp(module: nn.Module) -> bool:
    return getattr(module, "_is_fsdp_managed_module", False)


# Modules. The hook tables are read on every call, since nothing tells us when they change.

_CALL, _CALL_IMPL = nn.Module._wrapped_call_impl, nn.Module._call_impl
_HOOK_TABLES = (
    "_forward_pre_hooks",
    "_forward_hooks",
    "_forward_hooks_with_kwargs",
    "_backward_pre_hooks",
    "_backward_hooks",
)
# Where a module has its children and its hooks, and where the global hooks are.
MODULE_TABLES = "_modules", _HOOK_TABLES, vars(torch_module), tuple(f"_global{name}" for name in _HOOK_TABLES)


def children_of(module: nn.Module) -> dict[str, Any]:
    return module._modules


def own_parameters(module: nn.Module) -> dict[str, Any]:
    return module._parameters


def parameter_of(module: nn.Module, name: str) -> Any:
    """`getattr`, without the failed look-up and the Python that stand before a module's parameters."""
    parameters = module._parameters
    return parameters[name] if name in parameters and name not in module.__dict__ else getattr(module, name)


def submodule_of(module: nn.Module, name: str) -> Any:
    """The same for its children."""
    children = module._modules
    return children[name] if name in children and name not in module.__dict__ else getattr(module, name)


def own_forward_hooks(module: nn.Module) -> list[Callable[..., Any]]:
    """With its pre-hooks."""
    return [*module._forward_pre_hooks.values(), *module._forward_hooks.values()]


def has_global_forward_hooks() -> bool:
    return bool(torch_module._global_forward_hooks)


def has_forward_hooks(module: nn.Module) -> bool:
    return bool(module._forward_hooks or module._forward_pre_hooks or torch_module._global_forward_hooks)


def has_backward_or_global_hooks(module: nn.Module) -> bool:
    forward = torch_module._global_forward_pre_hooks or torch_module._global_forward_hooks
    backward = torch_module._global_backward_pre_hooks or torch_module._global_backward_hooks
    return bool(module._backward_pre_hooks or module._backward_hooks or forward or backward)


def is_compiled(module: nn.Module) -> bool:
    """By `module.compile()` or `torch.compile(module)`."""
    return module._compiled_call_impl is not None or "_orig_mod" in module._modules


def has_keyword_hooks(module: nn.Module) -> bool:
    """Whether a forward hook or pre-hook is shown the module's keyword arguments."""
    return bool(
        module._forward_pre_hooks
        or module._forward_hooks_with_kwargs
        or (torch_module._global_forward_hooks and torch_module._global_forward_hooks_with_kwargs)
    )


def is_call_intercepted(module: nn.Module, *, own_call: bool = False) -> bool:
    """Whether anything but its own forward hooks and pre-hooks, or global forward hooks, runs around `forward`.

    With `own_call`, the caller answers for its class's `__call__`, which goes on to that of `nn.Module`.
    """
    kind = type(module)
    return bool(
        module._backward_hooks
        or module._backward_pre_hooks
        or module._compiled_call_impl is not None
        or (nn.Module if own_call else kind).__call__ is not _CALL
        or kind._call_impl is not _CALL_IMPL
        or torch_module._global_forward_pre_hooks
        or torch_module._global_backward_hooks
        or torch_module._global_backward_pre_hooks
    )
