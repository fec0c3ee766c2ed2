"""Grouped products in Triton, for every GPU. A program computes one tile, gathering tokens as it loads them."""

import triton
import triton.language as tl

from tilewright._kernels.gpu.activations import swiglu, swiglu_backward
from tilewright._kernels.product.gpu_tiles import add_product, locate, span
from tilewright._ops.experts.gpu_routing import count_tiles, group_bounds, initial_sum, locate_in_group


@triton.jit
def source_rows(tokens: tl.tensor, row: tl.tensor, end: tl.tensor) -> tl.tensor:
    if tokens is not None:
        row = tl.load(tokens + row, row < end, 0).to(tl.int64)
    return row


@triton.jit
def _row_tile(x: tl.tensor, stride: tl.tensor, row: tl.tensor, BLOCK_K: tl.constexpr) -> tl.tensor:
    return x + row[:, None] * stride + tl.arange(0, BLOCK_K)[None, :]


@triton.jit
def _weight_tile(
    weights: tl.tensor, strides: tl.tuple, expert: tl.tensor, column: tl.tensor, BLOCK_K: tl.constexpr
) -> tl.tensor:
    return weights + expert * strides[0] + span(0, BLOCK_K)[:, None] * strides[1] + column[None, :] * strides[2]


@triton.jit
def add_term(
    sums: tl.tensor,
    term: tl.tuple,
    expert: tl.tensor,
    row: tl.tensor,
    row_inside: tl.tensor,
    column: tl.tensor,
    column_inside: tl.tensor,
    BLOCK_K: tl.constexpr,
) -> tl.tensor:
    """`term` is as `term_arguments` gives it."""
    x, weights, x_stride, strides, size_k = term
    left, right = _row_tile(x, x_stride, row, BLOCK_K), _weight_tile(weights, strides, expert, column, BLOCK_K)
    return add_product(sums, left, right, 1, strides[1], row_inside, column_inside, size_k)


@triton.jit
def store_gated(
    hidden: tl.tensor,
    gate_up: tl.tensor,
    gates: tl.tensor,
    ups: tl.tensor,
    row: tl.tensor,
    end: tl.tensor,
    column: tl.tensor,
    columns: tl.tensor,
) -> None:
    inside = (row < end)[:, None] & (column < columns)[None, :]
    tl.store(hidden + row[:, None] * columns + column[None, :], swiglu(gates, ups), inside)
    if gate_up is not None:
        gate_up += row[:, None] * 2 * columns + column[None, :]
        tl.store(gate_up, gates, inside)
        tl.store(gate_up + columns, ups, inside)


@triton.jit(do_not_specialize=["experts"])
def tw_experts_product(
    schedule: tl.tensor,
    tokens: tl.tensor,
    x: tl.tensor,
    weights: tl.tensor,
    x_stride: tl.tensor,
    weight_strides: tl.tuple,
    size_k: tl.tensor,
    second_x: tl.tensor,
    second_weights: tl.tensor,
    second_x_stride: tl.tensor,
    second_strides: tl.tuple,
    second_k: tl.tensor,
    out: tl.tensor,
    experts: tl.tensor,
    columns: tl.tensor,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    """The sum of one or two inputs times their weights. With `tokens`, the first is gathered."""
    if tl.program_id(0) >= count_tiles(schedule, columns, BLOCK_N):
        return
    expert, first_row, end, first_column = locate_in_group(
        tl.program_id(0), schedule, experts, columns, BLOCK_M, BLOCK_N
    )
    row, column = span(first_row, BLOCK_M), span(first_column, BLOCK_N)
    sums = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    left = _row_tile(x, x_stride, source_rows(tokens, row, end), BLOCK_K)
    right = _weight_tile(weights, weight_strides, expert, column, BLOCK_K)
    sums = add_product(sums, left, right, 1, weight_strides[1], row < end, column < columns, size_k)
    if second_x is not None:
        left = _row_tile(second_x, second_x_stride, row, BLOCK_K)
        right = _weight_tile(second_weights, second_strides, expert, column, BLOCK_K)
        sums = add_product(sums, left, right, 1, second_strides[1], row < end, column < columns, second_k)
    inside = (row < end)[:, None] & (column < columns)[None, :]
    tl.store(out + row[:, None] * columns + column[None, :], sums + initial_sum(schedule), inside)


@triton.jit
def _add_gate_and_up(
    gates: tl.tensor,
    ups: tl.tensor,
    x: tl.tensor,
    w_gate: tl.tensor,
    w_up: tl.tensor,
    gate_stride: tl.tensor,
    up_stride: tl.tensor,
    row_inside: tl.tensor,
    column_inside: tl.tensor,
    size_k: tl.tensor,
) -> tuple[tl.tensor, tl.tensor]:
    """As `add_product`, for two right operands that share the left one."""
    BLOCK_K: tl.constexpr = x.shape[1]
    k = tl.arange(0, BLOCK_K)
    for done in range(0, size_k, BLOCK_K):
        left = tl.load(x, row_inside[:, None] & (k < size_k - done)[None, :], 0.0)
        weight_inside = (k < size_k - done)[:, None] & column_inside[None, :]
        gates = tl.dot(left, tl.load(w_gate, weight_inside, 0.0), gates, input_precision="ieee")
        ups = tl.dot(left, tl.load(w_up, weight_inside, 0.0), ups, input_precision="ieee")
        x += BLOCK_K
        w_gate += tl.cast(gate_stride, tl.int64) * BLOCK_K
        w_up += tl.cast(up_stride, tl.int64) * BLOCK_K
    return gates, ups


@triton.jit(do_not_specialize=["experts"])
def tw_experts_gate(
    schedule: tl.tensor,
    x: tl.tensor,
    tokens: tl.tensor,
    w_gate: tl.tensor,
    w_up: tl.tensor,
    hidden: tl.tensor,
    gate_up: tl.tensor,
    x_stride: tl.tensor,
    gate_strides: tl.tuple,
    up_strides: tl.tuple,
    experts: tl.tensor,
    columns: tl.tensor,
    size_k: tl.tensor,
    low: tl.tensor,
    b_gate: tl.tensor,
    b_up: tl.tensor,
    b_gate_strides: tl.tuple,
    b_up_strides: tl.tuple,
    rank: tl.tensor,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    if tl.program_id(0) >= count_tiles(schedule, columns, BLOCK_N):
        return
    expert, first_row, end, first_column = locate_in_group(
        tl.program_id(0), schedule, experts, columns, BLOCK_M, BLOCK_N
    )
    row, column = span(first_row, BLOCK_M), span(first_column, BLOCK_N)
    x = _row_tile(x, x_stride, source_rows(tokens, row, end), BLOCK_K)
    w_gate = _weight_tile(w_gate, gate_strides, expert, column, BLOCK_K)
    w_up = _weight_tile(w_up, up_strides, expert, column, BLOCK_K)
    gates, ups = tl.zeros((BLOCK_M, BLOCK_N), tl.float32), tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    gates, ups = _add_gate_and_up(
        gates, ups, x, w_gate, w_up, gate_strides[1], up_strides[1], row < end, column < columns, size_k
    )
    if low is not None:
        low = _row_tile(low, rank, row, BLOCK_K)
        b_gate = _weight_tile(b_gate, b_gate_strides, expert, column, BLOCK_K)
        b_up = _weight_tile(b_up, b_up_strides, expert, column, BLOCK_K)
        gates, ups = _add_gate_and_up(
            gates, ups, low, b_gate, b_up, b_gate_strides[1], b_up_strides[1], row < end, column < columns, rank
        )
    store_gated(hidden, gate_up, gates, ups, row, end, column, columns)


@triton.jit(do_not_specialize=["experts", "rows"])
def tw_experts_gate_backward(
    schedule: tl.tensor,
    dy: tl.tensor,
    tokens: tl.tensor,
    scales: tl.tensor,
    weights: tl.tensor,
    gate_up: tl.tensor,
    dgate_up: tl.tensor,
    scaled_hidden: tl.tensor,
    partial_dscales: tl.tensor,
    dy_stride: tl.tensor,
    weight_strides: tl.tuple,
    experts: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    size_k: tl.tensor,
    dlow: tl.tensor,
    a: tl.tensor,
    dlow_stride: tl.tensor,
    a_strides: tl.tuple,
    rank: tl.tensor,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    if tl.program_id(0) >= count_tiles(schedule, columns, BLOCK_N):
        return
    expert, first_row, end, first_column = locate_in_group(
        tl.program_id(0), schedule, experts, columns, BLOCK_M, BLOCK_N
    )
    row, column = span(first_row, BLOCK_M), span(first_column, BLOCK_N)
    left = _row_tile(dy, dy_stride, source_rows(tokens, row, end), BLOCK_K)
    right = _weight_tile(weights, weight_strides, expert, column, BLOCK_K)
    dhidden = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    dhidden = add_product(dhidden, left, right, 1, weight_strides[1], row < end, column < columns, size_k)
    if dlow is not None:
        left, right = _row_tile(dlow, dlow_stride, row, BLOCK_K), _weight_tile(a, a_strides, expert, column, BLOCK_K)
        dhidden = add_product(dhidden, left, right, 1, a_strides[1], row < end, column < columns, rank)

    inside = (row < end)[:, None] & (column < columns)[None, :]
    gate_at = row[:, None] * 2 * columns + column[None, :]
    gates = tl.load(gate_up + gate_at, inside, 0.0).to(tl.float32)
    ups = tl.load(gate_up + gate_at + columns, inside, 0.0).to(tl.float32)
    scale = 1.0 if scales is None else tl.load(scales + row, row < end, 0.0)[:, None]
    dgate, dup, hidden = swiglu_backward(gates, ups, dhidden * scale)
    tl.store(dgate_up + gate_at, dgate, inside)
    tl.store(dgate_up + gate_at + columns, dup, inside)
    tl.store(scaled_hidden + row[:, None] * columns + column[None, :], hidden * scale, inside)
    if scales is not None:
        tl.store(partial_dscales + first_column // BLOCK_N * rows + row, tl.sum(dhidden * hidden, 1), row < end)


@triton.jit
def tw_experts_weight_gradient(
    schedule: tl.tensor,
    left: tl.tensor,
    left_tokens: tl.tensor,
    right: tl.tensor,
    right_tokens: tl.tensor,
    out: tl.tensor,
    left_stride: tl.tensor,
    right_stride: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    """One tile of `left.T @ right` over an expert's group."""
    expert, first_row, first_column = locate(tl.program_id(0), rows, columns, BLOCK_M, BLOCK_N)
    row, column = span(first_row, BLOCK_M)[:, None], span(first_column, BLOCK_N)[None, :]
    start, end = group_bounds(schedule, expert)
    sums = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for first in range(start, end, BLOCK_K):
        k = span(first, BLOCK_K)
        left_at = source_rows(left_tokens, k, end)[None, :] * left_stride + row
        right_at = source_rows(right_tokens, k, end)[:, None] * right_stride + column
        left_tile = tl.load(left + left_at, (k < end)[None, :] & (row < rows), 0.0)
        right_tile = tl.load(right + right_at, (k < end)[:, None] & (column < columns), 0.0)
        sums = tl.dot(left_tile, right_tile, sums, input_precision="ieee")
    out += (expert * rows + row) * columns + column
    tl.store(out, sums + initial_sum(schedule), (row < rows) & (column < columns))
