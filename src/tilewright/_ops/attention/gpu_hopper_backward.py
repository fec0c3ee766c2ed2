"""Attention's backward kernels for Hopper: each query's statistics, the queries' gradient, and the keys' and values'.

As in the portable kernels each element has one writer, so the result is deterministic.
"""

import triton
import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, tma, warpgroup_mma, warpgroup_mma_wait

from tilewright._kernels.hopper.ring import Ring, acquire, make_ring, release, stage_of
from tilewright._ops.attention.gpu_hopper_forward import SIZES
from tilewright._ops.attention.gpu_hopper_pipeline import (
    BLOCK,
    HALF,
    Schedule,
    allocate_ticket,
    allocate_tiles,
    as_left_operand,
    await_writes,
    fetch_tiles,
    find_work,
    hide_outside,
    next_tile,
    squash,
    start_product,
    statistics_row,
    sums_layout,
    tile_count,
    write_half,
    zero_sums,
)
from tilewright._ops.attention.gpu_scores import LOG2_E
from tilewright._ops.attention.gpu_tiles import load_rows, locate, rows_at


@triton.jit(do_not_specialize=SIZES[:3] + ["length"])
def prepare(
    statistics: tl.tensor,
    counters: tl.tensor,
    out: tl.tuple,
    dout: tl.tuple,
    lse: tl.tensor,
    dlse: tl.tensor,
    plan: tl.tensor,
    heads: tl.tensor,
    all_heads: tl.tensor,
    blocks: tl.tensor,
    length: tl.tensor,
    DV: tl.constexpr,
) -> None:
    """Writes each query's base-2 LSE, then the weighted mean of its weights' gradient, and clears the tile counters.

    A query that is padding or sees no key gets an infinite LSE, which makes its weights 0.
    """
    if tl.program_id(0) == 0:
        tl.store(counters + tl.arange(0, 8), 0)
    tile = locate(tl.program_id(0), plan, (heads, all_heads, blocks, all_heads), length, length, BLOCK, False)
    query = tile.first + tl.arange(0, BLOCK)
    inside, token = query < tile.length, tile.start + query
    out_tile = load_rows(rows_at(out, tile.batch, tile.head, token, 8), inside, DV).to(tl.float32)
    mean = tl.sum(out_tile * load_rows(rows_at(dout, tile.batch, tile.head, token, 8), inside, DV), 1)
    at = (tile.batch * heads + tile.head).to(tl.int64) * length + token
    offset = tl.load(lse + at, inside, float("-inf"))
    if dlse is not None:
        mean -= tl.load(dlse + at, inside, 0.0)
    blind = offset == float("-inf")
    target = statistics + (tile.batch * heads + tile.head) * blocks * BLOCK + tl.arange(0, BLOCK)
    target += tl.program_id(0) // all_heads * BLOCK
    tl.store(target, tl.where(blind, float("inf"), offset * LOG2_E))
    tl.store(target + all_heads * blocks * BLOCK, tl.where(blind, 0.0, mean))


@gluon.jit
def _weigh(
    products: gl.tensor, offset: gl.tensor, terms: gl.tuple, work: gl.tuple, half: gl.tensor, step: gl.tensor
) -> tuple[gl.tensor, gl.tensor]:
    """The weights, and the same times the soft cap's derivative."""
    values, unit = squash(products, terms[0], terms[1])
    weights = hide_outside(gl.exp2(values * unit - offset), work, half, step, 0.0)
    return weights, weights if terms[1] is None else weights * (1.0 - values * values)


@gluon.jit
def _sum_queries(
    schedule: Schedule, own: Ring, rings: gl.tuple, terms: gl.tuple, results: gl.tuple, half: gl.constexpr
) -> None:
    keys, values = rings
    dq, staging, statistics = results
    STEP: gl.constexpr = keys.buffers.shape[1]
    WIDTH: gl.constexpr = keys.buffers.shape[2]
    q, dout = own.buffers.index(half), own.buffers.index(2 + half)
    tiles, turn = 0, 0
    index = next_tile(schedule, own, tiles)
    while index < tile_count(schedule):
        work = find_work(schedule, index, STEP, False)
        tile = work[0]
        at = statistics + statistics_row(tile, schedule.order[0], tile.head, tile.start, schedule.order[2]) + tile.first
        at += half * HALF + gl.arange(0, HALF, gl.SliceLayout(1, sums_layout(STEP)))
        offset, mean = gl.load(at)[:, None], gl.load(at + tile_count(schedule) * BLOCK)[:, None]
        total = zero_sums(WIDTH)
        for step in range(work[2][0], work[2][1]):
            k = acquire(keys, turn)
            products = start_product(q, k)
            dweights = start_product(dout, acquire(values, turn))
            slopes = _weigh(warpgroup_mma_wait(1, [products]), offset, terms, work, half, step)[1]
            dproducts = slopes * (warpgroup_mma_wait(0, [dweights]) - mean)
            release(values, turn)
            left = as_left_operand(dproducts, k)
            total = warpgroup_mma_wait(0, [warpgroup_mma(left, k, total, is_async=True), left])[0]
            release(keys, turn)
            turn += 1
        release(own, tiles)
        await_writes()
        write_half(dq, tile, half, total * terms[0], staging.index(half))
        tiles += 1
        index = next_tile(schedule, own, tiles)
    await_writes()


@gluon.jit(do_not_specialize=SIZES)
def query_gradient(
    q: tma.tensor_descriptor,
    dout: tma.tensor_descriptor,
    k: tma.tensor_descriptor,
    v: tma.tensor_descriptor,
    dq: tma.tensor_descriptor,
    statistics: gl.tensor,
    scale: gl.tensor,
    softcap: gl.tensor,
    counter: gl.tensor,
    plan: gl.tensor,
    heads: gl.tensor,
    all_heads: gl.tensor,
    blocks: gl.tensor,
    section: gl.tensor,
    group: gl.tensor,
    length: gl.tensor,
    other_length: gl.tensor,
    left: gl.tensor,
    right: gl.tensor,
    bottom_right: gl.tensor,
    STAGES: gl.constexpr,
) -> None:
    order, limits = (heads, all_heads, blocks, section), (left, right, bottom_right)
    schedule = Schedule(counter, plan, order, group, length, other_length, limits, allocate_ticket())
    own = make_ring(allocate_tiles(q, 4), 1)
    rings = (make_ring(allocate_tiles(k, STAGES), STAGES), make_ring(allocate_tiles(v, STAGES), STAGES))
    terms, results = (scale, softcap), (dq, allocate_tiles(dq, 2), statistics)
    fence_async_shared()
    gl.warp_specialize(
        [
            (_sum_queries, (schedule, own, rings, terms, results, 0)),
            (_sum_queries, (schedule, own, rings, terms, results, 1)),
            (fetch_tiles, (schedule, (q, dout), own, (k, v), rings, None)),
        ],
        [4, 1],
        [240, 24],
    )


@gluon.jit
def _sum_keys(
    schedule: Schedule, own: Ring, rings: gl.tuple, terms: gl.tuple, results: gl.tuple, half: gl.constexpr
) -> None:
    """The tiles here are transposed: a row is a key."""
    queries, douts = rings
    dk, dv, staging, statistics = results
    STEP: gl.constexpr = queries.buffers.shape[1]
    WIDTH: gl.constexpr = queries.buffers.shape[2]
    columns: gl.constexpr = gl.SliceLayout(0, sums_layout(STEP))
    k, v = own.buffers.index(half), own.buffers.index(2 + half)
    tiles, turn = 0, 0
    index = next_tile(schedule, own, tiles)
    while index < tile_count(schedule):
        work = find_work(schedule, index, STEP, True)
        first, stop = work[2][0], work[2][1]
        k_total = zero_sums(WIDTH)
        v_total = zero_sums(WIDTH)
        step = first
        for _ in range((stop - first) * schedule.group):
            stage = stage_of(queries, turn)[0]
            q = acquire(queries, turn)
            products = start_product(k, q)
            dout = acquire(douts, turn)
            dweights = start_product(v, dout)
            offset = statistics[0].index(stage).load(columns)[None, :]
            weights, slopes = _weigh(warpgroup_mma_wait(1, [products]), offset, terms, work, half, step)
            mean = statistics[1].index(stage).load(columns)[None, :]
            dproducts = slopes * (warpgroup_mma_wait(0, [dweights]) - mean)
            v_left, k_left = as_left_operand(weights, dout), as_left_operand(dproducts, q)
            pending_v = warpgroup_mma(v_left, dout, v_total, is_async=True)
            pending_k = warpgroup_mma(k_left, q, k_total, is_async=True)
            v_total, k_total, v_left, k_left = warpgroup_mma_wait(0, [pending_v, pending_k, v_left, k_left])
            release(douts, turn)
            release(queries, turn)
            step, turn = gl.where(step + 1 == stop, first, step + 1), turn + 1
        release(own, tiles)
        await_writes()
        write_half(dk, work[0], half, k_total * terms[0], staging.index(half))
        write_half(dv, work[0], half, v_total, staging.index(2 + half))
        tiles += 1
        index = next_tile(schedule, own, tiles)
    await_writes()


@gluon.jit(do_not_specialize=[*SIZES, "query_blocks"])
def key_gradients(
    k: tma.tensor_descriptor,
    v: tma.tensor_descriptor,
    q: tma.tensor_descriptor,
    dout: tma.tensor_descriptor,
    dk: tma.tensor_descriptor,
    dv: tma.tensor_descriptor,
    statistics: tma.tensor_descriptor,
    query_blocks: gl.tensor,
    scale: gl.tensor,
    softcap: gl.tensor,
    counter: gl.tensor,
    plan: gl.tensor,
    heads: gl.tensor,
    all_heads: gl.tensor,
    blocks: gl.tensor,
    section: gl.tensor,
    group: gl.tensor,
    length: gl.tensor,
    other_length: gl.tensor,
    left: gl.tensor,
    right: gl.tensor,
    bottom_right: gl.tensor,
    STAGES: gl.constexpr,
) -> None:
    order, limits = (heads, all_heads, blocks, section), (left, right, bottom_right)
    schedule = Schedule(counter, plan, order, group, length, other_length, limits, allocate_ticket())
    own = make_ring(allocate_tiles(k, 4), 1)
    rings = (make_ring(allocate_tiles(q, STAGES), STAGES), make_ring(allocate_tiles(dout, STAGES), STAGES))
    offsets = gl.allocate_shared_memory(gl.float32, [STAGES, statistics.block_shape[0]], statistics.layout)
    means = gl.allocate_shared_memory(gl.float32, [STAGES, statistics.block_shape[0]], statistics.layout)
    terms, results = (scale, softcap), (dk, dv, allocate_tiles(dk, 4), (offsets, means))
    fence_async_shared()
    gl.warp_specialize(
        [
            (_sum_keys, (schedule, own, rings, terms, results, 0)),
            (_sum_keys, (schedule, own, rings, terms, results, 1)),
            (fetch_tiles, (schedule, (k, v), own, (q, dout), rings, (statistics, (offsets, means), query_blocks))),
        ],
        [4, 1],
        [240, 24],
    )
