"""A whole SwiGLU MLP as one expert, whose kernels gate inside the products and so save two passes over memory.

Those kernels read the weights themselves, so this block takes only bases that are one product, and expands a packed
one for it. The last projection's adapters must have no dropout, whose mask cannot join a product.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tilewright._fused import reference
from tilewright._fused.block import Backward, Block, Forward, as_matrix, last_projection, prepare, run
from tilewright._fused.joint import Joint
from tilewright._fused.norm import NormAndProject, NormInputs, choose_norm
from tilewright._fused.projection import Dense, Projection, adapters_in, base_of
from tilewright._fused.reference import NormParameters
from tilewright._kernels.product import Term, expanded
from tilewright._ops import experts
from tilewright._ops.experts.terms import GateTerm
from tilewright._runtime.layout import product_dtype
from tilewright._runtime.registry import HAS_TRITON, Route

NORM_AND_SWIGLU = Block("norm_and_swiglu", reference.norm_and_swiglu)


@NORM_AND_SWIGLU.fused
def norm_and_swiglu(
    x: Tensor, residual: Tensor, norm: NormParameters, projections: Sequence[Projection]
) -> Tensor | None:
    """`h + down(silu(gate(n)) * up(n))`, for `h = x + residual` and its norm `n`.

    `projections` are gate, up and down, or [gate | up] and down.
    """
    prepared = prepare("grouped_swiglu", projections, x, residual, norm.weight)
    if prepared is None or not _fusable(prepared) or not _fit_together(x.shape[-1], prepared):
        return None
    if not (before := choose_norm(x, residual, norm)):
        return None
    route = experts.GROUPED_SWIGLU.choose(x, *_dense_weights(prepared))
    return (
        None if route.fallback else run(_NormAndSwiGLU(route, before), NormInputs(x, residual, norm.weight), prepared)
    )


def beats_the_vendor(x: Tensor, projections: Sequence[Projection]) -> bool:
    """Whether this block is faster than two with the vendor's products."""
    if not (x.is_cuda and HAS_TRITON and product_dtype(x).itemsize == 2 and x.numel()):
        return False
    suits = experts.GROUPED_SWIGLU.triton.kernels.suits_dense_mlp
    if not (_fusable(projections) and suits(x, base_of(projections[-1]).weight_count // x.shape[-1])):
        return False
    return all(weight.is_contiguous() for weight in _dense_weights(projections))


def _fusable(projections: Sequence[Projection]) -> bool:
    dropout = any(adapter.dropout_p for adapter in adapters_in(projections[-1]))
    return not dropout and all(base_of(each).is_one_product for each in projections)


def _dense_weights(projections: Sequence[Projection]) -> list[Tensor]:
    return [base.weight for base in map(base_of, projections) if type(base) is Dense]


def _fit_together(features: int, projections: Sequence[Projection]) -> bool:
    *first, down = projections
    width, odd = divmod((first[0].outputs_for(features) or 0) * len(first), 2)
    alike = first[-1].outputs_for(features) == first[0].outputs_for(features)
    return bool(width) and not odd and alike and down.outputs_for(width) == features


class _NormAndSwiGLU(NamedTuple):
    route: Route
    norm: NormAndProject

    @property
    def op(self) -> str:
        return self.route.op.name

    def _one_group(self, x: Tensor, *matrices: Tensor) -> Any:
        return self.route.kernels.by_sizes(self.op, x.new_full((1,), len(x), dtype=torch.int64), x, matrices)

    def forward(self, inputs: NormInputs, projections: Sequence[Projection]) -> Forward:
        *first, down = projections
        normed, stream = self.norm.normalize(inputs)
        normed = as_matrix(normed, self.norm.dtype)
        weights = [expanded(base_of(each).matrix(), normed.dtype) for each in first]
        w_gate, w_up = (half.T[None] for half in (weights if len(first) == 2 else weights[0].chunk(2)))
        width = w_gate.shape[2]
        joint, group = Joint(self.op, first, normed), self._one_group(normed, w_gate, w_up)
        low_rank = joint.update and GateTerm(joint.update.low, *(half.T[None] for half in joint.update.b.chunk(2)))
        hidden, gate_up = normed.new_empty((len(normed), width)), normed.new_empty((len(normed), 2 * width))
        group.gate(normed, w_gate, w_up, hidden, gate_up, low_rank)
        del weights, w_gate, w_up
        result, last, finish = last_projection(self.op, down, hidden, stream, stream)
        return Forward(result, (gate_up, stream, inputs.weight), [joint, last], finish)

    def backward(
        self, wanted: NormInputs, kept: Sequence[Tensor], joints: Sequence[Any], grads: Sequence[Tensor]
    ) -> Backward:
        (gate_up, *of_norm), (first, down), (dresult,) = kept, joints, grads
        dy = as_matrix(dresult, self.norm.dtype).contiguous()
        w_down = expanded(down.bases[0].input_term(dy).b, dy.dtype)[None]
        down.receive([dy])
        low_rank = down.adapters and next(Term(dlow, a[None]) for dlow, a in down.adapters.input_terms())
        dgate_up, hidden = torch.empty_like(gate_up), gate_up.new_empty((len(dy), w_down.shape[2]))
        self._one_group(dy, w_down).gate_backward(dy, w_down, gate_up, dgate_up, hidden, None, low_rank)
        ddown = down.of_parameters(hidden)
        del hidden, w_down
        before = self.norm.backward(wanted, of_norm, [first], (dresult, None, *dgate_up.chunk(len(first.bases), 1)))
        return Backward(before.of_inputs, [*before.of_projections, *ddown])
