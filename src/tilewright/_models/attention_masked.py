"""The call of our attention that skips the most of what a mask hides. Results are (B, S, H, D), as in transformers."""

from typing import Any

import torch
from torch import Tensor

from tilewright._models.fallback import or_stock
from tilewright._models.masks import Packing, Pattern, Spans, pattern_of
from tilewright._models.swapping import Forward, module_behind
from tilewright._ops.attention import attention, attention_varlen
from tilewright._ops.attention.vendor import steady
from tilewright._runtime.registry import PLAIN_TYPES, is_dtensor
from tilewright._runtime.targets import lacks_matrix_units

Scores = dict[str, Any]  # options of both ops: dropout_p, scale, softcap and sinks


def why_not_on(q: Tensor) -> str:
    if (type(q) not in PLAIN_TYPES and is_dtensor(q)) or not (q.is_cuda or q.is_cpu):
        return "the queries are sharded, or on a device that we have no kernels for"
    return lacks_matrix_units(q)


def steadily(ours: Forward, stock: Forward, /, *args: Any, **options: Any) -> Any:
    """`or_stock`, with the same bits with and without gradients: a reference model rounds as its policy does."""
    if torch.compiler.is_compiling():
        return or_stock(ours, stock, *args, **options)
    try:
        steady.on = True
        return or_stock(ours, stock, *args, **options)
    finally:
        steady.on = False


def read_mask(module: Any, mask: Any, q: Tensor, k: Tensor, purpose: str = "attend") -> Pattern | None:
    """A layer asks once a pass for each `purpose`."""
    if torch.compiler.is_compiling():
        return None
    number = getattr(module, "layer_idx", None)
    layer = number if type(number) is int else id(module_behind(module))
    model, causal = id(getattr(module, "config", None)), bool(getattr(module, "is_causal", True))
    return pattern_of(mask, q, k, model, (layer, purpose), causal)


def attend_masked(
    module: Any, q: Tensor, k: Tensor, v: Tensor, mask: Tensor, scores: Scores, dtype: torch.dtype | None = None
) -> Tensor:
    """`dtype` is the one that the mask is rounded to, if it is used as it is."""
    pattern = read_mask(module, mask, q, k)
    # Under an additive mask, a query that sees no key takes the mean of all the values, unless a sink takes it all.
    if pattern is None or (pattern.blind and mask.is_floating_point() and scores.get("sinks") is None):
        return attend(q, k, v, mask if dtype is None else mask.to(dtype), False, scores)
    if pattern.boundaries is not None:
        spans = Spans(pattern.boundaries, pattern.boundaries, pattern.longest, pattern.longest)
        return attend_in_spans(q, k, v, spans, is_causal=pattern.causal, window=pattern.window, **scores)
    if pattern.spans is not None:
        return attend_in_spans(q, k, v, pattern.spans, **scores)
    return attend(q, k, v, pattern.keys if pattern.exact else mask, pattern.causal, scores | {"window": pattern.window})


def attend(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, is_causal: bool, scores: Scores) -> Tensor:
    return attention(q, k, v, mask, is_causal=is_causal, **scores).transpose(1, 2).contiguous()


def attend_packed(q: Tensor, k: Tensor, v: Tensor, packing: Packing, scores: Scores) -> Tensor:
    spans = Spans(packing.boundaries, packing.boundaries, packing.longest, packing.longest)
    return attend_in_spans(q, k, v, spans, is_causal=True, window=packing.window, **scores)


def attend_in_spans(q: Tensor, k: Tensor, v: Tensor, spans: Spans, **options: Any) -> Tensor:
    batch_and_length = q.shape[0], q.shape[2]
    q, k, v = (x.transpose(1, 2).flatten(0, 1) for x in (q, k, v))
    return attention_varlen(q, k, v, *spans, **options).unflatten(0, batch_and_length).contiguous()
