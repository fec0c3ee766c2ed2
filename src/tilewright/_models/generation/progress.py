"""How the host learns of a reply: it waits for an earlier step, and reads beside the later ones."""

from collections import deque
from typing import Any

import torch
from torch import Tensor

from tilewright._fused.graphs import Workspace


class Progress:
    def __init__(self, workspace: Workspace) -> None:
        self._marks: deque[tuple[Any, Tensor]] = deque()
        self._main: Any = None
        self._pinned: Tensor | None = None
        if (device := workspace.device).type == "cuda":
            self._main = torch.cuda.current_stream(device)
            # PyTorch hands out each priority's streams in turn, so this is never one that a thread captures on.
            self._side = workspace.buffer("reading", lambda: torch.cuda.Stream(device, priority=-1))

    def mark(self, tensor: Tensor) -> None:
        """After each step, with a tensor of the same shape each time."""
        self._marks.append((None if self._main is None else self._main.record_event(), tensor))

    def read(self) -> Tensor:
        """The oldest marked tensor, as its step or any later one left it. The next read overwrites the result."""
        event, tensor = self._marks.popleft()
        if event is None:
            return tensor
        if self._pinned is None:
            self._pinned = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu", pin_memory=True)
        event.synchronize()
        with torch.cuda.stream(self._side):  # the copy blocks, but waits only for this stream
            return self._pinned.copy_(tensor)
