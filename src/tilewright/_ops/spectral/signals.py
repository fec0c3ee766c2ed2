"""Checks and views that the spectral ops share."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tilewright._runtime import checks
from tilewright._runtime.layout import unit_stride

PACKAGE = "tilewright._ops.spectral"
NORMS = (None, "backward", "ortho", "forward")


def real_view(op: str, name: str, value: Any, beside: Tensor | None = None, min_axes: int = 1) -> Tensor:
    """Check a real or complex tensor, and return it with a complex one's parts along a new last axis."""
    if not (isinstance(value, Tensor) and value.is_complex() and value.layout is torch.strided):
        checks.floating(op, name, value, beside, min_axes)
        return value
    if value.ndim < min_axes:
        raise ValueError(f"{op}: {name} must have at least {min_axes} axes; got shape {tuple(value.shape)}")
    parts = torch.view_as_real(value.resolve_conj())
    checks.floating(op, name, parts, beside)
    return parts


def count(op: str, name: str, value: Any) -> Any:
    """A positive integer. A symbolic one stays symbolic."""
    if isinstance(value, (int, torch.SymInt)) and not isinstance(value, bool) and 0 < value < 2**63:
        return value
    return value if isinstance(value, Tensor) and torch.jit.is_tracing() else checks.integer(op, name, value, 1)


def traced() -> str:
    """For `Op.choose`: a trace would keep the lengths that our passes were planned for."""
    return "torch.jit.trace is recording" if torch.jit.is_tracing() else ""


def broadcast(op: str, names: str, first: Sequence[int], second: Sequence[int]) -> tuple[int, ...]:
    """The shape that these two broadcast to."""
    axes = max(len(first), len(second))
    shape = []
    for a, b in zip(_padded(first, axes), _padded(second, axes), strict=True):
        if a != b and a != 1 and b != 1:
            raise ValueError(f"{op}: {names} must broadcast; got {tuple(first)} and {tuple(second)}")
        shape.append(b if a == 1 else a)
    return tuple(shape)


def _padded(shape: Sequence[int], axes: int) -> tuple[int, ...]:
    return (*[1] * (axes - len(shape)), *shape)


def to_pairs(z: Tensor) -> Tensor:
    return torch.view_as_real(z.resolve_conj()).flatten(-2)


def from_pairs(pairs: Tensor) -> Tensor:
    return torch.view_as_complex(pairs.unflatten(-1, (pairs.shape[-1] // 2, 2)))


def matrix(x: Tensor) -> Tensor:
    """`x` as two axes, the last one dense."""
    return unit_stride(x.reshape(math.prod(x.shape[:-1]), x.shape[-1]))


def repeated_rows(x: Tensor, batch: Sequence[int]) -> tuple[Tensor, int]:
    """`x` broadcast over `batch`, as `(rows, repeats)`: row i of the batch is `rows[i // repeats % len(rows)]`."""
    own = _padded(x.shape[:-1], len(batch))
    varying = [axis for axis, size in enumerate(own) if size != 1]
    first, end = (varying[0], varying[-1] + 1) if varying else (0, 0)
    return matrix(x.reshape(*own[first:end], x.shape[-1]).expand(*batch[first:end], -1)), math.prod(batch[end:])
