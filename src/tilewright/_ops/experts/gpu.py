"""Plans grouped products on a GPU. Group sizes never come to the host, unless TILEWRIGHT_DEBUG asks for a check."""

from torch import Tensor

from tilewright._ops.experts.gpu_plan import Plan
from tilewright._ops.experts.gpu_routing import sort_by_expert
from tilewright._ops.experts.routing import check_ids, checked_sizes
from tilewright._runtime.checks import debugging


def by_sizes(op: str, sizes: Tensor, x: Tensor, others: tuple[Tensor, ...]) -> Plan:
    """`others` are the tensors besides `x` that the plan's kernels will read, weights first."""
    if debugging() and not x.is_meta:
        checked_sizes(op, sizes, x.shape[0])
    return Plan(sizes, x.shape[0], x, None)


def by_expert(ids: Tensor, weights: Tensor, x: Tensor, others: tuple[Tensor, ...]) -> Plan:
    experts = others[0].shape[0]
    if debugging() and not x.is_meta:
        check_ids(ids, experts)
    sizes, choices = sort_by_expert(ids, weights, experts)
    return Plan(sizes, ids.numel(), x, choices)
