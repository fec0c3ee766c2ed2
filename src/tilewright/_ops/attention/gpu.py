"""Launches attention's Triton kernels."""

import functools
from typing import Any

import torch
from torch import Tensor

from tilewright._C import Launcher
from tilewright._kernels.gpu.launch import launcher
from tilewright._ops.attention import indices
from tilewright._ops.attention.gpu_backward import tw_attention_backward_dkdv, tw_attention_backward_dq
from tilewright._ops.attention.gpu_forward import tw_attention_combine, tw_attention_forward
from tilewright._ops.attention.gpu_plans import PackedSequences, find_extents, plan_tiles
from tilewright._ops.attention.gpu_sinks import sum_sink_gradients
from tilewright._ops.attention.gpu_tiles import tile_order, with_strides
from tilewright._ops.attention.primitives import AttentionParams
from tilewright._ops.attention.tuning import FLOAT8_PAGES, AttentionTiling, Kernel, is_aligned, suits_hopper, tiling_for
from tilewright._runtime.layout import ceil_div, next_power_of_2
from tilewright._runtime.targets import Target, target_of

_DECODE_ROWS = 16
_SHORTEST_SPLIT = 256  # keys
_SHORT = 64  # kShort in cpu_backward.h
_FEWEST_SKIPPED = 256  # with fewer keys or queries than this, finding a mask's extent costs more than it saves


def _with_aligned_rows(mask: Tensor | None) -> Tensor | None:
    """A mask that the heads share, copied if need be so that every length takes the kernels for aligned rows.

    They also hold fewer registers. A decoding step is not worth another launch.
    """
    if mask is None or mask.shape[2] <= _DECODE_ROWS:
        return mask
    batch_stride, head_stride, row_stride, column_stride = mask.stride()
    (batch, heads, rows, columns), aligned = mask.shape, batch_stride % 16 == row_stride % 16 == 0
    if (head_stride and heads > 1) or column_stride != 1 or aligned:
        return mask
    distinct = mask[: batch if batch_stride else 1, :1, : rows if row_stride else 1]
    room = mask.new_empty((*distinct.shape[:3], ceil_div(columns, 16) * 16))
    return room[..., :columns].copy_(distinct).expand_as(mask)


def _score_mods(
    q: Tensor, mask: Tensor | None, slopes: Tensor | None, seed: Tensor | None, params: AttentionParams
) -> tuple[tuple[Any, ...], bool]:
    """The fields of `Scoring` up to `dropout`, and whether the scores are plain scaled products."""
    score_mods = (
        params.scale,
        params.softcap or None,
        None if slopes is None else (slopes, slopes.stride(0)),
        None if mask is None else (mask, *mask.stride()),
        None if seed is None else (seed, params.keep_gain),
    )
    plain = mask is None and slopes is None and not params.softcap and params.scale > 1e-30 and q.itemsize == 2
    return score_mods, plain


def _takes_hopper(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    slopes: Tensor | None,
    seed: Tensor | None,
    cu_q: Tensor | None,
    params: AttentionParams,
    *also_read: Tensor,
) -> bool:
    """Whether the Hopper kernels can take this call and are worth it."""
    sequences = q.shape[0] if cu_q is None else cu_q.shape[0] - 1
    return (
        suits_hopper(q, v, sequences, min(params.max_k, k.shape[2], params.window_left + params.window_right + 1))
        and mask is None
        and slopes is None
        and seed is None
        and params.scale >= 1e-30
        and all(is_aligned(x) and x.data_ptr() % 16 == 0 for x in (q, k, v, *also_read))
        and target_of(q).hopper_kernels
    )


@functools.cache
def _launcher(
    kernel: Any,
    target: Target,
    tiling: AttentionTiling,
    head_dim: int,
    v_head_dim: int,
    align: int,
    plain: bool,
    page_size: int = 0,
) -> Launcher:
    constants = {"BLOCK": tiling.block, "STEP": tiling.step, "CHUNK": tiling.chunk, "D": head_dim, "DV": v_head_dim}
    if kernel is tw_attention_forward:
        constants["PAGE"] = page_size
    if tiling.chunk and target.vendor == "nvidia":
        constants["maxnreg"] = 255  # or ptxas spills a few values to fit one more program
    return launcher(kernel, **constants, ALIGN=align, PLAIN=plain, num_warps=tiling.warps, num_stages=tiling.stages)


def _portable_forward(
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
    target, group, mask = target_of(q), heads // kv_heads, _with_aligned_rows(mask)
    score_mods, plain = _score_mods(q, mask, slopes, seed, params)
    typical_rows = queries * group // (1 if cu_q is None else max(cu_q.shape[0] - 1, 1))
    kernel: Kernel = "decode" if typical_rows <= _DECODE_ROWS else "forward"
    tiling = tiling_for(target, kernel, max(head_dim, v_head_dim), q.itemsize, plain and k.itemsize > 1)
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
        partials = lse.new_empty((programs, splits, tiling.block, max(16, next_power_of_2(v_head_dim)) + 4))
    extents = find_extents(mask) if mask is not None and min(queries, keys) >= _FEWEST_SKIPPED else None

    (*qkv, strided_out), align = with_strides(q, k, v, out)
    paging = (page_table, kv_lens, 0 if page_table is None else page_table.stride(0), pages)
    common = (strided_out, lse, residue, sinks, partials, plan, *order, group, queries)
    limits = (*params.limits(queries, keys), params.drop_below)
    launch = _launcher(tw_attention_forward, target, tiling, head_dim, v_head_dim, align, plain, page_size)
    launch((programs, max(splits, 1)), *qkv, score_mods, extents, *paging, *limits, keys, *common)
    if partials is not None:
        combine = launcher(tw_attention_combine, BLOCK=tiling.block, DV=v_head_dim, ALIGN=align, num_warps=8)
        combine((programs,), splits, *common)


def attention_forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    slopes: Tensor | None,
    sinks: Tensor | None,
    seed: Tensor | None,
    cu_q: Tensor | None,
    cu_k: Tensor | None,
    out: Tensor,
    lse: Tensor,
    residue: Tensor | None,
    *fields: Any,
) -> None:
    params = AttentionParams(*fields)
    if cu_q is not None and cu_k is not None and q.is_cuda:
        indices.check_packed(cu_q, cu_k, q.shape[2], k.shape[2], params.max_q, params.max_k)
    if _takes_hopper(q, k, v, mask, slopes, seed, cu_q, params) and k.is_floating_point():
        from tilewright._ops.attention import gpu_hopper

        if k.itemsize == 1:  # a long prefill reads each key many times, so it pays to widen them once
            k, v = k.to(q.dtype), v.to(q.dtype)
        gpu_hopper.forward(q, k, v, sinks, cu_q, cu_k, out, lse, params)
    elif q.numel():
        scoring = {"mask": mask, "slopes": slopes, "sinks": sinks, "seed": seed}
        _portable_forward(q, k, v, out, lse, params, cu_q=cu_q, cu_k=cu_k, residue=residue, **scoring)


def attention_paged(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    slopes: Tensor | None,
    sinks: Tensor | None,
    cu_q: Tensor | None,
    page_table: Tensor,
    kv_lens: Tensor,
    out: Tensor,
    lse: Tensor,
    *fields: Any,
) -> None:
    if q.is_cuda:
        indices.check_paged(cu_q, page_table, kv_lens, q.shape[2], k.shape[0], k.shape[2])
    if q.numel():
        params = AttentionParams(*fields)
        _portable_forward(
            q, k, v, out, lse, params, slopes=slopes, sinks=sinks, cu_q=cu_q, page_table=page_table, kv_lens=kv_lens
        )


def attention_backward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    slopes: Tensor | None,
    sinks: Tensor | None,
    seed: Tensor | None,
    cu_q: Tensor | None,
    cu_k: Tensor | None,
    dout: Tensor,
    dlse: Tensor | None,
    out: Tensor,
    lse: Tensor,
    residue: Tensor | None,
    dq: Tensor,
    dk: Tensor,
    dv: Tensor,
    dscores: Tensor | None,
    dslopes: Tensor | None,
    dsinks: Tensor | None,
    *fields: Any,
) -> None:
    params = AttentionParams(*fields)
    if not (q.numel() and k.numel()):
        for gradient in (dq, dk, dv):
            gradient.zero_()
        if sinks is not None and dsinks is not None:  # with no key, the LSE is the sink
            sum_sink_gradients(dsinks, sinks, lse, residue, torch.zeros_like(lse) if dlse is None else -dlse)
        return
    if _takes_hopper(q, k, v, mask, slopes, seed, cu_q, params, dout, out):
        from tilewright._ops.attention import gpu_hopper

        gpu_hopper.backward(q, k, v, sinks, cu_q, cu_k, dout, dlse, out, lse, dq, dk, dv, dsinks, params)
        return
    (batch, heads, queries, head_dim), (_, kv_heads, keys, v_head_dim) = q.shape, v.shape
    target, group, row_bytes = target_of(q), heads // kv_heads, (head_dim + v_head_dim) * q.itemsize
    mask = _with_aligned_rows(mask)
    score_mods, plain = _score_mods(q, mask, slopes, seed, params)
    (*inputs, strided_out, strided_dq, strided_dk, strided_dv), align = with_strides(q, k, v, dout, out, dq, dk, dv)
    offsets, deltas = torch.empty_like(lse), torch.empty_like(lse)
    limits = (*params.limits(queries, keys), params.drop_below)
    common = (*inputs, score_mods, offsets, residue, deltas, *limits, group, queries, keys)
    skipping_mask = mask if min(queries, keys) >= _FEWEST_SKIPPED else None
    if cu_q is not None:
        packed_q, packed_k = PackedSequences(cu_q, queries, params.max_q), PackedSequences(cu_k, keys, params.max_k)

    # The saved output is rounded to 16 bits, and with few queries or keys that error neither averages out nor is small
    # beside the gradients. The kernel then does without it.
    short = q.itemsize == 2 and min(params.max_q, params.max_k) <= _SHORT
    tiling = tiling_for(target, "dq", max(head_dim, v_head_dim), q.itemsize, plain and not short)
    plan = None if cu_q is None else plan_tiles(packed_q, packed_k, group, tiling.block, dq)
    blocks = ceil_div(queries * group, tiling.block) if plan is None else plan.shape[0]
    order = tile_order(batch, kv_heads, blocks, params.max_k * row_bytes)
    extents = None if skipping_mask is None else find_extents(skipping_mask)
    saved_out, grid = None if short else strided_out, (batch * kv_heads * blocks,)
    launch = _launcher(tw_attention_backward_dq, target, tiling, head_dim, v_head_dim, align, plain)
    launch(
        grid,
        *common,
        extents,
        plan,
        *order,
        saved_out,
        lse,
        dlse,
        strided_dq,
        dscores,
        dslopes,
        None if dslopes is None else sinks,
    )
    if sinks is not None and dsinks is not None:
        sum_sink_gradients(dsinks, sinks, lse, residue, deltas)

    tiling = tiling_for(target, "dkdv", max(head_dim, v_head_dim), q.itemsize, plain)
    plan = None if cu_q is None else plan_tiles(packed_k, packed_q, 1, tiling.block, dk, dv)
    blocks = ceil_div(keys, tiling.block) if plan is None else plan.shape[0]
    order = tile_order(batch, kv_heads, blocks, params.max_q * group * row_bytes)
    extents = None if skipping_mask is None else find_extents(skipping_mask.mT)
    launch = _launcher(tw_attention_backward_dkdv, target, tiling, head_dim, v_head_dim, align, plain)
    launch((batch * kv_heads * blocks,), *common, extents, plan, *order, strided_dk, strided_dv)
