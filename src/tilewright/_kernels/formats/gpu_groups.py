"""Quantizing in groups in Triton, by the rule in group_scales.py. One kernel chooses the scales and one encodes.

Neither may fuse a multiply with an add, since other devices must get the same bits.
"""

import functools
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from tilewright._C import Launcher
from tilewright._kernels import formats
from tilewright._kernels.formats import Format, group_scales
from tilewright._kernels.formats.gpu_decode import element_value
from tilewright._kernels.formats.gpu_elements import as_bits, encode, round_value
from tilewright._kernels.formats.gpu_segments import locate, offsets
from tilewright._kernels.formats.group_scales import Grouping
from tilewright._kernels.gpu.launch import launcher
from tilewright._runtime.layout import as_rows, ceil_div, next_power_of_2
from tilewright._runtime.targets import Target, target_of

_ELEMENTS, _THREADS, _SEGMENT = 2048, 256, 16  # of a program
_ROUNDER = tl.constexpr(1.5 * 2**23)  # adding it rounds to the nearest even integer, and leaves that in the low bits
_SMALLEST_SCALE = tl.constexpr(formats.SMALLEST_SCALE)
_ERROR_UNITS, _LARGEST_ERROR = tl.constexpr(group_scales.ERROR_UNITS), tl.constexpr(group_scales.LARGEST_ERROR)
_PLAIN, _TOWARD_PEAK = tl.constexpr(group_scales.PLAIN), tl.constexpr(group_scales.TOWARD_PEAK)
_CENTRED = tl.constexpr(group_scales.CENTRED)


class _Levels(NamedTuple):
    """The integers from `lowest` to `highest`, times 1 / `factor`."""

    factor: tl.tensor
    lowest: tl.tensor
    highest: tl.tensor


@triton.jit
def _levels(scale: tl.tensor, zero: tl.tensor, ELEMENT: tl.constexpr, LIMITS: tl.constexpr) -> _Levels:
    factor, HALF = tl.div_rn(1.0, scale), 1 << (ELEMENT.bits - 1)
    reach = tl.floor(tl.abs(factor) * LIMITS.ceiling)
    lowest = tl.maximum(ELEMENT.zero - HALF - zero, -reach)
    return _Levels(factor, lowest, tl.minimum(ELEMENT.zero + HALF - 1 - zero, reach))


@triton.jit
def _nearest(values: tl.tensor, levels: _Levels) -> tl.tensor:
    return tl.minimum(tl.maximum(values * levels.factor, levels.lowest), levels.highest) + _ROUNDER - _ROUNDER


@triton.jit
def _finite_or_zero(values: tl.tensor) -> tl.tensor:
    return tl.where(tl.abs(values) < float("inf"), values, 0.0)


@triton.jit
def _rounded_up(step: tl.tensor, DTYPE: tl.constexpr, LIMITS: tl.constexpr) -> tl.tensor:
    step = tl.minimum(tl.maximum(step, LIMITS.smallest), LIMITS.largest)
    nearest = step.to(DTYPE).to(tl.float32)
    next_up = (nearest + tl.maximum(nearest * LIMITS.next_up, LIMITS.smallest)).to(DTYPE).to(tl.float32)
    return tl.where(nearest >= step, nearest, next_up)


@triton.constexpr_function
def _field(candidates: tuple[group_scales.Candidate, ...], index: int, name: str) -> float:
    return getattr(candidates[index], name)


@triton.constexpr_function
def _item(numbers: tuple[float, ...], index: int) -> float:
    return numbers[index]


@triton.jit
def _place(
    above: tl.tensor,
    below: tl.tensor,
    DIVISOR: tl.constexpr,
    PLACEMENT: tl.constexpr,
    THROUGH_FLOAT16: tl.constexpr,
    SYMMETRIC: tl.constexpr,
    ELEMENT: tl.constexpr,
    DTYPE: tl.constexpr,
    LIMITS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """A candidate's scales and zero points, for groups that reach this far `above` and `below` zero."""
    if PLACEMENT == _CENTRED:
        HALF: tl.constexpr = 1 << (ELEMENT.bits - 1)
        step = _rounded_up(tl.div_rn(above, DIVISOR) + tl.div_rn(below, DIVISOR), DTYPE, LIMITS)
        zero = tl.div_rn(below - above, step) * 0.5 + (ELEMENT.zero - 0.5) + _ROUNDER - _ROUNDER
        zero = tl.minimum(tl.maximum(zero, ELEMENT.zero - HALF), ELEMENT.zero + HALF - 1)
    else:
        step = tl.div_rn(tl.maximum(above, below), DIVISOR)
        if THROUGH_FLOAT16:
            rounded = step.to(tl.float16).to(tl.float32)
            step = tl.where((rounded > 0.0) & (rounded < float("inf")), rounded, step)
        step, zero = _rounded_up(step, DTYPE, LIMITS), tl.full(step.shape, ELEMENT.zero, tl.float32)
        if PLACEMENT != _PLAIN:
            mirrored = above > below if PLACEMENT == _TOWARD_PEAK else above <= below
            if SYMMETRIC:
                step = tl.where(mirrored, -step, step)
            else:
                zero = tl.where(mirrored, zero - 1.0, zero)
    return step, zero


@triton.jit
def _load(starts: tl.tensor, counts: tl.tensor, done: tl.tensor, BLOCK: tl.constexpr) -> tl.tensor:
    column = done + tl.arange(0, BLOCK)[None, :]
    return tl.load(starts + column, column < counts, 0.0).to(tl.float32)


@triton.jit(do_not_specialize=["groups", "all_groups"])
def tw_quantize_group_scales(
    x: tl.tensor,
    scales: tl.tensor,
    zero_points: tl.tensor,
    stride: tl.tensor,
    width: tl.tensor,
    length: tl.tensor,
    groups: tl.tensor,
    all_groups: tl.tensor,
    ELEMENT: tl.constexpr,
    CANDIDATES: tl.constexpr,
    COUNT: tl.constexpr,
    LIMITS: tl.constexpr,
    RECORDS_NAN: tl.constexpr,
    GROUPS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """A row has `groups` of `length` elements. A program takes GROUPS of them, BLOCK elements at a time."""
    group = (tl.program_id(0).to(tl.int64) * GROUPS + tl.arange(0, GROUPS))[:, None]
    row, exists = group // groups, group < all_groups
    column = (group - row * groups) * length
    starts, counts = x + row * stride + column, tl.where(exists, tl.minimum(width - column, length), 0)

    high, low = tl.zeros((GROUPS, BLOCK), tl.float32), tl.zeros((GROUPS, BLOCK), tl.float32)
    for done in range(0, length, BLOCK):
        values = _load(starts, counts, done, BLOCK)
        high = tl.maximum(high, _finite_or_zero(values))
        low = tl.minimum(low, _finite_or_zero(values))
        if RECORDS_NAN:
            high = tl.where(values != values, float("inf"), high)
    above, below = tl.abs(tl.max(high, 1, keep_dims=True)), tl.abs(tl.min(low, 1, keep_dims=True))

    best, best_zero = tl.maximum(above, below), tl.zeros((GROUPS, 1), tl.float32)
    if ELEMENT.kind != "table":
        for index in tl.static_range(COUNT):
            scale, zero = _place(
                above,
                below,
                _field(CANDIDATES, index, "divisor"),
                _field(CANDIDATES, index, "placement"),
                _field(CANDIDATES, index, "through_float16"),
                zero_points is None,
                ELEMENT,
                scales.dtype.element_ty,
                LIMITS,
            )
            levels, error = _levels(scale, zero, ELEMENT, LIMITS), tl.zeros((GROUPS, 1), tl.int64)
            if index == 0:
                unit = tl.abs(levels.factor)
            if COUNT > 1:
                for done in range(0, length, BLOCK):
                    values = _finite_or_zero(_load(starts, counts, done, BLOCK))
                    miss = (_nearest(values, levels) * scale - values) * unit
                    units = (tl.minimum(miss * miss, _LARGEST_ERROR) * _ERROR_UNITS).to(tl.int32)
                    error += tl.sum(units.to(tl.int64), 1, keep_dims=True)
            if index == 0:
                best, best_zero, least = scale, zero, error
            else:
                best, best_zero = tl.where(error < least, scale, best), tl.where(error < least, zero, best_zero)
                least = tl.minimum(error, least)
    if RECORDS_NAN:
        best, best_zero = (
            tl.where(above == float("inf"), float("nan"), best),
            tl.where(above == float("inf"), 0.0, best_zero),
        )
    tl.store(scales + group, best, exists)
    if zero_points is not None:
        tl.store(zero_points + group, best_zero.to(tl.int8), exists)


@triton.jit(do_not_specialize=["rows"])
def tw_quantize_encode_groups(
    x: tl.tensor,
    scales: tl.tensor,
    zero_points: tl.tensor,
    out: tl.tensor,
    stride: tl.tensor,
    rows: tl.tensor,
    width: tl.tensor,
    words: tl.tensor,
    length: tl.tensor,
    ELEMENT: tl.constexpr,
    LIMITS: tl.constexpr,
    MIDPOINTS: tl.constexpr,
    STRADDLES: tl.constexpr,
    SEGMENTS: tl.constexpr,
    SEGMENT: tl.constexpr,
) -> None:
    """`out` takes rows of `words` bytes; or, if it is floating, the values. A segment that STRADDLES has two groups."""
    segments = locate(tl.num_programs(0) - 1 - tl.program_id(0), rows, width, SEGMENTS, SEGMENT, False)
    at, inside = offsets(segments, stride, width, SEGMENT)
    values, column = tl.load(x + at, inside, 0.0).to(tl.float32), segments.in_row * SEGMENT
    if STRADDLES:
        column += tl.arange(0, SEGMENT)[None, :]
    group, exists = segments.row * tl.cdiv(width, length) + column // length, segments.exists & (column < width)
    scale = tl.load(scales + group, exists, 1.0).to(tl.float32)

    if ELEMENT.kind == "float":
        scaled = tl.div_rn(values, scale)
        codes, elements = encode(scaled, ELEMENT, None, False), round_value(scaled, ELEMENT)
    elif ELEMENT.kind == "table":
        scaled = values * tl.div_rn(1.0, tl.where(scale < _SMALLEST_SCALE, _SMALLEST_SCALE, scale))
        codes = tl.zeros((SEGMENTS, SEGMENT), tl.int32)
        for index in tl.static_range(15):
            codes += (scaled > _item(MIDPOINTS, index)).to(tl.int32)
        elements = element_value(codes, 0.0, ELEMENT)
    else:
        if zero_points is not None:
            zero = tl.load(zero_points + group, exists, 0).to(tl.float32)
        else:
            zero = tl.full(scale.shape, ELEMENT.zero, tl.float32)
        elements = _nearest(values, _levels(scale, zero, ELEMENT, LIMITS))
        codes = tl.where(scale == scale, as_bits(elements + zero + _ROUNDER) & 0xFF, 0)

    if out.dtype.element_ty.is_floating():
        rounded = tl.where(values == values, elements * scale, values)
        tl.store(out + offsets(segments, width, width, SEGMENT)[0], rounded, inside)
    else:
        WORD: tl.constexpr = 8 // ELEMENT.bits
        fields = tl.reshape(tl.where(inside, codes, 0), (SEGMENTS, SEGMENT // WORD, WORD))
        place = WORD - 1 - tl.arange(0, WORD) if ELEMENT.high_first else tl.arange(0, WORD)
        at, inside = offsets(segments, words, words, SEGMENT // WORD)
        tl.store(out + at, tl.sum(fields << (place * ELEMENT.bits)[None, None, :], 2).to(tl.uint8), inside)


@functools.cache
def _choosing(
    target: Target, spec: Format, dtype: torch.dtype, symmetric: bool, records_nan: bool, groups: int, block: int
) -> Launcher:
    candidates = group_scales.candidates(spec, symmetric)
    return launcher(
        tw_quantize_group_scales,
        ELEMENT=spec.element,
        CANDIDATES=candidates,
        COUNT=len(candidates),
        LIMITS=group_scales.limits(spec, dtype),
        RECORDS_NAN=records_nan,
        GROUPS=groups,
        BLOCK=block,
        num_warps=target.warps(_THREADS),
        num_stages=1,
        enable_fp_fusion=False,
    )


@functools.cache
def _encoding(target: Target, spec: Format, dtype: torch.dtype, straddles: bool) -> Launcher:
    return launcher(
        tw_quantize_encode_groups,
        ELEMENT=spec.element,
        LIMITS=group_scales.limits(spec, dtype),
        MIDPOINTS=tuple(group_scales.midpoints(spec.element)),
        STRADDLES=straddles,
        SEGMENTS=_ELEMENTS // _SEGMENT,
        SEGMENT=_SEGMENT,
        num_warps=target.warps(_THREADS),
        enable_fp_fusion=False,
    )


def quantize_groups(x: Tensor, out: Tensor, scales: Tensor, zero_points: Tensor | None, grouping: Grouping) -> None:
    """`out` takes the packed bytes; or, if it is floating, the values that they stand for."""
    if not x.numel():
        return
    (spec, length, symmetric), target, width = grouping, target_of(x), x.shape[-1]
    (x, stride), rows = as_rows(x), x.numel() // width
    records_nan = not (spec.element.nan_code or out.is_floating_point())
    # Without vector loads each of a thread's elements is in another group, whose search takes registers of its own.
    elements = _ELEMENTS // 4 if (length | width | stride) % 16 else _ELEMENTS
    block = min(max(next_power_of_2(length), _SEGMENT), elements)
    sizes = stride, width, length, scales.shape[-1], scales.numel()
    choose = _choosing(target, spec, scales.dtype, symmetric, records_nan, elements // block, block)
    choose((ceil_div(scales.numel(), elements // block),), x, scales, zero_points, *sizes)
    launch = _encoding(target, spec, scales.dtype, length % _SEGMENT != 0 and length < width)
    tiles = ceil_div(rows * ceil_div(width, _SEGMENT), _ELEMENTS // _SEGMENT)
    launch((tiles,), x, scales, zero_points, out, stride, rows, width, out.shape[-1], length)


def fake_quantize_groups(x: Tensor, rounded: Tensor, grouping: Grouping) -> None:
    quantize_groups(x, rounded, *grouping.room_for_scales(x), grouping)
