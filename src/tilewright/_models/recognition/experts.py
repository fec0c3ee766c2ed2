"""A mixture's experts, and the block that holds them."""

from typing import Any

import torch

from tilewright._models.experts import Experts
from tilewright._models.experts_interface import activated, keeps_the_interface, looks_like_experts
from tilewright._models.experts_lora import ExpertsBlock, unwrap
from tilewright._models.experts_scaled_inputs import BatchedExperts, ScaledInputsBlock
from tilewright._models.expressions import Expr, apply, hole, match
from tilewright._models.function_copies import takes_a_stand_in
from tilewright._models.recognition.expert_gates import gate_of
from tilewright._models.recognition.expert_loops import Loop, check_loop
from tilewright._models.settling import child_of
from tilewright._models.swapping import Role, body_of
from tilewright._models.tracing import argument, trace, trace_forward

_X = argument("x")


def recognise(module: Any) -> Role | str | None:
    return _batched_experts(module) or _routed_experts(module) if looks_like_experts(module) else _scaled_inputs(module)


def recognise_holder(module: Any) -> Role | None:
    """For a module with no better role."""
    return ExpertsBlock() if _holds_experts(module) else None


def _holds_experts(module: Any) -> bool:
    """Whether it has experts as a child, and a `forward` that can take a `StandIn` for `self`."""
    experts = unwrap(child_of(module, "experts"))[1]
    if experts is None or not looks_like_experts(experts):
        return False
    code = getattr(body_of(module), "__code__", None)
    return code is not None and "experts" in code.co_names and takes_a_stand_in(code)


def _routed_experts(module: Any) -> Experts | str:
    chooses, loop = keeps_the_interface(module), check_loop(module)
    if isinstance(loop, str) and not chooses:
        return loop
    (assumes, skips_spare_id), why_not_eager = (Loop(), loop) if isinstance(loop, str) else (loop, "")
    found, gate = trace(activated, module, _X), None
    if not isinstance(found, str) and (gate := gate_of(found.result, _X)):
        assumes = tuple(
            dict.fromkeys((*assumes, *(each for each in found.assumptions if each.holder is not activated.__globals__)))
        )
    return Experts(gate, chooses, why_not_eager, skips_spare_id, assumes=assumes)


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


def _scaled_inputs(module: Any) -> Role | str | None:
    if any(child_of(module, name) is None for name in ("experts", "router", "shared_expert")):
        return None
    ours, theirs = trace(_densely, module, _X), trace_forward(module, _X)
    if isinstance(ours, str) or isinstance(theirs, str) or match(ours.result, theirs.result) is None:
        return None
    router = trace(lambda block, x: block.router.forward(x), module, _X)
    if isinstance(router, str) or match(_scores_of_the_top(), router.result) is None:
        return "it runs every expert on every token, since its router is not one that we know"
    if _batched_experts(unwrap(module.experts)[1]) is None:
        return "it runs every expert on every token, since its experts are not ones that we know"
    return ScaledInputsBlock(assumes=(*theirs.assumptions, *router.assumptions))
