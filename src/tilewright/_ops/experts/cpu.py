"""Experts on a CPU. The products gather tokens as they pack them; the gating is a pass of its own."""

from dataclasses import dataclass

import torch
from torch import Tensor

from tilewright._kernels.formats.cpu_decode import packed_arguments
from tilewright._kernels.formats.operand import check_permutation
from tilewright._kernels.product.notes import note_unrounded
from tilewright._kernels.product.operands import Term
from tilewright._ops.experts.gating import SWIGLU, Gating
from tilewright._ops.experts.routing import check_ids, checked_sizes
from tilewright._ops.experts.stacks import Stack
from tilewright._ops.experts.terms import GateTerm, halves
from tilewright._runtime import scope
from tilewright._runtime.cpu import kernels


@dataclass
class CpuGroups:
    sizes: Tensor  # (E,) int64
    tokens: Tensor | None = None  # each row's token
    positions: Tensor | None = None  # (T, top_k): each choice's row
    scales: Tensor | None = None  # each row's routing weight, float32

    def _multiply(self, x: Tensor, gather: bool, weights: Stack, out: Tensor, accumulate: bool) -> None:
        tokens = self.tokens if gather else None
        if isinstance(weights, Tensor):
            kernels.grouped_product(self.sizes, x, tokens, weights, out, accumulate)
            return
        if scope.this_thread.records:
            note_unrounded(x, weights.of_experts(0))
        stored, order = out, weights.permutation
        if order is not None:
            check_permutation("experts", order[self.sizes > 0])
            if weights.transposed:
                x, tokens = self._reordered(x if tokens is None else x[tokens], order), None
            else:
                stored = self._reordered(out, order)
        right = weights.transposed, *packed_arguments(weights)
        kernels.grouped_product_packed(self.sizes, x, tokens, stored, accumulate, *right)
        if order is not None and stored is not out:
            out.copy_(self._reordered(stored, order.argsort()))

    def _reordered(self, rows: Tensor, order: Tensor) -> Tensor:
        """Each group's columns in its expert's `order`."""
        result, first = rows.new_empty(rows.shape), 0
        for expert, size in enumerate(self.sizes.tolist()):
            if size:
                torch.index_select(rows[first : first + size], 1, order[expert], out=result[first : first + size])
                first += size
        return result

    def product(
        self, inputs: tuple[Tensor, ...], weights: tuple[Stack, ...], out: Tensor, gather: bool = False
    ) -> None:
        if second := len(inputs) == 2:  # it may be the smaller, and the sum so far is rounded
            self._multiply(inputs[1], False, weights[1], out, False)
        self._multiply(inputs[0], gather, weights[0], out, second)

    def gate(
        self,
        x: Tensor,
        w_gate: Stack,
        w_up: Stack | None,
        hidden: Tensor,
        gate_up: Tensor | None,
        low_rank: GateTerm | None = None,
    ) -> None:
        rows, width = hidden.shape
        gate_up = x.new_empty((rows, 2 * width)) if gate_up is None else gate_up
        gates, ups = halves(gate_up)
        if low_rank:
            self._multiply(low_rank.low, False, low_rank.b_gate, gates, False)
            self._multiply(low_rank.low, False, low_rank.b_up, ups, False)
        self._multiply(x, True, w_gate, gate_up if w_up is None else gates, bool(low_rank))
        if w_up is not None:
            self._multiply(x, True, w_up, ups, bool(low_rank))
        self.activate(gate_up, None, SWIGLU, hidden)

    def gate_backward(
        self,
        dy: Tensor,
        weights: Stack,
        gate_up: Tensor,
        dgate_up: Tensor,
        hidden: Tensor,
        dscales: Tensor | None,
        low_rank: Term | None = None,
    ) -> None:
        # float32, since it is not yet scaled by the routing weight and could overflow float16.
        dhidden = torch.empty_like(hidden, dtype=torch.float32)
        self._multiply(dy, True, weights, dhidden, False)
        if low_rank:
            self._multiply(low_rank.a, False, low_rank.b, dhidden, True)
        self.activate_backward(dhidden, gate_up, SWIGLU, dgate_up, hidden, dscales, dy, None)

    def activate(self, gate_up: Tensor, bias: Tensor | None, gating: Gating, hidden: Tensor) -> None:
        if bias is not None:
            self.add_bias(gate_up, bias)
        kernels.experts_activate(gate_up, hidden, *gating)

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
        by_row = None if self.scales is None else torch.empty_like(self.scales)
        kernels.experts_activate_backward(dhidden, gate_up, self.scales, dgate_up, hidden, by_row, *gating)
        if dscales is not None and by_row is not None:
            if down_bias is not None:
                kernels.experts_add_bias_dots(self.sizes, dy, self.tokens, down_bias, by_row)
            dscales.copy_(by_row[self.positions])

    def add_bias(self, rows: Tensor, bias: Tensor) -> None:
        kernels.experts_add_bias(self.sizes, rows, bias)

    def bias_gradient(self, dy: Tensor, out: Tensor, gather: bool) -> None:
        tokens, scales = (self.tokens, self.scales) if gather else (None, None)
        kernels.experts_bias_gradient(self.sizes, dy, tokens, scales, out)

    def weight_gradient(self, left: Tensor, right: Tensor, out: Tensor, gather_left: bool, gather_right: bool) -> None:
        left_tokens, right_tokens = self.tokens if gather_left else None, self.tokens if gather_right else None
        kernels.grouped_weight_gradient(self.sizes, left, left_tokens, right, right_tokens, out)

    def combine(self, rows: Tensor, out: Tensor, weighted: bool) -> None:
        kernels.experts_combine(rows, self.positions, self.scales if weighted else None, out)


def by_sizes(op: str, sizes: Tensor, x: Tensor, others: tuple[Stack, ...]) -> CpuGroups:
    return CpuGroups(torch.tensor(checked_sizes(op, sizes, x.shape[0]), device="cpu"))


def by_expert(ids: Tensor, weights: Tensor, x: Tensor, others: tuple[Stack, ...]) -> CpuGroups:
    experts, rows = others[0].shape[0], ids.numel()
    check_ids(ids, experts)
    tokens, positions = ids.new_empty(rows, dtype=torch.int32), ids.new_empty(ids.shape, dtype=torch.int32)
    sizes, scales = ids.new_zeros(experts, dtype=torch.int64), ids.new_empty(rows, dtype=torch.float32)
    kernels.sort_by_expert(ids.long().contiguous(), weights.float().contiguous(), sizes, tokens, positions, scales)
    return CpuGroups(sizes, tokens, positions, scales)
