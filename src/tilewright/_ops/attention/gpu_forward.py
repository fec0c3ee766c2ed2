"""Attention's portable forward kernel, for padded, packed and paged keys.

A tile's rows run over the heads that share a key head, then over tokens, so those heads share each read of the keys.
With few tiles, the keys are split between programs and `merge` joins their results.

PLAIN means that the scores are the products times a positive scale. That scale then folds into the exponential, the
running maximum is in base 2, and only the steps at the band's edges are masked.
"""

import triton
import triton.language as tl

from tilewright._ops.attention.gpu_plans import narrow
from tilewright._ops.attention.gpu_scores import (
    LN_2,
    LOG2_E,
    Scoring,
    dot,
    in_band,
    kept,
    multiply_rows,
    placement,
    score,
    sees_any_key,
)
from tilewright._ops.attention.gpu_tiles import (
    Tile,
    divide,
    load_rows,
    load_side,
    locate,
    padded,
    reach,
    rows_at,
    store_rows,
)

# Each varies from call to call without changing the best code.
SIZES = ["kv_heads", "all_heads", "blocks", "section", "group", "queries", "keys"]
LIMITS = ["left", "right", "bottom_right", "drop_below"]

_LOWEST = tl.constexpr(-3.4028234663852886e38)


@triton.jit
def own_rows(tile: Tile, group: tl.tensor, BLOCK: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The head and the query of each row of a tile, and the tile's last query."""
    row = tile.first + tl.arange(0, BLOCK)
    last = tl.minimum((tile.first + BLOCK - 1) // group, tile.length - 1)
    return tile.head * group + row % group, row // group, last


@triton.jit
def _step(
    state: tl.tuple,
    operands: tl.tuple,
    scoring: Scoring,
    paging: tl.tuple,
    first: tl.tensor,
    STEP: tl.constexpr,
    CHUNK: tl.constexpr,
    D: tl.constexpr,
    DV: tl.constexpr,
    ALIGN: tl.constexpr,
    PAGE: tl.constexpr,
    PLAIN: tl.constexpr,
    EDGE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    weighted, peak, total = state
    q_side, k, v, kv_head, head, query = operands
    key = first + tl.arange(0, STEP)
    inside = key < scoring.k_length
    if paging is None:
        page, token = scoring.batch, scoring.k_start + key
    else:
        page = tl.load(paging[0] + key // PAGE, inside, 0)
        page, token = tl.minimum(tl.maximum(page, 0), paging[1] - 1), key % PAGE
    products = multiply_rows(q_side, load_side(rows_at(k, page, kv_head, token, ALIGN), inside, D, EDGE), D, CHUNK)

    if PLAIN:
        if EDGE:
            products = tl.where(in_band(scoring, query[:, None], key[None, :]), products, float("-inf"))
        unit = scoring.scale * LOG2_E
        new_peak = tl.maximum(peak, tl.max(products, 1) * unit)
        base = tl.where(new_peak == float("-inf"), 0.0, new_peak)
        weights, decay = tl.exp2(products * unit - base[:, None]), tl.exp2(peak - base)
    else:
        scores = score(products, scoring, head[:, None], query[:, None], key[None, :])[0]
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        base = tl.where(new_peak == float("-inf"), 0.0, new_peak)
        weights, decay = tl.exp2((scores - base[:, None]) * LOG2_E), tl.exp2((peak - base) * LOG2_E)
    total = total * decay + tl.sum(weights, 1)
    if scoring.dropout is not None:
        weights = tl.where(kept(scoring, head[:, None], query[:, None], key[None, :]), weights, 0.0)
    values = load_rows(rows_at(v, page, kv_head, token, ALIGN), inside if EDGE else None, DV)
    return dot(weights, values, weighted * decay[:, None]), new_peak, total


@triton.jit
def _finish(
    state: tl.tuple,
    results: tl.tuple,
    tile: Tile,
    sizes: tl.tuple,
    BLOCK: tl.constexpr,
    DV: tl.constexpr,
    ALIGN: tl.constexpr,
) -> None:
    weighted, peak, total = state
    group, heads, queries = sizes
    head, query, _ = own_rows(tile, group, BLOCK)
    inside, token = query < tile.length, tile.start + query
    blind = (total == 0.0) & (peak == float("-inf"))
    total = tl.where(blind, 1.0, tl.where(total == 0.0, float("nan"), total))
    store_rows(rows_at(results[0], tile.batch, head, token, ALIGN), weighted * (1.0 / total)[:, None], inside, DV)
    at = (tile.batch.to(tl.int64) * heads + head) * queries + token
    lse = peak + tl.log(total)
    tl.store(results[1] + at, lse, inside)
    if results[2] is not None:
        tl.store(results[2] + at, tl.where(blind, 0.0, (peak - lse) + tl.log(total)), inside)


@triton.jit
def _partial_rows(
    partials: tl.tensor, part: tl.tensor, parts: tl.tensor, BLOCK: tl.constexpr, DV: tl.constexpr
) -> tl.tensor:
    """A row holds the weighted sum, then the maximum and the sum of the weights."""
    return partials + ((tl.program_id(0).to(tl.int64) * parts + part) * BLOCK + tl.arange(0, BLOCK)) * (padded(DV) + 4)


@triton.jit(
    do_not_specialize=[*SIZES, *LIMITS, "table_stride", "pages"], do_not_specialize_on_alignment=["table", "kv_lens"]
)
def forward(
    q: tl.tuple,
    k: tl.tuple,
    v: tl.tuple,
    terms: tl.tuple,
    extents: tl.tuple,
    table: tl.tensor,
    kv_lens: tl.tensor,
    table_stride: tl.tensor,
    pages: tl.tensor,
    left: tl.tensor,
    right: tl.tensor,
    bottom_right: tl.tensor,
    drop_below: tl.tensor,
    keys: tl.tensor,
    out: tl.tuple,
    lse: tl.tensor,
    residue: tl.tensor,
    partials: tl.tensor,
    plan: tl.tensor,
    kv_heads: tl.tensor,
    all_heads: tl.tensor,
    blocks: tl.tensor,
    section: tl.tensor,
    group: tl.tensor,
    queries: tl.tensor,
    BLOCK: tl.constexpr,
    STEP: tl.constexpr,
    CHUNK: tl.constexpr,
    D: tl.constexpr,
    DV: tl.constexpr,
    ALIGN: tl.constexpr,
    PAGE: tl.constexpr,
    PLAIN: tl.constexpr,
) -> None:
    tile = locate(tl.program_id(0), plan, (kv_heads, all_heads, blocks, section), queries, keys, BLOCK, True)
    head, query, last = own_rows(tile, group, BLOCK)
    k_length = tile.other_length
    if table is not None:
        claimed = tl.load(kv_lens + tile.sequence)
        unsound = (claimed < 0) | (claimed > keys)
        k_length = tl.where(unsound, 0, claimed).to(tl.int32)
    paging = None if table is None else (table + tile.sequence.to(tl.int64) * table_stride, pages)
    limits, heads = (left, right, bottom_right, drop_below), kv_heads * group
    place = placement(limits, tile, heads, (tile.start, tile.length), (tile.other_start, k_length))
    scoring = Scoring(*terms, *place)

    begin, end, whole_begin, whole_end = reach(tile.first // group, last, scoring.lower, scoring.upper, k_length)
    begin, end = narrow(begin, end, extents, tile.batch, head, query, query < tile.length)
    if partials is not None:
        share = tl.cdiv(tl.cdiv(tl.maximum(end - begin, 0), STEP) + (begin % STEP != 0), tl.num_programs(1)) * STEP
        begin = begin // STEP * STEP + tl.program_id(1) * share
        end = tl.minimum(end, begin + share)
    first, stop, inner, inner_stop = divide(begin, end, whole_begin, whole_end, STEP)

    q_side = load_side(rows_at(q, tile.batch, head, tile.start + query, ALIGN), query < tile.length, D, True)
    operands = (q_side, k, v, tile.head, head, query)
    peak = tl.full((BLOCK,), float("-inf"), tl.float32)
    state = (tl.zeros((BLOCK, padded(DV)), tl.float32), peak, tl.zeros((BLOCK,), tl.float32))
    skipped = 0
    if PLAIN and BLOCK > 16:
        for step in range(inner, inner_stop):
            state = _step(state, operands, scoring, paging, step * STEP, STEP, CHUNK, D, DV, ALIGN, PAGE, PLAIN, False)
        skipped = inner_stop - inner
    for i in range(first, stop - skipped):
        step = tl.where(i < inner, i, i + skipped)
        state = _step(state, operands, scoring, paging, step * STEP, STEP, CHUNK, D, DV, ALIGN, PAGE, PLAIN, True)

    weighted, peak, total = state
    if PLAIN:
        peak *= LN_2
    # A row whose scores are all -inf gets a finite peak, by which `_finish` tells it from one that sees no key.
    weightless = (total == 0.0) & (query < tile.length)
    if scoring.mask is not None:
        end = tl.where(tl.max(weightless.to(tl.int32)) != 0, end, begin)
    peak = tl.where(weightless & sees_any_key(scoring, head, query, begin, end), _LOWEST, peak)
    if scoring.dropout is not None:
        weighted *= scoring.dropout[1]
    if paging is not None:
        # The loop clamped any page that does not exist.
        stop_entry = tl.where(end > begin, tl.cdiv(end, PAGE), 0)
        for entry in range(begin // PAGE, stop_entry, 256):
            page = tl.load(paging[0] + tl.minimum(entry + tl.arange(0, 256), stop_entry - 1))
            unsound |= tl.max(((page < 0) | (page >= pages)).to(tl.int32)) != 0
        total = tl.where(unsound, float("nan"), total)
    if partials is None:
        _finish((weighted, peak, total), (out, lse, residue), tile, (group, heads, queries), BLOCK, DV, ALIGN)
    else:
        rows = _partial_rows(partials, tl.program_id(1), tl.num_programs(1), BLOCK, DV)
        store_rows(rows, weighted, query < tile.length, padded(DV))
        tl.store(rows + padded(DV), peak)
        tl.store(rows + padded(DV) + 1, total)


@triton.jit(do_not_specialize=[*SIZES[:-1], "parts"])
def merge(
    parts: tl.tensor,
    out: tl.tuple,
    lse: tl.tensor,
    residue: tl.tensor,
    partials: tl.tensor,
    plan: tl.tensor,
    kv_heads: tl.tensor,
    all_heads: tl.tensor,
    blocks: tl.tensor,
    section: tl.tensor,
    group: tl.tensor,
    queries: tl.tensor,
    BLOCK: tl.constexpr,
    DV: tl.constexpr,
    ALIGN: tl.constexpr,
) -> None:
    tile = locate(tl.program_id(0), plan, (kv_heads, all_heads, blocks, section), queries, queries, BLOCK, True)
    inside = own_rows(tile, group, BLOCK)[1] < tile.length
    weighted, total = tl.zeros((BLOCK, padded(DV)), tl.float32), tl.zeros((BLOCK,), tl.float32)
    peak = tl.full((BLOCK,), float("-inf"), tl.float32)
    for part in tl.range(parts, loop_unroll_factor=4 if BLOCK == 16 else 1):
        rows = _partial_rows(partials, part, parts, BLOCK, DV)
        part_peak = tl.load(rows + padded(DV))
        new_peak = tl.maximum(peak, part_peak)
        base = tl.where(new_peak == float("-inf"), 0.0, new_peak)
        decay, share = tl.exp(peak - base), tl.exp(part_peak - base)
        weighted = weighted * decay[:, None] + load_rows(rows, inside, padded(DV)) * share[:, None]
        total, peak = total * decay + tl.load(rows + padded(DV) + 1) * share, new_peak
    _finish((weighted, peak, total), (out, lse, residue), tile, (group, kv_heads * group, queries), BLOCK, DV, ALIGN)
