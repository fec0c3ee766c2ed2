"""Device functions that Triton kernels share. None needs libdevice, so they run on every target."""

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from tilewright._runtime.launch import launcher
from tilewright._runtime.layout import ceil_div
from tilewright._runtime.targets import target_of


@triton.constexpr_function
def _overlaps_launches() -> bool:
    return not triton.knobs.runtime.interpret and tl.target_info.cuda_capability_geq(9, 0)


@triton.jit
def await_earlier_kernels() -> None:
    """As a kernel's first statement, lets Hopper launch it while the one before is still running.

    That hides a microsecond or two, which counts in a chain of short kernels. No memory may be touched before it.
    """
    if _overlaps_launches():
        gdc_wait()
        gdc_launch_dependents()


@triton.jit
def aligned(length: tl.tensor, MULTIPLE: tl.constexpr) -> tl.tensor:
    """`length` itself, in a form that proves it a multiple of MULTIPLE."""
    return length // MULTIPLE * MULTIPLE


@triton.jit
def sigmoid(x: tl.tensor) -> tl.tensor:
    return 1.0 / (1.0 + tl.exp2(x * -1.4426950408889634))


@triton.jit
def tanh(x: tl.tensor) -> tl.tensor:
    square = x * x
    series = ((-0.00571699115 * square + 0.0206505414) * square - 0.0537434854) * square + 0.133314908
    near_zero = x + x * square * (series * square - 0.333332837)
    far = 1.0 - 2.0 / (tl.exp2(tl.abs(x) * 2.8853900817779268) + 1.0)
    return tl.where(tl.abs(x) < 0.625, near_zero, tl.where(x < 0.0, -far, far))


@triton.jit
def standard_normal(x: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The distribution and density functions. The lower tail is computed directly, so it does not cancel."""
    bell = tl.exp2(x * x * -0.7213475204444817)
    t = 1.0 / (1.0 + 0.28 * tl.abs(x))
    series = ((-0.000401602505 * t - 0.104681425) * t + 0.389409006) * t - 0.238585249
    tail = bell * t * (((series * t + 0.271209359) * t + 0.0663084164) * t + 0.116741464)
    return tl.where(x < 0.0, tail, 1.0 - tail), bell * 0.3989422804014327


@triton.jit(do_not_specialize=["parts"])
def _sum_partials(
    partials: tl.tensor, total: tl.tensor, parts: tl.tensor, width: tl.tensor, PARTS: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    await_earlier_kernels()
    columns = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    sums = tl.zeros((PARTS, BLOCK), tl.float32)
    for first in range(0, parts, PARTS):
        rows = (first + tl.arange(0, PARTS)).to(tl.int64)[:, None]
        sums += tl.load(partials + rows * width + columns[None, :], (rows < parts) & (columns < width)[None, :], 0.0)
    tl.store(total + columns, tl.sum(sums, 0), columns < width)


def sum_partials(partials: torch.Tensor, total: torch.Tensor) -> None:
    """Add up the rows of a contiguous float32 matrix into `total`, in a fixed order."""
    parts, width = partials.shape
    depth, block = (256, 16) if parts > 128 else (32, 128) if parts > 4 else (4, 1024)
    launch = launcher(_sum_partials, PARTS=depth, BLOCK=block, num_warps=target_of(total).warps(256))
    launch((ceil_div(width, block),), partials, total, parts, width)
