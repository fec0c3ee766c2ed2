"""RMSNorm times a SiLU gate, as follows a linear attention."""

from torch import Tensor

from tilewright._ops.gated_norm import reference
from tilewright._runtime import checks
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
    route = GATED_RMS_NORM.choose(x, gate, weight, unsupported="it has no kernels")
    assert route.fallback
    return route.fallback(x, gate, weight, eps)
