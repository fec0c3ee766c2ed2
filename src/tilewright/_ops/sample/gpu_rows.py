"""What the Triton kernels share: reading a row, its options and its noise.

A row is cut into at most PARTS parts, a program each. A part is `span` tiles, which is one for today's vocabularies.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from tilewright._kernels.dropout.gpu import mix
from tilewright._kernels.gpu.launch import launcher
from tilewright._kernels.gpu.math import exp, log_normal, tanh
from tilewright._ops.sample.records import Options
from tilewright._runtime.layout import ceil_div
from tilewright._runtime.targets import target_of

Launch = Callable[[], None]

TILE, PARTS = tl.constexpr(4096), tl.constexpr(64)
INFINITY = tl.constexpr(float("inf"))
NO_TOKEN = tl.constexpr(2**31 - 1)


def unspecialised(count: int) -> int:
    """`count` as an odd number over 1, for `counted`. `do_not_specialize` does not reach into a record."""
    return 2 * count + 3


@triton.jit
def counted(code: tl.tensor) -> tl.tensor:
    return (code - 3) >> 1


class History(NamedTuple):
    """What a decoding step's rows have behind them. It is empty, not None, for others, which Triton 3.6 needs."""

    lengths: Tensor | None = None
    slots: Tensor | None = None
    counts: Tensor | None = None
    minimums: Tensor | None = None
    end_tokens: Tensor | None = None
    seen: Tensor | None = None
    ends: int | None = None  # unspecialised, as is the next
    sequences: int | None = None
    penalty: float | None = None


class Source(NamedTuple):
    """The rows, and the `Options` that are run-time values."""

    logits: Tensor
    stride: int
    vocabulary: int
    span: int
    parts: int
    history: History
    softcap: float | None
    temperatures: Tensor | None
    top_ks: Tensor | None
    top_ps: Tensor | None
    min_ps: Tensor | None
    temperature: float
    top_k: int  # unspecialised
    top_p: float
    min_p: float


def source_of(logits: Tensor, options: Options, history: History | None = None, most_parts: int = 0) -> Source:
    rows, vocabulary = logits.shape
    tiles = ceil_div(vocabulary, TILE.value)
    span = ceil_div(tiles, most_parts or PARTS.value)
    shape = logits.stride(0) if rows > 1 else vocabulary, vocabulary, span, ceil_div(tiles, span)
    numbers = options.temperature, unspecialised(options.top_k), options.top_p, options.min_p
    return Source(logits, *shape, history or History(), options.softcap or None, *options[:4], *numbers)


def planned(kernel: Any, programs: int, source: Source, *arguments: Any, threads: int = 256, **flags: Any) -> Launch:
    warps = target_of(source.logits).warps(threads)
    return functools.partial(launcher(kernel, num_warps=warps, **flags), (programs,), source, *arguments)


def run(launches: list[Launch]) -> None:
    for launch in launches:
        launch()


@triton.jit
def own_part(source: tl.tuple) -> tuple[tl.tensor, tl.tensor]:
    """This program's row, and its part of it."""
    return (tl.program_id(0) // source.parts).to(tl.int64), tl.program_id(0) % source.parts


@triton.jit
def option(by_row: tl.tensor, number: tl.tensor, row: tl.tensor) -> tl.tensor:
    return tl.load(by_row + row) if by_row is not None else tl.full((), 0, tl.int32) + number


@triton.jit
def sequence_of(source: tl.tuple, row: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """Whether the row is live, its sequence, that one's count, and how many end tokens it may not have yet."""
    if source.history.lengths is None:
        zero = tl.full((), 0, tl.int32)
        live, slot, count, barred = zero == 0, row, zero, zero
    else:
        slot = tl.load(source.history.slots + row).to(tl.int64)
        live = (tl.load(source.history.lengths + row) >= 0) & (slot >= 0) & (slot < counted(source.history.sequences))
        count = tl.load(source.history.counts + slot, live, -1)
        barred = tl.where(count < tl.load(source.history.minimums + slot, live, 0), counted(source.history.ends), 0)
        live = count >= 0
    return live, slot, count, barred


@triton.jit
def read(
    source: tl.tuple, row: tl.tensor, slot: tl.tensor, barred: tl.tensor, ids: tl.tensor, PROBABILITIES: tl.constexpr
) -> tl.tensor:
    """These tokens' float32 values before the temperature. -inf is a token that cannot be drawn, or is not there."""
    inside = ids < source.vocabulary
    x = tl.load(source.logits + row * source.stride + ids, inside, 0.0).to(tl.float32)
    if source.softcap is not None:
        x = tanh(x / source.softcap) * source.softcap
    if source.history.seen is not None:
        seen = tl.load(source.history.seen + slot * source.vocabulary + ids, inside, 0)
        penalty = tl.full((), 0.0, tl.float32) + source.history.penalty
        x = tl.where(seen, tl.where(x < 0, x * penalty, tl.div_rn(x, penalty)), x)
    if source.history.end_tokens is not None:
        for end in range(barred):
            token = tl.load(source.history.end_tokens + end)
            x = tl.where(ids == tl.where(token == token.to(tl.int32), token, -1).to(tl.int32), -INFINITY, x)
    if PROBABILITIES:
        x = tl.where(x <= 0, -INFINITY, x)
    return tl.where(inside, x, -INFINITY)


@triton.jit
def ranked(x: tl.tensor) -> tl.tensor:
    """NaN ranks as infinity, and -0 as 0."""
    return tl.where(x != x, INFINITY, x + 0.0)


@triton.jit
def ordered_bits(bits: tl.tensor) -> tl.tensor:
    """Turns a float's bits into an integer that sorts as it does, and back."""
    return bits ^ ((bits >> 31) & 0x7FFFFFFF)


@triton.jit
def key_of(x: tl.tensor, ids: tl.tensor) -> tl.tensor:
    """A token's place in the order that the filters cut. A row's cut is the lowest key that it keeps."""
    return (ordered_bits(x.to(tl.int32, bitcast=True)).to(tl.int64) << 32) | ids


@triton.jit
def value_of(key: tl.tensor) -> tl.tensor:
    return ordered_bits((key >> 32).to(tl.int32)).to(tl.float32, bitcast=True)


@triton.jit
def midpoint(low: tl.tensor, high: tl.tensor) -> tl.tensor:
    """Rounded up, and without overflow."""
    return (low | high) - ((low ^ high) >> 1)


@triton.jit
def is_kept(x: tl.tensor, ids: tl.tensor, cut: tl.tensor) -> tl.tensor:
    return (x > value_of(cut)) | ((x == value_of(cut)) & (ids >= cut.to(tl.int32)))


@triton.jit
def gap(x: tl.tensor, top: tl.tensor, temperature: tl.tensor, PROBABILITIES: tl.constexpr) -> tl.tensor:
    """The logarithm of `weight`."""
    return tl.log(weight(x, top, temperature, True)) if PROBABILITIES else (x - top) * _inverse(temperature)


@triton.jit
def weight(x: tl.tensor, top: tl.tensor, temperature: tl.tensor, PROBABILITIES: tl.constexpr) -> tl.tensor:
    """A token's probability over that of `top`."""
    if PROBABILITIES:
        result = tl.where(x == top, x - top + 1.0, tl.maximum(x, 0.0) / top)
    else:
        result = exp((x - top) * _inverse(temperature))
    return result


@triton.jit
def _inverse(temperature: tl.tensor) -> tl.tensor:
    """Neither 0 nor infinite for a positive temperature, since it multiplies both."""
    return 1.0 / tl.where(temperature > 0, tl.minimum(tl.maximum(temperature, 1e-37), 1e30), 0.0)


@triton.jit
def stream(seeds: tl.tensor, sequence: tl.tensor, number: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The two words that make one draw's noise."""
    one, other = tl.load(seeds), tl.load(seeds + 1)
    first = mix(mix(one.to(tl.uint32) + mix(((one >> 32) + 1).to(tl.uint32))) + sequence.to(tl.uint32))
    second = mix(mix(other.to(tl.uint32) + mix(((other >> 32) + 1).to(tl.uint32))) + number.to(tl.uint32))
    return first + second, second ^ mix(first)


@triton.jit
def uniform(words: tl.tuple, ids: tl.tensor) -> tl.tensor:
    bits = mix(mix(ids.to(tl.uint32) + words[0]) ^ words[1])
    return tl.minimum((bits.to(tl.float32) + 0.5) * 2.3283064365386963e-10, 0.99999994)


@triton.jit
def race(
    x: tl.tensor, ids: tl.tensor, temperature: tl.tensor, words: tl.tuple, PROBABILITIES: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """A tile's winner and its float64 score. Noise is added to the gaps, as a large logit would round it away."""
    top = tl.max(x)
    if words is None:
        score, winner = top.to(tl.float64), tl.min(tl.where(x == top, ids, NO_TOKEN))
    else:
        u = uniform(words, ids)
        wait = tl.where(u < 0.03125, (((0.25 * u + 0.333333343) * u + 0.5) * u + 1.0) * u, -log_normal(1.0 - u))
        draws = (temperature > 0) & (tl.abs(top) < INFINITY)
        greedy = tl.where(x == top, 0.0, -INFINITY)
        perturbed = tl.where(draws, gap(x, top, temperature, PROBABILITIES) - log_normal(wait), greedy)
        best = tl.max(perturbed)
        level = tl.where(draws, tl.log(top), top) if PROBABILITIES else top
        # Noise of this floor's size still parts tiles with equal tops in float64, and cannot reorder unequal ones.
        spread = tl.where(draws, tl.maximum(tl.minimum(temperature, 1e30), tl.abs(level) * 1e-9), 0.0)
        score = level.to(tl.float64) + spread.to(tl.float64) * best.to(tl.float64)
        winner = tl.min(tl.where(perturbed == best, ids, NO_TOKEN))
    return score, winner
