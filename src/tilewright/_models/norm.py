"""transformers' RMSNorm classes."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from tilewright._models.swapping import Forward, Role, with_body
from tilewright._ops.rms_norm import rms_norm

_NAMES = "dtype to torch float32 pow mean rsqrt variance_epsilon weight"


@dataclass(frozen=True)
class Norm(Role):
    offset: float = 0.0
    eps_name: str = "variance_epsilon"
    promotes: bool = True  # the stock result has the wider of the input's and the weight's dtype
    names: str = _NAMES

    def ops(self, module: Any) -> tuple[str, ...]:
        return ("rms_norm",)

    def expected_names(self) -> frozenset[str]:
        return frozenset(self.names.split())

    def constants(self, module: Any) -> tuple[Tensor, float, float]:
        return module.weight, getattr(module, self.eps_name), self.offset

    def build(self, stock: Forward) -> Forward:
        def forward(module: Any, hidden_states: Tensor) -> Tensor:
            weight, eps, offset = self.constants(module)
            if self.promotes and weight.dtype != hidden_states.dtype:
                hidden_states = hidden_states.to(torch.promote_types(weight.dtype, hidden_states.dtype))
            return rms_norm(hidden_states, weight, eps, weight_offset=offset)

        return with_body(stock, forward)
