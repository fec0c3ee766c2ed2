"""Models with a head over a vocabulary: the loss, without the logits when training.

The stock `forward` runs as written, on a stand-in whose head defers its logits.
"""

import contextlib
import inspect
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor

from tilewright._models import padding, training_wrappers, warming
from tilewright._models.callers import caller_reads_logits
from tilewright._models.head_layer import why_logits
from tilewright._models.head_lookup import path_to_head
from tilewright._models.head_reading import Reading, forget, read_call, read_training
from tilewright._models.head_stand_ins import (
    NEXT_TOKEN,
    SAME_TOKEN,
    Deferral,
    Expected,
    LossFunction,
    for_the_compiler,
    keeping_logits,
    mentions,
    needs_an_instance,
    stock_loss_of,
)
from tilewright._models.outputs import without_logits
from tilewright._models.packed_rows import note_shared_states
from tilewright._models.quantized_weight import PackedWeight
from tilewright._models.swapping import Forward, Role, Settings, change_settings, is_suspended, settings_of, stock_class
from tilewright._runtime import scope

_FUSED, _PLAIN = "linear_cross_entropy", "cross_entropy"


@dataclass(frozen=True)
class CausalLM(Role):
    """Image-text, encoder-decoder and masked language models have this role too."""

    head: str = "lm_head"  # the path to the layer that gives the logits
    compiles: bool = True  # whether the compiler can follow deferred logits through the forward
    asks_classes: bool = False  # whether the forward may ask for the class of the model or its head
    takes_shifted: bool = True  # whether `shift_labels` can do without `labels`
    keywords: ClassVar[tuple[str, ...]] = ("skip_logits",)

    def ops(self, module: Any) -> tuple[str, ...]:
        return (_FUSED, _PLAIN) if _calls_loss_function(module) else (_FUSED,)

    def methods(self, base: Any) -> dict[str, Any]:
        from tilewright._models.generation.methods import decoding_methods  # which reads models by this role

        return decoding_methods(base)

    def skipped(self, module: Any, settings: Settings) -> bool:
        return super().skipped(module, settings) and ("generate" in settings.skip or not hasattr(module, "generate"))

    def works_under_its_wrappers(self, module: Any, settings: Settings) -> bool:
        generates = "generate" not in settings.skip and training_wrappers.has_only_those(module)
        return generates or super().works_under_its_wrappers(module, settings)

    def obstacle(self, module: Any, settings: Settings) -> str:
        own = _calls_loss_function(module) and not stock_loss_of(module)
        return "it has a loss function of its own" if own else super().obstacle(module, settings)

    def describe(self, module: Any, settings: Settings) -> str:
        if _is_bypassed(module):
            return "only generate, since another library has replaced its forward"
        plain = _PLAIN in self.ops(module) and _PLAIN not in settings.skip
        if _FUSED in settings.skip or settings.keep_logits:
            return _PLAIN if plain else "its own loss on the full logits"
        if why := self.why_logits(module, settings):
            return f"{_PLAIN if plain else 'its own loss'} on the full logits, since {why}"
        packed = any(type(each) is PackedWeight for each in module.get_submodule(self.head).parameters())
        remarks = f"; {self.head} is expanded while the loss runs" * packed
        remarks += "; the full logits if its forward reads them" * (not read_training(module, self.head).traced)
        remarks += "; the full logits when compiled" * (not self.compiles)
        return super().describe(module, settings) + remarks

    def note(self, module: Any, settings: Settings) -> str:
        if _FUSED in settings.skip or settings.keep_logits or self.why_logits(module, settings) or _is_bypassed(module):
            return ""
        return (
            "In training mode with labels, the output's logits are None. To get them, call the model with "
            'skip_logits=False, or use tw.patch(model, logits="keep").'
        )

    def why_logits(self, module: Any, settings: Settings) -> str:
        """Why a call with text and labels needs the full logits; empty if it does not."""
        return why_logits(module, self.head, settings) or _by_the_forward(read_training(module, self.head))

    def build(self, stock: Forward) -> Forward:
        parameters, path = list(inspect.signature(stock).parameters.values())[1:], self.head.split(".")
        order = [each.name for each in parameters if each.kind <= each.POSITIONAL_OR_KEYWORD]
        labels_at = order.index("labels") if "labels" in order else sys.maxsize
        has_loss_function = mentions(stock, "loss_function")
        decoder_only = all(each.name != "decoder_input_ids" for each in parameters)
        takes_shifted = self.takes_shifted and decoder_only
        compiled = for_the_compiler(stock)

        def forward(model: Any, *args: Any, skip_logits: bool | None = None, **kwargs: Any) -> Any:
            if kwargs.get("position_ids") is not None and scope.is_explaining():
                note_shared_states(model, dict(zip(order, args, strict=False)) | kwargs)
            settings = model.__dict__["_tilewright"]
            skip_logits = settings.skip_logits if skip_logits is None else skip_logits
            labels = args[labels_at] if len(args) > labels_at else kwargs.get("labels")
            if labels is None and takes_shifted and len(args) <= labels_at and kwargs.get("shift_labels") is not None:
                labels = kwargs["labels"] = kwargs["shift_labels"]
            if labels is None and skip_logits:
                raise ValueError("skip_logits=True needs labels or shift_labels, or there would be nothing to return")
            kind = stock_loss_of(model) if has_loss_function and labels is not None else ""
            if not isinstance(labels, Tensor) or (has_loss_function and not kind):
                return stock(model, *args, **kwargs)

            if skip_logits is None:
                skip_logits = model.training and not (settings.keep_logits or caller_reads_logits())
            full = _PLAIN not in settings.skip
            if skip_logits and _FUSED not in settings.skip:
                why, compiling = why_logits(model, self.head, settings), torch.compiler.is_compiling()
                if compiling and self.compiles and not why:
                    ours = Deferral(None, full, traced=True, asks_classes=False).stand_in(model, stock, path)
                    return without_logits(compiled(ours, *args, **kwargs))
                if not (why or compiling):
                    arguments = dict(zip(order, args, strict=False)) | kwargs
                    reading = read_call(model, self.head, arguments) if len(args) <= len(order) else Reading()
                    why = _by_the_forward(reading)
                if why:
                    scope.note(f"the full logits were computed, since {why}")
                elif not compiling:
                    kind = stock_loss_of(model) if reading.only_loss and not kind else kind  # which a helper calls
                    expected = Expected(labels, kwargs) if kind == NEXT_TOKEN and decoder_only else None
                    deferral = Deferral(expected, full, reading.traced, reading.asks_classes)
                    with (
                        _for_loss(model, expected if reading.only_loss else None, arguments),
                        warming.towards(model.get_submodule(self.head)),
                    ):
                        output = without_logits(stock(deferral.stand_in(model, stock, path), *args, **kwargs))
                    deferral.compute_those_kept()
                    return output
            loss = LossFunction(model, None, True) if kind and full else None
            return stock(keeping_logits(model, stock, path, loss, self.asks_classes), *args, **kwargs)

        return forward


def recognise(module: Any) -> CausalLM | None:
    """A model that takes labels, and has a head that it or a language model inside it names."""
    if not hasattr(type(module), "get_output_embeddings"):
        return None
    if "labels" not in inspect.signature(stock_class(module).forward).parameters:
        return None
    if not (path := path_to_head(module)):
        return None
    forget(module)
    reading = read_training(module, path)
    compiles = reading.compiles and not needs_an_instance(stock_class(module).forward)
    shifts = _calls_loss_function(module) and stock_loss_of(module) != SAME_TOKEN
    shifts = shifts and read_training(module, path, "shift_labels").takes_shifted
    return CausalLM(head=path, compiles=compiles, asks_classes=reading.asks_classes, takes_shifted=shifts)


def _calls_loss_function(model: Any) -> bool:
    return mentions(stock_class(model).forward, "loss_function")


def _by_the_forward(reading: Reading) -> str:
    return reading.why_logits and f"the model's forward {reading.why_logits}"


def _for_loss(model: Any, expected: Expected | None, arguments: dict[str, Any]) -> Any:
    if expected is None:
        return contextlib.nullcontext()
    return padding.for_loss(model, expected.shifted, expected.targets.ignore_index, arguments)


def _is_bypassed(model: Any) -> bool:
    """By a trainer's wrappers that hold the stock `forward`."""
    wrapped = "forward" in vars(model) and training_wrappers.has_only_those(model)
    return wrapped and not training_wrappers.reaches_our_forward(model)


def skips_logits(model: Any) -> bool:
    """Whether a training call of this model, with labels, would use the loss without logits."""
    settings, role = settings_of(model), getattr(model, "_tilewright_role", None)
    if settings is None or not isinstance(role, CausalLM):
        return False
    if settings.keep_logits or _FUSED in settings.skip or is_suspended(type(model)):
        return False
    return (not _calls_loss_function(model) or bool(stock_loss_of(model))) and not role.why_logits(model, settings)


@contextmanager
def skipping_logits(model: Any, skip: bool) -> Iterator[None]:
    """As `skip_logits=` on the calls inside, with no keyword that the model's hooks and wrappers would see."""
    settings = settings_of(model)
    try:
        change_settings(model, skip_logits=skip)
        yield
    finally:
        change_settings(model, skip_logits=settings and settings.skip_logits)
