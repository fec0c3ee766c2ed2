"""How commands print and complain."""

import argparse
import json
import math
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

import torch

Item = TypeVar("Item")


class UsageError(Exception):
    """A mistake in what the user gave. The command line prints it without a traceback, and exits with 2."""


def add_json_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print JSON instead of a table")


def positive(kind: Callable[[str], Any]) -> Callable[[str], Any]:
    """An argparse type for a finite int or float above 0."""

    def number(text: str) -> Any:
        if not 0 < (value := kind(text)) < math.inf:
            raise argparse.ArgumentTypeError(f"must be above 0; got {text}")
        return value

    return number


def chosen(names: Sequence[str], known: Sequence[str], what: str) -> list[str]:
    if unknown := [name for name in names if name not in known]:
        raise UsageError(f"{what} are {', '.join(known)}; got {', '.join(unknown)}")
    return list(dict.fromkeys(names))


def as_json(value: Any) -> str:
    """Strict JSON: a number that is not finite becomes a string, such as "Infinity"."""
    return json.dumps(json.loads(json.dumps(value), parse_constant=str), indent=1)


def progress(items: Iterable[Item], total: int) -> Iterator[Item]:
    """Counts the items on standard error, if that is a terminal."""
    for number, item in enumerate(items, 1):
        if sys.stderr.isatty():
            print(f"{number}/{total}", end="\r" if number < total else "\r\033[K", file=sys.stderr, flush=True)
        yield item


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


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def first_line(error: BaseException) -> str:
    """With the cause added for Triton's errors, which give only a position first."""
    lines = str(error).strip().splitlines() or [""]
    if type(error).__module__.startswith("triton") and len(lines) > 1:
        cause = first_line(error.__cause__) if error.__cause__ else lines[-1].strip()
        return f"{type(error).__name__} {lines[0]} {cause}"
    return f"{type(error).__name__}: {lines[0]}"
