"""Norms that a model writes out by hand."""

import inspect
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from tilewright._fused.reference import NormParameters
from tilewright._models.assumptions import changed
from tilewright._models.fallback import or_stock
from tilewright._models.observers import unobserved
from tilewright._models.swapping import Forward, Role, active_role, with_body
from tilewright._ops.gated_norm import gated_rms_norm
from tilewright._ops.layer_norm import layer_norm
from tilewright._ops.rms_norm import rms_norm
from tilewright._runtime.torch_internals import parameter_of


@dataclass(frozen=True)
class Norm(Role):
    """An RMSNorm, or with `centers` a LayerNorm. The names are of the module's attributes, and empty for none."""

    offset: float = 0.0
    eps_name: str = "variance_epsilon"
    promotes: bool = True  # the stock result has the wider of the input's and the weight's dtype
    narrows: bool = False  # and is then rounded to the weight's
    weight_name: str = "weight"
    eps: float = 0.0  # where it has no name
    centers: bool = False
    bias_name: str = ""

    @property
    def fuses(self) -> bool:
        """Whether the blocks can do its work."""
        return bool(self.weight_name) and not self.centers

    def ops(self, module: Any) -> tuple[str, ...]:
        return ("layer_norm",) if self.centers else ("rms_norm",)

    def parameters(self, module: Any) -> NormParameters:
        weight: Any = parameter_of(module, self.weight_name) if self.weight_name else None
        return NormParameters(weight, getattr(module, self.eps_name) if self.eps_name else self.eps, self.offset)

    def normalize(self, module: Any, x: Tensor) -> Tensor:
        """In `x`'s dtype."""
        weight, eps, offset = self.parameters(module)
        if self.centers:
            return layer_norm(x, weight, parameter_of(module, self.bias_name) if self.bias_name else None, eps)
        if x.ndim == 4 and x.stride(1) < x.stride(2):  # heads, transposed: keep their layout and spare a copy
            return rms_norm(x.transpose(1, 2), weight, eps, weight_offset=offset).transpose(1, 2)
        return rms_norm(x, weight, eps, weight_offset=offset)

    def build(self, stock: Forward) -> Forward:
        def ours(module: Any, *args: Tensor, **kwargs: Tensor) -> Tensor:
            (x,) = (*args, *kwargs.values()) if kwargs else args
            if self.promotes and (dtype := parameter_of(module, self.weight_name).dtype) != x.dtype:
                y = self.normalize(module, x.to(torch.promote_types(dtype, x.dtype)))
                return y.to(dtype) if self.narrows else y
            return self.normalize(module, x)

        def forward(module: Any, *args: Tensor, **kwargs: Tensor) -> Tensor:
            return or_stock(ours, stock, module, *args, **kwargs)

        return with_body(stock, forward)


@dataclass(frozen=True)
class GatedNorm(Role):
    """`rms_norm(x) * weight * silu(gate)`, in `x`'s dtype."""

    norm: Norm

    def ops(self, module: Any) -> tuple[str, ...]:
        return ("gated_rms_norm",)

    def parameters(self, module: Any) -> NormParameters:
        return self.norm.parameters(module)

    def build(self, stock: Forward) -> Forward:
        order = list(inspect.signature(stock).parameters)[1:]

        def ours(module: Any, x: Tensor, gate: Tensor) -> Tensor:
            weight, eps, _ = self.norm.parameters(module)
            return gated_rms_norm(x, gate, weight, eps)

        def forward(module: Any, *args: Any, **kwargs: Any) -> Tensor:
            given = (*args, *(kwargs.get(name) for name in order[len(args) :])) if kwargs else args
            if len(given) != 2 or len(args) + len(kwargs) != 2 or given[1] is None:
                return stock(module, *args, **kwargs)
            return or_stock(ours, stock, module, *given)

        return with_body(stock, forward)


def fusable(norm: Any) -> Norm | None:
    """As `bypassable`, by the module's structure alone: the caller checks what the role assumes."""
    role = active_role(norm, Norm)
    return role if role is not None and role.fuses and unobserved(norm) else None


def bypassable(norm: Any) -> Norm | None:
    """The norm's role, if nobody could tell that a fusion did its work."""
    role = fusable(norm)
    return None if role is None or changed(role.assumes, norm) else role
