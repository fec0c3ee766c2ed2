"""Gradient clipping in Triton."""

import math
from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from tilewright._kernels.gpu.launch import launcher
from tilewright._kernels.gpu.reductions import SCALAR_BLOCK, SCALAR_THREADS, sum_with_weights
from tilewright._kernels.multi_tensor.gpu import (
    TensorTable,
    extent_of,
    first_tensor,
    make_tables,
    pointer_to,
    whole_vectors,
)
from tilewright._runtime.layout import ceil_div
from tilewright._runtime.targets import target_of


class _ClipBlocks(NamedTuple):
    block_bytes: int
    threads: int
    norm_blocks: int  # blocks that a program takes, at least
    scale_blocks: int


_BLOCKS = {
    "sm90": _ClipBlocks(block_bytes=16384, threads=512, norm_blocks=8, scale_blocks=4),
    "default": _ClipBlocks(block_bytes=8192, threads=256, norm_blocks=16, scale_blocks=8),
}
_MOST_PARTIALS = 16384

_SQUARES, _MAGNITUDES, _LARGEST, _POWERS = (tl.constexpr(mode) for mode in range(4))


@triton.jit
def _accumulate(total: tl.tensor, x: tl.tensor, unit: tl.tensor, p: tl.tensor, MODE: tl.constexpr) -> tl.tensor:
    x = x.to(tl.float32)
    if MODE == _SQUARES:
        total += x * x
    elif MODE == _MAGNITUDES:
        total += tl.abs(x)
    elif MODE == _LARGEST:
        total = tl.maximum(total, tl.abs(x), propagate_nan=tl.PropagateNan.ALL)
    else:  # in units of the largest, no power overflows
        total += tl.where(x == 0.0, 0.0, tl.exp2(tl.log2(tl.abs(x) / unit) * p))
    return total


@triton.jit
def _total(values: tl.tensor, MODE: tl.constexpr) -> tl.tensor:
    if MODE == _LARGEST:  # as integers, magnitudes sort as they do as floats, and NaN comes above them all
        total = tl.max(values.to(tl.int32, bitcast=True) & 0x7FFFFFFF).to(tl.float32, bitcast=True)
    else:
        total = tl.sum(values)
    return total


@triton.jit(do_not_specialize=["tensors", "program_blocks", "first_partial"])
def tw_clip_grad_partial_norms(
    table: tl.tensor,
    partials: tl.tensor,
    largest: tl.tensor,
    tensors: tl.tensor,
    program_blocks: tl.tensor,
    first_partial: tl.tensor,
    p: tl.tensor,
    MODE: tl.constexpr,
    ELEMENT: tl.constexpr,
    BLOCK: tl.constexpr,
    ALIGNED: tl.constexpr,
) -> None:
    unit = tl.load(largest) if MODE == _POWERS else 1.0
    position = tl.program_id(0).to(tl.int64) * program_blocks * BLOCK
    stop = tl.minimum(position + program_blocks.to(tl.int64) * BLOCK, tl.load(table + tensors - 1))
    tensor = first_tensor(table, tensors, position)
    total, tails, lanes = tl.zeros((BLOCK,), tl.float32), tl.zeros((8,), tl.float32), tl.arange(0, BLOCK)
    while position < stop:
        start, end = extent_of(table, tensor, BLOCK)
        source = pointer_to(table + tensors, tensor, ELEMENT, ALIGNED)
        first, length = (position - start) // BLOCK, tl.minimum(end, stop) - start
        for block in range(first, tl.cdiv(length, BLOCK)):
            inside = lanes < whole_vectors(length - block * BLOCK, BLOCK)
            total = _accumulate(total, tl.load(source + block * BLOCK + lanes, inside, 0.0), unit, p, MODE)
        tail = length // 8 * 8 + tl.arange(0, 8)
        tails = _accumulate(tails, tl.load(source + tail, tail < length, 0.0), unit, p, MODE)
        position = start + tl.cdiv(length, BLOCK) * BLOCK
        tensor += 1
    both = tl.where(tl.arange(0, 2) == 0, _total(total, MODE), _total(tails, MODE))
    tl.store(partials + first_partial + tl.program_id(0), _total(both, MODE))


@triton.jit(do_not_specialize=["count"])
def tw_clip_grad_finish_norm(
    partials: tl.tensor, norm: tl.tensor, count: tl.tensor, p: tl.tensor, MODE: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    if MODE == _LARGEST:
        largest = tl.zeros((BLOCK,), tl.float32)
        for first in range(0, count, BLOCK):
            index = first + tl.arange(0, BLOCK)
            largest = _accumulate(largest, tl.load(partials + index, index < count, 0.0), 1.0, p, MODE)
        total = _total(largest, MODE)
    else:
        total = sum_with_weights(partials, None, count, 1, BLOCK)[0]
    if MODE == _SQUARES:
        total = tl.sqrt_rn(total)
    elif MODE == _POWERS:
        unit = tl.load(norm)
        tl.debug_barrier()  # every thread has read the largest before it is overwritten
        root = tl.exp2(tl.log2(total) / p)
        total = tl.where((unit > 0.0) & (unit < float("inf")), unit * root, unit)
    tl.store(norm, total)


@triton.jit(do_not_specialize=["tensors", "program_blocks"])
def tw_clip_grad_scale(
    table: tl.tensor,
    norm: tl.tensor,
    tensors: tl.tensor,
    program_blocks: tl.tensor,
    max_norm: tl.tensor,
    IN_PLACE: tl.constexpr,
    ELEMENT: tl.constexpr,
    BLOCK: tl.constexpr,
    ALIGNED: tl.constexpr,
) -> None:
    factor = tl.minimum(tl.div_rn(max_norm, tl.load(norm) + 1e-6), 1.0, propagate_nan=tl.PropagateNan.ALL)
    if IN_PLACE:
        if factor == 1.0:
            return
    # From the end, which the norm read last and is the likeliest to be cached.
    position = (tl.num_programs(0) - 1 - tl.program_id(0)).to(tl.int64) * program_blocks * BLOCK
    stop = tl.minimum(position + program_blocks.to(tl.int64) * BLOCK, tl.load(table + tensors - 1))
    tensor = first_tensor(table, tensors, position)
    lanes = tl.arange(0, BLOCK)
    while position < stop:
        start, end = extent_of(table, tensor, BLOCK)
        source = pointer_to(table + tensors, tensor, ELEMENT, ALIGNED)
        target = source if IN_PLACE else pointer_to(table + 2 * tensors, tensor, ELEMENT, ALIGNED)
        first, length = (position - start) // BLOCK, tl.minimum(end, stop) - start
        for block in range(first, tl.cdiv(length, BLOCK)):
            inside = lanes < whole_vectors(length - block * BLOCK, BLOCK)
            values = tl.load(source + block * BLOCK + lanes, inside).to(tl.float32)
            tl.store(target + block * BLOCK + lanes, values * factor, inside)
        if length % 8 != 0:
            tail = length // 8 * 8 + tl.arange(0, 8)
            values_left = tl.load(source + tail, tail < length).to(tl.float32)
            tl.store(target + tail, values_left * factor, tail < length)
        position = start + tl.cdiv(length, BLOCK) * BLOCK
        tensor += 1


def _measure(tables: list[TensorTable], norm: Tensor, mode: Any, p: float, least_blocks: int) -> None:
    program_blocks = max(least_blocks, ceil_div(sum(table.blocks for table in tables), _MOST_PARTIALS))
    programs = [ceil_div(table.blocks, program_blocks) for table in tables]
    partials, first = norm.new_empty(max(1, sum(programs))), 0
    for table, count in zip(tables, programs, strict=True):
        launch = launcher(tw_clip_grad_partial_norms, MODE=mode.value, **table.constants)
        launch((count,), table.entries, partials, norm, table.tensors, program_blocks, first, p)
        first += count
    launch = launcher(
        tw_clip_grad_finish_norm, MODE=mode.value, BLOCK=SCALAR_BLOCK, num_warps=target_of(norm).warps(SCALAR_THREADS)
    )
    launch((1,), partials, norm, first, p)


def clip_gradients(sources: list[Tensor], targets: list[Tensor], norm: Tensor, p: float, max_norm: float) -> None:
    """Measures `norm` unless p is 0, then scales `sources` into `targets`, which may be the same list or empty."""
    gpu = target_of(norm)
    sizes, in_place = gpu.pick(_BLOCKS), targets is sources
    tables = make_tables(sources, None if in_place else targets, sizes.block_bytes, gpu.warps(sizes.threads))
    modes = {0.0: (), 1.0: (_MAGNITUDES,), 2.0: (_SQUARES,), math.inf: (_LARGEST,)}
    for mode in modes.get(p, (_LARGEST, _POWERS)):
        _measure(tables, norm, mode, p, sizes.norm_blocks)
    for table in tables if targets else ():
        launch = launcher(tw_clip_grad_scale, IN_PLACE=in_place, **table.constants)
        launch(
            (ceil_div(table.blocks, sizes.scale_blocks),),
            table.entries,
            norm,
            table.tensors,
            sizes.scale_blocks,
            max_norm,
        )
