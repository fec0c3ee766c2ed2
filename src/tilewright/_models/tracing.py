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

import dis
import functools
import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

from torch import nn

from tilewright._models.assumptions import Assumption, changed
from tilewright._models.expressions import Expr, frozen, hole, is_op, outcomes, walk
from tilewright._models.observers import without_wrappers
from tilewright._models.swapping import stock_class
from tilewright._models.symbols import MOST_WAYS, Run, UntraceableError
from tilewright._models.tracer import Tracer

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
    assume: Callable[[tuple[Assumption, ...]], None] = lambda assumptions: None,
    **kwargs: Any,
) -> Trace | str:
    """Or why there is none. Among the arguments may be one module, constants, `argument`s, and tuples of those.

    Functions and global objects that `opaque` is true of become "global"s, as classes always do. With `any_keywords`
    the trace holds whatever the function's `**kwargs` are. transformers' own decorators are looked through.
    `decide` is asked about each branch on what is unknown. Where it gives None, both ways are taken.
    With `loops`, a `for` over a tensor takes two turns, on "each" (tensor, turn).
    With `allow_errors`, a way that ends in a `raise` statement gives a "raise".
    `assume` is given the assumptions of each way, and of one that fails too.
    """
    ways: list[Trace] = []

    def take(choices: list[bool]) -> tuple[Any, Run]:
        if len(ways) >= MOST_WAYS:
            raise UntraceableError("it has too many branches")
        tracer = Tracer(Run(list(choices), decide, loops, allow_errors=allow_errors), opaque)
        try:
            ways.append(way := _one_way(tracer, function, args, kwargs, any_keywords))
        finally:
            tracer.builtins.clear()  # a cycle through them would keep the model alive after `del model`
            assume(tuple(tracer.run.assumptions))
        return way.result, tracer.run

    try:
        result = _explored(take, [])
    except UntraceableError as refusal:
        return str(refusal)
    except Exception as error:  # anyone's code, on values that it was not written for
        return f"it cannot be traced ({type(error).__name__}: {error})"
    assumptions = tuple(dict.fromkeys(each for way in ways for each in way.assumptions))
    steps, effects = sum((way.steps for way in ways), ()), sum((way.effects for way in ways), ())
    if effects and not allow_effects:
        return f"it has a step ({effects[0].op}) whose result it does not return"
    return Trace(result, assumptions, steps, effects, any(way.tests_for_none for way in ways))


def results_of(found: Trace) -> list[Any]:
    """Of the ways that return."""
    return [each for each in outcomes(found.result) if not is_op(each, "raise")]


def trace_forward(module: nn.Module, /, *args: Any, **kwargs: Any) -> Trace | str:
    """Of the module's stock `forward`, under our class and under others' wrappers."""
    return trace(without_wrappers(stock_class(module).forward), module, *args, **kwargs)


@functools.cache
def pattern(function: Any, /, *args: Any) -> Any:
    """What a function of ours returns, for `match`. A string among the arguments stands for the hole of that name."""
    found = trace(function, *(hole(each) if isinstance(each, str) else each for each in args))
    assert not isinstance(found, str), found
    return found.result


def _explored(take: Callable[[list[bool]], tuple[Any, Run]], choices: list[bool]) -> Any:
    """The result of every way that starts with `choices`."""
    result, run = take(choices)
    for depth in reversed(range(len(choices), len(run.conditions))):
        if (otherwise := _explored(take, [*run.choices[:depth], False])) != result:
            result = Expr("if", (run.conditions[depth], result, otherwise))
    return result


def _one_way(tracer: Tracer, function: Any, args: Any, kwargs: dict[str, Any], any_keywords: bool) -> Trace:
    run = tracer.run
    try:
        result = frozen(tracer.call(function, tracer.given(args), tracer.given(kwargs), any_keywords))
    except Exception as error:
        if not (run.allow_errors and _is_raised_by(error, function)):
            raise
        result = Expr("raise")
    if run.formatted and not is_op(result, "raise"):
        run.refuse("it needs the value of a tensor or a size")
    if run.refusal:
        run.refuse(run.refusal)
    tracer.account_for_identity_tests()
    if name := changed(tuple(run.assumptions), tracer.module):  # the code got the assumptions' own copies
        run.refuse(f"it changes {name}")
    returned = {id(each) for each in walk(result)}
    effects = [
        each for each in run.steps if id(each) not in returned and (each.op not in _HARMLESS or each.option("out"))
    ]
    return Trace(result, tuple(run.assumptions), tuple(run.steps), tuple(effects), tracer.tests_for_none)


def _is_raised_by(error: Exception, function: Any) -> bool:
    """Whether it comes from a `raise` in the function's own file, and not from a stand-in."""
    last: Any = error.__traceback__
    while last.tb_next is not None:
        last = last.tb_next
    code = last.tb_frame.f_code
    is_own = code.co_filename == inspect.unwrap(function).__code__.co_filename
    return is_own and dis.opname[code.co_code[last.tb_lasti]] == "RAISE_VARARGS"
