"""Gated activations: activation(gate) * up."""

from typing import Any

from torch import Tensor

from tilewright._ops.gated import reference, sharded
from tilewright._runtime import checks
from tilewright._runtime.layout import fresh_like, unit_stride
from tilewright._runtime.primitive import primitive
from tilewright._runtime.registry import Op

# The kernels know an activation by its index here.
SILU, GELU, GELU_TANH = range(3)
ACTIVATIONS = (
    Op("silu_and_mul", __name__, reference.silu_and_mul, sharded=sharded.gated("silu_and_mul"), replays=True),
    Op("gelu_and_mul", __name__, reference.gelu_and_mul, sharded=sharded.gated("gelu_and_mul"), replays=True),
    Op(
        "gelu_tanh_and_mul",
        __name__,
        reference.gelu_tanh_and_mul,
        sharded=sharded.gated("gelu_tanh_and_mul"),
        replays=True,
    ),
)


@ACTIVATIONS[SILU].public
def silu_and_mul(gate: Tensor, up: Tensor | None = None, *, out: Tensor | None = None) -> Tensor:
    """`silu(gate) * up`. gate, up: (..., H); or one tensor (..., 2H) whose last axis is [gate | up]."""
    return _gated(SILU, gate, up, out)


@ACTIVATIONS[GELU].public
def gelu_and_mul(gate: Tensor, up: Tensor | None = None, *, out: Tensor | None = None) -> Tensor:
    """`gelu(gate) * up`, with erf. gate, up: (..., H); or one tensor (..., 2H) whose last axis is [gate | up]."""
    return _gated(GELU, gate, up, out)


@ACTIVATIONS[GELU_TANH].public
def gelu_tanh_and_mul(gate: Tensor, up: Tensor | None = None, *, out: Tensor | None = None) -> Tensor:
    """`gelu(gate, approximate="tanh") * up`. gate, up: (..., H); or one tensor (..., 2H) holding [gate | up]."""
    return _gated(GELU_TANH, gate, up, out)


def _gated(activation: int, gate: Tensor, up: Tensor | None, out: Tensor | None) -> Tensor:
    op = ACTIVATIONS[activation]
    checks.floating(op.name, "gate", gate, None, 1 if up is None else 0)
    if up is not None:
        checks.shaped(op.name, "up", up, gate, gate.shape)
    elif gate.shape[-1] % 2:
        raise ValueError(f"{op.name}: without up, gate's last axis must be even, [gate | up]; got {gate.shape[-1]}")
    if out is not None:
        checks.out(op.name, out, gate[..., : gate.shape[-1] // 2] if up is None else gate, up)

    route = op.choose(gate, up)
    if route.fallback:
        y = route.fallback(gate, up)
    elif up is not None and up.dtype != gate.dtype:
        y = forward(route, gate.float(), up.float(), activation).to(gate.dtype)
    elif out is None:
        return forward(route, gate, up, activation)
    else:
        return forward.into(out, route, gate, up, activation)
    return y if out is None else out.copy_(y)


@primitive("gated(Tensor gate, Tensor? up, int activation) -> Tensor", replays=True)
def forward(kernels: Any, gate: Tensor, up: Tensor | None, activation: int, out: Tensor | None = None) -> Tensor:
    if up is None:
        y = gate.new_empty((*gate.shape[:-1], gate.shape[-1] // 2)) if out is None else out
    else:
        y, up = fresh_like(gate) if out is None else out, unit_stride(up)
    kernels.gated_forward(unit_stride(gate), up, y, activation)
    return y


@primitive("gated_backward(Tensor dy, Tensor gate, Tensor? up, int activation) -> (Tensor, Tensor?)", replays=True)
def backward(
    kernels: Any, dy: Tensor, gate: Tensor, up: Tensor | None, activation: int
) -> tuple[Tensor, Tensor | None]:
    dgate, dup = fresh_like(gate), None if up is None else fresh_like(up)
    up = up if up is None else unit_stride(up)
    kernels.gated_backward(unit_stride(dy), unit_stride(gate), up, dgate, dup, None, activation)
    return dgate, dup


def _save(ctx: Any, arguments: tuple[Any, ...], y: Tensor) -> tuple[Any, ...]:
    gate, up, ctx.activation = arguments
    return gate, up


forward.differentiate(_save, lambda ctx, saved, dy: backward(ctx.route, dy, *saved, ctx.activation))
