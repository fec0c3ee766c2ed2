"""Launches the grouped products that every GPU can run."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from tilewright._kernels.gpu.launch import launcher
from tilewright._kernels.product.gpu_tiles import loads_widely
from tilewright._kernels.product.operands import Term
from tilewright._kernels.product.plans import MatmulTile
from tilewright._ops.experts import gpu_products, gpu_routing
from tilewright._ops.experts.gpu_passes import RowPasses
from tilewright._ops.experts.gpu_sorting import Choices
from tilewright._ops.experts.terms import GateTerm
from tilewright._runtime.layout import ceil_div
from tilewright._runtime.targets import target_of


class _TilesByKernel(NamedTuple):
    """The first three follow one schedule, so they have the same `block_m`."""

    product: MatmulTile
    gate: MatmulTile
    gate_backward: MatmulTile
    weight_gradient: MatmulTile


def _alike(tile: MatmulTile, weight_gradient: MatmulTile | None = None) -> _TilesByKernel:
    """The gating kernels hold two values for each of half as many columns."""
    gated = tile._replace(block_n=tile.block_n // 2)
    return _TilesByKernel(product=tile, gate=gated, gate_backward=gated, weight_gradient=weight_gradient or tile)


_LARGE_GROUPS = {
    "sm90": _alike(MatmulTile(block_m=128, block_n=128, block_k=64, threads=256, stages=3)),
    "rdna": _alike(MatmulTile(block_m=64, block_n=64, block_k=32, threads=256, stages=1)),
    "amd": _alike(MatmulTile(block_m=128, block_n=128, block_k=32, threads=512, stages=2)),
    "default": _alike(MatmulTile(block_m=128, block_n=128, block_k=32, threads=256, stages=3)),
}
# For decoding, where reading the weights is all that takes time.
_SMALL_GROUPS = {
    "sm90": _alike(
        MatmulTile(block_m=16, block_n=64, block_k=128, threads=128, stages=4),
        weight_gradient=MatmulTile(block_m=64, block_n=128, block_k=16, threads=128, stages=2),
    ),
    "rdna": _alike(
        MatmulTile(block_m=16, block_n=64, block_k=32, threads=128, stages=1),
        weight_gradient=MatmulTile(block_m=64, block_n=64, block_k=16, threads=256, stages=1),
    ),
    "default": _alike(
        MatmulTile(block_m=16, block_n=64, block_k=64, threads=128, stages=2),
        weight_gradient=MatmulTile(block_m=64, block_n=64, block_k=16, threads=256, stages=2),
    ),
}
_UNALIGNED = {"default": _alike(MatmulTile(block_m=64, block_n=64, block_k=32, threads=256, stages=1))}
_FLOAT32 = {
    "amd": _alike(MatmulTile(block_m=32, block_n=64, block_k=16, threads=256, stages=1)),
    "default": _alike(MatmulTile(block_m=64, block_n=64, block_k=16, threads=256, stages=2)),
}


# A result as narrow as an adapter's rank would leave most of a usual tile empty.
WIDEST_NARROW, _NARROW_BLOCK = 64, 32
NO_TERM = (None,) * 5


def term_arguments(x: Tensor, weights: Tensor) -> tuple[Any, ...]:
    """One product of a sum, as the kernels take it."""
    return x, weights, x.stride(0), weights.stride(), x.shape[1]


class GpuGroups(RowPasses):
    """Groups of rows with their schedule, on the portable kernels."""

    def __init__(self, sizes: Tensor, rows: int, operands: tuple[Tensor, ...], choices: Choices | None) -> None:
        self.target, self.experts, self.choices = target_of(sizes), sizes.shape[0], choices
        self.sizes, self.tokens = sizes, choices.tokens if choices else None
        self.scales = choices.scales if choices else None
        if operands[0].itemsize == 4:
            table = _FLOAT32
        elif rows <= 16 * self.experts:
            table = _SMALL_GROUPS
        else:
            table = _LARGE_GROUPS if loads_widely(*operands) else _UNALIGNED
        self._partials: Tensor | None = None
        self.tiles = self.target.pick(table)
        self.schedule, self.most_tiles = gpu_routing.make_schedule(sizes, rows, self.block_m())

    def block_m(self) -> int:
        return self.tiles.product.block_m

    def any_schedule(self) -> Tensor:
        return self.schedule

    def _launch(self, kernel: Any, tile: MatmulTile, columns: int, *arguments: Any) -> None:
        grid = (self.most_tiles * ceil_div(columns, tile.block_n),)
        launcher(kernel, **tile.constants(self.target))(grid, self.schedule, *arguments)

    def product(
        self, inputs: tuple[Tensor, ...], weights: tuple[Tensor, ...], out: Tensor, gather: bool = False
    ) -> None:
        columns, tile = out.shape[1], self.tiles.product
        if columns <= WIDEST_NARROW or tile.block_m != self.block_m():  # the schedule may be the Hopper kernels'
            tile = tile._replace(block_m=self.block_m(), block_n=_NARROW_BLOCK, block_k=min(tile.block_k, 64))
        first = term_arguments(inputs[0], weights[0])
        second = term_arguments(inputs[1], weights[1]) if len(inputs) == 2 else NO_TERM
        arguments = self.tokens if gather else None, *first, *second, out, self.experts, columns
        self._launch(gpu_products.tw_experts_product, tile, columns, *arguments)

    def gate(
        self,
        x: Tensor,
        w_gate: Tensor,
        w_up: Tensor,
        hidden: Tensor,
        gate_up: Tensor | None,
        low_rank: GateTerm | None = None,
    ) -> None:
        _, size_k, columns = w_gate.shape
        strides = x.stride(0), w_gate.stride(), w_up.stride()
        arguments = x, self.tokens, w_gate, w_up, hidden, gate_up, *strides, self.experts, columns, size_k
        second: tuple[Any, ...] = (None,) * 6
        if low_rank:
            low, b_gate, b_up = low_rank
            second = low, b_gate, b_up, b_gate.stride(), b_up.stride(), low.shape[1]
        self._launch(gpu_products.tw_experts_gate, self.tiles.gate, columns, *arguments, *second)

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
        (rows, columns), tile = hidden.shape, self.tiles.gate_backward
        partials = self._partial_dscales(hidden, tile.block_n)
        tensors = dy, self.tokens, self.scales, weights, gate_up, dgate_up, hidden, partials
        scalars = dy.stride(0), weights.stride(), self.experts, rows, columns, dy.shape[1]
        second = term_arguments(*low_rank) if low_rank else NO_TERM
        self._launch(gpu_products.tw_experts_gate_backward, tile, columns, *tensors, *scalars, *second)
        self.total_dscales(dscales)

    def _partial_dscales(self, hidden: Tensor, block_n: int) -> Tensor | None:
        """Room for each tile of columns' share of the routing weights' gradient."""
        if self.choices and self._partials is None:  # several runs of experts each write their own rows
            rows, columns = hidden.shape
            self._partials = hidden.new_empty((ceil_div(columns, block_n), rows), dtype=torch.float32)
        return self._partials

    def total_dscales(self, dscales: Tensor | None) -> None:
        if self.choices and self._partials is not None and dscales is not None:
            gpu_routing.sum_by_choice(self._partials, self.choices, dscales)
            self._partials = None

    def weight_gradient(self, left: Tensor, right: Tensor, out: Tensor, gather_left: bool, gather_right: bool) -> None:
        (_, rows, columns), tile = out.shape, self.tiles.weight_gradient
        if columns <= WIDEST_NARROW:
            tile = tile._replace(block_n=_NARROW_BLOCK)
        elif rows <= WIDEST_NARROW:
            tile = tile._replace(block_m=_NARROW_BLOCK)
        operands = left, self.tokens if gather_left else None, right, self.tokens if gather_right else None
        launch = launcher(gpu_products.tw_experts_weight_gradient, **tile.constants(self.target))
        grid = (self.experts * tile.covering(rows, columns),)
        launch(grid, self.schedule, *operands, out, left.stride(0), right.stride(0), rows, columns)
