"""transformers' own loops, with the step in the place of the model's forward."""

import contextlib
from collections.abc import Callable
from typing import Any

from torch import Tensor

from tilewright._fused.decoding.records import Rows
from tilewright._models.generation.cache import Cache
from tilewright._models.generation.request import Request
from tilewright._models.generation.stepper import Stepper, stepping
from tilewright._models.swapping import StandIn


class _OnTheStep(StandIn):
    """The model, to a decoding method whose prompts have run. The step keeps the masks and the positions."""

    def __init__(self, request: Request, cache: Cache, stepper: Stepper) -> None:
        super().__init__(request.model, _optimize_model_for_decode=contextlib.nullcontext)
        self._request, self._cache, self._stepper = request, cache, stepper
        self._batch = len(request.mask)

    def _valid_auto_compile_criteria(self, *args: Any) -> bool:
        return False

    def _prefill(self, *args: Any, **kwargs: Any) -> Any:
        from transformers.modeling_outputs import CausalLMOutput

        return CausalLMOutput(logits=self._stepper.logits[: self._batch, None])  # the loops copy them

    def prepare_inputs_for_generation(self, input_ids: Tensor, **unused: Any) -> dict[str, Tensor]:
        return {"tokens": input_ids[:, -1]}

    def __call__(self, tokens: Tensor, return_dict: bool) -> Any:
        self._stepper.rows.tokens[: self._batch] = tokens
        self._stepper.step()
        return self._prefill()

    def _update_model_kwargs_for_generation(self, outputs: Any, model_kwargs: Any, **unused: Any) -> Any:
        return model_kwargs

    def _reorder_cache(self, theirs: Any, beams: Tensor) -> Any:
        self._cache.reorder(beams.to(self._request.device), self._stepper.steps)
        if self._request.past:
            theirs.reorder_cache(beams)
        return theirs


def run_their_loop(request: Request, cache: Cache, logits: Tensor, method: Callable[..., Any], streamer: Any) -> Any:
    def bind_advance(rows: Rows, logits: Tensor) -> Callable[[], None]:
        positions, lengths = rows.positions[: len(request.mask)], rows.lengths[: len(request.mask)]

        def advance() -> None:
            positions.add_(1)
            lengths.add_(1)

        return advance

    # Whoever reads the stream may use the cache as soon as it ends.
    changes = {} if streamer is None else {"streamer": StandIn(streamer, end=lambda: None)}
    with stepping(request, cache, logits, bind_advance) as stepper:
        result = method(_OnTheStep(request, cache, stepper), **changes)
    if request.cache is not None:
        cache.append_to(request.cache, request.mask.shape[1], stepper.steps)
    if streamer is not None:
        streamer.end()
    return result
