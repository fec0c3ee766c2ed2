"""Which tile a program works on, and which tiles of the other side it has to visit.

A program owns a block of queries or of keys. A (B, H, S, D) tensor comes as (pointer, three strides).
"""

from typing import NamedTuple

import triton
import triton.language as tl

from tilewright._kernels.gpu.math import aligned

_SECTION_BYTES = 16 << 20  # of keys and values, in the heads that are worked on together
PLAN_FIELDS = tl.constexpr(8)  # the width of a row of a plan


class Tile(NamedTuple):
    batch: tl.tensor
    head: tl.tensor
    sequence: tl.tensor
    first: tl.tensor  # the first row that the program owns, within its sequence
    start: tl.tensor  # where the owned side's sequence starts among the packed tokens
    length: tl.tensor
    other_start: tl.tensor
    other_length: tl.tensor


def tile_order(batch: int, heads: int, blocks: int, head_bytes: int) -> tuple[int, int, int, int]:
    """What `locate` needs. `head_bytes` is how much of the other side a head's tiles read."""
    return heads, batch * heads, blocks, max(1, min(batch * heads, _SECTION_BYTES // max(head_bytes, 1)))


@triton.jit
def locate(
    index: tl.tensor,
    plan: tl.tensor,
    order: tl.tuple,
    length: tl.tensor,
    other_length: tl.tensor,
    BLOCK: tl.constexpr,
    LAST_FIRST: tl.constexpr,
) -> Tile:
    """Tile number `index`. Heads go in sections that fit the L2 cache, and in a section the longest tiles go first."""
    heads, all_heads, blocks, section = order
    first_head = index // (section * blocks) * section
    within = index - first_head * blocks
    width = tl.minimum(section, all_heads - first_head)
    block = within // width
    head = first_head + within - block * width
    if LAST_FIRST:
        block = blocks - 1 - block
    zero = index * 0
    if plan is None:
        batch = head // heads
        tile = Tile(batch, head - batch * heads, batch, block * BLOCK, zero, length, zero, other_length)
    else:
        row = plan + block * PLAN_FIELDS
        sequence, first, start, own = tl.load(row), tl.load(row + 1), tl.load(row + 2), tl.load(row + 3)
        tile = Tile(zero, head, sequence, first, start, own, tl.load(row + 4), tl.load(row + 5))
    return tile


@triton.jit
def reach(
    first: tl.tensor, last: tl.tensor, lower: tl.tensor, upper: tl.tensor, length: tl.tensor
) -> tuple[tl.tensor, ...]:
    """Position p sees from p + lower to p + upper. The range that some of first to last see, and that all do."""
    begin, end = tl.maximum(first + lower, 0), tl.minimum(last + upper + 1, length)
    return begin, tl.where(last < first, 0, end), last + lower, tl.minimum(first + upper + 1, length)


@triton.jit
def divide(
    begin: tl.tensor, end: tl.tensor, whole_begin: tl.tensor, whole_end: tl.tensor, STEP: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """The same ranges in steps: all of them, and those within them that need no masking."""
    first = begin // STEP
    stop = tl.where(end > begin, (end + STEP - 1) // STEP, first)
    inner = tl.minimum(tl.maximum((tl.maximum(whole_begin, 0) + STEP - 1) // STEP, first), stop)
    return first, stop, inner, tl.maximum(tl.minimum(tl.maximum(whole_end, 0) // STEP, stop), inner)


@triton.jit
def rows_at(tensor: tl.tuple, batch: tl.tensor, head: tl.tensor, token: tl.tensor, ALIGN: tl.constexpr) -> tl.tensor:
    offset = batch.to(tl.int64) * aligned(tensor[1], ALIGN) + head.to(tl.int64) * aligned(tensor[2], ALIGN)
    return tensor[0] + offset + token.to(tl.int64) * aligned(tensor[3], ALIGN)


@triton.constexpr_function
def padded(width: int) -> int:
    return max(16, triton.next_power_of_2(width))


@triton.jit
def load_rows(rows: tl.tensor, inside: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    """The rows at these pointers, padded with zeros. `inside` is None if all exist."""
    column = tl.arange(0, padded(WIDTH))[None, :]
    if inside is not None:
        values = tl.load(rows[:, None] + column, inside[:, None] & (column < WIDTH), 0.0)
    elif padded(WIDTH) != WIDTH:
        values = tl.load(rows[:, None] + column, column < WIDTH, 0.0)
    else:
        values = tl.load(rows[:, None] + column)
    return values


@triton.jit
def load_side(rows: tl.tensor, inside: tl.tensor, WIDTH: tl.constexpr, EDGE: tl.constexpr) -> tl.tuple:
    """An operand of `multiply_rows`. Away from an EDGE every row exists."""
    return load_rows(rows, inside if EDGE else None, WIDTH), rows, inside


@triton.jit
def store_rows(rows: tl.tensor, values: tl.tensor, inside: tl.tensor, WIDTH: tl.constexpr) -> None:
    column = tl.arange(0, padded(WIDTH))[None, :]
    tl.store(rows[:, None] + column, values, inside[:, None] & (column < WIDTH))
