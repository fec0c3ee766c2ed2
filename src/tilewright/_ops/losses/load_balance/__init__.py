"""The auxiliary loss that keeps a router's experts evenly loaded."""

from typing import Any

import torch
from torch import Tensor

from tilewright._ops.losses import arguments
from tilewright._ops.losses.load_balance import reference
from tilewright._ops.losses.pointwise import vlb_loss
from tilewright._runtime import checks
from tilewright._runtime.primitive import primitive
from tilewright._runtime.registry import Op

LOAD_BALANCE = Op("load_balance_loss", __name__, reference.load_balance_loss)


@LOAD_BALANCE.public
def load_balance_loss(router_probs: Tensor, assignment: Tensor | None = None, reduction: str = "mean") -> Tensor:
    """`E Σ f_e P_e`: f is each expert's share of the tokens, and P its mean probability. It is 1 when even.

    router_probs: (..., T, E). assignment: (..., T) experts; by default each token's most probable, the first of equals.
    No gradient flows through f.
    """
    op = LOAD_BALANCE.name
    checks.floating(op, "router_probs", router_probs, None, 2)
    if router_probs.shape[-1] == 0:
        raise ValueError(f"{op}: router_probs must have at least one expert; got shape {tuple(router_probs.shape)}")
    if assignment is not None:
        checks.indices(op, "assignment", assignment, router_probs)
        checks.shape(op, "assignment", assignment, router_probs.shape[:-1])
    arguments.reduction(op, reduction)
    route = LOAD_BALANCE.choose(router_probs, assignment)
    if route.fallback:
        return route.fallback(router_probs, assignment, reduction)
    losses = forward(route, router_probs, assignment)[0]
    return losses if losses.ndim == 0 or reduction == "none" else vlb_loss(losses, reduction)


@primitive("load_balance_loss(Tensor probs, Tensor? assignment) -> (Tensor, Tensor)")
def forward(kernels: Any, probs: Tensor, assignment: Tensor | None) -> tuple[Tensor, Tensor]:
    """The losses, and their derivative in each expert's probabilities: the same for every token."""
    losses = probs.new_empty(probs.shape[:-2], dtype=torch.float32)
    dprobs = losses.new_empty((*losses.shape, probs.shape[-1]))
    assignment = assignment if assignment is None else assignment.long().contiguous()
    kernels.load_balance_loss(probs.contiguous(), assignment, losses, dprobs)
    return losses, dprobs


def _save(ctx: Any, inputs: tuple[Any, ...], results: tuple[Tensor, Tensor]) -> tuple[Any, ...]:
    (probs, _), (_, dprobs) = inputs, results
    ctx.shape, ctx.dtype = probs.shape, probs.dtype
    ctx.mark_non_differentiable(dprobs)
    return (dprobs,)


def _backward(ctx: Any, saved: tuple[Any, ...], grad: Tensor, _: None) -> tuple[Any, ...]:
    (dprobs,) = saved
    return ((grad[..., None] * dprobs).to(ctx.dtype).unsqueeze(-2).expand(ctx.shape),)


forward.differentiate(_save, _backward, twice=True)
