"""Rounds the operands of products to E4M3, under scales that are powers of two and follow from the values alone.

An activation or a gradient has a scale for each 128 columns of a row, so no token's result depends on another's.
A weight, and the transposed copies that a weight's gradient sums over, have one for each tile of 128 × 128.
Every scale is found in the pass that applies it. An infinity or a NaN makes NaN of all that shares its scale.

With float8 units a copy is `Tiles`. Elsewhere it is the same values in a plain tensor, for the usual products.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from tilewright._kernels.float8.tiles import TILE, GroupTiles, Tiles
from tilewright._runtime import scope
from tilewright._runtime.layout import ceil_div, unit_stride
from tilewright._runtime.registry import kernels_in
from tilewright._runtime.targets import target_of

__all__ = ["TILE", "Copies", "Forms", "GroupTiles", "Tiles", "cast", "has_units"]


ALIGNMENT, WIDEST_NORM = 8, 16384  # in elements, for gpu_fused.py


class Forms(NamedTuple):
    """Which of `Copies` are wanted."""

    rows: bool = False
    columns: bool = False
    values: bool = False


ROWS, COLUMNS = Forms(rows=True), Forms(columns=True)


class Copies(NamedTuple):
    """A matrix of (M, K) in the forms that its readers need; None for the others."""

    rows: Any  # rounded, (M, K)
    columns: Any  # rounded, (K, M)
    values: Any = None  # as it was

    def arguments(self) -> tuple[Tensor | None, ...]:
        """As the kernels take the first two: codes and scales, or plain (M, K) tensors without scales."""
        rows, columns, _ = self
        return (
            *(rows if type(rows) is Tiles else (rows, None)),
            *(columns if type(columns) is Tiles else (columns if columns is None else columns.mT, None)),
        )


def has_units(x: Tensor) -> bool:
    """Whether the device of `x` multiplies float8."""
    return scope.backend_for(x) == "triton" and target_of(x).float8_units is not None


def fuses(x: Tensor) -> bool:
    """Whether the kernels of gpu_fused.py take matrices like `x`."""
    return has_units(x) and x.shape[-1] % ALIGNMENT == 0 and x.is_contiguous()


def kernels_for(x: Tensor) -> Any:
    return kernels_in(__name__, scope.backend_for(x))


def room(x: Tensor, forms: Forms, dtype: torch.dtype | None = None, groups: GroupTiles | None = None) -> Copies:
    """For the rounded copies of a matrix like `x`, or of a stack. Without units they have `dtype`."""
    *stack, count, width = x.shape
    if has_units(x):
        matrices, across = stack[0] if stack else 1, ceil_div(width, TILE)
        down = ceil_div(count, TILE) if groups is None else len(groups.table)
        rows = Tiles.empty(x, matrices, down, across) if forms.rows else None
        return Copies(rows, Tiles.empty(x, matrices, across, down) if forms.columns else None)
    shape = *stack, count if groups is None else groups.rows, width
    plain = x.new_empty(shape, dtype=dtype) if forms.rows else None
    return Copies(plain, x.new_empty(shape, dtype=dtype).mT if forms.columns else None)


def cast(x: Tensor, forms: Forms, groups: GroupTiles | None = None, tokens: Tensor | None = None) -> Copies:
    """Of a matrix of activations or gradients. With `tokens`, the groups' rows are those rows of `x`."""
    copies = room(x, forms, groups=groups)
    if forms.rows or forms.columns:
        kernels_for(x).float8_cast(unit_stride(x), groups and groups.table, tokens, None, *copies.arguments(), True)
    return Copies(copies.rows, copies.columns, x)
