"""Serving DTensors by running an op on each rank's local parts."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from tilewright._runtime.registry import OPS, is_dtensor
from tilewright._runtime.torch_internals import is_pending_collective


def mesh_of(op: str, *values: Any) -> Any:
    mesh, *others = (value.device_mesh for value in values if is_dtensor(value))
    for other in others:
        if other != mesh:
            raise ValueError(f"{op}: the DTensors must be on one device mesh; got {mesh} and {other}")
    return mesh


def split_axis(placement: Any, ndim: int) -> int | None:
    """The tensor axis that this placement splits, if any."""
    return placement.dim % ndim if hasattr(placement, "dim") else None


def common_placements(tensors: Sequence[Any], axes: int) -> list[Any]:
    """For each mesh axis, the first of the tensors' splits that lies in their leading `axes` axes, or else none."""
    from torch.distributed.tensor import Replicate

    ndim = tensors[0].ndim
    return [
        next((each for each in choices if split_axis(each, ndim) in range(axes)), Replicate())
        for choices in zip(*(tensor.placements for tensor in tensors), strict=True)
    ]


def local_part(tensor: Any, placements: Sequence[Any], work: Sequence[Any]) -> Any:
    """This rank's part of `tensor`, or None for None.

    `work` says how the computation is split. Where it is and the tensor is not, each rank's gradient is one term.
    """
    from torch.distributed.tensor import Partial

    if tensor is None:
        return None
    gradient = [
        Partial() if own.is_replicate() and not split.is_replicate() else own
        for own, split in zip(placements, work, strict=True)
    ]
    return tensor.redistribute(placements=placements).to_local(grad_placements=gradient)


def whole(tensor: Any, work: Sequence[Any]) -> Any:
    """All of `tensor` on each rank."""
    from torch.distributed.tensor import Replicate

    return local_part(tensor, [Replicate()] * len(work), work)


def assemble(part: Tensor, mesh: Any, placements: Sequence[Any], shape: Sequence[int]) -> Any:
    """The DTensor of these parts. Its shape is stated because shards may be uneven."""
    from torch.distributed.tensor import DTensor

    stride = torch.empty(shape, device="meta").stride()
    return DTensor.from_local(part.contiguous(), mesh, placements, shape=torch.Size(shape), stride=stride)


def arrived(tensor: Any) -> Any:
    """A plain tensor in place of the pending result of a collective, for code that calls kernels directly."""
    return tensor.wait() if is_pending_collective(tensor) else tensor


def row_wise(op: str, inputs: int = 1) -> Callable[..., Any]:
    """`Op(sharded=...)` for an op over the last axis of its first `inputs` arguments. Other tensors are parameters."""

    def call(*args: Any, **options: Any) -> Any:
        mesh, x = mesh_of(op, *args), args[0]
        placements = common_placements(args[:inputs], x.ndim - 1)
        parts = [local_part(tensor, placements, placements) for tensor in args[:inputs]]
        rest = [whole(value, placements) if is_dtensor(value) else value for value in args[inputs:]]
        # Columns are gathered for the op; splitting the result again needs no communication.
        final = [
            own if used.is_replicate() and not own.is_partial() else used
            for own, used in zip(x.placements, placements, strict=True)
        ]

        def finish(part: Tensor) -> Tensor:
            result = assemble(part, mesh, placements, (*x.shape[:-1], part.shape[-1]))
            return result if final == placements else result.redistribute(placements=final)

        results = OPS[op].function(*parts, *rest, **options)
        return tuple(map(finish, results)) if isinstance(results, tuple) else finish(results)

    return call
