"""For transformers' `Trainer` and the trainers that are built on it, such as TRL's."""

import sys
from typing import Any

from tilewright._models.head import skips_logits
from tilewright._ops.clip import clip_grad_norm_

__all__ = ["TrainerMixin"]

# accelerate's names for the set-ups in which each process holds every gradient. The others clip in their own ways.
_WHOLE_GRADIENTS = ("NO", "MULTI_GPU", "MULTI_CPU")


class TrainerMixin:
    """Makes a trainer use our clipping, and a patched model's loss without logits wherever that is the same loss.

    List it before the trainer, as in `class Trainer(TrainerMixin, transformers.Trainer): pass`, and call `tw.patch`
    on the model before giving it to the trainer.
    """

    def _clip_grad_norm(self: Any, model: Any) -> Any:
        if self.accelerator.distributed_type not in _WHOLE_GRADIENTS or _is_model_parallel(self):
            return super()._clip_grad_norm(model)  # type: ignore[misc]
        self.accelerator.unscale_gradients()
        return clip_grad_norm_(model.parameters(), self.args.max_grad_norm)

    def compute_loss(
        self: Any, model: Any, inputs: Any, return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> Any:
        from transformers import Trainer

        inherited = super().compute_loss  # type: ignore[misc]
        if _is_plain_sft(self, inherited) and model.training and not return_outputs and _loss_is_ours(self, inputs):
            _count_tokens(self, inputs)
            return Trainer.compute_loss(self, model, {**inputs, "use_cache": False}, False, num_items_in_batch)
        return inherited(model, inputs, return_outputs=return_outputs, num_items_in_batch=num_items_in_batch)

    def prediction_step(
        self: Any, model: Any, inputs: Any, prediction_loss_only: bool, *args: Any, **kwargs: Any
    ) -> Any:
        from transformers import Trainer

        losses = type(self).compute_loss, super().compute_loss.__func__  # type: ignore[misc]
        if prediction_loss_only and losses == (TrainerMixin.compute_loss, Trainer.compute_loss):
            inputs = {**inputs, "skip_logits": True} if _loss_is_ours(self, inputs) else inputs
        return super().prediction_step(model, inputs, prediction_loss_only, *args, **kwargs)  # type: ignore[misc]


def _is_model_parallel(trainer: Any) -> bool:
    return trainer.accelerator.parallelism_config is not None or trainer.get_tp_size() > 1


def _loss_is_ours(trainer: Any, inputs: Any) -> bool:
    """Whether the trainer wants just the model's own loss, and the model can compute that without logits."""
    if trainer.compute_loss_func is not None or trainer.label_smoother is not None or inputs.get("labels") is None:
        return False
    model = trainer.model
    return skips_logits(model.get_base_model() if hasattr(model, "get_base_model") else model)


def _is_plain_sft(trainer: Any, compute_loss: Any) -> bool:
    sft = sys.modules.get("trl.trainer.sft_trainer")
    if sft is None or compute_loss.__func__ is not sft.SFTTrainer.compute_loss or _is_model_parallel(trainer):
        return False
    # TRL weighs a router's loss in its own way.
    return trainer.args.loss_type == "nll" and not trainer.aux_loss_enabled and trainer.model_accepts_loss_kwargs


def _count_tokens(trainer: Any, inputs: Any) -> None:
    """Keeps up the `num_tokens` that SFTTrainer logs, which its own `compute_loss` counts."""
    ids, mask = inputs["input_ids"], inputs.get("attention_mask")
    count = ids.new_tensor(ids.numel()) if mask is None else mask.sum()
    trainer._total_train_tokens += trainer.accelerator.gather_for_metrics(count).sum().item()
    trainer._metrics["train"]["num_tokens"] = [trainer._total_train_tokens]
