"""The norm of DTensor gradients, from their local shards and one collective for each mesh."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from tilewright._ops.clip.reference import combine
from tilewright._runtime.torch_internals import flatten_mesh


def mesh_norms(grads: Sequence[Any], p: float, local_norm: Callable[[list[Tensor]], Tensor]) -> list[Tensor]:
    """The norm of the gradients on each mesh, the same on all of its ranks."""
    from torch.distributed.tensor import Replicate

    meshes: dict[Any, dict[int, list[Tensor]]] = {}
    for grad in grads:
        mesh = grad.device_mesh
        if any(placement.is_partial() for placement in grad.placements):
            grad = grad.redistribute(
                placements=[Replicate() if each.is_partial() else each for each in grad.placements]
            )
        copies = math.prod(mesh.size(axis) for axis, each in enumerate(grad.placements) if each.is_replicate())
        meshes.setdefault(mesh, {}).setdefault(copies, []).append(grad.to_local())

    norms = []
    for mesh, by_copies in meshes.items():
        # Every copy of a replicated shard joins the sum, so each counts for its share.
        norm = combine([local_norm(shards) / copies ** (1 / p) for copies, shards in by_copies.items()], p)
        gathered = [torch.empty_like(norm) for _ in range(mesh.size())]
        dist.all_gather(gathered, norm, group=(mesh if mesh.ndim == 1 else flatten_mesh(mesh)).get_group())
        norms.append(combine(gathered, p))
    return norms
