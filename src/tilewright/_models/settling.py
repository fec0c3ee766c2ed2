"""Decisions that follow from a module's structure, made once for each structure and not on every call.

Nothing tells us when someone adds a hook, swaps a child or wraps a class. So a call takes a fingerprint of all that,
which is far quicker than deciding, and looks the decision up. No module is referred to, so none is kept alive.
"""

import functools
from collections.abc import Callable, Hashable
from itertools import repeat
from typing import Any, NamedTuple, TypeVar

from torch import nn
from torch.compiler import is_dynamo_compiling

from tilewright._runtime.boundary import with_own_code
from tilewright._runtime.torch_internals import CALL_METHODS, children_of, hook_counts

Decision = TypeVar("Decision")

_METHODS = ("forward", "_norm", *CALL_METHODS)
_MOST_STRUCTURES = 256


class _Settled(NamedTuple):
    decision: Any
    classes: list[type]
    names: list[str]
    methods: list[Any]  # what each of those classes had under each of those names


def settled(decide: Callable[[Any], Decision]) -> Callable[[Any], Decision]:
    """`decide(module)` may look only at the module, its children and theirs, and only at what the fingerprint holds.

    That is their classes and those classes' `_METHODS`, the names of their attributes, and their hooks. It must not
    depend on the values of attributes, or hold a module or a tensor.
    """
    known: dict[Hashable, _Settled] = {}

    @functools.wraps(decide)
    def look_up(module: Any) -> Decision:
        if is_dynamo_compiling():  # the compiler guards on what `decide` reads
            return decide(module)
        kinds, _, _ = structure = _fingerprint(module)
        found = known.get(structure)
        if found is None or _methods(found.classes, found.names) != found.methods:
            if len(known) >= _MOST_STRUCTURES:
                known.clear()
            owners = {*kinds, *(getattr(kind, "_tilewright_base", kind) for kind in kinds)}
            classes, names = [kind for kind in owners for _ in _METHODS], [*_METHODS] * len(owners)
            methods = _methods(classes, names)
            found = known[structure] = _Settled(decide(module), classes, names, methods)
        return found.decision

    return with_own_code(look_up)


def child_of(owner: nn.Module, name: str) -> Any:
    """The attribute, if it is one of the children that the fingerprint covers; else None."""
    return None if name in owner.__dict__ or name not in children_of(owner) else getattr(owner, name)


def _methods(classes: list[type], names: list[str]) -> list[Any]:
    return list(map(getattr, classes, names, repeat(None)))


def _fingerprint(module: nn.Module) -> tuple[tuple[type, ...], Hashable, Hashable]:
    parents = [module, *[child for child in children_of(module).values() if child is not None]]
    tables = list(map(children_of, parents))
    modules = [module, *[child for table in tables for child in table.values()]]
    kinds, modules = tuple(map(type, modules)), [each for each in modules if each is not None]
    names = (*[tuple(table.keys()) for table in tables], *map(tuple, map(vars, modules)))
    return kinds, names, hook_counts(modules)
