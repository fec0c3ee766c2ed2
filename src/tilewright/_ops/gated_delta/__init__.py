"""The gated delta rule: linear attention whose state decays, and is corrected by each token."""

from typing import Any

import torch
from torch import Tensor

from tilewright._kernels.sequences import count_states
from tilewright._ops.gated_delta import primitives, reference
from tilewright._runtime import checks
from tilewright._runtime.layout import product_dtype
from tilewright._runtime.primitive import wants_gradients
from tilewright._runtime.registry import Op

# Only its primitives replay: the dtype depends on autocast, which no signature shows.
GATED_DELTA_RULE = Op("gated_delta_rule", __name__, reference.gated_delta_rule, matrix_units=True)
_WIDEST_KEYS = 256  # on a GPU, where a state's columns stay in registers


@GATED_DELTA_RULE.public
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
) -> Any:
    """For each token, S ← exp(g) S, then S ← S + β k (v - Sᵀk)ᵀ, and the output is `scale` Sᵀq.

    q, k: (B, S, H, K). v: (B, S, Hv, V), with Hv a multiple of H. g, the logarithm of the decay, and beta: (B, S, Hv).
    The state is float32, (B, Hv, K, V), and starts at zero by default. `scale` is K^-½ by default. `normalize_qk`
    divides q and k by sqrt(|x|² + 1e-6) first. With `cu_seqlens`, B is 1 and each sequence has a state.

    Returns (B, S, Hv, V), and with `return_state` also the final state.
    """
    op = "gated_delta_rule"
    q, k, v = _operands(op, q, k, v)
    checks.shaped(op, "g", g, q, v.shape[:3])
    checks.shaped(op, "beta", beta, q, v.shape[:3])
    states, key_width = count_states(op, "q", q, cu_seqlens), q.shape[3]
    if initial_state is not None:
        checks.shaped(op, "initial_state", initial_state, q, (states, v.shape[2], key_width, v.shape[3]))
    scale = max(key_width, 1) ** -0.5 if scale is None else checks.number(op, "scale", scale)

    too_wide = key_width > _WIDEST_KEYS and not q.is_cpu
    unsupported = f"the GPU kernels take keys of up to {_WIDEST_KEYS} elements" if too_wide else ""
    route = GATED_DELTA_RULE.choose(q, k, v, g, beta, initial_state, unsupported=unsupported)
    if route.fallback:
        options = {"return_state": return_state, "normalize_qk": normalize_qk, "cu_seqlens": cu_seqlens}
        return route.fallback(q, k, v, g, beta, scale=scale, initial_state=initial_state, **options)
    initial = None if initial_state is None else initial_state.float()
    keep = route.backend == "triton" and any(wants_gradients(q, k, v, g, beta, initial))
    flags = bool(normalize_qk), bool(return_state), keep
    out, final, _ = primitives.forward(route, q, k, v, g, beta, initial, cu_seqlens, scale, *flags)
    return (out, final) if return_state else out


def _operands(op: str, q: Any, k: Any, v: Any) -> tuple[Tensor, Tensor, Tensor]:
    """Checked, and in the dtype of their products."""
    for name, x in (("q", q), ("k", k), ("v", v)):
        checks.floating(op, name, x, q)
        if x.ndim != 4:
            raise ValueError(f"{op}: {name} must have shape (batch, tokens, heads, width); got {tuple(x.shape)}")
    checks.shape(op, "k", k, q.shape)
    checks.shape(op, "v", v, (*q.shape[:2], *v.shape[2:]))
    if v.shape[2] != q.shape[2] and (not q.shape[2] or not v.shape[2] or v.shape[2] % q.shape[2]):
        raise ValueError(f"{op}: v's heads must be a multiple of q's {q.shape[2]}; got {v.shape[2]}")
    dtype: torch.dtype = product_dtype(q)
    for name, x in (("k", k), ("v", v)):
        if product_dtype(x) != dtype:
            checks.dtype(op, name, x, dtype)
    return q.to(dtype), k.to(dtype), v.to(dtype)
