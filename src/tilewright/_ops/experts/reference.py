"""Grouped products and experts in plain PyTorch, one expert at a time."""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from tilewright._ops.experts.routing import check_ids, checked_sizes
from tilewright._ops.matmul.reference import matmul
from tilewright._ops.quantize.reference import dequantize
from tilewright._ops.quantize.tensor import QuantizedTensor, TransposedQuantized

Weights = Tensor | QuantizedTensor | TransposedQuantized


class LowRank(NamedTuple):
    """`scale * a @ b`, an update to weights of (E, K, N). The factors may have any strides and floating dtypes."""

    a: Tensor  # (E, K, r)
    b: Tensor  # (E, r, N)
    scale: float = 1.0


def _dense(weights: Weights, dtype: torch.dtype) -> Tensor:
    if isinstance(weights, TransposedQuantized):
        return dequantize(weights.mT, dtype).mT
    return dequantize(weights, dtype) if isinstance(weights, QuantizedTensor) else weights


def _grouped(op: str, x: Tensor, weights: Weights, group_sizes: Tensor) -> Tensor:
    weights = _dense(weights, x.dtype)
    if x.is_meta:
        return matmul(x, weights[0])
    groups = x.split(checked_sizes(op, group_sizes, x.shape[0]))
    return torch.cat([matmul(rows, weight) for rows, weight in zip(groups, weights.unbind(), strict=True)])


def grouped_matmul(x: Tensor, weights: Weights, group_sizes: Tensor, *, activations: str | None = None) -> Tensor:
    return _grouped("grouped_matmul", x, weights, group_sizes)


def grouped_swiglu(
    x: Tensor,
    w_gate: Weights,
    w_up: Weights | None,
    w_down: Weights,
    group_sizes: Tensor,
    *,
    activations: str | None = None,
) -> Tensor:
    halves = _dense(w_gate, x.dtype).tensor_split(2, -1) if w_up is None else (w_gate, w_up)
    gate, up = (_grouped("grouped_swiglu", x, weights, group_sizes) for weights in halves)
    return _grouped("grouped_swiglu", F.silu(gate) * up, w_down, group_sizes)


def moe_swiglu(
    x: Tensor,
    w_gate: Weights,
    w_up: Weights | None,
    w_down: Weights,
    expert_ids: Tensor,
    expert_weights: Tensor,
    *,
    activations: str | None = None,
) -> Tensor:
    if not x.is_meta:
        check_ids(expert_ids, w_gate.shape[0])

    def swiglu(rows: Tensor, sizes: Tensor) -> Tensor:
        return grouped_swiglu(rows, w_gate, w_up, w_down, sizes)

    return mixture(swiglu, w_gate.shape[0], x, expert_ids, expert_weights)


def lora_moe_swiglu(
    x: Tensor,
    w_gate_up: Weights,
    w_down: Weights,
    expert_ids: Tensor,
    expert_weights: Tensor,
    gate_up: LowRank | None,
    down: LowRank | None,
    *,
    activations: str | None = None,
) -> Tensor:
    if not x.is_meta:
        check_ids(expert_ids, w_down.shape[0])

    def project(rows: Tensor, weights: Weights, update: LowRank | None, sizes: Tensor) -> Tensor:
        y = grouped_matmul(rows, weights, sizes)
        if update is None:
            return y
        return y + update.scale * grouped_matmul(
            grouped_matmul(rows, update.a.to(y.dtype), sizes), update.b.to(y.dtype), sizes
        )

    def swiglu(rows: Tensor, sizes: Tensor) -> Tensor:
        gate, up = project(rows, w_gate_up, gate_up, sizes).tensor_split(2, -1)
        return project(F.silu(gate) * up, w_down, down, sizes)

    return mixture(swiglu, w_down.shape[0], x, expert_ids, expert_weights)


def mixture(
    by_group: Callable[[Tensor, Tensor], Tensor], experts: int, x: Tensor, expert_ids: Tensor, expert_weights: Tensor
) -> Tensor:
    """`by_group` takes the rows in order of expert, and the size of each one's group."""
    tokens, top_k = expert_ids.shape
    ids = expert_ids.flatten().long()
    order = ids.argsort(stable=True)
    sizes = ids.new_zeros(experts).index_add(0, ids, torch.ones_like(ids))
    rows = by_group(x.repeat_interleave(top_k, 0)[order], sizes)
    rows = rows[order.argsort()].view(tokens, top_k, rows.shape[1]).to(torch.promote_types(x.dtype, torch.float32))
    return (rows * expert_weights.unsqueeze(-1)).sum(1).to(x.dtype)
