"""The grouped product, forward and backward.

A back end's `by_sizes` or `by_expert` returns its `groups`, whose methods are the kernels. Under `by_expert` a row is
a (token, choice) pair, in order of expert, and the kernels gather from the operands that have a row a token.

`product` sums one or two products. `gate` and `gate_backward` take a second as `low_rank`, whose input is contiguous
and whose rank is a multiple of 16. Both products' weights are dense along the same axis.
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


def _backward_product(ctx: Any, saved: tuple[Any, ...], dy: Tensor) -> tuple[Any, ...]:
    x, weights, sizes = saved
    want_dx, want_dweights, *_ = ctx.needs_input_grad
    return product_backward(ctx.route, dy, x, weights, sizes, want_dx, want_dweights)


product_forward.differentiate(lambda ctx, arguments, y: arguments, _backward_product)
