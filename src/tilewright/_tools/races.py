"""Recorded jobs. A race is every contender of one job, from one run; there is one file for each kind of device."""

import argparse
import dataclasses
import datetime
import functools
import math
import sys
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tilewright._tools import baselines, libraries, machine, output, sources, stored
from tilewright._tools.timing import OURS

Figures = dict[str, Any]
Outcomes = Mapping[str, Figures | str]  # for each contender, its figures or why it has none

_KIND, _FOLDER = "jobs", "jobs"
_ENTRY_POINTS = ("_models", "_checkpoints", "optim", "hf.py")
_DIAGNOSTICS = ("notes", "fall_back")


@dataclass(frozen=True)
class Race:
    command: str  # "training" or "generation"
    job: str  # in its canonical spelling
    steps: int
    contenders: dict[str, Figures]
    out_of_memory: list[str]  # the peers that did not fit
    device: str
    machine: str
    host: str  # the CPU, which sets the pace of small steps on a GPU too
    versions: dict[str, str]
    date: str
    source: str

    @property
    def label(self) -> str:
        return f"{self.command} {self.job}"

    @property
    def best_peer(self) -> str | None:
        peers = (name for name in self.contenders if name != OURS)
        return max(peers, key=lambda name: self.contenders[name]["tokens_per_second"], default=None)

    @property
    def stale(self) -> bool:
        return self.source != source_digest(self.device)


@functools.cache
def source_digest(device: str) -> str:
    """Changes with any file that a patched model may run on this kind of device."""
    return sources.digest(*(sources.PACKAGE / name for name in _ENTRY_POINTS), gpu=device == "cuda")


def path_for(folder: Path, device: str) -> Path:
    return baselines.path_for(folder / _FOLDER, device)


def paths_in(folder: Path) -> list[Path]:
    return baselines.paths_in(folder / _FOLDER)


def load(path: Path) -> dict[str, Race]:
    """By `Race.label`; empty if there is no file."""
    return {label: Race(**entry) for label, entry in stored.read(path, _KIND).items()}


def format_races(races: Iterable[Race]) -> str:
    def cells(race: Race, name: str) -> list[str]:
        figures = race.contenders[name]
        rate = figures["tokens_per_second"]
        return [
            race.label,
            name,
            race.date + ", stale" * race.stale,
            f"{rate:,.1f}",
            "" if name == OURS else f"{race.contenders[OURS]['tokens_per_second'] / rate:.2f}×",
            f"{figures['seconds' if race.command == 'training' else 'step_seconds'] * 1e3:,.3f}",
            output.size(figures["peak_bytes"]),
        ]

    header = ("job", "contender", "recorded", "tokens/s", "our speed", "step, ms", "peak memory")
    return output.table(header, (cells(race, name) for race in races for name in race.contenders), left=3)


def recorder(args: argparse.Namespace, command: str, device: str) -> Callable[[Any, Outcomes], None] | None:
    """What to call as each job finishes, under --record."""
    if not args.record:
        return None
    path = path_for(args.baselines, device)
    load(path)  # refuse a damaged file now, not after the first job
    source_digest(device)  # of the code that is about to run
    return functools.partial(_record, path, command, device)


def _record(path: Path, command: str, device: str, job: Any, outcomes: Outcomes) -> None:
    """Add or replace one job's race, and say what was done."""
    contenders = {name: _rounded(each) for name, each in outcomes.items() if _is_a_result(each)}
    race = Race(
        command=command,
        job=job.canonical,
        steps=job.steps,
        contenders=contenders,
        out_of_memory=[name for name, why in outcomes.items() if isinstance(why, str) and "out of memory" in why],
        device=device,
        machine=machine.summary(device),
        host=machine.cpu_name(),
        versions=libraries.versions(),
        date=datetime.date.today().isoformat(),
        source=source_digest(device),
    )
    races = load(path)
    before = races.get(race.label)
    if OURS not in contenders:
        print(f"{race.label} is not recorded: there is no result of ours", file=sys.stderr)
    elif before and not before.stale and before.contenders.keys() > contenders.keys():
        more = ", ".join(sorted(before.contenders.keys() - contenders.keys()))
        print(f"{race.label} is not recorded: the record of this same source also has {more}", file=sys.stderr)
    else:
        races[race.label] = race
        stored.write(path, _KIND, {label: dataclasses.asdict(each) for label, each in races.items()})
        print(f"recorded {race.label} in {path}", file=sys.stderr)


def _is_a_result(outcome: Figures | str) -> bool:
    return not isinstance(outcome, str) and not outcome.get("fall_back") and math.isfinite(outcome["tokens_per_second"])


def _rounded(figures: Any) -> Figures:
    def short(value: Any) -> Any:
        if not isinstance(value, float):
            return value
        return float(f"{value:.5g}") if math.isfinite(value) else None

    return {name: short(value) for name, value in figures.items() if name not in _DIAGNOSTICS}
