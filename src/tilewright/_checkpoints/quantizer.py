"""Loading, through transformers' quantizer hooks.

transformers builds the model, and loads what is not packed. A packed weight's place is held by a stand-in without
memory until it has finished, since its initialisers write to parameters.
"""

import ctypes
import sys
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers.core_model_loading import Transpose, WeightConverter
from transformers.integrations.accelerate import get_device
from transformers.quantizers import HfQuantizer, register_quantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from tilewright._checkpoints.files import Files
from tilewright._checkpoints.layouts.layout import Layout
from tilewright._checkpoints.sources import find_sources
from tilewright._kernels.formats import FORMATS, group_length
from tilewright._models.quantized import along_k, set_packed, weights_to_quantize
from tilewright._models.quantized_model import pack
from tilewright._ops.quantize import QuantizedTensor

METHOD = "tilewright"
_MALLOC_TRIM = getattr(ctypes.CDLL(None), "malloc_trim", None) if sys.platform == "linux" else None


class Packing(NamedTuple):
    """`quantize_model`'s arguments. Without a format, only `activations` counts."""

    format: Any
    group_size: Any
    symmetric: bool
    activations: str | None
    skip: Any

    def bytes_per_element(self, width: int) -> float:
        """With the largest scales, and zero points."""
        format = FORMATS[self.format]
        size = self.group_size[1] if isinstance(self.group_size, tuple | list) else self.group_size
        group = group_length(size or format.default_group_size, width)
        return format.element.bits / 8 + (5 / group if group else 1 / (format.block or width))


@dataclass
class Request(QuantizationConfigMixin):
    """One call of `from_pretrained`. It is the `quantization_config` only for as long as that lasts."""

    quant_method: str
    files: Files
    layout: Layout | None
    packing: Packing

    def __deepcopy__(self, memo: Any) -> "Request":
        return self

    def to_dict(self) -> dict[str, Any]:
        return {"quant_method": self.quant_method}


@register_quantizer(METHOD)
class Loader(HfQuantizer):
    """To transformers, no checkpoint is quantized already. So it reads tensors one by one, and casts all it loads."""

    is_trainable = True

    def is_serializable(self) -> bool:
        return True

    def validate_environment(self, *args: Any, device_map: Any = None, **kwargs: Any) -> None:
        self.device_map = device_map  # this is called again once "auto" has been worked out

    def _process_model_before_weight_loading(self, model: Any, **kwargs: Any) -> None:
        self.model, self.request, packing = model, self.quantization_config, self.quantization_config.packing
        self.shapes = {name: tensor.shape for name, tensor in model.state_dict().items()}
        self.held: dict[str, QuantizedTensor] = {}
        tied = {name for pair in model.all_tied_weights_keys.items() for name in pair}  # these are packed afterwards
        self.to_pack = set(weights_to_quantize(model, packing.skip)) - tied if packing.format else set()

    def update_weight_conversions(self, conversions: list[Any], *args: Any) -> list[Any]:
        self.sources = find_sources(self.request.files, self.request.layout, self.model, conversions, self.to_pack)
        return [_Reader(self), *conversions]

    def param_element_size(self, model: Any, param_name: str, param: Tensor) -> float:
        if param_name in self.to_pack:
            return self.request.packing.bytes_per_element(along_k(model, param_name, param).shape[-1])
        if param_name in self.sources and self.request.layout:
            return self.sources[param_name].nbytes / max(1, param.numel())
        return param.element_size()

    def read(self, target: str) -> dict[str, Tensor]:
        """What transformers is to put in the model for `target`, and for any others from the same tensors."""
        device, sources = self._device_of(target), self.sources[target]
        if layout := self.request.layout:
            return {name: self._hold(name, q) for name, q in sources.read(layout, self.model, target, device).items()}
        dense = sources.read_dense(self.model, target, device)
        return {name: self._pack(name, values) if name in self.to_pack else values for name, values in dense.items()}

    def _device_of(self, name: str) -> Any:
        device_map = self.device_map or {"": "cpu"}
        device, others = get_device(device_map, name), set(map(str, device_map.values()))
        if str(device) == "disk" or (str(device) == "cpu" and others - {"cpu", "disk"}):
            raise ValueError(f"from_pretrained: device_map offloads {name} to {device}, and a packed weight cannot be")
        return device

    def _pack(self, name: str, values: Tensor) -> Tensor:
        _check_shape(name, values.shape, self.shapes[name])
        if not torch.stack(values.aminmax()).isfinite().all():
            raise ValueError(f"from_pretrained: {name} must be finite in {values.dtype}; got a NaN or an infinity")
        format, group_size, symmetric, *_ = self.request.packing
        values = along_k(self.model, name, values)
        return self._hold(name, pack(values, format, group_size=group_size, symmetric=symmetric))

    def _hold(self, name: str, q: QuantizedTensor) -> Tensor:
        """Keeps the weight for later, and returns its stand-in."""
        parameter = self.model.get_parameter(name)
        _check_shape(name, q.shape, along_k(self.model, name, parameter).shape)
        # transformers ties two weights that are both in a checkpoint only if they are equal.
        partners = [b if a == name else a for a, b in self.model.all_tied_weights_keys.items() if name in (a, b)]
        self.held[name] = q
        differs = any(other in self.held and not _same(q, self.held[other]) for other in partners)
        value = torch.nan if differs else torch.inf
        return torch.full((), value, dtype=parameter.dtype, device=q.device).expand(parameter.shape)

    def _process_model_after_weight_loading(self, model: Any, **kwargs: Any) -> None:
        for name, tensor in model.state_dict().items():  # with a quantizer, transformers 5.17 does not look
            _check_shape(name, tensor.shape, self.shapes.get(name, tensor.shape))
        for name, q in self.held.items():
            set_packed(model, name, q, activations=self.request.packing.activations)
        # It is now like a model from `quantize_model`, and no library takes it for one of its own.
        self.remove_quantization_config(model)
        for module in model.modules():
            vars(getattr(module, "config", module)).pop("_is_quantized", None)
        self.__dict__.clear()  # the converters and this refer to each other, and would keep the weights alive


def _check_shape(name: str, shape: torch.Size, wanted: torch.Size) -> None:
    if shape != wanted:
        raise ValueError(f"from_pretrained: {name} must have shape {tuple(wanted)}, by the config; got {tuple(shape)}")


def _same(one: QuantizedTensor, other: QuantizedTensor) -> bool:
    first, second = one.state_dict(), other.state_dict()
    return first.keys() == second.keys() and all(torch.equal(first[k], second[k].to(first[k].device)) for k in first)


class _Reader(WeightConverter):
    """Claims the tensors of packed weights, and reads them itself.

    transformers would cast some, hide errors, and keep all that it had read mapped in memory.
    """

    def __init__(self, loader: Loader) -> None:
        super().__init__(METHOD, METHOD, [Transpose()])  # it insists on an operation, which never runs
        self.loader = loader
        self.targets = {key: target for target, sources in loader.sources.items() for key in sources.keys}

    def __deepcopy__(self, memo: Any) -> "_Reader":
        return self

    def rename_source_key(self, source_key: str) -> tuple[str, str | None]:
        return (self.targets[source_key], METHOD) if source_key in self.targets else (source_key, None)

    def add_tensor(self, *args: Any) -> None:
        pass

    def convert(self, layer_name: str, **kwargs: Any) -> dict[str, Tensor]:
        tensors = self.loader.read(layer_name)
        if _MALLOC_TRIM:  # glibc would keep the temporaries between packed weights, which can double the memory
            _MALLOC_TRIM(ctypes.c_size_t(0))
        return tensors
