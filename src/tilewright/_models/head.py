"""Causal language models: the loss, without the logits when training.

The stock `forward` runs as written, on a stand-in with our `loss_function` and an `lm_head` that only notes its input.
"""

import inspect
from dataclasses import dataclass
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from tilewright._models.projections import bare_linear
from tilewright._models.swapping import Forward, Role, Settings, StandIn, settings_of
from tilewright._ops.cross_entropy import cross_entropy
from tilewright._ops.linear_cross_entropy import linear_cross_entropy
from tilewright._runtime.registry import PLAIN_TYPES

_FUSED, _PLAIN = "linear_cross_entropy", "cross_entropy"


@dataclass(frozen=True)
class CausalLM(Role):
    """The fields name the config's entries for what the model does to its logits."""

    divisor: str = ""
    softcap: str = ""

    def ops(self, module: Any) -> tuple[str, ...]:
        return _FUSED, _PLAIN

    def obstacle(self, module: Any, settings: Settings) -> str:
        return super().obstacle(module, settings) if _has_stock_loss(module) else "it has a loss function of its own"

    def describe(self, module: Any, settings: Settings) -> str:
        if _FUSED in settings.skip or settings.keep_logits:
            return "its own loss on the full logits" if _PLAIN in settings.skip else _PLAIN
        if not _bare_head(module.lm_head):
            return f"{_PLAIN}; lm_head is wrapped, hooked or sharded, so the full logits are computed"
        return super().describe(module, settings)

    def note(self, module: Any, settings: Settings) -> str:
        if _FUSED in settings.skip or settings.keep_logits:
            return ""
        return (
            "In training mode with labels, the output's logits are None. To get them, call the model with "
            'skip_logits=False, or use tw.patch(model, logits="keep").'
        )

    def build(self, stock: Forward) -> Forward:
        labels_at = list(inspect.signature(stock).parameters).index("labels") - 1

        def forward(model: Any, *args: Any, skip_logits: bool | None = None, **kwargs: Any) -> Any:
            labels = args[labels_at] if len(args) > labels_at else kwargs.get("labels")
            if labels is None and len(args) <= labels_at and kwargs.get("shift_labels") is not None:
                labels = kwargs["labels"] = kwargs["shift_labels"]
            if labels is None and skip_logits:
                raise ValueError("skip_logits=True needs labels or shift_labels, or there would be nothing to return")
            if labels is None or not _has_stock_loss(model):
                return stock(model, *args, **kwargs)

            settings = model.__dict__["_tilewright"]
            if skip_logits is None:
                skip_logits = model.training and not settings.keep_logits
            if skip_logits and _FUSED not in settings.skip and _bare_head(model.lm_head):
                divisor = getattr(model.config, self.divisor) if self.divisor else None
                head = _FusedHead(model.lm_head, divisor, getattr(model.config, self.softcap) if self.softcap else None)
                stand_in = StandIn(model, lm_head=head.note_input, loss_function=head.loss)
                return _without_logits(stock(stand_in, *args, **kwargs))
            return stock(model if _PLAIN in settings.skip else StandIn(model, loss_function=_loss), *args, **kwargs)

        return forward


def skips_logits(model: Any) -> bool:
    """Whether a training call of this model, with labels, would use the loss without logits."""
    settings = settings_of(model)
    if settings is None or not isinstance(model._tilewright_role, CausalLM):
        return False
    return (
        not (settings.keep_logits or _FUSED in settings.skip) and _has_stock_loss(model) and _bare_head(model.lm_head)
    )


def _has_stock_loss(model: Any) -> bool:
    from transformers.loss.loss_utils import ForCausalLMLoss

    return model.loss_function is ForCausalLMLoss


def _bare_head(head: Any) -> bool:
    return bare_linear(head) and type(head.weight) in PLAIN_TYPES


def _next_token_loss(
    loss: Any,
    rows: Tensor,
    labels: Tensor,
    num_items_in_batch: Any = None,
    ignore_index: int = -100,
    shift_labels: Tensor | None = None,
    **unused: Any,
) -> Tensor:
    """transformers' ForCausalLMLoss, around `loss(rows, target, ...)`."""
    if shift_labels is None:
        shift_labels = F.pad(labels[..., 1:], (0, 1), value=ignore_index)
    rows, target = rows.reshape(-1, rows.shape[-1]), shift_labels.reshape(-1).to(rows.device)
    if num_items_in_batch is None:
        return loss(rows, target, ignore_index=ignore_index)
    count = num_items_in_batch.to(rows.device) if isinstance(num_items_in_batch, Tensor) else num_items_in_batch
    # With no label at all the loss is 0, as our mean over nothing is.
    return loss(rows, target, ignore_index=ignore_index, reduction="sum") / (count + (count == 0))


def _loss(logits: Tensor, labels: Tensor, vocab_size: int, **kwargs: Any) -> Tensor:
    return _next_token_loss(cross_entropy, logits, labels, **kwargs)


class _FusedHead:
    def __init__(self, layer: Any, divisor: float | None, softcap: float | None) -> None:
        self._layer, self._divisor, self._softcap = layer, divisor, softcap

    def note_input(self, hidden: Tensor) -> Tensor:
        self._hidden, self._placeholder = hidden, hidden.detach()[..., :0]
        return self._placeholder

    def loss(self, logits: Tensor, labels: Tensor, vocab_size: int, **kwargs: Any) -> Tensor:
        if logits is not self._placeholder and self._divisor is None and self._softcap is None:
            raise RuntimeError(
                'this model changes its logits in a way that we do not know; patch it with logits="keep"'
            )

        hidden, weight, bias = self._hidden, self._layer.weight, self._layer.bias
        if self._divisor not in (None, 1):
            hidden, bias = hidden / self._divisor, bias if bias is None else bias / self._divisor

        def fused(rows: Tensor, target: Tensor, **options: Any) -> Tensor:
            return linear_cross_entropy(rows, weight, target, linear_bias=bias, softcap=self._softcap, **options)

        return _next_token_loss(fused, hidden, labels, **kwargs)


def _without_logits(output: Any) -> Any:
    if isinstance(output, tuple):
        return output[0], None, *output[2:]
    return type(output)(**{name: value for name, value in output.items() if name != "logits"})
