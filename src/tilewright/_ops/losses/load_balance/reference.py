"""The load-balancing loss in plain PyTorch."""

import math

import torch
from torch import Tensor

from tilewright._ops.losses.arguments import check_range, reduce, widen


def load_balance_loss(router_probs: Tensor, assignment: Tensor | None = None, reduction: str = "mean") -> Tensor:
    probs, (tokens, experts) = widen(router_probs), router_probs.shape[-2:]
    if assignment is None:
        assignment = probs.argmax(-1)
    else:
        check_range("load_balance_loss", "assignment", assignment, 0, experts - 1)
    counts = (assignment[..., None] == torch.arange(experts, device=probs.device)).sum(-2)
    shares = torch.where(counts.sum(-1, keepdim=True) == tokens, counts.to(probs.dtype), math.nan) / max(tokens, 1)
    return reduce(experts * (shares * probs.sum(-2)).sum(-1) / max(tokens, 1), reduction)
