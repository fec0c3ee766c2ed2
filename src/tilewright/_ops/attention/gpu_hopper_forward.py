"""Attention's forward kernel for Hopper. Each step's softmax runs while the step before multiplies its values."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, tma, warpgroup_mma, warpgroup_mma_wait

from tilewright._kernels.hopper.ring import Ring, acquire, make_ring, release
from tilewright._ops.attention.gpu_hopper_pipeline import (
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
    pass_turn,
    squash,
    start_product,
    sums_layout,
    take_turn,
    tile_count,
    write_half,
    zero_sums,
)
from tilewright._ops.attention.gpu_scores import LN_2

SIZES = ["heads", "all_heads", "blocks", "section", "group", "length", "other_length", "left", "right", "bottom_right"]


@gluon.jit
def _weigh(
    products: gl.tensor, running: gl.tuple, terms: gl.tuple, work: gl.tuple, half: gl.tensor, step: gl.tensor
) -> gl.tuple:
    """One step of the running softmax: the weights, the factor for the earlier steps, and the new maximum and sum."""
    peak, total = running
    values, unit = squash(products, terms[0], terms[1])
    values = hide_outside(values, work, half, step, float("-inf"))
    new_peak = gl.maximum(peak, gl.max(values, 1) * unit)
    base = gl.where(new_peak == float("-inf"), 0.0, new_peak)
    weights, decay = gl.exp2(values * unit - base[:, None]), gl.exp2(peak - base)
    return weights, decay, (new_peak, total * decay + gl.sum(weights, 1))


@gluon.jit
def _attend(
    schedule: Schedule, own: Ring, rings: gl.tuple, terms: gl.tuple, results: gl.tuple, half: gl.constexpr
) -> None:
    keys, values = rings
    out, staging, lse = results
    STEP: gl.constexpr = keys.buffers.shape[1]
    WIDTH: gl.constexpr = keys.buffers.shape[2]
    rows: gl.constexpr = gl.SliceLayout(1, sums_layout(STEP))
    out_rows: gl.constexpr = gl.SliceLayout(1, sums_layout(WIDTH))
    q = own.buffers.index(half)
    if half == 1:
        pass_turn(half)
    tiles, turn = 0, 0
    index = next_tile(schedule, own, tiles)
    while index < tile_count(schedule):
        work = find_work(schedule, index, STEP, False)
        tile, first, stop = work[0], work[2][0], work[2][1]
        k = acquire(keys, turn)
        take_turn(half)
        products = start_product(q, k)
        pass_turn(half)
        products = warpgroup_mma_wait(0, [products])
        release(keys, turn)
        running = (gl.full([HALF], float("-inf"), gl.float32, rows), gl.zeros([HALF], gl.float32, rows))
        weights, decay, running = _weigh(products, running, terms, work, half, first)
        left = as_left_operand(weights, values.buffers)
        weighted = zero_sums(WIDTH)

        for step in range(first + 1, stop):
            k = acquire(keys, turn + 1)
            take_turn(half)
            pending = start_product(q, k)
            weighted *= gl.convert_layout(decay, out_rows, assert_trivial=True)[:, None]
            pending_sum = warpgroup_mma(left, acquire(values, turn), weighted, is_async=True)
            pass_turn(half)
            products = warpgroup_mma_wait(1, [pending])
            release(keys, turn + 1)
            weights, decay, running = _weigh(products, running, terms, work, half, step)
            acquire(values, turn)  # already there; its branch stops ptxas from moving the next wait above the softmax
            weighted = warpgroup_mma_wait(0, [pending_sum, left])[0]
            release(values, turn)
            left = as_left_operand(weights, values.buffers)
            turn += 1

        release(own, tiles)
        weighted *= gl.convert_layout(decay, out_rows, assert_trivial=True)[:, None]
        pending_sum = warpgroup_mma(left, acquire(values, turn), weighted, is_async=True)
        peak, total = running
        query = tile.first + half * HALF + gl.arange(0, HALF, rows)
        lower, upper = work[1]
        blind = gl.maximum(query + lower, 0) >= gl.minimum(query + upper + 1, tile.other_length)
        total = gl.where(total != 0.0, total, gl.where(blind, 1.0, float("nan")))  # or else every score is -inf
        at = (tile.batch * schedule.order[0] + tile.head).to(gl.int64) * schedule.length + tile.start
        gl.store(lse + at + query, (peak + gl.log2(total)) * LN_2, query < tile.length)
        inverse = gl.convert_layout(1.0 / total, out_rows, assert_trivial=True)
        await_writes()
        weighted = warpgroup_mma_wait(0, [pending_sum, left])[0]
        release(values, turn)
        write_half(out, tile, half, weighted * inverse[:, None], staging.index(half))
        tiles, turn = tiles + 1, turn + 1
        index = next_tile(schedule, own, tiles)
    if half == 0:
        take_turn(half)
    await_writes()


@gluon.jit(do_not_specialize=SIZES)
def forward(
    q: tma.tensor_descriptor,
    k: tma.tensor_descriptor,
    v: tma.tensor_descriptor,
    out: tma.tensor_descriptor,
    lse: gl.tensor,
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
    own = make_ring(allocate_tiles(q, 2), 1)
    rings = (make_ring(allocate_tiles(k, STAGES), STAGES), make_ring(allocate_tiles(v, STAGES), STAGES))
    terms, results = (scale, softcap), (out, allocate_tiles(out, 2), lse)
    fence_async_shared()
    gl.warp_specialize(
        [
            (_attend, (schedule, own, rings, terms, results, 0)),
            (_attend, (schedule, own, rings, terms, results, 1)),
            (fetch_tiles, (schedule, (q,), own, (k, v), rings, None)),
        ],
        [4, 1],
        [232, 40],
    )
