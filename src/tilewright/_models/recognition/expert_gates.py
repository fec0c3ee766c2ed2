"""Which of our kernels' gates an expert's `_apply_gate` is."""

import itertools
from collections.abc import Iterator
from typing import Any

import torch

from tilewright._models.experts_gates import Gate
from tilewright._models.expressions import Expr, apply, hole, is_op, match, name_of, rewritten
from tilewright._ops import gated
from tilewright._ops.experts.gating import SWIGLU


def without_rounding(expr: Expr) -> Any:
    """A rule for `rewritten`. Our kernels compute in float32, and give the dtype of their input."""
    if expr.op == "to" and len(expr.args) == 2 and not expr.options:
        dtype = expr.args[1]
        if dtype is torch.float32 or (
            is_op(dtype, "getattr") and dtype.args[1] == "dtype" and _is_floating(dtype.args[0])
        ):
            return expr.args[0]
    return expr


def _is_floating(value: Any) -> bool:
    """Whether its dtype comes from one of the traced function's floating arguments."""
    while type(value) is Expr and value.op not in ("input", "attribute", "to") and value.args:
        if value.op not in ("getitem", "chunk", "zeros_like", "index_add_", "mul", "matmul", "linear"):
            return False
        value = value.args[0]
    return is_op(value, "input") and value.args[0] != "ids"


def gate_of(result: Any, gate_up: Expr) -> Gate | None:
    """For what a trace made of `gate_up`."""
    result = rewritten(result, without_rounding)
    for pattern, gate in _patterns(gate_up):
        if (found := match(pattern, result)) is None:
            continue
        if "limit" in found and found["low"] != _negative(found["limit"]):
            continue
        numbers = {name: _number(found[name]) for name in ("alpha", "limit", "up_offset") if name in found}
        activation = name_of(found["activation"]) or None if "activation" in found else gate.activation
        if activation is not None and None not in numbers.values():
            return gate._replace(activation=activation, **numbers)
    return None


def _negative(value: Any) -> Any:
    return -value if type(value) in (int, float) else apply("neg", value)


def _number(value: Any) -> Any:
    return value.args if is_op(value, "attribute") else float(value) if type(value) in (int, float) else None


def _patterns(both: Expr) -> Iterator[tuple[Expr, Gate]]:
    halves = apply("chunk", both, 2, dim=-1)
    splits = [(False, apply("getitem", halves, 0), apply("getitem", halves, 1))]
    splits += [
        (True, apply("getitem", both, (..., slice(first, None, 2))), apply("getitem", both, (..., slice(1, None, 2))))
        for first in (None, 0)
    ]
    for (interleaved, gate, up), clamped in itertools.product(splits, ("", "before", "after")):
        up = apply("clamp", up, min=hole("low"), max=hole("limit")) if clamped else up
        gate = apply("clamp", gate, max=hole("limit")) if clamped == "before" else gate
        for (value, activation), factor in itertools.product(
            _activations(gate), (up, apply("add", up, hole("up_offset")))
        ):
            value = apply("clamp", value, max=hole("limit")) if clamped == "after" else value
            known = SWIGLU._replace(activation=activation, interleaved=interleaved, limit_activated=clamped == "after")
            yield apply("mul", value, factor), Gate(*known)


def _activations(gate: Expr) -> list[tuple[Expr, int]]:
    return [
        (apply("call", hole("activation"), gate), gated.SILU),  # the child says which
        (apply("silu", gate), gated.SILU),
        (apply("mul", gate, apply("sigmoid", gate)), gated.SILU),
        (apply("mul", gate, apply("sigmoid", apply("mul", gate, hole("alpha")))), gated.SILU),
        (apply("gelu", gate), gated.GELU),
        (apply("gelu", gate, approximate="tanh"), gated.GELU_TANH),
    ]
