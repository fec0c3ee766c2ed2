"""Rotary embedding at given positions, in plain PyTorch."""

import math

import torch
from torch import Tensor

from tilewright._ops.rope.reference import rope

Llama3 = tuple[float, float, float]


def frequencies(rotary_dim: int, theta: float, scale: float, llama3: Llama3 | None, device: torch.device) -> Tensor:
    """Radians a position for each pair, in float64."""
    plain = theta ** (torch.arange(0, rotary_dim, 2, dtype=torch.float64, device=device) / -rotary_dim)
    if llama3 is None:
        return plain / scale
    low, high, old_context = llama3
    kept = ((plain * old_context / math.tau - low) / (high - low)).clamp(0.0, 1.0)
    return plain * (kept + (1 - kept) / scale)


def rope_at(
    q: Tensor,
    k: Tensor,
    positions: Tensor,
    *,
    theta: float = 1e4,
    scale: float = 1.0,
    rotary_dim: int | None = None,
    interleaved: bool = False,
    llama3: Llama3 | None = None,
) -> tuple[Tensor, Tensor]:
    angles = positions[:, None, None] * frequencies(rotary_dim or q.shape[-1], theta, scale, llama3, q.device)
    angles = angles.repeat_interleave(2, -1) if interleaved else torch.cat((angles, angles), -1)
    wide = torch.float64 if torch.float64 in (q.dtype, k.dtype) else torch.float32
    q, k = rope(q[:, :, None], k[:, :, None], angles.cos().to(wide), angles.sin().to(wide), interleaved=interleaved)
    return q.squeeze(2), k.squeeze(2)
