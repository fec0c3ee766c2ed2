"""RMSNorm, alone and fused with a residual add."""

from typing import Any

import torch
from torch import Tensor

from tilewright._ops.rms_norm import reference
from tilewright._runtime import checks
from tilewright._runtime.layout import fresh_like, unit_stride
from tilewright._runtime.primitive import primitive
from tilewright._runtime.registry import Op
from tilewright._runtime.sharding import row_wise

RMS_NORM = Op("rms_norm", __name__, reference.rms_norm, sharded=row_wise("rms_norm"), replays=True)
ADD_RMS_NORM = Op(
    "add_rms_norm", __name__, reference.add_rms_norm, sharded=row_wise("add_rms_norm", inputs=2), replays=True
)


@RMS_NORM.public
def rms_norm(
    x: Tensor,
    weight: Tensor | None = None,
    eps: float | None = 1e-6,
    *,
    weight_offset: float = 0.0,
    out: Tensor | None = None,
) -> Tensor:
    """`x / sqrt(mean(x²) + eps) * (weight_offset + weight)` over the last axis, in `x`'s dtype.

    x: (..., H). weight: (H,), or None for no scaling. Gemma is `weight_offset=1`. `eps=None` is
    `torch.nn.RMSNorm`'s default. `out` may be `x`.
    """
    eps, weight_offset = check_arguments("rms_norm", x, weight, eps, weight_offset)
    if out is not None:
        checks.out("rms_norm", out, x, weight)
    route = RMS_NORM.choose(x, weight)
    if route.fallback:
        y = route.fallback(x, weight, eps, weight_offset=weight_offset)
        return y if out is None else out.copy_(y)
    if out is None:
        return forward(route, x, weight, eps, weight_offset)
    return forward.into(out, route, x, weight, eps, weight_offset)


@ADD_RMS_NORM.public
def add_rms_norm(
    x: Tensor, residual: Tensor, weight: Tensor | None = None, eps: float | None = 1e-6, *, weight_offset: float = 0.0
) -> tuple[Tensor, Tensor]:
    """`(rms_norm(x + residual), x + residual)` in one pass; the norm sees the unrounded float32 sum.

    x, residual: (..., H). The first result has `x`'s dtype and the second `residual`'s.
    """
    eps, weight_offset = check_arguments("add_rms_norm", x, weight, eps, weight_offset)
    checks.shaped("add_rms_norm", "residual", residual, x, x.shape)
    route = ADD_RMS_NORM.choose(x, residual, weight)
    if route.fallback:
        return route.fallback(x, residual, weight, eps, weight_offset=weight_offset)
    return add_forward(route, x, residual, weight, eps, weight_offset)


def check_arguments(op: str, x: Tensor, weight: Tensor | None, eps: Any, offset: Any) -> tuple[float, float]:
    checks.floating(op, "x", x, None, 1)
    if weight is not None:
        checks.shaped(op, "weight", weight, x, (x.shape[-1],))
    if eps is None:
        eps = torch.finfo(torch.promote_types(x.dtype, torch.float32)).eps
    return checks.number(op, "eps", eps, 0.0), checks.number(op, "weight_offset", offset)


@primitive("rms_norm(Tensor x, Tensor? weight, float eps, float offset) -> Tensor", replays=True)
def forward(
    kernels: Any, x: Tensor, weight: Tensor | None, eps: float, offset: float, out: Tensor | None = None
) -> Tensor:
    y = fresh_like(x) if out is None else out
    kernels.rms_norm_forward(unit_stride(x), None, weight, y, None, eps, offset)
    return y


@primitive(
    "add_rms_norm(Tensor x, Tensor residual, Tensor? weight, float eps, float offset) -> (Tensor, Tensor)", replays=True
)
def add_forward(
    kernels: Any, x: Tensor, residual: Tensor, weight: Tensor | None, eps: float, offset: float
) -> tuple[Tensor, Tensor]:
    y, total = fresh_like(x), fresh_like(residual)
    kernels.rms_norm_forward(unit_stride(x), unit_stride(residual), weight, y, total, eps, offset)
    return y, total


@primitive(
    "rms_norm_backward(Tensor dy, Tensor? dtotal, Tensor x, Tensor? residual, Tensor? weight, float eps, float offset,"
    " bool want_dweight) -> (Tensor, Tensor?)",
    replays=True,
)
def backward(
    kernels: Any,
    dy: Tensor,
    dtotal: Tensor | None,
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor | None,
    eps: float,
    offset: float,
    want_dweight: bool,
) -> tuple[Tensor, Tensor | None]:
    """The gradients of `x + residual`, with `dtotal` added, and of the weight.

    `dtotal`, `residual` and the first result have `x`'s dtype. The row's norm is computed again: the row is loaded
    anyway, and the forward then has nothing more to store.
    """
    dx = fresh_like(x)
    dweight = fresh_like(weight) if want_dweight and weight is not None else None
    dtotal = dtotal if dtotal is None else unit_stride(dtotal)
    residual = residual if residual is None else unit_stride(residual)
    kernels.rms_norm_backward(unit_stride(dy), dtotal, unit_stride(x), residual, weight, dx, None, dweight, eps, offset)
    return dx, dweight


def _save(ctx: Any, arguments: tuple[Any, ...], y: Tensor) -> tuple[Any, ...]:
    x, weight, ctx.eps, ctx.offset = arguments
    return x, weight


def _backward(ctx: Any, saved: tuple[Any, ...], dy: Tensor) -> tuple[Any, ...]:
    x, weight = saved
    _, want_dweight, *_ = ctx.needs_input_grad
    return backward(ctx.route, dy, None, x, None, weight, ctx.eps, ctx.offset, want_dweight)


def _save_add(ctx: Any, arguments: tuple[Any, ...], results: tuple[Tensor, Tensor]) -> tuple[Any, ...]:
    x, residual, weight, ctx.eps, ctx.offset = arguments
    _y, total = results
    # The stored sum will do unless it may have overflowed float16, or is coarser than x.
    if residual.dtype == torch.float32 or residual.dtype == x.dtype == torch.bfloat16:
        return total, None, weight
    return x, residual, weight


def _backward_add(ctx: Any, saved: tuple[Any, ...], dy: Tensor | None, dtotal: Tensor | None) -> tuple[Any, ...]:
    if dy is None:
        return dtotal, dtotal
    x, residual, weight = saved
    if residual is not None and residual.dtype != x.dtype:
        x, residual, dtotal = x.float(), residual.float(), dtotal if dtotal is None else dtotal.float()
    _, _, want_dweight, *_ = ctx.needs_input_grad
    dx, dweight = backward(ctx.route, dy, dtotal, x, residual, weight, ctx.eps, ctx.offset, want_dweight)
    return dx, dx, dweight  # autograd casts each to its input's dtype


forward.differentiate(_save, _backward)
add_forward.differentiate(_save_add, _backward_add)
