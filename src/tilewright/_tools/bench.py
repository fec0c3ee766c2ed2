"""`tilewright bench`."""

import argparse
import dataclasses
import sys
from collections.abc import Sequence

from tilewright._runtime.cases import Benchmark
from tilewright._runtime.registry import OPS, Op
from tilewright._tools import machine, measure, output
from tilewright._tools.rows import OURS, Row, time_row


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("ops", nargs="*", metavar="OP", help="default: every op")
    machine.add_device_argument(parser)
    parser.add_argument("--match", default="", metavar="TEXT", help="only rows whose name holds TEXT")
    parser.add_argument("--without", nargs="+", default=[], metavar="PEER", help="leave out, say, compile or liger")
    output.add_json_argument(parser)


def select(names: Sequence[str], device: str, match: str = "") -> list[tuple[Op, Benchmark]]:
    if unknown := [name for name in names if name not in OPS]:
        raise output.UsageError(f"no op is named {', '.join(unknown)}; the ops are {', '.join(OPS)}")
    ops = [OPS[name] for name in names or OPS]
    return [(op, b) for op in ops for b in op.suite.benchmarks if b.device == device and match in b.name]


def format_rows(rows: Sequence[Row]) -> str:
    contenders = list(dict.fromkeys(name for row in rows for name in row.seconds))

    def cells(row: Row) -> list[str]:
        ours, peer = row.seconds[OURS], row.best_peer
        times = [row.roof, *(row.seconds.get(name) for name in contenders)]
        return [
            f"{row.op} {row.name}",
            str(row.backend),
            *("" if seconds is None else f"{seconds * 1e6:,.{1 if seconds < 1e-4 else 0}f}" for seconds in times),
            f"{row.roof / ours:.0%}" if row.roof else "",
            f"{row.seconds[peer] / ours:.2f}×" if peer else "",
            " / ".join(output.size(row.extra_bytes[name]) for name in (OURS, peer) if name),
        ]

    header = [
        "row (µs)",
        "back end",
        "roof",
        *contenders,
        "of roof",
        "vs best peer",
        "extra memory: ours / that peer's",
    ]
    return output.table(header, map(cells, rows), left=2)


def run(args: argparse.Namespace) -> int:
    device = machine.chosen_device(args)
    selected = select(args.ops, device, args.match)
    if not selected:
        raise output.UsageError(f"no row for the {device} device matches")
    rows = []
    for number, (op, benchmark) in enumerate(selected, 1):
        print(f"[{number}/{len(selected)}] {op.name} {benchmark.name}", file=sys.stderr)
        rows.append(time_row(op, benchmark, without=args.without))

    copy_rate = measure.copy_rate(device)
    if args.json:
        listed = [dataclasses.asdict(row) for row in rows]
        print(output.as_json({"machine": machine.describe(), "copy_rate": copy_rate, "rows": listed}))
        return 0
    print(f"{machine.summary(device)}; copy rate {copy_rate / 1e9:,.0f} GB/s\n\n{format_rows(rows)}")
    for note in dict.fromkeys(f"{name} skipped: {why}" for row in rows for name, why in row.skipped.items()):
        print(note)
    return 0
