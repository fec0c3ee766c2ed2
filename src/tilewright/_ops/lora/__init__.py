"""A linear layer with a low-rank adapter."""

import math
from typing import Any

import torch
from torch import Tensor

from tilewright._kernels.product import Epilogue, product
from tilewright._kernels.product.operands import cast
from tilewright._ops.lora import reference
from tilewright._ops.lora.reference import Adapter, seed_for
from tilewright._ops.lora.update import Update, UpdateGradients, padded_rank, stack
from tilewright._runtime import checks
from tilewright._runtime.layout import product_dtype
from tilewright._runtime.primitive import NO_KERNELS, primitive
from tilewright._runtime.registry import Op

LORA_LINEAR = Op("lora_linear", __name__, reference.lora_linear, matrix_units=True, vendor_part="products")
_OP = LORA_LINEAR.name


@LORA_LINEAR.public
def lora_linear(
    x: Tensor,
    weight: Tensor,
    a: Tensor,
    b: Tensor,
    bias: Tensor | None = None,
    *,
    scale: float = 1.0,
    dropout_p: float = 0.0,
) -> Tensor:
    """`linear(x, weight, bias) + scale * dropout(x) aᵀ bᵀ`, in `x`'s dtype or autocast's.

    x: (..., K). weight: (N, K). a: (r, K). b: (N, r). bias: (N,). The parameters may be float32 beside a 16-bit `x`.
    """
    checks.floating(_OP, "x", x, None, 1)
    for name, matrix, rows in (("weight", weight, "N"), ("a", a, "r")):
        checks.floating(_OP, name, matrix, x)
        if matrix.ndim != 2 or matrix.shape[1] != x.shape[-1]:
            raise ValueError(f"{_OP}: {name} must have shape ({rows}, {x.shape[-1]}); got {tuple(matrix.shape)}")
    checks.shaped(_OP, "b", b, x, (weight.shape[0], a.shape[0]))
    scale, dropout_p = checks.number(_OP, "scale", scale), checks.number(_OP, "dropout_p", dropout_p, 0.0, 1.0)
    dtype = product_dtype(x)
    if bias is not None:
        checks.shaped(_OP, "bias", bias, x, (weight.shape[0],))
        bias = bias if bias.dtype is torch.float32 else cast(_OP, "bias", bias, dtype)
    x, weight = cast(_OP, "x", x, dtype), cast(_OP, "weight", weight, dtype)
    a = a if a.dtype is torch.float32 else cast(_OP, "a", a, dtype)
    b = b if b.dtype is torch.float32 else cast(_OP, "b", b, dtype)
    route = LORA_LINEAR.choose(x, weight, a, b, bias)
    if route.fallback:
        return route.fallback(x, weight, a, b, bias, scale=scale, dropout_p=dropout_p)
    return _forward(route, x, weight, a, b, bias, seed_for([Adapter(a, b, scale, dropout_p)], x), scale, dropout_p)[0]


def _rows(x: Tensor) -> Tensor:
    return x.reshape(math.prod(x.shape[:-1]), x.shape[-1])


def _flops(x: Tensor, weight: Tensor, a: Tensor, b: Tensor, *others: Any) -> int:
    return 2 * math.prod(x.shape[:-1]) * (weight.numel() + a.numel() + b.numel())


@primitive(
    "lora_linear(Tensor x, Tensor weight, Tensor a, Tensor b, Tensor? bias, Tensor? seed, float scale, float dropout_p)"
    " -> (Tensor, Tensor)",
    flops=_flops,
)
def _forward(
    kernels: Any,
    x: Tensor,
    weight: Tensor,
    a: Tensor,
    b: Tensor,
    bias: Tensor | None,
    seed: Tensor | None,
    scale: float,
    dropout_p: float,
) -> tuple[Tensor, Tensor]:
    """The result, and `dropout(x) aᵀ`."""
    y, rows = x.new_empty((*x.shape[:-1], weight.shape[0])), _rows(x)
    if kernels is NO_KERNELS:
        return y, x.new_empty((rows.shape[0], padded_rank(a.shape[0])))
    update = Update.of(kernels, _OP, [[Adapter(a, b, scale, dropout_p)]], [len(b)], rows, seed)
    product(_OP, rows, weight.T, _rows(y), Epilogue(bias, terms=update.terms(0)))
    return y, update.low


def _backward_flops(dy: Tensor, x: Tensor, weight: Tensor, a: Tensor, b: Tensor, *others: Any) -> int:
    want_dx, want_dweight = others[-2:]
    weights = (want_dx + want_dweight) * weight.numel() + (1 + want_dx) * a.numel() + 2 * b.numel()
    return 2 * math.prod(x.shape[:-1]) * weights


@primitive(
    "lora_linear_backward(Tensor dy, Tensor x, Tensor weight, Tensor a, Tensor b, Tensor low, Tensor? seed,"
    " float scale, float dropout_p, bool want_dx, bool want_dweight) -> (Tensor?, Tensor?, Tensor, Tensor)",
    flops=_backward_flops,
)
def _backward(
    kernels: Any,
    dy: Tensor,
    x: Tensor,
    weight: Tensor,
    a: Tensor,
    b: Tensor,
    low: Tensor,
    seed: Tensor | None,
    scale: float,
    dropout_p: float,
    want_dx: bool,
    want_dweight: bool,
) -> tuple[Any, ...]:
    dx, dweight = x.new_empty(x.shape) if want_dx else None, x.new_empty(weight.shape) if want_dweight else None
    if kernels is NO_KERNELS:
        return dx, dweight, a.new_empty(a.shape), b.new_empty(b.shape)
    dy, x = _rows(dy), _rows(x)
    gradients = UpdateGradients(
        Update(*stack(kernels, _OP, [[Adapter(a, b, scale, dropout_p)]], [len(b)], x), low, seed), [dy]
    )
    if dx is not None:
        product(_OP, dy, weight, _rows(dx), Epilogue(terms=gradients.input_terms()))
        gradients.add_dropped(_rows(dx))
    if dweight is not None:
        product(_OP, dy.T, x, dweight)
    return dx, dweight, *gradients.of_adapters(x)[0]


def _save(ctx: Any, arguments: tuple[Any, ...], results: tuple[Tensor, Tensor]) -> tuple[Any, ...]:
    (x, weight, a, b, bias, seed, *ctx.options), (_, low) = arguments, results
    ctx.bias_dtype = bias if bias is None else bias.dtype
    ctx.mark_non_differentiable(low)
    return x, weight, a, b, low, seed


def _derivative(ctx: Any, saved: tuple[Any, ...], dy: Tensor, _: Any) -> tuple[Any, ...]:
    want_dx, want_dweight, _, _, want_dbias, *_ = ctx.needs_input_grad
    dbias = _rows(dy).sum(0, dtype=ctx.bias_dtype) if want_dbias else None
    return *_backward(ctx.route, dy, *saved, *ctx.options, want_dx, want_dweight), dbias


_forward.differentiate(_save, _derivative)
