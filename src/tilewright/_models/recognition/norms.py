"""Which norm a module is."""

import functools
from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tilewright._models.assumptions import Assumption
from tilewright._models.expressions import (
    Bindings,
    Expr,
    apply,
    hole,
    is_op,
    match,
    name_of,
    outcomes,
    rewritten,
    value_at,
)
from tilewright._models.function_copies import globals_read, sets_a_global, snapshot_of
from tilewright._models.norm import GatedNorm, Norm
from tilewright._models.recognition import parameters_of, why_unknown
from tilewright._models.swapping import Role, body_of
from tilewright._models.torch_modules import FUNCTIONAL_NORMS, FunctionalNorm
from tilewright._models.tracing import Trace, argument, trace_forward
from tilewright._runtime.torch_internals import children_of

_X, _GATE = argument("x"), argument("gate")
# Of the input and the weight. Together they tell each rule for the result's dtype from the others.
_DTYPES = [
    (torch.bfloat16, torch.bfloat16),
    (torch.bfloat16, torch.float32),
    (torch.float32, torch.bfloat16),
    (torch.float16, torch.float16),
    (torch.float16, torch.float32),
    (torch.float32, torch.float16),
    (torch.float32, torch.float32),
]


def recognise(module: nn.Module) -> Role | str | None:
    if children_of(module) or len(parameters := parameters_of(module)) not in (1, 2):
        return None
    if len(parameters) == 2:
        return _gated(module)
    if role := _functional(module):
        return role
    found = trace_forward(module, _X)
    if isinstance(found, str) or not any(is_op(each, "mean", "rsqrt") for each in found.steps):
        return None
    return _written_out(module, found) or why_unknown(found)


def _gated(module: nn.Module) -> GatedNorm | str | None:
    found = trace_forward(module, _X, _GATE)
    if isinstance(found, str) or not any(is_op(each, "rsqrt") for each in found.steps):
        return None
    in_its_dtype = match(apply("to", hole("product"), apply("getattr", _X, "dtype")), found.result)
    result = rewritten(found.result, _in_real_numbers)
    for silu in (apply("silu", _GATE), apply("silu", _GATE, inplace=False)):
        if in_its_dtype and (parts := match(apply("mul", hole("normed"), silu), result)):
            rounded = apply("to", parts["normed"], apply("getattr", _X, "dtype"))
            norm = _written_out(module, found._replace(result=rounded))
            if norm and not (norm.centers or norm.offset):
                return GatedNorm(norm, assumes=norm.assumes)
    return why_unknown(found) if any(is_op(each, "silu", "sigmoid") for each in found.steps) else None


def _functional(module: nn.Module) -> FunctionalNorm | None:
    body = body_of(module)
    op = next((name for name in FUNCTIONAL_NORMS if name in body.__code__.co_names), None)
    if op is None or sets_a_global(body.__code__):  # it will run on a copy of its globals
        return None
    names = globals_read(body.__code__)
    alias = next((name for name in sorted(names) if body.__globals__.get(name) is F), None)
    return FunctionalNorm(op, alias, assumes=snapshot_of(body, names)) if alias else None


def _written_out(module: nn.Module, found: Trace) -> Norm | None:
    first, *others = (rewritten(each, _in_real_numbers) for each in outcomes(found.result))
    centers, parts = next(_readings(first), (False, None))
    if parts is None or any(each != first for each in others):
        return None
    names = {part: name_of(parts[part]) if part in parts else "" for part in ("weight", "bias", "eps")}
    if not all(_is_vector(module, names[part]) for part in ("weight", "bias") if part in parts):
        return None
    eps, offset, assumes = parts["eps"], parts.get("offset", 0.0), found.assumptions
    if is_op(eps, "attribute"):
        eps = value_at(module, path := eps.args)
        assumes += () if names["eps"] else (Assumption(None, path, eps, True),)  # a config's
    if not all(type(each) in (int, float) for each in (eps, offset)):
        return None

    dtypes = [_dtype(found.result, x, weight, parts["eps"]) for x, weight in _DTYPES]
    narrows = dtypes == [weight for _, weight in _DTYPES]
    promotes = narrows or dtypes == [torch.promote_types(*pair) for pair in _DTYPES]
    if not (promotes or dtypes == [x for x, _ in _DTYPES]):
        return None
    constant_eps = 0.0 if names["eps"] else float(eps)
    options = promotes, narrows, names["weight"], constant_eps, centers, names["bias"]
    return Norm(float(offset), names["eps"], *options, assumes=assumes)


def _is_vector(module: nn.Module, name: str) -> bool:
    return isinstance(value := getattr(module, name, None), Tensor) and value.ndim == 1


def _in_real_numbers(expr: Expr) -> Any:
    """Without the casts that only round, and with one spelling of a square and of an inverse root."""
    if (cast := match(apply("to", hole("x"), hole("dtype")), expr)) and (
        cast["dtype"] in (torch.float32, torch.float64) or match(apply("getattr", hole("of"), "dtype"), cast["dtype"])
    ):
        return cast["x"]
    x, y = hole("x"), hole("y")
    if found := match(apply("mul", x, x), expr):
        return apply("pow", found["x"], 2)
    if found := match(apply("pow", x, -0.5), expr) or match(apply("div", 1, apply("sqrt", x)), expr):
        return apply("rsqrt", found["x"])
    if found := match(apply("div", x, apply("sqrt", y)), expr):
        return apply("mul", found["x"], apply("rsqrt", found["y"]))
    return expr


def _readings(expr: Any) -> Iterator[tuple[bool, Bindings]]:
    """Whether it centers, and its parts."""
    mean = functools.partial(apply, "mean", dim=-1, keepdim=True)
    for centers, x in ((False, _X), (True, apply("sub", _X, mean(_X)))):
        scale, weight = apply("rsqrt", apply("add", mean(apply("pow", x, 2)), hole("eps"))), hole("weight")
        normed = apply("mul", x, scale)
        patterns = [normed, apply("mul", normed, weight), apply("mul", apply("mul", x, weight), scale)]
        if centers:
            patterns.append(apply("add", patterns[1], hole("bias")))
        else:
            shifted = apply("add", weight, hole("offset"))
            patterns[1:1] = [apply("mul", normed, shifted)]
        for pattern in patterns:
            if (parts := match(pattern, expr)) is not None:
                if is_op(parts.get("offset"), "attribute"):  # a sum matches in either order
                    parts["weight"], parts["offset"] = parts["offset"], parts["weight"]
                yield centers, parts


def _dtype(expr: Any, x: torch.dtype, weight: torch.dtype, eps: Any) -> Any:
    """Of a norm's expression, whose tensors but `x` are taken to have the weight's. None if that is not known."""

    def rule(each: Expr) -> Any:
        if each.op in ("input", "attribute"):
            return x if each.op == "input" else None if each == eps else weight
        if each.op == "if":
            return each.args[1] if each.args[0] is True else each.args[2] if each.args[0] is False else None
        dtypes = [value for value in each.args if isinstance(value, torch.dtype)]
        if each.op in ("eq", "ne"):
            return (dtypes[0] == dtypes[1]) == (each.op == "eq") if len(dtypes) == 2 else None
        if not dtypes or (each.op == "getattr" and each.args[1] != "dtype"):
            return None
        return dtypes[-1] if each.op == "to" else functools.reduce(torch.promote_types, dtypes)

    return rewritten(expr, rule)
