"""Grouped products that decode their weights in registers. Only the experts that have rows are read."""

import triton
import triton.language as tl

from tilewright._kernels.product.gpu_packed_sums import CHUNK, Weight, sum_tile
from tilewright._kernels.product.gpu_tiles import span
from tilewright._ops.experts.gpu_products import add_term, source_rows, store_gated
from tilewright._ops.experts.gpu_routing import count_tiles, initial_sum, locate_in_group

_RANK_STEP = tl.constexpr(16)


@triton.jit(do_not_specialize=["x_eights", "experts"])
def tw_experts_product_packed(
    schedule: tl.tensor,
    tokens: tl.tensor,
    x: tl.tensor,
    x_eights: tl.tensor,
    weight: Weight,
    out: tl.tensor,
    experts: tl.tensor,
    columns: tl.tensor,
    second_x: tl.tensor,
    second_weights: tl.tensor,
    second_x_stride: tl.tensor,
    second_strides: tl.tuple,
    second_k: tl.tensor,
    DECODING: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    """As `tw_experts_product`. The second product's weights are dense."""
    if tl.program_id(0) >= count_tiles(schedule, columns, BLOCK_N):
        return
    expert, first_row, end, first_column = locate_in_group(
        tl.program_id(0), schedule, experts, columns, BLOCK_M, BLOCK_N
    )
    row, column = span(first_row, BLOCK_M), span(first_column, BLOCK_N)
    left, read = x + source_rows(tokens, row, end) * x_eights * 8, expert * columns + tl.minimum(column, columns - 1)
    sums = sum_tile(left, row < end, weight, read, 0, weight.chunks * CHUNK, DECODING, BLOCK_K)
    if second_x is not None:
        term = second_x, second_weights, second_x_stride, second_strides, second_k
        sums = add_term(sums, term, expert, row, row < end, column, column < columns, _RANK_STEP)
    inside = (row < end)[:, None] & (column < columns)[None, :]
    tl.store(out + row[:, None] * columns + column[None, :], sums + initial_sum(schedule), inside)


@triton.jit(do_not_specialize=["x_eights", "experts"])
def tw_experts_gate_packed(
    schedule: tl.tensor,
    tokens: tl.tensor,
    x: tl.tensor,
    x_eights: tl.tensor,
    w_gate: Weight,
    w_up: Weight,
    hidden: tl.tensor,
    gate_up: tl.tensor,
    experts: tl.tensor,
    columns: tl.tensor,
    low: tl.tensor,
    b_gate: tl.tensor,
    b_up: tl.tensor,
    b_strides: tl.tuple,
    rank: tl.tensor,
    GATE: tl.constexpr,
    UP: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    """As `tw_experts_gate`. Without `UP`, `w_gate` is [gate | up]. Triton 3.6 cannot ask if `w_up` is None."""
    if tl.program_id(0) >= count_tiles(schedule, columns, BLOCK_N):
        return
    expert, first_row, end, first_column = locate_in_group(
        tl.program_id(0), schedule, experts, columns, BLOCK_M, BLOCK_N
    )
    row, column = span(first_row, BLOCK_M), span(first_column, BLOCK_N)
    left, size_k = x + source_rows(tokens, row, end) * x_eights * 8, w_gate.chunks * CHUNK
    if UP is None:  # one pass over K, with each gate beside its up
        both = tl.arange(0, 2 * BLOCK_N)
        read = (2 * expert + both % 2) * columns + tl.minimum(first_column + both // 2, columns - 1)
        sums = sum_tile(left, row < end, w_gate, read, 0, size_k, GATE, BLOCK_K)
        gates, ups = tl.split(tl.reshape(sums, (BLOCK_M, BLOCK_N, 2)))
    else:
        read = expert * columns + tl.minimum(column, columns - 1)
        gates = sum_tile(left, row < end, w_gate, read, 0, size_k, GATE, BLOCK_K)
        ups = sum_tile(left, row < end, w_up, read, 0, size_k, UP, BLOCK_K)
    if low is not None:
        gate_term, up_term = (low, b_gate, rank, b_strides, rank), (low, b_up, rank, b_strides, rank)
        gates = add_term(gates, gate_term, expert, row, row < end, column, column < columns, _RANK_STEP)
        ups = add_term(ups, up_term, expert, row, row < end, column, column < columns, _RANK_STEP)
    store_gated(hidden, gate_up, gates, ups, row, end, column, columns)
