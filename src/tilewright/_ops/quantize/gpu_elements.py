"""Device functions that round to a small float and read its codes, in integer arithmetic that every GPU has.

ELEMENT is an `Element` of formats.py.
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
def _rounder(magnitude: tl.tensor, ELEMENT: tl.constexpr) -> tl.tensor:
    """The bits of a number whose last place is the format's step at `magnitude`: adding it rounds to nearest even."""
    binade = tl.maximum(as_bits(magnitude) & 0x7F800000, (128 - ELEMENT.bias) << 23)
    return binade + ((23 - ELEMENT.mantissa) << 23)


@triton.jit
def round_magnitude(magnitude: tl.tensor, ELEMENT: tl.constexpr) -> tl.tensor:
    magnitude = tl.minimum(magnitude, ELEMENT.largest, tl.PropagateNan.ALL)
    rounder = as_float(_rounder(magnitude, ELEMENT))
    return magnitude + rounder - rounder


@triton.jit
def round_value(x: tl.tensor, ELEMENT: tl.constexpr) -> tl.tensor:
    rounded = as_float(as_bits(round_magnitude(tl.abs(x), ELEMENT)) | (as_bits(x) & -0x80000000))
    if ELEMENT.nan_code == 0x80:
        rounded = tl.where(rounded == 0.0, 0.0, rounded)
    return rounded


@triton.jit
def encode_magnitude(magnitude: tl.tensor, ELEMENT: tl.constexpr) -> tl.tensor:
    # Scaled so that the format's subnormals are float32's, the rounded value has the code for its leading bits.
    shifted = round_magnitude(magnitude, ELEMENT) * 2.0 ** (ELEMENT.bias - 127)
    return as_bits(shifted) >> (23 - ELEMENT.mantissa)


@triton.jit
def encode(x: tl.tensor, ELEMENT: tl.constexpr) -> tl.tensor:
    code = encode_magnitude(tl.abs(x), ELEMENT) | ((as_bits(x) >> 31) & (1 << (ELEMENT.bits - 1)))
    if ELEMENT.nan_code == 0x80:
        code = tl.where(code == 0x80, 0, code)
    return tl.where(x != x, ELEMENT.nan_code, code)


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
