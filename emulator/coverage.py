"""Which Triton functions each case reaches, found by running the launch code on meta tensors and compiling nothing."""

import ast
import functools
import importlib
import pkgutil
from collections.abc import Iterable, Iterator
from types import ModuleType
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch.utils._pytree import tree_leaves
from triton import JITFunction

import tilewright
from tilewright._kernels.gpu import launch
from tilewright._runtime import targets
from tilewright._runtime.scope import use_backend
from tilewright._testing.suite import Case, Inputs
from tilewright._tools import accuracy
from tilewright._tools.catalog import Subject


class Reach(NamedTuple):
    functions: frozenset[str]
    elements: int  # of the tensors that are passed to kernels: a rough measure of the work


def name_of(function: JITFunction) -> str:
    return f"{function.__module__}.{function.__name__}".removeprefix("tilewright.").removeprefix("_ops.")


def shipped() -> set[str]:
    """Every `@triton.jit` function, and Gluon's, in the package."""
    found = pkgutil.walk_packages(tilewright.__path__, "tilewright.")
    modules = [
        importlib.import_module(module.name) for module in found if ".gpu" in module.name or ".hopper" in module.name
    ]
    return {name_of(value) for module in modules for value in vars(module).values() if _is_ours(value)}


def _is_ours(value: object) -> bool:
    return isinstance(value, JITFunction) and value.__module__.startswith("tilewright.")


def _named(node: ast.AST, scope: dict[str, Any]) -> Any:
    if isinstance(node, ast.Attribute):
        owner = _named(node.value, scope)
        return getattr(owner, node.attr, None) if isinstance(owner, ModuleType) else None
    return scope.get(node.id) if isinstance(node, ast.Name) else None


@functools.cache
def _with_callees(function: JITFunction) -> frozenset[str]:
    named = (_named(node, function.__globals__) for node in ast.walk(function.parse()))
    callees = {value for value in named if _is_ours(value) and value is not function}
    return frozenset({name_of(function)}).union(*map(_with_callees, callees))


def _functions_among(values: Iterable[Any]) -> Iterator[JITFunction]:
    return filter(_is_ours, (getattr(leaf, "value", leaf) for leaf in tree_leaves(list(values))))


def functions_in(kernel: JITFunction, arguments: Iterable[Any]) -> frozenset[str]:
    """The kernel, the functions that are passed to it, and all that their sources name."""
    return frozenset().union(*map(_with_callees, _functions_among([kernel, *arguments])))


def reach(target: str, subject: Subject, case: Case, dtype: torch.dtype, *, grad: bool = True) -> Reach:
    functions: set[str] = set()
    elements = 0

    def note(kernel: JITFunction, *arguments: Any, **options: Any) -> None:
        nonlocal elements
        functions.update(functions_in(kernel, (*arguments, *options.values())))
        elements += sum(value.numel() for value in arguments if isinstance(value, torch.Tensor))

    with (
        mock.patch.object(JITFunction, "run", note),
        mock.patch.object(launch, "without_spills", lambda kernel, arguments, constants: constants),
        targets.use_target(targets.TARGETS[target]),
        use_backend("triton"),
        torch.set_grad_enabled(grad),
    ):
        accuracy.run_case(subject.function, case, Inputs(dtype, "meta", grad=grad))
    return Reach(frozenset(functions), elements)
