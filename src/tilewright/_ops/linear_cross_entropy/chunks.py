"""Loops over the tokens in chunks: a chunk's logits, then their loss or gradient in place, then the products."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.linalg import vector_norm

from tilewright._kernels.cross_entropy import Formula
from tilewright._kernels.product import ACCUMULATE, STORE, Epilogue, product
from tilewright._runtime import checks
from tilewright._runtime.layout import ceil_div
from tilewright._runtime.primitive import NO_KERNELS

_ALWAYS_ONE_CHUNK = 64 << 20  # bytes of logits
_FILLS_A_GPU = 2048  # tokens
_ROOM = 32  # a gradient this many times the scaled 1024 still fits float16
_LARGEST_LOG_CLASSES = 22.0


class Head(NamedTuple):
    """The inputs of the linear layer, and the dtype of its products. An adapter adds `low @ up.T` to the logits."""

    input: Tensor
    weight: Tensor
    bias: Tensor | None
    dtype: torch.dtype
    chunk_size: int  # 0 for our own choice
    low: Tensor | None = None  # (tokens, rank)
    up: Tensor | None = None  # (classes, rank)

    @property
    def tensors(self) -> tuple[Tensor | None, ...]:
        """Those that can have a gradient, in the order of every `wanted` and of `sweep`'s result."""
        return self.input, self.weight, self.bias, self.low, self.up

    @property
    def tokens(self) -> int:
        return math.prod(self.input.shape[:-1])


def check_head(op: str, input: Tensor, weight: Tensor, bias: Tensor | None) -> None:
    checks.floating(op, "input", input, None, 1)
    checks.floating(op, "linear_weight", weight, input)
    if weight.ndim != 2 or weight.shape[1] != input.shape[-1] or weight.shape[0] == 0:
        expected = f"(at least one class, {input.shape[-1]})"
        raise ValueError(f"{op}: linear_weight must have shape {expected}; got {tuple(weight.shape)}")
    if bias is not None:
        checks.shaped(op, "linear_bias", bias, input, (weight.shape[0],))


def check_chunk_size(op: str, chunk_size: int | None) -> int:
    return 0 if chunk_size is None else checks.integer(op, "chunk_size", chunk_size, 1)


def check_cooled(op: str, name: str, value: Any, cooling: float) -> float:
    """A positive number over the temperature, which is how the kernels take it."""
    return checks.positive(op, f"{name} / temperature", checks.positive(op, name, value) * cooling)


def wanted_gradients(ctx: Any) -> list[bool]:
    """For an autograd node whose first inputs are a head's input, weight and bias."""
    want_dinput, want_dweight, want_dbias, *_ = ctx.needs_input_grad
    return [want_dinput, want_dweight, want_dbias]


def default_chunk_size(head: Head, accumulates: bool = True) -> int:
    """Where each chunk adds to the whole float32 weight gradient, small chunks are slow. At twice the hidden size, a
    chunk's 16-bit logits take as much memory as that gradient does."""
    classes, hidden = head.weight.shape
    if not (accumulates or head.input.is_cpu):
        return _FILLS_A_GPU
    most = 1024 if head.input.is_cpu else min(max(2 * hidden, _FILLS_A_GPU), 4096)
    if head.tokens * classes * head.dtype.itemsize <= _ALWAYS_ONE_CHUNK:
        return head.tokens
    even = ceil_div(head.tokens, max(2, ceil_div(head.tokens, most)))
    return ceil_div(even, 128) * 128 if even > 128 else even


class Logits:
    """A head's operands in the dtype of its products, and room for the logits of `step` tokens."""

    def __init__(self, op: str, head: Head, step: int) -> None:
        self.op, self._step = op, step
        self.rows = head.input.reshape(head.tokens, head.weight.shape[1]).to(head.dtype)
        self.weight = head.weight.to(head.dtype)
        self.bias, self.low, self.up = (x if x is None else x.to(head.dtype) for x in (head.bias, head.low, head.up))
        self._scratch: Tensor | None = None

    def room(self, chunk: slice) -> Tensor:
        """The same memory for every chunk."""
        if self._scratch is None:
            classes = self.weight.shape[0]
            # Padded rows keep the products and the row kernels on their aligned paths for any vocabulary.
            pitch = ceil_div(classes, 64) * 64
            if self.rows.is_cpu:  # an odd number of cache lines, or a column would fall in a few of the cache's sets
                pitch += 64 // self.rows.itemsize
            self._scratch = self.rows.new_empty((self._step, pitch))[:, :classes]
        return self._scratch[: self.rows.shape[0] - chunk.start]

    def of(self, chunk: slice) -> Tensor:
        logits = self.room(chunk)
        product(self.op, self.rows[chunk], self.weight.T, logits, Epilogue(bias=self.bias))
        if self.low is not None and self.up is not None:
            product(self.op, self.low[chunk], self.up.T, logits, ACCUMULATE)
        return logits


def sweep(
    op: str,
    kernels: Any,
    head: Head,
    wanted: Sequence[int],
    visit: Callable[[Tensor, slice], None],
    trained: bool = False,
    fused: Callable[[Logits, slice], Tensor | None] | None = None,
) -> tuple[Tensor | None, ...]:
    """Call `visit(logits, tokens)` on each chunk. If any gradient is `wanted`, it must leave the logits' gradient
    there. The result is the float32 gradients of as many of `head.tensors` as `wanted` has entries.

    A `trained` head takes the chunks that its gradient would, so that its loss has the same bits without one.
    `fused`, for a plain head, stands in for the first product and `visit`. It leaves the gradient in the chunk's
    `room`, and may return a factor that each row of it still lacks.
    """
    sums = tuple(
        tensor.new_empty(tensor.shape, dtype=torch.float32) if want and tensor is not None else None
        for tensor, want in zip(head.tensors, wanted, strict=False)
    )
    if kernels is NO_KERNELS:
        return sums
    if not (tokens := head.tokens):
        return tuple(total if total is None else total.zero_() for total in sums)

    dinput, dweight, dbias, dlow, dup, *_ = *sums, None, None
    step = min(head.chunk_size or default_chunk_size(head, trained or dweight is not None), tokens)
    source = Logits(op, head, step)
    for first in range(0, tokens, step):
        chunk, adding = slice(first, first + step), ACCUMULATE if first else STORE
        factors = None
        if fused is None:
            visit(source.of(chunk), chunk)
        else:
            factors = fused(source, chunk)
        if not any(wanted):
            continue
        logits, rows = source.room(chunk), source.rows[chunk]
        if dinput is not None:
            product(op, logits, source.weight, drows := dinput.view(source.rows.shape)[chunk])
            if factors is not None:
                drows.mul_(factors[:, None])
        if dweight is not None:
            product(op, logits.T, rows if factors is None else scaled_rows(rows, factors), dweight, adding)
        if dbias is not None:
            product(op, logits.new_ones((1, logits.shape[0])), logits, dbias[None], adding)
        if dlow is not None and source.up is not None:
            product(op, logits, source.up, dlow[chunk])
        if dup is not None and source.low is not None:
            product(op, logits.T, source.low[chunk], dup, adding)
    return sums


def scaled_rows(rows: Tensor, factors: Tensor) -> Tensor:
    """Rounded once, to their own dtype."""
    return torch.mul(rows.detach(), factors[:, None], out=torch.empty_like(rows))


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
