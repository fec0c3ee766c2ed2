"""Attention's portable backward: one kernel for the queries' gradient, then one for the keys' and values'.

Each element has one writer, so the bits never depend on the order in which programs run. The first kernel leaves two
numbers for each query: `offsets`, its LSE ready to subtract, and `means`, the weighted mean of its weights' gradient.
"""

import triton
import triton.language as tl

from tilewright._ops.attention.gpu_forward import LIMITS, SIZES, own_rows
from tilewright._ops.attention.gpu_plans import narrow
from tilewright._ops.attention.gpu_scores import (
    LOG2_E,
    Scoring,
    distance,
    dot,
    in_band,
    kept,
    multiply_rows,
    placement,
    score,
)
from tilewright._ops.attention.gpu_tiles import divide, load_rows, load_side, locate, padded, reach, rows_at, store_rows


@triton.jit
def _differentiate(
    products: tl.tensor,
    dweights: tl.tensor,
    statistics: tl.tuple,
    scoring: Scoring,
    head: tl.tensor,
    query: tl.tensor,
    key: tl.tensor,
    PLAIN: tl.constexpr,
    EDGE: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """The weights before and after dropout, and the gradient of the scores after and before the soft cap."""
    offset, residue, mean = statistics
    derivative = 1.0
    if PLAIN:
        weights = tl.exp2(products * (scoring.scale * LOG2_E) - offset)
        if EDGE:
            weights = tl.where(in_band(scoring, query, key), weights, 0.0)
    else:
        scores, derivative = score(products, scoring, head, query, key)
        weights = tl.exp2((scores - offset - residue) * LOG2_E)
    surviving = weights
    if scoring.dropout is not None:
        gain = tl.where(kept(scoring, head, query, key), scoring.dropout[1], 0.0)
        surviving, dweights = weights * gain, dweights * gain
    dscores = weights * (dweights - mean)
    return weights, surviving, dscores, dscores * derivative


@triton.jit
def _multiply(
    operands: tl.tuple,
    scoring: Scoring,
    key: tl.tensor,
    CHUNK: tl.constexpr,
    D: tl.constexpr,
    DV: tl.constexpr,
    ALIGN: tl.constexpr,
    EDGE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """A tile of queries times these keys, the gradient of its weights, and the keys themselves."""
    q_side, dout_side, k, v, kv_head, _head, _query = operands
    inside = key < scoring.k_length
    k_side = load_side(rows_at(k, scoring.batch, kv_head, scoring.k_start + key, ALIGN), inside, D, EDGE)
    v_side = load_side(rows_at(v, scoring.batch, kv_head, scoring.k_start + key, ALIGN), inside, DV, EDGE)
    return multiply_rows(q_side, k_side, D, CHUNK), multiply_rows(dout_side, v_side, DV, CHUNK), k_side[0]


@triton.jit
def _query_step(
    state: tl.tuple,
    operands: tl.tuple,
    statistics: tl.tuple,
    scoring: Scoring,
    dscore_rows: tl.tensor,
    first: tl.tensor,
    STEP: tl.constexpr,
    CHUNK: tl.constexpr,
    D: tl.constexpr,
    DV: tl.constexpr,
    ALIGN: tl.constexpr,
    PLAIN: tl.constexpr,
    EDGE: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    dq, dscore_distance, dscore, weight_distance = state
    head, query = operands[5], operands[6]
    key = first + tl.arange(0, STEP)
    inside = key < scoring.k_length
    products, dweights, k_tile = _multiply(operands, scoring, key, CHUNK, D, DV, ALIGN, EDGE)
    weights, _, dscores, dproducts = _differentiate(
        products, dweights, statistics, scoring, head, query, key[None, :], PLAIN, EDGE
    )
    if dscore_rows is not None:
        tl.store(dscore_rows + key[None, :], dscores, (query < scoring.q_length) & inside[None, :])
    if scoring.slopes is not None:
        apart = distance(scoring, query, key[None, :])
        dscore_distance += tl.sum(dscores * apart, 1)
        dscore += tl.sum(dscores, 1)
        weight_distance += tl.sum(weights * apart, 1)
    return dot(dproducts, k_tile, dq), dscore_distance, dscore, weight_distance


@triton.jit(do_not_specialize=SIZES + LIMITS)
def query_gradient(
    q: tl.tuple,
    k: tl.tuple,
    v: tl.tuple,
    dout: tl.tuple,
    terms: tl.tuple,
    offsets: tl.tensor,
    residues: tl.tensor,
    means: tl.tensor,
    left: tl.tensor,
    right: tl.tensor,
    bottom_right: tl.tensor,
    drop_below: tl.tensor,
    group: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    extents: tl.tuple,
    plan: tl.tensor,
    kv_heads: tl.tensor,
    all_heads: tl.tensor,
    blocks: tl.tensor,
    section: tl.tensor,
    out: tl.tuple,
    lse: tl.tensor,
    dlse: tl.tensor,
    dq: tl.tuple,
    dscores: tl.tensor,
    dslopes: tl.tensor,
    BLOCK: tl.constexpr,
    STEP: tl.constexpr,
    CHUNK: tl.constexpr,
    D: tl.constexpr,
    DV: tl.constexpr,
    ALIGN: tl.constexpr,
    PLAIN: tl.constexpr,
) -> None:
    tile = locate(tl.program_id(0), plan, (kv_heads, all_heads, blocks, section), queries, keys, BLOCK, True)
    head, query, last = own_rows(tile, group, BLOCK)
    inside, token = query < tile.length, tile.start + query
    limits, heads = (left, right, bottom_right, drop_below), kv_heads * group
    place = placement(limits, tile, heads, (tile.start, tile.length), (tile.other_start, tile.other_length))
    scoring = Scoring(*terms, *place)
    begin, end, whole_begin, whole_end = reach(
        tile.first // group, last, scoring.lower, scoring.upper, tile.other_length
    )
    begin, end = narrow(begin, end, extents, tile.batch, head, query, inside)
    first, stop, inner, inner_stop = divide(begin, end, whole_begin, whole_end, STEP)

    q_side = load_side(rows_at(q, tile.batch, head, token, ALIGN), inside, D, True)
    dout_side = load_side(rows_at(dout, tile.batch, head, token, ALIGN), inside, DV, True)
    at = (tile.batch.to(tl.int64) * heads + head) * queries + token
    offset = tl.load(lse + at, inside, 0.0)
    blind = offset == float("-inf")
    lse_gradient = 0.0 if dlse is None else tl.load(dlse + at, inside & ~blind, 0.0)
    offset = tl.where(blind, 0.0, offset * LOG2_E if PLAIN else offset)
    residue = 0.0 if residues is None else tl.load(residues + at, inside, 0.0)[:, None]
    operands = (q_side, dout_side, k, v, tile.head, head[:, None], query[:, None])
    if out is not None:
        out_tile = load_rows(rows_at(out, tile.batch, head, token, ALIGN), inside, DV)
        mean = tl.sum(dout_side[0].to(tl.float32) * out_tile.to(tl.float32), 1)
    else:  # from the weights themselves
        mean = tl.zeros((BLOCK,), tl.float32)
        for start in tl.range(begin, end, 16, num_stages=1):
            key = start + tl.arange(0, 16)
            products, dweights, _ = _multiply(operands, scoring, key, CHUNK, D, DV, ALIGN, True)
            known = (offset[:, None], residue, 0.0)
            shares = _differentiate(
                products, dweights, known, scoring, head[:, None], query[:, None], key[None, :], PLAIN, True
            )[2]
            mean += tl.sum(shares, 1)
    mean = tl.where(blind, 0.0, mean - lse_gradient)
    tl.store(means + at, mean, inside)
    tl.store(offsets + at, offset, inside)

    statistics = (offset[:, None], residue, mean[:, None])
    rows = None if dscores is None else dscores + at[:, None] * keys
    zeros = tl.zeros((BLOCK,), tl.float32)
    state = (tl.zeros((BLOCK, padded(D)), tl.float32), zeros, zeros, zeros)
    skipped = 0
    if PLAIN:
        for step in range(inner, inner_stop):
            state = _query_step(
                state, operands, statistics, scoring, rows, step * STEP, STEP, CHUNK, D, DV, ALIGN, PLAIN, False
            )
        skipped = inner_stop - inner
    for i in range(first, stop - skipped):
        step = tl.where(i < inner, i, i + skipped)
        state = _query_step(
            state, operands, statistics, scoring, rows, step * STEP, STEP, CHUNK, D, DV, ALIGN, PLAIN, True
        )
    store_rows(rows_at(dq, tile.batch, head, token, ALIGN), state[0] * scoring.scale, inside, D)
    if dslopes is not None:
        # The scores' gradients should add up to the LSE's. What they miss by is the rounding of the saved output,
        # which long distances would magnify, so it is taken out again.
        _, dscore_distance, dscore, weight_distance = state
        tl.store(dslopes + at, (dscore - lse_gradient) * weight_distance - dscore_distance, inside)


@triton.jit
def _key_step(
    state: tl.tuple,
    operands: tl.tuple,
    sources: tl.tuple,
    scoring: Scoring,
    head: tl.tensor,
    first: tl.tensor,
    STEP: tl.constexpr,
    CHUNK: tl.constexpr,
    D: tl.constexpr,
    DV: tl.constexpr,
    ALIGN: tl.constexpr,
    PLAIN: tl.constexpr,
    EDGE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The tiles here are transposed: a row is a key."""
    dk, dv = state
    k_side, v_side, q, dout, key, queries = operands
    query = first + tl.arange(0, STEP)
    token, inside = scoring.q_start + query, query < scoring.q_length
    q_side = load_side(rows_at(q, scoring.batch, head, token, ALIGN), inside, D, EDGE)
    dout_side = load_side(rows_at(dout, scoring.batch, head, token, ALIGN), inside, DV, EDGE)
    at = (scoring.batch.to(tl.int64) * scoring.heads + head) * queries + token
    residue = 0.0 if sources[1] is None else tl.load(sources[1] + at, inside, 0.0)[None, :]
    statistics = (
        tl.load(sources[0] + at, inside, 0.0)[None, :],
        residue,
        tl.load(sources[2] + at, inside, 0.0)[None, :],
    )
    products, dweights = multiply_rows(k_side, q_side, D, CHUNK), multiply_rows(v_side, dout_side, DV, CHUNK)
    _, weights, _, dproducts = _differentiate(
        products, dweights, statistics, scoring, head, query[None, :], key, PLAIN, EDGE
    )
    return dot(dproducts, q_side[0], dk), dot(weights, dout_side[0], dv)


@triton.jit(do_not_specialize=SIZES + LIMITS)
def key_gradients(
    q: tl.tuple,
    k: tl.tuple,
    v: tl.tuple,
    dout: tl.tuple,
    terms: tl.tuple,
    offsets: tl.tensor,
    residues: tl.tensor,
    means: tl.tensor,
    left: tl.tensor,
    right: tl.tensor,
    bottom_right: tl.tensor,
    drop_below: tl.tensor,
    group: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    extents: tl.tuple,
    plan: tl.tensor,
    kv_heads: tl.tensor,
    all_heads: tl.tensor,
    blocks: tl.tensor,
    section: tl.tensor,
    dk: tl.tuple,
    dv: tl.tuple,
    BLOCK: tl.constexpr,
    STEP: tl.constexpr,
    CHUNK: tl.constexpr,
    D: tl.constexpr,
    DV: tl.constexpr,
    ALIGN: tl.constexpr,
    PLAIN: tl.constexpr,
) -> None:
    tile = locate(tl.program_id(0), plan, (kv_heads, all_heads, blocks, section), keys, queries, BLOCK, False)
    key, last = tile.first + tl.arange(0, BLOCK), tl.minimum(tile.first + BLOCK, tile.length) - 1
    inside, token = key < tile.length, tile.start + key
    limits, heads = (left, right, bottom_right, drop_below), kv_heads * group
    place = placement(limits, tile, heads, (tile.other_start, tile.other_length), (tile.start, tile.length))
    scoring = Scoring(*terms, *place)
    begin, end, whole_begin, whole_end = reach(tile.first, last, -scoring.upper, -scoring.lower, tile.other_length)
    if extents is not None:
        seen = narrow(begin, end, extents, tile.batch, tile.head * group, key, inside)
        for member in range(1, group):
            more = narrow(begin, end, extents, tile.batch, tile.head * group + member, key, inside)
            seen = tl.minimum(seen[0], more[0]), tl.maximum(seen[1], more[1])
        begin, end = seen
    first, stop, inner, inner_stop = divide(begin, end, whole_begin, whole_end, STEP)

    k_side = load_side(rows_at(k, tile.batch, tile.head, token, ALIGN), inside, D, True)
    v_side = load_side(rows_at(v, tile.batch, tile.head, token, ALIGN), inside, DV, True)
    operands, sources = (k_side, v_side, q, dout, key[:, None], queries), (offsets, residues, means)
    state = (tl.zeros((BLOCK, padded(D)), tl.float32), tl.zeros((BLOCK, padded(DV)), tl.float32))
    # Each turn of a loop is one step of one of the heads that share these keys.
    skipped = 0
    if PLAIN:
        for i in range(inner * group, inner_stop * group):
            head, query = tile.head * group + i % group, i // group * STEP
            state = _key_step(state, operands, sources, scoring, head, query, STEP, CHUNK, D, DV, ALIGN, PLAIN, False)
        skipped = inner_stop - inner
    for i in range(first * group, (stop - skipped) * group):
        head, step = tile.head * group + i % group, i // group
        query = tl.where(step < inner, step, step + skipped) * STEP
        state = _key_step(state, operands, sources, scoring, head, query, STEP, CHUNK, D, DV, ALIGN, PLAIN, True)
    store_rows(rows_at(dk, tile.batch, tile.head, token, ALIGN), state[0] * scoring.scale, inside, D)
    store_rows(rows_at(dv, tile.batch, tile.head, token, ALIGN), state[1], inside, DV)
