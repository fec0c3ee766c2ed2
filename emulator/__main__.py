"""Runs the case table on the AMD targets' own assembly, and compares it with float64: `make emulate`."""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

import triton

from emulator import coverage, ops
from tilewright._runtime.targets import TARGETS
from tilewright._tools import catalog, evidence, output, verify, workers

EMULATED = ("gfx1151", "gfx942")
Reports = dict[tuple[str, str], ops.Report]  # by op and target


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m emulator", description=__doc__)
    catalog.add_ops_argument(parser)
    parser.add_argument("--targets", nargs="+", choices=EMULATED, default=list(EMULATED), help="default: both")
    parser.add_argument("--quick", action="store_true", help="only enough cases to run every op, dtype and kernel")
    parser.add_argument("--match", default="", metavar="TEXT", help="only cases whose name holds TEXT")
    workers.add_jobs_argument(parser, min(workers.cores(), 16))
    evidence.add_record_argument(parser)
    parser.add_argument("--stale", action="store_true", help="with --record: skip ops that passed with today's source")
    return parser


def _run(tasks: Sequence[tuple[str, str]], args: argparse.Namespace) -> Reports:
    results = workers.run_all(ops.check_op, [(*task, args.quick, args.match) for task in tasks], args.jobs)
    return {
        (op, target): ops.Report([verify.Check(op, "any", "", target, (result.reason,))], set(), set())
        if isinstance(result, workers.Crash)
        else result
        for (op, target), result in zip(tasks, results, strict=True)
    }


def _up_to_date(folder: Path) -> set[tuple[str, str]]:
    subjects = catalog.subjects()
    return {
        (record.op, record.target)
        for record in evidence.load(folder)
        if record.method == "emulated" and not record.outcome.failed and record.op in subjects
        if record.source == catalog.source_digest(subjects[record.op], gpu=True)
    }


def _run_and_record(tasks: Sequence[tuple[str, str]], args: argparse.Namespace) -> Reports:
    """Records every few ops, so that an interrupted run keeps what it had finished."""
    reports: Reports = {}
    step = 1 if args.jobs == 1 else 8 * args.jobs
    for first in range(0, len(tasks), step):
        done = _run(tasks[first : first + step], args)
        for (op, target), report in done.items():
            outcome = evidence.Outcome(len(report.checks), sum(bool(check.failures) for check in report.checks))
            evidence.record(args.record, target, "emulated", {op: outcome}, "Tilewright's AMD instruction emulator")
        reports |= done
    return reports


def coverage_gaps(reports: Reports) -> list[str]:
    """What the launch code can choose on a target, and was not executed there."""
    gaps = []
    for target in sorted({target for _, target in reports}):
        here = {op: report for (op, other), report in reports.items() if other == target}
        executed = set().union(*(report.executed for report in here.values()))
        choosers = {name: op for op, report in here.items() for name in report.choosable - executed}
        gaps += [f"{name} was not executed on {target}, where {op} can choose it" for name, op in choosers.items()]
    return sorted(gaps)


def _elsewhere(names: set[str]) -> tuple[set[str], set[str]]:
    """Of these functions, those that an NVIDIA target chooses, and those that nothing does."""
    unreached = set(names)
    for target in ("sm90", *(name for name, target in TARGETS.items() if target.vendor == "nvidia" and name != "sm90")):
        for subject in catalog.subjects().values():
            family = subject.package.removeprefix("tilewright.").removeprefix("_ops.").partition(".")[0]
            if any(name.startswith((f"{family}.", "_kernels.")) for name in unreached):
                unreached = unreached.difference(*(sample.reach.functions for sample in ops.survey(subject, target)))
    return names - unreached, unreached


def run(args: argparse.Namespace) -> int:
    if triton.knobs.runtime.interpret:
        raise output.UsageError("Triton compiles nothing under TRITON_INTERPRET=1; unset it")
    if (args.record and (args.match or args.quick)) or (args.stale and not args.record):
        raise output.UsageError("--stale needs --record, which cannot go with --match or --quick")
    skipped = _up_to_date(args.record) if args.stale else set()
    every = [(subject.name, target) for subject in catalog.select(args.ops) for target in args.targets]
    tasks = [task for task in every if task not in skipped]
    reports = (_run_and_record if args.record else _run)(tasks, args)
    checks = [check for report in reports.values() for check in report.checks]
    if args.match and not checks:
        raise output.UsageError(f"no chosen case's name holds {args.match!r}")
    print(verify.format_report(checks).replace("\nverify: ", "\nemulate: "))

    gaps: list[str] = []
    if len(tasks) == len(catalog.subjects()) * len(EMULATED) and not args.match:  # ops share kernels
        shipped, gaps = coverage.shipped(), coverage_gaps(reports)
        nvidia, unreached = _elsewhere(shipped.difference(*(report.choosable for report in reports.values())))
        executed = shipped & set().union(*(report.executed for report in reports.values()))
        print(f"Of {len(shipped)} Triton functions, {len(executed)} are in kernels that were executed.")
        print(f"Only NVIDIA targets choose these {len(nvidia)}: {', '.join(sorted(nvidia))}")
        if unreached:  # such as kernels for another version of Triton
            print(f"No case or benchmark reaches these {len(unreached)} on any target: {', '.join(sorted(unreached))}")
        print("".join(f"FAILED coverage: {gap}\n" for gap in gaps), end="")
    return int(bool(gaps) or any(check.failures for check in checks))


def main(arguments: Sequence[str] | None = None) -> int:
    try:
        return run(_parser().parse_args(arguments))
    except output.UsageError as error:
        print(f"emulator: {error}", file=sys.stderr)
        return 2


if __name__ == "__main__":
    sys.exit(main())
