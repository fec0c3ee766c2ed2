"""Gated RMSNorm in plain PyTorch."""

import torch
import torch.nn.functional as F
from torch import Tensor

from tilewright._ops.rms_norm import reference


def gated_rms_norm(x: Tensor, gate: Tensor, weight: Tensor | None = None, eps: float = 1e-6) -> Tensor:
    wide = torch.promote_types(torch.promote_types(x.dtype, gate.dtype), torch.float32)
    return (reference.rms_norm(x.to(wide), weight, eps) * F.silu(gate.to(wide))).to(x.dtype)
