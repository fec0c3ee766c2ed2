"""The paged cache."""

import torch
from torch import Tensor

import tilewright as tw
from tilewright._runtime import checks
from tilewright.compat.flashinfer import _layouts

__all__ = ["append_paged_kv_cache", "get_batch_indices_positions", "get_seq_lens"]


def get_seq_lens(kv_indptr: Tensor, kv_last_page_len: Tensor, page_size: int) -> Tensor:
    """The tokens of each request, which has the pages from `kv_indptr[i]` up to `kv_indptr[i + 1]`."""
    requests = _layouts.count_segments("get_seq_lens", "kv_indptr", kv_indptr)
    _layouts.check_vector("get_seq_lens", "kv_last_page_len", kv_last_page_len, kv_indptr, requests)
    full_pages = (kv_indptr.diff() - 1).clamp(min=0)
    return full_pages * checks.integer("get_seq_lens", "page_size", page_size, 1) + kv_last_page_len


def get_batch_indices_positions(
    append_indptr: Tensor,
    seq_lens: Tensor,
    nnz: int,
    batch_indices: Tensor | None = None,
    positions: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """The request and position of each of `nnz` appended tokens, in int32. `seq_lens` counts the new tokens.

    A token past `append_indptr[-1]` gets the request -1, which `append_paged_kv_cache` skips.
    """
    op = "get_batch_indices_positions"
    requests = _layouts.count_segments(op, "append_indptr", append_indptr)
    _layouts.check_vector(op, "seq_lens", seq_lens, append_indptr, requests)
    nnz = checks.integer(op, "nnz", nnz.item() if isinstance(nnz, Tensor) else nnz, 0)
    for name, given in (("batch_indices", batch_indices), ("positions", positions)):
        if given is not None:
            _layouts.check_vector(op, name, given, append_indptr, nnz)
            checks.dtype(op, name, given, torch.int32)
    request, position = _layouts.spread(append_indptr, seq_lens - append_indptr.diff(), nnz)
    return (
        request.int() if batch_indices is None else batch_indices.copy_(request),
        position.int() if positions is None else positions.copy_(position),
    )


@torch.no_grad()
def append_paged_kv_cache(
    append_key: Tensor,
    append_value: Tensor,
    batch_indices: Tensor,
    positions: Tensor,
    paged_kv_cache: _layouts.PagedCache,
    kv_indices: Tensor,
    kv_indptr: Tensor,
    kv_last_page_len: Tensor,
    kv_layout: str = "NHD",
) -> None:
    """Writes token i of the (nnz, heads, D) keys and values at `positions[i]` of request `batch_indices[i]`."""
    op = "append_paged_kv_cache"
    k_cache, v_cache = _layouts.split_cache(op, paged_kv_cache, kv_layout)
    k = _layouts.tokens_first(op, "append_key", append_key, "NHD", 3)
    v = _layouts.tokens_first(op, "append_value", append_value, "NHD", 3)
    checks.dtype(op, "append_key", k, k_cache.dtype)
    checks.dtype(op, "append_value", v, v_cache.dtype)
    _layouts.check_vector(op, "batch_indices", batch_indices, k, k.shape[0])
    _layouts.check_vector(op, "positions", positions, k, k.shape[0])
    _layouts.check_vector(op, "kv_indices", kv_indices, k)
    requests = _layouts.count_segments(op, "kv_indptr", kv_indptr, k)

    pages, page_size = k_cache.shape[0], max(k_cache.shape[1], 1)
    spans = _layouts.look_up(torch.stack((kv_indptr[:-1], kv_indptr[1:]), 1).long(), batch_indices, 0)
    entry = spans[:, 0] + positions // page_size
    page = _layouts.look_up(kv_indices.long(), entry, -1)
    used, unplaced = batch_indices != -1, (positions < 0) | (entry >= spans[:, 1])
    unpaged = (page < 0) | (page >= pages)
    unknown = (batch_indices < -1) | (batch_indices >= requests)
    _layouts.refuse_any(op, "batch_indices", unknown, batch_indices, f"be between -1 and {requests - 1}")
    _layouts.refuse_any(op, "positions", used & unplaced, positions, "lie in their requests' pages")
    _layouts.refuse_any(op, "kv_indices", used & unpaged, page, f"be between 0 and {pages - 1}")
    slots = (page * page_size + positions % page_size).masked_fill(unplaced | unpaged, -1)
    # The append only moves bits, so pairs of float8 can pass for float16.
    tensors = [x.view(torch.float16) if x.dtype in _layouts.FLOAT8 else x for x in (k, v, k_cache, v_cache)]
    tw.append_paged_kv(tensors[0], tensors[1], tensors[2], tensors[3], slots)
