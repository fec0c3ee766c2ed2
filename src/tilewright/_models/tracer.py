"""What traced code gets in place of its module, its globals and its helpers. Each notes what is read from it."""

import copy
import functools
import inspect
import math
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tilewright._models.assumptions import Absent, Assumption, Present, is_plain
from tilewright._models.expressions import Expr, is_op
from tilewright._models.identity_tests import ANYTHING, Subjects, identity_tests
from tilewright._models.observers import origin
from tilewright._models.symbols import Run, Symbol, value_of

OTHER_KEYWORDS = "**"  # the option that stands for the keywords that a function passes on
_BUILTINS = (
    *(abs, all, any, map, max, min, range, reversed, round, sorted, sum, zip),
    *(bool, dict, float, frozenset, int, list, set, slice, str, tuple),
    *(AssertionError, NotImplementedError, RuntimeError, TypeError, ValueError),
)
_ACTIVATIONS = "transformers.activations"
_LIBRARIES = ("torch", "transformers", "peft")  # whose properties are known to change nothing


class Tracer:
    """Makes the stand-ins of one run."""

    def __init__(self, run: Run, opaque: Callable[[Any], bool]) -> None:
        self.run, self.opaque, self.tests_for_none = run, opaque, False
        self.module: Any = None
        self.unassumed: dict[tuple[str, ...], None] = {}  # the paths of the module's attributes that stay symbolic
        self.copies: dict[tuple[int, tuple[str, ...]], Any] = {}
        self.compared_with_none: set[str] = set()
        self.compared_with_flags: set[str] = set()
        self.builtins: dict[str, Any] = {each.__name__: each for each in _BUILTINS}
        self.builtins |= {"isinstance": self._isinstance, "getattr": self._getattr, "hasattr": self._hasattr}
        self.builtins["enumerate"] = lambda values, start=0: enumerate((each for each in values), start)  # as a loop
        self.builtins |= {"len": self._len, "super": self._super}
        self.builtins |= {"__import__": lambda *_: run.refuse("it imports a module")}

    def given(self, value: Any) -> Any:
        if type(value) is Expr:
            return Symbol(self.run, value)
        if isinstance(value, nn.Module):
            self.module = value
            return _Object(self, value, None, ())
        if type(value) is dict:
            return {name: self.given(each) for name, each in value.items()}
        return type(value)(map(self.given, value)) if type(value) in (tuple, list) else value

    def call(self, function: Any, args: Any, kwargs: dict[str, Any], any_keywords: bool = False) -> Any:
        function = inspect.unwrap(function) if origin(function) else function
        if type(function) is not types.FunctionType:
            self.run.refuse("it is no Python function")
        code, cells = function.__code__, function.__closure__ or ()
        self._note_identity_tests(code, args, kwargs)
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

    def _note_identity_tests(self, code: types.CodeType, args: Any, kwargs: dict[str, Any]) -> None:
        with_none, with_flags = identity_tests(code)
        self.tests_for_none |= with_none != Subjects()
        self.compared_with_none |= with_none.attributes
        self.compared_with_flags |= with_flags.attributes
        for name, value in (dict(zip(code.co_varnames[: code.co_argcount], args, strict=False)) | kwargs).items():
            if name in with_flags.parameters and type(value) is Symbol:
                self.run.refuse("it compares with `is`")
            if name in with_none.parameters and type(value) in (Symbol, _Object) and is_op(value._expr, "attribute"):
                self.compared_with_none.update(value._expr.args[-1:])

    def account_for_identity_tests(self) -> None:
        """After a run. A symbol has passed for neither None nor a flag."""
        if self.compared_with_flags & {ANYTHING, "training", *self.run.unknown_attributes}:
            self.run.refuse("it compares with `is`")
        for path in self.unassumed:
            if self.compared_with_none & {ANYTHING, path[-1]}:
                self.assume_present(None, path)

    def assume_present(self, holder: Any, path: tuple[str, ...]) -> None:
        if holder is None and path in self.unassumed and path[-1] != "training":
            self.run.assumptions[Assumption(None, path, Present.VALUE, True)] = None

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
        if holder is None and (isinstance(value, Tensor) or name == "training"):
            self.unassumed[path] = None
            return Symbol(self.run, Expr("attribute", path))
        if holder is None and type(value) in (int, float):
            self.unassumed[path] = None
            return Symbol(self.run, Expr("attribute", path), value, (Assumption(None, path, value, True),))
        if is_plain(value):
            if (id(holder), path) not in self.copies:  # one copy, so that any change to it shows
                self.copies[id(holder), path] = copied = copy.deepcopy(value)
                self.run.assumptions[Assumption(holder, path, copied, True)] = None
            return self.copies[id(holder), path]
        if holder is None and (isinstance(value, nn.Module) or not callable(value)):
            self.unassumed[path] = None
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
        return _Function(self.run, self._code(method.__func__, path[-1]), _Object(self, owner, holder, path[:-1]))

    def _code(self, value: Any, name: str) -> Any:
        """The stand-in for something that is known by its identity."""
        if isinstance(value, type):
            return _Class(self.run, value)
        if self.opaque(value):
            return Symbol(self.run, Expr("global", (name,)))
        if op := _op_of(value):
            return _Function(self.run, self.run.step, op)
        if type(value) is types.FunctionType:
            return _Function(self.run, lambda *args, **kwargs: self.call(value, args, kwargs))
        if type(value) is functools.partial and is_plain((value.args, value.keywords)):
            return _Function(self.run, self._code(value.func, name), *value.args, **value.keywords)
        if getattr(value, "__module__", None) == "math":
            return value
        if isinstance(value, Tensor) or callable(value):
            return Symbol(self.run, Expr("global", (name,)))
        return _Object(self, value, value, ())

    def _isinstance(self, value: Any, kinds: Any) -> Any:
        kinds = tuple(
            each._kind if type(each) is _Class else each for each in (kinds if type(kinds) is tuple else (kinds,))
        )
        if type(value) is _Object:
            return self._is_a(value._holder, value._path, value._target, kinds)
        if type(value) is not Symbol or value._value is not Absent.VALUE:
            return isinstance(value_of(value), kinds)
        if is_op(value._expr, "attribute"):
            return self._is_a(None, value._expr.args, functools.reduce(getattr, value._expr.args, self.module), kinds)
        return bool(self.run.step("isinstance", value, kinds))

    def _is_a(self, holder: Any, path: tuple[str, ...], value: Any, kinds: tuple[type, ...]) -> bool:
        self.run.assumptions[Assumption(holder, (*path, "__class__", "__name__"), type(value).__name__, True)] = None
        return isinstance(value, kinds)

    def _len(self, value: Any) -> int:
        return self.run.refuse("it needs the value of a tensor or a size") if type(value) is Symbol else len(value)

    def _hasattr(self, owner: Any, name: str) -> bool:
        if type(owner) is Symbol:
            return bool(self.run.step("hasattr", owner, name))
        if (found := hasattr(owner, name)) and type(owner) is _Object:
            self.assume_present(owner._holder, (*owner._path, name))
        return found

    def _getattr(self, owner: Any, name: str, *default: Any) -> Any:
        return getattr(owner, name) if not default or self._hasattr(owner, name) else default[0]

    def _super(self, *args: Any) -> Any:
        caller = sys._getframe(1)
        kind, owner = args or (caller.f_locals["__class__"], caller.f_locals[caller.f_code.co_varnames[0]])
        return _Super(self, kind._kind, owner)


class _Globals(dict[str, Any]):
    """It stays empty, so that each look-up comes to `__missing__` and each assignment shows."""

    def __init__(self, tracer: Tracer, real: dict[str, Any]) -> None:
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
    _tracer: Tracer

    def __init__(self, tracer: Tracer, target: Any, holder: Any, path: tuple[str, ...]) -> None:
        expr = Expr("attribute", path) if holder is None else Expr("global", (type(target).__name__,))
        for name, value in zip(self.__slots__, (expr, holder, path, target, tracer), strict=True):
            object.__setattr__(self, name, value)

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        return _Class(self._tracer.run, type(self._target))

    def __getattr__(self, name: str) -> Any:
        getter = getattr(type(self._target), name, None)
        if isinstance(getter, property) and _package_of(getter.fget) not in _LIBRARIES:
            path = (*self._path, "__class__", name, "fget")
            self._tracer.run.assumptions[Assumption(self._holder, path, getter.fget, False)] = None
            return self._tracer.call(getter.fget, (self,), {})
        if isinstance(getter, functools.cached_property) and name not in vars(self._target):
            self._tracer.run.refuse(f"it sets {name}")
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

    def __str__(self) -> str:
        return self._tracer.run.unknown_text()

    def __bool__(self) -> bool:
        if hasattr(type(self._target), "__bool__"):  # as NumPy's numbers have. No assumption would see it change
            self._tracer.run.refuse(f"it branches on a {type(self._target).__name__}")
        self._tracer.assume_present(self._holder, self._path)
        return not hasattr(self._target, "__len__") or len(self) > 0

    def __len__(self) -> int:
        self._tracer.run.assumptions[Assumption(self._holder, (*self._path, "__len__"), len(self._target), True)] = None
        return len(self._target)

    def __iter__(self) -> Iterator[Any]:
        if not isinstance(self._target, (nn.ModuleList, nn.Sequential, nn.ParameterList)):
            self._tracer.run.refuse(f"it looks inside {'.'.join(self._path)}")
        return iter([getattr(self, str(index)) for index in range(len(self))])

    def __getitem__(self, key: Any) -> Any:
        if type(self._target).__module__ == _ACTIVATIONS and type(key) is str:  # ACT2FN, which makes a new module
            made = self._target[key]
            forward = self._tracer.read(type(made), ("forward",), type(made).forward, name=key)
            return _Function(self._tracer.run, forward, _Object(self._tracer, made, made, ()))
        return getattr(self, key) if isinstance(self._target, (nn.ModuleDict, nn.ParameterDict)) else list(self)[key]


class _Namespace:
    """`torch`, or a module of it. The functions that others put there are not checked again."""

    def __init__(self, tracer: Tracer, module: types.ModuleType) -> None:
        self.__dict__.update(_tracer=tracer, _module=module)

    def __getattr__(self, name: str) -> Any:
        value = getattr(self._module, name)
        if isinstance(value, types.ModuleType):
            return _Namespace(self._tracer, value)
        if type(value) is bool:  # a setting
            return self._tracer.read(self._module, (name,), value)
        return value if is_plain(value) else self._tracer._code(value, name)

    def __setattr__(self, name: str, value: Any) -> None:
        self._tracer.run.refuse(f"it sets {name}")


class _Sealed:
    """It can be called. To anything else it would answer for itself, and not for what it stands in for."""

    _run: Run

    def __getattr__(self, name: str) -> Any:
        self._run.refuse(f"it reads the {name} of a function or a class")

    def __setattr__(self, name: str, value: Any) -> None:
        self._run.refuse(f"it sets {name}")

    def __eq__(self, other: object) -> bool:
        self._run.refuse("it compares functions or classes")

    def __str__(self) -> str:
        return self._run.unknown_text()


class _Function(_Sealed):
    _call: Callable[..., Any]

    def __init__(self, run: Run, function: Any, /, *args: Any, **options: Any) -> None:
        self.__dict__.update(_run=run, _call=functools.partial(function, *args, **options))

    @property
    def _expr(self) -> Expr:
        return Expr("global", ("a function",))

    def __call__(self, /, *args: Any, **options: Any) -> Any:
        return self._call(*args, **options)


class _Class(_Sealed):
    _kind: type

    def __init__(self, run: Run, kind: type) -> None:
        self.__dict__.update(_run=run, _kind=kind, __name__=kind.__name__)

    @property
    def _expr(self) -> Expr:
        return Expr("global", (self._kind.__name__,))

    def __call__(self, /, *args: Any, **options: Any) -> Symbol:
        return self._run.step("call", self, *args, **options)


class _Super:
    def __init__(self, tracer: Tracer, kind: type, owner: _Object) -> None:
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
        return Expr("input", (OTHER_KEYWORDS,))

    def keys(self) -> list[str]:
        return [OTHER_KEYWORDS]

    def __getitem__(self, name: str) -> Symbol:
        return Symbol(self._run, self._expr) if name == OTHER_KEYWORDS else self._read()

    def __getattr__(self, name: str) -> Any:
        return self._read

    def _read(self, *args: Any) -> Any:
        self._run.refuse("it reads its other keywords")

    __bool__ = __contains__ = __setitem__ = _read


def _is_of_torch(module: types.ModuleType) -> bool:
    return module.__name__.partition(".")[0] == "torch"


def _package_of(function: Any) -> str:
    return (getattr(function, "__module__", None) or "").partition(".")[0]


def _op_of(function: Any) -> str:
    """The name of a function of PyTorch's; empty for any other."""
    if not callable(function) or _package_of(function) != "torch":
        return ""
    name, home = getattr(function, "__name__", ""), function.__module__
    if type(function) is types.FunctionType and function.__qualname__.endswith(".forward"):
        return ""  # as through `super()`
    return name if any(vars(each).get(name) is function for each in (torch, F)) else f"{home}.{name}"
