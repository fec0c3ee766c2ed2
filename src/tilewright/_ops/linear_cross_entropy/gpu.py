"""The last step of a linear loss's backward, in Triton. Its row kernels are cross_entropy's."""

import triton
import triton.language as tl
from torch import Tensor

from tilewright._kernels.cross_entropy.gpu import cross_entropy_backward, cross_entropy_forward, cross_entropy_reduce
from tilewright._kernels.gpu.launch import launcher
from tilewright._kernels.gpu.math import aligned
from tilewright._kernels.gpu.tiles import Tile
from tilewright._ops.linear_cross_entropy.gpu_divergence import divergence_rows
from tilewright._runtime.layout import alignment, ceil_div
from tilewright._runtime.targets import target_of

__all__ = [
    "cross_entropy_backward",
    "cross_entropy_forward",
    "cross_entropy_reduce",
    "divergence_rows",
    "scale_and_round",
]

_TILES = {"default": Tile(elements=2048, threads=256)}


@triton.jit(do_not_specialize=["width"])
def tw_linear_cross_entropy_scale_and_round(
    sums: tl.tensor, factor: tl.tensor, result: tl.tensor, width: tl.tensor, BLOCK: tl.constexpr, ALIGN: tl.constexpr
) -> None:
    width = aligned(width, ALIGN)
    tiles_across = tl.cdiv(width, BLOCK)
    row, tile = tl.program_id(0) // tiles_across, tl.program_id(0) % tiles_across
    column = tile.to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    at = row.to(tl.int64) * width + column
    total = tl.load(sums + at, column < width)
    # What no token contributed to stays 0 under any factor, such as that of a division by a count of 0.
    tl.store(result + at, tl.where(total == 0.0, 0.0, total * tl.load(factor + row)), column < width)


def scale_and_round(sums: Tensor, factor: Tensor, result: Tensor) -> None:
    """`factor` has one value, or one for each row of `sums`."""
    if not sums.numel():
        return
    target, rows = target_of(sums), factor.numel()
    (block, threads), width = target.pick(_TILES), sums.numel() // rows
    constants = {"BLOCK": block, "ALIGN": alignment(sums.shape[-1]), "num_warps": target.warps(threads)}
    launch = launcher(tw_linear_cross_entropy_scale_and_round, **constants)
    launch((rows * ceil_div(width, block),), sums, factor, result, width)
