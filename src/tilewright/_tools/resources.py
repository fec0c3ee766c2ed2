"""What a compiled Triton kernel uses, read from its assembly, and whether its target has that much."""

import re
from dataclasses import dataclass
from typing import Any

from tilewright._kernels.gpu.launch import registers_and_spills
from tilewright._runtime.targets import Target

_MATRIX_UNITS = {"v_wmma": "WMMA", "v_mfma": "MFMA", "tcgen05.mma": "tcgen05", "wgmma.mma": "wgmma", "mma.sync": "mma"}
_TENSOR_MEMORY_COLUMNS = 512
_NVIDIA_REGISTER_FILE = 65536


@dataclass(frozen=True)
class Usage:
    registers: int  # for each thread
    spilled: int  # bytes of stack or scratch memory for each thread
    shared: int  # bytes
    threads: int
    tensor_memory: int  # columns
    matrix_unit: str  # empty for a kernel with no product, and "none" for one that the vector units compute


def usage_of(kernel: Any) -> Usage:
    metadata = kernel.metadata
    if metadata.target.backend == "hip":
        assembly = kernel.asm["amdgcn"]
        registers, spilled = _numbers(assembly, r"\.vgpr_count:", r"\.private_segment_fixed_size:")
    else:
        assembly = kernel.asm["ptx"]
        registers, spilled = registers_and_spills(kernel)
    unit = next((unit for opcode, unit in _MATRIX_UNITS.items() if re.search(rf"\s{opcode}[_.]", assembly)), "")
    if not unit and "tt.dot " in kernel.asm["ttgir"]:
        unit = "none"
    threads = metadata.num_warps * metadata.target.warp_size
    return Usage(registers, spilled, metadata.shared, threads, getattr(metadata, "tmem_size", 0) or 0, unit)


def limits_passed(usage: Usage, target: Target) -> list[str]:
    limits = [
        (usage.shared, target.shared_memory, "bytes of shared memory"),
        (usage.threads, target.max_threads, "threads"),
        (usage.tensor_memory, _TENSOR_MEMORY_COLUMNS, "columns of tensor memory"),
    ]
    if target.vendor == "nvidia":
        limits.append((usage.registers * usage.threads, _NVIDIA_REGISTER_FILE, "registers"))
    return [f"{used:,} {what}, and the limit is {limit:,}" for used, limit, what in limits if used > limit]


def grid_limits_passed(grid: tuple[int, int, int], usage: Usage, target: Target) -> list[str]:
    # HIP counts the first axis in threads, in 32 bits.
    first = (2**32 - 1) // usage.threads if target.vendor == "amd" else 2**31 - 1
    return [
        f"{size:,} programs on grid axis {axis}, and the limit is {limit:,}"
        for axis, (size, limit) in enumerate(zip(grid, (first, 65535, 65535), strict=True))
        if size > limit
    ]


def _numbers(text: str, *labels: str) -> list[int]:
    return [int(re.findall(rf"{label}\s*(\d+)", text)[0]) for label in labels]
