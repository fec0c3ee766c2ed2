"""Elementary functions for Triton kernels. None needs libdevice, so they run on every target."""

from collections.abc import Iterable

import triton
import triton.language as tl

from tilewright._kernels.gpu.compiled_for import runs_ptx

LARGEST = tl.constexpr(3.4028234663852886e38)
LN_2, LOG2_E = tl.constexpr(0.6931471805599453), tl.constexpr(1.4426950408889634)


@triton.jit
def aligned(length: tl.tensor, MULTIPLE: tl.constexpr) -> tl.tensor:
    """`length` itself, in a form that proves it a multiple of MULTIPLE."""
    return length // MULTIPLE * MULTIPLE


def off_by_a_remainder(strides: Iterable[int], multiple: int) -> tuple[int, ...]:
    """Odd numbers that `aligned(..., multiple)` turns back into these strides, which follow from a token count.

    Triton compiles apart for multiples of 16, and `do_not_specialize` does not reach into a tuple.
    """
    return tuple([stride + multiple - 1 for stride in strides])


@triton.jit
def exp(x: tl.tensor) -> tl.tensor:
    """Unlike `tl.exp`, it spends nothing on subnormal results."""
    return tl.exp2(x * LOG2_E)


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
    return (shifted >> 23).to(tl.float32) * LN_2 + (series * f + 1.0) * f + x * 0.0


@triton.jit
def sigmoid(x: tl.tensor) -> tl.tensor:
    return 1.0 / (1.0 + tl.exp2(x * -LOG2_E))


@triton.jit
def tanh(x: tl.tensor) -> tl.tensor:
    square = x * x
    series = ((-0.00571699115 * square + 0.0206505414) * square - 0.0537434854) * square + 0.133314908
    near_zero = x + x * square * (series * square - 0.333332837)
    far = 1.0 - 2.0 / (tl.exp2(tl.abs(x) * 2.8853900817779268) + 1.0)
    return tl.where(tl.abs(x) < 0.625, near_zero, tl.where(x < 0.0, -far, far))


@triton.jit
def standard_normal(x: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The distribution and density functions. The lower tail is computed directly, so it does not cancel."""
    gaussian = tl.exp2(x * x * -0.7213475204444817)
    t = 1.0 / (1.0 + 0.28 * tl.abs(x))
    series = ((-0.000401602505 * t - 0.104681425) * t + 0.389409006) * t - 0.238585249
    tail = gaussian * t * (((series * t + 0.271209359) * t + 0.0663084164) * t + 0.116741464)
    return tl.where(x < 0.0, tail, 1.0 - tail), gaussian * 0.3989422804014327


@triton.jit
def weighted(weight: tl.tensor, x: tl.tensor) -> tl.tensor:
    """`weight * x`, and 0 for a weight of 0 whatever x is."""
    return tl.where(weight == 0.0, 0.0, weight * x)


@triton.jit
def summand(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """`a * b` in float32, for a sum in which a thread may hold just one element.

    Fused into the sum's first addition, it would round each thread's copy of the result differently, and a change of
    layout stores all the copies to one place.
    """
    a, b = tl.broadcast(a.to(tl.float32), b.to(tl.float32))
    if runs_ptx():
        return tl.inline_asm_elementwise("mul.rn.f32 $0, $1, $2;", "=f,f,f", [a, b], tl.float32, True, 1)
    else:
        return a * b
