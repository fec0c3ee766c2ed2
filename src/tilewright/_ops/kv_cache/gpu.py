"""The cache append in Triton. A program copies a few heads of one token, for both k and v."""

import functools

import triton
import triton.language as tl
from torch import Tensor

from tilewright._C import Launcher
from tilewright._kernels.gpu.launch import launcher
from tilewright._kernels.gpu.tiles import Tile
from tilewright._runtime.layout import ceil_div, next_power_of_2
from tilewright._runtime.targets import Target, target_of

_TILES = {"default": Tile(elements=1024, threads=128)}


@triton.jit
def _offsets(place: tl.tuple, strides: tl.tuple) -> tl.tensor:
    return place[0] * strides[0] + place[1] * strides[1] + place[2] * strides[2] + place[3] * strides[3]


@triton.jit(do_not_specialize=["heads", "page_size", "capacity", "parts"])
def _append(
    k: tl.tensor,
    v: tl.tensor,
    k_cache: tl.tensor,
    v_cache: tl.tensor,
    slots: tl.tensor,
    k_strides: tl.tuple,
    v_strides: tl.tuple,
    k_cache_strides: tl.tuple,
    v_cache_strides: tl.tuple,
    k_size: tl.tensor,
    v_size: tl.tensor,
    heads: tl.tensor,
    page_size: tl.tensor,
    capacity: tl.tensor,
    parts: tl.tensor,
    HEADS: tl.constexpr,
    FEATURES: tl.constexpr,
) -> None:
    token = (tl.program_id(0) // parts).to(tl.int64)
    head = (tl.program_id(0) % parts * HEADS + tl.arange(0, HEADS)).to(tl.int64)[:, None]
    feature = (tl.program_id(1) * FEATURES + tl.arange(0, FEATURES)).to(tl.int64)[None, :]
    in_k, in_v = (head < heads) & (feature < k_size), (head < heads) & (feature < v_size)
    # The loads do not wait for the slot.
    keys = tl.load(k + token * k_strides[0] + head * k_strides[1] + feature * k_strides[2], in_k)
    values = tl.load(v + token * v_strides[0] + head * v_strides[1] + feature * v_strides[2], in_v)
    slot = tl.load(slots + token).to(tl.int64)
    place, written = (slot // page_size, slot % page_size, head, feature), (slot >= 0) & (slot < capacity)
    tl.store(k_cache + _offsets(place, k_cache_strides), keys, in_k & written)
    tl.store(v_cache + _offsets(place, v_cache_strides), values, in_v & written)


@functools.cache
def _plan(target: Target, size: int) -> tuple[Launcher, int, int]:
    """The launcher, and the heads and features of a tile."""
    tile, threads = target.pick(_TILES)
    features = min(next_power_of_2(size), tile)
    heads = tile // features
    return launcher(_append, HEADS=heads, FEATURES=features, num_warps=target.warps(threads)), heads, features


def append_paged_kv(k: Tensor, v: Tensor, k_cache: Tensor, v_cache: Tensor, slots: Tensor) -> None:
    tokens, heads, k_size = k.shape
    pages, page_size, _, v_size = v_cache.shape
    if not page_size:
        return
    launch, tile_heads, features = _plan(target_of(k), max(k_size, v_size))
    parts = ceil_div(heads, tile_heads)
    strides = k.stride(), v.stride(), k_cache.stride(), v_cache.stride()
    sizes = k_size, v_size, heads, page_size, pages * page_size, parts
    launch((tokens * parts, ceil_div(max(k_size, v_size), features)), k, v, k_cache, v_cache, slots, *strides, *sizes)
