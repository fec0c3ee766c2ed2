"""NT-Xent: one product for all the cosines, one pass over them each way, and one product for the gradient."""

from typing import Any

import torch
from torch import Tensor

from tilewright._kernels.product import product
from tilewright._ops.losses import arguments
from tilewright._ops.losses.nt_xent import reference
from tilewright._ops.losses.pointwise import vlb_loss
from tilewright._ops.rms_norm import rms_norm
from tilewright._runtime import checks
from tilewright._runtime.primitive import primitive
from tilewright._runtime.registry import Op

NT_XENT = Op("nt_xent_loss", __name__, reference.nt_xent_loss, vendor_part="products")

_LEAST_SQUARE = 1e-24  # of a row's length, as in F.normalize


@NT_XENT.public
def nt_xent_loss(embeddings: Tensor, labels: Tensor, temperature: float = 0.5, reduction: str = "mean") -> Tensor:
    """For each row, minus the mean log-probability of the other rows with its label; 0 if there are none.

    embeddings: (N, D). labels: (N,) integers. Probabilities are a softmax of cosines / temperature over the other rows.
    """
    op = NT_XENT.name
    checks.floating(op, "embeddings", embeddings)
    if embeddings.ndim != 2:
        raise ValueError(f"{op}: embeddings must have shape (N, D); got {tuple(embeddings.shape)}")
    checks.indices(op, "labels", labels, embeddings)
    checks.shape(op, "labels", labels, embeddings.shape[:1])
    temperature = checks.positive(op, "temperature", temperature)
    arguments.reduction(op, reduction)
    route = NT_XENT.choose(embeddings, labels)
    if route.fallback:
        return route.fallback(embeddings, labels, temperature, reduction)

    # float16 would underflow in the backward, and a CPU's bfloat16 product may round its result.
    x = embeddings if route.backend == "triton" and embeddings.dtype == torch.bfloat16 else embeddings.float()
    losses = forward(route, rms_norm(x, eps=_LEAST_SQUARE), x.detach(), labels, 1 / temperature)[0]
    return losses if reduction == "none" else vlb_loss(losses, reduction)


def _flops(normed: Tensor) -> int:
    return 2 * normed.shape[0] * normed.numel()


@primitive(
    "nt_xent_loss(Tensor normed, Tensor x, Tensor labels, float scale) -> (Tensor, Tensor, Tensor, Tensor)",
    flops=lambda normed, *_: _flops(normed),
)
def forward(kernels: Any, normed: Tensor, x: Tensor, labels: Tensor, scale: float) -> tuple[Tensor, ...]:
    """The losses as a function of `normed`, though taken from `x`: a low temperature would magnify its rounding.

    The backward also gets the rows' products, their inverse lengths, and for each row the largest logit, the inverse
    of the softmax's sum and the inverse of the number of positives: other rows with its label.
    """
    rows = x.shape[0]
    gram = x.new_empty((rows, rows), dtype=torch.float32)
    product(NT_XENT.name, x, x.T, gram)
    inverse_lengths = gram.diagonal().clamp(min=_LEAST_SQUARE).rsqrt_()
    losses, summary = gram.new_empty(rows), gram.new_empty((3, rows))
    kernels.nt_xent_forward(gram, inverse_lengths, labels.long().contiguous(), losses, summary, scale)
    return losses, gram, inverse_lengths, summary


@primitive(
    "nt_xent_loss_backward(Tensor grad, Tensor normed, Tensor labels, Tensor gram, Tensor inverse_lengths,"
    " Tensor summary, float scale) -> Tensor",
    flops=lambda grad, normed, *_: 2 * _flops(normed),  # PyTorch takes a product for each side
)
def backward(
    kernels: Any,
    grad: Tensor,
    normed: Tensor,
    labels: Tensor,
    gram: Tensor,
    inverse_lengths: Tensor,
    summary: Tensor,
    scale: float,
) -> Tensor:
    """Each cosine serves two rows. Both derivatives are added first, so that one product gives the gradient."""
    dgram, dnormed = normed.new_empty(gram.shape), normed.new_empty(normed.shape)
    factor = scale / max(normed.shape[1], 1)  # a normed row's length is √D
    inputs = grad.contiguous(), gram, inverse_lengths, labels.long().contiguous(), summary
    kernels.nt_xent_backward(*inputs, dgram, scale, factor)
    product(NT_XENT.name, dgram, normed, dnormed)
    return dnormed


def _save(ctx: Any, inputs: tuple[Any, ...], results: tuple[Tensor, ...]) -> tuple[Any, ...]:
    normed, _, labels, ctx.scale = inputs
    _, gram, inverse_lengths, summary = results
    ctx.mark_non_differentiable(gram, inverse_lengths, summary)
    return normed, labels, gram, inverse_lengths, summary


def _backward(ctx: Any, saved: tuple[Any, ...], grad: Tensor, *_: None) -> tuple[Any, ...]:
    return (backward(ctx.route, grad, *saved, ctx.scale),)


forward.differentiate(_save, _backward)
