"""Decisions that follow from a module's structure, made once for each structure and not on every call.

Nothing tells us when someone adds a hook, swaps a child or wraps a class. So a call takes a fingerprint of all that,
and looks the decision up. Only classes are kept, and no module.
"""

import functools
from collections.abc import Callable, Hashable, Sequence
from itertools import repeat
from typing import Any, NamedTuple, TypeVar

from torch import nn
from torch.compiler import is_dynamo_compiling

from tilewright._runtime.boundary import with_own_code
from tilewright._runtime.torch_internals import CALL_METHODS, children_of, hook_counts

Decision = TypeVar("Decision")

_METHODS = ("forward", "_norm", *CALL_METHODS)
_MOST_STRUCTURES = 256
_LEVELS = 4  # from an MLP down to the layers inside a PEFT adapter, and no further since children may form a cycle


class _Settled(NamedTuple):
    decision: Any
    classes: list[type]
    names: list[str]
    methods: list[Any]  # what each of those classes had under each of those names


def settled(decide: Callable[..., Decision]) -> Callable[..., Decision]:
    """`decide(*modules)` may look only at what the fingerprint holds of them, and of `_LEVELS` levels below them.

    That is their classes and those classes' `_METHODS`, the names of their attributes, and their hooks. It must not
    depend on the values of attributes, or hold a module or a tensor. A decision is good until someone else's code runs.
    """
    known: dict[Hashable, _Settled] = {}

    @functools.wraps(decide)
    def look_up(*modules: Any) -> Decision:
        if is_dynamo_compiling():  # the compiler guards on what `decide` reads
            return decide(*modules)
        kinds, children, _, _ = structure = _fingerprint(modules)
        found = known.get(structure)
        if found is None or _methods(found.classes, found.names) != found.methods:
            if any("parametrizations" in names for names in children):  # such a module's class refers to the module
                return decide(*modules)
            if len(known) >= _MOST_STRUCTURES:
                known.clear()
            owners = {*kinds, *(getattr(kind, "_tilewright_base", kind) for kind in kinds)}
            classes, names = [kind for kind in owners for _ in _METHODS], [*_METHODS] * len(owners)
            methods = _methods(classes, names)
            found = known[structure] = _Settled(decide(*modules), classes, names, methods)
        return found.decision

    return with_own_code(look_up)


def child_of(owner: nn.Module, name: str) -> Any:
    """The attribute, if it is one of the children that the fingerprint covers; else None."""
    return None if name in owner.__dict__ or name not in children_of(owner) else getattr(owner, name)


def _methods(classes: list[type], names: list[str]) -> list[Any]:
    return list(map(getattr, classes, names, repeat(None)))


def _fingerprint(level: Sequence[Any]) -> tuple[tuple[type, ...], tuple[tuple[str, ...], ...], Hashable, Hashable]:
    """The classes, the names of the children, the names of the attributes, and the numbers of hooks."""
    kinds: list[type] = []
    modules: list[nn.Module] = []
    for _ in range(1 + _LEVELS):
        kinds += map(type, level)
        modules += (level := [each for each in level if isinstance(each, nn.Module)])
        if not (level := [child for each in level for child in children_of(each).values()]):
            break
    children = tuple([tuple(children_of(each).keys()) for each in modules])
    return tuple(kinds), children, tuple(map(tuple, map(vars, modules))), hook_counts(modules)
