"""Launches attention's Triton kernels."""

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tilewright._C import Launcher
from tilewright._kernels.gpu.launch import launcher
from tilewright._ops.attention import indices
from tilewright._ops.attention.gpu_backward import tw_attention_backward_dkdv, tw_attention_backward_dq
from tilewright._ops.attention.gpu_forward import tw_attention_combine, tw_attention_forward
from tilewright._ops.attention.gpu_plans import PackedSequences, find_extents, plan_tiles
from tilewright._ops.attention.gpu_sinks import sum_sink_gradients
from tilewright._ops.attention.gpu_stored import tw_attention_backward_dkdv_stored, tw_attention_backward_dq_stored
from tilewright._ops.attention.gpu_tiles import tile_order, with_strides
from tilewright._ops.attention.primitives import AttentionParams
from tilewright._ops.attention.tuning import (
    FLOAT8_PAGES,
    AttentionTiling,
    Kernel,
    ProductTiling,
    StoredTiling,
    is_aligned,
    store_bytes,
    stored_tiling_for,
    suits_hopper,
    tiling_for,
)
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
        partials = lse.new_empty(
            (programs, splits, tiling.block, max(16, next_power_of_2(min(v_head_dim, tiling.values))) + 4)
        )
    extents = find_extents(mask) if mask is not None and min(queries, keys) >= _FEWEST_SKIPPED else None

    paging = (page_table, kv_lens, 0 if page_table is None else page_table.stride(0), pages)
    limits = (*params.limits(queries, keys), params.drop_below)
    for first in range(0, v_head_dim, tiling.values):
        width = min(tiling.values, v_head_dim - first)
        values, result = (v, out) if width == v_head_dim else (x.narrow(3, first, width) for x in (v, out))
        (*qkv, strided_out), align = with_strides(q, k, values, result)
        common = (strided_out, lse, residue, sinks, partials, plan, *order, group, queries)
        launch = _launcher(tw_attention_forward, target, tiling, head_dim, width, align, plain, page_size)
        launch((programs, max(splits, 1)), *qkv, score_mods, extents, *paging, *limits, keys, *common)
        if partials is not None:
            combine = launcher(tw_attention_combine, BLOCK=tiling.block, DV=width, ALIGN=align, num_warps=8)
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
    mask = _with_aligned_rows(mask)
    score_mods, plain = _score_mods(q, mask, slopes, seed, params)
    (*inputs, strided_out, strided_dq, strided_dk, strided_dv), align = with_strides(q, k, v, dout, out, dq, dk, dv)
    queries, keys, group = q.shape[2], k.shape[2], q.shape[1] // k.shape[1]
    offsets, deltas = torch.empty_like(lse), torch.empty_like(lse)
    limits = (*params.limits(queries, keys), params.drop_below)
    # The saved output is rounded to 16 bits, and with few queries or keys that error neither averages out nor is small
    # beside the gradients. The kernel then does without it.
    short = q.itemsize == 2 and min(params.max_q, params.max_k) <= _SHORT
    call = _Backward(
        params,
        (*inputs, score_mods, offsets, residue, deltas, *limits, group, queries, keys),
        (None if short else strided_out, lse, dlse, strided_dq, dscores, dslopes, None if dslopes is None else sinks),
        (strided_dq, strided_dk, strided_dv),
        None if cu_q is None else PackedSequences(cu_q, queries, params.max_q),
        None if cu_q is None else PackedSequences(cu_k, keys, params.max_k),
        align,
        plain,
    )
    if stored := stored_tiling_for(target_of(q), max(q.shape[3], v.shape[3]), q.itemsize, plain):
        _backward_by_storing(call, stored, shares_keys=dslopes is None)
    else:
        _backward_by_recomputing(call, mask if min(queries, keys) >= _FEWEST_SKIPPED else None, short)
    if sinks is not None and dsinks is not None:
        sum_sink_gradients(dsinks, sinks, lse, residue, deltas)


class _Backward(NamedTuple):
    """A call of the portable backward, as its kernels take it."""

    params: AttentionParams
    common: tuple[Any, ...]  # the first arguments of the dQ and dK/dV kernels, which begin with q, k, v and dout
    per_query: tuple[Any, ...]  # the dQ kernel's, from `out` to `sinks`
    gradients: tuple[Any, ...]  # of q, k and v, with strides
    packed_q: PackedSequences | None
    packed_k: PackedSequences | None
    align: int
    plain: bool

    def query_tiles(self, group: int, block: int) -> tuple[Tensor | None, int]:
        """The plan, and the number of tiles in a head."""
        dq = self.gradients[0][0]
        if self.packed_q is None or self.packed_k is None:
            return None, ceil_div(dq.shape[2] * group, block)
        plan = plan_tiles(self.packed_q, self.packed_k, group, block, dq)
        return plan, plan.shape[0]

    def key_tiles(self, block: int) -> tuple[Tensor | None, int]:
        dk, dv = self.gradients[1][0], self.gradients[2][0]
        if self.packed_q is None or self.packed_k is None:
            return None, ceil_div(dk.shape[2], block)
        plan = plan_tiles(self.packed_k, self.packed_q, 1, block, dk, dv)
        return plan, plan.shape[0]


def _backward_by_recomputing(call: _Backward, skipping_mask: Tensor | None, short: bool) -> None:
    (dq, *_), strided_dk, strided_dv = call.gradients
    (batch, heads, _, head_dim), (_, kv_heads, _, v_head_dim) = dq.shape, strided_dv[0].shape
    target, group, row_bytes = target_of(dq), heads // kv_heads, (head_dim + v_head_dim) * dq.itemsize
    sizes = (head_dim, v_head_dim, call.align, call.plain)

    tiling = tiling_for(target, "dq", max(head_dim, v_head_dim), dq.itemsize, call.plain and not short)
    plan, blocks = call.query_tiles(group, tiling.block)
    order = tile_order(batch, kv_heads, blocks, call.params.max_k * row_bytes)
    extents, no_store = None if skipping_mask is None else find_extents(skipping_mask), (None, None, 0, 0)
    launch = _launcher(tw_attention_backward_dq, target, tiling, *sizes)
    launch((batch * kv_heads * blocks,), *call.common, extents, plan, *order, *call.per_query, *no_store)

    tiling = tiling_for(target, "dkdv", max(head_dim, v_head_dim), dq.itemsize, call.plain)
    plan, blocks = call.key_tiles(tiling.block)
    order = tile_order(batch, kv_heads, blocks, call.params.max_q * group * row_bytes)
    extents = None if skipping_mask is None else find_extents(skipping_mask.mT)
    launch = _launcher(tw_attention_backward_dkdv, target, tiling, *sizes)
    launch((batch * kv_heads * blocks,), *call.common, extents, plan, *order, strided_dk, strided_dv)


def _product_launcher(kernel: Any, tiling: ProductTiling, **constants: Any) -> Launcher:
    options = {"num_warps": tiling.warps, "num_stages": tiling.stages}
    return launcher(kernel, COLUMNS=tiling.columns, STEP=tiling.step, **constants, **options)


def _backward_by_storing(call: _Backward, tiling: StoredTiling, shares_keys: bool) -> None:
    """With `shares_keys`, several programs may score one block of queries."""
    (q, k, _, dout), (dq, dk, dv), params = call.common[:4], call.gradients, call.params
    (batch, heads, queries, head_dim), (_, kv_heads, keys, v_head_dim) = dq[0].shape, dv[0].shape
    target, group, all_heads, size = target_of(q[0]), heads // kv_heads, batch * kv_heads, q[0].itemsize
    block, span, row_bytes = tiling.scores.block, tiling.span, (head_dim + v_head_dim) * size
    (plan, blocks), (key_plan, key_blocks) = call.query_tiles(group, block), call.key_tiles(tiling.keys)
    if not blocks:
        return

    band = params.window_left + params.window_right + ceil_div(block, group) + 1
    spans = max(min(ceil_div(min(params.max_k, keys), span), ceil_div(band, span) + 1), 1)
    room = store_bytes(q[0]) // (2 * all_heads * block * spans * span * size)
    passes = ceil_div(blocks, max(room, 1))
    most_blocks = ceil_div(blocks, passes)
    weights, dproducts = q[0].new_empty((2, all_heads * most_blocks * block, spans * span))
    carried = [torch.empty_like(x[0], dtype=torch.float32) if passes > 1 else None for x in (dk, dv)]

    shared = {"BLOCK": block, "SPAN": span, "D": head_dim, "ALIGN": call.align}
    score = _launcher(
        tw_attention_backward_dq, target, tiling.scores, head_dim, v_head_dim, call.align, call.plain, 0, span
    )
    for_queries = _product_launcher(tw_attention_backward_dq_stored, tiling.dq, **shared)
    for_keys = _product_launcher(
        tw_attention_backward_dkdv_stored, tiling.dkdv, KEYS=tiling.keys, GROUP=group, DV=v_head_dim, **shared
    )
    q_parts = ceil_div(head_dim, tiling.dq.columns)
    k_parts = ceil_div(head_dim, tiling.dkdv.columns) + ceil_div(v_head_dim, tiling.dkdv.columns)
    for first in range(0, blocks, most_blocks):
        count = min(most_blocks, blocks - first)
        rows, order = (
            None if plan is None else plan[first:],
            tile_order(batch, kv_heads, count, params.max_k * row_bytes),
        )
        splits = max(min(2 * target.cores // (all_heads * count), spans), 1) if shares_keys else 1
        score(
            (all_heads * count, splits),
            *call.common,
            None,
            rows,
            *order,
            *call.per_query,
            weights,
            dproducts,
            first,
            spans,
        )
        stored = (weights, dproducts, first, count, spans, *params.limits(queries, keys), queries, keys, params.scale)
        for_queries((all_heads * count * q_parts,), *stored, rows, *order, group, k, dq)
        order = tile_order(batch, kv_heads, key_blocks, 0)
        for_keys((all_heads * key_blocks * k_parts,), *stored, key_plan, *order, q, dout, dk, dv, *carried)
