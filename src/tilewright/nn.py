"""Modules with the constructors and state dicts of `torch.nn`'s.

The norms' `forward` methods read only the stock modules' attributes, so `tw.patch` can run them on stock instances.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tilewright._ops.cross_entropy import cross_entropy
from tilewright._ops.gated import silu_and_mul
from tilewright._ops.group_norm import group_norm
from tilewright._ops.layer_norm import layer_norm
from tilewright._ops.linear_cross_entropy import linear_cross_entropy
from tilewright._ops.matmul import linear
from tilewright._ops.rms_norm import rms_norm
from tilewright._runtime import checks
from tilewright._runtime.torch_internals import any_autocast, has_kernel_for

__all__ = ["GroupNorm", "LayerNorm", "LinearCrossEntropyLoss", "RMSNorm", "SwiGLU"]


def _autocast_devices(op: str) -> tuple[str, ...]:
    """Where autocast runs PyTorch's `op` in float32. That differs between devices and between releases."""
    keys = {"cuda": "AutocastCUDA", "cpu": "AutocastCPU", "mps": "AutocastMPS", "xpu": "AutocastXPU"}
    return tuple(device for device, key in keys.items() if has_kernel_for(f"aten::{op}", key))


_WIDENED_ON = {op: _autocast_devices(op) for op in ("rms_norm", "layer_norm", "group_norm")}


def _stock_dtype(op: str, x: Tensor) -> torch.dtype | None:
    """float32 where autocast would widen `x` for PyTorch's `op`; otherwise None, for `x`'s own."""
    if any_autocast() and x.dtype in (torch.float16, torch.bfloat16):
        device = x.device.type
        if device in _WIDENED_ON[op] and torch.is_autocast_enabled(device):
            return torch.float32
    return None


def _as_one_axis(name: str, shape: Sequence[int], x: Tensor, *parameters: Tensor | None) -> Sequence[Any]:
    """`x` and the parameters with the normalised axes merged."""
    if len(shape) == 1 and isinstance(x, Tensor) and x.ndim and x.shape[-1] == shape[0]:
        return x, *parameters
    checks.floating(name, "input", x)
    if not shape or x.shape[-len(shape) :] != tuple(shape):
        raise ValueError(f"{name}: input must end in the axes {tuple(shape)}; got shape {tuple(x.shape)}")
    return [tensor if tensor is None else tensor.flatten(-len(shape)) for tensor in (x, *parameters)]


class RMSNorm(torch.nn.RMSNorm):
    """`torch.nn.RMSNorm` on `tw.rms_norm`."""

    def forward(self, x: Tensor) -> Tensor:
        rows, weight = _as_one_axis("RMSNorm", self.normalized_shape, x, self.weight)
        y = rms_norm(rows.float() if _stock_dtype("rms_norm", x) else rows, weight, self.eps)
        return y if rows is x else y.view(x.shape)


class LayerNorm(torch.nn.LayerNorm):
    """`torch.nn.LayerNorm` on `tw.layer_norm`."""

    def forward(self, input: Tensor) -> Tensor:
        rows, weight, bias = _as_one_axis("LayerNorm", self.normalized_shape, input, self.weight, self.bias)
        y = layer_norm(rows, weight, bias, self.eps, out_dtype=_stock_dtype("layer_norm", input))
        return y if rows is input else y.view(input.shape)


class GroupNorm(torch.nn.GroupNorm):
    """`torch.nn.GroupNorm` on `tw.group_norm`. `activation="silu"` fuses a SiLU after it."""

    def __init__(
        self,
        num_groups: int,
        num_channels: int,
        eps: float = 1e-5,
        affine: bool = True,
        device: Any = None,
        dtype: Any = None,
        *,
        bias: bool = True,
        activation: str | None = None,
    ) -> None:
        checks.integer("GroupNorm", "num_groups", num_groups, 1)
        checks.one_of("GroupNorm", "activation", activation, (None, "silu"))
        super().__init__(num_groups, num_channels, eps, affine, device, dtype)
        if not bias:  # not an argument of every supported torch
            self.register_parameter("bias", None)
        self.fused_activation = activation

    def reset_parameters(self) -> None:
        if self.weight is not None:
            torch.nn.init.ones_(self.weight)
        if self.bias is not None:
            torch.nn.init.zeros_(self.bias)

    def forward(self, input: Tensor) -> Tensor:
        checks.floating("GroupNorm", "input", input)
        activation = self.fused_activation if isinstance(self, GroupNorm) else None
        dtype = _stock_dtype("group_norm", input)
        return group_norm(
            input, self.num_groups, self.weight, self.bias, self.eps, activation=activation, out_dtype=dtype
        )

    def extra_repr(self) -> str:
        return super().extra_repr() + (f", activation={self.fused_activation!r}" if self.fused_activation else "")


class SwiGLU(torch.nn.Module):
    """`silu(gate) * up`, with `torch.nn.GLU`'s constructor. A lone input is [gate | up] along `dim`."""

    def __init__(self, dim: int = -1) -> None:
        super().__init__()
        self.dim = checks.integer("SwiGLU", "dim", dim)

    def forward(self, input: Tensor, up: Tensor | None = None) -> Tensor:
        if up is not None or self.dim == -1:
            return silu_and_mul(input, up)
        checks.floating("SwiGLU", "input", input)
        dim = checks.axis("SwiGLU", "dim", self.dim, input.ndim)
        if input.shape[dim] % 2:
            raise ValueError(f"SwiGLU: input must have an even size on axis {dim}; got shape {tuple(input.shape)}")
        # Merged with the axes after it, this one is still [gate | up].
        return silu_and_mul(input.flatten(dim)).unflatten(dim, (input.shape[dim] // 2, *input.shape[dim + 1 :]))

    def extra_repr(self) -> str:
        return f"dim={self.dim}"


class LinearCrossEntropyLoss(torch.nn.Module):
    """A linear layer and its cross-entropy on `tw.linear_cross_entropy`, as torch 2.13's module of this name.

    Of `options`, only `batch_chunk_size` is read. With `out_features` the logits are computed whole.
    """

    weight: Tensor | None

    def __init__(
        self,
        in_features: int,
        num_classes: int,
        *,
        out_features: tuple[int, ...] = (),
        bias: bool = False,
        device: Any = None,
        dtype: Any = None,
        reduction: str = "mean",
        weight: Tensor | None = None,
        ignore_index: int | None = None,
        label_smoothing: float = 0.0,
        options: Any = None,
        z_loss: float = 0.0,
        softcap: float | None = None,
        chunk_size: int | None = None,
    ) -> None:
        super().__init__()
        name = "LinearCrossEntropyLoss"
        checks.one_of(name, "reduction", reduction, checks.REDUCTIONS)
        if weight is not None:
            checks.shaped(name, "weight", weight, weight, (num_classes,))
        self.register_buffer("weight", weight)
        self.linear = torch.nn.Linear(in_features, num_classes * math.prod(out_features), bias, device, dtype)
        self.num_classes, self.out_features = num_classes, tuple(out_features)
        self.reduction, self.ignore_index, self.options = reduction, ignore_index, options
        self.label_smoothing = checks.number(name, "label_smoothing", label_smoothing, 0.0, 1.0)
        self.z_loss, self.softcap = z_loss, softcap
        self.chunk_size = getattr(options, "batch_chunk_size", None) if chunk_size is None else chunk_size

    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        head, bias = self.linear.weight, self.linear.bias
        formula: dict[str, Any] = {
            "weight": self.weight,
            "ignore_index": -100 if self.ignore_index is None else self.ignore_index,
            "reduction": self.reduction,
            "label_smoothing": self.label_smoothing,
            "z_loss": self.z_loss,
            "softcap": self.softcap,
        }
        if not self.out_features:
            return linear_cross_entropy(input, head, target, linear_bias=bias, chunk_size=self.chunk_size, **formula)
        logits = linear(input, head, bias).unflatten(-1, (self.num_classes, *self.out_features))
        return cross_entropy(logits, target, dim=input.ndim - 1, **formula)

    def extra_repr(self) -> str:
        names = ("num_classes", "out_features", "reduction", "ignore_index", "label_smoothing", "z_loss", "softcap")
        return ", ".join(f"{name}={getattr(self, name)!r}" for name in names)
