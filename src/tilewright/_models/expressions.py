"""What traced code computes, as data, and patterns to compare that with.

Spellings of one thing give one expression: `torch.pow(x, 2)`, `x.square()` and `x ** 2` are all "pow"; `x.float()` and
`x.type_as(y)` are "to"; `x.size(1)` is `x.shape[1]`; and an axis is always the option `dim`.
"""

import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

Bindings = dict[str, Any]
Path = tuple[str, ...]  # the names that lead from a module to one of its attributes


class Expr(NamedTuple):
    """`op(*args, **options)`. Arguments are expressions, constants, or tuples of those. The ops that are not PyTorch's:

    - "input" (name): an argument of the traced function.
    - "attribute" (*path): a child, a tensor or a number of the traced module. No path is the module itself.
    - "global" (name): a function, class or object that the trace did not look into.
    - "call" (callee, *args), "getattr" (x, name), "getitem" (x, index), "slice" (start, stop, step), "starred" (x).
    - "dict" (*pairs), "if" (condition, then, otherwise), "raise", and "hole" (name) in a pattern.
    """

    op: str
    args: tuple[Any, ...] = ()
    options: tuple[tuple[str, Any], ...] = ()

    def option(self, name: str, default: Any = None) -> Any:
        return dict(self.options).get(name, default)


# The names of the positional arguments after the first.
_PARAMETERS = {
    **dict.fromkeys(("mean", "sum", "amax", "max"), ("dim", "keepdim")),
    **dict.fromkeys(("cat", "stack", "softmax", "unsqueeze", "squeeze", "unbind"), ("dim",)),
    "chunk": ("chunks", "dim"),
    "clamp": ("min", "max"),
    "dropout": ("p", "training"),
    "flatten": ("start_dim", "end_dim"),
    "repeat_interleave": ("repeats", "dim"),
    "topk": ("k", "dim"),
}
_SYNONYMS = {"concat": "cat", "concatenate": "cat", "clip": "clamp", "multiply": "mul", "type": "to"}
_NUMPY_NAMES = {"axis": "dim", "keepdims": "keepdim"}
_CASTS = {"float": torch.float32, "double": torch.float64, "half": torch.float16, "bfloat16": torch.bfloat16}
_COMMUTATIVE = ("add", "mul")


def apply(op: str, /, *args: Any, **options: Any) -> Expr:
    """In its one spelling."""
    op, args = _SYNONYMS.get(op, op), tuple(map(frozen, args))
    if op in _CASTS and len(args) == 1:
        op, args = "to", (*args, _CASTS[op])
    elif op == "type_as" and len(args) == 2:
        op, args = "to", (args[0], Expr("getattr", (args[1], "dtype")))
    elif op == "to" and len(args) == 1 and options.keys() == {"dtype"}:
        args, options = (*args, frozen(options["dtype"])), {}
    elif op == "square":
        op, args = "pow", (*args, 2)
    elif op == "size" and len(args) + len(options) <= 2:
        shape, axis = Expr("getattr", (args[0], "shape")), (*args[1:], *options.values())
        return apply("getitem", shape, *axis) if axis else shape
    elif op in ("view", "reshape", "expand", "permute") and len(args) == 2 and type(args[1]) is tuple:
        args = (args[0], *args[1])
    elif 1 < len(args) <= 1 + len(_PARAMETERS.get(op, ())):
        args, options = args[:1], dict(zip(_PARAMETERS[op], args[1:], strict=False)) | options
    if op in _PARAMETERS:
        options = {_NUMPY_NAMES.get(name, name): value for name, value in options.items() if value is not None}
        if type(axes := options.get("dim", ())) in (tuple, list) and len(axes) == 1:
            options["dim"] = axes[0]
    return Expr(op, args, tuple((name, frozen(options[name])) for name in sorted(options)))


def frozen(value: Any) -> Any:
    """A value of traced code, as an expression's argument."""
    if type(value) is Expr:
        return value
    if type(value) in (tuple, list):
        return tuple(map(frozen, value))
    if type(value) is dict:
        return Expr("dict", tuple(map(frozen, value.items())))
    if type(value) is slice:
        return Expr("slice", frozen((value.start, value.stop, value.step)))
    return value._expr if hasattr(type(value), "_expr") else value


def hole(name: str) -> Expr:
    """In a pattern, anything; but the same thing wherever that name stands."""
    return Expr("hole", (name,))


def match(pattern: Any, value: Any) -> Bindings | None:
    """What the holes stand for. Sums and products match in either order."""
    return next(_matches(frozen(pattern), value, {}), None)


def _matches(pattern: Any, value: Any, found: Bindings) -> Iterator[Bindings]:
    if type(pattern) is Expr and pattern.op == "hole":
        if (name := pattern.args[0]) not in found or found[name] == value:
            yield found | {name: value}
    elif type(pattern) is Expr:
        if type(value) is Expr and value.op == pattern.op:
            for args in (value.args, value.args[::-1]) if value.op in _COMMUTATIVE else (value.args,):
                yield from _matches((pattern.args, pattern.options), (args, value.options), found)
    elif type(pattern) is tuple and pattern:
        if type(value) is tuple and len(value) == len(pattern):
            for first in _matches(pattern[0], value[0], found):
                yield from _matches(pattern[1:], value[1:], first)
    elif pattern == value:
        yield found


def walk(value: Any) -> Iterator[Expr]:
    """Each expression inside `value`, once."""
    seen, pending = set(), [value]
    while pending:
        if isinstance(each := pending.pop(), tuple) and id(each) not in seen:
            seen.add(id(each))
            pending += each
            if type(each) is Expr:
                yield each


def rewritten(value: Any, rule: Callable[[Expr], Any]) -> Any:
    """With `rule` applied to each expression, the innermost first."""
    return _rewritten(value, rule, {})


def _rewritten(value: Any, rule: Callable[[Expr], Any], done: dict[int, Any]) -> Any:
    if isinstance(value, tuple) and id(value) not in done:
        parts = tuple([_rewritten(each, rule, done) for each in value])
        done[id(value)] = rule(Expr(*parts)) if type(value) is Expr else parts
    return done[id(value)] if isinstance(value, tuple) else value


def replaced(value: Any, old: Expr, new: Any) -> Any:
    return rewritten(value, lambda each: new if each == old else each)


def without_casts(value: Any) -> Any:
    """Without what only rounds or moves a tensor: a cast to float32, or to the dtype or device of another of them."""

    def uncast(each: Expr) -> Any:
        target: Any = each.args[1] if each.op == "to" and len(each.args) == 2 and not each.options else None
        like_another = is_op(target, "getattr") and target.args[1] in ("dtype", "device")
        return each.args[0] if like_another or target is torch.float32 else each

    plain = rewritten(value, uncast)
    before, after = ({each for each in walk(whole) if each.op in ("input", "attribute")} for whole in (value, plain))
    return plain if before == after else value  # a tensor that gives only its dtype might hold integers


def outcomes(value: Any) -> list[Any]:
    """The result of each way through the code's branches."""
    return [*outcomes(value.args[1]), *outcomes(value.args[2])] if is_op(value, "if") else [value]


def is_op(value: Any, *ops: str) -> bool:
    return type(value) is Expr and value.op in ops


def name_of(value: Any) -> str:
    """Of one of the traced module's own attributes; empty for anything else."""
    return value.args[0] if is_op(value, "attribute") and len(value.args) == 1 else ""


def callee(value: Any) -> Path:
    """The path of the child that it calls; empty for anything else."""
    return value.args[0].args if is_op(value, "call") and is_op(value.args[0], "attribute") else ()


def global_called(value: Any) -> str:
    return value.args[0].args[0] if is_op(value, "call") and is_op(value.args[0], "global") else ""


def value_at(module: Any, path: Path) -> Any:
    """None where the path ends early."""
    return functools.reduce(lambda owner, name: getattr(owner, name, None), path, module)
