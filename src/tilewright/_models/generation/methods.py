"""The decoding methods of a patched language model: our loop, transformers' on our step, or transformers' alone."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import torch

from tilewright._fused.decoding.dropout import has_dropout
from tilewright._fused.graphs import drawing
from tilewright._models.generation.cache import Cache
from tilewright._models.generation.loop import run_loop
from tilewright._models.generation.prompts import run_prompts
from tilewright._models.generation.request import Request, read_request, read_step, why_observed
from tilewright._models.generation.rules import read_rules
from tilewright._models.generation.their_loop import run_their_loop
from tilewright._models.generation.warming import warm_up
from tilewright._models.observers import origin
from tilewright._models.swapping import settings_of
from tilewright._runtime import scope

_SAMPLE, _BEAMS, _ASSISTED = "_sample", "_beam_search", "_assisted_decoding"
_OF_THE_METHOD = ("logits_processor", "stopping_criteria", "generation_config", "synced_gpus", "streamer", "tokenizer")


def decoding_methods(base: Any) -> dict[str, Callable[..., Any]]:
    return {name: _override(base, name) for name in (_SAMPLE, _BEAMS, _ASSISTED) if hasattr(base, name)}


def note_on(model: Any) -> str:
    """For the report of `patch`, once the model is patched."""
    if any(each.is_meta for each in model.parameters()):
        return "generate calls the model's forward for each token while weights are offloaded, or not yet loaded."
    if isinstance(why := why_observed(model) or read_step(model, {}), str):
        return f"generate calls the model's forward for each token, since {why}."
    return 'generate runs on the fused decoding step. To have it call the forward for each token, use skip="generate".'


def _override(base: Any, name: str) -> Callable[..., Any]:
    @functools.wraps(getattr(base, name))  # `generate` reads the signature
    def method(model: Any, *args: Any, **kwargs: Any) -> Any:
        def stock(self: Any, **changes: Any) -> Any:
            with drawing(model.device):
                return getattr(base, name)(self, *args, **kwargs | changes)

        if (settings := settings_of(model)) is None or torch.compiler.is_compiling():
            return getattr(base, name)(model, *args, **kwargs)
        request = _request(model, settings.skip, getattr(base, name), name, args, kwargs)
        if isinstance(request, Request):
            if (result := _generate(request, name, stock, kwargs)) is not None:
                return result
            request = "the prompts did not fill the cache that they were given"
        scope.note(f"generate called the model's forward for each token, since {request}")
        return stock(model)

    return method


def _request(
    model: Any, skip: frozenset[str], stock: Any, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Request | str:
    if "generate" in skip:
        return "it is named in skip"
    if name == _ASSISTED:
        return "assisted decoding checks several tokens at once"
    if origin(stock) != f"transformers.generation.utils.GenerationMixin.{name}" or len(args) != 1:
        return f"{name} is wrapped or replaced, or called in a way that we do not know"
    if kwargs.get("synced_gpus"):
        return "synced_gpus is on"
    options = {key: value for key, value in kwargs.items() if key not in _OF_THE_METHOD}
    try:
        return read_request(model, skip, args[0], kwargs["stopping_criteria"], kwargs["generation_config"], options)
    except Exception as error:  # anyone's model. Nothing has run yet, and stock code says what is wrong with the call
        return f"we cannot read the model ({type(error).__name__}: {error})"


def _generate(request: Request, name: str, stock: Callable[..., Any], kwargs: dict[str, Any]) -> Any:
    rules = (
        read_rules(request.input_ids, kwargs["logits_processor"], kwargs["stopping_criteria"], request.config)
        if name == _SAMPLE
        else "the call asks for beam search"
    )
    with drawing(request.device) if has_dropout(request.decoder) else contextlib.nullcontext():
        warm_up(request)
        cache = Cache(request.decoder, request.device, request.lengths, request.rings, request.most_tokens - 1)
        if (logits := run_prompts(request, cache)) is None:
            return None
    if isinstance(rules, str):
        scope.note(f"generate ran transformers' loop on the fused step, since {rules}")
        return run_their_loop(request, cache, logits, stock, kwargs.get("streamer"))
    return run_loop(request, rules, cache, logits, kwargs.get("streamer"))
