"""The norms for serving in plain PyTorch."""

import torch
from torch import Tensor

from tilewright._kernels.formats import float8


def norm_into(
    x: Tensor,
    out: Tensor,
    weight: Tensor | None,
    eps: float,
    *,
    residual: Tensor | None = None,
    bias: Tensor | None = None,
    scale: float | Tensor = 1.0,
    weight_offset: float = 0.0,
    centered: bool = False,
) -> None:
    total = x.to(torch.promote_types(x.dtype, torch.float32))
    total = total if residual is None else total + residual
    y = total - total.mean(-1, keepdim=True) if centered else total
    y = y * torch.rsqrt(y.square().mean(-1, keepdim=True) + eps)
    y = y if weight is None else y * (weight.to(y.dtype) + weight_offset)
    y = y if bias is None else y + bias
    y = y / (scale.reshape(()) if isinstance(scale, Tensor) else scale)
    if residual is not None:
        residual.copy_(total)
    out.copy_(float8.rounded(y, out.dtype))
