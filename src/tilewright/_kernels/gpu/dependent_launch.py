"""CUDA's programmatic dependent launch."""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait


@triton.constexpr_function
def _overlaps_launches() -> bool:
    return not triton.knobs.runtime.interpret and tl.target_info.cuda_capability_geq(9, 0)


@triton.jit
def await_earlier_kernels(LETS_NEXT_START: tl.constexpr = True) -> None:
    """As a kernel's first statement, lets Hopper launch it while the one before is still running.

    That hides a microsecond or two, which counts in a chain of short kernels. No memory may be touched before it.
    A kernel that fills the device should not let the next one start, whose programs would crowd the first free cores.
    """
    if _overlaps_launches():
        gdc_wait()
        if LETS_NEXT_START:
            gdc_launch_dependents()
