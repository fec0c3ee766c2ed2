"""One token more for each sequence of a batch: a whole language model as one op, with no gradients.

A back end's `bind` plans it once. What that returns only runs kernels: one call on a CPU, and launches that a graph
can capture on a GPU.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from tilewright._C import lie_together
from tilewright._fused.block import Block
from tilewright._fused.decoding import reference
from tilewright._fused.decoding.dropout import count_unseeded
from tilewright._fused.decoding.fit import tensors_in, why_unfit, why_unfit_batch
from tilewright._fused.decoding.records import AnyCache, Decoder, Rows
from tilewright._runtime import boundary
from tilewright._runtime.primitive import runs_directly
from tilewright._runtime.registry import Route

DECODE_STEP = Block("decode_step", reference.decode_step, __name__)


def bind_step(decoder: Decoder, rows: Rows, caches: Sequence[AnyCache], logits: Tensor) -> Callable[[], Any]:
    """A function that reads `rows`, appends to `caches` and fills `logits`, a contiguous (B, V) of the decoder's dtype.

    It keeps all of these alive, and has scratch memory of its own, so one thread runs it at a time. A token, slot or
    position out of range, or a length that the cache cannot hold, raises on a CPU and gives NaN on a GPU. There,
    only a bad token is appended, as NaN, and the delta nets' states in that row's slot may become NaN.
    """
    route = _route(decoder, rows, caches, logits)
    if fallback := route.fallback:
        return torch.no_grad()(lambda: logits.copy_(fallback(*rows, decoder, caches)))
    with torch.no_grad():
        return route.kernels.bind(decoder, rows, caches, logits)


@DECODE_STEP.public
def decode_step(
    tokens: Tensor, positions: Tensor, lengths: Tensor, slots: Tensor, decoder: Decoder, caches: Sequence[AnyCache]
) -> Tensor:
    """One step, for the gates."""
    if torch.compiler.is_compiling():
        return reference.decode_step(tokens, positions, lengths, slots, decoder, caches)
    logits = tokens.new_empty((len(tokens), decoder.vocabulary), dtype=decoder.dtype)
    bind_step(decoder, Rows(tokens, positions, lengths, slots), caches, logits)()
    return logits


def _route(decoder: Decoder, rows: Rows, caches: Sequence[AnyCache], logits: Tensor) -> Route:
    op, tensors = DECODE_STEP.name, tensors_in((logits, decoder, rows, caches))
    if logits.dtype is torch.float64 or not runs_directly(tensors):
        return DECODE_STEP.choose(logits, unsupported="the call is traced, or has no plain tensors")
    if why := why_unfit(decoder) or why_unfit_batch(decoder, rows, caches):
        raise ValueError(f"{op}: {why}")
    if count_unseeded(decoder):
        raise ValueError(f"{op}: an adapter has dropout and no seed")
    if (logits.shape, logits.dtype) != (expected := ((len(rows.tokens), decoder.vocabulary), decoder.dtype)):
        raise ValueError(f"{op}: logits must be {expected}; got {tuple(logits.shape), logits.dtype}")
    if not lie_together(tensors):
        boundary.check_storage(op, "each tensor", tensors)
    if any(each.device != logits.device or not each.is_contiguous() for each in tensors):
        raise ValueError(f"{op}: every tensor must be contiguous, and on {logits.device}")
    return DECODE_STEP.choose(logits)
