"""Recorded benchmark rows: one file for each kind of device."""

import dataclasses
import datetime
import re
from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import Path

import torch

from tilewright._runtime import cpu
from tilewright._tools import catalog, libraries, machine, sources, stored
from tilewright._tools.timing import Row

DEFAULT_FOLDER = Path("baselines")
PACKAGED = sources.PACKAGE / "_baselines"  # the build copies the folder there


@dataclass(frozen=True)
class Record:
    row: Row
    machine: str
    date: str
    source: str = ""  # catalog.source_digest at the time; older files have neither this nor the peers' versions
    versions: dict[str, str] = field(default_factory=dict)


def path_for(folder: Path, device: str) -> Path:
    """Named after everything that moves a row's ratios on this device."""
    if device == "cuda":
        kind = torch.cuda.get_device_name()
    else:
        kind = f"{machine.cpu_name()} {cpu.active_isa()} {torch.get_num_threads()} threads {machine.huge_pages()}"
    return folder / f"{'-'.join(re.findall('[a-z0-9]+', kind.lower()))}.json"


def paths_in(folder: Path) -> list[Path]:
    return sorted(folder.glob("*.json"))


def records(path: Path) -> dict[str, Record]:
    """By `Row.label`; empty if there is no file."""
    entries = stored.read(path, "baseline")
    return {label: Record(Row(**entry.pop("row")), **entry) for label, entry in entries.items()}


def load(path: Path) -> dict[str, Row]:
    return {label: each.row for label, each in records(path).items()}


def machines(path: Path) -> str:
    return "; ".join(sorted({each.machine for each in records(path).values()}))


def stale(path: Path) -> set[str]:
    """The labels of the rows whose op's source has changed, or was not noted."""
    found, subjects = records(path), catalog.subjects()
    kinds = {(each.row.op, each.row.device) for each in found.values() if each.source and each.row.op in subjects}
    now = {kind: _source(*kind) for kind in kinds}
    return {label for label, each in found.items() if each.source != now.get((each.row.op, each.row.device))}


def _source(op: str, device: str) -> str:
    return catalog.source_digest(catalog.subjects()[op], gpu=device == "cuda")


def record(path: Path, row: Row, registered: Collection[str]) -> None:
    """Add or replace one row, and drop those that are no longer `registered`."""
    entries = {label: entry for label, entry in stored.read(path, "baseline").items() if label in registered}
    seconds = {name: float(f"{value:.4g}") for name, value in row.seconds.items()}
    row = dataclasses.replace(row, roof=row.roof and float(f"{row.roof:.4g}"), seconds=seconds, skipped={})
    today, versions = datetime.date.today().isoformat(), libraries.versions(row.seconds)
    new = Record(row, machine.summary(row.device), today, _source(row.op, row.device), versions)
    entries[row.label] = dataclasses.asdict(new)
    stored.write(path, "baseline", entries)
