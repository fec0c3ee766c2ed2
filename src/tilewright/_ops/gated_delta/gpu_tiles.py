"""The tiles of the delta rule's kernels, for each target."""

import functools
from typing import NamedTuple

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
    values: Tile
    keys: Tile
    recurrent: Tile = Tile(32, 128)


_HALF = {
    "sm90": Tiles(128, Tile(32, 128, 3), Tile(32, 128, 3), Tile(64, 128, 2)),
    "nvidia": Tiles(128, Tile(32, 128, 2), Tile(16, 256), Tile(32, 256, 2)),
    "default": Tiles(256, Tile(32, 256), Tile(16, 256), Tile(16, 256)),
}
_FLOAT32 = {"default": Tiles(256, Tile(16, 256), Tile(16, 256), Tile(16, 256))}


@functools.cache
def tiles_for(target: Target, sizes: Sizes, itemsize: int, crowded: bool) -> Tiles:
    tiles = target.pick(_HALF if itemsize == 2 else _FLOAT32)
    most = next_power_of_2(sizes.width)
    return Tiles(tiles.solve_threads, *(tile._replace(columns=min(tile.columns, most)) for tile in tiles[1:]))


def slice_for(target: Target, itemsize: int) -> int:
    """Where both of a product's operands pass through registers, whole rows of keys would spill."""
    return 256 if target.wgmma and itemsize == 2 else 32
