"""CTC by PyTorch's own op, behind the guards that it lacks."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tilewright._ops.losses.arguments import reduce, widen
from tilewright._ops.losses.ctc.batch import as_batch, bad_labels


def ctc_loss(
    log_probs: Tensor,
    targets: Tensor,
    input_lengths: Any,
    target_lengths: Any,
    blank: int = 0,
    zero_infinity: bool = False,
    reduction: str = "mean",
) -> Tensor:
    shape = log_probs.shape[1:-1]
    log_probs, targets, input_lengths, target_lengths = as_batch(log_probs, targets, input_lengths, target_lengths)
    frames, samples, classes = log_probs.shape
    bad = bad_labels(targets, target_lengths, classes, blank)
    # One more frame and label, never used, because PyTorch refuses an empty tensor.
    padded = F.pad(widen(log_probs), (0, 0, 0, 0, 0, 1)), F.pad(targets.masked_fill(bad, 0), (0, 1))
    lengths = input_lengths.clamp(0, frames), target_lengths.clamp(0, targets.shape[1])
    if log_probs.is_meta or samples == 0:
        losses = padded[0].sum((0, 2))
    else:
        losses = F.ctc_loss(*padded, *lengths, blank, "none", zero_infinity)
    invalid = bad.any(1) | (lengths[0] != input_lengths) | (lengths[1] != target_lengths)
    losses = losses * torch.where(invalid, math.nan, 1)
    return reduce((losses / lengths[1].clamp(min=1) if reduction == "mean" else losses).reshape(shape), reduction)
