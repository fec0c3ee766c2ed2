"""All that a gated delta net does between its projections, as one Triton kernel."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from tilewright._fused.decoding.gpu_batch import Batch, Sums, load_sums
from tilewright._fused.decoding.gpu_rows import as_argument
from tilewright._fused.decoding.records import DeltaCache, DeltaNet, Rows
from tilewright._fused.reference import NormParameters
from tilewright._kernels.delta.gpu import advance, inverse_length
from tilewright._kernels.gpu.activations import silu
from tilewright._kernels.gpu.dependent_launch import await_earlier_kernels
from tilewright._kernels.gpu.math import exp, log1p_unit, sigmoid, summand
from tilewright._kernels.gpu.tiles import Tile
from tilewright._runtime.layout import next_power_of_2

MOST_SPLITS = 4  # of the product that it reads
_MOST_SPLITS = tl.constexpr(MOST_SPLITS)
# Of a head's state, at a time: where there are few programs, and many. Those that share a core hide each other's waits.
_TILES = {
    "nvidia": (Tile(elements=8192, threads=128), Tile(elements=4096, threads=128)),
    "default": (Tile(elements=8192, threads=256), Tile(elements=4096, threads=256)),
}


class _Window(NamedTuple):
    """The convolution of some channels, but for the new token."""

    earlier: tl.tensor  # the bias, and the sum over the other tokens
    tap: tl.tensor
    place: tl.tensor  # of the new token


@triton.jit
def _window(
    convolution: tl.tuple,
    newest: tl.tensor,
    channel: tl.tensor,
    inside: tl.tensor,
    CHANNELS: tl.constexpr,
    TAPS: tl.constexpr,
) -> _Window:
    taps, bias, ring = convolution
    earlier = tl.zeros(channel.shape, tl.float32)
    if bias is not None:
        earlier += tl.load(bias + channel, inside, 0.0).to(tl.float32)
    for tap in tl.static_range(TAPS - 1):
        x = tl.load(ring + (newest + 1 + tap) % TAPS * CHANNELS + channel, inside, 0.0).to(tl.float32)
        earlier += x * tl.load(taps + channel * TAPS + tap, inside, 0.0).to(tl.float32)
    last = tl.load(taps + channel * TAPS + (TAPS - 1), inside, 0.0).to(tl.float32)
    return _Window(earlier, last, ring + newest * CHANNELS + channel)


@triton.jit
def _convolve(window: _Window, x: tl.tensor, appends: tl.tensor) -> tl.tensor:
    tl.store(window.place, x, appends)
    return silu(window.earlier + window.tap * x)[0]


@triton.jit
def _computed_once(x: tl.tensor) -> tl.tensor:
    """For q and k. Without a reduction, each thread would load and convolve every element that it uses."""
    return tl.sum(x[None, :], 0)


@triton.jit(do_not_specialize=["splits", "rows", "slot_count"])
def tw_decode_recur(
    sums: tl.tensor,
    splits: tl.tensor,
    rows: tl.tensor,
    stride: tl.tensor,
    batch: Rows,
    cache: DeltaCache,
    slot_count: tl.tensor,
    taps: tl.tensor,
    bias: tl.tensor,
    a_log: tl.tensor,
    dt_bias: tl.tensor,
    norm: NormParameters,
    out: tl.tensor,
    LAYOUT: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    SIZE_K: tl.constexpr,
    SIZE_V: tl.constexpr,
    TAPS: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BLOCK_V: tl.constexpr,
    STRIPS: tl.constexpr,
) -> None:
    """One value head of one row. It takes the state in STRIPS of BLOCK_V columns."""
    HEADS: tl.constexpr = KEY_HEADS * GROUP
    CHANNELS: tl.constexpr = 2 * KEY_HEADS * SIZE_K + HEADS * SIZE_V
    row, head = tl.program_id(0) // HEADS, tl.program_id(0) % HEADS
    key_head, member = head // GROUP, head % GROUP
    # The kernel before this one is a product, which writes none of these and has itself waited.
    length, slot = tl.load(batch.lengths + row), tl.load(batch.slots + row).to(tl.int64)
    sound = (length >= 0) & (slot >= 0) & (slot < slot_count)
    d, column = tl.arange(0, BLOCK_K), tl.arange(0, BLOCK_V)
    is_key = sound & (d < SIZE_K)
    at = cache.state + (slot * HEADS + head) * (SIZE_K * SIZE_V) + d[:, None] * SIZE_V + column[None, :]
    state = tl.load(at, is_key[:, None] & (column < SIZE_V)[None, :], 0.0)

    convolution, newest = (taps, bias, cache.recent + slot * (TAPS * CHANNELS)), length % TAPS
    value = tl.arange(0, STRIPS * BLOCK_V)
    is_value = sound & (value < SIZE_V)
    q_window = _window(convolution, newest, key_head * SIZE_K + d, is_key, CHANNELS, TAPS)
    k_window = _window(convolution, newest, (KEY_HEADS + key_head) * SIZE_K + d, is_key, CHANNELS, TAPS)
    v_window = _window(convolution, newest, 2 * KEY_HEADS * SIZE_K + head * SIZE_V + value, is_value, CHANNELS, TAPS)
    rate, step_bias = exp(tl.load(a_log + head).to(tl.float32)), tl.load(dt_bias + head).to(tl.float32)
    gain = tl.load(norm.weight + value, is_value, 0.0).to(tl.float32) + norm.offset
    await_earlier_kernels()

    sums, gap, own = sums + row.to(tl.int64) * stride, rows * stride, member * SIZE_V + value
    q = load_sums(sums + LAYOUT.q.start + key_head * LAYOUT.q.stride + d, is_key, splits, gap, _MOST_SPLITS)
    k = load_sums(sums + LAYOUT.k.start + key_head * LAYOUT.k.stride + d, is_key, splits, gap, _MOST_SPLITS)
    v = load_sums(sums + LAYOUT.v.start + key_head * LAYOUT.v.stride + own, is_value, splits, gap, _MOST_SPLITS)
    z = load_sums(sums + LAYOUT.z.start + key_head * LAYOUT.z.stride + own, is_value, splits, gap, _MOST_SPLITS)
    b = load_sums(sums + LAYOUT.b.start + key_head * LAYOUT.b.stride + member, sound, splits, gap, _MOST_SPLITS)
    a = load_sums(sums + LAYOUT.a.start + key_head * LAYOUT.a.stride + member, sound, splits, gap, _MOST_SPLITS)
    q, k = _convolve(q_window, q, is_key & (member == 0)), _convolve(k_window, k, is_key & (member == 0))
    q = _computed_once(q * (inverse_length(tl.sum(summand(q, q))) * SIZE_K**-0.5))
    k = _computed_once(k * inverse_length(tl.sum(summand(k, k))))
    v, a = tl.reshape(_convolve(v_window, v, is_value), STRIPS, BLOCK_V), a + step_bias
    g, beta = -rate * (tl.maximum(a, 0.0) + log1p_unit(exp(-tl.abs(a)))), sigmoid(b)

    result = tl.zeros((STRIPS, BLOCK_V), tl.float32)
    for strip in range(STRIPS):
        first, is_this = strip * BLOCK_V, tl.arange(0, STRIPS)[:, None] == strip
        updated, y = advance(state, q, k, tl.sum(tl.where(is_this, v, 0.0), 0), g, beta)
        if STRIPS > 1:
            state = tl.load(at + first + BLOCK_V, is_key[:, None] & (first + BLOCK_V + column < SIZE_V)[None, :], 0.0)
        tl.store(at + first, updated, is_key[:, None] & (first + column < SIZE_V)[None, :])
        result = tl.where(is_this, y[None, :], result)

    result = tl.reshape(result, STRIPS * BLOCK_V)
    result *= tl.rsqrt(tl.sum(summand(result, result)) / SIZE_V + norm.eps) * gain * silu(z)[0]
    result = tl.where(sound, result, tl.where(length < 0, 0.0, float("nan")))
    tl.store(out + tl.program_id(0).to(tl.int64) * SIZE_V + value, result, value < SIZE_V)


def recur(batch: Batch, sums: Sums, net: DeltaNet, cache: DeltaCache) -> Tensor:
    programs = batch.rows * net.value_heads
    tile = batch.target.pick(_TILES)[programs > batch.target.cores]
    # No fewer elements than threads: two threads with the same one would race, as it is updated in place.
    block_k, values = (max(16, next_power_of_2(size)) for size in (net.key_dim, net.value_dim))
    block_v = min(values, tile.elements // block_k)
    out = batch.scratch("attended", batch.rows, net.value_heads * net.value_dim, dtype=batch.dtype)
    batch.launch(
        tw_decode_recur,
        (programs,),
        *(*sums.arguments, batch.places, cache, len(cache.state)),
        *(net.taps, net.taps_bias, net.a_log, net.dt_bias, as_argument(net.norm), out),
        LAYOUT=net.layout,
        KEY_HEADS=net.key_heads,
        GROUP=net.value_heads // net.key_heads,
        SIZE_K=net.key_dim,
        SIZE_V=net.value_dim,
        TAPS=net.taps.shape[1],
        BLOCK_K=block_k,
        BLOCK_V=block_v,
        STRIPS=values // block_v,
        num_warps=batch.target.warps(tile.threads),
        num_stages=1,
    )
    return out
