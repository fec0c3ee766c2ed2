"""Attention's primitives and their derivative.

The kernels see one layout, (B, H, S, D). Packed tokens are a batch of one, and a cache has a page for each batch entry.
They take flat arguments, with the fields of `AttentionParams` last.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from tilewright._kernels import dropout
from tilewright._kernels.formats import float8
from tilewright._ops.attention import flops
from tilewright._runtime.layout import fresh_like, unit_stride
from tilewright._runtime.primitive import primitive

_CONTEXT = "Tensor? mask, Tensor? slopes, Tensor? sinks, Tensor? seed, Tensor? cu_q, Tensor? cu_k"
_SCORING = "SymInt left, SymInt right, float? scale, float softcap"
_OPTIONS = f"SymInt max_q, SymInt max_k, bool bottom_right, float dropout_p, {_SCORING}"


class AttentionParams(NamedTuple):
    """The scalars of a call. `Params` in cpu_problem.h has the same fields in the same order."""

    max_q: int  # no sequence has more queries
    max_k: int
    window_left: int  # how far a query sees each way
    window_right: int
    bottom_right: int  # 1 if the last query lines up with the last key; 0 if the first ones do
    scale: float
    softcap: float  # 0 for none
    drop_below: int  # `dropout.threshold`
    keep_gain: float  # `dropout.gain`

    def limits(self, queries: int, keys: int) -> tuple[int, int, int]:
        """The window's sides, small enough for 32-bit arithmetic, and `bottom_right`."""
        longest = max(queries, keys)
        return min(self.window_left, longest), min(self.window_right, longest), self.bottom_right


def _params(
    q: Tensor,
    max_q: int,
    max_k: int,
    bottom_right: bool,
    dropout_p: float,
    left: int,
    right: int,
    scale: float | None,
    softcap: float,
) -> AttentionParams:
    scale = (q.shape[-1] or 1) ** -0.5 if scale is None else scale
    drop_below, keep_gain = dropout.threshold(dropout_p), dropout.gain(dropout_p)
    return AttentionParams(max_q, max_k, left, right, int(bottom_right), scale, softcap, drop_below, keep_gain)


def _heads_first(x: Tensor) -> Tensor:
    strides = x.stride()
    if strides[-1] != 1:
        x = unit_stride(x)
    return x if len(strides) == 4 else x.transpose(0, 1).unsqueeze(0)


def _fresh(like: Tensor, head_dim: int) -> Tensor:
    """An empty tensor with this head size, and with heads inside tokens in memory if `like` has them so."""
    shape, strides = like.shape, like.stride()
    if shape[-1] == head_dim and strides[-1] == 1 and like.is_contiguous():
        return torch.empty_like(like)
    if len(shape) == 4 and 0 < strides[1] < strides[2]:
        batch, heads, tokens, _ = shape
        return like.new_empty_strided(
            (batch, heads, tokens, head_dim), (tokens * heads * head_dim, head_dim, heads * head_dim, 1)
        )
    return like.new_empty((*shape[:-1], head_dim))


def _index(x: Tensor | None) -> Tensor | None:
    if x is None:
        return None
    return unit_stride(x) if x.dtype in (torch.int32, torch.int64) else x.to(torch.int32).contiguous()


def _slopes(slopes: Tensor | None, sequences: int) -> Tensor | None:
    return None if slopes is None else slopes.float().contiguous().expand(sequences, -1)


def _expand(
    q: Tensor, k: Tensor, mask: Tensor | None, slopes: Tensor | None, cu_q: Tensor | None
) -> tuple[Tensor | None, Tensor | None]:
    """The mask as (B, H, queries, keys), and the slopes as (sequences, H)."""
    mask = None if mask is None else mask.expand(*q.shape[:3], k.shape[2])
    return mask, _slopes(slopes, q.shape[0] if cu_q is None else cu_q.shape[0] - 1)


@primitive(
    f"attention(Tensor q, Tensor k, Tensor v, {_CONTEXT}, {_OPTIONS}) -> (Tensor, Tensor, Tensor?)", flops=flops.forward
)
def forward(
    kernels: Any,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    slopes: Tensor | None,
    sinks: Tensor | None,
    seed: Tensor | None,
    cu_q: Tensor | None,
    cu_k: Tensor | None,
    max_q: int,
    max_k: int,
    bottom_right: bool,
    dropout_p: float,
    left: int,
    right: int,
    scale: float | None,
    softcap: float,
) -> tuple[Tensor, Tensor, Tensor | None]:
    """The output, the (B, H, S) LSE, and with an additive mask the part of the LSE that rounding lost.

    A mask value such as -1e38 swallows the logarithm of the row's sum, which backward needs.
    """
    out = _fresh(q, v.shape[-1])
    q, k, v = _heads_first(q), _heads_first(k), _heads_first(v)
    if k.itemsize == 1:
        k, v = float8.for_kernels(k), float8.for_kernels(v)
    lse = q.new_empty(q.shape[:3], dtype=torch.float32)
    residue = fresh_like(lse) if mask is not None and mask.is_floating_point() else None
    if mask is not None or slopes is not None:
        mask, slopes = _expand(q, k, mask, slopes, cu_q)
    if cu_q is not None:
        cu_q, cu_k = _index(cu_q), _index(cu_k)
    params = _params(q, max_q, max_k, bottom_right, dropout_p, left, right, scale, softcap)
    sinks = None if sinks is None else sinks.contiguous()
    kernels.attention_forward(q, k, v, mask, slopes, sinks, seed, cu_q, cu_k, _heads_first(out), lse, residue, *params)
    return out, lse, residue


@primitive(
    "attention_backward(Tensor dout, Tensor? dlse, Tensor out, Tensor lse, Tensor? residue, Tensor q, Tensor k,"
    f" Tensor v, {_CONTEXT}, bool want_dscores, bool want_dslopes, bool want_dsinks, {_OPTIONS})"
    " -> (Tensor, Tensor, Tensor, Tensor?, Tensor?, Tensor?)",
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
    mask: Tensor | None,
    slopes: Tensor | None,
    sinks: Tensor | None,
    seed: Tensor | None,
    cu_q: Tensor | None,
    cu_k: Tensor | None,
    want_dscores: bool,
    want_dslopes: bool,
    want_dsinks: bool,
    max_q: int,
    max_k: int,
    bottom_right: bool,
    dropout_p: float,
    left: int,
    right: int,
    scale: float | None,
    softcap: float,
) -> tuple[Any, ...]:
    """The gradients of q, k and v; the scores', for the mask; each query's share of its slope's; and the sinks'."""
    grads = [_fresh(x, x.shape[-1]) for x in (q, k, v)]
    q, k, v, out, dout = map(_heads_first, (q, k, v, out, dout))
    dscores = lse.new_zeros((*lse.shape, k.shape[2])) if want_dscores else None
    dslopes = lse.new_zeros(lse.shape) if want_dslopes else None
    sinks = None if sinks is None else sinks.contiguous()
    dsinks = sinks.new_empty(sinks.shape) if want_dsinks and sinks is not None else None
    results = (*map(_heads_first, grads), dscores, dslopes, dsinks)
    dlse = None if dlse is None else dlse.contiguous()
    if mask is not None or slopes is not None:
        mask, slopes = _expand(q, k, mask, slopes, cu_q)
    if cu_q is not None:
        cu_q, cu_k = _index(cu_q), _index(cu_k)
    params = _params(q, max_q, max_k, bottom_right, dropout_p, left, right, scale, softcap)
    kernels.attention_backward(
        q, k, v, mask, slopes, sinks, seed, cu_q, cu_k, dout, dlse, out, lse, residue, *results, *params
    )
    return *grads, dscores, dslopes, dsinks


@primitive(
    "paged_attention(Tensor q, Tensor k_cache, Tensor v_cache, Tensor page_table, Tensor kv_lens, Tensor? cu_q,"
    f" Tensor? slopes, Tensor? sinks, {_SCORING}) -> (Tensor, Tensor)",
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
    sinks: Tensor | None,
    left: int,
    right: int,
    scale: float | None,
    softcap: float,
) -> tuple[Tensor, Tensor]:
    """The output, and the LSE: (1, H, tokens) with `cu_q`, and (requests, H, 1) without."""
    result = _fresh(q, v_cache.shape[-1])
    q, out = (unit_stride(x).unsqueeze(2) if cu_q is None else _heads_first(x) for x in (q, result))
    k, v = (float8.for_kernels(unit_stride(cache)).transpose(1, 2) for cache in (k_cache, v_cache))
    lse = q.new_empty(q.shape[:3], dtype=torch.float32)
    max_q, max_k = q.shape[2], page_table.shape[1] * k.shape[2]
    params = _params(
        q, max_q, max_k, bottom_right=True, dropout_p=0.0, left=left, right=right, scale=scale, softcap=softcap
    )
    slopes, sinks = _slopes(slopes, kv_lens.shape[0]), None if sinks is None else sinks.contiguous()
    kernels.attention_paged(
        q, k, v, slopes, sinks, _index(cu_q), _index(page_table), _index(kv_lens), out, lse, *params
    )
    return result, lse


def _save(ctx: Any, arguments: tuple[Any, ...], results: tuple[Any, ...]) -> tuple[Any, ...]:
    q, k, v, mask, slopes, sinks, seed, cu_q, cu_k, *ctx.options = arguments
    out, lse, residue = results
    return out, lse, residue, q, k, v, mask, slopes, sinks, seed, cu_q, cu_k


def _backward(ctx: Any, saved: tuple[Any, ...], dout: Tensor | None, dlse: Tensor | None, _: Any) -> tuple[Any, ...]:
    out, _lse, _residue, _q, _k, _v, mask, slopes, _sinks, _seed, cu_q, _cu_k = saved
    _want_dq, _want_dk, _want_dv, want_dmask, want_dslopes, want_dsinks, *_ = ctx.needs_input_grad
    dout = torch.zeros_like(out) if dout is None else dout
    wanted = (want_dmask, want_dslopes, want_dsinks)
    dq, dk, dv, dscores, dslopes, dsinks = backward(ctx.route, dout, dlse, *saved, *wanted, *ctx.options)
    if dslopes is not None and cu_q is not None and slopes.ndim == 2:
        running = torch.nn.functional.pad(dslopes[0].T.double().cumsum(0), (0, 0, 1, 0))
        dslopes = running[cu_q.long().clamp(0, dslopes.shape[2])].diff(dim=0)
    elif dslopes is not None:
        dslopes = dslopes.sum(2).sum_to_size(slopes.shape)
    return dq, dk, dv, None if dscores is None else dscores.sum_to_size(mask.shape), dslopes, dsinks


forward.differentiate(_save, _backward)
