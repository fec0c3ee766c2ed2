"""RMSNorm and LayerNorm for serving: into the caller's tensors, in place or in float8, with no derivative."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import increment_version

from tilewright._kernels.formats import float8
from tilewright._ops.norm_into import reference
from tilewright._runtime import checks
from tilewright._runtime.layout import fresh_like, unit_stride, writable_in_one_pass
from tilewright._runtime.primitive import primitive, runs_directly
from tilewright._runtime.registry import Op

NORM_INTO = Op("norm_into", __name__, reference.norm_into)
NORM_INTO.internal = True


@NORM_INTO.public
def norm_into(
    x: Tensor,
    out: Tensor,
    weight: Tensor | None,
    eps: float | None,
    *,
    residual: Tensor | None = None,
    bias: Tensor | None = None,
    scale: float | Tensor = 1.0,
    weight_offset: float = 0.0,
    centered: bool = False,
) -> None:
    """Adds `x` to `residual`, and writes the norm of their unrounded sum, divided by `scale`, to `out`.

    x, out, residual: (..., H). `out` is float8 or has `x`'s dtype, and may be `x`. `centered` makes it LayerNorm.
    """
    op = "norm_into"
    checks.floating(op, "x", x, None, 1)
    shape = x.shape
    if out is not x or not x.is_contiguous():
        float8.check_target(op, "out", out, x)
        checks.shape(op, "out", out, shape)
    if residual is not None:
        checks.shaped(op, "residual", residual, x, shape)
        float8.check_target(op, "residual", residual, residual)
    for name, parameter in (("weight", weight), ("bias", bias)):
        if parameter is not None:
            checks.shaped(op, name, parameter, x, shape[-1:])
    if eps is None:
        eps = torch.finfo(torch.promote_types(x.dtype, torch.float32)).eps
    eps, offset = checks.number(op, "eps", eps, 0.0), checks.number(op, "weight_offset", weight_offset)
    if isinstance(scale, Tensor):
        checks.floating(op, "scale", scale, x)
        if scale.numel() != 1:
            raise ValueError(f"{op}: scale must have one element; got shape {tuple(scale.shape)}")
        held, factor = scale, 1.0
    else:
        held, factor = None, 1 / checks.positive(op, "scale", scale)

    route = NORM_INTO.choose(x, residual, weight, bias)
    if route.fallback:
        options = {"scale": scale, "weight_offset": offset, "centered": centered}
        return route.fallback(x, out, weight, eps, residual=residual, bias=bias, **options)
    operands = x, residual, weight, bias, held, factor, eps, offset, bool(centered)
    written = [out] if residual is None else [out, residual]
    read = [tensor for tensor in (None if x is out else x, weight, bias, held) if tensor is not None]
    if runs_directly(written + read) and writable_in_one_pass(written, read):
        increment_version(written)
        return _run(route.kernels, out, residual, *operands)
    normed, total = forward(route, *operands, out.dtype)
    if residual is not None:
        residual.copy_(total)
    out.copy_(normed)


def _run(
    kernels: Any,
    out: Tensor,
    total: Tensor | None,
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    scale: Tensor | None,
    *scalars: Any,
) -> None:
    residual = residual if residual is None else unit_stride(residual)
    scale = scale if scale is None else scale.float()
    kernels.norm_into(unit_stride(x), residual, weight, bias, scale, float8.for_kernels(out), total, *scalars)


@primitive(
    "norm_into(Tensor x, Tensor? residual, Tensor? weight, Tensor? bias, Tensor? scale, float factor, float eps,"
    " float offset, bool centered, ScalarType dtype) -> (Tensor, Tensor?)"
)
def forward(kernels: Any, x: Tensor, residual: Tensor | None, *others: Any) -> tuple[Tensor, Tensor | None]:
    """Into new tensors, for `torch.compile` and for targets that the kernels cannot write."""
    out, total = x.new_empty(x.shape, dtype=others[-1]), None if residual is None else fresh_like(residual)
    _run(kernels, out, total, x, residual, *others[:-1])
    return out, total
