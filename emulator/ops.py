"""Chooses an op's cases, and checks them against float64 with the emulator as the device."""

import contextlib
import gc
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch

from emulator import coverage, device
from tilewright._runtime.targets import TARGETS
from tilewright._testing.suite import Case
from tilewright._tools import accuracy, budget, catalog, offline, output
from tilewright._tools.verify import Check

# A "large" case up to this size is run if no small one reaches one of its kernels.
MOST_ELEMENTS = 1 << 25


class Sample(NamedTuple):
    case: Case
    dtype: torch.dtype
    reach: coverage.Reach


@dataclass(frozen=True)
class Report:
    """One op on one target."""

    checks: list[Check]
    executed: set[str]  # Triton functions
    choosable: set[str]  # those that any case or benchmark reaches, whatever its size


def survey(subject: catalog.Subject, target: str) -> list[Sample]:
    """Every case in each of its dtypes, and the GPU benchmarks."""
    return [
        Sample(case, dtype, coverage.reach(target, subject, case, dtype, grad=grad))
        for case, grad in budget.samples(subject)
        for dtype in case.dtypes
    ]


def choose(subject: catalog.Subject, samples: list[Sample], *, quick: bool) -> list[Sample]:
    """The small cases, and as few large ones as reach the other kernels. `quick` takes as few of both."""
    listed = [sample for sample in samples if sample.case in subject.suite.cases]
    small = [sample for sample in listed if sample.case.size == "small"]
    large = [sample for sample in listed if sample.case.size == "large" and sample.reach.elements <= MOST_ELEMENTS]
    chosen = [] if quick else list(small)
    if quick:  # the first case that launches anything in each dtype, since the dtype decides the instructions
        chosen += {sample.dtype: sample for sample in reversed(small) if sample.reach.functions}.values()
    for candidates in (small, sorted(large, key=lambda sample: sample.reach.elements)):
        for sample in candidates:
            if sample.reach.functions.difference(*(other.reach.functions for other in chosen)):
                chosen.append(sample)
    return chosen


@contextlib.contextmanager
def _empty_tensors_poisoned() -> Iterator[None]:
    """In this mode `torch.empty` gives NaN or the largest integer, so an element that no kernel wrote shows."""
    before = torch.are_deterministic_algorithms_enabled()
    torch.use_deterministic_algorithms(True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(before)


def check(subject: catalog.Subject, case: Case, dtype: torch.dtype, target: str, executed: set[str]) -> Check:
    """Adds the Triton functions that ran to `executed`."""

    def launch(launched: offline.Launch) -> None:
        device.run(launched)
        executed.update(coverage.functions_in(launched.kernel.src.fn, launched.arguments))

    # Keeps PyTorch's and the decoder's many objects out of each collection, and out of the search for listed tensors.
    gc.collect()
    gc.freeze()
    names = subject.name, case.name, output.dtype_name(dtype), target
    try:
        expected = accuracy.expect(subject, case, dtype, "cpu")
        with offline.compiling_for(TARGETS[target], launch), _empty_tensors_poisoned():
            verdict = accuracy.check_case(subject, case, dtype, "cpu", "triton", expected=expected)
    except Exception as error:
        return Check(*names, (output.first_line(error),), ("triton",), forced=True)
    worst = verdict.worst
    return Check(*names, tuple(verdict.failures), ("triton",), True, worst.error, worst.allowed)


def check_op(op: str, target: str, quick: bool, match: str) -> Report:
    subject = catalog.subjects()[op]
    samples = survey(subject, target)
    executed: set[str] = set()
    chosen = [sample for sample in choose(subject, samples, quick=quick) if match in sample.case.name]
    checks = [check(subject, sample.case, sample.dtype, target, executed) for sample in chosen]
    return Report(checks, executed, set().union(*(sample.reach.functions for sample in samples)))
