"""A low-rank update's factors as the kernels take them, and their gradients."""

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tilewright._ops.experts.grouped import weight_gradient
from tilewright._ops.experts.stacks import Stack
from tilewright._runtime.layout import ceil_div

_RANK_MULTIPLE = 16


class Factors(NamedTuple):
    """With the product's dtype, their weights' dense axis, a padded rank, and the scale in `b`."""

    a: Tensor
    b: Tensor


def prepare(a: Tensor | None, b: Tensor | None, scale: float, weights: Stack, dtype: torch.dtype) -> Factors | None:
    """They suit any kernel that `weights` suit. The backward does this again, so that no copy is kept."""
    if a is None or b is None:
        return None
    (experts, size_k, columns), rank = weights.shape, a.shape[2]
    padded = ceil_div(max(rank, 1), _RANK_MULTIPLE) * _RANK_MULTIPLE
    new = functools.partial(a.new_empty if padded == rank else a.new_zeros, dtype=dtype)
    if weights.stride(2) == 1 if isinstance(weights, Tensor) else not weights.transposed:
        factors = Factors(new((experts, size_k, padded)), new((experts, padded, columns)))
    else:
        factors = Factors(new((experts, padded, size_k)).mT, new((experts, columns, padded)).mT)
    factors.a[..., :rank].copy_(a)
    torch.mul(b, scale, out=factors.b[:, :rank])
    return factors


def factor_gradient(
    groups: Any, given: Tensor, scale: float, prepared: Tensor, x: Tensor, dy: Tensor, **gathers: Any
) -> Tensor:
    """Laid out like the factor that was `given`, so that its parameter takes the gradient with no copy."""
    gradient = weight_gradient(groups, prepared, x, dy, dtype=torch.float32, **gathers)
    if scale == 1 and (gradient.shape, gradient.stride(), gradient.dtype) == (given.shape, given.stride(), given.dtype):
        return gradient
    return torch.mul(gradient[:, : given.shape[1], : given.shape[2]], scale, out=torch.empty_like(given))
