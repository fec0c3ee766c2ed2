"""Grouped matrix products and mixtures of SwiGLU experts.

A back end's `by_sizes` or `by_expert` returns its `groups`, whose methods are the kernels. Under `by_expert` a row is
a (token, choice) pair, in order of expert, and the kernels gather from the operands that have a row a token.

`product` sums one or two products. `gate` and `gate_backward` take a second as `low_rank`: a contiguous input of
(rows, R), and its weights of (E, R, N). R is a multiple of 16. Both products' weights are dense along the same axis.
"""

from typing import Any

import torch
from torch import Tensor

from tilewright._kernels.product.operands import cast, one_dense_axis
from tilewright._ops.experts import reference
from tilewright._runtime import checks
from tilewright._runtime.layout import product_dtype, unit_stride
from tilewright._runtime.primitive import NO_KERNELS, primitive
from tilewright._runtime.registry import Op, Route

__all__ = ["grouped_matmul", "grouped_swiglu", "moe_swiglu"]

GROUPED_MATMUL = Op("grouped_matmul", __name__, reference.grouped_matmul, matrix_units=True)
GROUPED_SWIGLU = Op("grouped_swiglu", __name__, reference.grouped_swiglu, matrix_units=True)
MOE_SWIGLU = Op("moe_swiglu", __name__, reference.moe_swiglu, matrix_units=True)

_MOST_ROWS = 2**31 - 2**16  # row numbers are 32-bit, with room for a last tile


@GROUPED_MATMUL.public
def grouped_matmul(x: Tensor, weights: Tensor, group_sizes: Tensor) -> Tensor:
    """Each run of consecutive rows of `x` times its own matrix: (T, N).

    x: (T, K). weights: (E, K, N), of any strides. group_sizes: (E,) integers that add up to T, on `x`'s device.
    """
    op = "grouped_matmul"
    _check_input(op, x)
    _check_weights(op, "weights", weights, x, None, x.shape[1])
    _check_sizes(op, group_sizes, weights)
    dtype = product_dtype(x)
    x, weights = cast(op, "x", x, dtype), cast(op, "weights", weights, dtype)
    route = GROUPED_MATMUL.choose(x, weights, group_sizes, unsupported=_too_many(x.shape[0]))
    if route.fallback:
        return route.fallback(x, weights, group_sizes)
    return product_forward(route, x, weights, group_sizes)


@GROUPED_SWIGLU.public
def grouped_swiglu(x: Tensor, w_gate: Tensor, w_up: Tensor | None, w_down: Tensor, group_sizes: Tensor) -> Tensor:
    """`(silu(x @ w_gate[e]) * (x @ w_up[e])) @ w_down[e]` for each run `e` of consecutive rows: (T, N).

    x: (T, K). w_gate, w_up: (E, K, I), or w_gate (E, K, 2 I) as [gate | up] and `w_up=None`. w_down: (E, I, N).
    Weights may have any strides. group_sizes: (E,) integers that add up to T, on `x`'s device.
    """
    x, w_gate, w_up, w_down = _swiglu_operands("grouped_swiglu", x, w_gate, w_up, w_down)
    _check_sizes("grouped_swiglu", group_sizes, w_gate)
    route = GROUPED_SWIGLU.choose(x, w_gate, w_up, w_down, group_sizes, unsupported=_too_many(x.shape[0]))
    if route.fallback:
        return route.fallback(x, w_gate, w_up, w_down, group_sizes)
    return _swiglu(route, x, w_gate, w_up, w_down, None, group_sizes)


@MOE_SWIGLU.public
def moe_swiglu(
    x: Tensor, w_gate: Tensor, w_up: Tensor | None, w_down: Tensor, expert_ids: Tensor, expert_weights: Tensor
) -> Tensor:
    """For each token, the sum of its chosen experts' SwiGLU outputs times `expert_weights`: (T, N).

    x and the weights are as in `grouped_swiglu`. expert_ids: (T, top_k) integers below E. expert_weights: (T, top_k).
    """
    op = "moe_swiglu"
    x, w_gate, w_up, w_down = _swiglu_operands(op, x, w_gate, w_up, w_down)
    checks.indices(op, "expert_ids", expert_ids, x)
    if expert_ids.ndim != 2 or expert_ids.shape[0] != x.shape[0]:
        raise ValueError(f"{op}: expert_ids must have shape ({x.shape[0]}, top_k); got {tuple(expert_ids.shape)}")
    checks.shaped(op, "expert_weights", expert_weights, x, expert_ids.shape)
    route = MOE_SWIGLU.choose(
        x, w_gate, w_up, w_down, expert_ids, expert_weights, unsupported=_too_many(expert_ids.numel())
    )
    if route.fallback:
        return route.fallback(x, w_gate, w_up, w_down, expert_ids, expert_weights)
    return _swiglu(route, x, w_gate, w_up, w_down, expert_weights, expert_ids)


def _swiglu(
    route: Route, x: Tensor, w_gate: Tensor, w_up: Tensor | None, w_down: Tensor, scales: Tensor | None, routing: Tensor
) -> Tensor:
    tensors = x, w_gate, w_up, w_down, scales
    for_backward = torch.is_grad_enabled() and any(tensor is not None and tensor.requires_grad for tensor in tensors)
    y, _ = swiglu_forward(route, x, w_gate, w_up, w_down, scales, routing, for_backward)
    return y


def _too_many(rows: int) -> str:
    return "there are 2^31 rows or more" if rows > _MOST_ROWS else ""


def _check_input(op: str, x: Tensor) -> None:
    checks.floating(op, "x", x)
    if x.ndim != 2:
        raise ValueError(f"{op}: x must have shape (T, K); got {tuple(x.shape)}")


def _check_weights(op: str, name: str, weights: Tensor, x: Tensor, experts: int | None, size_k: int) -> None:
    checks.floating(op, name, weights, x)
    shape = weights.shape
    if len(shape) != 3 or shape[1] != size_k or shape[0] == 0 or (experts is not None and shape[0] != experts):
        raise ValueError(f"{op}: {name} must have shape ({experts or 'E > 0'}, {size_k}, N); got {tuple(shape)}")


def _check_sizes(op: str, group_sizes: Tensor, weights: Tensor) -> None:
    checks.indices(op, "group_sizes", group_sizes, weights)
    checks.shape(op, "group_sizes", group_sizes, weights.shape[:1])


def _swiglu_operands(
    op: str, x: Tensor, w_gate: Tensor, w_up: Tensor | None, w_down: Tensor
) -> tuple[Tensor, Tensor, Tensor | None, Tensor]:
    """The four tensors, checked and in the product's dtype."""
    _check_input(op, x)
    _check_weights(op, "w_gate", w_gate, x, None, x.shape[1])
    experts, _, width = w_gate.shape
    if w_up is not None:
        checks.shaped(op, "w_up", w_up, x, w_gate.shape)
    elif width % 2:
        raise ValueError(f"{op}: w_gate must have an even last axis when w_up is None; got {tuple(w_gate.shape)}")
    _check_weights(op, "w_down", w_down, x, experts, width // 2 if w_up is None else width)
    dtype = product_dtype(x)
    w_up = w_up if w_up is None else cast(op, "w_up", w_up, dtype)
    return cast(op, "x", x, dtype), cast(op, "w_gate", w_gate, dtype), w_up, cast(op, "w_down", w_down, dtype)


def _weight_gradient(
    groups: Any, weights: Tensor, x: Tensor, dy: Tensor, *, gather_x: bool = False, gather_dy: bool = False
) -> Tensor:
    """`x.T @ dy` for each group, laid out like `weights`, so that a transposed parameter takes it with no copy."""
    experts, size_k, columns = weights.shape
    if weights.stride(1) == 1 and weights.stride(2) != 1:
        gradient = weights.new_empty_strided(weights.shape, (size_k * columns, 1, size_k))
        groups.weight_gradient(dy, x, gradient.mT, gather_dy, gather_x)
    else:
        gradient = weights.new_empty((experts, size_k, columns))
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
    return dx, _weight_gradient(groups, weights, x, dy) if want_dweights else None


def _swiglu_groups(kernels: Any, routing: Tensor, scales: Tensor | None, x: Tensor, others: tuple[Tensor, ...]) -> Any:
    if scales is None:
        return kernels.by_sizes("grouped_swiglu", routing, x, others) or NO_KERNELS
    return kernels.by_expert(routing, scales, x, others) or NO_KERNELS


def _halves(gate_up: Tensor) -> tuple[Tensor, Tensor]:
    width = gate_up.shape[-1] // 2
    return gate_up[..., :width], gate_up[..., width:]


def _sum_by_token(groups: Any, rows: Tensor, scales: Tensor | None, *, weighted: bool) -> Tensor:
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
    w_gate, w_up = _halves(w_gate) if w_up is None else (w_gate, one_dense_axis(w_up))
    groups = _swiglu_groups(kernels, routing, scales, x, (w_gate, w_up, w_down))
    rows, (_, width, columns) = x.shape[0] if scales is None else scales.numel(), w_down.shape
    hidden, y = x.new_empty((rows, width)), x.new_empty((rows, columns))
    gate_up = x.new_empty((rows, 2 * width)) if for_backward else None
    groups.gate(x, w_gate, w_up, hidden, gate_up)
    groups.product((hidden,), (w_down,), y)
    return _sum_by_token(groups, y, scales, weighted=True), gate_up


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
    dw_down = _weight_gradient(groups, w_down, scaled_hidden, dy, gather_dy=True) if want_down else None
    del scaled_hidden  # the first layer's backward is a training step's peak of memory

    dgate, dup = (dgate_up, dgate_up) if w_up is None else _halves(dgate_up)  # one matrix takes both halves
    dx = None
    if want_x:
        dx = x.new_empty((rows, x.shape[1]))
        if w_up is None:
            groups.product((dgate_up,), (w_gate.mT,), dx)
        else:
            groups.product((dgate, dup), (w_gate.mT, w_up.mT), dx)
        dx = _sum_by_token(groups, dx, scales, weighted=False)
    dw_gate = _weight_gradient(groups, w_gate, x, dgate, gather_x=True) if want_gate else None
    dw_up = _weight_gradient(groups, w_up, x, dup, gather_x=True) if want_up and w_up is not None else None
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
