"""A packed tensor as kernels take it."""

from typing import NamedTuple

import torch
from torch import Tensor

from tilewright._kernels.formats import FORMATS, Format

NESTED_BLOCK = 256


class Nesting(NamedTuple):
    """Double quantization: a block's scale is `table[its byte] * scales[its index // 256] + offset`, in float32."""

    table: Tensor
    scales: Tensor
    offset: Tensor


class Operand(NamedTuple):
    """A matrix in one of the formats, packed along its rows, or a stack of such. Every part is contiguous.

    value = (element - zero point) × block scale × scale, in float32 and in that order.
    """

    data: Tensor  # bytes: (..., rows, bytes of a row)
    format: Format
    scale: Tensor  # float32: one, or one for each row
    block_scales: Tensor | None  # (..., rows, groups): bytes where the format has a `block`, and floats otherwise
    width: int  # the elements of a row
    transposed: bool = False
    group_size: int = 0  # the elements to a block scale that is a float; at most `width`
    zero_points: Tensor | None = None  # int8, like `block_scales`; without them, the element's own `zero`
    permutation: Tensor | None = None  # int32, (..., width): which column each stored one is
    int8_activations: bool = False  # a CPU may round the other operand to int8
    nesting: Nesting | None = None  # for one matrix of whole groups, whose block scales are then bytes

    @property
    def T(self) -> "Operand":
        return self._replace(transposed=not self.transposed)

    @property
    def parts(self) -> "Parts":
        return Parts(self.data, self.scale, self.block_scales, self.zero_points, self.permutation)

    @property
    def block(self) -> int:
        """The elements to a block scale of either kind; 0 where there are none."""
        return self.format.block or self.group_size

    def unnested(self) -> "Operand":
        """The same, with float block scales. Only a GPU's expansion reads nested ones as they are."""
        if self.nesting is None or (codes := self.block_scales) is None:
            return self
        table, scales, offset = self.nesting
        each = scales.repeat_interleave(NESTED_BLOCK)[: codes.numel()]
        found = table.index_select(0, codes.view(-1).int()).mul_(each).add_(offset)
        return self._replace(block_scales=found.view(codes.shape), nesting=None)

    def rows(self, indices: Tensor) -> "Operand":
        """These rows of a matrix with no nested scales."""
        names = ("data", "block_scales", "zero_points", *(("scale",) if self.scale.numel() > 1 else ()))
        parts = {name: part for name in names if (part := getattr(self, name)) is not None}
        return self._replace(**{name: part.index_select(0, indices) for name, part in parts.items()})

    def room(self, dtype: torch.dtype) -> Tensor:
        """An uninitialised tensor of this operand's shape, dense along the same axis."""
        values = self.data.new_empty((*self.data.shape[:-1], self.width), dtype=dtype)
        return values.mT if self.transposed else values


class Parts(NamedTuple):
    """An operand's tensors, as a primitive takes them and autograd saves them."""

    data: Tensor
    scale: Tensor
    block_scales: Tensor | None
    zero_points: Tensor | None
    permutation: Tensor | None

    def operand(self, format: str, width: int, group_size: int, int8_activations: bool = False) -> Operand:
        """The parts may have any strides."""
        data, scale, block_scales, zero_points, permutation = [
            part if part is None else part.contiguous() for part in self
        ]
        assert data is not None and scale is not None
        return Operand(
            data,
            FORMATS[format],
            scale,
            block_scales,
            width,
            group_size=group_size,
            zero_points=zero_points,
            permutation=permutation,
            int8_activations=int8_activations,
        )


# The same in a primitive's schema.
PARTS_SCHEMA = "Tensor data, Tensor scale, Tensor? block_scales, Tensor? zero_points, Tensor? permutation"


def permuted(x: Tensor, permutation: Tensor) -> Tensor:
    """A matrix's columns in the stored order: one for all rows, or one for each. An index out of range gives NaN."""
    inside = permutation.clamp(0, x.shape[1] - 1)
    taken = x.index_select(1, inside) if permutation.ndim == 1 else x.gather(1, inside.long())
    return taken.masked_fill_(inside != permutation, torch.nan)


def unpermuted(stored: Tensor, permutation: Tensor | None) -> Tensor:
    """The columns in their true order. A damaged permutation gives columns of NaN, and no access out of bounds."""
    if permutation is None:
        return stored
    columns, order = permutation.unsqueeze(-2).sort()
    missing = columns != torch.arange(stored.shape[-1], device=stored.device)
    return stored.gather(-1, order.expand_as(stored)).masked_fill_(missing, torch.nan)


def check_permutation(op: str, permutation: Tensor) -> None:
    *stack, width = permutation.shape
    seen = permutation.new_zeros((*stack, width + 1), dtype=torch.bool)  # the last takes all that are out of range
    if not seen.scatter_(-1, permutation.long().clamp_(-1, width) % (width + 1), True)[..., :width].all():
        raise ValueError(f"{op}: permutation must hold each column below {width} once; got others, or some twice")
