"""Two warp groups start their products in turn, so that one's other work runs beside the other's products."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl


@gluon.jit
def _named_barrier(INSTRUCTION: gl.constexpr, half: gl.tensor) -> None:
    # Triton's own barriers have the lowest numbers.
    gl.inline_asm_elementwise(INSTRUCTION, "=r,r", [gl.to_tensor(8 + half)], gl.int32, False, 1)


@gluon.jit
def pingpong_wait(half: gl.tensor) -> None:
    _named_barrier("bar.sync $1, 256;", half)


@gluon.jit
def pingpong_arrive(half: gl.tensor) -> None:
    _named_barrier("bar.arrive $1, 256;", 1 - half)
