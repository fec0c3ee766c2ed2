"""The adapters that share an input, as one low-rank update.

Their `a` matrices are stacked, each padded with zeros to one width, so one pass over the input gives every adapter's
`low = dropout(x) aᵀ`. Their `b` matrices are scaled, and laid along the diagonal of one matrix, which has the rows of
each projection in turn. `low bᵀ` then joins a projection's product as one more term.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tilewright._kernels import dropout
from tilewright._kernels.product import Term
from tilewright._ops.lora.reference import Adapter
from tilewright._runtime.layout import ceil_div, unit_stride


class Transfer(NamedTuple):
    """`target = factor * source`, for any strides and dtypes."""

    source: Tensor  # a matrix, or partial sums of one: (parts, rows, columns)
    target: Tensor
    factor: float = 1.0


class Dropout(NamedTuple):
    seed: Tensor
    thresholds: tuple[int, ...]  # for each adapter


class _Place(NamedTuple):
    """Where one adapter lies in the stacked matrices."""

    projection: int
    ranks: slice
    factor: float
    a_dtype: torch.dtype
    b_dtype: torch.dtype


class _Share(NamedTuple):
    """Where one projection does."""

    outputs: slice
    ranks: slice  # of its adapters, with their padding


class Layout(NamedTuple):
    kernels: Any
    op: str
    places: list[_Place]
    shares: list[_Share | None]  # None for a projection with no adapter
    thresholds: tuple[int, ...]


def padded_rank(rank: int) -> int:
    """The kernels take 16, 32 or 64 ranks at a time, and with dropout those must be one adapter's."""
    return 16 if rank <= 16 else 32 if rank <= 32 else ceil_div(rank, 64) * 64


def _cut(x: Tensor, axis: int, part: slice) -> Tensor:
    """Quicker than indexing, above all when the part is the whole."""
    length = part.stop - part.start
    return x if length == x.shape[axis] else x.narrow(axis, part.start, length)


def stack(
    kernels: Any, op: str, adapters: Sequence[Sequence[Adapter]], outputs: Sequence[int], like: Tensor
) -> tuple[Layout, Tensor, Tensor]:
    """The stacked `a` and `b`, in the dtype of the input `like`, for projections with these adapters and outputs."""
    flat = [adapter for own in adapters for adapter in own]
    width, inputs = padded_rank(max([adapter.a.shape[0] for adapter in flat])), like.shape[1]
    padded, ranks = any(adapter.a.shape[0] != width for adapter in flat), width * len(flat)
    a = (like.new_zeros if padded else like.new_empty)(ranks, inputs)
    b = (like.new_zeros if padded or len(outputs) > 1 else like.new_empty)(sum(outputs), ranks)
    layout = Layout(kernels, op, [], [], tuple([dropout.threshold(adapter.dropout_p) for adapter in flat]))
    transfers: list[Transfer] = []
    row = column = 0
    for index, own in enumerate(adapters):
        rows = slice(row, row := row + outputs[index])
        layout.shares.append(_Share(rows, slice(column, column + width * len(own))) if own else None)
        for first, second, scale, dropout_p in own:
            at, factor = slice(column, column + first.shape[0]), scale * dropout.gain(dropout_p)
            layout.places.append(_Place(index, at, factor, first.dtype, second.dtype))
            transfers += Transfer(first, _cut(a, 0, at)), Transfer(second, _cut(_cut(b, 0, rows), 1, at), factor)
            column += width
    kernels.transfer(transfers)
    return layout, a, b


class Update(NamedTuple):
    layout: Layout
    a: Tensor  # (ranks, inputs)
    b: Tensor  # (outputs, ranks)
    low: Tensor  # (tokens, ranks)
    seed: Tensor | None  # None without dropout

    @classmethod
    def of(
        cls,
        kernels: Any,
        op: str,
        adapters: Sequence[Sequence[Adapter]],
        outputs: Sequence[int],
        x: Tensor,
        seed: Tensor | None,
    ) -> "Update":
        layout, a, b = stack(kernels, op, adapters, outputs, x)
        update = cls(layout, a, b, x.new_empty((x.shape[0], a.shape[0])), seed)
        kernels.shrink(op, unit_stride(x), a, update.low, update.dropout)
        return update

    @property
    def dropout(self) -> Dropout | None:
        return None if self.seed is None else Dropout(self.seed, self.layout.thresholds)

    def terms(self, projection: int) -> tuple[Term, ...]:
        """What this projection's product gains."""
        share = self.layout.shares[projection]
        return () if share is None else (Term(_cut(self.low, 1, share.ranks), self.b_of(share).T),)

    def b_of(self, share: _Share) -> Tensor:
        return _cut(_cut(self.b, 0, share.outputs), 1, share.ranks)


class UpdateGradients:
    """One backward of an `Update`. `dys` has a matrix for each projection, or None if its result was not used."""

    def __init__(self, update: Update, dys: Sequence[Tensor | None]) -> None:
        (kernels, op, places, shares, _), low = update.layout, update.low
        self._update, self._dlow = update, torch.empty_like(low)
        self._dbs: list[Tensor | None] = [None] * len(places)
        transfers = []
        for index, (share, dy) in enumerate(zip(shares, dys, strict=True)):
            if share is None:
                continue
            dlow = _cut(self._dlow, 1, share.ranks)
            if dy is None:
                dlow.zero_()
                continue
            dbs, dlows = kernels.expand_backward(
                op, unit_stride(dy), _cut(low, 1, share.ranks), update.b_of(share), dlow
            )
            if dlows is not None:
                transfers.append(Transfer(dlows, dlow))
            for number, (projection, ranks, factor, _, dtype) in enumerate(places):
                if projection == index:
                    own = _cut(dbs, 2, slice(ranks.start - share.ranks.start, ranks.stop - share.ranks.start))
                    self._dbs[number] = db = own.new_empty(own.shape[1:], dtype=dtype)
                    transfers.append(Transfer(own, db, factor))
        kernels.transfer(transfers)

    def input_terms(self) -> tuple[Term, ...]:
        """What the product for the input's gradient gains. With dropout, `add_dropped` must follow instead."""
        return (Term(self._dlow, self._update.a),) if self._update.seed is None else ()

    def add_dropped(self, dx: Tensor) -> None:
        layout, a, _, _, seed = self._update
        if seed is not None:
            layout.kernels.add_dropped(layout.op, self._dlow, a, dx, self._update.dropout)

    def of_adapters(self, x: Tensor | None) -> list[tuple[Tensor | None, Tensor | None]]:
        """The gradients of each adapter's `a`, which need `x`, and of its `b`."""
        kernels, op, places, _, _ = self._update.layout
        das: list[Tensor | None] = [None] * len(places)
        if x is not None:
            partials = kernels.shrink_backward(op, unit_stride(x), self._dlow, self._update.dropout)
            transfers = []
            for number, place in enumerate(places):
                if self._dbs[number] is not None:
                    own = _cut(partials, 2, place.ranks)
                    das[number] = da = own.new_empty((own.shape[2], own.shape[1]), dtype=place.a_dtype)
                    transfers.append(Transfer(own, da.T))
            kernels.transfer(transfers)
        return list(zip(das, self._dbs, strict=True))
