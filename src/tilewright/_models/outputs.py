"""A model's output with None for its logits."""

import dataclasses
import functools
from typing import Any

import torch

from tilewright._models.head_logits import Deferred, real
from tilewright._runtime.torch_internals import constant_when_compiled


def without_logits(output: Any, name: str = "logits") -> Any:
    """None in place of deferred logits that gave a loss, for those who index. Any others are computed."""
    if isinstance(output, Deferred):
        unread = output.call.has_loss and not output.call.values and name.endswith("logits")
        return None if unread else real(output, "returns them")
    if type(output) is tuple or type(output) is list:
        return type(output)([without_logits(each, name) for each in output])
    if isinstance(output, tuple) and hasattr(output, "_fields"):
        return type(output)(*map(without_logits, output, output._fields))
    if not isinstance(output, dict):
        return output
    items = {key: without_logits(value, str(key)) for key, value in output.items()}
    if (dropped := tuple(key for key in items if items[key] is None)) and hasattr(output, "to_tuple"):
        rebuilt = _rebuild(type(output), items, dropped)
        # The `forward` may have set attributes of its own. It cannot be traced then, and defers nothing when compiled.
        for key, value in () if torch.compiler.is_compiling() else vars(output).items():
            if key not in items and value is not None:
                setattr(rebuilt, key, real(value, "returns them"))
        return rebuilt
    for key, value in items.items():
        output[key] = value
    return output


def _rebuild(stock: type, items: dict[str, Any], dropped: tuple[str, ...] = ("logits",)) -> Any:
    fields = _fields_of(stock)
    output = _keeping_none(stock, dropped)(**{key: value for key, value in items.items() if key in fields})
    for key, value in items.items():
        if key not in fields:
            output[key] = value
    return output


@constant_when_compiled
def _fields_of(stock: Any) -> tuple[str, ...]:
    return tuple(field.name for field in dataclasses.fields(stock))


@constant_when_compiled
def _keeping_none(stock: type, dropped: tuple[str, ...]) -> type:
    return _subclass(stock, dropped)


@functools.cache
def _subclass(stock: Any, dropped: tuple[str, ...]) -> type:
    """transformers drops a None whenever an output is rebuilt, as accelerate's mixed precision does to each."""
    names = _fields_of(stock)

    class Output(stock):
        def __post_init__(self) -> None:
            super().__post_init__()
            for name in dropped:
                self[name] = getattr(self, name, None)
            for name in [*filter(self.__contains__, names), *(key for key in self if key not in names)]:
                self.move_to_end(name)

        def __reduce__(self) -> tuple[Any, ...]:
            return _rebuild, (stock, dict(self), dropped), vars(self)

    Output.__name__ = Output.__qualname__ = stock.__name__
    return Output
