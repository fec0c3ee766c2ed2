"""Launches attention's Triton kernels."""

import functools
import math
from typing import Any

import torch
from torch import Tensor

from tilewright._C import Launcher
from tilewright._kernels.gpu.launch import launcher
from tilewright._ops.attention import gpu_backward, gpu_forward, indices
from tilewright._ops.attention.gpu_plans import find_extents, plan_tiles
from tilewright._ops.attention.gpu_tiles import tile_order
from tilewright._ops.attention.primitives import Rules
from tilewright._ops.attention.tuning import Tiles, is_aligned, suits_hopper, tiles_for
from tilewright._runtime.layout import ceil_div, next_power_of_2
from tilewright._runtime.targets import Target, target_of

_SHORTEST_SPLIT = 256  # keys
_SHORT = 64  # kShort in cpu_backward.h
_FEWEST_SKIPPED = 256  # with fewer keys or queries than this, finding a mask's extent costs more than it saves


def _strided(*tensors: Tensor) -> tuple[list[tuple[Any, ...]], int]:
    """Each tensor with its three outer strides, and their alignment."""
    strided, multiple = [], 8
    for x in tensors:
        batch, head, token, _ = x.stride()
        strided.append((x, batch, head, token))
        multiple = math.gcd(multiple, batch, head, token)
    return strided, multiple


def _terms(q: Tensor, mask: Any, slopes: Any, seed: Any, rules: Rules) -> tuple[tuple[Any, ...], bool]:
    """What makes a score, as the kernels take it, and whether the scores are plain scaled products."""
    terms = (
        rules.scale,
        rules.softcap or None,
        None if slopes is None else (slopes, slopes.stride(0)),
        None if mask is None else (mask, *mask.stride()),
        None if seed is None else (seed, rules.keep_gain),
    )
    return terms, mask is None and slopes is None and not rules.softcap and rules.scale > 1e-30 and q.itemsize == 2


def _hopper(tensors: tuple[Tensor, ...], context: tuple[Any, ...], rules: Rules) -> Any:
    """The Hopper kernels, if they can take this call and are worth it. `tensors` starts with q, k and v."""
    (q, k, v), (mask, slopes, seed, cu_q, _) = tensors[:3], context
    sequences = q.shape[0] if cu_q is None else cu_q.shape[0] - 1
    if (
        not suits_hopper(q, v, sequences, min(rules.max_k, k.shape[2], rules.left + rules.right + 1))
        or any(term is not None for term in (mask, slopes, seed))
        or rules.scale < 1e-30
        or not all(is_aligned(x) and x.data_ptr() % 16 == 0 for x in tensors)
        or not target_of(q).hopper_kernels
    ):
        return None
    from tilewright._ops.attention import gpu_hopper

    return gpu_hopper


@functools.cache
def _launcher(
    kernel: Any, target: Target, tiles: Tiles, width: int, v_width: int, align: int, plain: bool, page: int = 0
) -> Launcher:
    constants = {"BLOCK": tiles.block, "STEP": tiles.step, "D": width, "DV": v_width, "ALIGN": align, "PLAIN": plain}
    if kernel is gpu_forward.forward:
        constants["PAGE"] = page
    if tiles.chunk and target.vendor == "nvidia":
        constants["maxnreg"] = 255  # or ptxas spills a few values to fit one more program
    return launcher(kernel, **constants, CHUNK=tiles.chunk, num_warps=tiles.warps, num_stages=tiles.stages)


def _forward(
    operands: tuple[Tensor, ...],
    context: tuple[Any, ...],
    paging: tuple[Any, ...],
    results: tuple[Any, ...],
    rules: Rules,
) -> None:
    (q, k, v), (mask, slopes, seed, cu_q, cu_k), (table, kv_lens), (out, lse, residue) = (
        operands,
        context,
        paging,
        results,
    )
    (batch, heads, queries, width), (pages, kv_heads, keys, v_width) = q.shape, v.shape
    page = 0
    if table is not None:
        page, keys = max(keys, 1), rules.max_k if pages else 0
    target, group = target_of(q), heads // kv_heads
    terms, plain = _terms(q, mask, slopes, seed, rules)
    typical_rows = queries * group // (1 if cu_q is None else max(cu_q.shape[0] - 1, 1))
    tiles = tiles_for(target, "decode" if typical_rows <= 16 else "forward", max(width, v_width), q.itemsize, plain)

    plan, blocks = None, ceil_div(queries * group, tiles.block)
    if cu_q is not None:
        plan = plan_tiles((cu_q, queries, rules.max_q), (cu_k, keys, rules.max_k), group, tiles.block, out, None, lse)
        blocks = plan.shape[0]
    order = tile_order(batch, kv_heads, blocks, rules.max_k * (width + v_width) * q.itemsize)
    programs = batch * kv_heads * blocks
    if not programs:
        return
    seen = min(rules.max_k, keys, rules.left + rules.right + 1)
    parts = min(2 * target.cores // programs, seen // _SHORTEST_SPLIT, 32) if typical_rows <= 256 else 1
    partials = None
    if parts > 1:
        partials = lse.new_empty((programs, parts, tiles.block, max(16, next_power_of_2(v_width)) + 4))
    extents = find_extents(mask) if mask is not None and min(queries, keys) >= _FEWEST_SKIPPED else None

    (*strided, strided_out), align = _strided(q, k, v, out)
    paging = (table, kv_lens, 0 if table is None else table.stride(0), pages)
    shared = (strided_out, lse, residue, partials, plan, *order, group, queries)
    limits = (*rules.limits(queries, keys), rules.drop_below)
    launch = _launcher(gpu_forward.forward, target, tiles, width, v_width, align, plain, page)
    launch((programs, max(parts, 1)), *strided, terms, extents, *paging, *limits, keys, *shared)
    if partials is not None:
        launcher(gpu_forward.merge, BLOCK=tiles.block, DV=v_width, ALIGN=align, num_warps=8)(
            (programs,), parts, *shared
        )


def attention_forward(q: Tensor, k: Tensor, v: Tensor, *rest: Any) -> None:
    context, results, rules = rest[:5], rest[5:8], Rules(*rest[8:])
    cu_q, cu_k = context[3:]
    if cu_q is not None and q.is_cuda:
        indices.check_packed(cu_q, cu_k, q.shape[2], k.shape[2], rules.max_q, rules.max_k)
    if hopper := _hopper((q, k, v), context, rules):
        hopper.forward(q, k, v, (cu_q, cu_k), *results[:2], rules)
    elif q.numel():
        _forward((q, k, v), context, (None, None), results, rules)


def attention_paged(q: Tensor, k: Tensor, v: Tensor, *rest: Any) -> None:
    slopes, cu_q, table, kv_lens, out, lse = rest[:6]
    if q.is_cuda:
        indices.check_paged(cu_q, table, kv_lens, q.shape[2], k.shape[0], k.shape[2])
    if q.numel():
        _forward((q, k, v), (None, slopes, None, cu_q, None), (table, kv_lens), (out, lse, None), Rules(*rest[6:]))


def attention_backward(q: Tensor, k: Tensor, v: Tensor, *rest: Any) -> None:
    (mask, slopes, seed, cu_q, cu_k), (dout, dlse, out, lse, residue) = rest[:5], rest[5:10]
    (dq, dk, dv, dscores, dslopes), rules = rest[10:15], Rules(*rest[15:])
    if not (q.numel() and k.numel()):
        for gradient in (dq, dk, dv):
            gradient.zero_()
        return
    if hopper := _hopper((q, k, v, dout, out), rest[:5], rules):
        hopper.backward(q, k, v, (cu_q, cu_k), (dout, dlse, out, lse), (dq, dk, dv), rules)
        return
    (batch, heads, queries, width), (_, kv_heads, keys, v_width) = q.shape, v.shape
    target, group, row_bytes = target_of(q), heads // kv_heads, (width + v_width) * q.itemsize
    terms, plain = _terms(q, mask, slopes, seed, rules)
    (*strided, strided_out, strided_dq, strided_dk, strided_dv), align = _strided(q, k, v, dout, out, dq, dk, dv)
    limits = (*rules.limits(queries, keys), rules.drop_below)
    shared = (*strided, terms, torch.empty_like(lse), residue, torch.empty_like(lse), *limits, group, queries, keys)
    skips = mask is not None and min(queries, keys) >= _FEWEST_SKIPPED
    q_side, k_side = (cu_q, queries, rules.max_q), (cu_k, keys, rules.max_k)

    # The saved output is rounded to 16 bits, and with few queries or keys that error neither averages out nor is small
    # beside the gradients. The kernel then does without it.
    short = q.itemsize == 2 and min(rules.max_q, rules.max_k) <= _SHORT
    tiles = tiles_for(target, "queries", max(width, v_width), q.itemsize, plain and not short)
    plan = None if cu_q is None else plan_tiles(q_side, k_side, group, tiles.block, dq)
    blocks = ceil_div(queries * group, tiles.block) if plan is None else plan.shape[0]
    work = (find_extents(mask) if skips else None, plan, *tile_order(batch, kv_heads, blocks, rules.max_k * row_bytes))
    launch = _launcher(gpu_backward.query_gradient, target, tiles, width, v_width, align, plain)
    launch(
        (batch * kv_heads * blocks,),
        *shared,
        *work,
        None if short else strided_out,
        lse,
        dlse,
        strided_dq,
        dscores,
        dslopes,
    )

    tiles = tiles_for(target, "keys", max(width, v_width), q.itemsize, plain)
    plan = None if cu_q is None else plan_tiles(k_side, q_side, 1, tiles.block, dk, dv)
    blocks = ceil_div(keys, tiles.block) if plan is None else plan.shape[0]
    order = tile_order(batch, kv_heads, blocks, rules.max_q * group * row_bytes)
    work = (find_extents(mask.mT) if skips else None, plan, *order)
    launch = _launcher(gpu_backward.key_gradients, target, tiles, width, v_width, align, plain)
    launch((batch * kv_heads * blocks,), *shared, *work, strided_dk, strided_dv)
