"""NT-Xent's two passes over the rows' products, in Triton."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from tilewright._kernels.gpu.dependent_launch import await_earlier_kernels
from tilewright._kernels.gpu.launch import launcher
from tilewright._kernels.gpu.math import LARGEST, exp
from tilewright._runtime.layout import ceil_div
from tilewright._runtime.targets import target_of


class _GramTile(NamedTuple):
    rows: int  # they share each read of the columns' labels and lengths
    columns: int
    threads: int


_FORWARD = {
    "nvidia": _GramTile(rows=4, columns=512, threads=128),
    "default": _GramTile(rows=4, columns=512, threads=256),
}
_BACKWARD = {
    "nvidia": _GramTile(rows=8, columns=512, threads=128),
    "default": _GramTile(rows=4, columns=512, threads=256),
}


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
    """A tile's logits, with -inf on the diagonal and outside, and which of its pairs are positives."""
    inside = (row < count) & (column < count)
    lengths = tl.load(inverse_lengths + row, row < count) * tl.load(inverse_lengths + column, column < count)
    logits = tl.load(gram + row.to(tl.int64) * count + column, inside) * lengths * scale
    same = tl.load(labels + row, row < count) == tl.load(labels + column, column < count)
    others = inside & (row != column)
    return tl.where(others, logits, float("-inf")), others & same


@triton.jit
def tw_nt_xent_loss_forward(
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
    row_max, exps = tl.full((ROWS, 1), -LARGEST, tl.float32), tl.zeros((ROWS, BLOCK), tl.float32)
    positive_logits, positives = exps, exps
    for first in range(0, count, BLOCK):
        logits, same = _pairs(gram, inverse_lengths, labels, row, first + tl.arange(0, BLOCK)[None, :], count, scale)
        higher = tl.maximum(row_max, tl.max(logits, 1, keep_dims=True))
        row_max, exps = higher, exps * exp(row_max - higher) + exp(logits - higher)
        positive_logits += tl.where(same, logits, 0.0)
        positives += tl.where(same, 1.0, 0.0)
    total, positive_count = tl.sum(exps, 1, keep_dims=True), tl.sum(positives, 1, keep_dims=True)
    loss = row_max - tl.sum(positive_logits, 1, keep_dims=True) / positive_count + tl.log(total)
    tl.store(losses + row, tl.where(positive_count == 0.0, 0.0, loss), row < count)
    tl.store(summary + row, row_max, row < count)
    tl.store(summary + count + row, tl.where(positive_count == 0.0, 0.0, 1.0 / total), row < count)
    tl.store(summary + 2 * count + row, tl.where(positive_count == 0.0, 0.0, 1.0 / positive_count), row < count)


@triton.jit
def _dlogits(
    anchor: tl.tensor, logits: tl.tensor, same: tl.tensor, grad: tl.tensor, summary: tl.tensor, count: tl.tensor
) -> tl.tensor:
    """The derivative of the `anchor` rows' losses in each logit."""
    exists = anchor < count
    probs = exp(logits - tl.load(summary + anchor, exists)) * tl.load(summary + count + anchor, exists)
    return tl.load(grad + anchor, exists) * (probs - tl.where(same, tl.load(summary + 2 * count + anchor, exists), 0.0))


@triton.jit
def tw_nt_xent_loss_backward(
    grad: tl.tensor,
    gram: tl.tensor,
    inverse_lengths: tl.tensor,
    labels: tl.tensor,
    summary: tl.tensor,
    dgram: tl.tensor,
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
    both = _dlogits(row, logits, same, grad, summary, count) + _dlogits(column, logits, same, grad, summary, count)
    tl.store(dgram + row.to(tl.int64) * count + column, both * factor, (row < count) & (column < count))


def nt_xent_forward(
    gram: Tensor, inverse_lengths: Tensor, labels: Tensor, losses: Tensor, summary: Tensor, scale: float
) -> None:
    target, count = target_of(gram), len(gram)
    rows, block, threads = target.pick(_FORWARD)
    launch = launcher(tw_nt_xent_loss_forward, ROWS=rows, BLOCK=block, num_warps=target.warps(threads))
    launch((ceil_div(count, rows),), gram, inverse_lengths, labels, losses, summary, count, scale)


def nt_xent_backward(
    grad: Tensor,
    gram: Tensor,
    inverse_lengths: Tensor,
    labels: Tensor,
    summary: Tensor,
    dgram: Tensor,
    scale: float,
    factor: float,
) -> None:
    target, count = target_of(gram), len(gram)
    rows, block, threads = target.pick(_BACKWARD)
    launch = launcher(tw_nt_xent_loss_backward, ROWS=rows, BLOCK=block, num_warps=target.warps(threads))
    grid = (ceil_div(count, rows) * ceil_div(count, block),)
    launch(grid, grad, gram, inverse_lengths, labels, summary, dgram, count, scale, factor)
