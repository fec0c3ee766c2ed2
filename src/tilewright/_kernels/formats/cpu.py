"""Hands a format's row of the table to the C++ kernels."""

import functools

from torch import Tensor

from tilewright._kernels.formats import Format
from tilewright._kernels.formats.cpu_decode import dequantize
from tilewright._kernels.formats.cpu_groups import fake_quantize_groups, quantize_groups
from tilewright._runtime.cpu import kernels

__all__ = ["dequantize", "fake_quantize", "fake_quantize_groups", "quantize", "quantize_groups"]


@functools.cache
def format_fields(spec: Format) -> tuple[float, ...]:
    element = spec.element
    return element.bits, element.mantissa, element.bias, element.largest, element.nan_code, spec.block


def quantize(
    x: Tensor,
    held_scale: Tensor | None,
    scale: float,
    data: Tensor,
    used_scale: Tensor,
    block_scales: Tensor,
    spec: Format,
) -> None:
    kernels.quantize(x, held_scale, scale, spec.amax_divisor, data, used_scale, block_scales, *format_fields(spec))


def fake_quantize(x: Tensor, held_scale: Tensor | None, scale: float, rounded: Tensor, spec: Format) -> None:
    kernels.fake_quantize(x, held_scale, scale, spec.amax_divisor, rounded, *format_fields(spec))
