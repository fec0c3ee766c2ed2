"""The product for every GPU: 16-bit on the matrix units, and float32 exactly, by fused multiply-adds in registers."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from tilewright._kernels.gpu.launch import launcher
from tilewright._kernels.gpu.reductions import sum_partials
from tilewright._kernels.product.gpu_tiles import add_product, batch_strides, locate, span
from tilewright._kernels.product.operands import Epilogue
from tilewright._kernels.product.plans import MatmulTile
from tilewright._runtime.targets import target_of


@triton.jit(do_not_specialize=["accumulate", "parts"])
def tw_matmul(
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


def multiply(a: Tensor, b: Tensor, out: Tensor, epilogue: Epilogue, tile: MatmulTile, parts: int) -> None:
    batch, rows, columns = (1, *out.shape)[-3:]
    sums = out if parts == 1 else out.new_empty((parts, rows, columns), dtype=torch.float32)
    bias = epilogue.bias if epilogue.bias is None else epilogue.bias.contiguous()
    launcher(tw_matmul, **tile.constants(target_of(out)))(
        (batch * tile.covering(rows, columns) * parts,),
        *(a, b, bias, sums),
        *(batch_strides(a), batch_strides(b), batch_strides(sums)[:2]),
        *(rows, columns, a.shape[-1], parts, int(epilogue.accumulate)),
    )
    if parts > 1:
        sum_partials(sums.view(parts, -1), out)
