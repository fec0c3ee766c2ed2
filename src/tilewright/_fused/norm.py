"""A residual add, an RMSNorm and the projections after it."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tilewright._fused.products import Projection, as_matrix, fits, parameter_gradients, project, ready
from tilewright._kernels.product import Epilogue, product
from tilewright._ops import rms_norm
from tilewright._runtime import boundary
from tilewright._runtime.layout import fresh_like, unit_stride
from tilewright._runtime.primitive import backward_once
from tilewright._runtime.registry import Route


def norm_and_project(
    x: Tensor, residual: Tensor | None, weight: Tensor, eps: float, offset: float, projections: Sequence[Projection]
) -> tuple[Tensor, ...] | None:
    """(stream, normed, *projected), where stream is `x + residual` and each projection is taken of its norm."""
    parameters = ready("rms_norm", x, projections, x, residual, weight)
    if parameters is None or not all(fits(projection, x.shape[-1]) for projection in projections):
        return None
    if not (norm := choose_norm(x, residual, weight, eps, offset)):
        return None
    return _NormAndProject.apply(*norm, x, residual, weight, *parameters)


def choose_norm(
    x: Tensor, residual: Tensor | None, weight: Tensor, eps: float, offset: float
) -> tuple[Route, Any] | None:
    """The norm's route and constants, if a block can use its kernels."""
    # The backward starts from the stored sum, which float16 may have overflowed.
    if residual is not None and (residual.dtype == torch.float16 or residual.shape != x.shape):
        return None
    op = rms_norm.RMS_NORM if residual is None else rms_norm.ADD_RMS_NORM
    constants = rms_norm.check_arguments(op.name, x, weight, eps, offset)
    route = op.choose(x, residual, weight)
    return None if route.fallback else (route, constants)


class _NormAndProject(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, route: Route, constants: Any, x: Tensor, residual: Any, weight: Tensor, *linear: Any) -> Any:
        if residual is None:
            normed, stream = rms_norm.forward(route, x, weight, *constants), x
        else:
            normed, stream = rms_norm.add_forward(route, x, residual, weight, *constants)
        ctx.route, ctx.constants, ctx.adds = route, constants, residual is not None
        ctx.set_materialize_grads(False)
        op, rounded = route.op.name, normed.to(linear[0].dtype)
        results = stream, normed, *(project(op, rounded, *linear[i : i + 2]) for i in range(0, len(linear), 2))
        boundary.save(ctx, (stream, weight, *linear[::2]), results)
        return results

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> Any:
        return backward_once(ctx.route.op.name, _norm_and_project_backward, ctx, grads)


def _norm_and_project_backward(ctx: Any, saved: tuple[Tensor, ...], dstream: Any, dnormed: Any, *dys: Any) -> Any:
    wanted = ctx.needs_input_grad
    if dnormed is None and all(dy is None for dy in dys):
        return None, None, dstream, dstream if ctx.adds else None, *[None] * (len(wanted) - 4)
    dx, *dparameters = norm_gradients(ctx.route, ctx.constants, saved, wanted[4:], dstream, dnormed, dys)
    return None, None, dx, dx if ctx.adds else None, *dparameters


def norm_gradients(
    route: Route,
    constants: Any,
    saved: Sequence[Tensor],
    wanted: Sequence[bool],
    dstream: Tensor | None,
    dnormed: Tensor | None,
    dys: Sequence[Tensor | None],
) -> tuple[Tensor | None, ...]:
    """The stream's gradient, then the `wanted` ones of the norm's weight and each projection's weight and bias.

    `saved` is the stream, the norm's weight and the projections' weights.
    """
    stream, weight, *matrices = saved
    op, dtype = route.op.name, matrices[0].dtype
    dys = tuple(dy if dy is None else as_matrix(dy) for dy in dys)
    total, started = stream.new_empty(stream.shape, dtype=dtype), dnormed is not None
    if dnormed is not None:
        total.copy_(dnormed)
    for dy, matrix in zip(dys, matrices, strict=True):
        if dy is not None:
            product(op, dy, matrix, as_matrix(total), Epilogue(accumulate=started))
            started = True

    # The norm's backward has the row at hand, so it also writes the output that the weights' gradients need.
    total = total if stream.dtype == torch.float32 else total.to(stream.dtype)
    normed = torch.empty_like(total) if any(wanted[1::2]) else None
    dx, dweight = fresh_like(stream), fresh_like(weight) if wanted[0] else None
    inputs = (total, dstream if dstream is None else unit_stride(dstream), unit_stride(stream), None, weight)
    route.kernels.rms_norm_backward(*inputs, dx, normed, dweight, *constants)

    dlinear: list[Tensor | None] = []
    normed = normed if normed is None else normed.to(dtype)
    for i, (dy, matrix) in enumerate(zip(dys, matrices, strict=True)):
        dlinear += [None, None] if dy is None else parameter_gradients(op, dy, normed, matrix, wanted[1 + 2 * i :])
    return dx, dweight, *dlinear
