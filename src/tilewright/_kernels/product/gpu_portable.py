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


@triton.jit(do_not_specialize=["accumulate", "split_k"])
def tw_matmul_portable(
    a: tl.tensor,
    b: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    a_strides: tl.tuple,
    b_strides: tl.tuple,
    out_strides: tl.tuple,
    rows: tl.tensor,
    columns: tl.tensor,
    size_k: tl.tensor,
    split_k: tl.tensor,
    accumulate: tl.tensor,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    """One tile. With `split_k`, each split takes a share of K and writes its own matrix of `out`."""
    matrix, first_row, first_column = locate(tl.program_id(0), rows, columns, BLOCK_M, BLOCK_N)
    batch, split = matrix // split_k, matrix % split_k
    share = tl.cdiv(size_k, split_k * BLOCK_K) * BLOCK_K
    row, column, k = span(first_row, BLOCK_M), span(first_column, BLOCK_N), span(split * share, BLOCK_K)
    sums = add_product(
        tl.zeros((BLOCK_M, BLOCK_N), tl.float32),
        a + batch * a_strides[0] + row[:, None] * a_strides[1] + k[None, :] * a_strides[2],
        b + batch * b_strides[0] + k[:, None] * b_strides[1] + column[None, :] * b_strides[2],
        a_strides[2],
        b_strides[1],
        row < rows,
        column < columns,
        tl.minimum(share, size_k - split * share).to(share.dtype),
    )
    if bias is not None:
        sums += tl.load(bias + column, (column < columns) & (split == 0), 0.0).to(tl.float32)[None, :]
    out += matrix * out_strides[0] + row[:, None] * out_strides[1] + column[None, :]
    inside = (row < rows)[:, None] & (column < columns)[None, :]
    if accumulate:
        sums += tl.load(out, inside, 0.0).to(tl.float32)
    tl.store(out, sums, inside)


def multiply(a: Tensor, b: Tensor, out: Tensor, epilogue: Epilogue, tile: MatmulTile, split_k: int) -> None:
    batch, rows, columns = (1, *out.shape)[-3:]
    sums = out if split_k == 1 else out.new_empty((split_k, rows, columns), dtype=torch.float32)
    bias = epilogue.bias if epilogue.bias is None else epilogue.bias.contiguous()
    launcher(tw_matmul_portable, **tile.constants(target_of(out)))(
        (batch * tile.covering(rows, columns) * split_k,),
        *(a, b, bias, sums),
        *(batch_strides(a), batch_strides(b), batch_strides(sums)[:2]),
        *(rows, columns, a.shape[-1], split_k, int(epilogue.accumulate)),
    )
    if split_k > 1:
        sum_partials(sums.view(split_k, -1), out)
