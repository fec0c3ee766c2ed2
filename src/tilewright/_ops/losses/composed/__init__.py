"""Losses that are other ops with a little around them."""

import torch
from torch import Tensor

from tilewright._ops.cross_entropy import cross_entropy
from tilewright._ops.losses import arguments
from tilewright._ops.losses.pointwise import mae_loss, reduce_masked
from tilewright._runtime import checks

_IGNORED = -100  # cross_entropy's default


def cross_entropy_loss(logits: Tensor, targets: Tensor, reduction: str = "mean") -> Tensor:
    """`tw.cross_entropy` over the last axis. targets: class indices (...), or probabilities (..., C)."""
    _check_classes("cross_entropy_loss", logits, targets, reduction, probabilities=True)
    return cross_entropy(logits, targets, reduction=reduction, dim=-1)


def label_smoothed_cross_entropy(
    logits: Tensor, targets: Tensor, smoothing: float = 0.1, reduction: str = "mean"
) -> Tensor:
    """Cross-entropy against `1 - smoothing` on the target and `smoothing / (C - 1)` on each other class."""
    op = "label_smoothed_cross_entropy"
    _check_classes(op, logits, targets, reduction)
    smoothing, classes = checks.number(op, "smoothing", smoothing, 0.0, 1.0), logits.shape[-1]
    # PyTorch's smoothing is spread over the target too, so it takes a larger one to give the same distribution.
    spread = smoothing * classes / max(classes - 1, 1)
    if spread <= 1:
        return cross_entropy(logits, targets, reduction=reduction, label_smoothing=spread, dim=-1)
    wide = arguments.widen(logits)  # the two gradients then add up before they are rounded
    sharp, uniform = (cross_entropy(wide, targets, reduction=reduction, label_smoothing=s, dim=-1) for s in (0.0, 1.0))
    return (1 - spread) * sharp + spread * uniform


def seq2seq_loss(logits: Tensor, targets: Tensor, mask: Tensor | None = None, reduction: str = "mean") -> Tensor:
    """Each token's cross-entropy times its mask. A mean divides by `max(Σ mask, 1)`.

    logits: (..., C). targets and mask: (...). Where the mask is 0, the logits and the target may hold anything.
    """
    op = "seq2seq_loss"
    _check_classes(op, logits, targets, reduction)
    if mask is None:
        return cross_entropy(logits, targets, reduction=reduction, dim=-1)
    arguments.real(op, "mask", mask, logits)
    checks.shape(op, "mask", mask, targets.shape)
    losses = cross_entropy(logits, torch.where(mask != 0, targets.long(), _IGNORED), reduction="none", dim=-1)
    return reduce_masked(losses, mask, reduction)


def wasserstein_distance(x: Tensor, y: Tensor, reduction: str = "mean") -> Tensor:
    """The mean of `|sort(x) - sort(y)|` over the last axis: the W₁ distance of two samples of equal size."""
    x, y = arguments.vectors("wasserstein_distance", ("x", "y"), (x, y), reduction)
    x, y = x.sort(stable=True).values, y.sort(stable=True).values
    if reduction == "mean":
        return mae_loss(x, y)
    total = mae_loss(x, y, "sum") if reduction == "sum" else mae_loss(x, y, "none").sum(-1)
    return total / max(x.shape[-1], 1)


def _check_classes(op: str, logits: Tensor, targets: Tensor, reduction: str, probabilities: bool = False) -> None:
    checks.floating(op, "logits", logits, None, 1)
    if logits.shape[-1] == 0:
        raise ValueError(f"{op}: logits must have at least one class; got shape {tuple(logits.shape)}")
    if probabilities and isinstance(targets, Tensor) and targets.is_floating_point():
        checks.shaped(op, "targets", targets, logits, logits.shape)
    else:
        checks.indices(op, "targets", targets, logits)
        checks.shape(op, "targets", targets, logits.shape[:-1])
    arguments.reduction(op, reduction)
