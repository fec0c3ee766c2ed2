"""Attention for one query a request. The LSE is in base 2."""

import functools
from typing import Any

import torch
from torch import Tensor

from tilewright._runtime import checks
from tilewright.compat.flashinfer import _attention, _batches, _layouts

__all__ = [
    "BatchDecodeWithPagedKVCacheWrapper",
    "CUDAGraphBatchDecodeWithPagedKVCacheWrapper",
    "single_decode_with_kv_cache",
]


@_attention.inference
def single_decode_with_kv_cache(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    kv_layout: str = "NHD",
    pos_encoding_mode: str = "NONE",
    use_tensor_cores: bool = False,
    q_scale: float | None = None,
    k_scale: float | None = None,
    v_scale: float | None = None,
    window_left: int = -1,
    logits_soft_cap: float | None = None,
    sm_scale: float | None = None,
    rope_scale: float | None = None,
    rope_theta: float | None = None,
    return_lse: bool = False,
) -> Any:
    """q: (H, D). k, v: (keys, KV heads, D), or (KV heads, keys, D) for HND. Returns (H, Dv), and maybe the (H,) LSE."""
    op = "single_decode_with_kv_cache"
    variant = _attention.Variant(
        op, True, pos_encoding_mode, sm_scale, window_left, logits_soft_cap, rope_scale, rope_theta
    )
    checks.floating(op, "q", q)
    q = _layouts.tokens_first(op, "q", q, "NHD", 2)
    k, v = _layouts.tokens_first(op, "k", k, kv_layout, 3), _layouts.tokens_first(op, "v", v, kv_layout, 3)
    result = _attention.attend(variant.for_call(q, q_scale, k_scale), q[None], k, v, None, return_lse)
    return _attention.deliver(op, (result[0][0], result[1][0]) if return_lse else result[0], v_scale)


class BatchDecodeWithPagedKVCacheWrapper(_batches.PagedWrapper):
    """Decoding on a paged cache: `plan` once for a step, then `run` for each layer."""

    def __init__(
        self,
        float_workspace_buffer: Tensor,
        kv_layout: str = "NHD",
        use_cuda_graph: bool = False,
        use_tensor_cores: bool = False,
        paged_kv_indptr_buffer: Tensor | None = None,
        paged_kv_indices_buffer: Tensor | None = None,
        paged_kv_last_page_len_buffer: Tensor | None = None,
        backend: str = "auto",
        jit_args: Any = None,
    ) -> None:
        super().__init__(float_workspace_buffer, kv_layout, use_cuda_graph, paged_kv_indices_buffer)
        _attention.refuse(self._op, jit_args=jit_args)
        self.use_tensor_cores = use_tensor_cores

    def plan(
        self,
        indptr: Tensor,
        indices: Tensor,
        last_page_len: Tensor,
        num_qo_heads: int,
        num_kv_heads: int,
        head_dim: int,
        page_size: int,
        pos_encoding_mode: str = "NONE",
        window_left: int = -1,
        logits_soft_cap: float | None = None,
        q_data_type: str | torch.dtype | None = "float16",
        kv_data_type: str | torch.dtype | None = None,
        o_data_type: str | torch.dtype | None = None,
        data_type: str | torch.dtype | None = None,
        sm_scale: float | None = None,
        rope_scale: float | None = None,
        rope_theta: float | None = None,
        non_blocking: bool = True,
        block_tables: Tensor | None = None,
        seq_lens: Tensor | None = None,
        fixed_split_size: int | None = None,
        disable_split_kv: bool = False,
    ) -> None:
        """Request i has the pages `indices[indptr[i]:indptr[i + 1]]`, with `last_page_len[i]` tokens in the last."""
        variant = _attention.Variant(
            self._op, True, pos_encoding_mode, sm_scale, window_left, logits_soft_cap, rope_scale, rope_theta
        )
        paging, heads = (indptr, indices, last_page_len, page_size), (num_qo_heads, num_kv_heads, head_dim)
        self._plan_paged(variant, None, paging, heads, (None, None), o_data_type, seq_lens)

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
        q_len_per_req: int | None = 1,
    ) -> Any:
        """q: (requests, H, D). Returns (requests, H, Dv), and with `return_lse` also the (requests, H) LSE."""
        _attention.refuse(self._op, sinks=sinks, q_len_per_req=None if q_len_per_req == 1 else q_len_per_req)
        result, dtype = self._run_paged(
            q, paged_kv_cache, args, (q_scale, k_scale, window_left), return_lse, decoding=True
        )
        return _attention.deliver(self._op, result, v_scale, dtype, out, lse)

    run_return_lse = functools.partialmethod(run, return_lse=True)


class CUDAGraphBatchDecodeWithPagedKVCacheWrapper(BatchDecodeWithPagedKVCacheWrapper):
    """`BatchDecodeWithPagedKVCacheWrapper` with `use_cuda_graph=True`."""

    def __init__(
        self,
        workspace_buffer: Tensor,
        indptr_buffer: Tensor,
        indices_buffer: Tensor,
        last_page_len_buffer: Tensor,
        kv_layout: str = "NHD",
        use_tensor_cores: bool = False,
    ) -> None:
        buffers = indptr_buffer, indices_buffer, last_page_len_buffer
        super().__init__(workspace_buffer, kv_layout, True, use_tensor_cores, *buffers)
