"""An expert's gate, where our kernels have it."""

from typing import Any, NamedTuple

from tilewright._models.expressions import value_at
from tilewright._models.mlp import activation_of
from tilewright._models.observers import unobserved
from tilewright._ops.experts.gating import Gating

Number = float | tuple[str, ...]  # or the path to it from the module


class Gate(NamedTuple):
    """A `Gating` whose numbers and activation may be the module's, to be read on each call."""

    activation: int | str  # or the name of the child that does it
    interleaved: bool
    alpha: Number
    limit: Number
    limit_activated: bool
    up_offset: Number

    def read(self, module: Any) -> Gating | str:
        """Or why the gate must run as written."""
        activation: Any = self.activation
        if type(activation) is str:
            child = getattr(module, activation)
            if (activation := activation_of(child)) is None:
                return f"no expert kernel has its activation, {type(child).__name__}, as it stands"
            if not unobserved(child):
                return "its activation is hooked or wrapped"
        numbers = self.alpha, self.limit, self.up_offset
        alpha, limit, up_offset = (value_at(module, each) if isinstance(each, tuple) else each for each in numbers)
        if not (all(isinstance(each, (int, float)) for each in (alpha, limit, up_offset)) and alpha > 0 and limit >= 0):
            return "its gate's constants are not numbers that our kernels take"
        return Gating(activation, self.interleaved, alpha, limit, self.limit_activated, up_offset)
