"""GroupNorm in Triton with channels first, where a group is one run of memory: a plane of `positions` a channel.

Each direction reads a group twice, to sum it and then to write. A small group belongs to one program, whose second
read hits the cache. A large one is cut into segments, and a program sums one segment, writes one, or does both:
it sums the segment that its ticket names and then writes the one `lag` tickets back, which the L2 cache still holds.
A program waits only for earlier tickets, which are already running, so it cannot deadlock.

The cuts depend on the group's shape alone, which keeps its bits apart from the batch around it.
"""

import functools
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from tilewright._C import Launcher
from tilewright._kernels.gpu.launch import launcher
from tilewright._kernels.gpu.math import aligned
from tilewright._kernels.gpu.row_planning import covering_block, segments_of
from tilewright._kernels.norms.gpu_shared import (
    BackwardInputs,
    ForwardTensors,
    GroupSizes,
    activated,
    before_activation,
    load_parameter,
    load_segment_pairs,
    merge_moments,
    new_partials,
    run_moments,
)
from tilewright._runtime.layout import alignment, ceil_div, next_power_of_2
from tilewright._runtime.targets import Target, target_of


class _Tuning(NamedTuple):
    largest_whole: int  # the largest group that one program takes
    whole_tile: int
    split_tile: int
    per_thread: int  # of a split tile; at most 16 of a whole one
    segment: int  # the shortest
    lag: int = 0  # segments for each core between summing and writing; 0 makes them separate launches


_DEFAULT = _Tuning(largest_whole=1 << 16, whole_tile=2048, split_tile=2048, per_thread=8, segment=16384)
_FORWARD = {
    "sm90": _Tuning(largest_whole=1 << 16, whole_tile=8192, split_tile=4096, per_thread=32, segment=8192, lag=2),
    "default": _DEFAULT,
}
_BACKWARD = {
    "sm90": _Tuning(largest_whole=1 << 16, whole_tile=8192, split_tile=4096, per_thread=32, segment=4096, lag=4),
    "default": _DEFAULT,
}

_SIZES = ["units", "groups", "group_channels", "positions", "segment", "segments", "lag"]


@triton.jit
def _pieces(counters: tl.tensor, pieces: tl.tensor, lag: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The segment that this program sums, and the one that it writes. Either may be out of range."""
    if counters is not None:
        summed = tl.atomic_add(counters, 1, sem="relaxed")
        written = summed - lag
    else:
        summed = tl.program_id(0)
        written = pieces - 1 - summed  # what a launch before this one read last is still cached
    return summed, written


@triton.jit
def _publish(
    pairs: tl.tensor, counters: tl.tensor, piece: tl.tensor, unit: tl.tensor, first: tl.tensor, second: tl.tensor
) -> None:
    tl.store(pairs + 2 * piece.to(tl.int64), first)
    tl.store(pairs + 2 * piece.to(tl.int64) + 1, second)
    if counters is not None:
        tl.debug_barrier()
        tl.atomic_add(counters + 1 + unit, 1, sem="release")


@triton.jit
def _await_sums(counters: tl.tensor, unit: tl.tensor, segments: tl.tensor) -> None:
    if counters is not None:
        while tl.atomic_add(counters + 1 + unit, 0, sem="acquire") < segments:
            pass
        tl.debug_barrier()


@triton.jit
def _tile_range(
    part: tl.tensor,
    parts: tl.tensor,
    group_channels: tl.tensor,
    positions: tl.tensor,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    tiles = (tl.cdiv(group_channels, ROWS) * tl.cdiv(positions, BLOCK)).to(tl.int64)
    return (tiles * part // parts).to(tl.int32), (tiles * (part + 1) // parts).to(tl.int32)


@triton.jit
def _tile(
    tile: tl.tensor, group_channels: tl.tensor, positions: tl.tensor, ROWS: tl.constexpr, BLOCK: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """A tile's planes, its offsets from the start of the group, and its mask."""
    tiles_across = tl.cdiv(positions, BLOCK).to(tl.int32)
    plane = (tile // tiles_across * ROWS + tl.arange(0, ROWS))[:, None]
    position = (tl.cast(tile % tiles_across, positions.dtype) * BLOCK + tl.arange(0, BLOCK))[None, :]
    return plane, plane.to(tl.int64) * positions + position, (plane < group_channels) & (position < positions)


@triton.jit(do_not_specialize=_SIZES)
def tw_group_norm_planes_forward(
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    y: tl.tensor,
    means: tl.tensor,
    rstds: tl.tensor,
    pairs: tl.tensor,
    counters: tl.tensor,
    units: tl.tensor,
    groups: tl.tensor,
    group_channels: tl.tensor,
    positions: tl.tensor,
    segment: tl.tensor,
    segments: tl.tensor,
    lag: tl.tensor,
    eps: tl.tensor,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    ALIGN: tl.constexpr,
    SILU: tl.constexpr,
    SUMS: tl.constexpr,
    WRITES: tl.constexpr,
) -> None:
    positions, segment = aligned(positions, ALIGN), aligned(segment, ALIGN)
    size = group_channels.to(tl.int64) * positions
    summed, written = _pieces(counters, units * segments, lag)
    if pairs is None:
        written = summed
    elif SUMS:
        if summed < units * segments:
            first = (summed % segments).to(tl.int64) * segment
            count = tl.minimum(segment, size - first).to(tl.int32)
            own_pivot, own_shift, own_squares = run_moments(x + summed // segments * size + first, count, ROWS * BLOCK)
            _publish(pairs, counters, summed, summed // segments, own_pivot + own_shift, own_squares)
    if WRITES:
        if written >= 0:
            unit, part = (written // segments).to(tl.int64), written % segments
            source, target, channel = x + unit * size, y + unit * size, unit % groups * group_channels
            if pairs is None:
                pivot, shift, squares = run_moments(source, size.to(tl.int32), ROWS * BLOCK)
            else:
                _await_sums(counters, unit, segments)
                pivot, shift, squares = merge_moments(pairs + 2 * unit * segments, size, segment, segments)
            rstd = tl.rsqrt(squares / size + eps)
            tl.store(means + unit, pivot + shift, part == 0)
            tl.store(rstds + unit, rstd, part == 0)
            begin, end = _tile_range(part, segments, group_channels, positions, ROWS, BLOCK)
            for step in range(end - begin):
                plane, at, inside = _tile(end - 1 - step, group_channels, positions, ROWS, BLOCK)
                value = tl.load(source + at, inside, 0.0, eviction_policy="evict_first").to(tl.float32)
                scale = rstd * load_parameter(weight, channel + plane, plane < group_channels, 1.0)
                z = (value - pivot) * scale + (
                    load_parameter(bias, channel + plane, plane < group_channels, 0.0) - shift * scale
                )
                tl.store(target + at, activated(z, SILU), inside, eviction_policy="evict_first")


@triton.jit(do_not_specialize=_SIZES)
def tw_group_norm_planes_backward(
    dy: tl.tensor,
    x: tl.tensor,
    means: tl.tensor,
    rstds: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    dx: tl.tensor,
    partials: tl.tensor,
    pairs: tl.tensor,
    counters: tl.tensor,
    units: tl.tensor,
    groups: tl.tensor,
    group_channels: tl.tensor,
    positions: tl.tensor,
    segment: tl.tensor,
    segments: tl.tensor,
    lag: tl.tensor,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    ALIGN: tl.constexpr,
    SILU: tl.constexpr,
    SUMS: tl.constexpr,
    WRITES: tl.constexpr,
) -> None:
    """Each tile leaves its planes' sums in `partials`, which has a part for each block of each sample."""
    positions = aligned(positions, ALIGN)
    tiles_across, channels = tl.cdiv(positions, BLOCK).to(tl.int32), groups.to(tl.int64) * group_channels
    summed, written = _pieces(counters, units * segments, lag)
    intercept, slope = 0.0, 0.0
    if SUMS:
        if summed < units * segments:
            unit = (summed // segments).to(tl.int64)
            mean, rstd = tl.load(means + unit), tl.load(rstds + unit)
            group_partials = partials + unit // groups * tiles_across * 2 * channels + unit % groups * group_channels
            intercepts = tl.zeros((ROWS, 1), tl.float32)
            slopes = tl.zeros((ROWS, 1), tl.float32)
            begin, end = _tile_range(summed % segments, segments, group_channels, positions, ROWS, BLOCK)
            for tile in range(begin, end):
                plane, at, inside = _tile(tile, group_channels, positions, ROWS, BLOCK)
                at += unit * group_channels * positions
                grad = tl.load(dy + at, inside, 0.0).to(tl.float32)
                centred = tl.load(x + at, inside, 0.0).to(tl.float32) - mean
                channel, used = unit % groups * group_channels + plane, plane < group_channels
                scale, shift = load_parameter(weight, channel, used, 1.0), load_parameter(bias, channel, used, 0.0)
                grad = before_activation(grad, centred, scale * rstd, shift, SILU)
                grad_sum, projection = tl.sum(grad, 1)[:, None], tl.sum(grad * centred, 1)[:, None] * rstd
                tl.store(group_partials + tile % tiles_across * 2 * channels + plane, grad_sum, used)
                tl.store(group_partials + (tile % tiles_across * 2 + 1) * channels + plane, projection, used)
                intercepts += scale * grad_sum
                slopes += scale * projection
            intercept, slope = tl.sum(intercepts), tl.sum(slopes)
            if pairs is not None:
                _publish(pairs, counters, summed, unit, intercept, slope)
    if pairs is None:
        written = summed
    if WRITES:
        if written >= 0:
            unit = (written // segments).to(tl.int64)
            mean, rstd = tl.load(means + unit), tl.load(rstds + unit)
            if pairs is not None:
                _await_sums(counters, unit, segments)
                part_intercepts, part_slopes = load_segment_pairs(pairs + 2 * unit * segments, segments)
                intercept, slope = tl.sum(part_intercepts), tl.sum(part_slopes)
            factor = rstd / (group_channels.to(tl.int64) * positions)
            intercept, slope = intercept * factor, slope * factor * rstd
            begin, end = _tile_range(written % segments, segments, group_channels, positions, ROWS, BLOCK)
            for step in range(end - begin):
                plane, at, inside = _tile(end - 1 - step, group_channels, positions, ROWS, BLOCK)
                at += unit * group_channels * positions
                grad = tl.load(dy + at, inside, 0.0, eviction_policy="evict_first").to(tl.float32)
                centred = tl.load(x + at, inside, 0.0, eviction_policy="evict_first").to(tl.float32) - mean
                channel, used = unit % groups * group_channels + plane, plane < group_channels
                scale = rstd * load_parameter(weight, channel, used, 1.0)
                shift = load_parameter(bias, channel, used, 0.0)
                result = before_activation(grad, centred, scale, shift, SILU) * scale - intercept - centred * slope
                tl.store(dx + at, result, inside, eviction_policy="evict_first")


class _Plan(NamedTuple):
    launches: tuple[Launcher, ...]
    block: int
    segment: int
    segments: int
    lag: int


@functools.lru_cache(1024)
def _plan(target: Target, backward: bool, group_channels: int, positions: int, silu: bool) -> _Plan:
    tuning, size = target.pick(_BACKWARD if backward else _FORWARD), group_channels * positions
    whole = size <= tuning.largest_whole
    tile, per_thread = (
        (tuning.whole_tile, min(tuning.per_thread, 16)) if whole else (tuning.split_tile, tuning.per_thread)
    )
    if alignment(positions) < 4:  # an address for every element takes the registers
        tile, per_thread = 1024, 8
    elif size <= tile:  # small groups come in numbers, and small programs share a core better
        tile = min(tile, 2048)
    block = covering_block(positions, tile // 8, tile)
    rows = min(tile // block, next_power_of_2(group_channels), 256)
    tiles = {"ROWS": rows, "BLOCK": block, "ALIGN": alignment(positions), "SILU": silu}
    if backward and alignment(positions) == 1:
        # With one column a thread, a fused multiply-add rounds each thread's copy of a row's sum differently,
        # and they all store it to the same place.
        tiles["enable_fp_fusion"] = False
    warps = target.warps(rows * block // per_thread)
    segment, segments = (size, 1) if whole else segments_of(size, tuning.segment)
    lag = 0 if whole or not tuning.lag else segments + tuning.lag * target.cores * tuning.segment // segment
    steps = [(True, True)] if whole or lag else [(True, False), (False, True)]
    kernel = tw_group_norm_planes_backward if backward else tw_group_norm_planes_forward
    launches = tuple(launcher(kernel, **tiles, SUMS=sums, WRITES=writes, num_warps=warps) for sums, writes in steps)
    return _Plan(launches, block, segment, segments, lag)


def _run(plan: _Plan, x: Tensor, tensors: tuple[Tensor | None, ...], sizes: GroupSizes, *scalars: float) -> None:
    units = sizes.samples * sizes.groups
    pieces = units * plan.segments
    lag = min(plan.lag, pieces)
    pairs = x.new_empty((pieces, 2), dtype=torch.float32) if plan.segments > 1 else None
    counters = x.new_zeros(1 + units, dtype=torch.int32) if lag else None
    shape = (units, sizes.groups, sizes.group_channels, sizes.positions)
    for launch in plan.launches:
        launch((pieces + lag,), *tensors, pairs, counters, *shape, plan.segment, plan.segments, lag, *scalars)


def forward(tensors: ForwardTensors, sizes: GroupSizes, eps: float, silu: bool) -> None:
    plan = _plan(target_of(tensors.x), False, sizes.group_channels, sizes.positions, silu)
    _run(plan, tensors.x, tensors, sizes, eps)


def backward(inputs: BackwardInputs, dx: Tensor, sizes: GroupSizes, silu: bool) -> Tensor:
    """Writes `dx` and returns the parameters' partial gradients."""
    samples, groups, group_channels, positions = sizes
    plan = _plan(target_of(dx), True, group_channels, positions, silu)
    partials = new_partials(dx, samples * ceil_div(positions, plan.block), groups * group_channels)
    _run(plan, inputs.x, (*inputs, dx, partials), sizes)
    return partials
