"""Device functions for tensors that may be plain float8, as `float8.for_kernels` hands them over."""

import triton
import triton.language as tl

from tilewright._kernels import formats
from tilewright._kernels.formats.gpu_elements import decode, encode


@triton.constexpr_function
def _element(signed: bool) -> formats.Element:
    return formats.E5M2 if signed else formats.E4M3


@triton.jit
def widened(stored: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """Loaded values in DTYPE, which is their own unless they are float8."""
    if stored.dtype == tl.uint8:
        stored = decode(stored.to(tl.int32), _element(False))
    elif stored.dtype == tl.int8:  # the high byte of a float16
        stored = (stored.to(tl.int16) << 8).to(tl.float16, bitcast=True)
    elif stored.dtype.is_fp8():
        stored = stored.to(tl.float16)
    return stored.to(DTYPE)


@triton.jit
def narrowed(values: tl.tensor, target: tl.tensor) -> tl.tensor:
    """float32 values as the pointer `target` stores them. float8 saturates."""
    STORED: tl.constexpr = target.dtype.element_ty
    if STORED.is_int():
        values = encode(values, _element(STORED.is_int_signed()), None, False)
    return values.to(STORED)
