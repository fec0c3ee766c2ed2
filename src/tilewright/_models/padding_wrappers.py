"""The modules between a head and its backbone, such as the one that puts an image among the tokens."""

from typing import Any

from torch import nn

from tilewright._models.expressions import Expr, Path, callee, global_called, is_op, walk
from tilewright._models.padding_obstacles import is_wrapped, why_hooked
from tilewright._models.recognition import backbones
from tilewright._models.recognition.tokenwise import Follower, RefusedError, is_library, remembered
from tilewright._models.tracing import Trace, results_of
from tilewright._runtime.torch_internals import children_of, has_backward_or_global_hooks


def path_to(backbone: nn.Module, model: nn.Module) -> Path | None:
    """A backbone lies within three steps."""
    level: list[tuple[Path, Any]] = [((), model)]
    for _ in range(3):
        level = [
            ((*path, name), child)
            for path, each in level
            for name, child in children_of(each).items()
            if child is not None
        ]
        if found := next((path for path, each in level if each is backbone), None):
            return found
    return None


def why_not_handed_on(wrapper: nn.Module, child: str) -> str:
    """Empty if nobody but the wrapper's caller gets the hidden states that its child returns."""
    name = type(wrapper).__name__
    if is_wrapped(wrapper) or has_backward_or_global_hooks(wrapper):
        return f"{name} is hooked or wrapped"
    return why_hooked(wrapper, name) or remembered(wrapper, (why_not_handed_on, child), lambda it: _check(it, child))


def _check(follower: Follower, child: str) -> str:
    wrapper = follower.root

    def opaque(value: Any) -> bool:
        """Its methods take the images. The hidden states must not reach them."""
        return is_library(value) or getattr(type(wrapper), getattr(value, "__name__", ""), None) is value

    calls = child_handed_on(backbones.follow(follower, (), backbones.text_call(wrapper, use_cache=False), opaque).trace)
    if {callee(each) for each in calls} != {(child,)}:
        raise RefusedError(f"{type(wrapper).__name__} does more with its {child}'s hidden states than return them")
    return ""


def child_handed_on(trace: Trace) -> list[Expr]:
    """For each way, the call whose output the result repeats. Empty if there is a way without one."""
    calls = list(map(_repeated, results_of(trace)))
    return [] if None in calls else [each for i, each in enumerate(calls) if each not in calls[:i]]


def _repeated(output: Any) -> Any:
    if callee(output):
        return output
    if not global_called(output) or len(output.args) > 1:
        return None
    fields = dict(output.options)
    hidden = fields.pop("last_hidden_state", None) or fields.pop("**", None)
    if not (is_op(hidden, "getattr", "getitem") and hidden.args[1] in ("last_hidden_state", 0, "**")):
        return None
    call = hidden.args[0]
    others = [value for name, value in fields.items() if not is_op(value, "getattr") or value.args != (call, name)]
    again = [each for each in walk((call.args, call.options, tuple(others))) if callee(each) == callee(call)]
    return call if callee(call) and not again else None
