"""A gated activation and the projection after it."""

from typing import Any

import torch
from torch import Tensor

from tilewright._fused.products import Projection, as_matrix, fits, parameter_gradients, project_onto, ready
from tilewright._kernels.product import product
from tilewright._ops import gated
from tilewright._runtime import boundary
from tilewright._runtime.primitive import backward_once
from tilewright._runtime.registry import Route


def gate_and_project(
    activation: int, gate: Tensor, up: Tensor | None, projection: Projection, residual: Tensor | None
) -> Tensor | None:
    """`residual + linear(activation(gate) * up)`. Without `up`, `gate` is [gate | up]."""
    op = gated.ACTIVATIONS[activation]
    parameters = ready(op.name, gate, [projection], gate, up, residual)
    if parameters is None or parameters[0].dtype != gate.dtype or not gate.is_contiguous():
        return None
    if up is not None and (up.shape != gate.shape or up.dtype != gate.dtype or not up.is_contiguous()):
        return None
    width, odd = divmod(gate.shape[-1], 2 if up is None else 1)
    if odd or not fits(projection, width):
        return None
    if residual is not None and residual.shape != (*gate.shape[:-1], projection[0].shape[0]):
        return None
    route = op.choose(gate, up)
    return None if route.fallback else _GateAndProject.apply(route, activation, gate, up, residual, *parameters)


class _GateAndProject(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, route: Route, activation: int, gate: Tensor, up: Any, residual: Any, *linear: Any) -> Tensor:
        weight, bias = linear
        ctx.route, ctx.activation = route, activation
        result = project_onto(route.op.name, residual, gated.forward(route, gate, up, activation), weight, bias)
        boundary.save(ctx, (gate, up, weight), result)
        return result

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> Any:
        return backward_once(ctx.route.op.name, _gate_and_project_backward, ctx, (dy,))


def _gate_and_project_backward(ctx: Any, saved: tuple[Any, ...], dy: Tensor) -> Any:
    gate, up, weight = saved
    op, wanted, rows = ctx.route.op.name, ctx.needs_input_grad, as_matrix(dy).to(weight.dtype)
    dhidden = gate.new_empty((*gate.shape[:-1], weight.shape[1]))
    product(op, rows, weight, as_matrix(dhidden))
    dgate, dup = torch.empty_like(gate), None if up is None else torch.empty_like(up)
    hidden = dhidden if wanted[5] else None  # written over its own gradient
    ctx.route.kernels.gated_backward(dhidden, gate, up, dgate, dup, hidden, ctx.activation)
    return None, None, dgate, dup, dy if wanted[4] else None, *parameter_gradients(op, rows, hidden, weight, wanted[5:])
