"""Attention for many queries a request. The causal mask is aligned bottom-right, and the LSE is in base 2."""

import functools
from typing import Any

import torch
from torch import Tensor

from tilewright._runtime import checks
from tilewright.compat.flashinfer import _attention, _batches, _layouts

__all__ = [
    "BatchPrefillWithPagedKVCacheWrapper",
    "BatchPrefillWithRaggedKVCacheWrapper",
    "single_prefill_with_kv_cache",
    "single_prefill_with_kv_cache_return_lse",
]


@_attention.inference
def single_prefill_with_kv_cache(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    scale_q: Tensor | None = None,
    scale_k: Tensor | None = None,
    scale_v: Tensor | None = None,
    o_dtype: torch.dtype | None = None,
    custom_mask: Tensor | None = None,
    packed_custom_mask: Tensor | None = None,
    causal: bool = False,
    kv_layout: str = "NHD",
    pos_encoding_mode: str = "NONE",
    use_fp16_qk_reduction: bool = False,
    sm_scale: float | None = None,
    window_left: int = -1,
    logits_soft_cap: float | None = None,
    rope_scale: float | None = None,
    rope_theta: float | None = None,
    backend: str = "auto",
    return_lse: bool = False,
) -> Any:
    """q: (queries, H, D). k, v: (keys, KV heads, D), or (KV heads, keys, D) for HND. A mask replaces `causal`."""
    op = "single_prefill_with_kv_cache"
    _attention.refuse(op, scale_q=scale_q, scale_k=scale_k, scale_v=scale_v)
    variant = _attention.Variant(
        op, causal, pos_encoding_mode, sm_scale, window_left, logits_soft_cap, rope_scale, rope_theta
    )
    checks.floating(op, "q", q)
    q = _layouts.tokens_first(op, "q", q, "NHD", 3)
    k, v = _layouts.tokens_first(op, "k", k, kv_layout, 3), _layouts.tokens_first(op, "v", v, kv_layout, 3)
    masks = _attention.unpack_mask(op, custom_mask, packed_custom_mask, [(q.shape[0], k.shape[0])])
    result = _attention.attend(variant, q, k, v, masks[0] if masks else None, return_lse)
    return _attention.deliver(op, result, dtype=_attention.as_dtype(op, "o_dtype", o_dtype))


single_prefill_with_kv_cache_return_lse = functools.partial(single_prefill_with_kv_cache, return_lse=True)


class BatchPrefillWithPagedKVCacheWrapper(_batches.PagedWrapper):
    """Prefill on a paged cache: `plan` once for a batch, then `run` for each layer."""

    def __init__(
        self,
        float_workspace_buffer: Tensor,
        kv_layout: str = "NHD",
        use_cuda_graph: bool = False,
        qo_indptr_buf: Tensor | None = None,
        paged_kv_indptr_buf: Tensor | None = None,
        paged_kv_indices_buf: Tensor | None = None,
        paged_kv_last_page_len_buf: Tensor | None = None,
        custom_mask_buf: Tensor | None = None,
        mask_indptr_buf: Tensor | None = None,
        backend: str = "auto",
        jit_args: Any = None,
        jit_kwargs: Any = None,
    ) -> None:
        super().__init__(float_workspace_buffer, kv_layout, use_cuda_graph, paged_kv_indices_buf)
        _attention.refuse(self._op, jit_args=jit_args, jit_kwargs=jit_kwargs)

    def plan(
        self,
        qo_indptr: Tensor,
        paged_kv_indptr: Tensor,
        paged_kv_indices: Tensor,
        paged_kv_last_page_len: Tensor,
        num_qo_heads: int,
        num_kv_heads: int,
        head_dim_qk: int,
        page_size: int,
        head_dim_vo: int | None = None,
        custom_mask: Tensor | None = None,
        packed_custom_mask: Tensor | None = None,
        causal: bool = False,
        pos_encoding_mode: str = "NONE",
        use_fp16_qk_reduction: bool = False,
        sm_scale: float | None = None,
        window_left: int = -1,
        logits_soft_cap: float | None = None,
        rope_scale: float | None = None,
        rope_theta: float | None = None,
        q_data_type: str | torch.dtype = "float16",
        kv_data_type: str | torch.dtype | None = None,
        o_data_type: str | torch.dtype | None = None,
        non_blocking: bool = True,
        prefix_len_ptr: Tensor | None = None,
        token_pos_in_items_ptr: Tensor | None = None,
        token_pos_in_items_len: int = 0,
        max_item_len_ptr: Tensor | None = None,
        seq_lens: Tensor | None = None,
        seq_lens_q: Tensor | None = None,
        block_tables: Tensor | None = None,
        max_token_per_sequence: int | None = None,
        max_sequence_kv: int | None = None,
        fixed_split_size: int | None = None,
        disable_split_kv: bool = False,
    ) -> None:
        """Request i has the queries from `qo_indptr[i]`, and the pages from `paged_kv_indices[paged_kv_indptr[i]]`."""
        _attention.refuse(
            self._op,
            prefix_len_ptr=prefix_len_ptr,
            token_pos_in_items_ptr=token_pos_in_items_ptr,
            max_item_len_ptr=max_item_len_ptr,
        )
        _layouts.count_segments(self._op, "qo_indptr", qo_indptr)
        variant = _attention.Variant(
            self._op, causal, pos_encoding_mode, sm_scale, window_left, logits_soft_cap, rope_scale, rope_theta
        )
        paging = paged_kv_indptr, paged_kv_indices, paged_kv_last_page_len, page_size
        heads, masks = (num_qo_heads, num_kv_heads, head_dim_qk), (custom_mask, packed_custom_mask)
        self._plan_paged(variant, qo_indptr, paging, heads, masks, o_data_type, seq_lens)

    @_attention.inference
    def run(
        self,
        q: Tensor,
        paged_kv_cache: _layouts.PagedCache,
        *args: Any,
        q_scale: float | None = None,
        k_scale: float | None = None,
        v_scale: float | None = None,
        out: Tensor | None = None,
        lse: Tensor | None = None,
        return_lse: bool = False,
        enable_pdl: bool | None = None,
        window_left: int | None = None,
        sinks: Tensor | None = None,
    ) -> Any:
        """q: (queries, H, D). Returns (queries, H, Dv), and with `return_lse` also the (queries, H) LSE."""
        _attention.refuse(self._op, sinks=sinks)
        result, dtype = self._run_paged(
            q, paged_kv_cache, args, (q_scale, k_scale, window_left), return_lse, decoding=False
        )
        return _attention.deliver(self._op, result, v_scale, dtype, out, lse)

    run_return_lse = functools.partialmethod(run, return_lse=True)


class BatchPrefillWithRaggedKVCacheWrapper(_batches.RaggedWrapper):
    """Prefill on keys and values that are packed end to end: `plan` once for a batch, then `run` for each layer."""

    def __init__(
        self,
        float_workspace_buffer: Tensor,
        kv_layout: str = "NHD",
        use_cuda_graph: bool = False,
        qo_indptr_buf: Tensor | None = None,
        kv_indptr_buf: Tensor | None = None,
        custom_mask_buf: Tensor | None = None,
        mask_indptr_buf: Tensor | None = None,
        backend: str = "auto",
        jit_args: Any = None,
        jit_kwargs: Any = None,
    ) -> None:
        super().__init__(float_workspace_buffer, kv_layout, use_cuda_graph)
        _attention.refuse(self._op, jit_args=jit_args, jit_kwargs=jit_kwargs)

    def plan(
        self,
        qo_indptr: Tensor,
        kv_indptr: Tensor,
        num_qo_heads: int,
        num_kv_heads: int,
        head_dim_qk: int,
        head_dim_vo: int | None = None,
        custom_mask: Tensor | None = None,
        packed_custom_mask: Tensor | None = None,
        causal: bool = False,
        pos_encoding_mode: str = "NONE",
        use_fp16_qk_reduction: bool = False,
        window_left: int = -1,
        logits_soft_cap: float | None = None,
        sm_scale: float | None = None,
        rope_scale: float | None = None,
        rope_theta: float | None = None,
        q_data_type: str | torch.dtype = "float16",
        kv_data_type: str | torch.dtype | None = None,
        o_data_type: str | torch.dtype | None = None,
        non_blocking: bool = True,
        prefix_len_ptr: Tensor | None = None,
        token_pos_in_items_ptr: Tensor | None = None,
        token_pos_in_items_len: int = 0,
        max_item_len_ptr: Tensor | None = None,
        fixed_split_size: int | None = None,
        disable_split_kv: bool = False,
        seq_lens: Tensor | None = None,
        seq_lens_q: Tensor | None = None,
        max_token_per_sequence: int | None = None,
        max_sequence_kv: int | None = None,
        v_indptr: Tensor | None = None,
        o_indptr: Tensor | None = None,
    ) -> None:
        """Request i has the queries from `qo_indptr[i]` and the keys from `kv_indptr[i]`."""
        _attention.refuse(
            self._op,
            prefix_len_ptr=prefix_len_ptr,
            token_pos_in_items_ptr=token_pos_in_items_ptr,
            max_item_len_ptr=max_item_len_ptr,
        )
        _attention.refuse(self._op, v_indptr=v_indptr, o_indptr=o_indptr)
        variant = _attention.Variant(
            self._op, causal, pos_encoding_mode, sm_scale, window_left, logits_soft_cap, rope_scale, rope_theta
        )
        heads, masks = (num_qo_heads, num_kv_heads, head_dim_qk), (custom_mask, packed_custom_mask)
        self._plan_ragged(variant, qo_indptr, kv_indptr, heads, masks, o_data_type)

    @_attention.inference
    def run(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        *args: Any,
        q_scale: float | None = None,
        k_scale: float | None = None,
        v_scale: float | None = None,
        o_scale: float | None = None,
        out: Tensor | None = None,
        lse: Tensor | None = None,
        return_lse: bool = False,
        enable_pdl: bool | None = None,
    ) -> Any:
        """q: (queries, H, D). k, v: (keys, KV heads, D), or (KV heads, keys, D) for HND."""
        _attention.refuse(self._op, o_scale=o_scale)
        result, dtype = self._run_ragged(q, k, v, args, (q_scale, k_scale), return_lse)
        return _attention.deliver(self._op, result, v_scale, dtype, out, lse)

    run_return_lse = functools.partialmethod(run, return_lse=True)
