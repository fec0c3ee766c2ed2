"""Logits as a formula of the head's input, and what each of a tensor's methods does to that formula."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor


class Scaling(NamedTuple):
    """x times `multiplier / divisor`, and then `softcap * tanh(x / softcap)`.

    The two stay apart so that a cap's own division and product cancel exactly.
    """

    multiplier: float = 1.0
    divisor: float = 1.0
    softcap: float | None = None

    def after(self, method: str, number: Any = None) -> "Scaling | None":
        """None if the result has no such form."""
        if method == "tanh":
            return Scaling(self.multiplier, self.divisor, 1.0) if self.softcap is None else None
        if method == "neg":
            return Scaling(-self.multiplier, self.divisor, self.softcap)
        if not isinstance(number, (int, float)) or not 0 < abs(number) < 1e30:
            return None
        multiplier, divisor, cap = self.multiplier, self.divisor, self.softcap
        if method == "mul":
            return Scaling(multiplier * number, divisor, None if cap is None else cap * abs(number))
        return Scaling(multiplier, divisor * number, None if cap is None else cap / abs(number))


class Recipe(NamedTuple):
    """`scaling` of `head(rows)[..., :classes] + bias`."""

    rows: Tensor
    classes: int
    dtype: torch.dtype
    bias: Tensor | None = None
    scaling: Scaling = Scaling()

    def but(self, **changes: Any) -> "Recipe":
        """`_replace`, whose result PyTorch 2.11's compiler cannot carry over a graph break."""
        values: list[Any] = [changes.get(name, value) for name, value in zip(Recipe._fields, self, strict=True)]
        return Recipe(*values)

    def blank(self) -> Tensor:
        """With the logits' shape, dtype and device, and the memory of one."""
        return self.rows.new_empty((), dtype=self.dtype).expand(*self.rows.shape[:-1], self.classes)

    def finish(self, product: Tensor) -> Tensor:
        """The logits, given `head(rows)`."""
        logits, (multiplier, divisor, cap) = product[..., : self.classes].to(self.dtype), self.scaling
        logits = (logits if self.bias is None else logits + self.bias) * (multiplier / divisor)
        return logits if cap is None else (logits / cap).tanh() * cap


# Each of these takes a method's arguments, and gives None if the result has no recipe.


def _scaled(method: str) -> Callable[..., Recipe | None]:
    def step(recipe: Recipe, *args: Any, **options: Any) -> Recipe | None:
        scaling = None if options or len(args) > 1 else recipe.scaling.after(method, *args)
        return None if scaling is None else recipe.but(scaling=scaling)

    return step


def _add(recipe: Recipe, *args: Any, **options: Any) -> Recipe | None:
    bias, scaling = args[0] if len(args) == 1 and not options else None, recipe.scaling
    if not isinstance(bias, Tensor) or scaling.softcap is not None or bias.device != recipe.rows.device:
        return None
    if not (0 < bias.ndim <= recipe.rows.ndim and bias.shape[-1] == bias.numel() == recipe.classes):
        return None
    if not bias.is_floating_point() or (bias.dtype == torch.float64 and recipe.dtype != torch.float64):
        return None
    dtype, bias = torch.promote_types(recipe.dtype, bias.dtype), bias.reshape(-1)
    if scaling.multiplier != scaling.divisor:
        bias = bias.to(torch.promote_types(dtype, torch.float32)) * (scaling.divisor / scaling.multiplier)
    return recipe.but(dtype=dtype, bias=bias if recipe.bias is None else recipe.bias + bias)


def _to(recipe: Recipe, *args: Any, **options: Any) -> Recipe | None:
    moved = recipe.rows.new_empty(0, dtype=recipe.dtype).to(*args, **options)
    if moved.device != recipe.rows.device or "copy" in options or len(args) > 2:
        return None
    if moved.dtype == recipe.dtype:
        return recipe
    return recipe.but(dtype=moved.dtype) if moved.dtype in (torch.float32, recipe.rows.dtype) else None


def _reshape(recipe: Recipe, *shape: Any, **options: Any) -> Recipe | None:
    shape = tuple(shape[0]) if len(shape) == 1 and isinstance(shape[0], (tuple, list)) else shape
    if options or not shape or shape[-1] != recipe.classes:
        return None
    return recipe.but(rows=recipe.rows.reshape(*shape[:-1], recipe.rows.shape[-1]))


def _flatten(recipe: Recipe, start_dim: int = 0, end_dim: int = -1) -> Recipe | None:
    keeps_classes = end_dim not in (-1, recipe.rows.ndim - 1)
    return recipe.but(rows=recipe.rows.flatten(start_dim, end_dim)) if keeps_classes else None


def _index(recipe: Recipe, key: Any) -> Recipe | None:
    key, axes, has_ellipsis = key if type(key) is tuple else (key,), 0, False
    for each in key:
        if isinstance(each, Tensor) and each.dtype in (torch.bool, torch.int64):
            axes += each.ndim if each.dtype == torch.bool else 1
        elif type(each) is slice or type(each) is int:
            axes += 1
        elif each is ...:
            has_ellipsis = True
        else:
            return None
    if axes < recipe.rows.ndim and (not has_ellipsis or key[-1] is ...):
        return recipe.but(rows=recipe.rows[key])
    last = key[-1]
    if type(last) is not slice or last.start not in (None, 0) or last.step is not None:
        return None
    if last.stop is not None and not (type(last.stop) is int and last.stop > 0):
        return None
    classes = recipe.classes if last.stop is None else min(last.stop, recipe.classes)
    bias = None if recipe.bias is None else recipe.bias[:classes]
    return recipe.but(rows=recipe.rows[(*key[:-1], slice(None))], classes=classes, bias=bias)


STEPS: dict[str, Callable[..., Recipe | None]] = {
    **{method: _scaled(method) for method in ("mul", "div", "neg", "tanh")},
    "add": _add,
    "to": _to,
    "float": lambda recipe: _to(recipe, torch.float32),
    "contiguous": lambda recipe, **options: None if options else recipe,
    "view": _reshape,
    "reshape": _reshape,
    "flatten": _flatten,
    "__getitem__": _index,
}


def is_view(method: str) -> bool:
    return method in ("view", "reshape", "flatten", "__getitem__")
