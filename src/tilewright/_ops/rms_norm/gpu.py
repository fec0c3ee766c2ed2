"""RMSNorm in Triton, for rows that fit in registers. Wider ones are in gpu_wide.py."""

import functools

import torch
import triton
import triton.language as tl
from torch import Tensor

from tilewright._kernels.gpu.math import aligned
from tilewright._kernels.gpu.reductions import sum_partials
from tilewright._kernels.gpu.row_planning import RowPlan, TileLimits, Tuning, plan_backward, plan_forward
from tilewright._ops.rms_norm import gpu_wide
from tilewright._ops.rms_norm.gpu_wide import BackwardStrides, BackwardTensors, load_scale, load_sum
from tilewright._runtime.layout import alignment, as_rows, ceil_div, dense
from tilewright._runtime.targets import Target, target_of

_FEW_TILES = 8  # one program takes these in less time than a second launch would need to add up several

_LIMITS = TileLimits(
    most_padding=1.2,
    smallest_block=1024,
    most_chunks=16,
    most_rows=4096,
    fewest_per_thread=8,
    unaligned_cost=2,  # each element needs an address and a mask
    chunked_maxnreg=80,  # left to itself, ptxas spills to stay at 64
)
_FORWARD = {
    "sm90": [Tuning(widest=16384, tile=4096, per_thread=32)],
    "default": [Tuning(widest=8192, tile=2048, per_thread=16)],
}
_BACKWARD = {
    "sm90": [
        Tuning(widest=512, tile=4096, per_thread=16, resident_elements=4096, stages=3, prefetch_bytes=49152),
        Tuning(widest=2048, tile=2048, per_thread=16, resident_elements=4096, stages=3, prefetch_bytes=49152),
        Tuning(widest=12288, tile=4096, per_thread=16, resident_elements=5632, stages=3, prefetch_bytes=49152),
    ],
    "default": [Tuning(widest=4096, tile=2048, per_thread=8, resident_elements=8192)],
}


@triton.jit(do_not_specialize=["x_stride", "residual_stride", "rows", "width"])
def tw_rms_norm_forward(
    x: tl.tensor,
    residual: tl.tensor,
    weight: tl.tensor,
    y: tl.tensor,
    total: tl.tensor,
    x_stride: tl.tensor,
    residual_stride: tl.tensor,
    rows: tl.tensor,
    width: tl.tensor,
    eps: tl.tensor,
    offset: tl.tensor,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    CHUNKS: tl.constexpr,
    ALIGN: tl.constexpr,
) -> None:
    width, x_stride, residual_stride = aligned(width, ALIGN), aligned(x_stride, ALIGN), aligned(residual_stride, ALIGN)
    row = (tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS))[:, None]
    # The sum's barrier would hold the weight's load back. Only 16-bit rows leave the registers to request it first.
    EARLY_WEIGHT: tl.constexpr = weight is not None and residual is None and weight.dtype.element_ty.itemsize == 2
    values = ()
    scales = ()
    squares = tl.zeros((ROWS, BLOCK), tl.float32)
    for chunk in tl.static_range(CHUNKS):
        column = (chunk * BLOCK + tl.arange(0, BLOCK))[None, :]
        if EARLY_WEIGHT:
            scales = scales + (tl.load(weight + column, column < width, 0.0, eviction_policy="evict_last"),)
        inside = (row < rows) & (column < width)
        value = load_sum(x, residual, row * x_stride + column, row * residual_stride + column, inside)
        values = values + (value,)
        squares += value * value
    rstd = tl.rsqrt(tl.sum(squares, 1) / width + eps)[:, None]
    for chunk in tl.static_range(CHUNKS):
        column = (chunk * BLOCK + tl.arange(0, BLOCK))[None, :]
        inside = (row < rows) & (column < width)
        if residual is not None:
            tl.store(total + row * width + column, values[chunk], inside)
        scale = scales[chunk].to(tl.float32) + offset if EARLY_WEIGHT else load_scale(weight, column, width, offset)
        tl.store(y + row * width + column, values[chunk] * rstd * scale, inside)


@triton.jit(do_not_specialize=["dy_stride", "dtotal_stride", "x_stride", "residual_stride", "rows", "width"])
def tw_rms_norm_backward(
    dy: tl.tensor,
    dtotal: tl.tensor,
    x: tl.tensor,
    residual: tl.tensor,
    weight: tl.tensor,
    dx: tl.tensor,
    y: tl.tensor,
    partials: tl.tensor,
    dy_stride: tl.tensor,
    dtotal_stride: tl.tensor,
    x_stride: tl.tensor,
    residual_stride: tl.tensor,
    rows: tl.tensor,
    width: tl.tensor,
    eps: tl.tensor,
    offset: tl.tensor,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    CHUNKS: tl.constexpr,
    ALIGN: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    """Each program loops over many tiles, and keeps its share of the weight gradient in registers."""
    width, x_stride, residual_stride = aligned(width, ALIGN), aligned(x_stride, ALIGN), aligned(residual_stride, ALIGN)
    dy_stride, dtotal_stride = aligned(dy_stride, ALIGN), aligned(dtotal_stride, ALIGN)
    lanes = tl.arange(0, BLOCK)[None, :]
    scales = ()
    dweights = ()
    for chunk in tl.static_range(CHUNKS):
        scales = scales + (load_scale(weight, chunk * BLOCK + lanes, width, offset),)
        dweights = dweights + (tl.zeros((ROWS, BLOCK), tl.float32),)

    for tile in tl.range(tl.program_id(0), tl.cdiv(rows, ROWS), tl.num_programs(0), num_stages=STAGES):
        row = (tl.cast(tile, tl.int64) * ROWS + tl.arange(0, ROWS))[:, None]
        values = ()
        grads = ()
        squares = tl.zeros((ROWS, BLOCK), tl.float32)
        projection = tl.zeros((ROWS, BLOCK), tl.float32)
        for chunk in tl.static_range(CHUNKS):
            column = chunk * BLOCK + lanes
            inside = (row < rows) & (column < width)
            value = load_sum(x, residual, row * x_stride + column, row * residual_stride + column, inside)
            grad = tl.load(dy + row * dy_stride + column, inside, 0.0).to(tl.float32)
            values, grads = values + (value,), grads + (grad,)
            squares += value * value
            projection += value * (grad * scales[chunk])
        # Rows past the end must add zero to the weight gradient even when eps is 0.
        rstd = tl.where(row < rows, tl.rsqrt(tl.sum(squares, 1) / width + eps)[:, None], 0.0)
        mean_projection = tl.sum(projection, 1)[:, None] * rstd / width
        updated = ()
        for chunk in tl.static_range(CHUNKS):
            column = chunk * BLOCK + lanes
            inside = (row < rows) & (column < width)
            normed = values[chunk] * rstd
            result = (grads[chunk] * scales[chunk] - normed * mean_projection) * rstd
            if dtotal is not None:
                result += tl.load(dtotal + row * dtotal_stride + column, inside, 0.0).to(tl.float32)
            tl.store(dx + row * width + column, result, inside)
            if y is not None:
                tl.store(y + row * width + column, normed * scales[chunk], inside)
            updated = updated + (dweights[chunk] + grads[chunk] * normed,)
        dweights = updated

    if partials is not None:
        for chunk in tl.static_range(CHUNKS):
            columns = chunk * BLOCK + tl.arange(0, BLOCK)
            tl.store(partials + tl.program_id(0) * width + columns, tl.sum(dweights[chunk], 0), columns < width)


@functools.cache
def _plan_forward(target: Target, width: int) -> RowPlan | None:
    return plan_forward(tw_rms_norm_forward, _LIMITS, _FORWARD, target, width)


@functools.cache
def _plan_backward(target: Target, width: int, element_bytes: int) -> RowPlan | None:
    # Unaligned rows need an address and a mask for each element, and run out of registers sooner.
    if width % 8 and width > 4096:
        return None
    return plan_backward(tw_rms_norm_backward, _LIMITS, _BACKWARD, target, width, element_bytes)


def rms_norm_forward(
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor | None,
    y: Tensor,
    total: Tensor | None,
    eps: float,
    offset: float,
) -> None:
    count = x.numel()
    if not count:
        return
    width = x.shape[-1]
    rows = count // width
    plan = _plan_forward(target_of(x), width)
    multiple = plan.alignment if plan else alignment(width)
    x, x_stride = as_rows(x, multiple)
    residual, residual_stride = (None, 0) if residual is None else as_rows(residual, multiple)
    arguments = (x, residual, dense(weight), y, total, x_stride, residual_stride, rows, width, eps, offset)
    if plan:
        plan.launch((-(-rows // plan.tile_rows),), *arguments)
    else:
        gpu_wide.forward(*arguments)


def rms_norm_backward(
    dy: Tensor,
    dtotal: Tensor | None,
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor | None,
    dx: Tensor,
    y: Tensor | None,
    dweight: Tensor | None,
    eps: float,
    offset: float,
) -> None:
    count = x.numel()
    if not count:
        if dweight is not None:
            dweight.zero_()
        return
    width = x.shape[-1]
    rows = count // width
    element_bytes = dy.itemsize + x.itemsize * (1 + (dtotal is not None) + (residual is not None))
    plan = _plan_backward(target_of(x), width, element_bytes)
    multiple = plan.alignment if plan else alignment(width)
    dy, dy_stride = as_rows(dy, multiple)
    x, x_stride = as_rows(x, multiple)
    dtotal, dtotal_stride = (None, 0) if dtotal is None else as_rows(dtotal, multiple)
    residual, residual_stride = (None, 0) if residual is None else as_rows(residual, multiple)

    if plan:
        tiles = ceil_div(rows, plan.tile_rows)
        parts = 1 if tiles <= _FEW_TILES else min(tiles, plan.most_programs)
    else:
        grid = gpu_wide.backward_grid(x, rows, width)
        parts = grid.parts
    # A lone part is the whole gradient.
    partials = dweight if dweight is None or parts == 1 else x.new_empty((parts, width), dtype=torch.float32)
    tensors = BackwardTensors(dy, dtotal, x, residual, dense(weight), dx, y, partials)
    strides = BackwardStrides(dy_stride, dtotal_stride, x_stride, residual_stride)
    if plan:
        plan.launch((parts,), *tensors, *strides, rows, width, eps, offset)
    else:
        gpu_wide.backward(grid, tensors, strides, rows, width, eps, offset)
    if dweight is not None and partials is not None and parts > 1:
        sum_partials(partials, dweight, most_parts=plan.most_programs if plan else 0)
