"""A stand-in for Triton's GPU driver, so that the real launch code compiles its kernels with no GPU.

It relies on Triton's private driver interface, as of the versions in `targets.TRITONS`.
"""

import contextlib
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import CompiledKernel
from triton.runtime.cache import get_cache_manager

from tilewright._runtime import targets
from tilewright._runtime.scope import use_backend
from tilewright._runtime.targets import Target


@dataclass(frozen=True)
class Launch:
    """`kernel` is Triton's `CompiledKernel`. `arguments` match `kernel.src.signature`, constants included."""

    kernel: Any
    grid: tuple[int, int, int]
    arguments: tuple[Any, ...]


class _Driver:
    """Loads nothing and enforces no limit: whoever receives the launches judges them."""

    def __init__(self, target: Target, on_launch: Callable[[Launch], None]) -> None:
        self.target, self.on_launch, self.utils = target, on_launch, self

    def get_current_target(self) -> Any:
        if self.target.vendor == "amd":
            return GPUTarget("hip", self.target.name, self.target.wave_size)
        return GPUTarget("cuda", int(self.target.name.removeprefix("sm")), self.target.wave_size)

    def get_current_device(self) -> str:
        return self.target.name  # Triton keeps each device's compiled kernels apart by this

    def get_current_stream(self, device: str) -> int:
        return 0

    def get_device_properties(self, device: str) -> dict[str, int]:
        return {"max_shared_mem": sys.maxsize}

    def load_binary(self, name: str, binary: bytes, shared: int, device: str) -> tuple[Any, ...]:
        return name, name, 0, 0, sys.maxsize  # module, function, registers, spills, most threads

    def unload_module(self, module: str) -> None:
        pass

    def launcher_cls(self, source: Any, metadata: Any) -> Callable[..., None]:
        files = get_cache_manager(metadata.hash).get_group(f"{source.name[:150]}.json")
        kernel = CompiledKernel(source, files, metadata.hash)

        def launch(x: int, y: int, z: int, *rest: Any) -> None:
            # Before the kernel's arguments come the stream, the function, two kinds of metadata and two hooks.
            # Triton keeps this launcher for good, so it must ask which driver is active now.
            triton.runtime.driver.active.on_launch(Launch(kernel, (x, y, z), rest[6:]))

        return launch


@contextlib.contextmanager
def compiling_for(target: Target, on_launch: Callable[[Launch], None]) -> Iterator[None]:
    """Ops on meta or CPU tensors compile their Triton kernels for `target`, and call `on_launch` to launch one."""
    if triton.knobs.runtime.interpret:
        raise RuntimeError("Triton compiles nothing under TRITON_INTERPRET=1; unset it")
    drivers = triton.runtime.driver
    before = drivers._active  # reading `active` would look for a GPU
    drivers.set_active(_Driver(target, on_launch))
    try:
        with targets.use_target(target), use_backend("triton"):
            yield
    finally:
        drivers.set_active(before)
