"""Which linear layers a fusion may bypass, and the kind of projection that each is."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from tilewright._fused.projection import Dense, LoRA, Projection, Quantized
from tilewright._models.float8 import in_float8
from tilewright._models.lora import has_plain_parts, is_lora, read_adapters
from tilewright._models.observers import forward_origin, unobserved
from tilewright._models.quantized_bnb import as_four_bit, is_four_bit
from tilewright._models.quantized_weight import PackedWeight, is_matrix
from tilewright._models.settling import child_of
from tilewright._runtime.registry import PLAIN_TYPES, is_dtensor
from tilewright._runtime.torch_internals import children_of, is_managed_by_fsdp, parameter_of


def is_linear(module: Any) -> bool:
    """Whether the `forward` of the module's class is `F.linear` on its weight and bias, and no more."""
    stock = forward_origin(module) == "torch.nn.modules.linear.Linear.forward"
    return stock and "parametrizations" not in children_of(module)


def unusable_weight(module: Any, weight: Any) -> str:
    """Why our kernels will not get this weight of `module` as a plain tensor; empty if they will."""
    if weight is None:
        return "it has no weight"
    gathered_by_fsdp = is_dtensor(weight) and is_managed_by_fsdp(module)
    return "" if type(weight) in PLAIN_TYPES or gathered_by_fsdp else f"its weight is a {type(weight).__name__}"


Read = Callable[[Any], Projection | None]  # None where the module must be called this time


class Reader(NamedTuple):
    """How a block gets one child of a module as a `Projection`."""

    name: str
    read: Read


def any_adapted(readers: Sequence[Reader]) -> bool:
    return any(getattr(read, "func", None) is _as_lora for _, read in readers)


def as_linear(layer: Any, transposed: bool = False) -> Dense | Quantized:
    weight, bias = parameter_of(layer, "weight"), parameter_of(layer, "bias")
    if type(weight) is PackedWeight and is_matrix(weight, transposed=transposed) and not is_dynamo_compiling():
        return Quantized(weight.operand, bias)
    return Dense(weight.T if transposed else weight, bias)


def _as_transposed(layer: Any) -> Dense | Quantized:
    return as_linear(layer, transposed=True)


def _as_lora(read_base: Read, layer: Any) -> Projection | None:
    base, adapters = read_base(children_of(layer)["base_layer"]), read_adapters(layer)
    if base is None or adapters is None:
        return None
    return LoRA(base, adapters) if adapters else base  # type: ignore[arg-type]


def reading_inside(layer: Any) -> Read | None:
    """The kind of projection that does all that this layer's `forward` does."""
    if is_linear(layer):
        return as_linear
    if forward_origin(layer) == "transformers.pytorch_utils.Conv1D.forward" and not children_of(layer):
        return _as_transposed
    if is_four_bit(layer):
        return as_four_bit
    if is_lora(layer) and has_plain_parts(layer) and not is_lora(base := child_of(layer, "base_layer")):
        return (read_base := _reading(base)) and functools.partial(_as_lora, read_base)
    return None


def _reading(layer: Any) -> Read | None:
    """The same, if a fusion may bypass the layer."""
    return read if (read := reading_inside(layer)) and unobserved(layer) else None


def readers_of(owner: nn.Module, names: Sequence[str]) -> tuple[Reader, ...]:
    """For these children of `owner`; empty unless every one may be bypassed."""
    if is_dynamo_compiling():  # where no block runs; `is_compiling` would see other threads too
        return ()
    found = tuple(Reader(name, read) for name in names if (read := _reading(child_of(owner, name))))
    return found if len(found) == len(names) else ()


def read_projections(owner: nn.Module, readers: Sequence[Reader], x: Tensor | None = None) -> list[Projection]:
    """Of a patched module. Empty if one of them must be called this time.

    Given an input with the call's rows, they run in float8 where that was asked for.
    """
    children, found = children_of(owner), []
    settings: Any = vars(owner).get("_tilewright")
    for name, read in readers:
        projection = read(children[name])
        if projection is None or (type(projection) is LoRA and "lora" in settings.skip):
            return []
        found.append(projection if x is None else in_float8(children[name], projection, x))
    return found
