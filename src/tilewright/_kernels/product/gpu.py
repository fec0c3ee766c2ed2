"""Plans a product on a GPU, and runs the plan."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from tilewright._kernels.formats import MX_BLOCK
from tilewright._kernels.formats.operand import Operand
from tilewright._kernels.product import gpu_packed, gpu_portable, gpu_split
from tilewright._kernels.product.gpu_packed_sums import decoding_of, suits
from tilewright._kernels.product.gpu_tiles import MOST_TERMS, loads_widely, suits_hopper
from tilewright._kernels.product.operands import STORE, Epilogue, Term
from tilewright._kernels.product.plans import MatmulTile, Plan
from tilewright._runtime.by_layout import by_layout
from tilewright._runtime.layout import ceil_div
from tilewright._runtime.targets import Target, target_of


class _TilesBySize(NamedTuple):
    large: MatmulTile
    small: MatmulTile  # for products that would not fill the device
    thin: MatmulTile  # for few rows


# By bytes an element.
_TILES = {
    2: {
        "sm90": _TilesBySize(
            large=MatmulTile(block_m=128, block_n=256, block_k=64, threads=256, stages=3),
            small=MatmulTile(block_m=64, block_n=64, block_k=64, threads=128, stages=4),
            thin=MatmulTile(block_m=16, block_n=64, block_k=128, threads=128, stages=4),
        ),
        "rdna": _TilesBySize(
            large=MatmulTile(block_m=128, block_n=64, block_k=32, threads=256, stages=1),
            small=MatmulTile(block_m=64, block_n=32, block_k=32, threads=128, stages=1),
            thin=MatmulTile(block_m=16, block_n=64, block_k=32, threads=128, stages=1),
        ),
        "amd": _TilesBySize(
            large=MatmulTile(block_m=128, block_n=128, block_k=64, threads=512, stages=2),
            small=MatmulTile(block_m=64, block_n=64, block_k=64, threads=256, stages=2),
            thin=MatmulTile(block_m=16, block_n=64, block_k=64, threads=256, stages=2),
        ),
        "default": _TilesBySize(
            large=MatmulTile(block_m=128, block_n=128, block_k=32, threads=256, stages=3),
            small=MatmulTile(block_m=64, block_n=64, block_k=32, threads=128, stages=3),
            thin=MatmulTile(block_m=16, block_n=64, block_k=64, threads=128, stages=3),
        ),
    },
    4: {
        "rdna": _TilesBySize(
            large=MatmulTile(block_m=64, block_n=64, block_k=16, threads=256, stages=1),
            small=MatmulTile(block_m=32, block_n=32, block_k=16, threads=128, stages=1),
            thin=MatmulTile(block_m=16, block_n=32, block_k=16, threads=128, stages=1),
        ),
        "amd": _TilesBySize(
            large=MatmulTile(block_m=128, block_n=64, block_k=16, threads=256, stages=2),
            small=MatmulTile(block_m=32, block_n=32, block_k=32, threads=256, stages=2),
            thin=MatmulTile(block_m=16, block_n=64, block_k=32, threads=256, stages=2),
        ),
        "blackwell": _TilesBySize(
            large=MatmulTile(block_m=128, block_n=64, block_k=16, threads=256, stages=3),
            small=MatmulTile(block_m=32, block_n=64, block_k=16, threads=256, stages=3),
            thin=MatmulTile(block_m=16, block_n=64, block_k=32, threads=128, stages=3),
        ),
        "default": _TilesBySize(
            large=MatmulTile(block_m=128, block_n=128, block_k=16, threads=256, stages=3),
            small=MatmulTile(block_m=32, block_n=64, block_k=16, threads=128, stages=3),
            thin=MatmulTile(block_m=16, block_n=64, block_k=32, threads=128, stages=3),
        ),
    },
}
_SHORTEST_SPLIT = 512  # of K
_FEWEST_HOPPER_ROWS, _MOST_DECODED_ROWS = 33, 1024  # of a product with a packed weight
_WORTH_TRANSPOSING = 2048  # columns, over which a copy of the left operand is spread
_PASS_AS_K = 450  # on Hopper, writing a result and reading it again takes as long as this much more K
_VENDOR_WAVE = 0.87  # how well the vendor's tiles fill their waves, less a margin for its calls' host time


def decodes(a: Tensor, b: Operand, epilogue: Epilogue) -> bool:
    """Whether `multiply` should be given `b` as it is, and not expanded."""
    return b.transposed and _decodes(a, b, bool(epilogue.terms))


@by_layout
def _decodes(a: Tensor, b: Operand, has_terms: bool) -> bool:
    if not suits(b):
        return False
    if not _takes_packed_hopper(a, b):
        return gpu_packed.tile_for(len(a), a.dtype, target_of(a)) is not None
    # With more rows, terms gain more by sharing a dense kernel. Terms that are zero must not change the weight's bits.
    return len(a) <= _MOST_DECODED_ROWS or (not has_terms and _rounds_as_expanded(b, a.dtype))


def _takes_packed_hopper(a: Tensor, b: Operand) -> bool:
    target = target_of(a)
    sized = _FEWEST_HOPPER_ROWS <= len(a) < 2**30 and 0 < len(b.data) < 2**30 and b.width < 2**30
    return sized and target.hopper_kernels and decoding_of(b, a.dtype, target).ptx != ""


def _rounds_as_expanded(b: Operand, dtype: torch.dtype) -> bool:
    """Whether the one scale of each element is exact in `dtype`, as the element is."""
    in_groups = b.block_scales is not None and b.block_scales.dtype is dtype and b.block < b.width
    return b.format.block == MX_BLOCK or (in_groups and b.format.element.kind != "table")


@by_layout
def _plan_packed(a: Tensor, b: Operand, out: Tensor) -> Plan:
    if not _takes_packed_hopper(a, b):
        return gpu_packed.plan(a, b, out)
    from tilewright._kernels.product import gpu_packed_hopper

    return gpu_packed_hopper.plan(b, out)


def plan(a: Tensor, b: Tensor | Operand, out: Tensor, epilogue: Epilogue = STORE, split_float32: bool = False) -> Plan:
    """With `split_float32`, `out` is contiguous and there is no epilogue."""
    if isinstance(b, Operand):
        return _plan_packed(a, b, out)
    target = target_of(out)
    if split_float32:
        return Plan("bfloat16x3", "float32 was allowed on the matrix units", target.pick(gpu_split.TILES))
    tiles, (batch, rows, columns) = target.pick(_TILES[a.itemsize]), (1, *out.shape)[-3:]
    if rows <= tiles.thin.block_m:
        tile, reason = tiles.thin, "there are few rows"
    elif rows <= tiles.small.block_m or 2 * batch * tiles.large.covering(rows, columns) < target.cores:
        tile, reason = tiles.small, "large tiles would not fill the device"
    elif epilogue.bias is None and not epilogue.accumulate and suits_hopper(target, a, b, out):
        from tilewright._kernels.product import gpu_hopper

        return Plan("hopper", "large tiles fill the device, and TMA can load them", gpu_hopper.TILE)
    else:
        tile, reason = tiles.large, "large tiles fill the device"
    if tile.block_m >= 64 and not loads_widely(a, b, out):
        # Narrow loads take an address register each.
        tile, reason = tiles.small._replace(block_k=min(tiles.small.block_k, 32)), "an operand is not aligned"

    # Split-K fills the device with a few long tiles, and shortens each chain of roundings.
    programs, split_k = batch * tile.covering(rows, columns), 1
    if batch == 1 and not epilogue.accumulate and out.is_contiguous() and 0 < programs < target.cores:
        split_k = min(2 * target.cores // programs, ceil_div(a.shape[-1], _SHORTEST_SPLIT)) or 1
    return Plan("portable", reason, tile, split_k)


def multiply(
    a: Tensor, b: Tensor | Operand, out: Tensor, epilogue: Epilogue = STORE, split_float32: bool = False
) -> None:
    if not out.numel():
        return
    chosen = plan(a, b, out, epilogue, split_float32)
    assert chosen.tile
    if isinstance(b, Operand):
        if chosen.kernel == "packed":
            return gpu_packed.multiply(a, b, out, epilogue, chosen.tile, chosen.split_k)
        from tilewright._kernels.product import gpu_packed_hopper

        gpu_packed_hopper.multiply(a, b, out, epilogue, chosen.tile, chosen.split_k)
    elif chosen.kernel == "hopper":
        from tilewright._kernels.product import gpu_hopper

        gpu_hopper.multiply(a, b, out)
    elif chosen.kernel == "bfloat16x3":
        gpu_split.multiply(a, b, out, chosen.tile)
    else:
        a, b = _without_bank_conflicts(a, b, chosen.tile, target_of(out))
        gpu_portable.multiply(a, b, out, epilogue, chosen.tile, chosen.split_k)


@by_layout
def plan_sum(terms: tuple[Term, ...], out: Tensor, added: Tensor | None) -> Plan | None:
    """None unless one kernel for all the terms beats a product for each."""
    target, residual = target_of(out), () if added is None else (added,)
    if not target.hopper_kernels or len(terms) > MOST_TERMS or not out.numel():
        return None
    from tilewright._kernels.product.gpu_hopper import TILE

    tiles, size_k = TILE.covering(*out.shape), sum([a.shape[1] for a, _ in terms])
    filled = out.numel() / (ceil_div(tiles, target.cores) * target.cores * TILE.block_m * TILE.block_n)
    if (size_k + TILE.block_k) / filled > size_k / _VENDOR_WAVE + _PASS_AS_K * (len(terms) - 1 + len(residual)):
        return None
    lefts, rights = zip(*terms, strict=True)
    alike = all(x.stride(1) == 1 for x in (*lefts, *residual)) and len({b.stride(1) == 1 for b in rights}) == 1
    if not (alike and suits_hopper(target, out, *lefts, *rights, *residual)):
        return None
    return Plan("hopper sum", "its tiles fill the device, and the terms share their accumulators", TILE)


def add_up(terms: Sequence[Term], residual: Tensor | None, out: Tensor) -> None:
    from tilewright._kernels.product import gpu_hopper_sum

    gpu_hopper_sum.multiply(terms, residual, out)


def _without_bank_conflicts(a: Tensor, b: Tensor, tile: MatmulTile, target: Target) -> tuple[Tensor, Tensor]:
    """NVIDIA's threads read large float32 tiles from shared memory without them only if K is not the dense axis."""
    if a.itemsize != 4 or target.vendor != "nvidia" or tile.block_m < 128:
        return a, b
    a = a.mT.contiguous().mT if b.shape[-1] >= _WORTH_TRANSPOSING and a.stride(-1) == 1 else a
    return a, b if b.stride(-1) == 1 else b.contiguous()
