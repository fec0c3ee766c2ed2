"""LayerNorm in Triton, for rows that fit in registers. Wider ones are in gpu_wide.py.

Each row of x is `groups` runs of `width` columns that are normalised apart. `unit` numbers the runs of all the rows.
"""

import functools

import triton
import triton.language as tl
from torch import Tensor

from tilewright._kernels.gpu.math import aligned
from tilewright._kernels.gpu.row_planning import RowPlan, TileLimits, Tuning, plan_backward, plan_forward
from tilewright._kernels.norms import gpu_wide
from tilewright._kernels.norms.gpu_shared import (
    BackwardInputs,
    ForwardTensors,
    activated,
    before_activation,
    load_parameter,
    new_partials,
    sum_parameters,
)
from tilewright._runtime.layout import alignment, as_rows, ceil_div, dense
from tilewright._runtime.targets import Target, target_of

_LIMITS = TileLimits(
    most_padding=1.15,
    smallest_block=64,
    most_chunks=8,
    most_rows=128,  # each row costs registers for its address and its statistics
    fewest_per_thread=4,
)
_FORWARD = {
    "sm90": [Tuning(widest=16384, tile=1024, per_thread=32)],
    "default": [Tuning(widest=8192, tile=2048, per_thread=16)],
}
_BACKWARD = {
    "sm90": [Tuning(widest=8192, tile=2048, per_thread=16, resident_threads=512, stages=3)],
    "default": [Tuning(widest=4096, tile=2048, per_thread=8, resident_threads=1024)],
}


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
    """A program takes one group of one part of the rows, and keeps its partial parameter gradients in registers."""
    width, x_stride, dy_stride = aligned(width, ALIGN), aligned(x_stride, ALIGN), aligned(dy_stride, ALIGN)
    part, group = tl.program_id(0) // groups, (tl.program_id(0) % groups).to(tl.int64)
    lanes, first = tl.arange(0, BLOCK)[None, :], group * width
    scales = ()
    dweights = ()
    for chunk in tl.static_range(CHUNKS):
        column = chunk * BLOCK + lanes
        scales = scales + (load_parameter(weight, first + column, column < width, 1.0),)
        dweights = dweights + (tl.zeros((ROWS, BLOCK), tl.float32),)
    dbiases = dweights

    for tile in tl.range(part, tl.cdiv(rows, ROWS), tl.num_programs(0) // groups, num_stages=STAGES):
        row = (tl.cast(tile, tl.int64) * ROWS + tl.arange(0, ROWS))[:, None]
        unit = row * groups + group
        mean, rstd = tl.load(means + unit, row < rows, 0.0), tl.load(rstds + unit, row < rows, 0.0)
        values = ()
        centred_sum = tl.zeros((ROWS, BLOCK), tl.float32)
        for chunk in tl.static_range(CHUNKS):
            column = chunk * BLOCK + lanes
            value = tl.load(x + row * x_stride + first + column, (row < rows) & (column < width), 0.0)
            values = values + (value.to(tl.float32) - mean,)
            centred_sum += tl.where(column < width, values[chunk], 0.0)
        # What rounding took from the saved mean. Only float32 data is fine enough to show it.
        mean_error = tl.sum(centred_sum, 1)[:, None] / width if x.dtype.element_ty == tl.float32 else 0.0
        normed_chunks = ()
        scaled_grads = ()
        new_dweights = ()
        new_dbiases = ()
        grad_sum = tl.zeros((ROWS, BLOCK), tl.float32)
        projection = tl.zeros((ROWS, BLOCK), tl.float32)
        for chunk in tl.static_range(CHUNKS):
            column = chunk * BLOCK + lanes
            inside = (row < rows) & (column < width)
            normed = (values[chunk] - mean_error) * rstd
            grad = tl.load(dy + row * dy_stride + first + column, inside, 0.0).to(tl.float32)
            shift = load_parameter(bias, first + column, column < width, 0.0)
            grad = before_activation(grad, normed, scales[chunk], shift, SILU)
            normed_chunks, scaled_grads = normed_chunks + (normed,), scaled_grads + (grad * scales[chunk],)
            new_dweights = new_dweights + (dweights[chunk] + grad * normed,)
            new_dbiases = new_dbiases + (dbiases[chunk] + grad,)
            grad_sum += scaled_grads[chunk]
            projection += scaled_grads[chunk] * normed
        dweights, dbiases = new_dweights, new_dbiases
        grad_mean, mean_projection = tl.sum(grad_sum, 1)[:, None] / width, tl.sum(projection, 1)[:, None] / width
        for chunk in tl.static_range(CHUNKS):
            column = chunk * BLOCK + lanes
            result = (scaled_grads[chunk] - grad_mean - normed_chunks[chunk] * mean_projection) * rstd
            tl.store(dx + unit * width + column, result, (row < rows) & (column < width))

    if partials is not None:
        channels = groups.to(tl.int64) * width
        for chunk in tl.static_range(CHUNKS):
            columns = chunk * BLOCK + tl.arange(0, BLOCK)
            target = partials + part * 2 * channels + first + columns
            tl.store(target, tl.sum(dbiases[chunk], 0), columns < width)
            tl.store(target + channels, tl.sum(dweights[chunk], 0), columns < width)


@functools.cache
def _plan_forward(target: Target, width: int, silu: bool) -> RowPlan | None:
    return plan_forward(tw_layer_norm_forward, _LIMITS, _FORWARD, target, width, SILU=silu)


@functools.cache
def _plan_backward(target: Target, width: int, silu: bool, element_bytes: int) -> RowPlan | None:
    return plan_backward(tw_layer_norm_backward, _LIMITS, _BACKWARD, target, width, element_bytes, SILU=silu)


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
    plan = _plan_forward(target_of(x), width, silu)
    x, x_stride = as_rows(x, plan.alignment if plan else alignment(width))
    tensors = ForwardTensors(x, dense(weight), dense(bias), y, mean, rstd)
    if plan:
        plan.launch((ceil_div(rows, plan.tile_rows) * groups,), *tensors, x_stride, rows, groups, width, eps)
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
    plan = _plan_backward(target_of(x), width, silu, dy.itemsize + x.itemsize)
    multiple = plan.alignment if plan else alignment(width)
    (dy, dy_stride), (x, x_stride) = as_rows(dy, multiple), as_rows(x, multiple)
    inputs = BackwardInputs(dy, x, mean, rstd, dense(weight), dense(bias))
    wanted = dweight is not None or dbias is not None
    if plan:
        parts = max(1, min(ceil_div(rows, plan.tile_rows), plan.most_programs // groups))
        partials = new_partials(x, parts, channels) if wanted else None
        plan.launch((parts * groups,), *inputs, dx, partials, dy_stride, x_stride, rows, groups, width)
    else:
        grid = gpu_wide.backward_grid(x, rows, groups, width)
        partials = new_partials(x, grid.parts, channels) if wanted else None
        gpu_wide.backward(grid, inputs, dx, partials, dy_stride, x_stride, rows, groups, width, silu)
    sum_parameters(partials, dweight, dbias, plan.most_programs // groups if plan else 0)
