"""What `patch` did."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any, NoReturn

from torch import nn

NOT_THE_MODEL = (
    "this is the report that tw.patch returns. It changes the model in place, so write `tw.patch(model)`, and not "
    "`model = tw.patch(model)`"
)


@dataclass(repr=False)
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

    def __call__(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise TypeError(NOT_THE_MODEL)

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(f"no attribute {name!r}: {NOT_THE_MODEL}")

    def __repr__(self) -> str:
        lines = [] if self.replaced else ["Nothing was replaced: the model runs as before."]
        for title, entries in (("Replaced:", self.replaced), ("Left alone:", self.left)):
            if entries:
                lines += [title, *(f"{count:5d} × {entry}" for entry, count in Counter(entries.values()).items())]
        return "\n".join(lines + self.notes)
