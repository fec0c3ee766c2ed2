"""Argument checks. Each error names the op, the argument, what was expected and what came."""

import math
import numbers
import os
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tilewright._runtime.torch_internals import is_mapped

KERNEL_DTYPES = frozenset((torch.float32, torch.float16, torch.bfloat16))
FLOAT_DTYPES = KERNEL_DTYPES | {torch.float64}
INDEX_DTYPES = frozenset((torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8))
REDUCTIONS = ("mean", "sum", "none")
# Kernels take their numbers as float32, and a GPU may flush a subnormal one to zero.
SMALLEST, LARGEST = torch.finfo(torch.float32).tiny, torch.finfo(torch.float32).max


def debugging() -> bool:
    """Whether indices on a GPU are checked too, at the price of a synchronisation."""
    return os.environ.get("TILEWRIGHT_DEBUG") == "1"


def readable(values: Tensor) -> bool:
    """Whether a check may look at the values. A GPU would have to wait, so there only when debugging."""
    if torch.compiler.is_compiling() or type(values) is not Tensor:
        return False
    return (values.is_cpu or (debugging() and not values.is_meta)) and not is_mapped(values)


def describe(value: object) -> str:
    if not isinstance(value, Tensor):
        return type(value).__name__
    layout = "" if value.layout is torch.strided else f"{value.layout} "
    return f"a {layout}{value.dtype} tensor"


def floating(op: str, name: str, value: Any, beside: Tensor | None = None, min_axes: int = 0) -> None:
    """`value` is a dense floating tensor with at least `min_axes` axes, on the device of `beside`."""
    if not isinstance(value, Tensor) or value.dtype not in FLOAT_DTYPES or value.layout is not torch.strided:
        raise TypeError(f"{op}: {name} must be a float32, float16, bfloat16 or float64 tensor; got {describe(value)}")
    if min_axes and value.ndim < min_axes:
        raise ValueError(f"{op}: {name} must have at least {min_axes} axes; got shape {tuple(value.shape)}")
    if beside is not None and value.device != beside.device:
        raise wrong_device(op, name, value, beside)


def indices(op: str, name: str, value: Any, beside: Tensor) -> None:
    if not isinstance(value, Tensor) or value.dtype not in INDEX_DTYPES or value.layout is not torch.strided:
        raise TypeError(f"{op}: {name} must be an integer tensor; got {describe(value)}")
    if value.device != beside.device:
        raise wrong_device(op, name, value, beside)


def shaped(op: str, name: str, value: Any, beside: Tensor, expected: Sequence[int]) -> None:
    """`value` is a floating tensor of this shape on the device of `beside`."""
    floating(op, name, value, beside)
    if value.shape != expected:
        shape(op, name, value, expected)


def shape(op: str, name: str, value: Tensor, expected: Sequence[int]) -> None:
    if value.shape != tuple(expected):
        raise ValueError(f"{op}: {name} must have shape {tuple(expected)}; got {tuple(value.shape)}")


def dtype(op: str, name: str, value: Tensor, expected: torch.dtype) -> None:
    if value.dtype != expected:
        raise TypeError(f"{op}: {name} must have dtype {expected}; got {value.dtype}")


def number(op: str, name: str, value: Any, low: float = -LARGEST, high: float = LARGEST) -> float:
    """`value` as a float in [low, high]. A `high` past float32's range is for a limit, which may become infinite."""
    if type(value) is not float:
        if isinstance(value, bool) or not isinstance(value, (numbers.Real, torch.SymFloat, torch.SymInt)):
            raise TypeError(f"{op}: {name} must be a number; got {describe(value)}")
        try:
            value = float(value)
        except OverflowError:
            value = math.inf if value > 0 else -math.inf
    if not low <= value <= high:
        if value > high == LARGEST or value < low == -LARGEST:
            raise ValueError(f"{op}: {name} must be finite in float32; got {value}")
        low, high = -math.inf if low == -LARGEST else low, math.inf if high == LARGEST else high
        raise ValueError(f"{op}: {name} must be between {low} and {high}; got {value}")
    return value


def positive(op: str, name: str, value: Any, high: float = LARGEST) -> float:
    """A number that a kernel can divide by."""
    value = number(op, name, value, -math.inf, math.inf)
    if not SMALLEST <= value <= high:
        raise ValueError(f"{op}: {name} must be positive and finite in float32; got {value}")
    return value


def integer(op: str, name: str, value: Any, low: int = -(2**63)) -> int:
    if isinstance(value, bool) or not isinstance(value, (numbers.Integral, torch.SymInt)):
        raise TypeError(f"{op}: {name} must be an integer; got {describe(value)}")
    if not low <= int(value) < 2**63:
        raise ValueError(f"{op}: {name} must be a 64-bit integer of at least {low}; got {value}")
    return int(value)


def axis(op: str, name: str, value: Any, ndim: int) -> int:
    """`value` as a non-negative axis of a tensor with `ndim` axes."""
    value = integer(op, name, value)
    if not -ndim <= value < ndim:
        raise IndexError(f"{op}: {name} must be between {-ndim} and {ndim - 1}; got {value}")
    return value % ndim


def one_of(op: str, name: str, value: Any, options: Sequence[Any]) -> None:
    if isinstance(value, Tensor) or value not in options:
        raise ValueError(f"{op}: {name} must be one of {', '.join(map(repr, options))}; got {value!r}")


def out(op: str, value: Any, like: Tensor, *others: Tensor | None) -> None:
    """`out=` has the shape, dtype and device of `like`, and no gradient is being asked of the call."""
    shaped(op, "out", value, like, like.shape)
    dtype(op, "out", value, like.dtype)
    if not value.is_contiguous():
        not_expanded(op, "out", value)
    if torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in (value, like, *others)):
        raise ValueError(f"{op}: out= is not differentiable, but an argument requires grad; use torch.no_grad()")


def not_expanded(op: str, name: str, value: Tensor) -> None:
    """For a tensor that will be written. Hot paths ask only about one that is not contiguous."""
    if any(stride == 0 and size > 1 for stride, size in zip(value.stride(), value.shape, strict=True)):
        raise ValueError(f"{op}: {name} must not be an expanded tensor; got strides {value.stride()}")


def wrong_device(op: str, name: str, value: Tensor, beside: Tensor) -> ValueError:
    return ValueError(f"{op}: {name} must be on {beside.device}, with the other tensors; got {value.device}")
