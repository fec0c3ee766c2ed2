"""transformers' logits processors and stopping criteria, as `next_tokens` and our loop take them."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from tilewright._models.observers import origin
from tilewright._ops.sample import Sampling

# In the order in which `next_tokens` applies them.
_PENALTY, _MIN_LENGTH, _MIN_NEW = _ALWAYS = (
    "RepetitionPenaltyLogitsProcessor",
    "MinLengthLogitsProcessor",
    "MinNewTokensLengthLogitsProcessor",
)
_WARPERS = {
    "TemperatureLogitsWarper": "temperature",
    "TopKLogitsWarper": "top_k",
    "TopPLogitsWarper": "top_p",
    "MinPLogitsWarper": "min_p",
}
_PURE_CRITERIA = ("StopStringCriteria", "MaxTimeCriteria")


class Rules(NamedTuple):
    sampling: Sampling
    penalized: Tensor | None  # like the prompts: which of their tokens the penalty counts
    fewest_tokens: int
    end_tokens: list[int]
    pad_token: int | None  # what follows the end of a reply; None if it goes on
    length_criteria: list[Any]
    criteria: list[Any]  # the others, which we have to call
    criteria_are_pure: bool  # they may be shown tokens after the end


def stock_name(item: Any) -> str:
    """The name of the processor's or criterion's class, if it is transformers' own and unchanged."""
    kind = type(item)
    is_stock = origin(kind.__call__) == f"{kind.__module__}.{kind.__name__}.__call__"
    return kind.__name__ if is_stock and kind.__module__.startswith("transformers.generation.") else ""


def length_criteria(criteria: Any) -> list[Any]:
    return [each for each in criteria if stock_name(each) == "MaxLengthCriteria"]


def read_rules(input_ids: Tensor, processors: Any, criteria: Any, config: Any) -> Rules | str:
    """Or why only transformers' loop can follow them."""
    ends = sorted({token for each in criteria if stock_name(each) == "EosTokenCriteria" for token in _ends_of(each)})
    others = [each for each in criteria if stock_name(each) not in ("EosTokenCriteria", "MaxLengthCriteria")]
    pad = None
    if any(hasattr(each, "eos_token_id") for each in criteria):
        if config._pad_token_tensor is None or config._pad_token_tensor.numel() != 1:
            return "the call has end tokens and no pad token"
        pad = int(config._pad_token_tensor)

    order = iter((*_ALWAYS, *(_WARPERS if config.do_sample else ())))
    sampling, penalized, fewest = Sampling(temperature=float(bool(config.do_sample))), None, 0
    width = input_ids.shape[1]
    for processor in processors:
        if (name := stock_name(processor)) not in order or not _is_ordinary(processor, name, width, ends):
            how = " with unusual options, or out of order" if name in (*_ALWAYS, *_WARPERS) else ""
            return f"the call has a {type(processor).__name__}{how}"
        if name == _PENALTY:
            sampling = sampling._replace(repetition_penalty=processor.penalty)
            penalized = (torch.arange(width, device="cpu") >= _ignored_by(processor)).expand(input_ids.shape)
        elif name == _MIN_LENGTH:
            fewest = max(fewest, processor.min_length - width)
        elif name == _MIN_NEW:
            fewest = max(fewest, processor.prompt_length_to_skip + processor.min_new_tokens - width)
        else:
            sampling = sampling._replace(**{_WARPERS[name]: getattr(processor, _WARPERS[name])})
    pure = all(stock_name(each) in _PURE_CRITERIA for each in others)
    return Rules(sampling, penalized, fewest, ends, pad, length_criteria(criteria), others, pure)


def _ends_of(item: Any) -> list[int]:
    return item.eos_token_id.flatten().tolist()


def _ignored_by(penalty: Any) -> Tensor:
    """(B or 1, 1): how many leading tokens."""
    ignored = penalty.prompt_ignore_length
    return torch.as_tensor(0 if ignored is None else ignored, device="cpu").reshape(-1, 1)


def _is_ordinary(processor: Any, name: str, width: int, ends: list[int]) -> bool:
    if name == _PENALTY:
        return bool(_ignored_by(processor).max() <= width)
    if name in (_MIN_LENGTH, _MIN_NEW):
        return sorted(set(_ends_of(processor))) == ends
    return (
        getattr(processor, "min_tokens_to_keep", 1) == 1
        and getattr(processor, "filter_value", -torch.inf) == -torch.inf
    )
