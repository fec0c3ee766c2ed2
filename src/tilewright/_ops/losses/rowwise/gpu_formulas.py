"""The row losses in Triton; primitives.py explains the three parts.

`summary` gives the loss, its slope along the side value, and up to three numbers for `slopes`.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from tilewright._kernels.gpu.math import LARGEST, exp, inverse_normal, log1p_unit, log_normal
from tilewright._ops.losses.gpu_shared import logistic, nan_unless_finite, relu, weighted


@triton.jit
def _inverse_or_zero(x: tl.tensor) -> tl.tensor:
    """1 / x, and 0 for 0: the slope of a norm at the origin."""
    return tl.where(x == 0.0, 0.0, 1.0 / x)


@triton.jit
def _exps(x: tl.tuple, side: tl.tensor, peak: tl.tensor) -> tuple:
    return (exp(x[0] - peak),)


@triton.jit
def _z_summary(sums: tl.tuple, side: tl.tensor, peak: tl.tensor, picked: tl.tensor, constant: tl.tensor) -> tuple:
    lse = peak + tl.log(sums[0])
    return lse * lse, 0.0, peak, 2.0 * lse / sums[0], 0.0


@triton.jit
def _z_slopes(x: tl.tuple, saved: tl.tuple, is_label: tl.tensor) -> tuple:
    return (exp(x[0] - saved[0]) * saved[1],)


@triton.jit
def _focal_summary(sums: tl.tuple, alpha: tl.tensor, peak: tl.tensor, picked: tl.tensor, gamma: tl.tensor) -> tuple:
    # In the log-odds against the target, nothing cancels and no power of 0 is divided by.
    odds = peak - picked + tl.log(sums[0])
    miss, hit, tail = logistic(odds)
    surprise, focus = relu(odds) + tail, exp(-weighted(gamma, relu(-odds) + tail))
    # The log-odds have a limit for an infinite logit at the target, which would hide the overflow.
    slope = alpha * focus * (gamma * weighted(hit, surprise) + miss) + nan_unless_finite(picked)
    loss = focus * surprise + nan_unless_finite(relu(picked))
    return alpha * loss, loss, peak, slope * _inverse_or_zero(sums[0]), -slope


@triton.jit
def _focal_slopes(x: tl.tuple, saved: tl.tuple, is_label: tl.tensor) -> tuple:
    return (tl.where(is_label, saved[2], exp(x[0] - saved[0]) * saved[1]),)


@triton.jit
def _plain_sum(sums: tl.tuple, side: tl.tensor, peak: tl.tensor, picked: tl.tensor, constant: tl.tensor) -> tuple:
    return sums[0], 0.0, 0.0, 0.0, 0.0


@triton.jit
def _log_ratio(x: tl.tuple) -> tl.tensor:
    """Finite for a p of 0, so that 0 log 0 is 0 while a q that is not finite still shows."""
    return tl.maximum(x[0], -LARGEST) - log_normal(tl.where(x[1] < 1e-12, 1e-12, x[1]))


@triton.jit
def _kl_terms(x: tl.tuple, side: tl.tensor, peak: tl.tensor) -> tuple:
    return (exp(x[0]) * _log_ratio(x),)


@triton.jit
def _kl_slopes(x: tl.tuple, saved: tl.tuple, is_label: tl.tensor) -> tuple:
    p = exp(x[0])
    return p * (_log_ratio(x) + 1.0), tl.where(x[1] < 1e-12, 0.0, -p * inverse_normal(x[1]))


@triton.jit
def _js_logs(p: tl.tensor, q: tl.tensor) -> tuple:
    """log(p / m) for the smaller and the larger. The ratios add up to 2, so the second logarithm is cheap."""
    smaller = tl.minimum(p, q)
    ratio = tl.where(smaller == 0.0, 0.0, 2.0 * smaller / (p + q))
    low = log_normal(tl.where(ratio < 1.2e-38, 1.2e-38, ratio))
    return tl.where(smaller > 0.0, low, tl.where(smaller == 0.0, 0.0, float("nan"))), log1p_unit(1.0 - ratio)


@triton.jit
def _js_terms(x: tl.tuple, side: tl.tensor, peak: tl.tensor) -> tuple:
    # The value is stationary in the ratio, so a rough quotient serves.
    smaller, both = tl.minimum(x[0], x[1]), x[0] + x[1]
    ratio = tl.maximum(2.0 * smaller * inverse_normal(tl.maximum(both, 1.2e-38)), 1.2e-38)
    low, high = log_normal(ratio), log1p_unit(1.0 - ratio)
    return (tl.where(smaller < 0.0, float("nan"), 0.5 * (smaller * (low - high) + both * high)),)


@triton.jit
def _js_slopes(x: tl.tuple, saved: tl.tuple, is_label: tl.tensor) -> tuple:
    low, high = _js_logs(x[0], x[1])
    overflow = nan_unless_finite(x[0] + x[1])
    return 0.5 * tl.where(x[0] <= x[1], low, high) + overflow, 0.5 * tl.where(x[1] <= x[0], low, high) + overflow


@triton.jit
def _cosine_terms(x: tl.tuple, side: tl.tensor, peak: tl.tensor) -> tuple:
    return x[0] * x[1], x[0] * x[0], x[1] * x[1]


@triton.jit
def _cosine_summary(sums: tl.tuple, target: tl.tensor, peak: tl.tensor, picked: tl.tensor, margin: tl.tensor) -> tuple:
    first, second = sums[1] + 1e-12, sums[2] + 1e-12
    inverse = tl.rsqrt(first) * tl.rsqrt(second)
    cosine = sums[0] * inverse
    sign = tl.where(target == 1.0, -1.0, tl.where((target != -1.0) | (cosine < margin), 0.0, 1.0))
    loss = tl.where(sign < 0.0, 1.0 - cosine, weighted(sign, cosine - margin))
    return loss, 0.0, sign * inverse, -sign * cosine / first, -sign * cosine / second


@triton.jit
def _cosine_slopes(x: tl.tuple, saved: tl.tuple, is_label: tl.tensor) -> tuple:
    return saved[0] * x[1] + saved[1] * x[0], saved[0] * x[0] + saved[2] * x[1]


@triton.jit
def _contrastive_terms(x: tl.tuple, side: tl.tensor, peak: tl.tensor) -> tuple:
    return ((x[0] - x[1]) * (x[0] - x[1]),)


@triton.jit
def _contrastive_summary(
    sums: tl.tuple, alike: tl.tensor, peak: tl.tensor, picked: tl.tensor, margin: tl.tensor
) -> tuple:
    square, distance, unlike = sums[0], tl.sqrt_rn(sums[0]), 1.0 - alike
    gap = relu(margin - distance)
    slope = 2.0 * (alike - unlike * gap * _inverse_or_zero(distance))
    return alike * square + unlike * gap * gap, square - gap * gap, slope, 0.0, 0.0


@triton.jit
def _contrastive_slopes(x: tl.tuple, saved: tl.tuple, is_label: tl.tensor) -> tuple:
    slope = saved[0] * (x[0] - x[1])
    return slope, -slope


@triton.jit
def _triplet_terms(x: tl.tuple, side: tl.tensor, peak: tl.tensor) -> tuple:
    return (x[0] - x[1]) * (x[0] - x[1]), (x[0] - x[2]) * (x[0] - x[2])


@triton.jit
def _triplet_summary(sums: tl.tuple, side: tl.tensor, peak: tl.tensor, picked: tl.tensor, margin: tl.tensor) -> tuple:
    near, far = tl.sqrt_rn(sums[0]), tl.sqrt_rn(sums[1])
    excess = near - far + margin
    active = tl.where(excess < 0.0, 0.0, 1.0)
    return relu(excess), 0.0, active * _inverse_or_zero(near), active * _inverse_or_zero(far), 0.0


@triton.jit
def _triplet_slopes(x: tl.tuple, saved: tl.tuple, is_label: tl.tensor) -> tuple:
    pull, push = saved[0] * (x[0] - x[1]), saved[1] * (x[0] - x[2])
    return pull - push, -pull, push


@triton.jit
def _implicit_terms(x: tl.tuple, side: tl.tensor, peak: tl.tensor) -> tuple:
    return (x[0] * x[0],)


@triton.jit
def _implicit_summary(
    sums: tl.tuple, divergence: tl.tensor, peak: tl.tensor, picked: tl.tensor, constant: tl.tensor
) -> tuple:
    return 0.5 * sums[0] + divergence, 1.0, 0.0, 0.0, 0.0


@triton.jit
def _implicit_slopes(x: tl.tuple, saved: tl.tuple, is_label: tl.tensor) -> tuple:
    return (x[0],)


@triton.jit
def _denoising_terms(x: tl.tuple, sigma: tl.tensor, peak: tl.tensor) -> tuple:
    shift = (x[2] - x[1]) * (1.0 / (sigma * sigma))
    error = x[0] + shift
    return error * error, error * shift


@triton.jit
def _denoising_summary(
    sums: tl.tuple, sigma: tl.tensor, peak: tl.tensor, picked: tl.tensor, constant: tl.tensor
) -> tuple:
    return 0.5 * sums[0], -2.0 * sums[1] / sigma, 1.0 / (sigma * sigma), 0.0, 0.0


@triton.jit
def _denoising_slopes(x: tl.tuple, saved: tl.tuple, is_label: tl.tensor) -> tuple:
    error = x[0] + (x[2] - x[1]) * saved[0]
    return error, -error * saved[0], error * saved[0]


class Formula(NamedTuple):
    terms: Any
    summary: Any
    slopes: Any
    sums: int = 1
    softmax: bool = False


FORMULAS = {
    "Z": Formula(_exps, _z_summary, _z_slopes, softmax=True),
    "Focal": Formula(_exps, _focal_summary, _focal_slopes, softmax=True),
    "KL": Formula(_kl_terms, _plain_sum, _kl_slopes),
    "JS": Formula(_js_terms, _plain_sum, _js_slopes),
    "Cosine": Formula(_cosine_terms, _cosine_summary, _cosine_slopes, sums=3),
    "Contrastive": Formula(_contrastive_terms, _contrastive_summary, _contrastive_slopes),
    "Triplet": Formula(_triplet_terms, _triplet_summary, _triplet_slopes, sums=2),
    "Implicit": Formula(_implicit_terms, _implicit_summary, _implicit_slopes),
    "Denoising": Formula(_denoising_terms, _denoising_summary, _denoising_slopes, sums=2),
}
