"""The two ways through a linear loss.

A mean or a sum has one incoming gradient, a scalar, so the forward computes the gradients up to that factor while it
has the logits: three products in all. Per-token results have to compute the logits again in the backward: four.
"""

from typing import Any

import torch
from torch import Tensor

from tilewright._kernels.cross_entropy import (
    FORMULA_SCHEMA,
    Formula,
    kernel_targets,
    new_losses,
    new_statistics,
    reduce_losses,
    take_rows,
    write_gradients,
    write_losses,
)
from tilewright._ops.linear_cross_entropy.chunks import Head, float16_grad_scale, sweep, target_mass, wanted_gradients
from tilewright._runtime.primitive import primitive

_INPUTS = "Tensor input, Tensor linear_weight, Tensor? bias, Tensor target, Tensor? weight"
_PRODUCTS = "ScalarType dtype, int chunk_size"
_NO_GRADIENTS = (False, False, False)


def _flops(arguments: tuple[Any, ...], for_logits: int) -> int:
    """Of that many products for the logits, and one for each of the input's and the weight's gradients if wanted."""
    input, linear_weight, *rest = arguments
    want_dinput, want_dweight, _ = next((value for value in rest if isinstance(value, list)), _NO_GRADIENTS)
    return 2 * input.numel() * linear_weight.shape[0] * (for_logits + want_dinput + want_dweight)


@primitive(
    f"linear_cross_entropy({_INPUTS}, {_PRODUCTS}, bool mean, int[] wanted, {FORMULA_SCHEMA})"
    " -> (Tensor, Tensor, Tensor?, Tensor?, Tensor?)",
    flops=lambda *arguments: _flops(arguments, 1),
)
def reduced(
    kernels: Any,
    input: Tensor,
    linear_weight: Tensor,
    bias: Tensor | None,
    target: Tensor,
    weight: Tensor | None,
    dtype: torch.dtype,
    chunk_size: int,
    mean: bool,
    wanted: list[int],
    *constants: Any,
) -> tuple[Any, ...]:
    """The loss, a factor, and float32 sums that become the gradients when multiplied by it."""
    op = "linear_cross_entropy"
    head, formula = Head(input, linear_weight, bias, dtype, chunk_size), Formula(*constants)
    targets = kernel_targets(op, kernels, target, weight, linear_weight.shape[0], formula.ignore_index)
    losses, statistics = new_losses(input, head.tokens), new_statistics(input, head.tokens)
    grad_scale = None
    if any(wanted):
        grad_scale = float16_grad_scale(head, formula, None, target_mass(dtype, targets.probabilities, targets.weight))

    def visit(logits: Tensor, chunk: slice) -> None:
        results, dlogits = (statistics[chunk], losses[chunk]), logits if any(wanted) else None
        write_losses(kernels, logits, targets.of_rows(chunk), formula, *results, factor=grad_scale, dlogits=dlogits)

    sums = sweep(op, kernels, head, wanted, visit)
    loss, factor = reduce_losses(kernels, losses, statistics, mean)
    return loss, factor if grad_scale is None else factor / grad_scale, *sums


@primitive(
    f"linear_token_losses({_INPUTS}, {_PRODUCTS}, str op, bool want_entropy, {FORMULA_SCHEMA})"
    " -> (Tensor, Tensor?, Tensor)",
    flops=lambda *arguments: _flops(arguments, 1),
)
def per_token(
    kernels: Any,
    input: Tensor,
    linear_weight: Tensor,
    bias: Tensor | None,
    target: Tensor,
    weight: Tensor | None,
    dtype: torch.dtype,
    chunk_size: int,
    op: str,
    want_entropy: bool,
    *constants: Any,
) -> tuple[Tensor, Tensor | None, Tensor]:
    """Each token's loss, entropy and statistics."""
    head, formula = Head(input, linear_weight, bias, dtype, chunk_size), Formula(*constants)
    targets = kernel_targets(op, kernels, target, weight, linear_weight.shape[0], formula.ignore_index)
    losses, statistics = new_losses(input, *input.shape[:-1]), new_statistics(input, head.tokens)
    entropy = torch.empty_like(losses) if want_entropy else None

    def visit(logits: Tensor, chunk: slice) -> None:
        results = (statistics[chunk], losses.view(-1)[chunk])
        chunk_entropy = entropy if entropy is None else entropy.view(-1)[chunk]
        write_losses(kernels, logits, targets.of_rows(chunk), formula, *results, entropy=chunk_entropy)

    sweep(op, kernels, head, _NO_GRADIENTS, visit)
    return losses, entropy, statistics


@primitive(
    f"linear_token_losses_backward(Tensor dlosses, Tensor? dentropy, {_INPUTS}, Tensor? entropy, Tensor statistics,"
    f" {_PRODUCTS}, str op, bool[] wanted, {FORMULA_SCHEMA}) -> (Tensor?, Tensor?, Tensor?)",
    flops=lambda dlosses, dentropy, *arguments: _flops(arguments, 0),  # PyTorch would have kept the logits
)
def per_token_backward(
    kernels: Any,
    dlosses: Tensor,
    dentropy: Tensor | None,
    input: Tensor,
    linear_weight: Tensor,
    bias: Tensor | None,
    target: Tensor,
    weight: Tensor | None,
    entropy: Tensor | None,
    statistics: Tensor,
    dtype: torch.dtype,
    chunk_size: int,
    op: str,
    wanted: list[bool],
    *constants: Any,
) -> tuple[Any, ...]:
    head, formula = Head(input, linear_weight, bias, dtype, chunk_size), Formula(*constants)
    targets = kernel_targets(op, kernels, target, weight, linear_weight.shape[0], formula.ignore_index)
    dlosses = dlosses.reshape(-1)
    if entropy is None or dentropy is None:
        entropy = dentropy = None
    else:
        entropy, dentropy = entropy.reshape(-1), dentropy.reshape(-1).contiguous()
    grad_scale = None
    if dtype == torch.float16:
        steepest = (dlosses.abs() if dentropy is None else dlosses.abs() + dentropy.abs()) * formula.logit_scale
        mass = target_mass(dtype, targets.probabilities, targets.weight)
        grad_scale = float16_grad_scale(head, formula, steepest, mass)

    def visit(logits: Tensor, chunk: slice) -> None:
        write_gradients(
            kernels,
            logits,
            targets.of_rows(chunk),
            formula,
            statistics[chunk],
            dlosses[chunk],
            entropy=take_rows(entropy, chunk),
            dentropy=take_rows(dentropy, chunk),
            factor=grad_scale,
            dlogits=logits,
        )

    sums = sweep(op, kernels, head, wanted, visit)
    factor = dlosses.new_ones(()) if grad_scale is None else 1 / grad_scale
    return tuple(
        None if total is None or like is None else _scale(kernels, total, factor, like.dtype)
        for total, like in zip(sums, head.tensors, strict=True)
    )


def _scale(kernels: Any, sums: Tensor, factor: Tensor, dtype: torch.dtype) -> Tensor:
    result = torch.empty_like(sums, dtype=dtype)
    kernels.scale_and_round(sums, factor, result)
    return result


_scaled = primitive("scale_and_round(Tensor sums, Tensor factor, ScalarType dtype) -> Tensor")(_scale)


def _save_reduced(ctx: Any, arguments: tuple[Any, ...], results: tuple[Any, ...]) -> tuple[Any, ...]:
    input, linear_weight, bias, *_ = arguments
    _loss, factor, *sums = results
    ctx.mark_non_differentiable(factor, *(total for total in sums if total is not None))
    return input, linear_weight, bias, factor, *sums


def _backward_reduced(ctx: Any, saved: tuple[Any, ...], dloss: Tensor, *unused: Any) -> tuple[Any, ...]:
    input, linear_weight, bias, factor, *sums = saved
    # Applied in float32, after the products: 1/N would flush a float16 gradient to zero, and a loss scale overflow it.
    factor = factor * dloss
    return tuple(
        total if total is None else _scaled(ctx.route, total, factor, like.dtype)
        for total, like in zip(sums, (input, linear_weight, bias), strict=True)
    )


def _save_per_token(ctx: Any, arguments: tuple[Any, ...], results: tuple[Any, ...]) -> tuple[Any, ...]:
    input, linear_weight, bias, target, weight, dtype, chunk_size, op, _want_entropy, *ctx.formula = arguments
    _losses, entropy, statistics = results
    ctx.options = dtype, chunk_size, op
    ctx.mark_non_differentiable(statistics)
    return input, linear_weight, bias, target, weight, entropy, statistics


def _backward_per_token(ctx: Any, saved: tuple[Any, ...], dlosses: Any, dentropy: Any, _: Any) -> tuple[Any, ...]:
    dlosses = torch.zeros_like(dentropy) if dlosses is None else dlosses
    wanted = wanted_gradients(ctx)
    return per_token_backward(ctx.route, dlosses, dentropy, *saved, *ctx.options, wanted, *ctx.formula)


reduced.differentiate(_save_reduced, _backward_reduced)
per_token.differentiate(_save_per_token, _backward_per_token)
