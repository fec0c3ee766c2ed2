"""The tokens that count in a loss. The products run on those alone, wherever their number can come to the host."""

import torch
from torch import Tensor

from tilewright._runtime.primitive import runs_directly
from tilewright._runtime.torch_internals import transforms_active

_WORTH_SKIPPING = 64  # one token in this many; for fewer, gathering the others costs more than it saves


class Counted:
    """Make it as early as `mask` is known: a GPU then sends the count while the host launches other work."""

    def __init__(self, mask: Tensor | None) -> None:
        """With no mask, every token is computed."""
        self._mask, self._sent = None, None
        if mask is None or not runs_directly([mask]) or transforms_active():
            return
        if mask.is_cpu:
            self._mask, self._count = mask, mask.count_nonzero()
        elif mask.is_cuda and not torch.cuda.is_current_stream_capturing():
            self._mask, self._count = mask, mask.count_nonzero().to("cpu", non_blocking=True)
            self._sent = torch.cuda.current_stream(mask.device).record_event()

    def rows(self, input: Tensor) -> Tensor | None:
        """Their places among the tokens of `input`; None where all are to be computed."""
        if self._mask is None or self._mask.numel() != input.shape[:-1].numel() or input.is_meta:
            return None
        if self._sent is not None:
            self._sent.synchronize()
        tokens, count = self._mask.numel(), int(self._count)
        if (tokens - count) * _WORTH_SKIPPING <= tokens:
            return None
        if not count:
            return input.new_empty(0, dtype=torch.int64)
        return torch.nonzero_static(self._mask.reshape(-1), size=count).view(-1).to(input.device)


def gather(rows: Tensor, values: Tensor) -> Tensor:
    """(..., width) to (counted, width)."""
    return values.reshape(values.shape[:-1].numel(), values.shape[-1]).index_select(0, rows)


def scatter(rows: Tensor | None, values: Tensor, shape: torch.Size) -> Tensor:
    """(counted,) to `shape`, with 0 for the other tokens."""
    return values if rows is None else values.new_zeros(shape.numel()).index_copy(0, rows, values).view(shape)
