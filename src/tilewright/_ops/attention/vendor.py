"""PyTorch's fused attention, for the calls on which it is measured faster than our kernels."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor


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
    grouped = bool(q.shape[1] != k.shape[1])
    return F.scaled_dot_product_attention(q, k, v, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=grouped)


def advantage(q: Tensor, k: Tensor, v: Tensor) -> str:
    """Why the vendor should take a call with no option but `is_causal` and `scale`; empty if it should not."""
    return ""
