"""LayerNorm in Triton for runs too wide for registers, which are read twice: for their sums, and to write them."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from tilewright._kernels.gpu.math import aligned
from tilewright._kernels.gpu.row_planning import WideGrid, wide_backward_grid, wide_launcher, wide_segments
from tilewright._kernels.gpu.tiles import Tile
from tilewright._kernels.norms.gpu_shared import (
    SEGMENT_SLOTS,
    BackwardInputs,
    ForwardTensors,
    activated,
    before_activation,
    load_parameter,
    load_segment_pairs,
    merge_moments,
    run_moments,
)
from tilewright._runtime.targets import target_of

_FORWARD = {"sm90": Tile(elements=8192, threads=1024), "default": Tile(elements=4096, threads=512)}
_SUMS = {"default": Tile(elements=2048, threads=256)}
_BACKWARD = {"default": Tile(elements=2048, threads=256)}


@triton.jit(do_not_specialize=["x_stride", "groups", "width", "segment", "segments"])
def tw_layer_norm_segment_moments(
    x: tl.tensor,
    pairs: tl.tensor,
    x_stride: tl.tensor,
    groups: tl.tensor,
    width: tl.tensor,
    segment: tl.tensor,
    segments: tl.tensor,
    BLOCK: tl.constexpr,
    ALIGN: tl.constexpr,
) -> None:
    width, segment = aligned(width, ALIGN), aligned(segment, BLOCK)
    piece = tl.program_id(0).to(tl.int64)
    unit, first = piece // segments, piece % segments * segment
    source = x + unit // groups * aligned(x_stride, ALIGN) + unit % groups * width + first
    pivot, shift, squares = run_moments(source, tl.minimum(segment, width - first).to(tl.int32), BLOCK)
    tl.store(pairs + 2 * piece, pivot + shift)
    tl.store(pairs + 2 * piece + 1, squares)


@triton.jit(do_not_specialize=["x_stride", "groups", "width", "segment", "segments"])
def tw_layer_norm_wide_forward(
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    y: tl.tensor,
    means: tl.tensor,
    rstds: tl.tensor,
    pairs: tl.tensor,
    x_stride: tl.tensor,
    groups: tl.tensor,
    width: tl.tensor,
    segment: tl.tensor,
    segments: tl.tensor,
    eps: tl.tensor,
    BLOCK: tl.constexpr,
    ALIGN: tl.constexpr,
    SILU: tl.constexpr,
) -> None:
    width, segment = aligned(width, ALIGN), aligned(segment, BLOCK)
    piece = tl.program_id(0).to(tl.int64)
    unit, first = piece // segments, piece % segments * segment
    channel = unit % groups * width + first
    source, target = x + unit // groups * aligned(x_stride, ALIGN) + channel, y + unit * width + first
    count = tl.minimum(segment, width - first).to(tl.int32)
    if pairs is None:
        pivot, shift, squares = run_moments(source, count, BLOCK)
    else:
        pivot, shift, squares = merge_moments(pairs + 2 * unit * segments, width, segment, segments)
    rstd = tl.rsqrt(squares / width + eps)
    tl.store(means + unit, pivot + shift, first == 0)
    tl.store(rstds + unit, rstd, first == 0)
    steps = tl.cdiv(count, BLOCK)
    for step in range(steps):
        # From the end, which was read last and is the likeliest to be cached.
        column = (steps - 1 - step) * BLOCK + tl.arange(0, BLOCK)
        value = tl.load(source + column, column < count, 0.0, eviction_policy="evict_first").to(tl.float32)
        z = (value - pivot - shift) * rstd * load_parameter(weight, channel + column, column < count, 1.0)
        z += load_parameter(bias, channel + column, column < count, 0.0)
        tl.store(target + column, activated(z, SILU), column < count, eviction_policy="evict_first")


@triton.jit(do_not_specialize=["dy_stride", "x_stride", "groups", "width", "segment", "segments"])
def tw_layer_norm_segment_sums(
    dy: tl.tensor,
    x: tl.tensor,
    means: tl.tensor,
    rstds: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    pairs: tl.tensor,
    normed_sums: tl.tensor,
    dy_stride: tl.tensor,
    x_stride: tl.tensor,
    groups: tl.tensor,
    width: tl.tensor,
    segment: tl.tensor,
    segments: tl.tensor,
    BLOCK: tl.constexpr,
    ALIGN: tl.constexpr,
    SILU: tl.constexpr,
) -> None:
    """For one segment of one run: the sums of g · weight, of that times the normalised x, and of the latter alone."""
    width, x_stride, dy_stride = aligned(width, ALIGN), aligned(x_stride, ALIGN), aligned(dy_stride, ALIGN)
    piece = tl.program_id(0).to(tl.int64)
    unit, first = piece // segments, piece % segments * aligned(segment, BLOCK)
    row, mean, rstd = unit // groups, tl.load(means + unit), tl.load(rstds + unit)
    grad_sum = tl.zeros((BLOCK,), tl.float32)
    projection = tl.zeros((BLOCK,), tl.float32)
    normed_sum = tl.zeros((BLOCK,), tl.float32)
    for start in range(first, tl.minimum(first + segment, width), BLOCK):
        column = start + tl.arange(0, BLOCK)
        channel, inside = unit % groups * width + column, column < width
        normed = (tl.load(x + row * x_stride + channel, inside, 0.0).to(tl.float32) - mean) * rstd
        grad = tl.load(dy + row * dy_stride + channel, inside, 0.0).to(tl.float32)
        scale = load_parameter(weight, channel, inside, 1.0)
        scaled = scale * before_activation(grad, normed, scale, load_parameter(bias, channel, inside, 0.0), SILU)
        grad_sum += scaled
        projection += scaled * normed
        normed_sum += tl.where(inside, normed, 0.0)
    tl.store(pairs + 2 * piece, tl.sum(grad_sum))
    tl.store(pairs + 2 * piece + 1, tl.sum(projection))
    if normed_sums is not None:
        tl.store(normed_sums + piece, tl.sum(normed_sum))


@triton.jit(do_not_specialize=["dy_stride", "x_stride", "rows", "groups", "width", "segments"])
def tw_layer_norm_wide_backward(
    dy: tl.tensor,
    x: tl.tensor,
    means: tl.tensor,
    rstds: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    pairs: tl.tensor,
    normed_sums: tl.tensor,
    dx: tl.tensor,
    partials: tl.tensor,
    dy_stride: tl.tensor,
    x_stride: tl.tensor,
    rows: tl.tensor,
    groups: tl.tensor,
    width: tl.tensor,
    segments: tl.tensor,
    BLOCK: tl.constexpr,
    ALIGN: tl.constexpr,
    SILU: tl.constexpr,
    SPLIT: tl.constexpr,
) -> None:
    """One block of columns, down one part of the rows."""
    width, x_stride, dy_stride = aligned(width, ALIGN), aligned(x_stride, ALIGN), aligned(dy_stride, ALIGN)
    tiles_across, channels = tl.cdiv(width, BLOCK), groups.to(tl.int64) * width
    group = (tl.program_id(0) // tiles_across).to(tl.int64)
    column = (tl.program_id(0) % tiles_across).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    channel, inside = group * width + column, column < width
    scale, shift = load_parameter(weight, channel, inside, 1.0), load_parameter(bias, channel, inside, 0.0)
    dweight = tl.zeros((BLOCK,), tl.float32)
    dbias = tl.zeros((BLOCK,), tl.float32)
    for step in range(tl.program_id(1), rows, tl.num_programs(1)):
        row = tl.cast(rows - 1 - step, tl.int64)  # the last rows are still cached from their sums
        unit = row * groups + group
        value = tl.load(x + row * x_stride + channel, inside, 0.0).to(tl.float32)
        grad = tl.load(dy + row * dy_stride + channel, inside, 0.0).to(tl.float32)
        rstd = tl.load(rstds + unit)
        normed = (value - tl.load(means + unit)) * rstd
        if SPLIT:
            grad_sums, projections = load_segment_pairs(pairs + 2 * unit * segments, segments)
            grad_sum, projection = tl.sum(grad_sums), tl.sum(projections)
        else:
            grad_sum, projection = tl.load(pairs + 2 * unit), tl.load(pairs + 2 * unit + 1)
        if normed_sums is not None:
            index = tl.arange(0, SEGMENT_SLOTS if SPLIT else 1)
            mean_error = tl.sum(tl.load(normed_sums + unit * segments + index, index < segments, 0.0)) / width
            normed, projection = normed - mean_error, projection - mean_error * grad_sum
        grad = before_activation(grad, normed, scale, shift, SILU)
        result = (grad * scale - grad_sum / width - normed * (projection / width)) * rstd
        tl.store(dx + row * channels + channel, result, inside)
        dweight += grad * normed
        dbias += grad
    if partials is not None:
        tl.store(partials + tl.program_id(1) * 2 * channels + channel, dbias, inside)
        tl.store(partials + (tl.program_id(1) * 2 + 1) * channels + channel, dweight, inside)


def forward(tensors: ForwardTensors, x_stride: int, rows: int, groups: int, width: int, eps: float, silu: bool) -> None:
    target, pairs = target_of(tensors.x), None
    segment, segments = wide_segments(width)
    grid, sizes = (rows * groups * segments,), (x_stride, groups, width, segment, segments)
    if segments > 1:
        pairs = tensors.x.new_empty((*grid, 2), dtype=torch.float32)
        wide_launcher(tw_layer_norm_segment_moments, _SUMS, target, width)(grid, tensors.x, pairs, *sizes)
    wide_launcher(tw_layer_norm_wide_forward, _FORWARD, target, width, SILU=silu)(grid, *tensors, pairs, *sizes, eps)


def backward_grid(x: Tensor, rows: int, groups: int, width: int) -> WideGrid:
    return wide_backward_grid(_BACKWARD, target_of(x), rows, width, groups)


def backward(
    grid: WideGrid,
    inputs: BackwardInputs,
    dx: Tensor,
    partials: Tensor | None,
    dy_stride: int,
    x_stride: int,
    rows: int,
    groups: int,
    width: int,
    silu: bool,
) -> None:
    target, strides = target_of(dx), (dy_stride, x_stride)
    segment, segments = wide_segments(width)
    pairs = dx.new_empty((rows * groups * segments, 2), dtype=torch.float32)
    # They give what rounding took from the saved means. Only float32 data is fine enough to show it.
    normed_sums = pairs.new_empty(len(pairs)) if dx.dtype == torch.float32 else None
    launch = wide_launcher(tw_layer_norm_segment_sums, _SUMS, target, width, SILU=silu)
    launch((len(pairs),), *inputs, pairs, normed_sums, *strides, groups, width, segment, segments)
    launch = wide_launcher(tw_layer_norm_wide_backward, _BACKWARD, target, width, SILU=silu, SPLIT=segments > 1)
    launch(
        (grid.tiles_across, grid.parts),
        *inputs,
        pairs,
        normed_sums,
        dx,
        partials,
        *strides,
        rows,
        groups,
        width,
        segments,
    )
