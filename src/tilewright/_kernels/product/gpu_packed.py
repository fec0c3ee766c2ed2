"""The product of few rows with a packed weight, on any GPU."""

import functools
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from tilewright._C import Launcher
from tilewright._kernels.formats import E2M1
from tilewright._kernels.formats.operand import Operand
from tilewright._kernels.gpu.dependent_launch import await_earlier_kernels
from tilewright._kernels.gpu.launch import launcher
from tilewright._kernels.gpu.reductions import sum_partials
from tilewright._kernels.product.gpu_packed_sums import (
    CHUNK,
    Decoding,
    Weight,
    aligned_rows,
    decoding_of,
    sum_tile,
    weight_of,
    within_registers,
)
from tilewright._kernels.product.gpu_tiles import span
from tilewright._kernels.product.operands import Epilogue
from tilewright._kernels.product.plans import MatmulTile, Plan
from tilewright._runtime.layout import ceil_div
from tilewright._runtime.targets import Target, target_of

# By bytes an element of the left operand, then by its most rows.
_TILES = {
    2: {
        "sm90": {
            8: MatmulTile(block_m=8, block_n=64, block_k=256, threads=128, stages=3),
            16: MatmulTile(block_m=16, block_n=128, block_k=256, threads=128, stages=3),
            128: MatmulTile(block_m=32, block_n=128, block_k=128, threads=128, stages=3),
        },
        "nvidia": {
            16: MatmulTile(block_m=16, block_n=64, block_k=256, threads=128, stages=3),
            128: MatmulTile(block_m=32, block_n=128, block_k=128, threads=128, stages=3),
        },
        "default": {64: MatmulTile(block_m=16, block_n=64, block_k=64, threads=256, stages=1)},
    },
    4: {"default": {16: MatmulTile(block_m=16, block_n=32, block_k=64, threads=256, stages=1)}},
}
_COLUMNS_A_CORE, SHORTEST_SPLIT = 256, 512


@triton.jit(do_not_specialize=["left_eights", "rows", "share", "accumulate"])
def tw_matmul_packed(
    a: tl.tensor,
    weight: Weight,
    bias: tl.tensor,
    earlier: tl.tensor,
    out: tl.tensor,
    left_eights: tl.tensor,
    out_stride: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    share: tl.tensor,
    accumulate: tl.tensor,
    DECODING: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    """Each split takes `share` steps of K, and writes its own matrix of `out`. The first may add `earlier`."""
    await_earlier_kernels()
    tiles_m, split = tl.cdiv(rows, BLOCK_M), tl.program_id(1)
    row = span(tl.program_id(0) % tiles_m * BLOCK_M, BLOCK_M)
    column = span(tl.program_id(0) // tiles_m * BLOCK_N, BLOCK_N)
    first_k = split * share * BLOCK_K
    last_k = tl.minimum(first_k + share * BLOCK_K, weight.chunks * CHUNK)
    left = a + row * left_eights * 8
    sums = sum_tile(left, row < rows, weight, tl.minimum(column, columns - 1), first_k, last_k, DECODING, BLOCK_K)
    if bias is not None:
        sums += tl.load(bias + column, (column < columns) & (split == 0), 0.0).to(tl.float32)[None, :]
    inside = (row < rows)[:, None] & (column < columns)[None, :]
    if (accumulate != 0) & (split == 0):
        sums += tl.load(earlier + row[:, None] * out_stride + column[None, :], inside, 0.0).to(tl.float32)
    tl.store(out + (split * rows + row[:, None]) * out_stride + column[None, :], sums, inside)


def tile_for(rows: int, dtype: torch.dtype, target: Target) -> MatmulTile | None:
    """None where there are so many rows that expanding the weight is faster."""
    return next((tile for most, tile in target.pick(_TILES[dtype.itemsize]).items() if rows <= most), None)


def plan(a: Tensor, b: Operand, out: Tensor) -> Plan:
    chosen = plan_for(len(a), out.shape[1], a.dtype, b, target_of(out))
    return chosen if out.is_contiguous() else chosen._replace(split_k=1)


def plan_for(rows: int, columns: int, dtype: torch.dtype, b: Operand, target: Target) -> Plan:
    """For any number of rows, and the `columns` of all the weights like `b` that a launch reads."""
    tile = tile_for(rows, dtype, target) or [*target.pick(_TILES[dtype.itemsize]).values()][-1]
    if tile.block_m == 8 and b.format.element == E2M1:  # its scales take longer to decode, and a wider tile hides that
        tile = tile._replace(block_n=128)
    tile = within_registers(tile, decoding_of(b, dtype, target))
    programs, split_k = tile.covering(rows, columns), 1
    if programs:
        filling = _COLUMNS_A_CORE * target.cores // (programs * tile.block_n)
        most = 8 if b.format.element.table and tile.block_n > 64 else 4  # more warps hide a table's shuffles
        split_k = min(filling, ceil_div(b.width, SHORTEST_SPLIT), most) or 1
    return Plan("packed", "there are few enough rows to decode the weight in registers", tile, split_k)


@functools.cache
def _launcher(target: Target, decoding: Decoding, tile: MatmulTile) -> Launcher:
    return launcher(tw_matmul_packed, DECODING=decoding, **tile.constants(target))


class SplitSums(NamedTuple):
    """Where a kernel puts its sums: `out`, or a float32 matrix for each split of K."""

    sums: Tensor
    stride: int  # of their rows, and of `out`'s
    splits: int
    share: int  # steps of K for each

    def add_up(self, out: Tensor) -> None:
        if self.splits > 1:
            sum_partials(self.sums, out)


def split_sums(b: Operand, out: Tensor, tile: MatmulTile, split_k: int) -> SplitSums:
    """No split is empty."""
    steps = ceil_div(b.width, tile.block_k)
    share = ceil_div(steps, split_k)
    splits = ceil_div(steps, share)
    if splits == 1:
        return SplitSums(out, out.stride(0), splits, share)
    # Flat from the start, since a call that makes a view is not replayed.
    return SplitSums(b.scale.new_empty((splits, out.numel())), out.shape[1], splits, share)


def multiply(a: Tensor, b: Operand, out: Tensor, epilogue: Epilogue, tile: MatmulTile, split_k: int) -> None:
    target, split = target_of(out), split_sums(b, out, tile, split_k)
    a, left_eights = aligned_rows(a)
    bias = epilogue.bias if epilogue.bias is None else epilogue.bias.contiguous()
    _launcher(target, decoding_of(b, a.dtype, target), tile)(
        (tile.covering(*out.shape), split.splits),
        *(a, weight_of(b), bias, out, split.sums),
        *(left_eights, split.stride, *out.shape, split.share, int(epilogue.accumulate)),
    )
    split.add_up(out)
