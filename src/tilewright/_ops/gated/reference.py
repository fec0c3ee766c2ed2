"""Gated activations in plain PyTorch."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor


def _gated(activation: Callable[[Tensor], Tensor], gate: Tensor, up: Tensor | None) -> Tensor:
    if up is None:
        half = gate.shape[-1] // 2
        gate, up = gate[..., :half], gate[..., half:]
    return (activation(gate.to(torch.promote_types(gate.dtype, torch.float32))) * up).to(gate.dtype)


def silu_and_mul(gate: Tensor, up: Tensor | None = None) -> Tensor:
    return _gated(F.silu, gate, up)


def gelu_and_mul(gate: Tensor, up: Tensor | None = None) -> Tensor:
    return _gated(F.gelu, gate, up)


def gelu_tanh_and_mul(gate: Tensor, up: Tensor | None = None) -> Tensor:
    return _gated(lambda x: F.gelu(x, approximate="tanh"), gate, up)
