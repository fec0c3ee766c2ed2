"""Losses whose every element depends on one element of each argument."""

import sys
import warnings
from typing import Any

from torch import Tensor
from torch.compiler import is_compiling

from tilewright._ops.losses import arguments
from tilewright._ops.losses.pointwise import reference
from tilewright._ops.losses.pointwise.primitives import evaluate
from tilewright._runtime import checks
from tilewright._runtime.registry import Op

MSE = Op("mse_loss", __name__, reference.mse_loss)
MAE = Op("mae_loss", __name__, reference.mae_loss)
LOG_COSH = Op("log_cosh_loss", __name__, reference.log_cosh_loss)
HUBER = Op("huber_loss", __name__, reference.huber_loss)
BCE = Op("asymmetric_bce", __name__, reference.asymmetric_bce)
VLB = Op("vlb_loss", __name__, reference.vlb_loss)
ENERGY_GAP = Op("contrastive_divergence_loss", __name__, reference.contrastive_divergence_loss)

_ENERGIES = ("energy_pos", "energy_neg")
_SMALLEST_BETA = 1e-37  # 1 / beta is still a float32


@MSE.public
def mse_loss(pred: Tensor, target: Tensor, reduction: str = "mean") -> Tensor:
    """`(pred - target)²`."""
    return _squared("mse_loss", pred, target, 1.0, reduction)


def ddpm_noise_pred_loss(pred: Tensor, target: Tensor, reduction: str = "mean") -> Tensor:
    """`mse_loss`, between predicted and true noise."""
    return _squared("ddpm_noise_pred_loss", pred, target, 1.0, reduction)


def score_matching_loss(pred: Tensor, target: Tensor, reduction: str = "mean") -> Tensor:
    """`½ (pred - target)²`."""
    return _squared("score_matching_loss", pred, target, 0.5, reduction)


@MAE.public
def mae_loss(pred: Tensor, target: Tensor, reduction: str = "mean") -> Tensor:
    """`|pred - target|`."""
    return _run(MAE, "absolute", _paired("mae_loss", pred, target, reduction), reduction)


@LOG_COSH.public
def log_cosh_loss(pred: Tensor, target: Tensor, reduction: str = "mean") -> Tensor:
    """`log cosh(pred - target)`, accurate for tiny and huge errors alike."""
    return _run(LOG_COSH, "log_cosh", _paired("log_cosh_loss", pred, target, reduction), reduction)


@HUBER.public
def huber_loss(pred: Tensor, target: Tensor, delta: float = 1.0, reduction: str = "mean") -> Tensor:
    """`½ e²` where `|e| <= delta`, and `delta (|e| - ½ delta)` beyond, for `e = pred - target`."""
    pair = _paired("huber_loss", pred, target, reduction)
    delta = checks.positive("huber_loss", "delta", delta, sys.float_info.max)
    return _run(HUBER, "huber", pair, reduction, delta, factor=1.0)


def smooth_l1_loss(pred: Tensor, target: Tensor, beta: float = 1.0, reduction: str = "mean") -> Tensor:
    """`huber_loss(pred, target, beta) / beta`, and `mae_loss` for a beta of 0."""
    pair = _paired("smooth_l1_loss", pred, target, reduction)
    beta = checks.number("smooth_l1_loss", "beta", beta, 0.0)
    if beta < _SMALLEST_BETA:
        return _run(MAE, "absolute", pair, reduction)
    return _run(HUBER, "huber", pair, reduction, beta, factor=1 / beta)


@BCE.public
def asymmetric_bce(
    logits: Tensor, targets: Tensor, pos_weight: float = 1.0, neg_weight: float = 1.0, reduction: str = "mean"
) -> Tensor:
    """`pos_weight t softplus(-z) + neg_weight (1 - t) softplus(z)`. The targets may be integer or bool."""
    return _binary("asymmetric_bce", logits, targets, pos_weight, neg_weight, reduction)


def binary_cross_entropy_loss(logits: Tensor, targets: Tensor, reduction: str = "mean") -> Tensor:
    """`torch.nn.functional.binary_cross_entropy_with_logits`. The targets may be integer or bool."""
    return _binary("binary_cross_entropy_loss", logits, targets, 1.0, 1.0, reduction)


@VLB.public
def vlb_loss(terms: Tensor, reduction: str = "mean") -> Tensor:
    """The terms of a variational bound, reduced in float32."""
    checks.floating("vlb_loss", "terms", terms)
    arguments.reduction("vlb_loss", reduction)
    return _run(VLB, "identity", [terms], reduction)


@ENERGY_GAP.public
def contrastive_divergence_loss(energy_pos: Tensor, energy_neg: Tensor, reduction: str = "mean") -> Tensor:
    """`energy_pos - energy_neg`: the energy of data, less that of the model's samples."""
    pair = _paired("contrastive_divergence_loss", energy_pos, energy_neg, reduction, _ENERGIES)
    return _run(ENERGY_GAP, "difference", pair, reduction)


def persistent_cd_loss(energy_pos: Tensor, energy_neg: Tensor, reduction: str = "mean") -> Tensor:
    """`contrastive_divergence_loss`, with `energy_neg` from a persistent chain."""
    pair = _paired("persistent_cd_loss", energy_pos, energy_neg, reduction, _ENERGIES)
    return _run(ENERGY_GAP, "difference", pair, reduction)


def reduce_masked(values: Tensor, mask: Tensor, reduction: str) -> Tensor:
    """`values * mask`, reduced; a mean divides by `max(Σ mask, 1)`. For other losses, which check the arguments."""
    route = VLB.choose(values, mask)
    if route.fallback:
        return reference.reduce_masked(values, mask.detach(), reduction)
    return evaluate(route, "identity", [values], reduction, mask=mask.detach())


def _squared(op: str, pred: Tensor, target: Tensor, factor: float, reduction: str) -> Tensor:
    return _run(MSE, "squared", _paired(op, pred, target, reduction), reduction, factor=factor)


def _binary(op: str, logits: Tensor, targets: Tensor, pos_weight: Any, neg_weight: Any, reduction: str) -> Tensor:
    checks.floating(op, "logits", logits)
    arguments.real(op, "targets", targets, logits)
    checks.shape(op, "targets", targets, logits.shape)
    arguments.reduction(op, reduction)
    weights = checks.number(op, "pos_weight", pos_weight), checks.number(op, "neg_weight", neg_weight)
    return _run(BCE, "binary", [logits, targets], reduction, *weights)


def _paired(op: str, first: Tensor, second: Tensor, reduction: str, names: tuple[str, str] = ("pred", "target")) -> Any:
    checks.floating(op, names[0], first)
    checks.floating(op, names[1], second, first)
    arguments.reduction(op, reduction)
    if first.shape == second.shape:
        return first, second
    pair = arguments.broadcast(op, names, (first, second))
    if not is_compiling() and pair[0].numel() > max(first.numel(), second.numel()):
        shapes = f"{tuple(first.shape)} and {tuple(second.shape)} broadcast to {tuple(pair[0].shape)}"
        warnings.warn(f"{op}: shapes {shapes}, which is larger than either and rarely meant", stacklevel=3)
    return pair


def _run(op: Op, formula: str, operands: Any, reduction: str, *constants: float, factor: float | None = None) -> Tensor:
    """`op`, times `factor` where the formula takes one as its last constant."""
    route = op.choose(*operands)
    if route.fallback:
        loss = route.fallback(*operands, *constants, reduction)
        return loss if factor is None else loss * factor
    return evaluate(route, formula, operands, reduction, constants if factor is None else (*constants, factor))
