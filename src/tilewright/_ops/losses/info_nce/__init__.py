"""InfoNCE: one pass over the negatives for the scores, then `cross_entropy` on those few numbers."""

from typing import Any

import torch
from torch import Tensor

from tilewright._ops.cross_entropy import cross_entropy
from tilewright._ops.losses import arguments
from tilewright._ops.losses.info_nce import reference
from tilewright._runtime import checks
from tilewright._runtime.layout import fresh_like, unit_stride
from tilewright._runtime.primitive import primitive
from tilewright._runtime.registry import Op

INFO_NCE = Op("info_nce_loss", __name__, reference.info_nce_loss, note="the scores, before cross_entropy")


@INFO_NCE.public
def info_nce_loss(
    query: Tensor, positive: Tensor, negatives: Tensor, temperature: float = 0.1, reduction: str = "mean"
) -> Tensor:
    """The cross-entropy of `[q·p, q·n₁, ..., q·n_K] / temperature` at class 0. Nothing is normalised first.

    query, positive: (B, D). negatives: (B, K, D).
    """
    op = INFO_NCE.name
    checks.floating(op, "query", query)
    if query.ndim != 2:
        raise ValueError(f"{op}: query must have shape (B, D); got {tuple(query.shape)}")
    checks.shaped(op, "positive", positive, query, query.shape)
    checks.floating(op, "negatives", negatives, query, 3)
    checks.shape(op, "negatives", negatives, (query.shape[0], negatives.shape[1], query.shape[1]))
    temperature = checks.positive(op, "temperature", temperature)
    arguments.reduction(op, reduction)
    route = INFO_NCE.choose(query, positive, negatives)
    if route.fallback:
        return route.fallback(query, positive, negatives, temperature, reduction)
    scores = forward(route, query, positive, negatives, 1 / temperature)
    return cross_entropy(scores, scores.new_zeros(scores.shape[0], dtype=torch.int64), reduction=reduction)


@primitive("info_nce_scores(Tensor query, Tensor positive, Tensor negatives, float scale) -> Tensor")
def forward(kernels: Any, query: Tensor, positive: Tensor, negatives: Tensor, scale: float) -> Tensor:
    scores = query.new_empty((query.shape[0], 1 + negatives.shape[1]), dtype=torch.float32)
    kernels.info_nce_scores(query.contiguous(), positive.contiguous(), unit_stride(negatives), scores, scale)
    return scores


@primitive(
    "info_nce_scores_backward(Tensor grad, Tensor query, Tensor positive, Tensor negatives, float scale,"
    " bool want_dnegatives) -> (Tensor, Tensor, Tensor?)"
)
def backward(
    kernels: Any, grad: Tensor, query: Tensor, positive: Tensor, negatives: Tensor, scale: float, want_dnegatives: bool
) -> tuple[Tensor, Tensor, Tensor | None]:
    results = fresh_like(query), fresh_like(positive), fresh_like(negatives) if want_dnegatives else None
    inputs = grad.contiguous(), query.contiguous(), positive.contiguous(), unit_stride(negatives)
    kernels.info_nce_scores_backward(*inputs, *results, scale)
    return results


def _save(ctx: Any, inputs: tuple[Any, ...], scores: Tensor) -> tuple[Any, ...]:
    ctx.scale = inputs[3]
    return inputs[:3]


def _backward(ctx: Any, saved: tuple[Any, ...], grad: Tensor) -> tuple[Any, ...]:
    return backward(ctx.route, grad, *saved, ctx.scale, ctx.needs_input_grad[2])


forward.differentiate(_save, _backward)
