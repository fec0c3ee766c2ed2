"""Decoder layers. A layer takes and returns the true hidden state, so every fusion stays inside it."""

import inspect
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from tilewright._fused.norm import norm_and_project
from tilewright._fused.products import worth_fusing
from tilewright._models.attention import Attention
from tilewright._models.mlp import GatedMLP
from tilewright._models.norm import bypassable
from tilewright._models.observers import forward_origin, keywords_unseen, unobserved
from tilewright._models.projections import bare_projections
from tilewright._models.swapping import Forward, Role, active_role, with_body
from tilewright._ops.rms_norm import add_rms_norm
from tilewright._runtime import scope

_UNFUSED = "that needs plain norms and linear layers with no hook or wrapper, and no float16 residual"


@dataclass(frozen=True)
class DecoderLayer(Role):
    """`h = x + after_attention(attention(norm(x)))`, then `h + after_mlp(mlp(mlp_norm(h)))`.

    The fields name the layer's attributes. What comes after is a module, a factor, or nothing.
    """

    after_attention: str = ""
    mlp_norm: str = "post_attention_layernorm"
    after_mlp: str = ""

    def ops(self, module: Any) -> tuple[str, ...]:
        return ("add_rms_norm",)

    def expected_names(self) -> frozenset[str]:
        return frozenset(("input_layernorm", "self_attn", self.after_attention, self.mlp_norm, "mlp", self.after_mlp))

    def build(self, stock: Forward) -> Forward:
        # After self and hidden_states, the named parameters all go on to the attention module.
        named = [p for p in list(inspect.signature(stock).parameters.values())[2:] if p.kind is not p.VAR_KEYWORD]
        defaults = {
            parameter.name: parameter.default for parameter in named if parameter.default is not parameter.empty
        }
        order = [parameter.name for parameter in named]

        def forward(layer: Any, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Tensor:
            options = {**defaults, **dict(zip(order, args, strict=False)), **kwargs}
            stream, attended = attend(layer.input_layernorm, layer.self_attn, hidden_states, options)
            if (after := _step(layer, self.after_attention)) is not None:
                attended = after(attended)
            norm = getattr(layer, self.mlp_norm)
            return feed_forward(norm, layer.mlp, attended, stream, _step(layer, self.after_mlp))

        return with_body(stock, forward)


def _step(layer: Any, name: str) -> Forward | None:
    """What the layer's attribute does to a branch's result; None if it does nothing."""
    if not name:
        return None
    step = getattr(layer, name)
    if not callable(step):
        return None if isinstance(step, (int, float)) and step == 1 else lambda x: x * step
    drops = isinstance(step, torch.nn.Module) and forward_origin(step) == "torch.nn.modules.dropout.Dropout.forward"
    idle = drops and not (step.p and step.training) and unobserved(step)
    return None if idle else step


def _norm_constants(norm: Any, stream: Tensor) -> tuple[Tensor, float, float] | None:
    """The norm's weight, eps and offset, if it may be bypassed and would keep the stream's dtype."""
    role = bypassable(norm)
    if role is None:
        return None
    weight, eps, _ = constants = role.constants(norm)
    ordinary = weight.shape == stream.shape[-1:] and isinstance(eps, (float, int)) and eps >= 0
    return constants if ordinary and (weight.dtype == stream.dtype or not role.promotes) else None


def attend(norm: Any, attention: Any, x: Tensor, options: dict[str, Any]) -> tuple[Tensor, Tensor]:
    """(`x`, `attention(norm(x))`). Use this `x` from here on: its gradient is added inside the norm's backward."""
    fusing = worth_fusing(x)
    role = fusing and active_role(attention, Attention)
    if role and keywords_unseen(attention):
        constants, projections = _norm_constants(norm, x), bare_projections(attention, role.inputs)
        if constants and projections and (fused := norm_and_project(x, None, *constants, projections)):
            return fused[0], attention(hidden_states=fused[1], tilewright_projected=fused[2:], **options)[0]
    if fusing:
        scope.note(f"a norm was not fused with the attention's projections: {_UNFUSED}")
    return x, attention(hidden_states=norm(x), **options)[0]


def feed_forward(norm: Any, mlp: Any, update: Tensor, stream: Tensor, after: Forward | None) -> Tensor:
    """`h + after(mlp(norm(h)))` for `h = stream + update`."""
    keeps_dtype = torch.promote_types(update.dtype, stream.dtype) == stream.dtype
    constants = _norm_constants(norm, stream) if keeps_dtype and update.shape == stream.shape else None
    role = active_role(mlp, GatedMLP)
    inside_mlp = role is not None and unobserved(mlp) and role.fusable(mlp)
    projections = constants and inside_mlp and worth_fusing(stream) and bare_projections(mlp, role.inputs)

    if (
        constants
        and projections
        and after is None
        and (whole := role.whole(mlp, update, stream, constants, projections)) is not None
    ):
        return whole
    if constants and projections and (fused := norm_and_project(update, stream, *constants, projections)):
        stream, normed, *projected = fused
    else:
        if role is not None and worth_fusing(stream):
            scope.note(f"a norm was not fused with the MLP's projections: {_UNFUSED}")
        if constants:
            weight, eps, offset = constants
            normed, stream = add_rms_norm(update.to(stream.dtype), stream, weight, eps, weight_offset=offset)
        else:
            stream = stream + update
            normed = norm(stream)
        projected = role.project(mlp, normed) if inside_mlp else []

    if inside_mlp and after is None:
        return role.finish(mlp, projected, stream)
    update = role.finish(mlp, projected) if inside_mlp else mlp(normed)
    return stream + (update if after is None else after(update))
