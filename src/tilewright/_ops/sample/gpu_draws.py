"""Draws in Triton. Each part of a row has a race, and a last launch finds the winner of those."""

import functools
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from tilewright._kernels.gpu.dependent_launch import await_earlier_kernels
from tilewright._kernels.gpu.launch import launcher
from tilewright._ops.sample.gpu_candidates import sum_of_parts
from tilewright._ops.sample.gpu_cuts import KEYS, plan_cuts
from tilewright._ops.sample.gpu_rows import (
    INFINITY,
    NO_TOKEN,
    PARTS,
    TILE,
    History,
    Launch,
    Source,
    counted,
    is_kept,
    option,
    own_part,
    planned,
    race,
    ranked,
    read,
    run,
    sequence_of,
    source_of,
    stream,
    unspecialised,
    value_of,
)
from tilewright._ops.sample.records import Options

_DRAWS_THAT_FILL_A_GPU = 4096  # from here on a draw is one program


class _Heats(NamedTuple):
    scores: Tensor  # (draws, parts), as is the next
    winners: Tensor
    parts: int  # unspecialised


class _Progress(NamedTuple):
    tokens: Tensor
    positions: Tensor
    replies: Tensor
    limits: Tensor
    capacity: int  # unspecialised


@triton.jit
def _row_of(draw: tl.tensor, live: tl.tensor, sources: tl.tensor, rows: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    row = draw
    if sources is not None:
        row = tl.load(sources + draw).to(tl.int64)
        live = (row >= 0) & (row < rows)
    return row, live


@triton.jit
def _words(seeds: tl.tensor, draw: tl.tensor, slot: tl.tensor, count: tl.tensor, OWN_SEEDS: tl.constexpr) -> tl.tuple:
    return stream(seeds + 2 * draw, tl.full((), 0, tl.int32), count) if OWN_SEEDS else stream(seeds, slot, count)


@triton.jit(do_not_specialize=["rows"])
def tw_sample_race(
    source: tl.tuple,
    heats: tl.tuple,
    cuts: tl.tensor,
    seeds: tl.tensor,
    sources: tl.tensor,
    scores: tl.tensor,
    rows: tl.tensor,
    PROBABILITIES: tl.constexpr,
    OWN_SEEDS: tl.constexpr,
) -> None:
    await_earlier_kernels()
    draw, part = own_part(source)
    live, slot, count, barred = sequence_of(source, draw)
    row, live = _row_of(draw, live, sources, rows)
    best, winner = tl.full((), -INFINITY, tl.float64), tl.full((), 0, tl.int32)
    if live:
        temperature = option(source.temperatures, source.temperature, row)
        for tile in range(source.span):
            ids = (part * source.span + tile) * TILE + tl.arange(0, TILE)
            x = read(source, row, slot, barred, ids, PROBABILITIES)
            if cuts is not None:
                x = tl.where(is_kept(ranked(x), ids, tl.load(cuts + row)), x, -INFINITY)
            if scores is not None:
                scaled = x if seeds is None else tl.div_rn(x, temperature)
                tl.store(scores + row * source.vocabulary + ids, scaled, ids < source.vocabulary)
            if seeds is None:
                score, token = race(ranked(x), ids, temperature, None, PROBABILITIES)
            else:
                words = _words(seeds, draw, slot, count, OWN_SEEDS)
                score, token = race(ranked(x), ids, temperature, words, PROBABILITIES)
            best, winner = tl.where(score > best, score, best), tl.where(score > best, token, winner)
    tl.store(heats.scores + tl.program_id(0), best)
    tl.store(heats.winners + tl.program_id(0), winner)


@triton.jit(do_not_specialize=["rows"])
def tw_sample_race_listed(
    source: tl.tuple,
    heats: tl.tuple,
    cuts: tl.tensor,
    seeds: tl.tensor,
    sources: tl.tensor,
    scratch: tl.tuple,
    rows: tl.tensor,
    PROBABILITIES: tl.constexpr,
    OWN_SEEDS: tl.constexpr,
) -> None:
    """One heat of a row's candidates, which spares a pass over its logits."""
    await_earlier_kernels()
    draw = tl.program_id(0).to(tl.int64)
    live, slot, count, _ = sequence_of(source, draw)
    row, live = _row_of(draw, live, sources, rows)
    best, winner = tl.full((), -INFINITY, tl.float64), tl.full((), 0, tl.int32)
    if live:
        temperature, cut = option(source.temperatures, source.temperature, row), tl.load(cuts + row)
        found, words = sum_of_parts(scratch.found, row, source.parts), _words(seeds, draw, slot, count, OWN_SEEDS)
        for start in range(0, found, KEYS):
            places = start + tl.arange(0, KEYS)
            keys = tl.load(scratch.candidates + row * source.vocabulary + places, places < found, 0)
            x = tl.where((places < found) & (keys >= cut), value_of(keys), -INFINITY)
            score, token = race(x, keys.to(tl.int32), temperature, words, PROBABILITIES)
            best, winner = tl.where(score > best, score, best), tl.where(score > best, token, winner)
    tl.store(heats.scores + draw, best)
    tl.store(heats.winners + draw, winner)


@triton.jit
def _final(heats: tl.tuple, draw: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    parts, count = tl.arange(0, PARTS), counted(heats.parts)
    scores = tl.load(heats.scores + draw * count + parts, parts < count, -INFINITY)
    winners = tl.load(heats.winners + draw * count + parts, parts < count, NO_TOKEN)
    best = tl.max(scores)
    return best, tl.min(tl.where(scores == best, winners, NO_TOKEN)).to(tl.int64)


@triton.jit
def tw_sample_final(heats: tl.tuple, tokens: tl.tensor, finite: tl.tensor) -> None:
    await_earlier_kernels()
    draw = tl.program_id(0).to(tl.int64)
    best, token = _final(heats, draw)
    tl.store(tokens + draw, token)
    tl.store(finite + draw, tl.abs(best) < INFINITY)


@triton.jit
def tw_next_tokens_advance(source: tl.tuple, heats: tl.tuple, progress: tl.tuple) -> None:
    """One wave, so that every lane has read a count before any writes it."""
    await_earlier_kernels()
    row = tl.program_id(0).to(tl.int64)
    live, slot, count, _ = sequence_of(source, row)
    length, position = tl.load(source.history.lengths + row), tl.load(progress.positions + row)
    ended = count + 1 >= tl.load(progress.limits + slot, live, 0)
    _, token = _final(heats, row)
    for start in range(0, counted(source.history.ends), 32):
        ends = start + tl.arange(0, 32)
        ended |= (
            tl.max(
                (tl.load(source.history.end_tokens + ends, ends < counted(source.history.ends), -1) == token).to(
                    tl.int32
                )
            )
            > 0
        )
    if live:
        capacity = counted(progress.capacity)
        tl.store(progress.replies + slot * capacity + count % capacity, token)
        tl.store(source.history.counts + slot, count + 1)
        if source.history.seen is not None:
            tl.store(source.history.seen + slot * source.vocabulary + token, True)
        tl.store(progress.tokens + row, token)
        tl.store(progress.positions + row, position + 1)
        tl.store(source.history.lengths + row, tl.where(ended, -1, length + 1))


def _plan_race(
    source: Source, options: Options, seeds: Tensor | None, sources: Tensor | None, scores: Tensor | None
) -> tuple[list[Launch], _Heats]:
    launches, cuts, listing = plan_cuts(source, options)
    logits, seeds = source.logits, None if options.greedy else seeds
    draws = len(logits if sources is None else sources)
    flags: dict[str, Any] = {"PROBABILITIES": options.probabilities, "OWN_SEEDS": seeds is not None and seeds.ndim == 2}
    last: Any
    if listing is not None and seeds is not None and scores is None:
        kernel, parts, last, flags["threads"] = tw_sample_race_listed, 1, listing, 32
    else:
        if draws >= _DRAWS_THAT_FILL_A_GPU and source.history.lengths is None:
            source = source_of(logits, options, most_parts=1)
        kernel, parts, last = tw_sample_race, source.parts, scores
    results = (logits.new_empty((draws, parts), dtype=dtype) for dtype in (torch.float64, torch.int32))
    heats = _Heats(next(results), next(results), unspecialised(parts))
    launches.append(planned(kernel, draws * parts, source, heats, cuts, seeds, sources, last, len(logits), **flags))
    return launches, heats


def draw_tokens(
    logits: Tensor, seeds: Tensor | None, sources: Tensor | None, tokens: Tensor, finite: Tensor, *fields: Any
) -> None:
    options = Options(*fields)
    launches, heats = _plan_race(source_of(logits, options), options, seeds, sources, None)
    run(launches)
    launcher(tw_sample_final, num_warps=1)((len(tokens),), heats, tokens, finite)


def bind_next_tokens(
    logits: Tensor,
    tokens: Tensor,
    positions: Tensor,
    lengths: Tensor,
    slots: Tensor,
    replies: Tensor,
    counts: Tensor,
    minimums: Tensor,
    limits: Tensor,
    end_tokens: Tensor,
    seed: Tensor,
    seen: Tensor,
    scores: Tensor,
    penalty: float,
    *numbers: Any,
) -> Launch:
    options, sizes = (
        Options(None, None, None, None, *numbers),
        (unspecialised(len(end_tokens)), unspecialised(len(counts))),
    )
    history = History(lengths, slots, counts, minimums, end_tokens, seen if seen.numel() else None, *sizes, penalty)
    progress = _Progress(tokens, positions, replies, limits, unspecialised(replies.shape[1]))
    source = source_of(logits, options, history)
    launches, heats = _plan_race(source, options, seed, None, scores if scores.numel() else None)
    launches.append(planned(tw_next_tokens_advance, len(logits), source, heats, progress, threads=32))
    return functools.partial(run, launches)


def next_tokens(*arguments: Any) -> None:
    bind_next_tokens(*arguments)()
