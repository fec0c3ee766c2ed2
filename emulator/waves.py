"""The registers of waves that are at the same instruction, so that one NumPy call serves all their lanes."""

import dataclasses
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from emulator.assembly import EXEC
from emulator.memory import Memories

Array = np.ndarray[Any, Any]


class Machine(NamedTuple):
    """What decoding needs to know besides an instruction's text."""

    lanes: int
    rdna: bool  # gfx11, and not gfx9


@dataclass(eq=False, slots=True)
class Waves:
    vectors: Array  # (register, wave, lane)
    accumulators: Array  # likewise
    scalars: Array  # (wave, register)
    workgroups: Array  # (wave, 1): whose LDS each wave uses
    threads: Array  # (wave, lane): whose scratch memory each lane uses
    memories: Memories
    active: Array | bool = field(init=False)  # EXEC as (wave, lane), or True if every lane is on

    def __post_init__(self) -> None:
        self.reread_exec()

    @property
    def shape(self) -> tuple[int, ...]:
        return self.threads.shape

    def mask(self, register: int) -> Array:
        """The lane mask that starts at a scalar register, as booleans."""
        words = self.scalars[:, register : register + self.shape[1] // 32]
        return np.unpackbits(words.view(np.uint8), axis=1, bitorder="little").view(bool)

    def reread_exec(self) -> None:
        mask = self.mask(EXEC)
        self.active = True if mask.all() else mask

    def spread(self, values: Array | bool) -> Array:
        """`values` with one for each lane, if it has only one for each wave or one in all."""
        if isinstance(values, np.ndarray) and values.shape == self.shape:
            return values
        return np.full(self.shape, values)

    def select(self, chosen: Array) -> "Waves":
        return dataclasses.replace(
            self,
            vectors=self.vectors.compress(chosen, axis=1),
            accumulators=self.accumulators.compress(chosen, axis=1),
            scalars=self.scalars[chosen],
            workgroups=self.workgroups[chosen],
            threads=self.threads[chosen],
        )


Step = Callable[[Waves], None]


def join(parts: Sequence[Waves]) -> Waves:
    if len(parts) == 1:
        return parts[0]
    axes = {"vectors": 1, "accumulators": 1, "scalars": 0, "workgroups": 0, "threads": 0}
    joined = {name: np.concatenate([getattr(part, name) for part in parts], axis) for name, axis in axes.items()}
    return dataclasses.replace(parts[0], **joined)
