"""Finding each row's cut, in four launches.

A survey finds the range in which the cut must lie. A histogram over that range finds its bin. That bin's tokens are
gathered, and one program searches them. Probabilities are summed as integers, so their order does not matter.
The range only saves time: all that is below it shares the last bin.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from tilewright._kernels.gpu.dependent_launch import await_earlier_kernels
from tilewright._kernels.gpu.math import log_normal
from tilewright._ops.sample.gpu_rows import (
    INFINITY,
    PARTS,
    TILE,
    Launch,
    Source,
    counted,
    key_of,
    option,
    own_part,
    planned,
    ranked,
    read,
    sequence_of,
    value_of,
    weight,
)
from tilewright._ops.sample.records import Options

_GROUPS = tl.constexpr(16)  # of a part, each with its own maximum
_BINS = tl.constexpr(1024)
_WIDTH = tl.constexpr(16)  # how many of each part's candidates the search reads at a time
_HIGHEST = tl.constexpr(2**63 - 1)


class _Scratch(NamedTuple):
    maxima: Tensor  # (rows, PARTS, _GROUPS)
    minima: Tensor  # (rows, PARTS), of the finite values
    ranges: Tensor  # (rows, 2): the top, and the bins in a unit of depth. That is 0 if nothing is to be searched
    histograms: Tensor  # (rows, _BINS): counts under top-k, or else masses
    masses: Tensor  # (rows, PARTS)
    goals: Tensor  # (rows,): the count or mass that the candidates have to supply
    found: Tensor  # (rows, PARTS): how many candidates
    candidates: Tensor  # (rows, parts, span * TILE) keys
    unit: float  # the top's mass


@triton.jit
def _filters(source: tl.tuple, row: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The temperature, top-k (0 if it is off) and top-p."""
    top_k = option(source.top_ks, counted(source.top_k), row)
    top_k = tl.where((top_k > 0) & (top_k < source.vocabulary), top_k, 0).to(tl.int32)
    return option(source.temperatures, source.temperature, row), top_k, option(source.top_ps, source.top_p, row)


@triton.jit
def _depth(x: tl.tensor, top: tl.tensor, PROBABILITIES: tl.constexpr) -> tl.tensor:
    """How far below the top, as a logit. It need only never grow with x."""
    if PROBABILITIES:
        bits = tl.maximum(x, 0.0).to(tl.int32, bitcast=True)
        depth = (top.to(tl.int32, bitcast=True) - bits).to(tl.float32) * 8.262958e-08
    else:
        depth = top - x
    return depth


@triton.jit
def _bin(x: tl.tensor, top: tl.tensor, scale: tl.tensor, PROBABILITIES: tl.constexpr) -> tl.tensor:
    return tl.minimum(_depth(x, top, PROBABILITIES) * scale, _BINS - 1).to(tl.int32)


@triton.jit
def _place(bins: tl.tensor) -> tl.tensor:
    """Neighbours are busy together, so they lie in different cache lines."""
    return (bins & 63) * (_BINS // 64) + (bins >> 6)


@triton.jit
def _mass(
    x: tl.tensor, top: tl.tensor, temperature: tl.tensor, unit: tl.tensor, PROBABILITIES: tl.constexpr
) -> tl.tensor:
    return (weight(x, top, temperature, PROBABILITIES) * unit).to(tl.int64)


@triton.jit
def _share(total: tl.tensor, top_p: tl.tensor) -> tl.tensor:
    """With the slack that reference.py explains."""
    share = total.to(tl.float64) * tl.maximum(top_p, 0.0).to(tl.float64)
    return tl.maximum((share - share * 1.1920928955078125e-07).to(tl.int64), 1)


@triton.jit
def _of_parts(source: tl.tuple, values: tl.tensor, row: tl.tensor, missing: tl.constexpr) -> tl.tensor:
    parts = tl.arange(0, PARTS)
    return tl.load(values + row * PARTS + parts, parts < source.parts, missing)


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
def _range(
    source: tl.tuple, scratch: tl.tuple, row: tl.tensor, PROBABILITIES: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The k-th largest is no lower than the least of k or more groups' maxima."""
    temperature, top_k, top_p = _filters(source, row)
    groups = tl.arange(0, PARTS * _GROUPS // 64)[:, None] * 64 + tl.arange(0, 64)[None, :]
    maxima = tl.load(scratch.maxima + row * PARTS * _GROUPS + groups, groups < source.parts * _GROUPS, -INFINITY)
    floor = tl.min(_of_parts(source, scratch.minima, row, INFINITY))
    merged = tl.max(maxima, 0)
    top = tl.max(merged)
    if (top_k > 0) & (top_k <= source.vocabulary // (source.span * (TILE // _GROUPS))):
        bounds = tl.where(top_k <= 64, merged[None, :], maxima)
        floor = tl.min(tl.where(bounds > -INFINITY, bounds, INFINITY))
    # All that is deeper than this has less than 1 - top_p of the mass.
    reach = temperature * (log_normal(source.vocabulary / (1.0 - tl.minimum(tl.maximum(top_p, 0.0), 0.99999994))) + 1.0)
    depth = tl.minimum(_depth(floor, top, PROBABILITIES), tl.where(top_k > 0, 128.0, tl.minimum(reach, 1e30)))
    searched = (temperature > 0) & (tl.abs(top) < INFINITY) & ((top_k > 0) | (top_p < 1))
    return top, tl.where(searched, (_BINS - 2) / tl.maximum(depth, 1e-30), 0.0)


@triton.jit
def tw_sample_histogram(source: tl.tuple, scratch: tl.tuple, PROBABILITIES: tl.constexpr, JOINT: tl.constexpr) -> None:
    await_earlier_kernels()
    row, part = own_part(source)
    live, slot, _, barred = sequence_of(source, row)
    if live:
        temperature, top_k, _top_p = _filters(source, row)
        top, scale = _range(source, scratch, row, PROBABILITIES)
        if part == 0:
            tl.store(scratch.ranges + 2 * row, top)
            tl.store(scratch.ranges + 2 * row + 1, scale)
        if scale > 0:
            total = tl.full((), 0, tl.int64)
            for tile in range(source.span):
                ids = (part * source.span + tile) * TILE + tl.arange(0, TILE)
                x = ranked(read(source, row, slot, barred, ids, PROBABILITIES))
                amounts = tl.full((TILE,), 1, tl.int64)
                if (top_k == 0) | JOINT:
                    masses = _mass(x, top, temperature, scratch.unit, PROBABILITIES)
                    total += tl.sum(masses)
                    amounts = tl.where(top_k == 0, masses, 1)
                bins = _bin(x, top, scale, PROBABILITIES)
                counts = (bins < _BINS - 1) & (x > -INFINITY)
                tl.atomic_add(scratch.histograms + row * _BINS + _place(bins), amounts, counts, sem="relaxed")
            tl.store(scratch.masses + row * PARTS + part, total)


@triton.jit
def tw_sample_gather(source: tl.tuple, scratch: tl.tuple, PROBABILITIES: tl.constexpr) -> None:
    """Takes the cut's bin. For top-p after top-k, it takes all that is above as well."""
    await_earlier_kernels()
    row, part = own_part(source)
    live, slot, _, barred = sequence_of(source, row)
    top, scale = tl.load(scratch.ranges + 2 * row, live, 0.0), tl.load(scratch.ranges + 2 * row + 1, live, 0.0)
    if scale > 0:
        _temperature, top_k, top_p = _filters(source, row)
        histogram = tl.load(scratch.histograms + row * _BINS + _place(tl.arange(0, _BINS)))
        goal = top_k.to(tl.int64)
        if top_k == 0:
            goal = _share(tl.sum(_of_parts(source, scratch.masses, row, 0)), top_p)
        short = tl.cumsum(histogram, 0) < goal
        last = tl.minimum(tl.sum(short.to(tl.int32)), _BINS - 1)
        first = tl.where((top_k > 0) & (top_p < 1), 0, last)
        if part == 0:
            tl.store(scratch.goals + row, goal - tl.sum(tl.where(short & (first > 0), histogram, 0)))
        found = tl.full((), 0, tl.int32)
        own = scratch.candidates + (row * source.parts + part) * source.span * TILE
        for tile in range(source.span):
            ids = (part * source.span + tile) * TILE + tl.arange(0, TILE)
            x = ranked(read(source, row, slot, barred, ids, PROBABILITIES))
            bins = _bin(x, top, scale, PROBABILITIES)
            taken = (bins >= first) & (bins <= last) & (x > -INFINITY)
            tl.store(own + found + tl.cumsum(taken.to(tl.int32), 0) - 1, key_of(x, ids), taken)
            found += tl.sum(taken.to(tl.int32))
        tl.store(scratch.found + row * PARTS + part, found)


@triton.jit
def tw_sample_search(
    source: tl.tuple,
    scratch: tl.tuple,
    cuts: tl.tensor,
    PROBABILITIES: tl.constexpr,
    JOINT: tl.constexpr,
    KEEPS_TIES: tl.constexpr,
) -> None:
    """Bisects for top-k and then for top-p. Each bound moves on to a candidate, so few rounds are needed."""
    await_earlier_kernels()
    row = tl.program_id(0).to(tl.int64)
    live, _, _, _ = sequence_of(source, row)
    top, scale = tl.load(scratch.ranges + 2 * row, live, 0.0), tl.load(scratch.ranges + 2 * row + 1, live, 0.0)
    temperature, top_k, top_p = _filters(source, row)
    cut = key_of(tl.full((), -INFINITY, tl.float32), 0)
    if scale > 0:
        found = _of_parts(source, scratch.found, row, 0)
        most, goal = tl.max(found), tl.load(scratch.goals + row)
        starts = scratch.candidates + (row * source.parts + tl.arange(0, PARTS)) * source.span * TILE
        for by_mass in range(tl.where(top_k > 0, 0, 1), tl.where(top_p < 1, 2, 1)):
            telling = tl.where((by_mass == 0) | KEEPS_TIES, -(2**32), -1).to(tl.int64)  # the bits that part two keys
            pivot, high, opening = cut, key_of(top, 2**31 - 1), scale > 0
            while opening | (cut < high):
                sums = tl.zeros((PARTS, _WIDTH), tl.int64)
                # The nearest keys on each side of the pivot, the lower one as its complement.
                above = tl.full((PARTS, _WIDTH), _HIGHEST, tl.int64)
                below = tl.full((PARTS, _WIDTH), _HIGHEST, tl.int64)
                for start in range(0, most, _WIDTH):
                    places = start + tl.arange(0, _WIDTH)[None, :]
                    there = places < found[:, None]
                    keys = tl.load(starts[:, None] + places, there, 0) & telling
                    masses = _mass(tl.where(there, value_of(keys), top), top, temperature, scratch.unit, PROBABILITIES)
                    sums += tl.where(there & (keys >= pivot), tl.where(by_mass == 1, masses, 1), 0)
                    above = tl.where(there & (keys >= pivot), tl.minimum(above, keys), above)
                    below = tl.where(there & (keys < pivot), tl.minimum(below, -1 - keys), below)
                total = tl.sum(sums)
                if opening & (by_mass == 1) & (top_k > 0):
                    goal = _share(tl.sum(_of_parts(source, scratch.masses, row, 0)) if JOINT else total, top_p)
                enough = opening | (total >= goal)
                nearest = tl.min(tl.where(enough, above, below))
                cut = tl.where(enough & (nearest < _HIGHEST), nearest, cut)
                high = tl.where(enough, high, -1 - nearest)
                pivot, opening = (cut | high) - ((cut ^ high) >> 1), scale < 0
    min_p = tl.minimum(option(source.min_ps, source.min_p, row), 1.0)
    if (min_p > 0) & (temperature > 0) & (tl.abs(top) < INFINITY):
        cut = tl.maximum(cut, key_of(ranked(top * min_p if PROBABILITIES else top + temperature * tl.log(min_p)), 0))
    tl.store(cuts + row, cut)


def plan_cuts(source: Source, options: Options) -> tuple[list[Launch], Tensor | None]:
    """The launches, and where they leave the cuts. Neither is needed without a filter."""
    rows, vocabulary = source.logits.shape
    if not options.filters(vocabulary):
        return [], None

    def empty(dtype: torch.dtype, *shape: int) -> Tensor:
        return source.logits.new_empty((rows, *shape), dtype=dtype)

    scratch = _Scratch(
        maxima=empty(torch.float32, PARTS.value, _GROUPS.value),
        minima=empty(torch.float32, PARTS.value),
        ranges=empty(torch.float32, 2),
        histograms=empty(torch.int64, _BINS.value),
        masses=empty(torch.int64, PARTS.value),
        goals=empty(torch.int64),
        found=empty(torch.int32, PARTS.value),
        candidates=empty(torch.int64, source.parts, source.span * TILE.value),
        unit=2.0 ** (62 - vocabulary.bit_length()),
    )
    cuts, programs, kind = empty(torch.int64), rows * source.parts, {"PROBABILITIES": options.probabilities}
    return [
        planned(tw_sample_survey, programs, source, scratch, **kind),
        planned(tw_sample_histogram, programs, source, scratch, threads=512, JOINT=options.joint, **kind),
        planned(tw_sample_gather, programs, source, scratch, threads=512, **kind),
        planned(
            tw_sample_search, rows, source, scratch, cuts, JOINT=options.joint, KEEPS_TIES=options.keeps_ties, **kind
        ),
    ], cuts
