"""The formats in plain PyTorch. The arithmetic is float32 whatever comes in, because it defines stored bits."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tilewright._kernels.formats import (
    E4M3,
    FORMATS,
    LARGEST_SCALE,
    NV_BLOCK,
    SMALLEST_SCALE,
    Element,
    Format,
    group_length,
)
from tilewright._kernels.formats.group_scales import scale_dtype
from tilewright._kernels.formats.operand import Operand, unpermuted
from tilewright._ops.quantize import blocks, reference_groups
from tilewright._ops.quantize.reference_groups import GroupScales, divide
from tilewright._ops.quantize.tensor import QuantizedTensor, operand_of

GroupSize = int | tuple[int, int] | None


def quantize(
    x: Tensor, format: str, *, scale: Tensor | float | None = None, group_size: GroupSize = None, symmetric: bool = True
) -> QuantizedTensor:
    spec, values = FORMATS[format], torch.atleast_1d(x.detach().float())
    if isinstance(group_size, tuple):
        return blocks.quantize(quantize, x, format, group_size, symmetric)
    if group_size := group_size or spec.default_group_size:
        groups = _grouped(values, group_length(group_size, values.shape[-1]))
        scales, zeros = reference_groups.choose(groups, spec, x.dtype, symmetric)
        if not spec.element.nan_code:
            covers_nan = groups.isnan().any(-1, keepdim=True)
            scales, zeros = scales.masked_fill(covers_nan, math.nan), zeros.masked_fill(covers_nan, 0.0)
        codes = _encode_groups(groups, GroupScales(scales, zeros), spec, x.dtype).flatten(-2)[..., : values.shape[-1]]
        data, scales = _pack(codes, spec).view(spec.dtype), scales.squeeze(-1).to(scale_dtype(spec, x.dtype))
        zero_points = None if symmetric else zeros.squeeze(-1).to(torch.int8)
        return QuantizedTensor(data, values.new_ones(()), scales, format, x.shape, group_size, zero_points)
    codes, scale, block_codes = _encode_all(values, spec, scale)
    if not spec.element.nan_code:
        if block_codes is None:
            scale = torch.where(values.isnan().any(), math.nan, scale)
        else:
            covers_nan = _grouped(values, spec.block).isnan().any(-1)
            block_codes = block_codes.masked_fill(covers_nan, E4M3.nan_code if spec.block == NV_BLOCK else 255)
    block_scales = None if block_codes is None else block_codes.to(torch.uint8).view(spec.block_dtype)
    return QuantizedTensor(_pack(codes, spec).view(spec.dtype), scale, block_scales, format, x.shape)


def dequantize(q: QuantizedTensor, dtype: torch.dtype = torch.float32) -> Tensor:
    return values_of(operand_of(q)).reshape(q.shape).to(dtype)


def values_of(packed: Operand) -> Tensor:
    """In float32, and never transposed."""
    packed = packed.unnested()
    spec, block, zero_points, scales = packed.format, packed.block, packed.zero_points, packed.block_scales
    values = _elements(_unpack(packed.data, spec)[..., : packed.width], spec)
    if spec.element.kind == "integer":
        values = values - (spec.element.zero if zero_points is None else _spread(zero_points, block, values))
    if scales is not None:
        values = values * _spread((scales.view(spec.block_dtype) if spec.block else scales).float(), block, values)
    return unpermuted(values * packed.scale[..., None], packed.permutation)


def fake_quantize(
    x: Tensor, format: str, *, scale: Tensor | float | None = None, group_size: GroupSize = None, symmetric: bool = True
) -> Tensor:
    spec, values = FORMATS[format], torch.atleast_1d(x.detach().float())
    if isinstance(group_size, tuple):
        return blocks.fake_quantize(fake_quantize, x, format, group_size, symmetric)
    if group_size := group_size or spec.default_group_size:
        groups = _grouped(values, group_length(group_size, values.shape[-1]))
        chosen = reference_groups.choose(groups, spec, x.dtype, symmetric)
        elements = _elements(_encode_groups(groups, chosen, spec, x.dtype), spec)
        rounded = ((elements - chosen.zeros) * chosen.scales).flatten(-2)[..., : values.shape[-1]]
    else:
        rounded = _decode_all(*_encode_all(values, spec, scale), spec)
    rounded = rounded.masked_fill(values.isnan(), math.nan)
    straight_through = _StraightThrough if torch.compiler.is_compiling() else _StraightThroughBothWays
    return straight_through.apply(x, rounded.reshape(x.shape).to(x.dtype))


class _StraightThrough(torch.autograd.Function):
    # The usual x + (rounded - x).detach() is inexact, and NaN at an infinity.
    generate_vmap_rule = True

    @staticmethod
    def forward(x: Tensor, rounded: Tensor) -> Tensor:
        return rounded.clone()

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        pass

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> Any:
        return grads[0], None


class _StraightThroughBothWays(_StraightThrough):
    """With forward mode, which torch.compile cannot trace."""

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Any:
        return tangents[0].clone()


def _encode_all(x: Tensor, spec: Format, scale: Tensor | float | None) -> tuple[Tensor, Tensor, Tensor | None]:
    """The elements' codes, the scale, and the block scales' codes."""
    magnitudes = x.abs().nan_to_num(0.0, 0.0)
    scale = _tensor_scale(magnitudes, spec, scale)
    if not spec.block:
        return _encode(x / scale, spec), scale, None
    amax = _grouped(magnitudes, spec.block).amax(-1)
    if spec.block == NV_BLOCK:
        block_scales = (divide(amax, spec.element.largest) / scale).clamp(2**-6, E4M3.largest).to(torch.float8_e4m3fn)
        factors = (scale.reciprocal() / block_scales.float()).clamp(max=LARGEST_SCALE)
        return _encode(x * _spread(factors, spec.block, x), spec), scale, block_scales.view(torch.uint8)
    biased = _exponent((amax / scale).clamp(max=LARGEST_SCALE)) + 127
    block_codes = (biased - int(math.log2(spec.element.largest))).clamp(min=0)
    return _encode(x / scale * _spread(_power_of_two(127 - block_codes), spec.block, x), spec), scale, block_codes


def _encode_groups(groups: Tensor, chosen: GroupScales, spec: Format, dtype: torch.dtype) -> Tensor:
    if spec.element.kind == "float":
        return _encode(groups / chosen.scales, spec)
    return reference_groups.encode(groups, chosen, spec, dtype)


def _decode_all(codes: Tensor, scale: Tensor, block_codes: Tensor | None, spec: Format) -> Tensor:
    values = _elements(codes, spec)
    if block_codes is not None:
        values = values * _spread(block_codes.to(torch.uint8).view(spec.block_dtype).float(), spec.block, values)
    return values * scale


def _elements(codes: Tensor, spec: Format) -> Tensor:
    element = spec.element
    if element.kind == "table":
        return torch.tensor(element.table, dtype=torch.float32, device=codes.device)[codes.int()]
    if element.bits == 8:
        return codes.view(spec.dtype).float()
    return codes.float() if element.kind == "integer" else _decode_small(codes.int(), element)


def _tensor_scale(magnitudes: Tensor, spec: Format, given: Tensor | float | None) -> Tensor:
    if isinstance(given, Tensor):
        given = given.detach().float().reshape(())
        return torch.where((given >= SMALLEST_SCALE) & (given <= LARGEST_SCALE), given, math.nan)
    if given is not None or not spec.amax_divisor or not magnitudes.numel():
        return magnitudes.new_full((), 1.0 if given is None else given)
    amax = magnitudes.amax()
    return torch.where(amax > 0, divide(amax, spec.amax_divisor).clamp(min=SMALLEST_SCALE), 1.0)


def _encode(x: Tensor, spec: Format) -> Tensor:
    element = spec.element
    clamped = x.clamp(-element.largest, element.largest)
    if element.bits == 8:
        codes = clamped.to(spec.dtype).view(torch.uint8)
    else:
        exponent = _exponent(clamped.abs()).clamp(min=1 - element.bias)
        steps = (clamped.abs() * _power_of_two(element.mantissa - exponent)).round().int()
        magnitudes = steps + (exponent + element.bias - 1) * 2**element.mantissa
        codes = (magnitudes + x.signbit() * 2 ** (element.bits - 1)).to(torch.uint8)
    return codes.masked_fill(x.isnan(), element.nan_code or 2 ** (element.bits - 1) - 1)


def _decode_small(codes: Tensor, element: Element) -> Tensor:
    sign, unit = 2 ** (element.bits - 1), 2**element.mantissa
    binade = (codes % sign // unit).clamp(min=1)
    magnitudes = (codes % sign - (binade - 1) * unit) * _power_of_two(binade - element.bias - element.mantissa)
    return torch.where(codes >= sign, -magnitudes, magnitudes)


def _pack(codes: Tensor, spec: Format) -> Tensor:
    return _in_order(_regroup_bits(codes, spec.element.bits, 8), spec)


def _unpack(data: Tensor, spec: Format) -> Tensor:
    return _regroup_bits(_in_order(data, spec), 8, spec.element.bits)


def _in_order(data: Tensor, spec: Format) -> Tensor:
    return (data << 4) | (data >> 4) if spec.element.high_first else data


def _regroup_bits(fields: Tensor, old: int, new: int) -> Tensor:
    """A little-endian stream of `old`-bit fields as one of `new`-bit fields."""
    if old == new:
        return fields.contiguous()
    bits = math.lcm(old, new)
    words = sum(field.int() << (i * old) for i, field in enumerate(_grouped(fields, bits // old).unbind(-1)))
    pieces: list[Any] = [(words >> shift) & (2**new - 1) for shift in range(0, bits, new)]
    return torch.stack(pieces, -1).flatten(-2).to(torch.uint8)


def _grouped(x: Tensor, size: int) -> Tensor:
    """The last axis, padded with zeros, as (groups, size)."""
    padding = -x.shape[-1] % size
    return (F.pad(x, (0, padding)) if padding else x).unflatten(-1, ((x.shape[-1] + padding) // size, size))


def _spread(per_block: Tensor, block: int, like: Tensor) -> Tensor:
    return per_block.repeat_interleave(block, -1)[..., : like.shape[-1]]


def _exponent(magnitudes: Tensor) -> Tensor:
    return (magnitudes.view(torch.int32) >> 23) - 127


def _power_of_two(exponents: Tensor) -> Tensor:
    return ((exponents + 127) << 23).view(torch.float32)
