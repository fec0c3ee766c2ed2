"""Runs the case table under a memory checker: `make sanitize` and `make sanitize-gpu`.

A fault is planted first, so a checker that sees nothing cannot pass.
"""

import argparse
import os
import re
import subprocess
import sys
from pathlib import Path

_HERE = Path(__file__).parent
# The public op allocates its own output, so this calls the kernels themselves. They refuse a storage that is too short,
# so this one claims more than was allocated.
_OVERFLOW = """
import torch
from tilewright._ops.rms_norm import RMS_NORM
x, short = torch.ones(2, 1024, device="{device}"), torch.empty(2 * 1024 - 8, device="{device}")
storage = torch._C._construct_storage_from_data_pointer(short.data_ptr(), x.device, x.nbytes)
y = x.new_empty(0).set_(storage, 0, x.shape)
RMS_NORM.choose(x).kernels.rms_norm_forward(x, None, None, y, None, 1e-6, 0.0)
x.sum().item()
"""
_VENDOR_KERNELS = "^_Z|nvjet|xmma|cutlass|cudnn|cublas"
# racecheck overlooks the barrier between Triton's store of each warp's role and the warp's load of it.
_WARP_SPECIALISED = "tw_matmul_float8_hopper"


def _library(name: str) -> str:
    command = [os.environ.get("CXX", "c++"), f"-print-file-name={name}"]
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout.strip()


def checker(tool: str) -> list[str]:
    """What to put before a command to run it under `tool`."""
    if tool == "asan":
        # Python itself is not instrumented, so the run-time goes in first, with the C++ library that it wraps.
        preload = f"LD_PRELOAD={_library('libasan.so')} {_library('libstdc++.so')}"
        # GCC 13 would move frames to the heap, where it does not keep AVX-512's vectors aligned.
        options = "ASAN_OPTIONS=detect_leaks=0:detect_stack_use_after_return=0"
        return ["env", preload, options, "UBSAN_OPTIONS=print_stacktrace=1"]
    excluded = f"{_VENDOR_KERNELS}|{_WARP_SPECIALISED}" if tool == "racecheck" else _VENDOR_KERNELS
    # Without PyTorch's cache each tensor is an allocation of its own, whose bounds the checker knows.
    return [
        *("env", "PYTORCH_NO_CUDA_MEMORY_CACHING=1", "compute-sanitizer", "--tool", tool, "--error-exitcode", "1"),
        *("--kernel-name-exclude", f"regex={excluded}", "--report-api-errors", "no", "--show-backtrace", "no"),
        *("--print-limit", "1000"),
    ]


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, epilog="Other arguments go to `tilewright verify`, or to launch_cases.py for racecheck."
    )
    parser.add_argument("tool", choices=("asan", "memcheck", "racecheck"))
    args, options = parser.parse_known_args()
    device, python = "cpu" if args.tool == "asan" else "cuda", [*checker(args.tool), sys.executable]

    if args.tool == "racecheck":
        fault, sign = "race in shared memory", "Race reported between"
        plant, cases = [_HERE / "planted_race.py"], [_HERE / "launch_cases.py"]
    else:
        fault, sign = "store past the end of a tensor", "heap-buffer-overflow|Invalid __global__ write"
        plant, cases = ["-c", _OVERFLOW.format(device=device)], ["-m", "tilewright", "verify", "--device", device]

    planted = subprocess.run([*python, *plant], capture_output=True, text=True)
    report = planted.stdout + planted.stderr
    if not planted.returncode or not re.search(sign, report):
        print(f"{report}\nFAILED {args.tool} did not report the planted {fault}")
        return 1
    print(f"{args.tool} reports the planted {fault}", flush=True)
    return subprocess.run([*python, *cases, *options]).returncode


if __name__ == "__main__":
    sys.exit(main())
