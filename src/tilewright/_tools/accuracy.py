"""Runs one case on one back end and compares it with float64, forward and backward."""

import functools
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from tilewright._runtime.registry import Op
from tilewright._runtime.scope import Call, explain, use_backend
from tilewright._runtime.torch_internals import pytree
from tilewright._testing.comparison import Comparison, Expected, same_bits
from tilewright._testing.suite import Arguments, Case, Inputs
from tilewright._tools.catalog import Subject


@dataclass(frozen=True)
class Verdict:
    comparisons: dict[str, Comparison]
    faults: list[str]  # what is wrong besides an error that is too large
    calls: list[Call]

    @property
    def failures(self) -> list[str]:
        inexact = {name: c for name, c in self.comparisons.items() if not c.passed}
        return self.faults + [f"{name}: error {c.error:.3g}, allowed {c.allowed:.3g}" for name, c in inexact.items()]

    @property
    def worst(self) -> Comparison:
        return max(self.comparisons.values(), key=lambda c: c.share, default=Comparison(0.0, 0.0))


def run_case(
    function: Callable[..., Any], case: Case, inputs: Inputs, *, grad_dtypes: list[torch.dtype] | None = None
) -> tuple[dict[str, Tensor], list[str]]:
    """The outputs and gradients by name, and the names of the tensors that were modified and should not have been.

    Incoming gradients are rounded to `grad_dtypes`, so that a float64 run sees the same values as a 16-bit one.
    """
    args, kwargs = case.arguments(inputs)
    kept = {f"input {i}": (tensor, tensor.detach().clone()) for i, tensor in enumerate(inputs.tensors)}
    returned = case.adapter(function, *args, **kwargs) if case.adapter else function(*args, **kwargs)
    outputs = [leaf for leaf in pytree.tree_leaves(returned) if isinstance(leaf, Tensor)]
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


def expect(op: Op | Subject, case: Case, dtype: torch.dtype, device: str, seed: int = 0) -> dict[str, Expected]:
    make = functools.partial(Inputs, dtype, device, seed=seed)
    with use_backend("reference"):
        like = run_case(op.reference, case, make())[0]
        dtypes = [tensor.dtype for name, tensor in like.items() if name.startswith("output")]
        exact = run_case(op.reference, case, make(widen=True), grad_dtypes=dtypes)[0]
        eager = like
        if op.suite.eager not in (None, op.reference):
            eager = like | run_case(op.suite.eager, case, make(), grad_dtypes=dtypes)[0]

    def arguments() -> Arguments:
        return case.arguments(make(widen=True, grad=False))

    return {
        name: Expected(name, result.shape, result.dtype, exact[name], eager[name], dtype, arguments)
        for name, result in like.items()
    }


def check_case(
    op: Op | Subject,
    case: Case,
    dtype: torch.dtype,
    device: str,
    backend: str | None,
    *,
    seed: int = 0,
    repeat: bool = False,
    expected: dict[str, Expected] | None = None,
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

    expected = expected or expect(op, case, dtype, device, seed)
    if ours.keys() != expected.keys():
        return Verdict({}, [*faults, f"gave {sorted(ours)}, expected {sorted(expected)}"], seen.calls)

    comparisons = {}
    for name, result in ours.items():
        right = expected[name]
        if (result.shape, result.dtype) != (right.shape, right.dtype):
            faults.append(f"{name} is {result.dtype} {tuple(result.shape)}, not {right.dtype} {tuple(right.shape)}")
        elif result.numel():
            comparisons[name] = op.suite.compare(result, right)
    return Verdict(comparisons, faults, seen.calls)
