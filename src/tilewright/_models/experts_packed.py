"""Packed experts of any family that keeps to transformers' experts interface: our products around its own gate."""

from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tilewright._models.observers import without_wrappers
from tilewright._models.quantized_weight import PackedWeight
from tilewright._models.swapping import stock_class
from tilewright._ops.experts import grouped_matmul
from tilewright._ops.experts.reference import LowRank, Weights

# Any other such attribute may ask for something that `around_own_gate` does not do.
_KNOWN_FLAGS = frozenset(("has_gate", "has_bias", "has_post_expert_norm", "is_transposed", "is_concatenated"))


def keeps_the_interface(module: Any) -> bool:
    """Whether its `forward` is the one that chooses among transformers' implementations, which all read its flags."""
    forward = without_wrappers(stock_class(module).forward) if "is_transposed" in vars(module) else None
    return forward is not None and forward.__globals__.get("__name__") == "transformers.integrations.moe"


def unknown_flag(module: Any) -> str:
    if torch.compiler.is_dynamo_compiling():  # which cannot list attributes before torch 2.13; `patch` has looked
        return ""
    flags = (name for name, value in vars(module).items() if value is True and name.startswith(("has_", "is_")))
    return next((name for name in flags if name not in _KNOWN_FLAGS), "")


def weight_names(module: Any) -> tuple[str, str]:
    return "gate_up_proj" if module.has_gate else "up_proj", "down_proj"


def is_packed(module: Any) -> bool:
    return any(type(getattr(module, name)) is PackedWeight for name in weight_names(module))


def weights_of(module: Any, name: str) -> Weights:
    """As (E, K, N)."""
    weight = getattr(module, name)
    weight = PackedWeight.stack(weight) if type(weight) is PackedWeight else weight
    return weight if module.is_transposed else weight.mT


def activations_of(module: Any, *names: str) -> str | None:
    """int8, if all of these weights that are packed allow it."""
    weights = [getattr(module, name) for name in names]
    allowed = [weight.holding.activations for weight in weights if type(weight) is PackedWeight]
    return "int8" if allowed and None not in allowed else None


def around_own_gate(module: Any, x: Tensor, ids: Tensor, weights: Tensor, updates: Mapping[str, LowRank]) -> Tensor:
    """`updates` are by the name of the weight. Nothing here synchronises a GPU."""
    experts = module.down_proj.shape[0]
    chosen, order = ids.flatten().sort(stable=True)
    # An id that does not exist is in no group, and the products treat the sizes as wrong.
    sizes = torch.searchsorted(chosen, torch.arange(experts + 1, dtype=ids.dtype, device=ids.device)).diff()
    chosen = chosen.clamp(0, experts - 1)

    def project(rows: Tensor, name: str) -> Tensor:
        y = grouped_matmul(rows, weights_of(module, name), sizes, activations=activations_of(module, name))
        if update := updates.get(name):
            low = grouped_matmul(rows, update.a.to(y.dtype), sizes)
            y = y.add(grouped_matmul(low, update.b.to(y.dtype), sizes), alpha=update.scale)
        return y + F.embedding(chosen, getattr(module, f"{name}_bias")).to(y.dtype) if module.has_bias else y

    first, second = weight_names(module)
    # Indexing `x` itself would sum its gradient in an order that depends on timing.
    hidden = project(x.repeat_interleave(ids.shape[1], 0).index_select(0, order), first)
    rows = project(module._apply_gate(hidden) if module.has_gate else module.act_fn(hidden), second)
    if getattr(module, "has_post_expert_norm", False):
        rows = module._apply_post_expert_norm(rows, chosen)
    rows = rows.index_select(0, order.argsort()).view(*ids.shape, rows.shape[1])
    return (rows * weights.unsqueeze(-1)).sum(1)
