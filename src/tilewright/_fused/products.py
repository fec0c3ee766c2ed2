"""The linear layers inside a block."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tilewright._kernels.product import Epilogue, product
from tilewright._runtime.boundary import check_storage
from tilewright._runtime.checks import KERNEL_DTYPES
from tilewright._runtime.layout import product_dtype
from tilewright._runtime.primitive import runs_directly

Projection = tuple[Tensor, Tensor | None]  # a linear layer's weight and bias


def worth_fusing(x: Tensor) -> bool:
    """Whether blocks should serve a call on this hidden state.

    They round less often than their parts, and DPO and GRPO magnify any difference between a policy and a pass without
    gradients. So only a decoding step does without. Under torch.compile the compiler chooses what to fuse and keep.
    """
    return not torch.compiler.is_compiling() and (torch.is_grad_enabled() or (x.ndim > 1 and x.shape[-2] > 1))


def fits(projection: Projection, inputs: int, outputs: int | None = None) -> bool:
    """Whether the kernels can take this projection as one from `inputs` features, to `outputs` or any number."""
    weight, bias = projection
    shape = weight.shape
    return (
        len(shape) == 2
        and shape[1] == inputs
        and outputs in (None, shape[0])
        and (bias is None or bias.shape == shape[:1])
    )


def ready(op: str, x: Tensor, projections: Sequence[Projection], *others: Tensor | None) -> list[Any] | None:
    """The weights and biases in the products' dtype, if a block is of use for this call. The caller checks shapes."""
    parameters = [tensor for projection in projections for tensor in projection]
    tensors = [tensor for tensor in (*others, *parameters) if tensor is not None]
    if not runs_directly(tensors):
        return None
    device = x.device
    if not (x.ndim and x.numel()) or not all(
        t.device == device and t.dtype in KERNEL_DTYPES and t.layout is torch.strided for t in tensors
    ):
        return None
    check_storage(op, "each input and parameter", tensors)
    dtype = product_dtype(x)
    if dtype == x.dtype and (x.is_meta or not torch.is_autocast_enabled(x.device.type)):
        return parameters if all(tensor is None or tensor.dtype == dtype for tensor in parameters) else None
    return [tensor if tensor is None else tensor.to(dtype) for tensor in parameters]


def as_matrix(tensor: Tensor) -> Tensor:
    return tensor.reshape(-1, tensor.shape[-1])


def project(op: str, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    result = x.new_empty((*x.shape[:-1], weight.shape[0]))
    product(op, as_matrix(x), weight.T, as_matrix(result), Epilogue(bias=bias))
    return result


def project_onto(op: str, residual: Tensor | None, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """`residual + project(op, x, weight, bias)`."""
    if residual is None or bias is not None or residual.dtype != x.dtype:
        projected = project(op, x, weight, bias)
        return projected if residual is None else residual + projected
    result = residual.clone(memory_format=torch.contiguous_format)
    product(op, as_matrix(x), weight.T, as_matrix(result), Epilogue(accumulate=True))
    return result


def parameter_gradients(
    op: str, dy: Tensor, x: Tensor | None, weight: Tensor, wanted: Sequence[bool]
) -> list[Tensor | None]:
    dweight = None
    if wanted[0] and x is not None:
        dweight = weight.new_empty(weight.shape)
        product(op, dy.T, as_matrix(x), dweight)
    return [dweight, dy.sum(0) if wanted[1] else None]
