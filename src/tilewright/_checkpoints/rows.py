"""Stacking, joining and splitting packed weights, as transformers does with dense ones between a file and a model.

Its own conversions run on labels: thin stand-ins, in which each row holds its number. The packed rows then follow.
"""

import bisect
import itertools
import math
from collections.abc import Mapping

import torch
from torch import Tensor

from tilewright._kernels.formats import FORMATS
from tilewright._ops.quantize import QuantizedTensor

_WIDTH = 4  # the least at which a shuffle of the columns shows


class Rows:
    """The rows of several weights, numbered in one run. Errors are ValueErrors that name the weights."""

    def __init__(self, op: str, weights: Mapping[str, QuantizedTensor]) -> None:
        self.op, self.names, self.weights = op, list(weights), list(weights.values())
        self.starts = [0, *itertools.accumulate(math.prod(q.shape[:-1]) for q in self.weights)]

    def labels(self) -> dict[str, Tensor]:
        numbers = torch.arange(self.starts[-1] * _WIDTH, device="cpu").view(-1, _WIDTH)
        runs = zip(self.names, self.weights, numbers.tensor_split(self.starts[1:-1]), strict=True)
        return {name: run.view(*q.shape[:-1], _WIDTH) for name, q, run in runs}

    def owner(self, labels: Tensor) -> str:
        """The weight that the first row came from."""
        return self.names[bisect.bisect_right(self.starts, int(labels[(0,) * labels.ndim]) // _WIDTH) - 1]

    def follow(self, name: str, labels: Tensor) -> QuantizedTensor | None:
        """The weight whose rows are those in `labels`; None if the conversion did not keep rows whole."""
        if labels.ndim < 2 or labels.shape[-1] != _WIDTH:
            return None
        numbers = labels[..., 0] // _WIDTH
        if not torch.equal(labels, numbers[..., None] * _WIDTH + torch.arange(_WIDTH, device="cpu")):
            return None
        owners = torch.bucketize(numbers, torch.tensor(self.starts[1:], device="cpu"), right=True)
        used, counts = (found.tolist() for found in owners.unique(return_counts=True))
        first, run = self.weights[used[0]], torch.arange(*self.starts[used[0] : used[0] + 2], device="cpu")
        if numbers.shape == first.shape[:-1] and torch.equal(numbers.flatten(), run):
            return first
        for i in used:
            if _scheme(self.weights[i]) != _scheme(first):
                raise self._differ(name, used[0], i, f"scheme; got {_scheme(first)} and {_scheme(self.weights[i])}")
        places = owners.flatten().argsort(stable=True).split(counts)
        moves = [(i, to, numbers.flatten()[to] - self.starts[i]) for i, to in zip(used, places, strict=True)]

        def gather(field: str, absent: int = 0) -> Tensor | None:
            parts = {i: _by_row(self.weights[i], field) for i in used}
            if (like := next((part for part in parts.values() if part is not None), None)) is None:
                return None
            whole = like.new_full((numbers.numel(), like.shape[1]), absent)
            for i, to, rows in moves:
                if (part := parts[i]) is not None:
                    whole[to] = part[rows]
            return whole.unflatten(0, numbers.shape)

        data, scale, scales = gather("data"), gather("scale"), gather("block_scales")
        assert data is not None and scale is not None
        is_ordered = any(self.weights[i].permutation is not None for i in used)
        return QuantizedTensor(
            data.view(first.data.dtype),
            scale.flatten()[0].clone() if (scale == scale.flatten()[0]).all() else scale.squeeze(-1),
            scales if scales is None or first.block_scales is None else scales.view(first.block_scales.dtype),
            first.format,
            torch.Size((*numbers.shape, first.shape[-1])),
            first.group_size,
            gather("zero_points", FORMATS[first.format].element.zero),
            self._permutation(name, owners, first) if is_ordered else None,
        )

    def _permutation(self, name: str, owners: Tensor, like: QuantizedTensor) -> Tensor:
        columns = torch.arange(like.shape[-1], dtype=torch.int32, device=like.device)
        orders = [columns if q.permutation is None else q.permutation for q in self.weights]
        chosen = []
        for matrix in owners.view(-1, owners.shape[-1]):
            first, *others = matrix.unique().tolist()
            for other in others:
                if not torch.equal(orders[first], orders[other]):
                    raise self._differ(name, first, other, "activation order (g_idx)")
            chosen.append(orders[first])
        return torch.stack(chosen).view(*owners.shape[:-1], -1)

    def _differ(self, name: str, one: int, other: int, what: str) -> ValueError:
        both = f"{self.names[one]} and {self.names[other]}"
        return ValueError(f"{self.op}: {both} are joined in {name}, so they must have the same {what}")


def _scheme(q: QuantizedTensor) -> str:
    scales = "no block scales" if q.block_scales is None else f"{q.block_scales.dtype} scales"
    return f"{q.format} (rows of {q.shape[-1]}, group_size {q.group_size}, {scales})"


def _by_row(q: QuantizedTensor, field: str) -> Tensor | None:
    if (part := getattr(q, field)) is None:
        return None
    part = part.expand(q.shape[:-1])[..., None] if field == "scale" else part
    return (part.view(torch.uint8) if part.itemsize == 1 and part.is_floating_point() else part).flatten(0, -2)
