"""Adapters' dropout in the step, as a trainer's rollouts have it."""

from typing import NamedTuple

import torch
from torch import Tensor

from tilewright._fused.decoding.records import Decoder, projections_of
from tilewright._fused.projection import Dense, Quantized, adapters_in
from tilewright._ops.lora.reference import Adapter
from tilewright._runtime.torch_internals import pytree


class SeededAdapter(NamedTuple):
    """An `Adapter` with dropout. What it drops follows from the seed, the row's slot and length, and the column."""

    a: Tensor
    b: Tensor
    scale: float
    dropout_p: float
    seed: Tensor  # (2,) int64


def count_unseeded(decoder: Decoder) -> int:
    return sum(map(_is_unseeded, _adapters(decoder)))


def has_dropout(decoder: Decoder) -> bool:
    return any(each.dropout_p for each in _adapters(decoder))


def _adapters(decoder: Decoder) -> list[Adapter]:
    projections = [decoder.head, *[each for layer in decoder.layers for each in projections_of(layer)]]
    return [adapter for each in projections for adapter in adapters_in(each)]


def with_seeds(decoder: Decoder) -> Decoder:
    """They come from the device's generator."""
    if not (count := count_unseeded(decoder)):
        return decoder
    seeds = iter(torch.randint(2**31, (count, 2), device=decoder.norm.weight.device))
    return pytree.tree_map(
        lambda each: SeededAdapter._make((*each, next(seeds))) if _is_unseeded(each) else each,
        decoder,
        is_leaf=lambda each: type(each) in (Adapter, Dense, Quantized),
    )


def _is_unseeded(each: object) -> bool:
    return type(each) is Adapter and each.dropout_p > 0
