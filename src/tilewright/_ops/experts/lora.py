"""Experts with low-rank updates, forward and backward. No sum of a weight and its update is made.

Names with `_in` are of gate and up, and those with `_out` of the down projection.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from tilewright._kernels.product.operands import one_dense_axis
from tilewright._ops.experts.primitives import halves, sum_by_token, weight_gradient
from tilewright._runtime.layout import ceil_div, unit_stride
from tilewright._runtime.primitive import NO_KERNELS, primitive

_RANK_MULTIPLE = 16
_OPERANDS = (
    "Tensor x, Tensor w_in, Tensor w_out, Tensor scales, Tensor? a_in, Tensor? b_in, Tensor? a_out, Tensor? b_out,"
    " Tensor ids"
)


class _Factors(NamedTuple):
    """As the kernels take them: with their weights' dtype and dense axis, a padded rank, and the scale in `b`."""

    a: Tensor
    b: Tensor


def _prepare(a: Tensor | None, b: Tensor | None, scale: float, weights: Tensor) -> _Factors | None:
    """The backward does this again, so that no copy is kept."""
    if a is None or b is None:
        return None
    (experts, size_k, columns), rank = weights.shape, a.shape[2]
    padded = ceil_div(max(rank, 1), _RANK_MULTIPLE) * _RANK_MULTIPLE
    new = weights.new_empty if padded == rank else weights.new_zeros
    if weights.stride(2) == 1:
        factors = _Factors(new((experts, size_k, padded)), new((experts, padded, columns)))
    else:
        factors = _Factors(new((experts, padded, size_k)).mT, new((experts, columns, padded)).mT)
    factors.a[..., :rank].copy_(a)
    torch.mul(b, scale, out=factors.b[:, :rank])
    return factors


def _groups(kernels: Any, ids: Tensor, scales: Tensor, x: Tensor, w_in: Tensor, *others: Tensor) -> Any:
    """The prepared factors suit any kernel that their weights suit."""
    return kernels.by_expert(ids, scales, x, (*halves(w_in), *others)) or NO_KERNELS


def _product(groups: Any, rows: int, x: Tensor, weights: Tensor, *, gather: bool = False) -> Tensor:
    out = x.new_empty((rows, weights.shape[2]))
    groups.product((x,), (weights,), out, gather)
    return out


def _factor_gradient(
    groups: Any, given: Tensor, scale: float, prepared: Tensor, x: Tensor, dy: Tensor, **gathers: Any
) -> Tensor:
    """Laid out like the factor that was `given`, so that its parameter takes the gradient with no copy."""
    gradient = weight_gradient(groups, prepared, x, dy, dtype=torch.float32, **gathers)
    if scale == 1 and (gradient.shape, gradient.stride(), gradient.dtype) == (given.shape, given.stride(), given.dtype):
        return gradient
    return torch.mul(gradient[:, : given.shape[1], : given.shape[2]], scale, out=torch.empty_like(given))


def _flops(scales: Tensor, matrices: Tensor | None) -> int:
    return 0 if matrices is None else 2 * scales.numel() * matrices.shape[1] * matrices.shape[2]


def _forward_flops(x: Tensor, w_in: Tensor, w_out: Tensor, scales: Tensor, *others: Any) -> int:
    return sum(_flops(scales, matrices) for matrices in (w_in, w_out, *others[:4]))


def _backward_flops(dy: Tensor, x: Tensor, w_in: Tensor, w_out: Tensor, scales: Tensor, *others: Any) -> int:
    (a_in, b_in, a_out, b_out, *_, wanted), flops = others, 0
    want_x, want_w_in, want_w_out, _, want_a_in, want_b_in, want_a_out, want_b_out = wanted
    for matrices, products in (
        (w_in, want_x + want_w_in),
        (a_in, want_x + want_a_in),
        (b_in, (want_x or want_a_in) + want_b_in),
        (w_out, 1 + want_w_out),
        (a_out, 1 + want_a_out),
        (b_out, 1 + want_b_out),
    ):
        flops += products * _flops(scales, matrices)
    return flops


@primitive(
    f"lora_experts({_OPERANDS}, float scale_in, float scale_out, bool for_backward) -> (Tensor, Tensor?, Tensor?)",
    flops=_forward_flops,
)
def lora_forward(
    kernels: Any,
    x: Tensor,
    w_in: Tensor,
    w_out: Tensor,
    scales: Tensor,
    a_in: Tensor | None,
    b_in: Tensor | None,
    a_out: Tensor | None,
    b_out: Tensor | None,
    ids: Tensor,
    scale_in: float,
    scale_out: float,
    for_backward: bool,
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """The output, each row's [gate | up] if `for_backward`, and its product with `a_in`."""
    x, w_in, w_out = unit_stride(x), one_dense_axis(w_in), one_dense_axis(w_out)
    groups = _groups(kernels, ids, scales, x, w_in, w_out)
    rows, (_, width, columns) = ids.numel(), w_out.shape
    hidden, gate_up = x.new_empty((rows, width)), x.new_empty((rows, 2 * width)) if for_backward else None
    low_in = low_rank = None
    if first := _prepare(a_in, b_in, scale_in, w_in):
        low_in = _product(groups, rows, x, first.a, gather=True)
        low_rank = low_in, *halves(first.b)
    groups.gate(x, *halves(w_in), hidden, gate_up, low_rank)
    y = x.new_empty((rows, columns))
    if second := _prepare(a_out, b_out, scale_out, w_out):
        groups.product((hidden, _product(groups, rows, hidden, second.a)), (w_out, second.b), y)
    else:
        groups.product((hidden,), (w_out,), y)
    return sum_by_token(groups, y, scales, weighted=True), gate_up, low_in


@primitive(
    f"lora_experts_backward(Tensor dy, {_OPERANDS}, Tensor gate_up, Tensor? low_in, float scale_in, float scale_out,"
    f" bool[] wanted) -> ({', '.join(['Tensor?'] * 8)})",
    flops=_backward_flops,
)
def lora_backward(
    kernels: Any,
    dy: Tensor,
    x: Tensor,
    w_in: Tensor,
    w_out: Tensor,
    scales: Tensor,
    a_in: Any,
    b_in: Any,
    a_out: Any,
    b_out: Any,
    ids: Tensor,
    gate_up: Tensor,
    low_in: Any,
    scale_in: float,
    scale_out: float,
    wanted: list[bool],
) -> tuple[Tensor | None, ...]:
    """The `wanted` gradients of the arguments from `x` to `b_out`."""
    want_x, want_w_in, want_w_out, want_scales, want_a_in, want_b_in, want_a_out, want_b_out = wanted
    dy, x, w_in, w_out = unit_stride(dy), unit_stride(x), one_dense_axis(w_in), one_dense_axis(w_out)
    groups, rows = _groups(kernels, ids, scales, x, w_in, w_out, dy), ids.numel()
    dgate_up, dscales = x.new_empty(gate_up.shape), scales.new_empty(scales.shape)
    hidden = x.new_empty((rows, w_out.shape[1]))  # it comes times the routing weights, which `dy` and `dlow` lack
    dx = da_in = db_in = da_out = db_out = low_rank = None

    if second := _prepare(a_out, b_out, scale_out, w_out):
        dlow = _product(groups, rows, dy, second.b.mT, gather=True)
        low_rank = dlow, second.a.mT
    groups.gate_backward(dy, w_out.mT, gate_up.contiguous(), dgate_up, hidden, dscales, low_rank)
    dw_out = weight_gradient(groups, w_out, hidden, dy, gather_dy=True) if want_w_out else None
    if second and want_a_out:
        da_out = _factor_gradient(groups, a_out, 1.0, second.a, hidden, dlow)
    if second and want_b_out:
        low_out = _product(groups, rows, hidden, second.a)
        db_out = _factor_gradient(groups, b_out, scale_out, second.b, low_out, dy, gather_dy=True)
    del hidden

    first = _prepare(a_in, b_in, scale_in, w_in)
    if first and (want_x or want_a_in):
        dlow = _product(groups, rows, dgate_up, first.b.mT)
    if want_x:
        dx = x.new_empty((rows, x.shape[1]))
        if first:
            groups.product((dgate_up, dlow), (w_in.mT, first.a.mT), dx)
        else:
            groups.product((dgate_up,), (w_in.mT,), dx)
        dx = sum_by_token(groups, dx, scales, weighted=False)
    dw_in = weight_gradient(groups, w_in, x, dgate_up, gather_x=True) if want_w_in else None
    if first and want_a_in:
        da_in = _factor_gradient(groups, a_in, 1.0, first.a, x, dlow, gather_x=True)
    if first and want_b_in:
        db_in = _factor_gradient(groups, b_in, scale_in, first.b, low_in.contiguous(), dgate_up)
    return dx, dw_in, dw_out, dscales if want_scales else None, da_in, db_in, da_out, db_out


def _save(ctx: Any, arguments: tuple[Any, ...], results: tuple[Any, ...]) -> tuple[Any, ...]:
    *operands, ctx.scale_in, ctx.scale_out, _for_backward = arguments
    _y, *kept = results
    ctx.mark_non_differentiable(*(tensor for tensor in kept if tensor is not None))
    return *operands, *kept


def _backward(ctx: Any, saved: tuple[Any, ...], dy: Tensor, *_: None) -> tuple[Any, ...]:
    return lora_backward(ctx.route, dy, *saved, ctx.scale_in, ctx.scale_out, list(ctx.needs_input_grad[:8]))


lora_forward.differentiate(_save, _backward)
