"""Causal language models: the loss, without the logits when training.

The stock `forward` runs as written, on a stand-in with our `loss_function` and an `lm_head` that only notes its input.
"""

import dataclasses
import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import torch.nn.functional as F
from torch import Tensor

from tilewright._models import padding, training_wrappers
from tilewright._models.callers import caller_reads_logits
from tilewright._models.head_layer import parts_of, update_of, why_logits
from tilewright._models.observers import origin, unobserved
from tilewright._models.outputs import without_logits
from tilewright._models.quantized_weight import PackedWeight
from tilewright._models.swapping import Forward, Role, Settings, StandIn, is_suspended, settings_of
from tilewright._ops.cross_entropy import cross_entropy
from tilewright._ops.linear_cross_entropy import head_loss
from tilewright._ops.linear_cross_entropy.counted import Counted
from tilewright._runtime import scope
from tilewright._runtime.layout import product_dtype

_FUSED, _PLAIN = "linear_cross_entropy", "cross_entropy"
_LOSSES = "transformers.loss.loss_utils"


@dataclass(frozen=True)
class CausalLM(Role):
    """The fields name the config's entries for what the model does to its logits."""

    divisor: str = ""
    softcap: str = ""
    keywords: ClassVar[tuple[str, ...]] = ("skip_logits",)

    def ops(self, module: Any) -> tuple[str, ...]:
        return _FUSED, _PLAIN

    def methods(self, base: Any) -> dict[str, Any]:
        from tilewright._models.generation.methods import decoding_methods  # which reads models by this role

        return decoding_methods(base)

    def skipped(self, module: Any, settings: Settings) -> bool:
        return super().skipped(module, settings) and "generate" in settings.skip

    def works_under_its_wrappers(self, module: Any, settings: Settings) -> bool:
        generates = "generate" not in settings.skip and training_wrappers.has_only_those(module)
        return generates or super().works_under_its_wrappers(module, settings)

    def obstacle(self, module: Any, settings: Settings) -> str:
        return super().obstacle(module, settings) if _has_stock_loss(module) else "it has a loss function of its own"

    def describe(self, module: Any, settings: Settings) -> str:
        if _is_bypassed(module):
            return "only generate, since another library has replaced its forward"
        if _FUSED in settings.skip or settings.keep_logits:
            return "its own loss on the full logits" if _PLAIN in settings.skip else _PLAIN
        if why := why_logits(module.lm_head, settings):
            return f"{_PLAIN} on the full logits, since {why}"
        packed = any(type(each) is PackedWeight for each in module.lm_head.parameters())
        return super().describe(module, settings) + "; lm_head is expanded while the loss runs" * packed

    def note(self, module: Any, settings: Settings) -> str:
        if (
            _FUSED in settings.skip
            or settings.keep_logits
            or why_logits(module.lm_head, settings)
            or _is_bypassed(module)
        ):
            return ""
        return (
            "In training mode with labels, the output's logits are None. To get them, call the model with "
            'skip_logits=False, or use tw.patch(model, logits="keep").'
        )

    def build(self, stock: Forward) -> Forward:
        labels_at = list(inspect.signature(stock).parameters).index("labels") - 1

        def forward(model: Any, *args: Any, skip_logits: bool | None = None, **kwargs: Any) -> Any:
            settings = model.__dict__["_tilewright"]
            skip_logits = settings.skip_logits if skip_logits is None else skip_logits
            labels = args[labels_at] if len(args) > labels_at else kwargs.get("labels")
            if labels is None and len(args) <= labels_at and kwargs.get("shift_labels") is not None:
                labels = kwargs["labels"] = kwargs["shift_labels"]
            if labels is None and skip_logits:
                raise ValueError("skip_logits=True needs labels or shift_labels, or there would be nothing to return")
            if labels is None or not _has_stock_loss(model):
                return stock(model, *args, **kwargs)

            if skip_logits is None:
                skip_logits = model.training and not (settings.keep_logits or caller_reads_logits())
            if skip_logits and _FUSED not in settings.skip:
                if not (why := why_logits(model.lm_head, settings)):
                    return self._fused(stock, model, _targets(labels, kwargs), args, kwargs)
                scope.note(f"the full logits were computed, since {why}")
            return stock(model if _PLAIN in settings.skip else StandIn(model, loss_function=_loss), *args, **kwargs)

        return forward

    def _fused(self, stock: Forward, model: Any, targets: "_Targets", args: Any, kwargs: Any) -> Any:
        divisor = getattr(model.config, self.divisor) if self.divisor else None
        softcap = getattr(model.config, self.softcap) if self.softcap else None
        head = _FusedHead(model.lm_head, divisor, softcap, targets)
        with padding.for_loss(model, head.shifted, targets.ignore_index):
            output = stock(StandIn(model, lm_head=head.note_input, loss_function=head.loss), *args, **kwargs)
        return without_logits(output, head.placeholder)


def _is_bypassed(model: Any) -> bool:
    """By a trainer's wrappers that hold the stock `forward`."""
    wrapped = "forward" in vars(model) and training_wrappers.has_only_those(model)
    return wrapped and not training_wrappers.reaches_our_forward(model)


def skips_logits(model: Any) -> bool:
    """Whether a training call of this model, with labels, would use the loss without logits."""
    settings = settings_of(model)
    if settings is None or not isinstance(getattr(model, "_tilewright_role", None), CausalLM):
        return False
    if settings.keep_logits or _FUSED in settings.skip or is_suspended(type(model)):
        return False
    return _has_stock_loss(model) and not why_logits(model.lm_head, settings)


@contextmanager
def skipping_logits(model: Any, skip: bool) -> Iterator[None]:
    """As `skip_logits=` on the calls inside, with no keyword that the model's hooks and wrappers would see."""
    settings = settings_of(model)
    try:
        if settings is not None:
            model.__dict__["_tilewright"] = dataclasses.replace(settings, skip_logits=skip)
        yield
    finally:
        if settings is not None:
            model.__dict__["_tilewright"] = settings


def _has_stock_loss(model: Any) -> bool:
    from transformers.loss import loss_utils

    return (
        origin(model.loss_function) == f"{_LOSSES}.ForCausalLMLoss"
        and origin(loss_utils.fixed_cross_entropy) == f"{_LOSSES}.fixed_cross_entropy"
    )


class _Targets(NamedTuple):
    """What transformers' ForCausalLMLoss is told of its targets."""

    labels: Tensor
    shift_labels: Tensor | None
    ignore_index: int

    def shifted(self) -> Tensor:
        if self.shift_labels is not None:
            return self.shift_labels
        return F.pad(self.labels[..., 1:], (0, 1), value=self.ignore_index)

    def same_as(self, other: "_Targets") -> bool:
        same_tensors = self.labels is other.labels and self.shift_labels is other.shift_labels
        return same_tensors and self.ignore_index == other.ignore_index


def _targets(labels: Tensor, options: dict[str, Any]) -> _Targets:
    return _Targets(labels, options.get("shift_labels"), options.get("ignore_index", -100))


def _next_token_loss(loss: Any, rows: Tensor, shifted: Tensor, ignore_index: int, count: Any) -> Tensor:
    """transformers' ForCausalLMLoss, around `loss(rows, target, ...)`. `count` is its `num_items_in_batch`."""
    rows, target = rows.reshape(-1, rows.shape[-1]), shifted.reshape(-1).to(rows.device)
    if count is None:
        return loss(rows, target, ignore_index=ignore_index)
    count = count.to(rows.device) if isinstance(count, Tensor) else count
    # With no label at all the loss is 0, as our mean over nothing is.
    return loss(rows, target, ignore_index=ignore_index, reduction="sum") / (count + (count == 0))


def _loss(logits: Tensor, labels: Tensor, vocab_size: int, num_items_in_batch: Any = None, **kwargs: Any) -> Tensor:
    targets = _targets(labels, kwargs)
    return _next_token_loss(cross_entropy, logits, targets.shifted(), targets.ignore_index, num_items_in_batch)


class _FusedHead:
    """Made before the layers are launched, so that the loss need not wait for them to learn how many tokens count."""

    def __init__(self, layer: Any, divisor: float | None, softcap: float | None, targets: _Targets) -> None:
        self._layer, self._divisor, self._softcap = layer, divisor, softcap
        self._count(targets)

    def _count(self, targets: _Targets) -> None:
        self._targets, self.shifted = targets, targets.shifted()
        self._counted = Counted(self.shifted.long() != targets.ignore_index)

    def note_input(self, hidden: Tensor) -> Tensor:
        self._hidden, self.placeholder = hidden, hidden.detach()[..., :0]
        return self.placeholder

    def loss(
        self, logits: Tensor, labels: Tensor, vocab_size: int, num_items_in_batch: Any = None, **kwargs: Any
    ) -> Tensor:
        if logits is not self.placeholder and self._divisor is None and self._softcap is None:
            raise RuntimeError(
                'this model changes its logits in a way that we do not know; patch it with logits="keep"'
            )
        if not (targets := _targets(labels, kwargs)).same_as(self._targets):
            self._count(targets)
        self.placeholder, layer = logits, self._layer
        if unobserved(layer):
            return self._loss_of(self._hidden, num_items_in_batch)

        # FSDP2's hooks gather the weight and reduce its gradient, so the loss runs between them, in the layer's place.
        # They round a real result to the policy's output dtype, and leave a complex one alone.
        try:
            layer.forward = lambda hidden: self._loss_of(hidden, num_items_in_batch) + 0j
            return layer(self._hidden).real.clone()
        finally:
            vars(layer).pop("forward", None)

    def _loss_of(self, hidden: Tensor, count: Any) -> Tensor:
        if (parts := parts_of(self._layer)) is None:
            raise RuntimeError("the adapter on lm_head was changed during the model's forward")

        def fused(rows: Tensor, target: Tensor, **options: Any) -> Tensor:
            divisor, bias = self._divisor or 1, parts.layer.bias
            options |= {"update": update_of(parts.adapters, rows, divisor), "counted": self._counted}
            if divisor != 1:
                rows, bias = rows / divisor, bias if bias is None else bias / divisor
            weight = parts.layer.weight
            weight = weight.to(product_dtype(rows)) if type(weight) is PackedWeight else weight  # expanded only once
            return head_loss(rows, weight, target, linear_bias=bias, softcap=self._softcap, **options)

        return _next_token_loss(fused, hidden, self.shifted, self._targets.ignore_index, count)
