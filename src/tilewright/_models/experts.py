"""The experts of a mixture. The router stays stock, and so do its logits and its loss."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from tilewright._models.fallback import or_stock
from tilewright._models.mlp import activation_of
from tilewright._models.observers import origin, unobserved
from tilewright._models.projections import unusable_weight
from tilewright._models.swapping import Forward, Role, Settings
from tilewright._ops import gated
from tilewright._ops.experts import moe_swiglu
from tilewright._runtime import scope
from tilewright._runtime.registry import PLAIN_TYPES
from tilewright._runtime.targets import lacks_matrix_units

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
        return _why_not(module) or super().obstacle(module, settings)

    def build(self, stock: Forward) -> Forward:
        def ours(module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
            gate_up, down = module.gate_up_proj.mT, module.down_proj.mT
            return moe_swiglu(hidden_states, gate_up, None, down, top_k_index, top_k_weights).to(hidden_states.dtype)

        def forward(module: Any, *args: Tensor, **kwargs: Tensor) -> Tensor:
            if why := why_stock_runs(module):
                scope.note(f"{type(module).__name__} ran stock code, since {why}")
                return stock(module, *args, **kwargs)
            return or_stock(ours, stock, module, *args, **kwargs)

        return forward


def _why_not(module: Any) -> str:
    if "_apply_gate" in module.__dict__ or not origin(type(module)._apply_gate).endswith("._default_apply_gate"):
        return "it has a gate of its own"
    if activation_of(module.act_fn) != gated.SILU:
        return f"no expert kernel has its activation, {type(module.act_fn).__name__}"
    if module.config._experts_implementation not in _GENERAL:
        return f"its experts_implementation is {module.config._experts_implementation!r}"
    if getattr(module, "_is_expert_parallel", False) or module.num_experts != module.config.num_local_experts:
        return "its experts are spread over several processes"
    gate_up, down = module.gate_up_proj, module.down_proj
    return unusable_weight(module, gate_up) or unusable_weight(module, down) or lacks_matrix_units(down)


def why_stock_runs(module: Any) -> str:
    """For patched experts, at this call."""
    if why := _why_not(module):
        return why
    if type(module.gate_up_proj) not in PLAIN_TYPES or type(module.down_proj) not in PLAIN_TYPES:
        return "its weights are sharded"
    return "" if unobserved(module.act_fn) else "its activation is hooked or wrapped"
