"""bitsandbytes' NF4: one flat run of blocks, whose scales may themselves be quantized ("nested")."""

import json
import math
from typing import Any

import torch
from torch import Tensor

from tilewright._checkpoints.files import FLOATS, Stored
from tilewright._checkpoints.layouts import layout
from tilewright._checkpoints.layouts.layout import Config, Layer, Layout, Written, count, option
from tilewright._kernels.formats import NF4, group_length
from tilewright._ops.quantize import QuantizedTensor

_STATE = ".quant_state.bitsandbytes__nf4"
_PARTS = (_STATE, ".absmax", ".quant_map", ".nested_absmax", ".nested_quant_map")
_BLOCKS = (64, 128, 256, 512, 1024, 2048, 4096, 32)


class BitsAndBytes(Layout):
    marks = (*(".weight" + part for part in _PARTS), *_PARTS)  # the second kind is a stack of experts'
    others = (".weight", "")
    turns = (2,)

    def __init__(self, config: Config) -> None:
        option(config, "load_in_8bit", (False,), False)
        option(config, "bnb_4bit_quant_type", ("nf4",), "fp4")

    def read(self, stored: Stored) -> QuantizedTensor:
        weight = "" if stored.has("") else ".weight"
        state = _read_state(stored, weight)
        (*rows, width), block = state["shape"], state["blocksize"]
        size = math.prod(state["shape"])
        table = stored.read(weight + ".quant_map", FLOATS, (16,))
        if not torch.allclose(table, torch.tensor(NF4.table, dtype=torch.float32).to(table), rtol=0, atol=1e-6):
            raise stored.refuse(weight + ".quant_map", f"must be NF4's table; got {table.tolist()}")
        scales = _read_scales(stored, weight, state, count(size, block))
        data = stored.read(weight, ("U8", "I8", *FLOATS)).flatten().view(torch.uint8)  # FSDP stores bytes as floats
        if len(data) != count(size, 2):
            raise stored.refuse(
                weight, f"must have {count(size, 2)} bytes, for shape {state['shape']}; got {len(data)}"
            )
        group = math.gcd(width, block)  # a block runs on into the next row, and a group of ours does not
        scales = scales.repeat_interleave(block // group)[: size // group].view(*rows, -1)
        if width % 2:
            data = _swapped(layout.bytes_of(layout.fields_of(_swapped(data), 4)[:size].view(*rows, width), 4))
        return layout.packed("nf4", data.view(*rows, -1), width, scales, group_size=group)


def _swapped(data: Tensor) -> Tensor:
    return data << 4 | data >> 4


def _read_state(stored: Stored, weight: str) -> dict[str, Any]:
    text = bytes(stored.read(weight + _STATE, ("U8",)).flatten().tolist())
    try:
        state = json.loads(text)
        sizes = [*state["shape"], state["blocksize"], state.get("nested_blocksize", 1)]
        if "nested_blocksize" in state and not math.isfinite(state["nested_offset"]):
            raise ValueError("nested_offset is not finite")
        if state["quant_type"] != "nf4" or len(sizes) < 4 or not all(type(n) is int and n > 0 for n in sizes):
            raise ValueError("it does not describe a matrix in nf4")
    except (ValueError, KeyError, TypeError) as error:
        raise stored.refuse(weight + _STATE, f"is damaged ({error!r}); got {text[:300]!r}") from error
    return state


def _read_scales(stored: Stored, weight: str, state: dict[str, Any], blocks: int) -> Tensor:
    if "nested_blocksize" not in state:
        return stored.scales(weight + ".absmax", FLOATS, (blocks,))
    block = state["nested_blocksize"]
    codes = stored.read(weight + ".absmax", ("U8",), (blocks,))
    table = stored.scales(weight + ".nested_quant_map", FLOATS, (256,), signed=True).float()
    outer = stored.scales(weight + ".nested_absmax", FLOATS, (count(blocks, block),)).float()
    return table[codes.int()] * outer.repeat_interleave(block)[:blocks] + state["nested_offset"]


def write(layers: list[Layer], dense: list[str], dtype: torch.dtype) -> Written:
    tensors: dict[str, Tensor] = {}
    name = str(dtype).removeprefix("torch.")
    for layer in layers:
        q = layer.q
        if q.format != "nf4":
            raise layer.refuse("other weights are in nf4, and bitsandbytes' layout holds nothing else")
        if layer.kind in ("Embedding", "stack"):
            raise layer.refuse(f"transformers reads no {layer.kind.lower()} in bitsandbytes' layout")
        block, scales = _flat_blocks(layer)
        state = {"quant_type": "nf4", "blocksize": block, "dtype": name, "shape": list(q.shape)}
        data = q.data
        if q.shape[-1] % 2:
            data = _swapped(layout.bytes_of(layout.fields_of(_swapped(data), 4)[:, : q.shape[-1]].flatten(), 4))
        parts = {
            "": data.reshape(-1, 1),
            ".absmax": scales,
            ".quant_map": torch.tensor(NF4.table, dtype=torch.float32),
            _STATE: torch.tensor(list(json.dumps(state).encode()), dtype=torch.uint8),
        }
        tensors |= {f"{layer.stem}.weight{suffix}": part for suffix, part in parts.items()}
    config = {
        "quant_method": "bitsandbytes",
        "load_in_4bit": True,
        "load_in_8bit": False,
        "bnb_4bit_quant_type": "nf4",
        "bnb_4bit_compute_dtype": name,
        "bnb_4bit_quant_storage": "uint8",
        "bnb_4bit_use_double_quant": False,
        "llm_int8_skip_modules": dense,
    }
    return Written(tensors, config, {})


def _flat_blocks(layer: Layer) -> tuple[int, Tensor]:
    """A size of block that bitsandbytes has and that no change of scale falls inside, and the blocks' scales."""
    q, width = layer.q, layer.q.shape[-1]
    assert q.block_scales is not None
    group = group_length(q.group_size, width)
    for block in sorted(_BLOCKS, key=lambda block: block != group):
        step = math.gcd(width, group, block)
        fine = q.block_scales.repeat_interleave(group // step, -1)[:, : width // step].flatten()
        scales = fine[:: block // step]
        if torch.equal(scales.repeat_interleave(block // step)[: len(fine)], fine):
            return block, scales.float().contiguous()
    raise layer.refuse(f"bitsandbytes' blocks are multiples of 32; got groups of {group} in rows of {width}")
