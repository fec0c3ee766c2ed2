"""What code does with the attention weights that a call gives it.

This is read from bytecode, since a trace takes only some of the branches. What is not plainly unused counts as used.
"""

import dis
import functools
import itertools
import types
from typing import Any, NamedTuple

USED = -1
_READING_LOCALS = frozenset(("locals", "vars", "eval", "exec", "breakpoint", "set_trace"))


class _Step(NamedTuple):
    offset: int
    action: str
    operand: Any


@functools.lru_cache(1024)
def weights_at(forward: types.CodeType) -> int | None:
    """Where an attention's `forward` returns the weights that its function gives; None if nowhere; or `USED`."""
    steps = list(itertools.dropwhile(lambda each: each.operand != "get_interface", _steps(forward)))
    names = {_unpacked(forward, steps[at:], 1) for at, each in enumerate(steps) if each.action == "UNPACK_SEQUENCE"}
    if len(names) != 1 or None in names:
        return USED
    places = {
        _returned_at(steps[at:]) for at, each in enumerate(steps) if each.action == "load" and each.operand in names
    }
    return USED if len(places) > 1 else next(iter(places), None)


@functools.lru_cache(256)
def drops(caller: types.CodeType, call_at: int, index: int) -> bool:
    """Whether the call is followed by another index than this, or unpacks this item to a name that is never read."""
    steps = _steps(caller)
    after = [each for each in steps if each.offset > call_at]
    if after[0].action in ("LOAD_CONST", "LOAD_SMALL_INT") and type(after[0].operand) is int:
        return 0 <= after[0].operand != index and after[1].action == "subscript"
    name = _unpacked(caller, after, index)
    return name is not None and not any(each.action == "load" and each.operand == name for each in steps)


def _unpacked(code: types.CodeType, steps: list[_Step], index: int) -> str | None:
    """The local that the first step unpacks this item to, if only a load can read it."""
    first, stores = steps[0], steps[1 : index + 2]
    if first.action != "UNPACK_SEQUENCE" or index >= first.operand or not _READING_LOCALS.isdisjoint(code.co_names):
        return None
    return stores[-1].operand if all(each.action == "store" for each in stores) else None


def _returned_at(steps: list[_Step]) -> int:
    """The place of the first step's local, if these return a tuple that ends in locals."""
    count = sum(1 for _ in itertools.takewhile(lambda each: each.action == "load", steps))
    returns = [each.action for each in steps[count : count + 2]] == ["BUILD_TUPLE", "RETURN_VALUE"]
    return steps[count].operand - count if returns else USED


def _steps(code: types.CodeType) -> list[_Step]:
    """Its instructions, spelled alike on every Python. From 3.13 on, one may load or store two locals."""
    steps = []
    for each in dis.get_instructions(code):
        if "_FAST" in each.opname:
            actions = [word.lower() for word in each.opname.split("_") if word in ("LOAD", "STORE", "DELETE")]
            names = each.argval if isinstance(each.argval, tuple) else (each.argval,)
            steps += [_Step(each.offset, *pair) for pair in zip(actions, names, strict=True)]
        elif each.opname != "EXTENDED_ARG":
            subscripts = each.opname == "BINARY_SUBSCR" or (each.opname, each.argrepr) == ("BINARY_OP", "[]")
            steps.append(_Step(each.offset, "subscript" if subscripts else each.opname, each.argval))
    return steps
