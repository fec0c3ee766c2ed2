"""DeepSeek's and Qwen's float8: a scale for each block, or for the whole weight. It multiplies, despite its name."""

from tilewright._checkpoints.files import Stored
from tilewright._checkpoints.layouts import layout
from tilewright._checkpoints.layouts.layout import Config, Layout, option
from tilewright._ops.quantize import QuantizedTensor


class BlockFP8(Layout):
    marks = (".weight_scale_inv", ".weight_scale", "_scale_inv")  # the last is a stack of experts'
    others = (".weight", "", ".input_scale", ".activation_scale", "_activation_scale")
    unrounded = frozenset({"activation_scheme"})

    def __init__(self, config: Config) -> None:
        option(config, "fmt", ("e4m3",), "e4m3")
        option(config, "expert_dtype", ("fp8",), "fp8")
        block = config.get("weight_block_size", (128, 128))
        self.block = None if block is None else layout.block_option(block, "weight_block_size")

    def read(self, stored: Stored) -> QuantizedTensor:
        weight, axes = ("", 3) if stored.has("_scale_inv") else (".weight", 2)
        shape, data = stored.shape(weight, axes), stored.read(weight, ("F8_E4M3",))
        if self.block is None or stored.has(".weight_scale"):
            suffix = ".weight_scale" if stored.has(".weight_scale") else weight + "_scale_inv"
            return layout.packed("fp8_e4m3", data, shape[-1], None, scale=layout.tensor_scale(stored, suffix))
        scales = layout.block_scales(stored, weight + "_scale_inv", shape, self.block)
        return layout.packed("fp8_e4m3", data, shape[-1], scales, group_size=self.block[1])
