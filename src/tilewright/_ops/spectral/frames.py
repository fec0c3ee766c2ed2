"""Cutting a signal into windowed frames, and its adjoint, overlap-add. Padding is the case of one frame."""

from typing import Any

import torch
from torch import Tensor

from tilewright._ops.spectral.signals import matrix
from tilewright._runtime.primitive import primitive
from tilewright._runtime.registry import Route


# Scales are `Scalar` because they follow from lengths: a `float` would make torch.compile specialise on each length.
@primitive(
    "spectral_frame(Tensor x, Tensor? window, SymInt frames, SymInt size, SymInt hop, SymInt offset, bool reflect,"
    " Scalar scale) -> Tensor"
)
def frame(
    kernels: Any,
    x: Tensor,
    window: Tensor | None,
    frames: int,
    size: int,
    hop: int,
    offset: int,
    reflect: bool,
    scale: float,
) -> Tensor:
    """Float32 `result[..., f, j] = scale * window[j] * x[..., f * hop + j - offset]`.

    Past its ends `x` is zero, or mirrored once with `reflect`. `window` is float32.
    """
    result = x.new_empty((*x.shape[:-1], frames, size), dtype=torch.float32)
    if result.numel():
        window = window if window is None else window.contiguous()
        kernels.spectral_frame(matrix(x), window, result, hop, offset, reflect, scale)
    return result


@primitive(
    "spectral_overlap_add(Tensor frames, Tensor? window, Tensor? divisor, SymInt length, SymInt hop, SymInt offset,"
    " Scalar scale, ScalarType dtype) -> Tensor"
)
def overlap_add(
    kernels: Any,
    frames: Tensor,
    window: Tensor | None,
    divisor: Tensor | None,
    length: int,
    hop: int,
    offset: int,
    scale: float,
    dtype: torch.dtype,
) -> Tensor:
    """The adjoint of `frame` without reflection, with sample t divided by `divisor[t]`. All inputs are float32."""
    result = frames.new_empty((*frames.shape[:-2], length), dtype=dtype)
    if result.numel():
        window, divisor = (vector if vector is None else vector.contiguous() for vector in (window, divisor))
        kernels.spectral_overlap_add(frames.contiguous(), window, divisor, result, hop, offset, scale)
    return result


def fit(route: Route, x: Tensor, size: int, scale: float = 1.0, *, reflect: bool = False) -> Tensor:
    """`x` times `scale` in float32, with its last axis cut or padded to `size`."""
    return frame(route, x, None, 1, size, size, 0, reflect, scale).squeeze(-2)


def _save_frame(ctx: Any, arguments: tuple[Any, ...], result: Tensor) -> tuple[Any, ...]:
    x, window, *ctx.geometry = arguments
    ctx.length, ctx.dtype = x.shape[-1], x.dtype
    return x if window is not None and window.requires_grad else None, window


def _frame_backward(ctx: Any, saved: tuple[Any, ...], grad: Tensor) -> tuple[Any, ...]:
    (x, window), (frames, size, hop, left, reflect, scale), length = saved, ctx.geometry, ctx.length
    dx = dwindow = None
    if ctx.needs_input_grad[0] and not reflect:
        dx = overlap_add(ctx.route, grad, window, None, length, hop, left, scale, ctx.dtype)
    elif ctx.needs_input_grad[0]:
        right = torch.sym_max(0, (frames - 1) * hop + size - left - length)
        padded = overlap_add(ctx.route, grad, window, None, left + length + right, hop, 0, scale, torch.float32)
        padded.narrow(-1, left + 1, left).add_(padded.narrow(-1, 0, left).flip(-1))
        padded.narrow(-1, left + length - 1 - right, right).add_(padded.narrow(-1, left + length, right).flip(-1))
        dx = padded.narrow(-1, left, length)
    if x is not None:
        dwindow = (frame(ctx.route, x, None, *ctx.geometry) * grad).sum_to_size(size)
    return dx, dwindow


def _save_overlap_add(ctx: Any, arguments: tuple[Any, ...], result: Tensor) -> tuple[Any, ...]:
    frames, window, divisor, _, hop, offset, scale, _ = arguments
    ctx.geometry = (*frames.shape[-2:], hop, offset, False, scale)
    learned = any(vector is not None and vector.requires_grad for vector in (window, divisor))
    return window, divisor, *((frames, result) if learned else (None, None))


def _overlap_add_backward(ctx: Any, saved: tuple[Any, ...], grad: Tensor) -> tuple[Any, ...]:
    window, divisor, frames, result = saved
    grad = grad if divisor is None else grad / divisor
    for_frames, for_window, for_divisor, *_ = ctx.needs_input_grad
    return (
        frame(ctx.route, grad, window, *ctx.geometry) if for_frames else None,
        (frame(ctx.route, grad, None, *ctx.geometry) * frames).sum_to_size(window.shape) if for_window else None,
        -(grad * result).sum_to_size(divisor.shape) if for_divisor else None,
    )


frame.differentiate(_save_frame, _frame_backward, twice=True)
overlap_add.differentiate(_save_overlap_add, _overlap_add_backward, twice=True)
