"""Whether a decoder, its caches and a batch fit each other. The kernels trust what passes."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from tilewright._fused.decoding.records import (
    AnyCache,
    Decoder,
    DeltaCache,
    DeltaNet,
    LayerCache,
    Mixture,
    Rows,
    heads_of,
    outputs_of,
)
from tilewright._fused.layer import Layer, SelfAttention, Step
from tilewright._fused.projection import Dense, Projection, Quantized, adapters_in, base_of
from tilewright._fused.reference import NormParameters
from tilewright._kernels.formats.operand import Operand
from tilewright._ops.quantize.tensor import TransposedQuantized
from tilewright._runtime.checks import KERNEL_DTYPES

_MOST_HEAD_DIM, _MOST_GROUP, _MOST_WIDTH, _MOST_EXPERTS, _MOST_TOP_K = 256, 128, 16384, 1024, 16
_MOST_DELTA_INPUTS, _MOST_TAPS = 4, 8


def tensors_in(record: Any) -> list[Tensor]:
    found: list[Tensor] = []
    waiting = [record]
    while waiting:
        if (each := waiting.pop()) is None:
            continue
        if isinstance(each, (tuple, list)):
            waiting += (each.router, each.stacks, each.shared, each.shared_gate) if type(each) is Mixture else each
        elif isinstance(each, Tensor):
            found.append(each)
    return found


def why_unfit(decoder: Decoder) -> str:
    """Empty if the kernels can run it, given contiguous tensors on one device."""
    dtype, embedding, width = decoder.dtype, decoder.embedding, decoder.norm.weight.numel()
    if dtype not in KERNEL_DTYPES or decoder.stream_dtype not in (dtype, torch.float32):
        return f"its products are {dtype} and its hidden state {decoder.stream_dtype}"
    if not (0 < width <= _MOST_WIDTH and decoder.layers):
        return f"it has no layers, or is wider than {_MOST_WIDTH}"
    if _shape(embedding, decoder.stream_dtype)[1:] != (width,) or not _shape(embedding, decoder.stream_dtype)[0]:
        return "its embedding does not fit its layers"
    if not (_step_fits(decoder.norm, width) and _outputs([decoder.head], width, dtype)):
        return "its head does not fit its layers"
    for number, layer in enumerate(decoder.layers):
        for part in _unfit_parts(layer, width, dtype):
            return f"layer {number} has {part} of a shape or a dtype that the step does not take"
    return ""


def _shape(matrix: Tensor | Operand, dtype: torch.dtype) -> tuple[int, ...]:
    """Empty for a tensor of another dtype."""
    if isinstance(matrix, Operand):
        return (*matrix.data.shape[:-1], matrix.width) if matrix.nesting is None else ()
    return tuple(matrix.shape) if matrix.dtype is dtype else ()


def _step_fits(step: Step, width: int) -> bool:
    if not isinstance(step, NormParameters):
        return step is None or isinstance(step, (int, float))
    plain = isinstance(step.eps, (int, float)) and step.eps >= 0
    return plain and step.weight.shape == (width,) and step.weight.dtype in KERNEL_DTYPES


def _outputs(projections: Sequence[Projection], inputs: int, dtype: torch.dtype) -> int:
    """Of them all; 0 if one does not fit."""
    total = 0
    for each in projections:
        base = base_of(each)
        if not (type(base) in (Dense, Quantized) and _shape(base.matrix(), dtype)):
            return 0
        if not (outputs := each.outputs_for(inputs)) or not (base.bias is None or base.bias.dtype in KERNEL_DTYPES):
            return 0
        for adapter in adapters_in(each):
            if not (KERNEL_DTYPES.issuperset((adapter.a.dtype, adapter.b.dtype)) and 0 <= adapter.dropout_p <= 1):
                return 0
        total += outputs
    return total


def _unfit_parts(layer: Layer, width: int, dtype: torch.dtype) -> Iterator[str]:
    attention, mlp = layer.attention, layer.mlp
    if not all(
        _step_fits(step, width) for step in (layer.norm, layer.after_attention, layer.mlp_norm, layer.after_mlp)
    ):
        yield "a norm"
    if not isinstance(attention, DeltaNet):
        yield from _unfit_attention(attention, width, dtype)
    elif not _delta_net_fits(attention, width, dtype):
        yield "a delta net"
    if not (_experts_fit if isinstance(mlp, Mixture) else _mlp_fits)(mlp, width, dtype):
        yield "an MLP"
    if isinstance(mlp, Mixture) and not _shared_expert_fits(mlp, width, dtype):
        yield "a shared expert"


def _unfit_attention(attention: SelfAttention, width: int, dtype: torch.dtype) -> Iterator[str]:
    head_dim, kv_heads, outputs = attention.head_dim, attention.kv_heads, _outputs(attention.inputs, width, dtype)
    if not (0 < head_dim <= _MOST_HEAD_DIM and kv_heads > 0 and outputs and outputs % head_dim == 0):
        yield "an attention"
    heads, sizes = heads_of(attention), [outputs_of(each) for each in attention.inputs[1:]]
    grouped = 0 < heads <= _MOST_GROUP * kv_heads and heads % kv_heads == 0 and sizes in ([], [kv_heads * head_dim] * 2)
    whole = outputs == ((1 + attention.gated) * heads + 2 * kv_heads) * head_dim
    if not (grouped and whole and _outputs([attention.output], heads * head_dim, dtype) == width):
        yield "an attention"
    for norm in (attention.q_norm, attention.k_norm):
        if not (norm is None or (isinstance(norm, NormParameters) and _step_fits(norm, head_dim))):
            yield "a norm of q or k"
    if not (attention.softcap is None or 0 < attention.softcap < math.inf):
        yield "a soft cap"
    if (sinks := attention.sinks) is not None and not (sinks.shape == (heads,) and sinks.dtype in KERNEL_DTYPES):
        yield "sinks"
    if attention.window is not None and attention.window[0] < 0:
        yield "a window"


def _delta_net_fits(net: DeltaNet, width: int, dtype: torch.dtype) -> bool:
    if not (isinstance(net.norm, NormParameters) and _step_fits(net.norm, net.value_dim)):
        return False
    keys, values = net.key_heads, net.value_heads
    if not (
        0 < keys <= values
        and values % keys == 0
        and all(0 < each <= _MOST_HEAD_DIM for each in (net.key_dim, net.value_dim))
    ):
        return False
    channels, outputs = keys * sum(net.shares[:3]), _outputs(net.inputs, width, dtype)
    vectors = [(net.a_log, values), (net.dt_bias, values), (net.taps_bias, channels)]
    return (
        len(net.inputs) <= _MOST_DELTA_INPUTS
        and all(
            start >= 0 and stride >= 0 and start + (keys - 1) * stride + share <= outputs
            for (start, stride), share in zip(net.layout, net.shares, strict=True)
        )
        and all(each is None or (each.shape == (size,) and each.dtype in KERNEL_DTYPES) for each, size in vectors)
        and net.taps.ndim == 2
        and net.taps.dtype in KERNEL_DTYPES
        and net.taps.shape[0] == channels
        and 0 < net.taps.shape[1] <= _MOST_TAPS
        and _outputs([net.output], values * net.value_dim, dtype) == width
    )


def _mlp_fits(mlp: Any, width: int, dtype: torch.dtype) -> bool:
    hidden, odd = divmod(_outputs(mlp.inputs, width, dtype), 2)
    halves = hidden and not odd and [outputs_of(each) for each in mlp.inputs] in ([2 * hidden], [hidden] * 2)
    return bool(halves) and _outputs([mlp.output], hidden, dtype) == width


def _experts_fit(mlp: Any, width: int, dtype: torch.dtype) -> bool:
    if not all(isinstance(each, (Tensor, TransposedQuantized)) for each in (mlp.gate_up, mlp.down)):
        return False
    experts, (gate_up, down) = _outputs([mlp.router], width, dtype), [_shape(each, dtype) for each in mlp.stacks]
    chooses = experts <= _MOST_EXPERTS and 0 < mlp.top_k <= min(experts, _MOST_TOP_K)
    shaped = len(down) == 3 and down[2] > 0 and down[:2] == (experts, width)
    return chooses and shaped and gate_up == (experts, 2 * down[2], width)


def _shared_expert_fits(mlp: Mixture, width: int, dtype: torch.dtype) -> bool:
    if mlp.shared is None:
        return mlp.shared_gate is None
    return _mlp_fits(mlp.shared, width, dtype) and (
        mlp.shared_gate is None or _outputs([mlp.shared_gate], width, dtype) == 1
    )


def why_unfit_batch(decoder: Decoder, rows: Rows, caches: Sequence[AnyCache]) -> str:
    """For a decoder that fits."""
    layouts = [(each.shape, each.dtype) for each in rows]
    shape = (rows.tokens.numel(),)
    if not rows.tokens.numel() or layouts != [(shape, torch.int64), *[(shape, torch.int32)] * 3]:
        return "the rows must be vectors of one length: int64 tokens, and the rest int32"
    if len(caches) != len(decoder.layers):
        return f"there are {len(caches)} caches for {len(decoder.layers)} layers"
    for number, (layer, cache) in enumerate(zip(decoder.layers, caches, strict=True)):
        unfit = _unfit_states if isinstance(layer.attention, DeltaNet) else _unfit_keys
        if part := unfit(layer.attention, cache, decoder.dtype):
            return f"the {part} of layer {number} do not fit it"
    return ""


def _unfit_keys(attention: Any, cache: AnyCache, dtype: torch.dtype) -> str:
    if not isinstance(cache, LayerCache):
        return "keys or values"
    (keys, values, cos, sin), heads = cache, (attention.kv_heads, attention.head_dim)
    stores = keys.ndim == 4 and keys.shape[1::2] == heads and keys.shape == values.shape and keys.numel()
    if not (stores and keys.dtype is values.dtype is dtype):
        return "keys or values"
    turns = cos.ndim == 2 and cos.numel() and cos.shape == sin.shape and 2 * cos.shape[1] <= heads[1]
    return "" if turns and cos.dtype is sin.dtype and cos.dtype in KERNEL_DTYPES else "rotary tables"


def _unfit_states(net: Any, cache: AnyCache, dtype: torch.dtype) -> str:
    if not (isinstance(cache, DeltaCache) and cache.state.numel()):
        return "states"
    slots = cache.state.shape[:1]
    expected = (
        ((*slots, *net.taps.shape[::-1]), dtype),
        ((*slots, net.value_heads, net.key_dim, net.value_dim), torch.float32),
    )
    return "" if tuple((each.shape, each.dtype) for each in cache) == expected else "states"
