"""GPU graphs of calls that keep coming, and the fixed tensors through which they are fed."""

import contextlib
import gc
import threading
import weakref
from collections.abc import Callable, Hashable, Iterator
from typing import Any, TypeVar

import torch

from tilewright._runtime import checks, scope
from tilewright._runtime.torch_internals import count_dispatch_modes

Made = TypeVar("Made")

_MOST_GRAPHS = 256  # for one owner
_workspaces: weakref.WeakValueDictionary[torch.device, "Workspace"] = weakref.WeakValueDictionary()
_locks: dict[torch.device, threading.RLock] = {}
_drawing: list[int] = []  # threads


def _lock_of(device: torch.device) -> threading.RLock:
    return _locks.setdefault(device, threading.RLock())


@contextlib.contextmanager
def drawing(device: torch.device) -> Iterator[None]:
    """Around code that uses the device's generator, which fails during another thread's capture. Those are put off."""
    with _lock_of(device):
        _drawing.append(thread := threading.get_ident())
    try:
        yield
    finally:
        _drawing.remove(thread)


@contextlib.contextmanager
def _without_collection() -> Iterator[None]:
    """Freeing another graph would ruin a capture."""
    collecting = gc.isenabled()
    try:
        gc.disable()
        yield
    finally:
        if collecting:
            gc.enable()


class Workspace:
    """What graphs share. They run one at a time, under the device's `lock`, and leave nothing in the pool."""

    def __init__(self, device: torch.device) -> None:
        self.device, self.lock = device, _lock_of(device)
        self._buffers: dict[Hashable, Any] = {}
        self._first: Any = None  # a pool ends with its last graph, so this one stays

    def buffer(self, key: Hashable, make: Callable[[], Made]) -> Made:
        if key not in self._buffers:
            with torch.inference_mode(False):
                self._buffers[key] = make()
        return self._buffers[key]

    def capture(self, function: Callable[[], None]) -> Any:
        # Unlike `torch.cuda.graph`, this neither synchronises nor empties the allocator's cache.
        graph, stream = torch.cuda.CUDAGraph(), self.buffer("stream", lambda: torch.cuda.Stream(self.device))
        # Beginning writes the generator's state on that stream, where an earlier replay must have read it.
        stream.wait_stream(current := torch.cuda.current_stream(self.device))
        with torch.inference_mode(False), torch.cuda.stream(stream), _without_collection():
            try:
                graph.capture_begin(self._first and self._first.pool(), capture_error_mode="thread_local")
                function()
            finally:
                if torch.cuda.is_current_stream_capturing():  # Ctrl-C may come just before it begins, or just after
                    graph.capture_end()
        current.wait_stream(stream)
        self._first = self._first or graph
        return graph


class Graphs:
    """One owner's graphs. The device's common workspace, the default, lasts as long as any of these do."""

    def __init__(self, device: torch.device, workspace: Workspace | None = None) -> None:
        self.workspace = workspace or _workspaces.get(device) or _workspaces.setdefault(device, Workspace(device))
        self._graphs: dict[Hashable, Any] = {}
        self._warmed: set[Hashable] = set()

    def run(self, key: Hashable, function: Callable[[], None]) -> None:
        """`function()`, whose work follows from `key`, and which reads and writes only tensors that the key places."""
        watched = (
            scope.this_thread.records or count_dispatch_modes() or torch.is_anomaly_enabled() or checks.debugging()
        )
        if watched or self.workspace.device.type != "cuda":
            function()
        elif (graph := self._graphs.get(key)) is not None:
            graph.replay()
        elif (warmed := (key, threading.get_ident())) in self._warmed and set(_drawing) <= {warmed[1]}:
            try:
                step = self._graphs.setdefault(key, self.workspace.capture(function)).replay
            except torch.OutOfMemoryError:  # a capture can neither use nor free what the allocator has cached
                step = function
            if step is function:
                torch.cuda.empty_cache()
            step()
        else:  # the first call compiles kernels, and sets up the vendor's library for this thread
            if len(self._warmed) >= _MOST_GRAPHS:
                self._warmed.clear()
                self._graphs.clear()
            function()
            self._warmed.add(warmed)
