"""Gated RMSNorm in Triton. Rows that fit in registers are read once, and wider ones twice."""

import functools
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from tilewright._kernels.gpu.activations import silu_without_division
from tilewright._kernels.gpu.dependent_launch import await_earlier_kernels
from tilewright._kernels.gpu.math import aligned
from tilewright._kernels.gpu.reductions import sum_partials
from tilewright._kernels.gpu.row_planning import (
    RowPlan,
    TileLimits,
    Tuning,
    plan_backward,
    plan_forward,
    wide_launcher,
)
from tilewright._kernels.gpu.tiles import Tile
from tilewright._kernels.norms.gpu_shared import load_parameter
from tilewright._runtime.layout import alignment, as_rows, ceil_div, dense
from tilewright._runtime.targets import Target, target_of

_LIMITS = TileLimits(
    most_padding=2.0, smallest_block=1, most_chunks=1, most_rows=256, fewest_per_thread=4, unaligned_cost=2
)
_FORWARD = {"default": [Tuning(widest=8192, tile=2048, per_thread=16)]}
_BACKWARD = {
    "sm90": [Tuning(widest=4096, tile=4096, per_thread=16, resident_threads=256, stages=3)],
    "default": [Tuning(widest=4096, tile=2048, per_thread=8, resident_threads=1024)],
}
_WIDE = {"default": Tile(elements=4096, threads=512)}
_WIDE_PROGRAMS_PER_CORE = 2
_RUN_TIME = ["x_stride", "token_stride", "head_stride", "heads", "rows", "width"]


@triton.jit
def _gate_offsets(
    row: tl.tensor,
    token_stride: tl.tensor,
    head_stride: tl.tensor,
    heads: tl.tensor,
    rows: tl.tensor,
    ALIGN: tl.constexpr,
) -> tl.tensor:
    row = tl.cast(row, rows.dtype)  # a 32-bit division where that will do
    token, head = (row // heads).to(tl.int64), (row % heads).to(tl.int64)
    return token * aligned(token_stride, ALIGN) + head * aligned(head_stride, ALIGN)


@triton.jit(do_not_specialize=_RUN_TIME)
def tw_gated_rms_norm_forward(
    x: tl.tensor,
    gate: tl.tensor,
    weight: tl.tensor,
    y: tl.tensor,
    x_stride: tl.tensor,
    token_stride: tl.tensor,
    head_stride: tl.tensor,
    heads: tl.tensor,
    rows: tl.tensor,
    width: tl.tensor,
    eps: tl.tensor,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    CHUNKS: tl.constexpr,
    ALIGN: tl.constexpr,
) -> None:
    tl.static_assert(CHUNKS == 1)
    await_earlier_kernels(False)
    width, column = aligned(width, ALIGN), tl.arange(0, BLOCK)[None, :]
    row = (tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS))[:, None]
    inside = (row < rows) & (column < width)
    value = tl.load(x + row * aligned(x_stride, ALIGN) + column, inside, 0.0).to(tl.float32)
    gates = tl.load(gate + _gate_offsets(row, token_stride, head_stride, heads, rows, ALIGN) + column, inside, 0.0)
    scale = load_parameter(weight, column, column < width, 1.0)
    rstd = tl.rsqrt(tl.sum(value * value, 1) / width + eps)[:, None]
    tl.store(y + row * width + column, value * rstd * scale * silu_without_division(gates.to(tl.float32))[0], inside)


@triton.jit(do_not_specialize=["dy_stride", *_RUN_TIME])
def tw_gated_rms_norm_backward(
    dy: tl.tensor,
    x: tl.tensor,
    gate: tl.tensor,
    weight: tl.tensor,
    dx: tl.tensor,
    dgate: tl.tensor,
    partials: tl.tensor,
    dy_stride: tl.tensor,
    x_stride: tl.tensor,
    token_stride: tl.tensor,
    head_stride: tl.tensor,
    heads: tl.tensor,
    rows: tl.tensor,
    width: tl.tensor,
    eps: tl.tensor,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    CHUNKS: tl.constexpr,
    ALIGN: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    """Each program loops over many tiles, and keeps its share of the weight's gradient in registers."""
    tl.static_assert(CHUNKS == 1)
    width, column = aligned(width, ALIGN), tl.arange(0, BLOCK)[None, :]
    scale, per_column = load_parameter(weight, column, column < width, 1.0), 1.0 / width
    dweight = tl.zeros((ROWS, BLOCK), tl.float32)
    for tile in tl.range(tl.program_id(0), tl.cdiv(rows, ROWS), tl.num_programs(0), num_stages=STAGES):
        row = (tl.cast(tile, tl.int64) * ROWS + tl.arange(0, ROWS))[:, None]
        inside = (row < rows) & (column < width)
        value = tl.load(x + row * aligned(x_stride, ALIGN) + column, inside, 0.0).to(tl.float32)
        gates = tl.load(gate + _gate_offsets(row, token_stride, head_stride, heads, rows, ALIGN) + column, inside, 0.0)
        grad = tl.load(dy + row * aligned(dy_stride, ALIGN) + column, inside, 0.0).to(tl.float32)
        activation, slope = silu_without_division(gates.to(tl.float32))
        # Rows past the end must add zero to the weight's gradient even when eps is 0.
        rstd = tl.where(row < rows, tl.rsqrt(tl.sum(value * value, 1) * per_column + eps)[:, None], 0.0)
        normed, scaled = value * rstd, grad * scale
        dnormed = scaled * activation
        projection = tl.sum(dnormed * value, 1)[:, None] * (rstd * per_column)
        tl.store(dgate + row * width + column, scaled * normed * slope, inside)
        tl.store(dx + row * width + column, (dnormed - normed * projection) * rstd, inside)
        dweight += grad * activation * normed
    if partials is not None:
        tl.store(partials + tl.program_id(0) * width + column, tl.sum(dweight, 0)[None, :], column < width)


@triton.jit(do_not_specialize=["dy_stride", *_RUN_TIME])
def tw_gated_rms_norm_wide(
    dy: tl.tensor,
    x: tl.tensor,
    gate: tl.tensor,
    weight: tl.tensor,
    result: tl.tensor,
    dgate: tl.tensor,
    partials: tl.tensor,
    dy_stride: tl.tensor,
    x_stride: tl.tensor,
    token_stride: tl.tensor,
    head_stride: tl.tensor,
    heads: tl.tensor,
    rows: tl.tensor,
    width: tl.tensor,
    eps: tl.tensor,
    BLOCK: tl.constexpr,
    ALIGN: tl.constexpr,
) -> None:
    """Forward, or backward when there is a `dy`. A program adds to its own row of `partials` in memory."""
    width, part = aligned(width, ALIGN), tl.program_id(0).to(tl.int64)
    for index in range(part, rows, tl.num_programs(0)):
        row = tl.cast(index, tl.int64)
        values = x + row * aligned(x_stride, ALIGN)
        gates = gate + _gate_offsets(row, token_stride, head_stride, heads, rows, ALIGN)
        squares, projections = tl.zeros((BLOCK,), tl.float32), tl.zeros((BLOCK,), tl.float32)
        for first in range(0, width, BLOCK):
            column = first + tl.arange(0, BLOCK)
            inside = column < width
            value = tl.load(values + column, inside, 0.0).to(tl.float32)
            squares += value * value
            if dy is not None:
                grad = tl.load(dy + row * aligned(dy_stride, ALIGN) + column, inside, 0.0).to(tl.float32)
                activation = silu_without_division(tl.load(gates + column, inside, 0.0).to(tl.float32))[0]
                projections += value * (grad * load_parameter(weight, column, inside, 1.0) * activation)
        rstd = tl.rsqrt(tl.sum(squares) / width + eps)
        projection = tl.sum(projections) * rstd / width
        tl.debug_barrier()  # other threads may have stored the partial sums that this one loads

        for first in range(0, width, BLOCK):
            column = first + tl.arange(0, BLOCK)
            inside, at = column < width, row * width + column
            normed = tl.load(values + column, inside, 0.0).to(tl.float32) * rstd
            activation, slope = silu_without_division(tl.load(gates + column, inside, 0.0).to(tl.float32))
            scale = load_parameter(weight, column, inside, 1.0)
            if dy is None:
                tl.store(result + at, normed * scale * activation, inside)
            else:
                grad = tl.load(dy + row * aligned(dy_stride, ALIGN) + column, inside, 0.0).to(tl.float32)
                tl.store(dgate + at, grad * scale * normed * slope, inside)
                tl.store(result + at, (grad * scale * activation - normed * projection) * rstd, inside)
                if partials is not None:
                    sums = partials + part * width + column
                    tl.store(sums, tl.load(sums, inside & (row > part), 0.0) + grad * activation * normed, inside)


@functools.cache
def _plan_forward(target: Target, width: int) -> RowPlan | None:
    return plan_forward(tw_gated_rms_norm_forward, _LIMITS, _FORWARD, target, width)


@functools.cache
def _plan_backward(target: Target, width: int, itemsize: int) -> RowPlan | None:
    return plan_backward(tw_gated_rms_norm_backward, _LIMITS, _BACKWARD, target, width, 3 * itemsize)


class _Heads(NamedTuple):
    """Rows that are evenly spaced within a token, as in a slice of a wider projection."""

    token_stride: int
    head_stride: int
    heads: int


def _as_heads(gate: Tensor, multiple: int) -> tuple[Tensor, _Heads]:
    """`gate`, or a copy if two strides cannot describe its rows or they are not aligned as `as_rows` has them."""
    axes: list[tuple[int, int]] = []
    for size, stride in zip(gate.shape[:-1], gate.stride(), strict=False):
        if size > 1:
            joins = axes and axes[-1][1] == size * stride
            axes.append((size * axes.pop()[0] if joins else size, stride))
    if len(axes) > 2 or (multiple > 1 and (gate.data_ptr() % 16 or any(stride % multiple for _, stride in axes))):
        return gate.clone(memory_format=torch.contiguous_format), _Heads(gate.shape[-1], 0, 1)
    (_, token_stride), (heads, head_stride), *_ = *axes, (1, 0), (1, 0)
    return gate, _Heads(token_stride, head_stride, heads)


def _inputs(x: Tensor, gate: Tensor, weight: Tensor | None, eps: float) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
    """The tensors that every kernel reads, and its last arguments."""
    width = x.shape[-1]
    (x, x_stride), (gate, heads) = as_rows(x, alignment(width)), _as_heads(gate, alignment(width))
    return (x, gate, dense(weight)), (x_stride, *heads, x.numel() // width, width, eps)


def gated_rms_norm_forward(x: Tensor, gate: Tensor, weight: Tensor | None, y: Tensor, eps: float) -> None:
    if not x.numel():
        return
    target, width, (inputs, sizes) = target_of(x), x.shape[-1], _inputs(x, gate, weight, eps)
    rows = x.numel() // width
    if plan := _plan_forward(target, width):
        plan.launch((ceil_div(rows, plan.tile_rows),), *inputs, y, *sizes)
    else:
        wide_launcher(tw_gated_rms_norm_wide, _WIDE, target, width)((rows,), None, *inputs, y, None, None, 0, *sizes)


def gated_rms_norm_backward(
    dy: Tensor,
    x: Tensor,
    gate: Tensor,
    weight: Tensor | None,
    dx: Tensor,
    dgate: Tensor,
    dweight: Tensor | None,
    eps: float,
) -> None:
    if not x.numel():
        if dweight is not None:
            dweight.zero_()
        return
    target, width, (inputs, sizes) = target_of(x), x.shape[-1], _inputs(x, gate, weight, eps)
    plan = _plan_backward(target, width, x.itemsize) or RowPlan(
        wide_launcher(tw_gated_rms_norm_wide, _WIDE, target, width),
        1,
        alignment(width),
        _WIDE_PROGRAMS_PER_CORE * target.cores,
    )
    dy, dy_stride = as_rows(dy, plan.alignment)
    parts = min(ceil_div(x.numel() // width, plan.tile_rows), plan.most_programs)
    partials = None if dweight is None else x.new_empty((parts, width), dtype=torch.float32)
    plan.launch((parts,), dy, *inputs, dx, dgate, partials, dy_stride, *sizes)
    if partials is not None:
        sum_partials(partials, dweight, most_parts=plan.most_programs)
