"""LayerNorm in Triton, for rows that fit in registers. Wider ones are in gpu_wide.py.

Each row of x is `groups` runs of `width` columns that are normalised apart. A run is held as CHUNKS blocks, and the
tiles depend on the width alone, which keeps a row's bits apart from the batch around it.
"""

import functools
from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from tilewright._C import Launcher
from tilewright._kernels.gpu.launch import launcher
from tilewright._kernels.gpu.math import aligned
from tilewright._kernels.norms import gpu_wide
from tilewright._kernels.norms.gpu_shared import (
    activated,
    before_activation,
    covering_block,
    dense,
    load_parameter,
    new_partials,
    sum_parameters,
)
from tilewright._runtime.layout import alignment, as_rows, ceil_div, next_power_of_2
from tilewright._runtime.targets import Target, target_of


class _Tuning(NamedTuple):
    widest: int  # the widest run kept in registers
    tile: int  # narrow runs are stacked up to about this many elements a program
    per_thread: int
    resident: int = 0  # backward: threads kept busy on each core
    stages: int = 1  # backward: tiles loaded ahead, through shared memory


_FORWARD = {"sm90": _Tuning(16384, 1024, 32), "default": _Tuning(8192, 2048, 16)}
_BACKWARD = {"sm90": _Tuning(8192, 2048, 16, 512, 3), "default": _Tuning(4096, 2048, 8, 1024)}


@triton.jit(do_not_specialize=["x_stride", "rows", "groups", "width"])
def tw_layer_norm_forward(
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    y: tl.tensor,
    means: tl.tensor,
    rstds: tl.tensor,
    x_stride: tl.tensor,
    rows: tl.tensor,
    groups: tl.tensor,
    width: tl.tensor,
    eps: tl.tensor,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    CHUNKS: tl.constexpr,
    ALIGN: tl.constexpr,
    SILU: tl.constexpr,
) -> None:
    width, x_stride = aligned(width, ALIGN), aligned(x_stride, ALIGN)
    group = (tl.program_id(0) % groups).to(tl.int64)
    row = ((tl.program_id(0) // groups).to(tl.int64) * ROWS + tl.arange(0, ROWS))[:, None]
    source, unit = x + row * x_stride + group * width, row * groups + group
    # Measured from the run's first value, a large mean loses no digits in the sum.
    pivot = tl.load(source, row < rows, 0.0).to(tl.float32)
    offsets = ()
    total = tl.zeros((ROWS, BLOCK), tl.float32)
    for chunk in tl.static_range(CHUNKS):
        column = (chunk * BLOCK + tl.arange(0, BLOCK))[None, :]
        value = tl.load(source + column, (row < rows) & (column < width), 0.0).to(tl.float32)
        offsets = offsets + (tl.where(column < width, value - pivot, 0.0),)
        total += offsets[chunk]
    shift = tl.sum(total, 1)[:, None] / width
    squares = tl.zeros((ROWS, BLOCK), tl.float32)
    for chunk in tl.static_range(CHUNKS):
        centred = tl.where((chunk * BLOCK + tl.arange(0, BLOCK) < width)[None, :], offsets[chunk] - shift, 0.0)
        squares += centred * centred
    rstd = tl.rsqrt(tl.sum(squares, 1)[:, None] / width + eps)
    for chunk in tl.static_range(CHUNKS):
        column = (chunk * BLOCK + tl.arange(0, BLOCK))[None, :]
        z = (offsets[chunk] - shift) * rstd * load_parameter(weight, group * width + column, column < width, 1.0)
        z += load_parameter(bias, group * width + column, column < width, 0.0)
        tl.store(y + unit * width + column, activated(z, SILU), (row < rows) & (column < width))
    tl.store(means + unit, pivot + shift, row < rows)
    tl.store(rstds + unit, rstd, row < rows)


@triton.jit(do_not_specialize=["dy_stride", "x_stride", "rows", "groups", "width"])
def tw_layer_norm_backward(
    dy: tl.tensor,
    x: tl.tensor,
    means: tl.tensor,
    rstds: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    dx: tl.tensor,
    partials: tl.tensor,
    dy_stride: tl.tensor,
    x_stride: tl.tensor,
    rows: tl.tensor,
    groups: tl.tensor,
    width: tl.tensor,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    CHUNKS: tl.constexpr,
    ALIGN: tl.constexpr,
    SILU: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    """Each program walks down one group's columns, and keeps its share of the parameters' gradients in registers."""
    width, x_stride, dy_stride = aligned(width, ALIGN), aligned(x_stride, ALIGN), aligned(dy_stride, ALIGN)
    walker, group = tl.program_id(0) // groups, (tl.program_id(0) % groups).to(tl.int64)
    lanes, first = tl.arange(0, BLOCK)[None, :], group * width
    scales = ()
    dweights = ()
    for chunk in tl.static_range(CHUNKS):
        column = chunk * BLOCK + lanes
        scales = scales + (load_parameter(weight, first + column, column < width, 1.0),)
        dweights = dweights + (tl.zeros((ROWS, BLOCK), tl.float32),)
    dbiases = dweights

    for tile in tl.range(walker, tl.cdiv(rows, ROWS), tl.num_programs(0) // groups, num_stages=STAGES):
        row = (tl.cast(tile, tl.int64) * ROWS + tl.arange(0, ROWS))[:, None]
        unit = row * groups + group
        mean, rstd = tl.load(means + unit, row < rows, 0.0), tl.load(rstds + unit, row < rows, 0.0)
        values = ()
        drift = tl.zeros((ROWS, BLOCK), tl.float32)
        for chunk in tl.static_range(CHUNKS):
            column = chunk * BLOCK + lanes
            value = tl.load(x + row * x_stride + first + column, (row < rows) & (column < width), 0.0)
            values = values + (value.to(tl.float32) - mean,)
            drift += tl.where(column < width, values[chunk], 0.0)
        # What rounding took from the saved mean. Only float32 data is fine enough to show it.
        excess = tl.sum(drift, 1)[:, None] / width if x.dtype.element_ty == tl.float32 else 0.0
        normeds = ()
        scaleds = ()
        new_dweights = ()
        new_dbiases = ()
        level = tl.zeros((ROWS, BLOCK), tl.float32)
        slope = tl.zeros((ROWS, BLOCK), tl.float32)
        for chunk in tl.static_range(CHUNKS):
            column = chunk * BLOCK + lanes
            inside = (row < rows) & (column < width)
            normed = (values[chunk] - excess) * rstd
            grad = tl.load(dy + row * dy_stride + first + column, inside, 0.0).to(tl.float32)
            shift = load_parameter(bias, first + column, column < width, 0.0)
            grad = before_activation(grad, normed, scales[chunk], shift, SILU)
            normeds, scaleds = normeds + (normed,), scaleds + (grad * scales[chunk],)
            new_dweights = new_dweights + (dweights[chunk] + grad * normed,)
            new_dbiases = new_dbiases + (dbiases[chunk] + grad,)
            level += scaleds[chunk]
            slope += scaleds[chunk] * normed
        dweights, dbiases = new_dweights, new_dbiases
        row_level, row_slope = tl.sum(level, 1)[:, None] / width, tl.sum(slope, 1)[:, None] / width
        for chunk in tl.static_range(CHUNKS):
            column = chunk * BLOCK + lanes
            result = (scaleds[chunk] - row_level - normeds[chunk] * row_slope) * rstd
            tl.store(dx + unit * width + column, result, (row < rows) & (column < width))

    if partials is not None:
        channels = groups.to(tl.int64) * width
        for chunk in tl.static_range(CHUNKS):
            columns = chunk * BLOCK + tl.arange(0, BLOCK)
            target = partials + walker * 2 * channels + first + columns
            tl.store(target, tl.sum(dbiases[chunk], 0), columns < width)
            tl.store(target + channels, tl.sum(dweights[chunk], 0), columns < width)


def _tiles(target: Target, tuning: _Tuning, width: int, silu: bool) -> dict[str, int]:
    block = covering_block(width, max(64, next_power_of_2(width) // 8), tuning.widest)
    chunks = ceil_div(width, block)
    rows = next_power_of_2(max(1, tuning.tile // (block * chunks)))
    rows = min(rows, 128)  # each row costs registers for its address and its statistics
    threads = min(next_power_of_2(ceil_div(rows * block * chunks, tuning.per_thread)), rows * block // 4)
    shape = {"ROWS": rows, "BLOCK": block, "CHUNKS": chunks, "ALIGN": alignment(width)}
    return shape | {"SILU": silu, "num_warps": target.warps(threads)}


@functools.cache
def _plan_forward(target: Target, width: int, silu: bool) -> tuple[Launcher | None, int]:
    """The launcher (None for a wide run), and the rows that a program takes."""
    tuning = target.pick(_FORWARD)
    if width > tuning.widest:
        return None, 1
    tiles = _tiles(target, tuning, width, silu)
    return launcher(tw_layer_norm_forward, **tiles), tiles["ROWS"]


@functools.cache
def _plan_backward(target: Target, width: int, silu: bool, element_bytes: int) -> tuple[Launcher | None, int, int]:
    """The launcher (None for a wide run), the rows of a tile, and the most programs worth starting."""
    tuning = target.pick(_BACKWARD)
    if width > tuning.widest:
        return None, 1, 0
    tiles = _tiles(target, tuning, width, silu)
    per_core = max(1, tuning.resident // (tiles["num_warps"] * target.wave_size))
    room = (target.shared_memory - 16384) // per_core
    stages = min(tuning.stages, 1 + room // (tiles["ROWS"] * tiles["BLOCK"] * tiles["CHUNKS"] * element_bytes))
    return launcher(tw_layer_norm_backward, **tiles, STAGES=stages), tiles["ROWS"], per_core * target.cores


def layer_norm_forward(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    y: Tensor,
    mean: Tensor,
    rstd: Tensor,
    groups: int,
    eps: float,
    silu: bool,
) -> None:
    channels = x.shape[-1]
    rows, width = x.numel() // channels, channels // groups
    launch, tile_rows = _plan_forward(target_of(x), width, silu)
    x, x_stride = as_rows(x, alignment(width))
    tensors = (x, dense(weight), dense(bias), y, mean, rstd)
    if launch:
        launch((ceil_div(rows, tile_rows) * groups,), *tensors, x_stride, rows, groups, width, eps)
    else:
        gpu_wide.forward(tensors, x_stride, rows, groups, width, eps, silu)


def layer_norm_backward(
    dy: Tensor,
    x: Tensor,
    mean: Tensor,
    rstd: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    dx: Tensor,
    dweight: Tensor | None,
    dbias: Tensor | None,
    groups: int,
    silu: bool,
) -> None:
    channels = x.shape[-1]
    rows, width = x.numel() // channels, channels // groups
    launch, tile_rows, most_programs = _plan_backward(target_of(x), width, silu, dy.itemsize + x.itemsize)
    (dy, dy_stride), (x, x_stride) = as_rows(dy, alignment(width)), as_rows(x, alignment(width))
    most_walkers = most_programs // groups if launch else gpu_wide.most_walkers(x, groups, width)
    walkers = max(1, min(ceil_div(rows, tile_rows), most_walkers))
    partials = None if dweight is None and dbias is None else new_partials(x, walkers, channels)
    sources = (dy, x, mean, rstd, dense(weight), dense(bias))
    if launch:
        launch((walkers * groups,), *sources, dx, partials, dy_stride, x_stride, rows, groups, width)
    else:
        gpu_wide.backward(sources, dx, partials, (dy_stride, x_stride), rows, groups, width, walkers, silu)
    sum_parameters(partials, dweight, dbias)
