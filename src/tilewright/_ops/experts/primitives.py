"""The steps of the grouped products and the experts, forward and backward.

A back end's `by_sizes` or `by_expert` returns its `groups`, whose methods are the kernels. Under `by_expert` a row is
a (token, choice) pair, in order of expert, and the kernels gather from the operands that have a row a token.

`product` sums one or two products. `gate` and `gate_backward` take a second as `low_rank`: a contiguous input of
(rows, R), and its weights of (E, R, N). R is a multiple of 16. Both products' weights are dense along the same axis.
"""

from typing import Any

import torch
from torch import Tensor

from tilewright._kernels.product.operands import one_dense_axis
from tilewright._runtime.layout import unit_stride
from tilewright._runtime.primitive import NO_KERNELS, primitive


def weight_gradient(
    groups: Any,
    weights: Tensor,
    x: Tensor,
    dy: Tensor,
    *,
    gather_x: bool = False,
    gather_dy: bool = False,
    dtype: torch.dtype | None = None,
) -> Tensor:
    """`x.T @ dy` for each group, laid out like `weights`, so that a transposed parameter takes it with no copy."""
    experts, size_k, columns = weights.shape
    if weights.stride(1) == 1 and weights.stride(2) != 1:
        gradient = weights.new_empty_strided(weights.shape, (size_k * columns, 1, size_k), dtype=dtype)
        groups.weight_gradient(dy, x, gradient.mT, gather_dy, gather_x)
    else:
        gradient = weights.new_empty((experts, size_k, columns), dtype=dtype)
        groups.weight_gradient(x, dy, gradient, gather_x, gather_dy)
    return gradient


def _product_flops(x: Tensor, weights: Tensor, sizes: Tensor) -> int:
    return 2 * x.numel() * weights.shape[2]


def _product_backward_flops(
    dy: Tensor, x: Tensor, weights: Tensor, sizes: Tensor, want_dx: bool, want_dweights: bool
) -> int:
    return (want_dx + want_dweights) * _product_flops(x, weights, sizes)


@primitive("grouped_matmul(Tensor x, Tensor weights, Tensor sizes) -> Tensor", flops=_product_flops)
def product_forward(kernels: Any, x: Tensor, weights: Tensor, sizes: Tensor) -> Tensor:
    x, weights = unit_stride(x), one_dense_axis(weights)
    groups = kernels.by_sizes("grouped_matmul", sizes, x, (weights,)) or NO_KERNELS
    y = x.new_empty((x.shape[0], weights.shape[2]))
    groups.product((x,), (weights,), y)
    return y


@primitive(
    "grouped_matmul_backward(Tensor dy, Tensor x, Tensor weights, Tensor sizes, bool want_dx, bool want_dweights)"
    " -> (Tensor?, Tensor?)",
    flops=_product_backward_flops,
)
def product_backward(
    kernels: Any, dy: Tensor, x: Tensor, weights: Tensor, sizes: Tensor, want_dx: bool, want_dweights: bool
) -> tuple[Tensor | None, Tensor | None]:
    dy, x, weights = unit_stride(dy), unit_stride(x), one_dense_axis(weights)
    groups = kernels.by_sizes("grouped_matmul", sizes, x, (weights, dy)) or NO_KERNELS
    dx = x.new_empty(x.shape) if want_dx else None
    if want_dx:
        groups.product((dy,), (weights.mT,), dx)
    return dx, weight_gradient(groups, weights, x, dy) if want_dweights else None


def _swiglu_groups(kernels: Any, routing: Tensor, scales: Tensor | None, x: Tensor, others: tuple[Tensor, ...]) -> Any:
    if scales is None:
        return kernels.by_sizes("grouped_swiglu", routing, x, others) or NO_KERNELS
    return kernels.by_expert(routing, scales, x, others) or NO_KERNELS


def halves(gate_up: Tensor) -> tuple[Tensor, Tensor]:
    width = gate_up.shape[-1] // 2
    return gate_up[..., :width], gate_up[..., width:]


def sum_by_token(groups: Any, rows: Tensor, scales: Tensor | None, *, weighted: bool) -> Tensor:
    if scales is None:
        return rows
    total = rows.new_empty((scales.shape[0], rows.shape[1]))
    groups.combine(rows, total, weighted)
    return total


def _projection_flops(x: Tensor, weights: Tensor | None, scales: Tensor | None) -> int:
    rows = x.shape[0] if scales is None else scales.numel()
    return 0 if weights is None else 2 * rows * weights.shape[1] * weights.shape[2]


def _swiglu_flops(
    x: Tensor,
    w_gate: Tensor,
    w_up: Tensor | None,
    w_down: Tensor,
    scales: Tensor | None,
    routing: Tensor,
    for_backward: bool,
) -> int:
    return sum(_projection_flops(x, weights, scales) for weights in (w_gate, w_up, w_down))


def _swiglu_backward_flops(
    dy: Tensor,
    x: Tensor,
    w_gate: Tensor,
    w_up: Tensor | None,
    w_down: Tensor,
    scales: Tensor | None,
    routing: Tensor,
    gate_up: Tensor,
    wanted: list[bool],
) -> int:
    gate, up, down = (_projection_flops(x, weights, scales) for weights in (w_gate, w_up, w_down))
    want_x, want_gate, want_up, want_down, _ = wanted
    return gate * (want_x + want_gate) + up * (want_x + want_up) + down * (1 + want_down)


@primitive(
    "swiglu_experts(Tensor x, Tensor w_gate, Tensor? w_up, Tensor w_down, Tensor? scales, Tensor routing,"
    " bool for_backward) -> (Tensor, Tensor?)",
    flops=_swiglu_flops,
)
def swiglu_forward(
    kernels: Any,
    x: Tensor,
    w_gate: Tensor,
    w_up: Tensor | None,
    w_down: Tensor,
    scales: Tensor | None,
    routing: Tensor,
    for_backward: bool,
) -> tuple[Tensor, Tensor | None]:
    """The output, and each row's [gate | up] if `for_backward`. `routing` is expert ids with `scales`, else sizes."""
    x, w_gate, w_down = unit_stride(x), one_dense_axis(w_gate), one_dense_axis(w_down)
    w_gate, w_up = halves(w_gate) if w_up is None else (w_gate, one_dense_axis(w_up))
    groups = _swiglu_groups(kernels, routing, scales, x, (w_gate, w_up, w_down))
    rows, (_, width, columns) = x.shape[0] if scales is None else scales.numel(), w_down.shape
    hidden, y = x.new_empty((rows, width)), x.new_empty((rows, columns))
    gate_up = x.new_empty((rows, 2 * width)) if for_backward else None
    groups.gate(x, w_gate, w_up, hidden, gate_up)
    groups.product((hidden,), (w_down,), y)
    return sum_by_token(groups, y, scales, weighted=True), gate_up


@primitive(
    "swiglu_experts_backward(Tensor dy, Tensor x, Tensor w_gate, Tensor? w_up, Tensor w_down, Tensor? scales,"
    " Tensor routing, Tensor gate_up, bool[] wanted) -> (Tensor?, Tensor?, Tensor?, Tensor?, Tensor?)",
    flops=_swiglu_backward_flops,
)
def swiglu_backward(
    kernels: Any,
    dy: Tensor,
    x: Tensor,
    w_gate: Tensor,
    w_up: Tensor | None,
    w_down: Tensor,
    scales: Tensor | None,
    routing: Tensor,
    gate_up: Tensor,
    wanted: list[bool],
) -> tuple[Tensor | None, ...]:
    """The `wanted` gradients of x, w_gate, w_up, w_down and scales. The hidden rows are computed again."""
    want_x, want_gate, want_up, want_down, want_scales = wanted
    dy, x, gate_up, w_down = unit_stride(dy), unit_stride(x), gate_up.contiguous(), one_dense_axis(w_down)
    w_gate, w_up = one_dense_axis(w_gate), w_up if w_up is None else one_dense_axis(w_up)
    others = (w_gate, w_down, dy) if w_up is None else (w_gate, w_up, w_down, dy)
    groups = _swiglu_groups(kernels, routing, scales, x, others)
    rows = gate_up.shape[0]
    dgate_up, scaled_hidden = x.new_empty(gate_up.shape), x.new_empty((rows, w_down.shape[1]))
    dscales = None if scales is None else scales.new_empty(scales.shape)
    groups.gate_backward(dy, w_down.mT, gate_up, dgate_up, scaled_hidden, dscales)
    dw_down = weight_gradient(groups, w_down, scaled_hidden, dy, gather_dy=True) if want_down else None
    del scaled_hidden  # the first layer's backward is a training step's peak of memory

    dgate, dup = (dgate_up, dgate_up) if w_up is None else halves(dgate_up)  # one matrix takes both halves
    dx = None
    if want_x:
        dx = x.new_empty((rows, x.shape[1]))
        if w_up is None:
            groups.product((dgate_up,), (w_gate.mT,), dx)
        else:
            groups.product((dgate, dup), (w_gate.mT, w_up.mT), dx)
        dx = sum_by_token(groups, dx, scales, weighted=False)
    dw_gate = weight_gradient(groups, w_gate, x, dgate, gather_x=True) if want_gate else None
    dw_up = weight_gradient(groups, w_up, x, dup, gather_x=True) if want_up and w_up is not None else None
    return dx, dw_gate, dw_up, dw_down, dscales if want_scales else None


def _backward_product(ctx: Any, saved: tuple[Any, ...], dy: Tensor) -> tuple[Any, ...]:
    x, weights, sizes = saved
    want_dx, want_dweights, *_ = ctx.needs_input_grad
    return product_backward(ctx.route, dy, x, weights, sizes, want_dx, want_dweights)


def _save_swiglu(ctx: Any, arguments: tuple[Any, ...], results: tuple[Tensor, Tensor]) -> tuple[Any, ...]:
    x, w_gate, w_up, w_down, scales, routing, _for_backward = arguments
    _y, gate_up = results
    ctx.mark_non_differentiable(gate_up)
    return x, w_gate, w_up, w_down, scales, routing, gate_up


def _backward_swiglu(ctx: Any, saved: tuple[Any, ...], dy: Tensor, _: None) -> tuple[Any, ...]:
    x, w_gate, w_up, w_down, scales, routing, gate_up = saved
    want_x, want_gate, want_up, want_down, want_scales, *_rest = ctx.needs_input_grad
    wanted = [want_x, want_gate, want_up, want_down, want_scales]
    return swiglu_backward(ctx.route, dy, x, w_gate, w_up, w_down, scales, routing, gate_up, wanted)


product_forward.differentiate(lambda ctx, arguments, y: arguments, _backward_product)
swiglu_forward.differentiate(_save_swiglu, _backward_swiglu)
