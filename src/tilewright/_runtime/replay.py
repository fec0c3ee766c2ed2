"""Repeated small calls, without their Python.

Checking, choosing and planning take longer than a small kernel does, and come out the same whenever the arguments
have the same signature: types, shapes, strides, alignment and constants. So a call whose signature keeps coming is
watched once. If all that it did was allocate tensors and launch kernels, later calls do just that. If it needs
a gradient, and all that it did was make one autograd node of its arguments, later calls make just that node.
"""

import dataclasses
import functools
import operator
import threading
from collections.abc import Callable, Iterator
from typing import Any, TypeVar, cast

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from tilewright import _C
from tilewright._runtime import scope, targets
from tilewright._runtime.boundary import with_own_code
from tilewright._runtime.torch_internals import (
    FORWARD_AD_LEVEL,
    UncompiledDispatchMode,
    count_dispatch_modes,
    functorch_active,
    graph_task,
    jit_tracing,
)

Function = TypeVar("Function", bound=Callable[..., Any])

CALLS_BEFORE_WATCHING = 8  # watching costs about as much as twenty calls
_MOST_SIGNATURES = 512

# What runs each of our torch.library ops, which the watcher looks inside.
IMPLEMENTATIONS: dict[Any, Callable[..., Any]] = {}

_aten = torch.ops.aten
_ALLOCATIONS = (_aten.empty_like.default, _aten.new_empty.default, _aten.empty.memory_format)
_replay = _C.Replayer(
    torch.is_grad_enabled, (count_dispatch_modes, jit_tracing, functorch_active), *FORWARD_AD_LEVEL
).run


def replayable(function: Function) -> Function:
    """For a function whose work follows from its arguments' signature alone: not from autocast, flags or the RNG."""
    replays: dict[bytes, _C.Steps | None] = {}
    sightings: dict[bytes, int] = {}

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling() or scope.open_scopes or targets.override or (scope.spans and graph_task() != -1):
            return function(*args, **kwargs)
        found = _replay(replays, args, kwargs)
        if type(found) is not bytes:
            return found
        if not (key := found) or key in replays:
            return function(*args, **kwargs)

        if len(sightings) >= _MOST_SIGNATURES:
            sightings.clear()
            replays.clear()
        sightings[key] = count = sightings.get(key, 0) + 1
        if count < CALLS_BEFORE_WATCHING:
            return function(*args, **kwargs)
        inputs = *args, *kwargs.values()
        tensors = [value for value in inputs if isinstance(value, Tensor)]
        if len(set(map(id, tensors))) < len(tensors):  # the steps could not tell which of them to read
            replays[key] = None
            return function(*args, **kwargs)
        learns = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)
        watcher = _NodeWatcher() if learns else _Watcher()
        results = watcher.run(function, args, kwargs)
        try:
            replays[key] = watcher.replay(inputs, results)
        except KeyError:
            replays[key] = None
        return results

    call.replays = replays  # type: ignore[attr-defined]
    return with_own_code(cast(Function, call))


def _items_of(value: Any) -> tuple[Any, ...]:
    """Besides tensors and numbers, a launch takes tuples and TMA descriptors, which are dataclasses."""
    if dataclasses.is_dataclass(type(value)):
        return tuple(getattr(value, field.name) for field in dataclasses.fields(value))
    return tuple(value) if isinstance(value, tuple | list) else ()


def _has_tensors(value: Any) -> bool:
    return isinstance(value, Tensor) or any(map(_has_tensors, _items_of(value)))


def _making_records(values: tuple[Any, ...]) -> Iterator[tuple[Any, tuple[Any, ...], Any]]:
    """A step for each record that holds tensors, since a replay has other ones. The innermost come first."""
    for value in values:
        if _has_tensors(value) and not isinstance(value, Tensor | list):
            yield from _making_records(items := _items_of(value))
            yield (_tuple_of if type(value) is tuple else type(value)), items, value


def _tuple_of(*items: Any) -> tuple[Any, ...]:
    return items


def _as_replay(inputs: tuple[Any, ...], steps: list[tuple[Any, tuple[Any, ...], Any]], results: Any) -> _C.Steps:
    """A step is (function, arguments, result). Raises KeyError for a tensor that came from nowhere we know."""
    steps = [each for step in steps for each in (*_making_records(step[1]), step)]
    returned = results if isinstance(results, tuple) else (results,)
    used = [*(value for _, arguments, _ in steps for value in arguments), *returned]
    constants = tuple(value for value in used if not _has_tensors(value))
    places = {id(value): i for i, value in enumerate(inputs) if isinstance(value, Tensor)}
    places |= {id(value): len(inputs) + i for i, value in enumerate(constants)}
    first_step = len(inputs) + len(constants)
    places |= {id(made): first_step + i for i, (_, _, made) in reversed([*enumerate(steps)]) if made is not None}
    calls = [(function, [places[id(value)] for value in arguments]) for function, arguments, _ in steps]
    return _C.Steps(constants, calls, [places[id(value)] for value in returned])


class _Watcher(UncompiledDispatchMode):
    """Notes what a call allocates and launches, and whether it does anything else."""

    def __init__(self) -> None:
        super().__init__()
        self._allocated: list[Tensor] = []
        self._launches: list[tuple[Any, tuple[Any, ...]]] = []
        self._did_more = False

    def run(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        return _C.watch(self, self._launches, function, args, kwargs)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in IMPLEMENTATIONS:
            return self.run(IMPLEMENTATIONS[func], args, {})
        result = func(*args, **(kwargs or {}))
        if func in _ALLOCATIONS:
            self._allocated.append(result)
        elif func is _aten.detach.default and self._allocated and args[0] is self._allocated[-1]:
            self._allocated[-1] = result  # PyTorch detaches a new tensor that someone else holds too
        else:
            self._did_more = True
        return result

    def replay(self, inputs: tuple[Any, ...], results: Any) -> _C.Steps | None:
        if self._did_more:
            return None
        tensors = [value for value in inputs if isinstance(value, Tensor)]
        steps: list[Any] = [(*_allocation(made, tensors), made) for made in self._allocated]
        # Calling the method is quicker than calling the object.
        steps += [(kernel.__call__, arguments, None) for kernel, arguments in self._launches]
        return _as_replay(inputs, steps, results)


class _NextNode(threading.local):
    watcher: "_NodeWatcher | None" = None


next_node = _NextNode()


class _NodeWatcher:
    """Notes the first autograd node that a primitive makes in a call."""

    _step: Any = None

    def run(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        try:
            next_node.watcher = self
            return function(*args, **kwargs)
        finally:
            next_node.watcher = None

    def make(self, apply: Callable[..., Any], *arguments: Any) -> Any:
        next_node.watcher = None
        self._step = apply, arguments, (results := apply(*arguments))
        return results

    def replay(self, inputs: tuple[Any, ...], results: Any) -> _C.Steps | None:
        if self._step is None or self._step[2] is not results:
            return None
        apply, arguments, _ = self._step
        whole = torch.empty(0, device="meta")  # stands for the results, be they one or several
        return _as_replay(inputs, [(apply, arguments, whole)], whole)


def _allocation(made: Tensor, inputs: list[Tensor]) -> tuple[Any, tuple[Any, ...]]:
    layout = operator.attrgetter("shape", "dtype", "device")
    for like in inputs:
        if layout(like) == layout(made) and like.stride() == made.stride():
            return torch.empty_like, (like,)  # the quickest
    return functools.partial(torch.empty_strided, dtype=made.dtype, device=made.device), (made.shape, made.stride())
