"""Attention in plain PyTorch. It holds the whole score matrix."""

import math
from typing import Any

import torch
from torch import Tensor

from tilewright._kernels import dropout
from tilewright._runtime.layout import without_autocast

Window = tuple[int | None, int | None] | None


def band(distance: Tensor, is_causal: bool, window: Window) -> Tensor:
    """Which keys a query sees, given each key's position minus the query's."""
    left, right = window or (None, None)
    visible = distance <= 0 if is_causal else torch.ones_like(distance, dtype=torch.bool)
    if left is not None:
        visible = visible & (distance >= -left)
    return visible if right is None else visible & (distance <= right)


def _attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    distance: Tensor,
    mask: Tensor | None,
    slopes: Tensor | None,
    sinks: Tensor | None,
    dropout_p: float,
    is_causal: bool,
    scale: float | None = None,
    window: Window = None,
    softcap: float | None = None,
) -> tuple[Tensor, Tensor]:
    """q, k, v: (B, H, S, D). `distance`, `mask` and `slopes` broadcast to the scores, and `sinks` to a column."""
    wide, group = torch.promote_types(q.dtype, torch.float32), q.shape[1] // max(k.shape[1], 1)
    k, v = (x.to(wide).repeat_interleave(group, 1) for x in (k, v))
    with without_autocast(q):
        scores = q.to(wide) @ k.mT * (max(q.shape[-1], 1) ** -0.5 if scale is None else scale)
        if softcap is not None:
            scores = softcap * torch.tanh(scores / softcap)
        if slopes is not None:
            scores = scores - slopes.to(wide) * distance.abs()
        visible = band(distance, is_causal, window)
        if mask is not None and mask.dtype == torch.bool:
            visible = visible & mask
        elif mask is not None:
            scores, visible = scores + mask.to(wide), visible & (mask != -math.inf)
        fully_masked = ~visible.any(-1, keepdim=True)
        scores = scores.masked_fill(~visible, -math.inf)
        if sinks is not None:
            scores = torch.cat([scores, sinks.to(wide).expand(*scores.shape[:-1], 1)], -1)
            fully_masked = fully_masked & (scores[..., -1:] == -math.inf)
        scores = scores.masked_fill(fully_masked, 0.0)
        weights = scores.softmax(-1).masked_fill(fully_masked, 0.0)[..., : k.shape[2]]
        if dropout_p:
            kept = dropout.kept(dropout.draw_seed(q.device), weights.shape, dropout_p)
            weights = weights * kept * dropout.gain(dropout_p)
        return (weights @ v).to(q.dtype), scores.logsumexp(-1).masked_fill(fully_masked[..., 0], -math.inf)


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    alibi_slopes: Tensor | None = None,
    sinks: Tensor | None = None,
    causal_align: str = "top_left",
    return_lse: bool = False,
    **options: Any,
) -> Any:
    queries, keys = q.shape[2], k.shape[2]
    positions = torch.arange(queries, device=q.device) + (keys - queries if causal_align == "bottom_right" else 0)
    distance = torch.arange(keys, device=q.device) - positions[:, None]
    slopes = None if alibi_slopes is None else alibi_slopes[..., None, None]
    sinks = None if sinks is None else sinks[:, None, None]
    out, lse = _attend(q, k, v, distance, attn_mask, slopes, sinks, dropout_p, is_causal, **options)
    return (out, lse) if return_lse else out


def _locate_tokens(tokens: int, cu_seqlens: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """For each token: its sequence, its position counted back from that sequence's end, and whether it is in one."""
    token, bounds = torch.arange(tokens, device=cu_seqlens.device), cu_seqlens.long()
    following = (token[:, None] >= bounds).sum(1).clamp(max=bounds.shape[0] - 1)
    return (following - 1).clamp(min=0), token - bounds[following], (token >= bounds[0]) & (token < bounds[-1])


def _token_slopes(slopes: Tensor | None, sequence: Tensor) -> Tensor | None:
    """(tokens or 1, H)"""
    if slopes is None or not slopes.numel():
        return None
    return slopes[None] if slopes.ndim == 1 else slopes[sequence]


def _heads_first(x: Tensor, used: Tensor) -> Tensor:
    """(B, S, H, D) as (B, H, S, D), with zeros for whatever the unused tokens hold."""
    x = x.float() if x.itemsize == 1 else x
    return x.where(used[..., None, None], 0.0).transpose(1, 2)


def attention_varlen(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    *,
    is_causal: bool = False,
    dropout_p: float = 0.0,
    alibi_slopes: Tensor | None = None,
    sinks: Tensor | None = None,
    return_lse: bool = False,
    **options: Any,
) -> Any:
    q_sequence, q_position, q_used = _locate_tokens(q.shape[0], cu_seqlens_q)
    k_sequence, k_position, k_used = _locate_tokens(k.shape[0], cu_seqlens_k)
    together = (q_sequence[:, None] == k_sequence) & q_used[:, None] & k_used
    slopes = _token_slopes(alibi_slopes, q_sequence)
    slopes = None if slopes is None else slopes.T[..., None]
    q, k, v = _heads_first(q[None], q_used), _heads_first(k[None], k_used), _heads_first(v[None], k_used)
    sinks = None if sinks is None else sinks[:, None, None].where(q_used[:, None], -math.inf)
    distance = k_position - q_position[:, None]
    out, lse = _attend(q, k, v, distance, together, slopes, sinks, dropout_p, is_causal, **options)
    out = out[0].transpose(0, 1).contiguous()
    return (out, lse[0].T.contiguous()) if return_lse else out


def paged_attention(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    page_table: Tensor,
    kv_lens: Tensor,
    *,
    cu_seqlens_q: Tensor | None = None,
    is_causal: bool = True,
    alibi_slopes: Tensor | None = None,
    sinks: Tensor | None = None,
    return_lse: bool = False,
    **options: Any,
) -> Any:
    """Each token is a batch entry of its own, with a copy of its request's pages."""
    if cu_seqlens_q is None:
        cu_seqlens_q = torch.arange(q.shape[0] + 1, device=q.device)
    request, position, used = _locate_tokens(q.shape[0], cu_seqlens_q)
    if page_table.numel() and k_cache.shape[0]:
        pages, lengths = page_table[request].long().clamp(0, k_cache.shape[0] - 1), kv_lens[request].long()
    else:
        pages, lengths = request.new_empty(q.shape[0], 0), torch.zeros_like(request)
    key = torch.arange(pages.shape[1] * k_cache.shape[1], device=q.device)
    cached = (key < lengths[:, None]) & used[:, None]
    k, v = (_heads_first(cache[pages].flatten(1, 2), cached) for cache in (k_cache, v_cache))
    distance = (key - (lengths + position)[:, None])[:, None, None]
    slopes = _token_slopes(alibi_slopes, request)
    slopes = None if slopes is None else slopes[..., None, None]
    sinks = None if sinks is None else sinks.where(used[:, None], -math.inf)[..., None, None]
    out, lse = _attend(q[:, :, None], k, v, distance, cached[:, None, None], slopes, sinks, 0.0, is_causal, **options)
    return (out[:, :, 0], lse[:, :, 0]) if return_lse else out[:, :, 0]
