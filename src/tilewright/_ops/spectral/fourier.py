"""`torch.fft`'s four transforms, after one pass of ours that widens, pads and scales wherever that is needed."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tilewright._ops.spectral import reference
from tilewright._ops.spectral.frames import fit
from tilewright._ops.spectral.signals import NORMS, PACKAGE, count, from_pairs, real_view, traced
from tilewright._ops.spectral.transform import transform
from tilewright._runtime import checks
from tilewright._runtime.registry import Op, Route


def _op(name: str, plain: Callable[..., Tensor]) -> Op:
    return Op(name, PACKAGE, plain, vendor=plain, vendor_part="FFT")


FFT, IFFT = _op("fft", reference.fft), _op("ifft", reference.ifft)
RFFT, IRFFT = _op("rfft", reference.rfft), _op("irfft", reference.irfft)


@FFT.public
def fft(input: Tensor, n: int | None = None, dim: int = -1, norm: str | None = None) -> Tensor:
    """`torch.fft.fft`, for 16-bit input of any length too, which gives complex64."""
    return _transform(FFT, "fft", input, n, dim, norm)


@IFFT.public
def ifft(input: Tensor, n: int | None = None, dim: int = -1, norm: str | None = None) -> Tensor:
    """`torch.fft.ifft`, for 16-bit input of any length too, which gives complex64."""
    return _transform(IFFT, "ifft", input, n, dim, norm)


@RFFT.public
def rfft(input: Tensor, n: int | None = None, dim: int = -1, norm: str | None = None) -> Tensor:
    """`torch.fft.rfft`, for 16-bit input of any length too, which gives complex64."""
    checks.floating("rfft", "input", input)
    return _transform(RFFT, "rfft", input, n, dim, norm)


@IRFFT.public
def irfft(input: Tensor, n: int | None = None, dim: int = -1, norm: str | None = None) -> Tensor:
    """`torch.fft.irfft`. The imaginary parts of the DC and Nyquist terms are ignored on every device."""
    return _transform(IRFFT, "irfft", input, n, dim, norm)


def _transform(op: Op, name: str, x: Tensor, n: Any, dim: int, norm: str | None) -> Tensor:
    parts = real_view(name, "input", x)
    dim = checks.axis(name, "dim", dim, x.ndim)
    checks.one_of(name, "norm", norm, NORMS)
    length, inverse = x.shape[dim], name in ("ifft", "irfft")
    n = count(name, "n", (2 * (length - 1) if name == "irfft" else length) if n is None else n)
    needs_a_pass = parts.dtype in (torch.float16, torch.bfloat16) or n > length or name == "irfft"
    why = "the axis is not the last" if dim != x.ndim - 1 else "" if needs_a_pass else "the input needs no preparation"
    route = op.choose(parts, unsupported=traced(), prefer_vendor=why)
    if route.fallback:
        return route.fallback(x, n, dim, norm)

    scale = reference.norm_factor(n, norm, inverse)
    if name == "irfft":
        parts = parts if x.is_complex() else torch.stack((x, torch.zeros_like(x)), -1)
        return hermitian_inverse(route, parts.movedim(dim, -2), n, scale).movedim(-1, dim)
    if x.is_complex():
        signal = from_pairs(fit(route, parts.movedim(dim, -2).flatten(-2), 2 * n, scale))
    else:
        signal = fit(route, x.movedim(dim, -1), n, scale)
    return transform(op.name, name, signal, n).movedim(-1, dim)


def hermitian_inverse(route: Route, parts: Tensor, n: int, scale: float) -> Tensor:
    """`scale` times the unnormalised irfft of (..., terms, 2) parts."""
    pairs = fit(route, parts.flatten(-2), n // 2 * 2 + 2, scale)
    pairs[..., 1::n].zero_()  # the imaginary parts of DC and, for an even n, of Nyquist: cuFFT would use them
    return transform(route.op.name, "irfft", from_pairs(pairs), n)
