"""Other libraries' quantized checkpoints, in and out. Only the modules inside import transformers."""

import functools
import os
import sys
from collections.abc import Callable, Iterable
from typing import Any, Concatenate, ParamSpec, TypeVar

from torch import nn

from tilewright._models import patch, quantized_model
from tilewright._models.quantized import HEAD, packed_weights
from tilewright._models.quantized_peft import suit_peft

_Options = ParamSpec("_Options")
_Result = TypeVar("_Result")


def from_pretrained(
    name_or_path: str | os.PathLike[str],
    *,
    quantize: str | None = None,
    group_size: int | tuple[int, int] | None = None,
    symmetric: bool = True,
    activations: str | None = None,
    skip: Iterable[str] | str = (HEAD,),
    model_class: Any = None,
    **kwargs: Any,
) -> Any:
    """A patched transformers model from a folder or the Hub. A quantized checkpoint's weights stay packed.

    `quantize` names a format in which to pack an ordinary checkpoint as it loads; the next four options are
    `quantize_model`'s. `model_class`, such as `AutoModelForSequenceClassification`, replaces the class that the
    checkpoint names. Other keywords go to its `from_pretrained`. Only safetensors files are read.
    """
    from tilewright._checkpoints.loading import load
    from tilewright._checkpoints.quantizer import Packing

    packing = Packing(quantize, group_size, symmetric, activations, tuple(skip) if _is_names(skip) else skip)
    wants_info = kwargs.pop("output_loading_info", False)
    model, info = load(name_or_path, packing, model_class, kwargs)
    patch(model)
    _prepare(model)
    return (model, info) if wants_info else model


def _is_names(skip: Any) -> bool:
    return isinstance(skip, Iterable) and not isinstance(skip, str)


def _prepare(model: Any) -> None:
    """Suits each transformers model inside to PEFT, and gives it a `save_pretrained` that writes packed weights."""
    if (modeling := sys.modules.get("transformers.modeling_utils")) and isinstance(model, nn.Module):
        from tilewright._checkpoints.saving import SavePretrained

        for module in model.modules():
            if isinstance(module, modeling.PreTrainedModel):
                suit_peft(module)
                if packed_weights(module):
                    SavePretrained.install(module)


def _preparing(
    change: Callable[Concatenate[nn.Module, _Options], _Result],
) -> Callable[Concatenate[nn.Module, _Options], _Result]:
    @functools.wraps(change, assigned=("__name__", "__qualname__", "__doc__"))
    def wrapper(model: nn.Module, *args: _Options.args, **kwargs: _Options.kwargs) -> _Result:
        try:
            return change(model, *args, **kwargs)
        finally:  # one that stopped half way can be saved too
            _prepare(model)

    return wrapper


quantize_model = _preparing(quantized_model.quantize_model)
dequantize_model = _preparing(quantized_model.dequantize_model)
