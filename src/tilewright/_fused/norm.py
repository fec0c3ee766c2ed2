"""A residual add, an RMSNorm and the projections after it."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tilewright._fused import reference
from tilewright._fused.block import Backward, Block, Forward, as_matrix, prepare, project, run
from tilewright._fused.projection import Gradients, Projection
from tilewright._fused.reference import Normed, NormParameters
from tilewright._ops import rms_norm
from tilewright._runtime.layout import fresh_like, product_dtype, unit_stride
from tilewright._runtime.registry import Route

NORM_AND_PROJECT = Block("norm_and_project", reference.norm_and_project)


@NORM_AND_PROJECT.fused
def norm_and_project(
    x: Tensor, residual: Tensor | None, norm: NormParameters, projections: Sequence[Projection]
) -> Normed | None:
    """`x + residual`, its norm, and each projection of that."""
    prepared = prepare("rms_norm", projections, x, residual, norm.weight)
    if prepared is None or not all(each.outputs_for(x.shape[-1]) for each in prepared):
        return None
    if not (derivation := choose_norm(x, residual, norm)):
        return None
    stream, normed, *projected = run(derivation, NormInputs(x, residual, norm.weight), prepared)
    return Normed(stream, normed, projected)


class NormInputs(NamedTuple):
    x: Any
    residual: Any
    weight: Any


class NormAndProject(NamedTuple):
    route: Route
    eps: float
    offset: float
    dtype: torch.dtype  # of the products

    @property
    def op(self) -> str:
        return self.route.op.name

    def normalize(self, inputs: NormInputs) -> tuple[Tensor, Tensor]:
        """The norm, and the stream that it was taken of."""
        if inputs.residual is None:
            return rms_norm.forward(self.route, inputs.x, inputs.weight, self.eps, self.offset), inputs.x
        return rms_norm.add_forward(self.route, *inputs, self.eps, self.offset)

    def forward(self, inputs: NormInputs, projections: Sequence[Projection]) -> Forward:
        normed, stream = self.normalize(inputs)
        op, rounded, leading = self.op, as_matrix(normed, self.dtype), normed.shape[:-1]
        projected, saved = zip(*[project(op, each, rounded, leading) for each in projections], strict=True)
        return Forward((stream, normed, *projected), (stream, inputs.weight), saved)

    def backward(
        self, wanted: NormInputs, kept: Sequence[Tensor], projections: Sequence[Gradients], grads: Sequence[Any]
    ) -> Backward:
        (stream, weight), (dstream, dnormed, *dys) = kept, grads
        dys = [dy if dy is None else as_matrix(dy, self.dtype) for dy in dys]
        used = [(each, dy) for each, dy in zip(projections, dys, strict=True) if dy is not None]
        if dnormed is None and not used:
            return Backward(NormInputs(dstream, dstream if wanted.residual else None, None), [None] * len(dys))

        total = stream.new_empty(stream.shape, dtype=self.dtype)
        if dnormed is not None:
            total.copy_(dnormed)
        matrix = as_matrix(total, self.dtype)
        for index, (each, dy) in enumerate(used):
            each.of_input(dy, matrix, index > 0 or dnormed is not None)

        # The norm's backward has the row at hand, so it also writes the output that the weights' gradients need.
        total = total if stream.dtype in (self.dtype, torch.float32) else total.to(stream.dtype)
        normed = torch.empty_like(total) if any(each.reads_input for each, _ in used) else None
        dx, dweight = fresh_like(stream), fresh_like(weight) if wanted.weight else None
        sources = (total, dstream if dstream is None else unit_stride(dstream), unit_stride(stream), None, weight)
        self.route.kernels.rms_norm_backward(*sources, dx, normed, dweight, self.eps, self.offset)

        normed = normed if normed is None else as_matrix(normed, self.dtype)
        return Backward(
            NormInputs(dx, dx if wanted.residual else None, dweight),
            [dy if dy is None else each.of_parameters(dy, normed) for each, dy in zip(projections, dys, strict=True)],
        )


def choose_norm(x: Tensor, residual: Tensor | None, norm: NormParameters) -> NormAndProject | None:
    """None unless a block can use the norm's kernels."""
    # The backward starts from the stored sum, which float16 may have overflowed.
    if residual is not None and (residual.dtype == torch.float16 or residual.shape != x.shape):
        return None
    op = rms_norm.RMS_NORM if residual is None else rms_norm.ADD_RMS_NORM
    eps, offset = rms_norm.check_arguments(op.name, x, *norm)
    route = op.choose(x, residual, norm.weight)
    return None if route.fallback else NormAndProject(route, eps, offset, product_dtype(x))
