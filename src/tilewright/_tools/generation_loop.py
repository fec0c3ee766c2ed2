"""Which loop a call of `generate` ran in."""

from tilewright._fused.decoding import DECODE_STEP
from tilewright._ops.sample.decoding import NEXT_TOKENS
from tilewright._runtime.scope import Explanation

OUR_LOOP = "ours"


def loop_of(seen: Explanation) -> str:
    """`OUR_LOOP` only if the step and the choice of tokens both ran on our kernels."""
    calls = [call for call in seen.calls if call.op in (DECODE_STEP.name, NEXT_TOKENS.name)]
    loop = OUR_LOOP if any(call.op == NEXT_TOKENS.name for call in calls) else "transformers'"
    if plain := sorted({call.op for call in calls if call.backend == "reference"}):
        return f"{loop}, on the reference of {' and '.join(plain)}"
    return f"{loop}, on our step" if calls and loop != OUR_LOOP else loop


def fall_back(seen: Explanation) -> str | None:
    """What ran in place of our loop, and why."""
    loop = loop_of(seen)
    return None if loop == OUR_LOOP else "; ".join([f"the loop was {loop}", *seen.notes])
