"""How a product will run."""

from typing import NamedTuple

from tilewright._runtime.layout import ceil_div
from tilewright._runtime.targets import Target


class MatmulTile(NamedTuple):
    rows: int
    columns: int
    depth: int
    threads: int = 1
    stages: int = 1

    def covering(self, rows: int, columns: int) -> int:
        return ceil_div(rows, self.rows) * ceil_div(columns, self.columns)

    def constants(self, target: Target) -> dict[str, int]:
        shape = {"ROWS": self.rows, "COLUMNS": self.columns, "DEPTH": self.depth}
        return {**shape, "num_warps": target.warps(self.threads), "num_stages": self.stages}


class Plan(NamedTuple):
    kernel: str
    reason: str
    tile: MatmulTile | None = None  # the vendor chooses its own
    split_k: int = 1
