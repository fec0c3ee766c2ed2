"""Our attention, in the place of transformers' "sdpa"."""

import functools
import inspect
import sys
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tilewright._models.attention_masked import (
    attend,
    attend_masked,
    attend_packed,
    read_mask,
    steadily,
    why_not_on,
)
from tilewright._models.attention_pieces import attend_to_piece
from tilewright._models.attention_vendor import goes_to_the_vendor
from tilewright._models.masks import Packing
from tilewright._models.observers import origin
from tilewright._models.swapping import Forward
from tilewright._runtime import scope
from tilewright._runtime.layout import product_dtype
from tilewright._runtime.torch_internals import constant_when_compiled, stock_sdpa

_SDPA = "transformers.integrations.sdpa_attention"
_FOLLOWED = frozenset(
    "module query key value attention_mask dropout scaling is_causal position_bias output_attentions".split()  # noqa: SIM905
)


def is_stock_sdpa(function: Any) -> bool:
    return origin(function) == f"{_SDPA}.sdpa_attention_forward"


def in_place_of_sdpa(stock: Forward, module: Any, query: Tensor, *args: Any, **options: Any) -> Any:
    mask = args[2] if len(args) > 2 else options.get("attention_mask")
    if type(mask) is Packing:
        return _attend(module, query, *args, **options)
    if why := why_stock(query, options):
        scope.note(f"attention stayed with SDPA: {why}")
        return stock(module, query, *args, **options)
    if len(args) in (2, 3) and _stays_with_the_vendor(module, query, args[0], mask, options):
        return stock(module, query, *args, **options)
    return steadily(_attend, stock, module, query, *args, **options)


def _stays_with_the_vendor(module: Any, q: Tensor, k: Tensor, mask: Any, options: dict[str, Any]) -> bool:
    biased = options.get("position_bias") is not None
    if not biased and _is_causal(module, options.get("is_causal")):
        # An encoder's decoder is as short of host time. For one token, cuDNN would plan each new length.
        follows_an_encoder = getattr(getattr(module, "config", None), "is_encoder_decoder", False)
        if not follows_an_encoder or q.shape[2] == 1:
            return False
    return goes_to_the_vendor(module, q, k, mask, options.get("dropout", 0.0), biased)


def _is_causal(module: Any, is_causal: bool | None) -> bool:
    return getattr(module, "is_causal", True) if is_causal is None else is_causal


def _attend(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    position_bias: Tensor | None = None,
    **ignored: Any,
) -> tuple[Tensor, None]:
    mask, scores = attention_mask, {"dropout_p": dropout, "scale": scaling}
    if type(mask) is Packing:
        if position_bias is not None:
            raise ValueError("attention: a position bias cannot be applied to packed sequences")
        return attend_packed(query, key, value, mask, scores), None
    if mask is not None:
        if position_bias is None:
            return attend_masked(module, query, key, value, mask, scores, _autocast_dtype(mask)), None
        mask = _biased(module, query, key, mask, position_bias)
        return attend(query, key, value, mask.to(_autocast_dtype(mask)), False, scores), None

    length, causal = query.shape[2], False
    if length > 1 and _is_causal(module, is_causal):
        causal = True
        if key.shape[2] > length:  # the empty end of a static cache
            key, value = key[:, :, :length], value[:, :, :length]
            position_bias = None if position_bias is None else position_bias[:, :, :, :length]
    if position_bias is not None:
        return attend(query, key, value, position_bias.to(_autocast_dtype(position_bias)), causal, scores), None
    if not causal and (piece := attend_to_piece(query, key, value, scores)) is not None:
        return piece, None
    return attend(query, key, value, None, causal, scores), None


def _autocast_dtype(mask: Tensor) -> torch.dtype:
    """In which SDPA gets the mask."""
    return product_dtype(mask) if mask.is_floating_point() else mask.dtype


def _biased(module: Any, q: Tensor, k: Tensor, mask: Tensor, bias: Tensor) -> Tensor:
    """Stock hides a key with the lowest number. The kernels skip only -inf, which is the same beside a visible key."""
    if mask.dtype is torch.bool and (pattern := read_mask(module, mask, q, k)) and not pattern.blind:
        return torch.where(mask, bias, -torch.inf)
    return sys.modules[_SDPA].create_position_bias_mask(bias, mask, False, q, k)


def why_stock(q: Tensor, options: dict[str, Any]) -> str:
    stock = sys.modules[_SDPA]
    for name in _other_keywords(stock.sdpa_attention_forward):
        if options.get(name) is not None:
            return f"the call has a {name}, which is for transformers to apply or refuse"
    if options.get("output_attentions"):
        return "the call asks for the attention weights"
    # PyTorch's context parallelism works by replacing the first of these.
    if F.scaled_dot_product_attention is not stock_sdpa or origin(stock.repeat_kv) != f"{_SDPA}.repeat_kv":
        return "scaled_dot_product_attention or repeat_kv is replaced"
    if options.get("position_bias") is not None and not origin(stock.create_position_bias_mask).startswith(_SDPA):
        return "create_position_bias_mask is replaced"
    return why_not_on(q)


@constant_when_compiled
def _other_keywords(function: Any) -> tuple[str, ...]:
    """Those that this release's function may read, and ours does not. Some refuse a soft cap, and others drop it."""
    return _find_other_keywords(function)


@functools.lru_cache(8)
def _find_other_keywords(function: Any) -> tuple[str, ...]:
    if not is_stock_sdpa(function):
        return ("softcap",)
    code = inspect.unwrap(function).__code__
    parameters = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
    strings = (each for each in code.co_consts if isinstance(each, str) and each.isidentifier())
    return tuple(sorted({*parameters, *strings} - _FOLLOWED))
