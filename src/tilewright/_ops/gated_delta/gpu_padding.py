"""The kernels take only aligned rows, with widths in multiples of 16. Others are padded with zeros, which is exact."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

_MOST_STRIDE = 1 << 24  # between tokens, for a tile's offsets to fit in 32 bits

Strided = tuple[Tensor, int, int, int]


def padded(x: Tensor, *widths: int) -> Tensor:
    """With these last axes, at an aligned address."""
    if x.shape[-len(widths) :] == widths:
        return x.clone(memory_format=torch.contiguous_format) if x.data_ptr() % 16 else x
    missing = [(0, width - size) for size, width in zip(x.shape[::-1], widths[::-1], strict=False)]
    return F.pad(x, sum(missing, ())).contiguous()


def strided(x: Tensor, width: int) -> Strided:
    """A padded (B, S, H, width), with its outer strides."""
    x = padded(x, width)
    # An axis of one may have any stride.
    row, token, head = [stride if size > 1 else 0 for size, stride in zip(x.shape[:3], x.stride(), strict=False)]
    if (row | token | head) % 16 or token > _MOST_STRIDE:
        return strided(x.clone(memory_format=torch.contiguous_format), width)
    return x, row, token, head


class Rooms:
    """Where kernels write results: the results themselves, or padded tensors that `copy_back` cuts them from."""

    def __init__(self) -> None:
        self._pairs: list[tuple[Tensor, Tensor]] = []

    def of_state(self, result: Tensor, *widths: int) -> Tensor:
        if result.shape[-len(widths) :] == widths:
            return result
        room = result.new_empty(*result.shape[: -len(widths)], *widths)
        self._pairs.append((result, room))
        return room

    def of_rows(self, result: Tensor, width: int) -> Strided:
        room: Any = self.of_state(result, width)
        _, tokens, heads, _ = room.shape
        return room, tokens * heads * width, heads * width, width

    def copy_back(self) -> None:
        for result, room in self._pairs:
            result.copy_(room[tuple(map(slice, result.shape))])
