"""The gated delta rule as the plain recurrence."""

import torch
from torch import Tensor

from tilewright._kernels.sequences import membership
from tilewright._runtime.layout import without_autocast


def normalized(x: Tensor) -> Tensor:
    return x * (x.square().sum(-1, keepdim=True) + 1e-6).rsqrt()


def _advance(state: Tensor, q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor) -> tuple[Tensor, Tensor]:
    state, k = state * g.exp()[..., None, None], k[..., None, :]
    with without_autocast(state):
        state = state + k.mT @ (beta[..., None, None] * (v[..., None, :] - k @ state))
        return state, (q[..., None, :] @ state).squeeze(-2)


def gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    *,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    return_state: bool = False,
    normalize_qk: bool = False,
    cu_seqlens: Tensor | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    dtype, wide = v.dtype, torch.promote_types(v.dtype, torch.float32)
    (states, tokens, heads, width), key_width = v.shape, k.shape[-1]
    inputs = [x.to(wide) for x in (q, k, v, g, beta)]
    if cu_seqlens is not None:
        states, member = cu_seqlens.shape[0] - 1, membership("gated_delta_rule", cu_seqlens, tokens)
        inputs = [x.where(member.inside.view(-1, *[1] * (x.ndim - 2)), 0) for x in inputs]
    q, k, v, g, beta = inputs
    if normalize_qk:
        q, k = normalized(q), normalized(k)
    q = q * (max(key_width, 1) ** -0.5 if scale is None else scale)
    q, k = (x.repeat_interleave(heads // max(x.shape[2], 1), 2) for x in (q, k))
    initial = v.new_zeros(states, heads, key_width, width) if initial_state is None else initial_state.to(wide)

    steps = zip(*(x.unbind(1) for x in (q, k, v, g, beta)), strict=True)
    outputs = []
    if cu_seqlens is None:
        final = initial
        for step in steps:
            final, output = _advance(final, *step)
            outputs.append(output)
    else:
        final = initial.where((cu_seqlens[1:] == cu_seqlens[:-1]).view(-1, 1, 1, 1), 0)
        state = initial[:1]
        for t, step in enumerate(steps if states else ()):
            sequence, inside = member.sequence[t : t + 1], member.inside[t]
            state = initial[sequence].where(member.before[t] == 0, state).where(inside, 0)
            state, output = _advance(state, *step)
            final = final.index_add(0, sequence, state.where(member.after[t] == 0, 0))
            outputs.append(output)
    # Without a step, an empty sum keeps every input in the graph.
    out = torch.stack(outputs, 1) if outputs else v + sum(x[:0].sum() for x in (q, k, g, beta, initial))
    if cu_seqlens is not None:
        out, final = (x * torch.where(member.valid, 1.0, torch.nan) for x in (out, final))
    # A copy, which the caller may change: the last step's backward reads the state.
    return (out.to(dtype), final.clone()) if return_state else out.to(dtype)
