"""RMSNorm times a SiLU gate, as follows a linear attention."""

from typing import Any

from torch import Tensor

from tilewright._ops.gated_norm import reference
from tilewright._runtime import checks
from tilewright._runtime.layout import fresh_like, unit_stride
from tilewright._runtime.primitive import primitive
from tilewright._runtime.registry import Op
from tilewright._runtime.sharding import row_wise

GATED_RMS_NORM = Op(
    "gated_rms_norm", __name__, reference.gated_rms_norm, sharded=row_wise("gated_rms_norm", inputs=2), replays=True
)


@GATED_RMS_NORM.public
def gated_rms_norm(x: Tensor, gate: Tensor, weight: Tensor | None = None, eps: float = 1e-6) -> Tensor:
    """`rms_norm(x, weight, eps) * silu(gate)` over the last axis, in `x`'s dtype and rounded once.

    x, gate: (..., H). weight: (H,), or None for no scaling.
    """
    op = GATED_RMS_NORM.name
    checks.floating(op, "x", x, None, 1)
    checks.shaped(op, "gate", gate, x, x.shape)
    if weight is not None:
        checks.shaped(op, "weight", weight, x, (x.shape[-1],))
    eps = checks.number(op, "eps", eps, 0.0)
    route = GATED_RMS_NORM.choose(x, gate, weight)
    if route.fallback:
        return route.fallback(x, gate, weight, eps)
    if gate.dtype != x.dtype:
        return forward(route, x.float(), gate.float(), weight, eps).to(x.dtype)
    return forward(route, x, gate, weight, eps)


@primitive("gated_rms_norm(Tensor x, Tensor gate, Tensor? weight, float eps) -> Tensor", replays=True)
def forward(kernels: Any, x: Tensor, gate: Tensor, weight: Tensor | None, eps: float) -> Tensor:
    y = fresh_like(x)
    kernels.gated_rms_norm_forward(unit_stride(x), unit_stride(gate), weight, y, eps)
    return y


@primitive(
    "gated_rms_norm_backward(Tensor dy, Tensor x, Tensor gate, Tensor? weight, float eps, bool want_dweight)"
    " -> (Tensor, Tensor, Tensor?)",
    replays=True,
)
def backward(
    kernels: Any, dy: Tensor, x: Tensor, gate: Tensor, weight: Tensor | None, eps: float, want_dweight: bool
) -> tuple[Tensor, Tensor, Tensor | None]:
    grads = fresh_like(x), fresh_like(gate), fresh_like(weight) if want_dweight and weight is not None else None
    kernels.gated_rms_norm_backward(unit_stride(dy), unit_stride(x), unit_stride(gate), weight, *grads, eps)
    return grads


def _save(ctx: Any, arguments: tuple[Any, ...], y: Tensor) -> tuple[Any, ...]:
    x, gate, weight, ctx.eps = arguments
    return x, gate, weight


forward.differentiate(_save, lambda ctx, saved, dy: backward(ctx.route, dy, *saved, ctx.eps, ctx.needs_input_grad[2]))
