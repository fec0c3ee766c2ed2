"""Losses on the distances and angles between vectors."""

from torch import Tensor

from tilewright._ops.losses import arguments
from tilewright._ops.losses.rows import reference
from tilewright._ops.losses.rows.primitives import evaluate
from tilewright._runtime import checks
from tilewright._runtime.registry import Op

COSINE = Op("cosine_embedding_loss", __package__, reference.cosine_embedding_loss)
CONTRASTIVE = Op("contrastive_loss", __package__, reference.contrastive_loss)
TRIPLET = Op("triplet_loss", __package__, reference.triplet_loss)
IMPLICIT = Op("implicit_score_matching_loss", __package__, reference.implicit_score_matching_loss)
DENOISING = Op("denoising_score_matching_loss", __package__, reference.denoising_score_matching_loss)


@COSINE.public
def cosine_embedding_loss(
    x1: Tensor, x2: Tensor, target: Tensor, margin: float = 0.0, reduction: str = "mean"
) -> Tensor:
    """`1 - cos` where the target is 1, `max(0, cos - margin)` where it is -1, and 0 elsewhere.

    x1, x2: (..., D). target: (...).
    """
    return _labelled_pair(COSINE, "Cosine", x1, x2, target, margin, reduction)


@CONTRASTIVE.public
def contrastive_loss(x1: Tensor, x2: Tensor, target: Tensor, margin: float = 1.0, reduction: str = "mean") -> Tensor:
    """`t d² + (1 - t) max(0, margin - d)²`, for `d = ‖x1 - x2‖` and a target t of 1 where the two are alike.

    x1, x2: (..., D). target: (...).
    """
    return _labelled_pair(CONTRASTIVE, "Contrastive", x1, x2, target, margin, reduction)


@TRIPLET.public
def triplet_loss(
    anchor: Tensor, positive: Tensor, negative: Tensor, margin: float = 1.0, reduction: str = "mean"
) -> Tensor:
    """`max(0, ‖anchor - positive‖ - ‖anchor - negative‖ + margin)` over the last axis."""
    op = TRIPLET.name
    operands = arguments.vectors(op, ("anchor", "positive", "negative"), (anchor, positive, negative), reduction)
    margin = checks.number(op, "margin", margin)
    route = TRIPLET.choose(*operands)
    if route.fallback:
        return route.fallback(*operands, margin, reduction)
    return evaluate(route, "Triplet", operands, reduction, constant=margin)


@IMPLICIT.public
def implicit_score_matching_loss(score: Tensor, divergence: Tensor, reduction: str = "mean") -> Tensor:
    """`½ Σ score² + divergence`. score: (..., D). divergence: (...)."""
    op = IMPLICIT.name
    arguments.vectors(op, ("score",), (score,), reduction)
    checks.shaped(op, "divergence", divergence, score, score.shape[:-1])
    route = IMPLICIT.choose(score, divergence)
    if route.fallback:
        return route.fallback(score, divergence, reduction)
    return evaluate(route, "Implicit", [score], reduction, side=divergence)


@DENOISING.public
def denoising_score_matching_loss(
    score: Tensor, clean: Tensor, noisy: Tensor, sigma: Tensor | float, reduction: str = "mean"
) -> Tensor:
    """`½ Σ (score + (noisy - clean) / sigma²)²` over the last axis.

    sigma: a number, or a tensor that aligns on the leading axes, such as (B,) or (B, 1) for a score of (B, D).
    """
    op = DENOISING.name
    operands = arguments.vectors(op, ("score", "clean", "noisy"), (score, clean, noisy), reduction)
    if isinstance(sigma, Tensor):
        checks.floating(op, "sigma", sigma, score)
        rows = operands[0].shape[:-1]
        arguments.check_leading(op, "sigma", sigma, (*rows, 1))
        sigma = arguments.expand_leading(sigma, (*rows, 1)).squeeze(-1)
    else:
        sigma = checks.positive(op, "sigma", sigma)
    route = DENOISING.choose(*operands, sigma if isinstance(sigma, Tensor) else None)
    if route.fallback:
        return route.fallback(*operands, sigma, reduction)
    return evaluate(route, "Denoising", operands, reduction, side=sigma)


def _labelled_pair(
    op: Op, formula: str, x1: Tensor, x2: Tensor, target: Tensor, margin: float, reduction: str
) -> Tensor:
    pair = arguments.vectors(op.name, ("x1", "x2"), (x1, x2), reduction)
    arguments.real(op.name, "target", target, x1)
    if target.ndim and target.shape != (1,) * (pair[0].ndim - 1):  # one target may serve every pair
        checks.shape(op.name, "target", target, pair[0].shape[:-1])
    margin = checks.number(op.name, "margin", margin)
    route = op.choose(*pair, target)
    if route.fallback:
        return route.fallback(*pair, target, margin, reduction)
    return evaluate(route, formula, pair, reduction, side=target, constant=margin)
