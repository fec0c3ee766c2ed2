"""The last step of a linear loss's backward, in Triton. Its row kernels are cross_entropy's."""

import triton
import triton.language as tl
from torch import Tensor

from tilewright._kernels.cross_entropy.gpu import cross_entropy_backward, cross_entropy_forward, cross_entropy_reduce
from tilewright._kernels.gpu.launch import launcher
from tilewright._kernels.gpu.tiles import Tile
from tilewright._runtime.layout import ceil_div
from tilewright._runtime.targets import target_of

__all__ = ["cross_entropy_backward", "cross_entropy_forward", "cross_entropy_reduce", "scale_and_round"]

_TILES = {"default": Tile(elements=2048, threads=256)}


@triton.jit
def tw_linear_cross_entropy_scale_and_round(
    sums: tl.tensor, factor: tl.tensor, result: tl.tensor, count: tl.tensor, BLOCK: tl.constexpr
) -> None:
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    total = tl.load(sums + at, at < count)
    # What no token contributed to stays 0 under any factor, such as that of a division by a count of 0.
    tl.store(result + at, tl.where(total == 0.0, 0.0, total * tl.load(factor)), at < count)


def scale_and_round(sums: Tensor, factor: Tensor, result: Tensor) -> None:
    target = target_of(sums)
    block, threads = target.pick(_TILES)
    launch = launcher(tw_linear_cross_entropy_scale_and_round, BLOCK=block, num_warps=target.warps(threads))
    launch((ceil_div(sums.numel(), block),), sums, factor, result, sums.numel())
