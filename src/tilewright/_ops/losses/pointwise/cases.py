"""Sample inputs and benchmarks for the pointwise and policy losses."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tilewright._ops.losses.arguments import expand_leading, reduce, widen
from tilewright._ops.losses.pointwise import reference
from tilewright._ops.losses.samples import ROWS, WIDTH, Sample, basics, mask_of, sample, timed
from tilewright._testing.suite import BFLOAT16, FLOAT16, FLOAT32, HALVES, Case, Inputs, Suite, call


def _terms(make: Inputs, *shape: int) -> tuple[Tensor, ...]:
    return (make.rand(*shape),)


def _pair(make: Inputs, *shape: int) -> tuple[Tensor, ...]:
    return make.randn(*shape, mean=1.0), make.randn(*shape)


def _fixed_target(make: Inputs, *shape: int) -> tuple[Tensor, ...]:
    return make.randn(*shape), make.rand(*shape, grad=False)


def _soft_labels(make: Inputs, *shape: int) -> tuple[Tensor, ...]:
    return make.randn(*shape, scale=4.0), make.rand(*shape)


def _channels_last(make: Inputs, *shape: int) -> tuple[Tensor, ...]:
    return tuple(tensor.permute(0, 3, 1, 2) for tensor in _pair(make, *shape))


def _policy(
    *shape: int, grouped: bool = False, mask: Any = torch.bool, learned: bool = False, **options: Any
) -> Sample:
    """With `learned`, every input has a gradient. Otherwise only logp_new has, as in training."""

    def arguments(make: Inputs) -> Any:
        old = make.noise(*shape) - 3
        new, ref = (old + 0.3 * make.noise(*shape) for _ in range(2))
        given = dict(options, mask=mask and mask_of(make, *shape, dtype=mask))
        if "kl_coef" in options:
            given["ref_logp"] = make.tensor(ref, grad=learned)
        if "entropy_coef" in options:
            given["entropy"] = make.rand(*shape, grad=learned)
        given["rewards" if grouped else "advantages"] = make.randn(*shape[:2], mean=-1.0, grad=learned)
        return call(make.tensor(new), make.tensor(old, grad=learned), **given)

    return arguments


def _functional(loss: Any, factor: float = 1.0) -> Any:
    """One of torch.nn.functional's, on widened inputs: losses are computed in float32."""
    return lambda a, b, **options: factor * loss(widen(a), widen(b).expand_as(a), **options)


def _log_cosh(pred: Tensor, target: Tensor, reduction: str = "mean") -> Tensor:
    error = widen(pred) - widen(target)
    return reduce(error + F.softplus(-2 * error) - 0.6931471805599453, reduction)


def _bce(logits: Tensor, targets: Tensor, pos_weight: float = 1.0, neg_weight: float = 1.0, **options: Any) -> Tensor:
    z, t = widen(logits), widen(targets)
    if pos_weight == neg_weight == 1:
        return F.binary_cross_entropy_with_logits(z, t, **options)
    values = pos_weight * t * F.softplus(-z) + neg_weight * (1 - t) * F.softplus(z)
    return reduce(values, options.get("reduction", "mean"))


def _textbook(clip_weight: bool) -> Any:
    """PPO and GRPO as papers write them, or with `clip_weight` CISPO."""

    def loss(new: Tensor, old: Tensor, *, mask: Any = None, reduction: str = "mean", **given: Any) -> Tensor:
        new, advantages = widen(new), given.get("advantages")
        if advantages is None:
            rewards = widen(given["rewards"])
            advantages = (rewards - rewards.mean(1, True)) / (rewards.var(1, correction=0, keepdim=True) + 1e-8).sqrt()
        ratio, advantages = (new - old).exp(), expand_leading(widen(advantages), new.shape)
        if clip_weight:
            values = -ratio.clamp(max=given.get("epsilon_high", 5.0)).detach() * advantages * new
        else:
            values = -torch.minimum(ratio * advantages, ratio.clamp(0.8, 1.2) * advantages)
        if "ref_logp" in given:
            gap = given["ref_logp"] - new
            values = values + given["kl_coef"] * (gap.exp() - gap - 1)
        if "entropy" in given:
            values = values - given["entropy_coef"] * widen(given["entropy"])
        mask = mask if mask is None else expand_leading(mask, new.shape)
        values = values if mask is None else values * mask
        if mask is not None and reduction == "mean":
            return values.sum() / mask.sum(dtype=values.dtype).clamp(min=1)
        return reduce(values, reduction)

    return loss


_REGRESSION = timed(sample(_fixed_target, ROWS, WIDTH), 5)
_TRAINING = _policy(64, 64, 4096, kl_coef=0.04)
_TRAINING_PASSES = 2 * 3.25 + 1  # three float32 inputs and a bool mask read twice, and one gradient

SUITES = {
    "mse_loss": Suite(
        cases=[
            Case("mean", sample(_pair, 2, 9, 40), FLOAT32),
            Case("several tiles", sample(_pair, 3, 7001, reduction="sum"), HALVES),
            Case("float32 target", lambda make: call(make.randn(300), make.randn(300, dtype=torch.float32)), BFLOAT16),
            Case("fixed target", sample(_fixed_target, 5, 4001), BFLOAT16),
            Case("no axes", sample(_pair, reduction="none"), FLOAT32),
            Case("empty", sample(_pair, 0, 7), FLOAT32),
            Case("strided", lambda make: call(make.randn(9, 40).T, make.randn(40, 18)[:, ::2]), FLOAT32),
            Case("offset", lambda make: call(make.randn(4200)[1:], make.randn(4199)), FLOAT16),
            Case("broadcast", lambda make: call(make.randn(6, 33), make.randn(33), reduction="none"), FLOAT32),
            Case("channels_last", sample(_channels_last, 2, 5, 6, 3, reduction="none"), FLOAT32),
            Case("streamed", sample(_pair, 1100, 4096, reduction="none"), FLOAT32, "large"),
            Case("streamed gradient", sample(_fixed_target, 2100, 4096), BFLOAT16, "large"),
            Case("over 2^31 elements", sample(_pair, 600000, 4096), BFLOAT16, "huge"),
        ],
        benchmarks=_REGRESSION,
        eager=_functional(F.mse_loss),
    ),
    "mae_loss": Suite(basics(_pair), _REGRESSION, eager=_functional(F.l1_loss)),
    "log_cosh_loss": Suite(basics(_pair), _REGRESSION, eager=_log_cosh),
    "huber_loss": Suite(basics(_pair, delta=0.7), _REGRESSION, eager=_functional(F.huber_loss)),
    "asymmetric_bce": Suite(
        cases=[
            *basics(_soft_labels, pos_weight=3.0, neg_weight=0.5),
            Case("bool targets", lambda make: call(make.randn(5, 77), mask_of(make, 5, 77)), BFLOAT16),
        ],
        benchmarks=_REGRESSION,
        eager=_bce,
    ),
    "vlb_loss": Suite(basics(_terms), timed(sample(_terms, ROWS, WIDTH), 2)),
    "contrastive_divergence_loss": Suite(basics(_pair), timed(sample(_pair, ROWS, WIDTH), 4)),
    "ppo_policy_loss": Suite(
        cases=[
            Case("training", _policy(2, 4, 300, kl_coef=0.04), FLOAT32),
            Case("all learned", _policy(3, 50, learned=True, kl_coef=0.5, entropy_coef=0.1, reduction="none"), FLOAT32),
            Case("bare", _policy(2, 3, 37, mask=None, reduction="sum"), BFLOAT16),
            Case("no tokens", _policy(2, 3, 0), FLOAT32),
            Case("over 2 GiB", _policy(2048, 64, 4100, kl_coef=0.04), FLOAT32, "huge"),
        ],
        benchmarks=timed(_TRAINING, _TRAINING_PASSES, "64x64x4096", dtype=torch.float32),
        eager=_textbook(clip_weight=False),
    ),
    "cispo_policy_loss": Suite(
        cases=[
            Case("training", _policy(2, 4, 300, epsilon_high=1.28, kl_coef=0.04), FLOAT32),
            Case(
                "all learned",
                _policy(2, 5, 9, grouped=True, mask=torch.int64, learned=True, kl_coef=0.5, reduction="none"),
                FLOAT32,
            ),
            Case("over 2 GiB", _policy(2048, 64, 4100, kl_coef=0.04), FLOAT32, "huge"),
        ],
        benchmarks=timed(_TRAINING, _TRAINING_PASSES, "64x64x4096", dtype=torch.float32),
        eager=_textbook(clip_weight=True),
    ),
}


def _alias(arguments: Sample, eager: Any) -> Suite:
    return Suite([Case("mean", arguments, FLOAT32)], eager=eager)


COMPOSED = {
    "losses.ddpm_noise_pred_loss": _alias(sample(_pair, 9, 40), _functional(F.mse_loss)),
    "losses.score_matching_loss": _alias(sample(_pair, 9, 40), _functional(F.mse_loss, 0.5)),
    "losses.smooth_l1_loss": _alias(sample(_pair, 9, 40, beta=0.4), _functional(F.smooth_l1_loss)),
    "losses.binary_cross_entropy_loss": _alias(sample(_soft_labels, 9, 40), _bce),
    "losses.persistent_cd_loss": _alias(sample(_pair, 9, 40), reference.contrastive_divergence_loss),
    "rl.grpo_policy_loss": _alias(
        _policy(2, 4, 300, grouped=True, kl_coef=0.04, reduction="none"), _textbook(clip_weight=False)
    ),
}
