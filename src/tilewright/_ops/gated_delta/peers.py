"""The delta rule as others compute it, with our signature."""

import inspect
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tilewright._ops.gated_delta import reference
from tilewright._testing.suite import Peer

_CHUNK = 64


def chunked(q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, **options: Any) -> Any:
    """The usual form in plain PyTorch, with a triangular system for each chunk. The state's products take v's dtype."""
    tokens, dtype, initial = v.shape[1], v.dtype, options.get("initial_state")
    if not (v.numel() and k.numel()):
        return reference.gated_delta_rule(q, k, v, g, beta, **options)
    if options.get("cu_seqlens") is not None:
        return _one_by_one(q, k, v, g, beta, **options)
    q, k = (reference.normalized(x.float()) if options.get("normalize_qk") else x.float() for x in (q, k))
    q = q * (k.shape[3] ** -0.5 if options.get("scale") is None else options["scale"])
    q, k = (x.repeat_interleave(v.shape[2] // x.shape[2], 2) for x in (q, k))
    q, k, v, g, beta = (
        F.pad(x.float().transpose(1, 2), (0, 0, 0, -tokens % _CHUNK)).unflatten(2, (-1, _CHUNK))
        for x in (q, k, v, g[..., None], beta[..., None])
    )
    # Each stretch's decay is summed by itself: a difference of running sums would cancel.
    decay, kept = g.expand(*g.shape[:-1], _CHUNK).tril(-1).cumsum(3).exp().tril(), g.cumsum(3).exp()
    system, right = beta * (k @ k.mT) * decay, beta * torch.cat((v, k * kept), -1)
    solved = torch.linalg.solve_triangular(system, right, upper=False, unitriangular=True)
    u, w = solved[..., : v.shape[-1]], solved[..., v.shape[-1] :]
    parts = u, w, q * kept, (q @ k.mT) * decay, k.mT * decay[..., -1:, :], kept[..., -1:, :]
    state = v.new_zeros(*v.shape[:2], k.shape[-1], v.shape[-1]) if initial is None else initial.float()
    outputs = []
    with torch.autocast(v.device.type, dtype) if dtype.itemsize == 2 else nullcontext():
        for values, reads, queries, scores, writes, left in zip(*(x.unbind(2) for x in parts), strict=True):
            values = values - reads @ state
            outputs.append(queries @ state + scores @ values)
            state = left * state + writes @ values
    out = torch.cat(outputs, 2)[:, :, :tokens].transpose(1, 2).to(dtype)
    return (out, state) if options.get("return_state") else out


def _one_by_one(*inputs: Tensor, cu_seqlens: Tensor, initial_state: Any = None, **options: Any) -> Any:
    bounds, v = cu_seqlens.tolist(), inputs[2]
    if len(bounds) == 1:
        return reference.gated_delta_rule(*inputs, cu_seqlens=cu_seqlens, initial_state=initial_state, **options)
    sequences = zip(*(x.tensor_split(bounds, 1)[1:-1] for x in inputs), strict=True)
    initials = [None] * (len(bounds) - 1) if initial_state is None else initial_state.split(1)
    alone: Any = options | {"return_state": True}
    results = [chunked(*each, initial_state=state, **alone) for each, state in zip(sequences, initials, strict=True)]
    outputs, finals = zip(*results, strict=True)
    out = F.pad(torch.cat(outputs, 1), (0, 0, 0, 0, bounds[0], v.shape[1] - bounds[-1]))
    return (out, torch.cat(finals)) if options.get("return_state") else out


def _adapted(chunk: Callable[..., Any], recurrent: Callable[..., Any], *, groups: bool) -> Callable[..., Any]:
    """From the signature that flash-linear-attention and transformers share."""

    def rule(
        q: Tensor,
        k: Tensor,
        v: Tensor,
        g: Tensor,
        beta: Tensor,
        *,
        return_state: bool = False,
        normalize_qk: bool = False,
        **options: Any,
    ) -> Any:
        if not groups and v.shape[2] != q.shape[2]:
            q, k = (x.repeat_interleave(v.shape[2] // x.shape[2], 2) for x in (q, k))
        options |= {"output_final_state": return_state, "use_qk_l2norm_in_kernel": normalize_qk}
        out, final = (recurrent if q.shape[1] == 1 else chunk)(q, k, v, g=g, beta=beta, **options)
        return (out, final) if return_state else out

    return rule


def _flash_linear_attention() -> Callable[..., Any]:
    from fla.ops.gated_delta_rule import chunk_gated_delta_rule, fused_recurrent_gated_delta_rule

    return _adapted(chunk_gated_delta_rule, fused_recurrent_gated_delta_rule, groups=True)


def _transformers() -> Callable[..., Any]:
    from transformers.models.qwen3_5 import modeling_qwen3_5 as qwen

    # Their decorators would hand the call to flash-linear-attention.
    functions = map(inspect.unwrap, (qwen.torch_chunk_gated_delta_rule, qwen.torch_recurrent_gated_delta_rule))
    return _adapted(*functions, groups=False)


PEERS = [Peer("fla", _flash_linear_attention), Peer("transformers", _transformers, ("cpu",))]
