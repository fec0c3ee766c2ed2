"""The step, bound to one call's cache and rows, and replayed from a graph on a GPU."""

import contextlib
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tilewright._fused.decoding import bind_step
from tilewright._fused.decoding.records import LayerCache, Rows
from tilewright._fused.graphs import Graphs, Workspace
from tilewright._models.generation import rotary
from tilewright._models.generation.cache import Cache
from tilewright._models.generation.request import Request
from tilewright._runtime import scope
from tilewright._runtime.layout import ceil_div

# Given the rows and their logits, what runs after each step. It advances the rows.
BindRest = Callable[[Rows, Tensor], Callable[[], None]]

# All that outlives a call: streams and a memory pool, one set for each thread that ran at once.
_idle: weakref.WeakKeyDictionary[Any, list[Workspace]] = weakref.WeakKeyDictionary()


def forget(model: Any) -> None:
    _idle.pop(model, None)


def bucket(rows: int, device: torch.device) -> int:
    if device.type == "cpu":
        return rows
    return 1 << (rows - 1).bit_length() if rows <= 16 else ceil_div(rows, 16) * 16


class Stepper:
    """Starts after the prompts, whose last tokens count as a step that has left its logits."""

    def __init__(
        self, request: Request, cache: Cache, logits: Tensor, bind_rest: BindRest, workspace: Workspace
    ) -> None:
        self._request, self._cache, self._bind_rest, self.workspace = request, cache, bind_rest, workspace
        self.steps = 0
        self._tables: list[tuple[Tensor, Tensor]] = []
        self._run: Callable[[], None] | None = None

        batch, device = len(logits), request.device
        self._sequences = list(range(batch))  # of the rows, which idle ones follow
        idle = bucket(batch, device) - batch
        slots = torch.arange(batch, device="cpu")
        host = F.pad(torch.stack((request.positions[:, -1], request.lengths, slots)), (0, idle))
        host[1] -= 1
        numbers = [each.int().to(device, non_blocking=True) for each in host]
        self.rows = Rows(torch.zeros(batch + idle, dtype=torch.long, device=device), *numbers)
        self.logits = F.pad(logits.to(request.decoder.dtype), (0, 0, 0, idle)).contiguous()
        bind_rest(self.rows, self.logits)()

    def step(self) -> None:
        if self.steps == self._cache.room:
            self.unbind()
            self._tables = []
            self._cache.grow()
        if self._run is None:
            self._run = self._bind()
        self._run()
        self.steps += 1

    def keep(self, running: Sequence[int]) -> None:
        """Drops the rows of other sequences, which are idle, if that repays a new graph."""
        device, size, now = self._request.device, bucket(len(running), self._request.device), len(self.logits)
        if size == now or (device.type == "cuda" and size > 1 and now - size < max(16, now // 4)):
            return
        self.unbind()
        kept = set(running)
        order = sorted(range(len(self._sequences)), key=lambda row: self._sequences[row] not in kept)[:size]
        self._sequences = [self._sequences[row] for row in order]
        index = torch.tensor(order, device="cpu").to(device, non_blocking=True)
        self.rows = Rows(*(each[index] for each in self.rows))
        self.logits = self.logits.new_empty(size, self.logits.shape[1])

    def unbind(self) -> None:
        with self.workspace.lock:  # a graph must not end during another thread's capture
            self._run = None

    def _bind(self) -> Callable[[], None]:
        request, cache, decoder = self._request, self._cache, self._request.decoder
        if not self._tables:
            positions = int(request.positions[:, -1].max()) + 1 + min(cache.room, request.most_tokens - 1)
            self._tables = rotary.tables(request.reading, positions, request.like)
        caches = [
            cache.states.layers.get(i) or LayerCache(cache.layers[i][0], cache.layers[i][1], *pair)
            for i, pair in enumerate(self._tables)
        ]
        bound = scope.explain(
            lambda: (bind_step(decoder, self.rows, caches, self.logits), self._bind_rest(self.rows, self.logits))
        )
        (step, rest), inference = bound.result, torch.is_inference_mode_enabled()

        def both() -> None:
            step()
            rest()

        waits = any(call.backend == "reference" for call in bound.calls)  # and so cannot be captured
        if request.device.type != "cuda" or waits or "graphs" in request.skip:
            return both
        graphs = Graphs(request.device, self.workspace)

        def in_our_mode() -> None:  # a capture leaves it
            with torch.inference_mode(inference), torch.no_grad():
                both()

        def replay() -> None:
            with graphs.workspace.lock:
                graphs.run(None, in_our_mode)

        return replay


@contextlib.contextmanager
def stepping(request: Request, cache: Cache, logits: Tensor, bind_rest: BindRest) -> Iterator[Stepper]:
    device, idle = request.device, _idle.setdefault(request.model, [])
    try:
        workspace = idle.pop()
    except IndexError:
        workspace = Workspace(device)
    if workspace.device != device:
        workspace = Workspace(device)
    with torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext():
        stepper = Stepper(request, cache, logits, bind_rest, workspace)
        try:
            yield stepper
        finally:
            stepper.unbind()
            if device.type == "cuda":  # the next call may be on another stream, and has the same pool
                torch.cuda.current_stream().synchronize()
    idle.append(workspace)
