"""Which Triton kernels take a call, and the portable ones' tiles for each target."""

import functools
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from tilewright._runtime.layout import next_power_of_2
from tilewright._runtime.targets import Target

HOPPER_FROM = 2**33  # elements of q times keys seen; below it, the slower launch costs more than the kernels save


def suits_hopper(q: Tensor, v: Tensor, sequences: int, keys: int) -> bool:
    """Whether (B, H, S, D) operands in which a query sees up to `keys` keys fit the Hopper kernels and fill them."""
    batch, heads, queries, width = q.shape
    return (
        batch * heads * queries * width * keys >= HOPPER_FROM
        and q.dtype != torch.float32
        and all(size <= 128 and size % 8 == 0 for size in (width, v.shape[3]))
        and 0 < 96 * sequences <= batch * queries < 2**28 // heads
    )


def is_aligned(x: Tensor) -> bool:
    """Whether every row of a (B, H, S, D) tensor is dense, its own, and on a 16-byte boundary."""
    batch, head, token, column = x.stride()
    if not (column == 1 and batch and head and token and batch % 8 == head % 8 == token % 8 == 0):
        return False
    return torch.compiler.is_compiling() or x.storage_offset() % 8 == 0


class Tiles(NamedTuple):
    block: int  # rows that a program owns
    step: int  # rows of the other side that it takes at a time
    warps: int
    stages: int
    chunk: int = 0  # columns of a head multiplied at a time; 0 for all


Kernel = Literal["forward", "decode", "queries", "keys"]
T = Tiles

# Each entry has the tiles for head sizes up to 64, 128 and 256. Those for sm90 were timed; the rest only fit.
_HALF = {
    "sm90": {
        "forward": (T(64, 64, 4, 3), T(128, 64, 8, 3), T(64, 32, 8, 2)),
        "decode": (T(16, 128, 4, 3), T(16, 128, 4, 3), T(16, 64, 4, 3)),
        "queries": (T(64, 64, 4, 3), T(64, 64, 4, 2), T(64, 32, 8, 2)),
        "keys": (T(64, 32, 4, 4), T(64, 32, 4, 3), T(32, 16, 8, 2)),
    },
    "nvidia": {
        "forward": (T(64, 64, 4, 2), T(64, 32, 4, 2), T(32, 16, 4, 1)),
        "decode": (T(16, 64, 4, 2), T(16, 32, 4, 2), T(16, 16, 4, 2)),
        "queries": (T(64, 32, 4, 2), T(32, 32, 4, 1), T(16, 16, 4, 1)),
        "keys": (T(64, 32, 4, 2), T(32, 32, 4, 1), T(16, 16, 4, 1)),
    },
    "amd": {
        "forward": (T(64, 32, 4, 1), T(64, 16, 8, 1), T(16, 16, 4, 1, 64)),
        "decode": (T(16, 64, 4, 1), T(16, 32, 4, 1), T(16, 16, 4, 1, 64)),
        "queries": (T(64, 16, 4, 1), T(32, 16, 4, 1, 32), T(32, 16, 8, 1, 32)),
        "keys": (T(64, 16, 8, 1), T(32, 16, 4, 1, 32), T(32, 16, 8, 1, 32)),
    },
}
_HALF["cdna"] = {
    "forward": (T(128, 64, 4, 1), T(128, 32, 4, 1), T(64, 16, 4, 1)),
    "decode": (T(16, 32, 4, 1), T(16, 32, 4, 1), T(16, 32, 4, 1)),
    "queries": (T(64, 64, 4, 1), T(64, 32, 4, 1), T(32, 16, 4, 1)),
    "keys": (T(64, 16, 4, 1), T(64, 16, 4, 1), T(32, 16, 4, 1)),
}
_FLOAT32 = (T(32, 32, 8, 1, 16), T(32, 32, 8, 1, 16), T(16, 16, 8, 1, 16))


@functools.cache
def tiles_for(target: Target, kernel: Kernel, width: int, item_size: int, plain: bool) -> Tiles:
    """`width` is the larger head size. Scores that are not `plain` need more registers."""
    size = max(next_power_of_2(width) // 64, 1).bit_length() - 1
    if item_size == 4:
        return _FLOAT32[size]._replace(block=16) if kernel == "decode" else _FLOAT32[size]
    tiles = target.pick(_HALF)[kernel][size]
    return tiles if plain else tiles._replace(step=max(16, tiles.step // 2))
