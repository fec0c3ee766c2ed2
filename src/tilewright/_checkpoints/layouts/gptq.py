"""GPTQ: words of codes packed along the inputs, and a group for each input."""

import re

import torch

from tilewright._checkpoints.files import FLOATS, Stored
from tilewright._checkpoints.layouts import layout
from tilewright._checkpoints.layouts.layout import Config, Layout, count, fields_of, option
from tilewright._ops.quantize import QuantizedTensor


class GPTQ(Layout):
    marks = (".qweight", ".qzeros", ".scales", ".g_idx")
    turns = (2,)

    def __init__(self, config: Config) -> None:
        versions = ("gptq", "gptq_v2")
        name = "checkpoint_format" if config.get("checkpoint_format") else "format"
        self.zeros_less_one = option(config, name, versions, "gptq") == "gptq"
        option(config, "pack_dtype", ("int32",), "int32")
        option(config, "is_marlin_format", (False,), False)
        for name in ("adapter", "rotation"):
            option(config, name, (None,))
        self.borrows = "gptqmodel" in str(config.get("meta")).lower()
        self.config, self.overrides = config, layout.mapping_option(config, "dynamic")
        for pattern in self.overrides:
            layout.pattern_option(pattern.removeprefix("+:").removeprefix("-:"), "dynamic")
            _sizes({**config, **layout.mapping_option(self.overrides, pattern, "dynamic.")})
        _sizes(config)

    def read(self, stored: Stored) -> QuantizedTensor:
        config = self._config_for(stored)
        bits, group = _sizes(config)
        words, rows = stored.shape(".qweight", 2)
        width = words * 32 // bits
        groups = count(width, group)
        zeros = stored.read(".qzeros", ("I32",), (groups, count(rows * bits, 32)))
        if not self.zeros_less_one:
            zeros = fields_of(zeros, bits)
        elif self.borrows:  # GPTQModel subtracts from whole words, so a zero point of 0 borrows from the next
            zeros = fields_of(zeros + torch.tensor(0x11111111 if bits == 4 else 0x01010101).to(zeros), bits)
        else:
            zeros = fields_of(zeros, bits) + 1 & 2**bits - 1
        scales = stored.scales(".scales", FLOATS, (groups, rows), signed=True)
        ordered = stored.has(".g_idx") or (config.get("desc_act") and groups > 1 and not config.get("static_groups"))
        order = layout.activation_order(stored, ".g_idx", width, group) if ordered else None
        data = fields_of(stored.read(".qweight", ("I32",)).T, 8)
        return layout.integers(bits, data, width, scales.T, group, zeros[:, :rows].T, order)

    def _config_for(self, stored: Stored) -> Config:
        for pattern, changes in self.overrides.items():
            if any(re.match(pattern.removeprefix("+:").removeprefix("-:"), name) for name in stored.modules):
                return {**self.config, **(changes or {})}
        return self.config


def _sizes(config: Config) -> tuple[int, int]:
    return option(config, "bits", (4, 8)), layout.group_option(config.get("group_size", 128), "group_size")
