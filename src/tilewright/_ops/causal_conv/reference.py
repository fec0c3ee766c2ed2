"""The causal depthwise convolution in plain PyTorch."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


def causal_conv1d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    activation: str | None = None,
    initial_state: Tensor | None = None,
    return_state: bool = False,
    cu_seqlens: Tensor | None = None,
) -> Any:
    wide, (channels, width), tokens = torch.promote_types(x.dtype, torch.float32), weight.shape, x.shape[1]
    state_dtype = x.dtype if initial_state is None else initial_state.dtype
    sequences = x.shape[0] if cu_seqlens is None else cu_seqlens.shape[0] - 1
    state = x.new_zeros((sequences, width - 1, channels)) if initial_state is None else initial_state
    if cu_seqlens is None:
        padded = torch.cat([state.to(wide), x.to(wide)], 1)
        taps, final, used = [padded[:, tap : tap + tokens] for tap in range(width)], padded[:, tokens:], None
    else:
        taps, final, used = _packed_taps(x[0].to(wide), state.to(wide), cu_seqlens.long())

    y: Any = sum(tap * column for tap, column in zip(taps, weight.to(wide).unbind(1), strict=True))
    y = y if bias is None else y + bias.to(wide)
    y = F.silu(y) if activation == "silu" else y
    y = (y if used is None else y.where(used, 0.0)).to(x.dtype)
    return (y, final.to(state_dtype, copy=True, memory_format=torch.contiguous_format)) if return_state else y


def _packed_taps(x: Tensor, state: Tensor, bounds: Tensor) -> tuple[list[Tensor], Tensor, Tensor]:
    """What each column of the weight multiplies, the final states, and which tokens are in a sequence."""
    tokens, (sequences, history, channels) = x.shape[0], state.shape
    rows = torch.cat([x, state.flatten(0, 1), x.new_zeros((1, channels))])
    zeros = rows.shape[0] - 1

    def row_of(sequence: Tensor, token: Tensor) -> Tensor:
        early = token - bounds[sequence]
        return token.where(early >= 0, tokens + (sequence + 1) * history + early).clamp(0, zeros)

    token, each = torch.arange(tokens, device=x.device), torch.arange(sequences, device=x.device)
    sequence = (torch.searchsorted(bounds.contiguous(), token, right=True) - 1).clamp(min=0)
    used = (token >= bounds[0]) & (token < bounds[-1])
    taps = [rows[row_of(sequence, token - history + tap).where(used, zeros)][None] for tap in range(history + 1)]
    last = bounds[1:, None] - history + torch.arange(history, device=x.device)
    return taps, rows[row_of(each[:, None], last)], used[:, None]
