"""NT-Xent in plain PyTorch."""

import torch
import torch.nn.functional as F
from torch import Tensor

from tilewright._ops.losses.arguments import reduce, widen


def nt_xent_loss(embeddings: Tensor, labels: Tensor, temperature: float = 0.5, reduction: str = "mean") -> Tensor:
    unit = F.normalize(widen(embeddings))
    itself = torch.eye(labels.shape[0], dtype=torch.bool, device=labels.device)
    logits = widen(unit @ unit.T) / temperature
    log_probs = logits.masked_fill(itself, torch.finfo(logits.dtype).min / 2).log_softmax(-1)
    same = (labels[:, None] == labels) & ~itself
    return reduce(torch.where(same, -log_probs, 0).sum(-1) / same.sum(-1).clamp(min=1), reduction)
