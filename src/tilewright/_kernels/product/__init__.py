"""The one matrix product, for ops and projections to build on. Nothing here is checked or differentiable."""

from typing import Any

import torch
from torch import Tensor

from tilewright._kernels import formats
from tilewright._kernels.formats.operand import Operand
from tilewright._kernels.product import vendor
from tilewright._kernels.product.operands import ACCUMULATE, STORE, Epilogue, Term, one_dense_axis
from tilewright._kernels.product.plans import Plan
from tilewright._runtime import scope
from tilewright._runtime.registry import HAS_TRITON, kernels_in
from tilewright._runtime.torch_internals import FakeTensor

__all__ = ["ACCUMULATE", "STORE", "Epilogue", "Operand", "Plan", "Term", "plan", "product"]


def product(op: str, a: Tensor | Operand, b: Tensor | Operand, out: Tensor, epilogue: Epilogue = STORE) -> None:
    """`out = epilogue(a @ b)` on the fastest exact kernel, whatever autocast says.

    a: (M, K) and b: (K, N), of one dtype and any strides. An `Operand` is rounded to the other's dtype, or else to
    `out`'s. out: (M, N) with dense rows, of that dtype or float32. On a CPU with AMX, `a @ b` is rounded to bfloat16
    even for a float32 `out`. `explain` lists a vendor's product as a part of `op`.
    """
    if type(out) is FakeTensor:
        return
    if epilogue.terms or epilogue.residual is not None:
        return _sum(op, a, b, out, epilogue)
    if out.is_meta:
        return
    left, right, backend, reason = _choose(a, b, out, decode=True)
    if reason:
        scope.record_vendor(op, "products", reason)
        vendor.multiply(left, right, out, epilogue)
    else:
        kernels_in(__name__, backend).multiply(left, right, out, epilogue)


def plan(a: Tensor | Operand, b: Tensor | Operand, out: Tensor, epilogue: Epilogue = STORE) -> Plan:
    """What `product` would run: the kernel, its tiles and the reason."""
    if together := _plan_sum(a, b, out, epilogue):
        return together
    left, right, backend, reason = _choose(a, b, out, decode=False)
    chosen = Plan("vendor", reason) if reason else kernels_in(__name__, backend).plan(left, right, out, epilogue)
    if type(a) is Operand or (type(b) is Operand and right is not b):
        return chosen._replace(reason=f"{chosen.reason}; an operand is expanded first")
    return chosen


def _plan_sum(a: Any, b: Any, out: Tensor, epilogue: Epilogue) -> Plan | None:
    """None unless one kernel should add up all the terms."""
    if not epilogue.terms or epilogue.accumulate or epilogue.bias is not None or Operand in (type(a), type(b)):
        return None
    if not (HAS_TRITON and (out.is_cuda or scope.forced_kernels() == "triton")):
        return None
    return kernels_in(__name__, "triton").plan_sum((Term(a, b), *epilogue.terms), out, epilogue)


def _sum(op: str, a: Any, b: Any, out: Tensor, epilogue: Epilogue) -> None:
    bias, accumulate, residual, terms = epilogue
    if _plan_sum(a, b, out, epilogue):
        kernels_in(__name__, "triton").add_up((Term(a, b), *terms), residual, out)
        return
    # Each product starts its sums from what the one before it left. The small ones go first, or they would round away.
    # But the vendor adds a bias in its own way, and terms that are zero must not change a bit.
    for left, right in (*reversed(terms), (a, b)) if bias is None else ((a, b), *terms):
        product(op, left, right, out, Epilogue(bias, accumulate))
        bias, accumulate = None, True
    if residual is not None:
        out.add_(residual)


def _choose(a: Any, b: Any, out: Tensor, *, decode: bool) -> tuple[Tensor, Any, str, str]:
    """The operands as the kernel takes them, our back end, and why the vendor's library should serve, if it should."""
    forced = scope.forced_kernels()
    backend = "triton" if out.is_cuda or forced == "triton" else "cpu"
    if type(a) is Operand:
        a = _expanded(a, out.dtype if type(b) is Operand else b.dtype, backend, decode)
    if type(b) is Operand:
        if kernels_in(__name__, backend).DECODES:
            return one_dense_axis(a), b, backend, ""
        b = _expanded(b, a.dtype, backend, decode)
    if not forced and (reason := vendor.serves(a, out)):
        return a, b, backend, reason
    return one_dense_axis(a), one_dense_axis(b), backend, ""


def _expanded(x: Operand, dtype: torch.dtype, backend: str, decode: bool) -> Tensor:
    values = x.room(dtype)
    if decode:
        kernels_in(formats.__name__, backend).dequantize(x, values.T if x.transposed else values)
    return values
