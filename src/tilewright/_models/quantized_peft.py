"""What PEFT needs of a transformers model that has packed weights."""

from typing import Any

from torch import nn

from tilewright._models.quantized import packed_of, packed_weights
from tilewright._models.quantized_weight import PackedWeight
from tilewright._runtime.torch_internals import own_parameters

_HOOKED = "_tilewright_expands_under_adapters"


def suit_peft(model: Any) -> None:
    """Call it whenever weights have been packed or expanded."""
    # Of the marks that `prepare_model_for_kbit_training` knows, only this one changes nothing else in any library.
    if packed_weights(model):
        model.hqq_quantized = True
    else:
        vars(model).pop("hqq_quantized", None)
    head = model.get_output_embeddings()
    embeddings = [each for each in model.modules() if isinstance(each, nn.Embedding)]
    for layer in (*embeddings, *(head.modules() if isinstance(head, nn.Module) else ())):
        if type(own_parameters(layer).get("weight")) is PackedWeight and _HOOKED not in vars(layer):
            layer.register_state_dict_post_hook(expand_under_adapters)
            vars(layer)[_HOOKED] = True


def expand_under_adapters(layer: nn.Module, state: dict[str, Any], prefix: str, metadata: Any) -> None:
    """PEFT writes an adapted head's or embedding's weight beside the adapters. Models saved whole name this."""
    if prefix.endswith("base_layer.") and (weight := packed_of(layer, "weight")) is not None:
        state[prefix + "weight"] = weight.expanded()
