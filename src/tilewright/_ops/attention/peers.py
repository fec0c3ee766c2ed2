"""Attention as people write it without Tilewright, with our signatures: plain PyTorch, and other libraries."""

import functools
import itertools
import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tilewright._ops.attention import attention, reference


def eager(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    window: reference.Window = None,
    **options: Any,
) -> Any:
    """`scaled_dot_product_attention` where it can express the call, and the reference elsewhere."""
    if options or dropout_p or not (q.numel() and k.numel()) or q.shape[0] > 65535:
        return reference.attention(q, k, v, attn_mask, dropout_p, is_causal, scale=scale, window=window, **options)
    if window or (is_causal and attn_mask is not None):
        distance = torch.arange(k.shape[2], device=q.device) - torch.arange(q.shape[2], device=q.device)[:, None]
        visible, is_causal = reference.band(distance, is_causal, window), False
        if attn_mask is None or attn_mask.dtype == torch.bool:
            attn_mask = visible if attn_mask is None else visible & attn_mask
        else:
            attn_mask = attn_mask.where(visible, -math.inf)
    if attn_mask is not None and attn_mask.is_floating_point():
        attn_mask = attn_mask.to(q.dtype)
    grouped = q.shape[1] != k.shape[1]
    return F.scaled_dot_product_attention(q, k, v, attn_mask, 0.0, is_causal, scale=scale, enable_gqa=grouped)


def eager_varlen(q: Tensor, k: Tensor, v: Tensor, cu_q: Tensor, cu_k: Tensor, *longest: int, **options: Any) -> Any:
    """One call for each sequence, in plain self-attention."""
    bounds = cu_q.tolist()
    if cu_q is not cu_k or options.keys() - {"is_causal"} or (bounds[0], bounds[-1]) != (0, q.shape[0]):
        return reference.attention_varlen(q, k, v, cu_q, cu_k, *longest, **options)
    lengths = [end - start for start, end in itertools.pairwise(bounds)]
    sequences = zip(*(x.transpose(0, 1)[None].split(lengths, 2) for x in (q, k, v)), strict=True)
    return torch.cat([eager(*sequence, **options)[0].transpose(0, 1) for sequence in sequences])


def eager_paged(
    q: Tensor, k_cache: Tensor, v_cache: Tensor, page_table: Tensor, kv_lens: Tensor, **options: Any
) -> Any:
    """Gathers the pages, in plain decoding."""
    if options or not q.numel():
        return reference.paged_attention(q, k_cache, v_cache, page_table, kv_lens, **options)
    k, v = (cache[page_table.clamp(min=0)].to(q.dtype).flatten(1, 2).transpose(1, 2) for cache in (k_cache, v_cache))
    cached = torch.arange(k.shape[2], device=q.device) < kv_lens[:, None, None, None]
    return eager(q.unflatten(1, (k.shape[1], -1)), k, v, cached).flatten(1, 2)


def sdpa(backend: str) -> Callable[..., Any]:
    from torch.nn.attention import SDPBackend, sdpa_kernel

    def attend(q: Tensor, k: Tensor, v: Tensor, *, is_causal: bool = False) -> Tensor:
        with sdpa_kernel(getattr(SDPBackend, backend)):
            return eager(q, k, v, is_causal=is_causal)

    return attend


def efficient() -> Callable[..., Any]:
    """SDPA's only fused kernel for heads over 256. It has no grouped heads."""
    attend = sdpa("EFFICIENT_ATTENTION")
    return lambda q, k, v, **options: attend(
        q, *(x.repeat_interleave(q.shape[1] // k.shape[1], 1) for x in (k, v)), **options
    )


class _IgnoreSinks(torch.autograd.Function):
    """Lets a benchmark ask for the sinks' gradient, which is then a stand-in that costs no kernel."""

    @staticmethod
    def forward(ctx: Any, out: Tensor, sinks: Tensor) -> Tensor:
        ctx.stand_in = sinks.detach()
        return out.view_as(out)

    @staticmethod
    def backward(ctx: Any, dout: Tensor) -> tuple[Tensor, Tensor]:
        return dout, ctx.stand_in


def without_sinks() -> Callable[..., Any]:
    """The same call without its sinks, on whichever back end that takes."""
    return lambda *arguments, sinks, **options: _IgnoreSinks.apply(attention(*arguments, **options), sinks)


def flex() -> Callable[..., Any]:
    """Compiled FlexAttention, causal. Its block mask is built once, outside the timed calls."""
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    compiled = torch.compile(flex_attention, dynamic=False)

    @functools.cache
    def rules(tokens: int, left: int | None, softcap: float | None, bounds: Tensor | None) -> tuple[Any, Any]:
        sequence = None if bounds is None else torch.bucketize(torch.arange(tokens).to(bounds), bounds, right=True)

        def sees(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
            visible = key <= query if left is None else (key <= query) & (key >= query - left)
            return visible if sequence is None else visible & (sequence[query] == sequence[key])

        capping = None if softcap is None else lambda score, b, h, query, key: softcap * torch.tanh(score / softcap)
        return capping, create_block_mask(sees, None, None, tokens, tokens)

    def attend(q: Tensor, k: Tensor, v: Tensor, *packing: Any, is_causal: bool, **options: Any) -> Any:
        if packing:
            q, k, v = (x.transpose(0, 1)[None] for x in (q, k, v))
        left, bounds = options.get("window", (None,))[0], packing[0] if packing else None
        out = compiled(q, k, v, *rules(q.shape[2], left, options.get("softcap"), bounds), enable_gqa=True)
        return out[0].transpose(0, 1) if packing else out

    return attend
