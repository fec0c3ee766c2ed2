"""The causal depthwise convolution in plain PyTorch."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tilewright._kernels.sequences import Membership, membership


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
        taps, final, members = [padded[:, tap : tap + tokens] for tap in range(width)], padded[:, tokens:], None
    else:
        members = membership("causal_conv1d", cu_seqlens, tokens)
        # A product, so that bad boundaries reach the gradients too.
        spoil = torch.where(members.valid, 1.0, torch.nan).to(wide)
        taps, final = _packed_taps(x[0].to(wide) * spoil, state.to(wide) * spoil, cu_seqlens.long(), members)
        final = final * spoil

    y: Any = sum(tap * column for tap, column in zip(taps, weight.to(wide).unbind(1), strict=True))
    y = y if bias is None else y + bias.to(wide)
    y = F.silu(y) if activation == "silu" else y
    y = (y if members is None else y.where(members.inside[:, None], 0.0) * spoil).to(x.dtype)
    return (y, final.to(state_dtype, copy=True, memory_format=torch.contiguous_format)) if return_state else y


def _packed_taps(x: Tensor, state: Tensor, bounds: Tensor, members: Membership) -> tuple[list[Tensor], Tensor]:
    """What each column of the weight multiplies, and the final states."""
    tokens, (sequences, history, channels) = x.shape[0], state.shape
    rows = torch.cat([x, state.flatten(0, 1), x.new_zeros((1, channels))])
    zeros = rows.shape[0] - 1

    def row_of(sequence: Tensor, token: Tensor) -> Tensor:
        position = token - bounds[sequence]
        return token.where(position >= 0, tokens + (sequence + 1) * history + position).clamp(0, zeros)

    token, each = torch.arange(tokens, device=x.device), torch.arange(sequences, device=x.device)
    sources = [row_of(members.sequence, token - history + tap) for tap in range(history + 1)]
    last = bounds[1:, None] - history + torch.arange(history, device=x.device)
    return [rows[source.where(members.inside, zeros)][None] for source in sources], rows[row_of(each[:, None], last)]
