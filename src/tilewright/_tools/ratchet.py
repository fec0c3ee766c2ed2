"""Times rows again and fails those that have become slower.

No time is compared across runs. A row's time is divided by two yardsticks of its own run, the roof and eager
PyTorch, and it has regressed only if it has fallen behind both, on every one of several tries.
"""

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from tilewright._runtime.registry import Op
from tilewright._testing.suite import Benchmark
from tilewright._tools import measure, output
from tilewright._tools.timing import OURS, Row, peers_of, time_row

TRIES = 5
_DEVICE_MARGIN, _HOST_MARGIN = 0.1, 0.3


@dataclass(frozen=True)
class Finding:
    label: str
    against: str  # "baseline" or "eager"
    slowdown: float | None = None  # 1 is as fast as before, or as eager
    failure: str = ""
    tries: int = 0


def slowdown(row: Row, before: Row | None) -> float | None:
    """Against `before`, by the yardstick that shows the row best; against eager if there is no `before`."""
    if before is None:
        return row.seconds[OURS] / row.seconds["eager"] if "eager" in row.seconds else None
    yardsticks = [(row.roof, before.roof), (row.seconds.get("eager"), before.seconds.get("eager"))]
    return min(
        ((row.seconds[OURS] / now) / (before.seconds[OURS] / then) for now, then in yardsticks if now and then),
        default=None,
    )


def check(
    labels: Sequence[str],
    registered: Mapping[str, tuple[Op, Benchmark]],
    baseline: Mapping[str, Row],
    *,
    margin: float | None = None,
    or_eager: bool = False,
    noisy: bool = False,
) -> list[Finding]:
    """A finding for each label. With `or_eager`, a row that is not in the baseline need only keep up with eager.

    With `noisy`, the last tries leave page faults out. On a shared virtual machine their cost can change several
    times over from one minute to the next, and neither yardstick moves with it.
    """
    findings, pending = {}, []
    for label in labels:
        if label not in registered:
            findings[label] = Finding(label, "baseline", failure="not timed: no such benchmark is registered any more")
        elif label not in baseline and not or_eager:
            findings[label] = Finding(label, "baseline", failure="not in the baseline; add it with --record")
        else:
            pending.append(label)
    for attempt in range(1, TRIES + 1):
        for label in output.progress(pending, len(pending)):
            findings[label] = _try(label, *registered[label], baseline.get(label), margin, attempt)
        pending = [label for label in pending if findings[label].failure]
        if not pending or attempt == TRIES:
            break
        time.sleep(2**attempt)  # a neighbour's burst of work should be over by then
        measure.forget_rates()
        if noisy and attempt == TRIES - 3:
            measure.keep_freed_memory()
    return [findings[label] for label in labels]


def _try(label: str, op: Op, benchmark: Benchmark, before: Row | None, margin: float | None, attempt: int) -> Finding:
    against = "baseline" if before else "eager"
    try:
        row = time_row(op, benchmark, without=set(peers_of(op, benchmark)) - {"eager"})
    except Exception as error:
        return Finding(label, against, None, f"not timed: {output.first_line(error)}", attempt)
    ratio = slowdown(row, before)
    if margin is None:
        margin = _HOST_MARGIN if benchmark.device == "cpu" or benchmark.host else _DEVICE_MARGIN
    if ratio is None:
        failure = f"not timed against anything; eager gave {row.skipped.get('eager', 'no time in the baseline')}"
    elif row.backend == "reference":
        failure = "fell back to the reference"
    else:
        failure = f"{ratio - 1:.0%} slower than {against}, and the margin is {margin:.0%}" if ratio > 1 + margin else ""
    return Finding(label, against, ratio, failure, attempt)


def format_findings(findings: Sequence[Finding]) -> str:
    rows = (
        [f.label, "FAILED" if f.failure else "ok", f.against, f"{1 / f.slowdown:.2f}×" if f.slowdown else "", f.tries]
        for f in findings
    )
    failures = [f"FAILED {finding.label}: {finding.failure}" for finding in findings if finding.failure]
    closing = f"ratchet: {len(findings) - len(failures)} passed, {len(failures)} failed"
    return "\n".join(
        [output.table(["row", "result", "against", "speed", "tries"], rows, left=3), "", *failures, closing]
    )
