"""RoPE for serving in plain PyTorch."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from tilewright._kernels.formats import float8
from tilewright._ops.rope_into.indices import Paging, look_up, refuse_any


def checked_slots(table: Tensor, pos_ids: Tensor, paging: Paging | None, caches: Sequence[Tensor]) -> Tensor | None:
    """Where the tokens go in the caches. It raises for any bad index that `refuse_any` can see."""
    length, pos_ids = table.shape[0], pos_ids.long()
    name = "positions" if paging is None else "pos_ids"
    refuse_any("rope_into", name, (pos_ids < 0) | (pos_ids >= length), pos_ids, "be between 0 and {}", length - 1)
    return None if paging is None else paging.slots("rope_into", min(x.shape[0] for x in caches), caches[0].shape[1])


def write(results: Sequence[Tensor], targets: Sequence[Tensor], slots: Tensor | None) -> None:
    for result, target in zip(results, targets, strict=True):
        if slots is None or target.ndim == 3:
            target.copy_(result)
        elif result.numel() and target.numel():
            # So that no shape depends on the slots, a skipped token repeats one that is written, or else what is there.
            written = slots >= 0
            token = torch.arange(slots.shape[0], device=slots.device).where(written, written.int().argmax())
            page, row = slots[token].clamp(min=0) // target.shape[1], slots[token].clamp(min=0) % target.shape[1]
            target[page, row] = result[token].where(written.any(), target[page, row])


def _rotated(x: Tensor, angles: Tensor, interleaved: bool) -> Tensor:
    cos, sin = angles[:, None].unflatten(2, (2, angles.shape[1] // 2)).unbind(2)
    axis, shape = (3, (cos.shape[2], 2)) if interleaved else (2, (2, cos.shape[2]))
    a, b = x.unflatten(2, shape).unbind(axis)
    return torch.stack((a * cos - b * sin, b * cos + a * sin), axis).flatten(2)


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
    slots, angles, results = checked_slots(table, pos_ids, paging, kv_out), look_up(table, pos_ids, math.nan), []
    for parts, targets, scale in ((q, q_out, q_scale), (kv, kv_out, kv_scale)):
        wide = [part.to(torch.promote_types(part.dtype, torch.float32)) for part in parts]
        wide[0] = _rotated(wide[0], angles, interleaved)
        results += [float8.rounded(x * scale, target.dtype) for x, target in zip(wide, targets, strict=True)]
    write(results, [*q_out, *kv_out], slots)
