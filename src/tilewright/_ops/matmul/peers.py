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

Layer = Callable[..., Tensor]


def _prepared_once(prepare: Callable[[Tensor, QuantizedTensor], Layer]) -> Layer:
    """`linear`, from a function that makes a layer of a weight's values."""
    layers: weakref.WeakKeyDictionary[QuantizedTensor, Layer] = weakref.WeakKeyDictionary()

    def linear(x: Tensor, weight: QuantizedTensor, bias: Tensor | None = None, **_: Any) -> Tensor:
        if weight not in layers:
            with torch.no_grad():
                layers[weight] = prepare(dequantize(weight, x.dtype), weight)
        return layers[weight](x) if bias is None else layers[weight](x, bias=bias.to(x.dtype))

    return linear


@_prepared_once
def on_dense_weight(values: Tensor, weight: QuantizedTensor) -> Layer:
    return functools.partial(F.linear, weight=values)


@_prepared_once
def on_humming_weight(values: Tensor, weight: QuantizedTensor) -> Layer:
    from humming.layer import HummingLayer

    (outputs, inputs), config = weight.shape, {"dtype": weight.format, "group_size": weight.group_size}
    layer = HummingLayer(shape_n=outputs, shape_k=inputs, weight_config=config, torch_dtype=values.dtype).cuda()
    layer.load_from_unquantized(values)
    layer.transform()
    return layer


@_prepared_once
def on_bitsandbytes_weight(values: Tensor, weight: QuantizedTensor) -> Layer:
    import bitsandbytes as bnb

    data, state = bnb.functional.quantize_4bit(values, blocksize=weight.group_size, quant_type=weight.format)
    return functools.partial(bnb.matmul_4bit, B=data.t(), quant_state=state)
