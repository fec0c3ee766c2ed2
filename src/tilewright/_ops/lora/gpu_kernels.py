"""The thin products of an update. Each is bound by one pass over its wide operand, to which it applies the dropout.

`dropout` is None, or the seed, each adapter's threshold and the adapters' width. No block of ranks spans two.
Programs that share a tile of the wide operand are neighbours, so all but one find it in the L2 cache.
"""

import triton
import triton.language as tl

from tilewright._kernels.dropout.gpu import survives
from tilewright._kernels.gpu.dependent_launch import await_earlier_kernels
from tilewright._kernels.product.gpu_tiles import LONGEST_RUN, span


@triton.jit
def _dropped(tile: tl.tensor, dropout: tl.tuple, rank: tl.tensor, row: tl.tensor, column: tl.tensor) -> tl.tensor:
    if dropout is not None:
        seed, thresholds, width = dropout
        adapter, threshold = rank // width, tl.full((), 0, tl.int32)
        for number in tl.static_range(len(thresholds)):
            threshold = tl.where(adapter == number, thresholds[number], threshold)
        tile = tl.where(survives(seed, adapter, row[:, None], column[None, :], threshold), tile, 0.0).to(tile.dtype)
    return tile


@triton.jit(do_not_specialize=["rows"])
def tw_lora_shrink(
    x: tl.tensor,
    a: tl.tensor,
    low: tl.tensor,
    dropout: tl.tuple,
    x_stride: tl.tensor,
    a_strides: tl.tuple,
    low_stride: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    ranks: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    RANKS: tl.constexpr,
) -> None:
    """`low = dropout(x) aᵀ`."""
    await_earlier_kernels(LETS_NEXT_START=False)
    blocks = tl.cdiv(ranks, RANKS)
    first_rank = tl.program_id(0) % blocks * RANKS
    row = span((tl.program_id(0) // blocks).to(tl.int64) * ROWS, ROWS)
    rank, lanes = first_rank + tl.arange(0, RANKS), tl.arange(0, COLUMNS)
    x += row[:, None] * x_stride + lanes[None, :]
    a += rank[None, :].to(tl.int64) * a_strides[0] + lanes[:, None].to(tl.int64) * a_strides[1]
    sums, earlier = tl.zeros((ROWS, RANKS), tl.float32), tl.zeros((ROWS, RANKS), tl.float32)
    for first in range(0, columns, COLUMNS):
        if low.dtype.element_ty == tl.float32:
            if first % LONGEST_RUN.value == 0:
                earlier, sums = earlier + sums, tl.zeros_like(sums)
        inside = lanes < columns - first
        tile = tl.load(x, (row < rows)[:, None] & inside[None, :], 0.0)
        factors = tl.load(a, inside[:, None] & (rank < ranks)[None, :], 0.0)
        sums = tl.dot(_dropped(tile, dropout, first_rank, row, first + lanes), factors, sums, input_precision="ieee")
        x += COLUMNS
        a += tl.cast(a_strides[1], tl.int64) * COLUMNS
    inside_low = (row < rows)[:, None] & (rank < ranks)[None, :]
    tl.store(low + row[:, None] * low_stride + rank[None, :], earlier + sums, inside_low)


@triton.jit(do_not_specialize=["rows", "rows_a_part"])
def tw_lora_gradient(
    x: tl.tensor,
    low: tl.tensor,
    partials: tl.tensor,
    b: tl.tensor,
    low_partials: tl.tensor,
    dropout: tl.tuple,
    x_stride: tl.tensor,
    low_stride: tl.tensor,
    b_stride: tl.tensor,
    rows: tl.tensor,
    rows_a_part: tl.tensor,
    columns: tl.tensor,
    ranks: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    RANKS: tl.constexpr,
) -> None:
    """`dropout(x)ᵀ low` over one part of the rows. With `b`, also `x b` over one block of the columns."""
    await_earlier_kernels(LETS_NEXT_START=False)
    blocks, part = tl.cdiv(ranks, RANKS), tl.program_id(1).to(tl.int64)
    first_rank, column_block = tl.program_id(0) % blocks * RANKS, (tl.program_id(0) // blocks).to(tl.int64)
    rank, column, lanes = first_rank + tl.arange(0, RANKS), span(column_block * COLUMNS, COLUMNS), tl.arange(0, ROWS)
    rank_inside, column_inside = (rank < ranks)[None, :], column < columns
    start = part * rows_a_part
    count = tl.minimum(rows_a_part, rows - start).to(tl.int32)
    row = start + lanes
    x += row[:, None] * x_stride + column[None, :]
    low += row[:, None] * low_stride + rank[None, :]
    if b is not None:
        factors = tl.load(b + column[:, None] * b_stride + rank[None, :], column_inside[:, None] & rank_inside, 0.0)
        low_partials += (column_block * rows + row[:, None]) * ranks + rank[None, :]
    sums, earlier = tl.zeros((COLUMNS, RANKS), tl.float32), tl.zeros((COLUMNS, RANKS), tl.float32)
    for first in range(0, count, ROWS):
        if low.dtype.element_ty == tl.float32:
            if first % LONGEST_RUN.value == 0:
                earlier, sums = earlier + sums, tl.zeros_like(sums)
        inside = (lanes < count - first)[:, None]
        tile = _dropped(tl.load(x, inside & column_inside[None, :], 0.0), dropout, first_rank, row + first, column)
        sums = tl.dot(tile.T, tl.load(low, inside & rank_inside, 0.0), sums, input_precision="ieee")
        if b is not None:
            tl.store(low_partials, tl.dot(tile, factors, input_precision="ieee"), inside & rank_inside)
            low_partials += ranks * ROWS
        x += tl.cast(x_stride, tl.int64) * ROWS
        low += tl.cast(low_stride, tl.int64) * ROWS
    partials += (part * columns + column[:, None]) * ranks + rank[None, :]
    tl.store(partials, earlier + sums, column_inside[:, None] & rank_inside)


@triton.jit(do_not_specialize=["rows"])
def tw_lora_add_dropped(
    dlow: tl.tensor,
    a: tl.tensor,
    dx: tl.tensor,
    dropout: tl.tuple,
    dx_stride: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    ranks: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    RANKS: tl.constexpr,
) -> None:
    """`dx += dropout(dlow a)`, for each adapter."""
    await_earlier_kernels(LETS_NEXT_START=False)
    blocks = tl.cdiv(columns, COLUMNS)
    row = span((tl.program_id(0) // blocks).to(tl.int64) * ROWS, ROWS)
    column = span((tl.program_id(0) % blocks).to(tl.int64) * COLUMNS, COLUMNS)
    row_inside, column_inside = (row < rows)[:, None], (column < columns)[None, :]
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for first_rank in range(0, ranks, RANKS):
        rank = span(first_rank, RANKS)
        left = tl.load(dlow + row[:, None] * ranks + rank[None, :], row_inside, 0.0)
        right = tl.load(a + rank[:, None] * columns + column[None, :], column_inside, 0.0)
        total += _dropped(tl.dot(left, right, input_precision="ieee"), dropout, first_rank, row, column)
    dx += row[:, None] * dx_stride + column[None, :]
    inside = row_inside & column_inside
    tl.store(dx, total + tl.load(dx, inside, 0.0).to(tl.float32), inside)


@triton.jit
def _transfer(job: tl.tuple, ROWS: tl.constexpr, COLUMNS: tl.constexpr) -> None:
    source, target, source_strides, target_strides, odd_parts, odd_rows, columns, factor = job
    parts, rows, blocks = odd_parts // 2 - 1, odd_rows // 2 - 1, (columns + COLUMNS - 1) // COLUMNS
    first_row = (tl.program_id(0) // blocks).to(tl.int64) * ROWS
    if first_row < rows:
        row, column = span(first_row, ROWS)[:, None], span(tl.program_id(0) % blocks * COLUMNS, COLUMNS)[None, :]
        inside = (row < rows) & (column < columns)
        sources = source + row * source_strides[1] + column * source_strides[2]
        total = tl.zeros((ROWS, COLUMNS), tl.float32)
        for _ in tl.range(parts, loop_unroll_factor=4):
            total += tl.load(sources, inside, 0.0).to(tl.float32)
            sources += source_strides[0]
        tl.store(target + row * target_strides[0] + column * target_strides[1], total * factor, inside)


@triton.jit
def tw_lora_transfer(jobs: tl.tuple, ROWS: tl.constexpr, COLUMNS: tl.constexpr) -> None:
    """Triton specialises on each number in a tuple, so those that follow the tokens come as 2n + 3."""
    await_earlier_kernels(LETS_NEXT_START=False)
    for number in tl.static_range(len(jobs)):
        if tl.program_id(1) == number:
            _transfer(jobs[number], ROWS, COLUMNS)
