"""What the Gluon kernels share, with the names that differ between the Tritons in `targets.TRITONS`."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy, tma
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

synchronize = getattr(gl, "barrier", None) or gl.thread_barrier  # renamed in 3.7
# Renamed in 3.8.
tma_load = getattr(tma, "async_load", None) or tma.async_copy_global_to_shared
tma_store = getattr(tma, "async_store", None) or tma.async_copy_shared_to_global
async_load = getattr(async_copy, "async_load", None) or async_copy.async_copy_global_to_shared
# Public from 3.9.
reinterpret = getattr(gl.shared_memory_descriptor, "reinterpret", None) or gl.shared_memory_descriptor._reinterpret


class Descriptor(TensorDescriptor):
    def __post_init__(self) -> None:
        """Triton's checks take longer than a launch. The ops have made them, and the driver does again."""


@gluon.jit
def as_box(buffer: gl.shared_memory_descriptor, described: tma.tensor_descriptor) -> gl.shared_memory_descriptor:
    """`buffer` with the axes that TMA expects for this descriptor."""
    return reinterpret(buffer, buffer.dtype, described.block_shape, described.layout)
