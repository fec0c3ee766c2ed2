"""Rotary embedding with float8 results, which may go straight into a paged cache.

A head comes in two parts: `rope` is rotated, and `nope` is not. Keys without an axis for heads are MLA's latent.
"""

from typing import Any

import torch
from torch import Tensor

from tilewright._kernels.formats import float8
from tilewright._ops.rope_into import rope_into
from tilewright._ops.rope_into.indices import Paging
from tilewright._runtime import checks
from tilewright.compat.flashinfer import _layouts


@torch.no_grad()
def rope_quantize_fp8(
    q_rope: Tensor,
    k_rope: Tensor,
    q_nope: Tensor | None,
    k_nope: Tensor | None,
    cos_sin_cache: Tensor,
    pos_ids: Tensor,
    is_neox: bool = True,
    quantize_dtype: torch.dtype | None = None,
    quant_scale_q: float = 1.0,
    quant_scale_kv: float = 1.0,
    q_rope_out: Tensor | None = None,
    k_rope_out: Tensor | None = None,
    q_nope_out: Tensor | None = None,
    k_nope_out: Tensor | None = None,
    enable_pdl: bool = False,
    backend: str = "cuda",
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The four parts, times their scales, in float8. Each is (nnz, heads, features), or a key (nnz, features)."""
    op = "rope_quantize_fp8"
    parts = _parts(op, q_rope, k_rope, q_nope, k_nope, cos_sin_cache, pos_ids)
    given = {"q_rope": q_rope_out, "k_rope": k_rope_out, "q_nope": q_nope_out, "k_nope": k_nope_out}
    outs = _outputs(op, parts, given, quantize_dtype)
    options = _options(op, is_neox, quant_scale_q, quant_scale_kv)
    q, k, q_out, k_out = _head(parts, "q"), _head(parts, "k"), _head(outs, "q"), _head(outs, "k")
    rope_into(cos_sin_cache, pos_ids, q, k, q_out, k_out, **options)
    return outs["q_rope"], outs["k_rope"], outs["q_nope"], outs["k_nope"]


def mla_rope_quantize_fp8(
    q_rope: Tensor,
    k_rope: Tensor,
    q_nope: Tensor | None,
    k_nope: Tensor | None,
    cos_sin_cache: Tensor,
    pos_ids: Tensor,
    is_neox: bool = True,
    quantize_dtype: torch.dtype | None = None,
    quant_scale_q: float = 1.0,
    quant_scale_kv: float = 1.0,
    q_rope_out: Tensor | None = None,
    k_rope_out: Tensor | None = None,
    q_nope_out: Tensor | None = None,
    k_nope_out: Tensor | None = None,
    enable_pdl: bool = False,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """`rope_quantize_fp8` under its first name."""
    options = is_neox, quantize_dtype, quant_scale_q, quant_scale_kv
    outs = q_rope_out, k_rope_out, q_nope_out, k_nope_out
    return rope_quantize_fp8(q_rope, k_rope, q_nope, k_nope, cos_sin_cache, pos_ids, *options, *outs)


@torch.no_grad()
def rope_quantize_fp8_append_paged_kv_cache(
    q_rope: Tensor,
    k_rope: Tensor,
    q_nope: Tensor | None,
    k_nope: Tensor | None,
    v: Tensor | None,
    cos_sin_cache: Tensor,
    pos_ids: Tensor,
    paged_kv_cache: tuple[Tensor, Tensor],
    kv_indices: Tensor,
    kv_indptr: Tensor,
    batch_indices: Tensor,
    positions: Tensor,
    is_neox: bool = True,
    quantize_dtype: torch.dtype | None = None,
    quant_scale_q: float = 1.0,
    quant_scale_kv: float = 1.0,
    page_size: int = 16,
    kv_layout: str = "NHD",
    q_rope_out: Tensor | None = None,
    q_nope_out: Tensor | None = None,
    enable_pdl: bool = False,
) -> tuple[Tensor, Tensor]:
    """`rope_quantize_fp8`, which returns the queries' parts and appends the rest as `append_paged_kv_cache` does.

    A cached key is [rope | nope]. For MLA, `v` is None and the caches are (ckv, kpe), which get `k_nope` and `k_rope`.
    """
    op = "rope_quantize_fp8_append_paged_kv_cache"
    parts = _parts(op, q_rope, k_rope, q_nope, k_nope, cos_sin_cache, pos_ids)
    outs = _outputs(op, parts, {"q_rope": q_rope_out, "q_nope": q_nope_out}, quantize_dtype)
    kv, rotary, rest = _head(parts, "k"), k_rope.shape[-1], parts["k_nope"].shape[-1]
    if k_rope.ndim == 2:
        if v is not None:
            raise ValueError(f"{op}: v must be None, since k_rope is MLA's latent; got {checks.describe(v)}")
        if not isinstance(paged_kv_cache, (tuple, list)) or len(paged_kv_cache) != 2:
            raise TypeError(f"{op}: paged_kv_cache must be a pair of tensors; got {checks.describe(paged_kv_cache)}")
        caches = [_layouts.one_head(op, "paged_kv_cache", cache, 3) for cache in paged_kv_cache[::-1]]
    else:
        k_cache, v_cache = _layouts.split_cache(op, paged_kv_cache, kv_layout)
        checks.shape(op, "the keys' cache, as NHD,", k_cache, (*k_cache.shape[:2], k_rope.shape[1], rotary + rest))
        kv.append(_layouts.tokens_first(op, "v", v, "NHD", 3))
        checks.shaped(op, "v", v, k_rope, (*k_rope.shape[:2], v_cache.shape[3]))
        caches = [k_cache[..., :rotary], k_cache[..., rotary:], v_cache]
    for part, cache in zip(kv, caches, strict=True):
        checks.dtype(op, "paged_kv_cache", cache, outs["q_rope"].dtype)
        if cache.shape[1] != page_size:
            raise ValueError(f"{op}: page_size must be the cache's, {cache.shape[1]}; got {page_size}")
        checks.shape(op, "paged_kv_cache, as NHD,", cache, (*cache.shape[:2], *part.shape[1:]))
    options = _options(op, is_neox, quant_scale_q, quant_scale_kv)
    paging = Paging(batch_indices, positions, kv_indices, kv_indptr)
    rope_into(cos_sin_cache, pos_ids, _head(parts, "q"), kv, _head(outs, "q"), caches, paging=paging, **options)
    return outs["q_rope"], outs["q_nope"]


def _parts(op: str, q_rope: Any, k_rope: Any, q_nope: Any, k_nope: Any, table: Any, pos_ids: Any) -> dict[str, Tensor]:
    """By name, with no features for one that is None."""
    checks.floating(op, "q_rope", q_rope)
    tokens, _, rotary = _layouts.tokens_first(op, "q_rope", q_rope, "NHD", 3).shape
    checks.floating(op, "k_rope", k_rope, q_rope, 2)
    checks.shape(op, "k_rope", k_rope, (tokens, *k_rope.shape[1:-1][:1], rotary))
    checks.floating(op, "cos_sin_cache", table, q_rope, 2)
    checks.shape(op, "cos_sin_cache", table, (table.shape[0], rotary))
    _layouts.check_vector(op, "pos_ids", pos_ids, q_rope, tokens)
    parts = {"q_rope": q_rope, "k_rope": k_rope}
    for name, nope, rope in (("q_nope", q_nope, q_rope), ("k_nope", k_nope, k_rope)):
        parts[name] = nope = rope[..., :0] if nope is None else nope
        checks.floating(op, name, nope, rope, 1)
        checks.shape(op, name, nope, (*rope.shape[:-1], nope.shape[-1]))
    return parts


def _outputs(op: str, parts: dict[str, Tensor], given: dict[str, Any], dtype: torch.dtype | None) -> dict[str, Tensor]:
    """The caller's tensors for these parts, and new ones for the others."""
    dtype = dtype or next((out.dtype for out in given.values() if isinstance(out, Tensor)), torch.float8_e4m3fn)
    checks.one_of(op, "quantize_dtype, which is by default the outputs',", dtype, float8.DTYPES)
    for name, out in given.items():
        if out is not None:
            float8.check_floating(op, f"{name}_out", out, parts[name])
            checks.dtype(op, f"{name}_out", out, dtype)
            checks.shape(op, f"{name}_out", out, parts[name].shape)
    return {
        name: parts[name].new_empty(parts[name].shape, dtype=dtype) if out is None else out
        for name, out in given.items()
    }


def _head(parts: dict[str, Tensor], side: str) -> list[Tensor]:
    """The two parts of "q" or "k", as (nnz, heads, features)."""
    return [x if x.ndim == 3 else x.unsqueeze(1) for x in (parts[f"{side}_rope"], parts[f"{side}_nope"])]


def _options(op: str, is_neox: bool, q_scale: Any, kv_scale: Any) -> dict[str, Any]:
    scales = checks.number(op, "quant_scale_q", q_scale), checks.number(op, "quant_scale_kv", kv_scale)
    return {"interleaved": not is_neox, "q_scale": scales[0], "kv_scale": scales[1]}
