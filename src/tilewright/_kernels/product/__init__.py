"""The one matrix product, for ops and projections to build on. Nothing here is checked or differentiable."""

from typing import Any

import torch
from torch import Tensor

from tilewright._kernels import formats
from tilewright._kernels.float8.tiles import Tiles
from tilewright._kernels.formats.operand import Operand, check_permutation, permuted, unpermuted
from tilewright._kernels.product import vendor
from tilewright._kernels.product.operands import ACCUMULATE, STORE, Epilogue, Term, one_dense_axis
from tilewright._kernels.product.plans import Plan
from tilewright._runtime import checks, scope
from tilewright._runtime.registry import HAS_TRITON, kernels_in
from tilewright._runtime.torch_internals import FakeTensor

__all__ = ["ACCUMULATE", "STORE", "Epilogue", "Operand", "Plan", "Term", "expanded", "plan", "product"]

_EXPANDED = "; an operand is expanded first"


def product(op: str, a: Tensor | Operand | Tiles, b: Any, out: Tensor, epilogue: Epilogue = STORE) -> None:
    """`out = epilogue(a @ b)` on the fastest exact kernel, whatever autocast says.

    a: (M, K) and b: (K, N), of one dtype and any strides. An `Operand` is rounded to the other's dtype, or else to
    `out`'s. out: (M, N) with dense rows, of that dtype or float32. On a CPU with AMX, `a @ b` is rounded to bfloat16
    even for a float32 `out`. `explain` lists a vendor's product as a part of `op`. If `a` is `Tiles`, so is `b`.
    """
    if type(out) is FakeTensor:
        return
    if type(a) is Tiles:
        return _float8(op, Term(a, b), out, epilogue)
    if type(a) is Operand or type(b) is Operand:
        return _packed(op, a, b, out, epilogue)
    if epilogue.terms or epilogue.residual is not None:
        return _sum(op, a, b, out, epilogue)
    if out.is_meta:
        return
    left, right, reason = _choose(a, b, out)
    if reason:
        scope.record_vendor(op, "products", reason)
        vendor.multiply(left, right, out, epilogue)
    else:
        kernels_in(__name__, scope.backend_for(out)).multiply(left, right, out, epilogue)


def plan(a: Tensor | Operand | Tiles, b: Any, out: Tensor, epilogue: Epilogue = STORE) -> Plan:
    """What `product` would run: the kernel, its tiles and the reason."""
    kernels = kernels_in(__name__, scope.backend_for(out))
    if isinstance(a, Tiles):
        from tilewright._kernels.product import gpu_float8

        return gpu_float8.plan(gpu_float8.problems(Term(a, b), out, epilogue)[0])
    if isinstance(a, Operand):
        return _after_expanding(plan(a.room(out.dtype if isinstance(b, Operand) else b.dtype), b, out, epilogue))
    if isinstance(b, Operand):
        if kernels.decodes(a, b, epilogue):
            return kernels.plan(one_dense_axis(a), b, out, epilogue)
        return _after_expanding(plan(a, b.room(a.dtype), out, epilogue))
    if together := _plan_sum(a, b, out, epilogue):
        return together
    left, right, reason = _choose(a, b, out)
    return Plan("vendor", reason) if reason else kernels.plan(left, right, out, epilogue)


def _after_expanding(chosen: Plan) -> Plan:
    return chosen._replace(reason=f"{chosen.reason.removesuffix(_EXPANDED)}{_EXPANDED}")


def _float8(op: str, first: Term, out: Tensor, epilogue: Epilogue) -> None:
    from tilewright._kernels.product import gpu_float8

    problem, others = gpu_float8.problems(first, out, epilogue)
    gpu_float8.multiply(problem)
    for a, b in others:
        product(op, a, b, out, ACCUMULATE)


def _packed(op: str, a: Any, b: Any, out: Tensor, epilogue: Epilogue) -> None:
    if out.is_meta and not scope.forced_kernels():
        return
    if type(a) is Operand:
        return product(op, expanded(a, out.dtype if type(b) is Operand else b.dtype), b, out, epilogue)
    if b.permutation is not None:
        if out.is_cpu or (out.is_cuda and checks.debugging()):
            check_permutation(op, b.permutation)
        if not b.transposed:
            return product(op, a, expanded(b, a.dtype), out, epilogue)
        a, b = permuted(a, b.permutation), b._replace(permutation=None)
    kernels = kernels_in(__name__, scope.backend_for(out))
    if not kernels.decodes(a, b, epilogue):
        product(op, a, expanded(b, a.dtype), out, epilogue)
    elif epilogue.terms or epilogue.residual is not None:
        _sum(op, a, b, out, epilogue)
    else:
        kernels.multiply(one_dense_axis(a), b, out, epilogue)


def _plan_sum(a: Any, b: Any, out: Tensor, epilogue: Epilogue) -> Plan | None:
    """None unless one kernel should add up all the terms."""
    if not epilogue.terms or epilogue.accumulate or epilogue.bias is not None or type(b) is Operand:
        return None
    if Operand in [type(term.b) for term in epilogue.terms]:
        return None
    if not (HAS_TRITON and scope.backend_for(out) == "triton"):
        return None
    return kernels_in(__name__, "triton").plan_sum((Term(a, b), *epilogue.terms), out, epilogue.residual)


def _sum(op: str, a: Any, b: Any, out: Tensor, epilogue: Epilogue) -> None:
    bias, accumulate, residual, terms = epilogue
    if out.is_cuda and type(b) is not Operand and Operand in [type(term.b) for term in terms]:
        # As `b` was, so that one kernel may add them all up.
        terms = tuple([Term(x, expanded(y, x.dtype)) for x, y in terms])
        epilogue = epilogue._replace(terms=terms)
    if _plan_sum(a, b, out, epilogue):
        kernels_in(__name__, "triton").add_up((Term(a, b), *terms), residual, out)
        return
    # Each product starts its sums from what the one before it left. The small ones go first, or they would round away.
    # But the vendor adds a bias in its own way, and terms that are zero must not change a bit.
    for left, right in (*reversed(terms), (a, b)) if bias is None else ((a, b), *terms):
        product(op, left, right, out, Epilogue(bias=bias, accumulate=accumulate))
        bias, accumulate = None, True
    if residual is not None:
        out.add_(residual)


def _choose(a: Any, b: Any, out: Tensor) -> tuple[Tensor, Tensor, str]:
    """The operands as the kernel takes them, and why the vendor's library should serve, if it should."""
    if not scope.forced_kernels() and (reason := vendor.serves(a, out)):
        return a, b, reason
    return one_dense_axis(a), one_dense_axis(b), ""


def expanded(x: Tensor | Operand, dtype: torch.dtype) -> Tensor:
    """For a kernel that reads only dense matrices. A tensor stays as it is."""
    if isinstance(x, Tensor):
        return x
    rows = x.data.new_empty(x.data.shape[0], x.width, dtype=dtype)
    kernels_in(formats.__name__, scope.backend_for(rows)).dequantize(x, rows)
    rows = unpermuted(rows, x.permutation)
    return rows.T if x.transposed else rows
