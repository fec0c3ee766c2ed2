"""`tilewright verify`: every op, dtype and back end on this machine against float64, forward and backward."""

import argparse
import contextlib
import dataclasses
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from tilewright._runtime import cpu, targets
from tilewright._testing.comparison import Comparison, Expected
from tilewright._testing.suite import FLOATS, Case
from tilewright._tools import accuracy, catalog, evidence, machine, output, workers


@dataclass(frozen=True)
class Check:
    """One case in one dtype. `error` is that of the output or gradient which came nearest to what is `allowed`."""

    op: str
    case: str
    dtype: str
    target: str
    failures: tuple[str, ...]
    backends: tuple[str, ...] = ()
    forced: bool = False
    error: float = 0.0
    allowed: float = 0.0


def add_arguments(parser: argparse.ArgumentParser) -> None:
    catalog.add_ops_argument(parser)
    parser.add_argument("--device", choices=("cpu", "cuda"), help="default: both (cuda on AMD too)")
    parser.add_argument(
        "--targets",
        nargs="+",
        metavar="NAME",
        help="instruction sets or GPU targets; another GPU's tiles run on this one (default: all that is here)",
    )
    parser.add_argument("--quick", action="store_true", help="only the small cases, and each only once")
    workers.add_jobs_argument(parser, max(1, min(workers.cores() // 2, 4)))
    evidence.add_record_argument(parser)
    output.add_json_argument(parser)


def _is_borrowed(target: str) -> bool:
    return target not in cpu.ISAS and target != machine.gpu_architecture()


def _entered(target: str) -> contextlib.AbstractContextManager[Any]:
    if target in cpu.ISAS:
        return cpu.use_isa(target)
    return targets.use_target(targets.TARGETS[target]) if _is_borrowed(target) else contextlib.nullcontext()


def verify_case(op: str, index: int, names: Sequence[str], repeat: bool) -> list[Check]:
    """One case on targets that share a device."""
    subject = catalog.subjects()[op]
    case = subject.suite.cases[index]
    device = "cpu" if names[0] in cpu.ISAS else "cuda"
    checks: list[Check] = []
    for dtype in case.dtypes:
        expected = accuracy.expect(subject, case, dtype, device)
        for target in names:
            with _entered(target):
                checks += _check_routes(subject, case, dtype, device, target, expected, repeat)
    if device == "cuda":
        torch.cuda.empty_cache()  # other processes share the GPU
    return checks


def _check_routes(
    subject: catalog.Subject,
    case: Case,
    dtype: torch.dtype,
    device: str,
    target: str,
    expected: dict[str, Expected],
    repeat: bool,
) -> list[Check]:
    """The op's own choice of back end; then our kernels, if it chose the vendor's."""
    ours = "cpu" if device == "cpu" else "triton"

    def check(backend: str | None) -> Check:
        names = subject.name, case.name, output.dtype_name(dtype), target
        try:
            verdict = accuracy.check_case(subject, case, dtype, device, backend, repeat=repeat, expected=expected)
        except Exception as error:
            if device == "cuda":
                torch.cuda.synchronize()  # raises if the context is lost, so that the process is replaced
            return Check(*names, (output.first_line(error),), forced=bool(backend))
        backends = tuple(sorted({call.backend for call in verdict.calls}))
        worst = verdict.worst
        return Check(*names, tuple(verdict.failures), backends, bool(backend), worst.error, worst.allowed)

    default = check(None)
    if set(default.backends) <= {ours}:
        return [default]
    return [default, check(ours)]


def verify_all(subjects: Sequence[catalog.Subject], names: Sequence[str], *, quick: bool, jobs: int) -> list[Check]:
    # The instruction sets go together, to share the float64 run. GPU targets go apart, to compile side by side.
    groups = [(name,) for name in names if name not in cpu.ISAS] + [tuple(name for name in names if name in cpu.ISAS)]
    cases = {
        (subject.name, index, group, not quick): case
        for subject in subjects
        for index, case in enumerate(subject.suite.cases)
        for group in groups
        if group and (case.size == "small" or (case.size == "large" and not quick))
    }
    tasks = sorted(cases, key=lambda task: task[1])
    checks = []
    for task, result in zip(tasks, workers.run_all(verify_case, tasks, jobs), strict=True):
        if isinstance(result, workers.Crash):
            result = [Check(task[0], cases[task].name, "", target, (result.reason,)) for target in task[2]]
        checks += result
    return checks


def _grouped(checks: Iterable[Check], *fields: str) -> dict[tuple[Any, ...], list[Check]]:
    groups = defaultdict(list)
    for check in checks:
        groups[tuple(getattr(check, field) for field in fields)].append(check)
    return groups


def record(folder: Path, checks: Sequence[Check], *, emulator: str = "") -> None:
    for (target,), on_target in _grouped(checks, "target").items():
        outcomes = {
            op: evidence.Outcome(
                len(group),
                sum(bool(check.failures) for check in group),
                tuple(sorted({name for check in group if not check.forced for name in check.backends})),
            )
            for (op,), group in _grouped(on_target, "op").items()
        }
        method = "emulated" if emulator else "tiles" if _is_borrowed(target) else "hardware"
        where = emulator or (machine.cpu_name() if target in cpu.ISAS else torch.cuda.get_device_name())
        evidence.record(folder, target, method, outcomes, where)


def format_report(checks: Sequence[Check]) -> str:
    def errors(group: list[Check], dtype: str) -> str:
        found = (Comparison(check.error, check.allowed) for check in group if check.dtype == dtype)
        worst = max(found, key=lambda comparison: comparison.share, default=None)
        return f"{worst.error:.1e} / {worst.allowed:.1e}" if worst else ""

    dtypes = [output.dtype_name(dtype) for dtype in FLOATS]
    rows = [
        [
            op,
            target,
            " + ".join(backends) or "none",
            "FAILED" if any(check.failures for check in group) else "ok",
            len(group),
            *(errors(group, dtype) for dtype in dtypes),
        ]
        for (op, target, backends), group in sorted(_grouped(checks, "op", "target", "backends").items())
    ]
    failed = [check for check in checks if check.failures]
    return "\n".join(
        [
            output.table(["op", "target", "back end", "result", "checks", *dtypes], rows, left=4),
            "\nEach dtype shows the error against float64 that came nearest to its limit, and that limit.",
            *(f"FAILED {c.target} {c.op} [{c.case}, {c.dtype or 'any'}]: {'; '.join(c.failures)}" for c in failed),
            f"verify: {len(checks) - len(failed)} passed, {len(failed)} failed",
        ]
    )


def _chosen_targets(args: argparse.Namespace) -> list[str]:
    has_gpu = machine.chosen_device(args) == "cuda"
    here = [*(cpu.USABLE_ISAS if args.device != "cuda" else ()), *([machine.gpu_architecture()] if has_gpu else [])]
    usable = list(dict.fromkeys([*here, *(targets.TARGETS if has_gpu else ())]))
    if unusable := [name for name in args.targets or () if name not in usable]:
        raise output.UsageError(f"cannot run {', '.join(unusable)} here; the choices are {', '.join(usable)}")
    return list(dict.fromkeys(args.targets or here))


def run(args: argparse.Namespace) -> int:
    subjects, names = catalog.select(args.ops), _chosen_targets(args)
    checks = verify_all(subjects, names, quick=args.quick, jobs=args.jobs)
    passed = bool(checks) and not any(check.failures for check in checks)
    if args.json:
        listed = [dataclasses.asdict(check) for check in checks]
        print(output.as_json({"passed": passed, "machine": machine.describe(), "checks": listed}))
    else:
        print(format_report(checks))
    if args.record:
        record(args.record, checks)
    return 0 if passed else 1
