"""Matrix products in plain PyTorch."""

import torch
import torch.nn.functional as F
from torch import Tensor

from tilewright._kernels.product import vendor


def exact_dtype(x: Tensor) -> torch.dtype:
    """The dtype in which PyTorch multiplies `x` with float32 sums or better, whatever its flags allow."""
    return torch.float64 if vendor.loosened(x) else x.dtype


def matmul(a: Tensor, b: Tensor, *, precision: str = "ieee") -> Tensor:
    dtype = exact_dtype(a)
    return torch.matmul(a.to(dtype), b.to(dtype)).to(a.dtype)


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    dtype = exact_dtype(x)
    return F.linear(x.to(dtype), weight.to(dtype), bias if bias is None else bias.to(dtype)).to(x.dtype)
