"""The role of a mixture's experts, or of the block that holds them."""

from typing import Any

from tilewright._models import experts, experts_scaled_inputs
from tilewright._models.experts_lora import ExpertsBlock, holds_experts
from tilewright._models.swapping import Role


def recognise(module: Any) -> Role | str | None:
    found = experts_scaled_inputs.recognise(module) or experts.recognise(module)
    return found or (ExpertsBlock() if holds_experts(module) else None)
