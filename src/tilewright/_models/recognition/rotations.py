"""Which rotation a rotary helper computes, read from its trace."""

import functools
import inspect
import itertools
from typing import Any, NamedTuple

import torch

from tilewright._models.assumptions import Assumption
from tilewright._models.expressions import Expr, apply, hole, is_op, match, rewritten, without_casts
from tilewright._models.tracing import argument, pattern, trace

FLOAT32 = "<float32>"  # among the names of parameters whose dtypes a result's is promoted from


class Table(NamedTuple):
    """What the helper does to its cosines, and likewise to its sines, before it multiplies by them."""

    axis: int | str | None = None  # the one that it inserts, or the parameter that says which
    halved: bool = False  # it takes the first half
    repeated: bool = False  # then each angle twice in a row


class Form(NamedTuple):
    cos: str
    sin: str | None  # None where `cos` is one table of complex numbers
    table: Table
    interleaved: bool  # feature 2i turns with 2i + 1, and not i with i + R/2
    per_pair: bool = False  # the tables have one entry for the two
    sorts: bool = False  # the result has the first of each pair, and then the seconds
    partial: bool = False  # features beyond the tables are passed through


class Rotation(NamedTuple):
    """Names are the helper's parameters."""

    parameters: tuple[str, ...]
    defaults: dict[str, Any]
    heads: tuple[str, ...]  # of each result: it is a tensor if there is one, and else a pair
    dtypes: tuple[tuple[str, ...], ...]  # of each result: what it is promoted from
    form: Form
    assumptions: tuple[Assumption, ...]
    tests_for_none: bool


def rotation_of(function: Any) -> Rotation | str:
    """Or why it is none that we know."""
    parameters = [each for each in inspect.signature(function).parameters.values() if each.kind is not each.VAR_KEYWORD]
    if any(each.kind is not each.POSITIONAL_OR_KEYWORD for each in parameters):
        return "it takes other than plain parameters"
    names = tuple(each.name for each in parameters)
    if isinstance(found := trace(function, *map(argument, names)), str):
        return found
    results = found.result if type(found.result) is tuple and len(found.result) == 2 else (found.result,)
    read = list(filter(None, map(_read, rewritten(without_casts(results), _respelled))))
    if len(read) < len(results) or len({form for _, form in read}) > 1:
        return "it is no rotation that we know"
    heads, form = tuple(name for name, _ in read), read[0][1]
    dtypes = tuple(tuple(sorted(_dtype_sources(each))) for each in results)
    if form.sin is None and any(form.cos in each for each in dtypes):
        return "it does not give back its argument's dtype"
    defaults = {each.name: each.default for each in parameters if each.default is not each.empty}
    return Rotation(names, defaults, heads, dtypes, form, found.assumptions, found.tests_for_none)


def _dtype_sources(value: Any) -> set[str]:
    if type(value) is tuple:
        return set().union(*map(_dtype_sources, value))
    if type(value) is not Expr:
        return {FLOAT32} if value is torch.float32 else set()
    if value.op == "input":
        return set(value.args)
    if value.op == "to" and not (is_op(value.args[1], "getattr") and value.args[1].args[1] == "device"):
        return _dtype_sources(value.args[1])
    return _dtype_sources(value.args if value.op in ("add", "sub", "mul") else value.args[0])


_ALL, _X = apply("slice", None, None, None), hole("x")


def _respelled(each: Expr) -> Any:
    if each.op == "slice" and each.args[0] == 0:
        return Expr("slice", (None, *each.args[1:]))
    return each


# The patterns are the traces of these functions on holes.


def _low(x: Any) -> Any:
    return x[..., : x.shape[-1] // 2]


def _pairs(x: Any, interleaved: bool, sliced: bool) -> Any:
    if sliced:
        return (x[..., ::2], x[..., 1::2]) if interleaved else (_low(x), x[..., x.shape[-1] // 2 :])
    first, second = x.view(*x.shape[:-1], -1, 2).unbind(-1) if interleaved else x.chunk(2, -1)
    return first, second


def _joined(first: Any, second: Any, interleaved: bool = False) -> Any:
    return torch.stack((first, second), -1).flatten(-2) if interleaved else torch.cat((first, second), -1)


def _by_features(x: Any, cos: Any, sin: Any, interleaved: bool, sliced: bool) -> Any:
    first, second = _pairs(x, interleaved, sliced)
    return x * cos + _joined(-second, first, interleaved) * sin


def _by_pairs(x: Any, cos: Any, sin: Any, interleaved: bool, sliced: bool, sorts: bool) -> Any:
    first, second = _pairs(x, interleaved, sliced)
    return _joined(first * cos - second * sin, second * cos + first * sin, interleaved and not sorts)


def _as_complex(x: Any, turns: Any) -> Any:
    return torch.view_as_real(torch.view_as_complex(x.reshape(*x.shape[:-1], -1, 2)) * turns).flatten(3)


def _passing(turned: Any, x: Any, width: Any) -> Any:
    return _joined(turned, x[..., width:])


@functools.cache
def _cores() -> list[tuple[Any, dict[str, bool]]]:
    cores = [(pattern(_as_complex, "x", "cos"), {"interleaved": True, "per_pair": True})]
    for interleaved, sliced in itertools.product((False, True), (True, False)):
        arguments, form = ("x", "cos", "sin", interleaved, sliced), {"interleaved": interleaved}
        cores.append((pattern(_by_features, *arguments), form))
        for sorts in {False, interleaved}:
            cores.append((pattern(_by_pairs, *arguments, sorts), form | {"per_pair": True, "sorts": sorts}))
    return cores


def _read(result: Any) -> tuple[str, Form] | None:
    """The parameter that is rotated, and how."""
    passing = match(pattern(_passing, "turned", "x", "width"), result)
    for core, traits in _cores():
        if not (found := match(core, passing["turned"] if passing else result)):
            continue
        cos, sin, x = _table(found["cos"]), _table(found["sin"]) if "sin" in found else (None, None), found["x"]
        if cos is None or sin is None or sin[1] not in (None, cos[1]):
            continue
        form = Form(cos[0], sin[0], cos[1], partial=bool(passing), **traits)
        if (form.per_pair and form.table.repeated) or (form.sin is None and form.table.halved):
            continue
        if passing:
            turning = apply("getitem", passing["x"], (..., slice(None, passing["width"])))
            if x != turning or not _is_width(passing["width"], form):
                continue
            x = passing["x"]
        if is_op(x, "input"):
            return x.args[0], form
    return None


def _is_width(width: Any, form: Form) -> bool:
    found = match(apply("getitem", Expr("getattr", (_X, "shape")), -1), width)
    table = _table(found["x"]) if found else None
    return table is not None and not form.per_pair and table[0] == form.cos and table[1][1:] == form.table[1:]


def _table(value: Any) -> tuple[str, Table] | None:
    if is_op(value, "input"):
        return value.args[0], Table()
    if found := match(apply("unsqueeze", _X, hole("axis")), value):
        axis = found["axis"].args[0] if is_op(found["axis"], "input") else found["axis"]
        step, allowed = {"axis": axis}, lambda table: table.axis is None and type(axis) in (int, str)
    elif (axis := _inserted_axis(value)) is not None:
        found, step, allowed = {"x": value.args[0]}, {"axis": axis}, lambda table: table.axis is None
    elif found := match(pattern(_low, "x"), value):
        step, allowed = {"halved": True}, lambda table: not (table.halved or table.repeated)
    elif found := match(apply("repeat_interleave", _X, 2, -1), value):
        step, allowed = {"repeated": True}, lambda table: not table.repeated
    else:
        return None
    inner = _table(found["x"])
    return (inner[0], inner[1]._replace(**step)) if inner and allowed(inner[1]) else None


def _inserted_axis(value: Any) -> int | None:
    """As by `cos[:, None, :]`."""
    index = value.args[1] if is_op(value, "getitem") else None
    if type(index) is tuple and index.count(None) == 1 and index.count(_ALL) == len(index) - 1:
        return index.index(None)
    return None
