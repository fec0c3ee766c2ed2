"""A PEFT LoRA layer that is called, and not bypassed by a block."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from tilewright._fused.block import worth_fusing
from tilewright._fused.linear import project
from tilewright._fused.projection import Dense, LoRA
from tilewright._models.fallback import or_stock
from tilewright._models.lora import why_peft_runs
from tilewright._models.projections import reading_inside, unusable_weight
from tilewright._models.settling import settled
from tilewright._models.swapping import Forward, Role, Settings
from tilewright._ops.lora import lora_linear
from tilewright._runtime import scope
from tilewright._runtime.registry import PLAIN_TYPES
from tilewright._runtime.targets import lacks_matrix_units

_WATCHED = "a part of it is hooked, wrapped or no plain layer"
_settled_reading = settled(reading_inside)


@dataclass(frozen=True)
class LoRALinear(Role):
    def ops(self, module: Any) -> tuple[str, ...]:
        return ("lora_linear",)

    def skipped(self, module: Any, settings: Settings) -> bool:
        return "lora" in settings.skip

    def describe(self, module: Any, settings: Settings) -> str:
        whys = {why_peft_runs(module, name) for name in module.active_adapters if name in module.lora_A} - {""}
        weight = module.weight
        why = min(whys, default="") or unusable_weight(module, weight) or lacks_matrix_units(weight)
        why = why or ("" if reading_inside(module) else _WATCHED)
        return f"PEFT's own code, since {why}" if why else "lora_linear"

    def build(self, stock: Forward) -> Forward:
        def forward(module: Any, *args: Any, **kwargs: Any) -> Any:
            if kwargs or len(args) != 1:
                scope.note("PEFT ran an adapter, since the call has arguments for it")
                return stock(module, *args, **kwargs)
            return call_lora(module, stock, *args)

        return forward


def call_lora(layer: Any, stock: Forward, x: Any) -> Tensor:
    """The layer's result on our kernels, or else `stock(layer, x)`."""
    compiling = torch.compiler.is_compiling()
    if type(x) not in PLAIN_TYPES and not compiling:
        return stock(layer, x)
    if (read := _settled_reading(layer)) is None:
        scope.note(f"PEFT ran an adapter, since {_WATCHED}")
    elif (compiling or worth_fusing(x)) and type(projection := read(layer)) is LoRA:
        if not compiling and (result := project(x, projection)) is not None:
            return result
        # Under torch.compile and dispatch modes, blocks decline.
        base, (a, b, scale, dropout_p), *others = projection.base, *projection.adapters
        if not others and type(base) is Dense and type(base.weight) in PLAIN_TYPES and type(a) in PLAIN_TYPES:
            options = {"scale": scale, "dropout_p": dropout_p}
            return or_stock(lambda _, x: lora_linear(x, base.weight, a, b, base.bias, **options), stock, layer, x)
        scope.note("PEFT ran an adapter, since its weights are no plain tensors, or several are active while tracing")
    return stock(layer, x)
