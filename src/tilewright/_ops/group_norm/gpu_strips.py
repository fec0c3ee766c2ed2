"""GroupNorm in Triton with channels last, in one launch, for samples with few enough positions.

A program takes a strip of whole groups down every position of one sample, and reads it twice; the second read hits
the cache. Strips are narrow, but their neighbours use the rest of each cache line at about the same time.
"""

import functools
from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from tilewright._C import Launcher
from tilewright._kernels.gpu.launch import launcher
from tilewright._kernels.gpu.math import aligned
from tilewright._kernels.norms.gpu_shared import (
    BackwardInputs,
    ForwardTensors,
    GroupSizes,
    activated,
    before_activation,
    load_parameter,
    new_partials,
)
from tilewright._runtime.layout import alignment, next_power_of_2
from tilewright._runtime.targets import Target, target_of


class _Tuning(NamedTuple):
    largest: int  # elements of the largest strip
    narrowest: int  # channels that a strip should have, if the groups allow
    threads: int
    per_thread: int
    stages: int = 1  # tiles loaded ahead, through shared memory


_DEFAULT = _Tuning(largest=1 << 15, narrowest=16, threads=256, per_thread=8)
_FORWARD = {"sm90": _Tuning(largest=1 << 15, narrowest=16, threads=1024, per_thread=8, stages=4), "default": _DEFAULT}
_BACKWARD = {"sm90": _Tuning(largest=1 << 15, narrowest=16, threads=512, per_thread=8, stages=6), "default": _DEFAULT}
_WIDEST = 256

_SIZES = ["channels", "group_channels", "positions", "width"]


@triton.jit
def _locate(
    channels: tl.tensor,
    group_channels: tl.tensor,
    positions: tl.tensor,
    width: tl.tensor,
    GROUPS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """This program's sample, its channels, the offset of the sample, its groups, and (group, channel) membership."""
    strips, lane, group = channels // width, tl.arange(0, BLOCK), tl.arange(0, GROUPS)
    sample, channel = (tl.program_id(0) // strips).to(tl.int64), tl.program_id(0) % strips * width + lane
    from_first = lane[None, :] >= group[:, None] * group_channels
    members = from_first & (lane[None, :] < (group[:, None] + 1) * group_channels)
    unit = tl.program_id(0).to(tl.int64) * GROUPS + group
    return sample, channel, sample * positions * channels, unit, members


@triton.jit
def _by_group(values: tl.tensor, members: tl.tensor) -> tl.tensor:
    return tl.sum(tl.where(members, values[None, :], 0.0), 1)


@triton.jit
def _by_channel(values: tl.tensor, members: tl.tensor) -> tl.tensor:
    return tl.sum(tl.where(members, values[:, None], 0.0), 0)


@triton.jit(do_not_specialize=_SIZES)
def tw_group_norm_strips_forward(
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    y: tl.tensor,
    means: tl.tensor,
    rstds: tl.tensor,
    channels: tl.tensor,
    group_channels: tl.tensor,
    positions: tl.tensor,
    width: tl.tensor,
    eps: tl.tensor,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    GROUPS: tl.constexpr,
    ALIGN: tl.constexpr,
    SILU: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    channels, width = aligned(channels, ALIGN), aligned(width, ALIGN)
    _, channel, start, unit, members = _locate(channels, group_channels, positions, width, GROUPS, BLOCK)
    row, used = tl.arange(0, ROWS)[:, None], tl.arange(0, BLOCK) < width
    at = row * channels + channel[None, :]
    weights, biases = load_parameter(weight, channel, used, 1.0), load_parameter(bias, channel, used, 0.0)

    # Summed about the first tile's mean, the squares do not cancel.
    first_tile = tl.load(x + start + at, (row < positions) & used[None, :], 0.0).to(tl.float32)
    group_pivot = _by_group(tl.sum(first_tile, 0), members) / (tl.minimum(positions, ROWS) * group_channels)
    pivot = _by_channel(group_pivot, members)[None, :]
    offsets = tl.where(row < positions, first_tile - pivot, 0.0)
    squares = offsets * offsets
    for first in tl.range(ROWS, positions, ROWS, num_stages=STAGES):
        within = row < positions - first
        value = tl.load(x + start + (first * channels + at), within & used[None, :], 0.0)
        offset = tl.where(within, value.to(tl.float32) - pivot, 0.0)
        offsets += offset
        squares += offset * offset
    shift = _by_group(tl.sum(offsets, 0), members) / (positions * group_channels)
    variance = _by_group(tl.sum(squares, 0), members) / (positions * group_channels) - shift * shift
    rstd = tl.rsqrt(tl.abs(variance) + eps)
    tl.store(means + unit, group_pivot + shift)
    tl.store(rstds + unit, rstd)

    scale = (_by_channel(rstd, members) * weights)[None, :]
    intercept = (biases - _by_channel(shift * rstd, members) * weights)[None, :]
    for first in tl.range(0, positions, ROWS, num_stages=STAGES):
        here, inside = first * channels + at, (row < positions - first) & used[None, :]
        value = tl.load(x + start + here, inside, 0.0).to(tl.float32)
        tl.store(y + start + here, activated((value - pivot) * scale + intercept, SILU), inside)


@triton.jit(do_not_specialize=_SIZES)
def tw_group_norm_strips_backward(
    dy: tl.tensor,
    x: tl.tensor,
    means: tl.tensor,
    rstds: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    dx: tl.tensor,
    partials: tl.tensor,
    channels: tl.tensor,
    group_channels: tl.tensor,
    positions: tl.tensor,
    width: tl.tensor,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    GROUPS: tl.constexpr,
    ALIGN: tl.constexpr,
    SILU: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    channels, width = aligned(channels, ALIGN), aligned(width, ALIGN)
    sample, channel, start, unit, members = _locate(channels, group_channels, positions, width, GROUPS, BLOCK)
    row, used = tl.arange(0, ROWS)[:, None], tl.arange(0, BLOCK) < width
    at = row * channels + channel[None, :]
    weights, shift = load_parameter(weight, channel, used, 1.0), load_parameter(bias, channel, used, 0.0)[None, :]
    mean, rstd = _by_channel(tl.load(means + unit), members)[None, :], _by_channel(tl.load(rstds + unit), members)
    scale = (rstd * weights)[None, :]

    grad_sum = tl.zeros((ROWS, BLOCK), tl.float32)
    projection = tl.zeros((ROWS, BLOCK), tl.float32)
    for first in tl.range(0, positions, ROWS, num_stages=STAGES):
        here, inside = first * channels + at, (row < positions - first) & used[None, :]
        centred = tl.load(x + start + here, inside, 0.0).to(tl.float32) - mean
        grad = before_activation(tl.load(dy + start + here, inside, 0.0).to(tl.float32), centred, scale, shift, SILU)
        grad_sum += grad
        projection += grad * centred
    dbias, dweight = tl.sum(grad_sum, 0), tl.sum(projection, 0) * rstd
    tl.store(partials + sample * 2 * channels + channel, dbias, used)
    tl.store(partials + (sample * 2 + 1) * channels + channel, dweight, used)

    factor = rstd / (positions * group_channels)
    intercept = (_by_channel(_by_group(dbias * weights, members), members) * factor)[None, :]
    slope = (_by_channel(_by_group(dweight * weights, members), members) * factor * rstd)[None, :]
    for first in tl.range(0, positions, ROWS, num_stages=STAGES):
        here, inside = first * channels + at, (row < positions - first) & used[None, :]
        centred = tl.load(x + start + here, inside, 0.0).to(tl.float32) - mean
        grad = before_activation(tl.load(dy + start + here, inside, 0.0).to(tl.float32), centred, scale, shift, SILU)
        tl.store(dx + start + here, grad * scale - intercept - centred * slope, inside)


class _Plan(NamedTuple):
    launch: Launcher
    width: int


@functools.lru_cache(1024)
def _plan(target: Target, backward: bool, groups: int, group_channels: int, positions: int, silu: bool) -> _Plan | None:
    tuning, strip_groups = target.pick(_BACKWARD if backward else _FORWARD), 1
    while strip_groups * group_channels < tuning.narrowest and groups % (2 * strip_groups) == 0:
        strip_groups *= 2
    width = strip_groups * group_channels
    needs_64_bit_offsets = groups * group_channels * positions >= 2**30
    if width > _WIDEST or width * positions > tuning.largest or needs_64_bit_offsets:
        return None
    block = next_power_of_2(width)
    # A short strip gets fewer threads and no pipeline; an unaligned one has an address for each element.
    if positions * block <= 2 * tuning.threads * tuning.per_thread or alignment(width) == 1:
        tuning = tuning._replace(threads=256, per_thread=8, stages=1)
    rows, warps = tuning.threads * tuning.per_thread // block, target.warps(tuning.threads)
    shape = {"ROWS": rows, "BLOCK": block, "GROUPS": strip_groups, "ALIGN": alignment(width)}
    kernel = tw_group_norm_strips_backward if backward else tw_group_norm_strips_forward
    return _Plan(launcher(kernel, **shape, SILU=silu, STAGES=tuning.stages, num_warps=warps), width)


def serves(x: Tensor, backward: bool, sizes: GroupSizes, silu: bool) -> bool:
    return _plan(target_of(x), backward, sizes.groups, sizes.group_channels, sizes.positions, silu) is not None


def forward(tensors: ForwardTensors, sizes: GroupSizes, eps: float, silu: bool) -> None:
    samples, groups, group_channels, positions = sizes
    plan: Any = _plan(target_of(tensors.x), False, groups, group_channels, positions, silu)
    channels = groups * group_channels
    plan.launch((samples * channels // plan.width,), *tensors, channels, group_channels, positions, plan.width, eps)


def backward(inputs: BackwardInputs, dx: Tensor, sizes: GroupSizes, silu: bool) -> Tensor:
    """Writes `dx` and returns the parameters' partial gradients."""
    samples, groups, group_channels, positions = sizes
    plan: Any = _plan(target_of(dx), True, groups, group_channels, positions, silu)
    channels = groups * group_channels
    partials = new_partials(dx, samples, channels)
    shape = (channels, group_channels, positions)
    plan.launch((samples * channels // plan.width,), *inputs, dx, partials, *shape, plan.width)
    return partials
