"""Quantizing in Triton.

Where the format has block scales, a segment (gpu_segments.py) is one block.
SCALE_BLOCK is the elements to a block scale, or 0. SCALE_ELEMENT is the small float of NVFP4's block scales; MX's are
powers of two, and it is None.
"""

import functools
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from tilewright._kernels import formats
from tilewright._kernels.formats import Format
from tilewright._kernels.formats.gpu_decode import dequantize
from tilewright._kernels.formats.gpu_elements import (
    as_bits,
    as_float,
    e8m0_value,
    encode,
    encode_magnitude,
    finite_key,
    key_magnitude,
    round_magnitude,
    round_value,
)
from tilewright._kernels.formats.gpu_groups import fake_quantize_groups, quantize_groups
from tilewright._kernels.formats.gpu_segments import FormatLaunch, Segments, locate, offsets, segmented_rows
from tilewright._kernels.gpu.launch import launcher
from tilewright._kernels.gpu.tiles import Tile
from tilewright._runtime.layout import ceil_div
from tilewright._runtime.targets import Target, target_of

__all__ = ["dequantize", "fake_quantize", "fake_quantize_groups", "quantize", "quantize_groups"]

SMALLEST_SCALE = tl.constexpr(formats.SMALLEST_SCALE)
LARGEST_SCALE = tl.constexpr(formats.LARGEST_SCALE)
MOST_PARTIALS = tl.constexpr(2048)

_AMAX = {"sm90": Tile(elements=8192, threads=256), "default": Tile(elements=4096, threads=256)}
_QUANTIZE = {"sm90": Tile(elements=4096, threads=128), "default": Tile(elements=2048, threads=256)}
_LOAD_WIDTH = {"sm90": 8, "default": 32}  # elements of a segment that quantizing loads together
_AMAX_THREADS_PER_CORE = 1024
_FLOAT8_TYPES = {torch.float8_e4m3fn: tl.float8e4nv, torch.float8_e5m2: tl.float8e5}
_POSITIVE_NAN = {"sm90": True, "default": False}  # whether every NaN that a product or quotient gives is positive


@triton.jit(do_not_specialize=["rows", "tiles"])
def tw_quantize_partial_amax(
    x: tl.tensor,
    partials: tl.tensor,
    stride: tl.tensor,
    rows: tl.tensor,
    width: tl.tensor,
    tiles: tl.tensor,
    SEGMENTS: tl.constexpr,
    SEGMENT: tl.constexpr,
    JOINED: tl.constexpr,
) -> None:
    largest = tl.zeros((SEGMENTS, SEGMENT), tl.uint32)
    for tile in range(tl.program_id(0), tiles, tl.num_programs(0)):
        at, inside = offsets(locate(tile, rows, width, SEGMENTS, SEGMENT, JOINED), stride, width, SEGMENT)
        largest = tl.maximum(largest, finite_key(tl.load(x + at, inside, 0.0).to(tl.float32)))
    tl.store(partials + tl.program_id(0), key_magnitude(tl.max(largest)))


@triton.jit(do_not_specialize=["parts"])
def tw_quantize_choose_scale(
    partials: tl.tensor,
    held: tl.tensor,
    scale: tl.tensor,
    copy: tl.tensor,
    parts: tl.tensor,
    number: tl.tensor,
) -> None:
    """The scale that is `held`; or the largest of the partials, divided by `number`; or `number` itself."""
    chosen = tl.cast(number, tl.float32)
    if held is not None:
        chosen = tl.load(held)
        chosen = tl.where((chosen >= SMALLEST_SCALE) & (chosen <= LARGEST_SCALE), chosen, float("nan"))
    elif partials is not None:
        index = tl.arange(0, MOST_PARTIALS)
        amax = tl.max(tl.load(partials + index, index < parts, 0.0))
        chosen = tl.where(amax > 0.0, tl.maximum(tl.div_rn(amax, chosen), SMALLEST_SCALE), 1.0)
    tl.store(scale, chosen)
    tl.store(copy, chosen)


@triton.jit
def _scale_down(
    values: tl.tensor, scale: tl.tensor, ELEMENT: tl.constexpr, SCALE_BLOCK: tl.constexpr, SCALE_ELEMENT: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """`values` in the elements' range, and each segment's block scale as a code and a number. `scale` may be None."""
    if SCALE_BLOCK == 0:
        return tl.div_rn(values, scale), 0, 1.0
    else:
        amax = key_magnitude(tl.max(finite_key(values), 1, keep_dims=True))
        if SCALE_ELEMENT is not None:
            wanted = tl.maximum(tl.div_rn(tl.div_rn(amax, ELEMENT.largest), scale), 2.0**-6)
            block_scale = round_magnitude(wanted, SCALE_ELEMENT)
            factor = tl.minimum(tl.div_rn(tl.div_rn(1.0, scale), block_scale), LARGEST_SCALE)
            return values * factor, encode_magnitude(wanted, SCALE_ELEMENT), block_scale
        else:
            if scale is not None:
                values, amax = tl.div_rn(values, scale), tl.minimum(tl.div_rn(amax, scale), LARGEST_SCALE)
            largest_exponent = (as_bits(tl.full((), ELEMENT.largest, tl.float32)) >> 23) - 127
            code = tl.maximum((as_bits(amax) >> 23) - largest_exponent, 0)
            return values * as_float((254 - code) << 23), code, e8m0_value(code)


@triton.jit
def _load_whole_segments(
    x: tl.tensor,
    segments: Segments,
    stride: tl.tensor,
    width: tl.tensor,
    SEGMENT: tl.constexpr,
    LOAD_WIDTH: tl.constexpr,
) -> tl.tensor:
    """Loads in pieces, laid out so that one thread holds a segment: no other then repeats its scale's divisions."""
    starts = segments.in_row * SEGMENT + tl.arange(0, SEGMENT // LOAD_WIDTH)[None, :] * LOAD_WIDTH
    column = starts[:, :, None] + tl.arange(0, LOAD_WIDTH)[None, None, :]
    pieces = tl.load(
        x + (segments.row * stride)[:, :, None] + column, segments.exists[:, :, None] & (column < width), 0.0
    )
    return tl.reshape(pieces.to(tl.float32), (segments.row.shape[0], SEGMENT))


@triton.jit
def _load_halves(
    x: tl.tensor, segments: Segments, stride: tl.tensor, width: tl.tensor, SEGMENT: tl.constexpr
) -> tl.tensor:
    """The same in two loads, which Triton 3.8 too gives to one thread. Codes of whole bytes would be repacked."""
    row, in_row, exists = segments
    column = in_row * SEGMENT + tl.arange(0, SEGMENT // 2)[None, :]
    left = tl.load(x + row * stride + column, exists & (column < width), 0.0)
    right = tl.load(x + row * stride + column + SEGMENT // 2, exists & (column + SEGMENT // 2 < width), 0.0)
    return tl.reshape(tl.permute(tl.join(left, right), 0, 2, 1), (row.shape[0], SEGMENT)).to(tl.float32)


@triton.jit(do_not_specialize=["rows"])
def tw_quantize_pack(
    x: tl.tensor,
    scale: tl.tensor,
    data: tl.tensor,
    stored_scale: tl.tensor,
    block_scales: tl.tensor,
    stride: tl.tensor,
    rows: tl.tensor,
    width: tl.tensor,
    groups: tl.tensor,
    ELEMENT: tl.constexpr,
    SCALE_BLOCK: tl.constexpr,
    SCALE_ELEMENT: tl.constexpr,
    GROUP: tl.constexpr,
    SEGMENTS: tl.constexpr,
    SEGMENT: tl.constexpr,
    JOINED: tl.constexpr,
    LOAD_WIDTH: tl.constexpr,
    NATIVE: tl.constexpr,
    POSITIVE_NAN: tl.constexpr,
) -> None:
    # From the end, which the search for amax left in the L2 cache.
    segments = locate(tl.num_programs(0) - 1 - tl.program_id(0), rows, width, SEGMENTS, SEGMENT, JOINED)
    if SCALE_ELEMENT is not None and SEGMENT == 2 * LOAD_WIDTH:
        values = _load_halves(x, segments, stride, width, SEGMENT)
    else:
        values = _load_whole_segments(x, segments, stride, width, SEGMENT, LOAD_WIDTH)
    magnitudes = tl.sum(tl.abs(values), 1, keep_dims=True)  # the cheapest way to find a NaN
    if scale is not None:
        scaled, block_code, _ = _scale_down(values, tl.load(scale), ELEMENT, SCALE_BLOCK, SCALE_ELEMENT)
    else:
        scaled, block_code, _ = _scale_down(values, None, ELEMENT, SCALE_BLOCK, SCALE_ELEMENT)
        tl.store(stored_scale, 1.0, tl.program_id(0) == 0)

    fields = tl.reshape(encode(scaled, ELEMENT, NATIVE, POSITIVE_NAN), (SEGMENTS, SEGMENT // GROUP, GROUP))
    packed = tl.sum(fields << (tl.arange(0, GROUP) * ELEMENT.bits)[None, None, :], 2)
    at, inside = offsets(segments, groups, groups, SEGMENT // GROUP)
    if GROUP == 4:  # these stores are single bytes, so neighbouring threads must take neighbouring groups
        at, inside, packed = tl.ravel(at), tl.ravel(inside), tl.ravel(packed)
    for byte in tl.static_range(GROUP * ELEMENT.bits // 8):
        tl.store(data + at * (GROUP * ELEMENT.bits // 8) + byte, (packed >> (8 * byte)).to(tl.uint8), inside)

    if ELEMENT.nan_code == 0:
        covers_nan = magnitudes != magnitudes
        if SCALE_BLOCK == 0:
            tl.store(stored_scale, float("nan"), tl.max(covers_nan.to(tl.int32)) > 0)
        else:
            block_code = tl.where(covers_nan, SCALE_ELEMENT.nan_code if SCALE_ELEMENT is not None else 255, block_code)
    if SCALE_BLOCK != 0:
        at, inside = offsets(segments, tl.cdiv(width, SEGMENT), tl.cdiv(width, SEGMENT), 1)
        tl.store(block_scales + at, block_code.to(tl.uint8), inside)


@triton.jit(do_not_specialize=["rows"])
def tw_fake_quantize_round(
    x: tl.tensor,
    scale: tl.tensor,
    rounded: tl.tensor,
    stride: tl.tensor,
    rows: tl.tensor,
    width: tl.tensor,
    ELEMENT: tl.constexpr,
    SCALE_BLOCK: tl.constexpr,
    SCALE_ELEMENT: tl.constexpr,
    GROUP: tl.constexpr,
    SEGMENTS: tl.constexpr,
    SEGMENT: tl.constexpr,
    JOINED: tl.constexpr,
) -> None:
    segments = locate(tl.num_programs(0) - 1 - tl.program_id(0), rows, width, SEGMENTS, SEGMENT, JOINED)
    at, inside = offsets(segments, stride, width, SEGMENT)
    values = tl.load(x + at, inside, 0.0, eviction_policy="evict_first").to(tl.float32)
    if scale is not None:
        scaled, _, block_scale = _scale_down(values, tl.load(scale), ELEMENT, SCALE_BLOCK, SCALE_ELEMENT)
        values = round_value(scaled, ELEMENT) * block_scale * tl.load(scale)
    else:
        scaled, _, block_scale = _scale_down(values, None, ELEMENT, SCALE_BLOCK, SCALE_ELEMENT)
        values = round_value(scaled, ELEMENT) * block_scale
    tl.store(rounded + offsets(segments, width, width, SEGMENT)[0], values, inside)


@functools.cache
def _plan(kernel: Any, target: Target, spec: Format | None, joined: bool) -> FormatLaunch:
    tile = target.pick(_AMAX if spec is None else _QUANTIZE)
    segment = (spec and spec.block) or 16
    segments = tile.elements // segment // (1 if joined else 2)  # unaligned rows need an address for each element
    described: dict[str, Any] = {}
    if spec:
        scale_element = formats.E4M3 if spec.block == formats.NV_BLOCK else None
        described = {
            "ELEMENT": spec.element,
            "SCALE_BLOCK": spec.block,
            "SCALE_ELEMENT": scale_element,
            "GROUP": spec.group,
        }
    if kernel is tw_quantize_pack and spec:
        native = _FLOAT8_TYPES[spec.dtype] if spec.dtype in target.float8 else None
        described |= {"LOAD_WIDTH": min(target.pick(_LOAD_WIDTH), segment), "NATIVE": native}
        described["POSITIVE_NAN"] = target.pick(_POSITIVE_NAN)
    warps = target.warps(tile.threads)
    launch = launcher(kernel, **described, SEGMENTS=segments, SEGMENT=segment, JOINED=joined, num_warps=warps)
    return FormatLaunch(launch, segment_length=segment, segments_a_tile=segments)


def _find_scale(x: Tensor, held: Tensor | None, number: float, spec: Format, copy: Tensor | None) -> Tensor | None:
    """A tensor that holds the scale, which also goes to `copy`. None, with nothing written, for MX's default of 1."""
    target, partials, parts = target_of(x), None, 0
    if held is None and not number:
        if not spec.amax_divisor:
            return None
        view = segmented_rows(x, 1)
        plan = _plan(tw_quantize_partial_amax, target, None, view.joined)
        tiles = view.tiles(plan)
        parts = min(tiles, target.cores * _AMAX_THREADS_PER_CORE // target.pick(_AMAX).threads, MOST_PARTIALS.value)
        partials, number = x.new_empty(parts + 1, dtype=torch.float32), spec.amax_divisor
        plan.launch((parts,), view.tensor, partials, view.stride, view.rows, view.width, tiles)
    scale = x.new_empty((), dtype=torch.float32)
    launch = launcher(tw_quantize_choose_scale, num_warps=target.warps(256))
    launch((1,), partials, held, scale, scale if copy is None else copy, parts, number)
    return scale


def quantize(
    x: Tensor,
    held_scale: Tensor | None,
    number: float,
    data: Tensor,
    used_scale: Tensor,
    block_scales: Tensor,
    spec: Format,
) -> None:
    # The kernel reads its own copy of the scale, since a NaN in x may overwrite `used_scale`.
    scale = _find_scale(x, held_scale, number, spec, used_scale)
    view = segmented_rows(x, spec.block or spec.group)
    if scale is None and not view.width:
        used_scale.fill_(1.0)
    plan = _plan(tw_quantize_pack, target_of(x), spec, view.joined)
    sizes = view.stride, view.rows, view.width, ceil_div(view.width, spec.group)
    plan.launch((view.tiles(plan),), view.tensor, scale, data, used_scale, block_scales if spec.block else None, *sizes)


def fake_quantize(x: Tensor, held_scale: Tensor | None, number: float, rounded: Tensor, spec: Format) -> None:
    scale = _find_scale(x, held_scale, number, spec, None)
    view = segmented_rows(x, spec.block or 1)
    plan = _plan(tw_fake_quantize_round, target_of(x), spec, view.joined)
    plan.launch((view.tiles(plan),), view.tensor, scale, rounded, view.stride, view.rows, view.width)
