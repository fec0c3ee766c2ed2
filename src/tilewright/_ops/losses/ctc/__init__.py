"""Connectionist temporal classification.

A target of L labels has L + 1 pairs of states: the blank before label i, and label i. `table[n, 0, t, 0 or 1, i]` is
the log-probability of reaching that state at frame t, without frame t's own emission. `table[n, 1]` is the same for
the reversed frames and labels, so one recurrence gives both alpha and beta, and they run side by side.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tilewright._ops.losses import arguments
from tilewright._ops.losses.ctc import reference
from tilewright._ops.losses.ctc.batch import as_batch
from tilewright._runtime import checks
from tilewright._runtime.layout import ceil_div, fresh_like, unit_stride
from tilewright._runtime.primitive import primitive
from tilewright._runtime.registry import Op

CTC = Op("ctc_loss", __name__, reference.ctc_loss)

_BATCH = "Tensor log_probs, Tensor targets, Tensor input_lengths, Tensor target_lengths"
_OPTIONS = "int blank, bool zero_infinity, str reduction"


@CTC.public
def ctc_loss(
    log_probs: Tensor,
    targets: Tensor,
    input_lengths: Tensor | Sequence[int],
    target_lengths: Tensor | Sequence[int],
    blank: int = 0,
    zero_infinity: bool = False,
    reduction: str = "mean",
) -> Tensor:
    """`torch.nn.functional.ctc_loss`, with a deterministic gradient and 16-bit inputs too.

    log_probs: (T, N, C) or (T, C), from a log-softmax, which PyTorch's gradient and ours assume. targets: (N, S)
    padded, or all of them end to end. A mean first divides each loss by its target's length.
    """
    op = CTC.name
    checks.floating(op, "log_probs", log_probs, None, 2)
    if log_probs.ndim > 3:
        raise ValueError(f"{op}: log_probs must have shape (T, N, C) or (T, C); got {tuple(log_probs.shape)}")
    blank = checks.integer(op, "blank", blank)
    if not 0 <= blank < log_probs.shape[-1]:
        raise IndexError(f"{op}: blank must be between 0 and {log_probs.shape[-1] - 1}; got {blank}")
    checks.one_of(op, "zero_infinity", zero_infinity, (False, True))
    arguments.reduction(op, reduction)
    batch = as_batch(log_probs, targets, input_lengths, target_lengths)
    route, options = CTC.choose(*batch), (blank, bool(zero_infinity), reduction)
    if route.fallback:
        loss = route.fallback(*batch, *options)
    else:
        loss = forward(route, *batch, *options, log_probs.requires_grad and torch.is_grad_enabled())[0]
    return loss.squeeze(0) if log_probs.ndim == 2 and reduction == "none" else loss


def _dense(log_probs: Tensor, targets: Tensor, input_lengths: Tensor, target_lengths: Tensor) -> tuple[Tensor, ...]:
    return unit_stride(log_probs), targets.contiguous(), input_lengths.contiguous(), target_lengths.contiguous()


@primitive(f"ctc_loss({_BATCH}, {_OPTIONS}, bool both_ways) -> (Tensor, Tensor)")
def forward(
    kernels: Any,
    log_probs: Tensor,
    targets: Tensor,
    input_lengths: Tensor,
    target_lengths: Tensor,
    blank: int,
    zero_infinity: bool,
    reduction: str,
    both_ways: bool,
) -> tuple[Tensor, Tensor]:
    frames, samples, _ = log_probs.shape
    pitch = ceil_div(targets.shape[1] + 1, 16) * 16
    table = log_probs.new_empty((samples, 1 + both_ways, frames + 1, 2, pitch), dtype=torch.float32)
    loss = table.new_empty((samples,) if reduction == "none" else ())
    options = (blank, int(zero_infinity), checks.REDUCTIONS.index(reduction))
    kernels.ctc_loss_forward(*_dense(log_probs, targets, input_lengths, target_lengths), table, loss, *options)
    return loss, table


@primitive(f"ctc_loss_backward(Tensor grad, Tensor table, {_BATCH}, {_OPTIONS}) -> Tensor")
def backward(
    kernels: Any,
    grad: Tensor,
    table: Tensor,
    log_probs: Tensor,
    targets: Tensor,
    input_lengths: Tensor,
    target_lengths: Tensor,
    blank: int,
    zero_infinity: bool,
    reduction: str,
) -> Tensor:
    batch = _dense(log_probs, targets, input_lengths, target_lengths)
    result, options = fresh_like(log_probs), (blank, int(zero_infinity), checks.REDUCTIONS.index(reduction))
    kernels.ctc_loss_backward(*batch, table, grad.contiguous(), result, *options)
    return result


def _save(ctx: Any, inputs: tuple[Any, ...], results: tuple[Tensor, Tensor]) -> tuple[Any, ...]:
    (*batch, blank, zero_infinity, reduction, _), (_, table) = inputs, results
    ctx.options = blank, zero_infinity, reduction
    ctx.mark_non_differentiable(table)
    return table, *batch


def _backward(ctx: Any, saved: tuple[Any, ...], grad: Tensor, _: None) -> tuple[Any, ...]:
    table, *batch = saved
    if table.shape[1] == 1:  # a graph that was traced with no gradient in sight
        table = forward(ctx.route, *batch, *ctx.options, True)[1]
    return (backward(ctx.route, grad, table, *batch, *ctx.options),)


forward.differentiate(_save, _backward)
