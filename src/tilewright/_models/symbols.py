"""What traced code gets in place of a tensor or a number: it computes nothing, and notes what is done to it."""

import dis
import functools
import operator
import sys
import types
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple, NoReturn

from tilewright._models.assumptions import Absent, Assumption, is_plain
from tilewright._models.expressions import Expr, apply, is_op

_MOST_STEPS = 20_000
MOST_WAYS = 32
# Of an expression as a tree, which is how it is compared. It doubles with each residual connection.
_MOST_NODES, _MOST_DEPTH = 200_000, 300
_BINARY = {
    **{name: name for name in ("add", "sub", "mul", "floordiv", "mod", "pow", "matmul", "and", "or", "xor")},
    "truediv": "div",
}
_COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")
_MAY_BE_NONE = ("grad", "grad_fn")  # of a tensor. A symbol never passes for None


class UntraceableError(BaseException):
    """Says why. It is no `Exception`, which the traced code might catch."""


class _Extent(NamedTuple):
    nodes: int
    depth: int


@dataclass
class Run:
    """One way through the code. Branches on what is unknown follow `choices`, and are true after those run out."""

    choices: list[bool]
    decide: Callable[[Expr], bool | None]
    loops: bool = False
    conditions: list[Expr] = field(default_factory=list)
    steps: list[Expr] = field(default_factory=list)
    assumptions: dict[Assumption, None] = field(default_factory=dict)
    refusal: str = ""
    allow_errors: bool = False
    formatted: bool = False  # something unknown went into a string, which only an error's message may be
    unknown_attributes: set[str] = field(default_factory=set)  # the names that were read from symbols
    extents: dict[int, _Extent] = field(default_factory=dict)  # of the steps and their parts, by identity

    def step(self, op: str, /, *args: Any, **options: Any) -> "Symbol":
        self.steps.append(expr := apply(op, *args, **options))
        nodes, depth = self._extent(expr)
        if len(self.steps) > _MOST_STEPS or nodes > _MOST_NODES or depth > _MOST_DEPTH:
            self.refuse("it is too long")
        return Symbol(self, expr)

    def _extent(self, value: tuple[Any, ...]) -> _Extent:
        if id(value) not in self.extents:
            nodes, depth = 1, 0
            for each in value:
                if isinstance(each, tuple) and each:
                    part = self._extent(each)
                    nodes, depth = nodes + part.nodes, max(depth, part.depth)
            self.extents[id(value)] = _Extent(nodes, depth + 1)
        return self.extents[id(value)]

    def choose(self, condition: Expr) -> bool:
        if (known := self.decide(condition)) is not None:
            return known
        if condition not in self.conditions:
            if len(self.conditions) >= MOST_WAYS:  # as in a `while` on a shape
                self.refuse("it has too many branches")
            self.conditions.append(condition)
            self.choices += [True] * (len(self.conditions) - len(self.choices))
        return self.choices[self.conditions.index(condition)]

    def unknown_text(self) -> str:
        self.formatted = True
        return ""

    def refuse(self, why: str) -> NoReturn:
        self.refusal = self.refusal or why
        raise UntraceableError(why)


class Symbol:
    """A number that was read from the module has its `value` too, which is assumed only once the code depends on it."""

    __slots__ = ("_expr", "_run", "_sources", "_value")
    _expr: Expr
    _run: Run
    _sources: tuple[Assumption, ...]
    _value: Any

    def __init__(self, run: Run, expr: Expr, value: Any = Absent.VALUE, sources: tuple[Assumption, ...] = ()) -> None:
        for name, content in {"_run": run, "_expr": expr, "_value": value, "_sources": sources}.items():
            object.__setattr__(self, name, content)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        if name == "keys" and _instructions((caller := sys._getframe(1)).f_code)[caller.f_lasti].opname == "DICT_MERGE":
            return lambda: ["**"]  # so `f(**x)` has the option "**", which is `x["**"]`
        if name.endswith("_"):
            return functools.partial(self._change, name)
        if name in _MAY_BE_NONE:
            self._run.refuse(f"it reads a tensor's {name}")
        self._run.unknown_attributes.add(name)
        return Symbol(self._run, Expr("getattr", (self._expr, name)))

    def _change(self, op: str, /, *args: Any, **options: Any) -> "Symbol":
        """A method that works in place, so under all of the tensor's names."""
        object.__setattr__(self, "_expr", self._run.step(op, self, *args, **options)._expr)
        return self

    def __setattr__(self, name: str, value: Any) -> None:
        self._run.refuse(f"it sets {name}")

    def __call__(self, /, *args: Any, **options: Any) -> "Symbol":
        if not is_op(self._expr, "getattr"):
            return self._run.step("call", self, *args, **options)
        owner, name = self._expr.args
        return self._run.step("Tensor.where" if name == "where" else name, owner, *args, **options)

    def __bool__(self) -> bool:
        return self._run.choose(self._expr) if self._value is Absent.VALUE else bool(value_of(self))

    def __format__(self, specification: str) -> str:
        return self._run.unknown_text() if self._value is Absent.VALUE else format(value_of(self), specification)

    def __iter__(self) -> Iterator["Symbol"]:
        caller = sys._getframe(1)  # only its instruction tells how many values are expected
        instruction = _instructions(caller.f_code)[caller.f_lasti]
        if instruction.opname == "UNPACK_SEQUENCE":
            return iter([self[index] for index in range(instruction.argval)])
        if instruction.opname in ("LIST_EXTEND", "CALL_FUNCTION_EX"):
            return iter([self._run.step("starred", self)])
        if instruction.opname == "GET_ITER" and self._run.loops:
            return self._turns(caller)
        self._run.refuse("it loops over a tensor or a shape")

    def _turns(self, caller: types.FrameType) -> Iterator["Symbol"]:
        """The second shows what the first one leaves. Later ones are like it, unless Python's own values keep count."""
        left = []
        for turn in range(2):
            yield self._run.step("each", self, turn)
            left.append({name: _known_part(value) for name, value in caller.f_locals.items()})
        if any(left[0][name] != left[1][name] for name in left[0].keys() & left[1].keys()):
            self._run.refuse("its loop keeps count of its turns")

    def __len__(self) -> int:
        raise TypeError("a traced value has no length")  # which `list.extend` passes over

    def __getitem__(self, index: Any) -> "Symbol":
        return self._run.step("getitem", self, index)

    def __setitem__(self, index: Any, value: Any) -> None:
        object.__setattr__(self, "_expr", self._run.step("setitem_", self, index, value)._expr)

    def __enter__(self) -> "Symbol":
        return self._run.step("enter", self)

    def __exit__(self, *exception: Any) -> None:
        self._run.step("exit", self)


def _known_part(value: Any) -> Any:
    """A copy of what traced code could branch on with no "if" to show for it."""
    if type(value) is Symbol:
        return value._value
    if type(value) in (tuple, list, set, dict):
        return [_known_part(each) for each in (value.items() if type(value) is dict else value)]
    return value if is_plain(value) else type(value)


@functools.lru_cache(64)
def _instructions(code: types.CodeType) -> dict[int, dis.Instruction]:
    return {each.offset: each for each in dis.get_instructions(code)}


def value_of(number: Any) -> Any:
    if type(number) is not Symbol:
        return number
    if number._value is Absent.VALUE:
        number._run.refuse("it needs the value of a tensor or a size")
    number._run.assumptions |= dict.fromkeys(number._sources)
    return number._value


def _operator(op: str, function: Callable[..., Any], reflected: bool = False) -> Callable[..., Symbol]:
    def method(self: Symbol, *other: Any) -> Symbol:
        operands = (*other, self) if reflected else (self, *other)
        values = [each._value if type(each) is Symbol else each for each in operands]
        if not all(type(each) in (int, float, bool, str, type(None)) for each in values):
            return self._run.step(op, *operands)
        sources = sum((each._sources for each in operands if type(each) is Symbol), ())
        return Symbol(self._run, apply(op, *operands), function(*values), sources)

    return method


def _in_place(op: str, plain: Callable[..., Symbol]) -> Callable[..., Symbol]:
    def method(self: Symbol, other: Any) -> Symbol:
        if self._value is not Absent.VALUE:
            return plain(self, other)
        object.__setattr__(self, "_expr", self._run.step(f"{op}_", self, other)._expr)  # under all its names
        return self

    return method


def _of_the_value(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda self, *args: function(value_of(self), *args)


for _name, _op in _BINARY.items():
    _function = getattr(operator, f"__{_name}__")
    setattr(Symbol, f"__{_name}__", _operator(_op, _function))
    setattr(Symbol, f"__r{_name}__", _operator(_op, _function, reflected=True))
    setattr(Symbol, f"__i{_name}__", _in_place(_op, _operator(_op, _function)))
for _name in (*_COMPARISONS, "neg", "invert", "abs"):
    setattr(Symbol, f"__{_name}__", _operator(_name, getattr(operator, _name)))
for _function in (int, float, hash, str, round, operator.index, operator.contains):
    setattr(Symbol, f"__{_function.__name__}__", _of_the_value(_function))
