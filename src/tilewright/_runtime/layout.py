"""Memory layouts that kernels rely on. Each function copies only when a view cannot serve."""

import functools
import math
from contextlib import AbstractContextManager, nullcontext
from typing import TypeVar

import torch
from torch import Tensor

from tilewright._runtime.torch_internals import any_autocast, is_alias

OptionalTensor = TypeVar("OptionalTensor", Tensor, Tensor | None)


def unit_stride(x: Tensor) -> Tensor:
    """`x` with its last axis dense. The other strides may be anything."""
    return x if x.is_contiguous() or x.stride(-1) == 1 else x.contiguous()


def contiguous(x: Tensor | None) -> Tensor | None:
    return x if x is None else x.contiguous()


def dense(x: OptionalTensor) -> OptionalTensor:
    """Contiguous, and on a 16-byte boundary."""
    if x is None or (x.is_contiguous() and x.data_ptr() % 16 == 0):
        return x
    return x.clone(memory_format=torch.contiguous_format)


def wide_indices(x: Tensor) -> Tensor:
    """Contiguous, and of 32 or 64 bits."""
    return (x if x.itemsize >= 4 else x.int()).contiguous()


def flat_rows(x: Tensor) -> Tensor:
    """`x` as a matrix, with its leading axes joined."""
    return x if x.ndim == 2 else x.reshape(math.prod(x.shape[:-1]), x.shape[-1])


def fresh_like(x: Tensor) -> Tensor:
    """An uninitialised contiguous tensor like `x`."""
    return torch.empty_like(x) if x.is_contiguous() else torch.empty_like(x, memory_format=torch.contiguous_format)


def product_dtype(x: Tensor) -> torch.dtype:
    """The dtype in which a matrix product takes `x`: autocast's where that is on."""
    if any_autocast() and x.dtype is not torch.float64 and not x.is_meta and torch.is_autocast_enabled(x.device.type):
        return torch.get_autocast_dtype(x.device.type)
    return x.dtype


def without_autocast(x: Tensor) -> AbstractContextManager[object]:
    """For a reference whose products stay in float32."""
    device = x.device.type
    available = device in ("cpu", "cuda") or torch.amp.is_autocast_available(device)  # torch 2.11 cannot compile that
    return torch.autocast(device, enabled=False) if available else nullcontext()


def alignment(*lengths: int) -> int:
    """How many elements, up to 8, every one of these lengths and strides is a multiple of.

    Triton uses wide loads only for what it can prove aligned, and by itself it knows only multiples of 16.
    """
    return math.gcd(8, *lengths)


def as_rows(x: Tensor, multiple: int = 1) -> tuple[Tensor, int]:
    """`x`, whose last axis is dense, as evenly spaced rows: a tensor at its address, and the rows' stride.

    With `multiple`, the stride is a multiple of it and the address is 16-byte aligned. The order in which a GPU
    sums a row follows from its alignment, so this keeps a row's bits apart from where the row lies.
    """
    if x.is_contiguous():
        stride = x.shape[-1]
    else:
        x = x.reshape(-1, x.shape[-1])
        stride = x.stride(0)
    if multiple > 1 and (stride % multiple or x.data_ptr() % 16):
        return x.clone(memory_format=torch.contiguous_format), x.shape[-1]
    return x, stride


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def next_power_of_2(n: int) -> int:
    return 1 << max(n - 1, 0).bit_length()


def may_overlap(a: Tensor, b: Tensor) -> bool:
    """False only if no element is in both. It tells apart the slices of a fused projection, or of a joint cache."""
    if not (is_alias(a, b) and a.numel() and b.numel()):
        return False
    distance = b.storage_offset() - a.storage_offset()
    return a.itemsize != b.itemsize or _stretches_meet(distance, a.shape, a.stride(), b.shape, b.stride())


@functools.lru_cache(256)
def _stretches_meet(distance: int, *shapes_and_strides: tuple[int, ...]) -> bool:
    a_shape, a_strides, b_shape, b_strides = shapes_and_strides
    a, b = (
        [axis for axis in zip(*pair, strict=True) if axis[0] > 1]
        for pair in ((a_shape, a_strides), (b_shape, b_strides))
    )
    whole = abs(distance) + 1 + sum(size * stride for size, stride in a + b)
    # They are apart if, modulo some period, each stays within a stretch of its own.
    for period in {whole, *(stride for _, stride in a + b if stride)}:
        a_reach, b_reach = (1 + sum((size - 1) * stride for size, stride in x if stride % period) for x in (a, b))
        if a_reach <= distance % period <= period - b_reach:
            return False
    return True


def writable_in_one_pass(written: list[Tensor], read: list[Tensor]) -> bool:
    """Whether each of `written` has a dense last axis, and shares no element with another tensor of either list."""
    others = list(read)
    for target in written:
        if target.stride(-1) != 1 and not target.is_contiguous():
            return False
        for other in others:
            if is_alias(target, other) and may_overlap(target, other):
                return False
        others.append(target)
    return True
