"""Policy-gradient losses, on the pointwise skeleton."""

import math
from typing import Any

from torch import Tensor

from tilewright._ops.losses import arguments
from tilewright._ops.losses.advantages import normalize_group_advantages
from tilewright._ops.losses.pointwise import reference
from tilewright._ops.losses.pointwise.primitives import evaluate
from tilewright._runtime import checks
from tilewright._runtime.registry import Op, Route

PPO = Op("ppo_policy_loss", __package__, reference.ppo_policy_loss)
CISPO = Op("cispo_policy_loss", __package__, reference.cispo_policy_loss)


@PPO.public
def ppo_policy_loss(
    logp_new: Tensor,
    logp_old: Tensor,
    advantages: Tensor,
    *,
    clip_epsilon: float = 0.2,
    mask: Tensor | None = None,
    entropy: Tensor | None = None,
    entropy_coef: float = 0.0,
    ref_logp: Tensor | None = None,
    kl_coef: float = 0.0,
    reduction: str = "mean",
) -> Tensor:
    """`-min(r A, clip(r, 1 - ε, 1 + ε) A) + kl_coef KL - entropy_coef entropy`, for `r = exp(logp_new - logp_old)`.

    KL is `exp(d) - d - 1` for `d = ref_logp - logp_new`. `advantages` and `mask` align on the leading axes. A
    position whose mask is 0 adds nothing to the loss or its gradients, and a mean divides by `max(Σ mask, 1)`.
    """
    op = "ppo_policy_loss"
    _check_tokens(op, logp_new, logp_old, mask, reduction)
    _check_aligned(op, "advantages", advantages, logp_new)
    bonus = _optional_term(op, "entropy", entropy, "entropy_coef", entropy_coef, logp_new)
    penalty = _optional_term(op, "ref_logp", ref_logp, "kl_coef", kl_coef, logp_new)
    return _clipped(op, logp_new, logp_old, advantages, clip_epsilon, mask, *bonus, *penalty, reduction)


def grpo_policy_loss(
    logp_new: Tensor,
    logp_old: Tensor,
    rewards: Tensor | None = None,
    advantages: Tensor | None = None,
    *,
    group_dim: int = 1,
    clip_epsilon: float = 0.2,
    mask: Tensor | None = None,
    ref_logp: Tensor | None = None,
    kl_coef: float = 0.0,
    reduction: str = "mean",
) -> Tensor:
    """`ppo_policy_loss`, with `normalize_group_advantages(rewards)` when no advantages are given.

    rewards: (B, G). Log-probabilities and mask: (B, G, T).
    """
    op = "grpo_policy_loss"
    _check_tokens(op, logp_new, logp_old, mask, reduction)
    penalty = _optional_term(op, "ref_logp", ref_logp, "kl_coef", kl_coef, logp_new)
    advantages = _group_advantages(op, rewards, advantages, group_dim, logp_new)
    return _clipped(op, logp_new, logp_old, advantages, clip_epsilon, mask, None, 0.0, *penalty, reduction)


@CISPO.public
def cispo_policy_loss(
    logp_new: Tensor,
    logp_old: Tensor,
    rewards: Tensor | None = None,
    advantages: Tensor | None = None,
    *,
    group_dim: int = 1,
    epsilon_high: float = 5.0,
    mask: Tensor | None = None,
    ref_logp: Tensor | None = None,
    kl_coef: float = 0.0,
    reduction: str = "mean",
) -> Tensor:
    """`-stop_gradient(min(r, epsilon_high)) A logp_new + kl_coef KL`; the rest as `grpo_policy_loss`.

    The weight is clipped and not the objective, so every token keeps a gradient.
    """
    op = "cispo_policy_loss"
    _check_tokens(op, logp_new, logp_old, mask, reduction)
    cap = checks.number(op, "epsilon_high", epsilon_high, 0.0, math.inf)
    ref_logp, kl_coef = _optional_term(op, "ref_logp", ref_logp, "kl_coef", kl_coef, logp_new)
    advantages = _group_advantages(op, rewards, advantages, group_dim, logp_new)
    route = CISPO.choose(logp_new, logp_old, advantages, ref_logp, mask)
    if route.fallback:
        options = {"epsilon_high": cap, "mask": mask, "ref_logp": ref_logp, "kl_coef": kl_coef}
        return route.fallback(logp_new, logp_old, None, advantages, **options, reduction=reduction)
    return _fused(route, "cispo", (logp_new, logp_old, advantages, ref_logp), mask, reduction, cap, kl_coef)


def _clipped(
    op: str,
    new: Tensor,
    old: Tensor,
    advantages: Tensor,
    epsilon: float,
    mask: Tensor | None,
    entropy: Tensor | None,
    entropy_coef: float,
    ref_logp: Tensor | None,
    kl_coef: float,
    reduction: str,
) -> Tensor:
    epsilon = checks.number(op, "clip_epsilon", epsilon, 0.0, math.inf)
    operands = (new, old, advantages, ref_logp, entropy)
    route = PPO.choose(*operands, mask)
    if route.fallback:
        terms = {"entropy": entropy, "entropy_coef": entropy_coef, "ref_logp": ref_logp, "kl_coef": kl_coef}
        return route.fallback(new, old, advantages, clip_epsilon=epsilon, mask=mask, **terms, reduction=reduction)
    return _fused(route, "ppo", operands, mask, reduction, epsilon, kl_coef, entropy_coef)


def _fused(route: Route, formula: str, operands: Any, mask: Tensor | None, reduction: str, *constants: float) -> Tensor:
    shape = operands[0].shape
    operands = [operand if operand is None else _spread(operand, shape) for operand in operands]
    mask = mask if mask is None else _spread(mask.detach(), shape)
    return evaluate(route, formula, operands, reduction, constants, mask)


def _spread(tensor: Tensor, shape: Any) -> Tensor:
    """`tensor` at `shape`, or at its leading axes alone where the kernel can repeat the values itself."""
    if tensor.shape == shape:
        return tensor
    while tensor.ndim and tensor.shape[-1] == 1:
        tensor = tensor.squeeze(-1)
    return arguments.expand(tensor, shape[: tensor.ndim])


def _check_tokens(op: str, logp_new: Tensor, logp_old: Tensor, mask: Tensor | None, reduction: str) -> None:
    checks.floating(op, "logp_new", logp_new)
    checks.shaped(op, "logp_old", logp_old, logp_new, logp_new.shape)
    if mask is not None:
        _check_aligned(op, "mask", mask, logp_new)
    arguments.reduction(op, reduction)


def _check_aligned(op: str, name: str, value: Any, logp_new: Tensor) -> None:
    arguments.real(op, name, value, logp_new)
    arguments.check_leading(op, name, value, logp_new.shape)


def _optional_term(
    op: str, name: str, value: Tensor | None, coef_name: str, coef: float, logp_new: Tensor
) -> tuple[Tensor | None, float]:
    """The term and its coefficient. With a coefficient of 0 it is left out, and never read."""
    coef = checks.number(op, coef_name, coef)
    if value is not None:
        checks.shaped(op, name, value, logp_new, logp_new.shape)
    elif coef != 0:
        raise ValueError(f"{op}: {name} must be given when {coef_name} is not 0; got None and {coef}")
    return (value if coef != 0 else None), coef


def _group_advantages(op: str, rewards: Any, advantages: Tensor | None, group_dim: int, logp_new: Tensor) -> Tensor:
    if advantages is not None:
        _check_aligned(op, "advantages", advantages, logp_new)
        return advantages
    if rewards is None:
        raise ValueError(f"{op}: rewards or advantages must be given; got neither")
    _check_aligned(op, "rewards", rewards, logp_new)
    return normalize_group_advantages(rewards, group_dim=checks.axis(op, "group_dim", group_dim, rewards.ndim))
