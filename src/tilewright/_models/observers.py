"""Whether anyone would notice a fusion: hooks on a module, and wrappers on it, its class or its helpers.

These are asked on every call, since any of them can be added or removed at any time.
"""

import functools
import types
from typing import Any

from torch import nn
from torch.nn.modules import module as torch_module

from tilewright._runtime.targets import constant_when_compiled

_DECORATING_PACKAGES = ("transformers", "kernels")  # whose decorators are part of the stock code
_CALL, _CALL_IMPL = nn.Module._wrapped_call_impl, nn.Module._call_impl


@constant_when_compiled
def origin(function: Any) -> str:
    """Where `function` was written, as "torch.nn.modules.linear.Linear.forward"; empty if someone has wrapped it."""
    return _origin(function) if type(function) is types.FunctionType else ""


@functools.lru_cache(1024)
def _origin(function: Any) -> str:
    home = function.__globals__.get("__name__", "")  # functools.wraps copies __module__
    if not hasattr(function, "__wrapped__"):
        return f"{home}.{function.__qualname__}"
    return origin(function.__wrapped__) if home.partition(".")[0] in _DECORATING_PACKAGES else ""


def without_wrappers(function: Any) -> Any:
    """`function` as it was before others wrapped it; None if that is lost."""
    while function is not None and not origin(function):
        function = getattr(function, "__wrapped__", None)
    return function


def forward_origin(module: Any) -> str:
    """The `origin` of the `forward` that the module's class would run if it were not patched."""
    kind = type(module)
    forward = getattr(kind, "forward", None)  # a TorchScript module's class has none
    patched = forward is not None and getattr(kind, "_tilewright_forward", None) is forward
    return origin(kind._tilewright_base.forward if patched else forward)


def _is_wrapped_or_traced(module: Any) -> bool:
    """Whether anything but a forward hook or pre-hook stands between calling the module and its class's `forward`."""
    kind = type(module)
    return bool(
        module._backward_hooks
        or module._backward_pre_hooks
        or "forward" in module.__dict__
        or module._compiled_call_impl is not None
        or kind.__call__ is not _CALL
        or kind._call_impl is not _CALL_IMPL
        or torch_module._global_forward_pre_hooks
        or torch_module._global_backward_hooks
        or torch_module._global_backward_pre_hooks
    )


def keywords_unseen(module: Any) -> bool:
    """Whether keyword arguments reach the module's `forward` with nobody seeing them or their gradients.

    A plain forward hook, such as those with which transformers collects outputs, is not shown them.
    """
    return not (
        module._forward_pre_hooks
        or module._forward_hooks_with_kwargs
        or (torch_module._global_forward_hooks and torch_module._global_forward_hooks_with_kwargs)
        or _is_wrapped_or_traced(module)
    )


def unobserved(module: Any) -> bool:
    """Whether nobody could tell if the module were not called, given that its class's `forward` is the stock one."""
    return not (
        module._forward_hooks
        or module._forward_pre_hooks
        or torch_module._global_forward_hooks
        or _is_wrapped_or_traced(module)
    )


def observed_only_by_fsdp(module: Any) -> bool:
    """Whether the module has hooks, all of which `fully_shard` put there."""
    hooks = [*module._forward_pre_hooks.values(), *module._forward_hooks.values()]
    return (
        bool(hooks)
        and all((getattr(hook, "__module__", None) or "").startswith("torch.distributed.fsdp.") for hook in hooks)
        and not (torch_module._global_forward_hooks or _is_wrapped_or_traced(module))
    )
