"""The checks of a step's arguments."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tilewright._ops.adamw.moments import scales_shape
from tilewright._ops.adamw.records import Rule, Scaling, States, moment_dtype
from tilewright._runtime import checks
from tilewright._runtime.boundary import check_storage
from tilewright._runtime.registry import PLAIN_TYPES


def check_tensors(op: str, params: Any, grads: Sequence[Tensor], states: States, seeds: Sequence[int]) -> str:
    """Returns why the kernels cannot take them, or nothing if they can."""
    if not isinstance(params, (list, tuple)):
        raise TypeError(f"{op}: params must be a list of tensors; got {checks.describe(params)}")
    lengths = [len(column) for column in (grads, seeds, *states[: 4 if states.scales else 3])]
    if any(length != len(params) for length in lengths):
        raise ValueError(f"{op}: grads, seeds and states must each have {len(params)} entries; got {lengths}")
    for name, value in (("each parameter", params), ("each gradient", grads), ("the state", states)):
        check_storage(op, name, value)
    obstacle = ""
    for i, param in enumerate(params):
        checks.floating(op, "each parameter", param, params[0])
        checks.shaped(op, "each gradient", grads[i], param, param.shape)
        if not param.is_contiguous():
            checks.not_expanded(op, "a parameter", param)
        wide, narrow = (torch.float32, torch.promote_types(param.dtype, torch.float32)), (moment_dtype(param.dtype),)
        _check_state(op, "step", states.steps[i], param, (), wide)
        _check_state(op, "exp_avg", states.exp_avgs[i], param, param.shape, (torch.int8,) if states.scales else narrow)
        second = (torch.uint8,) if states.scales else narrow
        _check_state(op, "exp_avg_sq", states.exp_avg_sqs[i], param, param.shape, second)
        if states.scales:
            _check_state(op, "scales", states.scales[i], param, scales_shape(param.shape), wide)
        if param.dtype is torch.float64:
            obstacle = "the kernels do not compute in float64"
        elif type(param) not in PLAIN_TYPES:
            obstacle = "a parameter is a tensor subclass"
    return obstacle


def _check_state(
    op: str, name: str, value: Any, param: Tensor, shape: Sequence[int], dtypes: tuple[torch.dtype, ...]
) -> None:
    if not isinstance(value, Tensor) or value.dtype not in dtypes or value.layout is not torch.strided:
        raise TypeError(
            f"{op}: the {name} of a {param.dtype} parameter must be a {dtypes[0]} tensor; got {checks.describe(value)}"
        )
    if value.device != param.device:
        raise ValueError(f"{op}: {name} must be on {param.device}, with its parameter; got {value.device}")
    checks.shape(op, name, value, shape)


def check_rule(op: str, rule: Rule) -> Rule:
    """The same, with its numbers as floats. The value of a tensor is not read."""
    lr = rule.lr
    if isinstance(lr, Tensor):
        check_scalar(op, "lr", lr, None)
    else:
        lr = checks.number(op, "lr", lr, 0.0)
    beta1, beta2 = checks.number(op, "betas[0]", rule.beta1), checks.number(op, "betas[1]", rule.beta2)
    if not (0.0 <= beta1 < 1.0 and 0.0 <= beta2 < 1.0):
        raise ValueError(f"{op}: betas must be at least 0 and less than 1; got {(beta1, beta2)}")
    eps = checks.number(op, "eps", rule.eps, 0.0)
    return Rule(lr, beta1, beta2, eps, checks.number(op, "weight_decay", rule.weight_decay, 0.0))


def check_scaling(op: str, scaling: Scaling, beside: Tensor) -> Scaling:
    norm, max_norm, grad_scale, found_inf = scaling
    for name, value in (("norm", norm), ("grad_scale", grad_scale), ("found_inf", found_inf)):
        if value is not None:
            check_scalar(op, name, value, beside)
    return Scaling(norm, checks.number(op, "max_norm", max_norm, 0.0, math.inf), grad_scale, found_inf)


def check_scalar(op: str, name: str, value: Tensor, beside: Tensor | None) -> None:
    checks.floating(op, name, value, beside)
    if value.numel() != 1:
        raise ValueError(f"{op}: {name} must have one element; got shape {tuple(value.shape)}")
