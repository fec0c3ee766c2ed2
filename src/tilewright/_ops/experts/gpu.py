"""Chooses a GPU's grouped kernels. Group sizes never come to the host, unless TILEWRIGHT_DEBUG asks for a check."""

from typing import Any

from torch import Tensor

from tilewright._kernels.product.gpu_tiles import suits_hopper
from tilewright._ops.experts.gpu_groups import GpuGroups
from tilewright._ops.experts.gpu_packed_groups import PackedGroups, stand_in
from tilewright._ops.experts.gpu_sorting import Choices, sort_by_expert
from tilewright._ops.experts.routing import check_ids, checked_sizes
from tilewright._ops.experts.stacks import PackedStack, Stack
from tilewright._runtime.checks import debugging
from tilewright._runtime.targets import target_of

# With fewer rows, describing tensors to TMA takes longer than the Hopper kernels save.
_FEWEST_HOPPER_ROWS = 1024
# A dense MLP gains from this many rows on, if their product with one weight is large enough to hide the launches.
_FEWEST_DENSE_ROWS, _LEAST_DENSE_WORK = 4096, 2**35


def suits_dense_mlp(x: Tensor, width: int) -> bool:
    """Whether one group's gating products beat the vendor's products and a pass for the gating."""
    features = x.shape[-1]
    return (
        _FEWEST_DENSE_ROWS <= x.numel() // features < 2**30
        and x.numel() * width >= _LEAST_DENSE_WORK
        and features % 8 == width % 8 == 0
        and target_of(x).hopper_kernels
    )


def by_sizes(op: str, sizes: Tensor, x: Tensor, others: tuple[Stack, ...]) -> GpuGroups | PackedGroups:
    """`others` are the tensors besides `x` that the kernels will read, weights first."""
    if debugging() and not x.is_meta:
        checked_sizes(op, sizes, x.shape[0])
    return _groups(sizes, x.shape[0], x, others, None)


def by_expert(ids: Tensor, weights: Tensor, x: Tensor, others: tuple[Stack, ...]) -> GpuGroups | PackedGroups:
    experts = others[0].shape[0]
    if debugging() and not x.is_meta:
        check_ids(ids, experts)
    sizes, choices = sort_by_expert(ids, weights, experts)
    return _groups(sizes, ids.numel(), x, others, choices)


def _groups(
    sizes: Tensor, rows: int, x: Tensor, others: tuple[Any, ...], choices: Choices | None
) -> GpuGroups | PackedGroups:
    if PackedStack not in map(type, others):
        return _dense_groups(sizes, rows, x, others, choices)

    def make_dense() -> GpuGroups:
        return _dense_groups(sizes, rows, x, tuple(stand_in(other, x.dtype) for other in others), choices)

    return PackedGroups(sizes, rows, x.dtype, choices, make_dense)


def _dense_groups(
    sizes: Tensor, rows: int, x: Tensor, others: tuple[Tensor, ...], choices: Choices | None
) -> GpuGroups:
    if _FEWEST_HOPPER_ROWS <= rows < 2**30 and suits_hopper(target_of(x), x, *others):
        weights = [tensor for tensor in others if tensor.ndim == 3]
        results_align = all(size % 8 == 0 for tensor in weights for size in tensor.shape[1:])
        # Gate and up share one product, so they must be dense along the same axis.
        alike = len(weights) < 3 or (weights[0].stride(2) == 1) == (weights[1].stride(2) == 1)
        if results_align and alike:
            from tilewright._ops.experts.gpu_hopper_groups import HopperGroups

            return HopperGroups(sizes, rows, (x, *others), choices)
    return GpuGroups(sizes, rows, (x, *others), choices)
