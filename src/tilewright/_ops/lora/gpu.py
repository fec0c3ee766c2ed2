"""Launches an update's steps. Wide operands have dense rows, and ranks are a multiple of 16."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tilewright._C import Launcher
from tilewright._kernels.gpu.launch import launcher
from tilewright._kernels.product.gpu_tiles import loads_widely
from tilewright._ops.lora.gpu_kernels import tw_lora_add_dropped, tw_lora_gradient, tw_lora_shrink, tw_lora_transfer
from tilewright._ops.lora.update import Dropout, Transfer
from tilewright._runtime.layout import ceil_div, next_power_of_2
from tilewright._runtime.targets import Target, target_of


class ThinTile(NamedTuple):
    """Of the wide operand."""

    rows: int
    columns: int
    threads: int
    stages: int
    ranks: int = 64  # at most


_NARROW = ThinTile(
    rows=32, columns=32, threads=128, stages=1, ranks=32
)  # for float32, and operands that are not aligned
_SHRINK = {
    "sm90": ThinTile(rows=64, columns=64, threads=128, stages=6),
    "nvidia": ThinTile(rows=64, columns=64, threads=128, stages=3),
    "amd": ThinTile(rows=64, columns=64, threads=256, stages=1),
}
_SHRINK_FEW_ROWS = {
    "sm90": ThinTile(rows=16, columns=256, threads=128, stages=4, ranks=16),
    "nvidia": ThinTile(rows=16, columns=128, threads=64, stages=3, ranks=16),
    "amd": ThinTile(rows=16, columns=128, threads=128, stages=1, ranks=16),
}
_GRADIENT = {
    "sm90": ThinTile(rows=128, columns=64, threads=128, stages=3),
    "nvidia": ThinTile(rows=32, columns=128, threads=128, stages=3),
    "amd": ThinTile(rows=32, columns=128, threads=256, stages=1),
}
# Both of `expand_backward`'s sums from one pass. With more ranks, the partial sums would cost as much as a second pass.
_BOTH_GRADIENTS = {
    "sm90": ThinTile(rows=64, columns=256, threads=128, stages=3, ranks=32),
    "nvidia": ThinTile(rows=16, columns=256, threads=128, stages=3, ranks=32),
    "amd": ThinTile(rows=16, columns=128, threads=256, stages=1, ranks=16),
}
_ADD_DROPPED = {
    "sm90": ThinTile(rows=32, columns=128, threads=128, stages=2),
    "nvidia": ThinTile(rows=64, columns=64, threads=128, stages=1),
    "amd": ThinTile(rows=32, columns=64, threads=256, stages=1, ranks=32),
}
_TRANSFER = ThinTile(rows=64, columns=16, threads=128, stages=1)
_MOST_TRANSFERS = 8  # a launch
_FEWEST_ROWS_A_PART = 256
_PROGRAMS_A_CORE = 2


def _tile(table: dict[str, ThinTile], wide: Tensor, ranks: int, dropout: Dropout | None) -> ThinTile:
    tile = target_of(wide).pick(table) if wide.itemsize == 2 and loads_widely(wide) else _NARROW
    together = next_power_of_2(ranks) if dropout is None else ranks // len(dropout.thresholds)
    return tile if together >= tile.ranks else tile._replace(ranks=together)


@functools.cache
def _launcher(kernel: Any, target: Target, tile: ThinTile) -> Launcher:
    shape = {"ROWS": tile.rows, "COLUMNS": tile.columns} | ({} if kernel is tw_lora_transfer else {"RANKS": tile.ranks})
    return launcher(kernel, **shape, num_warps=target.warps(tile.threads), num_stages=tile.stages)


def _for_kernel(dropout: Dropout | None, ranks: int) -> tuple[Any, ...] | None:
    return dropout and (*dropout, ranks // len(dropout.thresholds))


def transfer(transfers: Sequence[Transfer]) -> None:
    for first in range(0, len(transfers), _MOST_TRANSFERS):
        jobs, blocks = [], 0
        for source, target, factor in transfers[first : first + _MOST_TRANSFERS]:
            (parts, rows, columns), strides = (1, *source.shape)[-3:], (0, *source.stride())[-3:]
            jobs.append((source, target, strides, target.stride(), 2 * parts + 3, 2 * rows + 3, columns, factor))
            blocks = max(blocks, ceil_div(rows, _TRANSFER.rows) * ceil_div(columns, _TRANSFER.columns))
        _launcher(tw_lora_transfer, target_of(target), _TRANSFER)((blocks, len(jobs)), tuple(jobs))


def shrink(op: str, x: Tensor, a: Tensor, low: Tensor, dropout: Dropout | None) -> None:
    """`low = dropout(x) aᵀ`."""
    (rows, columns), ranks, target = x.shape, a.shape[0], target_of(x)
    few = rows < 16 * target.cores  # larger tiles would leave most of the device idle
    tile = _tile(_SHRINK_FEW_ROWS if few else _SHRINK, x, ranks, dropout)
    _launcher(tw_lora_shrink, target, tile)(
        (ceil_div(rows, tile.rows) * ceil_div(ranks, tile.ranks),),
        *(x, a, low, _for_kernel(dropout, ranks)),
        *(x.stride(0), a.stride(), low.stride(0), rows, columns, ranks),
    )


def _gradient(tile: ThinTile, x: Tensor, low: Tensor, dropout: Dropout | None, b: Tensor | None = None) -> Any:
    (rows, columns), ranks, target = x.shape, low.shape[1], target_of(x)
    column_blocks = ceil_div(columns, tile.columns)
    programs = column_blocks * ceil_div(ranks, tile.ranks)
    parts = max(1, _PROGRAMS_A_CORE * target.cores // max(programs, 1))
    rows_a_part = max(_FEWEST_ROWS_A_PART, ceil_div(rows, parts * tile.rows) * tile.rows)
    partials = x.new_empty((ceil_div(rows, rows_a_part), columns, ranks), dtype=torch.float32)
    low_partials = None if b is None else x.new_empty((column_blocks, rows, ranks), dtype=torch.float32)
    _launcher(tw_lora_gradient, target, tile)(
        (programs, partials.shape[0]),
        *(x, low, partials, b, low_partials, _for_kernel(dropout, ranks)),
        *(x.stride(0), low.stride(0), 0 if b is None else b.stride(0), rows, rows_a_part, columns, ranks),
    )
    return partials, low_partials


def shrink_backward(op: str, x: Tensor, dlow: Tensor, dropout: Dropout | None) -> Tensor:
    """Partial sums of `dropout(x)ᵀ dlow`: (parts, columns, ranks), in float32."""
    return _gradient(_tile(_GRADIENT, x, dlow.shape[1], dropout), x, dlow, dropout)[0]


def expand_backward(op: str, dy: Tensor, low: Tensor, b: Tensor, dlow: Tensor) -> tuple[Tensor, Tensor | None]:
    """Partial sums of `dyᵀ low`, and of `dlow = dy b` unless that has been written whole."""
    tile = _tile(_BOTH_GRADIENTS, dy, ranks := low.shape[1], None)
    if ranks <= tile.ranks and tile.columns >= 8 * ranks:
        return _gradient(tile, dy, low, None, b)
    shrink(op, dy, b.T, dlow, None)
    return shrink_backward(op, dy, low, None), None


def add_dropped(op: str, dlow: Tensor, a: Tensor, dx: Tensor, dropout: Dropout) -> None:
    """`dx += dropout(dlow a)`, for each adapter."""
    (rows, columns), ranks = dx.shape, a.shape[0]
    tile = _tile(_ADD_DROPPED, dx, ranks, dropout)
    _launcher(tw_lora_add_dropped, target_of(dx), tile)(
        (ceil_div(rows, tile.rows) * ceil_div(columns, tile.columns),),
        *(dlow, a, dx, _for_kernel(dropout, ranks), dx.stride(0), rows, columns, ranks),
    )
