"""What `patch` did, and what every report on a model shares."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any, ClassVar, NoReturn

from torch import nn

from tilewright._runtime import checks


class Report:
    """Of a function that changes a model in place. It is easily taken for that model."""

    function: ClassVar[str]

    def _not_the_model(self) -> str:
        call = f"tw.{self.function}(model{'' if self.function == 'patch' else ', ...'})"
        return (
            f"this is the report that tw.{self.function} returns. It changes the model in place, so write `{call}`, "
            f"and not `model = {call}`"
        )

    def __call__(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise TypeError(self._not_the_model())

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(f"no attribute {name!r}: {self._not_the_model()}")

    def _tables(self, tables: dict[str, dict[str, str]]) -> list[str]:
        lines: list[str] = []
        for title, entries in tables.items():
            if entries:
                lines += [title, *(f"{count:5d} × {entry}" for entry, count in Counter(entries.values()).items())]
        return lines


def check_model(op: str, model: object) -> None:
    if isinstance(model, Report):
        raise TypeError(f"{op}: {model._not_the_model()}")
    if not isinstance(model, nn.Module):
        raise TypeError(f"{op}: model must be a torch.nn.Module; got {checks.describe(model)}")


@dataclass(repr=False)
class PatchReport(Report):
    """`replaced` and `left` map a module's name to what now runs there, or to why nothing changed."""

    replaced: dict[str, str] = field(default_factory=dict)
    left: dict[str, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    function = "patch"

    def _replace(self, path: str, module: nn.Module, description: str, note: str) -> None:
        self.replaced[path] = f"{type(module).__name__}: {description}"
        if note and note not in self.notes:
            self.notes.append(note)

    def _leave(self, path: str, module: nn.Module, reason: str) -> None:
        self.left[path] = f"{type(module).__name__}: {reason}"

    def __repr__(self) -> str:
        lines = [] if self.replaced else ["Nothing was replaced: the model runs as before."]
        return "\n".join(lines + self._tables({"Replaced:": self.replaced, "Left alone:": self.left}) + self.notes)
