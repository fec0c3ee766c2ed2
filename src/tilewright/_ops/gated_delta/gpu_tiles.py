"""The tiles of the delta rule's kernels, for each target."""

import functools
from typing import Any, NamedTuple

import triton

from tilewright._ops.gated_delta.gpu_places import Sizes
from tilewright._runtime.layout import next_power_of_2
from tilewright._runtime.targets import Target


class Tile(NamedTuple):
    columns: int  # of the values and the state, at a time
    threads: int
    stages: int = 1


class Tiles(NamedTuple):
    solve_threads: int
    scan: Tile
    crowded_scan: Tile  # the backward's, when the states would fill the GPU several times over
    values: Tile
    keys: Tile
    recurrent: Tile = Tile(32, 128)
    solve_registers: int = 0  # a limit, to fit more programs on a multiprocessor


_CROWDED = Tile(64, 128 if triton.__version__.startswith(("3.6.", "3.7.", "3.8.")) else 256, 3)  # 3.9 would spill
_HALF = {
    "sm90": Tiles(128, Tile(32, 128, 3), _CROWDED, Tile(16, 128, 3), Tile(64, 128, 2), solve_registers=168),
    "nvidia": Tiles(128, Tile(32, 128, 2), Tile(32, 128, 2), Tile(32, 128), Tile(32, 256, 2)),
    "default": Tiles(256, Tile(32, 256), Tile(32, 256), Tile(16, 256), Tile(16, 256)),
}
_NARROW = Tiles(256, Tile(16, 256), Tile(16, 256), Tile(16, 256), Tile(16, 256))
# For keys of more than 128 elements. These have only been chosen not to spill.
_WIDE_HALF = {"blackwell": _NARROW._replace(values=Tile(32, 256)), "default": _NARROW}
_WIDE_FLOAT32 = {
    "sm100": _NARROW._replace(scan=Tile(16, 256, 2), crowded_scan=Tile(16, 256, 2)),
    "nvidia": _NARROW._replace(scan=Tile(16, 512), crowded_scan=Tile(16, 512)),
    "default": _NARROW._replace(keys=Tile(16, 512)),
}


@functools.cache
def tiles_for(target: Target, sizes: Sizes, itemsize: int) -> Tiles:
    if sizes.keys <= 128:
        tiles = target.pick(_HALF) if itemsize == 2 else _NARROW
    else:
        tiles = target.pick(_WIDE_HALF if itemsize == 2 else _WIDE_FLOAT32)
    if sizes.keys < 128:  # the limit would spill too much
        tiles = tiles._replace(solve_registers=0)
    most = next_power_of_2(sizes.width)
    narrowed: Any = {
        name: tile._replace(columns=min(tile.columns, most))
        for name, tile in tiles._asdict().items()
        if isinstance(tile, Tile)
    }
    return tiles._replace(**narrowed)


@functools.cache
def sizes_for(target: Target, key_width: int, width: int, chunk: int, itemsize: int) -> Sizes:
    """Where both of a product's operands pass through registers, whole rows of keys would spill."""
    keys = next_power_of_2(key_width)
    # On RDNA each half of a wave holds its own copy of them.
    band = min(keys, 128 if itemsize == 2 and target.family != "rdna" else 32)
    if target.wgmma and itemsize == 2 and keys <= 128:
        return Sizes(key_width, width, keys, chunk, band, slice=keys)
    return Sizes(key_width, width, keys, chunk, band, slice=min(keys // 2, 32) if target.vendor == "amd" else 32)
