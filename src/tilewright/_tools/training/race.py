"""`tilewright bench training --train`: whole jobs, with each library in a process of its own."""

import math
import sys
import tempfile
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch

from tilewright._tools import libraries, measure, output, workers
from tilewright._tools.races import Figures, Outcomes
from tilewright._tools.timing import OURS
from tilewright._tools.training.contenders import import_libraries, loads_from_disk, run_job, save_model, takes
from tilewright._tools.training.jobs import Job
from tilewright._tools.training.meter import SETTLED_AFTER

CONTENDERS = ("eager", OURS, "liger", "liger-logits", "compile", "torchao", "unsloth", "unsloth-trainer")
_HEADER = (
    *("job", "contender", "tokens/s", "our speed", "step, ms", "mean, ms", "peak memory", "first step, s"),
    *(f"compiled after step {SETTLED_AFTER}", "last loss"),
)
_MOST_LEFT_OVER = 1 << 30  # bytes of the GPU's that a process may keep while the others run


class _Processes:
    """A process for each contender, which serves one job after another."""

    def __init__(self, device: str, folder: Path) -> None:
        self.device, self.folder = device, folder
        self._open: dict[str, Executor] = {}

    def start(self, names: Iterable[str]) -> None:
        """All their imports end before anything is timed."""
        new = {name: workers.quiet_process() for name in names if name not in self._open}
        self._open |= new
        with ThreadPoolExecutor() as threads:
            for name, process in new.items():
                threads.submit(workers.ask, process, import_libraries, name, self.folder)

    def stop(self, names: Iterable[str]) -> None:
        with ThreadPoolExecutor() as threads:
            for name in self._open.keys() & names:
                threads.submit(self._open.pop(name).shutdown)

    def run(self, name: str, job: Job) -> Figures | str:
        try:
            if loads_from_disk(name, job):
                save_model(job, self.device, self.folder)
                measure.free_memory()
        except (OSError, RuntimeError) as error:  # such as a full disk
            return output.first_line(error)
        outcome = workers.ask(self._open[name], run_job, name, job, self.device, self.folder)
        # After a bad access, a GPU context fails every later call.
        if isinstance(outcome, str) or job.cold or workers.ask(self._open[name], _gives_memory_back) is not True:
            self.stop([name])
        return outcome


def _gives_memory_back() -> bool:
    measure.free_memory()
    return torch.cuda.memory_reserved() <= _MOST_LEFT_OVER


def run(
    entrants: Mapping[Job, Sequence[str]], device: str, finished: Callable[[Job, Outcomes], None] | None = None
) -> dict[str, Any]:
    """A failure of ours goes under "failed", and a peer's under "skipped". Neither loses the other figures."""
    result: dict[str, Any] = {"jobs": {job.name: {} for job in entrants}, "skipped": {}, "failed": {}}
    everyone = dict.fromkeys(name for names in entrants.values() for name in names)
    absent = [name for name in everyone if not libraries.is_installed(name)]
    result["skipped"] |= dict.fromkeys(absent, "not installed")
    entrants = {job: [name for name in entrants[job] if name not in absent and takes(name, job)] for job in entrants}
    with tempfile.TemporaryDirectory() as folder:
        processes = _Processes(device, Path(folder))
        try:
            processes.start(dict.fromkeys(name for job in entrants if not job.cold for name in entrants[job]))
            for number, (job, names) in enumerate(entrants.items(), 1):
                if job.cold:
                    processes.stop(names)
                processes.start(names)
                outcomes = {name: _note(result, name, job, processes.run(name, job)) for name in names}
                if finished:
                    finished(job, outcomes)
                processes.stop(set(everyone).difference(*list(entrants.values())[number:]))  # they hold memory
        finally:
            processes.stop(everyone)
    return result


def _note(result: dict[str, Any], name: str, job: Job, outcome: Figures | str) -> Figures | str:
    if name == OURS and not isinstance(outcome, str) and not math.isfinite(outcome["last_loss"]):
        outcome = f"the last loss is {outcome['last_loss']}"
    if isinstance(outcome, str):
        result["failed" if name == OURS else "skipped"][f"{name} on {job.name}"] = outcome
        return outcome
    if outcome.get("fall_back"):
        result["failed"][f"{name} on {job.name}"] = outcome["fall_back"]
    result["jobs"][job.name][name] = outcome
    print(*filter(None, _cells(job.name, name, outcome, None)), sep=" | ", file=sys.stderr)
    return outcome


def _cells(job: str, name: str, figures: dict[str, Any], ours: dict[str, Any] | None) -> tuple[str, ...]:
    rate, late = figures["tokens_per_second"], figures["compiled_late"]
    return (
        job,
        name,
        f"{rate:,.0f}",
        f"{ours['tokens_per_second'] / rate:.2f}×"
        if ours and ours is not figures and not ours.get("fall_back")
        else "",
        f"{figures['seconds'] * 1e3:,.1f}",
        f"{figures['mean_seconds'] * 1e3:,.1f}",
        output.size(figures["peak_bytes"]),
        f"{figures['first_seconds']:.1f}",
        "" if late is None else str(len(late)),
        f"{figures['last_loss']:.3f}",
    )


def on_delta_nets(contenders: dict[str, Any]) -> list[str]:
    return [
        f"{name}'s delta nets ran {each['delta_nets']}" for name, each in contenders.items() if each.get("delta_nets")
    ]


def format_result(result: dict[str, Any]) -> str:
    rows, lines = [], [f"{name} skipped: {why}" for name, why in result["skipped"].items()]
    for job, contenders in result["jobs"].items():
        ours = contenders.get(OURS)
        rows += [_cells(job, name, figures, ours) for name, figures in contenders.items()]
        lines += [f"{job}: {each}" for each in on_delta_nets(contenders)]
        if ours and ours["compiled_late"]:
            kernels = ", ".join(f"{count} × {name}" for name, count in Counter(ours["compiled_late"]).items())
            lines.append(f"{job}: we compiled {kernels}")
    return "\n".join([output.table(_HEADER, rows, left=2), *lines])
