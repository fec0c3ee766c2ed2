"""Listing the few tokens of each row among which its cut must lie.

A survey takes the maxima of groups of tokens. For a small top-k, the k-th largest of those is a floor under the
candidates. Otherwise a histogram finds the cut's bin. The candidates are marked, and then packed.
Probabilities are summed as integer masses, so the order of the sums does not matter.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from tilewright._kernels.gpu.dependent_launch import await_earlier_kernels
from tilewright._kernels.gpu.math import LARGEST, log_normal
from tilewright._ops.sample.gpu_rows import (
    INFINITY,
    PARTS,
    TILE,
    Launch,
    Source,
    counted,
    key_of,
    midpoint,
    option,
    ordered_bits,
    own_part,
    planned,
    ranked,
    read,
    sequence_of,
    weight,
)
from tilewright._ops.sample.records import Options

_GROUPS = tl.constexpr(16)  # of a part
_TOKENS_A_CANDIDATE = tl.constexpr(2 * TILE // _GROUPS)  # with twice as many groups as k, the floor is close enough
_BINS = tl.constexpr(1024)
_WORDS = tl.constexpr(TILE // 32)  # of a tile's marks


class Scratch(NamedTuple):
    """Each tensor's first axis is the rows."""

    maxima: Tensor  # (PARTS, _GROUPS)
    minima: Tensor  # (PARTS,), of the finite values
    tops: Tensor
    floors: Tensor  # no candidate is lower
    scales: Tensor  # the bins in a unit of depth, or 0 for a row that needs no histogram
    histograms: Tensor  # (_BINS,): counts under top-k, or else masses
    masses: Tensor  # (PARTS,)
    bins: Tensor  # (2,): the first and the last that hold candidates
    goals: Tensor  # the count or mass that the candidates have to supply
    marks: Tensor  # a bit for each token
    found: Tensor  # (PARTS,): how many candidates
    candidates: Tensor  # (vocabulary,) keys
    unit: float  # the top's mass


@triton.jit
def filters_of(source: tl.tuple, row: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The temperature, top-k (0 if it is off) and top-p."""
    top_k = option(source.top_ks, counted(source.top_k), row)
    top_k = tl.where((top_k > 0) & (top_k < source.vocabulary), top_k, 0).to(tl.int32)
    return option(source.temperatures, source.temperature, row), top_k, option(source.top_ps, source.top_p, row)


@triton.jit
def is_searched(top: tl.tensor, temperature: tl.tensor, top_k: tl.tensor, top_p: tl.tensor) -> tl.tensor:
    return (temperature > 0) & (tl.abs(top) < INFINITY) & ((top_k > 0) | (top_p < 1))


@triton.jit
def mass(
    x: tl.tensor, top: tl.tensor, temperature: tl.tensor, unit: tl.tensor, PROBABILITIES: tl.constexpr
) -> tl.tensor:
    return (weight(x, top, temperature, PROBABILITIES) * unit).to(tl.int64)


@triton.jit
def share_of(total: tl.tensor, top_p: tl.tensor) -> tl.tensor:
    """With the slack that reference.py explains."""
    share = total.to(tl.float64) * tl.maximum(top_p, 0.0).to(tl.float64)
    return tl.maximum((share - share * 1.1920928955078125e-07).to(tl.int64), 1)


@triton.jit
def sum_of_parts(values: tl.tensor, row: tl.tensor, count: tl.tensor) -> tl.tensor:
    return tl.sum(tl.load(values + row * PARTS + tl.arange(0, PARTS), tl.arange(0, PARTS) < count, 0))


@triton.jit
def _depth(x: tl.tensor, top: tl.tensor, PROBABILITIES: tl.constexpr) -> tl.tensor:
    """About how far below the top, as a logit. It need only never grow with x."""
    if PROBABILITIES:
        bits = tl.maximum(x, 0.0).to(tl.int32, bitcast=True)
        depth = (top.to(tl.int32, bitcast=True) - bits).to(tl.float32) * 8.262958e-08
    else:
        depth = top - x
    return depth


@triton.jit
def _bin(x: tl.tensor, top: tl.tensor, scale: tl.tensor, PROBABILITIES: tl.constexpr) -> tl.tensor:
    """All that is too deep shares the last, so a poor scale only costs time."""
    return tl.minimum(_depth(x, top, PROBABILITIES) * scale, _BINS - 1).to(tl.int32)


@triton.jit
def _place(bins: tl.tensor) -> tl.tensor:
    """Neighbours are busy together, so they lie in different cache lines."""
    return (bins & 63) * (_BINS // 64) + (bins >> 6)


@triton.jit
def tw_sample_survey(source: tl.tuple, scratch: tl.tuple, PROBABILITIES: tl.constexpr) -> None:
    await_earlier_kernels()
    row, part = own_part(source)
    live, slot, _, barred = sequence_of(source, row)
    if live:
        groups = tl.arange(0, _GROUPS)
        places = groups[:, None] * (TILE // _GROUPS) + tl.arange(0, TILE // _GROUPS)[None, :]
        maxima, minima = tl.full((_GROUPS,), -INFINITY, tl.float32), tl.full((_GROUPS,), INFINITY, tl.float32)
        for tile in range(source.span):
            x = ranked(read(source, row, slot, barred, (part * source.span + tile) * TILE + places, PROBABILITIES))
            maxima = tl.maximum(maxima, tl.max(x, 1))
            minima = tl.minimum(minima, tl.min(tl.where(x > -INFINITY, x, INFINITY), 1))
        tl.store(scratch.maxima + (row * PARTS + part) * _GROUPS + groups, maxima)
        tl.store(scratch.minima + row * PARTS + part, tl.min(minima))
        if part == 0:
            tl.store(scratch.histograms + row * _BINS + tl.arange(0, _BINS), 0)


@triton.jit
def tw_sample_floor(source: tl.tuple, scratch: tl.tuple, PROBABILITIES: tl.constexpr, JOINT: tl.constexpr) -> None:
    await_earlier_kernels()
    row, groups, parts = tl.program_id(0).to(tl.int64), tl.arange(0, PARTS * _GROUPS), tl.arange(0, PARTS)
    live = sequence_of(source, row)[0]
    temperature, top_k, top_p = filters_of(source, row)
    maxima = tl.load(scratch.maxima + row * PARTS * _GROUPS + groups, groups < source.parts * _GROUPS, -INFINITY)
    lowest = tl.min(tl.load(scratch.minima + row * PARTS + parts, parts < source.parts, INFINITY))
    top = tl.where(live, tl.max(maxima), -INFINITY)
    searched = is_searched(top, temperature, top_k, top_p)

    keys = ordered_bits(maxima.to(tl.int32, bitcast=True))
    low, high = ordered_bits(lowest.to(tl.int32, bitcast=True)), ordered_bits(top.to(tl.int32, bitcast=True))
    reaching = tl.where(searched & (top_k > 0), PARTS * _GROUPS, 0)
    while (low < high) & (reaching > top_k + 8):
        pivot = midpoint(low, high)
        count = tl.sum((keys >= pivot).to(tl.int32))
        enough = count >= top_k
        low, high = tl.where(enough, pivot, low), tl.where(enough, high, pivot - 1)
        reaching = tl.where(enough, count, reaching)
    floor = ordered_bits(low).to(tl.float32, bitcast=True)

    # All that is deeper than this has less than 1 - top_p of the mass.
    reach = temperature * (log_normal(source.vocabulary / (1.0 - tl.minimum(tl.maximum(top_p, 0.0), 0.99999994))) + 1.0)
    depth = tl.minimum(_depth(floor, top, PROBABILITIES), tl.where(top_k > 0, 128.0, tl.minimum(reach, 1e30)))
    binned = searched & (JOINT | (top_k == 0) | (top_k > source.vocabulary // (source.span * _TOKENS_A_CANDIDATE)))
    tl.store(scratch.tops + row, top)
    tl.store(scratch.floors + row, tl.where(searched, floor, tl.maximum(top, -LARGEST)))
    tl.store(scratch.scales + row, tl.where(binned, (_BINS - 2) / tl.maximum(depth, 1e-30), 0.0))
    tl.store(scratch.goals + row, top_k)


@triton.jit
def tw_sample_histogram(source: tl.tuple, scratch: tl.tuple, PROBABILITIES: tl.constexpr) -> None:
    await_earlier_kernels()
    row, part = own_part(source)
    _, slot, _, barred = sequence_of(source, row)
    top, floor, scale = tl.load(scratch.tops + row), tl.load(scratch.floors + row), tl.load(scratch.scales + row)
    temperature, top_k, _top_p = filters_of(source, row)
    if scale > 0:
        total = tl.full((), 0, tl.int64)
        for tile in range(source.span):
            # Narrow loads give the layout that the atomics take.
            ids = tl.max_contiguous((part * source.span + tile) * TILE + tl.arange(0, TILE), 1)
            x = ranked(read(source, row, slot, barred, ids, PROBABILITIES))
            masses, bins = mass(x, top, temperature, scratch.unit, PROBABILITIES), _bin(x, top, scale, PROBABILITIES)
            places, counts = scratch.histograms + row * _BINS + _place(bins), (bins < _BINS - 1) & (x >= floor)
            tl.atomic_add(places, tl.where(top_k == 0, masses, 1), counts, sem="relaxed")
            total += tl.sum(masses)
        tl.store(scratch.masses + row * PARTS + part, total)


@triton.jit
def tw_sample_bins(source: tl.tuple, scratch: tl.tuple) -> None:
    """The candidates are the cut's bin. For top-p after top-k, they are all that is above it as well."""
    await_earlier_kernels()
    row = tl.program_id(0).to(tl.int64)
    _, top_k, top_p = filters_of(source, row)
    if tl.load(scratch.scales + row) > 0:
        histogram = tl.load(scratch.histograms + row * _BINS + _place(tl.arange(0, _BINS)))
        goal = tl.where(top_k > 0, top_k, share_of(sum_of_parts(scratch.masses, row, source.parts), top_p))
        short = tl.cumsum(histogram, 0) < goal
        last = tl.minimum(tl.sum(short.to(tl.int32)), _BINS - 1)
        first = tl.where((top_k > 0) & (top_p < 1), 0, last)
        tl.store(scratch.bins + 2 * row, first)
        tl.store(scratch.bins + 2 * row + 1, last)
        tl.store(scratch.goals + row, goal - tl.sum(tl.where(short & (first > 0), histogram, 0)))


@triton.jit
def tw_sample_mark(source: tl.tuple, scratch: tl.tuple, PROBABILITIES: tl.constexpr) -> None:
    await_earlier_kernels()
    row, part = own_part(source)
    live, slot, _, barred = sequence_of(source, row)
    top, floor, scale = tl.load(scratch.tops + row), tl.load(scratch.floors + row), tl.load(scratch.scales + row)
    first, last = tl.load(scratch.bins + 2 * row), tl.load(scratch.bins + 2 * row + 1)
    found, words, bits = tl.full((), 0, tl.int32), tl.arange(0, _WORDS), tl.arange(0, 32)[None, :]
    if live:
        for tile in range(part * source.span, (part + 1) * source.span):
            x = ranked(read(source, row, slot, barred, words[:, None] * 32 + bits + tile * TILE, PROBABILITIES))
            taken = x >= floor
            if scale > 0:
                bins = _bin(x, top, scale, PROBABILITIES)
                taken &= (bins >= first) & (bins <= last)
            marks = tl.sum(tl.where(taken, 1 << bits, 0), 1)
            tl.store(scratch.marks + (row * source.parts * source.span + tile) * _WORDS + words, marks)
            found += tl.sum(_bit_count(marks))
    tl.store(scratch.found + row * PARTS + part, found)


@triton.jit
def _bit_count(words: tl.tensor) -> tl.tensor:
    pairs = words - ((words >> 1) & 0x55555555)
    nibbles = (pairs & 0x33333333) + ((pairs >> 2) & 0x33333333)
    return (((nibbles + (nibbles >> 4)) & 0x0F0F0F0F) * 0x01010101) >> 24


@triton.jit
def tw_sample_pack(source: tl.tuple, scratch: tl.tuple, PROBABILITIES: tl.constexpr) -> None:
    await_earlier_kernels()
    row, part = own_part(source)
    _, slot, _, barred = sequence_of(source, row)
    if tl.load(scratch.found + row * PARTS + part) > 0:
        start = sum_of_parts(scratch.found, row, part)
        for tile in range(part * source.span, (part + 1) * source.span):
            words = tl.arange(0, _WORDS) + tile * _WORDS
            marks = tl.load(scratch.marks + row * source.parts * source.span * _WORDS + words)
            counts = _bit_count(marks)
            places = start + tl.cumsum(counts, 0) - counts
            for turn in range(tl.max(counts)):
                ids = tl.where(marks != 0, words * 32 + _bit_count((marks - 1) & ~marks), source.vocabulary)
                keys = key_of(ranked(read(source, row, slot, barred, ids, PROBABILITIES)), ids)
                tl.store(scratch.candidates + row * source.vocabulary + places + turn, keys, marks != 0)
                marks &= marks - 1
            start += tl.sum(counts)


def lists_all_that_is_kept(source: Source, options: Options) -> bool:
    """Whether that is sure of every row, before any is read."""
    most = source.vocabulary // (source.span * _TOKENS_A_CANDIDATE.value)
    return options.top_ks is None and not options.joint and 0 < options.top_k <= most


def plan_candidates(source: Source, options: Options) -> tuple[list[Launch], Scratch]:
    rows, vocabulary = source.logits.shape
    listed = options.top_ks is not None or options.top_ps is not None or options.top_k > 0 or options.top_p < 1

    def empty(dtype: torch.dtype, *shape: int) -> Tensor:
        return source.logits.new_empty((rows, *shape), dtype=dtype)

    scratch = Scratch(
        maxima=empty(torch.float32, PARTS.value, _GROUPS.value),
        minima=empty(torch.float32, PARTS.value),
        tops=empty(torch.float32),
        floors=empty(torch.float32),
        scales=empty(torch.float32),
        histograms=empty(torch.int64, _BINS.value),
        masses=empty(torch.int64, PARTS.value),
        bins=empty(torch.int32, 2),
        goals=empty(torch.int64),
        marks=empty(torch.int32, source.parts * source.span, _WORDS.value),
        found=empty(torch.int32, PARTS.value),
        candidates=empty(torch.int64, vocabulary if listed else 1),
        unit=2.0 ** (62 - vocabulary.bit_length()),
    )
    programs, kind = rows * source.parts, {"PROBABILITIES": options.probabilities}
    launches = [
        planned(tw_sample_survey, programs, source, scratch, **kind),
        planned(tw_sample_floor, rows, source, scratch, threads=32, JOINT=options.joint, **kind),
    ]
    if listed and not lists_all_that_is_kept(source, options):
        launches.append(planned(tw_sample_histogram, programs, source, scratch, **kind))
        launches.append(planned(tw_sample_bins, rows, source, scratch))
    if listed:
        launches.append(planned(tw_sample_mark, programs, source, scratch, **kind))
        launches.append(planned(tw_sample_pack, programs, source, scratch, threads=_WORDS.value, **kind))
    return launches, scratch
