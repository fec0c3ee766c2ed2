"""Launches attention's portable backward, which either computes the weights again for dK and dV or stores them."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from tilewright._C import Launcher
from tilewright._kernels.gpu.launch import launcher
from tilewright._ops.attention.gpu_backward import tw_attention_backward_dkdv, tw_attention_backward_dq
from tilewright._ops.attention.gpu_plans import PackedSequences, find_extents, plan_tiles
from tilewright._ops.attention.gpu_portable import find_score_mods, skips_blocks, tiled_launcher, with_aligned_rows
from tilewright._ops.attention.gpu_sinks import sum_sink_gradients
from tilewright._ops.attention.gpu_stored import tw_attention_backward_dkdv_stored, tw_attention_backward_dq_stored
from tilewright._ops.attention.gpu_tiles import tile_order, with_strides
from tilewright._ops.attention.primitives import AttentionParams
from tilewright._ops.attention.tuning import (
    ProductTiling,
    StoredTiling,
    is_narrow,
    key_kernels,
    store_bytes,
    stored_tiling_for,
    stores_weights,
    tiling_for,
)
from tilewright._runtime.layout import ceil_div
from tilewright._runtime.targets import target_of

_SHORT = 64  # kShort in cpu_backward.h
_NO_STORE = (None, None, 0, 0)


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

    def key_tiles(self, block: int, *gradients: Tensor) -> tuple[Tensor | None, int]:
        if self.packed_q is None or self.packed_k is None:
            return None, ceil_div(gradients[0].shape[2], block)
        plan = plan_tiles(self.packed_k, self.packed_q, 1, block, *gradients)
        return plan, plan.shape[0]


def backward(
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
    gradients: tuple[Tensor, Tensor, Tensor],
    dscores: Tensor | None,
    dslopes: Tensor | None,
    dsinks: Tensor | None,
    params: AttentionParams,
) -> None:
    mask = with_aligned_rows(mask)
    score_mods, plain = find_score_mods(q, mask, slopes, seed, params)
    (*inputs, strided_out, dq, dk, dv), align = with_strides(q, k, v, dout, out, *gradients)
    (batch, kv_heads, keys, head_dim), queries = k.shape, q.shape[2]
    offsets, deltas = torch.empty_like(lse), torch.empty_like(lse)
    limits = (*params.limits(queries, keys), params.drop_below)
    common = (*inputs, score_mods, offsets, residue, deltas, *limits, q.shape[1] // kv_heads, queries, keys)
    # The saved output is rounded to 16 bits, and with few queries or keys that error neither averages out nor is small
    # beside the gradients. The kernel then does without it.
    short = q.itemsize == 2 and min(params.max_q, params.max_k) <= _SHORT
    optional = (None if dscores is None else (dscores, keys), dslopes, None if dslopes is None else sinks)
    per_query = (None if short else strided_out, lse, dlse, dq, *optional)
    packed_q = None if cu_q is None else PackedSequences(cu_q, queries, params.max_q)
    packed_k = None if cu_q is None else PackedSequences(cu_k, keys, params.max_k)
    call = _Backward(params, common, per_query, (dq, dk, dv), packed_q, packed_k, align, plain)

    target, skips = target_of(q), skips_blocks(mask)
    if stores_weights(target, max(head_dim, v.shape[3]), q.itemsize, batch * kv_heads * keys, skips):
        tiling = stored_tiling_for(target, q.itemsize, plain and not short, dscores is not None or dslopes is not None)
        _by_storing(call, tiling, shares_keys=dslopes is None)
    else:
        _by_recomputing(call, mask if skips else None, short)
    if sinks is not None and dsinks is not None:
        sum_sink_gradients(dsinks, sinks, lse, residue, deltas)


def _by_recomputing(call: _Backward, skipping_mask: Tensor | None, short: bool) -> None:
    (dq, *_), strided_dk, strided_dv = call.gradients
    (batch, heads, _, head_dim), (_, kv_heads, _, v_head_dim) = dq.shape, strided_dv[0].shape
    target, group, row_bytes = target_of(dq), heads // kv_heads, (head_dim + v_head_dim) * dq.itemsize
    sizes = (head_dim, v_head_dim, call.align, call.plain)

    long_steps = call.plain and not (short or is_narrow(call.params, head_dim))
    tiling = tiling_for(target, "dq", max(head_dim, v_head_dim), dq.itemsize, long_steps)
    plan, blocks = call.query_tiles(group, tiling.block)
    order = tile_order(batch, kv_heads, blocks, call.params.max_k * row_bytes)
    extents = None if skipping_mask is None else find_extents(skipping_mask)
    launch = tiled_launcher(tw_attention_backward_dq, target, tiling, *sizes)
    launch((batch * kv_heads * blocks,), *call.common, extents, plan, *order, *call.per_query, *_NO_STORE)

    extents = None if skipping_mask is None else find_extents(skipping_mask.mT)
    results = {"dkdv": (strided_dk, strided_dv), "dk": (strided_dk, None), "dv": (None, strided_dv)}
    for kernel in key_kernels(target, max(head_dim, v_head_dim), dq.itemsize):
        tiling = tiling_for(target, kernel, max(head_dim, v_head_dim), dq.itemsize, call.plain)
        plan, blocks = call.key_tiles(tiling.block, *(x[0] for x in results[kernel] if x))
        order = tile_order(batch, kv_heads, blocks, call.params.max_q * group * row_bytes)
        launch = tiled_launcher(tw_attention_backward_dkdv, target, tiling, *sizes)
        launch((batch * kv_heads * blocks,), *call.common, extents, plan, *order, *results[kernel])


def _product_launcher(kernel: Any, tiling: ProductTiling, **constants: Any) -> Launcher:
    options = {"num_warps": tiling.warps, "num_stages": tiling.stages}
    return launcher(kernel, COLUMNS=tiling.columns, STEP=tiling.step, **constants, **options)


def _by_storing(call: _Backward, tiling: StoredTiling, shares_keys: bool) -> None:
    """With `shares_keys`, several programs may score one block of queries."""
    (q, k, _, dout), (dq, dk, dv), params = call.common[:4], call.gradients, call.params
    (batch, heads, queries, head_dim), (_, kv_heads, keys, v_head_dim) = dq[0].shape, dv[0].shape
    target, group, all_heads, size = target_of(q[0]), heads // kv_heads, batch * kv_heads, q[0].itemsize
    block, span, row_bytes = tiling.scores.block, tiling.span, (head_dim + v_head_dim) * size
    (plan, blocks), (key_plan, key_blocks) = call.query_tiles(group, block), call.key_tiles(tiling.keys, dk[0], dv[0])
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
    sizes = (head_dim, v_head_dim, call.align, call.plain)
    score = tiled_launcher(tw_attention_backward_dq, target, tiling.scores, *sizes, span=span)
    for_queries = _product_launcher(tw_attention_backward_dq_stored, tiling.dq, **shared)
    for_keys = _product_launcher(
        tw_attention_backward_dkdv_stored, tiling.dkdv, KEYS=tiling.keys, GROUP=group, DV=v_head_dim, **shared
    )
    q_parts = ceil_div(head_dim, tiling.dq.columns)
    k_parts = ceil_div(head_dim, tiling.dkdv.columns) + ceil_div(v_head_dim, tiling.dkdv.columns)
    key_order = tile_order(batch, kv_heads, key_blocks, 0)
    for first in range(0, blocks, most_blocks):
        count, tiles = min(most_blocks, blocks - first), None if plan is None else plan[first:]
        order, programs = tile_order(batch, kv_heads, count, params.max_k * row_bytes), all_heads * count
        splits = max(min(2 * target.cores // programs, spans), 1) if shares_keys else 1
        score((programs, splits), *call.common, None, tiles, *order, *call.per_query, weights, dproducts, first, spans)
        stored = (weights, dproducts, first, count, spans, *params.limits(queries, keys), queries, keys, params.scale)
        for_queries((programs * q_parts,), *stored, tiles, *order, group, k, dq)
        for_keys((all_heads * key_blocks * k_parts,), *stored, key_plan, *key_order, q, dout, dk, dv, *carried)
