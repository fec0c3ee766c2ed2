"""The pointwise skeleton: one pass forward and one backward, for any formula of up to five operands.

A new loss is a name here, its value and derivatives in formulas.h and gpu_formulas.py, and a public function.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tilewright._runtime.checks import REDUCTIONS
from tilewright._runtime.primitive import primitive
from tilewright._runtime.registry import Route

# The kernels know a formula by its index here.
FORMULAS = ("squared", "absolute", "log_cosh", "huber", "binary", "identity", "difference", "ppo", "cispo")
SLOTS = 5
_OPERANDS = "Tensor a, Tensor? b, Tensor? c, Tensor? d, Tensor? e, Tensor? mask"
_OPTIONS = "str formula, str reduction, float c0, float c1, float c2"


def evaluate(
    route: Route,
    formula: str,
    operands: Sequence[Tensor | None],
    reduction: str,
    constants: Sequence[float] = (),
    mask: Tensor | None = None,
) -> Tensor:
    """The reduced float32 loss. A missing operand reads as zeros.

    The mask and the operands have the first one's shape. One with only its leading axes is repeated.
    """
    absent, unused = [None] * (SLOTS - len(operands)), [0.0] * (3 - len(constants))
    return forward(route, *operands, *absent, mask, formula, reduction, *constants, *unused)[0]


def _dense(tensors: Sequence[Any]) -> tuple[tuple[Any, ...], torch.memory_format]:
    """The tensors as flat memory in one order, and that order. Images that are all channels_last stay so."""
    first, order = tensors[0], torch.channels_last
    images = first.ndim == 4 and not first.is_contiguous()
    if not images or not all(t is None or (t.ndim == 4 and t.is_contiguous(memory_format=order)) for t in tensors):
        order = torch.contiguous_format
    return tuple(t if t is None else t.contiguous(memory_format=order) for t in tensors), order


@primitive(f"pointwise_loss({_OPERANDS}, {_OPTIONS}) -> (Tensor, Tensor?)")
def forward(
    kernels: Any,
    a: Tensor,
    b: Tensor | None,
    c: Tensor | None,
    d: Tensor | None,
    e: Tensor | None,
    mask: Tensor | None,
    formula: str,
    reduction: str,
    c0: float,
    c1: float,
    c2: float,
) -> tuple[Tensor, Tensor | None]:
    """The loss, and what a masked mean divided by."""
    (*operands, mask), order = _dense((a, b, c, d, e, mask))
    if reduction == "none":
        loss = torch.empty_like(operands[0], dtype=torch.float32, memory_format=order)
    else:
        loss = a.new_empty((), dtype=torch.float32)
    divisor = torch.empty_like(loss) if mask is not None and reduction == "mean" else None
    kernels.pointwise_loss_forward(
        operands, mask, loss, divisor, FORMULAS.index(formula), REDUCTIONS.index(reduction), c0, c1, c2
    )
    return loss, divisor


@primitive(
    f"pointwise_loss_backward(Tensor grad, Tensor? divisor, {_OPERANDS}, bool[] wanted, {_OPTIONS})"
    " -> (Tensor?, Tensor?, Tensor?, Tensor?, Tensor?)"
)
def backward(
    kernels: Any,
    grad: Tensor,
    divisor: Tensor | None,
    a: Tensor,
    b: Tensor | None,
    c: Tensor | None,
    d: Tensor | None,
    e: Tensor | None,
    mask: Tensor | None,
    wanted: Sequence[bool],
    formula: str,
    reduction: str,
    c0: float,
    c1: float,
    c2: float,
) -> tuple[Tensor | None, ...]:
    (*operands, mask), order = _dense((a, b, c, d, e, mask))
    # A sum's gradient is one number, expanded.
    uniform = grad.numel() > 0 and not any(grad.stride())
    grad = grad.as_strided((), ()) if uniform else grad.contiguous(memory_format=order)
    shape = a.shape
    results = tuple(_new_gradient(t, shape, order) if want else None for t, want in zip(operands, wanted, strict=True))
    kernels.pointwise_loss_backward(
        grad, divisor, operands, mask, results, FORMULAS.index(formula), REDUCTIONS.index(reduction), c0, c1, c2
    )
    return tuple(
        result if result is None or t.ndim == len(shape) else result.flatten(t.ndim).sum(-1).to(t.dtype)
        for t, result in zip(operands, results, strict=True)
    )


def _new_gradient(operand: Tensor, shape: torch.Size, order: torch.memory_format) -> Tensor:
    """Room for a gradient at each position. That of a repeated operand is float32, to be added up."""
    if operand.ndim == len(shape):
        return torch.empty_like(operand, memory_format=order)
    return operand.new_empty(shape, dtype=torch.float32)


def _save(ctx: Any, arguments: tuple[Any, ...], results: tuple[Tensor, Tensor | None]) -> tuple[Any, ...]:
    (*tensors, formula, reduction, c0, c1, c2), (_, divisor) = arguments, results
    ctx.options = formula, reduction, c0, c1, c2
    if divisor is not None:
        ctx.mark_non_differentiable(divisor)
    return divisor, *tensors


def _backward(ctx: Any, saved: tuple[Any, ...], grad: Tensor, _: None) -> tuple[Any, ...]:
    return backward(ctx.route, grad, *saved, ctx.needs_input_grad[:SLOTS], *ctx.options)


forward.differentiate(_save, _backward)
