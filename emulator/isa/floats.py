"""Floating-point arithmetic where the hardware's differs from NumPy's. Results are rounded when they are written."""

from collections.abc import Callable

import numpy as np

from emulator.waves import Array


def _bits(x: Array) -> Array:
    return x.view(f"u{x.itemsize}")


def _exponent(x: Array) -> Array:
    """The biased exponent field."""
    info = np.finfo(x.dtype)
    return (_bits(x) >> info.nmant & (1 << info.nexp) - 1).astype(np.int32)


def _is_tiny(x: Array, like: Array) -> Array:
    return np.abs(x) < np.finfo(like.dtype).tiny


def from_bfloat16(bits: Array) -> Array:
    return (bits.astype(np.uint32) << 16).view(np.float32)


def fma(a: Array, b: Array, c: Array) -> Array:
    if a.dtype != np.float64:
        return np.multiply(a, b, dtype=np.float64) + c
    # NumPy has no fused multiply-add, so add back the rounding errors of the product (Dekker) and the sum (Knuth).
    (a_high, a_low), (b_high, b_low) = _split(a), _split(b)
    product = a * b
    total = product + c
    product_error = a_high * b_high - product + a_high * b_low + a_low * b_high + a_low * b_low
    from_c = total - product
    error = product_error + ((product - (total - from_c)) + (c - from_c))
    return np.where(np.isfinite(error) & (error != 0), total + error, total)


def _split(x: Array) -> tuple[Array, Array]:
    scaled = x * (2.0**27 + 1)
    high = scaled - (scaled - x)
    return high, x - high


def maximum(a: Array, b: Array) -> Array:
    """A NaN loses to a number, and -0 to +0."""
    if a.dtype.kind != "f":
        return np.maximum(a, b)
    return np.where((a > b) | (b != b) | ((a == b) & np.signbit(b)), a, b)


def minimum(a: Array, b: Array) -> Array:
    if a.dtype.kind != "f":
        return np.minimum(a, b)
    return np.where((a < b) | (b != b) | ((a == b) & np.signbit(a)), a, b)


def median(a: Array, b: Array, c: Array) -> Array:
    middle = maximum(minimum(a, b), minimum(maximum(a, b), c))
    return np.where((a != a) | (b != b) | (c != c), minimum(minimum(a, b), c), middle)


def transcendental(function: Callable[[Array], Array]) -> Callable[[Array], Array]:
    """Correctly rounded, where the hardware is within an ulp. In float32 it flushes subnormals, in and out."""

    def flush(x: Array) -> Array:
        return np.where(_is_tiny(x, x), x * 0, x) if x.dtype == np.float32 else x

    return lambda x: flush(function(flush(x).astype(np.float64)).astype(x.dtype))


def to_integer(dtype: type) -> Callable[[Array], Array]:
    """Towards zero and saturating, with 0 for NaN."""
    limits = np.iinfo(dtype)
    return lambda x: np.where(x != x, 0, np.clip(x.astype(np.float64), limits.min, limits.max)).astype(dtype)


def half_towards_zero(x: Array) -> Array:
    nearest = x.astype(np.float16)
    return _bits(nearest) - (np.abs(nearest) > np.abs(x))


def fraction(x: Array) -> Array:
    return np.minimum(x - np.floor(x), np.nextafter(x.dtype.type(1), x.dtype.type(0)))


def is_in_class(x: Array, classes: Array) -> Array:
    """Bits 0 and 1 are signalling and quiet NaN; 2 to 9 go from -inf through the zeros to +inf."""
    rank = (x != 0).astype(np.uint32) + ~_is_tiny(x, x) + np.isinf(x)
    quiet = _bits(x) >> np.finfo(x.dtype).nmant - 1 & 1
    return classes >> np.where(x != x, quiet, np.where(np.signbit(x), 5 - rank, 6 + rank)) & 1 > 0


# Division is div_scale on both operands, Newton's method, div_fmas and div_fixup. The manuals' pseudocode does not
# undo its own scaling; these do, and the tests hold the whole sequence to IEEE division.


def division_scale(x: Array, denominator: Array, numerator: Array) -> tuple[Array, Array]:
    """`x`, which is one of the other two, scaled away from the subnormals; and whether the quotient is scaled."""
    step, widest_gap, least_exponent = (64, 96, 23) if x.dtype == np.float32 else (128, 768, 53)
    huge_quotient = _exponent(numerator) - _exponent(denominator) >= widest_gap
    tiny_quotient, tiny_reciprocal = _is_tiny(numerator / denominator, x), _is_tiny(1 / denominator, x)
    rules = [
        (huge_quotient, step * (x == denominator)),
        (_is_tiny(denominator, x), step),
        (tiny_reciprocal & tiny_quotient, -step * (x == denominator)),
        (tiny_reciprocal, -step),
        (tiny_quotient, step * (x == numerator)),
        (_exponent(numerator) <= least_exponent, step),
    ]
    shift = np.select(*zip(*rules, strict=True)).astype(np.int32)
    has_zero = (numerator == 0) | (denominator == 0)
    return np.where(has_zero, np.nan, np.ldexp(x, shift)), (huge_quotient | tiny_quotient) & ~has_zero


def division_fma(a: Array, b: Array, quotient: Array, scaled: Array) -> Array:
    step = 64 if a.dtype == np.float32 else 128
    return np.ldexp(fma(a, b, quotient), np.where(np.abs(quotient) >= 2, step, -step) * scaled)


def division_fixup(quotient: Array, denominator: Array, numerator: Array) -> Array:
    exact = numerator / denominator
    ordinary = np.isfinite(exact) & (exact != 0)
    return np.where(ordinary, np.copysign(quotient, exact), exact)
