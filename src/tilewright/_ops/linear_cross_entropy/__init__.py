"""A linear layer fused with cross-entropy or log-probabilities, so that the full logits never exist."""

from typing import Any, NamedTuple

from torch import Tensor

from tilewright._kernels.cross_entropy import Formula, check_formula, check_target
from tilewright._ops.linear_cross_entropy import one_chunk, reference, sharded
from tilewright._ops.linear_cross_entropy.chunks import Head, check_chunk_size, check_cooled, check_head
from tilewright._ops.linear_cross_entropy.counted import Counted, gather, scatter
from tilewright._ops.linear_cross_entropy.primitives import PerToken, Reduced, per_token, reduced
from tilewright._runtime import boundary, checks
from tilewright._runtime.layout import product_dtype
from tilewright._runtime.primitive import wants_gradients
from tilewright._runtime.registry import Op, Route

LINEAR_CROSS_ENTROPY = Op(
    "linear_cross_entropy",
    __name__,
    reference.linear_cross_entropy,
    sharded=sharded.linear_cross_entropy,
    vendor_part="products",
)
LINEAR_LOGPROBS = Op("linear_logprobs", __name__, reference.linear_logprobs, vendor_part="products")
LORA_CROSS_ENTROPY = Op("lora_cross_entropy", __name__, reference.lora_cross_entropy, vendor_part="products")
LORA_CROSS_ENTROPY.internal = True


class Update(NamedTuple):
    """What adapters add to a head's logits: `low @ up.T`."""

    low: Tensor  # (tokens, rank)
    up: Tensor  # (classes, rank)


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
    weights. The products skip ignored tokens. For a mean or a sum the forward also computes the gradients, so call it
    under `torch.no_grad()` when only the value is wanted.
    """
    options: dict[str, Any] = {"reduction": reduction, "label_smoothing": label_smoothing, "z_loss": z_loss}
    options |= {"ignore_index": ignore_index, "softcap": softcap, "chunk_size": chunk_size}
    return _cross_entropy(input, linear_weight, target, linear_bias=linear_bias, weight=weight, **options)


@LORA_CROSS_ENTROPY.public
def lora_cross_entropy(
    input: Tensor, linear_weight: Tensor, target: Tensor, low: Tensor, up: Tensor, **options: Any
) -> Tensor:
    """`head_loss` with an `Update`, as a mean or a sum. input: (tokens, H)."""
    return _cross_entropy(input, linear_weight, target, update=Update(low, up), **options)


def _cross_entropy(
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
    counted: Counted | None = None,
    update: Update | None = None,
) -> Tensor:
    """`linear_cross_entropy`, for a caller that may have counted the tokens already."""
    op = LINEAR_CROSS_ENTROPY if update is None else LORA_CROSS_ENTROPY
    check_head(op.name, input, linear_weight, linear_bias)
    chunk, tokens, classes = check_chunk_size(op.name, chunk_size), input.shape[:-1], linear_weight.shape[0]
    check_target(op.name, target, input, tuple(tokens), (*tokens, classes))
    if weight is not None:
        checks.shaped(op.name, "weight", weight, input, (classes,))
    formula = check_formula(op.name, ignore_index, reduction, label_smoothing, z_loss, softcap)
    low, up = update or (None, None)
    if update is not None:
        checks.one_of(op.name, "reduction", reduction, ("mean", "sum"))
        checks.shaped(op.name, "low", low, input, (tokens.numel(), update.up.shape[-1]))
        checks.shaped(op.name, "up", up, input, (classes, update.low.shape[-1]))

    unsupported = "target or weight needs a gradient" if any(wants_gradients(target, weight)) else ""
    route = op.choose(input, linear_weight, linear_bias, low, up, target, weight, unsupported=unsupported)
    if route.fallback:
        options: dict[str, Any] = {"reduction": reduction, "label_smoothing": label_smoothing, "z_loss": z_loss}
        options |= {"ignore_index": ignore_index, "softcap": softcap, "chunk_size": chunk_size}
        layer = (input, linear_weight, target, *(update or ()))
        return route.fallback(*layer, linear_bias=linear_bias, weight=weight, **options)

    rows = None if target.is_floating_point() else (counted or Counted(target.long() != ignore_index)).rows(input)
    if rows is not None:
        input, target, low = gather(rows, input), target.take(rows), low if low is None else gather(rows, low)
    layer = input, linear_weight, linear_bias
    if reduction == "none":
        return scatter(rows, _per_token(route, layer, target, weight, chunk, formula).losses, tokens)
    return _reduced(route, (*layer, low, up), target, weight, chunk, formula, mean=reduction == "mean").loss


head_loss = boundary.guarded(LINEAR_CROSS_ENTROPY.name, _cross_entropy)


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
    ignore_index: int = -100,
    softcap: float | None = None,
) -> Any:
    """Each target's log-probability under `softmax(F.linear(input, ...) / temperature)`, in float32.

    input: (..., H). linear_weight: (V, H). target: (...). With `return_entropy` the result is (log-probabilities,
    entropies), both differentiable. An ignored token gives 0, and the products skip it. `softcap` maps the logits to
    `softcap * tanh(logits / softcap)` before the temperature divides them.
    """
    op = LINEAR_LOGPROBS.name
    formula = _check_logprobs(op, input, linear_weight, linear_bias, target, temperature, softcap, ignore_index)
    chunk, tokens = check_chunk_size(op, chunk_size), input.shape[:-1]

    route = LINEAR_LOGPROBS.choose(input, linear_weight, linear_bias, target)
    if route.fallback:
        options = {"temperature": temperature, "ignore_index": ignore_index, "softcap": softcap}
        return route.fallback(
            input, linear_weight, target, linear_bias=linear_bias, return_entropy=return_entropy, **options
        )
    if (rows := Counted(target.long() != ignore_index).rows(input)) is not None:
        input, target = gather(rows, input), target.take(rows)
    layer = input, linear_weight, linear_bias
    found: Any = _per_token(route, layer, target, None, chunk, formula, entropy=bool(return_entropy))
    logprobs = scatter(rows, -found.losses, tokens)
    return (logprobs, scatter(rows, found.entropy, tokens)) if return_entropy else logprobs


def token_values(
    layer: tuple[Tensor, Tensor, Tensor | None],
    target: Tensor,
    temperature: float,
    softcap: float | None,
    *,
    entropy: bool,
    metrics: bool,
    summed: bool,
) -> PerToken | Reduced | None:
    """`linear_logprobs` of (tokens, H) rows that all count, with what a trainer logs; None if no kernel can serve.

    With `summed`, only the sum of the losses has a gradient, which saves a trained head one product.
    """
    op = LINEAR_CROSS_ENTROPY if summed else LINEAR_LOGPROBS
    boundary.check_storage(op.name, "each input and parameter", (*layer, target))
    formula = _check_logprobs(op.name, *layer, target, temperature, softcap, -100)
    if (route := op.choose(*layer, target)).fallback:
        return None
    if summed:
        return _reduced(route, (*layer, None, None), target, None, 0, formula, mean=False, metrics=entropy or metrics)
    return _per_token(route, layer, target, None, 0, formula, entropy=entropy, metrics=metrics)


def _check_logprobs(
    op: str, input: Any, weight: Any, bias: Any, target: Any, temperature: Any, softcap: Any, ignore_index: Any
) -> Formula:
    check_head(op, input, weight, bias)
    checks.indices(op, "target", target, input)
    checks.shape(op, "target", target, input.shape[:-1])
    scale = 1 / checks.positive(op, "temperature", temperature)
    cap = 0.0 if softcap is None else check_cooled(op, "softcap", softcap, scale)
    return Formula(checks.integer(op, "ignore_index", ignore_index), softcap=cap, logit_scale=scale)


def _reduced(
    route: Route,
    layer: tuple[Any, ...],
    target: Tensor,
    weight: Tensor | None,
    chunk: int,
    formula: Formula,
    *,
    mean: bool,
    metrics: bool = False,
) -> Reduced:
    input, linear_weight, bias, low, up = layer
    head = Head(input, linear_weight, bias, product_dtype(input), chunk, low, up)
    if one_chunk.suits(head, target, weight, formula):
        *found, _, _ = one_chunk.reduced(route, input, linear_weight, target, route.op.name, mean, metrics, *formula)
        return Reduced(*found)
    options = head.dtype, chunk, route.op.name, mean, metrics, wants_gradients(*layer)
    return Reduced(*reduced(route, *layer, target, weight, *options, *formula))


def _per_token(
    route: Route,
    layer: tuple[Any, ...],
    target: Tensor,
    weight: Tensor | None,
    chunk: int,
    formula: Formula,
    *,
    entropy: bool = False,
    metrics: bool = False,
) -> PerToken:
    options = product_dtype(layer[0]), chunk, route.op.name, entropy, metrics, wants_gradients(*layer) == [1, 0, 0]
    return PerToken(*per_token(route, *layer, target, weight, *options, *formula))
