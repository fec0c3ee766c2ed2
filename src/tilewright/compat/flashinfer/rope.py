"""Rotary embedding. `q` and `k` are (nnz, heads, D). Each `_inplace` twin overwrites them and returns None."""

import math
from typing import Any

import torch
from torch import Tensor

import tilewright as tw
from tilewright._runtime import checks
from tilewright.compat.flashinfer import _layouts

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
    op = "apply_rope_with_cos_sin_cache"
    head_size = checks.integer(op, "head_size", head_size, 1)
    q, k = _heads(op, "query", query, head_size), _heads(op, "key", key, head_size)
    checks.floating(op, "cos_sin_cache", cos_sin_cache, query)
    if cos_sin_cache.ndim != 2 or cos_sin_cache.shape[1] % 2 or cos_sin_cache.shape[1] > head_size:
        expected = f"(positions, an even number up to {head_size})"
        raise ValueError(f"{op}: cos_sin_cache must have shape {expected}; got {tuple(cos_sin_cache.shape)}")
    _layouts.check_vector(op, "positions", positions, query, query.shape[0])
    length, rotary = cos_sin_cache.shape
    _layouts.refuse_any(
        op, "positions", (positions < 0) | (positions >= length), positions, f"be between 0 and {length - 1}"
    )
    angles = _layouts.look_up(cos_sin_cache, positions, math.nan).unflatten(1, (2, rotary // 2))
    angles = torch.stack((angles, angles), 2 if is_neox else 3).flatten(2)[None]
    q, k = tw.rope(q, k, angles[:, :, 0], angles[:, :, 1], interleaved=not is_neox)
    return q.transpose(1, 2).reshape(query.shape), k.transpose(1, 2).reshape(key.shape)


@torch.no_grad()
def apply_rope_with_cos_sin_cache_inplace(
    positions: Tensor, query: Tensor, key: Tensor, head_size: int, cos_sin_cache: Tensor, is_neox: bool = True
) -> None:
    """`apply_rope_with_cos_sin_cache`, in place."""
    q, k = apply_rope_with_cos_sin_cache(positions, query, key, head_size, cos_sin_cache, is_neox)
    query.copy_(q)
    key.copy_(k)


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
    """A view as (1, heads, nnz, head_size)."""
    checks.floating(op, name, x, None, 2)
    features = math.prod(x.shape[1:])
    if features % head_size:
        raise ValueError(f"{op}: {name} must have shape (nnz, heads * {head_size}); got {tuple(x.shape)}")
    return x.reshape(1, x.shape[0], features // head_size, head_size).transpose(1, 2)
