"""GroupNorm in Triton: hands each layout to its kernels."""

from torch import Tensor

from tilewright._ops.group_norm import gpu_channels_last, gpu_planes
from tilewright._ops.layer_norm.gpu import layer_norm_backward, layer_norm_forward
from tilewright._ops.layer_norm.gpu_shared import dense, on_boundary, sum_parameters

__all__ = ["group_norm_backward", "group_norm_forward", "layer_norm_backward", "layer_norm_forward"]


def _sizes(x: Tensor, mean: Tensor) -> tuple[int, int, int, int]:
    """Samples, groups, the channels of a group, and positions."""
    (samples, groups), channels = mean.shape, x.shape[1]
    return samples, groups, channels // groups, x.numel() // (samples * channels)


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
    layout = gpu_channels_last if channels_last else gpu_planes
    layout.forward((on_boundary(x), dense(weight), dense(bias), y, mean, rstd), *_sizes(x, mean), eps, silu)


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
    layout = gpu_channels_last if channels_last else gpu_planes
    sources = (on_boundary(dy), on_boundary(x), mean, rstd, dense(weight), dense(bias))
    sum_parameters(layout.backward(sources, dx, *_sizes(x, mean), silu), dweight, dbias)
