"""When a product goes to the library behind PyTorch: where that is faster, and no global flag makes it less exact."""

import platform
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tilewright._runtime import cpu
from tilewright._runtime.targets import constant_when_compiled, lacks_matrix_units

_precision = torch._C._get_fp32_precision_getter
_EXACT = ("none", "ieee")
_HAS_AMX = "oneDNN uses this CPU's AMX matrix units"


def _cpu_reasons() -> dict[torch.dtype, str]:
    """For each dtype, why the vendor's product should serve on this CPU; empty where ours should."""
    reasons = dict.fromkeys((torch.float32, torch.float16, torch.bfloat16), "")
    if cpu.active_isa() in ("portable", "neon"):
        return dict.fromkeys(reasons, "our product is tuned only for AVX2 and AVX-512")
    features = torch.cpu.get_capabilities()
    maker = platform.processor() if platform.system() == "Windows" else ""
    with suppress(OSError), Path("/proc/cpuinfo").open() as description:
        maker = description.read(256)
    if "GenuineIntel" in maker:
        reasons[torch.float32] = "MKL is tuned for Intel's processors"
    for dtype, feature in ((torch.bfloat16, "amx_bf16"), (torch.float16, "amx_fp16")):
        if features.get(feature):
            reasons[dtype] = _HAS_AMX
    return reasons


_CPU_REASONS = _cpu_reasons()


@constant_when_compiled  # the compiler guards on these flags itself
def _flag_in_the_way(device: str, dtype: torch.dtype) -> str:
    if dtype is torch.float32:
        if device == "cuda" and _precision("cuda", "matmul") not in _EXACT:
            return "PyTorch's flags allow TF32"
        if device == "cpu" and _precision("mkldnn", "matmul") not in _EXACT:
            return "PyTorch's flags let oneDNN round float32 inputs"
    elif dtype is torch.float16 and device == "cuda" and torch._C._get_cublas_allow_fp16_accumulation():
        return "PyTorch's flags allow float16 sums"
    return ""


def loosened(x: Tensor) -> str:
    """The global flag that would make PyTorch's product of `x` less exact than float32 sums; empty if there is none."""
    flag = _flag_in_the_way("cuda" if x.is_cuda else "cpu" if x.is_cpu else "", x.dtype)
    return "" if flag and x.dtype is torch.float32 and lacks_matrix_units(x) else flag  # no units, so no TF32


def preferred(x: Tensor) -> str:
    """Why the vendor's library should multiply `x`; empty if our kernels should."""
    if x.is_cuda:
        return "" if loosened(x) else "the vendor's dense product is faster"
    reason = _CPU_REASONS.get(x.dtype, "") if x.is_cpu else ""
    if reason == _HAS_AMX and x.numel() == x.shape[-1]:
        return ""  # one row is bound by reading the other operand, which ours does faster
    return reason if reason and not _flag_in_the_way("cpu", x.dtype) else ""


def _exactly(op: str, function: Callable[..., Tensor], x: Tensor, *others: Any) -> Tensor:
    if flag := loosened(x):
        raise ValueError(f"{op}: use_backend('vendor') cannot serve this call: {flag}")
    return function(x, *others)


def matmul(a: Tensor, b: Tensor, *, precision: str = "ieee") -> Tensor:
    return _exactly("matmul", torch.matmul, a, b)


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return _exactly("linear", F.linear, x, weight, bias if bias is None else bias.to(x.dtype))
