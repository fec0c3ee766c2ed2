"""A model's output with None for its logits."""

import dataclasses
import functools
from typing import Any

from tilewright._runtime.torch_internals import constant_when_compiled


def without_logits(output: Any, placeholder: Any) -> Any:
    """The logits keep their place, for those who index."""
    if isinstance(output, tuple):
        return tuple(None if value is placeholder else value for value in output)
    output["logits"] = None
    return _rebuild(type(output), dict(output))


def _rebuild(stock: type, items: dict[str, Any]) -> Any:
    return _keeping_none(stock)(**items)


@constant_when_compiled
def _keeping_none(stock: type) -> type:
    return _subclass(stock)


@functools.cache
def _subclass(stock: Any) -> type:
    """transformers drops a None whenever an output is rebuilt, as accelerate's mixed precision does to each."""
    names = [field.name for field in dataclasses.fields(stock)]

    class Output(stock):
        def __post_init__(self) -> None:
            super().__post_init__()
            self["logits"] = self.logits
            for name in filter(self.__contains__, names):
                self.move_to_end(name)

        def __reduce__(self) -> tuple[Any, ...]:
            return _rebuild, (stock, dict(self))

    Output.__name__ = Output.__qualname__ = stock.__name__
    return Output
