"""GroupNorm in Triton: hands each layout to its kernels."""

from types import ModuleType

from torch import Tensor

from tilewright._kernels.norms.gpu import layer_norm_backward, layer_norm_forward
from tilewright._kernels.norms.gpu_shared import (
    BackwardInputs,
    ForwardTensors,
    GroupSizes,
    on_boundary,
    sum_parameters,
)
from tilewright._ops.group_norm import gpu_channels_last, gpu_planes, gpu_strips
from tilewright._runtime.layout import dense

__all__ = ["group_norm_backward", "group_norm_forward", "layer_norm_backward", "layer_norm_forward"]


def _sizes(x: Tensor, mean: Tensor) -> GroupSizes:
    (samples, groups), channels = mean.shape, x.shape[1]
    return GroupSizes(samples, groups, channels // groups, x.numel() // (samples * channels))


def _kernels(x: Tensor, sizes: GroupSizes, channels_last: bool, backward: bool, silu: bool) -> ModuleType:
    if not channels_last:
        return gpu_planes
    return gpu_strips if gpu_strips.serves(x, backward, sizes, silu) else gpu_channels_last


def group_norm_forward(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    y: Tensor,
    mean: Tensor,
    rstd: Tensor,
    channels_last: bool,
    eps: float,
    silu: bool,
) -> None:
    tensors, sizes = ForwardTensors(on_boundary(x), dense(weight), dense(bias), y, mean, rstd), _sizes(x, mean)
    _kernels(x, sizes, channels_last, False, silu).forward(tensors, sizes, eps, silu)


def group_norm_backward(
    dy: Tensor,
    x: Tensor,
    mean: Tensor,
    rstd: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    dx: Tensor,
    dweight: Tensor | None,
    dbias: Tensor | None,
    channels_last: bool,
    silu: bool,
) -> None:
    inputs = BackwardInputs(on_boundary(dy), on_boundary(x), mean, rstd, dense(weight), dense(bias))
    sizes = _sizes(x, mean)
    sum_parameters(_kernels(x, sizes, channels_last, True, silu).backward(inputs, dx, sizes, silu), dweight, dbias)
