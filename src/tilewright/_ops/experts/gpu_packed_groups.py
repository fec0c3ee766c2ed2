"""Launches the grouped products with packed weights.

Few rows for each expert take the kernels that decode in registers. Otherwise, and for any weights that those cannot
read, the dense kernels run on some experts at a time, expanded.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from tilewright._kernels.formats.gpu_decode import dequantize
from tilewright._kernels.formats.operand import check_permutation, permuted, unpermuted
from tilewright._kernels.gpu.launch import launcher
from tilewright._kernels.product.gpu_packed_sums import (
    LEAST_PLANAR_ROWS,
    aligned_rows,
    decoding_of,
    in_planes,
    suits,
    weight_of,
    within_registers,
)
from tilewright._kernels.product.operands import Term
from tilewright._kernels.product.plans import MatmulTile
from tilewright._ops.experts import gpu_packed_products, gpu_routing
from tilewright._ops.experts.gpu_groups import NO_TERM, GpuGroups, term_arguments
from tilewright._ops.experts.gpu_passes import RowPasses
from tilewright._ops.experts.gpu_sorting import Choices
from tilewright._ops.experts.stacks import PackedStack, Stack
from tilewright._ops.experts.terms import GateTerm, halves
from tilewright._runtime.checks import debugging
from tilewright._runtime.layout import ceil_div
from tilewright._runtime.targets import target_of

_MOST_EXPANDED_BYTES = 2**29  # at a time, unless one expert has more

# By the most rows that an expert has on average. With more than the last, weights are expanded.
_TILES = {
    "sm90": {
        16: MatmulTile(block_m=16, block_n=128, block_k=256, threads=128, stages=3),
        256: MatmulTile(block_m=64, block_n=128, block_k=128, threads=128, stages=3),
    },
    "amd": {64: MatmulTile(block_m=16, block_n=64, block_k=64, threads=256, stages=1)},
    "default": {64: MatmulTile(block_m=16, block_n=64, block_k=128, threads=128, stages=3)},
}
_FLOAT32_TILES = {"default": {16: MatmulTile(block_m=16, block_n=32, block_k=64, threads=256, stages=1)}}


class PackedGroups(RowPasses):
    """`make_dense` gives the same groups on the dense kernels."""

    def __init__(
        self, sizes: Tensor, rows: int, dtype: torch.dtype, choices: Choices | None, make_dense: Callable[[], GpuGroups]
    ) -> None:
        self.target, self.experts, self.dtype = target_of(sizes), sizes.shape[0], dtype
        self.sizes, self.rows, self.choices, self._make_dense = sizes, rows, choices, make_dense
        tiles = self.target.pick(_FLOAT32_TILES if dtype.itemsize == 4 else _TILES)
        self.tile: Any = next((tile for most, tile in tiles.items() if rows <= most * self.experts), None)
        self.planar = self.tile is not None and self.tile.block_m >= LEAST_PLANAR_ROWS.value
        self._schedule: tuple[Tensor, int] | None = None

    @functools.cached_property
    def dense(self) -> GpuGroups:
        return self._make_dense()

    def any_schedule(self) -> Tensor:
        return self._schedule[0] if self._schedule else self.dense.schedule

    def _decodes(self, weights: Stack | None) -> bool:
        if not (self.tile and isinstance(weights, PackedStack) and weights.transposed and suits(weights)):
            return False
        return weights.permutation is None or not self.planar  # `_left` makes an index for each element of each row

    def _left(self, x: Tensor, gather: bool, weights: PackedStack) -> tuple[Tensor | None, Tensor, int]:
        """Each row's token, if the kernel is to gather them, and the input with its columns as they are stored."""
        tokens = self.choices.tokens if gather and self.choices else None
        if weights.permutation is not None:
            if debugging() and not x.is_meta:
                check_permutation("experts", weights.permutation)
            experts = torch.searchsorted(self.sizes.cumsum(0), torch.arange(self.rows, device=x.device), right=True)
            columns = weights.permutation[experts.clamp_(max=self.experts - 1)]  # sizes may be wrong
            # Under `compile_launches_of`, no kernel has written the tokens.
            x, tokens = permuted(x if tokens is None else x[tokens.clamp(0, len(x) - 1)], columns), None
        return tokens, *aligned_rows(in_planes(x, weights) if self.planar else x)

    def _launch(self, kernel: Any, tile: MatmulTile, columns: int, *arguments: Any, **decodings: Any) -> None:
        self._schedule = self._schedule or gpu_routing.make_schedule(self.sizes, self.rows, tile.block_m)
        schedule, most_tiles = self._schedule
        grid = (most_tiles * ceil_div(columns, tile.block_n),)
        launcher(kernel, **decodings, **tile.constants(self.target))(grid, schedule, *arguments)

    def _runs(self, stacks: Sequence[Stack | None]) -> Iterator[Callable[[Any], Any]]:
        """Sets the dense kernels to each run of experts, and gives a function for that run's part of any stack."""
        each = sum(w.shape[1] * w.shape[2] for w in stacks if isinstance(w, PackedStack)) * self.dtype.itemsize
        count = ceil_div(self.experts, max(1, _MOST_EXPANDED_BYTES // max(1, each)))
        dense, whole = self.dense, self.dense.schedule
        for index in range(count):
            run = range(self.experts * index // count, self.experts * (index + 1) // count)
            if count > 1:
                dense.schedule, _ = gpu_routing.make_schedule(self.sizes, self.rows, dense.block_m(), run)
            yield functools.partial(_dense_part, slice(run.start, run.stop), self.dtype)
        dense.schedule = whole

    def product(self, inputs: tuple[Tensor, ...], weights: tuple[Any, ...], out: Tensor, gather: bool = False) -> None:
        first, *others = weights
        if not (self._decodes(first) and all(isinstance(other, Tensor) for other in others)):
            for part in self._runs(weights):
                self.dense.product(inputs, tuple(map(part, weights)), out, gather)
            return
        columns, second = out.shape[1], term_arguments(inputs[1], *others) if others else NO_TERM
        arguments = *self._left(inputs[0], gather, first), weight_of(first), out, self.experts, columns
        kernel, decoding = gpu_packed_products.tw_experts_product_packed, decoding_of(first, self.dtype, self.target)
        self._launch(kernel, within_registers(self.tile, decoding), columns, *arguments, *second, DECODING=decoding)

    def gate(
        self, x: Tensor, w_gate: Any, w_up: Any, hidden: Tensor, gate_up: Tensor | None, low_rank: GateTerm | None
    ) -> None:
        if not self._decodes(w_gate) or not (w_up is None or (self._decodes(w_up) and _share_an_input(w_gate, w_up))):
            for part in self._runs((w_gate, w_up)):
                term = low_rank and GateTerm(low_rank.low, part(low_rank.b_gate), part(low_rank.b_up))
                gate, up = halves(part(w_gate)) if w_up is None else (part(w_gate), part(w_up))
                self.dense.gate(x, gate, up, hidden, gate_up, term)
                del gate, up  # before the next is expanded
            return
        of_gate, of_up = (w and decoding_of(w, self.dtype, self.target) for w in (w_gate, w_up))
        tile = within_registers(self.tile, of_gate)
        columns, tile = hidden.shape[1], tile._replace(block_n=tile.block_n // 2)
        self._launch(
            gpu_packed_products.tw_experts_gate_packed,
            tile,
            columns,
            *self._left(x, True, w_gate),
            *(weight_of(w_gate), w_up and weight_of(w_up), hidden, gate_up, self.experts, columns),
            *((*low_rank, low_rank.b_gate.stride(), low_rank.low.shape[1]) if low_rank else NO_TERM),
            GATE=of_gate,
            UP=of_up,
        )

    def gate_backward(
        self,
        dy: Tensor,
        weights: Stack,
        gate_up: Tensor,
        dgate_up: Tensor,
        hidden: Tensor,
        dscales: Tensor | None,
        low_rank: Term | None,
    ) -> None:
        for part in self._runs((weights,)):
            term = low_rank and Term(low_rank.a, part(low_rank.b))
            self.dense.gate_backward(dy, part(weights), gate_up, dgate_up, hidden, None, term)
        self.dense.total_dscales(dscales)

    def weight_gradient(self, left: Tensor, right: Tensor, out: Tensor, gather_left: bool, gather_right: bool) -> None:
        self.dense.weight_gradient(left, right, out, gather_left, gather_right)


def _share_an_input(one: PackedStack, other: PackedStack) -> bool:
    """Whether `_left` orders the columns alike for both."""
    return (
        one.permutation is None and other.permutation is None and one.format.element.bits == other.format.element.bits
    )


def _dense_part(experts: slice, dtype: torch.dtype, stack: Stack) -> Tensor:
    if isinstance(stack, Tensor):
        return stack[experts]
    some = stack.of_experts(experts)._replace(transposed=False)
    dequantize(some, values := some.room(dtype))
    values = unpermuted(values, some.permutation)
    return values.mT if stack.transposed else values


def stand_in(stack: Stack, dtype: torch.dtype) -> Tensor:
    """A tensor with the layout that the dense kernels will get."""
    return stack if isinstance(stack, Tensor) else stack._replace(data=stack.data.to("meta")).room(dtype)
