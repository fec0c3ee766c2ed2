"""The pointwise and policy losses in plain PyTorch."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from tilewright._ops.losses.advantages.reference import normalize_group_advantages
from tilewright._ops.losses.arguments import expand_leading, reduce, widen


def mse_loss(pred: Tensor, target: Tensor, reduction: str = "mean") -> Tensor:
    return reduce((widen(pred) - widen(target)).square(), reduction)


def mae_loss(pred: Tensor, target: Tensor, reduction: str = "mean") -> Tensor:
    return reduce((widen(pred) - widen(target)).abs(), reduction)


def log_cosh_loss(pred: Tensor, target: Tensor, reduction: str = "mean") -> Tensor:
    error = widen(pred) - widen(target)
    near = torch.log1p(2 * torch.sinh(error.clamp(-1, 1) / 2).square())
    far = error.abs() + torch.log1p(torch.exp(-2 * error.abs())) - math.log(2)
    return reduce(torch.where(error.abs() < 1, near, far), reduction)


def huber_loss(pred: Tensor, target: Tensor, delta: float = 1.0, reduction: str = "mean") -> Tensor:
    error = widen(pred) - widen(target)
    return reduce(F.huber_loss(error, torch.zeros_like(error), reduction="none", delta=delta), reduction)


def asymmetric_bce(
    logits: Tensor, targets: Tensor, pos_weight: float = 1.0, neg_weight: float = 1.0, reduction: str = "mean"
) -> Tensor:
    z, t = widen(logits), widen(targets)
    values = _weighted(pos_weight * t, -F.logsigmoid(z)) + _weighted(neg_weight * (1 - t), -F.logsigmoid(-z))
    return reduce(values, reduction)


def _weighted(weight: Tensor, x: Tensor) -> Tensor:
    return weight * torch.where((weight == 0) & x.isinf(), 0, x)


def vlb_loss(terms: Tensor, reduction: str = "mean") -> Tensor:
    return reduce(widen(terms).clone(), reduction)


def contrastive_divergence_loss(energy_pos: Tensor, energy_neg: Tensor, reduction: str = "mean") -> Tensor:
    return reduce(widen(energy_pos) - widen(energy_neg), reduction)


def reduce_masked(values: Tensor, mask: Tensor, reduction: str) -> Tensor:
    values = torch.where(mask != 0, values, 0) * widen(mask)
    return values.sum() / widen(mask).sum().clamp(min=1) if reduction == "mean" else reduce(values, reduction)


class _Tokens:
    """Brings tensors to the tokens' shape, with zeros where the mask is, so that no NaN there reaches a gradient."""

    def __init__(self, logp_new: Tensor, mask: Tensor | None) -> None:
        self.shape = logp_new.shape
        self.mask = mask if mask is None else expand_leading(widen(mask.detach()), self.shape)

    def read(self, tensor: Tensor) -> Tensor:
        tensor = expand_leading(widen(tensor), self.shape)
        return tensor if self.mask is None else torch.where(self.mask != 0, tensor, 0)

    def finish(self, values: Tensor, new: Tensor, ref_logp: Tensor | None, kl_coef: float, reduction: str) -> Tensor:
        if ref_logp is not None:
            gap = self.read(ref_logp) - new
            values = values + kl_coef * (gap.expm1() - gap)
        return reduce(values, reduction) if self.mask is None else reduce_masked(values, self.mask, reduction)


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
    tokens = _Tokens(logp_new, mask)
    new, advantage = tokens.read(logp_new), tokens.read(advantages)
    gap = new - tokens.read(logp_old)
    # The smaller of the two objectives is a one-sided clip, on the side that the advantage's sign picks.
    bound = torch.where(advantage < 0, gap.new_full((), 1 - clip_epsilon), gap.new_full((), 1 + clip_epsilon))
    clipped = torch.where(advantage < 0, gap.exp() < bound, gap.exp() > bound)
    values = -torch.where(clipped, bound, gap.masked_fill(clipped, 0).exp()) * advantage
    if entropy is not None:
        values = values - entropy_coef * tokens.read(entropy)
    return tokens.finish(values, new, ref_logp, kl_coef, reduction)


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
    if advantages is None:
        assert rewards is not None
        advantages = normalize_group_advantages(rewards, group_dim=group_dim)
    tokens = _Tokens(logp_new, mask)
    new = tokens.read(logp_new)
    weight = (new - tokens.read(logp_old)).exp().clamp(max=epsilon_high).detach()
    return tokens.finish(-weight * tokens.read(advantages) * new, new, ref_logp, kl_coef, reduction)
