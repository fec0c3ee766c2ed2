"""What a function does, found by running its code on symbols.

The code runs as a copy that sees only stand-ins: for its tensors, its module, and every global, closure cell and
built-in that it reads. So it can change nothing, and whatever it depends on is either in the expression that it
returns or among the trace's assumptions. Helpers and methods are followed. A module's children are not, unless the code
calls their `forward`.

    found = trace_forward(mlp, argument("x"))
    match(apply("call", hole("down"), hole("hidden")), found.result)

A module's tensors, children, numbers and `training` stay symbolic, for the caller to read on each call. Its other
attributes are assumed, and so is a number once the code branches on it. A branch on anything else gives an "if".
"""

import copy
import dis
import functools
import inspect
import math
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tilewright._models.assumptions import Absent, Assumption, changed, is_plain
from tilewright._models.expressions import Expr, frozen, hole, is_op, walk
from tilewright._models.observers import origin, without_wrappers
from tilewright._models.swapping import stock_class
from tilewright._models.symbols import Run, Symbol, UntraceableError, value_of

OTHER_KEYWORDS = "**"  # the option that stands for the keywords that a function passes on
_MOST_WAYS = 32
_BUILTINS = (
    *(abs, all, any, len, map, max, min, range, reversed, round, sorted, sum, zip),
    *(bool, dict, float, frozenset, int, list, set, slice, str, tuple),
    *(AssertionError, NotImplementedError, RuntimeError, TypeError, ValueError),
)
# Ops whose result may go unused. Any other might be there for its effect.
_HARMLESS = frozenset(
    (
        *("getitem", "starred", "isinstance", "hasattr", "dim", "numel", "eq", "ne", "lt", "le", "gt", "ge"),
        *("add", "sub", "mul", "div", "floordiv", "mod", "pow", "neg", "and", "or", "xor", "getattr"),
        *("to", "view", "reshape", "transpose", "unsqueeze", "squeeze", "expand", "contiguous", "chunk", "split"),
    )
)


class Trace(NamedTuple):
    result: Any
    assumptions: tuple[Assumption, ...]
    steps: tuple[Expr, ...]  # all that was done, in order, one way after the other
    effects: tuple[Expr, ...]  # those of them that the result does not account for
    tests_for_none: bool  # so None in place of an argument may take another way


def argument(name: str) -> Expr:
    """A tensor, or any other object that the code only passes on or calls methods of. It is not None."""
    return Expr("input", (name,))


def trace(
    function: Any,
    /,
    *args: Any,
    opaque: Callable[[Any], bool] = lambda value: False,
    decide: Callable[[Expr], bool | None] = lambda condition: None,
    any_keywords: bool = False,
    allow_effects: bool = False,
    loops: bool = False,
    allow_errors: bool = False,
    **kwargs: Any,
) -> Trace | str:
    """Or why there is none. Among the arguments may be one module, constants, `argument`s, and tuples of those.

    Functions and global objects that `opaque` is true of become "global"s, as classes always do. With `any_keywords`
    the trace holds whatever the function's `**kwargs` are. transformers' own decorators are looked through.
    `decide` is asked about each branch on what is unknown. Where it gives None, both ways are taken.
    With `loops`, a `for` over a tensor takes two turns, on "each" (tensor, turn).
    With `allow_errors`, a way that ends in a `raise` statement gives a "raise".
    """
    ways: list[Trace] = []

    def explore(choices: list[bool]) -> Any:
        if len(ways) >= _MOST_WAYS:
            raise UntraceableError("it has too many branches")
        tracer = _Tracer(Run(list(choices), decide, loops, allow_errors=allow_errors), opaque)
        ways.append(way := tracer.run_through(function, args, kwargs, any_keywords))
        result, conditions = way.result, tracer.run.conditions
        for depth in reversed(range(len(choices), len(conditions))):
            if (otherwise := explore([*tracer.run.choices[:depth], False])) != result:
                result = Expr("if", (conditions[depth], result, otherwise))
        return result

    try:
        result = explore([])
    except UntraceableError as refusal:
        return str(refusal)
    except Exception as error:  # anyone's code, on values that it was not written for
        return f"it cannot be traced ({type(error).__name__}: {error})"
    assumptions = tuple(dict.fromkeys(each for way in ways for each in way.assumptions))
    steps, effects = sum((way.steps for way in ways), ()), sum((way.effects for way in ways), ())
    if effects and not allow_effects:
        return f"it has a step ({effects[0].op}) whose result it does not return"
    return Trace(result, assumptions, steps, effects, any(way.tests_for_none for way in ways))


def trace_forward(module: nn.Module, /, *args: Any, **kwargs: Any) -> Trace | str:
    """Of the module's stock `forward`, under our class and under others' wrappers."""
    return trace(without_wrappers(stock_class(module).forward), module, *args, **kwargs)


@functools.cache
def pattern(function: Any, /, *args: Any) -> Any:
    """What a function of ours returns, for `match`. A string among the arguments stands for the hole of that name."""
    found = trace(function, *(hole(each) if isinstance(each, str) else each for each in args))
    assert not isinstance(found, str), found
    return found.result


class _Tracer:
    """Makes the stand-ins of one run."""

    def __init__(self, run: Run, opaque: Callable[[Any], bool]) -> None:
        self.run, self.opaque, self.module, self.tests_for_none = run, opaque, None, False
        self.builtins: dict[str, Any] = {each.__name__: each for each in _BUILTINS}
        self.builtins |= {"isinstance": self._isinstance, "getattr": self._getattr, "hasattr": self._hasattr}
        self.builtins["enumerate"] = lambda values, start=0: enumerate((each for each in values), start)  # as a loop
        self.builtins |= {"super": self._super, "__import__": lambda *_: run.refuse("it imports a module")}

    def run_through(self, function: Any, args: Any, kwargs: dict[str, Any], any_keywords: bool) -> Trace:
        run, options = self.run, {name: self._given(value) for name, value in kwargs.items()}
        try:
            result = frozen(self.call(function, self._given(args), options, any_keywords))
        except Exception as error:
            if not (run.allow_errors and _is_raised_by(error, function)):
                raise
            result = Expr("raise")
        if run.formatted and not is_op(result, "raise"):
            run.refuse("it needs the value of a tensor or a size")
        if run.refusal:
            run.refuse(run.refusal)
        if name := changed(tuple(run.assumptions), self.module):  # the code got the assumptions' own copies
            run.refuse(f"it changes {name}")
        returned = {id(each) for each in walk(result)}
        effects = [
            each for each in run.steps if id(each) not in returned and (each.op not in _HARMLESS or each.option("out"))
        ]
        return Trace(result, tuple(run.assumptions), tuple(run.steps), tuple(effects), self.tests_for_none)

    def _given(self, value: Any) -> Any:
        if type(value) is Expr:
            return Symbol(self.run, value)
        if isinstance(value, nn.Module):
            self.module = value
            return _Object(self, value, None, ())
        if type(value) is dict:
            return {name: self._given(each) for name, each in value.items()}
        return type(value)(map(self._given, value)) if type(value) in (tuple, list) else value

    def call(self, function: Any, args: Any, kwargs: dict[str, Any], any_keywords: bool = False) -> Any:
        function = inspect.unwrap(function) if origin(function) else function
        if type(function) is not types.FunctionType:
            self.run.refuse("it is no Python function")
        code, cells = function.__code__, function.__closure__ or ()
        self.tests_for_none |= _tests_for_none(code)
        if any_keywords and code.co_flags & inspect.CO_VARKEYWORDS:
            if code.co_flags & inspect.CO_VARARGS:
                self.run.refuse("it takes any arguments")
            # As one more parameter, it can be given something other than a dict.
            kwargs = kwargs | {code.co_varnames[code.co_argcount + code.co_kwonlyargcount]: _Keywords(self.run)}
            flags = code.co_flags & ~inspect.CO_VARKEYWORDS
            code = code.replace(co_flags=flags, co_kwonlyargcount=code.co_kwonlyargcount + 1)
        contents = [
            self.read(each, ("cell_contents",), each.cell_contents, name)
            for each, name in zip(cells, code.co_freevars, strict=True)
        ]
        closure, names = tuple(map(types.CellType, contents)), _Globals(self, function.__globals__)
        twin = types.FunctionType(code, names, None, tuple(map(self._default, function.__defaults__ or ())), closure)
        twin.__kwdefaults__ = {name: self._default(each) for name, each in (function.__kwdefaults__ or {}).items()}
        result = twin(*args, **kwargs)
        if len(names) > 1 or any(cell.cell_contents is not each for cell, each in zip(closure, contents, strict=True)):
            self.run.refuse("it sets a variable outside itself")
        return result

    def _default(self, value: Any) -> Any:
        return (
            value
            if type(value) is not list and type(value) is not dict and is_plain(value)
            else self._code(value, "a default")
        )

    def read(self, holder: Any, path: tuple[str, ...], value: Any, name: str = "") -> Any:
        """The stand-in for a `value` that `path` leads to. `holder` is None for the traced module."""
        name = name or path[-1]
        if name == "__class__":
            return _Class(self.run, value)
        if isinstance(value, types.ModuleType) and (value is math or _is_of_torch(value)):
            return value if value is math else _Namespace(self, value)
        if holder is None:
            if isinstance(value, Tensor) or name == "training":
                return Symbol(self.run, Expr("attribute", path))
            if type(value) in (int, float):
                return Symbol(self.run, Expr("attribute", path), value, (Assumption(None, path, value, True),))
        if is_plain(value):
            self.run.assumptions[assumption := Assumption(holder, path, copy.deepcopy(value), True)] = None
            return assumption.value
        if holder is None and (isinstance(value, nn.Module) or not callable(value)):
            return _Object(self, value, None, path)
        if isinstance(value, types.MethodType):
            self.run.assumptions[Assumption(holder, path, value.__func__, False)] = None
            return self._method(holder, path, value)
        self.run.assumptions[Assumption(holder, path, value, False)] = None
        return self._code(value, name)

    def _method(self, holder: Any, path: tuple[str, ...], method: Any) -> Any:
        if self.opaque(method.__func__):
            return Symbol(self.run, Expr("attribute", path) if holder is None else Expr("global", (path[-1],)))
        owner = functools.reduce(getattr, path[:-1], self.module if holder is None else holder)
        if method.__self__ is not owner:
            self.run.refuse(f"its {path[-1]} is a method of something else")
        return functools.partial(self._code(method.__func__, path[-1]), _Object(self, owner, holder, path[:-1]))

    def _code(self, value: Any, name: str) -> Any:
        """The stand-in for something that is known by its identity."""
        if isinstance(value, type):
            return _Class(self.run, value)
        if self.opaque(value):
            return Symbol(self.run, Expr("global", (name,)))
        if op := _op_of(value):
            return functools.partial(self.run.step, op)
        if type(value) is types.FunctionType:
            return lambda *args, **kwargs: self.call(value, args, kwargs)
        if type(value) is functools.partial and is_plain((value.args, value.keywords)):
            return functools.partial(self._code(value.func, name), *value.args, **value.keywords)
        if getattr(value, "__module__", None) == "math":
            return value
        if isinstance(value, Tensor) or callable(value):
            return Symbol(self.run, Expr("global", (name,)))
        return _Object(self, value, value, ())

    def _isinstance(self, value: Any, kinds: Any) -> Any:
        kinds = tuple(
            each.kind if type(each) is _Class else each for each in (kinds if type(kinds) is tuple else (kinds,))
        )
        if type(value) is _Object:
            kind = type(value._target)
            self.run.assumptions[
                Assumption(value._holder, (*value._path, "__class__", "__name__"), kind.__name__, True)
            ] = None
            return issubclass(kind, kinds)
        if type(value) is not Symbol or value._value is not Absent.VALUE:
            return isinstance(value_of(value), kinds)
        return (
            issubclass(Tensor, kinds)
            if is_op(value._expr, "attribute")
            else bool(self.run.step("isinstance", value, kinds))
        )

    def _hasattr(self, owner: Any, name: str) -> bool:
        return bool(self.run.step("hasattr", owner, name)) if type(owner) is Symbol else hasattr(owner, name)

    def _getattr(self, owner: Any, name: str, *default: Any) -> Any:
        return getattr(owner, name) if not default or self._hasattr(owner, name) else default[0]

    def _super(self, *args: Any) -> Any:
        caller = sys._getframe(1)
        kind, owner = args or (caller.f_locals["__class__"], caller.f_locals[caller.f_code.co_varnames[0]])
        return _Super(self, kind.kind, owner)


class _Globals(dict[str, Any]):
    """It stays empty, so that each look-up comes to `__missing__` and each assignment shows."""

    def __init__(self, tracer: _Tracer, real: dict[str, Any]) -> None:
        super().__init__(__builtins__=tracer.builtins)
        self._tracer, self._real = tracer, real

    def __missing__(self, name: str) -> Any:
        if name in self._real:
            return self._tracer.read(self._real, (name,), self._real[name])
        return self._tracer.builtins.get(name) or self._tracer.run.refuse(f"it uses {name}")


class _Object:
    """A module, a config or any other object, whose attributes are read through the tracer."""

    __slots__ = ("_expr", "_holder", "_path", "_target", "_tracer")
    _holder: Any
    _path: tuple[str, ...]
    _target: Any
    _tracer: _Tracer

    def __init__(self, tracer: _Tracer, target: Any, holder: Any, path: tuple[str, ...]) -> None:
        expr = Expr("attribute", path) if holder is None else Expr("global", (type(target).__name__,))
        for name, value in zip(self.__slots__, (expr, holder, path, target, tracer), strict=True):
            object.__setattr__(self, name, value)

    def __getattr__(self, name: str) -> Any:
        found = self._tracer.read(self._holder, (*self._path, name), getattr(self._target, name, Absent.VALUE))
        if found is Absent.VALUE:
            raise AttributeError(name)
        return found

    def __setattr__(self, name: str, value: Any) -> None:
        self._tracer.run.refuse(f"it sets {name}")

    def __call__(self, /, *args: Any, **options: Any) -> Symbol:
        return self._tracer.run.step("call", self, *args, **options)

    def __eq__(self, other: object) -> bool:
        self._tracer.run.refuse(f"it compares {'.'.join(self._path)}")

    def __bool__(self) -> bool:
        return len(self) > 0 if hasattr(self._target, "__len__") else bool(self._target)

    def __len__(self) -> int:
        self._tracer.run.assumptions[Assumption(self._holder, (*self._path, "__len__"), len(self._target), True)] = None
        return len(self._target)

    def __iter__(self) -> Iterator[Any]:
        if not isinstance(self._target, (nn.ModuleList, nn.Sequential, nn.ParameterList)):
            self._tracer.run.refuse(f"it looks inside {'.'.join(self._path)}")
        return iter([getattr(self, str(index)) for index in range(len(self))])

    def __getitem__(self, key: Any) -> Any:
        return getattr(self, key) if isinstance(self._target, (nn.ModuleDict, nn.ParameterDict)) else list(self)[key]


class _Namespace:
    """`torch`, or a module of it. What others put there is not checked again."""

    def __init__(self, tracer: _Tracer, module: types.ModuleType) -> None:
        self.__dict__.update(_tracer=tracer, _module=module)

    def __getattr__(self, name: str) -> Any:
        value = getattr(self._module, name)
        if isinstance(value, types.ModuleType):
            return _Namespace(self._tracer, value)
        return value if is_plain(value) else self._tracer._code(value, name)

    def __setattr__(self, name: str, value: Any) -> None:
        self._tracer.run.refuse(f"it sets {name}")


class _Class:
    def __init__(self, run: Run, kind: type) -> None:
        self._run, self.kind = run, kind

    @property
    def _expr(self) -> Expr:
        return Expr("global", (self.kind.__name__,))

    def __call__(self, /, *args: Any, **options: Any) -> Symbol:
        return self._run.step("call", self, *args, **options)


class _Super:
    def __init__(self, tracer: _Tracer, kind: type, owner: _Object) -> None:
        self._tracer, self._kind, self._owner = tracer, kind, owner

    def __getattr__(self, name: str) -> Any:
        order = type(self._owner._target).__mro__
        base = next(each for each in order[order.index(self._kind) + 1 :] if name in vars(each))
        return functools.partial(self._tracer.read(base, (name,), getattr(base, name)), self._owner)


class _Keywords:
    """A `**kwargs` that can only be passed on."""

    def __init__(self, run: Run) -> None:
        self._run = run

    @property
    def _expr(self) -> Expr:
        return argument(OTHER_KEYWORDS)

    def keys(self) -> list[str]:
        return [OTHER_KEYWORDS]

    def __getitem__(self, name: str) -> Symbol:
        return Symbol(self._run, self._expr) if name == OTHER_KEYWORDS else self._read()

    def __getattr__(self, name: str) -> Any:
        return self._read

    def _read(self, *args: Any) -> Any:
        self._run.refuse("it reads its other keywords")

    __bool__ = __contains__ = __setitem__ = _read


def _is_raised_by(error: Exception, function: Any) -> bool:
    """Whether it comes from a `raise` in the function's own file, and not from a stand-in."""
    last: Any = error.__traceback__
    while last.tb_next is not None:
        last = last.tb_next
    code = last.tb_frame.f_code
    is_own = code.co_filename == inspect.unwrap(function).__code__.co_filename
    return is_own and dis.opname[code.co_code[last.tb_lasti]] == "RAISE_VARARGS"


def _is_of_torch(module: types.ModuleType) -> bool:
    return module.__name__.partition(".")[0] == "torch"


def _op_of(function: Any) -> str:
    """The name of a function of PyTorch's; empty for any other."""
    name, home = getattr(function, "__name__", ""), getattr(function, "__module__", None) or ""
    if not callable(function) or home.partition(".")[0] != "torch":
        return ""
    if type(function) is types.FunctionType and function.__qualname__.endswith(".forward"):
        return ""  # as through `super()`
    return name if any(vars(each).get(name) is function for each in (torch, F)) else f"{home}.{name}"


@functools.lru_cache(256)
def _tests_for_none(code: types.CodeType) -> bool:
    """No stand-in learns of an `is`. It answers rightly only where the other side is None, or both are flags."""
    instructions = list(dis.get_instructions(code))
    for left, right, each in zip(instructions, instructions[1:], instructions[2:], strict=False):
        known = right.argval is None or (type(right.argval) is bool and left.argval != "training")
        if each.opname == "IS_OP" and not (right.opname == "LOAD_CONST" and known):
            raise UntraceableError("it compares with `is`")
    inner = [_tests_for_none(each) for each in code.co_consts if isinstance(each, types.CodeType)]
    return any(inner) or any(each.opname == "IS_OP" or each.opname.endswith("_NONE") for each in instructions)
