"""Launches the grouped products for Hopper."""

from typing import Any

from torch import Tensor

from tilewright._kernels.gpu.launch import launcher
from tilewright._kernels.product.gpu_pipeline import COLUMNS, SIDE, Shape, is_dense_along_rows, ragged_squares, squares
from tilewright._ops.experts import gpu_hopper
from tilewright._ops.experts.gpu_plan import Plan
from tilewright._ops.experts.gpu_routing import Choices, gather
from tilewright._runtime.layout import ceil_div

ROWS = Shape(stages=4, buffers=2)
WEIGHT_GRADIENT = Shape(stages=3, buffers=4)  # shallow products, bound by their writes


def _halves(gate_up: Tensor | None) -> list[Any]:
    return [None, None] if gate_up is None else [ragged_squares(half) for half in gate_up.chunk(2, 1)]


class HopperPlan(Plan):
    def __init__(self, sizes: Tensor, rows: int, operands: tuple[Tensor, ...], choices: Choices | None) -> None:
        super().__init__(sizes, rows, operands, choices)
        self._gathered: tuple[Tensor, Tensor] | None = None  # the latest source and its rows

    def tile_rows(self) -> int:
        return ROWS.slices * SIDE.value

    def _run(self, kernel: Any, shape: Shape, weights: Tensor, *arguments: Any) -> None:
        _, depth, columns = weights.shape
        launch = launcher(kernel, ALONG=not is_dense_along_rows(weights), **shape.constants())
        launch((self.target.cores,), self.schedule, *arguments, self.experts, columns, depth)

    def _by_row(self, x: Tensor) -> Tensor:
        """A copy of each row's token, for the backward: the copy engine then feeds every product that reads it."""
        if self.tokens is None:
            return x
        if self._gathered is None or self._gathered[0] is not x:
            self._gathered = None  # freed first, so that the new copy can take its memory
            self._gathered = x, gather(x, self.tokens)
        return self._gathered[1]

    def product(self, inputs: tuple[Tensor, ...], weights: tuple[Tensor, ...], out: Tensor) -> None:
        terms = [
            described for x, w in zip(inputs, weights, strict=True) for described in (ragged_squares(x), squares(w))
        ]
        self._run(gpu_hopper.product, ROWS, weights[0], *[*terms, None, None][:4], ragged_squares(out))

    def gate(self, x: Tensor, w_gate: Tensor, w_up: Tensor, hidden: Tensor, gate_up: Tensor | None) -> None:
        source = ragged_squares(x) if self.tokens is None else x, self.tokens, x.stride(0)
        outputs = ragged_squares(hidden), *_halves(gate_up)
        self._run(gpu_hopper.gate, ROWS, w_gate, *source, squares(w_gate), squares(w_up), *outputs)

    def gate_backward(
        self, dy: Tensor, weights: Tensor, gate_up: Tensor, dgate_up: Tensor, hidden: Tensor, dscales: Tensor | None
    ) -> None:
        partials = self._partial_dscales(hidden, SIDE.value)
        inputs = ragged_squares(self._by_row(dy)), squares(weights), *_halves(gate_up)
        outputs = *_halves(dgate_up), ragged_squares(hidden)
        self._run(gpu_hopper.gate_backward, ROWS, weights, *inputs, *outputs, self.scales, partials, len(hidden))
        self._total_dscales(partials, dscales)

    def weight_gradient(self, left: Tensor, right: Tensor, out: Tensor, gather_left: bool, gather_right: bool) -> None:
        left, right = self._by_row(left) if gather_left else left, self._by_row(right) if gather_right else right
        _, rows, columns = out.shape
        tiles = self.experts * ceil_div(rows, WEIGHT_GRADIENT.slices * SIDE.value) * ceil_div(columns, COLUMNS.value)
        launch = launcher(gpu_hopper.weight_gradient, **WEIGHT_GRADIENT.constants())
        operands = ragged_squares(left), ragged_squares(right), squares(out)
        launch((self.target.cores,), self.schedule, *operands, tiles, rows, columns)
