"""The low-precision formats in Triton.

A tile is STRIPS strips of STRIP consecutive elements, and a strip is a block where the format has blocks. Contiguous
rows that need no padding are JOINED into one long row, which spares a division for each strip.
BLOCK_ELEMENT is the small float of NVFP4's block scales; MX's are powers of two, and it is None.
"""

import functools
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from tilewright._C import Launcher
from tilewright._kernels import formats
from tilewright._kernels.formats import Format
from tilewright._kernels.formats.gpu_elements import (
    as_bits,
    as_float,
    decode,
    encode,
    encode_magnitude,
    finite_key,
    key_magnitude,
    round_magnitude,
    round_value,
)
from tilewright._kernels.gpu.launch import launcher
from tilewright._runtime.layout import as_rows, ceil_div
from tilewright._runtime.targets import Target, target_of

SMALLEST_SCALE = tl.constexpr(formats.SMALLEST_SCALE)
LARGEST_SCALE = tl.constexpr(formats.LARGEST_SCALE)
MOST_PARTIALS = tl.constexpr(2048)


class _Tile(NamedTuple):
    elements: int
    threads: int
    piece: int = 32  # elements of a strip that are loaded together


_AMAX = {"sm90": _Tile(8192, 256), "default": _Tile(4096, 256)}
_QUANTIZE = {"sm90": _Tile(4096, 128, 8), "default": _Tile(2048, 256)}
_DEQUANTIZE = {"sm90": _Tile(2048, 128), "default": _Tile(2048, 256)}
_AMAX_THREADS_PER_CORE = 1024
_FLOAT8_TYPES = {torch.float8_e4m3fn: tl.float8e4nv, torch.float8_e5m2: tl.float8e5}
_POSITIVE_NAN = {"sm90": True, "default": False}  # whether every NaN that a product or quotient gives is positive


@triton.jit
def _locate(
    tile: tl.tensor, rows: tl.tensor, width: tl.tensor, STRIPS: tl.constexpr, STRIP: tl.constexpr, JOINED: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """For each strip, as a column: its row, its place in that row, and whether the row exists."""
    strip = (tl.cast(tile, tl.int64) * STRIPS + tl.arange(0, STRIPS))[:, None]
    if JOINED:
        return tl.zeros((STRIPS, 1), tl.int64), strip, tl.full((STRIPS, 1), True, tl.int1)
    else:
        row = strip // tl.cdiv(width, STRIP)
        return row, strip - row * tl.cdiv(width, STRIP), row < rows


@triton.jit
def _span(place: tl.tuple, stride: tl.tensor, length: tl.tensor, COUNT: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The offsets and mask of each strip's COUNT items, in rows of `length` items."""
    row, strip, exists = place
    column = strip * COUNT + tl.arange(0, COUNT)[None, :]
    return row * stride + column, exists & (column < length)


@triton.jit(do_not_specialize=["rows", "tiles"])
def _partial_amax(
    x: tl.tensor,
    partials: tl.tensor,
    stride: tl.tensor,
    rows: tl.tensor,
    width: tl.tensor,
    tiles: tl.tensor,
    STRIPS: tl.constexpr,
    STRIP: tl.constexpr,
    JOINED: tl.constexpr,
) -> None:
    largest = tl.zeros((STRIPS, STRIP), tl.uint32)
    for tile in range(tl.program_id(0), tiles, tl.num_programs(0)):
        at, inside = _span(_locate(tile, rows, width, STRIPS, STRIP, JOINED), stride, width, STRIP)
        largest = tl.maximum(largest, finite_key(tl.load(x + at, inside, 0.0).to(tl.float32)))
    tl.store(partials + tl.program_id(0), key_magnitude(tl.max(largest)))


@triton.jit(do_not_specialize=["parts"])
def _choose_scale(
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
def _e8m0_value(code: tl.tensor) -> tl.tensor:
    return tl.where(code == 255, float("nan"), as_float(tl.maximum(code << 23, 1 << 22)))


@triton.jit
def _scale_down(
    values: tl.tensor, scale: tl.tensor, ELEMENT: tl.constexpr, BLOCK: tl.constexpr, BLOCK_ELEMENT: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """`values` in the elements' range, and each strip's block scale, as a code and as a number. `scale` may be None."""
    if BLOCK == 0:
        return tl.div_rn(values, scale), 0, 1.0
    else:
        amax = key_magnitude(tl.max(finite_key(values), 1, keep_dims=True))
        if BLOCK_ELEMENT is not None:
            wanted = tl.maximum(tl.div_rn(tl.div_rn(amax, ELEMENT.largest), scale), 2.0**-6)
            block_scale = round_magnitude(wanted, BLOCK_ELEMENT)
            factor = tl.minimum(tl.div_rn(tl.div_rn(1.0, scale), block_scale), LARGEST_SCALE)
            return values * factor, encode_magnitude(wanted, BLOCK_ELEMENT), block_scale
        else:
            if scale is not None:
                values, amax = tl.div_rn(values, scale), tl.minimum(tl.div_rn(amax, scale), LARGEST_SCALE)
            largest_exponent = (as_bits(tl.full((), ELEMENT.largest, tl.float32)) >> 23) - 127
            code = tl.maximum((as_bits(amax) >> 23) - largest_exponent, 0)
            return values * as_float((254 - code) << 23), code, _e8m0_value(code)


@triton.jit
def _load_whole_strips(
    x: tl.tensor, place: tl.tuple, stride: tl.tensor, width: tl.tensor, STRIP: tl.constexpr, PIECE: tl.constexpr
) -> tl.tensor:
    """Loads in pieces, laid out so that one thread holds a strip: no other then repeats its block scale's divisions."""
    row, strip, exists = place
    column = (strip * STRIP + tl.arange(0, STRIP // PIECE)[None, :] * PIECE)[:, :, None] + tl.arange(0, PIECE)[
        None, None, :
    ]
    pieces = tl.load(x + (row * stride)[:, :, None] + column, exists[:, :, None] & (column < width), 0.0)
    return tl.reshape(pieces.to(tl.float32), (strip.shape[0], STRIP))


@triton.jit
def _load_halves(x: tl.tensor, place: tl.tuple, stride: tl.tensor, width: tl.tensor, STRIP: tl.constexpr) -> tl.tensor:
    """The same in two loads, which Triton 3.8 too gives to one thread. Codes of whole bytes would be repacked."""
    row, strip, exists = place
    column = strip * STRIP + tl.arange(0, STRIP // 2)[None, :]
    left = tl.load(x + row * stride + column, exists & (column < width), 0.0)
    right = tl.load(x + row * stride + column + STRIP // 2, exists & (column + STRIP // 2 < width), 0.0)
    return tl.reshape(tl.permute(tl.join(left, right), 0, 2, 1), (strip.shape[0], STRIP)).to(tl.float32)


@triton.jit(do_not_specialize=["rows"])
def _quantize(
    x: tl.tensor,
    scale: tl.tensor,
    data: tl.tensor,
    stored_scale: tl.tensor,
    blocks: tl.tensor,
    stride: tl.tensor,
    rows: tl.tensor,
    width: tl.tensor,
    groups: tl.tensor,
    ELEMENT: tl.constexpr,
    BLOCK: tl.constexpr,
    BLOCK_ELEMENT: tl.constexpr,
    GROUP: tl.constexpr,
    STRIPS: tl.constexpr,
    STRIP: tl.constexpr,
    JOINED: tl.constexpr,
    PIECE: tl.constexpr,
    NATIVE: tl.constexpr,
    POSITIVE_NAN: tl.constexpr,
) -> None:
    # From the end, which the search for amax left in the L2 cache.
    place = _locate(tl.num_programs(0) - 1 - tl.program_id(0), rows, width, STRIPS, STRIP, JOINED)
    if BLOCK_ELEMENT is not None and STRIP == 2 * PIECE:
        values = _load_halves(x, place, stride, width, STRIP)
    else:
        values = _load_whole_strips(x, place, stride, width, STRIP, PIECE)
    magnitudes = tl.sum(tl.abs(values), 1, keep_dims=True)  # the cheapest way to find a NaN
    if scale is not None:
        scaled, block_code, _ = _scale_down(values, tl.load(scale), ELEMENT, BLOCK, BLOCK_ELEMENT)
    else:
        scaled, block_code, _ = _scale_down(values, None, ELEMENT, BLOCK, BLOCK_ELEMENT)
        tl.store(stored_scale, 1.0, tl.program_id(0) == 0)

    fields = tl.reshape(encode(scaled, ELEMENT, NATIVE, POSITIVE_NAN), (STRIPS, STRIP // GROUP, GROUP))
    packed = tl.sum(fields << (tl.arange(0, GROUP) * ELEMENT.bits)[None, None, :], 2)
    at, inside = _span(place, groups, groups, STRIP // GROUP)
    if GROUP == 4:  # these stores are single bytes, so neighbouring threads must take neighbouring groups
        at, inside, packed = tl.ravel(at), tl.ravel(inside), tl.ravel(packed)
    for byte in tl.static_range(GROUP * ELEMENT.bits // 8):
        tl.store(data + at * (GROUP * ELEMENT.bits // 8) + byte, (packed >> (8 * byte)).to(tl.uint8), inside)

    if ELEMENT.nan_code == 0:
        covers_nan = magnitudes != magnitudes
        if BLOCK == 0:
            tl.store(stored_scale, float("nan"), tl.max(covers_nan.to(tl.int32)) > 0)
        else:
            block_code = tl.where(covers_nan, BLOCK_ELEMENT.nan_code if BLOCK_ELEMENT is not None else 255, block_code)
    if BLOCK != 0:
        at, inside = _span(place, tl.cdiv(width, STRIP), tl.cdiv(width, STRIP), 1)
        tl.store(blocks + at, block_code.to(tl.uint8), inside)


@triton.jit(do_not_specialize=["rows"])
def _fake_quantize(
    x: tl.tensor,
    scale: tl.tensor,
    rounded: tl.tensor,
    stride: tl.tensor,
    rows: tl.tensor,
    width: tl.tensor,
    ELEMENT: tl.constexpr,
    BLOCK: tl.constexpr,
    BLOCK_ELEMENT: tl.constexpr,
    GROUP: tl.constexpr,
    STRIPS: tl.constexpr,
    STRIP: tl.constexpr,
    JOINED: tl.constexpr,
) -> None:
    place = _locate(tl.num_programs(0) - 1 - tl.program_id(0), rows, width, STRIPS, STRIP, JOINED)
    at, inside = _span(place, stride, width, STRIP)
    values = tl.load(x + at, inside, 0.0, eviction_policy="evict_first").to(tl.float32)
    if scale is not None:
        scaled, _, block_scale = _scale_down(values, tl.load(scale), ELEMENT, BLOCK, BLOCK_ELEMENT)
        values = round_value(scaled, ELEMENT) * block_scale * tl.load(scale)
    else:
        scaled, _, block_scale = _scale_down(values, None, ELEMENT, BLOCK, BLOCK_ELEMENT)
        values = round_value(scaled, ELEMENT) * block_scale
    tl.store(rounded + _span(place, width, width, STRIP)[0], values, inside)


@triton.jit(do_not_specialize=["rows"])
def _dequantize(
    data: tl.tensor,
    scale: tl.tensor,
    blocks: tl.tensor,
    values: tl.tensor,
    rows: tl.tensor,
    width: tl.tensor,
    groups: tl.tensor,
    ELEMENT: tl.constexpr,
    BLOCK: tl.constexpr,
    BLOCK_ELEMENT: tl.constexpr,
    GROUP: tl.constexpr,
    STRIPS: tl.constexpr,
    STRIP: tl.constexpr,
    JOINED: tl.constexpr,
) -> None:
    place = _locate(tl.program_id(0), rows, width, STRIPS, STRIP, JOINED)
    at, inside = _span(place, groups, groups, STRIP // GROUP)
    packed = tl.zeros((STRIPS, STRIP // GROUP), tl.int32)
    for byte in tl.static_range(GROUP * ELEMENT.bits // 8):
        packed |= tl.load(data + at * (GROUP * ELEMENT.bits // 8) + byte, inside, 0).to(tl.int32) << (8 * byte)
    fields = packed[:, :, None] >> (tl.arange(0, GROUP) * ELEMENT.bits)[None, None, :]
    elements = decode(tl.reshape(fields, (STRIPS, STRIP)), ELEMENT)
    if BLOCK != 0:
        at, inside = _span(place, tl.cdiv(width, STRIP), tl.cdiv(width, STRIP), 1)
        code = tl.load(blocks + at, inside, 0).to(tl.int32)
        if BLOCK_ELEMENT is not None:
            elements *= decode(code, BLOCK_ELEMENT)
        else:
            elements *= _e8m0_value(code)
    at, inside = _span(place, width, width, STRIP)
    tl.store(values + at, elements * tl.load(scale), inside)


class _Rows(NamedTuple):
    tensor: Tensor
    stride: int
    count: int
    width: int
    joined: bool

    def tiles(self, strip: int, strips: int) -> int:
        return ceil_div(self.count * ceil_div(self.width, strip), strips)


def _rows(x: Tensor, granule: int) -> _Rows:
    elements, width = x.numel(), x.shape[-1]
    if not elements or (x.is_contiguous() and (width % granule == 0 or width == elements)):
        return _Rows(x, 0, 1, elements, True)
    return _Rows(*as_rows(x), elements // width, width, False)


@functools.cache
def _plan(kernel: Any, target: Target, spec: Format | None, joined: bool) -> tuple[Launcher, int, int]:
    """The launcher, the length of a strip, and the strips in a tile."""
    tile = target.pick(_AMAX if spec is None else _DEQUANTIZE if kernel is _dequantize else _QUANTIZE)
    strip = (spec and spec.block) or 16
    strips = tile.elements // strip // (1 if joined else 2)  # unaligned rows need an address for each element
    described: dict[str, Any] = {}
    if spec:
        block_element = formats.E4M3 if spec.block == formats.NV_BLOCK else None
        described = {"ELEMENT": spec.element, "BLOCK": spec.block, "BLOCK_ELEMENT": block_element, "GROUP": spec.group}
    if kernel is _quantize and spec:
        native = _FLOAT8_TYPES[spec.dtype] if spec.dtype in target.float8 else None
        described |= {"PIECE": min(tile.piece, strip), "NATIVE": native}
        described["POSITIVE_NAN"] = target.pick(_POSITIVE_NAN)
    warps = target.warps(tile.threads)
    return launcher(kernel, **described, STRIPS=strips, STRIP=strip, JOINED=joined, num_warps=warps), strip, strips


def _find_scale(x: Tensor, held: Tensor | None, number: float, spec: Format, copy: Tensor | None) -> Tensor | None:
    """A tensor that holds the scale, which also goes to `copy`. None, with nothing written, for MX's default of 1."""
    target, partials, parts = target_of(x), None, 0
    if held is None and not number:
        if not spec.amax_divisor:
            return None
        rows = _rows(x, 1)
        launch, *tile = _plan(_partial_amax, target, None, rows.joined)
        tiles = rows.tiles(*tile)
        parts = min(tiles, target.cores * _AMAX_THREADS_PER_CORE // target.pick(_AMAX).threads, MOST_PARTIALS.value)
        partials, number = x.new_empty(parts + 1, dtype=torch.float32), spec.amax_divisor
        launch((parts,), rows.tensor, partials, rows.stride, rows.count, rows.width, tiles)
    scale = x.new_empty((), dtype=torch.float32)
    launch = launcher(_choose_scale, num_warps=target.warps(256))
    launch((1,), partials, held, scale, scale if copy is None else copy, parts, number)
    return scale


def quantize(
    x: Tensor, held_scale: Tensor | None, number: float, data: Tensor, used_scale: Tensor, blocks: Tensor, spec: Format
) -> None:
    # The kernel reads its own copy of the scale, since a NaN in x may overwrite `used_scale`.
    scale = _find_scale(x, held_scale, number, spec, used_scale)
    rows = _rows(x, spec.block or spec.group)
    if scale is None and not rows.width:
        used_scale.fill_(1.0)
    launch, *tile = _plan(_quantize, target_of(x), spec, rows.joined)
    sizes = rows.stride, rows.count, rows.width, ceil_div(rows.width, spec.group)
    launch((rows.tiles(*tile),), rows.tensor, scale, data, used_scale, blocks if spec.block else None, *sizes)


def fake_quantize(x: Tensor, held_scale: Tensor | None, number: float, rounded: Tensor, spec: Format) -> None:
    scale = _find_scale(x, held_scale, number, spec, None)
    rows = _rows(x, spec.block or 1)
    launch, *tile = _plan(_fake_quantize, target_of(x), spec, rows.joined)
    launch((rows.tiles(*tile),), rows.tensor, scale, rounded, rows.stride, rows.count, rows.width)


def dequantize(data: Tensor, scale: Tensor, blocks: Tensor | None, values: Tensor, spec: Format) -> None:
    rows = _rows(values, spec.block or spec.group)
    launch, *tile = _plan(_dequantize, target_of(values), spec, rows.joined)
    launch((rows.tiles(*tile),), data, scale, blocks, values, rows.count, rows.width, ceil_div(rows.width, spec.group))
