"""Decoder layers. A layer takes and returns the true hidden state, so every fusion stays inside it."""

import functools
import inspect
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tilewright._fused.block import worth_fusing
from tilewright._fused.norm import norm_and_project
from tilewright._fused.reference import NormParameters
from tilewright._models.assumptions import changed
from tilewright._models.attention import Attention
from tilewright._models.mixer import Mixer, is_masked
from tilewright._models.mlp import GatedMLP, MLPPlan, activated_times
from tilewright._models.norm import Norm, fusable
from tilewright._models.observers import keywords_unseen, unobserved
from tilewright._models.projections import Reader, any_adapted, read_projections, readers_of
from tilewright._models.settling import settled
from tilewright._models.small_batches import as_graph, runs_graphs
from tilewright._models.swapping import Forward, Role, active_role, with_body
from tilewright._models.tracer import OTHER_KEYWORDS
from tilewright._models.warming import warm_up
from tilewright._models.whole_layer import branch_step
from tilewright._ops.rms_norm import add_rms_norm, rms_norm
from tilewright._runtime import scope
from tilewright._runtime.torch_internals import submodule_of

_UNFUSED = "that needs plain norms and linear layers with no hook or wrapper, and no float16 residual"


class LayerInput(NamedTuple):
    """`h + norm(projection(activation(gate(h)) * argument))`, as in Gemma 4. All but the last name children."""

    gate: str
    activation: str
    projection: str
    norm: str
    argument: str

    def add(self, layer: Any, h: Tensor, given: Tensor) -> Tensor:
        names = self.gate, self.activation, self.projection, self.norm
        gate, activation, projection, norm = (submodule_of(layer, name) for name in names)
        return h + norm(projection(activated_times(activation, gate(h), given)))


@dataclass(frozen=True)
class DecoderLayer(Role):
    """`h = x + after_attention(attention(norm(x)))`, then `h + after_mlp(mlp(mlp_norm(h)))`.

    The first six fields name the layer's attributes. What comes after is a module, a factor, or nothing.
    """

    after_attention: str = ""
    mlp_norm: str = "post_attention_layernorm"
    after_mlp: str = ""
    norm: str = "input_layernorm"
    attention: str = "self_attn"
    mlp: str = "mlp"
    by_keyword: bool = True  # the attention gets its input as `hidden_states=`
    dropped: tuple[str, ...] = ()  # the layer's arguments that do not go on to the attention
    attention_pair: bool = True  # the attention returns its weights too
    mlp_result: str = ""  # "first" or "first of a tuple", where the MLP returns more than its result
    reshapes: bool = False  # the MLP's result, to the hidden state's shape
    layer_input: LayerInput | None = None  # a last branch
    factor: str = ""  # of the layer's result, in its dtype
    renamed: tuple[tuple[str, str], ...] = ()  # the layer's arguments that the attention gets under another name

    def ops(self, module: Any) -> tuple[str, ...]:
        return ("add_rms_norm",)

    def build(self, stock: Forward) -> Forward:
        named = [p for p in list(inspect.signature(stock).parameters.values())[1:] if p.kind is not p.VAR_KEYWORD]
        defaults = {each.name: each.default for each in named if each.default is not each.empty}
        order = [each.name for each in named]
        passed = [name for name in order[1:] if name not in self.dropped]

        def forward(layer: Any, *args: Any, **kwargs: Any) -> Tensor:
            options = {**defaults, **dict(zip(order, args, strict=False)), **kwargs}
            x = options.pop(order[0])
            extra: Any = self.layer_input and options[self.layer_input.argument]
            if OTHER_KEYWORDS in self.dropped:
                options = {name: options[name] for name in passed}
            elif self.dropped:
                options = {name: value for name, value in options.items() if name not in self.dropped}
            if runs_graphs(x) and (result := as_graph(layer, self, x, options)) is not None:
                return result
            if x.is_cuda and not torch.compiler.is_compiling():
                warm_up(layer, self, self._halves, x, options)
            result = self._halves(layer, x, options)
            if self.layer_input:
                result = self.layer_input.add(layer, result, extra)
            return (result * getattr(layer, self.factor)).to(result.dtype) if self.factor else result

        return with_body(stock, forward)

    def _halves(self, layer: Any, x: Tensor, options: dict[str, Any]) -> Tensor:
        for own, theirs in self.renamed:
            options[theirs] = options.pop(own)
        attention = submodule_of(layer, self.attention)
        stream, normed, projected = _before_attention(submodule_of(layer, self.norm), attention, x, options)
        if self.by_keyword:
            attended = attention(hidden_states=normed, **projected, **options)
        else:
            attended = attention(normed, **projected, **options)
        attended = attended[0] if self.attention_pair else attended
        del normed, projected  # or they would live through the MLP
        if self.after_attention and (after := branch_step(layer, self.after_attention)) is not None:
            attended = after(attended)
        norm, mlp = submodule_of(layer, self.mlp_norm), submodule_of(layer, self.mlp)
        after = branch_step(layer, self.after_mlp)
        if self.mlp_result or self.reshapes:
            after = functools.partial(self._update, after, stream)
        return _settled_feed_forward(norm, mlp).run(norm, mlp, attended, stream, after)

    def _update(self, after: Forward | None, stream: Tensor, result: Any) -> Tensor:
        if self.mlp_result == "first" or (self.mlp_result and isinstance(result, tuple)):
            result = result[0]
        if self.reshapes:
            result = result.view(stream.shape)
        return result if after is None else after(result)


def _norm_parameters(role: Norm | None, norm: Any, stream: Tensor) -> NormParameters | None:
    """If the norm may be bypassed, and would keep the stream's dtype."""
    if role is None or (role.assumes and changed(role.assumes, norm)):
        return None
    weight, eps, _ = parameters = role.parameters(norm)
    ordinary = weight.shape == stream.shape[-1:] and isinstance(eps, (float, int)) and eps >= 0
    return parameters if ordinary and (weight.dtype == stream.dtype or not role.promotes) else None


class AttentionPlan(NamedTuple):
    """Which modules of a layer's first half may be bypassed. A block still checks its tensors, and may decline."""

    norm: Norm | None
    inputs: tuple[Reader, ...]
    adapted: bool
    attention_is_ours: bool
    masks_its_input: bool  # before it projects it, as a mixer does


def _before_attention(
    norm: Any, attention: Any, x: Tensor, options: dict[str, Any]
) -> tuple[Tensor, Tensor, dict[str, Any]]:
    """`x`, `norm(x)`, and a keyword with the attention's projections if they were fused with the norm.

    Use this `x` from here on: its gradient is added inside the norm's backward.
    """
    plan = _settled_attention(norm, attention) if worth_fusing(x) else None
    if plan is None or not worth_fusing(x, plan.adapted) or (plan.masks_its_input and is_masked(options)):
        if parameters := _norm_parameters(_settled_norm(norm) if plan is None else plan.norm, norm, x):
            weight, eps, offset = parameters
            return x, rms_norm(x, weight, eps, weight_offset=offset), {}
    else:
        parameters = _norm_parameters(plan.norm, norm, x) if plan.inputs else None
        inputs = read_projections(attention, plan.inputs, x) if parameters else []
        if parameters and inputs and (fused := norm_and_project(x, None, parameters, inputs)):
            return fused.stream, fused.normed, {"tilewright_projected": fused.projected}
        if plan.attention_is_ours:
            scope.note(f"a norm was not fused with the attention's projections: {_UNFUSED}")
    return x, norm(x), {}


class FeedForwardPlan(NamedTuple):
    """The same for the second half. It is looked up after the attention, whose hooks may have added others."""

    norm: Norm | None
    mlp_is_ours: bool
    mlp: MLPPlan | None

    def run(self, norm: Any, mlp: Any, update: Tensor, stream: Tensor, after: Forward | None) -> Tensor:
        """`h + after(mlp(norm(h)))` for `h = stream + update`."""
        dtype = stream.dtype
        alike = update.shape == stream.shape and (
            update.dtype is dtype or torch.promote_types(update.dtype, dtype) is dtype
        )
        parameters = _norm_parameters(self.norm, norm, stream) if alike else None
        inner, fused = self.mlp, None
        if inner and inner.role.assumes and changed(inner.role.assumes, mlp):
            inner = None
        fusing = worth_fusing(stream, inner is None or inner.adapted)
        if parameters and fusing and inner and (inputs := read_projections(mlp, inner.inputs, stream)):
            if (whole := inner.whole(mlp, update, stream, parameters, inputs, after)) is not None:
                return whole
            fused = norm_and_project(update, stream, parameters, inputs)

        if fused:
            stream, normed, projected = fused
        else:
            if fusing and self.mlp_is_ours:
                scope.note(f"a norm was not fused with the MLP's projections: {_UNFUSED}")
            normed, stream = _add_and_normalize(norm, parameters, update, stream)
            if parameters is None:  # the norm was called
                inner = _settled_feed_forward(norm, mlp).mlp
                inner = None if inner and changed(inner.role.assumes, mlp) else inner
            projected, inner = inner.project(mlp, normed) if inner else ([], None)

        if inner and after is None:
            return inner.finish(mlp, projected, stream)
        update = inner.finish(mlp, projected) if inner else mlp(normed)
        return stream + (update if after is None else after(update))


def _plan_attention(norm: Any, attention: Any) -> AttentionPlan:
    role = active_role(attention, Attention) or active_role(attention, Mixer)
    takes_projected = role is not None and keywords_unseen(attention)
    inputs = readers_of(attention, role.inputs) if takes_projected else ()
    return AttentionPlan(fusable(norm), inputs, any_adapted(inputs), bool(role and role.inputs), type(role) is Mixer)


def _plan_feed_forward(norm: Any, mlp: Any) -> FeedForwardPlan:
    role = active_role(mlp, GatedMLP)
    inner = role.plan(mlp) if role is not None and unobserved(mlp) else None
    return FeedForwardPlan(fusable(norm), mlp_is_ours=role is not None, mlp=inner)


_settled_norm = settled(fusable)
_settled_attention, _settled_feed_forward = settled(_plan_attention), settled(_plan_feed_forward)


def _add_and_normalize(
    norm: Any, parameters: NormParameters | None, update: Tensor, stream: Tensor
) -> tuple[Tensor, Tensor]:
    if parameters is None:
        stream = stream + update
        return norm(stream), stream
    weight, eps, offset = parameters
    update = update if update.dtype is stream.dtype else update.to(stream.dtype)
    return add_rms_norm(update, stream, weight, eps, weight_offset=offset)
