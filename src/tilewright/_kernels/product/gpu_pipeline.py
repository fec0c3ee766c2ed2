"""A persistent, warp-specialised 16-bit product for Hopper, in Gluon. Dense and grouped kernels are built on it.

One warp group keeps a ring of shared memory full through the copy engine. Each of the others multiplies a 64 × 256
slice of the tile, and skips a slice that has no rows. All data moves as 64 × 64 squares. A kernel gives `run` a `job`,
which is a tuple of its arguments, and three functions:

    LOCATE(job, tile, SLICES) -> (place, rows, steps)   where a tile is, and its height and depth
    LOAD(job, place, step, ring, stage)                 starts filling one stage, beginning with `expect`
    FINISH(job, place, SLICE, sums, ring, counts)       stores a slice's four squares, and returns `counts`
"""

# Gluon cannot compile the annotations that mypy would need for tuples that grow.
# mypy: disable-error-code="assignment"

from typing import Any, NamedTuple

from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma
from triton.tools.ragged_tma import create_ragged_descriptor, to_ragged_indices

from tilewright._kernels.hopper.gluon import Descriptor, as_box, reinterpret, synchronize, tma_load, tma_store

SIDE = gl.constexpr(64)
COLUMNS = gl.constexpr(256)
SQUARE_SUMS = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 1], [16, 64, 16]))

_SLICE_SUMS = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 1], [16, 256, 16]))
_MATRIX = gl.constexpr(gl.NVMMASharedLayout(128, 16, rank=2))
_BOX, _RAGGED_BOX = gl.NVMMASharedLayout(128, 16, rank=3), gl.NVMMASharedLayout(128, 16, rank=4)
_UNSWIZZLED = gl.constexpr(gl.SwizzledSharedLayout(1, 1, 1, [0]))


class Shape(NamedTuple):
    stages: int
    buffers: int  # squares that each slice may have on their way out
    slices: int = 2  # of 64 rows in a tile; `run` starts a warp group for each

    def constants(self) -> dict[str, int]:
        return {"SLICES": self.slices, "STAGES": self.stages, "BUFFERS": self.buffers, "num_warps": 4}


def is_dense_along_rows(matrices: Tensor) -> bool:
    return matrices.stride(-1) == 1


def squares(matrices: Tensor) -> Descriptor:
    """Describes one matrix or a batch to the copy engine, transposed if it is its columns that are dense."""
    matrices = matrices if is_dense_along_rows(matrices) else matrices.mT
    shape, strides = [1, *matrices.shape][-3:], [matrices.stride(0), *matrices.stride()][-3:]
    return Descriptor(matrices, shape, strides, [1, SIDE.value, SIDE.value], _BOX)


def ragged_squares(matrix: Tensor) -> Descriptor:
    """Describes a matrix so that the copy engine's bounds check can stop a square at any row."""
    plain = create_ragged_descriptor(matrix, [SIDE.value, SIDE.value])
    return Descriptor(matrix, plain.shape, plain.strides, plain.block_shape, _RAGGED_BOX)


@gluon.jit
def ragged(row: gl.tensor, end: gl.tensor, column: gl.tensor) -> gl.tuple:
    """The coordinates in `ragged_squares` of a square that stops at row `end`."""
    return to_ragged_indices(0, end, row) + (column,)


@gluon.jit
def oriented(item: gl.tensor, line: gl.tensor, k: gl.tensor, along: gl.tensor) -> gl.tuple:
    """The coordinates in `squares` of an operand that is dense along the depth, or else across it."""
    return item, gl.where(along, line, k), gl.where(along, k, line)


@gluon.jit
def right_at(ring: gl.tuple, item: gl.tensor, column: gl.tensor, k: gl.tensor) -> gl.tuple:
    return oriented(item, column, k, ring.right.shape[1] == COLUMNS)


@gluon.jit
def _square(buffers: gl.shared_memory_descriptor, index: gl.tensor) -> gl.shared_memory_descriptor:
    COUNT: gl.constexpr = buffers.shape[0] * buffers.shape[1] * buffers.shape[2] // (SIDE * SIDE)
    return reinterpret(buffers, buffers.dtype, [COUNT, SIDE, SIDE], _MATRIX).index(index)


class Ring(NamedTuple):
    left: Any  # a square for each stage and slice
    right: Any  # four squares for each stage
    full: Any
    empty: Any
    tiles: Any  # the tile that begins at each stage, where tiles are drawn from a counter
    outgoing: Any  # for each slice


@gluon.jit
def expect(ring: gl.tuple, stage: gl.tensor, SQUARES: gl.constexpr) -> None:
    mbarrier.expect(ring.full.index(stage), SQUARES * SIDE * SIDE * 2)


@gluon.jit
def left_square(ring: gl.tuple, stage: gl.tensor, SLICE: gl.constexpr) -> gl.shared_memory_descriptor:
    return ring.left.index(stage * len(ring.outgoing) + SLICE)


@gluon.jit
def right_square(ring: gl.tuple, stage: gl.tensor, SQUARE: gl.constexpr) -> gl.shared_memory_descriptor:
    return _square(ring.right, stage * 4 + SQUARE)


@gluon.jit
def load_left(
    source: tma.tensor_descriptor, at: gl.tuple, ring: gl.tuple, stage: gl.tensor, SLICE: gl.constexpr
) -> None:
    target = as_box(left_square(ring, stage, SLICE), source)
    tma_load(source, at, ring.full.index(stage), target)


@gluon.jit
def load_right(
    source: tma.tensor_descriptor, at: gl.tuple, ring: gl.tuple, stage: gl.tensor, SQUARE: gl.constexpr
) -> None:
    target = as_box(right_square(ring, stage, SQUARE), source)
    tma_load(source, at, ring.full.index(stage), target)


@gluon.jit
def await_stage(ring: gl.tuple, count: gl.tensor) -> gl.tensor:
    """Waits until the stage that follows `count` earlier ones is full, and returns its index."""
    stage = count % ring.full.shape[0]
    mbarrier.wait(ring.full.index(stage), count // ring.full.shape[0] & 1)
    return stage


@gluon.jit
def release_stage(ring: gl.tuple, count: gl.tensor, wanted: gl.tensor) -> None:
    synchronize()  # one thread arrives for the whole warp group
    mbarrier.arrive(ring.empty.index(count % ring.empty.shape[0]), pred=wanted)


@gluon.jit
def store_square(
    target: tma.tensor_descriptor,
    at: gl.tuple,
    value: gl.tensor,
    ring: gl.tuple,
    SLICE: gl.constexpr,
    stored: gl.tensor,
) -> gl.tensor:
    """Sends a square on its way, after `stored` earlier ones; returns the new count."""
    buffers = ring.outgoing[SLICE]
    index = stored % buffers.shape[0]
    value = value.to(buffers.dtype)
    tma.store_wait(buffers.shape[0] - 1)
    synchronize()
    buffers.index(index).store(value)
    hopper.fence_async_shared()
    synchronize()
    tma_store(target, at, as_box(buffers.index(index), target))
    return stored + 1


@gluon.jit
def _halves(sums: gl.tensor) -> gl.tuple:
    return gl.split(sums.reshape(SIDE, 2, sums.shape[1] // 2).permute(0, 2, 1))


@gluon.jit
def _as_squares(sums: gl.tensor) -> gl.tuple:
    halves = _halves(sums)
    quarters, result = _halves(halves[0]) + _halves(halves[1]), ()
    for i in gl.static_range(4):
        result += (gl.convert_layout(quarters[i], SQUARE_SUMS, assert_trivial=True),)
    return result


@gluon.jit
def _await_room(ring: gl.tuple, count: gl.tensor) -> gl.tensor:
    stage = count % ring.empty.shape[0]
    mbarrier.wait(ring.empty.index(stage), (count // ring.empty.shape[0] & 1) ^ 1)
    return stage


@gluon.jit
def _announce(ring: gl.tuple, count: gl.tensor, tile: gl.tensor) -> None:
    everywhere = gl.full([1], 0, gl.int32, gl.BlockedLayout([1], [32], [gl.num_warps()], [0])) + tile
    ring.tiles.index(_await_room(ring, count)).store(everywhere)
    synchronize()


@gluon.jit
def _fill(
    job: gl.tuple,
    place: gl.tuple,
    first: gl.tensor,
    end: gl.tensor,
    ring: gl.tuple,
    count: gl.tensor,
    LOAD: gl.constexpr,
) -> gl.tensor:
    for step in range(first, end):
        LOAD(job, place, step, ring, _await_room(ring, count))
        count += 1
    return count


@gluon.jit
def _produce(
    job: gl.tuple,
    ring: gl.tuple,
    tiles: gl.tensor,
    counter: gl.tensor,
    LOCATE: gl.constexpr,
    LOAD: gl.constexpr,
    EXTRA_STEPS: gl.constexpr,
) -> None:
    count, tile = 0, gl.program_id(0)
    while tile < tiles:
        place, _rows, steps = LOCATE(job, tile, len(ring.outgoing))
        steps += EXTRA_STEPS
        if counter is None:
            count = _fill(job, place, 0, steps, ring, count, LOAD)
            tile += gl.num_programs(0)
        else:
            # The next tile is drawn a little early, so that the answer is back when this one ends.
            early = gl.maximum(steps - 2, 0)
            count = _fill(job, place, 0, early, ring, count, LOAD)
            thread = gl.arange(0, 32 * gl.num_warps(), gl.BlockedLayout([1], [32], [gl.num_warps()], [0]))
            answers = gl.atomic_add(counter + thread, gl.full_like(thread, 1), thread == 0, sem="relaxed")
            count = _fill(job, place, early, steps, ring, count, LOAD)
            drawn = gl.max(gl.where(thread == 0, answers, 0), 0)
            gl.store(counter, 0, drawn == tiles - 1)  # each tile draws once, and the last leaves it fit for reuse
            tile = gl.num_programs(0) + drawn
            _announce(ring, count, tile)
    if counter is not None:
        mbarrier.arrive(ring.full.index(count % ring.full.shape[0]))  # for the last announcement, which has no loads


@gluon.jit
def _announced(ring: gl.tuple, count: gl.tensor) -> gl.tensor:
    return gl.max(ring.tiles.index(await_stage(ring, count)).load(gl.BlockedLayout([1], [32], [4], [0])), 0)


@gluon.jit
def _consume(
    job: gl.tuple,
    ring: gl.tuple,
    tiles: gl.tensor,
    first_sum: gl.tensor,
    SLICE: gl.constexpr,
    LOCATE: gl.constexpr,
    FINISH: gl.constexpr,
    EXTRA_STEPS: gl.constexpr,
    DRAWN: gl.constexpr,
    LEFT_ALONG: gl.constexpr,
    GATHERS: gl.constexpr,
) -> None:
    count, stored, tile = 0, 0, gl.program_id(0)
    while tile < tiles:
        place, rows, steps = LOCATE(job, tile, len(ring.outgoing))
        if rows > SLICE * SIDE:
            sums = hopper.warpgroup_mma_init(gl.full([SIDE, COLUMNS], 0.0, gl.float32, _SLICE_SUMS) + first_sum)
            for step in range(steps):
                stage = await_stage(ring, count)
                if GATHERS:  # threads wrote the left operand, and the matrix units read by another path
                    hopper.fence_async_shared()
                left, right = left_square(ring, stage, SLICE), ring.right.index(stage)
                if not LEFT_ALONG:
                    left = left.permute((1, 0))
                if right.shape[0] == COLUMNS:
                    right = right.permute((1, 0))
                sums = hopper.warpgroup_mma(left, right, sums, is_async=True)
                sums = hopper.warpgroup_mma_init(hopper.warpgroup_mma_wait(1, deps=(sums,)))
                release_stage(ring, count + ring.empty.shape[0] - 1, step > 0)
                count += 1
            total = hopper.warpgroup_mma_wait(0, deps=(sums,))
            release_stage(ring, count + ring.empty.shape[0] - 1, steps > 0)
            count, stored = FINISH(job, place, SLICE, _as_squares(total), ring, (count, stored))
        else:
            for _step in range(steps + EXTRA_STEPS):
                await_stage(ring, count)
                release_stage(ring, count, True)
                count += 1
        if DRAWN:
            tile = _announced(ring, count)
        else:
            tile += gl.num_programs(0)
    tma.store_wait(0)


@gluon.jit
def make_ring(
    DTYPE: gl.constexpr, SLICES: gl.constexpr, STAGES: gl.constexpr, BUFFERS: gl.constexpr, RIGHT_ALONG: gl.constexpr
) -> gl.tuple:
    left = gl.allocate_shared_memory(DTYPE, [STAGES * SLICES, SIDE, SIDE], _MATRIX)
    right = gl.allocate_shared_memory(
        DTYPE, [STAGES, COLUMNS, SIDE] if RIGHT_ALONG else [STAGES, SIDE, COLUMNS], _MATRIX
    )
    outgoing = ()
    for _ in gl.static_range(SLICES):
        outgoing += (gl.allocate_shared_memory(DTYPE, [BUFFERS, SIDE, SIDE], _MATRIX),)
    full = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    empty = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    for stage in gl.static_range(STAGES):
        mbarrier.init(full.index(stage), 1)
        mbarrier.init(empty.index(stage), SLICES)
    hopper.fence_async_shared()
    return Ring(left, right, full, empty, gl.allocate_shared_memory(gl.int32, [STAGES, 1], _UNSWIZZLED), outgoing)


@gluon.jit
def run(
    job: gl.tuple,
    ring: gl.tuple,
    tiles: gl.tensor,
    counter: gl.tensor,
    first_sum: gl.tensor,
    LOCATE: gl.constexpr,
    LOAD: gl.constexpr,
    FINISH: gl.constexpr,
    LEFT_ALONG: gl.constexpr = True,
    GATHERS: gl.constexpr = False,
    EXTRA_STEPS: gl.constexpr = 0,
) -> None:
    """With a `counter`, which holds 0, programs take tiles in order as they come free; every tile then needs a step.

    LOAD fills EXTRA_STEPS more stages after each tile, which FINISH awaits and releases.
    """
    gl.static_assert(len(ring.outgoing) == 2)
    DRAWN: gl.constexpr = counter is not None
    gl.warp_specialize(
        [
            (_consume, (job, ring, tiles, first_sum, 0, LOCATE, FINISH, EXTRA_STEPS, DRAWN, LEFT_ALONG, GATHERS)),
            (_consume, (job, ring, tiles, first_sum, 1, LOCATE, FINISH, EXTRA_STEPS, DRAWN, LEFT_ALONG, GATHERS)),
            (_produce, (job, ring, tiles, counter, LOCATE, LOAD, EXTRA_STEPS)),
        ],
        [4, 4 if GATHERS else 1],
        [208, 88] if GATHERS else [224, 56],
    )
