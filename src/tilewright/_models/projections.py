"""Which linear layers a fusion may bypass."""

from collections.abc import Sequence
from typing import Any

from torch import nn

from tilewright._fused.products import Projection
from tilewright._models.observers import forward_origin, unobserved
from tilewright._runtime.registry import PLAIN_TYPES, is_dtensor
from tilewright._runtime.torch_internals import children_of, is_managed_by_fsdp


def is_linear(module: Any) -> bool:
    """Whether the `forward` of the module's class is `F.linear` on its weight and bias, and no more."""
    stock = forward_origin(module) == "torch.nn.modules.linear.Linear.forward"
    return stock and "parametrizations" not in children_of(module)


def unusable_weight(module: Any, weight: Any) -> str:
    """Why our kernels will not get this weight of `module` as a plain tensor; empty if they will."""
    gathered_by_fsdp = is_dtensor(weight) and is_managed_by_fsdp(module)
    return "" if type(weight) in PLAIN_TYPES or gathered_by_fsdp else f"its weight is a {type(weight).__name__}"


def bare_projections(owner: nn.Module, names: Sequence[str]) -> list[Projection] | None:
    """The weights and biases of these children of `owner`, if every one may be bypassed."""
    layers: list[Any] = [getattr(owner, name) for name in names]
    if all(is_linear(layer) and unobserved(layer) for layer in layers):
        return [(layer.weight, layer.bias) for layer in layers]
    return None
