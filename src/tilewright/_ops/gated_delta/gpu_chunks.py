"""The arithmetic that the chunked kernels share: decays, and products of operands in two parts.

Within a chunk, with γ the decay since its start, D[t, j] the decay from token j to t, and S the state that enters it:

    L = (k kᵀ ∘ D) below the diagonal     P = (q kᵀ ∘ D) on and below it     T = (I + β L)⁻¹
    R = v - γ k S     U = T β R     out = γ q S + P U     S ← γ[-1] S + (D[-1] k)ᵀ U

q and k enter the products as they came: the normalisation and the scale are factors of rows and columns.
No kernel transposes the result of a product, which Triton 3.4 to 3.7.0 can miscompile for Hopper.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from tilewright._kernels.gpu.math import exp, summand


class Decays(NamedTuple):
    """Running sums of g in two parts. The coarse one is exact, so a large g does not blur the decays after it."""

    coarse: tl.tensor
    fine: tl.tensor
    since_start: tl.tensor
    until_end: tl.tensor


@triton.jit
def decays_of(g: tl.tensor) -> Decays:
    g = tl.where(g < -128.0, -128.0, g)  # whose exponential is zero already
    steps = (g * 256.0).to(tl.int32).to(tl.float32) * (1.0 / 256.0)
    coarse, fine = tl.cumsum(steps, 0), tl.cumsum(g - steps, 0)
    return Decays(coarse, fine, exp(coarse + fine), exp((tl.sum(steps) - coarse) + (tl.sum(g - steps) - fine)))


@triton.jit
def decay_between(coarse: tl.tensor, fine: tl.tensor, LATER: tl.constexpr) -> tl.tensor:
    """D, for the later token along the axis LATER. The other triangle is for the caller to mask."""
    apart = tl.expand_dims(coarse, 1 - LATER) - tl.expand_dims(coarse, LATER)
    return exp(apart + (tl.expand_dims(fine, 1 - LATER) - tl.expand_dims(fine, LATER)))


@triton.jit
def inner(a: tl.tensor, b: tl.tensor, NARROW: tl.constexpr = False) -> tl.tensor:
    """Of each row. A thread may hold just one element of a NARROW one."""
    return tl.sum(summand(a, b) if NARROW else a.to(tl.float32) * b.to(tl.float32), 1)


@triton.jit
def scale_rows(x: tl.tensor, factor: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    return (x.to(tl.float32) * factor[:, None]).to(DTYPE)


@triton.jit
def dot(a: tl.tensor, b: tl.tensor, sums: tl.tensor = None) -> tl.tensor:
    if sums is not None and a.dtype == tl.float32:
        # One long chain of additions would lose too much. Triton would make it again of a plain sum.
        return tl.fma(tl.dot(a, b, input_precision="ieee"), 1.0, sums)
    else:
        return tl.dot(a, b, sums, input_precision="ieee")


@triton.jit
def split(x: tl.tensor, DTYPE: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """x rounded, and what that left over.

    Nearly equal keys make sums along a chunk cancel, and 16 bits are then too few for T, P and U.
    """
    high = x
    if not DTYPE.is_fp32():  # a conversion there and back would be of single elements, at a quarter of the rate
        SPARE: tl.constexpr = 16 if DTYPE.is_bf16() else 13
        high = ((x.to(tl.int32, bitcast=True) + (1 << (SPARE - 1))) & -(1 << SPARE)).to(tl.float32, bitcast=True)
    return high.to(DTYPE), (x - high).to(DTYPE)


@triton.jit
def dot_split(a: tl.tuple, b: tl.tensor, sums: tl.tensor = None) -> tl.tensor:
    high, low = a
    if b.dtype != tl.float32:
        sums = dot(low, b, sums)
    return dot(high, b, sums)
