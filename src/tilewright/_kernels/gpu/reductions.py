"""The last step of a reduction: adding up the programs' partial sums, in a fixed order."""

import functools

import triton
import triton.language as tl
from torch import Tensor

from tilewright._C import Launcher
from tilewright._kernels.gpu.dependent_launch import await_earlier_kernels
from tilewright._kernels.gpu.launch import launcher
from tilewright._runtime.layout import ceil_div
from tilewright._runtime.targets import Target, target_of

# A kernel that ends in one number runs as one program of this size.
SCALAR_BLOCK, SCALAR_THREADS = 4096, 512


@triton.jit(do_not_specialize=["parts"])
def tw_sum_partials(
    partials: tl.tensor,
    total: tl.tensor,
    second_total: tl.tensor,
    parts: tl.tensor,
    width: tl.tensor,
    SUMS: tl.constexpr,
    PARTS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    await_earlier_kernels()
    columns = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    sums, second_sums = tl.zeros((PARTS, BLOCK), tl.float32), tl.zeros((PARTS, BLOCK), tl.float32)
    for first in range(0, parts, PARTS):
        part = (first + tl.arange(0, PARTS)).to(tl.int64)[:, None]
        source, inside = partials + part * SUMS * width + columns[None, :], (part < parts) & (columns < width)[None, :]
        sums += tl.load(source, inside, 0.0)
        if second_total is not None:
            second_sums += tl.load(source + width, inside, 0.0)
    if total is not None:
        tl.store(total + columns, tl.sum(sums, 0), columns < width)
    if second_total is not None:
        tl.store(second_total + columns, tl.sum(second_sums, 0), columns < width)


@functools.cache
def _plan(target: Target, sums: int, parts: int) -> tuple[Launcher, int]:
    """The launcher, and the columns that a program takes."""
    if sums == 1:
        rows, block = (256, 16) if parts > 128 else (32, 128) if parts > 8 else (8, 512) if parts > 4 else (4, 1024)
    else:
        rows, block = (256, 8) if parts > 48 else (16, 128)
    return launcher(tw_sum_partials, SUMS=sums, PARTS=rows, BLOCK=block, num_warps=target.warps(256)), block


def sum_partials(
    partials: Tensor, total: Tensor | None, second_total: Tensor | None = None, *, most_parts: int = 0
) -> None:
    """Adds up contiguous float32 `partials` along their first axis: (parts, width), or (parts, 2, width) for two.

    If the parts follow a token count, give `most_parts`, so that one kernel serves every count.
    """
    parts, width = partials.shape[0], partials.shape[-1]
    launch, block = _plan(target_of(partials), partials.ndim - 1, most_parts or parts)
    launch((ceil_div(width, block),), partials, total, second_total, parts, width)


@triton.jit
def sum_with_weights(
    values: tl.tensor, weights: tl.tensor, count: tl.tensor, WEIGHT_STRIDE: tl.constexpr, BLOCK: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """For one program: the sum of `count` values, and of as many weights unless they are None."""
    value_sums, weight_sums = tl.zeros((BLOCK,), tl.float32), tl.zeros((BLOCK,), tl.float32)
    for first in range(0, count, BLOCK):
        index = (first + tl.arange(0, BLOCK)).to(tl.int64)
        value_sums += tl.load(values + index, index < count, 0.0)
        if weights is not None:
            weight_sums += tl.load(weights + WEIGHT_STRIDE * index, index < count, 0.0)
    return tl.sum(value_sums), tl.sum(weight_sums)


@triton.jit(do_not_specialize=["parts"])
def tw_reduce_loss(
    partials: tl.tensor, loss: tl.tensor, divisor: tl.tensor, parts: tl.tensor, count: tl.tensor, BLOCK: tl.constexpr
) -> None:
    await_earlier_kernels()
    total, weight = sum_with_weights(partials, None if divisor is None else partials + parts, parts, 1, BLOCK)
    if divisor is not None:
        count = tl.maximum(weight, 1.0)
        tl.store(divisor, count)
    tl.store(loss, tl.div_rn(total, tl.cast(count, tl.float32)))


def reduce_loss(partials: Tensor, parts: int, loss: Tensor, count: float, divisor: Tensor | None = None) -> None:
    """Adds up the first `parts` partial sums, and divides by `count`.

    With `divisor`, as many sums of a mask follow: their total, at least 1, replaces `count` and is stored there.
    """
    launch = launcher(tw_reduce_loss, BLOCK=SCALAR_BLOCK, num_warps=target_of(loss).warps(SCALAR_THREADS))
    launch((1,), partials, loss, divisor, parts, count)
