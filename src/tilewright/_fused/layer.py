"""A whole decoder layer on packed sequences, as a function of its arguments and nothing else."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tilewright._fused.block import leaving_unfinished
from tilewright._fused.gate import GATE_AND_PROJECT
from tilewright._fused.linear import PROJECT
from tilewright._fused.norm import NORM_AND_PROJECT
from tilewright._fused.projection import Projection
from tilewright._fused.reference import NormParameters
from tilewright._ops.attention import attention_varlen
from tilewright._ops.rms_norm import rms_norm
from tilewright._ops.rope import rope

Step = NormParameters | float | None  # what is done to a tensor: a norm, a factor, or nothing


class SelfAttention(NamedTuple):
    inputs: tuple[Projection, ...]  # q, k and v, or [q | k | v]
    output: Projection
    head_dim: int
    kv_heads: int  # read only for [q | k | v]
    q_norm: Step
    k_norm: Step
    rotates: bool
    scale: float
    window: tuple[int, int] | None
    # Only the decoding step takes these.
    interleaved: bool = False  # element 2i of a head turns with 2i + 1
    softcap: float | None = None
    sinks: Tensor | None = None  # (heads,)
    gated: bool = False  # each head of q is followed by as many gates, whose sigmoids multiply the head's result


class FeedForward(NamedTuple):
    inputs: tuple[Projection, ...]  # gate and up, or [gate | up]
    output: Projection
    activation: int


class Layer(NamedTuple):
    """`h = x + after_attention(attention(norm(x)))`, then `h + after_mlp(mlp(mlp_norm(h)))`."""

    norm: NormParameters
    attention: Any  # a `SelfAttention`; for the decoding step, also a `DeltaNet`
    after_attention: Step
    mlp_norm: NormParameters
    mlp: Any  # a `FeedForward`; for the decoding step, also a `Mixture`
    after_mlp: Step

    @property
    def projections(self) -> Sequence[Projection]:
        return *self.attention.inputs, self.attention.output, *self.mlp.inputs, self.mlp.output

    @property
    def tensors(self) -> list[Tensor]:
        attention = self.attention
        steps = self.norm, attention.q_norm, attention.k_norm, self.after_attention, self.mlp_norm, self.after_mlp
        found = [step.weight for step in steps if type(step) is NormParameters]
        return found + [tensor for each in self.projections for tensor in each.tensors if tensor is not None]


class Tokens(NamedTuple):
    x: Tensor  # (1, T, H)
    cos: Tensor  # (1, T, R)
    sin: Tensor
    boundaries: Tensor  # cu_seqlens


def decoder_layer(tokens: Tokens, layer: Layer, *, for_backward: bool = False) -> Tensor:
    """With `for_backward`, the result has its autograd graph but may not have its values."""
    stream, _, projected = NORM_AND_PROJECT.function(tokens.x, None, layer.norm, layer.attention.inputs)
    attended = _take(layer.after_attention, _attend(projected, tokens, layer.attention))
    stream, _, (gate, *up) = NORM_AND_PROJECT.function(attended, stream, layer.mlp_norm, layer.mlp.inputs)
    rest = gate, up[0] if up else None, layer.mlp.activation, layer.mlp.output
    if layer.after_mlp is not None:
        return stream + _take(layer.after_mlp, GATE_AND_PROJECT.function(*rest, None))
    with leaving_unfinished(for_backward):
        return GATE_AND_PROJECT.function(*rest, stream)


def _take(step: Step, x: Tensor) -> Tensor:
    if isinstance(step, NormParameters):
        return rms_norm(x, step.weight, step.eps, weight_offset=step.offset)
    return x if step is None else x * step


def _attend(projected: Sequence[Tensor], tokens: Tokens, attention: SelfAttention) -> Tensor:
    heads = [each.unflatten(2, (-1, attention.head_dim)) for each in projected]
    if len(heads) == 1:
        kv_heads = attention.kv_heads
        heads = list(torch.split(heads[0], [heads[0].shape[2] - 2 * kv_heads, kv_heads, kv_heads], 2))
    q, k, v = heads
    q, k = _take(attention.q_norm, q), _take(attention.k_norm, k)
    if attention.rotates:
        q, k = (each.transpose(1, 2) for each in rope(q.transpose(1, 2), k.transpose(1, 2), tokens.cos, tokens.sin))
    q, k, v = q.squeeze(0), k.squeeze(0), v.squeeze(0)
    sequences = tokens.boundaries, tokens.boundaries, len(q), len(q)
    out = attention_varlen(q, k, v, *sequences, is_causal=True, scale=attention.scale, window=attention.window)
    return PROJECT.function(out.view(1, len(q), -1), attention.output)
