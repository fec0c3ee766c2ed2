"""The product of many rows with a packed weight, on Hopper: persistent and warp-specialised, in Gluon.

wgmma takes only its left operand from registers, so each consumer computes a transposed tile: it decodes 64 rows of
the weight, a step ahead of their product with the input's rows in shared memory.
"""

import functools
from typing import NamedTuple

import triton
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from tilewright._kernels.formats.gpu_decode import block_scale_value
from tilewright._kernels.formats.operand import Operand
from tilewright._kernels.gpu.dependent_launch import await_earlier_kernels
from tilewright._kernels.gpu.launch import launcher
from tilewright._kernels.hopper.gluon import Descriptor, synchronize, tma_load
from tilewright._kernels.hopper.pingpong import pingpong_arrive, pingpong_wait
from tilewright._kernels.hopper.ring import CONSUMERS, Ring, await_empty, await_full, make_ring, release
from tilewright._kernels.product.gpu_packed import SHORTEST_SPLIT, split_sums
from tilewright._kernels.product.gpu_packed_sums import (
    CHUNK,
    Weight,
    decoding_of,
    elements_to_a_scale,
    run_ptx,
    scaled_by_row,
    weight_of,
)
from tilewright._kernels.product.gpu_tiles import locate, suits_hopper
from tilewright._kernels.product.operands import Epilogue
from tilewright._kernels.product.plans import MatmulTile, Plan
from tilewright._runtime.layout import ceil_div
from tilewright._runtime.targets import target_of

_SIDE = gl.constexpr(64)  # of the weight's tile that a consumer decodes in a step
_BLOCK_N = gl.constexpr(CONSUMERS.value * _SIDE.value)
# By the most rows. Shared memory holds these stages with codes of 8 bits.
_TILES = {
    64: MatmulTile(block_m=64, block_n=_BLOCK_N.value, block_k=_SIDE.value, threads=384, stages=8),
    128: MatmulTile(block_m=128, block_n=_BLOCK_N.value, block_k=_SIDE.value, threads=384, stages=8),
    2**30: MatmulTile(block_m=256, block_n=_BLOCK_N.value, block_k=_SIDE.value, threads=384, stages=4),
}
_MOST_SPLITS = 4
_STORE_AS_STEPS, _PARTIAL_AS_STEPS = 3, 10  # what a tile's epilogue costs, and what its float32 partial sums add
_STORED = gl.constexpr(gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0]))


class _Params(NamedTuple):
    a: tma.tensor_descriptor
    codes: tma.tensor_descriptor
    weight: Weight
    bias: gl.tensor
    earlier: gl.tensor
    out: gl.tensor
    out_stride: gl.tensor
    tiles: gl.tensor
    rows: gl.tensor
    columns: gl.tensor
    share: gl.tensor
    accumulate: gl.tensor


class _Shared(NamedTuple):
    ring: Ring  # its buffers hold the input, and its barriers guard both
    codes: gl.shared_memory_descriptor  # for each stage and consumer


class _Tile(NamedTuple):
    split: gl.tensor
    row: gl.tensor
    column: gl.tensor
    first_step: gl.tensor
    end_step: gl.tensor


@triton.constexpr_function
def _sums_layout(block_m: int) -> gl.NVMMADistributedLayout:
    return gl.NVMMADistributedLayout([3, 0], [4, 1], [16, block_m, 16])


@triton.constexpr_function
def _in_runs(run: int) -> gl.DistributedLinearLayout:
    """The layout of wgmma's left operand, for (row, k // run, k % run)."""

    def bases(*steps: tuple[int, int]) -> list[list[int]]:
        return [[row, k // run, k % run] for row, k in steps]

    registers = bases((0, 1), (8, 0), (0, 8), (0, 16), (0, 32))
    lanes, warps = bases((0, 2), (0, 4), (1, 0), (2, 0), (4, 0)), bases((16, 0), (32, 0))
    return gl.DistributedLinearLayout(registers, lanes, warps, [], [_SIDE.value, _SIDE.value // run, run])


@gluon.jit
def _locate(params: _Params, tile_id: gl.tensor) -> _Tile:
    split, row, column = locate(tile_id, params.rows, params.columns, params.a.block_shape[0], _BLOCK_N)
    first = split.to(gl.int32) * params.share
    end = gl.minimum(first + params.share, gl.cdiv(params.weight.chunks * CHUNK, _SIDE))
    return _Tile(split, row.to(gl.int32), column.to(gl.int32), first, end)


@gluon.jit
def _producer(params: _Params, shared: _Shared) -> None:
    turn = 0
    for tile_id in range(gl.program_id(0), params.tiles, gl.num_programs(0)):
        tile = _locate(params, tile_id)
        for step in range(tile.first_step, tile.end_step):
            stage = await_empty(shared.ring, turn, OPAQUE=False)
            full = shared.ring.full.index(stage)
            mbarrier.expect(full, params.a.block_type.nbytes + CONSUMERS * params.codes.block_type.nbytes)
            for i in gl.static_range(CONSUMERS):
                at = tile.column + i * _SIDE, step * params.codes.block_shape[1]
                tma_load(params.codes, at, full, shared.codes.index(stage * CONSUMERS + i))
            tma_load(params.a, (tile.row, step * _SIDE), full, shared.ring.buffers.index(stage))
            turn += 1


@gluon.jit
def _load_groups(weight: Weight, row: gl.tensor, step: gl.tensor, DECODING: gl.constexpr) -> gl.tuple:
    """A step's block scales and zero points, as (rows, runs). What the weight lacks has a stand-in."""
    BLOCK: gl.constexpr = DECODING.block
    RUN: gl.constexpr = elements_to_a_scale(BLOCK, _SIDE)
    groups = weight.scale_words * DECODING.scales_a_word
    k = step * _SIDE + gl.arange(0, _SIDE // RUN, gl.SliceLayout(0, gl.SliceLayout(2, _in_runs(RUN)))) * RUN
    group = gl.minimum(k // BLOCK, groups - 1) if BLOCK > 0 else k * 0
    at = row[:, None] * groups + group[None, :]
    scales, zeros = at, at
    if BLOCK > 0:
        scales = gl.load(weight.block_scales + at)
    if weight.zero_points is not None:
        zeros = gl.load(weight.zero_points + at)
    return scales, zeros


@gluon.jit
def _to_each_element(groups: gl.tensor, OPERAND: gl.constexpr) -> gl.tensor:
    everywhere = groups[:, :, None].broadcast_to((_SIDE, groups.shape[1], _SIDE // groups.shape[1]))
    return gl.convert_layout(everywhere.reshape(_SIDE, _SIDE), OPERAND, assert_trivial=True)


@gluon.jit
def _decode(
    shared: _Shared, stage: gl.tensor, groups: gl.tuple, CONSUMER: gl.constexpr, DECODING: gl.constexpr
) -> gl.tensor:
    """Each code goes where the PTX looks for a word's first one. ptxas drops the work on the others."""
    ELEMENT: gl.constexpr = DECODING.element
    DTYPE: gl.constexpr = shared.ring.buffers.dtype
    OPERAND: gl.constexpr = gl.DotOperandLayout(0, _sums_layout(shared.ring.buffers.shape[1]), 2)
    codes = shared.codes.index(stage * CONSUMERS + CONSUMER)
    if ELEMENT.bits == 8:
        words = codes.load(OPERAND).to(gl.int16)
    else:
        pairs = codes.load(gl.SliceLayout(2, _in_runs(2))).to(gl.int16)
        words = gl.join(pairs, pairs << 4) if ELEMENT.high_first else gl.join(pairs, pairs >> 4)
        words = gl.convert_layout(words.reshape(_SIDE, _SIDE), OPERAND, assert_trivial=True)
    scales = _to_each_element(block_scale_value(groups[0], DECODING.block).to(DTYPE), OPERAND)
    zeros = _to_each_element(groups[1].to(gl.float32).to(DTYPE), OPERAND)
    PTX: gl.constexpr = DECODING.ptx
    return run_ptx(words, scales, zeros, PTX, 16 // ELEMENT.bits)[0].to(DTYPE, bitcast=True)


@gluon.jit
def _store(params: _Params, split: gl.tensor, first_row: gl.tensor, first_column: gl.tensor, sums: gl.tensor) -> None:
    """In squares, which keeps the addresses and the transpose's shared memory small."""
    if sums.shape[0] > _SIDE:
        HALF: gl.constexpr = sums.shape[0] // 2
        top, bottom = gl.split(sums.reshape(2, HALF, _SIDE).permute(1, 2, 0))
        _store(params, split, first_row, first_column, top)
        _store(params, split, first_row + HALF, first_column, bottom)
    else:
        row = first_row + gl.arange(0, _SIDE, gl.SliceLayout(1, _STORED))[:, None]
        column = first_column + gl.arange(0, _SIDE, gl.SliceLayout(0, _STORED))[None, :]
        out = params.out + (split * params.rows + row) * params.out_stride + column
        inside = (row < params.rows) & (column < params.columns)
        if (params.accumulate != 0) & (split == 0):
            earlier = gl.load(params.earlier + row.to(gl.int64) * params.out_stride + column, inside, 0.0)
            sums += gl.convert_layout(earlier, sums.type.layout).to(gl.float32)
        gl.store(out, gl.convert_layout(sums.to(out.dtype.element_ty), _STORED), inside)


@gluon.jit
def _epilogue(params: _Params, tile: _Tile, first_column: gl.tensor, sums: gl.tensor, DECODING: gl.constexpr) -> None:
    column = gl.minimum(first_column + gl.arange(0, _SIDE, gl.SliceLayout(0, sums.type.layout)), params.columns - 1)
    sums = scaled_by_row(sums, params.weight, column, DECODING)
    if params.bias is not None:
        sums += gl.load(params.bias + column, tile.split == 0, 0.0).to(gl.float32)[None, :]
    _store(params, tile.split, tile.row, first_column, sums)


@gluon.jit
def _start_product(
    values: gl.tensor, inputs: gl.shared_memory_descriptor, sums: gl.tensor, CONSUMER: gl.constexpr
) -> gl.tensor:
    pingpong_wait(CONSUMER)
    pending = hopper.warpgroup_mma(values, inputs.permute((1, 0)), sums, is_async=True)
    pingpong_arrive(CONSUMER)
    return pending


@gluon.jit
def _consumer(params: _Params, shared: _Shared, CONSUMER: gl.constexpr, DECODING: gl.constexpr) -> None:
    BLOCK_M: gl.constexpr = shared.ring.buffers.shape[1]
    ROWS: gl.constexpr = gl.SliceLayout(1, gl.SliceLayout(2, _in_runs(elements_to_a_scale(DECODING.block, _SIDE))))
    turn, ring = 0, shared.ring
    if CONSUMER == 1:
        pingpong_arrive(CONSUMER)
    for tile_id in range(gl.program_id(0), params.tiles, gl.num_programs(0)):
        tile = _locate(params, tile_id)
        first_column = tile.column + CONSUMER * _SIDE
        row = gl.minimum(first_column + gl.arange(0, _SIDE, ROWS), params.columns - 1).to(gl.int64)
        groups = _load_groups(params.weight, row, tile.first_step, DECODING)
        next_groups = _load_groups(params.weight, row, tile.first_step + 1, DECODING)
        stage = await_full(ring, turn, OPAQUE=False)
        values = _decode(shared, stage, groups, CONSUMER, DECODING)
        sums = gl.zeros([_SIDE, BLOCK_M], gl.float32, _sums_layout(BLOCK_M))
        for step in range(tile.first_step + 1, tile.end_step):
            pending = _start_product(values, ring.buffers.index(stage), sums, CONSUMER)
            stage = await_full(ring, turn + 1, OPAQUE=False)
            next_values = _decode(shared, stage, next_groups, CONSUMER, DECODING)
            next_groups = _load_groups(params.weight, row, step + 1, DECODING)
            await_full(ring, turn + 1, OPAQUE=False)  # its branch stops ptxas from waiting before it decodes
            sums = hopper.warpgroup_mma_wait(0, [pending, values, next_values])[0]
            synchronize()  # one thread arrives for the whole warp group
            release(ring, turn, OPAQUE=False)
            values, turn = next_values, turn + 1
        pending = _start_product(values, ring.buffers.index(stage), sums, CONSUMER)
        sums = hopper.warpgroup_mma_wait(0, [pending, values])[0]
        synchronize()
        release(ring, turn, OPAQUE=False)
        turn += 1
        _epilogue(params, tile, first_column, sums.permute(1, 0), DECODING)
    if CONSUMER == 0:
        pingpong_wait(CONSUMER)


@gluon.jit(do_not_specialize=["tiles", "rows", "share", "accumulate"])
def tw_matmul_packed_hopper(
    a: tma.tensor_descriptor,
    codes: tma.tensor_descriptor,
    weight: Weight,
    bias: gl.tensor,
    earlier: gl.tensor,
    out: gl.tensor,
    out_stride: gl.tensor,
    tiles: gl.tensor,
    rows: gl.tensor,
    columns: gl.tensor,
    share: gl.tensor,
    accumulate: gl.tensor,
    DECODING: gl.constexpr,
    STAGES: gl.constexpr,
) -> None:
    """Each split takes `share` steps of K, and writes its own matrix of `out`. The first may add `earlier`."""
    inputs = gl.allocate_shared_memory(a.dtype, [STAGES, a.block_shape[0], _SIDE], a.layout)
    shape: gl.constexpr = [STAGES * CONSUMERS, _SIDE, codes.block_shape[1]]
    shared = _Shared(make_ring(inputs, STAGES), gl.allocate_shared_memory(codes.dtype, shape, codes.layout))
    hopper.fence_async_shared()
    await_earlier_kernels(LETS_NEXT_START=False)
    params = _Params(a, codes, weight, bias, earlier, out, out_stride, tiles, rows, columns, share, accumulate)
    gl.warp_specialize(
        [
            (_consumer, (params, shared, 0, DECODING)),
            (_consumer, (params, shared, 1, DECODING)),
            (_producer, (params, shared)),
        ],
        [4, 1],  # warps of the second consumer and the producer
        [232, 40],  # and their registers
    )


def plan(b: Operand, out: Tensor) -> Plan:
    tile = next(tile for most, tile in _TILES.items() if len(out) <= most)
    most = min(_MOST_SPLITS, ceil_div(b.width, SHORTEST_SPLIT)) if out.is_contiguous() else 1
    split_k = _splits(tile.covering(*out.shape), ceil_div(b.width, tile.block_k), most, target_of(out).cores)
    return Plan("packed hopper", "the weight is decoded in registers, beside its products", tile, split_k)


@functools.lru_cache(1024)
def _splits(tiles: int, steps: int, most: int, cores: int) -> int:
    """The count that takes the fewest steps, in whole waves."""

    def cost(splits: int) -> int:
        each = ceil_div(steps, splits) + _STORE_AS_STEPS + _PARTIAL_AS_STEPS * (splits > 1)
        return ceil_div(tiles * splits, cores) * each

    return min(range(1, most + 1), key=cost)


@functools.cache
def _swizzled(row_bytes: int, itemsize: int) -> gl.NVMMASharedLayout:
    return gl.NVMMASharedLayout(row_bytes, 8 * itemsize, rank=2)


def _describe(matrix: Tensor, rows: int, columns: int) -> Descriptor:
    layout = _swizzled(columns * matrix.itemsize, matrix.itemsize)
    return Descriptor(matrix, matrix.shape, matrix.stride(), [rows, columns], layout)


def multiply(a: Tensor, b: Operand, out: Tensor, epilogue: Epilogue, tile: MatmulTile, split_k: int) -> None:
    target, bias = target_of(out), epilogue.bias if epilogue.bias is None else epilogue.bias.contiguous()
    launch = launcher(
        tw_matmul_packed_hopper, DECODING=decoding_of(b, a.dtype, target), STAGES=tile.stages, num_warps=4
    )
    a = a if a.stride(1) == 1 and suits_hopper(target, a) else a.new_empty(a.shape).copy_(a)
    inputs = _describe(a, tile.block_m, tile.block_k)
    codes = _describe(b.data, _SIDE.value, tile.block_k * b.format.element.bits // 8)
    split = split_sums(b, out, tile, split_k)
    tiles = split.splits * tile.covering(*out.shape)
    launch(
        (min(tiles, target.cores),),
        *(inputs, codes, weight_of(b), bias, out, split.sums),
        *(split.stride, tiles, *out.shape, split.share, int(epilogue.accumulate)),
    )
    split.add_up(out)
