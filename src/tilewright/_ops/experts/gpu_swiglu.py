"""SwiGLU and its derivative, for the epilogues of the grouped products."""

import triton
import triton.language as tl

from tilewright._runtime.gpu_math import sigmoid


@triton.jit
def swiglu(gate: tl.tensor, up: tl.tensor) -> tl.tensor:
    return gate * sigmoid(gate) * up


@triton.jit
def swiglu_backward(gate: tl.tensor, up: tl.tensor, grad: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The gradients of gate and up, and the forward's result."""
    opening = sigmoid(gate)
    silu = gate * opening
    return grad * up * (opening + silu * (1.0 - opening)), grad * silu, silu * up
