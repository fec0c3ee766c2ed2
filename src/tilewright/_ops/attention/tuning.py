"""Tile sizes of the portable Triton kernels, for each target."""

import functools
from typing import Literal, NamedTuple

from tilewright._runtime.layout import next_power_of_2
from tilewright._runtime.targets import Target


class Tiles(NamedTuple):
    block: int  # rows that a program owns
    step: int  # rows of the other side that it takes at a time
    warps: int
    stages: int
    chunk: int = 0  # columns of a head multiplied at a time; 0 for all


Kernel = Literal["forward", "decode", "queries", "keys"]
T = Tiles

# Each entry has the tiles for head sizes up to 64, 128 and 256.
_HALF = {
    "sm90": {
        "forward": (T(64, 64, 4, 3), T(64, 64, 4, 3), T(64, 32, 4, 2)),
        "decode": (T(16, 64, 4, 3), T(16, 64, 4, 3), T(16, 32, 4, 3)),
        "queries": (T(64, 64, 4, 3), T(64, 64, 4, 2), T(64, 32, 8, 2)),
        "keys": (T(64, 64, 4, 3), T(64, 32, 4, 3), T(32, 32, 8, 2)),
    },
    "nvidia": {
        "forward": (T(64, 64, 4, 2), T(64, 32, 4, 2), T(32, 16, 4, 1)),
        "decode": (T(16, 64, 4, 2), T(16, 32, 4, 2), T(16, 16, 4, 2)),
        "queries": (T(64, 32, 4, 2), T(32, 32, 4, 1), T(16, 16, 4, 1)),
        "keys": (T(64, 32, 4, 2), T(32, 32, 4, 1), T(16, 16, 4, 1)),
    },
    "amd": {
        "forward": (T(64, 32, 4, 1), T(64, 16, 4, 1), T(16, 16, 4, 1)),
        "decode": (T(16, 64, 4, 1), T(16, 32, 4, 1), T(16, 16, 4, 1)),
        "queries": (T(64, 16, 4, 1), T(32, 16, 4, 1), T(16, 16, 4, 1)),
        "keys": (T(64, 16, 4, 1), T(32, 16, 4, 1), T(16, 16, 4, 1)),
    },
}
_FLOAT32 = (T(32, 32, 4, 1), T(32, 16, 8, 1), T(16, 16, 8, 1))


@functools.cache
def tiles_for(target: Target, kernel: Kernel, width: int, item_size: int, plain: bool) -> Tiles:
    """`width` is the larger head size. Scores that are not `plain` need more registers."""
    size = max(next_power_of_2(width) // 64, 1).bit_length() - 1
    if item_size == 4:
        return _FLOAT32[size]._replace(block=16) if kernel == "decode" else _FLOAT32[size]
    tiles = target.pick(_HALF)[kernel][size]
    return tiles if plain or kernel == "decode" else tiles._replace(step=max(16, tiles.step // 2))
