"""A model's first call compiles the kernels of other batches and prompts too, so that no later one waits."""

import contextlib
import dataclasses
from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor

from tilewright._fused.decoding import bind_step
from tilewright._fused.decoding.dropout import has_dropout
from tilewright._fused.decoding.fit import tensors_in
from tilewright._fused.decoding.records import AnyCache, Decoder, DeltaNet, LayerCache, Mixture, Rows
from tilewright._fused.projection import base_of
from tilewright._models import training_wrappers
from tilewright._models.generation import rotary
from tilewright._models.generation.reading import window_of
from tilewright._models.generation.request import Request
from tilewright._models.generation.states import zero_states
from tilewright._models.padding_layout import packing_of
from tilewright._models.rehearsal import compile_ahead
from tilewright._ops.sample import Replies, Sampling, bind_next_tokens

SMALLEST_HEAD = 2**24  # weights. A toy's few calls would not repay it
# Between them, these take every tile.
_BATCHES = (1, 8, 16, 32, 64, 256)
_PROMPTS = (*((1, length) for length in (4, 8, 16, 32, 64, 128, 256, 1024, 4096)), (16, 128), (32, 128))
_CAPACITY = 4096  # long enough to be read in pieces

_warm: set[Hashable] = set()


def warm_up(request: Request) -> None:
    decoder = request.decoder
    if request.device.type != "cuda" or base_of(decoder.head).weight_count < SMALLEST_HEAD:
        return
    kinds = {
        (type(each.mlp) is Mixture, window_of(each), getattr(each.attention, "rotates", None)): i
        for i, each in enumerate(decoder.layers)
    }
    sample = decoder._replace(layers=tuple(decoder.layers[i] for i in kinds.values()))
    key = request.device, decoder.dtype, *kinds, *[(each.shape, each.dtype) for each in tensors_in(sample)]
    if key not in _warm:
        with contextlib.suppress(torch.OutOfMemoryError):
            compile_ahead(lambda: rehearse(request, sample, list(kinds.values())), request.device)
        _warm.add(key)


def rehearse(request: Request, sample: Decoder, numbers: list[int]) -> None:
    """Makes the launches of many calls, for the layers with these `numbers`, which `sample` has."""
    like, reading, names = request.like, request.reading, request.reading.names
    tables = rotary.tables(reading, 1, like)
    given = rotary.given_to_layers(reading, rotary.first(1, reading, like), like)
    layers, norm = getattr(reading.backbone, names.layers), getattr(reading.backbone, names.norm)
    tables = [tables[number] for number in numbers]
    gpus = [like.device.index] if like.is_cuda else []
    for rows, length in _PROMPTS:
        x = like.new_zeros(1, rows * length, sample.width)
        packing = packing_of(torch.arange(rows + 1, device="cpu") * length, like.device)
        # A seed must give the first call what it gives the later ones.
        with training_wrappers.autocast_of(request.model), torch.random.fork_rng(gpus, enabled=has_dropout(sample)):
            for number, layer in zip(numbers, sample.layers, strict=True):
                window = window_of(layer)
                mask = dataclasses.replace(packing, window=window if window and length > window[0] + 1 else None)
                turns = given[number] and tuple(
                    each.new_zeros(1, rows * length, each.shape[2]) for each in given[number]
                )
                options = {"attention_mask": mask, "position_embeddings": turns, request.cache_name: _Unkept()}
                layers[number].forward(x, **options)
            reading.head(norm(x[:, :rows]))
    for count in _BATCHES:
        _step(sample, tables, count, like)


class _Unkept:
    """Stands in for transformers' cache."""

    is_the_steps = True

    def update(self, keys: Tensor, values: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        return keys, values

    def keep_conv_state(self, layer: int, state: Tensor) -> None:
        pass

    keep_recurrent_state = keep_conv_state


def _step(sample: Decoder, tables: list[tuple[Tensor, Tensor]], count: int, like: Tensor) -> None:
    def zeros(*shape: int, dtype: torch.dtype = torch.int32) -> Tensor:
        return like.new_zeros(shape, dtype=dtype)

    rows = Rows(zeros(count, dtype=torch.long), zeros(count), zeros(count), zeros(count))
    caches: list[AnyCache] = []
    for layer, pair in zip(sample.layers, tables, strict=True):
        if type(layer.attention) is DeltaNet:
            caches.append(zero_states(layer.attention, 1, sample.dtype, like.device))
            continue
        stored = zeros(2, 1, layer.attention.kv_heads, _CAPACITY, layer.attention.head_dim, dtype=sample.dtype)
        caches.append(LayerCache(stored[0], stored[1], *pair))
    logits = zeros(count, sample.vocabulary, dtype=sample.dtype)
    bind_step(sample, rows, caches, logits)()
    if count == 1:
        tokens, end_tokens, seed = (zeros(*shape, dtype=torch.long) for shape in ((1, 3), (1,), (2,)))
        replies = Replies(tokens, zeros(1), zeros(1), zeros(1), end_tokens, seed)
        for sampling in (Sampling(temperature=0.0), Sampling(), Sampling(top_k=1), Sampling(top_p=0.9)):
            bind_next_tokens(logits, rows, replies, sampling)()
