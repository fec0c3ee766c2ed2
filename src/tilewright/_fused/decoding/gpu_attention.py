"""The step's attention in Triton: the norms of q and k, RoPE, the append and the softmax, in one kernel."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from tilewright._fused.decoding.gpu_batch import Batch, Sums, as_factor, load_sums
from tilewright._fused.decoding.gpu_rows import as_argument
from tilewright._fused.decoding.records import LayerCache, Rows, heads_of
from tilewright._fused.layer import SelfAttention
from tilewright._fused.reference import NormParameters
from tilewright._kernels.gpu.compiled_for import is_amd
from tilewright._kernels.gpu.dependent_launch import await_earlier_kernels
from tilewright._kernels.gpu.math import LOG2_E, sigmoid, summand, tanh
from tilewright._kernels.gpu.tiles import Tile
from tilewright._runtime.layout import ceil_div, next_power_of_2

MOST_SPLITS = 4  # of the product that it reads
_MOST_SPLITS = tl.constexpr(MOST_SPLITS)
_MOST_PIECES = 32  # of a sequence's keys
# Elements of 16-bit keys that a program holds at a time: where there are few programs, and many.
_TILES = {
    "sm90": (Tile(elements=16384, threads=256), Tile(elements=4096, threads=128)),
    "rdna": (Tile(elements=2048, threads=256),) * 2,
    "default": (Tile(elements=4096, threads=256),) * 2,
}
_FLOAT32_TILE = Tile(elements=8192, threads=256)  # of the products of queries and keys
_FEWEST_QUERIES = {"amd": 16, "default": 1}  # Triton pads a product for NVIDIA's matrix units, and not for AMD's
_UNJOINED_STEPS = 2  # joining costs a kernel, which is about what a step does
_PROGRAMS_A_CORE = 2


class _Turn(NamedTuple):
    """RoPE at one position: `x * cos + x[partner] * sin`."""

    partner: tl.tensor
    cos: tl.tensor
    sin: tl.tensor


@triton.jit
def _turn_at(
    cos: tl.tensor,
    sin: tl.tensor,
    position: tl.tensor,
    known: tl.tensor,
    HALF: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> _Turn:
    d = tl.arange(0, BLOCK_D)[None, :]
    if INTERLEAVED:
        first, pair, partner = d % 2 == 0, d // 2, tl.where(d < 2 * HALF, d ^ 1, d)
    else:
        first = d < HALF
        pair, partner = tl.where(first, d, d - HALF), tl.where(first, d + HALF, tl.where(d < 2 * HALF, d - HALF, d))
    turns, at = known & (d < 2 * HALF), position.to(tl.int64) * HALF + pair
    cos, sin = tl.load(cos + at, turns, 1.0).to(tl.float32), tl.load(sin + at, turns, 0.0).to(tl.float32)
    return _Turn(partner, cos, tl.where(first, -sin, sin))


@triton.jit
def _with_gains(turn: _Turn, norm: NormParameters, HEAD_DIM: tl.constexpr) -> _Turn:
    if norm is None:
        return turn
    else:
        d = tl.arange(0, turn.cos.shape[1])[None, :]
        own = tl.load(norm.weight + d, d < HEAD_DIM, 0.0).to(tl.float32) + norm.offset
        other = tl.load(norm.weight + turn.partner, d < HEAD_DIM, 0.0).to(tl.float32) + norm.offset
        return _Turn(turn.partner, turn.cos * own, turn.sin * other)


@triton.jit
def _heads(
    starts: tl.tensor,
    exists: tl.tensor,
    splits: tl.tensor,
    gap: tl.tensor,
    turn: _Turn,
    norm: NormParameters,
    HEAD_DIM: tl.constexpr,
) -> tl.tensor:
    """Normalized and turned. `turn` has the norm's gains."""
    d = tl.arange(0, turn.cos.shape[1])[None, :]
    inside = exists & (d < HEAD_DIM)
    own = load_sums(starts + d, inside, splits, gap, _MOST_SPLITS)
    turned = own * turn.cos + load_sums(starts + turn.partner, inside, splits, gap, _MOST_SPLITS) * turn.sin
    if norm is not None:
        turned *= tl.rsqrt(tl.sum(summand(own, own), 1, keep_dims=True) / HEAD_DIM + norm.eps)
    return tl.where(inside, turned, 0.0)


@triton.jit
def _load_tokens(
    ring: tl.tensor,
    first: tl.tensor,
    count: tl.tensor,
    capacity: tl.tensor,
    HEAD_DIM: tl.constexpr,
    BLOCK_T: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> tl.tensor:
    """From the place `first`, which is under twice the capacity, as all that follow it are."""
    t, d = tl.arange(0, BLOCK_T)[:, None], tl.arange(0, BLOCK_D)[None, :]
    place = tl.where(first + t < capacity, first + t, first + t - capacity)
    return tl.load(ring + place.to(tl.int64) * HEAD_DIM + d, (t < count) & (d < HEAD_DIM), 0.0)


@triton.jit
def _product(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    if a.dtype == tl.float32:  # a dot would hold all of its K in each thread
        # Over axis 1, Triton would make a TF32 dot of it.
        return tl.sum(summand(a[:, None, :], tl.trans(b)[None, :, :]), 2)
    else:
        return tl.dot(a, b)


@triton.jit
def _scores_of(key: tl.tensor, q: tl.tensor) -> tl.tensor:
    if is_amd() and q.dtype != tl.float32:  # Triton 3.6 would sum in a dot's layout, and spill on RDNA
        return tl.max(tl.dot(q, tl.trans(tl.broadcast_to(as_factor(key, q.dtype), 16, q.shape[1]))), 1)
    else:
        return tl.sum(summand(q, key), 1)


@triton.jit
def _logits(products: tl.tensor, scale: tl.tensor, softcap: tl.tensor) -> tl.tensor:
    """In base 2, as `scale` and `softcap` are."""
    if softcap is None:
        return products * scale
    else:
        return tanh(products * (scale / softcap)) * softcap


@triton.jit(do_not_specialize=["splits", "rows", "slot_count", "capacity", "position_count", "window"])
def tw_decode_attend(
    sums: tl.tensor,
    splits: tl.tensor,
    rows: tl.tensor,
    stride: tl.tensor,
    batch: Rows,
    cache: tl.tuple,
    slot_count: tl.tensor,
    capacity: tl.tensor,
    position_count: tl.tensor,
    window: tl.tensor,
    scale: tl.tensor,
    softcap: tl.tensor,
    sinks: tl.tensor,
    q_norm: NormParameters,
    k_norm: NormParameters,
    out: tl.tensor,
    pieces: tl.tensor,
    log_sums: tl.tensor,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    HALF: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    GATED: tl.constexpr,
    BLOCK_G: tl.constexpr,
    BLOCK_T: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> None:
    """One piece of one head's keys, for all the queries of its group. The first piece has the new token too."""
    row, head, piece = tl.program_id(0) // KV_HEADS, tl.program_id(0) % KV_HEADS, tl.program_id(1)
    stored_keys, stored_values, cos, sin = cache
    # The kernel before this one is a product, which writes none of these and has itself waited.
    position, length, slot = tl.load(batch.positions + row), tl.load(batch.lengths + row), tl.load(batch.slots + row)
    earlier = tl.minimum(length, window)
    sound = (length >= 0) & (earlier < capacity) & (slot >= 0) & (slot < slot_count)
    sound &= (position >= 0) & (position < position_count)
    share = tl.cdiv(earlier, tl.num_programs(1) * BLOCK_T) * BLOCK_T
    count = tl.where(sound, tl.minimum(share, earlier - piece * share), 0)
    first = (length - earlier) % capacity + piece * share
    ring = (slot.to(tl.int64) * KV_HEADS + head) * capacity * HEAD_DIM
    keys = _load_tokens(stored_keys + ring, first, count, capacity, HEAD_DIM, BLOCK_T, BLOCK_D)
    values = _load_tokens(stored_values + ring, first, count, capacity, HEAD_DIM, BLOCK_T, BLOCK_D)
    turn = _turn_at(cos, sin, position, sound, HALF, INTERLEAVED, BLOCK_D)
    q_turn, k_turn = _with_gains(turn, q_norm, HEAD_DIM), _with_gains(turn, k_norm, HEAD_DIM)
    await_earlier_kernels()

    g, d = tl.arange(0, BLOCK_G)[:, None], tl.arange(0, BLOCK_D)[None, :]
    sums, gap = sums + row.to(tl.int64) * stride, rows * stride
    PITCH: tl.constexpr = 2 * HEAD_DIM if GATED else HEAD_DIM
    q = _heads(sums + (head * GROUP + g) * PITCH, g < GROUP, splits, gap, q_turn, q_norm, HEAD_DIM).to(keys.dtype)
    sums += KV_HEADS * GROUP * PITCH + head * HEAD_DIM
    key = _heads(sums, True, splits, gap, k_turn, k_norm, HEAD_DIM).to(keys.dtype)
    value = load_sums(sums + KV_HEADS * HEAD_DIM + d, d < HEAD_DIM, splits, gap, _MOST_SPLITS).to(keys.dtype)
    at, appends = ring + (length % capacity).to(tl.int64) * HEAD_DIM + d, sound & (piece == 0) & (d < HEAD_DIM)
    tl.store(stored_keys + at, key, appends)
    tl.store(stored_values + at, value, appends)

    largest = _logits(_scores_of(key, q), scale, softcap)
    total = tl.full((BLOCK_G,), 1.0, tl.float32)  # in a later piece, its first keys scale these two to nothing
    result = tl.where(sound | (length < 0), value.to(tl.float32), float("nan")) + tl.zeros(q.shape, tl.float32)
    if sinks is not None:
        member = tl.arange(0, BLOCK_G)
        sink = tl.load(sinks + head * GROUP + member, member < GROUP, 0.0).to(tl.float32) * LOG2_E
        own, largest = largest, tl.maximum(largest, sink)
        own = tl.exp2(own - largest)
        total, result = own + tl.exp2(sink - largest), result * own[:, None]
    largest = tl.where(piece == 0, largest, float("-inf"))
    for done in range(0, count, BLOCK_T):
        scores = _logits(_product(q, tl.trans(keys)), scale, softcap)
        rest = first + done + BLOCK_T, count - done - BLOCK_T
        keys = _load_tokens(stored_keys + ring, rest[0], rest[1], capacity, HEAD_DIM, BLOCK_T, BLOCK_D)
        scores = tl.where(tl.arange(0, BLOCK_T)[None, :] < count - done, scores, float("-inf"))
        before, largest = largest, tl.maximum(largest, tl.max(scores, 1))
        shares, kept = tl.exp2(scores - largest[:, None]), tl.exp2(before - largest)
        total = total * kept + tl.sum(shares, 1)
        result = result * kept[:, None] + _product(shares.to(values.dtype), values)
        values = _load_tokens(stored_values + ring, rest[0], rest[1], capacity, HEAD_DIM, BLOCK_T, BLOCK_D)

    query, inside = tl.program_id(0).to(tl.int64) * GROUP + g, (g < GROUP) & (d < HEAD_DIM)
    result = result / total[:, None]
    if not GATED and tl.num_programs(1) == 1:
        tl.store(out + query * HEAD_DIM + d, result, inside)
    else:
        query = query * tl.num_programs(1) + piece
        tl.store(pieces + query * HEAD_DIM + d, result, inside)
        tl.store(log_sums + query, (largest + tl.log2(total))[:, None], g < GROUP)


@triton.jit(do_not_specialize=["count", "splits", "rows"])
def tw_decode_join(
    pieces: tl.tensor,
    log_sums: tl.tensor,
    count: tl.tensor,
    out: tl.tensor,
    sums: tl.tensor,
    splits: tl.tensor,
    rows: tl.tensor,
    stride: tl.tensor,
    HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    BLOCK_P: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> None:
    """With `sums`, it applies their gates too, for which the kernel before has no registers left on RDNA."""
    await_earlier_kernels()
    query, piece, d = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK_P)[:, None], tl.arange(0, BLOCK_D)
    logs = tl.load(log_sums + query * count + piece, piece < count, float("-inf"))
    at = pieces + (query * count + piece) * HEAD_DIM + d[None, :]
    results, shares = tl.load(at, (piece < count) & (d < HEAD_DIM)[None, :], 0.0), tl.exp2(logs - tl.max(logs))
    if sums is not None:
        gates = sums + query // HEADS * stride + (2 * (query % HEADS) + 1) * HEAD_DIM + d
        gates = sigmoid(load_sums(gates, d < HEAD_DIM, splits, rows * stride, _MOST_SPLITS))
    result = tl.sum(summand(results, shares), 0) / tl.sum(shares)
    tl.store(out + query * HEAD_DIM + d, result if sums is None else result * gates, d < HEAD_DIM)


def attend(batch: Batch, sums: Sums, attention: SelfAttention, cache: LayerCache) -> Tensor:
    """`sums` are [q | k | v]."""
    target, (slots, kv_heads, capacity, head_dim) = batch.target, cache.keys.shape
    heads, block_d = heads_of(attention), max(16, next_power_of_2(head_dim))
    block_g, window = next_power_of_2(heads // kv_heads), min((attention.window or (2**30,))[0], 2**30)
    if batch.dtype.itemsize == 4:
        tile = _FLOAT32_TILE
        block_t = max(1, tile.elements // (max(block_g, 2) * max(block_d, 64)))
    else:
        tile = target.pick(_TILES)[batch.rows * kv_heads > target.cores]
        block_g, block_t = max(block_g, target.pick(_FEWEST_QUERIES)), max(16, tile.elements // max(block_d, 64))
    steps = ceil_div(min(capacity, window), block_t)
    count = max(
        1,
        min(
            steps if steps > _UNJOINED_STEPS else 1,
            _PROGRAMS_A_CORE * target.cores // (batch.rows * kv_heads),
            _MOST_PIECES,
        ),
    )
    out = batch.scratch("attended", batch.rows, heads * head_dim, dtype=batch.dtype)
    pieces = batch.scratch("pieces", batch.rows * heads, count, head_dim)
    log_sums = batch.scratch("log sums", batch.rows * heads, count)
    batch.launch(
        tw_decode_attend,
        (batch.rows * kv_heads, count),
        *(
            *sums.arguments,
            batch.places,
            tuple(cache),
            slots,
            capacity,
            len(cache.cos),
            window,
            attention.scale * LOG2_E.value,
            attention.softcap and attention.softcap * LOG2_E.value,
            attention.sinks,
        ),
        *(as_argument(attention.q_norm), as_argument(attention.k_norm), out, pieces, log_sums),
        KV_HEADS=kv_heads,
        GROUP=heads // kv_heads,
        HEAD_DIM=head_dim,
        HALF=cache.cos.shape[1] if attention.rotates else 0,
        INTERLEAVED=attention.interleaved,
        GATED=attention.gated,
        BLOCK_G=block_g,
        BLOCK_T=block_t,
        BLOCK_D=block_d,
        num_warps=target.warps(tile.threads * ceil_div(block_t * block_d, tile.elements)),
        num_stages=1,
    )
    if count > 1 or attention.gated:
        batch.launch(
            tw_decode_join,
            (batch.rows * heads,),
            *(pieces, log_sums, count, out, *(sums.arguments if attention.gated else (None,) * 4)),
            HEADS=heads,
            HEAD_DIM=head_dim,
            BLOCK_P=_MOST_PIECES,
            BLOCK_D=block_d,
            num_warps=target.warps(128),
        )
    return out
