"""Checks and shape rules that the losses share."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tilewright._runtime import checks

_REAL_DTYPES = checks.FLOAT_DTYPES | checks.INDEX_DTYPES | {torch.bool}


def real(op: str, name: str, value: Any, beside: Tensor) -> None:
    """`value` is a floating, integer or bool tensor on the device of `beside`."""
    if not isinstance(value, Tensor) or value.dtype not in _REAL_DTYPES or value.layout is not torch.strided:
        raise TypeError(f"{op}: {name} must be a floating, integer or bool tensor; got {checks.describe(value)}")
    if value.device != beside.device:
        raise checks.wrong_device(op, name, value, beside)


def reduction(op: str, value: Any) -> None:
    checks.one_of(op, "reduction", value, checks.REDUCTIONS)


def broadcast(op: str, names: Sequence[str], tensors: Sequence[Tensor]) -> Sequence[Tensor]:
    """The tensors at their common shape, by PyTorch's rule."""
    shape = tensors[0].shape
    for name, tensor in zip(names[1:], tensors[1:], strict=True):
        if tensor.shape != shape:
            if any(a != b and a != 1 and b != 1 for a, b in zip(shape[::-1], tensor.shape[::-1], strict=False)):
                raise ValueError(f"{op}: {name} must broadcast with shape {tuple(shape)}; got {tuple(tensor.shape)}")
            shape = torch.broadcast_shapes(shape, tensor.shape)
    return [expand(tensor, shape) for tensor in tensors]


def vectors(op: str, names: Sequence[str], tensors: Sequence[Tensor], how: Any) -> Sequence[Tensor]:
    """Checks the reduction, and floating tensors with the same last axis. Gives them with the others broadcast."""
    for name, tensor in zip(names, tensors, strict=True):
        checks.floating(op, name, tensor, tensors[0], 1)
        if tensor.shape[-1] != tensors[0].shape[-1]:
            expected = f"a last axis of {tensors[0].shape[-1]}, as {names[0]} has"
            raise ValueError(f"{op}: {name} must have {expected}; got shape {tuple(tensor.shape)}")
    reduction(op, how)
    return broadcast(op, names, tensors)


def expand(tensor: Tensor, shape: Sequence[int]) -> Tensor:
    """`tensor` at `shape`. It is widened first if autograd will add up its gradient, so that the sum rounds once."""
    if tensor.shape == shape:
        return tensor
    return (widen(tensor) if tensor.requires_grad else tensor).expand(shape)


def check_leading(op: str, name: str, value: Tensor, shape: Sequence[int]) -> None:
    """`value` lines up with the first axes of `shape`, where it may also have size 1."""
    if value.ndim > len(shape) or any(a != b and a != 1 for a, b in zip(value.shape, shape, strict=False)):
        raise ValueError(f"{op}: {name} must match the leading axes of shape {tuple(shape)}; got {tuple(value.shape)}")


def expand_leading(tensor: Tensor, shape: Sequence[int]) -> Tensor:
    missing = len(shape) - tensor.ndim
    return expand(tensor[(..., *[None] * missing)] if missing else tensor, shape)


def widen(tensor: Tensor) -> Tensor:
    return tensor if tensor.dtype == torch.float64 else tensor.float()


def reduce(values: Tensor, reduction: str) -> Tensor:
    """A reduction in plain PyTorch. The mean of nothing is 0."""
    if reduction == "none":
        return values
    return values.mean() if reduction == "mean" and values.numel() else values.sum()


def check_range(op: str, name: str, values: Tensor, low: int, high: int) -> None:
    """Raise unless every value is in [low, high], if they are readable."""
    if checks.readable(values) and values.numel():
        for value in map(int, values.aminmax()):
            if not low <= value <= high:
                raise IndexError(f"{op}: {name} must be between {low} and {high}; got {value}")
