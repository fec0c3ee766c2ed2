"""Attention for one query a request, or a few. The LSE is in base 2."""

import functools
import warnings
from typing import Any

import torch
from torch import Tensor

from tilewright._runtime import checks
from tilewright.compat.flashinfer import _attention, _batches, _layouts
from tilewright.compat.flashinfer._attention import Delivery

__all__ = [
    "BatchDecodeWithPagedKVCacheWrapper",
    "CUDAGraphBatchDecodeWithPagedKVCacheWrapper",
    "fast_decode_plan",
    "single_decode_with_kv_cache",
]

_MORE_ROWS = (
    "q has several rows for each planned request, and all past the batch are taken as padding; "
    "for several queries a request, pass q_len_per_req to plan()"
)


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
    return Delivery(op, return_lse, v_scale).of((result[0][0], result[1][0]) if return_lse else result[0])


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
        jit_kwargs: Any = None,
        *,
        batch_invariant: bool = False,
    ) -> None:
        super().__init__(float_workspace_buffer, kv_layout, use_cuda_graph, paged_kv_indices_buffer)
        _attention.refuse(self._op, jit_args=jit_args, jit_kwargs=jit_kwargs, batch_invariant=batch_invariant)
        self.use_tensor_cores, self._q_len_per_req = use_tensor_cores, 1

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
        q_len_per_req: int = 1,
        *,
        window_right: int = 0,
        is_causal: bool | None = None,
        use_token_head_sf: bool = False,
        v_sf_swizzled: bool = False,
        has_sinks: bool | None = None,
    ) -> None:
        """Request i has the pages `indices[indptr[i]:indptr[i + 1]]`, with `last_page_len[i]` tokens in the last.

        Its queries are its last `q_len_per_req` tokens. Each sees `window_right` later ones, or all for -1.
        """
        op = self._op
        _attention.refuse(op, use_token_head_sf=use_token_head_sf, v_sf_swizzled=v_sf_swizzled)
        queries = checks.integer(op, "q_len_per_req", q_len_per_req, 1)
        right = checks.integer(op, "window_right", window_right, -1)
        if self._use_cuda_graph and self._plan and queries != self._q_len_per_req:
            raise ValueError(f"{op}: with use_cuda_graph q_len_per_req must stay {self._q_len_per_req}; got {queries}")
        right = 0 if queries == 1 else -1 if is_causal is False and not right else right
        variant = _attention.Variant(
            op,
            not right,
            pos_encoding_mode,
            sm_scale,
            window_left,
            logits_soft_cap,
            rope_scale,
            rope_theta,
            right or -1,
        )
        paging, heads = (indptr, indices, last_page_len, page_size), (num_qo_heads, num_kv_heads, head_dim)
        self._plan_paged(variant, queries, paging, heads, (None, None), o_data_type, seq_lens)
        self._q_len_per_req = queries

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
        q_len_per_req: int | None = None,
        skip_softmax_threshold_scale_factor: float | None = None,
        kv_cache_sf: Any = None,
    ) -> Any:
        """q: (requests × q_len_per_req, H, D). Returns the same with Dv, and with `return_lse` also the LSE."""
        op = self._op
        _attention.refuse(op, kv_cache_sf=kv_cache_sf)
        if q_len_per_req is not None and q_len_per_req != self._q_len_per_req:
            raise ValueError(f"{op}: q_len_per_req must be the plan's, {self._q_len_per_req}; got {q_len_per_req}")
        self._check_rows(q)
        delivery, changes = Delivery(op, return_lse, v_scale, out, lse, sinks), (q_scale, k_scale, window_left)
        return self._run_paged(q, paged_kv_cache, args, changes, delivery, decoding=self._q_len_per_req == 1)

    def _check_rows(self, q: Any) -> None:
        """FlashInfer infers `q_len_per_req` from the rows of `q`, whereas to the kernels further rows are padding."""
        planned = self._current_plan().q_bounds[-1]
        rows = q.shape[0] if getattr(q, "ndim", 0) else planned
        if self._q_len_per_req > 1 and rows != planned:
            raise ValueError(f"{self._op}: q must have the plan's requests × q_len_per_req rows, {planned}; got {rows}")
        if not torch.compiler.is_compiling() and rows >= 2 * planned > 0:
            warnings.warn(_MORE_ROWS, stacklevel=4)

    run_return_lse = functools.partialmethod(run, return_lse=True)
    begin_forward = plan

    def forward(
        self,
        q: Tensor,
        paged_kv_cache: _layouts.PagedCache,
        pos_encoding_mode: str = "NONE",
        q_scale: float | None = None,
        k_scale: float | None = None,
        v_scale: float | None = None,
        window_left: int = -1,
        logits_soft_cap: float | None = None,
        sm_scale: float | None = None,
        rope_scale: float | None = None,
        rope_theta: float | None = None,
    ) -> Any:
        """The older `run`. These options replace the plan's, defaults included."""
        self._replace_options(pos_encoding_mode, sm_scale, window_left, logits_soft_cap, rope_scale, rope_theta)
        return self.run(q, paged_kv_cache, q_scale=q_scale, k_scale=k_scale, v_scale=v_scale)

    def forward_return_lse(
        self,
        q: Tensor,
        paged_kv_cache: _layouts.PagedCache,
        pos_encoding_mode: str = "NONE",
        q_scale: float | None = None,
        k_scale: float | None = None,
        v_scale: float | None = None,
        window_left: int = -1,
        logits_soft_cap: float | None = None,
        sm_scale: float | None = None,
        rope_scale: float | None = None,
        rope_theta: float | None = None,
    ) -> Any:
        """The older `run_return_lse`. These options replace the plan's, defaults included."""
        self._replace_options(pos_encoding_mode, sm_scale, window_left, logits_soft_cap, rope_scale, rope_theta)
        return self.run_return_lse(q, paged_kv_cache, q_scale=q_scale, k_scale=k_scale, v_scale=v_scale)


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


def fast_decode_plan(
    self: BatchDecodeWithPagedKVCacheWrapper,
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
    q_data_type: str | torch.dtype | None = None,
    kv_data_type: str | torch.dtype | None = None,
    data_type: str | torch.dtype | None = None,
    sm_scale: float | None = None,
    rope_scale: float | None = None,
    rope_theta: float | None = None,
    non_blocking: bool = True,
    fixed_split_size: int | None = None,
    disable_split_kv: bool = False,
    q_len_per_req: int = 1,
    global_override_indptr_cpu: Tensor | None = None,
) -> None:
    """The wrapper's `plan`, and no faster. A server may assign this to a wrapper's `plan`."""
    paging = indptr, indices, last_page_len, num_qo_heads, num_kv_heads, head_dim, page_size
    scoring: dict[str, Any] = {"sm_scale": sm_scale, "rope_scale": rope_scale, "rope_theta": rope_theta}
    BatchDecodeWithPagedKVCacheWrapper.plan(
        self, *paging, pos_encoding_mode, window_left, logits_soft_cap, **scoring, q_len_per_req=q_len_per_req
    )
