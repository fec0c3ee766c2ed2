"""Low-rank adapters in plain PyTorch.

Dropout's bits are a hash of a seed, the adapter's number and the element's position, so that the backward and every
back end see the same ones.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from tilewright._kernels import dropout
from tilewright._ops.matmul.reference import dense, linear
from tilewright._ops.quantize.tensor import QuantizedTensor
from tilewright._runtime.layout import product_dtype


class Adapter(NamedTuple):
    """Adds `scale * dropout(x) aᵀ bᵀ` to a linear layer's result."""

    a: Tensor  # (r, K)
    b: Tensor  # (N, r)
    scale: float = 1.0
    dropout_p: float = 0.0


def seed_for(adapters: Sequence[Adapter], x: Tensor) -> Tensor | None:
    """One for all the adapters that share an input."""
    return dropout.draw_seed(x.device) if any(adapter.dropout_p for adapter in adapters) else None


def update(x: Tensor, adapter: Adapter, seed: Tensor | None, number: int = 0) -> Tensor:
    a, b, scale, dropout_p = adapter
    x = x.to(dtype := product_dtype(x))
    if seed is not None and x.numel():
        shape = torch.Size((1, number + 1, x.numel() // x.shape[-1], x.shape[-1]))
        x = x.where(dropout.kept(seed, shape, dropout_p)[0, number].view(x.shape), 0)
    return linear(linear(x, a.to(dtype)), b.to(dtype)) * (scale * dropout.gain(dropout_p))


def lora_linear(
    x: Tensor,
    weight: Tensor | QuantizedTensor,
    a: Tensor,
    b: Tensor,
    bias: Tensor | None = None,
    *,
    scale: float = 1.0,
    dropout_p: float = 0.0,
) -> Tensor:
    adapter, dtype = Adapter(a, b, scale, dropout_p), product_dtype(x)
    base = linear(x.to(dtype), dense(weight, dtype).to(dtype), bias if bias is None else bias.to(dtype))
    return base + update(x, adapter, seed_for([adapter], x))
