"""What a function compares with `is`. No stand-in learns of that, so it is read from the bytecode."""

import dis
import functools
import types
from typing import NamedTuple

from tilewright._models.symbols import UntraceableError

ANYTHING = ""  # among the attributes, for a value whose source is not known


class Subjects(NamedTuple):
    attributes: frozenset[str] = frozenset()  # of any object
    parameters: frozenset[str] = frozenset()  # that are never assigned to

    def union(self, other: "Subjects") -> "Subjects":
        return Subjects(self.attributes | other.attributes, self.parameters | other.parameters)


class IdentityTests(NamedTuple):
    with_none: Subjects
    with_flags: Subjects  # True or False


@functools.lru_cache(256)
def identity_tests(code: types.CodeType, nested: bool = False) -> IdentityTests:
    """With those of the functions and comprehensions that it defines. Any other use of `is` is untraceable."""
    instructions = list(dis.get_instructions(code))
    assigned = {name for each in instructions if each.opname.startswith("STORE_") for name in _names(each)}
    parameters = set() if nested else set(code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]) - assigned
    with_none = with_flags = Subjects()
    for position, each in enumerate(instructions):
        if each.opname in ("MATCH_SEQUENCE", "MATCH_MAPPING"):
            raise UntraceableError("it matches on a type")
        if each.opname.endswith("_NONE"):
            with_none = with_none.union(_subject(instructions, position, parameters))
        elif each.opname == "IS_OP":
            right = instructions[position - 1]
            if right.opname != "LOAD_CONST" or type(right.argval) not in (bool, type(None)) or each.is_jump_target:
                raise UntraceableError("it compares with `is`")
            if right.argval is None:
                with_none = with_none.union(_subject(instructions, position - 1, parameters))
            else:
                with_flags = with_flags.union(_subject(instructions, position - 1, parameters))
    for inner in (identity_tests(each, True) for each in code.co_consts if isinstance(each, types.CodeType)):
        with_none, with_flags = with_none.union(inner.with_none), with_flags.union(inner.with_flags)
    return IdentityTests(with_none, with_flags)


def _names(instruction: dis.Instruction) -> tuple[str, ...]:
    """From Python 3.13 on, one instruction may load or store two variables."""
    return instruction.argval if type(instruction.argval) is tuple else (instruction.argval,)


def _subject(instructions: list[dis.Instruction], position: int, parameters: set[str]) -> Subjects:
    """The value that is on top of the stack at that position."""
    while instructions[position - 1].opname == "EXTENDED_ARG":
        position -= 1
    last = instructions[position - 1]
    if not instructions[position].is_jump_target:
        if last.opname == "LOAD_GLOBAL":  # which is assumed whatever it is
            return Subjects()
        if last.opname == "LOAD_ATTR":
            return Subjects(attributes=frozenset([last.argval]))
        if ("LOAD_FAST" in last.opname or last.opname == "LOAD_DEREF") and _names(last)[-1] in parameters:
            return Subjects(parameters=frozenset(_names(last)[-1:]))
    return Subjects(attributes=frozenset([ANYTHING]))
