"""Gated activations. `input` is (..., 2H), holding [gate | up], and the result (..., H)."""

import torch
from torch import Tensor

import tilewright as tw

__all__ = ["gelu_and_mul", "gelu_tanh_and_mul", "silu_and_mul"]


@torch.no_grad()
def silu_and_mul(input: Tensor, out: Tensor | None = None, enable_pdl: bool | None = None) -> Tensor:
    """`silu(gate) * up`."""
    return tw.silu_and_mul(input, out=out)


@torch.no_grad()
def gelu_and_mul(input: Tensor, out: Tensor | None = None, enable_pdl: bool | None = None) -> Tensor:
    """`gelu(gate) * up`, with erf."""
    return tw.gelu_and_mul(input, out=out)


@torch.no_grad()
def gelu_tanh_and_mul(input: Tensor, out: Tensor | None = None, enable_pdl: bool | None = None) -> Tensor:
    """`gelu(gate) * up`, with the tanh approximation."""
    return tw.gelu_tanh_and_mul(input, out=out)
