"""Loops over the tokens in chunks: a chunk's logits, then their loss or gradient in place, then the products."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.linalg import vector_norm

from tilewright._kernels.cross_entropy import Formula
from tilewright._kernels.product import Epilogue, product
from tilewright._runtime.layout import ceil_div
from tilewright._runtime.primitive import NO_KERNELS

_ALWAYS_ONE_CHUNK = 64 << 20  # bytes of logits
_ROOM = 32  # a gradient this many times the scaled 1024 still fits float16
_LARGEST_LOG_CLASSES = 22.0


class Head(NamedTuple):
    """The inputs of the linear layer, and the dtype of its products."""

    input: Tensor
    weight: Tensor
    bias: Tensor | None
    dtype: torch.dtype
    chunk_size: int  # 0 for our own choice

    @property
    def tensors(self) -> tuple[Tensor, Tensor, Tensor | None]:
        """Those that can have a gradient, in the order of every `wanted` and of `sweep`'s result."""
        return self.input, self.weight, self.bias

    @property
    def tokens(self) -> int:
        return math.prod(self.input.shape[:-1])


def wanted_gradients(ctx: Any) -> list[bool]:
    """For an autograd node whose first inputs are `Head.tensors`."""
    want_dinput, want_dweight, want_dbias, *_ = ctx.needs_input_grad
    return [want_dinput, want_dweight, want_dbias]


def default_chunk_size(head: Head) -> int:
    """Each chunk adds to the whole float32 weight gradient, so small chunks are slow. At twice the hidden size, a
    chunk's 16-bit logits take as much memory as that gradient does."""
    classes, hidden = head.weight.shape
    most = min(max(2 * hidden, 2048), 4096) if head.input.device.type != "cpu" else 1024
    if head.tokens * classes * head.dtype.itemsize <= _ALWAYS_ONE_CHUNK:
        return head.tokens
    even = ceil_div(head.tokens, max(2, ceil_div(head.tokens, most)))
    return ceil_div(even, 128) * 128 if even > 128 else even


def sweep(
    op: str, kernels: Any, head: Head, wanted: Sequence[int], visit: Callable[[Tensor, slice], None]
) -> tuple[Tensor | None, ...]:
    """Call `visit(logits, tokens)` on each chunk. If any gradient is `wanted`, it must leave the logits' gradient
    there, and the result is the float32 gradients of the input, the weight and the bias."""
    dinput, dweight, dbias = sums = tuple(
        tensor.new_empty(tensor.shape, dtype=torch.float32) if want and tensor is not None else None
        for tensor, want in zip(head.tensors, wanted, strict=True)
    )
    if kernels is NO_KERNELS:
        return sums
    tokens, (classes, hidden) = head.tokens, head.weight.shape
    if not tokens:
        return tuple(total if total is None else total.zero_() for total in sums)

    rows, weight = head.input.reshape(tokens, hidden).to(head.dtype), head.weight.to(head.dtype)
    bias = head.bias if head.bias is None else head.bias.to(head.dtype)
    step = min(head.chunk_size or default_chunk_size(head), tokens)
    # Padded rows keep the products and the row kernels on their aligned paths for any vocabulary.
    scratch = rows.new_empty((step, ceil_div(classes, 64) * 64))[:, :classes]
    for first in range(0, tokens, step):
        chunk = slice(first, first + step)
        logits = scratch[: tokens - first]
        product(op, rows[chunk], weight.T, logits, Epilogue(bias=bias))
        visit(logits, chunk)
        if dinput is not None:
            product(op, logits, weight, dinput.view(tokens, hidden)[chunk])
        if dweight is not None:
            product(op, logits.T, rows[chunk], dweight, Epilogue(accumulate=first > 0))
        if dbias is not None:
            product(op, rows.new_ones((1, logits.shape[0])), logits, dbias[None], Epilogue(accumulate=first > 0))
    return sums


def float16_grad_scale(head: Head, formula: Formula, incoming: Tensor | None, mass: Tensor | None) -> Tensor | None:
    """A factor that lifts the logits' gradient clear of float16's subnormals, where a softmax over a large vocabulary
    lies, and cannot make it overflow. `mass` is what `target_mass` gives."""
    if head.dtype != torch.float16:
        return None
    bound = head.input.new_ones((), dtype=torch.float32) if mass is None else mass
    if formula.z_loss:
        bound = bound + 2 * formula.z_loss * _largest_log_sum_exp(head, formula) / _ROOM
    if incoming is not None and incoming.numel():
        bound = bound * incoming.abs().max()
    return 1024.0 / bound.clamp_min(1e-30)


def target_mass(dtype: torch.dtype, probabilities: Tensor | None, weight: Tensor | None) -> Tensor | None:
    """For float16 products, a bound of at least 1 on the weight that any token's target puts on all the classes."""
    if dtype != torch.float16:
        return None
    mass = None if weight is None else weight.abs().max().float().clamp_min(1.0)
    if probabilities is not None and probabilities.numel():
        total = vector_norm(probabilities, 1, -1, dtype=torch.float32).max().clamp_min(1.0)
        mass = total if mass is None else mass * total
    return mass


def _largest_log_sum_exp(head: Head, formula: Formula) -> Tensor | float:
    """A bound, by Cauchy and Schwarz."""
    if not head.tokens:
        return 0.0
    input_norm, weight_norm = (vector_norm(x, dim=-1, dtype=torch.float32).max() for x in (head.input, head.weight))
    logit = input_norm * weight_norm if head.bias is None else input_norm * weight_norm + head.bias.abs().max()
    largest = formula.softcap or torch.finfo(torch.float16).max
    return logit.nan_to_num(largest).clamp_max(largest) + _LARGEST_LOG_CLASSES
