"""RoPE for serving: from a table, into the caller's tensors or a paged cache, in place or in float8."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import increment_version

from tilewright._kernels.formats import float8
from tilewright._ops.rope_into import reference
from tilewright._ops.rope_into.indices import Paging
from tilewright._runtime import checks
from tilewright._runtime.layout import unit_stride, writable_in_one_pass
from tilewright._runtime.primitive import primitive, runs_directly
from tilewright._runtime.registry import Op

ROPE_INTO = Op("rope_into", __name__, reference.rope_into)
ROPE_INTO.internal = True

_WIDEST = 2048  # features that a GPU program rotates at once


@ROPE_INTO.public
def rope_into(
    table: Tensor,
    pos_ids: Tensor,
    q: Sequence[Tensor],
    kv: Sequence[Tensor],
    q_out: Sequence[Tensor],
    kv_out: Sequence[Tensor],
    *,
    interleaved: bool = False,
    q_scale: float = 1.0,
    kv_scale: float = 1.0,
    paging: Paging | None = None,
) -> None:
    """Rotates `q[0]` and `kv[0]`, multiplies every part by its scale, and writes it to its target. No derivative.

    table: (positions, R), each row [cosines | sines]. A part is (tokens, heads, features), with R features if it is
    rotated. The targets have one float8 dtype, or each has its part's, and may then be the part itself. With `paging`,
    those in `kv_out` are caches: (pages, page_size, heads, features).
    """
    parts, targets = [*q, *kv], [*q_out, *kv_out]
    _check(table, pos_ids, parts, targets, len(q), paging)
    scales = checks.number("rope_into", "q_scale", q_scale), checks.number("rope_into", "kv_scale", kv_scale)
    unsupported = f"the kernels rotate up to {_WIDEST} features" if table.shape[1] > _WIDEST else ""
    route = ROPE_INTO.choose(*parts, table, unsupported=unsupported)
    if route.fallback:
        options = {"interleaved": interleaved, "q_scale": q_scale, "kv_scale": kv_scale, "paging": paging}
        return route.fallback(table, pos_ids, q, kv, q_out, kv_out, **options)
    scalars = len(q), bool(interleaved), *scales
    read = [table, pos_ids, *(paging or ()), *(x for x, out in zip(parts, targets, strict=True) if x is not out)]
    if runs_directly(targets + read) and writable_in_one_pass(targets, read):
        if table.is_cuda and checks.debugging():
            reference.checked_slots(table, pos_ids, paging, kv_out)
        increment_version(targets)
        return _run(route.kernels, table, pos_ids, parts, targets, paging, *scalars)
    slots = None
    if paging is not None or (table.is_cuda and not torch.compiler.is_compiling() and checks.debugging()):
        slots = reference.checked_slots(table, pos_ids, paging, kv_out)
    dtype = targets[0].dtype if targets[0].dtype in float8.DTYPES else None
    reference.write(forward(route, table, pos_ids, parts, *scalars, dtype), targets, slots)


def _check(
    table: Tensor, pos_ids: Tensor, parts: list[Tensor], targets: list[Tensor], first_kv: int, paging: Paging | None
) -> None:
    op = "rope_into"
    checks.floating(op, "table", table)
    if table.ndim != 2 or table.shape[1] % 2:
        raise ValueError(f"{op}: table must have shape (positions, an even number); got {tuple(table.shape)}")
    checks.indices(op, "pos_ids", pos_ids, table)
    if pos_ids.ndim != 1:
        raise ValueError(f"{op}: pos_ids must have one axis; got shape {tuple(pos_ids.shape)}")
    if paging is not None:
        paging.check(op, pos_ids)
    for i, (part, target) in enumerate(zip(parts, targets, strict=True)):
        name, out_name = ("q", "q_out") if i < first_kv else ("kv", "kv_out")
        checks.floating(op, name, part, table, 3)
        shape = pos_ids.shape[0], part.shape[1], table.shape[1] if i in (0, first_kv) else part.shape[2]
        checks.shape(op, name, part, shape)
        float8.check_target(op, out_name, target, part)
        checks.dtype(op, out_name, target, targets[0].dtype if targets[0].dtype in float8.DTYPES else part.dtype)
        if paging is not None and i >= first_kv:
            checks.shape(op, out_name, target, (*target.shape[:1], *targets[first_kv].shape[1:2], *shape[1:]))
        else:
            checks.shape(op, out_name, target, shape)


def _run(
    kernels: Any,
    table: Tensor,
    pos_ids: Tensor,
    parts: list[Tensor],
    targets: list[Tensor],
    paging: Paging | None,
    *scalars: Any,
) -> None:
    indices = [(x if x.itemsize >= 4 else x.int()).contiguous() for x in (pos_ids, *(paging or ()))]
    parts, targets = [unit_stride(x) for x in parts], [float8.for_kernels(x) for x in targets]
    kernels.rope_into(unit_stride(table), *indices, *[None] * (5 - len(indices)), parts, targets, *scalars)


@primitive(
    "rope_into(Tensor table, Tensor pos_ids, Tensor[] parts, int first_kv, bool interleaved, float q_scale,"
    " float kv_scale, ScalarType? dtype) -> Tensor[]"
)
def forward(kernels: Any, table: Tensor, pos_ids: Tensor, parts: list[Tensor], *others: Any) -> list[Tensor]:
    """Into new tensors, for `torch.compile` and for targets that the kernels cannot write."""
    targets = [part.new_empty(part.shape, dtype=others[-1]) for part in parts]
    _run(kernels, table, pos_ids, parts, targets, None, *others[:-1])
    return targets
