"""InfoNCE in plain PyTorch."""

import torch
from torch import Tensor

from tilewright._ops.losses.arguments import reduce, widen


def info_nce_loss(
    query: Tensor, positive: Tensor, negatives: Tensor, temperature: float = 0.1, reduction: str = "mean"
) -> Tensor:
    keys = torch.cat([widen(positive)[:, None], widen(negatives)], 1)
    scores = (widen(query)[:, None] * keys).sum(-1) / temperature
    return reduce(-scores.log_softmax(-1)[:, 0], reduction)
