"""Dense matrix products."""

import math
from typing import Any

import torch
from torch import Tensor

from tilewright._ops.matmul import reference, vendor
from tilewright._ops.matmul.operands import cast, one_dense_axis
from tilewright._runtime import checks
from tilewright._runtime.layout import product_dtype
from tilewright._runtime.primitive import primitive
from tilewright._runtime.registry import Op
from tilewright._runtime.targets import lacks_matrix_units

__all__ = ["linear", "matmul"]

MATMUL = Op("matmul", __name__, reference.matmul, vendor=vendor.matmul, matrix_units=True)
LINEAR = Op("linear", __name__, reference.linear, vendor=vendor.linear, matrix_units=True)

# Splitting takes two more launches, and smaller products do not win them back.
_SMALLEST_SPLIT = 768**3


@MATMUL.public
def matmul(a: Tensor, b: Tensor, *, precision: str = "ieee") -> Tensor:
    """`a @ b`, with `torch.matmul`'s rules for vectors and batches. float32 is never rounded to TF32.

    a: (..., M, K) or (K,). b: (..., K, N) or (K,). `precision="split"` lets a GPU multiply float32 on its matrix
    units, as three bfloat16 parts, at float32's accuracy; it changes nothing elsewhere.
    """
    checks.floating("matmul", "a", a, None, 1)
    checks.floating("matmul", "b", b, a, 1)
    checks.one_of("matmul", "precision", precision, ("ieee", "split"))
    batch = _check_shapes(a.shape, b.shape)
    dtype = product_dtype(a)
    a, b = cast("matmul", "a", a, dtype), cast("matmul", "b", b, dtype)
    split = precision == "split" and dtype is torch.float32
    large = split and a.is_cuda and b.ndim > 1 and a.numel() * b.shape[-1] >= _SMALLEST_SPLIT
    worth_splitting = large and not lacks_matrix_units(a)
    route = MATMUL.choose(a, b, prefer_vendor="" if worth_splitting else vendor.preferred(a))
    if route.fallback:
        return route.fallback(a, b)
    split = split and route.backend == "triton"
    if b.ndim == 1:
        return forward(route, a, b.unsqueeze(1), None, False, split).squeeze(-1)
    if b.ndim == 2:
        return forward(route, a, b, None, False, split)
    rows = a.unsqueeze(0) if a.ndim == 1 else a
    out = forward(route, rows.expand(*batch, -1, -1), b.expand(*batch, -1, -1), None, False, split)
    return out.squeeze(-2) if a.ndim == 1 else out


def _check_shapes(a: torch.Size, b: torch.Size) -> list[int]:
    """The batch axes that the two shapes broadcast to."""
    if a[-1] != b[-2 if len(b) > 1 else 0]:
        raise ValueError(f"matmul: b must have as many rows as a has columns; got shapes {tuple(a)} and {tuple(b)}")
    batch = []
    for axis in range(-max(len(a), len(b)), -2):
        left, right = a[axis] if -axis <= len(a) else 1, b[axis] if -axis <= len(b) else 1
        if left != right and left != 1 and right != 1:
            raise ValueError(f"matmul: the batch axes of a and b must broadcast; got shapes {tuple(a)} and {tuple(b)}")
        batch.append(right if left == 1 else left)
    return batch


@LINEAR.public
def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`x @ weight.T + bias`, in `x`'s dtype or autocast's. float32 is never rounded to TF32.

    x: (..., K). weight: (N, K). bias: (N,). The parameters may be float32 beside a 16-bit `x`.
    """
    checks.floating("linear", "x", x, None, 1)
    checks.floating("linear", "weight", weight, x)
    if weight.ndim != 2 or weight.shape[1] != x.shape[-1]:
        raise ValueError(f"linear: weight must have shape (N, {x.shape[-1]}); got {tuple(weight.shape)}")
    dtype = product_dtype(x)
    if bias is not None:
        checks.shaped("linear", "bias", bias, x, (weight.shape[0],))
        bias = bias if bias.dtype is torch.float32 else cast("linear", "bias", bias, dtype)
    x, weight = cast("linear", "x", x, dtype), cast("linear", "weight", weight, dtype)
    route = LINEAR.choose(x, weight, bias, prefer_vendor=vendor.preferred(x))
    if route.fallback:
        return route.fallback(x, weight, bias)
    return forward(route, x, weight, bias, True, False)


def _as_matrix(x: Tensor) -> Tensor:
    return x if x.ndim == 2 else x.reshape(math.prod(x.shape[:-1]), x.shape[-1])


def _as_batch(x: Tensor) -> Tensor:
    return x.reshape(math.prod(x.shape[:-2]), *x.shape[-2:])


def _flops(a: Tensor, b: Tensor, bias: Tensor | None, transposed: bool, split: bool) -> int:
    return 2 * a.numel() * b.shape[-2 if transposed else -1]


@primitive("matmul(Tensor a, Tensor b, Tensor? bias, bool transposed, bool split) -> Tensor", flops=_flops)
def forward(kernels: Any, a: Tensor, b: Tensor, bias: Tensor | None, transposed: bool, split: bool) -> Tensor:
    """`a @ b + bias`, or with `b.mT` if `transposed`. `b` is one matrix, or has `a`'s batch axes."""
    b = b.mT if transposed else b
    out = a.new_empty((*a.shape[:-1], b.shape[-1]))
    if b.ndim == 2:
        a, target = _as_matrix(a), _as_matrix(out)
    else:
        a, b, target = _as_batch(a), _as_batch(b), _as_batch(out)
    if split:
        kernels.split_matmul(one_dense_axis(a), one_dense_axis(b), target)
    else:
        kernels.matmul(one_dense_axis(a), one_dense_axis(b), bias, target, False)
    return out


def _save(ctx: Any, arguments: tuple[Any, ...], out: Tensor) -> tuple[Any, ...]:
    a, b, bias, ctx.transposed, ctx.split = arguments
    ctx.batched, ctx.bias_dtype = b.ndim > 2, None if bias is None else bias.dtype
    return a if ctx.needs_input_grad[1] else None, b if ctx.needs_input_grad[0] else None


def _backward(ctx: Any, saved: tuple[Any, ...], dout: Tensor) -> tuple[Any, ...]:
    a, b = saved
    da = None if b is None else forward(ctx.route, dout, b, None, not ctx.transposed, ctx.split)
    db = dbias = None
    if a is not None:
        left, right = (dout, a) if ctx.transposed else (a, dout)
        if not ctx.batched:
            left, right = _as_matrix(left), _as_matrix(right)
        db = forward(ctx.route, left.mT, right, None, False, ctx.split)
    if ctx.bias_dtype is not None and ctx.needs_input_grad[2]:
        dbias = _as_matrix(dout).sum(0, dtype=ctx.bias_dtype)
    return da, db, dbias


forward.differentiate(_save, _backward, twice=True)
