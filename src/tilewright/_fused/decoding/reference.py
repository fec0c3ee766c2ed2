"""The decoding step in plain PyTorch."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tilewright._fused.decoding.dropout import SeededAdapter
from tilewright._fused.decoding.records import AnyCache, Decoder, DeltaCache, DeltaNet, LayerCache, Mixture, Rows
from tilewright._fused.layer import FeedForward, SelfAttention, Step
from tilewright._fused.projection import Projection, adapters_in, base_of
from tilewright._fused.reference import NormParameters
from tilewright._kernels import dropout
from tilewright._kernels.formats.operand import Operand
from tilewright._ops import gated
from tilewright._ops.experts.reference import moe_swiglu
from tilewright._ops.lora.reference import Adapter, update
from tilewright._ops.quantize.reference import values_of
from tilewright._ops.rms_norm.reference import rms_norm


def decode_step(
    tokens: Tensor, positions: Tensor, lengths: Tensor, slots: Tensor, decoder: Decoder, caches: Sequence[AnyCache]
) -> Tensor:
    """The logits after each row's token, which it adds to the caches."""
    idle, embedding = lengths < 0, decoder.embedding
    tokens, positions, slots = (each.masked_fill(idle, 0).long() for each in (tokens, positions, slots))
    rows = Rows(tokens, positions, lengths.long(), slots)
    stream = (values_of(embedding) if isinstance(embedding, Operand) else embedding)[tokens]
    stream = stream.to(decoder.stream_dtype) * decoder.embedding_scale
    for layer, cache in zip(decoder.layers, caches, strict=True):
        mix: Any = _recur if isinstance(layer.attention, DeltaNet) else _attend
        attended = mix(_take(layer.norm, stream).to(decoder.dtype), layer.attention, cache, rows)
        stream = stream + _take(layer.after_attention, attended)
        mixed = _feed_forward(_take(layer.mlp_norm, stream).to(decoder.dtype), layer.mlp, rows)
        stream = stream + _take(layer.after_mlp, mixed)
    logits = _project(_take(decoder.norm, stream).to(decoder.dtype), decoder.head, rows) / decoder.divisor
    return logits if decoder.softcap is None else (logits / decoder.softcap).tanh() * decoder.softcap


def _take(step: Step, x: Tensor) -> Tensor:
    if isinstance(step, NormParameters):
        return rms_norm(x, step.weight, step.eps, weight_offset=step.offset)
    return x if step is None else x * step


def _project(x: Tensor, projection: Projection, rows: Rows) -> Tensor:
    y = base_of(projection).reference(x)
    for adapter in adapters_in(projection):
        kept = x
        if isinstance(adapter, SeededAdapter):
            places = rows.slots[:, None], rows.lengths[:, None], x.shape[1]
            kept = x.where(dropout.survives(adapter.seed, *places, adapter.dropout_p), 0)
        y = y + update(kept, Adapter(*adapter[:4]), None)
    return y


def _rotated(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
    half, axis = cos.shape[-1], -1 if interleaved else -2
    first, second = x[..., : 2 * half].unflatten(-1, (half, 2) if interleaved else (2, half)).unbind(axis)
    turned = torch.stack([first * cos - second * sin, second * cos + first * sin], axis).flatten(-2)
    return torch.cat([turned, x[..., 2 * half :]], -1).to(x.dtype)


def _owners(rows: Rows, slots: int) -> tuple[Tensor, Tensor]:
    """Whether each slot has a row that is not idle, and which."""
    owns = (rows.slots == torch.arange(slots, device=rows.slots.device)[:, None]) & (rows.lengths >= 0)
    return owns.any(1), owns.int().argmax(1)


def _attend(x: Tensor, attention: SelfAttention, cache: LayerCache, rows: Rows) -> Tensor:
    heads = torch.cat([_project(x, each, rows) for each in attention.inputs], 1).unflatten(1, (-1, attention.head_dim))
    kv_heads, capacity = attention.kv_heads, cache.keys.shape[2]
    q, k, v = heads.split([heads.shape[1] - 2 * kv_heads, kv_heads, kv_heads], 1)
    if attention.gated:
        q, gates = q[:, ::2], q[:, 1::2]
    q, k = _take(attention.q_norm, q), _take(attention.k_norm, k)
    if attention.rotates:
        cos, sin = cache.cos[rows.positions, None], cache.sin[rows.positions, None]
        q, k = (_rotated(each, cos, sin, attention.interleaved) for each in (q, k))

    lengths, places = rows.lengths[:, None], torch.arange(capacity, device=x.device)
    ages = (lengths - places) % capacity  # of the token at each place
    owned, owner = _owners(rows, len(cache.keys))
    written = (owned[:, None] & (ages[owner] == 0))[:, None, :, None]
    for stored, new in ((cache.keys, k), (cache.values, v)):
        stored.copy_(torch.where(written, new[owner, :, None], stored))

    seen = (ages <= lengths.clamp(0, attention.window[0] if attention.window else None))[:, None, None]
    keys, values = cache.keys[rows.slots], cache.values[rows.slots].masked_fill(~seen.mT, 0)
    wide = torch.promote_types(x.dtype, torch.float32)
    scores = (q.unflatten(1, (kv_heads, -1)).to(wide) @ keys.mT.to(wide)) * attention.scale
    if attention.softcap is not None:
        scores = (scores / attention.softcap).tanh() * attention.softcap
    scores = scores.masked_fill(~seen, -torch.inf)
    if attention.sinks is not None:
        scores = torch.cat([scores, attention.sinks.to(wide).view(kv_heads, -1, 1).expand(len(x), -1, -1, -1)], -1)
    attended = (scores.softmax(-1)[..., :capacity].to(x.dtype) @ values).flatten(1)
    return _project(attended * gates.flatten(1).sigmoid() if attention.gated else attended, attention.output, rows)


def _convolve(x: Tensor, net: DeltaNet, recent: Tensor, rows: Rows) -> Tensor:
    wide, width = torch.promote_types(x.dtype, torch.float32), recent.shape[1]
    ages = (rows.lengths[:, None] - torch.arange(width, device=x.device)) % width
    window = torch.where((ages == 0)[:, :, None], x[:, None], recent[rows.slots])
    owned, owner = _owners(rows, len(recent))
    recent.copy_(torch.where(owned[:, None, None], window[owner], recent))
    y = (window.to(wide) * net.taps.T[width - 1 - ages].to(wide)).sum(1)
    return torch.nn.functional.silu(y if net.taps_bias is None else y + net.taps_bias)


def _recur(x: Tensor, net: DeltaNet, cache: DeltaCache, rows: Rows) -> Tensor:
    projected = torch.cat([_project(x, each, rows) for each in net.inputs], 1)
    heads, group = torch.arange(net.key_heads, device=x.device)[:, None], net.value_heads // net.key_heads
    *inputs, z, b, a = (
        projected[:, (start + heads * stride + torch.arange(share, device=x.device)).flatten()]
        for (start, stride), share in zip(net.layout, net.shares, strict=True)
    )
    mixed = _convolve(torch.cat(inputs, 1), net, cache.recent, rows)
    q, k, v = mixed.split([each.shape[1] for each in inputs], 1)
    q, k = (each.unflatten(1, (-1, net.key_dim)).repeat_interleave(group, 1) for each in (q, k))
    q, k = ((each * (each.square().sum(-1, keepdim=True) + 1e-6).rsqrt())[..., None] for each in (q, k))
    v, z = (each.to(mixed.dtype).unflatten(1, (-1, net.value_dim)) for each in (v, z))
    g = -net.a_log.to(v.dtype).exp() * torch.nn.functional.softplus(a.to(v.dtype) + net.dt_bias)

    state = cache.state[rows.slots] * g.exp()[..., None, None]
    state = state + k * (b.to(v.dtype).sigmoid()[..., None] * (v - (state * k).sum(2)))[:, :, None]
    owned, owner = _owners(rows, len(cache.state))
    cache.state.copy_(torch.where(owned[:, None, None, None], state[owner], cache.state))
    y = _take(net.norm, (state * q).sum(2) * net.key_dim**-0.5) * torch.nn.functional.silu(z)
    return _project(y.flatten(1).to(x.dtype), net.output, rows)


def _feed_forward(x: Tensor, mlp: Any, rows: Rows) -> Tensor:
    if isinstance(mlp, Mixture):
        logits = _project(x, mlp.router, rows)
        weights, chosen = logits.softmax(-1, torch.promote_types(x.dtype, torch.float32)).topk(mlp.top_k)
        weights = weights / weights.sum(-1, keepdim=True) if mlp.normalizes else weights
        routed = moe_swiglu(x, mlp.gate_up, None, mlp.down, chosen, weights)
        if mlp.shared is None:
            return routed
        shared = _feed_forward(x, mlp.shared, rows)
        return routed + (shared if mlp.shared_gate is None else _project(x, mlp.shared_gate, rows).sigmoid() * shared)
    assert isinstance(mlp, FeedForward)
    gate, *up = [_project(x, each, rows) for each in mlp.inputs]
    return _project(gated.ACTIVATIONS[mlp.activation].reference(gate, *up), mlp.output, rows)
