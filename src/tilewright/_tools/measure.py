"""Clocks, memory meters and the machine's own limits, for the benchmarks."""

import contextlib
import ctypes
import functools
import gc
import math
import re
import statistics
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

import torch

from tilewright._runtime.torch_internals import spin_gpu

Work = Callable[[], object]


def synchronize(device: str) -> None:
    if device == "cuda":
        torch.cuda.synchronize()


def wall_seconds(work: Work, device: str, calls: int = 1) -> float:
    synchronize(device)
    start = time.perf_counter()
    for _ in range(calls):
        work()
    synchronize(device)
    return (time.perf_counter() - start) / calls


@functools.cache
def _cache_flusher() -> torch.Tensor:
    return torch.empty(256 << 20, dtype=torch.uint8, device="cuda")


def _device_seconds(work: Work, lead: float) -> float:
    """One call on a cold L2. The GPU first idles for `lead` seconds, so that it never waits for Python."""
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    spin_gpu(int(lead * 2e9))
    _cache_flusher().zero_()
    start.record()
    work()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / 1e3


def race(contenders: Mapping[str, Work], device: str, *, host: bool = False, budget: float = 0.3) -> dict[str, float]:
    """Median seconds a call. Contenders take turns, so noise falls on all alike; each gets about `budget` seconds."""
    clocks, rounds = {}, {}
    for name, work in contenders.items():
        work()
        once = wall_seconds(work, device)
        if device == "cuda" and not host:
            clocks[name] = functools.partial(_device_seconds, work, min(2 * once + 3e-4, 0.01))
        else:
            calls = math.ceil(5e-3 / once) if host or once < 1e-3 else 1
            clocks[name], once = functools.partial(wall_seconds, work, device, calls), once * calls
        rounds[name] = max(3, min(25, int(budget / once)))
    samples: dict[str, list[float]] = {name: [] for name in contenders}
    for turn in range(max(rounds.values(), default=0)):
        for name, clock in clocks.items():
            if turn < rounds[name]:
                samples[name].append(clock())
    return {name: statistics.median(seconds) for name, seconds in samples.items()}


@functools.cache
def copy_rate(device: str) -> float:
    """Bytes read plus bytes written, a second, in a copy far larger than any cache."""
    source = torch.rand((1 << 28) if device == "cuda" else (1 << 26), device=device)
    target = torch.empty_like(source)
    return 2 * source.nbytes / race({"copy": lambda: target.copy_(source)}, device)["copy"]


def read_rate() -> float:
    """Bytes a second that the CPU's threads read, at their best, from far more memory than any cache."""
    source = torch.ones(1 << 28)
    return source.nbytes / min(wall_seconds(source.sum, "cpu") for _ in range(7))


@functools.cache
def product_rate(device: str, dtype: torch.dtype) -> float:
    """FLOPs a second of the vendor's large matrix product. A CPU may always widen to float32."""
    size, dtypes = (8192, {dtype}) if device == "cuda" else (1024, {dtype, torch.float32})
    matrices = {str(dtype): torch.randn(size, size, device=device).to(dtype) for dtype in dtypes}
    products = {name: functools.partial(torch.mm, matrix, matrix.T) for name, matrix in matrices.items()}
    return 2 * size**3 / min(race(products, device).values())


def forget_rates() -> None:
    copy_rate.cache_clear()
    product_rate.cache_clear()


def free_memory() -> None:
    gc.collect()
    torch.cuda.empty_cache()


def keep_freed_memory() -> None:
    """From now on glibc reuses what this process frees, so a repeated call on the CPU meets no page faults."""
    trim_threshold, most_mappings = -1, -4  # M_TRIM_THRESHOLD and M_MMAP_MAX in malloc.h
    with contextlib.suppress(OSError, AttributeError):
        ctypes.CDLL(None).mallopt(trim_threshold, -1)
        ctypes.CDLL(None).mallopt(most_mappings, 0)


@dataclass
class Memory:
    """Bytes in use: at the start, and at most. On a CPU they are the process's resident set, and None off Linux."""

    before: int | None = None
    peak: int | None = None

    @property
    def extra(self) -> int | None:
        return None if self.peak is None or self.before is None else max(0, self.peak - self.before)


@contextlib.contextmanager
def watch_memory(device: str) -> Iterator[Memory]:
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
        memory = Memory(torch.cuda.memory_allocated())
        yield memory
        memory.peak = torch.cuda.max_memory_allocated()
        return
    memory = Memory()
    with contextlib.suppress(OSError, AttributeError):
        ctypes.CDLL(None).malloc_trim(0)  # or freed memory would hide new use
        Path("/proc/self/clear_refs").write_text("5")  # resets the high-water mark
        memory.before = _peak_resident_bytes()
    yield memory
    if memory.before is not None:
        memory.peak = _peak_resident_bytes()


def _peak_resident_bytes() -> int:
    return int(re.findall(r"VmHWM:\s+(\d+)", Path("/proc/self/status").read_text())[0]) * 1024
