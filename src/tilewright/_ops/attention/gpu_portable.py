"""Launches attention's portable forward, and holds what the backward's launches share with it."""

import functools
from typing import Any, TypeGuard

from torch import Tensor

from tilewright._C import Launcher
from tilewright._kernels.gpu.launch import launcher
from tilewright._ops.attention.gpu_backward import tw_attention_backward_dq
from tilewright._ops.attention.gpu_forward import tw_attention_combine, tw_attention_forward
from tilewright._ops.attention.gpu_plans import PackedSequences, find_extents, plan_tiles
from tilewright._ops.attention.gpu_tiles import tile_order, with_strides
from tilewright._ops.attention.primitives import AttentionParams
from tilewright._ops.attention.tuning import (
    FLOAT8_PAGES,
    AttentionTiling,
    Kernel,
    is_narrow,
    tiling_for,
)
from tilewright._runtime.layout import ceil_div, next_power_of_2
from tilewright._runtime.targets import Target, target_of

_DECODE_ROWS = 16
_SHORTEST_SPLIT = 256  # keys
_FEWEST_SKIPPED = 256  # with fewer keys or queries than this, finding a mask's extent costs more than it saves


def skips_blocks(mask: Tensor | None) -> TypeGuard[Tensor]:
    return mask is not None and min(mask.shape[2:]) >= _FEWEST_SKIPPED


def with_aligned_rows(mask: Tensor | None) -> Tensor | None:
    """The mask, copied if need be so that its rows are dense and padded to a multiple of 16.

    The kernels then read it in whole vectors, at every length. A decoding step is not worth another launch.
    """
    if mask is None or not _is_padded(mask):
        return mask
    *strides, column_stride = mask.stride()
    if column_stride == 1 and not any(size % 16 for size in (*strides, mask.shape[3])):
        return mask
    distinct = mask[tuple(slice(None if stride else 1) for stride in strides)]
    room = mask.new_empty((*distinct.shape[:3], ceil_div(mask.shape[3], 16) * 16))
    return room[..., : mask.shape[3]].copy_(distinct).expand_as(mask)


def _is_padded(mask: Tensor) -> bool:
    """Whether `with_aligned_rows` leaves it with padded rows."""
    return mask.shape[2] > _DECODE_ROWS and mask.stride(3) != 0


def find_score_mods(
    q: Tensor, mask: Tensor | None, slopes: Tensor | None, seed: Tensor | None, params: AttentionParams
) -> tuple[tuple[Any, ...], bool]:
    """The fields of `Scoring` up to `dropout`, and whether the scores are plain scaled products."""
    padded_keys = (ceil_div(mask.shape[3], 16) * 16,) if mask is not None and _is_padded(mask) else ()
    score_mods = (
        params.scale,
        params.softcap or None,
        None if slopes is None else (slopes, slopes.stride(0)),
        None if mask is None else (mask, *mask.stride(), *padded_keys),
        None if seed is None else (seed, params.keep_gain),
    )
    plain = mask is None and slopes is None and not params.softcap and params.scale > 1e-30 and q.itemsize == 2
    return score_mods, plain


@functools.cache
def tiled_launcher(
    kernel: Any,
    target: Target,
    tiling: AttentionTiling,
    head_dim: int,
    v_head_dim: int,
    align: int,
    plain: bool,
    page_size: int = 0,
    span: int = 0,
) -> Launcher:
    constants = {"BLOCK": tiling.block, "STEP": tiling.step, "CHUNK": tiling.chunk, "D": head_dim, "DV": v_head_dim}
    if kernel is tw_attention_forward:
        constants["PAGE"] = page_size
    elif kernel is tw_attention_backward_dq:
        constants["SPAN"] = span
    if tiling.chunk and target.vendor == "nvidia":
        constants["maxnreg"] = 255  # or ptxas spills a few values to fit one more program
    return launcher(kernel, **constants, ALIGN=align, PLAIN=plain, num_warps=tiling.warps, num_stages=tiling.stages)


def forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    lse: Tensor,
    params: AttentionParams,
    *,
    slopes: Tensor | None,
    sinks: Tensor | None,
    cu_q: Tensor | None,
    cu_k: Tensor | None = None,
    mask: Tensor | None = None,
    seed: Tensor | None = None,
    residue: Tensor | None = None,
    page_table: Tensor | None = None,
    kv_lens: Tensor | None = None,
) -> None:
    (batch, heads, queries, head_dim), (pages, kv_heads, keys, v_head_dim) = q.shape, v.shape
    page_size = 0
    if page_table is not None:
        page_size, keys = max(keys, 1), params.max_k if pages else 0
    target, group, mask = target_of(q), heads // kv_heads, with_aligned_rows(mask)
    score_mods, plain = find_score_mods(q, mask, slopes, seed, params)
    typical_rows = queries * group // (1 if cu_q is None else max(cu_q.shape[0] - 1, 1))
    kernel: Kernel = "decode" if typical_rows <= _DECODE_ROWS else "forward"
    long_steps = plain and k.itemsize > 1 and (kernel == "decode" or not is_narrow(params, head_dim))
    tiling = tiling_for(target, kernel, max(head_dim, v_head_dim), q.itemsize, long_steps)
    if k.itemsize == 1 and page_size and plain and kernel == "decode":
        tiling = FLOAT8_PAGES.get((target.name, max(head_dim, v_head_dim)), tiling)

    plan, blocks = None, ceil_div(queries * group, tiling.block)
    if cu_q is not None:
        packed_q, packed_k = PackedSequences(cu_q, queries, params.max_q), PackedSequences(cu_k, keys, params.max_k)
        plan = plan_tiles(packed_q, packed_k, group, tiling.block, out, lse=lse)
        blocks = plan.shape[0]
    order = tile_order(batch, kv_heads, blocks, params.max_k * (head_dim + v_head_dim) * q.itemsize)
    programs = batch * kv_heads * blocks
    if not programs:
        return
    seen = min(params.max_k, keys, params.window_left + params.window_right + 1)
    resident = max(2, 8 // tiling.warps) * target.cores
    splits = min(resident // programs, seen // _SHORTEST_SPLIT, 32) if typical_rows <= 256 else 1
    partials = None
    if splits > 1:
        pitch = max(16, next_power_of_2(min(v_head_dim, tiling.values))) + 4
        partials = lse.new_empty((programs, splits, tiling.block, pitch))
    extents = find_extents(mask) if skips_blocks(mask) else None

    paging = (page_table, kv_lens, 0 if page_table is None else page_table.stride(0), pages)
    limits = (*params.limits(queries, keys), params.drop_below)
    for first in range(0, v_head_dim, tiling.values):
        width = min(tiling.values, v_head_dim - first)
        values, result = (v, out) if width == v_head_dim else (x.narrow(3, first, width) for x in (v, out))
        (*qkv, strided_out), align = with_strides(q, k, values, result)
        common = (strided_out, lse, residue, partials, plan, *order, group, queries)
        launch = tiled_launcher(tw_attention_forward, target, tiling, head_dim, width, align, plain, page_size)
        launch((programs, max(splits, 1)), *qkv, score_mods, sinks, extents, *paging, *limits, keys, *common)
        if partials is not None:
            combine = launcher(tw_attention_combine, BLOCK=tiling.block, DV=width, ALIGN=align, num_warps=8)
            combine((programs,), splits, *common)
