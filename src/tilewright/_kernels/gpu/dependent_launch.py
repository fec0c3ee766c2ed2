"""CUDA's programmatic dependent launch."""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait


@triton.constexpr_function
def _overlaps_launches() -> bool:
    return not triton.knobs.runtime.interpret and tl.target_info.cuda_capability_geq(9, 0)


@triton.jit
def await_earlier_kernels() -> None:
    """As a kernel's first statement, lets Hopper launch it while the one before is still running.

    That hides a microsecond or two, which counts in a chain of short kernels. No memory may be touched before it.
    """
    if _overlaps_launches():
        gdc_wait()
        gdc_launch_dependents()
