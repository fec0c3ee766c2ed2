"""The dtypes and layouts in which products take their operands."""

import torch
from torch import Tensor

from tilewright._runtime import checks

_any_autocast = torch._C._is_any_autocast_enabled


def compute_dtype(x: Tensor) -> torch.dtype:
    """The dtype that a product of `x` runs in: autocast's, or else its own."""
    if _any_autocast() and x.dtype is not torch.float64 and not x.is_meta and torch.is_autocast_enabled(x.device.type):
        return torch.get_autocast_dtype(x.device.type)
    return x.dtype


def cast(op: str, name: str, value: Tensor, dtype: torch.dtype) -> Tensor:
    """`value` in the product's `dtype`, which autocast may have chosen. A float32 parameter may meet any input."""
    if value.dtype is dtype:
        return value
    if value.dtype is not torch.float32 and compute_dtype(value) is not dtype:
        checks.dtype(op, name, value, dtype)
    return value.to(dtype)


def one_dense_axis(matrices: Tensor) -> Tensor:
    """`matrices` with dense rows or dense columns. The other strides may be anything."""
    strides = matrices.stride()
    return matrices if strides[-1] == 1 or strides[-2] == 1 else matrices.contiguous()
