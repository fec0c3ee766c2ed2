"""The cross-entropy of a recipe for logits."""

from typing import Any

from torch import Tensor

from tilewright._models.head_layer import parts_of, update_of
from tilewright._models.head_recipe import Recipe
from tilewright._models.observers import unobserved
from tilewright._models.quantized_weight import PackedWeight
from tilewright._ops.linear_cross_entropy import head_loss
from tilewright._runtime.layout import product_dtype


def fused_loss(layer: Any, recipe: Recipe, target: Tensor, **options: Any) -> Tensor | None:
    """With `head_loss`'s options; None if that cannot serve them."""
    parts = parts_of(layer)
    if parts is None or (parts.adapters and options.get("reduction") == "none"):
        return None
    if unobserved(layer):
        return _loss(layer, recipe, recipe.rows, target, options)

    # FSDP2's hooks gather the weight and reduce its gradient, so the loss runs between them, in the layer's place.
    # They round a real result to the policy's output dtype, and leave a complex one alone.
    try:
        layer.forward = lambda rows: _loss(layer, recipe, rows, target, options) + 0j
        return layer(recipe.rows).real.clone()
    finally:
        vars(layer).pop("forward", None)


def _loss(layer: Any, recipe: Recipe, rows: Tensor, target: Tensor, options: dict[str, Any]) -> Tensor:
    parts: Any = parts_of(layer)  # only now are the adapters' weights gathered
    rows, scaling = rows.reshape(-1, rows.shape[-1]), recipe.scaling
    divisor = scaling.divisor / scaling.multiplier
    weight, bias, update = parts.layer.weight, parts.layer.bias, update_of(parts.adapters, rows, divisor)
    weight = weight.to(product_dtype(rows)) if type(weight) is PackedWeight else weight  # expanded only once
    if recipe.classes != weight.shape[0]:
        weight, bias = weight[: recipe.classes], None if bias is None else bias[: recipe.classes]
        update = None if update is None else update._replace(up=update.up[: recipe.classes])
    if recipe.bias is not None:
        bias = recipe.bias if bias is None else bias + recipe.bias
    if divisor != 1:
        rows, bias = rows / divisor, None if bias is None else bias / divisor
    return head_loss(rows, weight, target, linear_bias=bias, softcap=scaling.softcap, update=update, **options)
