"""Launches the grouped products for Hopper."""

from typing import Any

from torch import Tensor

from tilewright._kernels.gpu.launch import launcher
from tilewright._kernels.hopper.gluon import Descriptor
from tilewright._kernels.product.gpu_pipeline import (
    BLOCK_M,
    BLOCK_N,
    SUBTILE,
    StageCounts,
    describe,
    describe_ragged,
    is_row_major,
)
from tilewright._kernels.product.operands import Term
from tilewright._ops.experts import gpu_hopper, gpu_routing
from tilewright._ops.experts.gpu_groups import WIDEST_NARROW, GpuGroups
from tilewright._ops.experts.gpu_sorting import Choices
from tilewright._ops.experts.terms import GateTerm
from tilewright._runtime.layout import ceil_div

_STAGES = StageCounts(mainloop=4, epilogue=2)


def _describe_halves(gate_up: Tensor | None) -> tuple[Descriptor | None, Descriptor | None]:
    if gate_up is None:
        return None, None
    gates, ups = gate_up.chunk(2, 1)
    return describe_ragged(gates), describe_ragged(ups)


def _describe_term(x: Tensor, *weights: Tensor) -> tuple[Descriptor, ...]:
    return describe_ragged(x), *map(describe, weights)


class HopperGroups(GpuGroups):
    def __init__(self, sizes: Tensor, rows: int, operands: tuple[Tensor, ...], choices: Choices | None) -> None:
        super().__init__(sizes, rows, operands, choices)
        self._gathered_from: Tensor | None = None
        self._gathered: Tensor | None = None

    def block_m(self) -> int:
        return BLOCK_M.value

    def _run(self, kernel: Any, weights: Tensor, second_x: Tensor | None, *operands: Any) -> None:
        """For the kernels that take the schedule, their own operands, the sizes of `weights` and `second_x`'s width."""
        (_, size_k, columns), second_k = weights.shape, None if second_x is None else second_x.shape[1]
        launch = launcher(kernel, WEIGHTS_K_MAJOR=not is_row_major(weights), **_STAGES.constants())
        launch((self.target.cores,), self.schedule, *operands, self.experts, columns, size_k, second_k)

    def _by_row(self, x: Tensor) -> Tensor:
        """A copy of each row's token: TMA then feeds every product that reads it."""
        if self.tokens is None:
            return x
        if self._gathered is None or self._gathered_from is not x:
            self._gathered = self._gathered_from = None  # freed first, so that the new copy can take its memory
            self._gathered, self._gathered_from = gpu_routing.gather(x, self.tokens), x
        return self._gathered

    def product(
        self, inputs: tuple[Tensor, ...], weights: tuple[Tensor, ...], out: Tensor, gather: bool = False
    ) -> None:
        if out.shape[1] <= WIDEST_NARROW or out.dtype != inputs[0].dtype:
            super().product(inputs, weights, out, gather)
            return
        first = _describe_term(self._by_row(inputs[0]) if gather else inputs[0], weights[0])
        second_x = inputs[1] if len(inputs) == 2 else None
        second = (None, None) if second_x is None else _describe_term(second_x, weights[1])
        self._run(gpu_hopper.tw_experts_product_hopper, weights[0], second_x, *first, *second, describe_ragged(out))

    def gate(
        self,
        x: Tensor,
        w_gate: Tensor,
        w_up: Tensor,
        hidden: Tensor,
        gate_up: Tensor | None,
        low_rank: GateTerm | None = None,
    ) -> None:
        source = describe_ragged(x) if self.tokens is None else x, self.tokens, x.stride(0)
        low, second = (low_rank.low, _describe_term(*low_rank)) if low_rank else (None, (None, None, None))
        inputs = *source, describe(w_gate), describe(w_up), *second
        outputs = describe_ragged(hidden), *_describe_halves(gate_up)
        self._run(gpu_hopper.tw_experts_gate_hopper, w_gate, low, *inputs, *outputs)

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
        partials = self._partial_dscales(hidden, SUBTILE.value)
        dlow, second = (low_rank.a, _describe_term(*low_rank)) if low_rank else (None, (None, None))
        inputs = *_describe_term(self._by_row(dy), weights), *second, *_describe_halves(gate_up)
        outputs = *_describe_halves(dgate_up), describe_ragged(hidden)
        routing = self.scales, partials, len(hidden)
        self._run(gpu_hopper.tw_experts_gate_backward_hopper, weights, dlow, *inputs, *outputs, *routing)
        self.total_dscales(dscales)

    def weight_gradient(self, left: Tensor, right: Tensor, out: Tensor, gather_left: bool, gather_right: bool) -> None:
        _, rows, columns = out.shape
        if min(rows, columns) <= WIDEST_NARROW or out.dtype != left.dtype:
            super().weight_gradient(left, right, out, gather_left, gather_right)
            return
        left, right = self._by_row(left) if gather_left else left, self._by_row(right) if gather_right else right
        tiles = self.experts * ceil_div(rows, BLOCK_M.value) * ceil_div(columns, BLOCK_N.value)
        launch = launcher(gpu_hopper.tw_experts_weight_gradient_hopper, **_STAGES.constants())
        operands = describe_ragged(left), describe_ragged(right), describe(out)
        launch((self.target.cores,), self.schedule, *operands, tiles, rows, columns)
