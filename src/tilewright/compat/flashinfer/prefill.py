"""Attention for many queries a request. The causal mask is aligned bottom-right, and the LSE is in base 2."""

import functools
from typing import Any

import torch
from torch import Tensor

from tilewright.compat.flashinfer import _attention, _batches, _layouts
from tilewright.compat.flashinfer._attention import Delivery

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
    kv_cache_sf: Any = None,
    k_scale: float | None = None,
    v_scale: float | None = None,
) -> Any:
    """q: (queries, H, D). k, v: (keys, KV heads, D), or (KV heads, keys, D) for HND. A mask replaces `causal`."""
    op = "single_prefill_with_kv_cache"
    _attention.refuse(op, scale_q=scale_q, scale_k=scale_k, scale_v=scale_v, kv_cache_sf=kv_cache_sf)
    variant = _attention.Variant(
        op, causal, pos_encoding_mode, sm_scale, window_left, logits_soft_cap, rope_scale, rope_theta
    )
    dtype = _attention.as_dtype(op, "o_dtype", o_dtype)
    q = _layouts.tokens_first(op, "q", _attention.widened_queries(op, q, dtype), "NHD", 3)
    k, v = _layouts.tokens_first(op, "k", k, kv_layout, 3), _layouts.tokens_first(op, "v", v, kv_layout, 3)
    masks = _attention.unpack_mask(op, custom_mask, packed_custom_mask, [(q.shape[0], k.shape[0])])
    result = _attention.attend(variant.for_call(q, None, k_scale), q, k, v, masks[0] if masks else None, return_lse)
    return Delivery(op, return_lse, v_scale).of(result, dtype)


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
        variant_owns_mask: bool = False,
        max_total_num_rows: int | None = None,
        *,
        batch_invariant: bool = False,
    ) -> None:
        super().__init__(float_workspace_buffer, kv_layout, use_cuda_graph, paged_kv_indices_buf)
        _attention.refuse(self._op, jit_args=jit_args, jit_kwargs=jit_kwargs)
        _attention.refuse(self._op, variant_owns_mask=variant_owns_mask, batch_invariant=batch_invariant)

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
        uniform_q_len: int | None = None,
        use_token_head_sf: bool = False,
        *,
        v_sf_swizzled: bool = False,
        has_sinks: bool | None = None,
    ) -> None:
        """Request i has the queries from `qo_indptr[i]`, and the pages from `paged_kv_indices[paged_kv_indptr[i]]`."""
        _attention.refuse(
            self._op,
            prefix_len_ptr=prefix_len_ptr,
            token_pos_in_items_ptr=token_pos_in_items_ptr,
            max_item_len_ptr=max_item_len_ptr,
            use_token_head_sf=use_token_head_sf,
            v_sf_swizzled=v_sf_swizzled,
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
        lse_base: str = "log2",
        lse_layout: str = "NH",
        enable_pdl: bool | None = None,
        window_left: int | None = None,
        sinks: Tensor | None = None,
        kv_cache_sf: Any = None,
        skip_softmax_threshold_scale_factor: float | None = None,
        use_fp16_softmax: bool | None = None,
        uses_spcompress: bool | None = None,
    ) -> Any:
        """q: (queries, H, D). Returns (queries, H, Dv), and with `return_lse` also the (queries, H) LSE."""
        _attention.refuse(self._op, kv_cache_sf=kv_cache_sf)
        delivery = Delivery(self._op, return_lse, v_scale, out, lse, sinks, lse_base, lse_layout)
        return self._run_paged(q, paged_kv_cache, args, (q_scale, k_scale, window_left), delivery, decoding=False)

    run_return_lse = functools.partialmethod(run, return_lse=True)
    begin_forward = plan

    def forward(
        self,
        q: Tensor,
        paged_kv_cache: _layouts.PagedCache,
        causal: bool = False,
        pos_encoding_mode: str = "NONE",
        use_fp16_qk_reduction: bool = False,
        k_scale: float | None = None,
        v_scale: float | None = None,
        window_left: int = -1,
        logits_soft_cap: float | None = None,
        sm_scale: float | None = None,
        rope_scale: float | None = None,
        rope_theta: float | None = None,
    ) -> Any:
        """The older `run`. These options replace the plan's, defaults included."""
        self._replace_options(
            pos_encoding_mode, sm_scale, window_left, logits_soft_cap, rope_scale, rope_theta, causal=causal
        )
        return self.run(q, paged_kv_cache, k_scale=k_scale, v_scale=v_scale)

    def forward_return_lse(
        self,
        q: Tensor,
        paged_kv_cache: _layouts.PagedCache,
        causal: bool = False,
        pos_encoding_mode: str = "NONE",
        use_fp16_qk_reduction: bool = False,
        k_scale: float | None = None,
        v_scale: float | None = None,
        window_left: int = -1,
        logits_soft_cap: float | None = None,
        sm_scale: float | None = None,
        rope_scale: float | None = None,
        rope_theta: float | None = None,
    ) -> Any:
        """The older `run_return_lse`. These options replace the plan's, defaults included."""
        self._replace_options(
            pos_encoding_mode, sm_scale, window_left, logits_soft_cap, rope_scale, rope_theta, causal=causal
        )
        return self.run_return_lse(q, paged_kv_cache, k_scale=k_scale, v_scale=v_scale)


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
        variant_owns_mask: bool = False,
        *,
        batch_invariant: bool = False,
    ) -> None:
        super().__init__(float_workspace_buffer, kv_layout, use_cuda_graph)
        _attention.refuse(self._op, jit_args=jit_args, jit_kwargs=jit_kwargs)
        _attention.refuse(self._op, variant_owns_mask=variant_owns_mask, batch_invariant=batch_invariant)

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
        qo_indptr_cpu: Tensor | None = None,
        kv_indptr_cpu: Tensor | None = None,
        uniform_q_len: int | None = None,
        use_token_head_sf: bool = False,
        *,
        has_sinks: bool | None = None,
    ) -> None:
        """Request i has the queries from `qo_indptr[i]` and the keys from `kv_indptr[i]`."""
        _attention.refuse(
            self._op,
            prefix_len_ptr=prefix_len_ptr,
            token_pos_in_items_ptr=token_pos_in_items_ptr,
            max_item_len_ptr=max_item_len_ptr,
        )
        _attention.refuse(self._op, v_indptr=v_indptr, o_indptr=o_indptr, use_token_head_sf=use_token_head_sf)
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
        lse_base: str = "log2",
        lse_layout: str = "NH",
        enable_pdl: bool | None = None,
        kv_cache_sf: Any = None,
    ) -> Any:
        """q: (queries, H, D). k, v: (keys, KV heads, D), or (KV heads, keys, D) for HND."""
        _attention.refuse(self._op, o_scale=o_scale, kv_cache_sf=kv_cache_sf)
        delivery = Delivery(self._op, return_lse, v_scale, out, lse, None, lse_base, lse_layout)
        return self._run_ragged(q, k, v, args, (q_scale, k_scale), delivery)

    run_return_lse = functools.partialmethod(run, return_lse=True)
    begin_forward = plan

    def forward(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        causal: bool = False,
        pos_encoding_mode: str = "NONE",
        use_fp16_qk_reduction: bool = False,
        window_left: int = -1,
        logits_soft_cap: float | None = None,
        sm_scale: float | None = None,
        rope_scale: float | None = None,
        rope_theta: float | None = None,
    ) -> Any:
        """The older `run`. These options replace the plan's, defaults included."""
        self._replace_options(
            pos_encoding_mode, sm_scale, window_left, logits_soft_cap, rope_scale, rope_theta, causal=causal
        )
        return self.run(q, k, v)

    def forward_return_lse(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        causal: bool = False,
        pos_encoding_mode: str = "NONE",
        use_fp16_qk_reduction: bool = False,
        window_left: int = -1,
        logits_soft_cap: float | None = None,
        sm_scale: float | None = None,
        rope_scale: float | None = None,
        rope_theta: float | None = None,
    ) -> Any:
        """The older `run_return_lse`. These options replace the plan's, defaults included."""
        self._replace_options(
            pos_encoding_mode, sm_scale, window_left, logits_soft_cap, rope_scale, rope_theta, causal=causal
        )
        return self.run_return_lse(q, k, v)
