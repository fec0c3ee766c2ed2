"""What a product on a packed weight is timed beside. Each prepares its own form of a weight on the first call."""

import functools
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


def _prepared_once(prepare: Callable[[Tensor, QuantizedTensor], Callable[[Tensor], Tensor]]) -> Callable[..., Tensor]:
    layers: list[Callable[[Tensor], Tensor]] = []

    def linear(x: Tensor, weight: QuantizedTensor, bias: None) -> Tensor:
        if not layers:
            with torch.no_grad():
                layers.append(prepare(dequantize(weight, x.dtype), weight))
        return layers[0](x)

    return linear


def humming() -> Callable[..., Tensor]:
    from humming.layer import HummingLayer

    def prepare(values: Tensor, weight: QuantizedTensor) -> Any:
        (outputs, inputs), config = weight.shape, {"dtype": weight.format, "group_size": weight.group_size}
        layer = HummingLayer(shape_n=outputs, shape_k=inputs, weight_config=config, torch_dtype=values.dtype).cuda()
        layer.load_from_unquantized(values)
        layer.transform()
        return layer

    return _prepared_once(prepare)


def bitsandbytes() -> Callable[..., Tensor]:
    import bitsandbytes as bnb

    def prepare(values: Tensor, weight: QuantizedTensor) -> Any:
        data, state = bnb.functional.quantize_4bit(values, blocksize=weight.group_size, quant_type=weight.format)
        return functools.partial(bnb.matmul_4bit, B=data.t(), quant_state=state)

    return _prepared_once(prepare)
