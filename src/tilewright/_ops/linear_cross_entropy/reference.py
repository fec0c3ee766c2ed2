"""The linear losses in plain PyTorch, with the logits in full."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tilewright._ops.cross_entropy.reference import cross_entropy, pick


def _logits(input: Tensor, linear_weight: Tensor, bias: Tensor | None) -> Tensor:
    return F.linear(input, linear_weight.to(input.dtype), bias if bias is None else bias.to(input.dtype))


def linear_cross_entropy(
    input: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    *,
    linear_bias: Tensor | None = None,
    chunk_size: int | None = None,
    **options: Any,
) -> Tensor:
    return cross_entropy(_logits(input, linear_weight, linear_bias), target, **options)


def linear_logprobs(
    input: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    *,
    linear_bias: Tensor | None = None,
    temperature: float = 1.0,
    return_entropy: bool = False,
    chunk_size: int | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    logits = _logits(input, linear_weight, linear_bias)
    log_probs = (logits.to(torch.promote_types(logits.dtype, torch.float32)) / temperature).log_softmax(-1)
    picked = pick(log_probs, target.long())
    return (picked, -(log_probs.exp() * log_probs.clamp_min(-1e30)).sum(-1)) if return_entropy else picked
