"""Norms over the last axis. `input` is (..., H), and the parameters (H,)."""

from typing import Any

import torch
from torch import Tensor

import tilewright as tw
from tilewright._kernels.formats import float8
from tilewright._ops.norm_into import norm_into
from tilewright._runtime import checks

__all__ = [
    "fused_add_rmsnorm",
    "fused_add_rmsnorm_quant",
    "gemma_fused_add_rmsnorm",
    "gemma_rmsnorm",
    "layernorm",
    "layernorm_quant",
    "rmsnorm",
    "rmsnorm_quant",
]


@torch.no_grad()
def rmsnorm(
    input: Tensor,
    weight: Tensor,
    eps: float = 1e-6,
    out: Tensor | None = None,
    enable_pdl: bool | None = None,
    *,
    backend: str = "auto",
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
    _add_and_normalize("fused_add_rmsnorm", input, residual, weight, eps, 0.0)


def gemma_fused_add_rmsnorm(
    input: Tensor, residual: Tensor, weight: Tensor, eps: float = 1e-6, enable_pdl: bool | None = None
) -> None:
    """Leaves `input + residual` in `residual`, and its `gemma_rmsnorm` in `input`."""
    _add_and_normalize("gemma_fused_add_rmsnorm", input, residual, weight, eps, 1.0)


@torch.no_grad()
def layernorm(input: Tensor, gemma: Tensor, beta: Tensor, eps: float = 1e-6) -> Tensor:
    """LayerNorm with the weight `gemma` (FlashInfer's spelling of gamma) and the bias `beta`."""
    return tw.layer_norm(input, gemma, beta, eps)


def rmsnorm_quant(
    out: Tensor, input: Tensor, weight: Tensor, scale: float | Tensor, eps: float = 1e-6, enable_pdl: bool | None = None
) -> None:
    """Leaves `rmsnorm(input) / scale` in `out`, which is float8."""
    _quantize("rmsnorm_quant", out, input, weight, scale, eps)


def fused_add_rmsnorm_quant(
    out: Tensor,
    input: Tensor,
    residual: Tensor,
    weight: Tensor,
    scale: float | Tensor,
    eps: float = 1e-6,
    enable_pdl: bool | None = None,
) -> None:
    """Leaves `input + residual` in `residual`, and its `rmsnorm` divided by `scale` in `out`, which is float8."""
    checks.floating("fused_add_rmsnorm_quant", "residual", residual)
    _quantize("fused_add_rmsnorm_quant", out, input, weight, scale, eps, residual=residual)


def layernorm_quant(
    out: Tensor,
    input: Tensor,
    gemma: Tensor,
    beta: Tensor,
    scale: float | Tensor,
    eps: float = 1e-6,
    enable_pdl: bool | None = None,
) -> None:
    """Leaves `layernorm(input) / scale` in `out`, which is float8."""
    _quantize("layernorm_quant", out, input, gemma, scale, eps, bias=beta, centered=True)


@torch.no_grad()
def _add_and_normalize(op: str, input: Tensor, residual: Tensor, weight: Tensor, eps: float, offset: float) -> None:
    checks.floating(op, "residual", residual)
    norm_into(input, input, weight, eps, residual=residual, weight_offset=offset)


@torch.no_grad()
def _quantize(
    op: str, out: Tensor, input: Tensor, weight: Tensor, scale: float | Tensor, eps: float, **options: Any
) -> None:
    checks.floating(op, "input", input)
    if getattr(out, "dtype", None) not in float8.DTYPES:
        raise TypeError(f"{op}: out must be a float8_e4m3fn or float8_e5m2 tensor; got {checks.describe(out)}")
    norm_into(input, out, weight, eps, scale=scale.to(input.device) if isinstance(scale, Tensor) else scale, **options)
