"""gpt-oss's MXFP4: each stack of experts as blocks of 16 bytes, and an exponent for each."""

import torch

from tilewright._checkpoints.files import Stored
from tilewright._checkpoints.layouts.layout import Config, Layer, Layout, Written, packed
from tilewright._ops.quantize import QuantizedTensor


class GptOss(Layout):
    marks = ("_blocks", "_scales")
    turns = (3,)

    def __init__(self, config: Config) -> None:
        pass

    def read(self, stored: Stored) -> QuantizedTensor:
        grid = stored.shape("_blocks", 4)[:3]
        data = stored.read("_blocks", ("U8",), (*grid, 16)).flatten(2)
        return packed("mxfp4", data, grid[2] * 32, stored.scales("_scales", ("U8",), grid))


def write(layers: list[Layer], dense: list[str]) -> Written:
    tensors = {}
    for layer in layers:
        q = layer.q
        if q.shape[-1] % 32 or q.block_scales is None:
            raise layer.refuse(f"gpt-oss's layout needs rows of whole blocks of 32; got {q.shape[-1]} elements")
        tensors[layer.stem + "_blocks"] = q.data.unflatten(-1, (-1, 16))
        tensors[layer.stem + "_scales"] = q.block_scales.view(torch.uint8)
    return Written(tensors, {"quant_method": "mxfp4", "modules_to_not_convert": dense}, {})
