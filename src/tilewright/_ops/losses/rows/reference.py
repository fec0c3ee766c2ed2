"""The row losses in plain PyTorch."""

import math

import torch
from torch import Tensor
from torch.linalg import vector_norm

from tilewright._ops.losses.arguments import check_range, expand_leading, reduce, widen


def z_loss(logits: Tensor, reduction: str = "mean") -> Tensor:
    return reduce(widen(logits).logsumexp(-1).square(), reduction)


def focal_loss(
    logits: Tensor, targets: Tensor, gamma: float = 2.0, alpha: Tensor | float | None = None, reduction: str = "mean"
) -> Tensor:
    classes = logits.shape[-1]
    check_range("focal_loss", "targets", targets, 0, classes - 1)
    safe = targets.long().clamp(0, classes - 1)
    log_p = widen(logits).log_softmax(-1).gather(-1, safe[..., None]).squeeze(-1) * torch.where(
        safe == targets, 1, math.nan
    )
    # A power below 1 has no finite derivative at 0, where the loss itself is flat.
    p_others = (-log_p.expm1()).clamp(min=torch.finfo(log_p.dtype).tiny)
    weight = widen(alpha)[safe] if isinstance(alpha, Tensor) else 1.0 if alpha is None else alpha
    return reduce(-weight * p_others**gamma * log_p, reduction)


def kl_divergence(p_log_probs: Tensor, q_probs: Tensor, reduction: str = "mean") -> Tensor:
    log_p = widen(p_log_probs)
    log_ratio = log_p.masked_fill(log_p.isneginf(), 0) - widen(q_probs).clamp(min=1e-12).log()
    return reduce((log_p.exp() * log_ratio).sum(-1), reduction)


def js_divergence(p_probs: Tensor, q_probs: Tensor, reduction: str = "mean") -> Tensor:
    p, q = (widen(probs).masked_fill(probs == 0, 0) for probs in (p_probs, q_probs))  # no gradient at 0

    def half(x: Tensor) -> Tensor:
        return x / 2 * (2 * x.masked_fill(x == 0, 1) / (p + q).masked_fill(x == 0, 1)).log()

    return reduce((half(p) + half(q)).sum(-1), reduction)


def cosine_embedding_loss(
    x1: Tensor, x2: Tensor, target: Tensor, margin: float = 0.0, reduction: str = "mean"
) -> Tensor:
    x1, x2 = widen(x1), widen(x2)
    cosine = (x1 * x2).sum(-1) * (x1.square().sum(-1) + 1e-12).rsqrt() * (x2.square().sum(-1) + 1e-12).rsqrt()
    unlike = torch.where(widen(target) == -1, (cosine - margin).clamp(min=0), 0)
    return reduce(torch.where(target == 1, 1 - cosine, unlike), reduction)


def contrastive_loss(x1: Tensor, x2: Tensor, target: Tensor, margin: float = 1.0, reduction: str = "mean") -> Tensor:
    distance, alike = vector_norm(widen(x1) - widen(x2), dim=-1), widen(target)
    return reduce(alike * distance.square() + (1 - alike) * (margin - distance).clamp(min=0).square(), reduction)


def triplet_loss(
    anchor: Tensor, positive: Tensor, negative: Tensor, margin: float = 1.0, reduction: str = "mean"
) -> Tensor:
    anchor = widen(anchor)
    near, far = (vector_norm(anchor - widen(other), dim=-1) for other in (positive, negative))
    return reduce((near - far + margin).clamp(min=0), reduction)


def implicit_score_matching_loss(score: Tensor, divergence: Tensor, reduction: str = "mean") -> Tensor:
    return reduce(widen(score).square().sum(-1) / 2 + widen(divergence), reduction)


def denoising_score_matching_loss(
    score: Tensor, clean: Tensor, noisy: Tensor, sigma: Tensor | float, reduction: str = "mean"
) -> Tensor:
    sigma = expand_leading(widen(sigma), score.shape) if isinstance(sigma, Tensor) else sigma
    return reduce((widen(score) + (widen(noisy) - widen(clean)) / sigma**2).square().sum(-1) / 2, reduction)
