"""Gradient clipping in Triton: every tensor of a dtype in one launch, found through a table on the device.

Tensors are laid end to end, each from the start of a block, and a program takes a run of those blocks.
"""

import math
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from tilewright._runtime.launch import launcher
from tilewright._runtime.layout import ceil_div
from tilewright._runtime.targets import target_of


class _Tiles(NamedTuple):
    block_bytes: int
    threads: int
    norm_blocks: int  # blocks that a program takes, at least
    scale_blocks: int


_TILES = {"sm90": _Tiles(16384, 512, 8, 4), "default": _Tiles(8192, 256, 16, 8)}
_MOST_PARTIALS = 16384
_ELEMENT_TYPES = {torch.float32: tl.float32, torch.float16: tl.float16, torch.bfloat16: tl.bfloat16}

# The table travels as kernel arguments. A copy from the host would either synchronise or, captured in a CUDA graph,
# read memory that has since been freed. The tag gives every entry the same specialisation: 64 bits, and odd.
_ENTRIES = 128
_TAG = 2**62 + 1

_SQUARES, _MAGNITUDES, _LARGEST, _POWERS = (tl.constexpr(mode) for mode in range(4))


@triton.jit
def _write_table(table: tl.tensor, entries: tl.tuple) -> None:
    for i in tl.static_range(len(entries)):
        tl.store(table + i, (entries[i] >> 1) & ((1 << 61) - 1))


@triton.jit
def _first_tensor(ends: tl.tensor, tensors: tl.tensor, position: tl.tensor) -> tl.tensor:
    """How many tensors end at or before `position`."""
    passed = tl.zeros((256,), tl.int32)
    for first in range(0, tensors, 256):
        index = first + tl.arange(0, 256)
        passed += ((index < tensors) & (tl.load(ends + index, index < tensors, 0) <= position)).to(tl.int32)
    return tl.sum(passed)


@triton.jit
def _extent(ends: tl.tensor, tensor: tl.tensor, BLOCK: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    return tl.cdiv(tl.load(ends + tensor - 1, tensor > 0, 0), BLOCK) * BLOCK, tl.load(ends + tensor)


@triton.jit
def _whole_vectors(left: tl.tensor, BLOCK: tl.constexpr) -> tl.tensor:
    """A mask that ends on a multiple of 8 keeps the loads wide. The last few elements are taken apart."""
    return tl.minimum(left, BLOCK).to(tl.int32) // 8 * 8


@triton.jit
def _pointer(addresses: tl.tensor, tensor: tl.tensor, ELEMENT: tl.constexpr, ALIGNED: tl.constexpr) -> tl.tensor:
    pointer = tl.load(addresses + tensor).to(tl.pointer_type(ELEMENT))
    if ALIGNED:
        pointer = tl.multiple_of(pointer, 16)
    return pointer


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


@triton.jit(do_not_specialize=["tensors", "blocks", "first_partial"])
def _partial_norms(
    table: tl.tensor,
    partials: tl.tensor,
    largest: tl.tensor,
    tensors: tl.tensor,
    blocks: tl.tensor,
    first_partial: tl.tensor,
    p: tl.tensor,
    MODE: tl.constexpr,
    ELEMENT: tl.constexpr,
    BLOCK: tl.constexpr,
    ALIGNED: tl.constexpr,
) -> None:
    unit = tl.load(largest) if MODE == _POWERS else 1.0
    position = tl.program_id(0).to(tl.int64) * blocks * BLOCK
    stop = tl.minimum(position + blocks.to(tl.int64) * BLOCK, tl.load(table + tensors - 1))
    tensor = _first_tensor(table, tensors, position)
    total, tails, lanes = tl.zeros((BLOCK,), tl.float32), tl.zeros((8,), tl.float32), tl.arange(0, BLOCK)
    while position < stop:
        start, end = _extent(table, tensor, BLOCK)
        source = _pointer(table + tensors, tensor, ELEMENT, ALIGNED)
        first, length = (position - start) // BLOCK, tl.minimum(end, stop) - start
        for block in range(first, tl.cdiv(length, BLOCK)):
            inside = lanes < _whole_vectors(length - block * BLOCK, BLOCK)
            total = _accumulate(total, tl.load(source + block * BLOCK + lanes, inside, 0.0), unit, p, MODE)
        tail = length // 8 * 8 + tl.arange(0, 8)
        tails = _accumulate(tails, tl.load(source + tail, tail < length, 0.0), unit, p, MODE)
        position = start + tl.cdiv(length, BLOCK) * BLOCK
        tensor += 1
    both = tl.where(tl.arange(0, 2) == 0, _total(total, MODE), _total(tails, MODE))
    tl.store(partials + first_partial + tl.program_id(0), _total(both, MODE))


@triton.jit(do_not_specialize=["count"])
def _finish_norm(
    partials: tl.tensor, norm: tl.tensor, count: tl.tensor, p: tl.tensor, MODE: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    totals = tl.zeros((BLOCK,), tl.float32)
    for first in range(0, count, BLOCK):
        index = first + tl.arange(0, BLOCK)
        values = tl.load(partials + index, index < count, 0.0)
        totals = _accumulate(totals, values, 1.0, p, MODE if MODE == _LARGEST else _MAGNITUDES)
    total = _total(totals, MODE)
    if MODE == _SQUARES:
        total = tl.sqrt_rn(total)
    elif MODE == _POWERS:
        unit = tl.load(norm)
        tl.debug_barrier()  # every thread has read the largest before it is overwritten
        root = tl.exp2(tl.log2(total) / p)
        total = tl.where((unit > 0.0) & (unit < float("inf")), unit * root, unit)
    tl.store(norm, total)


@triton.jit(do_not_specialize=["tensors", "blocks"])
def _scale(
    table: tl.tensor,
    norm: tl.tensor,
    tensors: tl.tensor,
    blocks: tl.tensor,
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
    position = (tl.num_programs(0) - 1 - tl.program_id(0)).to(tl.int64) * blocks * BLOCK
    stop = tl.minimum(position + blocks.to(tl.int64) * BLOCK, tl.load(table + tensors - 1))
    tensor = _first_tensor(table, tensors, position)
    lanes = tl.arange(0, BLOCK)
    while position < stop:
        start, end = _extent(table, tensor, BLOCK)
        source = _pointer(table + tensors, tensor, ELEMENT, ALIGNED)
        target = source if IN_PLACE else _pointer(table + 2 * tensors, tensor, ELEMENT, ALIGNED)
        first, length = (position - start) // BLOCK, tl.minimum(end, stop) - start
        for block in range(first, tl.cdiv(length, BLOCK)):
            inside = lanes < _whole_vectors(length - block * BLOCK, BLOCK)
            values = tl.load(source + block * BLOCK + lanes, inside).to(tl.float32)
            tl.store(target + block * BLOCK + lanes, values * factor, inside)
        if length % 8 != 0:
            tail = length // 8 * 8 + tl.arange(0, 8)
            values_left = tl.load(source + tail, tail < length).to(tl.float32)
            tl.store(target + tail, values_left * factor, tail < length)
        position = start + tl.cdiv(length, BLOCK) * BLOCK
        tensor += 1


class _Batch(NamedTuple):
    """Tensors of one dtype and alignment. The table holds their ends, then the sources' and targets' addresses."""

    table: Tensor
    tensors: int
    blocks: int
    constants: dict[str, Any]


def _batches(sources: list[Tensor], targets: list[Tensor] | None, tiles: _Tiles, warps: int) -> list[_Batch]:
    kinds: dict[tuple[torch.dtype, bool], list[int]] = {}
    for i, source in enumerate(sources):
        if source.numel():
            kinds.setdefault((source.dtype, source.data_ptr() % 16 == 0), []).append(i)
    batches = []
    for (dtype, is_aligned), members in kinds.items():
        block, end, entries = tiles.block_bytes // dtype.itemsize // (1 if is_aligned else 4), 0, []
        for i in members:
            end += -end % block + sources[i].numel()
            entries.append(end)
        for tensors in (sources, targets) if targets else (sources,):
            entries += [tensors[i].data_ptr() for i in members]
        constants = {"ELEMENT": _ELEMENT_TYPES[dtype], "BLOCK": block, "ALIGNED": is_aligned, "num_warps": warps}
        batches.append(_Batch(_upload(entries, sources[0]), len(members), ceil_div(end, block), constants))
    return batches


def _upload(entries: list[int], beside: Tensor) -> Tensor:
    tagged = [2 * entry + _TAG for entry in entries] + [_TAG] * (-len(entries) % _ENTRIES)
    table = beside.new_empty(len(tagged), dtype=torch.int64)
    for first in range(0, len(tagged), _ENTRIES):
        launcher(_write_table, num_warps=1)((1,), table[first:], tuple(tagged[first : first + _ENTRIES]))
    return table


def _measure(batches: list[_Batch], norm: Tensor, mode: Any, p: float, least_blocks: int) -> None:
    blocks = max(least_blocks, ceil_div(sum(batch.blocks for batch in batches), _MOST_PARTIALS))
    programs = [ceil_div(batch.blocks, blocks) for batch in batches]
    partials, first = norm.new_empty(max(1, sum(programs))), 0
    for batch, count in zip(batches, programs, strict=True):
        launch = launcher(_partial_norms, MODE=mode.value, **batch.constants)
        launch((count,), batch.table, partials, norm, batch.tensors, blocks, first, p)
        first += count
    launch = launcher(_finish_norm, MODE=mode.value, BLOCK=4096, num_warps=target_of(norm).warps(512))
    launch((1,), partials, norm, first, p)


def clip_gradients(sources: list[Tensor], targets: list[Tensor], norm: Tensor, p: float, max_norm: float) -> None:
    """Measures `norm` unless p is 0, then scales `sources` into `targets`, which may be the same list or empty."""
    target = target_of(norm)
    tiles, in_place = target.pick(_TILES), targets is sources
    batches = _batches(sources, None if in_place else targets, tiles, target.warps(tiles.threads))
    modes = {0.0: (), 1.0: (_MAGNITUDES,), 2.0: (_SQUARES,), math.inf: (_LARGEST,)}
    for mode in modes.get(p, (_LARGEST, _POWERS)):
        _measure(batches, norm, mode, p, tiles.norm_blocks)
    for batch in batches if targets else ():
        launch = launcher(_scale, IN_PLACE=in_place, **batch.constants)
        launch(
            (ceil_div(batch.blocks, tiles.scale_blocks),),
            batch.table,
            norm,
            batch.tensors,
            tiles.scale_blocks,
            max_norm,
        )
