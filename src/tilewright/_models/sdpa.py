"""Our attention, in the place of transformers' "sdpa"."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tilewright._models.masks import Pattern, pattern_of
from tilewright._models.swapping import Forward
from tilewright._ops.attention import attention, attention_varlen
from tilewright._runtime.registry import PLAIN_TYPES, is_dtensor


class Interfaces:
    """Stands in for transformers' table of attention functions."""

    def __init__(self, table: Any) -> None:
        from transformers.integrations.sdpa_attention import sdpa_attention_forward

        self._table, self._sdpa = table, sdpa_attention_forward

    def get_interface(self, name: str, default: Forward) -> Forward:
        function = self._table.get_interface(name, default)
        return self._attend if function is self._sdpa else function

    def _attend(self, module: Any, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, **options: Any) -> Any:
        if _needs_stock(q, options):
            return self._sdpa(module, q, k, v, mask, **options)
        dropout, scale = options.get("dropout", 0.0), options.get("scaling")
        if mask is not None and (pattern := pattern_of(mask, q, k, module.layer_idx)):
            return _attend_by_pattern(q, k, v, mask, pattern, dropout, scale), None
        causal, is_causal = options.get("is_causal"), False
        if mask is None and q.shape[2] > 1 and (module.is_causal if causal is None else causal):
            is_causal = True
            if k.shape[2] > q.shape[2]:  # the empty end of a static cache
                k, v = k[:, :, : q.shape[2]], v[:, :, : q.shape[2]]
        return attention(q, k, v, mask, dropout, is_causal, scale=scale).transpose(1, 2).contiguous(), None


def _needs_stock(q: Tensor, options: dict[str, Any]) -> bool:
    # A soft cap is refused by some releases and dropped by others; either way stock decides.
    if options.get("softcap") is not None or options.get("position_bias") is not None:
        return True
    sharded = type(q) not in PLAIN_TYPES and is_dtensor(q)
    return sharded or options.get("output_attentions") or not (q.is_cuda or q.is_cpu) or _is_sdpa_replaced()


def _is_sdpa_replaced() -> bool:
    """PyTorch's context parallelism works by replacing this function."""
    return F.scaled_dot_product_attention is not torch._C._nn.scaled_dot_product_attention


def _attend_by_pattern(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor, pattern: Pattern, dropout: float, scale: float | None
) -> Tensor:
    options: dict[str, Any] = {"is_causal": True, "dropout_p": dropout, "scale": scale, "window": pattern.window}
    if pattern.boundaries is None:
        return attention(q, k, v, pattern.keys if pattern.exact else mask, **options).transpose(1, 2).contiguous()
    batch_and_length = q.shape[0], q.shape[2]
    q, k, v = (x.transpose(1, 2).flatten(0, 1) for x in (q, k, v))
    packing = (pattern.boundaries, pattern.boundaries, pattern.longest, pattern.longest)
    return attention_varlen(q, k, v, *packing, **options).unflatten(0, batch_and_length)
