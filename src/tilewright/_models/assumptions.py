"""What a trace took for granted: the flags that it branched on, and the helpers and constants that it read."""

import enum
import types
from dataclasses import dataclass
from typing import Any

import torch


class Absent(enum.Enum):
    VALUE = enum.auto()


class Present(enum.Enum):
    """As an assumption's value, anything but None."""

    VALUE = enum.auto()


_SCALARS = (type(None), bool, int, float, str, torch.dtype, types.EllipsisType, Absent, Present)


@dataclass(frozen=True, eq=False)
class Assumption:
    """That `path` leads from `holder` to `value`. Its steps are attributes, or keys of the `holder` if it is a dict."""

    holder: Any  # None for the traced module, so that one assumption serves all its kind
    path: tuple[str, ...]
    value: Any
    plain: bool  # compared by equality, and not by identity

    def holds(self, module: Any) -> bool:
        found = module if self.holder is None else self.holder
        if type(found) is dict:
            found = found.get(self.path[0], Absent.VALUE)
        else:
            for name in self.path:
                found = len(found) if name == "__len__" else getattr(found, name, Absent.VALUE)
        if self.plain:
            if self.value is Present.VALUE:
                return found is not None and found is not Absent.VALUE
            return type(found) is type(self.value) and found == self.value
        if isinstance(found, types.MethodType):
            found = found.__func__
        return found is self.value

    def _key(self) -> tuple[Any, ...]:
        return id(self.holder), self.path, repr(self.value) if self.plain else id(self.value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Assumption) and self._key() == other._key()

    def __hash__(self) -> int:
        return hash(self._key())


def is_plain(value: Any) -> bool:
    if type(value) is dict:
        return all(map(is_plain, value.items()))
    return all(map(is_plain, value)) if type(value) in (tuple, list, set, frozenset) else type(value) in _SCALARS


def changed(assumptions: tuple[Assumption, ...], module: Any = None) -> str:
    """The name of something that is no longer as it was traced; empty if all is."""
    for each in assumptions:
        if not each.holds(module):
            return ".".join(each.path)
    return ""
