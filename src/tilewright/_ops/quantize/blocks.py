"""Scales for blocks of (rows, columns). Each block is laid out as a row, and quantized as one group."""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from tilewright._kernels.formats import FORMATS, group_length
from tilewright._ops.quantize.tensor import QuantizedTensor


def quantize(
    in_groups: Callable[..., QuantizedTensor], x: Tensor, format: str, size: tuple[int, int], symmetric: bool
) -> QuantizedTensor:
    blocks, spec = _Blocks.of(x, size), FORMATS[format]
    q = in_groups(blocks.as_rows(x.detach()), format, group_size=-1, symmetric=symmetric)
    data = q.data.view(torch.uint8)
    if spec.element.bits == 4:  # a block's edge may fall inside a byte
        first, second = (4, 0) if spec.element.high_first else (0, 4)
        codes = blocks.from_rows(torch.stack((data >> first & 15, data >> second & 15), -1).flatten(-2))
        codes = F.pad(codes, (0, blocks.width % 2))
        data = codes[..., ::2] << first | codes[..., 1::2] << second
    else:
        data = blocks.from_rows(data)
    scales, zero_points = (part if part is None else blocks.down_rows(part) for part in (q.block_scales, q.zero_points))
    return QuantizedTensor(data.contiguous().view(spec.dtype), q.scale, scales, format, x.shape, size[1], zero_points)


def fake_quantize(
    in_groups: Callable[..., Tensor], x: Tensor, format: str, size: tuple[int, int], symmetric: bool
) -> Tensor:
    blocks = _Blocks.of(x, size)
    return blocks.from_rows(in_groups(blocks.as_rows(x), format, group_size=-1, symmetric=symmetric)).contiguous()


class _Blocks(NamedTuple):
    height: int  # of the matrices
    width: int
    rows: int  # of a block
    columns: int

    @classmethod
    def of(cls, x: Tensor, size: tuple[int, int]) -> "_Blocks":
        height, width = x.shape[-2:]
        return cls(height, width, group_length(size[0], height), group_length(size[1], width))

    def as_rows(self, x: Tensor) -> Tensor:
        """(..., blocks down, blocks across, a block's elements). The zeros that fill out a block change no scale."""
        x = F.pad(x, (0, -self.width % self.columns, 0, -self.height % self.rows))
        *stack, height, width = x.shape
        blocks = x.reshape(*stack, height // self.rows, self.rows, width // self.columns, self.columns)
        return blocks.transpose(-3, -2).flatten(-2)

    def from_rows(self, x: Tensor) -> Tensor:
        blocks = x[..., : self.rows * self.columns].unflatten(-1, (self.rows, self.columns)).transpose(-3, -2)
        return blocks.flatten(-4, -3).flatten(-2)[..., : self.height, : self.width]

    def down_rows(self, per_block: Tensor) -> Tensor:
        return per_block.squeeze(-1).repeat_interleave(self.rows, -2)[..., : self.height, :].contiguous()
