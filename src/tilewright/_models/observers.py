"""Whether anyone would notice a fusion: hooks on a module, and wrappers on it, its class or its helpers.

Any of them can be added or removed at any time, so these are asked on every call, or through settling.py.
"""

import functools
import types
from typing import Any

from tilewright._runtime.torch_internals import (
    constant_when_compiled,
    has_forward_hooks,
    has_global_forward_hooks,
    has_keyword_hooks,
    is_call_intercepted,
    own_forward_hooks,
)

_DECORATING_PACKAGES = ("transformers", "kernels")  # whose decorators are part of the stock code
# Where the hooks are written with which transformers collects outputs, and FSDP gathers weights.
CAPTURING, FSDP = "transformers.utils.output_capturing", "torch.distributed.fsdp."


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
    return "forward" in module.__dict__ or is_call_intercepted(module)


def keywords_unseen(module: Any) -> bool:
    """Whether keyword arguments reach the module's `forward` with nobody seeing them or their gradients.

    A plain forward hook, such as those with which transformers collects outputs, is not shown them.
    """
    return not (has_keyword_hooks(module) or _is_wrapped_or_traced(module))


def unobserved(module: Any) -> bool:
    """Whether nobody could tell if the module were not called, given that its class's `forward` is the stock one."""
    return not (has_forward_hooks(module) or _is_wrapped_or_traced(module))


def collects_nothing(module: Any) -> bool:
    """Whether it is unobserved but for transformers' own checkpointing and hooks.

    The hooks stay for good once any output was asked for. Older releases checkpoint a layer in its `__call__`.
    """
    checkpoints = origin(type(module).__call__) == "transformers.modeling_layers.GradientCheckpointingLayer.__call__"
    if "forward" in module.__dict__ or has_global_forward_hooks() or is_call_intercepted(module, own_call=checkpoints):
        return False
    return all(getattr(hook, "__module__", None) == CAPTURING for hook in own_forward_hooks(module))


def observed_only_by_fsdp(module: Any) -> bool:
    """Whether the module has hooks, all of which `fully_shard` put there."""
    hooks = own_forward_hooks(module)
    return (
        bool(hooks)
        and all((getattr(hook, "__module__", None) or "").startswith(FSDP) for hook in hooks)
        and not (has_global_forward_hooks() or _is_wrapped_or_traced(module))
    )
