"""The dense products, through the library behind PyTorch."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tilewright._kernels.product.vendor import loosened


def _exactly(op: str, function: Callable[..., Tensor], x: Tensor, *others: Any) -> Tensor:
    if flag := loosened(x):
        raise ValueError(f"{op}: use_backend('vendor') cannot serve this call: {flag}")
    return function(x, *others)


def matmul(a: Tensor, b: Tensor, *, precision: str = "ieee") -> Tensor:
    return _exactly("matmul", torch.matmul, a, b)


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return _exactly("linear", F.linear, x, weight, bias if bias is None else bias.to(x.dtype))
