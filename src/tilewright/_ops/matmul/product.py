"""The fastest exact matrix product on each device, for other ops to build on. Nothing here is differentiable."""

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor

from tilewright._ops.matmul import MATMUL, vendor
from tilewright._ops.matmul.operands import one_dense_axis
from tilewright._runtime import scope, targets

# Below this, the time that Python takes outweighs what a faster product saves.
_SMALLEST_WEIGHT = 128 * 128


def product(
    op: str, a: Tensor, b: Tensor, out: Tensor, *, accumulate: bool = False, bias: Tensor | None = None
) -> None:
    """`out = (out if accumulate) + a @ b + bias`, whatever autocast says. For the bodies of primitives: no checks.

    a: (M, K) and b: (K, N), of one dtype and any strides. out: (M, N) with dense rows, of that dtype or float32.
    bias: (N,), of any floating dtype. On a CPU with AMX, `a @ b` is rounded to bfloat16 even for a float32 `out`.
    `explain` lists a vendor's product as a part of `op`.
    """
    if out.is_meta or type(out) is FakeTensor:
        return
    if a.requires_grad or b.requires_grad or bias is not None:
        a, b, bias = a.detach(), b.detach(), bias if bias is None else bias.detach()
    widens = out.dtype is not a.dtype
    forced = scope.forced_kernels()
    if not forced and (reason := vendor.preferred(a)):
        if widens and targets.lacks_matrix_units(a):
            a, b, widens = a.float(), b.float(), False
        if not (widens and _vendor_cannot_widen(a)):
            scope.record_vendor(op, "products", reason)
            return _vendor_product(a, b, out, accumulate, bias, widens)
    kernels = (MATMUL.triton if out.is_cuda or forced == "triton" else MATMUL.cpu).kernels
    kernels.matmul(one_dense_axis(a), one_dense_axis(b), bias, out, accumulate)


def _vendor_cannot_widen(a: Tensor) -> bool:
    # On a CPU it can only round first, which float16's range does not allow.
    return torch.version.hip is not None if a.is_cuda else a.dtype is torch.float16


def _vendor_product(a: Tensor, b: Tensor, out: Tensor, accumulate: bool, bias: Tensor | None, widens: bool) -> None:
    if not widens:
        if bias is not None and not accumulate:
            torch.addmm(bias.to(a.dtype), a, b, out=out)
            return
        out.addmm_(a, b) if accumulate else torch.mm(a, b, out=out)
    elif out.is_cpu:
        rounded = torch.mm(a, b, out=a.new_empty(out.shape))
        out.add_(rounded) if accumulate else out.copy_(rounded)
    elif accumulate:
        torch.addmm(out, a, b, out_dtype=out.dtype, out=out)
    else:
        torch.mm(a, b, out_dtype=out.dtype, out=out)
    if bias is not None:
        out.add_(bias)


def prefers_our_linear(weight: Tensor) -> bool:
    """Whether `tw.linear` is faster than `F.linear` with this weight, where it lies now."""
    return (
        weight.is_cpu
        and weight.dtype in (torch.float32, torch.float16, torch.bfloat16)
        and weight.numel() >= _SMALLEST_WEIGHT
        and not vendor.preferred(weight)
    )
