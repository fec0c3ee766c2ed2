"""Runs one case on one back end and compares it with float64, forward and backward."""

import functools
import math
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from tilewright._runtime.cases import Case, Inputs
from tilewright._runtime.registry import Op
from tilewright._runtime.scope import Call, explain, use_backend
from tilewright._tools.catalog import Subject

# The floor under "twice PyTorch's own error", in units of the last place of a tensor's largest value.
_FLOOR_ULPS = {torch.float32: 8.0, torch.float16: 1.5, torch.bfloat16: 1.5}


@dataclass(frozen=True)
class Comparison:
    """The largest error of one output or gradient."""

    name: str
    error: float
    allowed: float

    @property
    def passed(self) -> bool:
        return self.error <= self.allowed


@dataclass(frozen=True)
class Verdict:
    comparisons: list[Comparison]
    faults: list[str]  # what is wrong besides an error that is too large
    calls: list[Call]

    @property
    def failures(self) -> list[str]:
        inexact = [c for c in self.comparisons if not c.passed]
        return self.faults + [f"{c.name}: error {c.error:.3g}, allowed {c.allowed:.3g}" for c in inexact]


class Expected(NamedTuple):
    """Outputs and gradients by name: the reference's in the case's dtype and in float64, and eager PyTorch's."""

    like: dict[str, Tensor]
    exact: dict[str, Tensor]
    eager: dict[str, Tensor]


def run_case(
    function: Callable[..., Any], case: Case, inputs: Inputs, *, grad_dtypes: list[torch.dtype] | None = None
) -> tuple[dict[str, Tensor], list[str]]:
    """The outputs and gradients by name, and the names of the tensors that were modified and should not have been.

    Incoming gradients are rounded to `grad_dtypes`, so that a float64 run sees the same values as a 16-bit one.
    """
    args, kwargs = case.arguments(inputs)
    kept = {f"input {i}": (tensor, tensor.detach().clone()) for i, tensor in enumerate(inputs.tensors)}
    returned = case.adapter(function, *args, **kwargs) if case.adapter else function(*args, **kwargs)
    outputs = [leaf for leaf in tree_leaves(returned) if isinstance(leaf, Tensor)]
    results = {f"output {i}": output.detach() for i, output in enumerate(outputs)}

    roots, grads = [], []
    for i, output in enumerate(outputs):
        noise = (
            torch.view_as_complex(inputs.noise(*output.shape, 2))
            if output.is_complex()
            else inputs.noise(*output.shape)
        )
        if output.requires_grad:
            roots.append(output)
            grads.append(noise.to(grad_dtypes[i] if grad_dtypes else output.dtype).to(output.dtype))
            kept[f"incoming gradient {i}"] = (grads[-1], grads[-1].clone())
    leaves = {f"gradient {i}": tensor for i, tensor in enumerate(inputs.tensors) if tensor.requires_grad}
    if roots and leaves:
        found = torch.autograd.grad(roots, list(leaves.values()), grads, materialize_grads=True)
        results.update(zip(leaves, found, strict=True))
    if inputs.device == "meta":
        return results, []
    return results, [name for name, (tensor, before) in kept.items() if not same_bits(tensor.detach(), before)]


def same_bits(a: Tensor, b: Tensor) -> bool:
    def as_bytes(tensor: Tensor) -> Tensor:
        return tensor.resolve_conj().flatten().clone(memory_format=torch.contiguous_format).view(torch.uint8)

    return a.shape == b.shape and a.dtype == b.dtype and torch.equal(as_bytes(a), as_bytes(b))


def expect(op: Op | Subject, case: Case, dtype: torch.dtype, device: str, seed: int = 0) -> Expected:
    make = functools.partial(Inputs, dtype, device, seed=seed)
    with use_backend("reference"):
        like = run_case(op.reference, case, make())[0]
        dtypes = [tensor.dtype for name, tensor in like.items() if name.startswith("output")]
        exact = run_case(op.reference, case, make(widen=True), grad_dtypes=dtypes)[0]
        if op.suite.eager in (None, op.reference):
            return Expected(like, exact, like)
        return Expected(like, exact, run_case(op.suite.eager, case, make(), grad_dtypes=dtypes)[0])


def check_case(
    op: Op | Subject,
    case: Case,
    dtype: torch.dtype,
    device: str,
    backend: str | None,
    *,
    seed: int = 0,
    repeat: bool = False,
    expected: Expected | None = None,
) -> Verdict:
    """Check `op` on `backend`, or on its own choice for None. With `repeat`, a second run must have the same bits."""
    make = functools.partial(Inputs, dtype, device, seed=seed)

    def forced() -> AbstractContextManager[None]:
        return use_backend(backend) if backend else nullcontext()

    with forced():
        seen = explain(run_case, op.function, case, make())
    ours, modified = seen.result
    faults = [f"{name} was modified" for name in modified]
    if backend and seen.backend != backend:
        faults.append(f"ran on {seen.backend}, not on {backend}")
    if repeat:
        with forced():
            again = run_case(op.function, case, make())[0]
        faults += [f"{name} changed between two runs" for name in ours if not same_bits(ours[name], again[name])]

    like, exact, eager = expected or expect(op, case, dtype, device, seed)
    if ours.keys() != like.keys():
        return Verdict([], [*faults, f"gave {sorted(ours)}, expected {sorted(like)}"], seen.calls)

    comparisons = []
    for name, result in ours.items():
        if (result.shape, result.dtype) != (like[name].shape, like[name].dtype):
            faults.append(
                f"{name} is {result.dtype} {tuple(result.shape)}, not {like[name].dtype} {tuple(like[name].shape)}"
            )
        elif result.numel():
            coarsest = dtype if op.suite.rounds_intermediates else None
            comparisons.append(_compare(name, result, exact[name], eager.get(name, like[name]), coarsest))
    return Verdict(comparisons, faults, seen.calls)


def _compare(name: str, result: Tensor, exact: Tensor, eager: Tensor, rounded_to: torch.dtype | None) -> Comparison:
    if result.is_complex():
        result, exact, eager = (torch.view_as_real(tensor.resolve_conj()) for tensor in (result, exact, eager))
    if result.dtype not in _FLOOR_ULPS:  # indices and packed bits
        return Comparison(name, 0.0 if same_bits(result, exact.to(result.dtype)) else math.inf, 0.0)

    expected = exact.to(result.dtype)
    finite = expected.isfinite()
    agrees = (result == expected) | (result.isnan() & expected.isnan())
    errors = torch.where(finite, (result.double() - exact).abs(), torch.where(agrees, 0.0, math.inf))
    eager_error = torch.where(finite & eager.isfinite(), (eager.double() - exact).abs(), 0.0).max().item()

    largest = torch.where(finite, exact.abs(), 0.0).max().item()
    floors = (
        _FLOOR_ULPS[dtype] * torch.finfo(dtype).eps * max(largest, torch.finfo(dtype).tiny)
        for dtype in (result.dtype, rounded_to or result.dtype)
    )
    return Comparison(name, errors.nan_to_num(math.inf, math.inf).max().item(), max(2 * eager_error, *floors))
