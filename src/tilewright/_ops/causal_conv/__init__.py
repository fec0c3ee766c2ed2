"""A short causal convolution of each channel over the tokens."""

from typing import Any

from torch import Tensor

from tilewright._ops.causal_conv import reference
from tilewright._runtime import checks
from tilewright._runtime.registry import Op

CAUSAL_CONV1D = Op("causal_conv1d", __name__, reference.causal_conv1d, replays=True)


@CAUSAL_CONV1D.public
def causal_conv1d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    activation: str | None = None,
    initial_state: Tensor | None = None,
    return_state: bool = False,
    cu_seqlens: Tensor | None = None,
) -> Any:
    """`activation(bias + Σ weight[:, j] * x[:, t - (W - 1) + j])` for each token t, in `x`'s dtype and rounded once.

    x: (B, S, C). weight: (C, W), its last column on the current token. bias: (C,). activation: None or "silu".
    A state is the last W - 1 inputs, (B, W - 1, C), oldest first; without `initial_state` they are zeros.
    `return_state` gives `(y, final_state)`, the latter in `initial_state`'s dtype, or else `x`'s.
    With `cu_seqlens`, B is 1, sequence i is the tokens from `cu_seqlens[i]` to `cu_seqlens[i + 1]`, there is a state
    for each sequence, and a token in none gives zeros.
    """
    _check_arguments(x, weight, bias, activation, initial_state, cu_seqlens)
    route = CAUSAL_CONV1D.choose(x, weight, bias, initial_state, cu_seqlens, unsupported="it has no kernels")
    assert route.fallback
    options = {"initial_state": initial_state, "return_state": return_state, "cu_seqlens": cu_seqlens}
    return route.fallback(x, weight, bias, activation=activation, **options)


def _check_arguments(x: Any, weight: Any, bias: Any, activation: Any, initial_state: Any, cu_seqlens: Any) -> None:
    op = CAUSAL_CONV1D.name
    checks.floating(op, "x", x)
    if x.ndim != 3:
        raise ValueError(f"{op}: x must have shape (batch, tokens, channels); got {tuple(x.shape)}")
    sequences, _, channels = x.shape
    checks.floating(op, "weight", weight, x)
    if weight.ndim != 2 or weight.shape[0] != channels or weight.shape[1] < 1:
        got = tuple(weight.shape)
        raise ValueError(f"{op}: weight must have shape ({channels}, width), with a width of at least 1; got {got}")
    if bias is not None:
        checks.shaped(op, "bias", bias, x, (channels,))
    checks.one_of(op, "activation", activation, (None, "silu"))
    if cu_seqlens is not None:
        checks.indices(op, "cu_seqlens", cu_seqlens, x)
        if cu_seqlens.ndim != 1 or cu_seqlens.shape[0] < 1:
            raise ValueError(f"{op}: cu_seqlens must have shape (sequences + 1,); got {tuple(cu_seqlens.shape)}")
        if sequences != 1:
            raise ValueError(f"{op}: with cu_seqlens, x must have a batch of 1; got shape {tuple(x.shape)}")
        sequences = cu_seqlens.shape[0] - 1
    if initial_state is not None:
        checks.shaped(op, "initial_state", initial_state, x, (sequences, weight.shape[1] - 1, channels))
