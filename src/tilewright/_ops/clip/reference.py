"""Gradient clipping in plain PyTorch."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tilewright._runtime.torch_internals import pytree


def combine(norms: Sequence[Tensor], p: float) -> Tensor:
    """The norm of a whole from the norms of its parts, on the first one's device."""
    if len(norms) < 2:
        return norms[0] if norms else torch.zeros(())
    return _norm(torch.stack([norm.to(norms[0].device) for norm in norms]), p)


def total_norm(grads: Sequence[Tensor], p: float) -> Tensor:
    return combine([_norm(grad, p) for grad in grads], p)


def _norm(x: Tensor, p: float) -> Tensor:
    x = x.to(torch.promote_types(x.dtype, torch.float32)).abs()
    if not x.numel():
        return x.sum()
    if p in (1.0, 2.0, math.inf):
        return torch.linalg.vector_norm(x, p)
    unit = x.detach().max().nan_to_num(1.0, 1.0).clamp_min(torch.finfo(x.dtype).tiny)  # or high powers overflow
    return torch.linalg.vector_norm(x / unit, p) * unit


def clipped(grad: Tensor, norm: Tensor, max_norm: float) -> Tensor:
    factor = (max_norm / (norm.to(grad.device) + 1e-6)).clamp(max=1.0)
    return (grad.to(torch.promote_types(grad.dtype, torch.float32)) * factor).to(grad.dtype)


@torch.no_grad()
def clip_grad_norm_(parameters: Any, max_norm: float, norm_type: float = 2.0) -> Tensor:
    grads = [parameter.grad for parameter in parameters if parameter.grad is not None]
    norm = total_norm(grads, norm_type)
    for grad in grads:
        grad.copy_(clipped(grad, norm, max_norm))
    return norm


def clip_grad_norm(grads: Any, max_norm: float, norm_type: float = 2.0) -> tuple[Any, Tensor]:
    norm = total_norm([leaf for leaf in pytree.tree_leaves(grads) if leaf is not None], norm_type)
    return pytree.tree_map_only(Tensor, lambda grad: clipped(grad, norm, max_norm), grads), norm
