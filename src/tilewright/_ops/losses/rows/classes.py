"""Losses over an axis of classes."""

import contextlib
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tilewright._ops.losses import arguments
from tilewright._ops.losses.rows import reference
from tilewright._ops.losses.rows.primitives import evaluate
from tilewright._ops.matmul import matmul
from tilewright._runtime import checks
from tilewright._runtime.registry import Op

Z = Op("z_loss", __package__, reference.z_loss)
FOCAL = Op("focal_loss", __package__, reference.focal_loss)
KL = Op("kl_divergence", __package__, reference.kl_divergence)
JS = Op("js_divergence", __package__, reference.js_divergence)
NT_XENT = Op("nt_xent_loss", __package__, reference.nt_xent_loss, note="the cosines come from matmul")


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
    gamma, classes = arguments.finite(op, "gamma", gamma, 0.0), logits.shape[-1]
    arguments.reduction(op, reduction)
    if classes == 0 and targets.numel():
        raise ValueError(f"{op}: logits must have at least one class; got shape {tuple(logits.shape)}")
    if isinstance(alpha, Tensor):
        checks.shaped(op, "alpha", alpha, logits, (classes,))
    else:
        alpha = 1.0 if alpha is None else arguments.finite(op, "alpha", alpha)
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


@NT_XENT.public
def nt_xent_loss(embeddings: Tensor, labels: Tensor, temperature: float = 0.5, reduction: str = "mean") -> Tensor:
    """For each row, minus the mean log-probability of the other rows with its label; 0 if there are none.

    embeddings: (N, D). labels: (N,) integers. Probabilities are a softmax of cosines / temperature over the other rows.
    """
    op = "nt_xent_loss"
    checks.floating(op, "embeddings", embeddings)
    if embeddings.ndim != 2:
        raise ValueError(f"{op}: embeddings must have shape (N, D); got {tuple(embeddings.shape)}")
    checks.indices(op, "labels", labels, embeddings)
    checks.shape(op, "labels", labels, embeddings.shape[:1])
    temperature = checks.positive(op, "temperature", temperature)
    arguments.reduction(op, reduction)
    route = NT_XENT.choose(embeddings, labels)
    if route.fallback:
        return route.fallback(embeddings, labels, temperature, reduction)

    unit = F.normalize(embeddings.float()) * temperature**-0.5
    # In float32 even under autocast: a low temperature magnifies the cosines' rounding.
    with contextlib.nullcontext() if unit.is_meta else torch.autocast(unit.device.type, enabled=False):
        on_matrix_units = route.backend == "triton" and embeddings.dtype == torch.bfloat16
        logits = _Gram.apply(unit) if on_matrix_units else matmul(unit, unit.T)
    diagonal = torch.arange(labels.shape[0], device=labels.device)
    return evaluate(route, "SameLabel", [logits, labels[:, None] == labels], reduction, labels=diagonal)


class _Gram(torch.autograd.Function):
    """`x @ x.T` in float32, with the backward's two products in bfloat16. float16 would underflow there."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        ctx.save_for_backward(x)
        return matmul(x, x.T, precision="split")

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        x, grad = ctx.saved_tensors[0].bfloat16(), grad.bfloat16()
        return (grad @ x).float() + grad.T @ x


def _divergence(op: Op, formula: str, names: tuple[str, str], p: Tensor, q: Tensor, reduction: str) -> Tensor:
    pair = arguments.vectors(op.name, names, (p, q), reduction)
    route = op.choose(*pair)
    return route.fallback(*pair, reduction) if route.fallback else evaluate(route, formula, pair, reduction)
