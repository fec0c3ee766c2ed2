"""A ring of shared-memory buffers that one producer fills and two warp groups consume. Each counts its own turns."""

from typing import NamedTuple

import triton
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

CONSUMERS = gl.constexpr(2)
# Signed turns take a few more instructions, but with them this Triton spills less in the experts' gate backward.
_SIGNED_TURNS = gl.constexpr(triton.__version__.startswith("3.9."))


class Ring(NamedTuple):
    buffers: gl.shared_memory_descriptor
    full: gl.shared_memory_descriptor  # an mbarrier for each stage
    empty: gl.shared_memory_descriptor


@gluon.jit
def make_ring(buffers: gl.shared_memory_descriptor, STAGES: gl.constexpr) -> Ring:
    full = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    empty = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    for stage in gl.static_range(STAGES):
        mbarrier.init(full.index(stage), count=1)
        mbarrier.init(empty.index(stage), count=CONSUMERS)
    return Ring(buffers, full, empty)


@gluon.jit
def stage_of(ring: Ring, turn: gl.tensor, OPAQUE: gl.constexpr = True) -> tuple[gl.tensor, gl.tensor]:
    """The stage, and the parity of its barriers.

    OPAQUE hides the stage from LLVM, whose loop strength reduction would spend a register on each address made from it.
    """
    if OPAQUE or not _SIGNED_TURNS:
        turn = turn.to(gl.uint32)
    stage = turn % ring.full.shape[0]
    if OPAQUE:
        stage = gl.inline_asm_elementwise("mov.u32 $0, $1;", "=r,r", [stage], gl.int32, True, 1)
    return stage.to(gl.int32), (turn // ring.full.shape[0] & 1).to(gl.int32)


@gluon.jit
def await_full(ring: Ring, turn: gl.tensor, OPAQUE: gl.constexpr = True) -> gl.tensor:
    """For a consumer: waits until this turn's stage is filled, and returns it."""
    stage, parity = stage_of(ring, turn, OPAQUE)
    mbarrier.wait(ring.full.index(stage), parity)
    return stage


@gluon.jit
def await_empty(ring: Ring, turn: gl.tensor, OPAQUE: gl.constexpr = True) -> gl.tensor:
    """For the producer: waits until this turn's stage is free, and returns it."""
    stage, parity = stage_of(ring, turn, OPAQUE)
    mbarrier.wait(ring.empty.index(stage), parity ^ 1)
    return stage


@gluon.jit
def acquire(ring: Ring, turn: gl.tensor) -> gl.shared_memory_descriptor:
    return ring.buffers.index(await_full(ring, turn))


@gluon.jit
def release(ring: Ring, turn: gl.tensor, wanted: gl.tensor = True, OPAQUE: gl.constexpr = True) -> None:
    mbarrier.arrive(ring.empty.index(stage_of(ring, turn, OPAQUE)[0]), pred=wanted)
