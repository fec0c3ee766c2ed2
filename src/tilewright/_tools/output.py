"""How commands print and complain."""

import argparse
import json
from collections.abc import Iterable, Sequence
from typing import Any


class UsageError(Exception):
    """A mistake in what the user gave. The command line prints it without a traceback, and exits with 2."""


def add_json_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print JSON instead of a table")


def as_json(value: Any) -> str:
    return json.dumps(value, indent=1)


def table(header: Sequence[str], rows: Iterable[Sequence[Any]], *, left: int = 1) -> str:
    """A Markdown table, padded to read well as text. The first `left` columns align left and the rest right."""
    cells = [[str(cell) for cell in row] for row in (header, *rows)]
    widths = [max(3, *map(len, column)) for column in zip(*cells, strict=True)]
    cells.insert(1, ["-" * width if i < left else "-" * (width - 1) + ":" for i, width in enumerate(widths)])
    padded = (
        [cell.ljust(widths[i]) if i < left else cell.rjust(widths[i]) for i, cell in enumerate(row)] for row in cells
    )
    return "\n".join(f"| {' | '.join(row)} |" for row in padded)


def size(count: int | None) -> str:
    if count is None:
        return "?"
    return f"{count / 2**30:.2f} GiB" if count >= 2**30 else f"{count / 2**20:.0f} MiB"


def first_line(error: BaseException) -> str:
    return f"{type(error).__name__}: {next(iter(str(error).strip().splitlines()), '')}"
