"""When a product goes to the library behind PyTorch: where that is faster, and no global flag makes it less exact."""

import platform
from contextlib import suppress
from pathlib import Path

import torch
from torch import Tensor

from tilewright._kernels.product.operands import Epilogue
from tilewright._runtime import cpu
from tilewright._runtime.targets import lacks_matrix_units
from tilewright._runtime.torch_internals import constant_when_compiled, cublas_sums_in_float16, float32_precision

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
        if device == "cuda" and float32_precision("cuda", "matmul") not in _EXACT:
            return "PyTorch's flags allow TF32"
        if device == "cpu" and float32_precision("mkldnn", "matmul") not in _EXACT:
            return "PyTorch's flags let oneDNN round float32 inputs"
    elif dtype is torch.float16 and device == "cuda" and cublas_sums_in_float16():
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


def serves(a: Tensor, out: Tensor) -> str:
    """As `preferred`, for a product whose result may be wider than its operands."""
    if out.dtype is not a.dtype and not lacks_matrix_units(a):
        # On a CPU it can only round first, which float16's range does not allow.
        cannot_widen = torch.version.hip is not None if a.is_cuda else a.dtype is torch.float16
        if cannot_widen:
            return ""
    return preferred(a)


def multiply(a: Tensor, b: Tensor, out: Tensor, epilogue: Epilogue) -> None:
    bias, accumulate, _, _ = epilogue
    if torch.is_grad_enabled():
        a, b, bias = a.detach(), b.detach(), bias if bias is None else bias.detach()
    widens = out.dtype is not a.dtype
    if widens and lacks_matrix_units(a):
        a, b, widens = a.float(), b.float(), False
    if not widens:
        if bias is not None and not accumulate:
            torch.addmm(bias.to(a.dtype), a, b, out=out)
            return
        out.addmm_(a, b) if accumulate else torch.mm(a, b, out=out)
    elif out.is_cpu:
        rounded = torch.mm(a, b, out=a.new_empty(out.shape))
        out.add_(rounded) if accumulate else out.copy_(rounded)
    elif accumulate:
        torch.addmm(out, a, b, out_dtype=out.dtype, out=out)
    else:
        torch.mm(a, b, out_dtype=out.dtype, out=out)
    if bias is not None:
        out.add_(bias)
