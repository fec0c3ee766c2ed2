"""Attention's primitives and their derivative.

The kernels see one layout, (B, H, S, D). Packed tokens are a batch of one, and a cache has a page for each batch entry.
They take the `Rules` last.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from tilewright._ops.attention import dropout, flops
from tilewright._runtime.layout import fresh_like, unit_stride
from tilewright._runtime.primitive import primitive

_CONTEXT = "Tensor? mask, Tensor? slopes, Tensor? seed, Tensor? cu_q, Tensor? cu_k"
_SCORING = "SymInt left, SymInt right, float? scale, float softcap"
_OPTIONS = f"SymInt max_q, SymInt max_k, bool bottom_right, float dropout_p, {_SCORING}"


class Rules(NamedTuple):
    max_q: int  # no sequence has more queries
    max_k: int
    left: int  # how far a query sees each way
    right: int
    bottom_right: int  # 1 if the last query lines up with the last key; 0 if the first ones do
    scale: float
    softcap: float  # 0 for none
    drop_below: int
    keep_gain: float

    def limits(self, queries: int, keys: int) -> tuple[int, int, int]:
        """`left` and `right`, small enough for 32-bit arithmetic, and `bottom_right`."""
        longest = max(queries, keys)
        return min(self.left, longest), min(self.right, longest), self.bottom_right


def _rules(
    q: Tensor,
    max_q: int,
    max_k: int,
    bottom_right: bool,
    dropout_p: float,
    left: int,
    right: int,
    scale: float | None,
    softcap: float,
) -> Rules:
    scale = (q.shape[-1] or 1) ** -0.5 if scale is None else scale
    dropping = dropout.threshold(dropout_p), dropout.gain(dropout_p)
    return Rules(max_q, max_k, left, right, int(bottom_right), scale, softcap, *dropping)


def _heads_first(x: Tensor) -> Tensor:
    strides = x.stride()
    if strides[-1] != 1:
        x = unit_stride(x)
    return x if len(strides) == 4 else x.transpose(0, 1).unsqueeze(0)


def _fresh(like: Tensor, width: int) -> Tensor:
    """An empty tensor with this head size, and with heads inside tokens in memory if `like` has them so."""
    shape, strides = like.shape, like.stride()
    if shape[-1] == width and strides[-1] == 1 and like.is_contiguous():
        return torch.empty_like(like)
    if len(shape) == 4 and 0 < strides[1] < strides[2]:
        batch, heads, tokens, _ = shape
        return like.new_empty_strided((batch, heads, tokens, width), (tokens * heads * width, width, heads * width, 1))
    return like.new_empty((*shape[:-1], width))


def _index(x: Tensor | None) -> Tensor | None:
    if x is None:
        return None
    return unit_stride(x) if x.dtype in (torch.int32, torch.int64) else x.to(torch.int32).contiguous()


def _slopes(slopes: Tensor | None, sequences: int) -> Tensor | None:
    return None if slopes is None else slopes.float().contiguous().expand(sequences, -1)


def _context(q: Tensor, k: Tensor, *tensors: Any) -> tuple[Tensor | None, ...]:
    mask, slopes, seed, cu_q, cu_k = tensors
    if mask is None and slopes is None and cu_q is None:
        return tensors
    mask = None if mask is None else mask.expand(*q.shape[:3], k.shape[2])
    return mask, _slopes(slopes, q.shape[0] if cu_q is None else cu_q.shape[0] - 1), seed, _index(cu_q), _index(cu_k)


@primitive(
    f"attention(Tensor q, Tensor k, Tensor v, {_CONTEXT}, {_OPTIONS}) -> (Tensor, Tensor, Tensor?)", flops=flops.forward
)
def forward(kernels: Any, q: Tensor, k: Tensor, v: Tensor, *rest: Any) -> tuple[Tensor, Tensor, Tensor | None]:
    """The output, the (B, H, S) LSE, and with an additive mask the part of the LSE that rounding lost.

    A mask value such as -1e38 swallows the logarithm of the row's sum, which backward needs.
    """
    out = _fresh(q, v.shape[-1])
    q, k, v, mask = _heads_first(q), _heads_first(k), _heads_first(v), rest[0]
    lse = q.new_empty(q.shape[:3], dtype=torch.float32)
    residue = fresh_like(lse) if mask is not None and mask.is_floating_point() else None
    context = _context(q, k, *rest[:5])
    kernels.attention_forward(q, k, v, *context, _heads_first(out), lse, residue, *_rules(q, *rest[5:]))
    return out, lse, residue


@primitive(
    "attention_backward(Tensor dout, Tensor? dlse, Tensor out, Tensor lse, Tensor? residue, Tensor q, Tensor k,"
    f" Tensor v, {_CONTEXT}, bool want_dscores, bool want_dslopes, {_OPTIONS})"
    " -> (Tensor, Tensor, Tensor, Tensor?, Tensor?)",
    flops=flops.backward,
)
def backward(
    kernels: Any,
    dout: Tensor,
    dlse: Tensor | None,
    out: Tensor,
    lse: Tensor,
    residue: Tensor | None,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *rest: Any,
) -> tuple[Any, ...]:
    """The gradients of q, k and v; that of the scores, for the mask; and each query's share of its slope's."""
    grads = [_fresh(x, x.shape[-1]) for x in (q, k, v)]
    q, k, v, out, dout = map(_heads_first, (q, k, v, out, dout))
    dscores = lse.new_zeros((*lse.shape, k.shape[2])) if rest[5] else None
    dslopes = lse.new_zeros(lse.shape) if rest[6] else None
    saved = (dout, None if dlse is None else dlse.contiguous(), out, lse, residue)
    results = (*map(_heads_first, grads), dscores, dslopes)
    kernels.attention_backward(q, k, v, *_context(q, k, *rest[:5]), *saved, *results, *_rules(q, *rest[7:]))
    return *grads, dscores, dslopes


@primitive(
    "paged_attention(Tensor q, Tensor k_cache, Tensor v_cache, Tensor page_table, Tensor kv_lens, Tensor? cu_q,"
    f" Tensor? slopes, {_SCORING}) -> (Tensor, Tensor)",
    flops=flops.paged,
)
def paged(
    kernels: Any,
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    page_table: Tensor,
    kv_lens: Tensor,
    cu_q: Tensor | None,
    slopes: Tensor | None,
    *scoring: Any,
) -> tuple[Tensor, Tensor]:
    """The output, and the LSE: (1, H, tokens) with `cu_q`, and (requests, H, 1) without."""
    result = _fresh(q, v_cache.shape[-1])
    q, out = (unit_stride(x).unsqueeze(2) if cu_q is None else _heads_first(x) for x in (q, result))
    k, v = unit_stride(k_cache).transpose(1, 2), unit_stride(v_cache).transpose(1, 2)
    lse = q.new_empty(q.shape[:3], dtype=torch.float32)
    rules = _rules(q, q.shape[2], page_table.shape[1] * k.shape[2], True, 0.0, *scoring)
    context = (_slopes(slopes, kv_lens.shape[0]), _index(cu_q), _index(page_table), _index(kv_lens))
    kernels.attention_paged(q, k, v, *context, out, lse, *rules)
    return result, lse


def _save(ctx: Any, arguments: tuple[Any, ...], results: tuple[Any, ...]) -> tuple[Any, ...]:
    ctx.options = arguments[8:]
    return *results, *arguments[:8]


def _backward(ctx: Any, saved: tuple[Any, ...], dout: Tensor | None, dlse: Tensor | None, _: Any) -> tuple[Any, ...]:
    out, mask, slopes, cu_q = saved[0], saved[6], saved[7], saved[9]
    dout = torch.zeros_like(out) if dout is None else dout
    *grads, dscores, dslopes = backward(ctx.route, dout, dlse, *saved, *ctx.needs_input_grad[3:5], *ctx.options)
    if dslopes is not None and cu_q is not None and slopes.ndim == 2:
        running = torch.nn.functional.pad(dslopes[0].T.double().cumsum(0), (0, 0, 1, 0))
        dslopes = running[cu_q.long().clamp(0, dslopes.shape[2])].diff(dim=0)
    elif dslopes is not None:
        dslopes = dslopes.sum(2).sum_to_size(slopes.shape)
    return *grads, None if dscores is None else dscores.sum_to_size(mask.shape), dslopes


forward.differentiate(_save, _backward)
