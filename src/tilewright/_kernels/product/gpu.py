"""Plans a product on a GPU, and runs the plan."""

from typing import NamedTuple

from torch import Tensor

from tilewright._kernels.product import gpu_portable, gpu_split
from tilewright._kernels.product.gpu_tiles import loads_widely, suits_hopper
from tilewright._kernels.product.operands import STORE, Epilogue
from tilewright._kernels.product.plans import MatmulTile, Plan
from tilewright._runtime.layout import ceil_div
from tilewright._runtime.targets import Target, target_of

DECODES = False  # whether `b` may be an Operand


class _Tiles(NamedTuple):
    large: MatmulTile
    small: MatmulTile  # for products that would not fill the device
    thin: MatmulTile  # for few rows


# By bytes an element.
_TILES = {
    2: {
        "sm90": _Tiles(
            large=MatmulTile(rows=128, columns=256, depth=64, threads=256, stages=3),
            small=MatmulTile(rows=64, columns=64, depth=64, threads=128, stages=4),
            thin=MatmulTile(rows=16, columns=64, depth=128, threads=128, stages=4),
        ),
        "rdna": _Tiles(
            large=MatmulTile(rows=128, columns=64, depth=32, threads=256, stages=1),
            small=MatmulTile(rows=64, columns=32, depth=32, threads=128, stages=1),
            thin=MatmulTile(rows=16, columns=64, depth=32, threads=128, stages=1),
        ),
        "amd": _Tiles(
            large=MatmulTile(rows=128, columns=128, depth=64, threads=512, stages=2),
            small=MatmulTile(rows=64, columns=64, depth=64, threads=256, stages=2),
            thin=MatmulTile(rows=16, columns=64, depth=64, threads=256, stages=2),
        ),
        "default": _Tiles(
            large=MatmulTile(rows=128, columns=128, depth=32, threads=256, stages=3),
            small=MatmulTile(rows=64, columns=64, depth=32, threads=128, stages=3),
            thin=MatmulTile(rows=16, columns=64, depth=64, threads=128, stages=3),
        ),
    },
    4: {
        "rdna": _Tiles(
            large=MatmulTile(rows=64, columns=64, depth=16, threads=256, stages=1),
            small=MatmulTile(rows=32, columns=32, depth=16, threads=128, stages=1),
            thin=MatmulTile(rows=16, columns=32, depth=16, threads=128, stages=1),
        ),
        "amd": _Tiles(
            large=MatmulTile(rows=128, columns=64, depth=16, threads=256, stages=2),
            small=MatmulTile(rows=32, columns=32, depth=32, threads=256, stages=2),
            thin=MatmulTile(rows=16, columns=64, depth=32, threads=256, stages=2),
        ),
        "blackwell": _Tiles(
            large=MatmulTile(rows=128, columns=64, depth=16, threads=256, stages=3),
            small=MatmulTile(rows=32, columns=64, depth=16, threads=256, stages=3),
            thin=MatmulTile(rows=16, columns=64, depth=32, threads=128, stages=3),
        ),
        "default": _Tiles(
            large=MatmulTile(rows=128, columns=128, depth=16, threads=256, stages=3),
            small=MatmulTile(rows=32, columns=64, depth=16, threads=128, stages=3),
            thin=MatmulTile(rows=16, columns=64, depth=32, threads=128, stages=3),
        ),
    },
}
_SHORTEST_PART = 512
_WORTH_TRANSPOSING = 2048  # columns, over which a copy of the left operand is spread


def plan(a: Tensor, b: Tensor, out: Tensor, epilogue: Epilogue = STORE, split_float32: bool = False) -> Plan:
    """With `split_float32`, `out` is contiguous and there is no epilogue."""
    target = target_of(out)
    if split_float32:
        return Plan("bfloat16x3", "float32 was allowed on the matrix units", target.pick(gpu_split.TILES))
    tiles, (batch, rows, columns) = target.pick(_TILES[a.itemsize]), (1, *out.shape)[-3:]
    if rows <= tiles.thin.rows:
        tile, reason = tiles.thin, "there are few rows"
    elif rows <= tiles.small.rows or 2 * batch * tiles.large.covering(rows, columns) < target.cores:
        tile, reason = tiles.small, "large tiles would not fill the device"
    elif epilogue.bias is None and not epilogue.accumulate and suits_hopper(target, a, b, out):
        from tilewright._kernels.product import gpu_hopper

        return Plan("hopper", "large tiles fill the device, and TMA can load them", gpu_hopper.TILE)
    else:
        tile, reason = tiles.large, "large tiles fill the device"
    if tile.rows >= 64 and not loads_widely(a, b, out):
        # Narrow loads take an address register each.
        tile, reason = tiles.small._replace(depth=min(tiles.small.depth, 32)), "an operand is not aligned"

    # Split-K fills the device with a few long tiles, and shortens each chain of roundings.
    programs, parts = batch * tile.covering(rows, columns), 1
    if batch == 1 and not epilogue.accumulate and out.is_contiguous() and 0 < programs < target.cores:
        parts = min(2 * target.cores // programs, ceil_div(a.shape[-1], _SHORTEST_PART)) or 1
    return Plan("portable", reason, tile, parts)


def multiply(a: Tensor, b: Tensor, out: Tensor, epilogue: Epilogue = STORE, split_float32: bool = False) -> None:
    if not out.numel():
        return
    chosen = plan(a, b, out, epilogue, split_float32)
    assert chosen.tile
    if chosen.kernel == "hopper":
        from tilewright._kernels.product import gpu_hopper

        gpu_hopper.multiply(a, b, out)
    elif chosen.kernel == "bfloat16x3":
        gpu_split.multiply(a, b, out, chosen.tile)
    else:
        a, b = _without_bank_conflicts(a, b, chosen.tile, target_of(out))
        gpu_portable.multiply(a, b, out, epilogue, chosen.tile, chosen.split_k)


def _without_bank_conflicts(a: Tensor, b: Tensor, tile: MatmulTile, target: Target) -> tuple[Tensor, Tensor]:
    """NVIDIA's threads read large float32 tiles from shared memory without them only if K is not the dense axis."""
    if a.itemsize != 4 or target.vendor != "nvidia" or tile.rows < 128:
        return a, b
    a = a.mT.contiguous().mT if b.shape[-1] >= _WORTH_TRANSPOSING and a.stride(-1) == 1 else a
    return a, b if b.stride(-1) == 1 else b.contiguous()
