"""The cache append in Triton. A program copies a few heads of one token, for both k and v."""

import functools
from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from tilewright._C import Launcher
from tilewright._kernels.gpu.launch import launcher
from tilewright._kernels.gpu.tiles import Tile
from tilewright._runtime.layout import ceil_div, next_power_of_2
from tilewright._runtime.targets import Target, target_of

_TILES = {"default": Tile(elements=1024, threads=128)}


class _AppendLaunch(NamedTuple):
    launch: Launcher
    heads: int  # of a tile
    features: int


@triton.jit
def _offsets(page: tl.tensor, row: tl.tensor, head: tl.tensor, feature: tl.tensor, strides: tl.tuple) -> tl.tensor:
    return page * strides[0] + row * strides[1] + head * strides[2] + feature * strides[3]


@triton.jit(do_not_specialize=["heads", "page_size", "capacity", "head_blocks"])
def tw_append_paged_kv_scatter(
    k: tl.tensor,
    v: tl.tensor,
    k_cache: tl.tensor,
    v_cache: tl.tensor,
    slots: tl.tensor,
    k_strides: tl.tuple,
    v_strides: tl.tuple,
    k_cache_strides: tl.tuple,
    v_cache_strides: tl.tuple,
    k_head_dim: tl.tensor,
    v_head_dim: tl.tensor,
    heads: tl.tensor,
    page_size: tl.tensor,
    capacity: tl.tensor,
    head_blocks: tl.tensor,
    HEADS: tl.constexpr,
    FEATURES: tl.constexpr,
) -> None:
    token = (tl.program_id(0) // head_blocks).to(tl.int64)
    head = (tl.program_id(0) % head_blocks * HEADS + tl.arange(0, HEADS)).to(tl.int64)[:, None]
    feature = (tl.program_id(1) * FEATURES + tl.arange(0, FEATURES)).to(tl.int64)[None, :]
    in_k, in_v = (head < heads) & (feature < k_head_dim), (head < heads) & (feature < v_head_dim)
    # The loads do not wait for the slot.
    keys = tl.load(k + token * k_strides[0] + head * k_strides[1] + feature * k_strides[2], in_k)
    values = tl.load(v + token * v_strides[0] + head * v_strides[1] + feature * v_strides[2], in_v)
    slot = tl.load(slots + token).to(tl.int64)
    page, row = slot // page_size, slot % page_size
    written = (slot >= 0) & (slot < capacity)
    tl.store(k_cache + _offsets(page, row, head, feature, k_cache_strides), keys, in_k & written)
    tl.store(v_cache + _offsets(page, row, head, feature, v_cache_strides), values, in_v & written)


@functools.cache
def _plan(target: Target, head_dim: int) -> _AppendLaunch:
    tile = target.pick(_TILES)
    features = min(next_power_of_2(head_dim), tile.elements)
    heads = tile.elements // features
    launch = launcher(tw_append_paged_kv_scatter, HEADS=heads, FEATURES=features, num_warps=target.warps(tile.threads))
    return _AppendLaunch(launch, heads, features)


def append_paged_kv(k: Tensor, v: Tensor, k_cache: Tensor, v_cache: Tensor, slots: Tensor) -> None:
    tokens, heads, k_head_dim = k.shape
    pages, page_size, _, v_head_dim = v_cache.shape
    if not page_size:
        return
    launch, tile_heads, features = _plan(target_of(k), max(k_head_dim, v_head_dim))
    head_blocks = ceil_div(heads, tile_heads)
    strides = k.stride(), v.stride(), k_cache.stride(), v_cache.stride()
    sizes = k_head_dim, v_head_dim, heads, page_size, pages * page_size, head_blocks
    grid = tokens * head_blocks, ceil_div(max(k_head_dim, v_head_dim), features)
    launch(grid, k, v, k_cache, v_cache, slots, *strides, *sizes)
