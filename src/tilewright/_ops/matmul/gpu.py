"""Matrix products in Triton: 16-bit on the matrix units, and float32 exactly, by fused multiply-adds in registers."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from tilewright._ops.matmul.gpu_split import split_matmul as split_matmul
from tilewright._ops.matmul.gpu_tiles import Tile, add_product, batch_strides, loads_widely, locate, span, suits_hopper
from tilewright._runtime.gpu_math import sum_partials
from tilewright._runtime.launch import launcher
from tilewright._runtime.layout import ceil_div
from tilewright._runtime.targets import Target, target_of

# By bytes an element: a large tile, a small one for products that would not fill the device, and one for few rows.
_TILES = {
    2: {
        "sm90": (Tile(128, 256, 64, 256, 3), Tile(64, 64, 64, 128, 4), Tile(16, 64, 128, 128, 4)),
        "rdna": (Tile(128, 64, 32, 256, 1), Tile(64, 32, 32, 128, 1), Tile(16, 64, 32, 128, 1)),
        "amd": (Tile(128, 128, 64, 512, 2), Tile(64, 64, 64, 256, 2), Tile(16, 64, 64, 256, 2)),
        "default": (Tile(128, 128, 32, 256, 3), Tile(64, 64, 32, 128, 3), Tile(16, 64, 64, 128, 3)),
    },
    4: {
        "rdna": (Tile(64, 64, 16, 256, 1), Tile(32, 32, 16, 128, 1), Tile(16, 32, 16, 128, 1)),
        "amd": (Tile(128, 64, 16, 256, 2), Tile(32, 32, 32, 256, 2), Tile(16, 64, 32, 256, 2)),
        "blackwell": (Tile(128, 64, 16, 256, 3), Tile(32, 64, 16, 256, 3), Tile(16, 64, 32, 128, 3)),
        "default": (Tile(128, 128, 16, 256, 3), Tile(32, 64, 16, 128, 3), Tile(16, 64, 32, 128, 3)),
    },
}
_SHORTEST_PART = 512
_WORTH_TRANSPOSING = 2048  # columns, over which a copy of the left operand is spread


@triton.jit(do_not_specialize=["accumulate", "parts"])
def _product(
    a: tl.tensor,
    b: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    a_strides: tl.tuple,
    b_strides: tl.tuple,
    out_strides: tl.tuple,
    rows: tl.tensor,
    columns: tl.tensor,
    depth: tl.tensor,
    parts: tl.tensor,
    accumulate: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """One tile. With `parts`, each takes a share of the depth and writes its own matrix of `out`."""
    matrix, first_row, first_column = locate(tl.program_id(0), rows, columns, ROWS, COLUMNS)
    item, part = matrix // parts, matrix % parts
    share = tl.cdiv(depth, parts * DEPTH) * DEPTH
    row, column, k = span(first_row, ROWS), span(first_column, COLUMNS), span(part * share, DEPTH)
    sums = add_product(
        tl.zeros((ROWS, COLUMNS), tl.float32),
        a + item * a_strides[0] + row[:, None] * a_strides[1] + k[None, :] * a_strides[2],
        b + item * b_strides[0] + k[:, None] * b_strides[1] + column[None, :] * b_strides[2],
        a_strides[2],
        b_strides[1],
        row < rows,
        column < columns,
        tl.minimum(share, depth - part * share).to(share.dtype),
    )
    if bias is not None:
        sums += tl.load(bias + column, (column < columns) & (part == 0), 0.0).to(tl.float32)[None, :]
    out += matrix * out_strides[0] + row[:, None] * out_strides[1] + column[None, :]
    inside = (row < rows)[:, None] & (column < columns)[None, :]
    if accumulate:
        sums += tl.load(out, inside, 0.0).to(tl.float32)
    tl.store(out, sums, inside)


def _choose_tile(target: Target, itemsize: int, batch: int, rows: int, columns: int) -> Tile:
    large, small, thin = target.pick(_TILES[itemsize])
    if rows <= thin.rows:
        return thin
    return large if rows > small.rows and 2 * batch * large.covering(rows, columns) >= target.cores else small


def matmul(a: Tensor, b: Tensor, bias: Tensor | None, out: Tensor, accumulate: bool) -> None:
    if not out.numel():
        return
    target, depth = target_of(out), a.shape[-1]
    batch, rows, columns = (1, *out.shape)[-3:]
    tile = _choose_tile(target, a.itemsize, batch, rows, columns)
    plain = bias is None and not accumulate
    if plain and tile.rows >= 128 and suits_hopper(target, a, b, out):
        from tilewright._ops.matmul import gpu_hopper

        return gpu_hopper.matmul(a, b, out)
    if a.itemsize == 4 and target.vendor == "nvidia" and tile.rows >= 128:
        # Threads read float32 operands from shared memory without conflicts only if they are dense across the depth.
        a = a.mT.contiguous().mT if columns >= _WORTH_TRANSPOSING and a.stride(-1) == 1 else a
        b = b if b.stride(-1) == 1 else b.contiguous()
    if tile.rows >= 64 and not loads_widely(a, b, out):
        tile = target.pick(_TILES[a.itemsize])[1]
        tile = tile._replace(depth=min(tile.depth, 32))  # narrow loads take an address register each
    programs = batch * tile.covering(rows, columns)
    # A few deep tiles are cut along the depth, which fills the device and shortens each chain of roundings.
    parts = 1
    if batch == 1 and not accumulate and out.is_contiguous() and programs < target.cores:
        parts = min(2 * target.cores // programs, ceil_div(depth, _SHORTEST_PART)) or 1
    sums = out if parts == 1 else out.new_empty((parts, rows, columns), dtype=torch.float32)
    launcher(_product, **tile.constants(target))(
        (programs * parts,),
        *(a, b, bias if bias is None else bias.contiguous(), sums),
        *(batch_strides(a), batch_strides(b), batch_strides(sums)[:2]),
        *(rows, columns, depth, parts, int(accumulate)),
    )
    if parts > 1:
        sum_partials(sums.view(parts, -1), out)
