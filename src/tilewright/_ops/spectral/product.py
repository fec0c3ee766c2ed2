"""The product of two spectra."""

from typing import Any

import torch
from torch import Tensor

from tilewright._ops.spectral import reference
from tilewright._ops.spectral.signals import PACKAGE, broadcast, from_pairs, real_view, repeated_rows, to_pairs
from tilewright._runtime.primitive import NO_KERNELS, primitive
from tilewright._runtime.registry import Op

SPECTRAL_FILTER = Op("spectral_filter", PACKAGE, reference.spectral_filter)


@SPECTRAL_FILTER.public
def spectral_filter(xf: Tensor, hf: Tensor) -> Tensor:
    """`xf * hf`, broadcast: a spectrum times a filter's response. Either may be real; 16-bit input is widened."""
    op = "spectral_filter"
    parts = real_view(op, "xf", xf, None, 0), real_view(op, "hf", hf, xf, 0)
    shape = broadcast(op, "xf and hf", xf.shape, hf.shape)
    in_pairs = xf.is_complex() and hf.is_complex() and xf.ndim > 0 and hf.ndim > 0 and xf.shape[-1] == hf.shape[-1]
    if not xf.is_complex() and not hf.is_complex():
        unsupported = "neither argument is complex"
    else:
        unsupported = "" if shape else "both arguments are scalars"
    route = SPECTRAL_FILTER.choose(*parts, unsupported=unsupported)
    if route.fallback:
        return route.fallback(xf, hf)
    xf, hf = xf.to(torch.complex64), hf.to(torch.complex64)
    if not in_pairs:
        xf, hf = (z.expand(*z.shape[:-1], shape[-1]) for z in (xf, hf))
    return from_pairs(multiply(route, to_pairs(xf), to_pairs(hf), False))


@primitive("spectral_multiply(Tensor a, Tensor b, bool conjugate) -> Tensor")
def multiply(kernels: Any, a: Tensor, b: Tensor, conjugate: bool) -> Tensor:
    """`a` times `b` or its conjugate, as float32 pairs, with the leading axes broadcast."""
    result = a.new_empty(broadcast("spectral_filter", "xf and hf", a.shape, b.shape))
    if kernels is not NO_KERNELS and result.numel():
        (a, a_repeats), (b, b_repeats) = (repeated_rows(factor, result.shape[:-1]) for factor in (a, b))
        kernels.spectral_multiply(a, b, result, a_repeats, b_repeats, conjugate)
    return result


def _save(ctx: Any, arguments: tuple[Any, ...], result: Tensor) -> tuple[Any, ...]:
    a, b, ctx.conjugate = arguments
    ctx.shapes = a.shape, b.shape
    return a if b.requires_grad else None, b if a.requires_grad else None


def _backward(ctx: Any, saved: tuple[Any, ...], grad: Tensor) -> tuple[Any, ...]:
    a, b = saved
    da = db = None
    if b is not None:
        da = multiply(ctx.route, grad, b, not ctx.conjugate).sum_to_size(ctx.shapes[0])
    if a is not None:
        db = multiply(ctx.route, *((a, grad) if ctx.conjugate else (grad, a)), True).sum_to_size(ctx.shapes[1])
    return da, db


multiply.differentiate(_save, _backward, twice=True)
