"""The experts of a mixture. The router stays stock, and so do its logits and its loss."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from tilewright._models.experts_packed import (
    activations_of,
    around_own_gate,
    is_packed,
    unknown_flag,
    weight_names,
    weights_of,
)
from tilewright._models.fallback import or_stock
from tilewright._models.mlp import activation_of
from tilewright._models.observers import origin, unobserved
from tilewright._models.projections import unusable_weight
from tilewright._models.quantized_weight import PackedWeight
from tilewright._models.swapping import Forward, Role, Settings
from tilewright._ops import gated
from tilewright._ops.experts import lora_moe_swiglu, moe_swiglu
from tilewright._ops.experts.reference import LowRank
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
            return run_experts(module, hidden_states, top_k_index, top_k_weights, {})

        def forward(module: Any, *args: Tensor, **kwargs: Tensor) -> Tensor:
            if why := self.why_stock_runs(module):
                scope.note(f"{type(module).__name__} ran stock code, since {why}")
                return stock(module, *args, **kwargs)
            return or_stock(ours, stock, module, *args, **kwargs)

        return forward

    def why_stock_runs(self, module: Any) -> str:
        """At this call."""
        if why := _why_not(module):
            return why
        if any(type(getattr(module, name)) not in (*PLAIN_TYPES, PackedWeight) for name in weight_names(module)):
            return "its weights are sharded"
        return "" if is_packed(module) or unobserved(module.act_fn) else "its activation is hooked or wrapped"


@dataclass(frozen=True)
class OtherExperts(Experts):
    """Of a family that we do not know. The weights may be packed after `patch`."""

    def ops(self, module: Any) -> tuple[str, ...]:
        return ("grouped_matmul",) if _why_not_fused(module) else ("moe_swiglu",)

    def expected_names(self) -> Any:
        return None  # the interface says what the module computes

    def describe(self, module: Any, settings: Settings) -> str:
        return f"{self.ops(module)[0]}, whenever its weights are packed"

    def obstacle(self, module: Any, settings: Settings) -> str:
        return _why_not_grouped(module) or Role.obstacle(self, module, settings)

    def why_stock_runs(self, module: Any) -> str:
        return super().why_stock_runs(module) if is_packed(module) else "its weights are not packed"


def run_experts(module: Any, x: Tensor, ids: Tensor, weights: Tensor, updates: Mapping[str, LowRank]) -> Tensor:
    """For experts whose role has no reason to run stock code. `updates` are by the name of the weight."""
    if is_packed(module) and not is_plain_swiglu(module):
        return around_own_gate(module, x, ids, weights, updates).to(x.dtype)
    gate_up, down = weights_of(module, "gate_up_proj"), weights_of(module, "down_proj")
    activations = activations_of(module, "gate_up_proj", "down_proj")
    if updates:
        pair = updates.get("gate_up_proj"), updates.get("down_proj")
        return lora_moe_swiglu(x, gate_up, down, ids, weights, *pair, activations=activations).to(x.dtype)
    return moe_swiglu(x, gate_up, None, down, ids, weights, activations=activations).to(x.dtype)


def is_plain_swiglu(module: Any) -> bool:
    """Whether nobody could tell that a kernel did the experts' gate."""
    return not _why_not_fused(module) and unobserved(module.act_fn)


def _why_not(module: Any) -> str:
    return ("" if is_packed(module) else _why_not_fused(module)) or _why_not_grouped(module)


def _why_not_fused(module: Any) -> str:
    if "_apply_gate" in module.__dict__ or not origin(type(module)._apply_gate).endswith("._default_apply_gate"):
        return "it has a gate of its own"
    if not module.has_gate or module.has_bias or getattr(module, "has_post_expert_norm", False):
        return "it is no plain SwiGLU"
    if activation_of(module.act_fn) != gated.SILU:
        return f"no expert kernel has its activation, {type(module.act_fn).__name__}"
    return ""


def _why_not_grouped(module: Any) -> str:
    config = module.config
    if config._experts_implementation not in _GENERAL:
        return f"its experts_implementation is {config._experts_implementation!r}"
    if flag := unknown_flag(module):
        return f"we do not know what its {flag} asks for"
    if getattr(module, "_is_expert_parallel", False) or module.num_experts != getattr(
        config, "num_local_experts", module.num_experts
    ):
        return "its experts are spread over several processes"
    for name in weight_names(module):
        weight = getattr(module, name)
        if type(weight) is not PackedWeight and (why := unusable_weight(module, weight)):
            return why
    return lacks_matrix_units(module.down_proj)
