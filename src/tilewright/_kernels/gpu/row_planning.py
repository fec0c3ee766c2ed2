"""Launch plans for kernels that reduce each row of a matrix and then write it, as the norms do.

A row that fits in registers is held as CHUNKS blocks, so that a width such as 10,000 does not pay for the 16,384 of one
power of two. A wider one is read twice, in segments. Tiles and segments depend on the width alone, which keeps a row's
bits apart from the batch around it.
"""

from typing import Any, NamedTuple

from tilewright._C import Launcher
from tilewright._kernels.gpu.launch import launcher
from tilewright._kernels.gpu.tiles import Tile
from tilewright._runtime.layout import alignment, ceil_div, next_power_of_2
from tilewright._runtime.targets import Target

MOST_SEGMENTS = 256  # so that one block can merge their sums
_WIDEST_UNSPLIT = 1 << 17  # up to here a forward program reads its whole row again, out of the L2 cache
_SHORTEST_SEGMENT = 1 << 15
_RESIDENT_THREADS = 1024  # what a core surely has registers for
_RESERVED_SHARED_BYTES = 16384  # not for the pipeline's stages


class TileLimits(NamedTuple):
    """What an op's kernels ask of a tile on every target."""

    most_padding: float  # the blocks of a row may hold this many times its width
    smallest_block: int  # blocks are not halved below this to save padding
    most_chunks: int
    most_rows: int
    fewest_per_thread: int  # elements of one chunk
    unaligned_cost: int = 1  # an element of a row whose width is no multiple of 4 counts this many times
    chunked_maxnreg: int = 0  # forward, on NVIDIA: the registers of a thread that holds more than 4 chunks


class Tuning(NamedTuple):
    """One line of a target's table. A backward sets one of the two `resident` fields."""

    widest: int  # this tuning serves rows up to here
    tile: int  # narrow rows are stacked up to about this many elements a program
    per_thread: int  # elements of the tile that a thread holds
    resident_elements: int = 0  # that the programs on one core hold between them
    resident_threads: int = 0  # that are kept busy on one core
    stages: int = 1  # of the backward's pipeline, if shared memory has room
    prefetch_bytes: int = 0  # one more stage if a core would load less than this ahead


class RowPlan(NamedTuple):
    launch: Launcher
    tile_rows: int
    alignment: int  # that the rows' strides must have
    most_programs: int = 0  # backward: the most that are worth starting


class Segments(NamedTuple):
    length: int
    per_row: int


class WideGrid(NamedTuple):
    """A wide backward's programs each take one block of columns down one part of the rows."""

    tiles_across: int
    parts: int


class _RowTile(NamedTuple):
    rows: int
    block: int
    chunks: int
    warps: int


def covering_block(length: int, smallest: int, largest: int, most_padding: float = 1.15) -> int:
    """The largest power of two in this range whose multiples cover `length` with little waste."""
    block = min(next_power_of_2(length), largest)
    while block > smallest and ceil_div(length, block) * block > most_padding * length:
        block //= 2
    return block


def plan_forward(
    kernel: Any, limits: TileLimits, table: dict[str, list[Tuning]], target: Target, width: int, **constants: int
) -> RowPlan | None:
    """One program for each tile of rows; None if they are too wide for registers."""
    if not (tuning := _tuning(table, target, width)):
        return None
    tile = _row_tile(limits, tuning, target, width)
    if limits.chunked_maxnreg and target.vendor == "nvidia" and tile.chunks > 4 and tile.warps <= 16:
        constants["maxnreg"] = limits.chunked_maxnreg
    return RowPlan(_row_launcher(kernel, tile, width, **constants), tile.rows, alignment(width))


def plan_backward(
    kernel: Any,
    limits: TileLimits,
    table: dict[str, list[Tuning]],
    target: Target,
    width: int,
    element_bytes: int,
    **constants: int,
) -> RowPlan | None:
    """Persistent programs that load `element_bytes` for each element; None if the rows are too wide for registers."""
    if not (tuning := _tuning(table, target, width)):
        return None
    tile = _row_tile(limits, tuning, target, width)
    if tuning.resident_threads:
        per_core = max(1, tuning.resident_threads // (tile.warps * target.wave_size))
    else:
        per_core = max(1, round(tuning.resident_elements / (tile.rows * width)))
    column_bytes = per_core * tile.rows * element_bytes
    stages = tuning.stages + ((tuning.stages - 1) * column_bytes * width < tuning.prefetch_bytes)
    most_stages = 1 + (target.shared_memory - _RESERVED_SHARED_BYTES) // (column_bytes * tile.block * tile.chunks)
    launch = _row_launcher(kernel, tile, width, STAGES=min(stages, most_stages), **constants)
    return RowPlan(launch, tile.rows, alignment(width), per_core * target.cores)


def _tuning(table: dict[str, list[Tuning]], target: Target, width: int) -> Tuning | None:
    return next((tuning for tuning in target.pick(table) if width <= tuning.widest), None)


def _row_tile(limits: TileLimits, tuning: Tuning, target: Target, width: int) -> _RowTile:
    whole = next_power_of_2(width)
    block = covering_block(width, max(limits.smallest_block, whole // limits.most_chunks), whole, limits.most_padding)
    chunks = ceil_div(width, block)
    block_cost = block if width % 4 == 0 else block * limits.unaligned_cost
    rows = min(next_power_of_2(max(1, tuning.tile // (block_cost * chunks))), limits.most_rows)
    threads = next_power_of_2(ceil_div(rows * block_cost * chunks, tuning.per_thread))
    return _RowTile(rows, block, chunks, target.warps(min(threads, rows * block_cost // limits.fewest_per_thread)))


def _row_launcher(kernel: Any, tile: _RowTile, width: int, **constants: int) -> Launcher:
    shape = {"ROWS": tile.rows, "BLOCK": tile.block, "CHUNKS": tile.chunks, "ALIGN": alignment(width)}
    return launcher(kernel, **shape, **constants, num_warps=tile.warps)


def segments_of(size: int, shortest: int) -> Segments:
    """Segments that cover `size`, with a length that is a multiple of `shortest`."""
    length = shortest * ceil_div(size, shortest * MOST_SEGMENTS)
    return Segments(length, ceil_div(size, length))


def wide_segments(width: int) -> Segments:
    """The segments of a row that is too wide for registers. Their length is a multiple of every block."""
    return segments_of(width, _WIDEST_UNSPLIT if width <= _WIDEST_UNSPLIT else _SHORTEST_SEGMENT)


def wide_launcher(kernel: Any, table: dict[str, Tile], target: Target, width: int, **constants: int) -> Launcher:
    tile = target.pick(table)
    warps = target.warps(tile.threads)
    return launcher(kernel, BLOCK=tile.elements, ALIGN=alignment(width), **constants, num_warps=warps)


def wide_backward_grid(table: dict[str, Tile], target: Target, rows: int, width: int, groups: int = 1) -> WideGrid:
    """As many parts as fill the device once, since each one adds a row of partial sums."""
    tile = target.pick(table)
    tiles_across = groups * ceil_div(width, tile.elements)
    return WideGrid(tiles_across, max(1, min(rows, _RESIDENT_THREADS // tile.threads * target.cores // tiles_across)))
