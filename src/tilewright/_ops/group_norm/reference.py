"""GroupNorm in plain PyTorch."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}


def memory_format(x: Tensor) -> torch.memory_format:
    """The layout of the results for `x`: channels last if that is nearer to its own."""
    if x.ndim in _CHANNELS_LAST and not x.is_contiguous() and x.stride(1) == 1:
        return _CHANNELS_LAST[x.ndim]
    return torch.contiguous_format


def _grouped(x: Tensor, groups: int) -> Tensor:
    """`x` as (N, groups, channels of a group, positions), in float32 or wider."""
    shape = (x.shape[0], groups, x.shape[1] // groups, math.prod(x.shape[2:]))
    return x.to(torch.promote_types(x.dtype, torch.float32)).reshape(shape)


def _per_channel(parameter: Tensor, grouped: Tensor) -> Tensor:
    return parameter.to(grouped.dtype).reshape(*grouped.shape[1:3], 1)


def _shaped_like(x: Tensor, grouped: Tensor, dtype: torch.dtype) -> Tensor:
    return grouped.reshape(x.shape).to(dtype).contiguous(memory_format=memory_format(x))


def group_norm(
    x: Tensor,
    num_groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    activation: str | None = None,
    return_stats: bool = False,
    out_dtype: torch.dtype | None = None,
) -> Tensor | tuple[Tensor, Tensor, Tensor]:
    grouped = _grouped(x, num_groups)
    mean = grouped.mean((2, 3), keepdim=True)
    centred = grouped - mean
    rstd = torch.rsqrt(centred.square().mean((2, 3), keepdim=True) + eps)
    y = centred * rstd
    if weight is not None:
        y = y * _per_channel(weight, y)
    if bias is not None:
        y = y + _per_channel(bias, y)
    y = _shaped_like(x, F.silu(y) if activation else y, torch.promote_types(x.dtype, out_dtype or x.dtype))
    return (y, mean.detach()[..., 0, 0], rstd.detach()[..., 0, 0]) if return_stats else y


def group_norm_backward(
    dy: Tensor, x: Tensor, mean: Tensor, rstd: Tensor, weight: Tensor | None, num_groups: int
) -> tuple[Tensor, Tensor, Tensor]:
    grad, rstd = _grouped(dy, num_groups), rstd[..., None, None]
    normed = (_grouped(x, num_groups) - mean[..., None, None]) * rstd
    scaled = grad if weight is None else grad * _per_channel(weight, grad)
    dx = (scaled - scaled.mean((2, 3), keepdim=True) - normed * (scaled * normed).mean((2, 3), keepdim=True)) * rstd
    dtype = x.dtype if weight is None else weight.dtype
    dweight, dbias = (terms.sum((0, 3)).flatten().to(dtype) for terms in (grad * normed, grad))
    return _shaped_like(x, dx, x.dtype), dweight, dbias
