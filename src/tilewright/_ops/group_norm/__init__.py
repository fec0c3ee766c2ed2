"""GroupNorm with an optional SiLU, channels first or last."""

import math
from typing import Any

import torch
from torch import Tensor

from tilewright._kernels.norms import check_options, parameter_gradient
from tilewright._ops.group_norm import reference
from tilewright._ops.group_norm.reference import memory_format
from tilewright._runtime import checks
from tilewright._runtime.primitive import primitive
from tilewright._runtime.registry import Op

__all__ = ["group_norm", "group_norm_backward"]

GROUP_NORM = Op("group_norm", __name__, reference.group_norm, replays=True)
GROUP_NORM_BACKWARD = Op("group_norm_backward", __name__, reference.group_norm_backward)


@GROUP_NORM.public
def group_norm(
    x: Tensor,
    num_groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    activation: str | None = None,
    return_stats: bool = False,
    out_dtype: torch.dtype | None = None,
) -> Any:
    """Normalise each sample's `num_groups` groups of channels, apply `weight` and `bias`, and then `activation`.

    x: (N, C) or (N, C, *); channels_last is kept. weight, bias: (C,), or None. activation: None or "silu".
    With `return_stats` the result is `(y, mean, rstd)`, where the last two are float32 (N, G) and have no gradient.
    `y` has `x`'s dtype; `out_dtype=torch.float32` keeps the result of a 16-bit `x` unrounded.
    """
    num_groups = _check_groups("group_norm", x, num_groups)
    eps, widen = check_options("group_norm", x, x.shape[1], weight, bias, eps, out_dtype)
    if activation is not None:
        checks.one_of("group_norm", "activation", activation, (None, "silu"))
    route = GROUP_NORM.choose(x, weight, bias)
    if route.fallback:
        return route.fallback(
            x, num_groups, weight, bias, eps, activation=activation, return_stats=return_stats, out_dtype=out_dtype
        )
    if widen and route.backend == "cpu":  # the C++ kernels have one dtype for input and output
        x = x.float()
    y, mean, rstd = forward(route, x, weight, bias, num_groups, eps, activation is not None, widen)
    return (y, mean, rstd) if return_stats else y


@GROUP_NORM_BACKWARD.public
def group_norm_backward(
    dy: Tensor, x: Tensor, mean: Tensor, rstd: Tensor, weight: Tensor | None, num_groups: int
) -> tuple[Tensor, Tensor, Tensor]:
    """`(dx, dweight, dbias)` of `group_norm` without an activation, from the statistics that it returned.

    dy, x: (N, C, *), of one dtype. mean, rstd: float32 (N, G). `dweight` and `dbias` have `weight`'s dtype, or `x`'s
    if it is None.
    """
    op = "group_norm_backward"
    num_groups = _check_groups(op, x, num_groups)
    checks.shaped(op, "dy", dy, x, x.shape)
    checks.dtype(op, "dy", dy, x.dtype)
    for name, statistic in (("mean", mean), ("rstd", rstd)):
        checks.shaped(op, name, statistic, x, (x.shape[0], num_groups))
        checks.dtype(op, name, statistic, torch.promote_types(x.dtype, torch.float32))
    if weight is not None:
        checks.shaped(op, "weight", weight, x, (x.shape[1],))
    route = GROUP_NORM_BACKWARD.choose(dy, x, mean, rstd, weight)
    if route.fallback:
        return route.fallback(dy, x, mean, rstd, weight, num_groups)
    return gradients(route, dy, x, mean, rstd, weight)


def _check_groups(op: str, x: Tensor, num_groups: Any) -> int:
    checks.floating(op, "x", x, None, 2)
    if type(num_groups) is not int or not 0 < num_groups < 2**63:
        num_groups = checks.integer(op, "num_groups", num_groups, 1)
    if x.shape[1] % num_groups:
        raise ValueError(f"{op}: num_groups must divide x's {x.shape[1]} channels; got {num_groups}")
    return num_groups


def _has_one_position(x: Tensor) -> bool:
    return x.numel() == x.shape[0] * x.shape[1]


def _as_rows(x: Tensor) -> Tensor:
    return x if x.ndim == 2 else x.flatten(1)


@primitive(
    "group_norm(Tensor x, Tensor? weight, Tensor? bias, int groups, float eps, bool silu, bool widen)"
    " -> (Tensor, Tensor, Tensor)",
    replays=True,
)
def forward(
    kernels: Any,
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    groups: int,
    eps: float,
    silu: bool,
    widen: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    layout = memory_format(x)
    x = x.contiguous(memory_format=layout)
    y = torch.empty_like(x, dtype=torch.float32) if widen else torch.empty_like(x)
    mean = x.new_empty((x.shape[0], groups), dtype=torch.float32)
    rstd = torch.empty_like(mean)
    if not x.numel():
        return y, mean.fill_(math.nan), rstd.fill_(math.nan)
    if _has_one_position(x):
        kernels.layer_norm_forward(_as_rows(x), weight, bias, _as_rows(y), mean, rstd, groups, eps, silu)
    else:
        kernels.group_norm_forward(x, weight, bias, y, mean, rstd, layout is not torch.contiguous_format, eps, silu)
    return y, mean, rstd


def _run_backward(
    kernels: Any,
    dy: Tensor,
    x: Tensor,
    mean: Tensor,
    rstd: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    dweight: Tensor | None,
    dbias: Tensor | None,
    silu: bool,
) -> Tensor:
    """dx, with `dweight` and `dbias` filled in."""
    layout = memory_format(x)
    dy, x = dy.contiguous(memory_format=layout), x.contiguous(memory_format=layout)
    dx = torch.empty_like(x)
    if not x.numel():
        return dx
    if _has_one_position(x):
        dy, x, groups = _as_rows(dy), _as_rows(x), mean.shape[1]
        kernels.layer_norm_backward(dy, x, mean, rstd, weight, bias, _as_rows(dx), dweight, dbias, groups, silu)
    else:
        channels_last = layout is not torch.contiguous_format
        kernels.group_norm_backward(dy, x, mean, rstd, weight, bias, dx, dweight, dbias, channels_last, silu)
    return dx


@primitive(
    "group_norm_backward(Tensor dy, Tensor x, Tensor mean, Tensor rstd, Tensor? weight, Tensor? bias, bool silu,"
    " bool want_dweight, bool want_dbias) -> (Tensor, Tensor?, Tensor?)",
    replays=True,
)
def backward(
    kernels: Any,
    dy: Tensor,
    x: Tensor,
    mean: Tensor,
    rstd: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    silu: bool,
    want_dweight: bool,
    want_dbias: bool,
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    dweight, dbias = parameter_gradient(weight, want_dweight, x), parameter_gradient(bias, want_dbias, x)
    dx = _run_backward(kernels, dy, x, mean, rstd, weight, bias if silu else None, dweight, dbias, silu)
    return dx, dweight, dbias


@primitive(
    "group_norm_gradients(Tensor dy, Tensor x, Tensor mean, Tensor rstd, Tensor? weight) -> (Tensor, Tensor, Tensor)"
)
def gradients(
    kernels: Any, dy: Tensor, x: Tensor, mean: Tensor, rstd: Tensor, weight: Tensor | None
) -> tuple[Tensor, Tensor, Tensor]:
    """`backward` as users call it: all three results always, and differentiable."""
    like = x if weight is None else weight
    allocate = like.new_empty if x.numel() else like.new_zeros
    dweight, dbias = allocate(x.shape[1]), allocate(x.shape[1])
    dx = _run_backward(kernels, dy, x, mean.contiguous(), rstd.contiguous(), weight, None, dweight, dbias, silu=False)
    return dx, dweight, dbias


def _save(ctx: Any, arguments: tuple[Any, ...], results: tuple[Tensor, ...]) -> tuple[Any, ...]:
    x, weight, bias, _groups, _eps, ctx.silu, _widen = arguments
    _y, mean, rstd = results
    ctx.mark_non_differentiable(mean, rstd)
    return x, mean, rstd, weight, bias


def _backward(ctx: Any, saved: tuple[Any, ...], dy: Tensor, *unused: Any) -> tuple[Any, ...]:
    _, want_dweight, want_dbias, *_ = ctx.needs_input_grad
    return backward(ctx.route, dy, *saved, ctx.silu, want_dweight, want_dbias)


def _differentiate_gradients(ctx: Any, saved: tuple[Any, ...], *grads: Tensor | None) -> tuple[Any, ...]:
    """A gradient of the gradients is rare enough to come from the reference."""
    sources: list[Any] = [tensor if tensor is None else tensor.detach().requires_grad_() for tensor in saved]
    dy, x, mean, rstd, weight = sources
    with torch.enable_grad():
        results = reference.group_norm_backward(dy, x, mean, rstd, weight, mean.shape[1])
    used = [(result, grad) for result, grad in zip(results, grads, strict=True) if grad is not None]
    roots, given = zip(*used, strict=True)
    return torch.autograd.grad(roots, [tensor for tensor in sources if tensor is not None], given, allow_unused=True)


forward.differentiate(_save, _backward)
gradients.differentiate(lambda ctx, arguments, results: arguments, _differentiate_gradients)
