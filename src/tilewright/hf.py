"""For transformers' `Trainer` and the trainers that are built on it, such as TRL's."""

import contextlib
import sys
import warnings
from typing import Any

from tilewright._models import patch, unpatch
from tilewright._models.callers import UNLIKE_ROUNDING, logits_reader, trainer_reads_logits
from tilewright._models.head import skipping_logits, skips_logits
from tilewright._models.swapping import Settings, settings_of
from tilewright._ops.clip import clip_grad_norm_

__all__ = ["TrainerMixin"]

# accelerate's names for the set-ups in which each process holds every gradient. The others clip in their own ways.
_WHOLE_GRADIENTS = ("NO", "MULTI_GPU", "MULTI_CPU")


class TrainerMixin:
    """Makes a trainer use our clipping, and a patched model's loss without logits wherever that is the same loss.

    List it before the trainer, as in `class Trainer(TrainerMixin, transformers.Trainer): pass`, and call `tw.patch`
    on the model before giving it to the trainer. A reference model, as in `DPOTrainer`, is patched like the model.
    """

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        earlier = cls.__mro__[: cls.__mro__.index(TrainerMixin)]
        if any(base.__module__ == "transformers.trainer" for base in earlier):
            others = ", ".join(base.__name__ for base in cls.__bases__ if base is not TrainerMixin)
            advice = f"write `class {cls.__name__}(TrainerMixin, {others})`"
            warnings.warn(f"TrainerMixin does nothing when it is listed after the trainer; {advice}", stacklevel=2)

    @property
    def ref_model(self: Any) -> Any:
        # The losses magnify any difference between the two models' rounding. This is checked on use, since TRL makes
        # and may run its reference model inside __init__, and the model may be patched after that.
        if "ref_model" not in vars(self):
            raise AttributeError(f"{type(self).__name__!r} object has no attribute 'ref_model'")
        reference = vars(self)["ref_model"]
        if hasattr(reference, "modules") and hasattr(self, "model"):
            settings = _settings_in(self.model)
            if settings != vars(self).get("_reference_settings"):
                _patch_like(reference, settings)
                self._reference_settings = settings
        return reference

    @ref_model.setter
    def ref_model(self, reference: Any) -> None:
        vars(self).update(ref_model=reference, _reference_settings=None)

    @ref_model.deleter
    def ref_model(self) -> None:
        vars(self).pop("ref_model", None)

    def _precompute_ref_logps(self: Any, *args: Any, **kwargs: Any) -> Any:
        # TRL caches these on disk under a hash of the weights, which patching does not change.
        settings, key = _settings_in(self.model), vars(self).get("_precompute_model_hash")
        vars(self).setdefault("_precomputed_with", settings)
        try:
            self._precompute_model_hash = key if settings is None else f"{key} tilewright {sorted(settings.skip)}"
            return super()._precompute_ref_logps(*args, **kwargs)  # type: ignore[misc]
        finally:
            self._precompute_model_hash = key

    def _clip_grad_norm(self: Any, model: Any) -> Any:
        if self.accelerator.distributed_type not in _WHOLE_GRADIENTS or _is_model_parallel(self):
            return super()._clip_grad_norm(model)  # type: ignore[misc]
        self.accelerator.unscale_gradients()
        return clip_grad_norm_(model.parameters(), self.args.max_grad_norm)

    def compute_loss(
        self: Any, model: Any, inputs: Any, return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> Any:
        from transformers import Trainer

        if "_precomputed_with" in vars(self) and vars(self)["_precomputed_with"] != _settings_in(self.model):
            problem = "The reference log-probabilities were precomputed before the model was patched as it is now"
            warnings.warn(f"{problem}: {UNLIKE_ROUNDING}; patch it before making the trainer", stacklevel=1)
        inherited = super().compute_loss  # type: ignore[misc]
        if _is_plain_sft(self, inherited) and model.training and not return_outputs and _loss_is_ours(self, inputs):
            _count_tokens(self, inputs)
            inputs = {**inputs, "use_cache": False}
            if getattr(self.model.config, "output_router_logits", False):  # TRL's coefficient is 0, not the config's
                inputs["output_router_logits"] = False
            return Trainer.compute_loss(self, model, inputs, False, num_items_in_batch)
        with skipping_logits(_language_model(self), False) if _reads_logits(self) else contextlib.nullcontext():
            return inherited(model, inputs, return_outputs=return_outputs, num_items_in_batch=num_items_in_batch)

    def prediction_step(
        self: Any, model: Any, inputs: Any, prediction_loss_only: bool, *args: Any, **kwargs: Any
    ) -> Any:
        from transformers import Trainer

        losses = type(self).compute_loss, super().compute_loss.__func__  # type: ignore[misc]
        only_loss = prediction_loss_only and losses == (TrainerMixin.compute_loss, Trainer.compute_loss)
        skips = only_loss and _loss_is_ours(self, inputs)
        with skipping_logits(_language_model(self), True) if skips else contextlib.nullcontext():
            return super().prediction_step(model, inputs, prediction_loss_only, *args, **kwargs)  # type: ignore[misc]


def _language_model(trainer: Any) -> Any:
    model = trainer.model
    return model.get_base_model() if hasattr(model, "get_base_model") else model


def _settings_in(model: Any) -> Settings | None:
    """The options that `model` was patched with."""
    found = next((settings for module in model.modules() if (settings := settings_of(module))), None)
    return found and Settings(found.skip, found.keep_logits)


def _patch_like(model: Any, settings: Settings | None) -> None:
    if settings is None:
        unpatch(model)
    else:
        patch(model, logits="keep" if settings.keep_logits else "auto", skip=settings.skip)


def _reads_logits(trainer: Any) -> bool:
    return trainer_reads_logits(trainer) or bool(logits_reader(trainer.model))


def _is_model_parallel(trainer: Any) -> bool:
    return trainer.accelerator.parallelism_config is not None or trainer.get_tp_size() > 1


def _loss_is_ours(trainer: Any, inputs: Any) -> bool:
    """Whether the trainer wants just the model's own loss, and the model can compute that without logits."""
    return not _reads_logits(trainer) and inputs.get("labels") is not None and skips_logits(_language_model(trainer))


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
