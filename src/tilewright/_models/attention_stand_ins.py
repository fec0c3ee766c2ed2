"""What an attention's `forward` finds in the place of the table of attention functions, and of its children."""

import functools
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from tilewright._models.attention_eager import in_place_of_eager
from tilewright._models.rotary import Helper
from tilewright._models.sdpa import in_place_of_sdpa, is_stock_sdpa
from tilewright._models.swapping import Forward, module_behind
from tilewright._runtime.torch_internals import children_of, writes_to


@dataclass(frozen=True)
class EagerCall:
    """How a `forward` calls an eager attention that ours stands in for."""

    name: str  # in its file
    unset: tuple[str, ...]  # the arguments that are None
    weights_at: int | None  # where the `forward` returns the attention weights, if it does


class Interfaces:
    """Stands in for the table of attention functions that a modeling file has at the time of the call."""

    def __init__(self, modeling: Any, ours: bool, eager: EagerCall | None) -> None:
        self._modeling, self._ours, self._eager = modeling, ours, eager

    def get_interface(self, name: str, default: Forward) -> Forward:
        function = self._modeling.ALL_ATTENTION_FUNCTIONS.get_interface(name, default)
        if self._ours and self._eager and function is default and name == "eager":
            helper = getattr(default, "__self__", None)
            if type(helper) is Helper and helper.name == self._eager.name:
                return functools.partial(
                    in_place_of_eager, getattr(self._modeling, helper.name), self._eager.weights_at
                )
        return self._replaced(function)

    def get(self, name: str, default: Any = None) -> Any:
        return self._replaced(self._modeling.ALL_ATTENTION_FUNCTIONS.get(name, default))

    def __getitem__(self, name: str) -> Forward:
        return self._replaced(self._modeling.ALL_ATTENTION_FUNCTIONS[name])

    def __contains__(self, name: str) -> bool:
        return name in self._modeling.ALL_ATTENTION_FUNCTIONS

    def __getattr__(self, name: str) -> Any:
        return getattr(self._modeling.ALL_ATTENTION_FUNCTIONS, name)

    def _replaced(self, function: Any) -> Any:
        if self._ours and is_stock_sdpa(function):
            return functools.partial(in_place_of_sdpa, function)
        return functools.partial(_on_the_module, function) if callable(function) else function


def _on_the_module(function: Forward, /, module: Any, *args: Any, **kwargs: Any) -> Any:
    """Someone's own attention function may keep things on its module, or look it up in a table."""
    return function(module_behind(module), *args, **kwargs)


class Called:
    """A child, with something else in the place of its call."""

    def __init__(self, child: Any, call: Forward) -> None:
        self._child, self._call = child, call

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._child(*args, **kwargs) if kwargs or len(args) != 1 else self._call(*args)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._child, name)


class Projected:
    """A child whose first call on `hidden` has been made already."""

    __slots__ = ("_child", "_hidden", "_result", "_version")

    def __init__(self, child: Any, hidden: Any, version: int | None, result: Tensor) -> None:
        self._child, self._hidden, self._version, self._result = child, hidden, version, result

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if kwargs or len(args) != 1 or args[0] is not self._hidden or writes_to(self._hidden) != self._version:
            return self._child(*args, **kwargs)
        self._hidden = object()
        return self._result

    def __getattr__(self, name: str) -> Any:
        return getattr(self._child, name)


def projected_children(module: Any, names: tuple[str, ...], hidden: Tensor, results: Any) -> dict[str, Any]:
    children, version = children_of(module), writes_to(hidden)
    return {name: Projected(children[name], hidden, version, each) for name, each in zip(names, results, strict=True)}
