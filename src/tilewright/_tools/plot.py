"""Draws benchmark rows: each contender's speed over eager PyTorch's, a panel for each machine."""

import importlib.util
import io
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from tilewright._tools import stored
from tilewright._tools.output import UsageError
from tilewright._tools.timing import OURS, Row

_FORMATS = (".svg", ".png", ".pdf")
_STYLES: dict[str, dict[str, Any]] = {
    "Tilewright": {"marker": "o", "color": "#0b62d6", "s": 48, "zorder": 4},
    "Tilewright, through the vendor's library": {"marker": "o", "color": "white", "edgecolors": "#0b62d6", "s": 48},
    "torch.compile": {"marker": "s", "color": "#e8890c", "s": 26},
    "fastest other library": {"marker": "^", "color": "#2a9d5c", "s": 34},
    "roof": {"marker": "|", "color": "#444444", "s": 130},
}


def check_destination(path: Path) -> None:
    """Before any time is spent on measuring."""
    if path.suffix.lower() not in _FORMATS:
        raise UsageError(f"--plot: the file's name must end in one of {', '.join(_FORMATS)}; got {path}")
    if not importlib.util.find_spec("matplotlib"):
        raise UsageError("--plot needs matplotlib, which comes with Tilewright's `bench` extra")


def speedups(row: Row) -> dict[str, float]:
    others = [seconds for name, seconds in row.seconds.items() if name not in (OURS, "eager", "compile")]
    times = {
        "Tilewright, through the vendor's library" if row.backend == "vendor" else "Tilewright": row.seconds[OURS],
        "torch.compile": row.seconds.get("compile"),
        "fastest other library": min(others, default=None),
        "roof": row.roof,
    }
    return {name: row.seconds["eager"] / seconds for name, seconds in times.items() if seconds}


def draw(panels: Mapping[str, Sequence[Row]], path: Path) -> None:
    import matplotlib
    from matplotlib.figure import Figure

    panels = {title: [row for row in rows if "eager" in row.seconds] for title, rows in panels.items()}
    panels = {title: rows for title, rows in panels.items() if rows}
    if not panels:
        raise UsageError("--plot draws speeds over eager's, and no row has a time for eager")
    heights = [len(rows) + 1 for rows in panels.values()]
    figure = Figure(figsize=(10, 0.21 * sum(heights) + 0.7 * len(panels) + 0.6), layout="constrained")
    axes = figure.subplots(len(panels), squeeze=False, height_ratios=heights)[:, 0]
    legend: dict[str, Any] = {}
    for axis, (title, rows) in zip(axes, panels.items(), strict=True):
        legend |= _draw_panel(axis, title, rows)
    axes[-1].set_xlabel("speed over eager PyTorch (further right is faster)")
    names = [name for name in _STYLES if name in legend]
    figure.legend([legend[name] for name in names], names, loc="outside upper center", ncols=5, frameon=False)

    picture = io.BytesIO()
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "tilewright"}):
        figure.savefig(picture, format=path.suffix[1:].lower(), dpi=130)
    stored.write_whole(path, picture.getvalue())


def _draw_panel(axis: Any, title: str, rows: Sequence[Row]) -> dict[str, Any]:
    legend = {}
    for y, row in enumerate(rows):
        speeds = speedups(row)
        for name, speed in speeds.items():
            legend[name] = axis.scatter(speed, y, **{"zorder": 3} | _STYLES[name])
        ours = next(iter(speeds.values()))
        axis.plot([1, ours], [y, y], color="#0b62d6", alpha=0.25, linewidth=3)
        axis.text(1.01, y, f"{ours:.2f}×", transform=axis.get_yaxis_transform(), va="center", fontsize=9)
    axis.axvline(1, color="#888888", linewidth=1)
    axis.set_xscale("log", base=2)
    axis.xaxis.set_major_formatter(lambda value, position: f"{value:g}×")
    axis.set_yticks(range(len(rows)), [row.label for row in rows], fontsize=9)
    axis.set_ylim(len(rows) - 0.4, -0.6)
    axis.set_title(title, loc="right", fontsize=10, fontweight="bold")
    axis.grid(color="#eeeeee")
    axis.spines[["top", "right"]].set_visible(False)
    return legend
