"""The linear layers inside a block."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tilewright._ops.matmul.product import product
from tilewright._runtime.layout import product_dtype
from tilewright._runtime.primitive import runs_directly

Projection = tuple[Tensor, Tensor | None]  # a linear layer's weight and bias


def ready(x: Tensor, projections: Sequence[Projection], *others: Tensor | None) -> list[Any] | None:
    """The weights and biases in the products' dtype, if a block is of use for this call."""
    parameters = [tensor for projection in projections for tensor in projection]
    tensors = [tensor for tensor in (*others, *parameters) if tensor is not None]
    if not (torch.is_grad_enabled() and runs_directly(tensors) and any(tensor.requires_grad for tensor in tensors)):
        return None
    if not x.numel() or x.dtype == torch.float64 or any(tensor.device != x.device for tensor in tensors):
        return None
    dtype = product_dtype(x)
    if dtype == x.dtype and not torch.is_autocast_enabled(x.device.type):
        return parameters if all(tensor is None or tensor.dtype == dtype for tensor in parameters) else None
    return [tensor if tensor is None else tensor.to(dtype) for tensor in parameters]


def as_matrix(tensor: Tensor) -> Tensor:
    return tensor.reshape(-1, tensor.shape[-1])


def project(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    result = x.new_empty((*x.shape[:-1], weight.shape[0]))
    product(as_matrix(x), weight.T, as_matrix(result), bias=bias)
    return result


def project_onto(residual: Tensor | None, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """`residual + project(x, weight, bias)`."""
    if residual is None or bias is not None or residual.dtype != x.dtype:
        projected = project(x, weight, bias)
        return projected if residual is None else residual + projected
    result = residual.clone(memory_format=torch.contiguous_format)
    product(as_matrix(x), weight.T, as_matrix(result), accumulate=True)
    return result


def parameter_gradients(dy: Tensor, x: Tensor | None, weight: Tensor, wanted: Sequence[bool]) -> list[Tensor | None]:
    dweight = None
    if wanted[0] and x is not None:
        dweight = weight.new_empty(weight.shape)
        product(dy.T, as_matrix(x), dweight)
    return [dweight, dy.sum(0) if wanted[1] else None]
