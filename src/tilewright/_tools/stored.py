"""The files that tools record: versioned JSON with named entries, one to a line.

Each entry carries a checksum of its own, so an edit by hand is noticed and yet git can merge two recordings.
"""

import hashlib
import json
import os
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tilewright._tools.output import UsageError

VERSION = 1

Entries = dict[str, dict[str, Any]]


def read(path: Path, kind: str) -> Entries:
    """The entries of a `kind` file, or none if there is no file. Any other trouble is a UsageError with the cause."""

    def refusal(cause: str, remedy: str = "restore it, or delete it and record again") -> UsageError:
        return UsageError(f"{path}: {cause}; {remedy}")

    try:
        data = path.read_bytes()
    except FileNotFoundError:
        return {}
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from None
    if not data.strip():
        raise refusal("the file is empty")
    if b"\n<<<<<<< " in data:
        raise refusal("the file holds an unresolved merge conflict", "keep one line for each name")
    try:
        document = json.loads(data, object_pairs_hook=_without_repeats)
    except json.JSONDecodeError as error:
        raise refusal(f"edited, damaged or cut short at line {error.lineno} (not JSON: {error.msg})") from None
    except (ValueError, RecursionError) as error:
        raise refusal(f"damaged ({error})") from None

    if not isinstance(document, dict) or document.get("format") != f"tilewright {kind}":
        raise refusal(f'not a Tilewright {kind} file, whose "format" is "tilewright {kind}"')
    version, entries = document.get("version"), document.get("entries")
    if type(version) is int and version > VERSION:
        raise refusal(f"written in format version {version}, and this release reads {VERSION}", "upgrade Tilewright")
    if version != VERSION:
        raise refusal(f'"version" is {json.dumps(version)}, not the number {VERSION}')
    if not isinstance(entries, dict) or not entries:
        raise refusal('"entries" is missing, empty or not an object')
    for name, entry in entries.items():
        if not isinstance(entry, dict) or entry.pop("checksum", None) != _checksum(name, entry):
            raise refusal(f'the entry "{name}" was edited after it was recorded (its checksum does not match)')
    return entries


def write(path: Path, kind: str, entries: Mapping[str, Mapping[str, Any]]) -> None:
    lines = ",\n".join(
        f"  {json.dumps(name)}: {json.dumps({**entry, 'checksum': _checksum(name, entry)})}"
        for name, entry in sorted(entries.items())
    )
    write_whole(path, f'{{"format": "tilewright {kind}", "version": {VERSION}, "entries": {{\n{lines}\n}}}}\n'.encode())


def write_whole(path: Path, data: bytes) -> None:
    """Replace `path` in one step, so that a failure or an interruption leaves the old file."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent, prefix=".recording-") as folder:
            draft = Path(folder, path.name)
            with draft.open("wb") as file:
                file.write(data)
                file.flush()
                os.fsync(file.fileno())
            draft.replace(path)
    except OSError as error:
        raise UsageError(f"cannot write {path}: {error.strerror}") from None


def _checksum(name: str, entry: Mapping[str, Any]) -> str:
    # Over the values, not their spelling: another tool may sort the keys, or write 2.0 as 2.
    values = json.loads(json.dumps([name, entry]), parse_int=float)
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()[:8]


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for name, value in pairs:
        if name in found:
            raise ValueError(f'"{name}" appears twice')
        found[name] = value
    return found
