"""What the back ends' `groups` share."""

from typing import NamedTuple

from torch import Tensor


class GateTerm(NamedTuple):
    """`low @ b_gate` and `low @ b_up`, to add to the gating products."""

    low: Tensor  # (rows, R), contiguous
    b_gate: Tensor  # (E, R, I)
    b_up: Tensor


def halves(gate_up: Tensor) -> tuple[Tensor, Tensor]:
    width = gate_up.shape[-1] // 2
    return gate_up[..., :width], gate_up[..., width:]
