"""RMSNorm in plain PyTorch."""

import torch
from torch import Tensor


def _normalize(x: Tensor, weight: Tensor | None, eps: float, weight_offset: float) -> Tensor:
    y = x * torch.rsqrt(x.square().mean(-1, keepdim=True) + eps)
    return y if weight is None else y * (weight.to(x.dtype) + weight_offset)


def rms_norm(x: Tensor, weight: Tensor | None = None, eps: float = 1e-6, *, weight_offset: float = 0.0) -> Tensor:
    wide = torch.promote_types(x.dtype, torch.float32)
    return _normalize(x.to(wide), weight, eps, weight_offset).to(x.dtype)


def add_rms_norm(
    x: Tensor, residual: Tensor, weight: Tensor | None = None, eps: float = 1e-6, *, weight_offset: float = 0.0
) -> tuple[Tensor, Tensor]:
    total = x.to(torch.promote_types(x.dtype, torch.float32)) + residual
    return _normalize(total, weight, eps, weight_offset).to(x.dtype), total.to(residual.dtype)
