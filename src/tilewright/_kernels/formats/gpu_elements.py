"""Device functions that round to a small float and read its codes, in arithmetic that every GPU has.

ELEMENT is a `formats.Element`.
"""

import triton
import triton.language as tl


@triton.jit
def as_bits(x: tl.tensor) -> tl.tensor:
    return x.to(tl.int32, bitcast=True)


@triton.jit
def as_float(bits: tl.tensor) -> tl.tensor:
    return bits.to(tl.float32, bitcast=True)


@triton.jit
def finite_key(x: tl.tensor) -> tl.tensor:
    """An integer that rises with |x|, and wraps round to below zero's for infinities and NaN."""
    return x.to(tl.uint32, bitcast=True) * 2 + (1 << 24)


@triton.jit
def key_magnitude(key: tl.tensor) -> tl.tensor:
    return as_float((tl.maximum(key, 1 << 24) - (1 << 24)) >> 1)


@triton.jit
def _binade(magnitude: tl.tensor, ELEMENT: tl.constexpr) -> tl.tensor:
    """The power of two at or below `magnitude`, and at least the smallest normal number."""
    return as_float(as_bits(tl.maximum(magnitude, 2.0 ** (1 - ELEMENT.bias))) & 0x7F800000)


@triton.jit
def round_magnitude(magnitude: tl.tensor, ELEMENT: tl.constexpr) -> tl.tensor:
    magnitude = tl.minimum(magnitude, ELEMENT.largest, tl.PropagateNan.ALL)
    # The last place of this number is the format's step, so adding it rounds to nearest even.
    rounder = _binade(magnitude, ELEMENT) * 2.0 ** (23 - ELEMENT.mantissa)
    return magnitude + rounder - rounder


@triton.jit
def round_value(x: tl.tensor, ELEMENT: tl.constexpr) -> tl.tensor:
    rounded = as_float(as_bits(round_magnitude(tl.abs(x), ELEMENT)) | (as_bits(x) & -0x80000000))
    if ELEMENT.nan_code == 0x80:
        rounded = tl.where(rounded == 0.0, 0.0, rounded)
    return rounded


@triton.jit
def encode_magnitude(magnitude: tl.tensor, ELEMENT: tl.constexpr) -> tl.tensor:
    """The code, in the low three bytes. Rounding as above leaves the count of steps in the sum's low bits."""
    if ELEMENT.bits - ELEMENT.mantissa == 3:
        # With three binades, the code is the lowest of three rounded lines: less work for the slower integer units.
        low = as_bits(magnitude * 2.0**ELEMENT.mantissa + 2.0**23)
        middle = as_bits(magnitude * 2.0 ** (ELEMENT.mantissa - 1) + (2.0**23 + 2**ELEMENT.mantissa))
        high = as_bits(magnitude * 2.0 ** (ELEMENT.mantissa - 2) + (2.0**23 + 2 * 2**ELEMENT.mantissa))
        return tl.minimum(tl.minimum(low, middle), tl.minimum(high, (150 << 23) + (4 << ELEMENT.mantissa) - 1))
    else:
        magnitude = tl.minimum(magnitude, ELEMENT.largest)
        binade = _binade(magnitude, ELEMENT)
        steps = as_bits(magnitude + binade * 2.0 ** (23 - ELEMENT.mantissa))
        code = steps + (as_bits(binade) >> (23 - ELEMENT.mantissa)) - ((128 - ELEMENT.bias) << ELEMENT.mantissa)
        return code & 0x7F


@triton.jit
def encode(x: tl.tensor, ELEMENT: tl.constexpr, NATIVE: tl.constexpr, POSITIVE_NAN: tl.constexpr) -> tl.tensor:
    """The code, in the low three bytes.

    NATIVE is the element's Triton type where the GPU has a saturating conversion to it, or else None. POSITIVE_NAN says
    that a NaN in `x` has no sign, so that saturation alone gives it the largest code.
    """
    if NATIVE is not None:
        return x.to(NATIVE).to(tl.uint8, bitcast=True)
    else:
        sign = (as_bits(x) >> (32 - ELEMENT.bits)) & (1 << (ELEMENT.bits - 1))
        code = encode_magnitude(tl.abs(x), ELEMENT) | sign
        if ELEMENT.nan_code == 0x80:
            code = tl.where(x != x, 0x80, tl.where(code == 0x80, 0, code))
        elif ELEMENT.nan_code != 0 or not POSITIVE_NAN:
            code = tl.where(x != x, (1 << (ELEMENT.bits - 1)) - 1, code)
        return code


@triton.jit
def decode(code: tl.tensor, ELEMENT: tl.constexpr) -> tl.tensor:
    unsigned = code & ((1 << (ELEMENT.bits - 1)) - 1)
    sign = (code << (32 - ELEMENT.bits)) & -0x80000000
    value = as_float(sign | (unsigned << (23 - ELEMENT.mantissa))) * 2.0 ** (127 - ELEMENT.bias)
    if ELEMENT.has_infinity:
        value = tl.where(unsigned >= 0x7C, as_float(as_bits(value) | 0x7F800000), value)
    elif ELEMENT.nan_code == 0x80:
        value = tl.where(code == 0x80, float("nan"), value)
    elif ELEMENT.nan_code != 0:
        value = tl.where(unsigned == ELEMENT.nan_code, float("nan"), value)
    return value


@triton.jit
def e8m0_value(code: tl.tensor) -> tl.tensor:
    return tl.where(code == 255, float("nan"), as_float(tl.maximum(code << 23, 1 << 22)))
