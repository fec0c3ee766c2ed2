"""The tile of a kernel that streams through memory."""

from typing import NamedTuple


class Tile(NamedTuple):
    elements: int  # that a program takes at a time
    threads: int
