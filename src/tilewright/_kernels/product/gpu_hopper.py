"""The dense 16-bit product on Hopper."""

from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import tma

from tilewright._kernels.gpu.launch import launcher
from tilewright._kernels.product import gpu_pipeline as pipeline
from tilewright._kernels.product.gpu_pipeline import COLUMNS, SIDE, Shape, is_dense_along_rows, oriented, squares
from tilewright._kernels.product.gpu_tiles import locate
from tilewright._kernels.product.plans import MatmulTile
from tilewright._runtime.targets import target_of

SHAPE = Shape(stages=4, buffers=2)
TILE = MatmulTile(
    rows=SHAPE.slices * SIDE.value, columns=COLUMNS.value, depth=SIDE.value, threads=384, stages=SHAPE.stages
)


@gluon.jit
def _locate(job: gl.tuple, tile: gl.tensor, SLICES: gl.constexpr) -> gl.tuple:
    rows, columns, depth = job[0]
    item, row, column = locate(tile, rows, columns, SLICES * SIDE, COLUMNS)
    place = item.to(gl.int32), row.to(gl.int32), column.to(gl.int32)
    return place, rows - place[1], gl.cdiv(depth, SIDE)


@gluon.jit
def _load(job: gl.tuple, place: gl.tuple, step: gl.tensor, ring: gl.tuple, stage: gl.tensor) -> None:
    _, a, b, _, a_along = job
    item, row, column = place
    pipeline.expect(ring, stage, len(ring.outgoing) + 4)
    for i in gl.static_range(len(ring.outgoing)):
        pipeline.load_left(a, oriented(item, row + i * SIDE, step * SIDE, a_along), ring, stage, i)
    for i in gl.static_range(4):
        pipeline.load_right(b, pipeline.right_at(ring, item, column + i * SIDE, step * SIDE), ring, stage, i)


@gluon.jit
def store_slice(
    job: gl.tuple, place: gl.tuple, SLICE: gl.constexpr, sums: gl.tuple, ring: gl.tuple, counts: gl.tuple
) -> gl.tuple:
    item, row, column = place[0], place[1], place[2]
    count, stored = counts
    for i in gl.static_range(4):
        stored = pipeline.store_square(
            job[3], (item, row + SLICE * SIDE, column + i * SIDE), sums[i], ring, SLICE, stored
        )
    return count, stored


@gluon.jit(do_not_specialize=["tiles", "rows", "columns", "depth"])
def _product(
    a: tma.tensor_descriptor,
    b: tma.tensor_descriptor,
    out: tma.tensor_descriptor,
    device_marker: gl.tensor,
    tiles: gl.tensor,
    rows: gl.tensor,
    columns: gl.tensor,
    depth: gl.tensor,
    A_ALONG: gl.constexpr,
    B_ALONG: gl.constexpr,
    SLICES: gl.constexpr,
    STAGES: gl.constexpr,
    BUFFERS: gl.constexpr,
) -> None:
    ring = pipeline.make_ring(a.dtype, SLICES, STAGES, BUFFERS, B_ALONG)
    job = (rows, columns, depth), a, b, out, gl.to_tensor(A_ALONG)
    pipeline.run(job, ring, tiles, None, 0.0, _locate, _load, store_slice, A_ALONG)


def multiply(a: Tensor, b: Tensor, out: Tensor) -> None:
    batch, rows, columns = (1, *out.shape)[-3:]
    tiles = batch * TILE.covering(rows, columns)
    launch = launcher(_product, A_ALONG=is_dense_along_rows(a), B_ALONG=not is_dense_along_rows(b), **SHAPE.constants())
    grid = (min(tiles, target_of(out).cores),)
    launch(grid, squares(a), squares(b), squares(out), out, tiles, rows, columns, a.shape[-1])
