"""Group scales, and the codes of integers and tables, in plain PyTorch. Each group is the last axis of a tensor."""

from typing import NamedTuple

import torch
from torch import Tensor

from tilewright._kernels.formats import SMALLEST_SCALE, Format
from tilewright._kernels.formats import group_scales as rule


class GroupScales(NamedTuple):
    """Both are float32, with an axis of one for the group's elements."""

    scales: Tensor
    zeros: Tensor  # the code of 0


def choose(groups: Tensor, spec: Format, dtype: torch.dtype, symmetric: bool) -> GroupScales:
    """From the finite values of float32 `groups`, which came as `dtype`."""
    finite = groups.nan_to_num(0.0, 0.0, 0.0)
    above, below = finite.amax(-1, keepdim=True).clamp(min=0).abs(), finite.amin(-1, keepdim=True).clamp(max=0).abs()
    if spec.element.kind == "table":
        return GroupScales(torch.maximum(above, below), torch.zeros_like(above))
    dtype = rule.scale_dtype(spec, dtype)
    best, *others = (_place(each, above, below, spec, dtype, symmetric) for each in rule.candidates(spec, symmetric))
    if others:
        unit = best.scales.abs().reciprocal()
        least = _error(finite, best, unit, spec, dtype)
        for other in others:
            better = (error := _error(finite, other, unit, spec, dtype)) < least
            least = torch.minimum(error, least)
            best = GroupScales(other.scales.where(better, best.scales), other.zeros.where(better, best.zeros))
    return best


def encode(groups: Tensor, chosen: GroupScales, spec: Format, dtype: torch.dtype) -> Tensor:
    """A byte for each code. A NaN, in the group or as its scale, gives 0."""
    if spec.element.kind == "table":
        midpoints = groups.new_tensor(rule.midpoints(spec.element))
        scaled = groups * chosen.scales.clamp(min=SMALLEST_SCALE).reciprocal()
        return torch.bucketize(scaled.nan_to_num(-1.0).contiguous(), midpoints).to(torch.uint8)
    codes = _levels(groups, chosen, spec, rule.scale_dtype(spec, dtype)) + chosen.zeros
    return codes.nan_to_num(0.0).to(torch.int8).view(torch.uint8)


def divide(x: Tensor, divisor: float) -> Tensor:
    return x / x.new_full((), divisor)  # by a Python number, CUDA would multiply by the reciprocal


def _place(
    candidate: rule.Candidate, above: Tensor, below: Tensor, spec: Format, dtype: torch.dtype, symmetric: bool
) -> GroupScales:
    """For groups that reach this far `above` and `below` zero."""
    divisor, placement, through_float16 = candidate
    zero, half = spec.element.zero, 2 ** (spec.element.bits - 1)
    if placement == rule.CENTRED:
        steps = _rounded_up(divide(above, divisor) + divide(below, divisor), spec, dtype)
        return GroupScales(
            steps, ((below - above) / steps * 0.5 + (zero - 0.5)).round().clamp(zero - half, zero + half - 1)
        )
    steps = divide(torch.maximum(above, below), divisor)
    if through_float16:
        rounded = steps.half().float()
        steps = rounded.where((rounded > 0) & rounded.isfinite(), steps)
    steps, zeros = _rounded_up(steps, spec, dtype), torch.full_like(steps, zero)
    if placement == rule.PLAIN:
        return GroupScales(steps, zeros)
    mirrored = above > below if placement == rule.TOWARD_PEAK else above <= below
    return (
        GroupScales((-steps).where(mirrored, steps), zeros)
        if symmetric
        else GroupScales(steps, zeros - mirrored.float())
    )


def _rounded_up(steps: Tensor, spec: Format, dtype: torch.dtype) -> Tensor:
    limits = rule.limits(spec, dtype)
    steps = steps.clamp(limits.smallest, limits.largest)
    nearest = steps.to(dtype).float()
    next_up = (nearest + (nearest * limits.next_up).clamp(min=limits.smallest)).to(dtype).float()
    return nearest.where(nearest >= steps, next_up)


def _levels(groups: Tensor, chosen: GroupScales, spec: Format, dtype: torch.dtype) -> Tensor:
    """Codes less their zero point."""
    zero, half, factors = spec.element.zero, 2 ** (spec.element.bits - 1), chosen.scales.reciprocal()
    reach = (factors.abs() * rule.limits(spec, dtype).ceiling).floor()
    lowest = torch.maximum(zero - half - chosen.zeros, -reach)
    return (groups * factors).round_().clamp(lowest, torch.minimum(zero + half - 1 - chosen.zeros, reach))


def _error(groups: Tensor, chosen: GroupScales, unit: Tensor, spec: Format, dtype: torch.dtype) -> Tensor:
    errors = _levels(groups, chosen, spec, dtype).mul_(chosen.scales).sub_(groups).mul_(unit)
    return (errors * errors).clamp(max=rule.LARGEST_ERROR).mul_(rule.ERROR_UNITS).int().sum(-1, keepdim=True)
