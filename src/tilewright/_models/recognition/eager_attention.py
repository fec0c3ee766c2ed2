"""Which attention a family's `eager_attention_forward` computes, read from its trace."""

import functools
import inspect
from typing import Any, NamedTuple

import torch
from torch import nn

from tilewright._models.assumptions import Assumption, changed
from tilewright._models.expressions import Expr, apply, hole, is_op, match, name_of, outcomes, rewritten, without_casts
from tilewright._models.tracing import argument, pattern, trace
from tilewright._runtime.torch_internals import constant_when_compiled


class Eager(NamedTuple):
    """The parameter that has each part, or "" where there is none."""

    query: str
    key: str
    value: str
    mask: str
    bias: str
    scale: str  # "" is the default of the heads' size
    softcap: str
    dropout: str
    sinks: str  # an attribute of the module


class Reading(NamedTuple):
    eager: Eager | str  # or why it is none that we know
    attributes: tuple[str, ...]  # those of the module that it reads
    assumptions: tuple[Assumption, ...]


@constant_when_compiled
def signature_of(function: Any) -> tuple[tuple[str, ...], tuple[Any, ...]]:
    """The names of those after the module, and the defaults of the last of them."""
    return _signature_of(function)


@functools.lru_cache(256)
def _signature_of(function: Any) -> tuple[tuple[str, ...], tuple[Any, ...]]:
    if not inspect.isfunction(function):
        return (), ()
    parameters = list(inspect.signature(function).parameters.values())[1:]
    named = [each for each in parameters if each.kind is each.POSITIONAL_OR_KEYWORD]
    return tuple(each.name for each in named), tuple(each.default for each in named if each.default is not each.empty)


@constant_when_compiled
def eager_of(function: Any, unset: tuple[str, ...], unset_attributes: tuple[str, ...]) -> tuple[Any, tuple[str, ...]]:
    """An `Eager`'s fields or why there is none, and the attributes that it reads, if these arguments are None."""
    key = function, unset, unset_attributes
    if (reading := _readings.get(key)) is None or changed(reading.assumptions):
        if len(_readings) >= 1024:
            _readings.clear()
        reading = _readings[key] = _read(*key)
    return reading.eager if isinstance(reading.eager, str) else tuple(reading.eager), reading.attributes


_readings: dict[Any, Reading] = {}


class _AnyModule(nn.Module):
    """Its attributes are tensors, which stay symbolic, so that a trace holds for every module."""

    def __init__(self, unset: tuple[str, ...]) -> None:
        super().__init__()
        self._asked: dict[str, None] = {}
        self._unset = unset

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        self._asked[name] = None
        return None if name in self._unset else torch.empty(0, device="meta")


def _read(function: Any, unset: tuple[str, ...], unset_attributes: tuple[str, ...]) -> Reading:
    module, names = _AnyModule(unset_attributes), signature_of(function)[0]
    found = trace(function, module, *(None if name in unset else argument(name) for name in names), any_keywords=True)
    if isinstance(found, str):
        return Reading(found, (), ())
    # The ways differ in whether the keys are repeated, which `attention` finds from their shape.
    ways = {_parsed(each[0]) if type(each) is tuple and len(each) == 2 else None for each in outcomes(found.result)}
    eager = ways.pop() if len(ways) == 1 else None
    assumptions = tuple(each for each in found.assumptions if each.holder is not None)
    return Reading(eager or "it is no attention that we know", tuple(module._asked), assumptions)


def _repeated(x: Any, times: Any) -> Any:
    batch, heads, length, size = x.shape
    return x[:, :, None, :, :].expand(batch, heads, times, length, size).reshape(batch, heads * times, length, size)


def _capped(scores: Any, softcap: Any) -> Any:
    return torch.tanh(scores / softcap) * softcap


def _beside_sinks(scores: Any, sinks: Any, q: Any) -> Any:
    return torch.cat((scores, sinks.reshape(1, -1, 1, 1).expand(q.shape[0], -1, q.shape[-2], -1)), -1)


def _shifted(logits: Any) -> Any:
    return logits - logits.max(dim=-1, keepdim=True).values


def _shared_with_sinks(result: Any, scores: Any, sinks: Any) -> Any:
    return result * (torch.logsumexp(scores, dim=-1) - sinks.view(1, -1, 1)).sigmoid().unsqueeze(-1)


def _default_scale(q: Any) -> Any:
    return q.shape[-1] ** -0.5


def _respelled(each: Expr) -> Any:
    if each.op == "contiguous" and len(each.args) == 1:
        return each.args[0]
    if each.op == "softmax" and (is_op(dtype := each.option("dtype"), "getattr") or dtype is torch.float32):
        return each._replace(options=tuple(option for option in each.options if option[0] != "dtype"))
    if each.op == "transpose" and len(each.args) == 3 and all(type(axis) is int for axis in each.args[1:]):
        return apply("transpose", each.args[0], *sorted(axis % 4 for axis in each.args[1:]))
    found = match(pattern(_repeated, "x", "times"), each)
    return found["x"] if found and is_op(found["x"], "input") else each


def _parsed(result: Any) -> Eager | None:
    parts: dict[str, Any] = {"rest": rewritten(without_casts(result), _respelled)}

    def peel(layer: Any) -> bool:
        """Takes a layer off what is left, if that is its outermost."""
        found = match(layer, parts["rest"]) or {}
        fits = bool(found) and all(parts.get(name, value) == value for name, value in found.items() if name != "rest")
        parts.update(found if fits else {})
        return fits

    rest = hole("rest")
    if not peel(apply("transpose", rest, 1, 2)):
        return None
    shares = peel(pattern(_shared_with_sinks, "rest", "scores", "sinks"))
    if not peel(apply("matmul", rest, hole("value"))):
        return None
    peel(apply("dropout", rest, hole("dropout"), Expr("attribute", ("training",))))
    has_a_column = not shares and peel(apply("getitem", rest, (..., slice(None, -1))))
    if not peel(apply("softmax", rest, -1)):
        return None
    peel(pattern(_shifted, "rest"))
    if has_a_column and not peel(pattern(_beside_sinks, "rest", "sinks", "query")):
        return None
    if parts.get("scores", parts["rest"]) != parts["rest"]:
        return None
    for term in ("mask", "bias"):
        if is_op(parts["rest"], "add") and is_op(parts["rest"].args[1], "input"):
            parts["rest"], parts[term] = parts["rest"].args
    peel(pattern(_capped, "rest", "softcap"))
    if not peel(apply("mul", apply("matmul", hole("query"), apply("transpose", hole("key"), 2, 3)), hole("scale"))):
        return None
    if match(pattern(_default_scale, "query"), parts["scale"]) == {"query": parts["query"]}:
        del parts["scale"]

    *parameters, sinks = (parts.get(name) for name in Eager._fields)
    if not all(each is None or is_op(each, "input") for each in parameters) or not (sinks is None or name_of(sinks)):
        return None
    return Eager(*(each.args[0] if each else "" for each in (*parameters, sinks)))
