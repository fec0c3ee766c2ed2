"""Which decoder layer a module is."""

import itertools
from dataclasses import replace
from typing import Any

from torch import nn

from tilewright._models.expressions import Expr, apply, hole, is_op, match, name_of, outcomes, replaced, walk
from tilewright._models.layer import DecoderLayer, LayerInput
from tilewright._models.norm import Norm
from tilewright._models.recognition import UNKNOWN, calls_in, child_call, norms, parameters_of, why_unknown
from tilewright._models.swapping import Role
from tilewright._models.tracer import OTHER_KEYWORDS
from tilewright._models.tracing import Trace, argument, trace_forward
from tilewright._runtime.torch_internals import children_of

_X, _ATTENDED = argument("hidden state"), argument("attention's result")
_MOST_OPTIONS = 9  # where each is tried with and without None


def recognise(module: nn.Module) -> Role | str | None:
    children = [each for each in children_of(module).values() if each is not None]
    holds_layers = any(isinstance(each, nn.ModuleList) for each in children)
    roles = map(norms.recognise, children) if len(children) >= 4 and not holds_layers else ()
    if not (count := sum(isinstance(each, Norm) and each.fuses for each in roles)):
        return None
    found = _layer(module)
    # PEFT may have wrapped a layer's other norm. Any other module with one is no layer to report.
    return found if count > 1 or isinstance(found, Role) else None


def _layer(module: nn.Module) -> Role | str | None:
    others = parameters_of(module)[1:]
    if any(each.kind is each.VAR_POSITIONAL for each in others):
        return f"{UNKNOWN}: it takes any arguments"
    names = [each.name for each in others if each.kind is not each.VAR_KEYWORD]
    if isinstance(found := _trace(module, names, ()), str):
        return f"{UNKNOWN}: {found}"
    if not any(is_op(each, "add", "sub") for each in found.steps):
        return None
    if (role := _read(found, names, ())) is None:
        return "" if _normalises_after(found) else why_unknown(found)

    assumptions = dict.fromkeys(found.assumptions)
    if found.tests_for_none:
        for count in range(1, len(names) + 1):
            for missing in itertools.combinations(names, count):
                other = _trace(module, names, missing) if len(names) <= _MOST_OPTIONS else ""
                if isinstance(other, str) or _read(other, names, missing) != role:
                    return why_unknown(found)
                assumptions |= dict.fromkeys(other.assumptions)
    return replace(role, assumes=tuple(assumptions))


def _trace(module: nn.Module, names: list[str], missing: tuple[str, ...]) -> Trace | str:
    options = {name: None if name in missing else argument(name) for name in names}
    return trace_forward(module, _X, any_keywords=True, **options)


def _read(found: Trace, names: list[str], missing: tuple[str, ...]) -> DecoderLayer | None:
    if len(calls := calls_in(found)) < 4:
        return None
    norm, attention = calls[:2]
    options = dict(attention.options)
    inputs = attention.args[1:] or (options.pop("hidden_states", None),)
    given = {name: None if name in missing else argument(name) for name in (*names, OTHER_KEYWORDS)}
    renamed = {
        each.args[0]: name
        for name, each in options.items()
        if name not in given and each in given.values() and is_op(each, "input") and each.args[0] not in options
    }
    options = {next((own for own in renamed if renamed[own] == name), name): each for name, each in options.items()}
    passes_on = all(name in given and given[name] == value for name, value in options.items())
    if norm != apply("call", norm.args[0], _X) or inputs != (norm,) or not passes_on:
        return None

    ways = outcomes(found.result)
    role, *others = (_read_whole(replaced(each, attention, _ATTENDED)) for each in ways)
    if role is None or len(calls) != sum(is_op(each, "call") for way in ways for each in walk(way)):
        return None  # a child is called twice
    if others:
        asks = apply("isinstance", apply("call", Expr("attribute", (role.mlp,)), hole("x")), (tuple,))
        if not (match(asks, found.result.args[0]) and others == [replace(role, mlp_result="")]):
            return None
        role = replace(role, mlp_result="first of a tuple")
    if not (name_of(norm.args[0]) and name_of(attention.args[0])):
        return None
    return replace(
        role,
        norm=name_of(norm.args[0]),
        attention=name_of(attention.args[0]),
        by_keyword=len(attention.args) == 1,
        dropped=tuple(name for name in given if name not in options),
        renamed=tuple(renamed.items()),
    )


def _read_whole(result: Any) -> DecoderLayer | None:
    h, factor, layer_input = hole("h"), "", None
    if parts := match(apply("mul_", h, hole("factor")), result):
        result, factor = parts["h"], name_of(parts["factor"])
        if not factor:
            return None
    gated = apply("mul", child_call("activation", child_call("gate", h)), Expr("input", (hole("argument"),)))
    if parts := match(apply("add", h, child_call("norm", child_call("projection", gated))), result):
        result = parts["h"]
        children = {part: name_of(parts[part]) for part in LayerInput._fields[:4]}
        layer_input = LayerInput(**children, argument=parts["argument"])
        if not all(layer_input) or argument(layer_input.argument) in (_X, _ATTENDED):
            return None
    return (role := _read_sums(result)) and replace(role, layer_input=layer_input, factor=factor)


def _read_sums(result: Any) -> DecoderLayer | None:
    """From `h = x + after(attention's result)`, then `h + after(mlp(norm(h)))`."""
    for attention_pair, mlp_result, reshapes in itertools.product((True, False), ("", "first"), (False, True)):
        for attended in _branches(apply("getitem", _ATTENDED, 0) if attention_pair else _ATTENDED, "after_attention"):
            fed = child_call("mlp", child_call("mlp_norm", stream := apply("add", _X, attended)))
            fed = apply("getitem", fed, 0) if mlp_result else fed
            fed = apply("view", fed, apply("getattr", stream, "shape")) if reshapes else fed
            for update in _branches(fed, "after_mlp"):
                if (parts := match(apply("add", stream, update), result)) and all(map(name_of, parts.values())):
                    names: dict[str, Any] = {part: name_of(value) for part, value in parts.items()}
                    return DecoderLayer(
                        **names, attention_pair=attention_pair, mlp_result=mlp_result, reshapes=reshapes
                    )
    return None


def _branches(result: Expr, after: str) -> tuple[Expr, ...]:
    """What a layer may add to its stream, given a child's result."""
    return result, child_call(after, result), apply("mul", result, hole(after))


def _normalises_after(found: Trace) -> bool:
    """As OLMo 2 does, where no norm stands before a projection."""
    stream = apply("add", _X, child_call("first", apply("getitem", hole("attended"), 0)))
    fed = child_call("second", child_call("mlp", stream))
    return match(apply("add", stream, fed), found.result) is not None
