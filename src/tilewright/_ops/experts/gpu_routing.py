"""Routing on the device: cutting groups into tiles, gathering their rows, and adding up each token's.

A schedule is an int32 vector. After a header it has the experts' first rows and the end of the last, and then for each
tile of rows its expert and that expert's first tile, first row and end.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from tilewright._kernels.gpu.dependent_launch import await_earlier_kernels
from tilewright._kernels.gpu.launch import launcher
from tilewright._kernels.gpu.tiles import Tile
from tilewright._kernels.product.gpu_tiles import locate, span
from tilewright._ops.experts.gpu_sorting import Choices
from tilewright._runtime.layout import ceil_div
from tilewright._runtime.targets import target_of

# The header: how many tiles of rows there are; what sums start from, as a float32, which is NaN if the sizes were
# wrong; and the dynamic tile scheduler's counter.
TILE_COUNT, INITIAL_SUM, TILE_COUNTER, _STARTS = (tl.constexpr(i) for i in range(4))
_NAN_BITS = tl.constexpr(0x7FC00000)
_EXPERTS_AT_ONCE = tl.constexpr(128)

_SCHEDULE = Tile(elements=256, threads=128)
_COMBINE = Tile(elements=1024, threads=128)
_SUM_BY_CHOICE, _PARTS_AT_ONCE = Tile(elements=64, threads=128), 16
_GATHER = Tile(elements=2048, threads=128)


@triton.jit(do_not_specialize=["experts", "rows", "block_m", "first_tiled", "tiled"])
def tw_experts_schedule(
    sizes: tl.tensor,
    schedule: tl.tensor,
    experts: tl.tensor,
    rows: tl.tensor,
    block_m: tl.tensor,
    first_tiled: tl.tensor,
    tiled: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    await_earlier_kernels(LETS_NEXT_START=False)
    totals = tl.zeros((BLOCK,), tl.int64)
    for first in range(0, experts, BLOCK):
        expert = first + tl.arange(0, BLOCK)
        given = tl.load(sizes + expert, expert < experts, 0).to(tl.int64)
        totals += tl.where((given < 0) | (given > rows), rows + 1, given)
    valid = tl.sum(totals) == rows

    rows_before, tiles_before = 0, 0
    for first in range(0, experts, BLOCK):
        expert = first + tl.arange(0, BLOCK)
        size = tl.load(sizes + expert, expert < experts, 0).to(tl.int32)
        size = tl.where(valid, size, tl.where(expert == 0, rows, 0))  # so that every row is still written
        among_tiled = expert - first_tiled
        tiles = tl.where((among_tiled >= 0) & (among_tiled < tiled), tl.cdiv(size, block_m), 0)
        first_tile = tiles_before + tl.cumsum(tiles, 0) - tiles
        end = rows_before + tl.cumsum(size, 0)
        tl.store(schedule + _STARTS + expert, end - size, expert < experts)
        for tile in range(tl.max(tiles)):
            entry = schedule + _STARTS + experts + 1 + 4 * (first_tile + tile).to(tl.int64)
            tl.store(entry, among_tiled, tile < tiles)
            tl.store(entry + 1, first_tile, tile < tiles)
            tl.store(entry + 2, end - size, tile < tiles)
            tl.store(entry + 3, end, tile < tiles)
        rows_before += tl.sum(size)
        tiles_before += tl.sum(tiles)
    tl.store(schedule + _STARTS + experts, rows)
    tl.store(schedule + TILE_COUNT, tiles_before)
    tl.store(schedule + INITIAL_SUM, tl.where(valid, 0, _NAN_BITS))
    tl.store(schedule + TILE_COUNTER, 0)


def make_schedule(sizes: Tensor, rows: int, block_m: int, tiled: range | None = None) -> tuple[Tensor, int]:
    """The schedule, and the most tiles of rows that any sizes could need.

    With `tiled`, only those experts get tiles, which number them from 0.
    """
    experts = sizes.shape[0]
    tiled = tiled or range(experts)
    most_tiles = min(rows, rows // block_m + len(tiled))
    schedule = sizes.new_empty(_STARTS.value + experts + 1 + 4 * most_tiles, dtype=torch.int32)
    launch = launcher(
        tw_experts_schedule, BLOCK=_SCHEDULE.elements, num_warps=target_of(sizes).warps(_SCHEDULE.threads)
    )
    launch((1,), sizes.contiguous(), schedule, experts, rows, block_m, tiled.start, len(tiled))
    return schedule, most_tiles


@triton.jit
def initial_sum(schedule: tl.tensor) -> tl.tensor:
    return tl.load(schedule + INITIAL_SUM).to(tl.float32, bitcast=True)


@triton.jit
def group_bounds(schedule: tl.tensor, expert: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    return tl.load(schedule + _STARTS + expert), tl.load(schedule + _STARTS + expert + 1)


@triton.jit
def expert_of_row(schedule: tl.tensor, experts: tl.tensor, row: tl.tensor) -> tl.tensor:
    ended = tl.zeros((_EXPERTS_AT_ONCE,), tl.int32)
    for first in range(0, experts, _EXPERTS_AT_ONCE):
        expert = first + tl.arange(0, _EXPERTS_AT_ONCE)
        ended += ((expert < experts) & (tl.load(schedule + _STARTS + 1 + expert, expert < experts, 0) <= row)).to(
            tl.int32
        )
    return tl.sum(ended).to(tl.int64)


@triton.jit
def count_tiles(schedule: tl.tensor, columns: tl.tensor, BLOCK_N: tl.constexpr) -> tl.tensor:
    return tl.load(schedule + TILE_COUNT) * ((columns - 1) // BLOCK_N + 1)


@triton.jit
def locate_in_group(
    tile: tl.tensor,
    schedule: tl.tensor,
    experts: tl.tensor,
    columns: tl.tensor,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """A tile's expert, its first row, the end of its group, and its first column.

    Tiles that read the same weights are neighbours in this order, so they run together and share one read of memory.
    """
    tiles_n = (columns - 1) // BLOCK_N + 1
    entry = schedule + _STARTS + experts + 1 + 4 * (tile // tiles_n).to(tl.int64)
    expert, first_tile, start, end = tl.load(entry), tl.load(entry + 1), tl.load(entry + 2), tl.load(entry + 3)
    _, row, column = locate(tile - first_tile * tiles_n, end - start, columns, BLOCK_M, BLOCK_N)
    return expert.to(tl.int64), start + row, end, column


@triton.jit(do_not_specialize=["top_k", "weighted"])
def tw_experts_combine(
    rows: tl.tensor,
    positions: tl.tensor,
    scales: tl.tensor,
    out: tl.tensor,
    width: tl.tensor,
    top_k: tl.tensor,
    weighted: tl.tensor,
    CHOICES: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    blocks = tl.cdiv(width, BLOCK)
    piece = tl.program_id(0).to(tl.int64)
    token, column = piece // blocks, span(piece % blocks * BLOCK, BLOCK)
    sums = tl.zeros((BLOCK,), tl.float32)
    for first in range(0, top_k, CHOICES):
        # Unrolled, so that several rows are in flight.
        for choice in tl.static_range(CHOICES):
            chosen = first + choice < top_k
            row = tl.load(positions + token * top_k + first + choice, chosen, 0).to(tl.int64)
            scale = tl.load(scales + row, chosen & (weighted != 0), 1.0)
            sums += tl.load(rows + row * width + column, chosen & (column < width), 0.0).to(tl.float32) * scale
    tl.store(out + token * width + column, sums, column < width)


def combine(rows: Tensor, choices: Choices, out: Tensor, weighted: bool) -> None:
    (tokens, width), top_k = out.shape, choices.positions.shape[1]
    launch = launcher(
        tw_experts_combine, CHOICES=4, BLOCK=_COMBINE.elements, num_warps=target_of(out).warps(_COMBINE.threads)
    )
    grid = (tokens * ceil_div(width, _COMBINE.elements),)
    launch(grid, rows, choices.positions, choices.scales, out, width, top_k, int(weighted))


@triton.jit(do_not_specialize=["parts", "rows"])
def tw_experts_sum_by_choice(
    partials: tl.tensor,
    positions: tl.tensor,
    out: tl.tensor,
    parts: tl.tensor,
    rows: tl.tensor,
    PARTS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    choice = span(tl.program_id(0) * BLOCK, BLOCK)
    row = tl.load(positions + choice, choice < rows, 0)
    sums = tl.zeros((PARTS, BLOCK), tl.float32)
    for first in range(0, parts, PARTS):
        part = span(first, PARTS)[:, None]
        sums += tl.load(partials + part * rows + row[None, :], part < parts, 0.0)
    tl.store(out + choice, tl.sum(sums, 0), choice < rows)


def sum_by_choice(partials: Tensor, choices: Choices, out: Tensor) -> None:
    """Adds up `partials`, (parts, rows), into each row's place in `out`, (T, top_k)."""
    (parts, rows), tile = partials.shape, _SUM_BY_CHOICE
    warps = target_of(out).warps(tile.threads)
    launch = launcher(tw_experts_sum_by_choice, PARTS=_PARTS_AT_ONCE, BLOCK=tile.elements, num_warps=warps)
    launch((ceil_div(rows, tile.elements),), partials, choices.positions, out, parts, rows)


@triton.jit
def tw_experts_gather(
    x: tl.tensor, tokens: tl.tensor, out: tl.tensor, x_stride: tl.tensor, width: tl.tensor, BLOCK: tl.constexpr
) -> None:
    row = tl.program_id(0).to(tl.int64)
    x += tl.load(tokens + row).to(tl.int64) * x_stride
    for first in range(0, width, BLOCK):
        column = first + tl.arange(0, BLOCK)
        tl.store(out + row * width + column, tl.load(x + column, column < width), column < width)


def gather(x: Tensor, tokens: Tensor) -> Tensor:
    out = x.new_empty((tokens.shape[0], x.shape[1]))
    launch = launcher(tw_experts_gather, BLOCK=_GATHER.elements, num_warps=target_of(x).warps(_GATHER.threads))
    launch((tokens.shape[0],), x, tokens, out, x.stride(0), x.shape[1])
    return out
