"""A patched language model as the decoding step's record. It is read for each call, and so is never stale."""

import math
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from tilewright._fused.decoding.fit import tensors_in, why_unfit
from tilewright._fused.decoding.records import Decoder, DeltaNet, Mixture, outputs_of
from tilewright._fused.layer import FeedForward, Layer
from tilewright._fused.projection import Dense, LoRA, Projection, Quantized, adapters_in, base_of
from tilewright._models.assumptions import changed
from tilewright._models.experts import Experts
from tilewright._models.experts_interface import activations_of, weights_of
from tilewright._models.experts_lora import ExpertsBlock, acting_experts, why_not_experts
from tilewright._models.generation.delta_nets import read_delta_layer
from tilewright._models.generation.routers import Routing, routing_of
from tilewright._models.generation.structure import embedding_scale, structure_of
from tilewright._models.head import CausalLM
from tilewright._models.head_layer import parts_of
from tilewright._models.head_reading import read_call, read_head
from tilewright._models.layer import DecoderLayer
from tilewright._models.lora import is_lora
from tilewright._models.mixer import Mixer
from tilewright._models.mlp import GatedMLP
from tilewright._models.norm import fusable
from tilewright._models.observers import collects_nothing, forward_origin, origin, unobserved
from tilewright._models.padding_backbone import Backbone
from tilewright._models.projections import is_linear, read_projections, readers_of, reading_inside
from tilewright._models.quantized_bnb import FourBit
from tilewright._models.quantized_weight import is_matrix
from tilewright._models.recognition.backbones import RECURRENT, SLIDING, Signature, has_stock_masks
from tilewright._models.recognition.rotations import Form
from tilewright._models.recognition.tokenwise import at
from tilewright._models.settling import child_of
from tilewright._models.swapping import active_role
from tilewright._models.whole_layer import (
    LayerPlan,
    layer_around,
    plan_layer,
    read_attention,
    read_gated_mlp,
    read_layer,
    read_mlp,
)
from tilewright._runtime.layout import product_dtype
from tilewright._runtime.registry import PLAIN_TYPES
from tilewright._runtime.torch_internals import (
    GRAD_MODE_DECORATORS,
    children_of,
    has_global_forward_hooks,
    is_call_intercepted,
    is_compiled,
    is_managed_by_fsdp,
    own_forward_hooks,
    parameter_of,
)

_NEEDED = frozenset(("attention", "rope"))  # among the names in `skip`
_UNKNOWN = "is hooked, wrapped or not one that we know"
_MUST_BE_CALLED = "a norm has another dtype, or a projection or a dropout must be called"

_Found = TypeVar("_Found")


class _DeclinedError(Exception):
    """Says why."""


class Reading(NamedTuple):
    decoder: Decoder
    backbone: Any
    names: Backbone  # its role as at the start: another thread may unpatch the model
    head: Any
    wrappers_look: bool  # as in `Structure`
    inputs: frozenset[str]  # the names of those that it was read for. Any beyond the step's own, it ignores
    rotaries: tuple[Any, ...]
    forms: tuple[Form | None, ...]  # of each layer's rotation
    position_rows: tuple[int, ...] = ()  # the sizes that the call's positions have before (B, S)


def read_model(model: Any, inputs: Signature) -> Reading | str:
    """Under the current autocast; or why the step cannot stand in for the model's `forward` on such `inputs`.

    Hooks and wrappers on `model` itself are the caller's to judge. Weights of another dtype than the products' are
    copied, and so are nested scales. The others stay alive whatever is later assigned to a parameter's `data`.
    """
    try:
        with torch.no_grad():
            reading = _read(model, inputs)
    except _DeclinedError as declined:
        return str(declined)
    tensors = tensors_in(decoder := reading.decoder)
    if not PLAIN_TYPES.issuperset(map(type, tensors)):
        return "a parameter is sharded, or quantized by another library"
    if len(devices := {each.device for each in tensors}) > 1:
        return "the model lies on several devices"
    if not all(map(Tensor.is_contiguous, tensors)):
        return "a parameter is not contiguous"
    if devices.pop().type not in ("cpu", "cuda"):
        return "the model is on no CPU or GPU"
    return why_unfit(decoder) or reading._replace(decoder=_aliased(decoder))


def window_of(layer: Layer) -> tuple[int, int] | None:
    return None if type(layer.attention) is DeltaNet else layer.attention.window


def _aliased(record: Any) -> Any:
    """A graph holds addresses, which `model.to` in another thread would free."""
    if type(record) is tuple:
        return tuple(map(_aliased, record))
    if isinstance(record, tuple) and hasattr(record, "_fields"):
        return type(record)(*map(_aliased, record))
    return record.detach() if type(record) is torch.nn.Parameter else record


def _found(result: _Found | str) -> _Found:
    if isinstance(result, str):
        raise _DeclinedError(result)
    return result


def _is_unwatched(module: Any) -> bool:
    """Older releases put `no_grad` around a rotary module's `forward`."""
    forward: Any = type(module).forward
    if getattr(forward, "__globals__", {}).get("__name__") == GRAD_MODE_DECORATORS:
        return bool(origin(forward.__wrapped__)) and unobserved(module)
    return bool(forward_origin(module)) and unobserved(module)


def _read(model: Any, inputs: Signature) -> Reading:
    if (role := active_role(model, CausalLM)) is None:
        raise _DeclinedError("the model is not patched")
    head = _found(read_head(model))
    if read_call(model, role.head, {name: True if each is True else ... for name, each in inputs}).plain is None:
        raise _DeclinedError(f"its forward does not just pass on {', '.join(dict(inputs))}")
    structure = _found(structure_of(model, head.backbone, inputs))
    backbone = at(model, structure.backbone)
    config, names = backbone.config, backbone._tilewright_role
    for path in (*structure.wrappers, structure.backbone, *structure.rotaries):
        if not _is_unwatched(at(model, path)):
            raise _DeclinedError(f"{'.'.join(path)} is hooked or wrapped")
    if not getattr(config, "is_causal", True):
        raise _DeclinedError("the attention is not causal")
    if (norm := fusable(last := child_of(backbone, names.norm))) is None or changed(norm.assumes, last):
        raise _DeclinedError(f"the last norm {_UNKNOWN}")

    embedding, scale = _embedding(at(model, structure.embedding))
    if math.isnan(scale := scale * math.prod(each.read(model) for each in structure.factors)):
        raise _DeclinedError("the embedding's scale is not a number")
    stream_dtype, dtype = embedding.dtype, product_dtype(embedding)
    width = norm.parameters(last).weight.numel()
    layers: list[tuple[Layer, Form | None]] = []
    for number, (path, mask) in enumerate(zip(structure.layers, structure.masks, strict=True)):
        try:
            if mask == RECURRENT:
                layers.append((_delta_layer(at(model, path), number, width, stream_dtype, dtype), None))
            else:
                window = (config.sliding_window - 1, 0) if mask == SLIDING else None
                layers.append(_layer(at(model, path), number, window, stream_dtype, dtype))
        except _DeclinedError as declined:
            raise _DeclinedError(f"in layer {number}, {declined}") from None
    if not has_stock_masks(backbone):
        raise _DeclinedError("transformers' mask functions are replaced")
    head_layer = model.get_submodule(head.layer)
    decoder = Decoder(
        dtype,
        stream_dtype,
        embedding.operand if is_matrix(embedding, transposed=False) else embedding,
        scale,
        tuple(layer for layer, _ in layers),
        norm.parameters(last),
        _prepared(_head(model, head_layer), dtype, stream_dtype),
        head.divisor,
        head.softcap,
    )
    rotaries = tuple(at(model, path) for path in structure.rotaries)
    forms, given = tuple(form for _, form in layers), frozenset(dict(inputs))
    return Reading(decoder, backbone, names, head_layer, structure.wrappers_look, given, rotaries, forms)


def _only_asks_for_gradients(module: Any) -> bool:
    """Whether it is unobserved but for the hook that checkpointing under PEFT puts on the embedding."""
    if has_global_forward_hooks() or is_call_intercepted(module) or "forward" in vars(module):
        return False
    return all(
        getattr(hook, "__name__", "").startswith("make_inputs_require_grad")
        and hook.__module__.startswith(("transformers.", "peft.", "trl."))
        for hook in own_forward_hooks(module)
    )


def _embedding(module: Any) -> tuple[Any, float]:
    if _only_asks_for_gradients(module) and (parts := parts_of(module)) and not parts.adapters:
        module = parts.layer
        plain = forward_origin(module) and not children_of(module) and _only_asks_for_gradients(module)
        if plain and (scale := embedding_scale(module)) is not None:
            return parameter_of(module, "weight"), scale
    raise _DeclinedError(f"the embedding {_UNKNOWN}")


def _head(model: Any, head: Any) -> Projection:
    if unobserved(head) and (parts := parts_of(head)):
        layer = head if is_lora(head) else parts.layer
        read = reading_inside(layer) if unobserved(layer) else None
        if read and (found := read(layer)) and not (adapters_in(found) and "lora" in vars(model)["_tilewright"].skip):
            return found
    raise _DeclinedError(f"the head {_UNKNOWN}")


def _prepared(projection: Projection, dtype: torch.dtype, stream_dtype: torch.dtype) -> Projection:
    base, adapters = base_of(projection), adapters_in(projection)
    base = base.packed if type(base) is FourBit else base
    if type(base) is Quantized:
        base = Quantized(base.operand.unnested(), base.bias)
    elif type(base) is not Dense:
        raise _DeclinedError("a projection is of a kind that the step does not read")
    elif type(base.weight) in PLAIN_TYPES and dtype is not stream_dtype:
        base = Dense(base.weight.to(dtype), base.bias)
    return LoRA(base, adapters) if adapters else base


def _all_prepared(record: Any, dtype: torch.dtype, stream_dtype: torch.dtype) -> Any:
    """Of an attention or an MLP."""
    inputs = tuple(_prepared(each, dtype, stream_dtype) for each in record.inputs)
    return record._replace(inputs=inputs, output=_prepared(record.output, dtype, stream_dtype))


def _role_of(layer: Any) -> DecoderLayer:
    if (role := active_role(layer, DecoderLayer)) is None or not collects_nothing(layer):
        how = "is compiled" if is_compiled(layer) else "is sharded by FSDP" if is_managed_by_fsdp(layer) else _UNKNOWN
        raise _DeclinedError(f"the layer {how}")
    return role


def _check_number(layer: Any, name: str, number: int) -> None:
    """After pruning, say, the prompts would fill another layer's cache."""
    if (index := getattr(children_of(layer)[name], "layer_idx", None)) != number:
        raise _DeclinedError(f"{name}.layer_idx is {index}; set it to {number}")


def _layer(
    layer: Any, number: int, window: Any, stream_dtype: torch.dtype, dtype: torch.dtype
) -> tuple[Layer, Form | None]:
    role = _role_of(layer)
    plan, children = _found(plan_layer(layer)), children_of(layer)
    attention, like = children[role.attention], parameter_of(children[role.norm], plan.norms[role.norm].weight_name)
    attending = _found(read_attention(plan, attention, _NEEDED, like, {}))
    if not getattr(attention, "is_causal", True):
        raise _DeclinedError("the attention is not causal")
    _check_number(layer, role.attention, number)
    mlp = _mlp(plan, layer, dtype, stream_dtype)
    if (whole := read_layer(plan, layer, attending, mlp, window, stream_dtype)) is None:
        raise _DeclinedError(_MUST_BE_CALLED)
    attends = _all_prepared(whole.attention, dtype, stream_dtype)
    if len(attends.inputs) > 1:
        attends = attends._replace(kv_heads=outputs_of(attends.inputs[1]) // attends.head_dim)
    return whole._replace(attention=attends), attending.rotation and attending.rotation.form


def _delta_layer(layer: Any, number: int, width: int, stream_dtype: torch.dtype, dtype: torch.dtype) -> Layer:
    name = _role_of(layer).attention
    if active_role(mixer := child_of(layer, name), Mixer) is None:
        raise _DeclinedError(f"the linear attention {_UNKNOWN}")
    plan, net, widths = _found(read_delta_layer(layer, mixer, width))
    _check_number(layer, name, number)
    net, mlp = _all_prepared(net, dtype, stream_dtype), _mlp(plan, layer, dtype, stream_dtype)
    if tuple(map(outputs_of, net.inputs)) != widths:
        raise _DeclinedError("a projection's out_features is not its weight's")
    if (whole := layer_around(plan, layer, net, mlp, stream_dtype)) is None:
        raise _DeclinedError(_MUST_BE_CALLED)
    return whole


def _mlp(plan: LayerPlan, layer: Any, dtype: torch.dtype, stream_dtype: torch.dtype) -> FeedForward | Mixture | None:
    if plan.mlp:
        return (mlp := read_mlp(plan, layer)) and _all_prepared(mlp, dtype, stream_dtype)
    role = layer._tilewright_role
    return _mixture(children_of(layer)[role.mlp], role.mlp_result, dtype, stream_dtype)


def _mixture(block: Any, taken: str, dtype: torch.dtype, stream_dtype: torch.dtype) -> Mixture:
    if not active_role(block, ExpertsBlock):
        raise _DeclinedError(f"the MLP {_UNKNOWN}")
    routing = _found(routing_of(block, bool(taken)))
    routers = [at(block, path) for path in routing.routers]
    if not all(forward_origin(each) and collects_nothing(each) for each in routers):
        raise _DeclinedError("the router is hooked or wrapped")
    if routing.is_linear and not (is_linear(routers[-1]) and routers[-1].bias is None):
        raise _DeclinedError("the router is no plain linear layer without a bias")
    experts = acting_experts(block)
    if not ((role := active_role(experts, Experts)) and unobserved(experts) and role.is_plain_swiglu(experts)):
        raise _DeclinedError("the experts are no plain SwiGLU of ours, or have adapters, hooks or wrappers")
    if why := why_not_experts(experts):
        raise _DeclinedError(why)
    gate_up, down = (weights_of(experts, name) for name in ("gate_up_proj", "down_proj"))
    if dtype is not stream_dtype:
        gate_up, down = (each.to(dtype) if isinstance(each, Tensor) else each for each in (gate_up, down))
    if not (top_k := routing.top_k.read(block)).is_integer():
        raise _DeclinedError("the router's top_k is not a number")
    scores = _prepared(Dense(routers[-1].weight), dtype, stream_dtype)
    activations = activations_of(experts, "gate_up_proj", "down_proj")
    shared = _shared_expert(block, routing, dtype, stream_dtype)
    return Mixture(scores, int(top_k), routing.normalizes, gate_up, down, activations, *shared)


def _shared_expert(
    block: Any, routing: Routing, dtype: torch.dtype, stream_dtype: torch.dtype
) -> tuple[FeedForward | None, Projection | None]:
    """With its gate."""
    if not routing.shared:
        return None, None
    role = active_role(expert := child_of(block, routing.shared), GatedMLP)
    if not (mlp := role and unobserved(expert) and read_gated_mlp(role.plan(expert), expert)):
        raise _DeclinedError(f"the shared expert {_UNKNOWN}")
    if not routing.shared_gate:
        return _all_prepared(mlp, dtype, stream_dtype), None
    if not (gate := read_projections(block, readers_of(block, [routing.shared_gate]))):
        raise _DeclinedError(f"the shared expert's gate {_UNKNOWN}")
    return _all_prepared(mlp, dtype, stream_dtype), _prepared(gate[0], dtype, stream_dtype)
