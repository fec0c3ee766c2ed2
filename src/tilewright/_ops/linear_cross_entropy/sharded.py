"""`linear_cross_entropy` on DTensors: tokens split over any mesh axes, and the vocabulary over one."""

from typing import Any

import torch
from torch import Tensor

from tilewright._kernels.cross_entropy import check_formula
from tilewright._ops.linear_cross_entropy.chunks import Head, default_chunk_size
from tilewright._ops.linear_cross_entropy.vocabulary_shard import ShardLoss, VocabularyShard
from tilewright._runtime import sharding
from tilewright._runtime.layout import ceil_div, product_dtype
from tilewright._runtime.registry import OPS
from tilewright._runtime.torch_internals import never_compiled

_OP = "linear_cross_entropy"


@never_compiled
def linear_cross_entropy(
    input: Any, linear_weight: Any, target: Any, *, linear_bias: Any, weight: Any, reduction: str, **options: Any
) -> Tensor:
    from torch.distributed.tensor import Replicate, Shard

    tensors = (input, linear_weight, linear_bias, target, weight)
    mesh, axis = sharding.mesh_of(_OP, *tensors), _vocabulary_axis(*tensors)
    by_token = sharding.common_placements((input,), input.ndim - 1)
    by_class: list[Any] = [Replicate()] * mesh.ndim
    work = list(by_token)
    if axis is not None:
        by_token[axis] = Replicate()
        work[axis] = by_class[axis] = Shard(0)

    hidden = sharding.local_part(input, by_token, work)
    layer, bias = (sharding.local_part(tensor, by_class, work) for tensor in (linear_weight, linear_bias))
    labels, weight = sharding.local_part(target, by_token, work), sharding.whole(weight, work)
    local_reduction = "none" if reduction == "none" else "sum"
    if axis is None:
        loss = OPS[_OP].function(
            hidden, layer, labels, linear_bias=bias, weight=weight, reduction=local_reduction, **options
        )
    else:
        route = OPS[_OP].choose(hidden, layer, bias, labels, weight)
        if route.fallback:
            raise ValueError(
                f"{_OP}: a vocabulary-sharded weight needs the kernels, which cannot serve this call; "
                "replicate it, or use tw.use_backend('reference')"
            )
        constants = (options[name] for name in ("label_smoothing", "z_loss", "softcap"))
        formula = check_formula(_OP, options["ignore_index"], reduction, *constants)
        classes, dtype = linear_weight.shape[0], product_dtype(hidden)
        first = mesh.get_local_rank(axis) * ceil_div(classes, mesh.size(axis))
        own = slice(first, first + layer.shape[0])
        shard = VocabularyShard(route.kernels, mesh.get_group(axis), own, classes, labels, weight, formula)
        # From the whole weight's shape, so that ranks with uneven shards agree on the number of exchanges.
        chunk = options["chunk_size"] or default_chunk_size(Head(hidden, linear_weight, None, dtype, 0))
        eager = reduction != "none" and torch.is_grad_enabled()
        loss = ShardLoss.apply(hidden, layer, bias, shard, dtype, chunk, reduction == "none", eager)

    if reduction == "none":
        return sharding.assemble(loss, mesh, by_token, input.shape[:-1])
    total = _sum_over_ranks(loss, mesh, by_token)
    if reduction == "sum":
        return total
    count = _sum_over_ranks(_count(labels, weight, options["ignore_index"], loss.dtype), mesh, by_token)
    return total * (count != 0) / (count + (count == 0))


def _vocabulary_axis(input: Any, linear_weight: Any, bias: Any, target: Any, weight: Any) -> int | None:
    """The mesh axis over which the weight stays split; None if it is whole, or has to be gathered."""
    from torch.distributed.tensor import Shard

    learned = weight is not None and weight.requires_grad and torch.is_grad_enabled()
    wide = any(tensor is not None and tensor.dtype == torch.float64 for tensor in (input, linear_weight, bias, weight))
    if learned or wide or target.is_floating_point():
        return None
    classes = linear_weight.shape[0]
    for axis, placement in reversed(list(enumerate(linear_weight.placements))):
        ranks = linear_weight.device_mesh.size(axis)
        none_empty = (ranks - 1) * ceil_div(classes, ranks) < classes
        if type(placement) is Shard and sharding.split_axis(placement, 2) == 0 and ranks > 1 and none_empty:
            return axis
    return None


def _sum_over_ranks(value: Tensor, mesh: Any, by_token: list[Any]) -> Any:
    from torch.distributed.tensor import Partial, Replicate

    terms = [each if each.is_replicate() else Partial() for each in by_token]
    return sharding.assemble(value, mesh, terms, ()).redistribute(placements=[Replicate()] * mesh.ndim)


def _count(target: Tensor, weight: Tensor | None, ignore_index: int, dtype: torch.dtype) -> Tensor:
    """What these tokens add to the mean's denominator."""
    if target.is_floating_point():
        return target.new_full((), target.shape[:-1].numel(), dtype=dtype)
    index = target.long()
    valid = index != ignore_index
    if weight is None:
        return valid.sum().to(dtype)
    return torch.where(valid, weight.to(dtype)[index.clamp(0, weight.shape[0] - 1)], 0.0).sum()
