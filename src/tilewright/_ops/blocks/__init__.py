"""Stretches of a transformer layer as single autograd nodes, made of the other ops' primitives.

They keep less than their parts would: a norm's output and a gated product are computed again in the backward. And
they fold the adds around a residual stream into kernels and products that run anyway. They serve eager training on
plain tensors; each returns None for a call that it cannot serve, and the caller then uses the public ops.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tilewright._ops import gated, rms_norm
from tilewright._ops.matmul.product import product
from tilewright._runtime.layout import fresh_like, product_dtype, unit_stride
from tilewright._runtime.primitive import backward_once, runs_directly
from tilewright._runtime.registry import Route

Projection = tuple[Tensor, Tensor | None]  # a linear layer's weight and bias


def norm_and_project(
    x: Tensor, residual: Tensor | None, weight: Tensor, eps: float, offset: float, projections: Sequence[Projection]
) -> tuple[Tensor, ...] | None:
    """(stream, normed, *projected), where stream is `x + residual` and each projection is taken of its norm."""
    parameters = _ready(x, projections, x, residual, weight)
    stream_dtype = x.dtype if residual is None else residual.dtype
    # The backward starts from the stored sum, which float16 may have overflowed.
    if parameters is None or (residual is not None and (stream_dtype == torch.float16 or residual.shape != x.shape)):
        return None
    op = rms_norm.RMS_NORM if residual is None else rms_norm.ADD_RMS_NORM
    constants = rms_norm.check_arguments(op.name, x, weight, eps, offset)
    route = op.choose(x, residual, weight)
    return None if route.fallback else _NormAndProject.apply(route, constants, x, residual, weight, *parameters)


def gate_and_project(
    activation: int, gate: Tensor, up: Tensor | None, projection: Projection, residual: Tensor | None
) -> Tensor | None:
    """`residual + linear(activation(gate) * up)`. Without `up`, `gate` is [gate | up]."""
    parameters = _ready(gate, [projection], gate, up, residual)
    if parameters is None or parameters[0].dtype != gate.dtype or not gate.is_contiguous():
        return None
    if up is not None and (up.shape != gate.shape or up.dtype != gate.dtype or not up.is_contiguous()):
        return None
    route = gated.ACTIVATIONS[activation].choose(gate, up)
    return None if route.fallback else _GateAndProject.apply(route, activation, gate, up, residual, *parameters)


def _ready(x: Tensor, projections: Sequence[Projection], *others: Tensor | None) -> list[Any] | None:
    """The weights and biases in the products' dtype, if a block is of use for this call."""
    parameters = [tensor for projection in projections for tensor in projection]
    tensors = [tensor for tensor in (*others, *parameters) if tensor is not None]
    if not (torch.is_grad_enabled() and runs_directly(tensors) and any(tensor.requires_grad for tensor in tensors)):
        return None
    if not x.numel() or x.dtype == torch.float64 or any(tensor.device != x.device for tensor in tensors):
        return None
    dtype = product_dtype(x)
    if dtype == x.dtype and not torch.is_autocast_enabled(x.device.type):
        return parameters if all(tensor is None or tensor.dtype == dtype for tensor in parameters) else None
    return [tensor if tensor is None else tensor.to(dtype) for tensor in parameters]


def _rows(tensor: Tensor) -> Tensor:
    return tensor.reshape(-1, tensor.shape[-1])


def _project(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    result = x.new_empty((*x.shape[:-1], weight.shape[0]))
    product(_rows(x), weight.T, _rows(result), bias=bias)
    return result


def _parameter_gradients(dy: Tensor, x: Tensor | None, weight: Tensor, wanted: Sequence[bool]) -> list[Tensor | None]:
    dweight = None
    if wanted[0] and x is not None:
        dweight = weight.new_empty(weight.shape)
        product(dy.T, _rows(x), dweight)
    return [dweight, dy.sum(0) if wanted[1] else None]


class _NormAndProject(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, route: Route, constants: Any, x: Tensor, residual: Any, weight: Tensor, *linear: Any) -> Any:
        if residual is None:
            normed, stream = rms_norm.forward(route, x, weight, *constants), x
        else:
            normed, stream = rms_norm.add_forward(route, x, residual, weight, *constants)
        ctx.route, ctx.constants, ctx.adds = route, constants, residual is not None
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(stream, weight, *linear[::2])
        rounded = normed.to(linear[0].dtype)
        return stream, normed, *(_project(rounded, *linear[i : i + 2]) for i in range(0, len(linear), 2))

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> Any:
        return backward_once(ctx.route.op.name, _norm_and_project_backward, ctx, grads)


def _norm_and_project_backward(ctx: Any, saved: tuple[Tensor, ...], dstream: Any, dnormed: Any, *dys: Any) -> Any:
    stream, weight, *matrices = saved
    wanted, dtype = ctx.needs_input_grad, matrices[0].dtype
    dys = tuple(dy if dy is None else _rows(dy) for dy in dys)
    if dnormed is None and all(dy is None for dy in dys):
        return None, None, dstream, dstream if ctx.adds else None, *[None] * (len(wanted) - 4)

    total, started = stream.new_empty(stream.shape, dtype=dtype), dnormed is not None
    if started:
        total.copy_(dnormed)
    for dy, matrix in zip(dys, matrices, strict=True):
        if dy is not None:
            product(dy, matrix, _rows(total), accumulate=started)
            started = True

    # The norm's backward has the row at hand, so it also writes the output that the weights' gradients need.
    total = total if stream.dtype == torch.float32 else total.to(stream.dtype)
    normed = torch.empty_like(total) if any(wanted[5::2]) else None
    dx, dweight = fresh_like(stream), fresh_like(weight) if wanted[4] else None
    inputs = (total, dstream if dstream is None else unit_stride(dstream), unit_stride(stream), None, weight)
    ctx.route.kernels.rms_norm_backward(*inputs, dx, normed, dweight, *ctx.constants)

    dlinear: list[Tensor | None] = []
    normed = normed if normed is None else normed.to(dtype)
    for i, (dy, matrix) in enumerate(zip(dys, matrices, strict=True)):
        dlinear += [None, None] if dy is None else _parameter_gradients(dy, normed, matrix, wanted[5 + 2 * i :])
    return None, None, dx, dx if ctx.adds else None, dweight, *dlinear


class _GateAndProject(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, route: Route, activation: int, gate: Tensor, up: Any, residual: Any, *linear: Any) -> Tensor:
        weight, bias = linear
        ctx.route, ctx.activation = route, activation
        ctx.save_for_backward(gate, up, weight)
        hidden = gated.forward(route, gate, up, activation)
        if residual is None or bias is not None or residual.dtype != hidden.dtype:
            projected = _project(hidden, weight, bias)
            return projected if residual is None else residual + projected
        result = residual.clone(memory_format=torch.contiguous_format)
        product(_rows(hidden), weight.T, _rows(result), accumulate=True)
        return result

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> Any:
        return backward_once(ctx.route.op.name, _gate_and_project_backward, ctx, (dy,))


def _gate_and_project_backward(ctx: Any, saved: tuple[Any, ...], dy: Tensor) -> Any:
    gate, up, weight = saved
    wanted, rows = ctx.needs_input_grad, _rows(dy).to(weight.dtype)
    dhidden = gate.new_empty((*gate.shape[:-1], weight.shape[1]))
    product(rows, weight, _rows(dhidden))
    dgate, dup = torch.empty_like(gate), None if up is None else torch.empty_like(up)
    hidden = dhidden if wanted[5] else None  # written over its own gradient
    ctx.route.kernels.gated_backward(dhidden, gate, up, dgate, dup, hidden, ctx.activation)
    return None, None, dgate, dup, dy if wanted[4] else None, *_parameter_gradients(rows, hidden, weight, wanted[5:])
