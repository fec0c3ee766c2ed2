"""What a function needs of its file and of its `self`, for those who run it with other names or on a stand-in."""

import dis
import functools
import sys
import types
from typing import Any

from tilewright._models.assumptions import Absent, Assumption


def instructions_of(code: types.CodeType) -> list[dis.Instruction]:
    """With those of its comprehensions and inner functions."""
    inner = [each for each in code.co_consts if isinstance(each, types.CodeType)]
    return [*dis.get_instructions(code), *(each for body in inner for each in instructions_of(body))]


@functools.lru_cache(1024)
def globals_read(code: types.CodeType) -> frozenset[str]:
    return frozenset(each.argval for each in instructions_of(code) if each.opname == "LOAD_GLOBAL")


@functools.lru_cache(1024)
def sets_a_global(code: types.CodeType) -> bool:
    return any(each.opname in ("STORE_GLOBAL", "DELETE_GLOBAL") for each in instructions_of(code))


@functools.lru_cache(1024)
def attributes_read(code: types.CodeType) -> frozenset[str]:
    return frozenset(each.argval for each in instructions_of(code) if each.opname in ("LOAD_ATTR", "LOAD_METHOD"))


@functools.lru_cache(1024)
def writes(code: types.CodeType) -> bool:
    """Whether its own code may change a tensor in place."""
    return any(name.endswith("_") for name in attributes_read(code)) or any(
        each.opname.startswith(("INPLACE_", "STORE_SUBSCR", "STORE_SLICE"))
        or (each.opname == "BINARY_OP" and each.argrepr.endswith("="))
        for each in instructions_of(code)
    )


def snapshot_of(function: Any, names: frozenset[str]) -> tuple[Assumption, ...]:
    """That these of its globals are what a copy of it has now."""
    values = {name: function.__globals__.get(name, Absent.VALUE) for name in sorted(names)}
    return tuple(
        Assumption(function.__globals__, (name,), value, plain=type(value) in (int, float, str))
        for name, value in values.items()
    )


@functools.lru_cache(1024)
def takes_a_stand_in(code: types.CodeType) -> bool:
    """Whether it is content with a `self` whose attributes it can only read."""
    sets = any(each.opname in ("STORE_ATTR", "DELETE_ATTR") for each in dis.get_instructions(code))
    return not sets and globals_read(code).isdisjoint(("super", "type", "setattr", "delattr", "vars"))


class _File:
    """Stands for a module that is not in `sys.modules`."""


_files: dict[int, _File] = {}


def file_of(function: Any) -> Any:
    """The object whose attributes are the function's globals."""
    names = function.__globals__
    if getattr(modeling := sys.modules.get(names.get("__name__")), "__dict__", None) is names:
        return modeling
    if id(names) not in _files:
        _files.setdefault(id(names), _File()).__dict__ = names
    return _files[id(names)]
