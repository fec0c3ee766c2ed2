"""A decoder layer whose attention is a gated delta net, as the decoding step's record."""

from typing import Any, NamedTuple

from torch import Tensor

from tilewright._fused.decoding.records import DeltaNet
from tilewright._models.assumptions import changed
from tilewright._models.expressions import value_at
from tilewright._models.norm import GatedNorm
from tilewright._models.observers import collects_nothing, unobserved
from tilewright._models.padding_mixers import why_not_mixers
from tilewright._models.projections import read_projections
from tilewright._models.recognition.backbones import CACHES, parameters_of
from tilewright._models.recognition.whole_attention import Parts
from tilewright._models.recognition.whole_delta_net import WholeDeltaNet, whole_delta_net
from tilewright._models.settling import child_of, settled
from tilewright._models.swapping import active_role
from tilewright._models.whole_layer import LayerPlan, planner


class DeltaLayer(NamedTuple):
    plan: LayerPlan
    net: DeltaNet
    widths: tuple[int, ...]  # that its inputs' results must have


@settled
def _cache_keyword(layer: Any) -> str:
    """Under which the layer gives its mixer the cache; empty unless it gives it only that and the mask."""
    role = layer._tilewright_role
    passed = set(parameters_of(layer)[1:]) - {*role.dropped, "attention_mask", "use_cache", "kwargs"}
    return dict(role.renamed).get(name := passed.pop(), name) if len(passed) == 1 and passed < set(CACHES) else ""


def read_delta_layer(layer: Any, mixer: Any, width: int) -> DeltaLayer | str:
    """Of a patched layer with a patched `mixer`, on a hidden state of that `width`; or why not."""
    if why := why_not_mixers(layer, ((layer._tilewright_role.attention,),)):
        return why
    if not collects_nothing(mixer):
        return "the linear attention is hooked or wrapped"
    if not (cache := _cache_keyword(layer)):
        return "the layer gives its linear attention more or less than a mask and a cache"
    if isinstance(whole := whole_delta_net(mixer, width, cache), str):
        return whole
    if isinstance(plan := planner(Parts(whole.inputs, whole.output, "", ""), False)(layer), str):
        return plan
    return net if isinstance(net := _read_net(mixer, whole, plan), str) else DeltaLayer(plan, net, whole.widths)


def _read_net(mixer: Any, whole: WholeDeltaNet, plan: LayerPlan) -> DeltaNet | str:
    role = active_role(norm := child_of(mixer, whole.norm), GatedNorm)
    if role is None or not unobserved(norm) or changed(role.assumes, norm):
        return "the linear attention's norm is hooked, wrapped or not one that we know"
    inputs, output = read_projections(mixer, plan.inputs), read_projections(mixer, plan.output)
    if not (inputs and output):
        return "a projection must be called"
    paths, parameters = (whole.taps, whole.a_log, whole.dt_bias, whole.taps_bias), role.parameters(norm)
    taps, a_log, dt_bias, *bias = tensors = [value_at(mixer, path) for path in paths if path]
    if not (
        all(isinstance(each, Tensor) for each in (*tensors, parameters.weight))
        and (taps.ndim, a_log.shape, parameters.weight.shape) == (3, (whole.value_heads,), (whole.value_dim,))
    ):
        return "a parameter of the linear attention has another shape"
    heads = whole.layout, whole.key_heads, whole.key_dim
    convolution = taps.squeeze(1), bias[0] if bias else None
    return DeltaNet(tuple(inputs), output[0], *heads, *convolution, a_log, dt_bias, parameters)
