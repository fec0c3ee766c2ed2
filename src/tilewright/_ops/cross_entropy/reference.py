"""Cross-entropy in plain PyTorch."""

import torch
import torch.nn.functional as F
from torch import Tensor


def cross_entropy(
    logits: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    z_loss: float = 0.0,
    softcap: float | None = None,
    dim: int | None = None,
) -> Tensor:
    dim = -1 if dim is None else dim
    z = logits.movedim(dim, -1).to(torch.promote_types(logits.dtype, torch.float32))
    classes = z.shape[-1]
    weight = z.new_ones(classes) if weight is None else weight.to(z.dtype)
    if not target.is_floating_point():
        valid = target.long() != ignore_index
        z = torch.where(valid.unsqueeze(-1), z, 0.0)
    if softcap is not None:
        z = softcap * torch.tanh(z / softcap)
    log_probs = z.log_softmax(-1)

    if target.is_floating_point():
        losses = -(log_probs * weight * target.movedim(dim, -1).to(z.dtype)).sum(-1)
        valid, counts = torch.ones_like(losses, dtype=torch.bool), torch.ones_like(losses)
    else:
        index = torch.where(valid, target.long(), 0)
        counts = torch.where(valid, weight[index.clamp(0, classes - 1)], 0.0)
        losses = -counts * pick(log_probs, index)
    if label_smoothing:
        losses = (1 - label_smoothing) * losses - label_smoothing * (log_probs * weight).mean(-1)
    if z_loss:
        losses = losses + z_loss * z.logsumexp(-1).square()
    losses = torch.where(valid, losses, 0.0)

    if reduction == "mean":
        count = counts.sum()
        return losses.sum() * (count != 0) / torch.where(count != 0, count, 1.0)
    return losses.sum() if reduction == "sum" else losses


def pick(values: Tensor, index: Tensor) -> Tensor:
    """`values[..., index]`. An index out of range raises on a CPU, and gives NaN where checking would synchronise."""
    classes = values.shape[-1]
    if values.is_cpu:
        flat = F.nll_loss(values.reshape(-1, classes), index.flatten(), ignore_index=classes + 2**62, reduction="none")
        return -flat.reshape(index.shape)
    inside = index.clamp(0, classes - 1)
    return values.gather(-1, inside.unsqueeze(-1)).squeeze(-1) * torch.where(inside == index, 1.0, torch.nan)
