"""A mean or a sum over so few tokens that the logits' gradient takes no more room than the weight's float32 one.

The forward then keeps the former, and the backward writes the weight's gradient once, scaled and in its own dtype.
"""

from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from tilewright._kernels.cross_entropy import (
    FORMULA_SCHEMA,
    Formula,
    kernel_targets,
    new_losses,
    new_metrics,
    new_statistics,
    reduce_losses,
)
from tilewright._kernels.product import product
from tilewright._ops.linear_cross_entropy import softmax_product
from tilewright._ops.linear_cross_entropy.chunks import Head, Logits, scaled_rows
from tilewright._ops.linear_cross_entropy.primitives import product_flops, round_to
from tilewright._runtime.layout import flat_rows
from tilewright._runtime.primitive import NO_KERNELS, mark_constant, primitive
from tilewright._runtime.registry import PLAIN_TYPES
from tilewright._runtime.torch_internals import jit_tracing


def suits(head: Head, target: Tensor, class_weight: Tensor | None, formula: Formula) -> bool:
    """Never in a traced call, which could not ask for its sizes. A dispatch mode alone changes nothing."""
    if head.chunk_size or not (torch.is_grad_enabled() and head.weight.requires_grad):
        return False
    if is_dynamo_compiling() or jit_tracing() or not {type(head.input), type(head.weight)} <= PLAIN_TYPES:
        return False
    return 0 < head.tokens <= 2 * head.weight.shape[1] and softmax_product.suits(head, target, class_weight, formula)


@primitive(
    "linear_cross_entropy_in_one_chunk(Tensor input, Tensor linear_weight, Tensor target, str op, bool mean,"
    f" bool want_metrics, {FORMULA_SCHEMA}) -> (Tensor, Tensor, Tensor?, Tensor?, Tensor, Tensor, Tensor)",
    flops=lambda input, linear_weight, *rest: product_flops(input, linear_weight, 1),
)
def reduced(
    kernels: Any,
    input: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    op: str,
    mean: bool,
    want_metrics: bool,
    *constants: Any,
) -> tuple[Any, ...]:
    """The first five fields of `Reduced`; then the logits' gradient, and the factor that each of its rows lacks."""
    head, formula = Head(input, linear_weight, None, torch.bfloat16, 0), Formula(*constants)
    indices = kernel_targets(op, kernels, target, None, linear_weight.shape[0], formula.ignore_index).indices
    losses, statistics = new_losses(input, head.tokens), new_statistics(input, head.tokens)
    entropy, metrics = (torch.empty_like(losses), new_metrics(input, head.tokens)) if want_metrics else (None, None)
    source, whole = Logits(op, head, head.tokens), slice(0, head.tokens)
    fused = softmax_product.Forward(indices, formula, statistics, losses, entropy, metrics, True)
    row_factors = torch.empty_like(losses) if kernels is NO_KERNELS else fused(source, whole)
    loss, factor = reduce_losses(kernels, losses, statistics, mean)
    return loss, losses, entropy, metrics, factor, source.room(whole), row_factors


@primitive(
    "linear_cross_entropy_in_one_chunk_backward(Tensor input, Tensor linear_weight, Tensor dlogits, Tensor row_factors,"
    " str op, bool want_dinput) -> (Tensor?, Tensor)",
    flops=lambda input, linear_weight, *rest: product_flops(input, linear_weight, 1 + rest[-1]),
)
def _gradients(
    kernels: Any, input: Tensor, linear_weight: Tensor, dlogits: Tensor, row_factors: Tensor, op: str, want_dinput: bool
) -> tuple[Tensor | None, Tensor]:
    rows, dinput = flat_rows(input).to(dlogits.dtype), None
    if want_dinput:
        product(op, dlogits, linear_weight.to(dlogits.dtype), sums := rows.new_empty(rows.shape, dtype=torch.float32))
        dinput = round_to(kernels, sums, row_factors, input.dtype).view(input.shape)
        del sums
    exact = dlogits.dtype if linear_weight.dtype is dlogits.dtype else torch.float32
    product(op, dlogits.T, scaled_rows(rows, row_factors), dweight := rows.new_empty(linear_weight.shape, dtype=exact))
    return dinput, dweight.to(linear_weight.dtype)


def _save(ctx: Any, arguments: tuple[Any, ...], results: tuple[Any, ...]) -> tuple[Any, ...]:
    mark_constant(ctx, *results[1:])
    return *arguments[:2], *results[-3:]


def _backward(ctx: Any, saved: tuple[Any, ...], dloss: Tensor, *unused: Any) -> tuple[Any, ...]:
    input, linear_weight, factor, dlogits, row_factors = saved
    # An ignored token adds 0 under any factor, such as that of a division by a count of 0.
    row_factors = torch.where(row_factors == 0, 0.0, row_factors * (factor * dloss))
    return _gradients(ctx.route, input, linear_weight, dlogits, row_factors, ctx.route.op.name, ctx.needs_input_grad[0])


reduced.differentiate(_save, _backward)
