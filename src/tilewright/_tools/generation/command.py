"""`tilewright bench generation`: `model.generate` on randomly initialised models, each in a process of its own."""

import argparse
import contextlib
import math
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import torch

from tilewright._tools import libraries, measure, output, workers
from tilewright._tools.generation import contenders, llama_cpp
from tilewright._tools.generation.jobs import SYNTAX, Job, parse_job
from tilewright._tools.generation.meter import time_job, warm_up
from tilewright._tools.races import Figures, Outcomes
from tilewright._tools.timing import OURS
from tilewright._tools.training_step import import_transformers

CONTENDERS = (OURS, "eager", "compile", "llama.cpp")
_DEFAULT_JOBS = {"cuda": ("1b", "1b,b32"), "cpu": ("smollm2",)}
_DEFAULT_CONTENDERS = {"cuda": (OURS, "eager", "compile"), "cpu": (OURS, "eager", "llama.cpp")}
_HEADER = (
    *("job", "contender", "loop", "step, ms", "tokens/s", "our speed", "roof, ms", "of roof"),
    *("prompt, tokens/s", "our speed", "long reply, ms", "first call, s", "at a new batch or option, s"),
)


class Entry(NamedTuple):
    """A contender, and the jobs that one model of its serves."""

    name: str
    jobs: list[Job]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    about = f"takes --dtype, --steps (default: 64 on a GPU, 16 on a CPU) and --contenders ({', '.join(CONTENDERS)})"
    group = parser.add_argument_group("generation", about)
    default = "default: 1b and 1b,b32 on a GPU, smollm2 on a CPU"
    group.add_argument("--generate", nargs="+", metavar="JOB", help=f"{default}. A job is {SYNTAX}")


def read_arguments(args: argparse.Namespace, device: str) -> dict[Job, list[str]]:
    """Each job's contenders."""
    if args.shape and "training" not in args.ops:
        raise output.UsageError("a job names its own shape, so generation takes --generate in place of --shape")
    names = output.chosen(args.contenders or _DEFAULT_CONTENDERS[device], CONTENDERS, "generation's contenders")
    texts = dict.fromkeys(args.generate or _DEFAULT_JOBS[device])
    jobs = [parse_job(text, device, args.dtype, args.steps) for text in texts]
    import_transformers()
    return {job: [name for name in names if name not in args.without] for job in jobs}


def run(
    entrants: Mapping[Job, Sequence[str]],
    device: str,
    processes: int,
    finished: Callable[[Job, Outcomes], None] | None = None,
) -> dict[str, Any]:
    """A failure or a fall-back of ours goes under "failed", and a peer's failure under "skipped"."""
    rate = measure.copy_rate(device) if device == "cuda" else measure.read_rate()
    measure.free_memory()
    jobs: dict[str, Any] = {job.name: {} for job in entrants}
    result: dict[str, Any] = {"memory_rate": rate, "jobs": jobs, "skipped": {}, "failed": {}}
    entries = _entries(entrants, device, result["skipped"])
    outcomes: dict[Job, dict[str, Figures | str]] = {job: {} for job in entrants}
    with tempfile.TemporaryDirectory() as folder:
        for batch in _batches(entries, device, processes):
            for name, job, figures in _race(batch, device, Path(folder)):
                if isinstance(figures, str):
                    result["failed" if name == OURS else "skipped"][f"{name} on {job.name}"] = figures
                else:
                    if figures.get("fall_back"):
                        result["failed"][f"{name} on {job.name}"] = figures["fall_back"]
                    jobs[job.name][name] = figures = figures | {"roof_seconds": figures["bytes"] / rate}
                    print(*filter(None, _cells(job.name, name, figures, None)), sep=" | ", file=sys.stderr)
                outcomes[job][name] = figures
                if finished and len(outcomes[job]) == sum(job in entry.jobs for entry in entries):
                    finished(job, outcomes[job])
    return result


def _batches(entries: Sequence[Entry], device: str, processes: int) -> Iterator[list[Entry]]:
    """Those that warm up side by side: as many as fit on a GPU. A cold start is timed, so it has no company."""
    shared = device == "cuda" and processes > 1
    room = torch.cuda.mem_get_info()[0] if shared else math.inf
    batch: list[Entry] = []
    taken = 0.0
    for entry in entries:
        model = entry.jobs[0].model
        size = contenders.room_for(model) if shared else 0
        if batch and (len(batch) == processes or taken + size > room or model.cold or batch[0].jobs[0].model.cold):
            yield batch
            batch, taken = [], 0.0
        batch.append(entry)
        taken += size
    if batch:
        yield batch


def _entries(entrants: Mapping[Job, Sequence[str]], device: str, skipped: dict[str, str]) -> list[Entry]:
    entries: dict[object, Entry] = {}
    for job, names in entrants.items():
        for name in names:
            if name != "llama.cpp":
                why = contenders.why_not(name, job, device)
            elif libraries.is_installed(name):
                why = llama_cpp.why_not(job, device)
            else:
                skipped[name] = "llama-cpp-python or gguf is not installed"
                continue
            if why:
                skipped[f"{name} on {job.name}"] = why
                continue
            # At a second size torch.compile would turn to dynamic shapes, which is not its best.
            key = name, job.model, name == "compile" and (job.rows, job.prompt), job.model.cold and job
            entries.setdefault(key, Entry(name, [])).jobs.append(job)
    return list(entries.values())


def _race(entries: Sequence[Entry], device: str, folder: Path) -> Iterator[tuple[str, Job, dict[str, Any] | str]]:
    """They warm up side by side. When all have, each is timed alone."""
    with contextlib.ExitStack() as stack:
        processes = [stack.enter_context(workers.quiet_process()) for _ in entries]
        with ThreadPoolExecutor(len(entries)) as threads:
            warming = [
                threads.submit(workers.ask, process, warm_up, name, jobs, device, folder)
                for process, (name, jobs) in zip(processes, entries, strict=True)
            ]
        errors = [each.result() for each in warming]
        for process, (name, jobs), error in zip(processes, entries, errors, strict=True):
            for job in jobs:
                yield name, job, error or workers.ask(process, time_job, name, job, device)


def _cells(job: str, name: str, figures: dict[str, Any], ours: dict[str, Any] | None) -> tuple[str, ...]:
    def speed(rate: str) -> str:
        return f"{ours[rate] / figures[rate]:.2f}×" if ours and name != OURS and not ours["fall_back"] else ""

    return (
        job,
        name,
        figures["loop"],
        f"{figures['step_seconds'] * 1e3:,.3f}",
        f"{figures['tokens_per_second']:,.1f}",
        speed("tokens_per_second"),
        f"{figures['roof_seconds'] * 1e3:,.3f}",
        f"{figures['roof_seconds'] / figures['step_seconds']:.0%}",
        f"{figures['prompt_tokens_per_second']:,.0f}",
        speed("prompt_tokens_per_second"),
        f"{figures['reply_seconds'] * 1e3:,.1f}",
        *(f"{figures[key]:.2f}" if key in figures else "" for key in ("first_seconds", "next_first_seconds")),
    )


def format_result(result: dict[str, Any]) -> str:
    rows = [
        _cells(job, name, figures, contenders.get(OURS))
        for job, contenders in result["jobs"].items()
        for name, figures in contenders.items()
    ]
    skipped = (f"{name} skipped: {why}" for name, why in result["skipped"].items())
    roof = f"The roof is at {result['memory_rate'] / 1e9:,.1f} GB/s."
    return "\n".join([output.table(_HEADER, rows, left=3), roof, *skipped])
