"""One token of the gated delta rule in Triton, in float32."""

import triton
import triton.language as tl


@triton.jit
def inverse_length(squares: tl.tensor) -> tl.tensor:
    """What normalises a query or a key, from the sum of its squares."""
    return tl.rsqrt(squares + 1e-6)


@triton.jit
def advance(
    state: tl.tensor, q: tl.tensor, k: tl.tensor, v: tl.tensor, g: tl.tensor, beta: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """The next state and the output, for any columns of a head's state: (K, columns). q is scaled already."""
    state *= tl.exp(g)
    state += k[:, None] * (beta * (v - tl.sum(state * k[:, None], 0)))[None, :]
    return state, tl.sum(state * q[:, None], 0)
