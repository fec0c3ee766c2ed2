"""What the losses' cases.py files share."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tilewright._testing.suite import FLOAT32, Arguments, Benchmark, Case, Inputs, call

Sample = Callable[[Inputs], Arguments]

ROWS, WIDTH = 8192, 4096  # 64 MiB in bfloat16
MIB_64 = 64 << 20


def sample(tensors: Callable[..., tuple[Any, ...]], *shape: int, **options: Any) -> Sample:
    """A call on `tensors(make, *shape)`."""
    return lambda make: call(*tensors(make, *shape), **options)


def basics(tensors: Callable[..., tuple[Any, ...]], **options: Any) -> list[Case]:
    """The cases of one formula: unreduced float32, where an error shows best. The rest is the skeleton's to test."""
    return [
        Case("unreduced", sample(tensors, 2, 35, 56, **options, reduction="none"), FLOAT32),
        Case("over 2 GiB", sample(tensors, 9000000, 64, **options, reduction="none"), FLOAT32, "huge"),
    ]


def timed(arguments: Sample, passes: float, name: str = f"{ROWS}x{WIDTH}", **options: Any) -> list[Benchmark]:
    """Forward and backward on both devices, moving `passes` times 64 MiB."""
    moved = int(passes * MIB_64)
    devices: tuple[Any, ...] = ("cuda", "cpu")
    return [Benchmark(f"{name} +bwd", device, arguments, moved, backward=True, **options) for device in devices]


def mask_of(make: Inputs, *shape: int, dtype: torch.dtype = torch.bool) -> Tensor:
    return make.tensor(make.noise(*shape) > -0.7, dtype=dtype, grad=False)
