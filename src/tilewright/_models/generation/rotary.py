"""Rotary tables for the step: those that the backbone's own code gives each layer."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tilewright._models.generation.reading import Reading
from tilewright._models.padding_backbone import arguments_of_layers
from tilewright._models.recognition.rotations import Form
from tilewright._models.rotary import for_each_feature

_SAMPLE = 16  # positions that show how the tables are laid out


def why_no_tables(reading: Reading, first: int, last: int, columns: range) -> str:
    """Why one table cannot serve the steps whose largest positions run from `first` to `last`; empty if it can.

    `columns` has the widths of the padded sequences at those steps.
    """
    for rotary in reading.rotaries:
        for layer_type, kind in _kinds(rotary).items():
            if "dynamic" in kind and last >= (limit := rotary.original_max_seq_len):
                return f"dynamic RoPE changes at each token past {limit}, and the reply may get there"
            if kind == "longrope":
                parameters = rotary.config.rope_parameters
                limit = (parameters[layer_type] if layer_type else parameters)["original_max_position_embeddings"]
                if first <= limit <= last or limit + 1 in columns:  # there Phi-3 runs the whole sequence again
                    return f"LongRoPE changes its tables at {limit} tokens, and the reply may get there"
    return ""


def why_not_these(reading: Reading, given: Tensor, like: Tensor) -> str:
    """Why the tables do not fit the step, after prompts that end at the `given` positions, (B, 1) or (N, B, 1)."""
    tests = []
    if given.ndim == 3:  # an image's tokens have a time, a row and a column
        theirs, ours = (given_to_layers(reading, each, like) for each in (given, given[-1:].expand_as(given)))
        tests += [
            (a == b).all() for pairs in zip(theirs, ours, strict=True) if pairs[0] for a, b in zip(*pairs, strict=True)
        ]
        if tests and not torch.stack(tests).all():
            return "a prompt ends inside an image"
    samples = given_to_layers(reading, first(_SAMPLE, reading, like), like)
    distinct = {(id(pair), form): (pair, form) for pair, form in zip(samples, reading.forms, strict=True) if form}
    for pair, form in distinct.values():
        if type(pair) not in (tuple, list) or [each.shape[:-1] for each in pair] != [(1, _SAMPLE)] * 2:
            return "a layer's rotary tables are not a cosine and a sine for each token"
        tests += [torch.eq(*_of_pairs(each, form)).all() for each in pair]
    if tests and not torch.stack(tests).all():
        return "the rotary tables give the two features of a pair different angles"
    return ""


def tables(reading: Reading, positions: int, like: Tensor) -> list[tuple[Tensor, Tensor]]:
    """Each layer's (cos, sin), (positions, R / 2), rounded as for a hidden state `like`."""
    given, made = given_to_layers(reading, first(positions, reading, like), like), {}
    for pair, form in zip(given, reading.forms, strict=True):
        if (id(pair), form) not in made:
            halves = (
                [_of_pairs(each[0], form)[0].contiguous() for each in pair]
                if form
                else [like.new_ones(positions, 1)] * 2
            )
            made[id(pair), form] = halves[0], halves[1]
    return [made[id(pair), form] for pair, form in zip(given, reading.forms, strict=True)]


def given_to_layers(reading: Reading, positions: Tensor, like: Tensor) -> Sequence[Any]:
    """Each layer's `position_embeddings`."""
    embeddings = like.new_empty(*positions.shape[-2:], 0)
    calls = arguments_of_layers(
        reading.backbone, reading.names, inputs_embeds=embeddings, position_ids=positions, use_cache=False
    )
    return [each.get("position_embeddings") for each in calls]


def first(count: int, reading: Reading, like: Tensor) -> Tensor:
    return torch.arange(count, device=like.device).expand(*reading.position_rows, 1, -1)


def _of_pairs(table: Tensor, form: Form) -> tuple[Tensor, Tensor]:
    """The entries for the first feature of each pair, and for the second."""
    table = for_each_feature(table, form)
    half = table.shape[-1] // 2
    return (table[..., ::2], table[..., 1::2]) if form.interleaved else (table[..., :half], table[..., half:])


def _kinds(rotary: Any) -> dict[Any, str]:
    kinds = getattr(rotary, "rope_type", "")
    return kinds if isinstance(kinds, dict) else {None: kinds}
