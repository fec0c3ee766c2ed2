"""A decoder layer as one record, for a graph or the decoding step.

These run none of the modules' code. So everything inside the layer must be unobserved and of a kind that we know
whole, and each value that its work depends on is read for every use.
"""

import inspect
from typing import Any, NamedTuple

import torch

from tilewright._fused.layer import FeedForward, Layer, SelfAttention
from tilewright._models.assumptions import changed
from tilewright._models.attention import Attention, has_stock_rotary
from tilewright._models.mlp import GatedMLP, MLPPlan
from tilewright._models.norm import fusable
from tilewright._models.observers import collects_nothing, forward_origin, unobserved
from tilewright._models.projections import Reader, read_projections, readers_of
from tilewright._models.sdpa import is_stock_sdpa
from tilewright._models.settling import child_of
from tilewright._models.swapping import Forward, active_role
from tilewright._runtime.torch_internals import children_of, is_managed_by_fsdp

_ATTENTION_NAMES = frozenset(
    "ALL_ATTENTION_FUNCTIONS _attn_implementation apply_rotary_pos_emb attention_dropout config contiguous "  # noqa: SIM905
    "eager_attention_forward get_interface getattr head_dim k_norm k_proj layer_idx num_attention_heads "
    "num_key_value_heads o_proj q_norm q_proj qkv_proj reshape scaling shape sliding_window training transpose update "
    "use_rope v_proj view".split()
)


class LayerPlan(NamedTuple):
    modeling: Any
    inputs: tuple[Reader, ...]
    output: tuple[Reader, ...]
    mlp: MLPPlan | None  # None unless it is a gated MLP of ours
    norms: dict[str, Any]  # the role of each child of the layer or of its attention that is a norm


def plan_layer(layer: Any) -> LayerPlan | str:
    """Or why there is none. It follows from the layer's structure."""
    role = layer._tilewright_role
    if (
        role.mlp_result == "first"
        or not role.attention_pair
        or {"attention_mask", "position_embeddings"} & set(role.dropped)
    ):
        return "it calls its attention or its MLP in another way"
    attention, mlp = child_of(layer, role.attention), child_of(layer, role.mlp)
    attends, gates = active_role(attention, Attention), active_role(mlp, GatedMLP)
    if attends is None or mlp is None or is_managed_by_fsdp(layer):
        return "it is sharded, or has an attention that is not ours"
    body = inspect.unwrap(type(attention).forward)
    names = set(body.__code__.co_names)
    norms = {name: fusable(child_of(layer, name)) for name in (role.norm, role.mlp_norm)}
    norms |= {name: norm for name in (role.after_attention, role.after_mlp) if (norm := fusable(child_of(layer, name)))}
    norms |= {name: fusable(child_of(attention, name)) for name in names & {"q_norm", "k_norm"}}
    inputs, output = readers_of(attention, attends.inputs), readers_of(attention, ["o_proj"])
    if not (names <= _ATTENTION_NAMES and attends.rotary and unobserved(mlp) and all(norms.values())):
        return "a part of it is hooked, wrapped or not one that we know"
    inner = gates and gates.plan(mlp)
    if not (inputs and output) or (gates and not (inner and inner.inputs and inner.down)):
        return "a projection or the activation is hooked, wrapped or not one that we know"
    return LayerPlan(inspect.getmodule(body), inputs, output, inner, norms)


def why_not_attention(plan: LayerPlan, attention: Any, needed: frozenset[str]) -> str:
    """At this call. `needed` are the names that must not be in `skip`."""
    if skipped := needed & vars(attention)["_tilewright"].skip:
        return f"{min(skipped)} is named in skip"
    if attention.training and attention.attention_dropout:
        return "the attention has dropout"
    if not collects_nothing(attention):
        return "the attention is hooked or wrapped"
    function = plan.modeling.ALL_ATTENTION_FUNCTIONS.get_interface(attention.config._attn_implementation, None)
    return "" if is_stock_sdpa(function) and has_stock_rotary(plan.modeling) else "the attention is not ours"


def branch_step(layer: Any, name: str) -> Forward | None:
    """What the layer's attribute does to a branch's result; None if it does nothing."""
    if not name:
        return None
    step = getattr(layer, name)
    if not callable(step):
        return None if isinstance(step, (int, float)) and step == 1 else lambda x: x * step
    drops = isinstance(step, torch.nn.Module) and forward_origin(step) == "torch.nn.modules.dropout.Dropout.forward"
    idle = drops and not (step.p and step.training) and unobserved(step)
    return None if idle else step


def read_mlp(plan: LayerPlan, layer: Any) -> FeedForward | None:
    mlp, inner = children_of(layer)[layer._tilewright_role.mlp], plan.mlp
    if inner is None or inner.activation is None or changed(inner.role.assumes, mlp):
        return None
    first, down = read_projections(mlp, inner.inputs), read_projections(mlp, inner.down)
    return FeedForward(tuple(first), down[0], inner.activation) if first and down else None


def read_layer(plan: LayerPlan, layer: Any, role: Any, mlp: Any, window: Any, dtype: torch.dtype) -> Layer | None:
    """None if there is no `mlp`, a projection or a dropout must be called, or a norm is not in `dtype`."""
    attention, norms = children_of(layer)[role.attention], {}
    if changed(role.assumes, layer):
        return None
    for name, norm in plan.norms.items():
        owner = attention if name in ("q_norm", "k_norm") else layer
        norms[name] = parameters = norm.parameters(children_of(owner)[name])
        if norm.assumes and changed(norm.assumes, children_of(owner)[name]):
            return None
        if parameters.weight.dtype is not dtype or parameters.weight.ndim != 1:  # stock would promote or broadcast
            return None
    steps: list[Any] = []
    for name in (role.after_attention, role.after_mlp):
        step = None if branch_step(layer, name) is None else norms.get(name) or getattr(layer, name)
        if not (step is None or name in norms or isinstance(step, (int, float))):
            return None
        steps.append(step)
    inputs, output = read_projections(attention, plan.inputs), read_projections(attention, plan.output)
    if not (inputs and output and mlp):
        return None
    state = vars(attention)
    heads = attention.head_dim, state.get("num_key_value_heads", 0), norms.get("q_norm"), norms.get("k_norm")
    scores = bool(state.get("use_rope", True)), attention.scaling, window
    attends = SelfAttention(tuple(inputs), output[0], *heads, *scores)
    return Layer(norms[role.norm], attends, steps[0], norms[role.mlp_norm], mlp, steps[1])
