"""The blocks in plain PyTorch, as a transformer layer computes them."""

from collections.abc import Sequence

from torch import Tensor

from tilewright._fused.products import Projection
from tilewright._ops import gated
from tilewright._ops.matmul.reference import linear
from tilewright._ops.rms_norm.reference import rms_norm
from tilewright._runtime.layout import product_dtype


def _project(x: Tensor, projection: Projection) -> Tensor:
    (weight, bias), dtype = projection, product_dtype(x)
    return linear(x.to(dtype), weight.to(dtype), bias if bias is None else bias.to(dtype))


def norm_and_project(
    x: Tensor, residual: Tensor | None, weight: Tensor, eps: float, offset: float, projections: Sequence[Projection]
) -> tuple[Tensor, ...]:
    stream = x if residual is None else x + residual
    normed = rms_norm(stream, weight, eps, weight_offset=offset).to(x.dtype)
    return stream, normed, *(_project(normed, projection) for projection in projections)


def gate_and_project(
    activation: int, gate: Tensor, up: Tensor | None, projection: Projection, residual: Tensor | None
) -> Tensor:
    projected = _project(gated.ACTIVATIONS[activation].reference(gate, up), projection)
    return projected if residual is None else residual + projected


def norm_and_swiglu(
    x: Tensor, residual: Tensor, weight: Tensor, eps: float, offset: float, projections: Sequence[Projection]
) -> Tensor:
    *first, down = projections
    stream, _, gate, *up = norm_and_project(x, residual, weight, eps, offset, first)
    return gate_and_project(gated.SILU, gate, up[0] if up else None, down, stream)
