"""Packed weights for other ops' cases."""

import math

import torch

from tilewright._kernels.formats import FORMATS
from tilewright._kernels.formats.group_scales import scale_dtype
from tilewright._kernels.formats.operand import NESTED_BLOCK, Nesting, Operand, Parts
from tilewright._ops.quantize import reference
from tilewright._ops.quantize.tensor import QuantizedTensor
from tilewright._testing.suite import Inputs


def packed_weight(
    make: Inputs,
    format: str,
    *shape: int,
    group_size: int | None = None,
    symmetric: bool = True,
    permuted: bool = False,
    scale_by_row: bool = False,
) -> QuantizedTensor:
    """Rows of about unit length, which are the same in a float64 run. Integers and tables take every code."""
    spec, size = FORMATS[format], max(shape[-1], 1) ** -0.5

    def uniform(low: float, high: float, sizes: tuple[int, ...]) -> torch.Tensor:
        return torch.special.ndtr(make.noise(*sizes)).clamp_(max=0.999).mul_(high - low).add_(low)

    if spec.element.kind == "float":
        q = reference.quantize(make.noise(*shape).mul_(size).to(make.dtype), format, group_size=group_size)
    else:  # which is quicker than a search for scales, too
        group_size = group_size or spec.default_group_size
        groups, half = spec.block_shape(shape, group_size), 2 ** (spec.element.bits - 1)
        data = uniform(0, 256, spec.data_shape(shape)).to(torch.uint8).view(spec.dtype)
        scales = uniform(-2 if symmetric else 1, 2, groups) * (size / spec.element.largest)
        scales = (scales.abs() if spec.element.kind == "table" else scales).to(scale_dtype(spec, make.dtype))
        q = QuantizedTensor(
            data, scales.new_ones((), dtype=torch.float32), scales, format, torch.Size(shape), group_size
        )
        if not symmetric:
            q.zero_points = uniform(spec.element.zero - half, spec.element.zero + half, groups).floor().to(torch.int8)
    if scale_by_row:
        q.scale = q.scale * uniform(0.5, 2, shape[:-1])
    if permuted:
        q.permutation = make.noise(*shape[:-2], shape[-1]).argsort().int()
    make.tensors += [part for name in Parts._fields if (part := getattr(q, name)) is not None]
    return q


def packed_bytes(format: str, shape: tuple[int, ...], group_size: int | None = None) -> int:
    """Of the elements and scales of a 16-bit tensor."""
    spec = FORMATS[format]
    size = math.prod(spec.data_shape(shape))
    if spec.block or (group_size := group_size or spec.default_group_size):
        each = 1 if spec.block else scale_dtype(spec, torch.bfloat16).itemsize
        size += each * math.prod(spec.block_shape(shape, group_size))
    return size


def with_nested_scales(make: Inputs, packed: Operand) -> Operand:
    """As bitsandbytes' double quantization holds them, and about as large."""
    assert packed.block_scales is not None
    shape, size = packed.block_scales.shape, packed.width**-0.5
    codes = torch.special.ndtr(make.noise(*shape)).mul_(255).to(torch.uint8)
    scales = make.noise(-(-shape.numel() // NESTED_BLOCK)).abs_().add_(1).mul_(size)
    nesting = Nesting(make.noise(256).tanh_(), scales, scales.new_full((), size))
    make.tensors += [codes, *nesting]
    return packed._replace(block_scales=codes, nesting=nesting)
