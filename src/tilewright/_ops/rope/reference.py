"""Rotary embedding in plain PyTorch."""

import torch
from torch import Tensor


def quarter_turn(x: Tensor, interleaved: bool) -> Tensor:
    """Each pair (a, b) of the last axis as (-b, a)."""
    if interleaved:
        return torch.stack((-x[..., 1::2], x[..., 0::2]), -1).flatten(-2)
    half = x.shape[-1] // 2
    return torch.cat((-x[..., half:], x[..., :half]), -1)


def rope(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, *, interleaved: bool = False) -> tuple[Tensor, Tensor]:
    def rotate(x: Tensor) -> Tensor:
        turning = x[..., : cos.shape[-1]].to(torch.promote_types(x.dtype, torch.float32))
        turned = turning * cos.unsqueeze(1) + quarter_turn(turning, interleaved) * sin.unsqueeze(1)
        return torch.cat((turned.to(x.dtype), x[..., cos.shape[-1] :]), -1)

    return rotate(q), rotate(k)
