"""A linear layer whose weight stays packed. `tw.linear` hands its call over to this op."""

import math
from typing import Any

import torch
from torch import Tensor

from tilewright._kernels import product
from tilewright._kernels.formats import group_length
from tilewright._kernels.formats.operand import PARTS_SCHEMA, Parts
from tilewright._kernels.product import STORE, Epilogue
from tilewright._kernels.product.notes import note_unrounded
from tilewright._kernels.product.operands import cast
from tilewright._ops.matmul import reference
from tilewright._ops.quantize.tensor import QuantizedTensor, check_weight, parts_of
from tilewright._runtime import checks
from tilewright._runtime.layout import product_dtype
from tilewright._runtime.primitive import NO_KERNELS, primitive
from tilewright._runtime.registry import Op

QUANTIZED_LINEAR = Op(
    "quantized_linear",
    str(__package__),
    reference.linear,
    kernels=product.__name__,
    matrix_units=True,
    vendor_part="products",
)
_ACTIVATIONS = (None, "int8")


def quantized_linear(
    x: Tensor, weight: QuantizedTensor, bias: Tensor | None = None, *, activations: str | None = None
) -> Tensor:
    checks.floating("linear", "x", x, None, 1)
    check_weight("linear", weight, x)
    if activations is not None:
        checks.one_of("linear", "activations", activations, _ACTIVATIONS)
    dtype = product_dtype(x)
    if bias is not None:
        checks.shaped("linear", "bias", bias, x, weight.shape[:1])
        bias = bias if bias.dtype is torch.float32 else cast("linear", "bias", bias, dtype)
    x = cast("linear", "x", x, dtype)
    route = QUANTIZED_LINEAR.choose(x, weight.data, bias)
    if route.fallback:
        return route.fallback(x, weight, bias)
    outputs, inputs = weight.shape
    packed = *parts_of(weight), weight.format, inputs, group_length(weight.group_size, inputs)
    if x.ndim == 2:
        return _multiply(route, x, bias, *packed, True, activations is not None)
    # Outside the primitive, since one that makes views is not replayed.
    rows = x.reshape(math.prod(leading := x.shape[:-1]), inputs)
    return _multiply(route, rows, bias, *packed, True, activations is not None).view(*leading, outputs)


QUANTIZED_LINEAR.public(quantized_linear)  # `linear` has guarded the calls that it hands over


def _flops(x: Tensor, bias: Tensor | None, data: Tensor, *others: Any) -> int:
    width = others[-4]
    return 2 * x.shape[0] * data.shape[0] * width


@primitive(
    f"quantized_linear(Tensor x, Tensor? bias, {PARTS_SCHEMA}, str format, SymInt width, SymInt group_size,"
    " bool transposed, bool int8_activations) -> Tensor",
    replays=True,
    flops=_flops,
)
def _multiply(kernels: Any, x: Tensor, bias: Tensor | None, *weight: Any) -> Tensor:
    """`x @ weight + bias` for a matrix `x`, or with `weight.T` if `transposed`."""
    *parts, format, width, group_size, transposed, int8_activations = weight
    packed = Parts(*parts).operand(format, width, group_size, int8_activations)
    out = x.new_empty((x.shape[0], packed.data.shape[0] if transposed else width))
    if kernels is not NO_KERNELS:
        epilogue = STORE if bias is None else Epilogue(bias=bias)
        note_unrounded(x, right := packed.T if transposed else packed)
        product.product(QUANTIZED_LINEAR.name, x, right, out, epilogue)
    return out


def _save(ctx: Any, arguments: tuple[Any, ...], out: Tensor) -> tuple[Any, ...]:
    _, bias, *parts, format, width, group_size, ctx.transposed, _ = arguments
    ctx.scheme, ctx.bias_dtype = (format, width, group_size), None if bias is None else bias.dtype
    return tuple(parts) if ctx.needs_input_grad[0] else ()


def _backward(ctx: Any, parts: tuple[Any, ...], dout: Tensor) -> tuple[Any, ...]:
    dx = _multiply(ctx.route, dout, None, *parts, *ctx.scheme, not ctx.transposed, False) if parts else None
    return dx, dout.sum(0, dtype=ctx.bias_dtype) if ctx.needs_input_grad[1] else None


_multiply.differentiate(_save, _backward, twice=True)
