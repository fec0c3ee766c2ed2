"""The row skeleton, for losses that sum over the last axis: one pass forward and one backward.

A formula has three parts. `terms` are summed along a row. `summary` turns those sums into the row's loss and a few
saved numbers, from which `slopes` gives the gradient of each element. A softmax formula is also given the row's
largest logit, and sees the logit of the row's label apart from the others.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tilewright._ops.losses.arguments import expand
from tilewright._runtime.checks import REDUCTIONS
from tilewright._runtime.layout import fresh_like, unit_stride
from tilewright._runtime.primitive import primitive
from tilewright._runtime.registry import Route

# The kernels know a formula by its place here.
FORMULAS = ("Z", "Focal", "KL", "JS", "Cosine", "Contrastive", "Triplet", "Implicit", "Denoising")
_SAVED = 4  # numbers a row: the slope along its side value, and three for `slopes`
_TENSORS = "Tensor x, Tensor? y, Tensor? z, Tensor? side, Tensor? labels"


def evaluate(
    route: Route,
    formula: str,
    operands: Sequence[Tensor],
    reduction: str,
    *,
    side: Tensor | float = 0.0,
    labels: Tensor | None = None,
    constant: float = 0.0,
) -> Tensor:
    """The reduced float32 loss of operands of one shape. `side` is a number for each row, or one for all."""
    sides, fill = (expand(side, operands[0].shape[:-1]), 0.0) if isinstance(side, Tensor) else (None, side)
    absent = [None] * (3 - len(operands))
    return forward(route, *operands, *absent, sides, labels, formula, reduction, fill, constant)[0]


def _dense(x: Tensor, y: Any, z: Any, side: Any, labels: Any) -> tuple[Any, ...]:
    operands = tuple(operand if operand is None else unit_stride(operand) for operand in (x, y, z))
    return (
        operands,
        side if side is None else side.contiguous(),
        labels if labels is None else labels.long().contiguous(),
    )


@primitive(f"row_loss({_TENSORS}, str formula, str reduction, float fill, float constant) -> (Tensor, Tensor)")
def forward(kernels: Any, x: Tensor, *arguments: Any) -> tuple[Tensor, Tensor]:
    *tensors, formula, reduction, fill, constant = arguments
    loss = x.new_empty(x.shape[:-1] if reduction == "none" else (), dtype=torch.float32)
    saved = x.new_empty((_SAVED, *x.shape[:-1]), dtype=torch.float32)
    kernels.row_loss_forward(
        *_dense(x, *tensors), loss, saved, FORMULAS.index(formula), REDUCTIONS.index(reduction), fill, constant
    )
    return loss, saved


@primitive(
    f"row_loss_backward(Tensor grad, Tensor saved, {_TENSORS}, bool[] wanted, str formula, str reduction)"
    " -> (Tensor?, Tensor?, Tensor?, Tensor?)"
)
def backward(kernels: Any, grad: Tensor, saved: Tensor, *arguments: Any) -> tuple[Tensor | None, ...]:
    *tensors, wanted, formula, reduction = arguments
    results = tuple(fresh_like(tensor) if want else None for tensor, want in zip(tensors[:4], wanted, strict=True))
    operands, _, labels = _dense(tensors[0], tensors[1], tensors[2], None, tensors[4])
    kernels.row_loss_backward(
        grad.contiguous(), saved, operands, labels, results, FORMULAS.index(formula), REDUCTIONS.index(reduction)
    )
    return results


def _save(ctx: Any, arguments: tuple[Any, ...], results: tuple[Tensor, Tensor]) -> tuple[Any, ...]:
    ctx.options = arguments[5:7]
    ctx.mark_non_differentiable(results[1])
    return results[1], *arguments[:5]


def _backward(ctx: Any, saved: tuple[Any, ...], grad: Tensor, _: None) -> tuple[Any, ...]:
    return backward(ctx.route, grad, *saved, ctx.needs_input_grad[:4], *ctx.options)


forward.differentiate(_save, _backward)
