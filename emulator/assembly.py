"""Parses the assembly text that LLVM prints for one kernel."""

import functools
import re
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

# Where the special registers lie among the scalar ones, and the accumulators among the vector ones.
VCC, NULL, M0, EXEC, SCC, SCALARS = 106, 124, 125, 126, 128, 130

_SPECIAL = {
    "vcc": (VCC, 2),
    "vcc_lo": (VCC, 1),
    "vcc_hi": (VCC + 1, 1),
    "m0": (M0, 1),
    "exec": (EXEC, 2),
    "exec_lo": (EXEC, 1),
    "exec_hi": (EXEC + 1, 1),
    "scc": (SCC, 1),
    "src_scc": (SCC, 1),
}
_REGISTER = re.compile(r"([vsa])(?:(\d+)|\[(\d+):(\d+)\])(?:\.([lh]))?")
_LOCATION = re.compile(r"\s*\.loc\s.*; (\S+)")
# A branch too long for 16 bits is printed as arithmetic on the program counter.
_LONG_BRANCH = re.compile(r"s_getpc_b64.*?\((\.LBB\w+)-\.Lpost_getpc.*?s_setpc_b64[^\n]*", re.DOTALL)


class Fault(Exception):
    """The kernel did something wrong, or something that is not modelled."""


class Operand(NamedTuple):
    """A range of registers, a constant, or nothing ("off" and "null")."""

    kind: Literal["v", "a", "s", "constant", "none"]
    first: int = 0
    count: int = 0
    value: int | float = 0
    half: int | None = None  # of a register written as v0.l or v0.h
    negated: bool = False
    absolute: bool = False
    sign_extended: bool = False

    def word(self, index: int) -> "Operand":
        """One register of the range. A constant's upper word is its sign."""
        if self.kind == "constant" and index:
            return self._replace(value=self.value >> 32 if isinstance(self.value, int) else 0)
        return self._replace(first=self.first + index, count=1)


@dataclass(frozen=True)
class Instruction:
    opcode: str  # without the suffix that names its encoding
    operands: tuple[Operand, ...]
    modifiers: dict[str, Any]

    def allow(self, *names: str) -> None:
        if unknown := self.modifiers.keys() - names:
            raise Fault(f"unknown modifier {', '.join(sorted(unknown))}")


class Line(NamedTuple):
    text: str  # an instruction, or a label and its colon
    source: str  # the Python file, line and column that it came from


class Argument(NamedTuple):
    offset: int
    size: int
    kind: str  # starts with "hidden_" if the runtime supplies it


@dataclass(frozen=True)
class Listing:
    lines: list[Line]
    descriptor: dict[str, int]  # the .amdhsa_ directives
    arguments: list[Argument]


def parse_listing(assembly: str) -> Listing:
    code, _, rest = assembly.partition(".amdhsa_kernel ")
    lines, source = [], ""
    for line in _LONG_BRANCH.sub(r"s_branch \1", code).splitlines():
        if location := _LOCATION.match(line):
            source = location[1]
        text = line.partition(";")[0].strip()
        if text.startswith(".LBB") or (text and text[0] != "." and text[-1] != ":"):
            lines.append(Line(text, source))
    descriptor = {name: int(value) for name, value in re.findall(r"\.amdhsa_(\w+) (\d+)\s", rest)}
    arguments = re.findall(r"\.offset: +(\d+)\s+\.size: +(\d+)\s+\.value_kind: +(\w+)", rest)
    return Listing(lines, descriptor, [Argument(int(offset), int(size), kind) for offset, size, kind in arguments])


def parse_instruction(text: str) -> Instruction:
    opcode, _, rest = text.partition(" ")
    *operands, tail = rest.strip().split(", ")
    last, *modifiers = tail.split() or [""]
    return Instruction(
        re.sub(r"(_e32|_e64)?(_sdwa|_dpp)?$", "", opcode, count=1).replace("v_dual_", "v_"),
        tuple(parse_operand(operand) for operand in (*operands, last) if operand),
        dict(map(_parse_modifier, modifiers)),
    )


@functools.cache
def parse_operand(text: str) -> Operand:
    for opening, field in (("neg(", "negated"), ("abs(", "absolute"), ("|", "absolute"), ("sext(", "sign_extended")):
        if text.startswith(opening):
            return parse_operand(text[len(opening) : -1])._replace(**{field: True})
    if text[0] == "-" and not text[1].isdigit():
        return parse_operand(text[1:])._replace(negated=True)
    if text in ("off", "null"):
        return Operand("none", NULL)
    if text in _SPECIAL:
        return Operand("s", *_SPECIAL[text])
    if register := _REGISTER.fullmatch(text):
        kind: Any = register[1]
        first = int(register[2] or register[3])
        half = "lh".index(register[5]) if register[5] else None
        return Operand(kind, first, int(register[4] or first) - first + 1, half=half)
    try:
        return Operand("constant", value=float(text) if "." in text else int(text, 0))
    except ValueError:
        raise Fault(f"unknown operand {text}") from None


def _parse_modifier(text: str) -> tuple[str, Any]:
    name, _, value = text.partition(":")
    if value.startswith("["):
        return name, [int(item) for item in value[1:-1].split(",")]
    return name, int(value, 0) if re.match(r"-?\d", value) else value or 1
