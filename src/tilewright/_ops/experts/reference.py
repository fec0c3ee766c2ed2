"""Grouped products and experts in plain PyTorch, one expert at a time."""

import torch
import torch.nn.functional as F
from torch import Tensor

from tilewright._ops.experts.routing import check_ids, checked_sizes
from tilewright._ops.matmul.reference import matmul


def _grouped(op: str, x: Tensor, weights: Tensor, group_sizes: Tensor) -> Tensor:
    if x.is_meta:
        return matmul(x, weights[0])
    groups = x.split(checked_sizes(op, group_sizes, x.shape[0]))
    return torch.cat([matmul(rows, weight) for rows, weight in zip(groups, weights.unbind(), strict=True)])


def grouped_matmul(x: Tensor, weights: Tensor, group_sizes: Tensor) -> Tensor:
    return _grouped("grouped_matmul", x, weights, group_sizes)


def grouped_swiglu(x: Tensor, w_gate: Tensor, w_up: Tensor | None, w_down: Tensor, group_sizes: Tensor) -> Tensor:
    halves = w_gate.tensor_split(2, -1) if w_up is None else (w_gate, w_up)
    gate, up = (_grouped("grouped_swiglu", x, weights, group_sizes) for weights in halves)
    return _grouped("grouped_swiglu", F.silu(gate) * up, w_down, group_sizes)


def moe_swiglu(
    x: Tensor, w_gate: Tensor, w_up: Tensor | None, w_down: Tensor, expert_ids: Tensor, expert_weights: Tensor
) -> Tensor:
    experts, (tokens, top_k) = w_gate.shape[0], expert_ids.shape
    if not x.is_meta:
        check_ids(expert_ids, experts)
    ids = expert_ids.flatten().long()
    order = ids.argsort(stable=True)
    sizes = ids.new_zeros(experts).index_add(0, ids, torch.ones_like(ids))
    rows = grouped_swiglu(x.repeat_interleave(top_k, 0)[order], w_gate, w_up, w_down, sizes)
    rows = rows[order.argsort()].view(tokens, top_k, w_down.shape[-1]).to(torch.promote_types(x.dtype, torch.float32))
    return (rows * expert_weights.unsqueeze(-1)).sum(1).to(x.dtype)
