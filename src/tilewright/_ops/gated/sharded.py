"""Gated activations on DTensors."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from tilewright._runtime import sharding
from tilewright._runtime.registry import OPS


def gated(op: str) -> Callable[..., Tensor]:
    packed = sharding.row_wise(op)  # in [gate | up], a column and its partner may lie on different ranks

    def call(gate: Any, up: Any) -> Tensor:
        if up is None:
            return packed(gate)
        mesh, placements = sharding.mesh_of(op, gate, up), sharding.common_placements((gate, up), gate.ndim)
        parts = [sharding.local_part(tensor, placements, placements) for tensor in (gate, up)]
        return sharding.assemble(OPS[op].function(*parts), mesh, placements, gate.shape)

    return call
