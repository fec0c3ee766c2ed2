"""Speculative sampling in Triton, a program for each chain."""

import triton
import triton.language as tl
from torch import Tensor

from tilewright._kernels.gpu.launch import launcher
from tilewright._ops.sample.gpu_rows import INFINITY, TILE, race, ranked, stream, uniform
from tilewright._runtime.targets import target_of

_PLACES = tl.constexpr(32)  # of a chain, that are tried at a time


@triton.jit(do_not_specialize=["length"])
def tw_verify_drafts(
    target: tl.tensor,
    draft: tl.tensor,
    tokens: tl.tensor,
    seeds: tl.tensor,
    chain: tl.tensor,
    passed: tl.tensor,
    emitted: tl.tensor,
    target_strides: tl.tuple,
    draft_strides: tl.tuple,
    length: tl.tensor,
    vocabulary: tl.tensor,
    OWN_SEEDS: tl.constexpr,
) -> None:
    row, zero = tl.program_id(0).to(tl.int64), tl.full((), 0, tl.int32)
    target, draft, tokens = target + row * target_strides[0], draft + row * draft_strides[0], tokens + row * length
    seeds, sequence = (seeds + 2 * row) if OWN_SEEDS else seeds, zero if OWN_SEEDS else row
    count, stop = zero, zero + length
    for start in range(0, length, _PLACES):
        places = start + tl.arange(0, _PLACES)
        ids = tl.load(tokens + places, places < length, -1)
        inside = (ids >= 0) & (ids < vocabulary)
        wanted = tl.load(target + places.to(tl.int64) * target_strides[1] + ids, inside, 0.0).to(tl.float32)
        offered = tl.load(draft + places.to(tl.int64) * draft_strides[1] + ids, inside, 0.0).to(tl.float32)
        passes = uniform(stream(seeds, sequence, zero + 1), places) * offered < wanted
        count, stop = count + tl.sum(passes.to(tl.int32)), tl.minimum(stop, tl.min(tl.where(passes, length, places)))

    target, draft = target + stop.to(tl.int64) * target_strides[1], draft + stop.to(tl.int64) * draft_strides[1]
    best, winner, words = tl.full((), -INFINITY, tl.float64), zero, stream(seeds, sequence, zero)
    failed = tl.load(tokens + stop, stop < length, -1)
    for alone in range(tl.where((failed >= 0) & (failed < vocabulary), 0, 1), 2):  # the excess, or else the target
        for first in range(0, tl.where(best == -INFINITY, vocabulary, 0), TILE):
            columns = first + tl.arange(0, TILE)
            excess = tl.load(target + columns, columns < vocabulary, 0.0).to(tl.float32)
            excess -= tl.load(draft + columns, (columns < vocabulary) & (alone == 0), 0.0).to(tl.float32)
            score, token = race(ranked(tl.where(excess <= 0, -INFINITY, excess)), columns, zero + 1.0, words, True)
            best, winner = tl.where(score > best, score, best), tl.where(score > best, token, winner)

    for start in range(0, length + 1, _PLACES):
        places = start + tl.arange(0, _PLACES)
        standing = tl.load(tokens + places, places < stop, -1).to(tl.int32)
        tl.store(chain + row * (length + 1) + places, tl.where(places == stop, winner, standing), places <= length)
    tl.store(passed + row, count)
    tl.store(emitted + row, stop)


def verify_drafts(target: Tensor, draft: Tensor, tokens: Tensor, seeds: Tensor, *results: Tensor) -> None:
    rows, length, vocabulary = draft.shape
    launch = launcher(tw_verify_drafts, OWN_SEEDS=seeds.ndim == 2, num_warps=target_of(target).warps(512))
    launch((rows,), target, draft, tokens, seeds, *results, target.stride()[:2], draft.stride()[:2], length, vocabulary)
