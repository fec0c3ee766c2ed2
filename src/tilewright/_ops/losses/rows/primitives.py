"""The row skeleton, for losses that sum over the last axis: one pass forward and one backward.

A formula has three parts. `terms` are summed along a row. `summary` turns those sums into the row's loss and a few
saved numbers, from which `derivatives` gives the gradient of each element. A softmax formula is also given the
row's largest logit, and sees the logit of the row's label apart from the others.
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

# The kernels know a formula by its index here.
FORMULAS = ("Z", "Focal", "KL", "JS", "Cosine", "Contrastive", "Triplet", "Implicit", "Denoising")
_SAVED = 4  # numbers a row: the derivative in its side value, and three for `derivatives`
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


def _dense(*operands: Tensor | None) -> tuple[Tensor | None, ...]:
    return tuple(operand if operand is None else unit_stride(operand) for operand in operands)


def _wide(labels: Tensor | None) -> Tensor | None:
    return labels if labels is None else labels.long().contiguous()


@primitive(f"row_loss({_TENSORS}, str formula, str reduction, float fill, float constant) -> (Tensor, Tensor)")
def forward(
    kernels: Any,
    x: Tensor,
    y: Tensor | None,
    z: Tensor | None,
    side: Tensor | None,
    labels: Tensor | None,
    formula: str,
    reduction: str,
    fill: float,
    constant: float,
) -> tuple[Tensor, Tensor]:
    loss = x.new_empty(x.shape[:-1] if reduction == "none" else (), dtype=torch.float32)
    saved = x.new_empty((_SAVED, *x.shape[:-1]), dtype=torch.float32)
    side = side if side is None else side.contiguous()
    options = FORMULAS.index(formula), REDUCTIONS.index(reduction), fill, constant
    kernels.row_loss_forward(_dense(x, y, z), side, _wide(labels), loss, saved, *options)
    return loss, saved


@primitive(
    f"row_loss_backward(Tensor grad, Tensor saved, {_TENSORS}, bool[] wanted, str formula, str reduction)"
    " -> (Tensor?, Tensor?, Tensor?, Tensor?)"
)
def backward(
    kernels: Any,
    grad: Tensor,
    saved: Tensor,
    x: Tensor,
    y: Tensor | None,
    z: Tensor | None,
    side: Tensor | None,
    labels: Tensor | None,
    wanted: Sequence[bool],
    formula: str,
    reduction: str,
) -> tuple[Tensor | None, ...]:
    """The gradients of x, y, z and side that are `wanted`."""
    inputs: tuple[Any, ...] = x, y, z, side
    results = tuple(fresh_like(tensor) if want else None for tensor, want in zip(inputs, wanted, strict=True))
    options = FORMULAS.index(formula), REDUCTIONS.index(reduction)
    kernels.row_loss_backward(grad.contiguous(), saved, _dense(x, y, z), _wide(labels), results, *options)
    return results


def _save(ctx: Any, arguments: tuple[Any, ...], results: tuple[Tensor, Tensor]) -> tuple[Any, ...]:
    (x, y, z, side, labels, formula, reduction, _, _), (_, saved) = arguments, results
    ctx.options = formula, reduction
    ctx.mark_non_differentiable(saved)
    return saved, x, y, z, side, labels


def _backward(ctx: Any, saved: tuple[Any, ...], grad: Tensor, _: None) -> tuple[Any, ...]:
    return backward(ctx.route, grad, *saved, ctx.needs_input_grad[:4], *ctx.options)


forward.differentiate(_save, _backward)
