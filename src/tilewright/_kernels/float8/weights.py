"""The rounded copies of weights, which are kept for as long as a weight's memory is.

Nothing announces a write through `.data`, by a fused optimizer or by a graph's replay. So a forward reads its weight,
and rounds again only the tiles whose checksum has changed. So does a backward, unless it follows the only forward.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from tilewright._kernels.float8 import COLUMNS, ROWS, TILE, Copies, Forms, has_units, kernels_for, room
from tilewright._runtime import scope
from tilewright._runtime.layout import ceil_div
from tilewright._runtime.targets import target_of
from tilewright._runtime.torch_internals import graph_task


@dataclass(slots=True)
class _Kept:
    copies: Copies
    checksums: Tensor  # int64, one for each tile; negative until it is cast
    # Since the last backward; a recomputation starts the count again. One that has no backward counts twice.
    forwards: int = 0


_kept: Any = WeakIdKeyDictionary()  # for each storage, a `_Kept` for each view of it


def for_forward(weight: Tensor, dtype: torch.dtype, keep: bool, backward_follows: bool) -> Any:
    """The (N, K) weight, or a stack of them, rounded for products in `dtype`."""
    if not (keep and _can_keep(weight)):
        return _cast(weight, _room(weight, ROWS, dtype), None).rows
    views, key = _kept.setdefault(weight.untyped_storage(), {}), _key(weight, dtype)
    kept = views.get(key)
    if kept is None or (backward_follows and kept.copies.columns is None):
        *stack, outputs, inputs = weight.shape
        with torch.inference_mode(False):
            tiles = *stack, ceil_div(outputs, TILE), ceil_div(inputs, TILE)
            checksums = weight.new_full(tiles, -1, dtype=torch.int64)
            kept = _Kept(_room(weight, Forms(True, backward_follows), dtype), checksums)
    _cast(weight, kept.copies, kept.checksums)
    kept.forwards = (kept.forwards if graph_task() == -1 else 0) + (1 if backward_follows else 2)
    views[key] = kept  # only now, or an interrupted call would leave it empty for a backward
    return kept.copies.rows


def for_backward(weight: Tensor, dtype: torch.dtype, keep: bool) -> Any:
    """Its transpose."""
    if keep and _can_keep(weight):
        kept = _kept.get(weight.untyped_storage(), {}).get(_key(weight, dtype))
        if kept is not None and kept.copies.columns is not None:
            if kept.forwards != 1:  # another may have run on values that were swapped in for it, as an average's are
                _cast(weight, kept.copies, kept.checksums)
            kept.forwards = 0
            return kept.copies.columns
    return _cast(weight, _room(weight, COLUMNS, dtype), None).columns


def forget(weight: Tensor) -> None:
    _kept.pop(weight.untyped_storage(), None)


def _can_keep(weight: Tensor) -> bool:
    return not (weight.is_meta or (weight.is_cuda and torch.cuda.is_current_stream_capturing()))


def _key(weight: Tensor, dtype: torch.dtype) -> tuple[Any, ...]:
    maker = target_of(weight) if scope.backend_for(weight) == "triton" else None  # each has its own checksum
    return weight.storage_offset(), weight.shape, weight.stride(), weight.dtype, dtype, maker


def _is_column_major(weight: Tensor) -> bool:
    return weight.stride(-1) != 1 and weight.stride(-2) == 1


def _swapped(copies: Copies) -> Copies:
    return Copies(copies.columns, copies.rows)


def _room(weight: Tensor, forms: Forms, dtype: torch.dtype) -> Copies:
    if _is_column_major(weight):
        return _swapped(_room(weight.mT, Forms(forms.columns, forms.rows), dtype))
    if has_units(weight):
        return room(weight, forms)
    rounded = room(weight, ROWS, dtype).rows
    return Copies(rounded, rounded.mT)


def _cast(weight: Tensor, copies: Copies, checksums: Tensor | None) -> Copies:
    source, targets = (weight.mT, _swapped(copies)) if _is_column_major(weight) else (weight, copies)
    if not has_units(weight):  # the two share their memory
        targets = Copies(targets.rows, None)
    source = source if source.stride(-1) == 1 else source.contiguous()
    kernels_for(weight).float8_cast(source, None, None, checksums, *targets.arguments(), False)
    return copies
