"""Which module is a model's head."""

from typing import Any

from torch import nn


def head_of(model: Any) -> Any:
    """What it names as its head, if it names one."""
    try:
        return model.get_output_embeddings()
    except (AttributeError, NotImplementedError):
        return None


def path_to_head(model: Any) -> str:
    """Of the head that it or a language model inside it names; empty if there is none."""
    heads = [head_of(model)]
    if hasattr(type(model), "generate"):
        heads += [getattr(model, "lm_head", None), *map(head_of, model.children())]
    head = next((each for each in heads if isinstance(each, nn.Module)), None)
    return next((name for name, each in model.named_modules() if each is head), "")
