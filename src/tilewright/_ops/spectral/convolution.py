"""Linear convolution by the cheapest of three methods.

A short filter is applied directly. A longer one goes through our own FFT, which keeps a block of the signal on the
chip from the load to the store. Only a filter too long for that takes the vendor's FFT, with our passes around it.
"""

import functools
import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tilewright._ops.spectral import reference
from tilewright._ops.spectral.signals import PACKAGE, broadcast, from_pairs, matrix, repeated_rows, to_pairs
from tilewright._ops.spectral.transform import transform
from tilewright._runtime import checks
from tilewright._runtime.layout import ceil_div
from tilewright._runtime.primitive import NO_KERNELS, primitive
from tilewright._runtime.registry import Op, Route

SPECTRAL_CONV = Op("spectral_conv", PACKAGE, reference.spectral_conv, vendor_part="FFT")

_LONGEST_DIRECT = {"cpu": 32, "triton": 4}
_MOST_DIRECT_LAGS = 32
# Our FFT has a power of two of complex points, each of which carries two samples.
_FEWEST_POINTS = 256
_MOST_POINTS = {"cpu": 1 << 16, "triton": 1 << 12}


@SPECTRAL_CONV.public
def spectral_conv(x: Tensor, w: Tensor) -> Tensor:
    """The full linear convolution along the last axis, in `x`'s dtype.

    x: (..., L). w: (..., K). The leading axes broadcast, and the result is (..., L + K - 1).
    """
    op = "spectral_conv"
    for name, tensor in (("x", x), ("w", w)):
        checks.floating(op, name, tensor, x, 1)
        if tensor.shape[-1] == 0:
            raise ValueError(f"{op}: {name} must have at least one sample; got shape {tuple(tensor.shape)}")
    broadcast(op, "the leading axes of x and w", x.shape[:-1], w.shape[:-1])
    route = SPECTRAL_CONV.choose(x, w)
    if route.fallback:
        return route.fallback(x, w)
    signal, taps = (x, w) if w.shape[-1] <= x.shape[-1] else (w, x)
    signal = signal if signal.dtype == x.dtype else signal.float()
    return full(route, signal, taps, route.backend).to(x.dtype)


class OverlapSave(NamedTuple):
    """Block b transforms `2 * points` samples from `origin + b * step` on, and keeps `step` results after `lead`."""

    points: int
    origin: int
    lead: int
    step: int


def _whole_period(samples: int, taps: int, start: int, length: int) -> int:
    """The shortest circular convolution whose wrapped tail misses the wanted results."""
    return max(samples + taps - 1 - start, start + length, samples, taps)


@functools.lru_cache(1024)
def plan_overlap_save(samples: int, taps: int, start: int, length: int, most_points: int) -> OverlapSave | None:
    """The cheapest way through our FFT: one block, or overlap-save. None if the filter is too long."""
    plans = []
    for points in (_FEWEST_POINTS << shift for shift in range((most_points // _FEWEST_POINTS).bit_length())):
        if 2 * points >= _whole_period(samples, taps, start, length):
            plans.append(OverlapSave(points, 0, start, length))
        elif 2 * taps <= 3 * points:
            plans.append(OverlapSave(points, start - taps + 1, taps - 1, 2 * points - taps + 1))
    return min(plans, key=lambda plan: ceil_div(length, plan.step) * plan.points * math.log2(plan.points), default=None)


def fast_length(shortest: int) -> int:
    """The first even number from here on with no prime factor over 5, which every FFT library is quick at."""
    digits = shortest.bit_length()
    odd_parts = (3**threes * 5**fives for threes in range(digits) for fives in range(digits // 2 + 1))
    return min(odd << max(1, (ceil_div(shortest, odd) - 1).bit_length()) for odd in odd_parts)


def _through_whole_spectra(kernels: Any, x: Tensor, w: Tensor, y: Tensor, repeats: int, start: int) -> None:
    period = fast_length(_whole_period(x.shape[1], w.shape[1], start, y.shape[-1]))

    def spectrum(rows: Tensor, scale: float) -> Tensor:
        padded = rows.new_empty((len(rows), 1, period), dtype=torch.float32)
        kernels.spectral_frame(rows, None, padded, period, 0, False, scale)
        return to_pairs(transform("spectral_conv", "rfft", padded[:, 0], period).contiguous())

    product = spectrum(x, 1.0)
    kernels.spectral_multiply(product, spectrum(w, 1 / period), product, 1, repeats, False)
    circular = transform("spectral_conv", "irfft", from_pairs(product), period).contiguous()
    kernels.spectral_overlap_add(circular[:, None], None, None, y, period, start, 1.0)


def _convolve(kernels: Any, x: Tensor, w: Tensor, start: int, length: int, backend: str) -> Tensor:
    """`length` results of the full convolution from `start` on, in `x`'s dtype."""
    batch = broadcast("spectral_conv", "x and w", x.shape[:-1], w.shape[:-1])
    y = x.new_empty((*batch, length))
    if kernels is NO_KERNELS or not y.numel():
        return y
    x, (w, repeats) = matrix(x.expand(*batch, -1)), repeated_rows(w.float(), batch)
    if w.shape[1] <= _LONGEST_DIRECT[backend] or w.shape[1] * length <= 8 * _FEWEST_POINTS:
        kernels.convolve_directly(x, w, y, repeats, start)
    elif blocks := plan_overlap_save(x.shape[1], w.shape[1], start, length, _MOST_POINTS[backend]):
        kernels.convolve_in_blocks(x, w, y, repeats, *blocks)
    else:
        _through_whole_spectra(kernels, x, w, y, repeats, start)
    return y


@primitive("spectral_conv(Tensor x, Tensor w, str backend) -> Tensor")
def full(kernels: Any, x: Tensor, w: Tensor, backend: str) -> Tensor:
    return _convolve(kernels, x, w, 0, x.shape[-1] + w.shape[-1] - 1, backend)


@primitive("spectral_correlate(Tensor dy, Tensor other, str backend) -> Tensor")
def correlate(kernels: Any, dy: Tensor, other: Tensor, backend: str) -> Tensor:
    """`result[..., i] = Σ dy[..., i + j] * other[..., j]`, wherever all of `other` fits. `dy` has the whole batch."""
    taps = other.shape[-1]
    length = dy.shape[-1] - taps + 1
    if kernels is NO_KERNELS or not dy.numel() or not length <= _MOST_DIRECT_LAGS < taps:
        return _convolve(kernels, dy, other.flip(-1), taps - 1, length, backend)
    rows, other = matrix(dy), matrix(other.float().expand(*dy.shape[:-1], -1))
    partials = dy.new_empty((len(rows), ceil_div(taps, 4096), length), dtype=torch.float32)
    kernels.correlate_directly(rows.float(), other, partials)
    return partials.sum(1).view(*dy.shape[:-1], length).to(dy.dtype)


def _gradient(route: Route, dy: Tensor, own: Tensor, other: Tensor) -> Tensor:
    rounds_once = own.shape[:-1] == dy.shape[:-1] and own.dtype == dy.dtype
    result = correlate(route, dy if rounds_once else dy.float(), other, route.backend)
    return result.sum_to_size(own.shape)


def _save(ctx: Any, arguments: tuple[Any, ...], y: Tensor) -> tuple[Any, ...]:
    x, w, _ = arguments
    return x, w


def _backward(ctx: Any, saved: tuple[Any, ...], dy: Tensor) -> tuple[Any, ...]:
    x, w = saved
    return (
        _gradient(ctx.route, dy, x, w) if ctx.needs_input_grad[0] else None,
        _gradient(ctx.route, dy, w, x) if ctx.needs_input_grad[1] else None,
    )


full.differentiate(_save, _backward)
