"""How a product will run."""

from typing import NamedTuple

from tilewright._runtime.layout import ceil_div
from tilewright._runtime.targets import Target


class MatmulTile(NamedTuple):
    block_m: int
    block_n: int
    block_k: int
    threads: int = 1
    stages: int = 1

    def covering(self, rows: int, columns: int) -> int:
        return ceil_div(rows, self.block_m) * ceil_div(columns, self.block_n)

    def constants(self, target: Target) -> dict[str, int]:
        shape = {"BLOCK_M": self.block_m, "BLOCK_N": self.block_n, "BLOCK_K": self.block_k}
        return {**shape, "num_warps": target.warps(self.threads), "num_stages": self.stages}


class Plan(NamedTuple):
    kernel: str
    reason: str
    tile: MatmulTile | None = None  # the vendor chooses its own
    split_k: int = 1
