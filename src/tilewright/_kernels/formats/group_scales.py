"""The rule for a group's scale, as numbers that the reference and the kernels share.

An integer group tries each candidate, and keeps the first with the least squared error. The errors are summed as
integers, so the choice does not depend on the order in which a device adds them.
"""

import itertools
from typing import NamedTuple

import torch
from torch import Tensor

from tilewright._kernels.formats import LARGEST_SCALE, SMALLEST_SCALE, Element, Format

ERROR_UNITS = 2.0**20  # to the square of the first candidate's step
LARGEST_ERROR = 16.0  # of one element, in squared steps

# Where a candidate puts its levels. Integers have one more level below zero than above it.
PLAIN = 0  # the step is amax / divisor
TOWARD_PEAK = 1  # the same, and mirrored if that gives the spare level to the value of the largest magnitude
AWAY_FROM_PEAK = 2  # for a group that has its largest magnitude on both sides
CENTRED = 3  # the step is the group's span / divisor, with zero in that span; a zero point centres the levels on it


class Grouping(NamedTuple):
    """How a tensor is to be quantized."""

    format: Format
    length: int  # of a whole group
    symmetric: bool

    def room_for_scales(self, x: Tensor) -> tuple[Tensor, Tensor | None]:
        """And for the zero points."""
        shape = self.format.block_shape(x.shape, self.length)
        scales = x.new_empty(shape, dtype=scale_dtype(self.format, x.dtype))
        return scales, None if self.symmetric else x.new_empty(shape, dtype=torch.int8)


class Candidate(NamedTuple):
    divisor: float
    placement: int
    through_float16: bool = False  # the step is first rounded to float16, where that can hold it


_Q4_0 = Candidate(8.0, TOWARD_PEAK, True), Candidate(8.0, AWAY_FROM_PEAK, True)  # llama.cpp's
_EXACT_PEAK = Candidate(8.0, TOWARD_PEAK)


def candidates(spec: Format, symmetric: bool) -> tuple[Candidate, ...]:
    if spec.element.kind != "integer" or (spec.element.bits == 8 and symmetric):
        return (Candidate(spec.element.largest, PLAIN),)
    if spec.element.bits == 8:
        return (Candidate(255.0, CENTRED),)
    if symmetric:
        return _EXACT_PEAK, *_Q4_0, *[Candidate(divisor, TOWARD_PEAK) for divisor in (7.0, 7.5, 8.5, 9.0)]
    return _EXACT_PEAK, *_Q4_0, *[Candidate(divisor, CENTRED) for divisor in (15.0, 14.5, 15.5, 16.0)]


def midpoints(element: Element) -> list[float]:
    """Between a table's entries. A value on one takes the lower entry."""
    return [(low + high) / 2 for low, high in itertools.pairwise(element.table)]


def scale_dtype(spec: Format, dtype: torch.dtype) -> torch.dtype:
    """For the group scales of a tensor of `dtype`."""
    return dtype if dtype.itemsize == 2 and spec.element.kind != "table" else torch.float32


class Limits(NamedTuple):
    """Of scales in one dtype. They are rounded up, so that a coarse one clips nothing."""

    smallest: float
    largest: float
    next_up: float  # a scale plus this share of itself, or plus `smallest`, rounds to the next one
    ceiling: float  # a level above this could read back as an infinity


def limits(spec: Format, dtype: torch.dtype) -> Limits:
    info = torch.finfo(dtype)
    smallest = info.tiny * info.eps if dtype is torch.float16 else SMALLEST_SCALE
    ceiling = min(info.max * (1 + 2**-13), LARGEST_SCALE * (1 - 2**-20))
    # Integers stay under the ceiling by clamping their codes. This leaves a float's scale room to be rounded up.
    largest = ceiling / spec.element.largest * (1 - info.eps) if spec.element.kind == "float" else info.max
    return Limits(smallest, largest, 0.75 * info.eps, ceiling)
