"""Clipping gradients by their total norm."""

import math
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from tilewright._ops.clip import primitives, reference, sharded
from tilewright._runtime import checks
from tilewright._runtime.boundary import check_storage
from tilewright._runtime.primitive import runs_directly
from tilewright._runtime.registry import PLAIN_TYPES, Op, Route, is_dtensor
from tilewright._runtime.torch_internals import pytree

CLIP_IN_PLACE = Op("clip_grad_norm_", __name__, reference.clip_grad_norm_, unread="parameters")
CLIP = Op("clip_grad_norm", __name__, reference.clip_grad_norm)


# Gradients that one call of the kernels, or of the reference, can take.
Group = tuple[Route, list[Tensor]]


@CLIP_IN_PLACE.public
def clip_grad_norm_(
    parameters: Tensor | Iterable[Tensor],
    max_norm: float,
    norm_type: float = 2.0,
    error_if_nonfinite: bool = False,
    foreach: bool | None = None,
) -> Tensor:
    """`torch.nn.utils.clip_grad_norm_`: scale the gradients in place so that their total norm is at most `max_norm`.

    Returns the norm before clipping, as a plain tensor in float32 or wider. Nothing is written when nothing needs
    clipping. `norm_type` is any p > 0, or inf. A gradient that is listed twice counts once, and `foreach` is ignored.
    """
    op = CLIP_IN_PLACE.name
    max_norm, p = _check_numbers(op, max_norm, norm_type)
    if isinstance(parameters, Tensor):
        parameters = [parameters]
    elif isinstance(parameters, str) or not isinstance(parameters, Iterable):
        raise TypeError(
            f"{op}: parameters must be a tensor or an iterable of tensors; got {checks.describe(parameters)}"
        )
    found = {}
    for parameter in parameters:
        if not isinstance(parameter, Tensor):
            raise TypeError(f"{op}: each of parameters must be a tensor; got {checks.describe(parameter)}")
        if (grad := parameter.grad) is not None:
            found[id(grad)] = grad
    grads = list(found.values())
    check_storage(op, "each gradient", grads)
    for grad in grads:
        _check_gradient(op, grad)
        if not grad.is_contiguous():
            checks.not_expanded(op, "a gradient", grad)

    with torch.no_grad():
        shards, has_dtensors = _local(grads)
        groups = _groups(CLIP_IN_PLACE, shards)
        shared = len(_distinct(shards)) < len(shards)
        if len(groups) == 1 and not (groups[0][0].fallback or has_dtensors or error_if_nonfinite or shared):
            return _clip_in_place(*groups[0], None, p, max_norm)
        norm = _sharded_norm(CLIP_IN_PLACE, grads, p) if has_dtensors else _norm(groups, p)
        if error_if_nonfinite and not norm.isfinite():
            raise RuntimeError(
                f"{op}: the total norm of order {p} is non-finite ({norm.item()}), so it cannot be clipped"
            )
        for route, members in groups:
            members = _distinct(members) if shared else members
            if route.fallback:
                for grad in members:
                    grad.copy_(reference.clipped(grad, norm, max_norm))
            else:
                _clip_in_place(route, members, norm.to(members[0].device), p, max_norm)
        return norm


@CLIP.public
def clip_grad_norm(grads: Any, max_norm: float, norm_type: float = 2.0) -> tuple[Any, Tensor]:
    """(`grads` scaled so that their total norm is at most `max_norm`, that norm before clipping).

    `grads` is a tensor or any pytree of tensors and Nones. It is not modified, and the result has its structure.
    """
    max_norm, p = _check_numbers(CLIP.name, max_norm, norm_type)
    leaves, structure = pytree.tree_flatten(grads)
    tensors = [leaf for leaf in leaves if leaf is not None]
    check_storage(CLIP.name, "each gradient", tensors)
    for tensor in tensors:
        _check_gradient(CLIP.name, tensor)

    shards, has_dtensors = _local(tensors)
    groups = _groups(CLIP, shards)
    if len(groups) == 1 and not (groups[0][0].fallback or has_dtensors):
        results, norm = primitives.clip(*groups[0], None, p, max_norm)
    else:
        norm = _sharded_norm(CLIP, tensors, p) if has_dtensors else _norm(groups, p)
        by_shard: dict[int, list[Tensor]] = {}
        for route, members in groups:
            if route.fallback:
                clipped = [reference.clipped(grad, norm, max_norm) for grad in members]
            else:
                clipped = primitives.clip(route, members, norm.to(members[0].device), p, max_norm)[0]
            for member, result in zip(members, clipped, strict=True):
                by_shard.setdefault(id(member), []).append(result)
        results = [_like(tensor, by_shard[id(shard)].pop()) for tensor, shard in zip(tensors, shards, strict=True)]
    remaining = iter(results)
    return pytree.tree_unflatten([leaf if leaf is None else next(remaining) for leaf in leaves], structure), norm


def total_norm(grads: list[Tensor]) -> Tensor:
    """The 2-norm of gradients that have been checked, as `clip_grad_norm` measures it."""
    shards, has_dtensors = _local(grads)
    return _sharded_norm(CLIP, grads, 2.0) if has_dtensors else _norm(_groups(CLIP, shards), 2.0)


def _distinct(grads: list[Tensor]) -> list[Tensor]:
    """Autograd may give two parameters one gradient's memory. Each counts in the norm, but it is scaled only once."""
    if not runs_directly([]):
        return grads

    def memory_key(grad: Tensor) -> Any:
        dense = type(grad) in PLAIN_TYPES and grad.layout is torch.strided and grad.is_contiguous()
        return (address, grad.numel()) if dense and (address := grad.data_ptr()) else id(grad)

    return list({memory_key(grad): grad for grad in grads}.values())


def _clip_in_place(route: Route, grads: list[Tensor], norm: Tensor | None, p: float, max_norm: float) -> Tensor:
    if not torch.compiler.is_compiling():
        return primitives.clip_(route, grads, norm, p, max_norm)
    # Inductor can misplace a custom op's writes to a view, and gradients are often views of a bucket.
    clipped, total = primitives.clip(route, grads, norm, p, max_norm)
    for grad, result in zip(grads, clipped, strict=True):
        grad.copy_(result)
    return total


def _check_numbers(op: str, max_norm: Any, norm_type: Any) -> tuple[float, float]:
    if isinstance(max_norm, Tensor) and max_norm.numel() == 1:
        max_norm = max_norm.item()
    p = math.inf if norm_type == "inf" else checks.number(op, "norm_type", norm_type, -math.inf, math.inf)
    if p <= 0:
        raise ValueError(f"{op}: norm_type must be positive or inf; got {p}")
    if p < math.inf:
        checks.positive(op, "norm_type", p)
    return checks.number(op, "max_norm", max_norm, 0.0, math.inf), p


def _check_gradient(op: str, grad: Any) -> None:
    if not (isinstance(grad, Tensor) and grad.is_complex()):
        checks.floating(op, "each gradient", grad)


def _local(grads: list[Any]) -> tuple[list[Tensor], bool]:
    """What this process holds of each gradient, and whether any is a DTensor."""
    if all(type(grad) in PLAIN_TYPES for grad in grads) or not any(is_dtensor(grad) for grad in grads):
        return grads, False
    return [grad.to_local() if is_dtensor(grad) else grad for grad in grads], True


def _like(grad: Any, shard: Tensor) -> Tensor:
    if not is_dtensor(grad):
        return shard
    return type(grad).from_local(shard, grad.device_mesh, grad.placements, shape=grad.shape, stride=grad.stride())


def _groups(op: Op, grads: list[Tensor]) -> list[Group]:
    tracked = torch.is_grad_enabled() and any(grad.requires_grad for grad in grads)
    members: dict[tuple[torch.device, bool], list[Tensor]] = {}
    for grad in grads:
        members.setdefault((grad.device, grad.dtype in checks.KERNEL_DTYPES), []).append(grad)
    reasons = {True: "the result needs a gradient" if tracked else "", False: "the gradients are float64 or complex"}
    return [(op.choose(group[0], unsupported=reasons[served]), group) for (_, served), group in members.items()]


def _norm(groups: list[Group], p: float) -> Tensor:
    parts = [
        reference.total_norm(members, p) if route.fallback else primitives.measure(route, members, p)
        for route, members in groups
    ]
    return reference.combine(parts, p)


def _sharded_norm(op: Op, grads: list[Tensor], p: float) -> Tensor:
    if torch.is_grad_enabled() and any(grad.requires_grad for grad in grads):
        raise ValueError(f"{op.name}: DTensor gradients must not require grad; detach them")
    plain = [grad for grad in grads if not is_dtensor(grad)]
    parts = sharded.mesh_norms(
        [grad for grad in grads if is_dtensor(grad)], p, lambda shards: _norm(_groups(op, shards), p)
    )
    return reference.combine([*parts, _norm(_groups(op, plain), p)] if plain else parts, p)
