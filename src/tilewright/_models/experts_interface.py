"""transformers' experts interface: the flags that say how a module's weights lie, and what they mean."""

import inspect
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from tilewright._models.observers import origin, without_wrappers
from tilewright._models.quantized_weight import PackedWeight
from tilewright._models.swapping import stock_class
from tilewright._ops.experts import grouped_matmul
from tilewright._ops.experts.reference import LowRank, Weights

_HOME = "transformers.integrations.moe"
_GENERAL = ("auto", "grouped_mm", "batched_mm")  # its ways to compute the same thing. Any other was asked for by name
# With their defaults. Any other such attribute may ask for something that we do not do.
_FLAGS = {
    "has_gate": True,
    "has_bias": False,
    "has_post_expert_norm": False,
    "is_transposed": False,
    "is_concatenated": True,
}


def keeps_the_interface(module: Any) -> bool:
    """Whether its `forward` is the one that chooses among transformers' implementations, which all read its flags."""
    forward = without_wrappers(stock_class(module).forward) if "is_transposed" in vars(module) else None
    if forward is None or forward.__globals__.get("__name__") != _HOME:
        return False
    return inspect.getclosurevars(forward).nonlocals.get("experts_interface") is _implementations()


def _implementations() -> Any:
    from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

    return ALL_EXPERTS_FUNCTIONS


def is_eager(module: Any) -> bool:
    return module.config._experts_implementation in (None, "eager")


def why_not_implementation(module: Any, why_not_eager: str) -> str:
    if is_eager(module):
        return why_not_eager
    name = module.config._experts_implementation
    if name not in _GENERAL:
        return f"its experts_implementation is {name!r}"
    return "" if origin(_implementations()[name]).startswith(_HOME) else f"someone has replaced transformers' {name!r}"


def flag(module: Any, name: str) -> bool:
    return getattr(module, name, _FLAGS[name])


def unknown_flag(module: Any) -> str:
    flags = (name for name, value in vars(module).items() if value is True and name.startswith(("has_", "is_")))
    return next((f"we do not know what its {name} asks for" for name in flags if name not in _FLAGS), "")


def activated(module: Any, rows: Any) -> Any:
    """What stands between the two products."""
    if not flag(module, "has_gate"):
        return module.act_fn(rows)
    if hasattr(module, "_apply_gate"):
        return module._apply_gate(rows)
    gate, up = rows.chunk(2, dim=-1)
    return module.act_fn(gate) * up


def weight_names(module: Any) -> tuple[str, str]:
    return "gate_up_proj" if flag(module, "has_gate") else "up_proj", "down_proj"


def looks_like_experts(module: Any) -> bool:
    """Whether it has the two stacks of weights that transformers' interface names."""
    return all(getattr(getattr(module, name, None), "ndim", 0) == 3 for name in ("down_proj", weight_names(module)[0]))


def bias_of(module: Any, name: str) -> Tensor | None:
    return getattr(module, f"{name}_bias") if flag(module, "has_bias") else None


def weights_of(module: Any, name: str, transposed: bool = False) -> Weights:
    """As (E, K, N). With `transposed` they lie so, whatever the module says."""
    weight = getattr(module, name)
    weight = PackedWeight.stack(weight) if type(weight) is PackedWeight else weight
    return weight if transposed or flag(module, "is_transposed") else weight.mT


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
        stack, bias = weights_of(module, name), bias_of(module, name)
        y = grouped_matmul(rows, stack, sizes, activations=activations_of(module, name), bias=bias)
        if update := updates.get(name):
            low = grouped_matmul(rows, update.a.to(y.dtype), sizes)
            y = y.add(grouped_matmul(low, update.b.to(y.dtype), sizes), alpha=update.scale)
        return y

    first, second = weight_names(module)
    # Indexing `x` itself would sum its gradient in an order that depends on timing.
    hidden = project(x.repeat_interleave(ids.shape[1], 0).index_select(0, order), first)
    rows = project(activated(module, hidden), second)
    if flag(module, "has_post_expert_norm"):
        rows = module._apply_post_expert_norm(rows, chosen)
    rows = rows.index_select(0, order.argsort()).view(*ids.shape, rows.shape[1])
    return (rows * weights.unsqueeze(-1)).sum(1)
