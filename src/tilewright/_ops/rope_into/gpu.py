"""RoPE for serving in Triton. One launch serves every part: a program takes a few heads of one part of one token."""

import functools
from dataclasses import dataclass

import triton
import triton.language as tl
from torch import Tensor

from tilewright._C import Launcher
from tilewright._kernels.formats.gpu_float8 import narrowed
from tilewright._kernels.gpu.launch import launcher
from tilewright._kernels.gpu.rotation import load_pairs, store_pairs
from tilewright._kernels.gpu.tiles import Tile
from tilewright._runtime.layout import ceil_div, next_power_of_2
from tilewright._runtime.targets import Target, target_of

_TILES = {"default": Tile(elements=1024, threads=64)}


@dataclass(frozen=True)
class _Part:
    """What the kernel is compiled for, of one part."""

    heads: int
    features: int
    rotated: bool
    paged: bool
    tile_heads: int
    tile_features: int
    first_tile: int  # among a token's tiles
    end_tile: int


@dataclass(frozen=True)
class _Parts:
    each: tuple[_Part, ...]  # inside a record, since Triton would take a bare tuple apart


@triton.constexpr_function
def _part(parts: _Parts, i: int) -> _Part:
    return parts.each[i]


@triton.jit
def _place(paging: tl.tuple, token: tl.tensor, pages: tl.tensor, requests: tl.tensor, entries: tl.tensor) -> tl.tuple:
    """A token's page and its row there, and whether they exist."""
    batch_indices, positions, kv_indices, kv_indptr, page_size = paging
    request, position = tl.load(batch_indices + token), tl.load(positions + token).to(tl.int64)
    known = (request >= 0) & (request < requests)
    entry = tl.load(kv_indptr + request, known, 0) + position // page_size
    placed = (position >= 0) & (entry >= 0) & (entry < tl.load(kv_indptr + request + 1, known, 0)) & (entry < entries)
    page = tl.load(kv_indices + entry, placed, -1).to(tl.int64)
    return page, position % page_size, (page >= 0) & (page < pages)


@triton.jit
def _write_tile(
    operands: tl.tuple,
    angles: tl.tuple,
    paging: tl.tuple,
    limits: tl.tuple,
    token: tl.tensor,
    tile: tl.tensor,
    PART: tl.constexpr,
    INTERLEAVED: tl.constexpr,
) -> None:
    x, token_stride, head_stride, out, out_strides, scale = operands
    head = ((tile - PART.first_tile) * PART.tile_heads + tl.arange(0, PART.tile_heads)).to(tl.int64)[:, None]
    source, inside = x + token * token_stride + head * head_stride, head < PART.heads
    if PART.paged:
        page, row, exists = _place(paging, token, *limits)
        target, written = out + page * out_strides[0] + row * out_strides[1] + head * out_strides[2], inside & exists
    else:
        target, written = out + token * out_strides[0] + head * out_strides[1], inside
    if PART.rotated:
        HALF: tl.constexpr = PART.features // 2
        a, b = load_pairs(source, inside, HALF, PART.tile_features // 2, INTERLEAVED)
        table, table_stride, length, pos_ids = angles
        position, pair = tl.load(pos_ids + token).to(tl.int64), tl.arange(0, PART.tile_features // 2)[None, :]
        # Each head reads the angles for itself, which spares a trip through shared memory.
        at = tl.broadcast_to(table + position * table_stride + pair, a.shape)
        found = (position >= 0) & (position < length) & (pair < HALF)
        cos = tl.where(found, tl.load(at, found).to(tl.float32), float("nan"))
        sin = tl.load(at + HALF, found).to(tl.float32)
        a, b = narrowed((a * cos - b * sin) * scale, out), narrowed((b * cos + a * sin) * scale, out)
        store_pairs(target, a, b, written, HALF, INTERLEAVED)
    else:
        for first in range(0, PART.features, PART.tile_features):
            feature = first + tl.arange(0, PART.tile_features)[None, :]
            values = tl.load(source + feature, inside & (feature < PART.features)).to(tl.float32)
            tl.store(target + feature, narrowed(values * scale, out), written & (feature < PART.features))


@triton.jit(do_not_specialize=["length", "pages", "requests", "entries"], do_not_specialize_on_alignment=["pos_ids"])
def tw_rope_into_write(
    table: tl.tensor,
    table_stride: tl.tensor,
    length: tl.tensor,
    pos_ids: tl.tensor,
    paging: tl.tuple,
    pages: tl.tensor,
    requests: tl.tensor,
    entries: tl.tensor,
    operands: tl.tuple,
    PARTS: tl.constexpr,
    TILES: tl.constexpr,
    INTERLEAVED: tl.constexpr,
) -> None:
    token, tile = (tl.program_id(0) // TILES).to(tl.int64), tl.program_id(0) % TILES
    angles, limits = (table, table_stride, length, pos_ids), (pages, requests, entries)
    for i in tl.static_range(len(operands)):
        if tile >= _part(PARTS, i).first_tile and tile < _part(PARTS, i).end_tile:
            _write_tile(operands[i], angles, paging, limits, token, tile, _part(PARTS, i), INTERLEAVED)


@functools.cache
def _plan(target: Target, shapes: tuple[tuple[int, int, bool, bool], ...], interleaved: bool) -> tuple[Launcher, int]:
    """The launcher, and the tiles of a token. `shapes` has the first four fields of each part."""
    elements, threads = target.pick(_TILES)
    if any(features % 16 for _, features, _, _ in shapes):  # narrow loads need an address for each element
        elements //= 2
    parts, tiles = [], 0
    for heads, features, rotated, paged in shapes:
        tile_features = next_power_of_2(features if rotated else min(features, elements))
        tile_heads = max(1, elements // tile_features)
        first, tiles = tiles, tiles + ceil_div(heads, tile_heads)
        parts.append(_Part(heads, features, rotated, paged, tile_heads, tile_features, first, tiles))
    constants = {"PARTS": _Parts(tuple(parts)), "TILES": tiles, "INTERLEAVED": interleaved}
    return launcher(tw_rope_into_write, **constants, num_warps=target.warps(threads)), tiles


def rope_into(
    table: Tensor,
    pos_ids: Tensor,
    batch_indices: Tensor | None,
    positions: Tensor | None,
    kv_indices: Tensor | None,
    kv_indptr: Tensor | None,
    parts: list[Tensor],
    targets: list[Tensor],
    first_kv: int,
    interleaved: bool,
    q_scale: float,
    kv_scale: float,
) -> None:
    shapes, operands = [], []
    for i, (x, out) in enumerate(zip(parts, targets, strict=True)):
        if x.numel() and out.numel():
            shapes.append((*x.shape[1:], i in (0, first_kv), out.ndim == 4))
            operands.append((x, *x.stride()[:2], out, out.stride()[:-1], q_scale if i < first_kv else kv_scale))
    if not operands:
        return
    paging, limits = None, (0, 0, 0)
    if kv_indices is not None and kv_indptr is not None:
        paging = batch_indices, positions, kv_indices, kv_indptr, targets[first_kv].shape[1]
        limits = min(out.shape[0] for out in targets[first_kv:]), kv_indptr.shape[0] - 1, kv_indices.shape[0]
    launch, tiles = _plan(target_of(table), tuple(shapes), interleaved)
    angles = table, table.stride(0), table.shape[0], pos_ids
    launch((pos_ids.shape[0] * tiles,), *angles, paging, *limits, tuple(operands))
