"""How the formats' kernels walk a tensor.

A tile is SEGMENTS segments, each SEGMENT consecutive elements of a row. Contiguous rows that need no padding are JOINED
into one long row, which spares a division for each segment.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from tilewright._C import Launcher
from tilewright._runtime.layout import as_rows, ceil_div


class Segments(NamedTuple):
    """Where a tile's segments lie. Each field is a column, with an entry for each segment."""

    row: tl.tensor
    in_row: tl.tensor  # how many segments of its row come before it
    exists: tl.tensor  # whether the row does


@triton.jit
def locate(
    tile: tl.tensor,
    rows: tl.tensor,
    width: tl.tensor,
    SEGMENTS: tl.constexpr,
    SEGMENT: tl.constexpr,
    JOINED: tl.constexpr,
) -> Segments:
    segment = (tl.cast(tile, tl.int64) * SEGMENTS + tl.arange(0, SEGMENTS))[:, None]
    if JOINED:
        return Segments(tl.zeros((SEGMENTS, 1), tl.int64), segment, tl.full((SEGMENTS, 1), True, tl.int1))
    else:
        row = segment // tl.cdiv(width, SEGMENT)
        return Segments(row, segment - row * tl.cdiv(width, SEGMENT), row < rows)


@triton.jit
def offsets(
    segments: Segments, stride: tl.tensor, length: tl.tensor, COUNT: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The offsets and mask of each segment's COUNT items, in rows of `length` items."""
    column = segments.in_row * COUNT + tl.arange(0, COUNT)[None, :]
    return segments.row * stride + column, segments.exists & (column < length)


class FormatLaunch(NamedTuple):
    launch: Launcher
    segment_length: int
    segments_a_tile: int


class SegmentedRows(NamedTuple):
    """A tensor as the rows that the kernels cut into segments."""

    tensor: Tensor
    stride: int
    rows: int
    width: int
    joined: bool

    def tiles(self, plan: FormatLaunch) -> int:
        return ceil_div(self.rows * ceil_div(self.width, plan.segment_length), plan.segments_a_tile)


def segmented_rows(x: Tensor, granule: int) -> SegmentedRows:
    elements, width = x.numel(), x.shape[-1]
    if not elements or (x.is_contiguous() and (width % granule == 0 or width == elements)):
        return SegmentedRows(x, 0, 1, elements, True)
    return SegmentedRows(*as_rows(x), elements // width, width, False)
