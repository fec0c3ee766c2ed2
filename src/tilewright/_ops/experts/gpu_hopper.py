"""Grouped 16-bit products for Hopper, on the pipeline of matmul/gpu_pipeline.py.

Tiles of rows are drawn from a counter. Those that read the same weights then start together however uneven the groups
are, and the weights cross from memory to the L2 cache once.
"""

# Gluon cannot compile the annotations that mypy would need for tuples that grow.
# mypy: disable-error-code="assignment"

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy, tma

from tilewright._kernels.gpu.activations import swiglu, swiglu_backward
from tilewright._kernels.gpu.math import aligned
from tilewright._kernels.hopper.gluon import async_load, synchronize
from tilewright._kernels.product import gpu_pipeline as pipeline
from tilewright._kernels.product.gpu_hopper import store_slice
from tilewright._kernels.product.gpu_pipeline import COLUMNS, SIDE, ragged, right_at, store_square
from tilewright._kernels.product.gpu_tiles import locate
from tilewright._ops.experts.gpu_routing import COUNTER, count_tiles, first_sum, group_bounds, locate_in_group

_GATHERED = gl.constexpr(gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0]))
_SIZES = ["experts", "rows", "columns", "depth", "tiles", "x_stride"]


@gluon.jit
def _locate_rows(job: gl.tuple, tile: gl.tensor, SLICES: gl.constexpr, WIDTH: gl.constexpr) -> gl.tuple:
    """A job starts with its sizes and its left operand: a descriptor, or (pointer, stride, tokens) to gather from."""
    schedule, experts, columns, depth = job[0]
    expert, row, end, column = locate_in_group(tile, schedule, experts, columns, SLICES * SIDE, WIDTH)
    row = row.to(gl.int32)
    tokens = ()
    if len(job[1]) == 3:
        for i in gl.static_range(SLICES):
            at = row + i * SIDE + gl.arange(0, SIDE, gl.SliceLayout(1, _GATHERED))
            tokens += (gl.load(job[1][2] + at, at < end, -1),)
    return (expert.to(gl.int32), row, end, column.to(gl.int32), tokens), end - row, gl.cdiv(depth, SIDE)


@gluon.jit
def _load_rows(
    source: gl.tuple, place: gl.tuple, k: gl.tensor, depth: gl.tensor, ring: gl.tuple, stage: gl.tensor
) -> None:
    """Loads a stage's left operand, and expects four squares of the right one."""
    _expert, row, end, _column, tokens = place
    if len(source) == 3:
        # Hopper's copy engine cannot gather, so the threads do.
        along = (aligned(k, SIDE) + gl.arange(0, SIDE, gl.SliceLayout(0, _GATHERED)))[None, :]
        for i in gl.static_range(len(tokens)):
            token = tokens[i][:, None]
            pointers = source[0] + token.to(gl.int64) * aligned(source[1], 8) + along
            inside = (token >= 0) & (along < aligned(depth, 8))
            async_load(pipeline.left_square(ring, stage, i), pointers, inside)
        async_copy.mbarrier_arrive(ring.full.index(stage))
        synchronize()
        pipeline.expect(ring, stage, 4)
    else:
        pipeline.expect(ring, stage, len(ring.outgoing) + 4)
        for i in gl.static_range(len(ring.outgoing)):
            pipeline.load_left(source[0], ragged(row + i * SIDE, end, k), ring, stage, i)


@gluon.jit
def _load_term(
    job: gl.tuple,
    source: gl.tuple,
    weights: tma.tensor_descriptor,
    place: gl.tuple,
    step: gl.tensor,
    ring: gl.tuple,
    stage: gl.tensor,
) -> None:
    _load_rows(source, place, step * SIDE, job[0][3], ring, stage)
    for i in gl.static_range(4):
        pipeline.load_right(weights, right_at(ring, place[0], place[3] + i * SIDE, step * SIDE), ring, stage, i)


@gluon.jit
def _square_at(place: gl.tuple, SLICE: gl.constexpr, square: gl.tensor) -> gl.tuple:
    return ragged(place[1] + SLICE * SIDE, place[2], place[3] + square * SIDE)


@gluon.jit
def _source(x: tma.tensor_descriptor, tokens: gl.tensor, x_stride: gl.tensor) -> gl.tuple:
    if tokens is None:
        return (x,)
    else:
        return x, x_stride, tokens


@gluon.jit
def _product_locate(job: gl.tuple, tile: gl.tensor, SLICES: gl.constexpr) -> gl.tuple:
    place, rows, steps = _locate_rows(job, tile, SLICES, COLUMNS)
    return place, rows, steps * len(job[1])


@gluon.jit
def _product_load(job: gl.tuple, place: gl.tuple, step: gl.tensor, ring: gl.tuple, stage: gl.tensor) -> None:
    sizes, inputs, weights, _out = job
    steps = gl.cdiv(sizes[3], SIDE)
    for term in gl.static_range(len(inputs)):
        if (step >= steps) == (term == 1):
            _load_term(job, (inputs[term],), weights[term], place, step - term * steps, ring, stage)


@gluon.jit
def _product_finish(
    job: gl.tuple, place: gl.tuple, SLICE: gl.constexpr, sums: gl.tuple, ring: gl.tuple, counts: gl.tuple
) -> gl.tuple:
    count, stored = counts
    for i in gl.static_range(4):
        stored = store_square(job[3], _square_at(place, SLICE, i), sums[i], ring, SLICE, stored)
    return count, stored


@gluon.jit(do_not_specialize=_SIZES)
def product(
    schedule: gl.tensor,
    x: tma.tensor_descriptor,
    weights: tma.tensor_descriptor,
    second_x: tma.tensor_descriptor,
    second_weights: tma.tensor_descriptor,
    out: tma.tensor_descriptor,
    experts: gl.tensor,
    columns: gl.tensor,
    depth: gl.tensor,
    ALONG: gl.constexpr,
    SLICES: gl.constexpr,
    STAGES: gl.constexpr,
    BUFFERS: gl.constexpr,
) -> None:
    """The sum of one or two inputs times their weights."""
    ring = pipeline.make_ring(out.dtype, SLICES, STAGES, BUFFERS, ALONG)
    if second_x is None:
        job = (schedule, experts, columns, depth), (x,), (weights,), out
    else:
        job = (schedule, experts, columns, depth), (x, second_x), (weights, second_weights), out
    tiles = count_tiles(schedule, columns, COLUMNS)
    pipeline.run(
        job, ring, tiles, schedule + COUNTER, first_sum(schedule), _product_locate, _product_load, _product_finish
    )


@gluon.jit
def _gate_locate(job: gl.tuple, tile: gl.tensor, SLICES: gl.constexpr) -> gl.tuple:
    return _locate_rows(job, tile, SLICES, COLUMNS // 2)


@gluon.jit
def _gate_load(job: gl.tuple, place: gl.tuple, step: gl.tensor, ring: gl.tuple, stage: gl.tensor) -> None:
    sizes, source, weights, _outputs = job
    _load_rows(source, place, step * SIDE, sizes[3], ring, stage)
    for i in gl.static_range(4):  # gate, up, gate, up
        at = right_at(ring, place[0], place[3] + i // 2 * SIDE, step * SIDE)
        pipeline.load_right(weights[i % 2], at, ring, stage, i)


@gluon.jit
def _gate_finish(
    job: gl.tuple, place: gl.tuple, SLICE: gl.constexpr, sums: gl.tuple, ring: gl.tuple, counts: gl.tuple
) -> gl.tuple:
    count, stored = counts
    for i in gl.static_range(2):
        at = _square_at(place, SLICE, i)
        for kept in gl.static_range(len(job[3]) - 1):
            stored = store_square(job[3][1 + kept], at, sums[2 * i + kept], ring, SLICE, stored)
        stored = store_square(job[3][0], at, swiglu(sums[2 * i], sums[2 * i + 1]), ring, SLICE, stored)
    return count, stored


@gluon.jit(do_not_specialize=_SIZES)
def gate(
    schedule: gl.tensor,
    x: tma.tensor_descriptor,
    tokens: gl.tensor,
    x_stride: gl.tensor,
    w_gate: tma.tensor_descriptor,
    w_up: tma.tensor_descriptor,
    hidden: tma.tensor_descriptor,
    gates: tma.tensor_descriptor,
    ups: tma.tensor_descriptor,
    experts: gl.tensor,
    columns: gl.tensor,
    depth: gl.tensor,
    ALONG: gl.constexpr,
    SLICES: gl.constexpr,
    STAGES: gl.constexpr,
    BUFFERS: gl.constexpr,
) -> None:
    ring = pipeline.make_ring(hidden.dtype, SLICES, STAGES, BUFFERS, ALONG)
    outputs = (hidden,) if gates is None else (hidden, gates, ups)
    job = (schedule, experts, columns, depth), _source(x, tokens, x_stride), (w_gate, w_up), outputs
    tiles = count_tiles(schedule, columns, COLUMNS // 2)
    pipeline.run(
        job, ring, tiles, schedule + COUNTER, 0.0, _gate_locate, _gate_load, _gate_finish, GATHERS=tokens is not None
    )


@gluon.jit
def _backward_locate(job: gl.tuple, tile: gl.tensor, SLICES: gl.constexpr) -> gl.tuple:
    return _locate_rows(job, tile, SLICES, COLUMNS)


@gluon.jit
def _backward_load(job: gl.tuple, place: gl.tuple, step: gl.tensor, ring: gl.tuple, stage: gl.tensor) -> None:
    sizes, source, weights, saved, _outputs, _routing = job
    square = step - gl.cdiv(sizes[3], SIDE)
    if square < 0:
        _load_term(job, source, weights, place, step, ring, stage)
    else:  # four more stages bring the forward's gate and up
        pipeline.expect(ring, stage, 2 * len(ring.outgoing))
        for i in gl.static_range(len(ring.outgoing)):
            pipeline.load_left(saved[0], _square_at(place, i, square), ring, stage, i)
            pipeline.load_right(saved[1], _square_at(place, i, square), ring, stage, i)


@gluon.jit
def _backward_finish(
    job: gl.tuple, place: gl.tuple, SLICE: gl.constexpr, sums: gl.tuple, ring: gl.tuple, counts: gl.tuple
) -> gl.tuple:
    count, stored = counts
    outputs, routing = job[4], job[5]
    row = place[1] + SLICE * SIDE + gl.arange(0, SIDE, gl.SliceLayout(1, pipeline.SQUARE_SUMS))
    scale = gl.load(routing[0] + row, row < place[2], 0.0)[:, None] if len(routing) > 0 else 1.0
    for i in gl.static_range(4):
        stage = pipeline.await_stage(ring, count)
        gates = pipeline.left_square(ring, stage, SLICE).load(pipeline.SQUARE_SUMS).to(gl.float32)
        ups = pipeline.right_square(ring, stage, SLICE).load(pipeline.SQUARE_SUMS).to(gl.float32)
        dgate, dup, hidden = swiglu_backward(gates, ups, sums[i] * scale)
        if len(routing) > 0:
            partials = routing[1] + (place[3] // SIDE + i).to(gl.int64) * routing[2]
            gl.store(partials + row, gl.sum(sums[i] * hidden, 1), (row < place[2]) & (place[3] + i * SIDE < job[0][2]))
        at = _square_at(place, SLICE, i)
        stored = store_square(outputs[0], at, dgate, ring, SLICE, stored)
        pipeline.release_stage(ring, count, True)
        count += 1
        stored = store_square(outputs[1], at, dup, ring, SLICE, stored)
        stored = store_square(outputs[2], at, hidden * scale, ring, SLICE, stored)
    return count, stored


@gluon.jit(do_not_specialize=_SIZES)
def gate_backward(
    schedule: gl.tensor,
    dy: tma.tensor_descriptor,
    weights: tma.tensor_descriptor,
    gates: tma.tensor_descriptor,
    ups: tma.tensor_descriptor,
    dgate: tma.tensor_descriptor,
    dup: tma.tensor_descriptor,
    scaled_hidden: tma.tensor_descriptor,
    scales: gl.tensor,
    partial_dscales: gl.tensor,
    rows: gl.tensor,
    experts: gl.tensor,
    columns: gl.tensor,
    depth: gl.tensor,
    ALONG: gl.constexpr,
    SLICES: gl.constexpr,
    STAGES: gl.constexpr,
    BUFFERS: gl.constexpr,
) -> None:
    ring = pipeline.make_ring(dgate.dtype, SLICES, STAGES, BUFFERS, ALONG)
    routing = () if scales is None else (scales, partial_dscales, rows)
    job = (schedule, experts, columns, depth), (dy,), weights, (gates, ups), (dgate, dup, scaled_hidden), routing
    tiles = count_tiles(schedule, columns, COLUMNS)
    pipeline.run(
        job, ring, tiles, schedule + COUNTER, 0.0, _backward_locate, _backward_load, _backward_finish, EXTRA_STEPS=4
    )


@gluon.jit
def _gradient_locate(job: gl.tuple, tile: gl.tensor, SLICES: gl.constexpr) -> gl.tuple:
    schedule, rows, columns = job[0]
    expert, row, column = locate(tile, rows, columns, SLICES * SIDE, COLUMNS)
    start, end = group_bounds(schedule, expert)
    place = expert.to(gl.int32), row.to(gl.int32), column.to(gl.int32), start, end
    return place, rows - place[1], gl.cdiv(end - start, SIDE)


@gluon.jit
def _gradient_load(job: gl.tuple, place: gl.tuple, step: gl.tensor, ring: gl.tuple, stage: gl.tensor) -> None:
    _expert, row, column, start, end = place
    pipeline.expect(ring, stage, len(ring.outgoing) + 4)
    for i in gl.static_range(len(ring.outgoing)):
        pipeline.load_left(job[1], ragged(start + step * SIDE, end, row + i * SIDE), ring, stage, i)
    for i in gl.static_range(4):
        pipeline.load_right(job[2], ragged(start + step * SIDE, end, column + i * SIDE), ring, stage, i)


@gluon.jit(do_not_specialize=_SIZES)
def weight_gradient(
    schedule: gl.tensor,
    left: tma.tensor_descriptor,
    right: tma.tensor_descriptor,
    out: tma.tensor_descriptor,
    tiles: gl.tensor,
    rows: gl.tensor,
    columns: gl.tensor,
    SLICES: gl.constexpr,
    STAGES: gl.constexpr,
    BUFFERS: gl.constexpr,
) -> None:
    ring = pipeline.make_ring(out.dtype, SLICES, STAGES, BUFFERS, False)
    job = (schedule, rows, columns), left, right, out
    pipeline.run(job, ring, tiles, None, first_sum(schedule), _gradient_locate, _gradient_load, store_slice, False)
