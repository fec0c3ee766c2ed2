"""A patched language model as the decoding step's record. It is read for each call, and so is never stale."""

import functools
import inspect
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from tilewright._fused.decoding.fit import tensors_in, why_unfit
from tilewright._fused.decoding.records import Decoder, Mixture, outputs_of
from tilewright._fused.layer import Layer
from tilewright._fused.projection import Dense, LoRA, Projection, Quantized, adapters_in, base_of
from tilewright._models.experts import Experts
from tilewright._models.experts_interface import activations_of, weights_of
from tilewright._models.experts_lora import ExpertsBlock, acting_experts, why_not_experts
from tilewright._models.head import CausalLM
from tilewright._models.head_layer import parts_of
from tilewright._models.head_reading import read_head
from tilewright._models.layer import DecoderLayer
from tilewright._models.lora import is_lora
from tilewright._models.norm import bypassable
from tilewright._models.observers import collects_nothing, forward_origin, origin, unobserved
from tilewright._models.padding_backbone import Backbone
from tilewright._models.padding_obstacles import MASK_FUNCTIONS, has_stock_masks
from tilewright._models.projections import reading_inside
from tilewright._models.quantized_bnb import FourBit
from tilewright._models.quantized_weight import is_matrix
from tilewright._models.settling import child_of
from tilewright._models.swapping import active_role
from tilewright._models.whole_layer import plan_layer, read_attention, read_layer, read_mlp
from tilewright._runtime.layout import product_dtype
from tilewright._runtime.registry import PLAIN_TYPES
from tilewright._runtime.torch_internals import (
    children_of,
    has_global_forward_hooks,
    is_call_intercepted,
    own_forward_hooks,
    parameter_of,
)

_NEEDED = frozenset(("attention", "rope"))  # among the names in `skip`
_BACKBONE_NAMES = frozenset(
    "BaseModelOutputWithPast DynamicCache MoeModelOutputWithPast ValueError _bidirectional_window_overlay arange "  # noqa: SIM905
    "config copy create_bidirectional_mask create_bidirectional_sliding_window_mask create_causal_mask "
    "create_sliding_window_causal_mask device dict embed_tokens embedding_multiplier enumerate get_seq_length "
    "has_sliding_layers isinstance layer_types layers norm num_hidden_layers rotary_emb set shape sliding_window torch "
    "unsqueeze use_bidirectional_attention".split()
)
_ROUTER_NAMES = frozenset(
    "F dtype float functional hidden_dim linear nn norm_topk_prob reshape softmax sum to top_k topk torch "  # noqa: SIM905
    "weight".split()
)
_BLOCK_NAMES = {
    "shape",
    "training",
    "jitter_noise",
    "torch",
    "empty_like",
    "uniform_",
    "view",
    "gate",
    "experts",
    "reshape",
}
_SCALED_EMBEDDING_NAMES = frozenset(("super", "forward", "embed_scale", "to", "weight", "dtype"))
_EMBEDDING = "torch.nn.modules.sparse.Embedding.forward"
_UNKNOWN = "is hooked, wrapped or not one that we know"


class _DeclinedError(Exception):
    """Says why."""


def read_decoder(model: Any) -> Decoder | str:
    """Under the current autocast; or why the step cannot stand in for the model's `forward`.

    Hooks and wrappers on `model` itself are the caller's to judge. Weights of another dtype than the products' are
    copied, and so are nested scales. The others stay alive whatever is later assigned to a parameter's `data`.
    """
    try:
        with torch.no_grad():
            decoder = _read(model)
    except _DeclinedError as declined:
        return str(declined)
    tensors = tensors_in(decoder)
    if not PLAIN_TYPES.issuperset(map(type, tensors)):
        return "a parameter is sharded, or quantized by another library"
    if len(devices := {each.device for each in tensors}) > 1:
        return "the model lies on several devices"
    if not all(map(Tensor.is_contiguous, tensors)):
        return "a parameter is not contiguous"
    if devices.pop().type not in ("cpu", "cuda"):
        return "the model is on no CPU or GPU"
    return why_unfit(decoder) or _aliased(decoder)


def _aliased(record: Any) -> Any:
    """A graph holds addresses, which `model.to` in another thread would free."""
    if type(record) is tuple:
        return tuple(map(_aliased, record))
    if isinstance(record, tuple) and hasattr(record, "_fields"):
        return type(record)(*map(_aliased, record))
    return record.detach() if type(record) is torch.nn.Parameter else record


def _number(value: Any, name: str) -> float:
    if not isinstance(value, Real):
        raise _DeclinedError(f"{name} is not a number")
    return float(value)


def _names(module: Any) -> set[str]:
    return set(inspect.unwrap(type(module).forward).__code__.co_names)


def _is_stock(module: Any) -> bool:
    forward: Any = getattr(type(module), "forward", None)
    if getattr(forward, "__globals__", {}).get("__name__") == "torch.utils._contextlib":  # older releases' `no_grad`
        return origin(forward.__wrapped__).startswith("transformers.models.")
    return forward_origin(module).startswith("transformers.models.")


def _read(model: Any) -> Decoder:
    role, backbone = active_role(model, CausalLM), child_of(model, "model")
    if role is None or not (active_role(backbone, Backbone) and _names(backbone) <= _BACKBONE_NAMES):
        raise _DeclinedError("the step does not know this kind of model, or it is not patched")
    if isinstance(head := read_head(model), str) or (head.backbone, head.layer) != ("model", "lm_head"):
        raise _DeclinedError(head if isinstance(head, str) else "the step does not know this kind of model")
    config, names, rotary = backbone.config, _names(backbone), child_of(backbone, "rotary_emb")
    if not (unobserved(backbone) and has_stock_masks(inspect.getmodule(inspect.unwrap(type(backbone).forward)))):
        raise _DeclinedError("the backbone or its masks are hooked, wrapped or replaced")
    if not (_is_stock(rotary) and unobserved(rotary)):
        raise _DeclinedError(f"rotary_emb {_UNKNOWN}")
    if not getattr(config, "is_causal", True) or getattr(config, "use_bidirectional_attention", False):
        raise _DeclinedError("the attention is not causal")
    if (norm := bypassable(child_of(backbone, "norm"))) is None:
        raise _DeclinedError(f"the last norm {_UNKNOWN}")

    embedding, scale = _embedding(child_of(backbone, "embed_tokens"))
    scale *= _number(backbone.embedding_multiplier, "embedding_multiplier") if "embedding_multiplier" in names else 1
    stream_dtype, dtype = embedding.dtype, product_dtype(embedding)
    modules, layers = list(backbone.layers)[: config.num_hidden_layers], []
    if "layer_types" in names and len(config.layer_types) < len(modules):
        raise _DeclinedError("the config has too few layer_types")
    for number, layer in enumerate(modules):
        kind = config.layer_types[number] if "layer_types" in names else "sliding_attention"
        slides = MASK_FUNCTIONS[1] in names and kind == "sliding_attention" and config.sliding_window is not None
        window = (config.sliding_window - 1, 0) if slides else None
        try:
            layers.append(_layer(layer, number, window, stream_dtype, dtype))
        except _DeclinedError as declined:
            raise _DeclinedError(f"in layer {number}, {declined}") from None
    return Decoder(
        dtype,
        stream_dtype,
        embedding.operand if is_matrix(embedding, transposed=False) else embedding,
        scale,
        tuple(layers),
        norm.parameters(backbone.norm),
        _prepared(_head(model), dtype, stream_dtype),
        head.divisor,
        head.softcap,
    )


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
    if module is not None and _only_asks_for_gradients(module) and (parts := parts_of(module)) and not parts.adapters:
        module = parts.layer
        scaled = _is_stock(module) and _names(module) <= _SCALED_EMBEDDING_NAMES and module.embed_scale.numel() == 1
        plain = (scaled or forward_origin(module) == _EMBEDDING) and not children_of(module)
        plain = plain and isinstance(module, torch.nn.Embedding) and module.max_norm is None
        if plain and _only_asks_for_gradients(module):
            weight = parameter_of(module, "weight")
            return weight, module.embed_scale.to(weight.dtype).item() if scaled else 1.0
    raise _DeclinedError(f"the embedding {_UNKNOWN}")


def _head(model: Any) -> Projection:
    head = child_of(model, "lm_head")
    if head is not None and unobserved(head) and (parts := parts_of(head)):
        layer = head if is_lora(head) else parts.layer
        read = reading_inside(layer) if unobserved(layer) else None
        if read and (found := read(layer)) and not (adapters_in(found) and "lora" in vars(model)["_tilewright"].skip):
            return found
    raise _DeclinedError(f"lm_head {_UNKNOWN}")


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


def _layer(layer: Any, number: int, window: Any, stream_dtype: torch.dtype, dtype: torch.dtype) -> Layer:
    if (role := active_role(layer, DecoderLayer)) is None or not collects_nothing(layer):
        raise _DeclinedError(f"the layer {_UNKNOWN}")
    if isinstance(plan := plan_layer(layer), str):
        raise _DeclinedError(plan)
    attention, like = (
        children_of(layer)[role.attention],
        parameter_of(children_of(layer)[role.norm], plan.norms[role.norm].weight_name),
    )
    if isinstance(attending := read_attention(plan, attention, _NEEDED, like, {}), str):
        raise _DeclinedError(attending)
    if not attending.is_llamas:
        raise _DeclinedError("the attention has a cap, sinks or another rotation")
    if not attention.is_causal:
        raise _DeclinedError("the attention is not causal")
    if attention.layer_idx != number:  # as after pruning. The prompts would fill another layer's cache
        raise _DeclinedError(f"self_attn.layer_idx is {attention.layer_idx}; set it to {number}")
    prepared = functools.partial(_prepared, dtype=dtype, stream_dtype=stream_dtype)
    mlp: Any = read_mlp(plan, layer) if plan.mlp else _mixture(layer.mlp, dtype, stream_dtype)
    if (whole := read_layer(plan, layer, attending, mlp, window, stream_dtype)) is None:
        raise _DeclinedError("a norm has another dtype, or a projection or a dropout must be called")
    if plan.mlp:
        mlp = mlp._replace(inputs=tuple(map(prepared, mlp.inputs)), output=prepared(mlp.output))
    attends = whole.attention
    inputs = tuple(map(prepared, attends.inputs))
    kv_heads = attends.kv_heads if len(inputs) == 1 else outputs_of(inputs[1]) // attends.head_dim
    attends = attends._replace(inputs=inputs, output=prepared(attends.output), kv_heads=kv_heads)
    return whole._replace(attention=attends, mlp=mlp)


def _mixture(block: Any, dtype: torch.dtype, stream_dtype: torch.dtype) -> Mixture:
    router, known = child_of(block, "gate"), active_role(block, ExpertsBlock) and _names(block) <= _BLOCK_NAMES
    if not (known and _is_stock(router) and collects_nothing(router) and _names(router) <= _ROUTER_NAMES):
        raise _DeclinedError(f"the MLP or its router {_UNKNOWN}")
    if block.training and getattr(block, "jitter_noise", 0):
        raise _DeclinedError("the router adds noise")
    experts = acting_experts(block)
    if not ((role := active_role(experts, Experts)) and unobserved(experts) and role.is_plain_swiglu(experts)):
        raise _DeclinedError("the experts have adapters, or are hooked, wrapped or not ours")
    if why := why_not_experts(experts):
        raise _DeclinedError(why)
    gate_up, down = (weights_of(experts, name) for name in ("gate_up_proj", "down_proj"))
    if dtype is not stream_dtype:
        gate_up, down = (each.to(dtype) if isinstance(each, Tensor) else each for each in (gate_up, down))
    normalizes = bool(router.norm_topk_prob) if "norm_topk_prob" in _names(router) else True
    scores = _prepared(Dense(router.weight), dtype, stream_dtype)
    return Mixture(
        scores, router.top_k, normalizes, gate_up, down, activations_of(experts, "gate_up_proj", "down_proj")
    )
