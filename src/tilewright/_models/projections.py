"""Which linear layers a fusion may bypass."""

from collections.abc import Sequence
from typing import Any

from torch import nn

from tilewright._models.swapping import unobserved
from tilewright._ops.blocks.products import Projection

_STOCK_FORWARD = nn.Linear.forward


def bare_linear(module: Any) -> bool:
    """Whether calling `module` is `F.linear` on its weight and bias, and no more."""
    kind = type(module)
    stock = kind.__bases__[0] if "_tilewright_role" in kind.__dict__ else kind
    return stock is nn.Linear and stock.forward is _STOCK_FORWARD and unobserved(module)


def bare_projections(owner: nn.Module, names: Sequence[str]) -> list[Projection] | None:
    """The weights and biases of these children of `owner`, if every one may be bypassed."""
    layers: list[Any] = [getattr(owner, name) for name in names]
    return [(layer.weight, layer.bias) for layer in layers] if all(map(bare_linear, layers)) else None
