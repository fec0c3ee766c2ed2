"""RMSNorm in Triton for rows too wide for registers, which are read twice: for their sums, and to write them."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from tilewright._kernels.gpu.math import aligned
from tilewright._kernels.gpu.row_planning import WideGrid, wide_backward_grid, wide_launcher, wide_segments
from tilewright._kernels.gpu.tiles import Tile
from tilewright._runtime.layout import next_power_of_2
from tilewright._runtime.targets import target_of

_FORWARD = {"sm90": Tile(elements=8192, threads=1024), "default": Tile(elements=4096, threads=512)}
_SUMS = {"default": Tile(elements=2048, threads=256)}
_BACKWARD = {"sm90": Tile(elements=1024, threads=128), "default": Tile(elements=2048, threads=256)}


class BackwardTensors(NamedTuple):
    """The first arguments of a backward kernel, in order."""

    dy: Tensor
    dtotal: Tensor | None
    x: Tensor
    residual: Tensor | None
    weight: Tensor | None
    dx: Tensor
    y: Tensor | None
    partials: Tensor | None


class BackwardStrides(NamedTuple):
    """From one row to the next, in the backward kernels' order."""

    dy: int
    dtotal: int
    x: int
    residual: int


@triton.jit
def load_sum(
    x: tl.tensor,
    residual: tl.tensor,
    x_at: tl.tensor,
    residual_at: tl.tensor,
    inside: tl.tensor,
    EVICT: tl.constexpr = None,
) -> tl.tensor:
    value = tl.load(x + x_at, inside, 0.0, eviction_policy=EVICT).to(tl.float32)
    if residual is not None:
        value += tl.load(residual + residual_at, inside, 0.0, eviction_policy=EVICT).to(tl.float32)
    return value


@triton.jit
def load_scale(weight: tl.tensor, column: tl.tensor, width: tl.tensor, offset: tl.tensor) -> tl.tensor:
    if weight is not None:
        scale = tl.load(weight + column, column < width, 0.0).to(tl.float32) + offset
    else:
        scale = tl.full(column.shape, 1.0, tl.float32)
    return scale


@triton.jit(do_not_specialize=["dy_stride", "x_stride", "residual_stride", "width", "segment", "segments"])
def tw_rms_norm_segment_sums(
    dy: tl.tensor,
    x: tl.tensor,
    residual: tl.tensor,
    weight: tl.tensor,
    sums: tl.tensor,
    dy_stride: tl.tensor,
    x_stride: tl.tensor,
    residual_stride: tl.tensor,
    width: tl.tensor,
    segment: tl.tensor,
    segments: tl.tensor,
    offset: tl.tensor,
    BLOCK: tl.constexpr,
    ALIGN: tl.constexpr,
) -> None:
    """For one segment of one row: the sum of x², and with `dy` the sum of x · dy · scale."""
    width, x_stride, residual_stride = aligned(width, ALIGN), aligned(x_stride, ALIGN), aligned(residual_stride, ALIGN)
    piece = tl.program_id(0).to(tl.int64)
    row, first = piece // segments, piece % segments * aligned(segment, BLOCK)
    squares = tl.zeros((BLOCK,), tl.float32)
    projection = tl.zeros((BLOCK,), tl.float32)
    for start in range(first, tl.minimum(first + segment, width), BLOCK):
        column = start + tl.arange(0, BLOCK)
        value = load_sum(x, residual, row * x_stride + column, row * residual_stride + column, column < width)
        squares += value * value
        if dy is not None:
            grad = tl.load(dy + row * aligned(dy_stride, ALIGN) + column, column < width, 0.0).to(tl.float32)
            projection += value * (grad * load_scale(weight, column, width, offset))
    tl.store(sums + 2 * piece, tl.sum(squares))
    if dy is not None:
        tl.store(sums + 2 * piece + 1, tl.sum(projection))


@triton.jit
def _row_total(sums: tl.tensor, row: tl.tensor, segments: tl.tensor, SEGMENTS: tl.constexpr) -> tl.tensor:
    index = tl.arange(0, SEGMENTS)
    return tl.sum(tl.load(sums + 2 * (row * segments + index), index < segments, 0.0))


@triton.jit(do_not_specialize=["x_stride", "residual_stride", "width", "segment", "segments"])
def tw_rms_norm_wide_forward(
    x: tl.tensor,
    residual: tl.tensor,
    weight: tl.tensor,
    y: tl.tensor,
    total: tl.tensor,
    sums: tl.tensor,
    x_stride: tl.tensor,
    residual_stride: tl.tensor,
    width: tl.tensor,
    segment: tl.tensor,
    segments: tl.tensor,
    eps: tl.tensor,
    offset: tl.tensor,
    BLOCK: tl.constexpr,
    SEGMENTS: tl.constexpr,
    ALIGN: tl.constexpr,
) -> None:
    width, x_stride, residual_stride = aligned(width, ALIGN), aligned(x_stride, ALIGN), aligned(residual_stride, ALIGN)
    piece = tl.program_id(0).to(tl.int64)
    row, first = piece // segments, piece % segments * aligned(segment, BLOCK)
    steps = tl.cdiv(tl.minimum(segment, width - first), BLOCK)
    x_at, residual_at = row * x_stride, row * residual_stride
    if sums is not None:
        square_sum = _row_total(sums, row, segments, SEGMENTS)
    else:
        squares = tl.zeros((BLOCK,), tl.float32)
        for step in range(steps):
            column = step * BLOCK + tl.arange(0, BLOCK)
            value = load_sum(x, residual, x_at + column, residual_at + column, column < width, "evict_last")
            squares += value * value
        square_sum = tl.sum(squares)
    rstd = tl.rsqrt(square_sum / width + eps)
    for step in range(steps):
        # From the end, which was read last and is the likeliest to be cached.
        column = first + (steps - 1 - step) * BLOCK + tl.arange(0, BLOCK)
        value = load_sum(x, residual, x_at + column, residual_at + column, column < width, "evict_first")
        if residual is not None:
            tl.store(total + row * width + column, value, column < width)
        result = value * rstd * load_scale(weight, column, width, offset)
        tl.store(y + row * width + column, result, column < width, eviction_policy="evict_first")


@triton.jit(
    do_not_specialize=["dy_stride", "dtotal_stride", "x_stride", "residual_stride", "rows", "width", "segments"]
)
def tw_rms_norm_wide_backward(
    dy: tl.tensor,
    dtotal: tl.tensor,
    x: tl.tensor,
    residual: tl.tensor,
    weight: tl.tensor,
    dx: tl.tensor,
    y: tl.tensor,
    partials: tl.tensor,
    sums: tl.tensor,
    dy_stride: tl.tensor,
    dtotal_stride: tl.tensor,
    x_stride: tl.tensor,
    residual_stride: tl.tensor,
    rows: tl.tensor,
    width: tl.tensor,
    segments: tl.tensor,
    eps: tl.tensor,
    offset: tl.tensor,
    BLOCK: tl.constexpr,
    SEGMENTS: tl.constexpr,
    ALIGN: tl.constexpr,
) -> None:
    """One block of columns, down one part of the rows."""
    width, x_stride, residual_stride = aligned(width, ALIGN), aligned(x_stride, ALIGN), aligned(residual_stride, ALIGN)
    dy_stride, dtotal_stride = aligned(dy_stride, ALIGN), aligned(dtotal_stride, ALIGN)
    column = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    inside = column < width
    scale = load_scale(weight, column, width, offset)
    dweight = tl.zeros((BLOCK,), tl.float32)
    for step in range(tl.program_id(1), rows, tl.num_programs(1)):
        row = tl.cast(rows - 1 - step, tl.int64)  # the last rows are still cached from their sums
        value = load_sum(x, residual, row * x_stride + column, row * residual_stride + column, inside)
        grad = tl.load(dy + row * dy_stride + column, inside, 0.0).to(tl.float32)
        rstd = tl.rsqrt(_row_total(sums, row, segments, SEGMENTS) / width + eps)
        mean_projection = _row_total(sums + 1, row, segments, SEGMENTS) * rstd / width
        normed = value * rstd
        result = (grad * scale - normed * mean_projection) * rstd
        if dtotal is not None:
            result += tl.load(dtotal + row * dtotal_stride + column, inside, 0.0).to(tl.float32)
        tl.store(dx + row * width + column, result, inside)
        if y is not None:
            tl.store(y + row * width + column, normed * scale, inside)
        dweight += grad * normed
    if partials is not None:
        tl.store(partials + tl.program_id(1).to(tl.int64) * width + column, dweight, inside)


def forward(
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor | None,
    y: Tensor,
    total: Tensor | None,
    x_stride: int,
    residual_stride: int,
    rows: int,
    width: int,
    eps: float,
    offset: float,
) -> None:
    target, sums = target_of(x), None
    segment, segments = wide_segments(width)
    grid, sizes = (rows * segments,), (x_stride, residual_stride, width, segment, segments)
    if segments > 1:
        sums = x.new_empty((rows, segments, 2), dtype=torch.float32)
        launch = wide_launcher(tw_rms_norm_segment_sums, _SUMS, target, width)
        launch(grid, None, x, residual, None, sums, 0, *sizes, offset)  # no dy, so no weight either
    launch = wide_launcher(tw_rms_norm_wide_forward, _FORWARD, target, width, SEGMENTS=next_power_of_2(segments))
    launch(grid, x, residual, weight, y, total, sums, *sizes, eps, offset)


def backward_grid(x: Tensor, rows: int, width: int) -> WideGrid:
    return wide_backward_grid(_BACKWARD, target_of(x), rows, width)


def backward(
    grid: WideGrid, tensors: BackwardTensors, strides: BackwardStrides, rows: int, width: int, eps: float, offset: float
) -> None:
    target = target_of(tensors.x)
    segment, segments = wide_segments(width)
    sums = tensors.x.new_empty((rows, segments, 2), dtype=torch.float32)
    sizes = (strides.dy, strides.x, strides.residual, width, segment, segments)
    launch = wide_launcher(tw_rms_norm_segment_sums, _SUMS, target, width)
    launch((rows * segments,), tensors.dy, tensors.x, tensors.residual, tensors.weight, sums, *sizes, offset)
    launch = wide_launcher(tw_rms_norm_wide_backward, _BACKWARD, target, width, SEGMENTS=next_power_of_2(segments))
    launch((grid.tiles_across, grid.parts), *tensors, sums, *strides, rows, width, segments, eps, offset)
