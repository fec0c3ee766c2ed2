"""An update's steps on a CPU, where they are bound by arithmetic: each is a product. gpu.py describes them."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from tilewright._kernels.product import product
from tilewright._ops.lora.update import Dropout, Transfer
from tilewright._runtime.cpu import kernels


def transfer(transfers: Sequence[Transfer]) -> None:
    for source, target, factor in transfers:
        (only,) = source if source.ndim == 3 else (source,)
        target.copy_(only if factor == 1 else only.float() * factor)


def _as_adapters_see(x: Tensor, ranks: int, dropout: Dropout | None) -> Iterator[tuple[Tensor, slice]]:
    if dropout is None:
        yield x, slice(None)
        return
    dropped, width = x.new_empty(x.shape), ranks // len(dropout.thresholds)
    for number, threshold in enumerate(dropout.thresholds):
        kernels.lora_drop(x, dropped, dropout.seed, number, threshold, False)
        yield dropped, slice(number * width, (number + 1) * width)


def shrink(op: str, x: Tensor, a: Tensor, low: Tensor, dropout: Dropout | None) -> None:
    for seen, ranks in _as_adapters_see(x, len(a), dropout):
        product(op, seen, a[ranks].T, low[:, ranks])


def shrink_backward(op: str, x: Tensor, dlow: Tensor, dropout: Dropout | None) -> Tensor:
    da = x.new_empty((dlow.shape[1], x.shape[1]), dtype=torch.float32)
    for seen, ranks in _as_adapters_see(x, len(da), dropout):
        product(op, dlow[:, ranks].T, seen, da[ranks])
    return da.T[None]


def expand_backward(op: str, dy: Tensor, low: Tensor, b: Tensor, dlow: Tensor) -> tuple[Tensor, None]:
    product(op, dy, b, dlow)
    return shrink_backward(op, dy, low, None), None


def add_dropped(op: str, dlow: Tensor, a: Tensor, dx: Tensor, dropout: Dropout) -> None:
    whole, width = torch.empty_like(dx), len(a) // len(dropout.thresholds)
    for number, (left, right) in enumerate(zip(dlow.split(width, 1), a.split(width), strict=True)):
        product(op, left, right, whole)
        kernels.lora_drop(whole, dx, dropout.seed, number, dropout.thresholds[number], True)
