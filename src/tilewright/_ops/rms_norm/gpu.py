"""RMSNorm in Triton, for rows that fit in registers. Wider ones are in gpu_wide.py.

A row is held as CHUNKS blocks, so that a width such as 10,000 does not pay for the 16,384 of one power of two.
The tiles depend on the width alone, which keeps a row's bits apart from the batch around it.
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
from tilewright._kernels.gpu.reductions import sum_partials
from tilewright._ops.rms_norm import gpu_wide
from tilewright._ops.rms_norm.gpu_wide import load_scale, load_sum
from tilewright._runtime.layout import alignment, as_rows, ceil_div, next_power_of_2
from tilewright._runtime.targets import Target, target_of


class _Tuning(NamedTuple):
    widest: int  # this tuning serves rows up to here
    tile: int  # narrow rows are stacked up to about this many elements a program
    per_thread: int  # elements of the tile that a thread holds
    resident: int = 0  # backward: elements that the programs on one core hold between them
    ahead: int = 0  # backward: bytes that they load ahead, through shared memory


_FEW_TILES = 8  # one program takes these in less time than a second launch would need to add up several

_FORWARD = {
    "sm90": [_Tuning(16384, 4096, 32)],
    "default": [_Tuning(8192, 2048, 16)],
}
_BACKWARD = {
    "sm90": [
        _Tuning(512, 4096, 16, 4096, 49152),
        _Tuning(2048, 2048, 16, 4096, 49152),
        _Tuning(12288, 4096, 16, 5632, 49152),
    ],
    "default": [_Tuning(4096, 2048, 8, 8192)],
}


@triton.jit(do_not_specialize=["x_stride", "residual_stride", "rows", "width"])
def tw_rms_norm_forward(
    x: tl.tensor,
    residual: tl.tensor,
    weight: tl.tensor,
    y: tl.tensor,
    total: tl.tensor,
    x_stride: tl.tensor,
    residual_stride: tl.tensor,
    rows: tl.tensor,
    width: tl.tensor,
    eps: tl.tensor,
    offset: tl.tensor,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    CHUNKS: tl.constexpr,
    ALIGN: tl.constexpr,
) -> None:
    width, x_stride, residual_stride = aligned(width, ALIGN), aligned(x_stride, ALIGN), aligned(residual_stride, ALIGN)
    row = (tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS))[:, None]
    # The sum's barrier would hold the weight's load back. Only 16-bit rows leave the registers to request it first.
    EARLY_WEIGHT: tl.constexpr = weight is not None and residual is None and weight.dtype.element_ty.itemsize == 2
    values = ()
    scales = ()
    squares = tl.zeros((ROWS, BLOCK), tl.float32)
    for chunk in tl.static_range(CHUNKS):
        column = (chunk * BLOCK + tl.arange(0, BLOCK))[None, :]
        if EARLY_WEIGHT:
            scales = scales + (tl.load(weight + column, column < width, 0.0, eviction_policy="evict_last"),)
        inside = (row < rows) & (column < width)
        value = load_sum(x, residual, row * x_stride + column, row * residual_stride + column, inside)
        values = values + (value,)
        squares += value * value
    factor = tl.rsqrt(tl.sum(squares, 1) / width + eps)[:, None]
    for chunk in tl.static_range(CHUNKS):
        column = (chunk * BLOCK + tl.arange(0, BLOCK))[None, :]
        inside = (row < rows) & (column < width)
        if residual is not None:
            tl.store(total + row * width + column, values[chunk], inside)
        scale = scales[chunk].to(tl.float32) + offset if EARLY_WEIGHT else load_scale(weight, column, width, offset)
        tl.store(y + row * width + column, values[chunk] * factor * scale, inside)


@triton.jit(do_not_specialize=["dy_stride", "dtotal_stride", "x_stride", "residual_stride", "rows", "width"])
def tw_rms_norm_backward(
    dy: tl.tensor,
    dtotal: tl.tensor,
    x: tl.tensor,
    residual: tl.tensor,
    weight: tl.tensor,
    dx: tl.tensor,
    y: tl.tensor,
    partials: tl.tensor,
    dy_stride: tl.tensor,
    dtotal_stride: tl.tensor,
    x_stride: tl.tensor,
    residual_stride: tl.tensor,
    rows: tl.tensor,
    width: tl.tensor,
    eps: tl.tensor,
    offset: tl.tensor,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    CHUNKS: tl.constexpr,
    ALIGN: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    """Each program walks over many tiles, and keeps its share of the weight gradient in registers."""
    width, x_stride, residual_stride = aligned(width, ALIGN), aligned(x_stride, ALIGN), aligned(residual_stride, ALIGN)
    dy_stride, dtotal_stride = aligned(dy_stride, ALIGN), aligned(dtotal_stride, ALIGN)
    lanes = tl.arange(0, BLOCK)[None, :]
    scales = ()
    dweights = ()
    for chunk in tl.static_range(CHUNKS):
        scales = scales + (load_scale(weight, chunk * BLOCK + lanes, width, offset),)
        dweights = dweights + (tl.zeros((ROWS, BLOCK), tl.float32),)

    for tile in tl.range(tl.program_id(0), tl.cdiv(rows, ROWS), tl.num_programs(0), num_stages=STAGES):
        row = (tl.cast(tile, tl.int64) * ROWS + tl.arange(0, ROWS))[:, None]
        values = ()
        grads = ()
        squares = tl.zeros((ROWS, BLOCK), tl.float32)
        projection = tl.zeros((ROWS, BLOCK), tl.float32)
        for chunk in tl.static_range(CHUNKS):
            column = chunk * BLOCK + lanes
            inside = (row < rows) & (column < width)
            value = load_sum(x, residual, row * x_stride + column, row * residual_stride + column, inside)
            grad = tl.load(dy + row * dy_stride + column, inside, 0.0).to(tl.float32)
            values, grads = values + (value,), grads + (grad,)
            squares += value * value
            projection += value * (grad * scales[chunk])
        # Rows past the end must add zero to the weight gradient even when eps is 0.
        factor = tl.where(row < rows, tl.rsqrt(tl.sum(squares, 1) / width + eps)[:, None], 0.0)
        along = tl.sum(projection, 1)[:, None] * factor / width
        updated = ()
        for chunk in tl.static_range(CHUNKS):
            column = chunk * BLOCK + lanes
            inside = (row < rows) & (column < width)
            normed = values[chunk] * factor
            result = (grads[chunk] * scales[chunk] - normed * along) * factor
            if dtotal is not None:
                result += tl.load(dtotal + row * dtotal_stride + column, inside, 0.0).to(tl.float32)
            tl.store(dx + row * width + column, result, inside)
            if y is not None:
                tl.store(y + row * width + column, normed * scales[chunk], inside)
            updated = updated + (dweights[chunk] + grads[chunk] * normed,)
        dweights = updated

    if partials is not None:
        for chunk in tl.static_range(CHUNKS):
            columns = chunk * BLOCK + tl.arange(0, BLOCK)
            tl.store(partials + tl.program_id(0) * width + columns, tl.sum(dweights[chunk], 0), columns < width)


def _tuning(target: Target, table: dict[str, list[_Tuning]], width: int) -> _Tuning | None:
    return next((tuning for tuning in target.pick(table) if width <= tuning.widest), None)


def _tiles(target: Target, tuning: _Tuning, width: int) -> dict[str, int]:
    """The largest block that covers the row with little waste, and the rows and threads to go with it."""
    block = next_power_of_2(width)
    while block > 1024 and ceil_div(width, block) * block > 1.2 * width:
        block //= 2
    chunks = ceil_div(width, block)
    thinning = 1 if width % 4 == 0 else 2  # unaligned elements each need an address and a mask
    rows = next_power_of_2(max(1, tuning.tile // (thinning * block * chunks)))
    threads = min(
        next_power_of_2(ceil_div(thinning * rows * block * chunks, tuning.per_thread)), thinning * rows * block // 8
    )
    shape = {"ROWS": rows, "BLOCK": block, "CHUNKS": chunks, "ALIGN": alignment(width)}
    return shape | {"num_warps": target.warps(threads)}


@functools.cache
def _plan_forward(target: Target, width: int) -> tuple[Launcher | None, int, int]:
    """The launcher (None for a wide row), the rows that a program takes, and the rows' alignment."""
    if not (tuning := _tuning(target, _FORWARD, width)):
        return None, 1, alignment(width)
    tiles = _tiles(target, tuning, width)
    if target.vendor == "nvidia" and tiles["CHUNKS"] > 4 and tiles["num_warps"] <= 16:
        tiles["maxnreg"] = 80  # left to itself, ptxas spills to stay at 64
    return launcher(tw_rms_norm_forward, **tiles), tiles["ROWS"], tiles["ALIGN"]


@functools.cache
def _plan_backward(target: Target, width: int, element_bytes: int) -> tuple[Launcher | None, int, int]:
    """The launcher (None for a wide row), the rows of a tile, and the most programs worth starting."""
    # Unaligned rows need an address and a mask for each element, and run out of registers sooner.
    if not (tuning := _tuning(target, _BACKWARD, width)) or (width % 8 and width > 4096):
        return None, 1, 0
    tiles = _tiles(target, tuning, width)
    per_core = max(1, round(tuning.resident / (tiles["ROWS"] * width)))
    row_bytes = per_core * tiles["ROWS"] * element_bytes
    room = (target.shared_memory - 16384) // (row_bytes * tiles["BLOCK"] * tiles["CHUNKS"])
    ahead = min(room, max(2, min(3, ceil_div(tuning.ahead, row_bytes * width)))) if tuning.ahead else 0
    return launcher(tw_rms_norm_backward, **tiles, STAGES=1 + ahead), tiles["ROWS"], per_core * target.cores


def _dense(weight: Tensor | None) -> Tensor | None:
    if weight is None or (weight.is_contiguous() and weight.data_ptr() % 16 == 0):
        return weight
    return weight.clone(memory_format=torch.contiguous_format)


def rms_norm_forward(
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor | None,
    y: Tensor,
    total: Tensor | None,
    eps: float,
    offset: float,
) -> None:
    count = x.numel()
    if not count:
        return
    width = x.shape[-1]
    rows = count // width
    launch, tile_rows, multiple = _plan_forward(target_of(x), width)
    x, x_stride = as_rows(x, multiple)
    residual, residual_stride = (None, 0) if residual is None else as_rows(residual, multiple)
    arguments = (x, residual, _dense(weight), y, total, x_stride, residual_stride, rows, width, eps, offset)
    if launch:
        launch((-(-rows // tile_rows),), *arguments)
    else:
        gpu_wide.forward(*arguments)


def rms_norm_backward(
    dy: Tensor,
    dtotal: Tensor | None,
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor | None,
    dx: Tensor,
    y: Tensor | None,
    dweight: Tensor | None,
    eps: float,
    offset: float,
) -> None:
    count = x.numel()
    if not count:
        if dweight is not None:
            dweight.zero_()
        return
    width = x.shape[-1]
    rows, multiple = count // width, alignment(width)
    element_bytes = dy.itemsize + x.itemsize * (1 + (dtotal is not None) + (residual is not None))
    launch, tile_rows, most_programs = _plan_backward(target_of(x), width, element_bytes)
    dy, dy_stride = as_rows(dy, multiple)
    x, x_stride = as_rows(x, multiple)
    dtotal, dtotal_stride = (None, 0) if dtotal is None else as_rows(dtotal, multiple)
    residual, residual_stride = (None, 0) if residual is None else as_rows(residual, multiple)
    tensors = (dy, dtotal, x, residual, _dense(weight), dx, y)
    scalars = (dy_stride, dtotal_stride, x_stride, residual_stride, rows, width, eps, offset)

    tiles = ceil_div(rows, tile_rows)
    programs = (
        (1 if tiles <= _FEW_TILES else min(tiles, most_programs)) if launch else gpu_wide.row_groups(x, rows, width)
    )
    # A lone program's share is the whole gradient.
    partials = dweight if dweight is None or programs == 1 else x.new_empty((programs, width), dtype=torch.float32)
    if launch:
        launch((programs,), *tensors, partials, *scalars)
    else:
        gpu_wide.backward(programs, *tensors, partials, *scalars)
    if dweight is not None and partials is not None and programs > 1:
        sum_partials(partials, dweight)
