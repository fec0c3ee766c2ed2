"""transformers' RMSNorm classes."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from tilewright._fused.reference import NormParameters
from tilewright._models.fallback import or_stock
from tilewright._models.observers import origin, unobserved
from tilewright._models.swapping import Forward, Role, Settings, active_role, with_body
from tilewright._ops.rms_norm import rms_norm
from tilewright._runtime import scope
from tilewright._runtime.torch_internals import parameter_of

_NAMES = frozenset(("dtype", "to", "torch", "float32", "float", "type_as", "pow", "mean", "rsqrt", "weight", "_norm"))


@dataclass(frozen=True)
class Norm(Role):
    offset: float = 0.0
    eps_name: str = "variance_epsilon"
    promotes: bool = True  # the stock result has the wider of the input's and the weight's dtype

    def ops(self, module: Any) -> tuple[str, ...]:
        return ("rms_norm",)

    def expected_names(self) -> frozenset[str]:
        return _NAMES | {self.eps_name}

    def obstacle(self, module: Any, settings: Settings) -> str:
        return (
            super().obstacle(module, settings) if self.has_stock_helper(module) else "its _norm is not one that we know"
        )

    def has_stock_helper(self, module: Any) -> bool:
        """Gemma's `forward` leaves the work to a method."""
        helper = getattr(type(module), "_norm", None)
        return helper is None or ("_norm" not in module.__dict__ and origin(helper).startswith("transformers.models."))

    def parameters(self, module: Any) -> NormParameters:
        return NormParameters(parameter_of(module, "weight"), getattr(module, self.eps_name), self.offset)

    def normalize(self, module: Any, x: Tensor) -> Tensor:
        """In `x`'s dtype."""
        weight, eps, offset = self.parameters(module)
        if x.ndim == 4 and x.stride(1) < x.stride(2):  # heads, transposed: keep their layout and spare a copy
            return rms_norm(x.transpose(1, 2), weight, eps, weight_offset=offset).transpose(1, 2)
        return rms_norm(x, weight, eps, weight_offset=offset)

    def build(self, stock: Forward) -> Forward:
        def ours(module: Any, *args: Tensor, **kwargs: Tensor) -> Tensor:
            (x,) = (*args, *kwargs.values()) if kwargs else args
            if self.promotes and (dtype := parameter_of(module, "weight").dtype) != x.dtype:
                x = x.to(torch.promote_types(dtype, x.dtype))
            return self.normalize(module, x)

        def forward(module: Any, *args: Tensor, **kwargs: Tensor) -> Tensor:
            if self.has_stock_helper(module):
                return or_stock(ours, stock, module, *args, **kwargs)
            scope.note(f"{type(module).__name__} ran stock code, since its _norm is wrapped or replaced")
            return stock(module, *args, **kwargs)

        return with_body(stock, forward)


def bypassable(norm: Any) -> Norm | None:
    """The norm's role, if nobody could tell that a fusion did its work."""
    role = active_role(norm, Norm)
    return role if role is not None and unobserved(norm) and role.has_stock_helper(norm) else None
