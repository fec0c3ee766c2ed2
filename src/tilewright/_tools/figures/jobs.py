"""The manual's tables and plot of whole jobs."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from tilewright._tools import libraries, plot, published, races
from tilewright._tools.figures import cells
from tilewright._tools.races import Figures, Race
from tilewright._tools.timing import OURS

_PEERS = {
    "eager": "eager transformers",
    "compile": "torch.compile",
    "liger": "Liger",
    "liger-logits": "Liger without its fused loss",
    "torchao": "torchao, compiled",
    "unsloth": "Unsloth",
    "unsloth-trainer": "Unsloth, padding-free",
}
_UNEVEN = 0.9  # of the ratio of medians, below which the ratio of means is given too


@dataclass(frozen=True)
class Shown:
    entry: published.Published
    race: Race
    file: Path

    @property
    def ours(self) -> Figures:
        return self.race.contenders[OURS]

    @property
    def best(self) -> Figures:
        """The fastest peer's figures, if any was timed."""
        return self.race.contenders.get(self.race.best_peer or "", {})

    @property
    def best_name(self) -> str:
        name = str(self.race.best_peer)
        if name == "eager" and self.entry.command == "training":
            job = self.entry.parse()
            return "TRL" if job.trl else "PEFT" if job.lora else "eager PyTorch"
        return _PEERS.get(name, name)

    @property
    def hardware(self) -> str:
        return cells.split_machine(self.race.machine)[0].partition(", huge pages")[0]

    def lead(self, figure: str) -> float | None:
        """Our speed over the best of the peers', by a rate or by a time."""
        theirs = [each[figure] for name, each in self.race.contenders.items() if name != OURS]
        if not theirs:
            return None
        return self.ours[figure] / max(theirs) if figure.endswith("_per_second") else min(theirs) / self.ours[figure]

    def each(self, names: Sequence[str], cell: Callable[[Figures], str]) -> dict[str, str]:
        found = dict.fromkeys(self.race.out_of_memory, "out of memory")
        found |= {name: cell(figures) for name, figures in self.race.contenders.items()}
        return {"ours" if name == OURS else name: found.get(name, "") for name in names}


def _and_memory(value: float, figures: Figures) -> str:
    return cells.number(value) + (f" ({figures['peak_bytes'] / 2**30:.1f})" if figures["peak_bytes"] else "")


def _memory(job: Shown) -> str:
    return cells.share(job.ours["peak_bytes"], job.best.get("peak_bytes"))


def _training(job: Shown, names: Sequence[str]) -> dict[str, str]:
    return {
        "steps": str(job.race.steps),
        "our step, ms": cells.number(job.ours["seconds"] * 1e3),
        **job.each(names, lambda each: _and_memory(each["tokens_per_second"], each)),
        "against the best": cells.speed(job.lead("tokens_per_second")),
        "of its memory": _memory(job),
    }


def _pass(job: Shown, names: Sequence[str]) -> dict[str, str]:
    times = job.each(names, lambda each: _and_memory(each["seconds"] * 1e3, each))
    return {"steps": str(job.race.steps), **times, "speed": cells.speed(job.lead("seconds"))}


def _generation(job: Shown, names: Sequence[str]) -> dict[str, str]:
    return {
        "our step, ms": cells.number(job.ours["step_seconds"] * 1e3),
        "of roof": cells.share(job.ours["roof_seconds"], job.ours["step_seconds"]),
        **job.each(names, lambda each: cells.number(each["tokens_per_second"])),
        "against the best": cells.speed(job.lead("tokens_per_second")),
        "our prompt": cells.number(job.ours["prompt_tokens_per_second"]),
        "prompt against the best": cells.speed(job.lead("prompt_tokens_per_second")),
    }


def _first_call(job: Shown, names: Sequence[str]) -> dict[str, str]:
    times = job.each(names, lambda each: cells.number(each["first_seconds"]))
    return {"command": job.entry.command, **times, "against the best": cells.speed(job.lead("first_seconds"))}


@dataclass(frozen=True)
class Table:
    kind: str  # its group in the headline and the plot, if it is in them
    line: Callable[[Shown, Sequence[str]], dict[str, str]]
    units: str


_TRAINED, _GENERATED = "Real tokens a second (peak GiB).", "Tokens a second."
_PASSED = "Milliseconds (peak GiB)."
TABLES = {
    "fine-tune": Table("fine-tune", _training, _TRAINED),
    "train": Table("train", _training, _TRAINED),
    "qlora": Table("quantize", _training, _TRAINED),
    "packed": Table("quantize", _generation, _GENERATED),
    "generate": Table("generate", _generation, _GENERATED),
    "encoders": Table("other models", _pass, _PASSED),
    "diffusion": Table("other models", _pass, _PASSED),
    "cold": Table("", _first_call, "Seconds."),
}


class Jobs:
    def __init__(self, folder: Path) -> None:
        files = {path: races.load(path) for path in races.paths_in(folder)}
        shown = [
            Shown(entry, race, path)
            for path, recorded in files.items()
            for entry in published.JOBS
            if (race := recorded.get(entry.label)) and race.device == entry.device
        ]
        self.shown = sorted(shown, key=lambda job: (list(TABLES).index(job.entry.table), job.race.device != "cuda"))

    def tables(self, name: str) -> str:
        """One for each kind of device."""
        sections = []
        for _, group in itertools.groupby((job for job in self.shown if job.entry.table == name), lambda job: job.file):
            jobs = list(group)
            names = list(dict.fromkeys(each for job in jobs for each in (*job.entry.contenders, *job.race.contenders)))
            lines = [{"job": f"`{job.entry.job}`"} | TABLES[name].line(job, names) for job in jobs]
            runs = [cells.Run(job.entry.job, job.race.machine, job.race.date, _versions(job)) for job in jobs]
            notes = "\n".join(f"- `{job.entry.job}`: {note}." for job in jobs for note in _notes(job))
            sections += [f"{cells.caption(runs)} {TABLES[name].units}", cells.table(lines, ("job", "command")), notes]
        return "\n\n".join(filter(None, sections))

    def _raced(self) -> list[Shown]:
        """Those that met all their peers. A ratio out of its table would not show that one was missing."""
        return [job for job in self.shown if job.best and not published.absent_peers(job.entry, job.race)]

    def headline(self) -> str:
        lines = [
            {
                "job": TABLES[job.entry.table].kind,
                "model": job.entry.headline,
                "on": job.hardware,
                "the fastest peer timed": job.best_name,
                "our speed": cells.speed(job.lead("tokens_per_second")),
                "of its memory": _memory(job) if job.entry.command == "training" else "",
            }
            for job in self._raced()
            if job.entry.headline
        ]
        return cells.table(lines, list(lines[0])[:4]) if lines else ""

    def picture(self) -> plot.Picture | None:
        panels: dict[str, list[plot.Bar]] = {}
        for job in self._raced():
            if (kind := TABLES[job.entry.table].kind) and (lead := job.lead("tokens_per_second")):
                panels.setdefault(f"{kind}: {job.hardware}", []).append(plot.Bar(job.entry.job, lead, job.best_name))
        return plot.of_jobs(panels) if panels else None

    def due(self) -> Iterator[str]:
        for entry in published.JOBS:
            records = [job for job in self.shown if job.entry == entry]
            if not records:
                yield f"{entry.label} is not recorded on any {entry.device} device"
            for job in records:
                if why := published.why_due(entry, job.race):
                    yield f"{job.file}: {entry.label} is {why}"


def _versions(job: Shown) -> dict[str, str]:
    """Of the libraries that took part."""
    used = libraries.distributions(["transformers", *job.race.contenders, *published.modules(job.entry)])
    return {name: version for name, version in job.race.versions.items() if name in used}


def _notes(job: Shown) -> Iterator[str]:
    if absent := published.absent_peers(job.entry, job.race):
        yield f"not timed beside {', '.join(absent)}"
    if job.best and job.entry.command == "training" and job.entry.table != "cold":
        by_means = job.best["mean_seconds"] / job.ours["mean_seconds"]
        if by_means < _UNEVEN * job.best["seconds"] / job.ours["seconds"]:
            yield f"some steps are slow, so by the mean step our speed is {cells.speed(by_means)}"
    if how := job.best.get("delta_nets"):
        yield f"{job.race.best_peer}'s delta nets ran {how}"
