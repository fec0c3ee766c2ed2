"""Our attention, in the place of transformers' "sdpa"."""

import functools
import sys
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tilewright._models.fallback import or_stock
from tilewright._models.masks import Packing, Pattern, pattern_of
from tilewright._models.observers import origin
from tilewright._models.swapping import Forward
from tilewright._ops.attention import attention, attention_varlen
from tilewright._ops.attention.vendor import steady
from tilewright._runtime import scope
from tilewright._runtime.registry import PLAIN_TYPES, is_dtensor
from tilewright._runtime.targets import lacks_matrix_units
from tilewright._runtime.torch_internals import stock_sdpa

_SDPA = "transformers.integrations.sdpa_attention"


class Interfaces:
    """Stands in for the table of attention functions that a modeling file has at the time of the call."""

    def __init__(self, modeling: Any, *, ours: bool) -> None:
        self._modeling, self._ours = modeling, ours

    def get_interface(self, name: str, default: Forward) -> Forward:
        function = self._modeling.ALL_ATTENTION_FUNCTIONS.get_interface(name, default)
        return functools.partial(_attend, function) if self._ours and is_stock_sdpa(function) else function


def is_stock_sdpa(function: Any) -> bool:
    return origin(function) == f"{_SDPA}.sdpa_attention_forward"


def _attend(stock: Forward, module: Any, q: Tensor, *args: Any, **options: Any) -> Any:
    if len(args) == 3 and isinstance(args[2], Packing):
        return _attend_packed(q, *args, options.get("dropout", 0.0), options.get("scaling")), None
    if why := why_stock(q, options):
        scope.note(f"attention stayed with SDPA: {why}")
        return stock(module, q, *args, **options)
    if torch.compiler.is_compiling():
        return or_stock(_attend_on_ours, stock, module, q, *args, **options)
    try:
        steady.on = True  # a reference model must round as its policy does
        return or_stock(_attend_on_ours, stock, module, q, *args, **options)
    finally:
        steady.on = False


def _attend_on_ours(module: Any, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, **options: Any) -> Any:
    dropout, scale = options.get("dropout", 0.0), options.get("scaling")
    if mask is not None and (pattern := pattern_of(mask, q, k, module.layer_idx)):
        return _attend_by_pattern(q, k, v, mask, pattern, dropout, scale), None
    causal, is_causal = options.get("is_causal"), False
    if mask is None and q.shape[2] > 1 and (module.is_causal if causal is None else causal):
        is_causal = True
        if k.shape[2] > q.shape[2]:  # the empty end of a static cache
            k, v = k[:, :, : q.shape[2]], v[:, :, : q.shape[2]]
    return attention(q, k, v, mask, dropout, is_causal, scale=scale).transpose(1, 2).contiguous(), None


def why_stock(q: Tensor, options: dict[str, Any]) -> str:
    # A soft cap is refused by some releases and dropped by others; either way stock decides.
    if options.get("softcap") is not None or options.get("position_bias") is not None:
        return "the call has a soft cap or a position bias"
    if options.get("output_attentions"):
        return "the call asks for the attention weights"
    if (type(q) not in PLAIN_TYPES and is_dtensor(q)) or not (q.is_cuda or q.is_cpu):
        return "the queries are sharded, or on a device that we have no kernels for"
    return "scaled_dot_product_attention or repeat_kv is replaced" if _is_sdpa_replaced() else lacks_matrix_units(q)


def _is_sdpa_replaced() -> bool:
    """PyTorch's context parallelism works by replacing the first of these."""
    repeats_as_stock = origin(sys.modules[_SDPA].repeat_kv) == f"{_SDPA}.repeat_kv"
    return F.scaled_dot_product_attention is not stock_sdpa or not repeats_as_stock


def _attend_by_pattern(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor, pattern: Pattern, dropout: float, scale: float | None
) -> Tensor:
    if pattern.boundaries is not None:
        return _attend_packed(q, k, v, Packing(pattern.boundaries, pattern.longest, pattern.window), dropout, scale)
    keys = pattern.keys if pattern.exact else mask
    return attention(q, k, v, keys, dropout, True, scale=scale, window=pattern.window).transpose(1, 2).contiguous()


def _attend_packed(q: Tensor, k: Tensor, v: Tensor, packing: Packing, dropout: float, scale: float | None) -> Tensor:
    options: dict[str, Any] = {"is_causal": True, "dropout_p": dropout, "scale": scale, "window": packing.window}
    batch_and_length = q.shape[0], q.shape[2]
    q, k, v = (x.transpose(1, 2).flatten(0, 1) for x in (q, k, v))
    sequences = (packing.boundaries, packing.boundaries, packing.longest, packing.longest)
    return attention_varlen(q, k, v, *sequences, **options).unflatten(0, batch_and_length)
