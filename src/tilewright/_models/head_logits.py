"""Logits that are not computed yet: the head's input, and what was done to its result since.

A cross-entropy of them needs no logits. Anything that cannot be noted gets the real ones, by the calls that the model
made, so the values are the stock model's either way.
"""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from tilewright._models.head_loss import fused_loss
from tilewright._models.head_recipe import STEPS, Recipe, is_view
from tilewright._runtime import scope
from tilewright._runtime.layout import product_dtype
from tilewright._runtime.torch_internals import never_compiled, pytree, transforms_active, wrapper_subclass

PROPERTIES = ("shape", "dtype", "device", "ndim", "is_cuda", "is_cpu", "is_meta", "layout")
QUERIES = ("size", "dim", "numel", "is_floating_point", "__len__")
_IN_PLACE = {"mul_": "mul", "div_": "div", "tanh_": "tanh"}
_OPERATORS = {"__mul__": "mul", "__rmul__": "mul", "__truediv__": "div", "__add__": "add", "__radd__": "add"}
_OPERATORS |= {"__neg__": "neg", "__imul__": "mul_", "__itruediv__": "div_"}
# Each function of PyTorch's, and the method that does the same.
_METHODS = {getattr(Tensor, name): name for name in (*STEPS, *_IN_PLACE, *QUERIES)}
_METHODS |= {getattr(Tensor, name): method for name, method in _OPERATORS.items()}
_METHODS |= {getattr(torch, name): name for name in STEPS if name in ("mul", "div", "add", "neg", "tanh")}
_METHODS |= {torch.reshape: "reshape", torch.flatten: "flatten"}


class _Step(NamedTuple):
    source: int
    method: str
    args: tuple[Any, ...]
    options: dict[str, Any]


def _autocasts(x: Tensor) -> bool:
    return not x.is_meta and torch.is_autocast_enabled(x.device.type)


class HeadCall:
    """One call of the head. Its result has the number 0, and that of each step the next."""

    def __init__(self, layer: Any, hidden: Tensor, classes: int) -> None:
        self.layer, self.hidden = layer, hidden
        self.grad_enabled, self.dtype = torch.is_grad_enabled(), product_dtype(hidden)
        self.autocasts = _autocasts(hidden)
        self.recipes = [Recipe(hidden, classes, self.dtype)]
        self.steps: list[_Step] = []
        self.values: list[Tensor] = []
        self.has_loss = self.has_views = False

    def is_open(self) -> bool:
        """Whether the head would still compute what it would have at its call."""
        unchanged = torch.is_grad_enabled() == self.grad_enabled and product_dtype(self.hidden) == self.dtype
        return unchanged and not self.values

    def autocast(self) -> Any:
        return torch.autocast(self.hidden.device.type, self.dtype, enabled=self.autocasts)

    def value(self, number: int, reader: str) -> Tensor:
        if not self.values:
            scope.note(f"the full logits were computed, since the model's forward {reader}")
            if self.is_open() and _autocasts(self.hidden) == self.autocasts:
                self._compute()
            else:
                with torch.set_grad_enabled(self.grad_enabled), self.autocast():
                    self._compute()
        return self.values[number]

    def _compute(self) -> None:
        """All at once and in order, since a later change in place must reach the views and not the copies."""
        values = [self.layer(self.hidden)]
        for step in self.steps:
            values.append(getattr(values[step.source], step.method)(*step.args, **step.options))
        self.values = values


class Deferred:
    """The result of one of a `HeadCall`'s steps."""

    call: HeadCall
    number: int

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return _dispatch(function, args, kwargs or {})


def deferred(call: HeadCall, number: int = 0) -> Any:
    if torch.compiler.is_compiling() or transforms_active():
        return _Traced(call, number)
    recipe = call.recipes[number]
    biases = () if recipe.bias is None else (recipe.bias,)
    return _Link.apply(call, number, recipe.rows, *biases, *call.layer.parameters())


def real(value: Any, reader: str) -> Any:
    """`value`, with the logits computed wherever it holds deferred ones."""
    if isinstance(value, Deferred):
        return value.call.value(value.number, reader)
    if type(value) is tuple or type(value) is list:
        return type(value)([real(each, reader) for each in value])
    return {name: real(each, reader) for name, each in value.items()} if type(value) is dict else value


def _dispatch(function: Any, args: Any, options: dict[str, Any]) -> Any:
    if function is F.cross_entropy and (loss := _cross_entropy(*args, **options)) is not None:
        return loss
    if (method := _METHODS.get(function)) is not None and args:
        if method == "add" and len(args) == 2 and not options and not isinstance(args[0], Deferred):
            args = args[::-1]
        if isinstance(args[0], Deferred):
            return _apply(args[0], method, args[1:], options)
    reader = f"uses them in {function.__name__}"
    return function(*real(tuple(args), reader), **real(options, reader))


def _apply(logits: Deferred, method: str, args: tuple[Any, ...], options: dict[str, Any]) -> Any:
    call, recipe = logits.call, logits.call.recipes[logits.number]
    if not call.values and method in QUERIES:
        return getattr(recipe.blank(), method)(*args, **options)
    step = STEPS.get(_IN_PLACE.get(method, method))
    notable = call.is_open() and not (method in _IN_PLACE and call.has_views)
    if step is not None and notable and not any(isinstance(each, Deferred) for each in args):
        if (result := step(recipe, *args, **options)) is recipe and not call.has_views:
            return logits
        if result is not None:
            call.steps.append(_Step(logits.number, method, args, options))
            call.recipes.append(result)
            call.has_views = call.has_views or is_view(method)
            if method not in _IN_PLACE:
                return deferred(call, len(call.steps))
            call.recipes[logits.number] = result
            return logits
    reader = f"uses them in {method}"
    return getattr(real(logits, reader), method)(*real(args, reader), **real(options, reader))


def _cross_entropy(
    input: Any,
    target: Any,
    weight: Any = None,
    size_average: Any = None,
    ignore_index: int = -100,
    reduce: Any = None,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Tensor | None:
    """None for a call that PyTorch has to compute, or to refuse."""
    if not (isinstance(input, Deferred) and input.call.is_open()) or isinstance(target, Deferred):
        return None
    call, recipe = input.call, input.call.recipes[input.number]
    if weight is not None or size_average is not None or reduce is not None or recipe.rows.ndim != 2:
        return None
    if target.dtype != torch.int64 or target.shape != recipe.rows.shape[:1] or target.device != recipe.rows.device:
        return None
    options = {"ignore_index": ignore_index, "reduction": reduction, "label_smoothing": label_smoothing}
    if (loss := fused_loss(call.layer, recipe, target, **options)) is None:
        return None
    call.has_loss = True
    return loss if _autocasts(target) else loss.to(recipe.dtype)


class _Tensor(Deferred, Tensor):
    """A tensor with no memory. Whatever takes it past `__torch_function__` reads the real logits too."""

    @classmethod
    @never_compiled
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(function.__self__, "__name__", "") if function.__name__ == "__get__" else ""
        if name in PROPERTIES and not args[0].call.values:
            return function(args[0].call.recipes[args[0].number].blank())
        return _dispatch(function, args, kwargs or {})

    @classmethod
    def __torch_dispatch__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        args, kwargs = pytree.tree_map_only(cls, lambda each: real(each, f"uses them in {function}"), (args, kwargs))
        return function(*args, **kwargs or {})


class _Link(torch.autograd.Function):
    """Makes a `_Tensor`. Its backward runs only if one was given to another `autograd.Function`."""

    @staticmethod
    def forward(ctx: Any, call: HeadCall, number: int, rows: Tensor, *others: Tensor) -> Tensor:
        ctx.call, ctx.number, recipe = call, number, call.recipes[number]
        logits = wrapper_subclass(_Tensor, (*rows.shape[:-1], recipe.classes), dtype=recipe.dtype, device=rows.device)
        logits.call, logits.number = call, number
        return logits

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, dlogits: Tensor) -> tuple[Tensor | None, ...]:
        call, recipe, needed = ctx.call, ctx.call.recipes[ctx.number], ctx.needs_input_grad[2:]
        own = [each.detach().requires_grad_() for each in (recipe.rows, recipe.bias) if each is not None]
        with torch.enable_grad(), call.autocast():
            logits = recipe.but(bias=own[1] if own[1:] else None).finish(call.layer(own[0]))
        inputs = [each for each, wanted in zip((*own, *call.layer.parameters()), needed, strict=True) if wanted]
        gradients = iter(torch.autograd.grad(logits, inputs, dlogits, allow_unused=True))
        return None, None, *(next(gradients) if wanted else None for wanted in needed)


class _Traced(Deferred):
    """For `torch.compile` and `torch.func`, which follow a plain object."""

    def __init__(self, call: HeadCall, number: int) -> None:
        self.call, self.number = call, number

    def __getattr__(self, name: str) -> Any:
        if name in PROPERTIES and not self.call.values:
            return getattr(self.call.recipes[self.number].blank(), name)
        if name.startswith("_"):
            raise AttributeError(name)
        if name in STEPS or name in _IN_PLACE or name in QUERIES:
            return lambda *args, **options: _apply(self, name, args, options)
        return getattr(real(self, f"uses them in {name}"), name)


def _operator(method: str) -> Any:
    return lambda self, *args: _apply(self, method, args, {})


for _name in ("__getitem__", "__len__", *_OPERATORS):
    setattr(_Traced, _name, _operator(_OPERATORS.get(_name, _name)))
for _name in ("sub", "rsub", "rtruediv", "pow", "matmul", "iadd", "isub", "setitem", "lt", "le", "gt", "ge"):
    setattr(_Traced, f"__{_name}__", _operator(f"__{_name}__"))
