"""Launching Triton kernels. Everything that relies on Triton's private interfaces is in this file.

`kernel[grid](...)` spends about 10 µs in Python. On NVIDIA, a launcher compiles each specialisation once and
from then on calls the driver from C++. On AMD, in the interpreter, on an unknown Triton, or for a kernel that
needs more than plain arguments, it calls `kernel[grid]`.
"""

import functools
import re
from collections.abc import Iterator
from contextlib import nullcontext
from typing import Any

import torch
import triton

from tilewright._C import Launcher

_DIRECT_LAUNCH_VERSIONS = ("3.6", "3.7", "3.8", "3.9")
_SPECIAL_LAUNCH_FIELDS = ("global_scratch_size", "profile_scratch_size", "launch_cooperative_grid", "launch_pdl")
_PLAIN_TYPE = re.compile(r"constexpr|\*.+|fp32|[iu](1|32|64)")


@functools.cache
def launcher(kernel: Any, **constants: Any) -> Launcher:
    """`kernel` with its `tl.constexpr` arguments and options fixed. Call it as `launch(grid, *arguments)`.

    The kernel's constants must come after its other parameters. An empty grid launches nothing.
    """

    def fall_back(grid: tuple[int, ...], arguments: tuple[Any, ...]) -> None:
        device = next((value.device for value in arguments if isinstance(value, torch.Tensor) and value.is_cuda), None)
        with nullcontext() if device is None else torch.cuda.device(device):
            kernel[grid](*arguments, **constants)

    return Launcher(functools.partial(_load, kernel, constants), fall_back)


def _load(
    kernel: Any, constants: dict[str, Any], device: int, arguments: tuple[Any, ...]
) -> tuple[int, int, int, str, bool] | None:
    """Compile and load one specialisation, or give None.

    The result is the function, threads, shared bytes, which arguments it takes, and whether it may start early.
    """
    version = ".".join(triton.__version__.split(".")[:2])
    if torch.version.hip or version not in _DIRECT_LAUNCH_VERSIONS or not isinstance(kernel, triton.JITFunction):
        return None
    with torch.cuda.device(device):
        compiled = kernel.warmup(*arguments, grid=(1,), **constants)
        metadata = compiled.metadata
        types = list(_flatten(tuple(compiled.src.signature.values())[: len(arguments)]))
        passed = "".join("0" if name == "constexpr" else "1" for name in types)
        utilities = triton.runtime.driver.active.utils
        if (
            "ptx" not in compiled.asm  # as under TRITON_STORE_BINARY_ONLY
            or metadata.num_ctas != 1
            or metadata.shared > utilities.get_device_properties(device)["max_shared_mem"]
            or any(getattr(metadata, field, 0) for field in _SPECIAL_LAUNCH_FIELDS)
            or not all(_PLAIN_TYPE.fullmatch(name) for name in types)
            or _count_parameters(compiled.asm["ptx"]) != passed.count("1") + 2  # two scratch pointers follow
        ):
            return None
        function = utilities.load_binary(compiled.name, compiled.kernel, metadata.shared, device)[1]
    return function, metadata.num_warps * 32, metadata.shared, passed, "griddepcontrol.wait" in compiled.asm["ptx"]


def _flatten(types: Any) -> Iterator[str]:
    if isinstance(types, tuple):
        for item in types:
            yield from _flatten(item)
    else:
        yield types


def _count_parameters(ptx: str) -> int:
    entry = re.search(r"\.entry\s+\w+\s*\((.*?)\)", ptx, re.DOTALL)
    return entry[1].count(".param") if entry else -1
