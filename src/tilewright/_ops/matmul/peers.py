"""What a product on a packed weight is timed beside. Each prepares its own form of a weight on the first call."""

import weakref
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tilewright._ops.quantize.reference import dequantize
from tilewright._ops.quantize.tensor import QuantizedTensor

_EXPANDED: weakref.WeakKeyDictionary[QuantizedTensor, Tensor] = weakref.WeakKeyDictionary()


def on_dense_weight(x: Tensor, weight: QuantizedTensor, bias: Tensor | None = None, **_: Any) -> Tensor:
    """PyTorch's product, with the weight that was never quantized."""
    if weight not in _EXPANDED:
        _EXPANDED[weight] = dequantize(weight, x.dtype)
    return F.linear(x, _EXPANDED[weight], bias if bias is None else bias.to(x.dtype))


def humming() -> Callable[..., Tensor]:
    from humming.layer import HummingLayer

    layers: list[Any] = []

    def linear(x: Tensor, weight: QuantizedTensor, bias: None) -> Tensor:
        if not layers:
            (outputs, inputs), config = weight.shape, {"dtype": weight.format, "group_size": weight.group_size}
            with torch.no_grad():
                layer = HummingLayer(shape_n=outputs, shape_k=inputs, weight_config=config, torch_dtype=x.dtype).cuda()
                layer.load_from_unquantized(dequantize(weight, x.dtype))
                layer.transform()
            layers.append(layer)
        return layers[0](x)

    return linear
