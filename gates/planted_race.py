"""A kernel whose warps share one word of shared memory with no barrier, for racecheck to report."""

import torch
import triton
import triton.language as tl

# Triton would put a barrier between accesses of its own.
_STORE_THEN_LOAD = tl.constexpr(
    "{ .shared .b32 word; st.volatile.shared.b32 [word], $1; ld.volatile.shared.b32 $0, [word]; }"
)


@triton.jit
def tw_planted_race(out: tl.tensor, THREADS: tl.constexpr) -> None:
    thread = tl.arange(0, THREADS)
    tl.store(out + thread, tl.inline_asm_elementwise(_STORE_THEN_LOAD, "=r,r", [thread], tl.int32, False, 1))


if __name__ == "__main__":
    tw_planted_race[(1,)](torch.empty(128, dtype=torch.int32, device="cuda"), 128, num_warps=4)
    torch.cuda.synchronize()
