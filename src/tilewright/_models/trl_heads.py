"""TRL's heads on our kernels. Its own code runs, as a copy that finds our function under the name of its own."""

import functools
import inspect
import threading
import types
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tilewright._kernels.cross_entropy import Metrics
from tilewright._models import padding
from tilewright._models.quantized_weight import PackedWeight
from tilewright._models.swapping import settings_in, with_names
from tilewright._ops.linear_cross_entropy import token_values
from tilewright._ops.linear_cross_entropy.divergence import linear_divergence
from tilewright._ops.linear_cross_entropy.primitives import Reduced
from tilewright._runtime import scope
from tilewright._runtime.registry import PLAIN_TYPES
from tilewright._runtime.torch_internals import never_compiled

_LOGPROBS, _DIVERGENCE = "_ChunkedLogProbFunction", "_chunked_divergence_loss"
_METRICS = ("log_sum_sq_probs", "mean_logits", "is_top1")  # TRL's names for the fields of `Metrics`
_IGNORED = -100


class _ThreadState(threading.local):
    summing = False


_this_thread = _ThreadState()


def language_model(model: Any) -> Any:
    return model.get_base_model() if hasattr(model, "get_base_model") else model


def summing() -> AbstractContextManager[None]:
    """Inside, the caller differentiates only the sum of the log-probabilities."""
    return scope.setting(_this_thread, "summing", True)


def adopt_fused_head(model: Any) -> None:
    """Takes over `fused_lm_head=True` on this model, for as long as it is patched. Call it after TRL has added that
    head, and before accelerate wraps the model's `forward`."""
    theirs: Any = getattr(vars(model).get("forward"), "__func__", None)
    if not _uses(theirs, _LOGPROBS):
        return
    function = theirs.__globals__[_LOGPROBS]

    def with_head(summed: bool) -> Callable[..., Any]:
        head = types.SimpleNamespace(apply=never_compiled(functools.partial(_logprobs, function, summed)))
        # TRL leaves out the ignored tokens only where it has Triton kernels.
        return with_names(theirs, {_LOGPROBS: head, "_use_triton": lambda device: True})

    each_token, summed = with_head(False), with_head(True)

    @functools.wraps(theirs)
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        labels, shift_labels = kwargs.get("labels"), kwargs.get("shift_labels")
        has_labels = labels is not None or shift_labels is not None
        if not (kwargs.get("fused_lm_head") and has_labels and (settings := settings_in(self))):
            return theirs(self, *args, **kwargs)
        if _this_thread.summing and "linear_cross_entropy" not in settings.skip:
            run = summed
        elif "linear_logprobs" in settings.skip:
            scope.note("TRL's own head ran, since linear_logprobs is named in skip")
            run = theirs
        else:
            run = each_token
        if shift_labels is None:
            shift_labels = F.pad(kwargs["labels"][..., 1:], (0, 1), value=_IGNORED)
        with padding.for_loss(self, shift_labels, _IGNORED, kwargs):
            return run(self, *args, **kwargs)

    model.forward = types.MethodType(forward, model)


def with_our_divergence(method: Any) -> Any:
    """A trainer's bound method, calling `linear_divergence`; None if it takes no divergence."""
    theirs: Any = getattr(method, "__func__", None)
    if not _uses(theirs, _DIVERGENCE):
        return None
    ours = never_compiled(functools.partial(_divergence, theirs.__globals__[_DIVERGENCE]))
    return types.MethodType(with_names(theirs, {_DIVERGENCE: ours}), method.__self__)


def _uses(function: Any, name: str) -> bool:
    return (
        type(function) is types.FunctionType
        and name in function.__code__.co_names
        and function.__globals__.get("__name__", "").startswith("trl.")
    )


_signature = functools.cache(inspect.signature)


def _by_name(function: Any, *args: Any, **kwargs: Any) -> dict[str, Any]:
    bound = _signature(function).bind(*args, **kwargs)
    bound.apply_defaults()
    return dict(bound.arguments)


def _obstacle(unread: dict[str, Any], weights: tuple[Any, ...], scales: tuple[float, ...]) -> str:
    if given := [name for name, value in unread.items() if value is not None]:
        return f"the call gives {', '.join(given)}"
    if any(type(weight) not in (*PLAIN_TYPES, PackedWeight) or hasattr(weight, "ds_id") for weight in weights):
        return "lm_head is sharded or quantized"
    return "" if min(scales) > 0 else "the logits' scale is not positive"


def _logprobs(theirs: Any, summed: bool, *args: Any) -> Any:
    """As `theirs.apply`, on tokens that all count."""
    given = _by_name(theirs.forward, None, *args)
    try:
        layer, targets = (given.pop("hidden"), given.pop("weight"), given.pop("bias")), given.pop("targets")
        temperature, cap, scale = (
            given.pop(name) for name in ("temperature", "final_logit_softcapping", "logit_scale")
        )
        outputs, _ = set(given.pop("outputs")), given.pop("chunk_size")
    except KeyError as name:
        why = f"it has no argument {name}"
    else:
        unknown = dict.fromkeys(sorted(outputs - {"log_probs", "entropy", *_METRICS}), True)
        why = _obstacle(given | unknown, layer[1:2], (scale,))
    if not why:
        asked = {"entropy": "entropy" in outputs, "metrics": not outputs.isdisjoint(_METRICS)}
        if found := token_values(layer, targets, temperature / scale, cap and cap / scale, **asked, summed=summed):
            losses = _Summed.apply(found.loss, found.losses) if isinstance(found, Reduced) else found.losses
            values = {"entropy": found.entropy}
            if found.metrics is not None:
                metrics = Metrics(*found.metrics.unbind(1))
                values |= zip(_METRICS, metrics._replace(is_top1=metrics.is_top1 != 0), strict=True)
            results = [values[name] if name in outputs else None for name in ("entropy", *_METRICS)]
            return -losses, *results, *[None] * ("score_ids" in given)
        why = "our kernels cannot take its tensors"
    scope.note(f"TRL's own head ran, since {why}")
    return theirs.apply(*args)


class _Summed(torch.autograd.Function):
    """`terms`, with the gradient of their `total`. That is NaN unless all the terms are weighed alike."""

    @staticmethod
    def forward(ctx: Any, total: Tensor, terms: Tensor) -> Tensor:
        return terms.clone()

    @staticmethod
    def backward(ctx: Any, dterms: Tensor) -> tuple[Tensor, None]:
        if not dterms.numel():
            return dterms.sum(), None
        least, most = dterms.aminmax()
        return least.where(least == most, torch.nan), None


def _divergence(theirs: Any, *args: Any, **kwargs: Any) -> Any:
    """As `theirs`: the loss, the sum of the student's entropies, and the number of tokens."""
    given = _by_name(theirs, *args, **kwargs)
    try:
        student, teacher = given.pop("student_hidden_states"), given.pop("teacher_hidden_states")
        weight, teacher_weight = given.pop("student_lm_head_weight"), given.pop("teacher_lm_head_weight")
        options = {
            "beta": given.pop("beta"),
            "temperature": given.pop("temperature"),
            "mask": given.pop("completion_mask"),
            "linear_bias": given.pop("student_lm_head_bias"),
            "teacher_bias": given.pop("teacher_lm_head_bias"),
            "logit_scale": given.pop("student_logit_scale"),
            "teacher_logit_scale": given.pop("teacher_logit_scale"),
            "softcap": given.pop("student_final_logit_softcapping"),
            "teacher_softcap": given.pop("teacher_final_logit_softcapping"),
        }
        divisor = given.pop("num_items_in_batch")
    except KeyError as name:
        why = f"it has no argument {name}"
    else:
        why = _obstacle(given, (weight, teacher_weight), (options["logit_scale"], options["teacher_logit_scale"]))
    if why:
        scope.note(f"TRL's own divergence ran, since {why}")
        return theirs(*args, **kwargs)
    options |= {"reduction": "mean" if divisor is None else "sum", "return_entropy": True}
    loss, entropy = linear_divergence(student, weight, teacher, teacher_weight, **options)
    if divisor is not None:
        loss = loss / (divisor.to(loss.device) if isinstance(divisor, Tensor) else divisor)
    return loss, entropy.sum(), options["mask"].count_nonzero()
