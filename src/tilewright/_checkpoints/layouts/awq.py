"""AWQ's GEMM layout: words of 4-bit codes packed along the outputs, the even ones first."""

from torch import Tensor

from tilewright._checkpoints.files import FLOATS, Stored
from tilewright._checkpoints.layouts import layout
from tilewright._checkpoints.layouts.layout import Config, Layout, option
from tilewright._ops.quantize import QuantizedTensor


class AWQ(Layout):
    marks = (".qweight", ".qzeros", ".scales")
    turns = (2,)

    def __init__(self, config: Config) -> None:
        option(config, "bits", (4,), 4)
        for name in ("version", "format", "checkpoint_format"):
            option(config, name, ("gemm", "GEMM"), "gemm")
        if config.get("backend") == "llm-awq":
            raise layout.refuse_option("backend", "one that reads AutoAWQ's layout", config["backend"])
        self.group = layout.group_option(config.get("group_size", 128), "group_size")

    def read(self, stored: Stored) -> QuantizedTensor:
        width, words = stored.shape(".qweight", 2)
        groups = layout.count(width, self.group)
        zeros = _rows(stored.read(".qzeros", ("I32",), (groups, words)))
        scales = stored.scales(".scales", FLOATS, (groups, words * 8), signed=True)
        data = layout.bytes_of(_rows(stored.read(".qweight", ("I32",))), 4)
        return layout.integers(4, data, width, scales.T, self.group, zeros)


def _rows(words: Tensor) -> Tensor:
    return layout.fields_of(words, 4).unflatten(1, (-1, 2, 4)).permute(1, 3, 2, 0).flatten(0, 2)
