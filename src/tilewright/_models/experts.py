"""The experts of a mixture. The router stays stock, and so do its logits and its loss."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from tilewright._models.mlp import activation_of
from tilewright._models.swapping import Forward, Role, Settings, unobserved
from tilewright._ops import gated
from tilewright._ops.experts import moe_swiglu
from tilewright._runtime.registry import PLAIN_TYPES

# transformers' own ways to compute the same thing. Any other was asked for by name.
_GENERAL = (None, "auto", "eager", "grouped_mm", "batched_mm")
_NAMES = (
    "torch zeros_like no_grad nn functional one_hot num_experts permute greater sum nonzero where linear "
    "gate_up_proj chunk act_fn down_proj index_add_ to dtype"
)


@dataclass(frozen=True)
class Experts(Role):
    def ops(self, module: Any) -> tuple[str, ...]:
        return ("moe_swiglu",)

    def expected_names(self) -> frozenset[str]:
        return frozenset(_NAMES.split())

    def obstacle(self, module: Any, settings: Settings) -> str:
        if module._apply_gate.__name__ != "_default_apply_gate":
            return "it has a gate of its own"
        return _why_not(module) or super().obstacle(module, settings)

    def build(self, stock: Forward) -> Forward:
        def forward(module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
            if _why_not(module) or not unobserved(module.act_fn):
                return stock(module, hidden_states, top_k_index, top_k_weights)
            gate_up, down = module.gate_up_proj, module.down_proj
            if type(gate_up) not in PLAIN_TYPES or type(down) not in PLAIN_TYPES:  # sharded or quantized
                return stock(module, hidden_states, top_k_index, top_k_weights)
            result = moe_swiglu(hidden_states, gate_up.mT, None, down.mT, top_k_index, top_k_weights)
            return result.to(hidden_states.dtype)

        return forward


def _why_not(module: Any) -> str:
    if activation_of(module.act_fn) != gated.SILU:
        return f"no expert kernel has its activation, {type(module.act_fn).__name__}"
    if module.config._experts_implementation not in _GENERAL:
        return f"its experts_implementation is {module.config._experts_implementation!r}"
    if getattr(module, "_is_expert_parallel", False) or module.num_experts != module.config.num_local_experts:
        return "its experts are spread over several processes"
    return ""
