"""When a decoder layer with adapters runs as a graph, and what the graph must know of it.

A graph runs none of the modules' code. So everything inside the layer must be unobserved and of a kind that we know
whole, and each value that its work depends on is read on every call.
"""

import functools
import inspect
import weakref
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tilewright._fused.block import worth_fusing
from tilewright._fused.graphs import Graphs
from tilewright._fused.layer import FeedForward, Layer, SelfAttention, Tokens
from tilewright._fused.projection import Dense, Quantized, base_of
from tilewright._fused.small_batch import small_batch
from tilewright._models.attention import Attention, has_stock_rotary
from tilewright._models.callers import warn_of_a_stock_reference
from tilewright._models.lora import is_lora
from tilewright._models.masks import Packing
from tilewright._models.mlp import GatedMLP, MLPPlan
from tilewright._models.norm import bypassable
from tilewright._models.observers import observed_only_from, unobserved
from tilewright._models.projections import Reader, read_projections, readers_of
from tilewright._models.quantized_bnb import FourBit
from tilewright._models.sdpa import is_stock_sdpa, why_stock
from tilewright._models.settling import child_of, settled
from tilewright._models.swapping import active_role
from tilewright._runtime import scope
from tilewright._runtime.primitive import runs_directly
from tilewright._runtime.torch_internals import children_of, is_managed_by_fsdp, transforms_active

# Beyond these, an H100 takes longer over a layer than its host does.
_MOST_TOKENS, _MOST_WORK = 8192, 2**38  # work is tokens times weights
_NEEDED = frozenset(("attention", "rope", "lora", "graphs"))  # among the names in `skip`
_ATTENTION_NAMES = frozenset(
    "ALL_ATTENTION_FUNCTIONS _attn_implementation apply_rotary_pos_emb attention_dropout config contiguous "  # noqa: SIM905
    "eager_attention_forward get_interface getattr head_dim k_norm k_proj layer_idx num_attention_heads "
    "num_key_value_heads o_proj q_norm q_proj qkv_proj reshape scaling shape sliding_window training transpose update "
    "use_rope v_proj view".split()
)
_graphs: weakref.WeakKeyDictionary[Any, Graphs] = weakref.WeakKeyDictionary()


class _Plan(NamedTuple):
    modeling: Any
    inputs: tuple[Reader, ...]
    output: tuple[Reader, ...]
    mlp: MLPPlan
    norms: dict[str, Any]  # the role of each child of the layer or of its attention that is a norm


@settled
def _plan(layer: Any) -> _Plan | str:
    """Or why there is none, which is empty for a layer with no adapters."""
    if not any(map(is_lora, layer.modules())):
        return ""
    attention, mlp = child_of(layer, "self_attn"), child_of(layer, "mlp")
    attends, gates = active_role(attention, Attention), active_role(mlp, GatedMLP)
    if attends is None or gates is None or is_managed_by_fsdp(layer):
        return "it is sharded, or has an attention or an MLP that a graph does not hold"
    body = inspect.unwrap(type(attention).forward)
    names = set(body.__code__.co_names)
    norms = {
        name: bypassable(child_of(layer, name)) for name in (*children_of(layer), *vars(layer)) if name.endswith("norm")
    }
    norms |= {name: bypassable(child_of(attention, name)) for name in names & {"q_norm", "k_norm"}}
    inputs, output, inner = readers_of(attention, attends.inputs), readers_of(attention, ["o_proj"]), gates.plan(mlp)
    if not (names <= _ATTENTION_NAMES and attends.rotary and unobserved(mlp) and all(norms.values())):
        return "a part of it is hooked, wrapped or not one that we know"
    if not (inputs and output and inner and inner.inputs and inner.down):
        return "a projection or the activation is hooked, wrapped or not one that we know"
    return _Plan(inspect.getmodule(body), inputs, output, inner, norms)


def runs_graphs(x: Tensor) -> bool:
    return x.is_cuda and worth_fusing(x)


def forget(layer: Any) -> None:
    _graphs.pop(layer, None)


def as_graph(layer: Any, mlp_norm: str, afters: tuple[Any, Any], x: Tensor, options: dict[str, Any]) -> Tensor | None:
    """The layer's result, or None. `afters` has the name or the factor of the step after each half.

    A recomputation must choose as its forward did, and a pass without gradients as one with them.
    """
    if not (x.ndim == 3 and 0 < (tokens := x.shape[0] * x.shape[1]) <= _MOST_TOKENS and (plan := _plan(layer))):
        return None
    attention, mask = children_of(layer).get("self_attn"), options.get("attention_mask")
    if isinstance(plan, str):
        return _declined(plan)
    if why := _why_not_attention(plan, attention, x, options) or _why_not_now(x, options.get("position_embeddings")):
        return _declined(why)
    whole = _read(plan, layer, mlp_norm, afters, None if mask is None else mask.window, x.dtype)
    if whole is None or not all(_fits_a_graph(base_of(each), x) for each in whole.projections):
        return _declined("a norm has another dtype, or a projection or a dropout must be called")
    work = _MOST_WORK * (2 if getattr(layer, "gradient_checkpointing", False) else 1)  # it is recomputed anyway
    most = min(_MOST_TOKENS, work // max(1, sum([base_of(each).weight_count for each in whole.projections])))
    if tokens > most:
        return None
    if layer.training and vars(attention).get("layer_idx") == 0:
        warn_of_a_stock_reference()
    boundaries = _whole_rows(x.shape[0], x.shape[1], x.device) if mask is None else mask.boundaries
    if (graphs := _graphs.get(layer)) is None or graphs.workspace.device != x.device:
        graphs = _graphs[layer] = Graphs(x.device)
    cos, sin = options["position_embeddings"]
    result = small_batch(graphs, Tokens(x, cos, sin, boundaries), whole, most)
    return _declined("a parameter is no plain tensor") if result is None else result


def _fits_a_graph(base: Any, x: Tensor) -> bool:
    if type(base) is FourBit:
        return base.computes_in(x.dtype, torch.is_autocast_enabled(x.device.type))
    return type(base) in (Dense, Quantized)


def _declined(why: str) -> Any:
    scope.note(f"a layer with adapters did not run as a graph, since {why}")


def _why_not_attention(plan: _Plan, attention: Any, x: Tensor, options: dict[str, Any]) -> str:
    mask, modeling = options.get("attention_mask"), plan.modeling
    if options.get("cache") is not None or options.get("past_key_values") is not None:
        return "the call has a cache; pass use_cache=False"
    if not (isinstance(mask, Packing) or (mask is None and attention.is_causal and options.get("is_causal") is None)):
        return "the attention has a dense mask, or is not causal"
    if skipped := _NEEDED & vars(attention)["_tilewright"].skip:
        return f"{min(skipped)} is named in skip"
    if attention.training and attention.attention_dropout:
        return "the attention has dropout"
    # transformers' own hooks stay for good once any output has been asked for, and here collect only attention weights.
    if not (unobserved(attention) or observed_only_from(attention, "transformers.utils.output_capturing")):
        return "the attention is hooked or wrapped"
    function = modeling.ALL_ATTENTION_FUNCTIONS.get_interface(attention.config._attn_implementation, None)
    return (
        why_stock(x, options) if is_stock_sdpa(function) and has_stock_rotary(modeling) else "the attention is not ours"
    )


def _why_not_now(x: Tensor, tables: Any) -> str:
    if x.dtype not in (torch.bfloat16, torch.float32):  # the blocks decline a float16 residual
        return f"the hidden state is {x.dtype}"
    if x.is_cuda and torch.cuda.current_stream(x.device) != torch.cuda.default_stream(x.device):
        return "graphs share their memory, and so keep to the default stream"
    cos, sin = tables if type(tables) is tuple and len(tables) == 2 else (None, None)
    if cos is None or sin is None or not runs_directly([x, cos, sin]) or transforms_active() or scope.forced_backend():
        return "the call is traced or transformed, has no plain tensors, or has a forced back end"
    batch, length, _ = x.shape
    fits = cos.shape == sin.shape and cos.ndim == 3 and cos.shape[0] in (1, batch) and cos.shape[1] == length
    plain = fits and cos.dtype is sin.dtype is x.dtype and not (cos.requires_grad or sin.requires_grad)
    return "" if plain else "the rotary tables are learned, or unlike the hidden state"


def _read(
    plan: _Plan, layer: Any, mlp_norm: str, afters: tuple[Any, Any], window: Any, dtype: torch.dtype
) -> Layer | None:
    attention, mlp = children_of(layer)["self_attn"], children_of(layer)["mlp"]
    norms = {}
    for name, role in plan.norms.items():
        owner = attention if name in ("q_norm", "k_norm") else layer
        norms[name] = parameters = role.parameters(children_of(owner)[name])
        if parameters.weight.dtype is not dtype or parameters.weight.ndim != 1:  # stock would promote or broadcast
            return None
    steps = [norms.get(after, after) if type(after) is str else after for after in afters]
    readers = (attention, plan.inputs), (attention, plan.output), (mlp, plan.mlp.inputs), (mlp, plan.mlp.down)
    inputs, output, first, down = groups = [read_projections(*each) for each in readers]
    if not all(groups) or str in map(type, steps) or plan.mlp.activation is None:
        return None
    state = vars(attention)
    heads = attention.head_dim, state.get("num_key_value_heads", 0), norms.get("q_norm"), norms.get("k_norm")
    scores = bool(state.get("use_rope", True)), attention.scaling, window
    return Layer(
        norms["input_layernorm"],
        SelfAttention(tuple(inputs), output[0], *heads, *scores),
        steps[0],
        norms[mlp_norm],
        FeedForward(tuple(first), down[0], plan.mlp.activation),
        steps[1],
    )


@functools.lru_cache(64)
def _whole_rows(batch: int, length: int, device: torch.device) -> Tensor:
    with torch.inference_mode(False):
        return torch.arange(0, (batch + 1) * length, length, dtype=torch.int32, device=device)
