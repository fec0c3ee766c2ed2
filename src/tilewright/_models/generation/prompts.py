"""Running the prompts through the model's own forward, into our cache."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tilewright._fused.decoding.dropout import has_dropout
from tilewright._models.generation.cache import Cache, Tokens
from tilewright._models.generation.inputs import further_inputs
from tilewright._models.generation.request import Request
from tilewright._models.padding_backbone import Backbone
from tilewright._models.padding_layout import packing_of
from tilewright._models.padding_obstacles import why_by_structure
from tilewright._models.swapping import active_role
from tilewright._runtime import scope


def run_prompts(request: Request, cache: Cache) -> Tensor | None:
    """The (B, V) logits after each. None if the forward left its cache alone, and so changed nothing."""
    if not (why := _why_padded(request)):
        return _run_packed(request, cache)
    if not request.mask.all():
        scope.note(f"the prompts ran with their padding, since {why}")
    return _run_padded(request, cache)


def _why_padded(request: Request) -> str:
    backbone, mask = request.reading.backbone, request.mask
    positions = request.options["position_ids"]
    others = [each for name, each in further_inputs(request.options).items() if name not in request.reading.inputs]
    if any(type(each) is not dict or each for each in others) or (
        positions.ndim == 3 and (positions != positions[0]).any()
    ):
        return "they may hold images"
    if request.reading.wrappers_look:
        return "the model reads its mask or its cache outside its backbone"
    if request.past or request.options.get("inputs_embeds") is not None or request.config.prefill_chunk_size:
        return "they continue a cache, are embeddings, or run in chunks"
    if not mask[:, -1].all() or (mask[:, :-1] > mask[:, 1:]).any():
        return "not all of it is on the left"
    if active_role(backbone, Backbone) is None:
        return "the backbone is not patched"
    return why_by_structure(backbone, left_padded=not mask.all())


class _Filling:
    """Stands in for transformers' cache, and leaves the attention its packed keys and values."""

    is_the_steps = True

    def __init__(self, cache: Cache, tokens: Tokens, prompt_of: Any) -> None:
        self._cache, self._prompt_of = cache, prompt_of  # an index with each slot's prompt
        by_capacity = {layer.shape[3]: i for i, layer in cache.layers.items()}
        self._places = {capacity: cache.places(tokens, i) for capacity, i in by_capacity.items()}

    def update(self, keys: Tensor, values: Tensor, layer: int, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        self._cache.write(layer, self._places[self._cache.layers[layer].shape[3]], keys, values)
        return keys, values

    def keep_conv_state(self, layer: int, inputs: Tensor) -> None:
        self._cache.states.write_inputs(layer, inputs[self._prompt_of])

    def keep_recurrent_state(self, layer: int, state: Tensor) -> None:
        self._cache.states.write_state(layer, state[self._prompt_of])


def _run_packed(request: Request, cache: Cache) -> Tensor:
    """End to end in one row. A prompt that repeats the one before it runs once, unless dropout tells them apart."""
    mask, lengths, device = request.mask, request.lengths, request.device
    inputs = torch.stack((request.input_ids.cpu(), request.positions, mask))
    is_new = F.pad((inputs[:, 1:] != inputs[:, :-1]).any(2).any(0), (1, 0), value=True) | has_dropout(request.decoder)
    prompt_of = is_new.cumsum(0) - 1
    boundaries = F.pad(lengths[is_new].cumsum(0), (1, 0))
    slots, columns = mask.nonzero().unbind(1)
    numbers = columns - (mask.shape[1] - lengths)[slots]
    tokens = Tokens(torch.zeros_like(slots), boundaries[prompt_of][slots] + numbers, slots, numbers)

    ids, positions = inputs[:2, mask & is_new.unsqueeze(1)].to(device, non_blocking=True).unsqueeze(1)
    index = slice(None) if is_new.all() else prompt_of.to(device, non_blocking=True)
    options = {
        "position_ids": positions.expand(*request.reading.position_rows, 1, -1),
        "attention_mask": packing_of(boundaries, device),  # with which the backbone keeps the last tokens only
        request.cache_name: _Filling(cache, tokens, index),
    }
    if getattr(request.model.config, "output_router_logits", False):  # their loss would read the mask
        options["output_router_logits"] = False
    return request.model(input_ids=ids, use_cache=True, return_dict=True, **options).logits[0][index]


def _run_padded(request: Request, cache: Cache) -> Tensor | None:
    from transformers import DynamicCache

    model, config, mask = request.model, request.config, request.mask
    theirs = DynamicCache(config=model.config) if request.cache is None else request.cache
    options = request.options | {request.cache_name: theirs}
    logits = model._prefill(request.input_ids, config, options, is_first_iteration=not config.is_assistant).logits
    width = mask.shape[1]
    if theirs.get_seq_length() != width:
        return None
    numbers, places = mask.cumsum(1) - 1, {}
    cache.states.read_from(theirs)
    for i in cache.layers:
        layer = theirs.layers[i]
        first = width - layer.keys.shape[2]  # a sliding layer has dropped the others
        if (kind := (first, cache.layers[i].shape[3])) not in places:
            slots, columns = mask[:, first:].nonzero().unbind(1)
            places[kind] = cache.places(Tokens(slots, columns, slots, numbers[slots, first + columns]), i)
        cache.write(i, places[kind], layer.keys, layer.values)
    return logits[:, -1]
