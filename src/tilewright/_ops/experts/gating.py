"""What lies between an expert's two products."""

import math
from typing import Any, NamedTuple, TypedDict

from tilewright._runtime import checks

ACTIVATIONS = ("silu", "gelu", "gelu_tanh")  # the kernels know one by its index here


class Gating(NamedTuple):
    """`activation(alpha gate) / alpha * (up + up_offset)`, with the gate at most `limit` and up within ±`limit`."""

    activation: int = 0
    interleaved: bool = False  # gate and up alternate in their matrix
    alpha: float = 1.0
    limit: float = math.inf
    limit_activated: bool = False  # the limit is on the gate's activation, not on the gate
    up_offset: float = 0.0

    def options(self) -> "GatingOptions":
        """As the public functions take it."""
        return GatingOptions(
            gate_activation=ACTIVATIONS[self.activation],
            interleaved=self.interleaved,
            alpha=self.alpha,
            limit=self.limit,
            limit_activated=self.limit_activated,
            up_offset=self.up_offset,
        )


class GatingOptions(TypedDict):
    gate_activation: str
    interleaved: bool
    alpha: float
    limit: float | None
    limit_activated: bool
    up_offset: float


SWIGLU = Gating()
GATING_SCHEMA = "int activation, bool interleaved, float alpha, float limit, bool limit_activated, float up_offset"


def checked_gating(
    op: str, gate_activation: Any, interleaved: Any, alpha: Any, limit: Any, limit_activated: Any, up_offset: Any
) -> Gating:
    checks.one_of(op, "gate_activation", gate_activation, ACTIVATIONS)
    checks.one_of(op, "interleaved", interleaved, (False, True))
    checks.one_of(op, "limit_activated", limit_activated, (False, True))
    alpha, up_offset = checks.positive(op, "alpha", alpha), checks.number(op, "up_offset", up_offset)
    if alpha != 1 and gate_activation != "silu":
        raise ValueError(f"{op}: alpha must be 1 unless gate_activation is 'silu'; got {alpha}")
    limit = math.inf if limit is None else checks.number(op, "limit", limit, 0.0, math.inf)
    return Gating(ACTIVATIONS.index(gate_activation), bool(interleaved), alpha, limit, bool(limit_activated), up_offset)
