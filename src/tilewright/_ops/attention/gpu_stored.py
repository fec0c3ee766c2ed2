"""The backward for wide heads, whose gradients do not fit in registers beside the scores.

The dQ kernel stores the weights and the products' gradient, and two matrix products read them. With such heads that
costs less than computing the scores again. The store holds the blocks of queries of one pass, so memory stays linear in
the lengths; dK and dV are carried between passes in float32. Each element has one writer.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from tilewright._ops.attention.gpu_forward import own_rows
from tilewright._ops.attention.gpu_scores import dot
from tilewright._ops.attention.gpu_tiles import (
    TileOrder,
    WorkTile,
    load_columns,
    locate,
    padded,
    rows_at,
    store_columns,
    visible_range,
)

_SIZES = [
    *("first_block", "pass_blocks", "spans", "window_left", "window_right", "bottom_right", "queries", "keys"),
    *("kv_heads", "all_heads", "blocks", "section"),
]


class Store(NamedTuple):
    """Two matrices for each key head, with a row for each row of the pass's blocks.

    A row is a ring of `spans` spans of keys, enough for all that a block sees. Spans are written whole.
    """

    weights: tl.tensor
    dproducts: tl.tensor
    first_block: tl.tensor
    blocks: tl.tensor
    spans: tl.tensor


@triton.jit
def locate_in_pass(
    index: tl.tensor,
    plan: tl.tensor,
    order: TileOrder,
    store: Store,
    queries: tl.tensor,
    keys: tl.tensor,
    BLOCK: tl.constexpr,
) -> WorkTile:
    """`order` and `plan` cover the pass alone."""
    tile = locate(index, plan, order, queries, keys, BLOCK, True)
    first = tile.first + (store.first_block * BLOCK if plan is None else 0)
    return WorkTile(
        tile.batch, tile.head, tile.sequence, first, tile.start, tile.length, tile.other_start, tile.other_length
    )


@triton.jit
def _blocks_before(
    store: Store, tile: WorkTile, q_start: tl.tensor, group: tl.tensor, BLOCK: tl.constexpr
) -> tl.tensor:
    """How many of the pass's blocks precede the tile's sequence; negative if it began in an earlier pass."""
    return (q_start.to(tl.int64) * group // BLOCK).to(tl.int32) + tile.sequence - tile.batch - store.first_block


@triton.jit
def stored_row(
    store: Store, tile: WorkTile, q_start: tl.tensor, kv_heads: tl.tensor, group: tl.tensor, BLOCK: tl.constexpr
) -> tl.tensor:
    """The row of the store that the first row of the tile's sequence has, or would have."""
    head = (tile.batch * kv_heads + tile.head).to(tl.int64)
    return (head * store.blocks + _blocks_before(store, tile, q_start, group, BLOCK)) * BLOCK


@triton.jit
def stored_column(store: Store, step: tl.tensor, STEP: tl.constexpr, SPAN: tl.constexpr) -> tl.tensor:
    return step % (store.spans * (SPAN // STEP)) * STEP


@triton.jit(do_not_specialize=[*_SIZES, "group"])
def tw_attention_backward_dq_stored(
    weights: tl.tensor,
    dproducts: tl.tensor,
    first_block: tl.tensor,
    pass_blocks: tl.tensor,
    spans: tl.tensor,
    window_left: tl.tensor,
    window_right: tl.tensor,
    bottom_right: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    scale: tl.tensor,
    plan: tl.tensor,
    kv_heads: tl.tensor,
    all_heads: tl.tensor,
    blocks: tl.tensor,
    section: tl.tensor,
    group: tl.tensor,
    k: tl.tuple,
    dq: tl.tuple,
    BLOCK: tl.constexpr,
    SPAN: tl.constexpr,
    COLUMNS: tl.constexpr,
    STEP: tl.constexpr,
    D: tl.constexpr,
    ALIGN: tl.constexpr,
) -> None:
    store, order = (
        Store(weights, dproducts, first_block, pass_blocks, spans),
        TileOrder(kv_heads, all_heads, blocks, section),
    )
    PARTS: tl.constexpr = (D + COLUMNS - 1) // COLUMNS
    tile = locate_in_pass(tl.program_id(0) // PARTS, plan, order, store, queries, keys, BLOCK)
    column = tl.program_id(0) % PARTS * COLUMNS
    head, query, last = own_rows(tile, group, BLOCK)
    shift = (tile.other_length - tile.length) * bottom_right
    begin, end, _, _ = visible_range(
        tile.first // group, last, shift - window_left, shift + window_right, tile.other_length
    )
    row = stored_row(store, tile, tile.start, kv_heads, group, BLOCK) + tile.first + tl.arange(0, BLOCK)
    stored = dproducts + row[:, None] * (spans * SPAN) + tl.arange(0, STEP)[None, :]
    acc = tl.zeros((BLOCK, COLUMNS), tl.float32)
    for step in range(begin // STEP, tl.where(end > begin, tl.cdiv(end, STEP), 0)):
        key = step * STEP + tl.arange(0, STEP)
        rows = rows_at(k, tile.batch, tile.head, tile.other_start + key, ALIGN)
        right = load_columns(rows, key < tile.other_length, column, COLUMNS, D)
        acc = dot(tl.load(stored + stored_column(store, step, STEP, SPAN)), right, acc)
    rows = rows_at(dq, tile.batch, head, tile.start + query, ALIGN)
    store_columns(rows, acc * scale, query < tile.length, column, D)


@triton.jit
def _sum_over_queries(
    stored: tl.tensor,
    source: tl.tuple,
    result: tl.tuple,
    carried: tl.tensor,
    factor: tl.tensor,
    tile: WorkTile,
    steps: tl.tuple,
    part: tl.tensor,
    pitch: tl.tensor,
    KEYS: tl.constexpr,
    MOST_COLUMNS: tl.constexpr,
    STEP: tl.constexpr,
    GROUP: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    ALIGN: tl.constexpr,
) -> None:
    """One part of the columns of the transpose of `stored` times `source`, over this pass's steps."""
    COLUMNS: tl.constexpr = min(MOST_COLUMNS, padded(HEAD_DIM))
    first, stop, resumes, ends = steps
    column, key = part * COLUMNS, tile.first + tl.arange(0, KEYS)
    stored += tl.arange(0, STEP).to(tl.int64)[:, None] * pitch + tl.arange(0, KEYS)[None, :]
    acc = tl.zeros((KEYS, COLUMNS), tl.float32)
    if carried is not None:
        sums = (carried, result[1], result[2], result[3])
        earlier = rows_at(sums, tile.batch, tile.head, tile.start + key, ALIGN)
        acc = load_columns(earlier, (key < tile.length) & resumes, column, COLUMNS, HEAD_DIM)
    for step in range(first, stop):
        row = (step * STEP + tl.arange(0, STEP)).to(tl.uint32)
        head, query = tile.head * GROUP + (row % GROUP).to(tl.int32), (row // GROUP).to(tl.int32)
        rows = rows_at(source, tile.batch, head, tile.other_start + query, ALIGN)
        right = load_columns(rows, query < tile.other_length, column, COLUMNS, HEAD_DIM)
        acc = dot(tl.load(stored + pitch.to(tl.int64) * step * STEP).T, right, acc)
    if ends:
        rows = rows_at(result, tile.batch, tile.head, tile.start + key, ALIGN)
        store_columns(rows, acc * factor, key < tile.length, column, HEAD_DIM)
    elif carried is not None:
        store_columns(earlier, acc, key < tile.length, column, HEAD_DIM)


@triton.jit(do_not_specialize=_SIZES)
def tw_attention_backward_dkdv_stored(
    weights: tl.tensor,
    dproducts: tl.tensor,
    first_block: tl.tensor,
    pass_blocks: tl.tensor,
    spans: tl.tensor,
    window_left: tl.tensor,
    window_right: tl.tensor,
    bottom_right: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    scale: tl.tensor,
    plan: tl.tensor,
    kv_heads: tl.tensor,
    all_heads: tl.tensor,
    blocks: tl.tensor,
    section: tl.tensor,
    q: tl.tuple,
    dout: tl.tuple,
    dk: tl.tuple,
    dv: tl.tuple,
    dk_carried: tl.tensor,
    dv_carried: tl.tensor,
    BLOCK: tl.constexpr,
    SPAN: tl.constexpr,
    KEYS: tl.constexpr,
    COLUMNS: tl.constexpr,
    STEP: tl.constexpr,
    GROUP: tl.constexpr,
    D: tl.constexpr,
    DV: tl.constexpr,
    ALIGN: tl.constexpr,
) -> None:
    """The carried sums have the strides of dk and dv, and are None if there is one pass."""
    store, order = (
        Store(weights, dproducts, first_block, pass_blocks, spans),
        TileOrder(kv_heads, all_heads, blocks, section),
    )
    tl.static_assert(BLOCK % STEP == 0)
    K_PARTS: tl.constexpr = (D + COLUMNS - 1) // COLUMNS
    PARTS: tl.constexpr = K_PARTS + (DV + COLUMNS - 1) // COLUMNS
    tile = locate(tl.program_id(0) // PARTS, plan, order, keys, queries, KEYS, False)
    part, last = tl.program_id(0) % PARTS, tl.minimum(tile.first + KEYS, tile.length) - 1
    shift = (tile.length - tile.other_length) * bottom_right
    begin, end, _, _ = visible_range(tile.first, last, -shift - window_right, window_left - shift, tile.other_length)
    first, stop = begin * GROUP // STEP, tl.cdiv(end * GROUP, STEP)
    pass_first = -_blocks_before(store, tile, tile.other_start, GROUP, BLOCK) * (BLOCK // STEP)
    pass_stop = pass_first + pass_blocks * (BLOCK // STEP)
    unseen = end <= begin  # such keys get their zeros in the first pass
    own_first = tl.maximum(first, pass_first)
    own_stop = tl.where(unseen, own_first, tl.minimum(stop, pass_stop))
    if tl.where(unseen, first_block == 0, own_first < own_stop):
        steps = (own_first, own_stop, ~unseen & (first < pass_first), unseen | (stop <= pass_stop))
        pitch = spans * SPAN
        at = stored_row(store, tile, tile.other_start, kv_heads, GROUP, BLOCK) * pitch
        at += stored_column(store, tile.first // KEYS, KEYS, SPAN)
        if part < K_PARTS:
            _sum_over_queries(
                dproducts + at, q, dk, dk_carried, scale, tile, steps, part, pitch, KEYS, COLUMNS, STEP, GROUP, D, ALIGN
            )
        else:
            part -= K_PARTS
            _sum_over_queries(
                weights + at, dout, dv, dv_carried, 1.0, tile, steps, part, pitch, KEYS, COLUMNS, STEP, GROUP, DV, ALIGN
            )
