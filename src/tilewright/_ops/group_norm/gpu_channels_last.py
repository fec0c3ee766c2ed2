"""GroupNorm in Triton with channels last, for the samples that are too large for gpu_strips.py.

Tiles ignore the groups, so that loads are wide whatever a group's size. Each direction is three launches: sums for
each channel over a span of positions, a merge for each group, and an elementwise write. The spans depend on the
sample's shape alone, which keeps its bits apart from the batch around it.
"""

import functools
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from tilewright._C import Launcher
from tilewright._kernels.gpu.dependent_launch import await_earlier_kernels
from tilewright._kernels.gpu.launch import launcher
from tilewright._kernels.gpu.math import aligned
from tilewright._kernels.gpu.row_planning import covering_block
from tilewright._kernels.norms.gpu_shared import (
    BackwardInputs,
    ForwardTensors,
    GroupSizes,
    activated,
    before_activation,
    load_parameter,
    new_partials,
)
from tilewright._runtime.layout import alignment, ceil_div
from tilewright._runtime.targets import Target, target_of


class _Tuning(NamedTuple):
    tile: int
    threads: int
    widest: int  # channels of a tile
    summed_tiles: int  # the fewest tiles in a span
    written_tiles: int  # tiles that a writing program takes


_DEFAULT = _Tuning(tile=2048, threads=256, widest=128, summed_tiles=8, written_tiles=4)
_FORWARD = {"sm90": _Tuning(tile=2048, threads=64, widest=128, summed_tiles=8, written_tiles=1), "default": _DEFAULT}
_BACKWARD = {"sm90": _Tuning(tile=4096, threads=128, widest=128, summed_tiles=4, written_tiles=1), "default": _DEFAULT}
_SILU_BACKWARD = _BACKWARD | {"sm90": _Tuning(tile=2048, threads=128, widest=128, summed_tiles=8, written_tiles=2)}
_MOST_SPANS = 256

_SIZES = ["channels", "group_channels", "positions", "span", "spans"]


@triton.jit
def _locate(
    program: tl.tensor,
    channels: tl.tensor,
    positions: tl.tensor,
    span: tl.tensor,
    spans: tl.tensor,
    BLOCK: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """A program's span among all samples', its channels, the offset of its first position, and its positions."""
    tiles_across = tl.cdiv(channels, BLOCK)
    part = program // tiles_across
    first = (part % spans).to(tl.int64) * span
    start = ((part // spans).to(tl.int64) * positions + first) * channels
    channel = (program % tiles_across * BLOCK + tl.arange(0, BLOCK))[None, :]
    return part, channel, start, tl.minimum(span, positions - first).to(tl.int32)


@triton.jit
def _tile(
    first: tl.tensor, count: tl.tensor, channel: tl.tensor, channels: tl.tensor, ROWS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The offsets and the mask of a tile within a span."""
    row = (first + tl.arange(0, ROWS))[:, None]
    return row.to(tl.int64) * channels + channel, (row < count) & (channel < channels)


@triton.jit
def _load_by_channel(
    per_group: tl.tensor, sample: tl.tensor, channel: tl.tensor, channels: tl.tensor, group_channels: tl.tensor
) -> tl.tensor:
    return tl.load(
        per_group + sample.to(tl.int64) * (channels // group_channels) + channel // group_channels,
        channel < channels,
        0.0,
    )


@triton.jit(do_not_specialize=_SIZES)
def tw_group_norm_span_moments(
    x: tl.tensor,
    partials: tl.tensor,
    channels: tl.tensor,
    positions: tl.tensor,
    span: tl.tensor,
    spans: tl.tensor,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    ALIGN: tl.constexpr,
) -> None:
    """Each channel's mean and centred sum of squares, summed about the first tile's mean so that they do not cancel."""
    await_earlier_kernels()
    channels = aligned(channels, ALIGN)
    part, channel, start, count = _locate(tl.program_id(0), channels, positions, span, spans, BLOCK)
    at, inside = _tile(0, count, channel, channels, ROWS)
    first_tile = tl.load(x + start + at, inside, 0.0).to(tl.float32)
    ahead_at, ahead_inside = _tile(ROWS, count, channel, channels, ROWS)
    ahead = tl.load(x + start + ahead_at, ahead_inside, 0.0)
    pivot = tl.sum(first_tile, 0)[None, :] / tl.minimum(count, ROWS)
    offsets = tl.where(inside, first_tile - pivot, 0.0)
    squares = offsets * offsets
    for first in range(ROWS, count, ROWS):
        value = ahead
        next_at, next_inside = _tile(first + ROWS, count, channel, channels, ROWS)
        ahead = tl.load(x + start + next_at, next_inside, 0.0)
        offset = tl.where((first + tl.arange(0, ROWS) < count)[:, None], value.to(tl.float32) - pivot, 0.0)
        offsets += offset
        squares += offset * offset
    total = tl.sum(offsets, 0)[None, :]
    target = partials + part.to(tl.int64) * 2 * channels + channel
    tl.store(target, pivot + total / count, channel < channels)
    tl.store(target + channels, tl.sum(squares, 0)[None, :] - total * (total / count), channel < channels)


@triton.jit(do_not_specialize=_SIZES)
def tw_group_norm_merge_moments(
    partials: tl.tensor,
    means: tl.tensor,
    rstds: tl.tensor,
    channels: tl.tensor,
    group_channels: tl.tensor,
    positions: tl.tensor,
    span: tl.tensor,
    spans: tl.tensor,
    eps: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    await_earlier_kernels()
    unit, groups, size = (
        tl.program_id(0).to(tl.int64),
        channels // group_channels,
        group_channels.to(tl.int64) * positions,
    )
    partials += unit // groups * spans * 2 * channels + unit % groups * group_channels
    mean = tl.load(partials)
    squares = 0.0
    # The first pass corrects the mean, and the second sums the squares about it.
    for corrected in tl.static_range(2):
        sums = tl.zeros((BLOCK,), tl.float32)
        for first in range(0, spans * group_channels, BLOCK):
            index = first + tl.arange(0, BLOCK)
            part = (index // group_channels).to(tl.int64)
            source = partials + part * 2 * channels + index % group_channels
            counts = tl.maximum(tl.minimum(span, positions - part * span), 0).to(tl.float32)
            gap = tl.load(source, part < spans, 0.0) - mean
            if corrected:
                sums += tl.load(source + channels, part < spans, 0.0) + counts * gap * gap
            else:
                sums += counts * gap
        if corrected:
            squares = tl.abs(tl.sum(sums))
        else:
            mean += tl.sum(sums) / size
    tl.store(means + unit, mean)
    tl.store(rstds + unit, tl.rsqrt(squares / size + eps))


@triton.jit(do_not_specialize=_SIZES)
def tw_group_norm_channels_last_forward(
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    y: tl.tensor,
    means: tl.tensor,
    rstds: tl.tensor,
    channels: tl.tensor,
    group_channels: tl.tensor,
    positions: tl.tensor,
    span: tl.tensor,
    spans: tl.tensor,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    ALIGN: tl.constexpr,
    SILU: tl.constexpr,
) -> None:
    await_earlier_kernels()
    channels = aligned(channels, ALIGN)
    program = tl.num_programs(0) - 1 - tl.program_id(0)  # what the sums read last is still cached
    part, channel, start, count = _locate(program, channels, positions, span, spans, BLOCK)
    mean = _load_by_channel(means, part // spans, channel, channels, group_channels)
    scale = _load_by_channel(rstds, part // spans, channel, channels, group_channels)
    scale *= load_parameter(weight, channel, channel < channels, 1.0)
    shift = load_parameter(bias, channel, channel < channels, 0.0)
    for first in range(0, count, ROWS):
        at, inside = _tile(first, count, channel, channels, ROWS)
        value = tl.load(x + start + at, inside, 0.0, eviction_policy="evict_first").to(tl.float32)
        tl.store(y + start + at, activated((value - mean) * scale + shift, SILU), inside, eviction_policy="evict_first")


@triton.jit(do_not_specialize=_SIZES)
def tw_group_norm_channels_last_backward(
    dy: tl.tensor,
    x: tl.tensor,
    means: tl.tensor,
    rstds: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    results: tl.tensor,
    intercepts: tl.tensor,
    slopes: tl.tensor,
    channels: tl.tensor,
    group_channels: tl.tensor,
    positions: tl.tensor,
    span: tl.tensor,
    spans: tl.tensor,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    ALIGN: tl.constexpr,
    SILU: tl.constexpr,
    WRITES: tl.constexpr,
    EVICT: tl.constexpr,
) -> None:
    """With WRITES the results are dx. Without, they are each channel's sums of g and g · normalised x."""
    await_earlier_kernels()
    channels = aligned(channels, ALIGN)
    program = tl.num_programs(0) - 1 - tl.program_id(0) if WRITES else tl.program_id(0)
    part, channel, start, count = _locate(program, channels, positions, span, spans, BLOCK)
    mean = _load_by_channel(means, part // spans, channel, channels, group_channels)
    rstd = _load_by_channel(rstds, part // spans, channel, channels, group_channels)
    scale = rstd * load_parameter(weight, channel, channel < channels, 1.0)
    shift = load_parameter(bias, channel, channel < channels, 0.0)
    if WRITES:
        intercept = _load_by_channel(intercepts, part // spans, channel, channels, group_channels)
        slope = _load_by_channel(slopes, part // spans, channel, channels, group_channels)
    grad_sum = tl.zeros((ROWS, BLOCK), tl.float32)
    projection = tl.zeros((ROWS, BLOCK), tl.float32)
    for first in range(0, count, ROWS):
        at, inside = _tile(first, count, channel, channels, ROWS)
        centred = tl.load(x + start + at, inside, 0.0, eviction_policy=EVICT).to(tl.float32) - mean
        grad = tl.load(dy + start + at, inside, 0.0, eviction_policy=EVICT).to(tl.float32)
        grad = before_activation(grad, centred, scale, shift, SILU)
        if WRITES:
            tl.store(results + start + at, grad * scale - intercept - centred * slope, inside, eviction_policy=EVICT)
        else:
            grad_sum += grad
            projection += grad * centred
    if not WRITES:
        target = results + part.to(tl.int64) * 2 * channels + channel
        tl.store(target, tl.sum(grad_sum, 0)[None, :], channel < channels)
        tl.store(target + channels, tl.sum(projection, 0)[None, :] * rstd, channel < channels)


@triton.jit(do_not_specialize=_SIZES)
def tw_group_norm_merge_sums(
    partials: tl.tensor,
    rstds: tl.tensor,
    weight: tl.tensor,
    intercepts: tl.tensor,
    slopes: tl.tensor,
    channels: tl.tensor,
    group_channels: tl.tensor,
    positions: tl.tensor,
    spans: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """A group's two terms in dx = g · rstd · weight - intercept - (x - mean) · slope."""
    await_earlier_kernels()
    unit, groups = tl.program_id(0).to(tl.int64), channels // group_channels
    rstd = tl.load(rstds + unit)
    intercept = tl.zeros((BLOCK,), tl.float32)
    slope = tl.zeros((BLOCK,), tl.float32)
    for first in range(0, spans * group_channels, BLOCK):
        index = first + tl.arange(0, BLOCK)
        channel, inside = unit % groups * group_channels + index % group_channels, index < spans * group_channels
        source = partials + (unit // groups * spans + index // group_channels) * 2 * channels + channel
        scale = load_parameter(weight, channel, inside, 1.0)
        intercept += scale * tl.load(source, inside, 0.0)
        slope += scale * tl.load(source + channels, inside, 0.0)
    factor = rstd / (group_channels.to(tl.int64) * positions)
    tl.store(intercepts + unit, tl.sum(intercept) * factor)
    tl.store(slopes + unit, tl.sum(slope) * factor * rstd)


class _Pass(NamedTuple):
    launch: Launcher
    programs: int  # for each sample
    span: int
    spans: int


class _Plan(NamedTuple):
    sums: _Pass
    merge: Launcher
    write: _Pass


@functools.lru_cache(1024)
def _plan(target: Target, backward: bool, channels: int, positions: int, silu: bool) -> _Plan:
    tuning = target.pick((_SILU_BACKWARD if silu else _BACKWARD) if backward else _FORWARD)
    block = covering_block(channels, 32, tuning.widest)
    # An address for each element takes registers.
    tile = tuning.tile if alignment(channels) >= 4 else 4 * tuning.threads
    rows = tile // max(block, 8)
    tiles = {"ROWS": rows, "BLOCK": block, "ALIGN": alignment(channels), "num_warps": target.warps(tuning.threads)}
    if backward:
        sums = launcher(tw_group_norm_channels_last_backward, **tiles, SILU=silu, WRITES=False, EVICT="")
        write = launcher(tw_group_norm_channels_last_backward, **tiles, SILU=silu, WRITES=True, EVICT="evict_first")
    else:
        sums, write = (
            launcher(tw_group_norm_span_moments, **tiles),
            launcher(tw_group_norm_channels_last_forward, **tiles, SILU=silu),
        )
    merge = launcher(
        tw_group_norm_merge_sums if backward else tw_group_norm_merge_moments, BLOCK=512, num_warps=target.warps(256)
    )

    def over(launch: Launcher, span: int) -> _Pass:
        spans = ceil_div(positions, span)
        return _Pass(launch, spans * ceil_div(channels, block), span, spans)

    summed_tiles = max(tuning.summed_tiles, ceil_div(positions, rows * _MOST_SPANS))
    return _Plan(over(sums, rows * summed_tiles), merge, over(write, rows * tuning.written_tiles))


def forward(tensors: ForwardTensors, sizes: GroupSizes, eps: float, silu: bool) -> None:
    samples, groups, group_channels, positions = sizes
    x, channels = tensors.x, groups * group_channels
    shape = (channels, group_channels, positions)
    sums, merge, write = _plan(target_of(x), False, channels, positions, silu)
    partials = new_partials(x, samples * sums.spans, channels)
    sums.launch((samples * sums.programs,), x, partials, channels, positions, sums.span, sums.spans)
    merge((samples * groups,), partials, tensors.mean, tensors.rstd, *shape, sums.span, sums.spans, eps)
    write.launch((samples * write.programs,), *tensors, *shape, write.span, write.spans)


def backward(inputs: BackwardInputs, dx: Tensor, sizes: GroupSizes, silu: bool) -> Tensor:
    """Writes `dx` and returns the parameters' partial gradients."""
    samples, groups, group_channels, positions = sizes
    channels = groups * group_channels
    shape = (channels, group_channels, positions)
    sums, merge, write = _plan(target_of(dx), True, channels, positions, silu)
    partials = new_partials(dx, samples * sums.spans, channels)
    intercepts, slopes = torch.empty_like(inputs.mean), torch.empty_like(inputs.mean)
    sums.launch((samples * sums.programs,), *inputs, partials, None, None, *shape, sums.span, sums.spans)
    merge((samples * groups,), partials, inputs.rstd, inputs.weight, intercepts, slopes, *shape, sums.spans)
    write.launch((samples * write.programs,), *inputs, dx, intercepts, slopes, *shape, write.span, write.spans)
    return partials
