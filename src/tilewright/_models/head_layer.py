"""What stands in a language model's head, and whether the loss can do that layer's work."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tilewright._fused.projection import Dense
from tilewright._models.lora import adapters_of, is_lora
from tilewright._models.observers import forward_origin, observed_only_by_fsdp, origin, unobserved
from tilewright._models.projections import is_linear, unusable_weight
from tilewright._models.quantized_weight import is_matrix
from tilewright._models.swapping import Settings
from tilewright._ops.linear_cross_entropy import Update
from tilewright._ops.lora.reference import Adapter
from tilewright._ops.matmul import linear
from tilewright._runtime.layout import product_dtype

_PEFT = "peft.utils.other"
_NOT_PLAIN = "is hooked, wrapped or no plain linear layer"


class HeadParts(NamedTuple):
    layer: Any  # a plain linear one
    adapters: tuple[Adapter, ...]


def why_logits(model: Any, path: str, settings: Settings) -> str:
    """Why the loss cannot stand in for the head at `path`; empty if it can."""
    *between, name = path.split(".")
    for each in between:
        model = getattr(model, each, None)
        if not _can_be_stood_in_for(model):
            return f"{each}, which holds the head, is hooked, wrapped or a container"
    head = getattr(model, name, None)
    if not (isinstance(head, nn.Module) and (unobserved(head) or observed_only_by_fsdp(head))):
        return f"{name} {_NOT_PLAIN}"
    if "lora" in settings.skip and is_lora(head):
        return f'{name} has an adapter, and "lora" is named in skip'
    if (parts := parts_of(head)) is None:
        return f"PEFT has to run the adapter on {name}"
    layer = parts.layer
    if not (is_linear(layer) and (layer is head or unobserved(layer))):
        return f"{name} {_NOT_PLAIN}"
    if not is_matrix(layer.weight, transposed=False) and (why := unusable_weight(layer, layer.weight)):
        return f"{name} is sharded or quantized: {why}"
    fits = Dense(layer.weight, layer.bias).outputs_for(layer.weight.shape[-1]) is not None
    return "" if fits else f"{name}'s bias does not match its weight"


def _can_be_stood_in_for(module: Any) -> bool:
    kind = type(module)
    if not isinstance(module, nn.Module) or hasattr(kind, "__getitem__") or not unobserved(module):
        return False
    return getattr(kind, "_tilewright_forward", kind.forward) is kind.forward


def parts_of(head: Any) -> HeadParts | None:
    """Those that act now; None for an adapter that only PEFT can run."""
    if is_lora(head):
        return None if (adapters := adapters_of(head)) is None else HeadParts(head.base_layer, adapters)
    if not _has_saved_copies(head):
        return HeadParts(head, ())
    active = head.active_adapters
    copied = active and not head.disable_adapters and all(name in head.modules_to_save for name in active)
    return HeadParts(head.modules_to_save[active[0]] if copied else head.original_module, ())


def _has_saved_copies(head: Any) -> bool:
    """Whether it is what PEFT puts around each of `modules_to_save`."""
    return (
        forward_origin(head) == f"{_PEFT}.AuxiliaryTrainingWrapper.forward"
        and origin(getattr(type(head), "_forward_wrapped", None)) == f"{_PEFT}.ModulesToSaveWrapper._forward_wrapped"
    )


def update_of(adapters: Sequence[Adapter], rows: Tensor, divisor: float) -> Update | None:
    """Several adapters make one of their joint rank."""
    if not adapters:
        return None
    rows = rows.to(product_dtype(rows))
    lows = [
        linear(F.dropout(rows, each.dropout_p), each.a.to(rows.dtype)) * (each.scale / divisor) for each in adapters
    ]
    if len(adapters) == 1:
        return Update(lows[0], adapters[0].b)
    return Update(torch.cat(lows, 1), torch.cat([each.b for each in adapters], 1))
