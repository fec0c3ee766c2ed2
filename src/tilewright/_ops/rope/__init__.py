"""Rotary position embedding from tables of cosines and sines."""

from typing import Any

import torch
from torch import Tensor

from tilewright._ops.rope import reference
from tilewright._runtime import checks
from tilewright._runtime.layout import unit_stride
from tilewright._runtime.primitive import primitive
from tilewright._runtime.registry import Op

ROPE = Op("rope", __name__, reference.rope, replays=True)


@ROPE.public
def rope(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, *, interleaved: bool = False) -> tuple[Tensor, Tensor]:
    """Rotate the first R features of each head of `q` and `k`. The results keep their inputs' dtypes and layouts.

    q: (B, H, S, D). k: (B, H_k, S, D). cos, sin: (B or 1, S, R), with an even R <= D and each angle twice, at the two
    features that it turns: i and i + R/2, or 2i and 2i + 1 when `interleaved`.
    """
    _check(q, k, cos, sin)
    learned = (cos.requires_grad or sin.requires_grad) and torch.is_grad_enabled()
    route = ROPE.choose(q, k, cos, sin, unsupported="cos or sin needs a gradient" if learned else "")
    if route.fallback:
        return route.fallback(q, k, cos, sin, interleaved=interleaved)
    return rotate(route, q, k, cos, sin, bool(interleaved), False)


def _check(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> None:
    checks.floating("rope", "q", q)
    checks.floating("rope", "k", k, q)
    checks.floating("rope", "cos", cos, q)
    checks.shaped("rope", "sin", sin, q, cos.shape)
    if q.ndim != 4:
        raise ValueError(f"rope: q must have shape (B, H, S, D); got {tuple(q.shape)}")
    batch, _, length, head_dim = q.shape
    keys, table = k.shape, cos.shape
    if len(keys) != 4 or keys[0] != batch or keys[2] != length or keys[3] != head_dim:
        raise ValueError(f"rope: k must have shape ({batch}, heads, {length}, {head_dim}); got {tuple(keys)}")
    if (
        len(table) != 3
        or (table[0] != 1 and table[0] != batch)
        or table[1] != length
        or table[2] > head_dim
        or table[2] % 2
    ):
        expected = f"({batch} or 1, {length}, an even number up to {head_dim})"
        raise ValueError(f"rope: cos and sin must have shape {expected}; got {tuple(table)}")


@primitive(
    "rope(Tensor? q, Tensor? k, Tensor cos, Tensor sin, bool interleaved, bool transposed) -> (Tensor?, Tensor?)",
    replays=True,
)
def rotate(
    kernels: Any, q: Tensor | None, k: Tensor | None, cos: Tensor, sin: Tensor, interleaved: bool, transposed: bool
) -> tuple[Tensor | None, Tensor | None]:
    """The rotation is linear, so its backward is the same kernel, `transposed`."""
    q, q_out = _with_result(q)
    k, k_out = _with_result(k)
    kernels.rope_rotate(q, k, unit_stride(cos), unit_stride(sin), q_out, k_out, interleaved, transposed)
    return q_out, k_out


def _with_result(x: Tensor | None) -> tuple[Tensor | None, Tensor | None]:
    if x is None:
        return None, None
    x = unit_stride(x)
    result = torch.empty_like(x)
    return x, result if result.stride(-1) == 1 else x.new_empty(x.shape)  # overlapping axes can tie with the last


def _save(ctx: Any, arguments: tuple[Any, ...], results: Any) -> tuple[Any, ...]:
    _, _, cos, sin, ctx.interleaved, ctx.transposed = arguments
    return cos, sin


def _backward(ctx: Any, saved: tuple[Any, ...], dq: Tensor | None, dk: Tensor | None) -> tuple[Any, ...]:
    dq, dk = dq if ctx.needs_input_grad[0] else None, dk if ctx.needs_input_grad[1] else None
    if dq is None and dk is None:
        return ()
    return rotate(ctx.route, dq, dk, *saved, ctx.interleaved, not ctx.transposed)


rotate.differentiate(_save, _backward, twice=True)
