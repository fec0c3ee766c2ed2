"""Rotary embedding. `q` and `k` are (nnz, heads, D). Each `_inplace` twin overwrites them and returns None."""

import math
from typing import Any

import torch
from torch import Tensor

import tilewright as tw
from tilewright._ops.rope_into import rope_into
from tilewright._runtime import checks
from tilewright._runtime.layout import fresh_like
from tilewright.compat.flashinfer import _layouts
from tilewright.compat.flashinfer._rope_float8 import (
    mla_rope_quantize_fp8,
    rope_quantize_fp8,
    rope_quantize_fp8_append_paged_kv_cache,
)

__all__ = [
    "apply_llama31_rope",
    "apply_llama31_rope_inplace",
    "apply_llama31_rope_pos_ids",
    "apply_llama31_rope_pos_ids_inplace",
    "apply_rope",
    "apply_rope_inplace",
    "apply_rope_pos_ids",
    "apply_rope_pos_ids_inplace",
    "apply_rope_with_cos_sin_cache",
    "apply_rope_with_cos_sin_cache_inplace",
    "mla_rope_quantize_fp8",
    "rope_quantize_fp8",
    "rope_quantize_fp8_append_paged_kv_cache",
]


def apply_rope(
    q: Tensor,
    k: Tensor,
    indptr: Tensor,
    offsets: Tensor,
    rotary_dim: int | None = None,
    interleave: bool = False,
    rope_scale: float = 1,
    rope_theta: float = 1e4,
) -> tuple[Tensor, Tensor]:
    """Request i has the tokens from `indptr[i]` up to `indptr[i + 1]`, at positions from `offsets[i]` on."""
    pos_ids = _positions("apply_rope", q, indptr, offsets)
    return _rotate(q, k, pos_ids, rotary_dim, interleave, rope_scale, rope_theta)


def apply_rope_inplace(
    q: Tensor,
    k: Tensor,
    indptr: Tensor,
    offsets: Tensor,
    rotary_dim: int | None = None,
    interleave: bool = False,
    rope_scale: float = 1,
    rope_theta: float = 1e4,
) -> None:
    """`apply_rope`, in place."""
    pos_ids = _positions("apply_rope_inplace", q, indptr, offsets)
    _rotate(q, k, pos_ids, rotary_dim, interleave, rope_scale, rope_theta, inplace=True)


def apply_rope_pos_ids(
    q: Tensor,
    k: Tensor,
    pos_ids: Tensor,
    rotary_dim: int | None = None,
    interleave: bool = False,
    rope_scale: float = 1,
    rope_theta: float = 1e4,
) -> tuple[Tensor, Tensor]:
    """Token i is at position `pos_ids[i]`."""
    return _rotate(q, k, pos_ids, rotary_dim, interleave, rope_scale, rope_theta)


def apply_rope_pos_ids_inplace(
    q: Tensor,
    k: Tensor,
    pos_ids: Tensor,
    rotary_dim: int | None = None,
    interleave: bool = False,
    rope_scale: float = 1,
    rope_theta: float = 1e4,
) -> None:
    """`apply_rope_pos_ids`, in place."""
    _rotate(q, k, pos_ids, rotary_dim, interleave, rope_scale, rope_theta, inplace=True)


def apply_llama31_rope(
    q: Tensor,
    k: Tensor,
    indptr: Tensor,
    offsets: Tensor,
    rotary_dim: int | None = None,
    interleave: bool = False,
    rope_scale: float = 8,
    rope_theta: float = 5e5,
    low_freq_factor: float = 1,
    high_freq_factor: float = 4,
    old_context_len: int = 8192,
) -> tuple[Tensor, Tensor]:
    """`apply_rope` with Llama 3.1's frequencies."""
    pos_ids = _positions("apply_llama31_rope", q, indptr, offsets)
    llama3 = low_freq_factor, high_freq_factor, old_context_len
    return _rotate(q, k, pos_ids, rotary_dim, interleave, rope_scale, rope_theta, llama3=llama3)


def apply_llama31_rope_inplace(
    q: Tensor,
    k: Tensor,
    indptr: Tensor,
    offsets: Tensor,
    rotary_dim: int | None = None,
    interleave: bool = False,
    rope_scale: float = 8,
    rope_theta: float = 5e5,
    low_freq_factor: float = 1,
    high_freq_factor: float = 4,
    old_context_len: int = 8192,
) -> None:
    """`apply_llama31_rope`, in place."""
    pos_ids = _positions("apply_llama31_rope_inplace", q, indptr, offsets)
    llama3 = low_freq_factor, high_freq_factor, old_context_len
    _rotate(q, k, pos_ids, rotary_dim, interleave, rope_scale, rope_theta, llama3=llama3, inplace=True)


def apply_llama31_rope_pos_ids(
    q: Tensor,
    k: Tensor,
    pos_ids: Tensor,
    rotary_dim: int | None = None,
    interleave: bool = False,
    rope_scale: float = 8,
    rope_theta: float = 5e5,
    low_freq_factor: float = 1,
    high_freq_factor: float = 4,
    old_context_len: int = 8192,
) -> tuple[Tensor, Tensor]:
    """`apply_rope_pos_ids` with Llama 3.1's frequencies."""
    llama3 = low_freq_factor, high_freq_factor, old_context_len
    return _rotate(q, k, pos_ids, rotary_dim, interleave, rope_scale, rope_theta, llama3=llama3)


def apply_llama31_rope_pos_ids_inplace(
    q: Tensor,
    k: Tensor,
    pos_ids: Tensor,
    rotary_dim: int | None = None,
    interleave: bool = False,
    rope_scale: float = 8,
    rope_theta: float = 5e5,
    low_freq_factor: float = 1,
    high_freq_factor: float = 4,
    old_context_len: int = 8192,
) -> None:
    """`apply_llama31_rope_pos_ids`, in place."""
    llama3 = low_freq_factor, high_freq_factor, old_context_len
    _rotate(q, k, pos_ids, rotary_dim, interleave, rope_scale, rope_theta, llama3=llama3, inplace=True)


@torch.no_grad()
def apply_rope_with_cos_sin_cache(
    positions: Tensor, query: Tensor, key: Tensor, head_size: int, cos_sin_cache: Tensor, is_neox: bool = True
) -> tuple[Tensor, Tensor]:
    """query, key: (nnz, heads * head_size). cos_sin_cache: (positions, rotary_dim), each row [cosines | sines]."""
    return _rotate_by_table(positions, query, key, head_size, cos_sin_cache, is_neox, inplace=False)


@torch.no_grad()
def apply_rope_with_cos_sin_cache_inplace(
    positions: Tensor, query: Tensor, key: Tensor, head_size: int, cos_sin_cache: Tensor, is_neox: bool = True
) -> None:
    """`apply_rope_with_cos_sin_cache`, in place."""
    viewable = getattr(query, "ndim", 0) == getattr(key, "ndim", 0) == 2
    q, k = _rotate_by_table(positions, query, key, head_size, cos_sin_cache, is_neox, inplace=viewable)
    if not viewable:
        query.copy_(q)
        key.copy_(k)


def _rotate_by_table(
    positions: Tensor, query: Tensor, key: Tensor, head_size: int, table: Tensor, is_neox: bool, *, inplace: bool
) -> tuple[Tensor, Tensor]:
    op = "apply_rope_with_cos_sin_cache"
    head_size = checks.integer(op, "head_size", head_size, 1)
    q, k = _heads(op, "query", query, head_size), _heads(op, "key", key, head_size)
    checks.floating(op, "cos_sin_cache", table, query)
    if table.ndim != 2 or table.shape[1] % 2 or table.shape[1] > head_size:
        expected = f"(positions, an even number up to {head_size})"
        raise ValueError(f"{op}: cos_sin_cache must have shape {expected}; got {tuple(table.shape)}")
    _layouts.check_vector(op, "positions", positions, query, query.shape[0])

    def parts(x: Tensor) -> list[Tensor]:
        rotary = table.shape[1]
        return [x] if rotary == head_size else [x[..., :rotary]] if inplace else [x[..., :rotary], x[..., rotary:]]

    sources = parts(q), parts(k)
    if inplace:
        rope_into(table, positions, *sources, *sources, interleaved=not is_neox)
        return query, key
    q_out, k_out = fresh_like(q), fresh_like(k)
    rope_into(table, positions, *sources, parts(q_out), parts(k_out), interleaved=not is_neox)
    return q_out.view(query.shape), k_out.view(key.shape)


@torch.no_grad()
def _rotate(
    q: Tensor,
    k: Tensor,
    positions: Tensor,
    rotary_dim: int | None,
    interleave: bool,
    scale: float,
    theta: float,
    **options: Any,
) -> tuple[Tensor, Tensor]:
    return tw.rope_at(
        q, k, positions, theta=theta, scale=scale, rotary_dim=rotary_dim, interleaved=interleave, **options
    )


def _positions(op: str, q: Tensor, indptr: Tensor, offsets: Tensor) -> Tensor:
    checks.floating(op, "q", q, None, 1)
    _layouts.check_vector(op, "offsets", offsets, q, _layouts.count_segments(op, "indptr", indptr, q))
    return _layouts.spread(indptr, offsets, q.shape[0])[1]


def _heads(op: str, name: str, x: Tensor, head_size: int) -> Tensor:
    """A view as (nnz, heads, head_size), where there is one."""
    checks.floating(op, name, x, None, 2)
    features = math.prod(x.shape[1:])
    if features % head_size:
        raise ValueError(f"{op}: {name} must have shape (nnz, heads * {head_size}); got {tuple(x.shape)}")
    return x.reshape(x.shape[0], features // head_size, head_size)
