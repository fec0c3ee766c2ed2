"""NT-Xent's two passes over the rows' products, in Triton."""

import triton
import triton.language as tl
from torch import Tensor

from tilewright._kernels.gpu.dependent_launch import await_earlier_kernels
from tilewright._kernels.gpu.launch import launcher
from tilewright._kernels.gpu.math import LARGEST, exp
from tilewright._runtime.layout import ceil_div
from tilewright._runtime.targets import target_of

# Rows, columns and threads. Several rows share each read of the columns' labels and lengths.
_ROWS = {"nvidia": (4, 512, 128), "default": (4, 512, 256)}
_SLOPES = {"nvidia": (8, 512, 128), "default": (4, 512, 256)}


@triton.jit
def _pairs(
    gram: tl.tensor,
    inverse_lengths: tl.tensor,
    labels: tl.tensor,
    row: tl.tensor,
    column: tl.tensor,
    count: tl.tensor,
    scale: tl.tensor,
) -> tuple[tl.tensor, tl.tensor]:
    """A tile's logits, with -inf on the diagonal and outside, and which of its pairs are partners."""
    inside = (row < count) & (column < count)
    lengths = tl.load(inverse_lengths + row, row < count) * tl.load(inverse_lengths + column, column < count)
    logits = tl.load(gram + row.to(tl.int64) * count + column, inside) * lengths * scale
    same = tl.load(labels + row, row < count) == tl.load(labels + column, column < count)
    others = inside & (row != column)
    return tl.where(others, logits, float("-inf")), others & same


@triton.jit
def _rows(
    gram: tl.tensor,
    inverse_lengths: tl.tensor,
    labels: tl.tensor,
    losses: tl.tensor,
    summary: tl.tensor,
    count: tl.tensor,
    scale: tl.tensor,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    await_earlier_kernels()
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    peak, exps = tl.full((ROWS, 1), -LARGEST, tl.float32), tl.zeros((ROWS, BLOCK), tl.float32)
    picked, partners = exps, exps
    for first in range(0, count, BLOCK):
        logits, same = _pairs(gram, inverse_lengths, labels, row, first + tl.arange(0, BLOCK)[None, :], count, scale)
        higher = tl.maximum(peak, tl.max(logits, 1, keep_dims=True))
        peak, exps = higher, exps * exp(peak - higher) + exp(logits - higher)
        picked += tl.where(same, logits, 0.0)
        partners += tl.where(same, 1.0, 0.0)
    total, number = tl.sum(exps, 1, keep_dims=True), tl.sum(partners, 1, keep_dims=True)
    loss = peak - tl.sum(picked, 1, keep_dims=True) / number + tl.log(total)
    tl.store(losses + row, tl.where(number == 0.0, 0.0, loss), row < count)
    tl.store(summary + row, peak, row < count)
    tl.store(summary + count + row, tl.where(number == 0.0, 0.0, 1.0 / total), row < count)
    tl.store(summary + 2 * count + row, tl.where(number == 0.0, 0.0, 1.0 / number), row < count)


@triton.jit
def _slope_in(
    owner: tl.tensor, logits: tl.tensor, same: tl.tensor, grad: tl.tensor, summary: tl.tensor, count: tl.tensor
) -> tl.tensor:
    """The slope of the `owner` rows' losses along each logit."""
    exists = owner < count
    share = exp(logits - tl.load(summary + owner, exists)) * tl.load(summary + count + owner, exists)
    return tl.load(grad + owner, exists) * (share - tl.where(same, tl.load(summary + 2 * count + owner, exists), 0.0))


@triton.jit
def _slopes(
    grad: tl.tensor,
    gram: tl.tensor,
    inverse_lengths: tl.tensor,
    labels: tl.tensor,
    summary: tl.tensor,
    slopes: tl.tensor,
    count: tl.tensor,
    scale: tl.tensor,
    factor: tl.tensor,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    await_earlier_kernels()
    # From the end: what the forward read last may still be in L2.
    program, across = tl.num_programs(0) - 1 - tl.program_id(0), tl.cdiv(count, BLOCK)
    row = program // across * ROWS + tl.arange(0, ROWS)[:, None]
    column = program % across * BLOCK + tl.arange(0, BLOCK)[None, :]
    logits, same = _pairs(gram, inverse_lengths, labels, row, column, count, scale)
    both = _slope_in(row, logits, same, grad, summary, count) + _slope_in(column, logits, same, grad, summary, count)
    tl.store(slopes + row.to(tl.int64) * count + column, both * factor, (row < count) & (column < count))


def nt_xent_rows(
    gram: Tensor, inverse_lengths: Tensor, labels: Tensor, losses: Tensor, summary: Tensor, scale: float
) -> None:
    target, count = target_of(gram), len(gram)
    rows, block, threads = target.pick(_ROWS)
    launch = launcher(_rows, ROWS=rows, BLOCK=block, num_warps=target.warps(threads))
    launch((ceil_div(count, rows),), gram, inverse_lengths, labels, losses, summary, count, scale)


def nt_xent_slopes(
    grad: Tensor,
    gram: Tensor,
    inverse_lengths: Tensor,
    labels: Tensor,
    summary: Tensor,
    slopes: Tensor,
    scale: float,
    factor: float,
) -> None:
    target, count = target_of(gram), len(gram)
    rows, block, threads = target.pick(_SLOPES)
    launch = launcher(_slopes, ROWS=rows, BLOCK=block, num_warps=target.warps(threads))
    grid = (ceil_div(count, rows) * ceil_div(count, block),)
    launch(grid, grad, gram, inverse_lengths, labels, summary, slopes, count, scale, factor)
