"""The two ways through a linear loss.

A mean or a sum has one incoming gradient, a scalar, so the forward computes the gradients up to that factor while it
has the logits: three products in all. Per-token results have to compute the logits again in the backward: four.
Under a frozen head a token's gradient is its own factor times a row that the forward can find, so both take two.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import increment_version

from tilewright._kernels.cross_entropy import (
    FORMULA_SCHEMA,
    Formula,
    Targets,
    kernel_targets,
    new_losses,
    new_metrics,
    new_statistics,
    reduce_losses,
    take_rows,
    write_gradients,
    write_losses,
)
from tilewright._ops.linear_cross_entropy import softmax_product
from tilewright._ops.linear_cross_entropy.chunks import Head, float16_grad_scale, sweep, target_mass, wanted_gradients
from tilewright._runtime.primitive import mark_constant, primitive, runs_directly
from tilewright._runtime.torch_internals import keeps_graph

_LAYER, _TARGETS = "Tensor input, Tensor linear_weight, Tensor? bias", "Tensor target, Tensor? weight"
_INPUTS = f"{_LAYER}, {_TARGETS}"
_PRODUCTS = "ScalarType dtype, int chunk_size"


class Reduced(NamedTuple):
    loss: Tensor
    losses: Tensor  # of each token; like all that follows, with no gradient
    entropy: Tensor | None
    metrics: Tensor | None
    factor: Tensor
    # Float32 sums that become the gradients when multiplied by `factor`.
    dinput: Tensor | None = None
    dweight: Tensor | None = None
    dbias: Tensor | None = None
    dlow: Tensor | None = None
    dup: Tensor | None = None


class PerToken(NamedTuple):
    losses: Tensor
    entropy: Tensor | None
    metrics: Tensor | None
    statistics: Tensor
    slopes: Tensor | None  # each loss's gradient in its own token's input, in float32, times `grad_scale`
    grad_scale: Tensor | None


def product_flops(input: Tensor, linear_weight: Tensor, products: int) -> int:
    return 2 * input.numel() * linear_weight.shape[0] * products


def _reduced_flops(input: Tensor, linear_weight: Tensor, bias: Any, low: Any, up: Any, *rest: Any) -> int:
    want_dinput, want_dweight, _, want_dlow, want_dup = next(value for value in rest if isinstance(value, list))
    of_adapter = 0 if low is None else product_flops(low, up, 1 + want_dlow + want_dup)
    return product_flops(input, linear_weight, 1 + want_dinput + want_dweight) + of_adapter


def _per_token_flops(input: Tensor, linear_weight: Tensor, *rest: Any) -> int:
    want_slopes = rest[-len(Formula._fields) - 1]
    return product_flops(input, linear_weight, 1 + want_slopes)


def _backward_flops(dlosses: Tensor, dentropy: Any, input: Tensor, linear_weight: Tensor, *rest: Any) -> int:
    """Without the logits, which PyTorch would have kept."""
    want_dinput, want_dweight, _ = next(value for value in rest if isinstance(value, list))
    return product_flops(input, linear_weight, want_dinput + want_dweight)


@primitive(
    f"linear_cross_entropy({_LAYER}, Tensor? low, Tensor? up, {_TARGETS}, {_PRODUCTS}, str op, bool mean,"
    f" bool want_metrics, int[] wanted, {FORMULA_SCHEMA})"
    " -> (Tensor, Tensor, Tensor?, Tensor?, Tensor, Tensor?, Tensor?, Tensor?, Tensor?, Tensor?)",
    flops=_reduced_flops,
)
def reduced(
    kernels: Any,
    input: Tensor,
    linear_weight: Tensor,
    bias: Tensor | None,
    low: Tensor | None,
    up: Tensor | None,
    target: Tensor,
    weight: Tensor | None,
    dtype: torch.dtype,
    chunk_size: int,
    op: str,
    mean: bool,
    want_metrics: bool,
    wanted: list[int],
    *constants: Any,
) -> tuple[Any, ...]:
    """The fields of `Reduced`."""
    head, formula = Head(input, linear_weight, bias, dtype, chunk_size, low, up), Formula(*constants)
    targets = kernel_targets(op, kernels, target, weight, linear_weight.shape[0], formula.ignore_index)
    losses, statistics = new_losses(input, head.tokens), new_statistics(input, head.tokens)
    entropy, metrics = (torch.empty_like(losses), new_metrics(input, head.tokens)) if want_metrics else (None, None)
    grad_scale = None
    if any(wanted):
        grad_scale = _unit_grad_scale(head, formula, targets)

    def visit(logits: Tensor, chunk: slice) -> None:
        write_losses(
            kernels,
            logits,
            targets.of_rows(chunk),
            formula,
            statistics[chunk],
            losses[chunk],
            entropy=take_rows(entropy, chunk),
            metrics=take_rows(metrics, chunk),
            factor=grad_scale,
            dlogits=logits if any(wanted) else None,
        )

    fused = None
    if softmax_product.serves(kernels, head, target, weight, formula):
        fused = softmax_product.Forward(targets.indices, formula, statistics, losses, entropy, metrics, any(wanted))
    sums = sweep(op, kernels, head, wanted, visit, linear_weight.requires_grad, fused)
    loss, factor = reduce_losses(kernels, losses, statistics, mean)
    return loss, losses, entropy, metrics, factor if grad_scale is None else factor / grad_scale, *sums


@primitive(
    f"linear_token_losses({_INPUTS}, {_PRODUCTS}, str op, bool want_entropy, bool want_metrics, bool want_slopes,"
    f" {FORMULA_SCHEMA}) -> (Tensor, Tensor?, Tensor?, Tensor, Tensor?, Tensor?)",
    flops=_per_token_flops,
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
    want_metrics: bool,
    want_slopes: bool,
    *constants: Any,
) -> tuple[Any, ...]:
    """The fields of `PerToken`."""
    head, formula = Head(input, linear_weight, bias, dtype, chunk_size), Formula(*constants)
    targets = kernel_targets(op, kernels, target, weight, linear_weight.shape[0], formula.ignore_index)
    losses, statistics = new_losses(input, *input.shape[:-1]), new_statistics(input, head.tokens)
    entropy = torch.empty_like(losses) if want_entropy or want_metrics else None
    metrics = new_metrics(input, head.tokens) if want_metrics else None
    ones = losses.new_ones(()).expand(head.tokens) if want_slopes else None
    grad_scale = _unit_grad_scale(head, formula, targets) if want_slopes else None

    def visit(logits: Tensor, chunk: slice) -> None:
        known = logits, targets.of_rows(chunk), formula, statistics[chunk]
        chunk_entropy = entropy if entropy is None else entropy.view(-1)[chunk]
        write_losses(kernels, *known, losses.view(-1)[chunk], entropy=chunk_entropy, metrics=take_rows(metrics, chunk))
        if ones is not None:  # in a pass of its own, so that the losses have the bits of a call with no gradient
            write_gradients(kernels, *known, ones[chunk], factor=grad_scale, dlogits=logits)

    fused = None
    if softmax_product.serves(kernels, head, target, weight, formula):
        results = statistics, losses.view(-1), entropy if entropy is None else entropy.view(-1), metrics
        fused = softmax_product.Forward(targets.indices, formula, *results, want_slopes)
    slopes, *_ = sweep(op, kernels, head, (want_slopes, False, False), visit, fused=fused)
    return losses, entropy, metrics, statistics, slopes, grad_scale


def _unit_grad_scale(head: Head, formula: Formula, targets: Targets) -> Tensor | None:
    """`float16_grad_scale` for incoming gradients of 1."""
    grad_scale = float16_grad_scale(head, formula, None, target_mass(head.dtype, targets.probabilities, targets.weight))
    return grad_scale if grad_scale is None or formula.logit_scale == 1 else grad_scale / formula.logit_scale


@primitive(
    f"linear_token_losses_backward(Tensor dlosses, Tensor? dentropy, {_INPUTS}, Tensor? entropy, Tensor statistics,"
    f" {_PRODUCTS}, str op, bool[] wanted, {FORMULA_SCHEMA}) -> (Tensor?, Tensor?, Tensor?)",
    flops=_backward_flops,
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

    fused = None
    if softmax_product.serves(kernels, head, target, weight, formula):
        fused = softmax_product.Backward(targets.indices, formula, statistics, dlosses, entropy, dentropy)
    return round_gradients(kernels, head, sweep(op, kernels, head, wanted, visit, fused=fused), grad_scale)


def round_gradients(kernels: Any, head: Head, sums: tuple[Any, ...], grad_scale: Tensor | None) -> tuple[Any, ...]:
    """The results of a `sweep` in their tensors' dtypes."""
    factor = head.input.new_ones((), dtype=torch.float32) if grad_scale is None else 1 / grad_scale
    return tuple(
        None if total is None or like is None else round_to(kernels, total, factor, like.dtype)
        for total, like in zip(sums, head.tensors, strict=False)
    )


def round_to(kernels: Any, sums: Tensor, factor: Tensor, dtype: torch.dtype) -> Tensor:
    result = torch.empty_like(sums, dtype=dtype)
    kernels.scale_and_round(sums, factor.contiguous(), result)
    return result


_scaled = primitive("scale_and_round(Tensor sums, Tensor factor, ScalarType dtype) -> Tensor")(round_to)


def _save_reduced(ctx: Any, arguments: tuple[Any, ...], results: tuple[Any, ...]) -> tuple[Any, ...]:
    _loss, losses, entropy, metrics, factor, *sums = results
    mark_constant(ctx, losses, entropy, metrics, factor, *sums)
    return factor, *sums, *arguments[: len(sums)]


def _gradient_of(ctx: Any, sums: Tensor, factor: Tensor, dtype: torch.dtype) -> Tensor:
    """In place where nothing can read the sums again: on a CPU, fresh pages cost more than the scaling does."""
    fits = sums.is_cpu and dtype == sums.dtype and runs_directly([sums, factor])
    if not fits or hasattr(ctx, "dispatched") or keeps_graph():
        return _scaled(ctx.route, sums, factor, dtype)
    increment_version(sums)  # a backward that is interrupted and run again must not scale them twice
    ctx.route.kernels.scale_and_round(sums, factor, sums)
    return sums


def scale_sums(ctx: Any, saved: tuple[Any, ...], dloss: Tensor, *unused: Any) -> tuple[Any, ...]:
    """The backward of a forward that saved a factor, a `sweep`'s sums, and the tensors that those belong to."""
    factor, *rest = saved
    sums, tensors = rest[: len(rest) // 2], rest[len(rest) // 2 :]
    # Applied in float32, after the products: 1/N would flush a float16 gradient to zero, and a loss scale overflow it.
    factor = factor * dloss
    return tuple(
        total if total is None else _gradient_of(ctx, total, factor, like.dtype)
        for total, like in zip(sums, tensors, strict=True)
    )


def _save_per_token(ctx: Any, arguments: tuple[Any, ...], results: tuple[Any, ...]) -> tuple[Any, ...]:
    input, linear_weight, bias, target, weight, dtype, chunk_size, op, _, _, _, *ctx.formula = arguments
    _losses, entropy, metrics, statistics, slopes, grad_scale = results
    ctx.options = dtype, chunk_size, op
    mark_constant(ctx, metrics, statistics, slopes, grad_scale)
    return slopes, grad_scale, input, linear_weight, bias, target, weight, entropy, statistics


def _backward_per_token(ctx: Any, saved: tuple[Any, ...], dlosses: Any, dentropy: Any, *unused: Any) -> tuple[Any, ...]:
    slopes, grad_scale, input, *rest = saved
    wanted = wanted_gradients(ctx)
    if slopes is not None and dentropy is None and wanted == [True, False, False]:
        return (_scaled(ctx.route, slopes, dlosses if grad_scale is None else dlosses / grad_scale, input.dtype),)
    dlosses = torch.zeros_like(dentropy) if dlosses is None else dlosses
    return per_token_backward(ctx.route, dlosses, dentropy, input, *rest, *ctx.options, wanted, *ctx.formula)


reduced.differentiate(_save_reduced, scale_sums)
per_token.differentiate(_save_per_token, _backward_per_token)
