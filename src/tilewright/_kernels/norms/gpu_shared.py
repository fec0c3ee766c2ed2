"""What the norms' Triton kernels share."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from tilewright._kernels.gpu.activations import silu_without_division
from tilewright._kernels.gpu.reductions import sum_partials
from tilewright._kernels.gpu.row_planning import MOST_SEGMENTS

SEGMENT_SLOTS = tl.constexpr(MOST_SEGMENTS)


class ForwardTensors(NamedTuple):
    """The first arguments of a forward kernel, in order."""

    x: Tensor
    weight: Tensor | None
    bias: Tensor | None
    y: Tensor
    mean: Tensor
    rstd: Tensor


class BackwardInputs(NamedTuple):
    """The first arguments of a backward kernel, in order."""

    dy: Tensor
    x: Tensor
    mean: Tensor
    rstd: Tensor
    weight: Tensor | None
    bias: Tensor | None


class GroupSizes(NamedTuple):
    """GroupNorm's x is (samples, groups * group_channels, positions), in either order of the last two."""

    samples: int
    groups: int
    group_channels: int
    positions: int


@triton.jit
def load_parameter(parameter: tl.tensor, channel: tl.tensor, inside: tl.tensor, MISSING: tl.constexpr) -> tl.tensor:
    if parameter is not None:
        value = tl.load(parameter + channel, inside, 0.0).to(tl.float32)
    else:
        value = tl.full(channel.shape, MISSING, tl.float32)
    return value


@triton.jit
def activated(z: tl.tensor, SILU: tl.constexpr) -> tl.tensor:
    if SILU:
        z = silu_without_division(z)[0]
    return z


@triton.jit
def before_activation(
    grad: tl.tensor, value: tl.tensor, scale: tl.tensor, shift: tl.tensor, SILU: tl.constexpr
) -> tl.tensor:
    """The gradient of `value * scale + shift`, from that of its activation."""
    if SILU:
        grad *= silu_without_division(value * scale + shift)[1]
    return grad


@triton.jit
def run_moments(x: tl.tensor, count: tl.tensor, BLOCK: tl.constexpr) -> tuple[tl.tensor, ...]:
    """The mean of `count` consecutive values as a pivot and a small shift, and the sum of squares about it.

    One pass sums about the pivot: the first block's mean, which is too near the true one to cancel.
    """
    lane = tl.arange(0, BLOCK)
    first = tl.load(x + lane, lane < count, 0.0).to(tl.float32)
    # Requested before the first sum, whose barrier would otherwise hold it back.
    ahead = tl.load(x + BLOCK + lane, BLOCK + lane < count, 0.0)
    pivot = tl.sum(first) / tl.minimum(count, BLOCK)
    offsets = tl.where(lane < count, first - pivot, 0.0)
    squares = offsets * offsets
    for start in range(BLOCK, count, BLOCK):
        value = ahead
        ahead = tl.load(x + start + BLOCK + lane, lane < count - start - BLOCK, 0.0)
        offset = tl.where(lane < count - start, value.to(tl.float32) - pivot, 0.0)
        offsets += offset
        squares += offset * offset
    total = tl.sum(offsets)
    return pivot, total / count, tl.abs(tl.sum(squares) - total * (total / count))


@triton.jit
def load_segment_pairs(pairs: tl.tensor, segments: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The two sums of each of a run's segments, then zeros. They bypass L1: this launch may have written them."""
    index = tl.arange(0, SEGMENT_SLOTS)
    first = tl.load(pairs + 2 * index, index < segments, 0.0, cache_modifier=".cg")
    return first, tl.load(pairs + 2 * index + 1, index < segments, 0.0, cache_modifier=".cg")


@triton.jit
def merge_moments(pairs: tl.tensor, size: tl.tensor, segment: tl.tensor, segments: tl.tensor) -> tuple[tl.tensor, ...]:
    """`run_moments` of a whole run, from the mean and the sum of squares of each segment."""
    means, squares = load_segment_pairs(pairs, segments)
    pivot = tl.load(pairs, cache_modifier=".cg")
    left = size - tl.arange(0, SEGMENT_SLOTS).to(tl.int64) * segment
    counts = tl.maximum(tl.minimum(left, segment), 0).to(tl.float32)
    shift = tl.sum(counts * (means - pivot)) / size
    gaps = means - pivot - shift
    return pivot, shift, tl.sum(squares + counts * gaps * gaps)


def new_partials(x: Tensor, parts: int, channels: int) -> Tensor:
    """Room for partial parameter gradients: in each part, the bias's and then the weight's."""
    return x.new_empty((parts, 2, channels), dtype=torch.float32)


def sum_parameters(partials: Tensor | None, dweight: Tensor | None, dbias: Tensor | None, most_parts: int = 0) -> None:
    """Add up `new_partials` in a fixed order."""
    if partials is not None and (dweight is not None or dbias is not None):
        sum_partials(partials, dbias, dweight, most_parts=most_parts)


def on_boundary(x: Tensor) -> Tensor:
    """A dense tensor, copied if it is off a 16-byte boundary: that would change the order of a kernel's sums."""
    return x if x.data_ptr() % 16 == 0 else x.clone()
