"""The row skeleton in Triton. A program takes one tile: several narrow rows, or a piece of a wide one.

A row that fits a tile is finished at once. The pieces of a wider one leave their sums for a second, small kernel.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from tilewright._C import Launcher
from tilewright._kernels.gpu.dependent_launch import await_earlier_kernels
from tilewright._kernels.gpu.launch import launcher
from tilewright._kernels.gpu.math import LARGEST, aligned, exp
from tilewright._kernels.gpu.reductions import reduce_loss
from tilewright._ops.losses.arguments import check_range
from tilewright._ops.losses.gpu_functions import NONE, mean_count
from tilewright._ops.losses.rows import gpu_formulas, primitives
from tilewright._ops.losses.rows.gpu_formulas import RowLossFormula, RowSummary
from tilewright._runtime.layout import alignment, as_rows, ceil_div, next_power_of_2
from tilewright._runtime.targets import Target, target_of


class _RowLossTile(NamedTuple):
    widest_row: int  # that one program takes whole
    elements: int  # of a program
    per_thread: int


_FORWARD = {
    "nvidia": _RowLossTile(widest_row=8192, elements=2048, per_thread=32),
    "default": _RowLossTile(widest_row=4096, elements=2048, per_thread=8),
}
_BACKWARD = {
    "nvidia": _RowLossTile(widest_row=2048, elements=2048, per_thread=16),
    "default": _RowLossTile(widest_row=2048, elements=2048, per_thread=8),
}
_MERGED_ROWS = 4
_RUN_TIME = ["x_stride", "y_stride", "z_stride", "rows", "width", "pieces", "reduces"]


@triton.jit
def _read_tile(
    operands: tl.tuple, strides: tl.tuple, row: tl.tensor, column: tl.tensor, inside: tl.tensor, ALIGN: tl.constexpr
) -> tuple:
    x = ()
    for slot in tl.static_range(len(operands)):
        x = x + (tl.load(operands[slot] + row * aligned(strides[slot], ALIGN) + column, inside).to(tl.float32),)
    return x


@triton.jit
def _read_side(side: tl.tensor, fill: tl.tensor, row: tl.tensor, rows: tl.tensor) -> tl.tensor:
    if side is None:
        values = tl.cast(fill, tl.float32)
    else:
        values = tl.load(side + row, row < rows).to(tl.float32)
    return values


@triton.jit
def _load_label_logit(
    logits: tl.tensor, stride: tl.tensor, label: tl.tensor, row: tl.tensor, rows: tl.tensor, width: tl.tensor
) -> tl.tensor:
    """The label's logit; NaN for a label out of range."""
    return tl.load(logits + row * stride + label, (row < rows) & (label >= 0) & (label < width), float("nan")).to(
        tl.float32
    )


@triton.jit
def _write_summary(
    summary: RowSummary, out: tl.tensor, saved: tl.tensor, row: tl.tensor, rows: tl.tensor, reduces: tl.tensor
) -> None:
    tl.store(saved + row, summary.side_derivative, row < rows)
    for k in tl.static_range(3):
        tl.store(saved + (k + 1) * rows.to(tl.int64) + row, summary.saved[k], row < rows)
    if reduces != 0:
        tl.store(out + tl.program_id(0), tl.sum(tl.where(row < rows, summary.loss, 0.0)))
    else:
        tl.store(out + row, summary.loss, row < rows)


@triton.jit(do_not_specialize=_RUN_TIME)
def tw_row_loss_forward(
    operands: tl.tuple,
    side: tl.tensor,
    labels: tl.tensor,
    out: tl.tensor,
    saved: tl.tensor,
    x_stride: tl.tensor,
    y_stride: tl.tensor,
    z_stride: tl.tensor,
    rows: tl.tensor,
    width: tl.tensor,
    pieces: tl.tensor,
    reduces: tl.tensor,
    fill: tl.tensor,
    constant: tl.tensor,
    TERMS: tl.constexpr,
    SUMMARY: tl.constexpr,
    SOFTMAX: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    ALIGN: tl.constexpr,
) -> None:
    """Without SUMMARY, a program takes a piece of one row, and leaves its max and sums in `out`."""
    await_earlier_kernels()
    program, width = tl.program_id(0), aligned(width, ALIGN)
    if SUMMARY is None:
        top, left = program // pieces, (program % pieces).to(width.dtype) * BLOCK
    else:
        top, left = program, 0
    row, column = top.to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None], left + tl.arange(0, BLOCK)[None, :]
    inside = (row < rows) & (column < width)
    x = _read_tile(operands, (x_stride, y_stride, z_stride), row, column, inside, ALIGN)
    sides = _read_side(side, fill, row, rows)

    row_max, label_logit = 0.0, 0.0
    if SOFTMAX:
        visible = inside
        if labels is not None:
            label = tl.load(labels + row, row < rows)
            visible &= column != label.to(column.dtype)
            if SUMMARY is not None:
                label_logit = _load_label_logit(operands[0], x_stride, label, row, rows, width)
        x = (tl.where(visible, x[0], float("-inf")),) + x[1:]
        # It stays finite, so that x - row_max is no NaN.
        row_max = tl.minimum(tl.maximum(tl.max(x[0], 1, keep_dims=True), -LARGEST), LARGEST)
    terms, sums = TERMS(x, sides, row_max), ()
    for k in tl.static_range(len(terms)):
        # A softmax's hidden logits already add nothing.
        sums = sums + (tl.sum(terms[k] if SOFTMAX else tl.where(inside, terms[k], 0.0), 1, keep_dims=True),)

    if SUMMARY is None:
        totals = (row_max,) + sums
        for k in tl.static_range(len(totals)):
            tl.store(out + (k * rows.to(tl.int64) + row) * pieces + program % pieces, totals[k])
    else:
        _write_summary(SUMMARY(sums, sides, row_max, label_logit, constant), out, saved, row, rows, reduces)


@triton.jit(do_not_specialize=["x_stride", "rows", "width", "pieces", "reduces"])
def tw_row_loss_merge(
    totals: tl.tensor,
    logits: tl.tensor,
    side: tl.tensor,
    labels: tl.tensor,
    out: tl.tensor,
    saved: tl.tensor,
    x_stride: tl.tensor,
    rows: tl.tensor,
    width: tl.tensor,
    pieces: tl.tensor,
    reduces: tl.tensor,
    fill: tl.tensor,
    constant: tl.tensor,
    SUMMARY: tl.constexpr,
    SUMS: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    await_earlier_kernels()
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    label_logit = 0.0
    if labels is not None:
        label_logit = _load_label_logit(logits, x_stride, tl.load(labels + row, row < rows), row, rows, width)
    row_max, sums = tl.full((ROWS, 1), -LARGEST, tl.float32), ()
    for _ in tl.static_range(SUMS):
        sums = sums + (tl.zeros((ROWS, 1), tl.float32),)
    for first in range(0, pieces, BLOCK):
        piece = first + tl.arange(0, BLOCK)[None, :]
        inside, source, plane = (
            (row < rows) & (piece < pieces),
            totals + row * pieces + piece,
            rows.to(tl.int64) * pieces,
        )
        piece_maxes = tl.load(source, inside, -LARGEST)
        new_max = tl.maximum(row_max, tl.max(piece_maxes, 1, keep_dims=True))
        first_sum = tl.sum(tl.load(source + plane, inside, 0.0) * exp(piece_maxes - new_max), 1, keep_dims=True)
        merged = (sums[0] * exp(row_max - new_max) + first_sum,)
        for k in tl.static_range(1, SUMS):
            merged = merged + (sums[k] + tl.sum(tl.load(source + (k + 1) * plane, inside, 0.0), 1, keep_dims=True),)
        row_max, sums = new_max, merged
    summary = SUMMARY(sums, _read_side(side, fill, row, rows), row_max, label_logit, constant)
    _write_summary(summary, out, saved, row, rows, reduces)


@triton.jit(do_not_specialize=_RUN_TIME)
def tw_row_loss_backward(
    grad: tl.tensor,
    saved: tl.tensor,
    operands: tl.tuple,
    labels: tl.tensor,
    results: tl.tuple,
    side_result: tl.tensor,
    x_stride: tl.tensor,
    y_stride: tl.tensor,
    z_stride: tl.tensor,
    rows: tl.tensor,
    width: tl.tensor,
    pieces: tl.tensor,
    reduces: tl.tensor,
    scale: tl.tensor,
    DERIVATIVES: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    ALIGN: tl.constexpr,
) -> None:
    await_earlier_kernels()
    # From the end: what the forward read last may still be in L2.
    program, width = tl.num_programs(0) - 1 - tl.program_id(0), aligned(width, ALIGN)
    row = (program // pieces).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = (program % pieces).to(width.dtype) * BLOCK + tl.arange(0, BLOCK)[None, :]
    inside = (row < rows) & (column < width)
    x = _read_tile(operands, (x_stride, y_stride, z_stride), row, column, inside, ALIGN)
    incoming, kept = tl.load(grad + row * (1 - reduces), row < rows) * scale, ()
    for k in tl.static_range(1, 4):
        kept = kept + (tl.load(saved + k * rows.to(tl.int64) + row, row < rows),)
    is_label = None
    if labels is not None:
        is_label = column == tl.load(labels + row, row < rows).to(column.dtype)
    derivatives = DERIVATIVES(x, kept, is_label)
    for slot in tl.static_range(len(derivatives)):
        if results[slot] is not None:
            tl.store(results[slot] + row * width + column, derivatives[slot] * incoming, inside)
    if side_result is not None:
        first_piece = (row < rows) & (program % pieces == 0)
        tl.store(side_result + row, tl.load(saved + row, first_piece) * incoming, first_piece)


class _RowLossLaunch(NamedTuple):
    launch: Launcher
    tile_rows: int
    tile_columns: int


def _formula(index: int) -> RowLossFormula:
    return gpu_formulas.FORMULAS[primitives.FORMULAS[index]]


@functools.cache
def _plan(kernel: Any, target: Target, index: int, padded_width: int, align: int, float32: bool) -> _RowLossLaunch:
    tile, formula = target.pick(_FORWARD if kernel is tw_row_loss_forward else _BACKWARD), _formula(index)
    whole = padded_width <= tile.widest_row
    block = max(padded_width, 16) if whole else tile.elements
    per_thread = tile.per_thread if align == 8 else 8  # a narrow load holds an address as well as a value
    if float32:
        per_thread = min(per_thread, 16)  # loaded, it takes twice the registers
    rows = max(1, (tile.elements if align == 8 else 1024) // block)
    parts = {"DERIVATIVES": formula.derivatives}
    if kernel is tw_row_loss_forward:
        parts = {"TERMS": formula.terms, "SUMMARY": formula.summary if whole else None, "SOFTMAX": formula.softmax}
    warps = target.warps(rows * block // per_thread)
    return _RowLossLaunch(launcher(kernel, **parts, ROWS=rows, BLOCK=block, ALIGN=align, num_warps=warps), rows, block)


class _Prepared(NamedTuple):
    plan: _RowLossLaunch
    tensors: tuple[Tensor, ...]  # the operands that are present
    strides: tuple[int, ...]  # between the rows of x, y and z, with 0 for an absent one
    rows: int
    width: int
    pieces: int  # of a row


def _prepare(kernel: Any, operands: Sequence[Any], formula: int) -> _Prepared:
    x, width = operands[0], operands[0].shape[-1]
    tensors, strides = zip(*(as_rows(operand) for operand in operands if operand is not None), strict=True)
    align = 8 if alignment(width, *strides) == 8 else 1
    plan = _plan(kernel, target_of(x), formula, next_power_of_2(width), align, x.itemsize == 4)
    pieces = max(1, ceil_div(width, plan.tile_columns))
    return _Prepared(plan, tensors, (*strides, 0, 0)[:3], math.prod(x.shape[:-1]), width, pieces)


def row_loss_forward(
    operands: Sequence[Any],
    side: Tensor | None,
    labels: Tensor | None,
    loss: Tensor,
    saved: Tensor,
    formula: int,
    reduction: int,
    fill: float,
    constant: float,
) -> None:
    plan, tensors, strides, rows, width, pieces = _prepare(tw_row_loss_forward, operands, formula)
    if labels is not None:
        check_range("focal_loss", "targets", labels, 0, width - 1)
    scalars = (rows, width, pieces, int(reduction != NONE), fill, constant)
    programs = ceil_div(rows, plan.tile_rows if pieces == 1 else _MERGED_ROWS)
    out = loss if reduction == NONE else loss.new_empty(programs)
    if pieces == 1:
        plan.launch((programs,), tensors, side, labels, out, saved, *strides, *scalars)
    else:
        totals = loss.new_empty(4, rows, pieces)
        plan.launch((rows * pieces,), tensors, side, labels, totals, None, *strides, *scalars)
        parts = _formula(formula)
        merge = launcher(tw_row_loss_merge, SUMMARY=parts.summary, SUMS=parts.sums, ROWS=_MERGED_ROWS, BLOCK=64)
        merge((programs,), totals, tensors[0], side, labels, out, saved, strides[0], *scalars)
    if reduction != NONE:
        reduce_loss(out, programs, loss, mean_count(reduction, rows))


def row_loss_backward(
    grad: Tensor,
    saved: Tensor,
    operands: Sequence[Any],
    labels: Tensor | None,
    results: tuple[Tensor | None, ...],
    formula: int,
    reduction: int,
) -> None:
    plan, tensors, strides, rows, width, pieces = _prepare(tw_row_loss_backward, operands, formula)
    dx, dy, dz, dside = results
    scalars = (rows, width, pieces, int(reduction != NONE), 1 / mean_count(reduction, rows))
    grid = (ceil_div(rows, plan.tile_rows) * pieces,)
    plan.launch(grid, grad, saved, tensors, labels, (dx, dy, dz), dside, *strides, *scalars)
