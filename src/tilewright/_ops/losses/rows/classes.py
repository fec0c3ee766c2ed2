"""Losses over an axis of classes."""

import torch.nn.functional as F
from torch import Tensor

from tilewright._ops.losses import arguments
from tilewright._ops.losses.rows import reference
from tilewright._ops.losses.rows.primitives import evaluate
from tilewright._runtime import checks
from tilewright._runtime.registry import Op

Z = Op("z_loss", __package__, reference.z_loss)
FOCAL = Op("focal_loss", __package__, reference.focal_loss)
KL = Op("kl_divergence", __package__, reference.kl_divergence)
JS = Op("js_divergence", __package__, reference.js_divergence)


@Z.public
def z_loss(logits: Tensor, reduction: str = "mean") -> Tensor:
    """`logsumexp(logits)²` over the last axis."""
    checks.floating("z_loss", "logits", logits, None, 1)
    arguments.reduction("z_loss", reduction)
    route = Z.choose(logits)
    return route.fallback(logits, reduction) if route.fallback else evaluate(route, "Z", [logits], reduction)


@FOCAL.public
def focal_loss(
    logits: Tensor, targets: Tensor, gamma: float = 2.0, alpha: Tensor | float | None = None, reduction: str = "mean"
) -> Tensor:
    """`-alpha (1 - p)^gamma log p`, where p is the softmax probability of the target.

    logits: (..., C). targets: (...) class indices. alpha: a number, or a (C,) tensor of one for each class.
    """
    op = "focal_loss"
    checks.floating(op, "logits", logits, None, 1)
    checks.indices(op, "targets", targets, logits)
    checks.shape(op, "targets", targets, logits.shape[:-1])
    gamma, classes = checks.number(op, "gamma", gamma, 0.0), logits.shape[-1]
    arguments.reduction(op, reduction)
    if classes == 0 and targets.numel():
        raise ValueError(f"{op}: logits must have at least one class; got shape {tuple(logits.shape)}")
    if isinstance(alpha, Tensor):
        checks.shaped(op, "alpha", alpha, logits, (classes,))
    else:
        alpha = 1.0 if alpha is None else checks.number(op, "alpha", alpha)
    route = FOCAL.choose(logits, targets, alpha if isinstance(alpha, Tensor) else None)
    if route.fallback:
        return route.fallback(logits, targets, gamma, alpha, reduction)
    if isinstance(alpha, Tensor):
        alpha = F.embedding(targets.long().clamp(0, classes - 1), alpha.float()[:, None])[..., 0]
    return evaluate(route, "Focal", [logits], reduction, side=alpha, labels=targets, constant=gamma)


@KL.public
def kl_divergence(p_log_probs: Tensor, q_probs: Tensor, reduction: str = "mean") -> Tensor:
    """KL(p‖q) = `Σ p (log p - log max(q, 1e-12))` over the last axis. `F.kl_div` goes the other way."""
    return _divergence(KL, "KL", ("p_log_probs", "q_probs"), p_log_probs, q_probs, reduction)


@JS.public
def js_divergence(p_probs: Tensor, q_probs: Tensor, reduction: str = "mean") -> Tensor:
    """`½ KL(p‖m) + ½ KL(q‖m)` over the last axis, for `m = (p + q) / 2`. A probability of 0 gets a gradient of 0."""
    return _divergence(JS, "JS", ("p_probs", "q_probs"), p_probs, q_probs, reduction)


def _divergence(op: Op, formula: str, names: tuple[str, str], p: Tensor, q: Tensor, reduction: str) -> Tensor:
    pair = arguments.vectors(op.name, names, (p, q), reduction)
    route = op.choose(*pair)
    return route.fallback(*pair, reduction) if route.fallback else evaluate(route, formula, pair, reduction)
