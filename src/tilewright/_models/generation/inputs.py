"""What transformers' loop would give the model's `forward` for each new token."""

import functools
from typing import Any

from torch import Tensor

from tilewright._models.expressions import Expr, global_called, is_op, outcomes
from tilewright._models.observers import origin
from tilewright._models.recognition import backbones
from tilewright._models.recognition.backbones import Given, Signature
from tilewright._models.recognition.tokenwise import Follower, is_library, remembered
from tilewright._models.tracing import argument, trace

_MIXIN = "transformers.generation.utils.GenerationMixin."
_PREPARE = "prepare_inputs_for_generation"
_DOES_MORE = f"the model's {_PREPARE} does more than transformers', or is wrapped or replaced"
_BYPASSED = ("_prefill", "_update_model_kwargs_for_generation", "_has_unfinished_sequences")
_KNOWN_OPTIONS = frozenset(
    ("attention_mask", "position_ids", "inputs_embeds", "use_cache", "logits_to_keep", *backbones.CACHES)
)


def cache_name(model: Any) -> str:
    return "cache" if "cache" in backbones.parameters_of(model) else "past_key_values"


def further_inputs(options: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in options.items() if name not in _KNOWN_OPTIONS and value is not None}


def later_inputs(model: Any, options: dict[str, Any]) -> Signature | str:
    """After prompts with these `options`; or why we cannot tell."""
    from transformers.generation.utils import MULTIMODAL_INPUTS_TO_DROP_OUTSIDE_PREFILL as dropped

    for name in _BYPASSED:
        if origin(getattr(getattr(model, name), "__func__", None)) != _MIXIN + name:
            return f"the model's {name} is its own, or is wrapped or replaced"
    others = further_inputs(options)
    if isinstance(cleared := _cleared_by_prepare(model, list(others)), str):
        return cleared
    others = {name: value for name, value in others.items() if name not in cleared and name not in dropped}
    tensors = {"input_ids": 2, "attention_mask": 2, "position_ids": getattr(options.get("position_ids"), "ndim", 2)}
    usual = [(name, Given(Tensor, ndim)) for name, ndim in tensors.items()]
    return *usual, (cache_name(model), Given(object)), ("use_cache", True), *backbones.signature_of(others)


def _cleared_by_prepare(model: Any, others: list[str]) -> set[str] | str:
    """Which of the `others` the model's own method takes out, if that is all that it adds to transformers'."""
    function = getattr(getattr(model, _PREPARE), "__func__", None)
    if origin(function) == _MIXIN + _PREPARE:
        return set()
    if _PREPARE in vars(model) or not origin(function):
        return _DOES_MORE
    return remembered(model, (function, *others), lambda follower: _read_prepare(follower, function, others))


def _read_prepare(follower: Follower, function: Any, others: list[str]) -> set[str] | str:
    model, assume = follower.root, functools.partial(follower.assume, ())
    cache = cache_name(model)
    names = "input_ids", "attention_mask", "position_ids", "logits_to_keep", cache, *others
    given: dict[str, Any] = {name: argument(name) for name in names}
    given |= {"use_cache": True, "next_sequence_length": 1}
    cleared = set(others)
    for first in (True, False):
        given["is_first_iteration"] = first
        found = trace(function, model, **given, opaque=is_library, allow_effects=True, assume=assume)
        if isinstance(found, str) or any(each.op != "get_seq_length" for each in found.effects):
            return _DOES_MORE
        for result in outcomes(found.result):
            nulled = set()
            while is_op(result, "setitem_") and result.args[1] not in (*_KNOWN_OPTIONS, "input_ids"):
                result, name, value = result.args
                if value is None:
                    nulled.add(name)
                elif value != given.get(name):
                    return _DOES_MORE
            if global_called(result) != _PREPARE or not _has_arguments(result, given, cache):
                return _DOES_MORE
            cleared &= cleared if first else nulled
    return cleared


def _has_arguments(call: Expr, given: dict[str, Any], cache: str) -> bool:
    passed = dict(zip(["input_ids"], call.args[2:], strict=False)) | dict(call.options)
    passed = {name: each for name, each in passed.items() if each is not None}
    if cache not in passed:  # Phi-3 runs the whole sequence again where its tables may change
        passed |= {name: given[name] for name in (cache, "next_sequence_length")}
    return len(call.args) <= 3 and passed == given
