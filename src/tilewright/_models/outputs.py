"""A model's output with None for its logits."""

import dataclasses
import functools
from typing import Any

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
        return _rebuild(type(output), items, dropped)
    for key, value in items.items():
        output[key] = value
    return output


def _rebuild(stock: type, items: dict[str, Any], dropped: tuple[str, ...] = ("logits",)) -> Any:
    return _keeping_none(stock, dropped)(**items)


@constant_when_compiled
def _keeping_none(stock: type, dropped: tuple[str, ...]) -> type:
    return _subclass(stock, dropped)


@functools.cache
def _subclass(stock: Any, dropped: tuple[str, ...]) -> type:
    """transformers drops a None whenever an output is rebuilt, as accelerate's mixed precision does to each."""
    names = [field.name for field in dataclasses.fields(stock)]

    class Output(stock):
        def __post_init__(self) -> None:
            super().__post_init__()
            for name in dropped:
                self[name] = getattr(self, name)
            for name in filter(self.__contains__, names):
                self.move_to_end(name)

        def __reduce__(self) -> tuple[Any, ...]:
            return _rebuild, (stock, dict(self), dropped)

    Output.__name__ = Output.__qualname__ = stock.__name__
    return Output
