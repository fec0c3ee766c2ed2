"""The C++ kernels and the instruction set that they run on."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType

from tilewright import _C

ISAS = ("portable", "neon", "avx2", "avx512", "avx512bf16")
USABLE_ISAS = _C.usable_isas
active_isa = _C.active_isa
kernels = ModuleType("kernels", "The C++ kernels, as an op's gpu.py holds the Triton ones.")
vars(kernels).update(_C.cpu_kernels)


@contextmanager
def use_isa(name: str) -> Iterator[None]:
    """Run every thread's CPU kernels on one of `USABLE_ISAS`."""
    before = active_isa()
    _C.set_isa(name)
    try:
        yield
    finally:
        _C.set_isa(before)


def fast_paths_off() -> list[str]:
    best = USABLE_ISAS[-1]
    return [f"{best} is off: TILEWRIGHT_CPU_ISA is {_cap}"] if _cap and active_isa() != best else []


def _apply_cap(cap: str) -> None:
    if cap not in ISAS:
        raise ValueError(f"TILEWRIGHT_CPU_ISA must be one of {', '.join(ISAS)}; got {cap!r}")
    allowed = [isa for isa in USABLE_ISAS if ISAS.index(isa) <= ISAS.index(cap)]
    if not allowed:
        raise ValueError(f"TILEWRIGHT_CPU_ISA is {cap}, and this build has nothing below {USABLE_ISAS[0]}")
    _C.set_isa(allowed[-1])


if _cap := os.environ.get("TILEWRIGHT_CPU_ISA", "").strip().lower():
    _apply_cap(_cap)
