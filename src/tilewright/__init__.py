"""Fused PyTorch kernels with one API, on CPUs (C++ SIMD) and GPUs (Triton)."""

from tilewright._ops.rms_norm import add_rms_norm, rms_norm
from tilewright._runtime.scope import explain, use_backend

__version__ = "0.1.0"

__all__ = [
    "add_rms_norm",
    "explain",
    "rms_norm",
    "use_backend",
]
