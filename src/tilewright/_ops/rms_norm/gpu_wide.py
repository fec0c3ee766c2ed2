"""RMSNorm in Triton for rows too wide for registers, which are read twice: for their sums, and to write them."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from tilewright._kernels.gpu.launch import launcher
from tilewright._kernels.gpu.math import aligned
from tilewright._kernels.gpu.tiles import Tile
from tilewright._runtime.layout import alignment, ceil_div, next_power_of_2
from tilewright._runtime.targets import target_of

_WIDEST_UNSPLIT = 1 << 17  # up to here a forward program reads its whole row again, out of the L2 cache
_SEGMENT = 1 << 15
_MOST_SEGMENTS = 256
_RESIDENT_THREADS = 1024  # what a core surely has registers for


_FORWARD = {"sm90": Tile(elements=8192, threads=1024), "default": Tile(elements=4096, threads=512)}
_SUMS = {"default": Tile(elements=2048, threads=256)}
_BACKWARD = {"sm90": Tile(elements=1024, threads=128), "default": Tile(elements=2048, threads=256)}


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
    blocks = tl.cdiv(tl.minimum(segment, width - first), BLOCK)
    x_at, residual_at = row * x_stride, row * residual_stride
    if sums is not None:
        square_sum = _row_total(sums, row, segments, SEGMENTS)
    else:
        squares = tl.zeros((BLOCK,), tl.float32)
        for block in range(blocks):
            column = block * BLOCK + tl.arange(0, BLOCK)
            value = load_sum(x, residual, x_at + column, residual_at + column, column < width, "evict_last")
            squares += value * value
        square_sum = tl.sum(squares)
    factor = tl.rsqrt(square_sum / width + eps)
    for block in range(blocks):
        # From the end, which was read last and is the likeliest to be cached.
        column = first + (blocks - 1 - block) * BLOCK + tl.arange(0, BLOCK)
        value = load_sum(x, residual, x_at + column, residual_at + column, column < width, "evict_first")
        if residual is not None:
            tl.store(total + row * width + column, value, column < width)
        result = value * factor * load_scale(weight, column, width, offset)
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
    """One block of columns, down one group of rows."""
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
        factor = tl.rsqrt(_row_total(sums, row, segments, SEGMENTS) / width + eps)
        along = _row_total(sums + 1, row, segments, SEGMENTS) * factor / width
        normed = value * factor
        result = (grad * scale - normed * along) * factor
        if dtotal is not None:
            result += tl.load(dtotal + row * dtotal_stride + column, inside, 0.0).to(tl.float32)
        tl.store(dx + row * width + column, result, inside)
        if y is not None:
            tl.store(y + row * width + column, normed * scale, inside)
        dweight += grad * normed
    if partials is not None:
        tl.store(partials + tl.program_id(1).to(tl.int64) * width + column, dweight, inside)


def _launcher(kernel: Any, table: dict[str, Tile], x: Tensor, width: int, **constants: int) -> Any:
    target = target_of(x)
    tile = target.pick(table)
    return launcher(
        kernel, BLOCK=tile.elements, ALIGN=alignment(width), num_warps=target.warps(tile.threads), **constants
    )


def _split(width: int) -> tuple[int, int]:
    """The length of a segment, a multiple of every block, and how many a row has."""
    segment = _WIDEST_UNSPLIT if width <= _WIDEST_UNSPLIT else _SEGMENT * ceil_div(width, _SEGMENT * _MOST_SEGMENTS)
    return segment, ceil_div(width, segment)


def _sums(tensors: tuple[Any, ...], strides: tuple[int, ...], rows: int, width: int, offset: float) -> Tensor:
    x = tensors[1]
    segment, segments = _split(width)
    sums = x.new_empty((rows, segments, 2), dtype=torch.float32)
    launch = _launcher(tw_rms_norm_segment_sums, _SUMS, x, width)
    launch((rows * segments,), *tensors, sums, *strides, width, segment, segments, offset)
    return sums


def forward(*arguments: Any) -> None:
    """Takes the arguments of gpu.py's forward kernel."""
    x, residual, weight, y, total, *strides, rows, width, eps, offset = arguments
    segment, segments = _split(width)
    sums = _sums((None, x, residual, None), (0, *strides), rows, width, offset) if segments > 1 else None
    launch = _launcher(tw_rms_norm_wide_forward, _FORWARD, x, width, SEGMENTS=next_power_of_2(segments))
    launch((rows * segments,), x, residual, weight, y, total, sums, *strides, width, segment, segments, eps, offset)


def row_groups(x: Tensor, rows: int, width: int) -> int:
    """As many groups as fill the device once, since each one adds a row of partial sums."""
    target = target_of(x)
    tile = target.pick(_BACKWARD)
    return max(1, min(rows, _RESIDENT_THREADS // tile.threads * target.cores // ceil_div(width, tile.elements)))


def backward(groups: int, *arguments: Any) -> None:
    """Takes the arguments of gpu.py's backward kernel."""
    dy, _, x, residual, weight, *_, dy_stride, _, x_stride, residual_stride, rows, width, eps, offset = arguments
    sums = _sums((dy, x, residual, weight), (dy_stride, x_stride, residual_stride), rows, width, offset)
    segments = sums.shape[1]
    launch = _launcher(tw_rms_norm_wide_backward, _BACKWARD, x, width, SEGMENTS=next_power_of_2(segments))
    grid = (ceil_div(width, target_of(x).pick(_BACKWARD).elements), groups)
    launch(grid, *arguments[:8], sums, *arguments[8:14], segments, eps, offset)
