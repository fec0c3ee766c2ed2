"""The discrete cosine transforms.

Types 2 and 3 are a real FFT of the same length between a reordering and a rotation (Makhoul's method). Type 4 is the
odd terms of a type 2 of twice the length, and type 1 the FFT of the mirrored signal.
"""

import math
from typing import Any

import torch
from torch import Tensor

from tilewright._ops.spectral import reference
from tilewright._ops.spectral.frames import fit
from tilewright._ops.spectral.signals import NORMS, PACKAGE, from_pairs, matrix, to_pairs, traced
from tilewright._ops.spectral.transform import transform
from tilewright._runtime import checks
from tilewright._runtime.layout import fresh_like
from tilewright._runtime.primitive import NO_KERNELS, primitive
from tilewright._runtime.registry import Op, Route

DCT = Op("dct", PACKAGE, reference.dct, vendor_part="FFT")
IDCT = Op("idct", PACKAGE, reference.idct, vendor_part="FFT")


@DCT.public
def dct(x: Tensor, type: int = 2, dim: int = -1, norm: str | None = None) -> Tensor:
    """`scipy.fft.dct` of type 1, 2, 3 or 4 along `dim`, in `x`'s dtype."""
    _check("dct", x, type, dim, norm)
    route = DCT.choose(x, unsupported=traced())
    if route.fallback:
        return route.fallback(x, type, dim, norm)
    return _transform(route, x.movedim(dim, -1), type, norm).movedim(-1, dim)


@IDCT.public
def idct(x: Tensor, type: int = 2, dim: int = -1, norm: str | None = None) -> Tensor:
    """The inverse of `dct` with the same arguments, as `scipy.fft.idct`."""
    _check("idct", x, type, dim, norm)
    route = IDCT.choose(x, unsupported=traced())
    if route.fallback:
        return route.fallback(x, type, dim, norm)
    return _transform(route, x.movedim(dim, -1), *reference.inverse_cosine(type, norm)).movedim(-1, dim)


def _check(op: str, x: Tensor, kind: int, dim: int, norm: str | None) -> None:
    checks.floating(op, "x", x, None, 1)
    checks.one_of(op, "type", checks.integer(op, "type", kind), (1, 2, 3, 4))
    checks.one_of(op, "norm", norm, NORMS)
    shortest = 2 if kind == 1 else 1
    if x.shape[checks.axis(op, "dim", dim, x.ndim)] < shortest:
        raise ValueError(f"{op}: x must have at least {shortest} points along dim {dim}; got shape {tuple(x.shape)}")


def _transform(route: Route, x: Tensor, kind: int, norm: str | None) -> Tensor:
    n = x.shape[-1]
    period = 2 * (n - 1 if kind == 1 else n)
    scale = reference.norm_factor(period, norm, False)
    if kind == 1:
        if norm != "ortho":
            return _mirrored_fft(route, x, period, scale).to(x.dtype)
        ends = reference.end_weights(x, math.sqrt(2.0), math.sqrt(2.0))
        return (_mirrored_fft(route, x * ends, period, scale) / ends).to(x.dtype)
    if kind == 4:
        return (
            cosines(route, fit(route, x, period), route.op.name, False, 2 * scale, 2 * scale)[..., 1::2]
            .to(x.dtype)
            .contiguous()
        )
    first = math.sqrt(2.0) if norm == "ortho" else 2.0 if kind == 2 else 1.0
    return cosines(route, x, route.op.name, kind == 3, first * scale, 2 * scale)


def _mirrored_fft(route: Route, x: Tensor, period: int, scale: float) -> Tensor:
    spectrum = transform(route.op.name, "rfft", fit(route, x, period, scale, reflect=True), period)
    return spectrum.real.contiguous()


@primitive("spectral_cosines(Tensor x, str op, bool transposed, Scalar first, Scalar rest) -> Tensor")
def cosines(kernels: Any, x: Tensor, op: str, transposed: bool, first: float, rest: float) -> Tensor:
    """The matrix `cos(π k (2n + 1) / 2N)` with row 0 times `first` and the others times `rest`, or its transpose."""
    y = fresh_like(x)
    if kernels is NO_KERNELS or not x.numel():
        return y
    x, n = matrix(x), x.shape[-1]
    if transposed:
        pairs = x.new_empty((len(x), n // 2 * 2 + 2), dtype=torch.float32)
        kernels.dct_to_spectrum(x, pairs, first, rest / 2)
        kernels.dct_unfold(transform(op, "irfft", from_pairs(pairs), n).contiguous(), y)
    else:
        folded = x.new_empty(x.shape, dtype=torch.float32)
        kernels.dct_fold(x, folded)
        kernels.dct_from_spectrum(to_pairs(transform(op, "rfft", folded, n).contiguous()), y, first, rest)
    return y


def _save(ctx: Any, arguments: tuple[Any, ...], y: Tensor) -> tuple[Any, ...]:
    _, _, ctx.transposed, *ctx.scales = arguments
    return ()


def _backward(ctx: Any, saved: tuple[Any, ...], grad: Tensor) -> tuple[Any, ...]:
    return (cosines(ctx.route, grad, ctx.route.op.name, not ctx.transposed, *ctx.scales),)


cosines.differentiate(_save, _backward, twice=True)
