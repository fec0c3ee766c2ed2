"""What LayerNorm and GroupNorm share. The row kernels can cut each row into groups, and so serve both."""

from typing import Any

import torch
from torch import Tensor

from tilewright._runtime import checks
from tilewright._runtime.layout import fresh_like


def check_options(
    op: str, x: Tensor, channels: int, weight: Tensor | None, bias: Tensor | None, eps: Any, out_dtype: Any
) -> tuple[float, bool]:
    """`eps` as a float, and whether a float32 result was asked for."""
    if weight is not None:
        checks.shaped(op, "weight", weight, x, (channels,))
    if bias is not None:
        checks.shaped(op, "bias", bias, x, (channels,))
    if out_dtype is not None:
        checks.one_of(op, "out_dtype", out_dtype, (x.dtype, torch.float32))
    return checks.number(op, "eps", eps, 0.0), out_dtype is torch.float32


def parameter_gradient(parameter: Tensor | None, wanted: bool, x: Tensor) -> Tensor | None:
    """Room for a parameter's gradient; zeros if `x` is empty, since no kernel will run."""
    if parameter is None or not wanted:
        return None
    return fresh_like(parameter) if x.numel() else parameter.new_zeros(parameter.shape)
