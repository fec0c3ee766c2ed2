"""What was really run or compiled, for each op and target. The support table is made from this alone."""

import argparse
import dataclasses
import datetime
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import tilewright
from tilewright._runtime import cpu
from tilewright._tools import catalog, machine, stored

PACKAGED = Path(tilewright.__file__).parent / "_evidence"

# Strongest first. "tiles" is a target's tile sizes, run on another GPU.
METHODS = ("hardware", "emulated", "tiles", "compiled")


@dataclass(frozen=True)
class Outcome:
    """How one op fared on one target. `backends` served its cases by default; empty if ours was always forced."""

    checks: int
    failed: int = 0
    backends: tuple[str, ...] = ()


@dataclass(frozen=True)
class Record:
    op: str
    target: str
    method: str
    outcome: Outcome
    where: str  # the hardware, emulator or compiler
    date: str
    source: str  # catalog.source_digest at the time


def add_record_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--record", type=Path, metavar="DIR", help="add the results to the evidence files in DIR")


def record(folder: Path, target: str, method: str, outcomes: Mapping[str, Outcome], where: str) -> None:
    """Store `outcomes`, keyed by the names of `catalog.subjects()`. Other ops keep their earlier results."""
    if method not in METHODS:
        raise ValueError(f"method must be one of {', '.join(METHODS)}; got {method!r}")
    subjects, path = catalog.subjects(), folder / f"{target}.{method}.json"
    entries = {name: entry for name, entry in stored.read(path, "evidence").items() if name in subjects}
    for name, outcome in outcomes.items():
        if outcome.checks:
            entries[name] = dataclasses.asdict(outcome) | {
                "target": target,
                "method": method,
                "where": f"{where}; {machine.versions(gpu=target not in cpu.ISAS)}",
                "date": datetime.date.today().isoformat(),
                "source": catalog.source_digest(subjects[name], gpu=target not in cpu.ISAS),
            }
    if entries:
        stored.write(path, "evidence", entries)


def load(folder: Path) -> list[Record]:
    records = []
    for path in sorted(folder.glob("*.json")):
        for name, entry in stored.read(path, "evidence").items():
            outcome = Outcome(entry.pop("checks"), entry.pop("failed"), tuple(entry.pop("backends")))
            records.append(Record(op=name, outcome=outcome, **entry))
    return records
