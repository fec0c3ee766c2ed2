"""The options of a parameter group."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from tilewright._ops.adamw.arguments import check_rule
from tilewright._ops.adamw.records import Rule, Scaling
from tilewright._runtime import checks
from tilewright._runtime.registry import is_dtensor

NAME = "AdamW"
# PyTorch's options that choose an implementation, and those that change the update.
IMPLEMENTATION = ("foreach", "fused", "capturable", "decoupled_weight_decay")
UNSUPPORTED = ("amsgrad", "maximize", "differentiable")


def rule_of(group: Mapping[str, Any]) -> Rule:
    """Checked on each step, since schedulers and users write to the groups."""
    for name in UNSUPPORTED:
        if group.get(name):
            raise ValueError(f"{NAME}: {name} is not supported; got {name}={group[name]!r}")
    if group["weight_decay"] and not group.get("decoupled_weight_decay", True):
        raise ValueError(f"{NAME}: decoupled_weight_decay=False is Adam's update, which is not supported")
    checks.one_of(NAME, "state_bits", group["state_bits"], (None, 8))
    betas = group["betas"]
    if not isinstance(betas, (tuple, list)) or len(betas) != 2:
        raise TypeError(f"{NAME}: betas must be a pair of numbers; got {betas!r}")
    return check_rule(NAME, Rule(group["lr"], betas[0], betas[1], group["eps"], group["weight_decay"]))


def with_torchs_options_of(group: Mapping[str, Any], saved: Mapping[str, Any]) -> dict[str, Any]:
    """`saved`, but for PyTorch's options. They mean nothing to us, and are only passed on to its optimizer."""
    theirs = IMPLEMENTATION + UNSUPPORTED
    kept = {name: group[name] for name in theirs if name in group}
    return {name: value for name, value in saved.items() if name not in theirs} | kept


def check_limit(max_grad_norm: Any) -> float | None:
    return None if max_grad_norm is None else checks.number(NAME, "max_grad_norm", max_grad_norm, 0.0, math.inf)


def check_group(group: Mapping[str, Any]) -> None:
    lr = rule_of(group).lr
    if isinstance(lr, Tensor) and lr.is_cpu:
        checks.number(NAME, "lr", lr.item(), 0.0)
    if "max_grad_norm" in group:
        raise ValueError(f"{NAME}: max_grad_norm is over all groups, so give it to the optimizer and not to a group")
    if len(set(group["params"])) < len(group["params"]):
        raise ValueError(f"{NAME}: a group must list each parameter once")
    for param in group["params"]:
        if is_dtensor(param) and any(placement.is_partial() for placement in param.placements):
            raise ValueError(f"{NAME}: a DTensor parameter must be sharded or replicated; got {param.placements}")


def on_device(rule: Rule, scaling: Scaling, device: torch.device) -> tuple[Rule, Scaling]:
    def moved(tensor: Tensor | None) -> Tensor | None:
        return tensor if tensor is None else tensor.to(device)

    if isinstance(lr := rule.lr, Tensor) and lr.device != device:
        rule = rule._replace(lr=lr.item() if lr.is_cpu else lr.to(device))  # a copy from the host would synchronise
    return rule, Scaling(moved(scaling.norm), scaling.max_norm, moved(scaling.grad_scale), moved(scaling.found_inf))
