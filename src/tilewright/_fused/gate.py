"""A gated activation and the projection after it."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tilewright._fused import reference
from tilewright._fused.block import Backward, Block, Forward, as_matrix, last_projection, prepare, run
from tilewright._fused.joint import JointGradients
from tilewright._fused.projection import Projection
from tilewright._ops import gated
from tilewright._runtime.layout import product_dtype
from tilewright._runtime.registry import Route

GATE_AND_PROJECT = Block("gate_and_project", reference.gate_and_project)


@GATE_AND_PROJECT.fused
def gate_and_project(
    gate: Tensor, up: Tensor | None, activation: int, projection: Projection, residual: Tensor | None
) -> Tensor | None:
    """`residual + projection(activation(gate) * up)`. Without `up`, `gate` is [gate | up]."""
    op = gated.ACTIVATIONS[activation]
    prepared = prepare(op.name, [projection], gate, up, residual)
    if prepared is None or product_dtype(gate) != gate.dtype or not gate.is_contiguous():
        return None
    if up is not None and (up.shape != gate.shape or up.dtype != gate.dtype or not up.is_contiguous()):
        return None
    width, odd = divmod(gate.shape[-1], 2 if up is None else 1)
    outputs = projection.outputs_for(width)
    if odd or not outputs or (residual is not None and residual.shape != (*gate.shape[:-1], outputs)):
        return None
    route = op.choose(gate, up)
    if route.fallback:
        return None
    return run(_GateAndProject(route, activation, width), _GateInputs(gate, up, residual), prepared)


class _GateInputs(NamedTuple):
    gate: Any
    up: Any
    residual: Any


class _GateAndProject(NamedTuple):
    route: Route
    activation: int
    width: int

    @property
    def op(self) -> str:
        return self.route.op.name

    def forward(self, inputs: _GateInputs, projections: Sequence[Projection]) -> Forward:
        (gate, up, residual), (down,) = inputs, projections
        hidden = as_matrix(gated.forward(self.route, gate, up, self.activation), gate.dtype)
        result, joint, finish = last_projection(self.op, down, hidden, gate, residual)
        return Forward(result, (gate, up), [joint], finish)

    def backward(
        self, wanted: _GateInputs, kept: Sequence[Any], joints: Sequence[JointGradients], grads: Sequence[Tensor]
    ) -> Backward:
        (gate, up), (down,), (dresult,) = kept, joints, grads
        down.receive([as_matrix(dresult, gate.dtype)])
        dhidden = gate.new_empty((*gate.shape[:-1], self.width))
        down.of_input(matrix := as_matrix(dhidden, gate.dtype), False)
        dgate, dup = torch.empty_like(gate), None if up is None else torch.empty_like(up)
        hidden = dhidden if down.reads_input else None  # written over its own gradient
        self.route.kernels.gated_backward(dhidden, gate, up, dgate, dup, hidden, self.activation)
        dparameters = down.of_parameters(None if hidden is None else matrix)
        return Backward(_GateInputs(dgate, dup, dresult if wanted.residual else None), dparameters)
