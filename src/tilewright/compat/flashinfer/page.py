"""The paged cache."""

import torch
from torch import Tensor

import tilewright as tw
from tilewright._kernels.formats import float8
from tilewright._ops.rope_into.indices import Paging
from tilewright._runtime import checks
from tilewright.compat.flashinfer import _layouts

__all__ = ["append_paged_kv_cache", "append_paged_mla_kv_cache", "get_batch_indices_positions", "get_seq_lens"]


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
    paging = Paging(batch_indices, positions, kv_indices, kv_indptr)
    _append(op, {"append_key": (k, k_cache), "append_value": (v, v_cache)}, paging)


@torch.no_grad()
def append_paged_mla_kv_cache(
    append_ckv: Tensor,
    append_kpe: Tensor,
    batch_indices: Tensor,
    positions: Tensor,
    ckv_cache: Tensor,
    kpe_cache: Tensor,
    kv_indices: Tensor,
    kv_indptr: Tensor,
    kv_last_page_len: Tensor,
) -> None:
    """`append_paged_kv_cache` for the two parts of a latent: (nnz, D) tokens, into (pages, page_size, D) caches."""
    op = "append_paged_mla_kv_cache"
    pairs = {
        f"append_{name}": (
            _layouts.one_head(op, f"append_{name}", new, 2),
            _layouts.one_head(op, f"{name}_cache", cache, 3),
        )
        for name, new, cache in (("ckv", append_ckv, ckv_cache), ("kpe", append_kpe, kpe_cache))
    }
    _append(op, pairs, Paging(batch_indices, positions, kv_indices, kv_indptr))


def _append(op: str, pairs: dict[str, tuple[Tensor, Tensor]], paging: Paging) -> None:
    """`pairs` has the new tokens and the cache, for the keys and then the values."""
    for name, (new, cache) in pairs.items():
        checks.dtype(op, name, new, cache.dtype)
    (k, k_cache), (v, v_cache) = pairs.values()
    paging.check(op, k)
    (k, k_cache), (v, v_cache) = _in_pairs(op, k, k_cache), _in_pairs(op, v, v_cache)
    tw.append_paged_kv(k, v, k_cache, v_cache, paging.slots(op, *k_cache.shape[:2]))


def _in_pairs(op: str, new: Tensor, cache: Tensor) -> tuple[Tensor, Tensor]:
    """The append only moves bits, so pairs of float8 can pass for float16."""
    if cache.dtype not in float8.DTYPES:
        return new, cache
    try:
        cache = cache.view(torch.float16)
    except RuntimeError:
        got = f"shape {tuple(cache.shape)} and strides {cache.stride()}"
        raise ValueError(f"{op}: a float8 cache must have dense heads of even size and offset; got {got}") from None
    try:
        return new.view(torch.float16), cache
    except RuntimeError:
        checks.shape(op, "the appended tokens", new, (len(new), cache.shape[2], 2 * cache.shape[3]))
        return new.clone(memory_format=torch.contiguous_format).view(torch.float16), cache
