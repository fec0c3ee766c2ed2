"""Device functions that the losses share, and the last step of every reduction."""

import triton
import triton.language as tl
from torch import Tensor

from tilewright._runtime.gpu_math import await_earlier_kernels
from tilewright._runtime.launch import launcher
from tilewright._runtime.targets import target_of

MEAN, SUM, NONE = range(3)  # in the order of checks.REDUCTIONS

LARGEST = tl.constexpr(3.4028234663852886e38)
LOG_2 = tl.constexpr(0.6931471805599453)


@triton.jit
def exp(x: tl.tensor) -> tl.tensor:
    """Unlike `tl.exp`, it spends nothing on subnormal results."""
    return tl.exp2(x * 1.4426950408889634)


@triton.jit
def inverse_normal(x: tl.tensor) -> tl.tensor:
    """1 / x within 4 ulp for a positive normal x. A division spends most of its instructions on other inputs."""
    root = tl.rsqrt(x)
    return root * root


@triton.jit
def log1p_unit(u: tl.tensor) -> tl.tensor:
    """log(1 + u) for u in [0, 1]."""
    series = (((0.00536480831 * u - 0.030065731) * u + 0.0792044408) * u - 0.137537947) * u + 0.191536516
    return ((((series * u - 0.248571629) * u + 0.333213225) * u - 0.49999648) * u + 1.0) * u


@triton.jit
def log_normal(x: tl.tensor) -> tl.tensor:
    """log(x) for a positive normal x, and NaN for NaN or infinity. `tl.log` spends as much again on other inputs."""
    shifted = x.to(tl.int32, bitcast=True) - 0x3F3504F3  # puts the mantissa in [√½, √2)
    f = ((shifted & 0x7FFFFF) + 0x3F3504F3).to(tl.float32, bitcast=True) - 1.0
    series = (((-0.0763455853 * f + 0.127616793) * f - 0.131602079) * f + 0.142017469) * f - 0.16623354
    series = (((series * f + 0.200012267) * f - 0.250008225) * f + 0.333333313) * f - 0.5
    return (shifted >> 23).to(tl.float32) * LOG_2 + (series * f + 1.0) * f + x * 0.0


@triton.jit
def relu(x: tl.tensor) -> tl.tensor:
    return tl.where(x < 0.0, 0.0, x)  # tl.maximum would drop a NaN


@triton.jit
def weighted(weight: tl.tensor, x: tl.tensor) -> tl.tensor:
    """`weight * x`, and 0 for a weight of 0 whatever x is."""
    return tl.where(weight == 0.0, 0.0, weight * x)


@triton.jit
def nan_unless_finite(x: tl.tensor) -> tl.tensor:
    """Otherwise 0."""
    return x * 0.0


@triton.jit
def logistic(x: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """sigmoid(x), sigmoid(-x), and softplus(±x) - relu(±x). None of them cancels."""
    odds = exp(-tl.abs(x))
    larger = inverse_normal(1.0 + odds)
    smaller = odds * larger
    return tl.where(x < 0.0, smaller, larger), tl.where(x < 0.0, larger, smaller), log1p_unit(odds)


@triton.jit(do_not_specialize=["parts"])
def _total(
    partials: tl.tensor, loss: tl.tensor, divisor: tl.tensor, parts: tl.tensor, count: tl.tensor, BLOCK: tl.constexpr
) -> None:
    await_earlier_kernels()
    sums, weights = tl.zeros((BLOCK,), tl.float32), tl.zeros((BLOCK,), tl.float32)
    for first in range(0, parts, BLOCK):
        part = first + tl.arange(0, BLOCK)
        sums += tl.load(partials + part, part < parts, 0.0)
        if divisor is not None:
            weights += tl.load(partials + parts + part, part < parts, 0.0)
    if divisor is not None:
        count = tl.maximum(tl.sum(weights), 1.0)
        tl.store(divisor, count)
    tl.store(loss, tl.div_rn(tl.sum(sums), tl.cast(count, tl.float32)))


def total(partials: Tensor, parts: int, loss: Tensor, count: float, divisor: Tensor | None = None) -> None:
    """Add up the first `parts` partial sums in a fixed order, and divide by `count`.

    With `divisor`, as many sums of a mask follow: their total, at least 1, replaces `count` and is stored there.
    """
    launch = launcher(_total, BLOCK=4096, num_warps=target_of(loss).warps(512))
    launch((1,), partials, loss, divisor, parts, count)


def mean_count(reduction: int, count: int) -> float:
    return float(max(count, 1)) if reduction == MEAN else 1.0
