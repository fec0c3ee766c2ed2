"""Experts on a CPU. The products gather tokens as they pack them; the gating is a pass of its own."""

from dataclasses import dataclass

import torch
from torch import Tensor

from tilewright._kernels.product.operands import Term
from tilewright._ops.experts.routing import check_ids, checked_sizes
from tilewright._ops.experts.terms import GateTerm, halves
from tilewright._runtime.cpu import kernels


@dataclass
class CpuGroups:
    sizes: Tensor  # (E,) int64
    tokens: Tensor | None = None  # each row's token
    positions: Tensor | None = None  # (T, top_k): each choice's row
    scales: Tensor | None = None  # each row's routing weight, float32

    def product(
        self, inputs: tuple[Tensor, ...], weights: tuple[Tensor, ...], out: Tensor, gather: bool = False
    ) -> None:
        if second := len(inputs) == 2:  # it may be the smaller, and the sum so far is rounded
            kernels.grouped_product(self.sizes, inputs[1], None, weights[1], out, False)
        kernels.grouped_product(self.sizes, inputs[0], self.tokens if gather else None, weights[0], out, second)

    def gate(
        self,
        x: Tensor,
        w_gate: Tensor,
        w_up: Tensor,
        hidden: Tensor,
        gate_up: Tensor | None,
        low_rank: GateTerm | None = None,
    ) -> None:
        rows, width = hidden.shape
        gate_up = x.new_empty((rows, 2 * width)) if gate_up is None else gate_up
        gates, ups = halves(gate_up)
        if low_rank:
            low, b_gate, b_up = low_rank
            self.product((x, low), (w_gate, b_gate), gates, True)
            self.product((x, low), (w_up, b_up), ups, True)
        else:
            self.product((x,), (w_gate,), gates, True)
            self.product((x,), (w_up,), ups, True)
        kernels.experts_gate(gate_up, hidden)

    def gate_backward(
        self,
        dy: Tensor,
        weights: Tensor,
        gate_up: Tensor,
        dgate_up: Tensor,
        hidden: Tensor,
        dscales: Tensor | None,
        low_rank: Term | None = None,
    ) -> None:
        # float32, since it is not yet scaled by the routing weight and could overflow float16.
        dhidden = torch.empty_like(hidden, dtype=torch.float32)
        kernels.grouped_product(self.sizes, dy, self.tokens, weights, dhidden, False)
        if low_rank:
            kernels.grouped_product(self.sizes, low_rank.a, None, low_rank.b, dhidden, True)
        by_row = None if self.scales is None else torch.empty_like(self.scales)
        kernels.experts_gate_backward(dhidden, gate_up, self.scales, dgate_up, hidden, by_row)
        if dscales is not None and by_row is not None:
            dscales.copy_(by_row[self.positions])

    def weight_gradient(self, left: Tensor, right: Tensor, out: Tensor, gather_left: bool, gather_right: bool) -> None:
        left_tokens, right_tokens = self.tokens if gather_left else None, self.tokens if gather_right else None
        kernels.grouped_weight_gradient(self.sizes, left, left_tokens, right, right_tokens, out)

    def combine(self, rows: Tensor, out: Tensor, weighted: bool) -> None:
        kernels.experts_combine(rows, self.positions, self.scales if weighted else None, out)


def by_sizes(op: str, sizes: Tensor, x: Tensor, others: tuple[Tensor, ...]) -> CpuGroups:
    return CpuGroups(torch.tensor(checked_sizes(op, sizes, x.shape[0]), device="cpu"))


def by_expert(ids: Tensor, weights: Tensor, x: Tensor, others: tuple[Tensor, ...]) -> CpuGroups:
    experts, rows = others[0].shape[0], ids.numel()
    check_ids(ids, experts)
    tokens, positions = ids.new_empty(rows, dtype=torch.int32), ids.new_empty(ids.shape, dtype=torch.int32)
    sizes, scales = ids.new_zeros(experts, dtype=torch.int64), ids.new_empty(rows, dtype=torch.float32)
    kernels.sort_by_expert(ids.long().contiguous(), weights.float().contiguous(), sizes, tokens, positions, scales)
    return CpuGroups(sizes, tokens, positions, scales)
