"""The grouped product, forward and backward.

A back end's `by_sizes` or `by_expert` returns its `groups`, whose methods are the kernels. Under `by_expert` a row is
a (token, choice) pair, in order of expert, and the kernels gather from the operands that have a row a token.

`product` sums one or two products. `gate` and `gate_backward` take a second as `low_rank`, whose input is contiguous
and whose rank is a multiple of 16. Both products' weights are dense along the same axis.
Any weights but a low-rank term's may be a `PackedStack`. `gate` takes a packed [gate | up] whole, with None for up.

Those two know only plain SwiGLU. Any other gate is a pass between products. `activate` adds the bias to `gate_up` in
place, and gates it. `activate_backward` takes `dhidden` without the routing weights, in float32 or in `hidden` itself,
and leaves what `gate_backward` does. `add_bias` works in place. With `gather`, `bias_gradient` sums each row's token
times its routing weight.
"""

from typing import Any

import torch
from torch import Tensor

from tilewright._ops.experts.stacks import packing_schema, unflatten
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


def bias_gradient(groups: Any, bias: Tensor, dy: Tensor, *, gather: bool = False) -> Tensor:
    gradient = bias.new_empty(bias.shape)
    groups.bias_gradient(dy, gradient, gather)
    return gradient


_OPERANDS = f"Tensor x, Tensor weights, Tensor? bias, Tensor sizes, {packing_schema('weights')}"


def _flops(x: Tensor, weights: Tensor, bias: Tensor | None, sizes: Tensor, *packing: Any) -> int:
    return 2 * x.numel() * unflatten([weights], packing)[0].shape[2]


def _backward_flops(dy: Tensor, x: Tensor, *arguments: Any) -> int:
    *_, want_dx, want_dweights, _want_dbias = arguments
    return (want_dx + want_dweights) * 2 * x.numel() * dy.shape[1]


@primitive(f"grouped_matmul({_OPERANDS}) -> Tensor", flops=_flops)
def product_forward(kernels: Any, x: Tensor, weights: Any, bias: Tensor | None, sizes: Tensor, *packing: Any) -> Tensor:
    x, (weights,) = unit_stride(x), unflatten([weights], packing)
    groups = kernels.by_sizes("grouped_matmul", sizes, x, (weights,)) or NO_KERNELS
    y = x.new_empty((x.shape[0], weights.shape[2]))
    groups.product((x,), (weights,), y)
    if bias is not None:
        groups.add_bias(y, bias.contiguous())
    return y


@primitive(
    f"grouped_matmul_backward(Tensor dy, {_OPERANDS}, bool want_dx, bool want_dweights, bool want_dbias)"
    " -> (Tensor?, Tensor?, Tensor?)",
    flops=_backward_flops,
)
def product_backward(
    kernels: Any, dy: Tensor, x: Tensor, weights: Any, bias: Any, sizes: Tensor, *others: Any
) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
    *packing, want_dx, want_dweights, want_dbias = others
    dy, x, (weights,) = unit_stride(dy), unit_stride(x), unflatten([weights], packing, exact=True)
    groups = kernels.by_sizes("grouped_matmul", sizes, x, (weights, dy)) or NO_KERNELS
    dx = x.new_empty(x.shape) if want_dx else None
    if want_dx:
        groups.product((dy,), (weights.mT,), dx)
    dweights = weight_gradient(groups, weights, x, dy) if want_dweights else None
    return dx, dweights, bias_gradient(groups, bias, dy) if want_dbias else None


def _save(ctx: Any, arguments: tuple[Any, ...], y: Tensor) -> tuple[Any, ...]:
    *tensors, ctx.formats, ctx.stack_layouts = arguments
    return tuple(tensors)


def _backward(ctx: Any, saved: tuple[Any, ...], dy: Tensor) -> tuple[Any, ...]:
    return product_backward(ctx.route, dy, *saved, ctx.formats, ctx.stack_layouts, *ctx.needs_input_grad[:3])


product_forward.differentiate(_save, _backward)
