"""Which gated MLP a module is."""

from typing import NamedTuple

from torch import nn

from tilewright._models.assumptions import Assumption
from tilewright._models.expressions import Expr, apply, hole, is_op, match, name_of, replaced, rewritten, walk
from tilewright._models.function_copies import takes_a_stand_in
from tilewright._models.mlp import Gate, GatedMLP, activation_of
from tilewright._models.recognition import calls_in, child_call, parameters_of, why_unknown
from tilewright._models.swapping import Role, body_of
from tilewright._models.tracing import Trace, argument, trace, trace_forward
from tilewright._ops import gated
from tilewright._runtime.torch_internals import children_of

_X, _GATE = argument("x"), hole("gate")
_ACTIVATIONS = [
    (gated.SILU, apply("silu", _GATE)),
    (gated.SILU, apply("silu", _GATE, inplace=False)),
    (gated.SILU, apply("mul", _GATE, apply("sigmoid", _GATE))),
    (gated.GELU, apply("gelu", _GATE)),
    (gated.GELU, apply("gelu", _GATE, approximate="none")),
    (gated.GELU_TANH, apply("gelu", _GATE, approximate="tanh")),
]
_ARITHMETIC = ("add", "sub", "mul", "div")
_USUAL = ("call", "mul", "clamp", "dropout", "chunk", "getitem", "starred", "view", "contiguous", "to", "eq", "ne")


class Activation(NamedTuple):
    kernel: int | None  # None where the child's class tells, or nothing does
    assumptions: tuple[Assumption, ...] = ()


def recognise(module: nn.Module) -> Role | str | None:
    if len(children_of(module)) < 2 or len(parameters_of(module)) != 1:
        return None
    if isinstance(found := trace_forward(module, _X), str):
        return None
    if role := _whole(module, found) or _gate(module, found):
        return role
    children = [getattr(module, name) for each in calls_in(found) if (name := name_of(each.args[0]))]
    if not any(is_op(each, *_ARITHMETIC) for each in found.steps):
        return ""  # one child after the other
    activates = any(activation_of(each) is not None for each in children)
    return why_unknown(found) if activates or any(is_op(each, "silu", "gelu") for each in found.steps) else None


def _whole(module: nn.Module, found: Trace) -> GatedMLP | None:
    halves = apply("chunk", child_call("both", _X), 2, -1)
    layouts = {
        ("first", "second"): (child_call("first", _X), child_call("second", _X)),
        ("both",): (apply("getitem", halves, 0), apply("getitem", halves, 1)),
    }
    for inputs, (gate, up) in layouts.items():
        for kernel, activation in [(None, child_call("activation", _GATE)), *_ACTIVATIONS]:
            activated = replaced(activation, _GATE, gate)
            if (parts := match(child_call("output", apply("mul", activated, up)), found.result)) is None:
                continue
            names = {part: name_of(value) for part, value in parts.items()}
            if not children_of(module).keys() >= set(names.values()) or len(calls_in(found)) != len(names):
                return None
            child = names.get("activation", "")
            kernel, assumed = _activation(module, child) if child else Activation(kernel)
            inputs = tuple(names[each] for each in inputs)
            return GatedMLP(inputs, child, names["output"], kernel, assumes=found.assumptions + assumed)
    return None


def _activation(module: nn.Module, name: str) -> Activation:
    """Of a child, which may be someone's copy of one that we know."""
    if activation_of(getattr(module, name)) is None:
        found = trace(lambda owner, child, x: getattr(owner, child).forward(x), module, name, _X)
        for kernel, pattern in _ACTIVATIONS:
            if not isinstance(found, str) and match(pattern, found.result) == {"gate": _X}:
                return Activation(kernel, found.assumptions)
    return Activation(None)


def _gate(module: nn.Module, found: Trace) -> Gate | None:
    """If all that is done with an activation's result is to multiply it by another tensor."""
    if not takes_a_stand_in(body_of(module).__code__) or not all(map(_is_usual, found.steps)):
        return None
    for name in dict.fromkeys(name_of(each.args[0]) for each in calls_in(found)):
        inspected = any(each.holder is None and each.path[0] == name and each.path[1:] for each in found.assumptions)
        if name and not inspected and activation_of(getattr(module, name)) is not None:
            if getattr(getattr(module, name), "inplace", False):  # the code may read the gate again
                continue
            child = Expr("attribute", (name,))
            product = apply("mul", apply("call", child, _GATE), hole("up"))

            def without_product(each: Expr, product: Expr = product) -> Expr:
                parts = match(product, each)
                return apply("gated", *parts.values()) if parts and _X in walk(parts["up"]) else each

            if child not in walk(rewritten(found.result, without_product)):
                return Gate(name, assumes=found.assumptions)
    return None


def _is_usual(step: Expr) -> bool:
    return step.op in _USUAL and (step.op != "mul" or all(type(each) is Expr for each in step.args))
