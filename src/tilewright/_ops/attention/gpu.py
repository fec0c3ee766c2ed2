"""Attention's entry points on a GPU. Each gives its call to the Hopper kernels or to the portable ones."""

from typing import Any

import torch
from torch import Tensor

from tilewright._ops.attention import gpu_portable, gpu_portable_backward, indices
from tilewright._ops.attention.gpu_sinks import sum_sink_gradients
from tilewright._ops.attention.primitives import AttentionParams
from tilewright._ops.attention.tuning import (
    is_aligned,
    suits_hopper,
)
from tilewright._runtime.targets import target_of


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
        gpu_portable.forward(q, k, v, out, lse, params, cu_q=cu_q, cu_k=cu_k, residue=residue, **scoring)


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
        gpu_portable.forward(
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
    context, saved = (mask, slopes, sinks, seed, cu_q, cu_k), (out, lse, residue)
    gpu_portable_backward.backward(
        q, k, v, *context, dout, dlse, *saved, (dq, dk, dv), dscores, dslopes, dsinks, params
    )
