"""Which tile a program works on, and which tiles of the other side it has to visit.

A program owns a block of queries or of keys. A (B, H, S, D) tensor comes as (pointer, three strides).
"""

import functools
import math
from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from tilewright._kernels.gpu.math import aligned, off_by_a_remainder

_SECTION_BYTES = 16 << 20  # of keys and values, in the heads that are worked on together
PLAN_FIELDS = tl.constexpr(8)  # the width of a row of a plan


class WorkTile(NamedTuple):
    """A program's block of rows, in one head of one sequence."""

    batch: tl.tensor
    head: tl.tensor
    sequence: tl.tensor
    first: tl.tensor  # the first row that the program owns, within its sequence
    start: tl.tensor  # where the owned side's sequence starts among the packed tokens
    length: tl.tensor
    other_start: tl.tensor
    other_length: tl.tensor


class TileOrder(NamedTuple):
    """How `locate` numbers the tiles. A launch passes the fields one by one, and the kernel joins them again."""

    heads: int
    all_heads: int  # over the whole batch
    blocks: int  # tiles a head
    section: int  # heads that are worked on together


class LoadedRows(NamedTuple):
    """An operand of `multiply_rows`."""

    data: tl.tensor
    pointers: tl.tensor  # to the start of each row
    inside: tl.tensor  # which rows exist


@functools.lru_cache(maxsize=1024)
def tile_order(batch: int, heads: int, blocks: int, head_bytes: int) -> TileOrder:
    """`head_bytes` is how much of the other side a head's tiles read."""
    section = max(1, min(batch * heads, _SECTION_BYTES // max(head_bytes, 1)))
    return TileOrder(heads, batch * heads, blocks, section)


def with_strides(*tensors: Tensor) -> tuple[list[tuple[Any, ...]], int]:
    """Each tensor with its three outer strides, for `rows_at`, and their alignment."""
    strided, common = [], 16
    for x in tensors:
        batch, head, token, _ = x.stride()
        strided.append((x, batch, head, token))
        common = math.gcd(common, batch, head, token)
    if common == 16:  # as for every length, if the head sizes are multiples of 16
        return strided, 8 if tensors[1].itemsize > 1 else 16  # 16 bytes of keys
    return [(x, *off_by_a_remainder(strides, common)) for x, *strides in strided], common


@triton.jit
def locate(
    index: tl.tensor,
    plan: tl.tensor,
    order: TileOrder,
    length: tl.tensor,
    other_length: tl.tensor,
    BLOCK: tl.constexpr,
    LAST_FIRST: tl.constexpr,
) -> WorkTile:
    """Tile number `index`. Heads go in sections that fit the L2 cache, and in a section the longest tiles go first."""
    heads, all_heads, blocks, section = order
    first_head = index // (section * blocks) * section
    within = index - first_head * blocks
    section_heads = tl.minimum(section, all_heads - first_head)
    block = within // section_heads
    head = first_head + within - block * section_heads
    if LAST_FIRST:
        block = blocks - 1 - block
    zero = index * 0
    if plan is None:
        batch = head // heads
        tile = WorkTile(batch, head - batch * heads, batch, block * BLOCK, zero, length, zero, other_length)
    else:
        row = plan + block * PLAN_FIELDS
        sequence, first, start, own = tl.load(row), tl.load(row + 1), tl.load(row + 2), tl.load(row + 3)
        tile = WorkTile(zero, head, sequence, first, start, own, tl.load(row + 4), tl.load(row + 5))
    return tile


@triton.jit
def visible_range(
    first: tl.tensor, last: tl.tensor, lower: tl.tensor, upper: tl.tensor, length: tl.tensor
) -> tuple[tl.tensor, ...]:
    """Position p sees from p + lower to p + upper. The range that some of first to last see, and that all do."""
    begin, end = tl.maximum(first + lower, 0), tl.minimum(last + upper + 1, length)
    return begin, tl.where(last < first, 0, end), last + lower, tl.minimum(first + upper + 1, length)


@triton.jit
def step_range(
    begin: tl.tensor, end: tl.tensor, unmasked_begin: tl.tensor, unmasked_end: tl.tensor, STEP: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """The same ranges in steps: all of them, and those within them that need no masking."""
    first = begin // STEP
    stop = tl.where(end > begin, (end + STEP - 1) // STEP, first)
    unmasked_first = tl.minimum(tl.maximum((tl.maximum(unmasked_begin, 0) + STEP - 1) // STEP, first), stop)
    return (
        first,
        stop,
        unmasked_first,
        tl.maximum(tl.minimum(tl.maximum(unmasked_end, 0) // STEP, stop), unmasked_first),
    )


@triton.jit
def rows_at(tensor: tl.tuple, batch: tl.tensor, head: tl.tensor, token: tl.tensor, ALIGN: tl.constexpr) -> tl.tensor:
    pointer, batch_stride, head_stride, token_stride = tensor
    offset = batch.to(tl.int64) * aligned(batch_stride, ALIGN) + head.to(tl.int64) * aligned(head_stride, ALIGN)
    return pointer + offset + token.to(tl.int64) * aligned(token_stride, ALIGN)


@triton.constexpr_function
def padded(head_dim: int) -> int:
    return max(16, triton.next_power_of_2(head_dim))


@triton.jit
def load_rows(rows: tl.tensor, inside: tl.tensor, HEAD_DIM: tl.constexpr) -> tl.tensor:
    """The rows at these pointers, padded with zeros. `inside` is None if all exist."""
    column = tl.arange(0, padded(HEAD_DIM))[None, :]
    if inside is not None:
        values = tl.load(rows[:, None] + column, inside[:, None] & (column < HEAD_DIM), 0.0)
    elif padded(HEAD_DIM) != HEAD_DIM:
        values = tl.load(rows[:, None] + column, column < HEAD_DIM, 0.0)
    else:
        values = tl.load(rows[:, None] + column)
    return values


@triton.jit
def load_operand(rows: tl.tensor, inside: tl.tensor, HEAD_DIM: tl.constexpr, EDGE: tl.constexpr) -> LoadedRows:
    """Away from an EDGE every row exists."""
    return LoadedRows(load_rows(rows, inside if EDGE else None, HEAD_DIM), rows, inside)


@triton.jit
def store_rows(rows: tl.tensor, values: tl.tensor, inside: tl.tensor, HEAD_DIM: tl.constexpr) -> None:
    column = tl.arange(0, padded(HEAD_DIM))[None, :]
    tl.store(rows[:, None] + column, values, inside[:, None] & (column < HEAD_DIM))


@triton.jit
def load_columns(
    rows: tl.tensor, inside: tl.tensor, first: tl.tensor, COLUMNS: tl.constexpr, HEAD_DIM: tl.constexpr
) -> tl.tensor:
    """Part of these rows, from a column that is a multiple of COLUMNS, padded with zeros."""
    column = first + tl.arange(0, COLUMNS)[None, :]
    shown = inside[:, None] & (column < HEAD_DIM) if HEAD_DIM % COLUMNS else inside[:, None]
    return tl.load(rows[:, None] + column, shown, 0.0)


@triton.jit
def store_columns(
    rows: tl.tensor, values: tl.tensor, inside: tl.tensor, first: tl.tensor, HEAD_DIM: tl.constexpr
) -> None:
    column = first + tl.arange(0, values.shape[1])[None, :]
    tl.store(rows[:, None] + column, values, inside[:, None] & (column < HEAD_DIM))
