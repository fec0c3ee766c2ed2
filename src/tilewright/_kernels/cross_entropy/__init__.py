"""The pass over rows of logits that `cross_entropy` and the linear losses share."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from tilewright._runtime import checks
from tilewright._runtime.primitive import NO_KERNELS


class Statistics(NamedTuple):
    """What the forward keeps of each row: the columns of a float32 (rows, 4) tensor."""

    largest: Tensor  # logit
    log_sum: Tensor  # of the exponentials of the logits less the largest
    softmax_factor: Tensor  # in the gradient
    row_weight: Tensor  # what the row adds to the mean's denominator


class Metrics(NamedTuple):
    """What trainers log of each row, with no gradient: the columns of a float32 (rows, 3) tensor."""

    log_sum_sq_probs: Tensor
    mean_logit: Tensor
    is_top1: Tensor  # 1 where the target is the first largest logit


class Targets(NamedTuple):
    """Class indices or probabilities, a row each, and the class weights, as the kernels take them."""

    indices: Tensor | None
    probabilities: Tensor | None
    weight: Tensor | None

    def of_rows(self, rows: slice) -> "Targets":
        return Targets(take_rows(self.indices, rows), take_rows(self.probabilities, rows), self.weight)


class Formula(NamedTuple):
    """The constants of the loss, in the order in which the kernels take them."""

    ignore_index: int
    smoothing: float = 0.0
    z_loss: float = 0.0
    softcap: float = 0.0  # 0 for none
    logit_scale: float = 1.0


FORMULA_SCHEMA = "int ignore_index, float smoothing, float z_loss, float softcap, float logit_scale"


def check_formula(op: str, ignore_index: Any, reduction: Any, smoothing: Any, z_loss: Any, softcap: Any) -> Formula:
    checks.one_of(op, "reduction", reduction, checks.REDUCTIONS)
    return Formula(
        checks.integer(op, "ignore_index", ignore_index),
        checks.number(op, "label_smoothing", smoothing, 0.0, 1.0),
        checks.number(op, "z_loss", z_loss, 0.0),
        0.0 if softcap is None else checks.positive(op, "softcap", softcap),
    )


def check_target(
    op: str, target: Any, beside: Tensor, indices_shape: tuple[int, ...], logits_shape: tuple[int, ...]
) -> None:
    """`target` holds a class index for each row, or a probability for each logit."""
    if isinstance(target, Tensor) and target.is_floating_point():
        checks.shaped(op, "target (floating, so probabilities)", target, beside, logits_shape)
    else:
        checks.indices(op, "target", target, beside)
        checks.shape(op, "target", target, indices_shape)


def kernel_targets(
    op: str, kernels: Any, target: Tensor, weight: Tensor | None, classes: int, ignore_index: int
) -> Targets:
    weight = weight if weight is None else weight.float().contiguous()
    if target.is_floating_point():
        return Targets(None, target.reshape(-1, classes).contiguous(), weight)
    indices = target.reshape(-1).long().contiguous()
    if kernels is not NO_KERNELS and (indices.is_cpu or (indices.is_cuda and checks.debugging())):
        wrong = indices[((indices < 0) | (indices >= classes)) & (indices != ignore_index)]
        if wrong.numel():
            raise IndexError(f"{op}: target must be between 0 and {classes - 1}, or ignored; got {wrong[0].item()}")
    return Targets(indices, None, weight)


def write_losses(
    kernels: Any,
    logits: Tensor,
    targets: Targets,
    formula: Formula,
    statistics: Tensor,
    losses: Tensor,
    *,
    entropy: Tensor | None = None,
    metrics: Tensor | None = None,
    factor: Tensor | None = None,
    dlogits: Tensor | None = None,
) -> None:
    """Fills the results; `metrics` needs `entropy`. `dlogits`, which may be `logits`, gets the gradient × `factor`."""
    kernels.cross_entropy_forward(logits, *targets, statistics, losses, entropy, metrics, factor, dlogits, *formula)


def write_gradients(
    kernels: Any,
    logits: Tensor,
    targets: Targets,
    formula: Formula,
    statistics: Tensor,
    dlosses: Tensor,
    *,
    entropy: Tensor | None = None,
    dentropy: Tensor | None = None,
    factor: Tensor | None,
    dlogits: Tensor,
    dprobabilities: Tensor | None = None,
) -> None:
    """Fills `dlogits`, which may be `logits`, and `dprobabilities` with the gradients × `factor`."""
    kernels.cross_entropy_backward(
        logits, *targets, statistics, dlosses, entropy, dentropy, factor, dlogits, dprobabilities, *formula
    )


def reduce_losses(kernels: Any, losses: Tensor, statistics: Tensor, mean: bool) -> tuple[Tensor, Tensor]:
    """The sum or the mean, and the factor that it puts on each row."""
    loss, factor = losses.new_empty(()), losses.new_empty(())
    kernels.cross_entropy_reduce(losses, statistics, loss, factor, mean)
    return loss, factor


def new_losses(like: Tensor, *shape: int) -> Tensor:
    return like.new_empty(shape, dtype=torch.float32)


def new_statistics(like: Tensor, rows: int) -> Tensor:
    return like.new_empty((rows, len(Statistics._fields)), dtype=torch.float32)


def new_metrics(like: Tensor, *shape: int) -> Tensor:
    return like.new_empty((*shape, len(Metrics._fields)), dtype=torch.float32)


def take_rows(tensor: Tensor | None, rows: slice) -> Tensor | None:
    return tensor if tensor is None else tensor[rows]
