"""A sum of 16-bit products in one accumulator on Hopper, with a residual."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import tma

from tilewright._kernels.gpu.launch import launcher
from tilewright._kernels.hopper.ring import CONSUMERS
from tilewright._kernels.product import gpu_pipeline as pipeline
from tilewright._kernels.product.gpu_hopper import STAGES, TILE
from tilewright._kernels.product.gpu_pipeline import (
    BLOCK_K,
    BLOCK_M,
    BLOCK_N,
    SUBTILE,
    SUBTILE_SUMS,
    SUBTILES_N,
    ConsumerState,
    SharedStorage,
    describe,
    is_row_major,
)
from tilewright._kernels.product.gpu_tiles import MOST_TERMS, locate
from tilewright._kernels.product.operands import Term
from tilewright._runtime.layout import ceil_div
from tilewright._runtime.targets import target_of


class _SumParams(NamedTuple):
    rows: gl.tensor
    columns: gl.tensor
    lefts: Any  # a descriptor for each term
    rights: Any
    steps: Any  # at which each term starts, and the last one ends
    residual: tma.tensor_descriptor  # or None
    out: tma.tensor_descriptor


class _SumTile(NamedTuple):
    matrix: gl.tensor  # 0
    row: gl.tensor
    column: gl.tensor
    rows_left: gl.tensor
    k_steps: gl.tensor


@gluon.jit
def _locate(params: _SumParams, tile_id: gl.tensor) -> _SumTile:
    matrix, row, column = locate(tile_id, params.rows, params.columns, BLOCK_M, BLOCK_N)
    row = row.to(gl.int32)
    return _SumTile(matrix.to(gl.int32), row, column.to(gl.int32), params.rows - row, params.steps[len(params.lefts)])


@gluon.jit
def _subtile_at(tile: _SumTile, CONSUMER: gl.constexpr, index: gl.tensor) -> gl.tuple:
    return tile.matrix, tile.row + CONSUMER * SUBTILE, tile.column + index * SUBTILE


@gluon.jit
def _load(params: _SumParams, tile: _SumTile, step: gl.tensor, smem: SharedStorage, stage: gl.tensor) -> None:
    for term in gl.static_range(len(params.lefts)):
        if (step >= params.steps[term]) & (step < params.steps[term + 1]):
            k = (step - params.steps[term]) * BLOCK_K
            pipeline.expect(smem, stage, CONSUMERS + SUBTILES_N)
            for i in gl.static_range(CONSUMERS):
                pipeline.load_left(params.lefts[term], (tile.matrix, tile.row + i * SUBTILE, k), smem, stage, i)
            for i in gl.static_range(SUBTILES_N):
                at = pipeline.right_at(smem, tile.matrix, tile.column + i * SUBTILE, k)
                pipeline.load_right(params.rights[term], at, smem, stage, i)
    if params.residual is not None:
        if step >= tile.k_steps:  # for the epilogue, a stage brings each consumer two subtiles of the residual
            first = 2 * (step - tile.k_steps)
            pipeline.expect(smem, stage, 2 * CONSUMERS)
            for i in gl.static_range(CONSUMERS):
                pipeline.load_left(params.residual, _subtile_at(tile, i, first), smem, stage, i)
                pipeline.load_right(params.residual, _subtile_at(tile, i, first + 1), smem, stage, i)


@gluon.jit
def _epilogue(
    params: _SumParams,
    tile: _SumTile,
    CONSUMER: gl.constexpr,
    sums: gl.tuple,
    smem: SharedStorage,
    state: ConsumerState,
) -> ConsumerState:
    turn, stores = state
    for i in gl.static_range(SUBTILES_N):
        total = sums[i]
        if params.residual is not None:
            total = total.to(params.out.dtype).to(gl.float32)
            if i % 2 == 0:
                stage = pipeline.await_stage(smem, turn)
                total += pipeline.left_subtile(smem, stage, CONSUMER).load(SUBTILE_SUMS).to(gl.float32)
            else:
                total += pipeline.right_subtile(smem, stage, CONSUMER).load(SUBTILE_SUMS).to(gl.float32)
        stores = pipeline.store_subtile(params.out, _subtile_at(tile, CONSUMER, i), total, smem, CONSUMER, stores)
        if params.residual is not None:
            if i % 2 == 1:
                pipeline.release_stage(smem, turn, True)
                turn += 1
    return ConsumerState(turn, stores)


@gluon.jit(do_not_specialize=["tiles", "rows", "columns", "end_0", "end_1", "end_2", "end_3"])
def tw_matmul_sum_hopper(
    a_0: tma.tensor_descriptor,
    b_0: tma.tensor_descriptor,
    a_1: tma.tensor_descriptor,
    b_1: tma.tensor_descriptor,
    a_2: tma.tensor_descriptor,
    b_2: tma.tensor_descriptor,
    a_3: tma.tensor_descriptor,
    b_3: tma.tensor_descriptor,
    out: tma.tensor_descriptor,
    residual: tma.tensor_descriptor,
    device_marker: gl.tensor,
    tiles: gl.tensor,
    rows: gl.tensor,
    columns: gl.tensor,
    end_0: gl.tensor,
    end_1: gl.tensor,
    end_2: gl.tensor,
    end_3: gl.tensor,
    B_K_MAJOR: gl.constexpr,
    STAGES: gl.constexpr,
    EPILOGUE_STAGES: gl.constexpr,
) -> None:
    """A spare term takes no steps, so that one kernel serves any number of them."""
    smem = pipeline.allocate(out.dtype, STAGES, EPILOGUE_STAGES, B_K_MAJOR)
    steps = (gl.to_tensor(0), end_0, end_1, end_2, end_3)
    params = _SumParams(rows, columns, (a_0, a_1, a_2, a_3), (b_0, b_1, b_2, b_3), steps, residual, out)
    EPILOGUE_LOADS: gl.constexpr = 0 if residual is None else SUBTILES_N // 2
    pipeline.run(params, smem, tiles, _locate, _load, _epilogue, EPILOGUE_LOADS=EPILOGUE_LOADS)


def multiply(terms: Sequence[Term], residual: Tensor | None, out: Tensor) -> None:
    operands: list[Any] = []
    ends, steps = [], 0
    for a, b in terms:
        operands += describe(a), describe(b)
        ends.append(steps := steps + ceil_div(a.shape[1], BLOCK_K.value))
    spare, tiles = MOST_TERMS - len(terms), TILE.covering(*out.shape)
    launcher(tw_matmul_sum_hopper, B_K_MAJOR=not is_row_major(terms[0].b), **STAGES.constants())(
        (min(tiles, target_of(out).cores),),
        *(*operands, *operands[:2] * spare),
        *(describe(out), residual if residual is None else describe(residual)),
        *(out, tiles, *out.shape, *ends, *[steps] * spare),
    )
