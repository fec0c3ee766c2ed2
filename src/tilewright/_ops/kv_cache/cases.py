"""Sample inputs and benchmarks for the cache append."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tilewright._testing.suite import BFLOAT16, FLOAT16, FLOAT32, Arguments, Benchmark, Case, Inputs, Peer, Suite, call


def _scattered(
    tokens: int, pages: int, page_size: int, heads: int, size: int, *, v_size: int = 0, order: str = "PRHD"
) -> Callable[[Inputs], Arguments]:
    """Distinct slots in a random order, one of them -1. `order` is that of the caches' axes in memory."""

    def arguments(make: Inputs) -> Arguments:
        def cache(features: int) -> Tensor:
            lengths = {"P": pages, "R": page_size, "H": heads, "D": features}
            return make.randn(*(lengths[axis] for axis in order), grad=False).permute(*map(order.index, "PRHD"))

        slots = make.noise(pages * page_size).argsort()[:tokens]
        slots[1:2] = -1
        k, v = (make.randn(tokens, heads, features, grad=False) for features in (size, v_size or size))
        return call(k, v, cache(size), cache(v_size or size), make.tensor(slots, dtype=torch.int64))

    return arguments


def _into_copies(
    function: Callable[..., Any], k: Tensor, v: Tensor, k_cache: Tensor, v_cache: Tensor, slots: Tensor
) -> tuple[Tensor, Tensor]:
    k_cache, v_cache = k_cache.clone(), v_cache.clone()
    function(k, v, k_cache, v_cache, slots)
    return k_cache, v_cache


def _index_put(k: Tensor, v: Tensor, k_cache: Tensor, v_cache: Tensor, slots: Tensor) -> None:
    """The usual two assignments, in which a slot of -1 is the last one."""
    page, row = slots // k_cache.shape[1], slots % k_cache.shape[1]
    k_cache[page, row], v_cache[page, row] = k, v


def _case(name: str, arguments: Callable[[Inputs], Arguments], dtypes: Any, size: Any = "small") -> Case:
    return Case(name, arguments, dtypes, size, _into_copies)


SUITES = {
    "append_paged_kv": Suite(
        cases=[
            _case("llama", _scattered(7, 4, 16, 3, 64), BFLOAT16 + FLOAT32),
            _case("heads before rows", _scattered(7, 4, 5, 20, 64, order="PHRD"), BFLOAT16),
            _case("features before rows", _scattered(7, 4, 3, 2, 19, order="PHDR"), FLOAT16),
            _case("narrower values", _scattered(3, 5, 1, 1, 1100, v_size=48), FLOAT32),
            _case("no tokens", _scattered(0, 4, 16, 3, 64), BFLOAT16),
            _case("70000 tokens", _scattered(70000, 4400, 16, 1, 4), BFLOAT16, "large"),
            _case("over 2 GiB", _scattered(64, 150000, 16, 8, 128), BFLOAT16, "huge"),
        ],
        benchmarks=[
            Benchmark("32768x8x128", "cuda", _scattered(32768, 4096, 16, 8, 128), 8 * 32768 * 1024),
            Benchmark("8192x8x128", "cpu", _scattered(8192, 1024, 16, 8, 128), 8 * 8192 * 1024),
        ],
        peers=[Peer("index_put", lambda: _index_put, ("cpu", "cuda"))],
    )
}
