"""The GPUs that kernels are tiled for. Every launch takes its tiles from a `Target`."""

import dataclasses
import functools
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import TypeVar

import torch

Tiles = TypeVar("Tiles")


@dataclasses.dataclass(frozen=True, eq=False)
class Target:
    name: str
    vendor: str  # "nvidia" or "amd"
    wave_size: int
    shared_memory: int  # bytes that one program may use
    cores: int  # multiprocessors or compute units: the device's own count when there is a device
    max_threads: int = 1024

    def pick(self, table: Mapping[str, Tiles]) -> Tiles:
        """This target's entry in `table`, else its vendor's, else the one under "default"."""
        return table[self.name if self.name in table else self.vendor if self.vendor in table else "default"]

    def warps(self, threads: int) -> int:
        """`num_warps` for about this many threads, within the target's limits."""
        return max(1, min(threads, self.max_threads) // self.wave_size)

    def unspilled(self, warps: int, registers: int) -> dict[str, int]:
        """Launch options that allow a thread `registers`, where ptxas would spill a few values to fit one more program.

        The tiles for sm90 were timed without them.
        """
        bounded = self.vendor == "nvidia" and self.name != "sm90"
        return {"num_warps": warps} | ({"maxnreg": min(registers, 2048 // warps)} if bounded else {})


TARGETS = {
    target.name: target
    for target in (
        Target("sm80", "nvidia", 32, 166912, 108),
        Target("sm90", "nvidia", 32, 232448, 132),
        Target("sm100", "nvidia", 32, 232448, 148),
        Target("gfx942", "amd", 64, 65536, 304),
        Target("gfx950", "amd", 64, 163840, 256),
        Target("gfx1151", "amd", 32, 65536, 40),
    )
}
# For a GPU that is not in the table, and for Triton's interpreter.
DEFAULT = Target("default", "nvidia", 32, 49152, 4)

_override: Target | None = None


@functools.cache
def device_target(index: int) -> Target:
    """The target of GPU `index`; `DEFAULT` for the index -1 of a tensor that is on no GPU."""
    if index < 0:
        return DEFAULT
    device = torch.cuda.get_device_properties(index)
    if torch.version.hip:
        name, vendor = device.gcnArchName.split(":")[0], "amd"
    else:
        name, vendor = f"sm{device.major}{device.minor}", "nvidia"
    known = TARGETS.get(name) or dataclasses.replace(DEFAULT, vendor=vendor, wave_size=device.warp_size)
    paired = name.startswith(("gfx10", "gfx11", "gfx120"))  # HIP counts RDNA's compute units in pairs
    return dataclasses.replace(known, cores=device.multi_processor_count * (2 if paired else 1))


def target_of(tensor: torch.Tensor) -> Target:
    return _override or device_target(tensor.get_device())


def overridden() -> bool:
    return _override is not None


@contextmanager
def use_target(target: Target) -> Iterator[None]:
    """Tile for `target` in every thread, and let the Triton back end take tensors that are on no GPU."""
    global _override
    before, _override = _override, target
    try:
        yield
    finally:
        _override = before
