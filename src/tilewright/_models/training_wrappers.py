"""What trainers put around a language model's `forward`, on the instance, that leaves decoding as it is."""

import contextlib
import copy
import inspect
from typing import Any

import torch

from tilewright._models.swapping import stock_class

_PATCHED, _TRL = "tilewright._models.swapping", "trl.trainer.utils"
# accelerate's mixed precision, and TRL's fused head with our share in it, which acts only when a keyword asks.
_HOMES = ("accelerate.utils.operations", "torch.amp.autocast_mode", _TRL, "tilewright._models.trl_heads", _PATCHED)


def has_only_those(model: Any) -> bool:
    return all(_home(each) in _HOMES for each in _wrappers_of(model))


def reaches_our_forward(model: Any) -> bool:
    """Wrappers that came before `patch` hold the stock one."""
    return any(_home(each) == _PATCHED for each in _wrappers_of(model))


def autocast_of(model: Any) -> Any:
    """That which they enter for each forward."""
    for function in _wrappers_of(model):
        for value in _closure_of(function).values():
            if isinstance(value, torch.autocast):
                return copy.copy(value)  # it stores the thread's state on itself
    return contextlib.nullcontext()


def _wrappers_of(model: Any) -> list[Any]:
    """Down to the stock `forward`, outermost first. After one that hides what it wraps comes None."""
    found, function, stock = [], model.forward, stock_class(model).forward
    while (function := getattr(function, "__func__", function)) is not stock:
        found.append(function)
        if function is None:
            break
        if _home(function) == _TRL:  # whose `__wrapped__` gives only the signature
            function = _closure_of(function).get("original_forward")
        else:
            function = getattr(function, "__wrapped__", None)
    return found


def _home(function: Any) -> str:
    return function.__globals__.get("__name__", "") if inspect.isfunction(function) else type(function).__module__


def _closure_of(function: Any) -> dict[str, Any]:
    if not inspect.isfunction(function):
        return {}
    cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
    return {name: cell.cell_contents for name, cell in cells}
