"""Group advantages in plain PyTorch."""

import torch
from torch import Tensor

from tilewright._ops.losses.arguments import expand_leading, widen


def normalize_group_advantages(
    rewards: Tensor, *, group_dim: int = 1, eps: float = 1e-8, mask: Tensor | None = None
) -> Tensor:
    kept = torch.ones_like(rewards, dtype=torch.bool) if mask is None else expand_leading(mask != 0, rewards.shape)
    count = kept.sum(group_dim, keepdim=True).clamp(min=1)

    def mean(x: Tensor) -> Tensor:
        return x.sum(group_dim, keepdim=True) / count

    centered = torch.where(kept, widen(rewards), 0)
    for _ in range(2):  # the second turn takes out the rounding error of the first mean
        centered = torch.where(kept, centered - mean(centered), 0)
    return torch.where(kept, centered * (mean(centered.square()) + eps).rsqrt(), 0)
