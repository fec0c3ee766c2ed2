"""A packed head that is tied to the embedding.

transformers can neither tie a packed head nor load a packed embedding. So a checkpoint holds them apart, the
embedding expanded, and a mark in its metadata lets us tie them again.
"""

from typing import Any

import torch
import torch.nn.functional as F

from tilewright._models.quantized import replace_parameter
from tilewright._models.quantized_weight import PackedWeight

MARK = "tilewright.v1.tied_head"
_ROWS_AT_ONCE = 1024


def untie(model: Any, state: dict[str, Any]) -> dict[str, str]:
    """Changes `state` and the model's config, and returns the metadata."""
    head = getattr(model.get_output_embeddings(), "weight", None)
    if not isinstance(head, PackedWeight) or head is not model.get_input_embeddings().weight:
        return {}
    for name, module in model.named_modules(remove_duplicate=False):
        if isinstance(module, torch.nn.Embedding) and module.weight is head:
            state[name + ".weight"] = head.expanded().cpu()
    for name in model.get_expanded_tied_weights_keys(all_submodels=True):  # the config unties a bias too
        if name in state and state[name].ndim == 1:
            state[name] = state[name].clone()
    _set_tied(model.config, False)
    return {MARK: "true"}


def tie_again(model: Any) -> None:
    """Unless they have come to differ by more than the embedding's rounding."""
    head, embedding = getattr(model.get_output_embeddings(), "weight", None), model.get_input_embeddings().weight
    if not isinstance(head, PackedWeight) or (head.shape, head.device) != (embedding.shape, embedding.device):
        return
    for ids in torch.arange(len(head), device=head.device).split(_ROWS_AT_ONCE):
        if not torch.allclose(F.embedding(ids, head), F.embedding(ids, embedding), rtol=2**-7, atol=2**-23):
            return
    replace_parameter(model, embedding, head)  # type: ignore[arg-type]
    _set_tied(model.config, True)
    model.all_tied_weights_keys = model.get_expanded_tied_weights_keys(all_submodels=True)
    model.tie_weights(recompute_mapping=False)


def _set_tied(config: Any, tied: bool) -> None:
    for each in (config, config.get_text_config(decoder=True)):
        each.tie_word_embeddings = tied
