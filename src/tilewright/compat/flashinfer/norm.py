"""Norms over the last axis. `input` is (..., H), and the parameters (H,)."""

import torch
from torch import Tensor

import tilewright as tw

__all__ = ["fused_add_rmsnorm", "gemma_fused_add_rmsnorm", "gemma_rmsnorm", "layernorm", "rmsnorm"]


@torch.no_grad()
def rmsnorm(
    input: Tensor, weight: Tensor, eps: float = 1e-6, out: Tensor | None = None, enable_pdl: bool | None = None
) -> Tensor:
    """`input / rms(input) * weight`."""
    return tw.rms_norm(input, weight, eps, out=out)


@torch.no_grad()
def gemma_rmsnorm(
    input: Tensor, weight: Tensor, eps: float = 1e-6, out: Tensor | None = None, enable_pdl: bool | None = None
) -> Tensor:
    """`input / rms(input) * (1 + weight)`."""
    return tw.rms_norm(input, weight, eps, weight_offset=1.0, out=out)


def fused_add_rmsnorm(
    input: Tensor, residual: Tensor, weight: Tensor, eps: float = 1e-6, enable_pdl: bool | None = None
) -> None:
    """Leaves `input + residual` in `residual`, and its `rmsnorm` in `input`."""
    _add_and_normalize(input, residual, weight, eps, 0.0)


def gemma_fused_add_rmsnorm(
    input: Tensor, residual: Tensor, weight: Tensor, eps: float = 1e-6, enable_pdl: bool | None = None
) -> None:
    """Leaves `input + residual` in `residual`, and its `gemma_rmsnorm` in `input`."""
    _add_and_normalize(input, residual, weight, eps, 1.0)


@torch.no_grad()
def layernorm(input: Tensor, gemma: Tensor, beta: Tensor, eps: float = 1e-6) -> Tensor:
    """LayerNorm with the weight `gemma` (FlashInfer's spelling of gamma) and the bias `beta`."""
    return tw.layer_norm(input, gemma, beta, eps)


@torch.no_grad()
def _add_and_normalize(input: Tensor, residual: Tensor, weight: Tensor, eps: float, offset: float) -> None:
    normed, total = tw.add_rms_norm(input, residual, weight, eps, weight_offset=offset)
    residual.copy_(total)
    input.copy_(normed)
