"""A block that, like Llama 4's, gives every token to every expert, times a score that is zero for all but a few.

A gated MLP without biases makes zeros of zeros, so only the chosen experts need run.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from tilewright._models.experts import Experts, looks_like_experts
from tilewright._models.experts_gates import gate_of
from tilewright._models.experts_lora import acting_experts, run_adapted, unwrap, why_not_adapted
from tilewright._models.expressions import Expr, apply, hole, match
from tilewright._models.fallback import or_stock
from tilewright._models.observers import collects_nothing
from tilewright._models.settling import child_of
from tilewright._models.swapping import Forward, Role, Settings, active_role
from tilewright._models.tracing import argument, trace, trace_forward
from tilewright._runtime import scope

_X = argument("x")


@dataclass(frozen=True)
class BatchedExperts(Experts):
    """Their own `forward` is given no routing, and stays stock. It is their block that runs them."""

    chooses: bool = False

    def describe(self, module: Any, settings: Settings) -> str:
        return "moe_swiglu, wherever its block is patched"

    def build(self, stock: Forward) -> Forward:
        return stock

    def is_transposed(self, module: Any) -> bool:
        return True

    def _why_not(self, module: Any) -> str:
        gating = self.gating(module)
        return gating if isinstance(gating, str) else super()._why_not(module)


@dataclass(frozen=True)
class ScaledInputsBlock(Role):
    def ops(self, module: Any) -> tuple[str, ...]:
        return ("moe_swiglu",)

    def describe(self, module: Any, settings: Settings) -> str:
        return "moe_swiglu, on the chosen experts alone"

    def build(self, stock: Forward) -> Forward:
        def forward(block: Any, *args: Any, **kwargs: Any) -> Any:
            if why := _why_stock_runs(block):
                scope.note(f"{type(block).__name__} ran every expert on every token, since {why}")
                return stock(block, *args, **kwargs)
            return or_stock(_sparsely, stock, block, *args, **kwargs)

        return forward


def _why_stock_runs(block: Any) -> str:
    if not collects_nothing(block.router):
        return "its router is hooked or wrapped"
    if "lora" in block._tilewright.skip and acting_experts(block) is None:
        return "lora is named in skip"
    if active_role(unwrap(block.experts)[1], BatchedExperts) is None:
        return "its experts are not patched"
    return why_not_adapted(block.experts)


def _sparsely(block: Any, hidden_states: Tensor) -> tuple[Tensor, Tensor]:
    x = hidden_states.reshape(-1, block.hidden_dim)
    scores, logits = block.router(x)
    ids = logits.topk(block.router.top_k, 1).indices  # the router's own call, so ties fall alike
    rows = (x.unsqueeze(1) * scores.gather(1, ids).unsqueeze(2)).flatten(0, 1)
    routed = run_adapted(block.experts, rows, ids.reshape(-1, 1), rows.new_ones((rows.shape[0], 1)))
    shared = block.shared_expert(x)
    return (shared + routed.unflatten(0, ids.shape).sum(1)).to(shared.dtype), logits


def _densely(block: Any, x: Any) -> Any:
    x = x.reshape(-1, block.hidden_dim)
    scores, logits = block.router(x)
    routed = block.experts(x.repeat(scores.shape[1], 1) * scores.transpose(0, 1).reshape(-1, 1))
    shared = block.shared_expert(x)
    return shared.add_(routed.reshape(scores.shape[1], -1, routed.shape[-1]).sum(dim=0)), logits


def _scores_of_the_top() -> tuple[Expr, Expr]:
    top = apply("topk", logits := hole("logits"), Expr("attribute", ("router", "top_k")), dim=1)
    values, ids = apply("getitem", top, 0), apply("getitem", top, 1)
    masked = apply("scatter_", apply("full_like", logits, -torch.inf), 1, ids, values)
    return apply("to", apply("sigmoid", apply("float", masked)), apply("getattr", masked, "dtype")), logits


def _batched_experts(module: Any) -> BatchedExperts | None:
    if not looks_like_experts(module) or isinstance(found := trace_forward(module, _X), str):
        return None
    first, second, width = (Expr("attribute", (name,)) for name in ("gate_up_proj", "down_proj", "hidden_size"))
    parts = match(apply("view", apply("bmm", hole("hidden"), second), -1, width), found.result)
    gate = parts and gate_of(
        parts["hidden"], apply("bmm", apply("view", _X, apply("size", first, 0), -1, width), first)
    )
    return BatchedExperts(gate, assumes=found.assumptions) if gate else None


def recognise(module: Any) -> Role | str | None:
    if any(child_of(module, name) is None for name in ("experts", "router", "shared_expert")):
        return _batched_experts(module)
    ours, theirs = trace(_densely, module, _X), trace_forward(module, _X)
    if isinstance(ours, str) or isinstance(theirs, str) or match(ours.result, theirs.result) is None:
        return None
    router = trace(lambda block, x: block.router.forward(x), module, _X)
    if isinstance(router, str) or match(_scores_of_the_top(), router.result) is None:
        return "it runs every expert on every token, since its router is not one that we know"
    if _batched_experts(unwrap(module.experts)[1]) is None:
        return "it runs every expert on every token, since its experts are not ones that we know"
    return ScaledInputsBlock(assumes=(*theirs.assumptions, *router.assumptions))
