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
    "sm90": MatmulTile(rows=128, columns=64, depth=32, threads=128, stages=3),
    "rdna": MatmulTile(rows=64, columns=32, depth=16, threads=256, stages=1),
    "amd": MatmulTile(rows=64, columns=64, depth=32, threads=256, stages=2),
    "default": MatmulTile(rows=64, columns=64, depth=32, threads=128, stages=2),
}
_LARGEST_BFLOAT16 = tl.constexpr(torch.finfo(torch.bfloat16).max)


@triton.jit
def _split(
    source: tl.tensor,
    parts: tl.tensor,
    strides: tl.tuple,
    lines: tl.tensor,
    depth: tl.tensor,
    LINES: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """One tile of `source` as its high, middle and low parts, side by side and padded with zeros."""
    steps, panels = tl.cdiv(depth, DEPTH), tl.cdiv(lines, LINES)
    tile = tl.program_id(0).to(tl.int64)
    line, k = span(tile // steps % panels * LINES, LINES)[:, None], span(tile % steps * DEPTH, DEPTH)[None, :]
    source += tile // steps // panels * strides[0] + line * strides[1] + k * strides[2]
    value = tl.load(source, (line < lines) & (k < depth), 0.0)
    finite = tl.abs(value) < float("inf")
    high = tl.where(finite, tl.clamp(value, -_LARGEST_BFLOAT16, _LARGEST_BFLOAT16), value).to(tl.bfloat16)
    rest = tl.where(finite, value - high.to(tl.float32), 0.0)
    middle = rest.to(tl.bfloat16)
    parts += tile * (3 * LINES * DEPTH) + tl.arange(0, LINES)[:, None] * DEPTH + tl.arange(0, DEPTH)[None, :]
    tl.store(parts, high)
    tl.store(parts + LINES * DEPTH, middle)
    tl.store(parts + 2 * LINES * DEPTH, (rest - middle.to(tl.float32)).to(tl.bfloat16))


@triton.jit(do_not_specialize=["rows", "steps"])
def _product(
    a: tl.tensor,
    b: tl.tensor,
    out: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    steps: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    item, first_row, first_column = locate(tl.program_id(0), rows, columns, ROWS, COLUMNS)
    a += (item * tl.cdiv(rows, ROWS) * ROWS + first_row) * steps * (3 * DEPTH)
    b += (item * tl.cdiv(columns, COLUMNS) * COLUMNS + first_column) * steps * (3 * DEPTH)
    a_at = tl.arange(0, ROWS)[:, None] * DEPTH + tl.arange(0, DEPTH)[None, :]
    b_at = tl.arange(0, COLUMNS)[None, :] * DEPTH + tl.arange(0, DEPTH)[:, None]
    sums, corrections = tl.zeros((ROWS, COLUMNS), tl.float32), tl.zeros((ROWS, COLUMNS), tl.float32)
    for _ in range(steps):
        a_high, b_high = tl.load(a + a_at), tl.load(b + b_at)
        a_middle, b_middle = tl.load(a + ROWS * DEPTH + a_at), tl.load(b + COLUMNS * DEPTH + b_at)
        a_low, b_low = tl.load(a + 2 * ROWS * DEPTH + a_at), tl.load(b + 2 * COLUMNS * DEPTH + b_at)
        leading = tl.dot(a_high, b_high)
        corrections = tl.dot(a_low, b_high, corrections)
        corrections = tl.dot(a_high, b_low, corrections)
        corrections = tl.dot(a_middle, b_middle, corrections)
        corrections = tl.dot(a_middle, b_high, corrections)
        corrections = tl.dot(a_high, b_middle, corrections)
        # Matrix units truncate as they add, so the leading terms are summed outside them. Triton would fold a plain
        # addition back into the dot.
        sums = tl.fma(leading, 1.0, sums)
        a += 3 * ROWS * DEPTH
        b += 3 * COLUMNS * DEPTH
    # An infinity times a part that is zero leaves a NaN among the corrections alone.
    sums = tl.where(tl.abs(sums) < float("inf"), sums + corrections, sums)
    row, column = span(first_row, ROWS)[:, None], span(first_column, COLUMNS)[None, :]
    tl.store(out + (item * rows + row) * columns + column, sums, (row < rows) & (column < columns))


def _parts(matrices: Tensor, tile_lines: int, tile_depth: int) -> Tensor:
    batch, lines, depth = (1, *matrices.shape)[-3:]
    tiles = batch * ceil_div(lines, tile_lines) * ceil_div(depth, tile_depth)
    parts = matrices.new_empty((tiles, 3, tile_lines, tile_depth), dtype=torch.bfloat16)
    launch = launcher(_split, LINES=tile_lines, DEPTH=tile_depth, num_warps=target_of(matrices).warps(256))
    launch((tiles,), matrices, parts, batch_strides(matrices), lines, depth)
    return parts


def multiply(a: Tensor, b: Tensor, out: Tensor, tile: MatmulTile) -> None:
    """`out` is contiguous."""
    target = target_of(out)
    batch, rows, columns = (1, *out.shape)[-3:]
    a_parts, b_parts = _parts(a, tile.rows, tile.depth), _parts(b.mT, tile.columns, tile.depth)
    grid, steps = (batch * tile.covering(rows, columns),), ceil_div(a.shape[-1], tile.depth)
    # Unaligned stores would need more registers than the three sums leave.
    padded = out.new_empty((*out.shape[:-1], ceil_div(columns, 16) * 16)) if columns % 16 else out
    launcher(_product, **tile.constants(target))(grid, a_parts, b_parts, padded, rows, padded.shape[-1], steps)
    if padded is not out:
        out.copy_(padded[..., :columns])
