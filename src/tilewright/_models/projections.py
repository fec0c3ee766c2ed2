"""Which linear layers a fusion may bypass, and the kind of projection that each is."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import nn

from tilewright._fused.projection import Dense, Projection
from tilewright._models.observers import forward_origin, unobserved
from tilewright._models.settling import child_of
from tilewright._runtime.registry import PLAIN_TYPES, is_dtensor
from tilewright._runtime.torch_internals import children_of, is_managed_by_fsdp, parameter_of


def is_linear(module: Any) -> bool:
    """Whether the `forward` of the module's class is `F.linear` on its weight and bias, and no more."""
    stock = forward_origin(module) == "torch.nn.modules.linear.Linear.forward"
    return stock and "parametrizations" not in children_of(module)


def unusable_weight(module: Any, weight: Any) -> str:
    """Why our kernels will not get this weight of `module` as a plain tensor; empty if they will."""
    gathered_by_fsdp = is_dtensor(weight) and is_managed_by_fsdp(module)
    return "" if type(weight) in PLAIN_TYPES or gathered_by_fsdp else f"its weight is a {type(weight).__name__}"


class Reader(NamedTuple):
    """How a block gets one child of a module as a `Projection`."""

    name: str
    read: Callable[[Any], Projection]


def _as_dense(layer: Any) -> Dense:
    return Dense(parameter_of(layer, "weight"), parameter_of(layer, "bias"))


def _reading(layer: Any) -> Callable[[Any], Projection] | None:
    """The kind of projection that does all that this layer does, if a fusion may bypass it."""
    return _as_dense if is_linear(layer) and unobserved(layer) else None


def readers_of(owner: nn.Module, names: Sequence[str]) -> tuple[Reader, ...]:
    """For these children of `owner`; empty unless every one may be bypassed."""
    if torch.compiler.is_dynamo_compiling():  # where no block runs; `is_compiling` would see other threads too
        return ()
    found = tuple(Reader(name, read) for name in names if (read := _reading(child_of(owner, name))))
    return found if len(found) == len(names) else ()


def read_projections(owner: nn.Module, readers: Sequence[Reader]) -> list[Projection]:
    children = children_of(owner)
    return [read(children[name]) for name, read in readers]
