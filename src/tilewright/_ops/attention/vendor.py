"""PyTorch's fused attention, for the calls on which it is measured faster than our kernels."""

import functools
from importlib import metadata
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tilewright._ops.attention import tuning
from tilewright._runtime.targets import device_target


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    causal_align: str = "top_left",
    **options: Any,
) -> Tensor:
    lacking = [name for name, value in options.items() if value is not None and value is not False]
    if is_causal and causal_align == "bottom_right" and q.shape[2] != k.shape[2]:
        lacking.append("causal_align='bottom_right'")
    if is_causal and attn_mask is not None:
        lacking.append("attn_mask together with is_causal")
    if lacking:
        raise ValueError(f"attention: use_backend('vendor') cannot serve this call: it has no {', '.join(lacking)}")
    grouped = True if q.shape[1] != k.shape[1] else False  # noqa: SIM210 (under torch.compile, bool() stays symbolic)
    if grouped and q.is_cuda and q.dtype == torch.float32:  # the fused float32 kernel has no grouped heads
        k, v, grouped = *(x.repeat_interleave(q.shape[1] // k.shape[1], 1) for x in (k, v)), False
    return F.scaled_dot_product_attention(q, k, v, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=grouped)


def _find_obstacles(device: int, half: bool) -> tuple[bool, bool]:
    """Whether this GPU and PyTorch's flags rule out the vendor's fused kernel, and our Hopper kernels."""
    flags, hopper = torch.backends.cuda, device_target(device).name == "sm90"
    enabled = flags.cudnn_sdp_enabled() and flags.flash_sdp_enabled() if half else flags.mem_efficient_sdp_enabled()
    return not (hopper and enabled) or torch.are_deterministic_algorithms_enabled(), not _has_gluon()


# What torch.compiler.assume_constant_result does, without importing the compiler.
_find_obstacles._dynamo_marked_constant = True  # type: ignore[attr-defined]


@functools.cache
def _has_gluon() -> bool:
    return any(found.version.startswith(tuning.GLUON_VERSIONS) for found in metadata.distributions(name="triton"))


def advantage(q: Tensor, k: Tensor, v: Tensor) -> str:
    """Why the vendor should take a call with no option but `is_causal` and a positive scale; empty if it should not."""
    (batch, heads, _, width), half = q.shape, q.dtype != torch.float32
    if not q.is_cuda or width > 128 or width % 8 or v.shape[3] != width or batch > 65535 or heads > 65535:
        return ""
    if not (0 < q.numel() < 2**31 and 0 < k.numel() < 2**31 and all(tuning.is_aligned(x) for x in (q, k, v))):
        return ""
    no_vendor, no_hopper = _find_obstacles(q.device.index, half)
    if no_vendor:
        return ""
    if not half:
        return "PyTorch's fused float32 attention is faster"
    keys, narrow = k.shape[2], width <= 64
    if no_hopper or not tuning.suits_hopper(q, v, batch, keys):
        return "" if narrow and q.numel() * keys <= 2**27 else "cuDNN is faster at this size"
    trains = torch.is_grad_enabled() and (q.requires_grad or k.requires_grad or v.requires_grad)
    return "" if trains or keys >= (8192 if narrow else 2048) else "cuDNN's forward is faster on short sequences"
