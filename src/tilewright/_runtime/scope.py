"""What a thread has asked for: a forced back end (`use_backend`) or a record of calls (`explain`)."""

import sys
import threading
from collections import Counter, deque
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor
from torch.compiler import is_dynamo_compiling

from tilewright._runtime.torch_internals import graph_task, next_sequence_number, running_node, sequence_number

BACKENDS = ("cpu", "triton", "vendor", "reference")


@dataclass(frozen=True)
class Call:
    """One call of an op: the back end that served it, and why.

    A matrix product or an FFT that an op of ours hands to a vendor's library is a call too, which names that `part`.
    """

    op: str
    backend: str
    reason: str
    part: str = ""


@dataclass(frozen=True)
class Explanation:
    """What `explain` saw: every call in order, the function's own result, and each faster path that was off."""

    calls: list[Call]
    result: Any
    notes: list[str] = field(default_factory=list)

    @property
    def backend(self) -> str | None:
        """The back end of every op's own call, "mixed" if they differ, and None if no op was called."""
        backends = {call.backend for call in self.calls if not call.part}
        return "mixed" if len(backends) > 1 else next(iter(backends), None)

    def __str__(self) -> str:
        counts = Counter(self.calls)
        width = max((len(call.op) for call in counts), default=0)
        lines = [f"{count:4d} × {call.op:{width}}  {call.backend}: {call.reason}" for call, count in counts.items()]
        return "\n".join([*(lines or ["no Tilewright op was called"]), *self.notes])


@dataclass(eq=False)
class _Span:
    """One `use_backend` block, with the sequence numbers of the autograd nodes made inside it."""

    backend: str
    thread: int
    task: int
    first_node: int
    end_node: int = sys.maxsize


class _ThreadState(threading.local):
    def __init__(self) -> None:
        self.backend: str | None = None
        self.task = -1
        self.records: tuple[Explanation, ...] = ()


this_thread = _ThreadState()
# Both are empty in ordinary use, which is all that the fast path looks at.
open_scopes: set[object] = set()
spans: deque[_Span] = deque(maxlen=1024)


@contextmanager
def _scope(**changes: Any) -> Iterator[None]:
    before, token = dict(vars(this_thread)), object()
    try:
        open_scopes.add(token)
        vars(this_thread).update(changes)
        yield
    finally:
        vars(this_thread).update(before)
        open_scopes.discard(token)


@contextmanager
def use_backend(name: str) -> Iterator[None]:
    """Force one back end for this thread's calls, their backward and their recomputation under checkpointing.

    `name` is "cpu", "triton", "vendor" or "reference". A call that it cannot serve raises ValueError.
    """
    if name not in BACKENDS:
        raise ValueError(f"use_backend: name must be one of {', '.join(BACKENDS)}; got {name!r}")
    span = _Span(name, threading.get_ident(), graph_task(), next_sequence_number())
    spans.append(span)
    try:
        with _scope(backend=name, task=span.task):
            yield
    finally:
        span.end_node = next_sequence_number()
        if span.end_node == span.first_node and span in spans:
            spans.remove(span)


def forced_backend() -> str | None:
    if not (open_scopes or spans):
        return None
    if graph_task() == this_thread.task or (node := running_node()) is None:
        return this_thread.backend
    if hasattr(node, "forced_backend"):  # one of ours, which noted it
        return node.forced_backend
    # A checkpoint is recomputing, maybe after the block ended or on one of autograd's own threads. It has to
    # repeat its forward's choice, and the node that asked for it tells which block that was.
    thread, number = threading.current_thread(), sequence_number(node)
    on_autograd_thread = isinstance(thread, threading._DummyThread)
    for span in reversed(tuple(spans)):
        if span.first_node <= number < span.end_node and (on_autograd_thread or span.thread == thread.ident):
            return span.backend
    return None


def record(call: Call) -> None:
    for seen in this_thread.records:
        seen.calls.append(call)


def record_vendor(op: str, part: str, reason: str) -> None:
    if not is_dynamo_compiling() and this_thread.records:
        record(Call(op, "vendor", f"its {part}: {reason}", part))


def is_explaining() -> bool:
    """Whether anyone would read a `note`."""
    return not is_dynamo_compiling() and bool(this_thread.records)


def note(text: str) -> None:
    """Tells `explain` that a faster path was off, and why."""
    if not is_dynamo_compiling():
        for seen in this_thread.records:
            if text not in seen.notes:
                seen.notes.append(text)


def forced_kernels() -> str | None:
    """The back end, if `use_backend` asks for our kernels. They then do the vendors' parts too."""
    if is_dynamo_compiling():
        backend = this_thread.backend
    else:
        backend = forced_backend() if open_scopes or (spans and graph_task() != -1) else None
    return backend if backend in ("cpu", "triton") else None


def backend_for(x: Tensor) -> str:
    """Whose kernels take `x`, in code below an op's choice of route. Triton's interpreter runs a CPU's tensors."""
    return "triton" if x.is_cuda or forced_kernels() == "triton" else "cpu"


def explain(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Explanation:
    """Run `fn(*args, **kwargs)`, an op or a whole model, and report the back end of each op that it calls."""
    if not callable(fn):
        raise TypeError(f"explain: fn must be callable, as in explain(tw.rms_norm, x); got {type(fn).__name__}")
    seen = Explanation([], None)
    with _scope(records=(*this_thread.records, seen)):
        return Explanation(seen.calls, fn(*args, **kwargs), seen.notes)


def unexplained() -> AbstractContextManager[None]:
    """Around calls that are none of the user's, and that `explain` should not list."""
    return _scope(records=())


@contextmanager
def setting(state: threading.local, name: str, value: object) -> Iterator[None]:
    before = getattr(state, name)
    try:
        setattr(state, name, value)
        yield
    finally:
        setattr(state, name, before)
