"""Matrix products in plain PyTorch."""

import torch
import torch.nn.functional as F
from torch import Tensor

from tilewright._kernels.product import vendor
from tilewright._ops.quantize.reference import dequantize
from tilewright._ops.quantize.tensor import QuantizedTensor


def exact_dtype(x: Tensor) -> torch.dtype:
    """The dtype in which PyTorch multiplies `x` with float32 sums or better, whatever its flags allow."""
    return torch.float64 if vendor.loosened(x) else x.dtype


def matmul(a: Tensor, b: Tensor, *, precision: str = "ieee") -> Tensor:
    dtype = exact_dtype(a)
    return torch.matmul(a.to(dtype), b.to(dtype)).to(a.dtype)


def dense(weight: Tensor | QuantizedTensor, dtype: torch.dtype) -> Tensor:
    return dequantize(weight, dtype) if isinstance(weight, QuantizedTensor) else weight


def linear(
    x: Tensor, weight: Tensor | QuantizedTensor, bias: Tensor | None = None, *, activations: str | None = None
) -> Tensor:
    weight, dtype = dense(weight, x.dtype), exact_dtype(x)
    return F.linear(x.to(dtype), weight.to(dtype), bias if bias is None else bias.to(dtype)).to(x.dtype)
