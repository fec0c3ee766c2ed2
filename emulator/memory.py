"""Global memory, LDS and scratch memory. Every access is checked against their bounds."""

import bisect
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from emulator.assembly import Fault

Array = np.ndarray[Any, Any]


def cell_type(size: int) -> np.dtype[Any]:
    return np.dtype(f"u{size}" if size in (1, 2, 4, 8) else f"V{size}")


def _cells(data: Array, size: int) -> Array:
    """The `size` bytes that start at each byte of `data`, so that an access is one gather however it is aligned."""
    return np.ndarray((len(data) - size + 1,), cell_type(size), data, strides=(1,))


@dataclass(eq=False)
class Region:
    """One allocation. `before` keeps its bytes from before the first store, so that a launch can be repeated."""

    name: str
    address: int
    data: Array
    before: Array | None = None
    summed_in_any_order: bool = False  # by floating-point atomics


class GlobalMemory:
    def __init__(self, regions: Sequence[Region]) -> None:
        self.regions = sorted(regions, key=lambda region: region.address)
        self._starts = [region.address for region in self.regions]

    def load(self, addresses: Array, size: int) -> Array:
        values = np.empty(len(addresses), cell_type(size))
        for region, chosen in self.split(addresses, size):
            values[chosen] = _cells(region.data, size)[addresses[chosen] - region.address]
        return values

    def store(self, addresses: Array, values: Array) -> None:
        for region, chosen in self.split(addresses, values.itemsize):
            if region.before is None:
                region.before = region.data.copy()
            _cells(region.data, values.itemsize)[addresses[chosen] - region.address] = values[chosen]

    def split(self, addresses: Array, size: int) -> Iterator[tuple[Region, Any]]:
        """Each region that `addresses` touch, with an index of those that lie in it."""
        if not len(addresses):
            return
        region = self._holding(int(addresses.min()), size)
        if int(addresses.max()) + size <= region.address + len(region.data):
            yield region, slice(None)
            return
        owners = np.searchsorted(self._starts, addresses, side="right")
        for owner in np.unique(owners):
            yield self._holding(int(addresses[owners == owner].max()), size), owners == owner

    def _holding(self, address: int, size: int) -> Region:
        region = self.regions[max(bisect.bisect_right(self._starts, address) - 1, 0)]
        if region.address <= address <= region.address + len(region.data) - size:
            return region
        region = min(self.regions, key=lambda r: min(abs(address - r.address), abs(address - r.address - len(r.data))))
        where = f"{size} bytes at offset {address - region.address:,} of {region.name}, which has {len(region.data):,}"
        raise Fault(f"access outside a tensor: {where}")


class LocalMemory:
    """`size` bytes for each of `owners` workgroups (LDS) or threads (scratch memory)."""

    def __init__(self, name: str, owners: int, size: int, fill: int) -> None:
        self._name, self.size = name, size
        self._data = np.full(owners * size + 16, fill, np.uint8)  # the spare bytes let `_cells` view an empty one

    def check(self, offsets: Array, size: int) -> None:
        if len(offsets) and (last := int(offsets.max())) + size > self.size:
            raise Fault(f"access outside {self._name}: {size} bytes at {last:,}, and {self.size:,} are declared")

    def load(self, addresses: Array, size: int) -> Array:
        return _cells(self._data, size)[addresses]

    def store(self, addresses: Array, values: Array) -> None:
        _cells(self._data, values.itemsize)[addresses] = values


class Memories(NamedTuple):
    device: GlobalMemory
    lds: LocalMemory
    scratch: LocalMemory
