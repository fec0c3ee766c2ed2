"""A linear layer fused with cross-entropy or log-probabilities, so that the full logits never exist."""

from typing import Any

import torch
from torch import Tensor

from tilewright._kernels.cross_entropy import Formula, check_formula, check_target
from tilewright._ops.linear_cross_entropy import reference, sharded
from tilewright._ops.linear_cross_entropy.primitives import per_token, reduced
from tilewright._runtime import checks
from tilewright._runtime.layout import product_dtype
from tilewright._runtime.registry import Op

LINEAR_CROSS_ENTROPY = Op(
    "linear_cross_entropy",
    __name__,
    reference.linear_cross_entropy,
    sharded=sharded.linear_cross_entropy,
    vendor_part="products",
)
LINEAR_LOGPROBS = Op("linear_logprobs", __name__, reference.linear_logprobs, vendor_part="products")

_NOTHING_IGNORED = -(2**62)


@LINEAR_CROSS_ENTROPY.public
def linear_cross_entropy(
    input: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    *,
    linear_bias: Tensor | None = None,
    weight: Tensor | None = None,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    z_loss: float = 0.0,
    softcap: float | None = None,
    chunk_size: int | None = None,
) -> Tensor:
    """`cross_entropy(F.linear(input, linear_weight, linear_bias), target, ...)`, `chunk_size` tokens at a time.

    input: (..., H). linear_weight: (V, H). target: class indices (...), or probabilities (..., V). weight: (V,) class
    weights. For a mean or a sum the forward also computes the gradients, so call it under `torch.no_grad()` when only
    the value is wanted.
    """
    op = "linear_cross_entropy"
    chunk = _check_head(op, input, linear_weight, linear_bias, chunk_size)
    tokens, classes = tuple(input.shape[:-1]), linear_weight.shape[0]
    check_target(op, target, input, tokens, (*tokens, classes))
    if weight is not None:
        checks.shaped(op, "weight", weight, input, (classes,))
    formula = check_formula(op, ignore_index, reduction, label_smoothing, z_loss, softcap)

    tensors, grad = (input, linear_weight, linear_bias, target, weight), torch.is_grad_enabled()
    learned = grad and (target.requires_grad or (weight is not None and weight.requires_grad))
    route = LINEAR_CROSS_ENTROPY.choose(*tensors, unsupported="target or weight needs a gradient" if learned else "")
    if route.fallback:
        options = {"reduction": reduction, "label_smoothing": label_smoothing, "z_loss": z_loss, "softcap": softcap}
        layer = {"linear_bias": linear_bias, "chunk_size": chunk_size}
        return route.fallback(
            input, linear_weight, target, weight=weight, ignore_index=ignore_index, **layer, **options
        )
    if reduction == "none":
        return per_token(route, *tensors, product_dtype(input), chunk, op, False, *formula)[0]
    # As integers, since torch.jit.trace cannot record a list of booleans.
    wanted = [
        int(grad and tensor is not None and tensor.requires_grad) for tensor in (input, linear_weight, linear_bias)
    ]
    return reduced(route, *tensors, product_dtype(input), chunk, reduction == "mean", wanted, *formula)[0]


@LINEAR_LOGPROBS.public
def linear_logprobs(
    input: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    *,
    linear_bias: Tensor | None = None,
    temperature: float = 1.0,
    return_entropy: bool = False,
    chunk_size: int | None = None,
) -> Any:
    """Each target's log-probability under `softmax(F.linear(input, ...) / temperature)`, in float32.

    input: (..., H). linear_weight: (V, H). target: (...). With `return_entropy` the result is (log-probabilities,
    entropies). Both are differentiable; the backward computes the logits again.
    """
    op = "linear_logprobs"
    chunk = _check_head(op, input, linear_weight, linear_bias, chunk_size)
    checks.indices(op, "target", target, input)
    checks.shape(op, "target", target, input.shape[:-1])
    formula = Formula(_NOTHING_IGNORED, logit_scale=1 / checks.positive(op, "temperature", temperature))

    route = LINEAR_LOGPROBS.choose(input, linear_weight, linear_bias, target)
    if route.fallback:
        options = {"temperature": temperature, "return_entropy": return_entropy, "chunk_size": chunk_size}
        return route.fallback(input, linear_weight, target, linear_bias=linear_bias, **options)
    tensors = (input, linear_weight, linear_bias, target, None)
    losses, entropy, _ = per_token(route, *tensors, product_dtype(input), chunk, op, bool(return_entropy), *formula)
    return (-losses, entropy) if return_entropy else -losses


def _check_head(op: str, input: Tensor, weight: Tensor, bias: Tensor | None, chunk_size: int | None) -> int:
    checks.floating(op, "input", input, None, 1)
    checks.floating(op, "linear_weight", weight, input)
    if weight.ndim != 2 or weight.shape[1] != input.shape[-1] or weight.shape[0] == 0:
        expected = f"(at least one class, {input.shape[-1]})"
        raise ValueError(f"{op}: linear_weight must have shape {expected}; got {tuple(weight.shape)}")
    if bias is not None:
        checks.shaped(op, "linear_bias", bias, input, (weight.shape[0],))
    return 0 if chunk_size is None else checks.integer(op, "chunk_size", chunk_size, 1)
