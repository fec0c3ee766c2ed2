"""The linear losses in plain PyTorch, with the logits in full."""

import math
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


def lora_cross_entropy(
    input: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    low: Tensor,
    up: Tensor,
    *,
    linear_bias: Tensor | None = None,
    chunk_size: int | None = None,
    **options: Any,
) -> Tensor:
    logits = _logits(input, linear_weight, linear_bias) + _logits(low.to(input.dtype), up, None)
    return cross_entropy(logits, target, **options)


def linear_logprobs(
    input: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    *,
    linear_bias: Tensor | None = None,
    temperature: float = 1.0,
    return_entropy: bool = False,
    chunk_size: int | None = None,
    ignore_index: int = -100,
    softcap: float | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    valid = target.long() != ignore_index
    log_probs = _log_probs(_logits(input, linear_weight, linear_bias), valid, softcap, temperature)
    picked = torch.where(valid, pick(log_probs, torch.where(valid, target.long(), 0)), 0.0)
    return (picked, torch.where(valid, _entropy(log_probs), 0.0)) if return_entropy else picked


def linear_divergence(
    input: Tensor,
    linear_weight: Tensor,
    teacher_input: Tensor,
    teacher_weight: Tensor,
    *,
    beta: float = 0.5,
    temperature: float = 1.0,
    mask: Tensor | None = None,
    reduction: str = "mean",
    linear_bias: Tensor | None = None,
    teacher_bias: Tensor | None = None,
    logit_scale: float = 1.0,
    teacher_logit_scale: float = 1.0,
    softcap: float | None = None,
    teacher_softcap: float | None = None,
    return_entropy: bool = False,
    chunk_size: int | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    valid = input.new_ones(input.shape[:-1], dtype=torch.bool) if mask is None else mask != 0
    student = _log_probs(_logits(input, linear_weight, linear_bias), valid, softcap, temperature, logit_scale)
    teacher_logits = _logits(teacher_input, teacher_weight, teacher_bias).detach()
    teacher = _log_probs(teacher_logits, valid, teacher_softcap, temperature, teacher_logit_scale)
    if beta in (0, 1):
        losses = _kl(student, teacher) if beta else _kl(teacher, student)
    else:
        mixture = torch.logaddexp(
            teacher.clamp_min(-1e30) + math.log(beta), student.clamp_min(-1e30) + math.log1p(-beta)
        )
        losses = beta * _kl(teacher, mixture) + (1 - beta) * _kl(student, mixture)
    losses = torch.where(valid, losses, 0.0)
    loss = losses if reduction == "none" else losses.sum() / (valid.sum().clamp_min(1) if reduction == "mean" else 1)
    return (loss, torch.where(valid, _entropy(student.detach()), 0.0)) if return_entropy else loss


def _kl(log_p: Tensor, log_q: Tensor) -> Tensor:
    p = log_p.exp()
    return (p * torch.where(p == 0, 0.0, log_p - log_q)).sum(-1)


def _log_probs(logits: Tensor, valid: Tensor, softcap: float | None, temperature: float, scale: float = 1.0) -> Tensor:
    z = torch.where(valid.unsqueeze(-1), logits.to(torch.promote_types(logits.dtype, torch.float32)), 0.0)
    z = z if scale == 1 else z * scale
    return ((z if softcap is None else softcap * torch.tanh(z / softcap)) / temperature).log_softmax(-1)


def _entropy(log_probs: Tensor) -> Tensor:
    return -(log_probs.exp() * log_probs.clamp_min(-1e30)).sum(-1)
