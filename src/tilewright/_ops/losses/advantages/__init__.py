"""Rewards standardised within their group."""

from typing import Any

import torch
from torch import Tensor

from tilewright._ops.losses import arguments
from tilewright._ops.losses.advantages import reference
from tilewright._runtime import checks
from tilewright._runtime.primitive import primitive
from tilewright._runtime.registry import Op

ADVANTAGES = Op("normalize_group_advantages", __name__, reference.normalize_group_advantages)


@ADVANTAGES.public
def normalize_group_advantages(
    rewards: Tensor, *, group_dim: int = 1, eps: float = 1e-8, mask: Tensor | None = None
) -> Tensor:
    """`(rewards - mean) / sqrt(population variance + eps)` along `group_dim`, in float32.

    Where `mask` is 0, a reward is left out of its group and gets 0. A group of equal rewards gets exactly 0.
    """
    op = ADVANTAGES.name
    arguments.real(op, "rewards", rewards, rewards)
    axis, eps = checks.axis(op, "group_dim", group_dim, rewards.ndim), checks.number(op, "eps", eps, 0.0)
    if mask is not None:
        arguments.real(op, "mask", mask, rewards)
        arguments.check_leading(op, "mask", mask, rewards.shape)
    route = ADVANTAGES.choose(rewards, mask)
    if route.fallback:
        return route.fallback(rewards, group_dim=axis, eps=eps, mask=mask)
    mask = mask if mask is None else arguments.expand_leading(mask.detach(), rewards.shape).movedim(axis, -1)
    return forward(route, rewards.movedim(axis, -1), mask, eps).movedim(-1, axis)


@primitive("group_advantages(Tensor rewards, Tensor? mask, float eps) -> Tensor")
def forward(kernels: Any, rewards: Tensor, mask: Tensor | None, eps: float) -> Tensor:
    advantages = rewards.new_empty(rewards.shape, dtype=torch.float32)
    kernels.group_advantages(rewards.contiguous(), mask if mask is None else mask.contiguous(), None, advantages, eps)
    return advantages


@primitive("group_advantages_backward(Tensor grad, Tensor rewards, Tensor? mask, float eps) -> Tensor")
def backward(kernels: Any, grad: Tensor, rewards: Tensor, mask: Tensor | None, eps: float) -> Tensor:
    result = rewards.new_empty(rewards.shape)
    kernels.group_advantages(
        rewards.contiguous(), mask if mask is None else mask.contiguous(), grad.contiguous(), result, eps
    )
    return result


def _save(ctx: Any, inputs: tuple[Any, ...], advantages: Tensor) -> tuple[Any, ...]:
    ctx.eps = inputs[2]
    return inputs[:2]


forward.differentiate(_save, lambda ctx, saved, grad: (backward(ctx.route, grad, *saved, ctx.eps),))
