"""Everything that the gates check: each registered op and block, and each function that is composed of ops."""

import argparse
import difflib
import functools
import importlib
import inspect
import pkgutil
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

import tilewright
from tilewright import _ops
from tilewright._runtime.registry import OPS
from tilewright._testing.suite import Suite
from tilewright._tools import sources
from tilewright._tools.output import UsageError

_OP_MODULES = ("losses", "rl", "spectral")


@dataclass(frozen=True)
class Subject:
    """A function with its oracle and its cases. `package` is the folder of its source."""

    name: str
    function: Callable[..., Any]
    reference: Callable[..., Any]
    suite: Suite
    package: str
    kernel_package: str = ""  # none for what is composed of other ops
    has_vendor_part: bool = False

    @property
    def composed(self) -> bool:
        return not self.kernel_package


@functools.cache
def case_modules() -> list[ModuleType]:
    found = pkgutil.walk_packages(_ops.__path__, f"{_ops.__name__}.")
    return [importlib.import_module(module.name) for module in found if module.name.endswith(".cases")]


def subjects() -> dict[str, Subject]:
    """The ops, then the entries of each `COMPOSED` table. An op with no suite has no cases."""
    found = {}
    for name, op in OPS.items():
        try:
            suite = op.suite
        except (KeyError, ModuleNotFoundError):
            suite = Suite(cases=())
        found[name] = Subject(
            name, op.function, op.reference, suite, op.package, op.kernel_package, bool(op.vendor_part)
        )
    for module in case_modules():
        package = str(module.__package__)
        for name, suite in getattr(module, "COMPOSED", {}).items():
            function = pkgutil.resolve_name(f"tilewright.{name}")
            found[name] = Subject(name, function, suite.eager, suite, package)
    return found


def public_functions() -> dict[str, Callable[..., Any]]:
    """The ops as users see them, by names such as "rms_norm" and "losses.z_loss"."""
    found = {
        name: value
        for name, value in vars(tilewright).items()
        if inspect.isfunction(value) and value.__module__.startswith(_ops.__name__)
    }
    for prefix in _OP_MODULES:
        module = getattr(tilewright, prefix)
        found |= {f"{prefix}.{name}": getattr(module, name) for name in module.__all__}
    return {name: value for name, value in found.items() if inspect.isfunction(value)}


def add_ops_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("ops", nargs="*", metavar="OP", help="default: every op")


def select(names: Sequence[str]) -> list[Subject]:
    """The subjects with these registered or public names; all of them for no names."""
    known = subjects()
    if not names:
        return list(known.values())
    by_function = {subject.function: subject for subject in known.values()}
    known = {name: by_function[value] for name, value in public_functions().items() if value in by_function} | known
    known = {name.rpartition(".")[2]: subject for name, subject in known.items()} | known
    for name in names:
        if name not in known:
            close = difflib.get_close_matches(name, known)
            hint = f"did you mean {' or '.join(close)}?" if close else "`tilewright support` lists them"
            raise UsageError(f"no op is named {name}; {hint}")
    return list({known[name].name: known[name] for name in names}.values())


def folder_of(package: str) -> Path:
    return Path(str(importlib.import_module(package).__file__)).parent


def source_digest(subject: Subject, *, gpu: bool) -> str:
    return sources.digest(folder_of(subject.package), gpu=gpu)
