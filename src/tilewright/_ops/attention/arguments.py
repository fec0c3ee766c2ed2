"""Argument checks that the three forms of attention share."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from tilewright._kernels.formats import float8
from tilewright._runtime import checks
from tilewright._runtime.layout import product_dtype
from tilewright._runtime.torch_internals import any_autocast

OPEN = 2**40  # a window's side that no sequence reaches


class Signature(NamedTuple):
    """How one of the public functions names and lays out its operands."""

    op: str
    k: str
    v: str
    q_axes: tuple[str, ...]
    kv_axes: tuple[str, ...]


class ScoreOptions(NamedTuple):
    """The last arguments of each primitive."""

    window_left: int  # how far a query sees each way, with `is_causal` folded in
    window_right: int
    scale: float | None
    softcap: float  # 0 for none


_HEADS_FIRST, _TOKENS_FIRST = ("B", "H", "S", "D"), ("tokens", "H", "D")
PADDED = Signature("attention", k="k", v="v", q_axes=_HEADS_FIRST, kv_axes=_HEADS_FIRST)
PACKED = Signature("attention_varlen", k="k", v="v", q_axes=_TOKENS_FIRST, kv_axes=_TOKENS_FIRST)
PAGED = Signature(
    "paged_attention", k="k_cache", v="v_cache", q_axes=_TOKENS_FIRST, kv_axes=("pages", "page_size", "H", "D")
)
_FULL = ScoreOptions(window_left=OPEN, window_right=OPEN, scale=None, softcap=0.0)
_CAUSAL = _FULL._replace(window_right=0)


def operands(signature: Signature, q: Any, k: Any, v: Any) -> tuple[Tensor, ...]:
    """q, k and v, in the autocast dtype if there is one. Keys and values in float8 stay so."""
    op, k_name, v_name, q_axes, kv_axes = signature
    checks.floating(op, "q", q)
    narrow = isinstance(k, Tensor) and k.dtype in float8.DTYPES
    check = float8.check_floating if narrow else checks.floating
    check(op, k_name, k, q)
    check(op, v_name, v, q)
    q_shape, k_shape, v_shape = q.shape, k.shape, v.shape
    if len(q_shape) != len(q_axes):
        raise ValueError(f"{op}: q must have shape ({', '.join(q_axes)}); got {tuple(q_shape)}")
    if len(k_shape) != len(kv_axes):
        raise ValueError(f"{op}: {k_name} must have shape ({', '.join(kv_axes)}); got {tuple(k_shape)}")
    if k_shape[-1] != q_shape[-1]:
        raise ValueError(f"{op}: {k_name} must have q's head size, {q_shape[-1]}; got shape {tuple(k_shape)}")
    if op == PADDED.op and len(v_shape) == 4 and not q_shape[0] == k_shape[0] == v_shape[0]:
        q, k, v = _one_batch(op, q, k, v)
        k_shape, v_shape = k.shape, v.shape
    if v_shape != k_shape:
        checks.shape(op, v_name, v, (*k_shape[:-1], v_shape[-1] if v_shape else k_shape[-1]))
    heads, kv_heads = q_shape[1], k_shape[kv_axes.index("H")]
    if heads % kv_heads if kv_heads else heads:
        raise ValueError(f"{op}: the number of heads of {k_name} must divide q's, {heads}; got {kv_heads}")
    if narrow:
        checks.dtype(op, v_name, v, k.dtype)
        return q.to(product_dtype(q)), k, v
    if any_autocast():
        q, k, v = q.to(product_dtype(q)), k.to(product_dtype(k)), v.to(product_dtype(v))
    if not q.dtype == k.dtype == v.dtype:
        checks.dtype(op, k_name, k, q.dtype)
        checks.dtype(op, v_name, v, q.dtype)
    return q, k, v


def _one_batch(op: str, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, ...]:
    batch = q.shape[0] if q.shape[0] != 1 else k.shape[0] if k.shape[0] != 1 else v.shape[0]
    for name, x in (("k", k), ("v", v)):
        if x.shape[0] != batch and x.shape[0] != 1:
            raise ValueError(f"{op}: {name} must have q's batch size, {batch}, or 1; got shape {tuple(x.shape)}")
    return tuple(x.expand(batch, -1, -1, -1) for x in (q, k, v))


def no_gradients(op: str, subject: str, *tensors: Tensor | None) -> None:
    if torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in tensors):
        raise ValueError(f"{op}: {subject} no backward, but an argument requires grad; use torch.no_grad()")


def flag(op: str, name: str, value: Any) -> bool:
    if not isinstance(value, (bool, torch.SymBool)):
        raise TypeError(f"{op}: {name} must be True or False; got {checks.describe(value)}")
    return bool(value)


def score_options(op: str, is_causal: Any, window: Any, scale: Any, softcap: Any) -> ScoreOptions:
    if window is None and scale is None and softcap is None:
        return _CAUSAL if flag(op, "is_causal", is_causal) else _FULL
    left = right = OPEN
    if window is not None:
        if not isinstance(window, (tuple, list)) or len(window) != 2:
            raise TypeError(f"{op}: window must be a pair (left, right), with None for an open side; got {window!r}")
        left, right = (OPEN if side is None else min(checks.integer(op, "window", side, 0), OPEN) for side in window)
    if scale is not None:
        scale = checks.number(op, "scale", scale)
    softcap = 0.0 if softcap is None else checks.positive(op, "softcap", softcap)
    return ScoreOptions(left, 0 if flag(op, "is_causal", is_causal) else right, scale, softcap)


def mask(op: str, value: Any, q: Tensor, keys: int) -> None:
    if not isinstance(value, Tensor) or value.dtype not in (torch.bool, *checks.FLOAT_DTYPES) or value.is_sparse:
        raise TypeError(f"{op}: attn_mask must be a boolean or floating tensor; got {checks.describe(value)}")
    if value.device != q.device:
        raise checks.wrong_device(op, "attn_mask", value, q)
    full = (*q.shape[:3], keys)
    if value.ndim > 4 or any(size != 1 and size != full[4 - value.ndim + i] for i, size in enumerate(value.shape)):
        raise ValueError(f"{op}: attn_mask must broadcast to {full}; got shape {tuple(value.shape)}")


def slopes(op: str, value: Any, q: Tensor, sequences: int) -> None:
    checks.floating(op, "alibi_slopes", value, q)
    heads = q.shape[1]
    if value.shape != ((heads,) if value.ndim == 1 else (sequences, heads)):
        expected = f"({heads},) or ({sequences}, {heads})"
        raise ValueError(f"{op}: alibi_slopes must have shape {expected}; got {tuple(value.shape)}")


def sinks(op: str, value: Any, q: Tensor) -> None:
    checks.floating(op, "sinks", value, q)
    checks.shape(op, "sinks", value, (q.shape[1],))
