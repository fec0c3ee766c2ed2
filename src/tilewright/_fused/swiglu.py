"""A whole SwiGLU MLP as one expert, whose kernels gate inside the products and so save two passes over memory."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tilewright._fused.norm import choose_norm, norm_gradients
from tilewright._fused.products import Projection, as_matrix, fits, parameter_gradients, project_onto, ready
from tilewright._ops import experts, rms_norm
from tilewright._runtime import boundary
from tilewright._runtime.layout import product_dtype
from tilewright._runtime.primitive import backward_once
from tilewright._runtime.registry import HAS_TRITON, Route


def norm_and_swiglu(
    x: Tensor, residual: Tensor, weight: Tensor, eps: float, offset: float, projections: Sequence[Projection]
) -> Tensor | None:
    """`h + down(silu(gate(n)) * up(n))`, for `h = x + residual` and its norm `n`.

    `projections` are gate, up and down, or [gate | up] and down.
    """
    if not _fit_together(x, projections):
        return None
    parameters = ready("grouped_swiglu", x, projections, x, residual, weight)
    if parameters is None or not (norm := choose_norm(x, residual, weight, eps, offset)):
        return None
    route = experts.GROUPED_SWIGLU.choose(x, *parameters)
    return None if route.fallback else _NormAndSwiGLU.apply(route, norm, x, residual, weight, *parameters[::2])


def _fit_together(x: Tensor, projections: Sequence[Projection]) -> bool:
    *first, down = projections
    if down[0].ndim != 2 or any(bias is not None for _, bias in projections):
        return False
    columns, width = down[0].shape
    return columns == x.shape[-1] and all(fits(each, columns, 2 * width // len(first)) for each in first)


def beats_the_vendor(x: Tensor, projections: Sequence[Projection]) -> bool:
    """Whether this block is faster than two with the vendor's products."""
    if not (x.is_cuda and HAS_TRITON and product_dtype(x).itemsize == 2 and x.numel()):
        return False
    kernels = experts.GROUPED_SWIGLU.triton.kernels
    return kernels.suits_dense_mlp(x.numel() // x.shape[-1], [matrix for matrix, _ in projections])


def _one_group(route: Route, x: Tensor, matrices: Sequence[Tensor]) -> Any:
    return route.kernels.by_sizes("grouped_swiglu", x.new_full((1,), len(x), dtype=torch.int64), x, tuple(matrices))


class _NormAndSwiGLU(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, route: Route, norm: Any, x: Tensor, residual: Tensor, weight: Tensor, *matrices: Any) -> Any:
        *first, down = matrices
        normed, stream = rms_norm.add_forward(norm[0], x, residual, weight, *norm[1])
        normed = as_matrix(normed).to(down.dtype)
        w_gate, w_up = (half.T[None] for half in (first if len(first) == 2 else first[0].chunk(2)))
        hidden, gate_up = (normed.new_empty((len(normed), halves * down.shape[1])) for halves in (1, 2))
        _one_group(route, normed, (w_gate, w_up)).gate(normed, w_gate, w_up, hidden, gate_up)
        ctx.route, ctx.norm = route, norm
        result = project_onto(route.op.name, stream, hidden.view(*x.shape[:-1], -1), down, None)
        boundary.save(ctx, (gate_up, down, stream, weight, *first), result)
        return result

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> Any:
        return backward_once(ctx.route.op.name, _backward, ctx, (dy,))


def _backward(ctx: Any, saved: tuple[Tensor, ...], dy: Tensor) -> Any:
    gate_up, down, *before = saved
    want_weight, *want_first, want_down = ctx.needs_input_grad[4:]
    rows = as_matrix(dy).to(down.dtype).contiguous()
    dgate_up, hidden = torch.empty_like(gate_up), gate_up.new_empty((len(rows), down.shape[1]))
    _one_group(ctx.route, rows, (down[None],)).gate_backward(rows, down[None], gate_up, dgate_up, hidden, None)
    ddown = parameter_gradients(ctx.route.op.name, rows, hidden, down, (want_down, False))[0]
    del hidden

    wanted = [want_weight, *(flag for want in want_first for flag in (want, False))]
    (route, constants), dprojected = ctx.norm, dgate_up.chunk(len(want_first), 1)
    dx, dweight, *dfirst = norm_gradients(route, constants, before, wanted, dy, None, dprojected)
    return None, None, dx, dx, dweight, *dfirst[::2], ddown
