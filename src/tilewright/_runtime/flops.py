"""What `FlopCounterMode` counts for our primitives: what it would for the same products in PyTorch."""

from collections.abc import Callable
from typing import Any

from tilewright._runtime.torch_internals import dispatch_modes


def tell_counters(op: Any, flops: Callable[..., int]) -> None:
    """Gives each open counter `flops(*arguments)` for `op`, unless its user has a formula.

    `register_flop_formula` would have to run at import, and would import Triton for those who never use it.
    """
    for mode in dispatch_modes():
        formulas = getattr(getattr(mode, "counter", None), "flop_registry", None)
        if formulas is not None:
            formulas.setdefault(op.overloadpacket, lambda *arguments, out_val: flops(*arguments[:-1]))
