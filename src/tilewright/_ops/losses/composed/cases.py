"""Sample inputs for the composed losses, each with a plain PyTorch version that shares nothing with it."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tilewright._ops.losses.arguments import reduce, widen
from tilewright._ops.losses.samples import mask_of, sample
from tilewright._testing.suite import BFLOAT16, FLOAT32, Case, Inputs, Suite


def _tokens(make: Inputs, *shape: int) -> tuple[Tensor, ...]:
    return make.randn(*shape, scale=2.0), make.randint(shape[-1], *shape[:-1])


def _masked_tokens(make: Inputs, *shape: int) -> tuple[Tensor, ...]:
    return *_tokens(make, *shape), mask_of(make, *shape[:-1])


def _two_samples(make: Inputs, *shape: int) -> tuple[Tensor, ...]:
    return make.randn(*shape), make.rand(*shape)


def _smoothed(logits: Tensor, targets: Tensor, smoothing: float = 0.0, reduction: str = "mean") -> Tensor:
    log_probs, classes = widen(logits).log_softmax(-1), logits.shape[-1]
    hot = F.one_hot(targets, classes).to(log_probs.dtype)
    return reduce(-(log_probs * (hot * (1 - smoothing) + (1 - hot) * smoothing / (classes - 1))).sum(-1), reduction)


def _seq2seq(logits: Tensor, targets: Tensor, mask: Any, reduction: str = "mean") -> Tensor:
    losses = _smoothed(logits, targets, reduction="none") * mask
    return losses.sum() / mask.sum().clamp(min=1) if reduction == "mean" else reduce(losses, reduction)


def _wasserstein(x: Tensor, y: Tensor, reduction: str = "mean") -> Tensor:
    x, y = (torch.sort(widen(values), stable=True).values for values in (x, y))
    return reduce((x - y).abs().mean(-1), reduction)


COMPOSED = {
    "losses.cross_entropy_loss": Suite([Case("tokens", sample(_tokens, 2, 5, 40), BFLOAT16)], eager=_smoothed),
    "losses.label_smoothed_cross_entropy": Suite(
        cases=[
            Case("usual", sample(_tokens, 2, 5, 40, smoothing=0.1), FLOAT32),
            Case("past uniform", sample(_tokens, 6, 40, smoothing=1.0, reduction="none"), FLOAT32),
        ],
        eager=_smoothed,
    ),
    "losses.seq2seq_loss": Suite(
        cases=[
            Case("mean", sample(_masked_tokens, 2, 5, 40), BFLOAT16),
            Case("none", sample(_masked_tokens, 2, 5, 40, reduction="none"), BFLOAT16),
        ],
        eager=_seq2seq,
    ),
    "losses.wasserstein_distance": Suite(
        cases=[Case(how, sample(_two_samples, 3, 50, reduction=how), FLOAT32) for how in ("mean", "sum", "none")],
        eager=_wasserstein,
    ),
}
