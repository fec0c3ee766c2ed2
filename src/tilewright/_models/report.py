"""What `patch` did."""

from collections import Counter
from dataclasses import dataclass, field

from torch import nn


@dataclass
class PatchReport:
    """`replaced` and `left` map a module's name to what now runs there, or to why nothing changed."""

    replaced: dict[str, str] = field(default_factory=dict)
    left: dict[str, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)

    def _replace(self, path: str, module: nn.Module, description: str, note: str) -> None:
        self.replaced[path] = f"{type(module).__name__}: {description}"
        if note and note not in self.notes:
            self.notes.append(note)

    def _leave(self, path: str, module: nn.Module, reason: str) -> None:
        self.left[path] = f"{type(module).__name__}: {reason}"

    def __str__(self) -> str:
        lines = [] if self.replaced else ["Nothing was replaced: the model runs as before."]
        for title, entries in (("Replaced:", self.replaced), ("Left alone:", self.left)):
            if entries:
                lines += [title, *(f"{count:5d} × {entry}" for entry, count in Counter(entries.values()).items())]
        return "\n".join(lines + self.notes)
