"""The two ways through a linear loss.

A mean or a sum has one incoming gradient, a scalar, so the forward computes the gradients up to that factor while it
has the logits: three products in all. Per-token results have to compute the logits again in the backward: four.
"""

from typing import Any

import torch
from torch import Tensor

from tilewright._kernels import cross_entropy as rows
from tilewright._kernels.cross_entropy import FORMULA_SCHEMA, STATISTICS, Formula, new_rows
from tilewright._ops.linear_cross_entropy.chunks import Head, float16_boost, sweep, target_mass
from tilewright._runtime.primitive import primitive

_INPUTS = "Tensor input, Tensor linear_weight, Tensor? bias, Tensor target, Tensor? weight"
_PRODUCTS = "ScalarType dtype, int chunk_size"


def _part(chunk: slice, *tensors: Tensor | None) -> list[Tensor | None]:
    return [tensor if tensor is None else tensor[chunk] for tensor in tensors]


def _flops(arguments: tuple[Any, ...], for_logits: int) -> int:
    """Of that many products for the logits, and one for each of the input's and the weight's gradients if wanted."""
    input, linear_weight, *rest = arguments
    wanted = next((value for value in rest if isinstance(value, list)), [])
    return 2 * input.numel() * linear_weight.shape[0] * (for_logits + sum(wanted[:2]))


@primitive(
    f"linear_cross_entropy({_INPUTS}, {_PRODUCTS}, bool mean, int[] wanted, {FORMULA_SCHEMA})"
    " -> (Tensor, Tensor, Tensor?, Tensor?, Tensor?)",
    flops=lambda *arguments: _flops(arguments, 1),
)
def reduced(kernels: Any, *arguments: Any) -> tuple[Any, ...]:
    """The loss, a factor, and float32 sums that become the gradients when multiplied by it."""
    input, linear_weight, bias, target, weight, dtype, chunk_size, mean, wanted, *formula = arguments
    head, classes = Head(input, linear_weight, bias, dtype, chunk_size), linear_weight.shape[0]
    *targets, weight = rows.kernel_inputs("linear_cross_entropy", kernels, target, weight, classes, formula[0])
    losses, statistics = new_rows(input, head.tokens), new_rows(input, head.tokens, STATISTICS)
    boost = (
        float16_boost(head, Formula(*formula), None, target_mass(dtype, targets[1], weight)) if any(wanted) else None
    )

    def visit(logits: Tensor, chunk: slice) -> None:
        results = (*_part(chunk, statistics, losses), None, boost, logits if any(wanted) else None)
        kernels.cross_entropy_forward(logits, *_part(chunk, *targets), weight, *results, *formula)

    sums = sweep("linear_cross_entropy", kernels, head, wanted, visit)
    loss, factor = rows.reduce(kernels, losses, statistics, mean)
    return loss, factor if boost is None else factor / boost, *sums


@primitive(
    f"linear_token_losses({_INPUTS}, {_PRODUCTS}, str op, bool want_entropy, {FORMULA_SCHEMA})"
    " -> (Tensor, Tensor?, Tensor)",
    flops=lambda *arguments: _flops(arguments, 1),
)
def per_token(kernels: Any, *arguments: Any) -> tuple[Tensor, Tensor | None, Tensor]:
    """Each token's loss, entropy and statistics."""
    input, linear_weight, bias, target, weight, dtype, chunk_size, op, want_entropy, *formula = arguments
    head = Head(input, linear_weight, bias, dtype, chunk_size)
    *targets, weight = rows.kernel_inputs(op, kernels, target, weight, linear_weight.shape[0], formula[0])
    losses, statistics = new_rows(input, *input.shape[:-1]), new_rows(input, head.tokens, STATISTICS)
    entropy = torch.empty_like(losses) if want_entropy else None

    def visit(logits: Tensor, chunk: slice) -> None:
        results = _part(chunk, statistics, losses.view(-1), entropy if entropy is None else entropy.view(-1))
        kernels.cross_entropy_forward(logits, *_part(chunk, *targets), weight, *results, None, None, *formula)

    sweep(op, kernels, head, [False] * 3, visit)
    return losses, entropy, statistics


@primitive(
    f"linear_token_losses_backward(Tensor dlosses, Tensor? dentropy, {_INPUTS}, Tensor? entropy, Tensor statistics,"
    f" {_PRODUCTS}, str op, bool[] wanted, {FORMULA_SCHEMA}) -> (Tensor?, Tensor?, Tensor?)",
    flops=lambda dlosses, dentropy, *arguments: _flops(arguments, 0),  # PyTorch would have kept the logits
)
def per_token_backward(kernels: Any, dlosses: Tensor, dentropy: Tensor | None, *arguments: Any) -> tuple[Any, ...]:
    input, linear_weight, bias, target, weight, entropy, statistics, dtype, chunk_size, op, wanted, *formula = arguments
    head, classes = Head(input, linear_weight, bias, dtype, chunk_size), linear_weight.shape[0]
    *targets, weight = rows.kernel_inputs(op, kernels, target, weight, classes, formula[0])
    grads = [dlosses.reshape(-1), None, None]
    if dentropy is not None:
        grads[1:] = entropy.reshape(-1), dentropy.reshape(-1).contiguous()
    boost = None
    if dtype == torch.float16:
        steepest = (dlosses.abs() if dentropy is None else dlosses.abs() + dentropy.abs()) * formula[-1]
        boost = float16_boost(head, Formula(*formula), steepest, target_mass(dtype, targets[1], weight))

    def visit(logits: Tensor, chunk: slice) -> None:
        known = _part(chunk, statistics, *grads)
        kernels.cross_entropy_backward(logits, *_part(chunk, *targets), weight, *known, boost, logits, None, *formula)

    sums = sweep(op, kernels, head, wanted, visit)
    factor = dlosses.new_ones(()) if boost is None else 1 / boost
    return tuple(
        total if total is None else _scale(kernels, total, factor, like.dtype)
        for total, like in zip(sums, (input, linear_weight, bias), strict=True)
    )


def _scale(kernels: Any, sums: Tensor, factor: Tensor, dtype: torch.dtype) -> Tensor:
    result = torch.empty_like(sums, dtype=dtype)
    kernels.scale_and_round(sums, factor, result)
    return result


_scaled = primitive("scale_and_round(Tensor sums, Tensor factor, ScalarType dtype) -> Tensor")(_scale)


def _save_reduced(ctx: Any, arguments: tuple[Any, ...], results: tuple[Any, ...]) -> tuple[Any, ...]:
    ctx.mark_non_differentiable(*(result for result in results[1:] if result is not None))
    return *arguments[:3], *results[1:]


def _backward_reduced(ctx: Any, saved: tuple[Any, ...], dloss: Tensor, *unused: Any) -> tuple[Any, ...]:
    # Applied in float32, after the products: 1/N would flush a float16 gradient to zero, and a loss scale overflow it.
    inputs, factor, sums = saved[:3], saved[3] * dloss, saved[4:]
    return tuple(
        total if total is None else _scaled(ctx.route, total, factor, like.dtype)
        for total, like in zip(sums, inputs, strict=True)
    )


def _save_per_token(ctx: Any, arguments: tuple[Any, ...], results: tuple[Any, ...]) -> tuple[Any, ...]:
    ctx.options, ctx.formula = arguments[5:8], arguments[9:]
    ctx.mark_non_differentiable(results[2])
    return *arguments[:5], *results[1:]


def _backward_per_token(ctx: Any, saved: tuple[Any, ...], dlosses: Any, dentropy: Any, _: Any) -> tuple[Any, ...]:
    dlosses = torch.zeros_like(dentropy) if dlosses is None else dlosses
    wanted = list(ctx.needs_input_grad[:3])
    return per_token_backward(ctx.route, dlosses, dentropy, *saved, *ctx.options, wanted, *ctx.formula)


reduced.differentiate(_save_reduced, _backward_reduced)
per_token.differentiate(_save_per_token, _backward_per_token)
