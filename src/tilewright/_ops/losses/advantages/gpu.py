"""Group advantages in Triton. A program takes a few groups, and its later passes over them come from cache."""

import triton
import triton.language as tl
from torch import Tensor

from tilewright._kernels.gpu.launch import launcher
from tilewright._kernels.gpu.tiles import Tile
from tilewright._runtime.layout import ceil_div
from tilewright._runtime.targets import target_of

_TILE = {"default": Tile(elements=1024, threads=256)}


@triton.jit
def _read(rewards: tl.tensor, mask: tl.tensor, offsets: tl.tensor, inside: tl.tensor) -> tuple:
    kept = inside
    if mask is not None:
        kept &= tl.load(mask + offsets, inside, 0) != 0
    return tl.load(rewards + offsets, inside).to(tl.float32), kept


@triton.jit
def _sum(values: tl.tensor, kept: tl.tensor) -> tl.tensor:
    return tl.sum(tl.where(kept, values, 0.0), 1, keep_dims=True)


@triton.jit(do_not_specialize=["rows", "width"])
def tw_group_advantages_normalize(
    rewards: tl.tensor,
    mask: tl.tensor,
    grad: tl.tensor,
    result: tl.tensor,
    rows: tl.tensor,
    width: tl.tensor,
    eps: tl.tensor,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row, lane = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None], tl.arange(0, BLOCK)[None, :]
    zeros = tl.zeros((ROWS, 1), tl.float32)
    count, mean = zeros, zeros
    for first in range(0, width, BLOCK):
        x, kept = _read(rewards, mask, row * width + first + lane, (row < rows) & (first + lane < width))
        count, mean = count + _sum(1.0, kept), mean + _sum(x, kept)
    count = tl.maximum(count, 1.0)
    mean /= count

    # `error` is what rounding left in the mean. Without it, equal rewards would not give exactly 0.
    error, squares, sum_dy, sum_dy_x = zeros, zeros, zeros, zeros
    for first in range(0, width, BLOCK):
        x, kept = _read(rewards, mask, row * width + first + lane, (row < rows) & (first + lane < width))
        x -= mean
        error, squares = error + _sum(x, kept), squares + _sum(x * x, kept)
        if grad is not None:
            dy = tl.load(grad + row * width + first + lane, kept)
            sum_dy, sum_dy_x = sum_dy + _sum(dy, kept), sum_dy_x + _sum(dy * x, kept)
    error = tl.div_rn(error, count)
    factor = tl.rsqrt(tl.maximum(squares / count - error * error, 0.0) + eps)
    mean_dy_x, mean_dy = (sum_dy_x - error * sum_dy) * factor / count, sum_dy / count

    for first in range(0, width, BLOCK):
        offsets, inside = row * width + first + lane, (row < rows) & (first + lane < width)
        x, kept = _read(rewards, mask, offsets, inside)
        x = (x - mean - error) * factor
        if grad is not None:
            x = (tl.load(grad + offsets, kept) - mean_dy - mean_dy_x * x) * factor
        tl.store(result + offsets, tl.where(kept, x, 0.0), inside)


def group_advantages(rewards: Tensor, mask: Tensor | None, grad: Tensor | None, result: Tensor, eps: float) -> None:
    """With `grad`, the result is the gradient of the rewards."""
    if rewards.numel():
        target, width = target_of(rewards), rewards.shape[-1]
        (elements, threads), rows = target.pick(_TILE), rewards.numel() // width
        block = 16 if width <= 64 else elements
        launch = launcher(
            tw_group_advantages_normalize, ROWS=elements // block, BLOCK=block, num_warps=target.warps(threads)
        )
        launch((ceil_div(rows, elements // block),), rewards, mask, grad, result, rows, width, eps)
