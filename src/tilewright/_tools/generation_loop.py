"""Which loop a call of `generate` ran in."""

from tilewright._fused.decoding import DECODE_STEP
from tilewright._runtime.scope import Explanation

OUR_LOOP = "ours"
_STEP, _CHOICE = DECODE_STEP.name, "next_tokens"


def loop_of(seen: Explanation) -> str:
    """`OUR_LOOP` only if the step and the choice of tokens both ran on our kernels."""
    ours = {call.op for call in seen.calls if call.backend in ("cpu", "triton")}
    if _STEP not in ours:
        return "transformers'"
    return OUR_LOOP if _CHOICE in ours else "transformers', on our step"


def fall_back(seen: Explanation) -> str | None:
    """What ran in place of our loop, and why."""
    loop = loop_of(seen)
    return None if loop == OUR_LOOP else "; ".join([f"the loop was {loop}", *seen.notes])
