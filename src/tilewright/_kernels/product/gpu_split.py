"""float32 products on the matrix units.

A float32 number is exactly the sum of three bfloat16 numbers, each about 2⁻⁸ of the last. Of the nine products of two
numbers' parts, the six largest give all that float32 can hold.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from tilewright._kernels.gpu.launch import launcher
from tilewright._kernels.product.gpu_tiles import batch_strides, locate, span
from tilewright._kernels.product.plans import MatmulTile
from tilewright._runtime.layout import ceil_div
from tilewright._runtime.targets import target_of

TILES = {
    "sm90": MatmulTile(block_m=128, block_n=64, block_k=32, threads=128, stages=3),
    "rdna": MatmulTile(block_m=64, block_n=32, block_k=16, threads=256, stages=1),
    "amd": MatmulTile(block_m=64, block_n=64, block_k=32, threads=256, stages=2),
    "default": MatmulTile(block_m=64, block_n=64, block_k=32, threads=128, stages=2),
}
_LARGEST_BFLOAT16 = tl.constexpr(torch.finfo(torch.bfloat16).max)


@triton.jit
def tw_matmul_split_float32(
    source: tl.tensor,
    parts: tl.tensor,
    strides: tl.tuple,
    size_mn: tl.tensor,
    size_k: tl.tensor,
    BLOCK_MN: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    """One tile of `source` as its high, middle and low parts, side by side and padded with zeros."""
    steps, panels = tl.cdiv(size_k, BLOCK_K), tl.cdiv(size_mn, BLOCK_MN)
    tile = tl.program_id(0).to(tl.int64)
    mn, k = span(tile // steps % panels * BLOCK_MN, BLOCK_MN)[:, None], span(tile % steps * BLOCK_K, BLOCK_K)[None, :]
    source += tile // steps // panels * strides[0] + mn * strides[1] + k * strides[2]
    value = tl.load(source, (mn < size_mn) & (k < size_k), 0.0)
    finite = tl.abs(value) < float("inf")
    high = tl.where(finite, tl.clamp(value, -_LARGEST_BFLOAT16, _LARGEST_BFLOAT16), value).to(tl.bfloat16)
    rest = tl.where(finite, value - high.to(tl.float32), 0.0)
    middle = rest.to(tl.bfloat16)
    parts += (
        tile * (3 * BLOCK_MN * BLOCK_K) + tl.arange(0, BLOCK_MN)[:, None] * BLOCK_K + tl.arange(0, BLOCK_K)[None, :]
    )
    tl.store(parts, high)
    tl.store(parts + BLOCK_MN * BLOCK_K, middle)
    tl.store(parts + 2 * BLOCK_MN * BLOCK_K, (rest - middle.to(tl.float32)).to(tl.bfloat16))


@triton.jit(do_not_specialize=["rows", "steps"])
def tw_matmul_bfloat16x3(
    a: tl.tensor,
    b: tl.tensor,
    out: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    steps: tl.tensor,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    matrix, first_row, first_column = locate(tl.program_id(0), rows, columns, BLOCK_M, BLOCK_N)
    a += (matrix * tl.cdiv(rows, BLOCK_M) * BLOCK_M + first_row) * steps * (3 * BLOCK_K)
    b += (matrix * tl.cdiv(columns, BLOCK_N) * BLOCK_N + first_column) * steps * (3 * BLOCK_K)
    a_at = tl.arange(0, BLOCK_M)[:, None] * BLOCK_K + tl.arange(0, BLOCK_K)[None, :]
    b_at = tl.arange(0, BLOCK_N)[None, :] * BLOCK_K + tl.arange(0, BLOCK_K)[:, None]
    sums, corrections = tl.zeros((BLOCK_M, BLOCK_N), tl.float32), tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for _ in range(steps):
        a_high, b_high = tl.load(a + a_at), tl.load(b + b_at)
        a_middle, b_middle = tl.load(a + BLOCK_M * BLOCK_K + a_at), tl.load(b + BLOCK_N * BLOCK_K + b_at)
        a_low, b_low = tl.load(a + 2 * BLOCK_M * BLOCK_K + a_at), tl.load(b + 2 * BLOCK_N * BLOCK_K + b_at)
        leading = tl.dot(a_high, b_high)
        corrections = tl.dot(a_low, b_high, corrections)
        corrections = tl.dot(a_high, b_low, corrections)
        corrections = tl.dot(a_middle, b_middle, corrections)
        corrections = tl.dot(a_middle, b_high, corrections)
        corrections = tl.dot(a_high, b_middle, corrections)
        # Matrix units truncate as they add, so the leading terms are summed outside them. Triton would fold a plain
        # addition back into the dot.
        sums = tl.fma(leading, 1.0, sums)
        a += 3 * BLOCK_M * BLOCK_K
        b += 3 * BLOCK_N * BLOCK_K
    # An infinity times a part that is zero leaves a NaN among the corrections alone.
    sums = tl.where(tl.abs(sums) < float("inf"), sums + corrections, sums)
    row, column = span(first_row, BLOCK_M)[:, None], span(first_column, BLOCK_N)[None, :]
    tl.store(out + (matrix * rows + row) * columns + column, sums, (row < rows) & (column < columns))


def _parts(matrices: Tensor, block_mn: int, block_k: int) -> Tensor:
    batch, size_mn, size_k = (1, *matrices.shape)[-3:]
    tiles = batch * ceil_div(size_mn, block_mn) * ceil_div(size_k, block_k)
    parts = matrices.new_empty((tiles, 3, block_mn, block_k), dtype=torch.bfloat16)
    launch = launcher(
        tw_matmul_split_float32, BLOCK_MN=block_mn, BLOCK_K=block_k, num_warps=target_of(matrices).warps(256)
    )
    launch((tiles,), matrices, parts, batch_strides(matrices), size_mn, size_k)
    return parts


def multiply(a: Tensor, b: Tensor, out: Tensor, tile: MatmulTile) -> None:
    """`out` is contiguous."""
    target = target_of(out)
    batch, rows, columns = (1, *out.shape)[-3:]
    a_parts, b_parts = _parts(a, tile.block_m, tile.block_k), _parts(b.mT, tile.block_n, tile.block_k)
    grid, steps = (batch * tile.covering(rows, columns),), ceil_div(a.shape[-1], tile.block_k)
    # Unaligned stores would need more registers than the three sums leave.
    padded = out.new_empty((*out.shape[:-1], ceil_div(columns, 16) * 16)) if columns % 16 else out
    launcher(tw_matmul_bfloat16x3, **tile.constants(target))(
        grid, a_parts, b_parts, padded, rows, padded.shape[-1], steps
    )
    if padded is not out:
        out.copy_(padded[..., :columns])
