"""Passes over the rows of groups, for the biases and the gates that the products' own epilogues lack."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from tilewright._kernels.gpu.activations import ACTIVATIONS
from tilewright._kernels.gpu.launch import launcher
from tilewright._kernels.gpu.tiles import Tile
from tilewright._kernels.product.gpu_tiles import span
from tilewright._ops.experts import gpu_routing
from tilewright._ops.experts.gating import Gating
from tilewright._ops.experts.gpu_products import source_rows
from tilewright._ops.experts.gpu_routing import expert_of_row, group_bounds, initial_sum
from tilewright._ops.experts.gpu_sorting import Choices
from tilewright._runtime.layout import ceil_div
from tilewright._runtime.targets import Target

_ROW = Tile(elements=1024, threads=128)
_SUM, _ROWS_AT_ONCE = Tile(elements=64, threads=256), 64


@triton.jit
def _load_pairs(
    row: tl.tensor, first: tl.tensor, width: tl.tensor, INTERLEAVED: tl.constexpr, BLOCK: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Some of a row's gates and their ups."""
    if INTERLEAVED:
        at = 2 * first + tl.arange(0, 2 * BLOCK)
        gates, ups = tl.split(tl.reshape(tl.load(row + at, at < 2 * width, 0.0), (BLOCK, 2)))
    else:
        at = first + tl.arange(0, BLOCK)
        gates, ups = tl.load(row + at, at < width, 0.0), tl.load(row + width + at, at < width, 0.0)
    return gates.to(tl.float32), ups.to(tl.float32)


@triton.jit
def _store_pairs(
    row: tl.tensor, first: tl.tensor, width: tl.tensor, gates: tl.tensor, ups: tl.tensor, INTERLEAVED: tl.constexpr
) -> None:
    BLOCK: tl.constexpr = gates.shape[0]
    if INTERLEAVED:
        at = 2 * first + tl.arange(0, 2 * BLOCK)
        tl.store(row + at, tl.reshape(tl.join(gates, ups), (2 * BLOCK,)), at < 2 * width)
    else:
        at = first + tl.arange(0, BLOCK)
        tl.store(row + at, gates, at < width)
        tl.store(row + width + at, ups, at < width)


@triton.jit
def _activated(
    gate: tl.tensor, alpha: tl.tensor, limit: tl.tensor, ACTIVATION: tl.constexpr, LIMIT_ACTIVATED: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The gate's factor of the result, and its slope. The comparisons let NaN through."""
    if not LIMIT_ACTIVATED:
        over = gate > limit
        gate = tl.where(over, limit, gate)
    value, slope = ACTIVATION(alpha * gate)
    value *= 1.0 / alpha
    if LIMIT_ACTIVATED:
        over = value > limit
        value = tl.where(over, limit, value)
    return value, tl.where(over, 0.0, slope)


@triton.jit
def _clamped(up: tl.tensor, limit: tl.tensor) -> tl.tensor:
    return tl.where(up > limit, limit, tl.where(up < -limit, -limit, up))


@triton.jit(do_not_specialize=["experts"])
def tw_experts_activate(
    schedule: tl.tensor,
    experts: tl.tensor,
    gate_up: tl.tensor,
    bias: tl.tensor,
    hidden: tl.tensor,
    width: tl.tensor,
    alpha: tl.tensor,
    limit: tl.tensor,
    up_offset: tl.tensor,
    ACTIVATION: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    LIMIT_ACTIVATED: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    gate_up += row * 2 * width
    if bias is not None:
        bias += expert_of_row(schedule, experts, row) * 2 * width
    for first in range(0, width, BLOCK):
        gates, ups = _load_pairs(gate_up, first, width, INTERLEAVED, BLOCK)
        if bias is not None:
            gate_bias, up_bias = _load_pairs(bias, first, width, INTERLEAVED, BLOCK)
            # Rounded, so that the backward finds each on the same side of the limit.
            gates = (gates + gate_bias).to(hidden.dtype.element_ty).to(tl.float32)
            ups = (ups + up_bias).to(hidden.dtype.element_ty).to(tl.float32)
            _store_pairs(gate_up, first, width, gates, ups, INTERLEAVED)
        value, _ = _activated(gates, alpha, limit, ACTIVATION, LIMIT_ACTIVATED)
        column = first + tl.arange(0, BLOCK)
        tl.store(hidden + row * width + column, value * (_clamped(ups, limit) + up_offset), column < width)


@triton.jit(do_not_specialize=["experts"])
def tw_experts_activate_backward(
    schedule: tl.tensor,
    experts: tl.tensor,
    dhidden: tl.tensor,
    gate_up: tl.tensor,
    scales: tl.tensor,
    dgate_up: tl.tensor,
    scaled_hidden: tl.tensor,
    dscales: tl.tensor,
    tokens: tl.tensor,
    dy: tl.tensor,
    down_bias: tl.tensor,
    dy_stride: tl.tensor,
    columns: tl.tensor,
    width: tl.tensor,
    alpha: tl.tensor,
    limit: tl.tensor,
    up_offset: tl.tensor,
    ACTIVATION: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    LIMIT_ACTIVATED: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    scale = 1.0 if scales is None else tl.load(scales + row)
    sums = tl.zeros((BLOCK,), tl.float32)
    for first in range(0, width, BLOCK):
        column = first + tl.arange(0, BLOCK)
        gates, ups = _load_pairs(gate_up + row * 2 * width, first, width, INTERLEAVED, BLOCK)
        grad = tl.load(dhidden + row * width + column, column < width, 0.0).to(tl.float32)
        value, slope = _activated(gates, alpha, limit, ACTIVATION, LIMIT_ACTIVATED)
        factor, scaled = _clamped(ups, limit) + up_offset, grad * scale
        dups = tl.where(tl.abs(ups) > limit, 0.0, scaled * value)
        _store_pairs(dgate_up + row * 2 * width, first, width, scaled * factor * slope, dups, INTERLEAVED)
        tl.store(scaled_hidden + row * width + column, value * factor * scale, column < width)
        sums += grad * (value * factor)
    if down_bias is not None:
        dy += tl.load(tokens + row).to(tl.int64) * dy_stride
        down_bias += expert_of_row(schedule, experts, row) * columns
        for first in range(0, columns, BLOCK):
            column = first + tl.arange(0, BLOCK)
            bias = tl.load(down_bias + column, column < columns, 0.0).to(tl.float32)
            sums += tl.load(dy + column, column < columns, 0.0).to(tl.float32) * bias
    if dscales is not None:
        tl.store(dscales + row, tl.sum(sums))


@triton.jit(do_not_specialize=["experts"])
def tw_experts_add_bias(
    schedule: tl.tensor, experts: tl.tensor, rows: tl.tensor, bias: tl.tensor, width: tl.tensor, BLOCK: tl.constexpr
) -> None:
    row = tl.program_id(0).to(tl.int64)
    rows += row * width
    bias += expert_of_row(schedule, experts, row) * width
    for first in range(0, width, BLOCK):
        column = first + tl.arange(0, BLOCK)
        values = tl.load(rows + column, column < width).to(tl.float32)
        tl.store(rows + column, values + tl.load(bias + column, column < width).to(tl.float32), column < width)


@triton.jit(do_not_specialize=["experts"])
def tw_experts_bias_gradient(
    schedule: tl.tensor,
    experts: tl.tensor,
    dy: tl.tensor,
    tokens: tl.tensor,
    scales: tl.tensor,
    out: tl.tensor,
    dy_stride: tl.tensor,
    width: tl.tensor,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Some columns of the sum over an expert's group."""
    blocks = tl.cdiv(width, BLOCK)
    expert, column = (tl.program_id(0) // blocks).to(tl.int64), span(tl.program_id(0) % blocks * BLOCK, BLOCK)
    start, end = group_bounds(schedule, expert)
    sums = tl.zeros((ROWS, BLOCK), tl.float32)
    for first in range(start, end, ROWS):
        row = span(first, ROWS)
        at = source_rows(tokens, row, end)[:, None] * dy_stride + column[None, :]
        scale = 1.0 if scales is None else tl.load(scales + row, row < end, 0.0)[:, None]
        sums += tl.load(dy + at, (row < end)[:, None] & (column < width)[None, :], 0.0).to(tl.float32) * scale
    tl.store(out + expert * width + column, tl.sum(sums, 0) + initial_sum(schedule), column < width)


class RowPasses:
    """What dense and packed groups share. `grouped.py` says what each method does."""

    target: Target
    experts: int
    choices: Choices | None

    def any_schedule(self) -> Tensor:
        """The passes read only the groups' bounds, which every schedule has."""
        raise NotImplementedError

    def _pass(self, kernel: object, programs: int, *arguments: object, tile: Tile = _ROW, **constants: object) -> None:
        launch = launcher(kernel, **constants, BLOCK=tile.elements, num_warps=self.target.warps(tile.threads))
        launch((programs,), self.any_schedule(), self.experts, *arguments)

    def _gating_pass(self, kernel: object, hidden: Tensor, gating: Gating, *arguments: object) -> None:
        self._pass(
            kernel,
            hidden.shape[0],
            *(*arguments, hidden.shape[1], gating.alpha, gating.limit, gating.up_offset),
            ACTIVATION=ACTIVATIONS[gating.activation],
            INTERLEAVED=gating.interleaved,
            LIMIT_ACTIVATED=gating.limit_activated,
        )

    def activate(self, gate_up: Tensor, bias: Tensor | None, gating: Gating, hidden: Tensor) -> None:
        self._gating_pass(tw_experts_activate, hidden, gating, gate_up, bias, hidden)

    def activate_backward(
        self,
        dhidden: Tensor,
        gate_up: Tensor,
        gating: Gating,
        dgate_up: Tensor,
        hidden: Tensor,
        dscales: Tensor | None,
        dy: Tensor,
        down_bias: Tensor | None,
    ) -> None:
        choices = self.choices
        scales, by_row = (choices.scales, torch.empty_like(choices.scales)) if choices else (None, None)
        biased = (choices.tokens, dy, down_bias) if choices and down_bias is not None else (None, None, None)
        tensors = dhidden, gate_up, scales, dgate_up, hidden, by_row, *biased
        self._gating_pass(tw_experts_activate_backward, hidden, gating, *tensors, dy.stride(0), dy.shape[1])
        if choices and by_row is not None and dscales is not None:
            gpu_routing.sum_by_choice(by_row[None], choices, dscales)

    def add_bias(self, rows: Tensor, bias: Tensor) -> None:
        self._pass(tw_experts_add_bias, rows.shape[0], rows, bias, rows.shape[1])

    def bias_gradient(self, dy: Tensor, out: Tensor, gather: bool) -> None:
        tokens, scales = (self.choices.tokens, self.choices.scales) if gather and self.choices else (None, None)
        programs, width = self.experts * ceil_div(out.shape[1], _SUM.elements), out.shape[1]
        arguments = dy, tokens, scales, out, dy.stride(0), width
        self._pass(tw_experts_bias_gradient, programs, *arguments, tile=_SUM, ROWS=_ROWS_AT_ONCE)

    def combine(self, rows: Tensor, out: Tensor, weighted: bool) -> None:
        assert self.choices
        gpu_routing.combine(rows, self.choices, out, weighted)
