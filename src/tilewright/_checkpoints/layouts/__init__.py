"""Other libraries' layouts for packed weights, one a file."""

from collections.abc import Mapping
from typing import Any

from tilewright._checkpoints.layouts.awq import AWQ
from tilewright._checkpoints.layouts.bitsandbytes import BitsAndBytes
from tilewright._checkpoints.layouts.block_fp8 import BlockFP8
from tilewright._checkpoints.layouts.compressed_tensors import CompressedTensors
from tilewright._checkpoints.layouts.gpt_oss import GptOss
from tilewright._checkpoints.layouts.gptq import GPTQ
from tilewright._checkpoints.layouts.layout import Layout, option

LAYOUTS: dict[str, type[Layout]] = {
    "awq": AWQ,
    "bitsandbytes": BitsAndBytes,
    "compressed-tensors": CompressedTensors,
    "fp8": BlockFP8,
    "gptq": GPTQ,
    "mxfp4": GptOss,
}


def layout_of(config: Any) -> Layout:
    config = config.to_dict() if hasattr(config, "to_dict") else config
    if not isinstance(config, Mapping):
        raise ValueError(f"from_pretrained: quantization_config must be a mapping; got {config!r}")
    early = "bitsandbytes" if "load_in_4bit" in config else None  # its first checkpoints name no method
    return LAYOUTS[option(config, "quant_method", list(LAYOUTS), early)](config)
