"""The norms for serving in Triton. A row is read whole before any of it is written, so it may be overwritten."""

import functools

import triton
import triton.language as tl
from torch import Tensor

from tilewright._kernels.formats.gpu_float8 import narrowed
from tilewright._kernels.gpu.math import aligned
from tilewright._kernels.gpu.row_planning import RowPlan, TileLimits, Tuning, plan_forward, wide_launcher
from tilewright._kernels.gpu.tiles import Tile
from tilewright._runtime.layout import alignment, as_rows, ceil_div
from tilewright._runtime.targets import Target, target_of
from tilewright._runtime.torch_internals import is_alias

_LIMITS = TileLimits(
    most_padding=1.2, smallest_block=1024, most_chunks=16, most_rows=4096, fewest_per_thread=8, unaligned_cost=2
)
_HELD = {
    "sm90": [Tuning(widest=8192, tile=4096, per_thread=16), Tuning(widest=16384, tile=4096, per_thread=32)],
    "default": [Tuning(widest=8192, tile=2048, per_thread=16)],
}
_WIDE = {"default": Tile(elements=4096, threads=512)}
_SIZES = ["x_stride", "residual_stride", "out_stride", "total_stride", "rows", "width"]


@triton.jit
def _read(x_rows: tl.tensor, residual_rows: tl.tensor, column: tl.tensor, inside: tl.tensor) -> tl.tensor:
    value = tl.load(x_rows + column, inside, 0.0).to(tl.float32)
    if residual_rows is not None:
        value += tl.load(residual_rows + column, inside, 0.0).to(tl.float32)
    return value


@triton.jit
def _affine(
    normed: tl.tensor, weight: tl.tensor, bias: tl.tensor, column: tl.tensor, width: tl.tensor, offset: tl.tensor
) -> tl.tensor:
    if weight is not None:
        normed *= tl.load(weight + column, column < width, 0.0).to(tl.float32) + offset
    if bias is not None:
        normed += tl.load(bias + column, column < width, 0.0).to(tl.float32)
    return normed


@triton.jit(do_not_specialize=_SIZES, do_not_specialize_on_alignment=["scale"])
def tw_norm_into_held(
    x: tl.tensor,
    residual: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    scale: tl.tensor,
    out: tl.tensor,
    total: tl.tensor,
    x_stride: tl.tensor,
    residual_stride: tl.tensor,
    out_stride: tl.tensor,
    total_stride: tl.tensor,
    rows: tl.tensor,
    width: tl.tensor,
    factor: tl.tensor,
    eps: tl.tensor,
    offset: tl.tensor,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    CHUNKS: tl.constexpr,
    ALIGN: tl.constexpr,
    CENTERED: tl.constexpr,
) -> None:
    """For rows that fit in registers."""
    width, row = aligned(width, ALIGN), (tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS))[:, None]
    x_rows, lanes = x + row * aligned(x_stride, ALIGN), tl.arange(0, BLOCK)[None, :]
    residual_rows = None if residual is None else residual + row * aligned(residual_stride, ALIGN)
    if scale is not None:
        factor /= tl.load(scale)
    values = ()
    sums = tl.zeros((ROWS, BLOCK), tl.float32)
    for chunk in tl.static_range(CHUNKS):
        column = chunk * BLOCK + lanes
        values = values + (_read(x_rows, residual_rows, column, (row < rows) & (column < width)),)
        sums += values[chunk] if CENTERED else values[chunk] * values[chunk]
    mean = 0.0
    if CENTERED:
        mean = tl.sum(sums, 1)[:, None] / width
        sums = tl.zeros_like(sums)
        for chunk in tl.static_range(CHUNKS):
            deviation = tl.where(chunk * BLOCK + lanes < width, values[chunk] - mean, 0.0)
            sums += deviation * deviation
    rstd = tl.rsqrt(tl.sum(sums, 1) / width + eps)[:, None]
    for chunk in tl.static_range(CHUNKS):
        column = chunk * BLOCK + lanes
        inside = (row < rows) & (column < width)
        result = _affine((values[chunk] - mean) * rstd, weight, bias, column, width, offset) * factor
        if residual is not None:
            tl.store(total + row * aligned(total_stride, ALIGN) + column, values[chunk], inside)
        tl.store(out + row * aligned(out_stride, ALIGN) + column, narrowed(result, out), inside)


@triton.jit(do_not_specialize=_SIZES, do_not_specialize_on_alignment=["scale"])
def tw_norm_into_wide(
    x: tl.tensor,
    residual: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    scale: tl.tensor,
    out: tl.tensor,
    total: tl.tensor,
    x_stride: tl.tensor,
    residual_stride: tl.tensor,
    out_stride: tl.tensor,
    total_stride: tl.tensor,
    rows: tl.tensor,
    width: tl.tensor,
    factor: tl.tensor,
    eps: tl.tensor,
    offset: tl.tensor,
    BLOCK: tl.constexpr,
    ALIGN: tl.constexpr,
    CENTERED: tl.constexpr,
) -> None:
    """A program reads its row for each sum, and again to write it."""
    width, row = aligned(width, ALIGN), tl.program_id(0).to(tl.int64)
    x_row, lanes = x + row * aligned(x_stride, ALIGN), tl.arange(0, BLOCK).to(tl.int64)
    residual_row = None if residual is None else residual + row * aligned(residual_stride, ALIGN)
    if scale is not None:
        factor /= tl.load(scale)
    mean = 0.0
    if CENTERED:
        sums = tl.zeros((BLOCK,), tl.float32)
        for first in range(0, width, BLOCK):
            sums += _read(x_row, residual_row, first + lanes, first + lanes < width)
        mean = tl.sum(sums) / width
    squares = tl.zeros((BLOCK,), tl.float32)
    for first in range(0, width, BLOCK):
        inside = first + lanes < width
        deviation = tl.where(inside, _read(x_row, residual_row, first + lanes, inside) - mean, 0.0)
        squares += deviation * deviation
    rstd = tl.rsqrt(tl.sum(squares) / width + eps)
    for first in range(0, width, BLOCK):
        column = first + lanes
        value = _read(x_row, residual_row, column, column < width)
        result = _affine((value - mean) * rstd, weight, bias, column, width, offset) * factor
        if residual is not None:
            tl.store(total + row * aligned(total_stride, ALIGN) + column, value, column < width)
        tl.store(out + row * aligned(out_stride, ALIGN) + column, narrowed(result, out), column < width)


@functools.cache
def _plan(target: Target, width: int, centered: bool) -> RowPlan:
    held = plan_forward(tw_norm_into_held, _LIMITS, _HELD, target, width, CENTERED=centered)
    return held or RowPlan(
        wide_launcher(tw_norm_into_wide, _WIDE, target, width, CENTERED=centered), 1, alignment(width)
    )


def _dense(parameter: Tensor | None) -> Tensor | None:
    return None if parameter is None else as_rows(parameter.contiguous(), alignment(parameter.shape[0]))[0]


def norm_into(
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    scale: Tensor | None,
    out: Tensor,
    total: Tensor | None,
    factor: float,
    eps: float,
    offset: float,
    centered: bool,
) -> None:
    count = x.numel()
    if not count:
        return
    width = x.shape[-1]
    rows, (launch, tile_rows, multiple, _) = count // width, _plan(target_of(x), width, centered)
    x_rows, x_stride = as_rows(x, multiple)
    residual_rows, residual_stride = (None, 0) if residual is None else as_rows(residual, multiple)
    out_rows, out_stride = (x_rows, x_stride) if out is x else as_rows(out, multiple)
    total_rows, total_stride = residual_rows, residual_stride
    if total is not None and total is not residual:
        total_rows, total_stride = as_rows(total, multiple)
    tensors = x_rows, residual_rows, _dense(weight), _dense(bias), scale, out_rows, total_rows
    sizes = x_stride, residual_stride, out_stride, total_stride, rows, width
    launch((ceil_div(rows, tile_rows),), *tensors, *sizes, factor, eps, offset)
    for target, written in ((out, out_rows), (total, total_rows)):
        if target is not None and written is not None and not is_alias(target, written):  # its rows were not aligned
            target.copy_(written.view(target.shape))
