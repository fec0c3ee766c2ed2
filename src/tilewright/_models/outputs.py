"""A model's output with None for its logits, and whether the caller can do without them."""

import dataclasses
import functools
import inspect
from typing import Any

import torch


def without_logits(output: Any, placeholder: Any) -> Any:
    """The logits keep their place, for those who index."""
    if isinstance(output, tuple):
        return tuple(None if value is placeholder else value for value in output)
    output["logits"] = None
    return output if torch.compiler.is_compiling() else _rebuild(type(output), dict(output))


def _rebuild(stock: type, items: dict[str, Any]) -> Any:
    return _keeping_none(stock)(**items)


@functools.cache
def _keeping_none(stock: Any) -> type:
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


def logits_reader(model: Any) -> str:
    """The PEFT method of `model` that takes a loss of its own from the logits; empty if there is none."""
    configs = getattr(model, "peft_config", None)
    kinds = [getattr(config, "peft_type", None) for config in configs.values()] if isinstance(configs, dict) else []
    return "PEFT's CPT" if "CPT" in kinds else ""


def trainer_reads_logits(trainer: Any) -> bool:
    return any(getattr(trainer, name, None) is not None for name in ("label_smoother", "compute_loss_func"))


def caller_reads_logits() -> bool:
    """Whether a trainer with a loss of its own, or PEFT's CPT, is making this call.

    Their arguments are those of a caller that wants only our loss, so nothing but the stack tells them apart.
    """
    frame = None if torch.compiler.is_compiling() else inspect.currentframe()
    while frame is not None:
        name = frame.f_code.co_name
        if name == "_cpt_forward" or (name == "compute_loss" and trainer_reads_logits(frame.f_locals.get("self"))):
            return True
        frame = frame.f_back
    return False
