"""Fused PyTorch kernels with one API, on CPUs (C++ SIMD) and GPUs (Triton)."""

# ruff: noqa: F401, F403
from tilewright import hf, losses, nn, rl, spectral
from tilewright._models import patch, unpatch
from tilewright._ops.attention import *
from tilewright._ops.clip import clip_grad_norm, clip_grad_norm_
from tilewright._ops.cross_entropy import cross_entropy
from tilewright._ops.experts import *
from tilewright._ops.gated import gelu_and_mul, gelu_tanh_and_mul, silu_and_mul
from tilewright._ops.group_norm import *
from tilewright._ops.kv_cache import *
from tilewright._ops.layer_norm import *
from tilewright._ops.linear_cross_entropy import linear_cross_entropy, linear_logprobs
from tilewright._ops.matmul import *
from tilewright._ops.quantize import *
from tilewright._ops.rms_norm import add_rms_norm, rms_norm
from tilewright._ops.rope import rope
from tilewright._ops.rope_at import *
from tilewright._ops.spectral import *
from tilewright._runtime.scope import explain, use_backend

__version__ = "0.1.0"
