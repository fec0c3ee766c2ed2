"""The checks that every op gets on the way in, forward and backward, whatever its own arguments are.

A kernel trusts its tensors' shapes, dtypes, strides and storage. An op's function checks the first three, but a
storage can be freed under its tensors, and anything can happen to a saved tensor before the backward reads it.
"""

import functools
import inspect
import json
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, TypeVar, cast

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from tilewright._C import Layouts, find_freed
from tilewright._runtime.scope import forced_backend
from tilewright._runtime.torch_internals import is_zero_tensor, version_of

Function = TypeVar("Function", bound=Callable[..., Any])


class StorageError(ValueError):
    """A tensor has lost its memory. PyTorch's own kernels crash on one, so nothing may fall back to them."""


def guarded(op: str, function: Function, unread: str = "") -> Function:
    """`function`, refusing any tensor among its arguments but `unread` that does not lie inside its storage."""

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        if not is_dynamo_compiling() and find_freed(args, kwargs) is not None:
            for name, value in inspect.signature(function).bind(*args, **kwargs).arguments.items():
                if name != unread:
                    check_storage(op, name, value)
        return function(*args, **kwargs)

    return with_own_code(cast(Function, call))


def with_own_code(closure: Function) -> Function:
    """torch.compile counts recompilations by code object, and unrelated functions should not share one allowance."""
    closure.__code__ = closure.__code__.replace()
    return closure


def check_storage(op: str, name: str, value: Any) -> None:
    """For a tensor, or lists and tuples of them."""
    if not is_dynamo_compiling() and (tensor := find_freed((value,))) is not None:
        if not isinstance(tensor, Tensor):
            raise TypeError(f"{op}: {name} must not be a list that holds itself, or lists nested that deeply")
        raise StorageError(
            f"{op}: {name} must lie inside its storage; got shape {tuple(tensor.shape)} at offset "
            f"{tensor.storage_offset()} of a storage of {tensor.untyped_storage().nbytes()} bytes, which was freed or "
            "shrunk"
        )


class _Layout(NamedTuple):
    dtype: torch.dtype
    gpu: int  # -1 for the CPU
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    aligned: bool


def save(ctx: Any, tensors: tuple[Any, ...], results: Any) -> None:
    """`ctx.save_for_backward`, noting what `restore` will expect of these tensors and of the results' gradients."""
    ctx.save_for_backward(*tensors)
    ctx.forced_backend = forced_backend()  # the backward may run on another thread, or after `use_backend` has ended
    ctx.layouts = Layouts(tensors), Layouts(results if isinstance(results, tuple) else (results,))


def restore(op: str, ctx: Any, grads: tuple[Any, ...]) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
    """The saved tensors, laid out as the forward left them, and the gradients. Raises if either no longer fits it."""
    saved = ctx.saved_tensors
    if is_dynamo_compiling():  # compiled autograd guards on its inputs itself
        return saved, grads
    of_saved, of_results = ctx.layouts
    if not of_results.match(grads, False):
        grads = tuple(
            grad.new_zeros(grad.shape) if grad is not None and is_zero_tensor(grad) else grad for grad in grads
        )
        for index, grad in enumerate(grads):
            _checked(op, "an incoming gradient", grad, of_results.describe(index))
    if not of_saved.match(saved, True):
        saved = _fitted(op, saved, map(of_saved.describe, range(len(saved))))
    return saved, grads


class Held:
    """Tensors that a backward will read, and that autograd is not given to save."""

    __slots__ = ("_layouts", "_tensors", "_versions")

    def __init__(self, tensors: Iterable[Tensor | None]) -> None:
        self._tensors = tuple([tensor for tensor in tensors if tensor is not None])
        self._layouts, self._versions = Layouts(self._tensors), self._versions_now()

    def _versions_now(self) -> list[int]:
        try:
            return list(map(version_of, self._tensors))
        except RuntimeError:  # an inference tensor has none
            return [version_of(tensor) for tensor in self._tensors if not tensor.is_inference()]

    def check(self, op: str, name: str) -> None:
        if self._versions_now() != self._versions or not self._layouts.match(self._tensors, True):
            raise RuntimeError(f"{op}: {name} was modified since the forward; change a model only after the backward")


def describe_traced(tensors: tuple[Any, ...]) -> str:
    """The layouts that `fit_traced` will expect when a graph runs. It keeps its own saved tensors, out of our sight."""

    def describe(x: Tensor) -> Any:
        shape, strides = ([size if type(size) is int else None for size in sizes] for sizes in (x.shape, x.stride()))
        return str(x.dtype).removeprefix("torch."), shape, strides

    return json.dumps([tensor if tensor is None else describe(tensor) for tensor in tensors])


def fit_traced(op: str, tensors: tuple[Any, ...], description: str) -> tuple[Any, ...]:
    """As `restore`, as far as sizes were constants of the graph."""

    def expected(tensor: Tensor, dtype: str, shape: list[Any], strides: list[Any]) -> _Layout:
        actual = tensor.shape if tensor.ndim == len(shape) else [-1] * len(shape)
        known = tuple(size if size is not None else found for size, found in zip(shape, actual, strict=True))
        placed = tensor.stride() if None in shape or None in strides else tuple(strides)
        return _Layout(getattr(torch, dtype), tensor.get_device(), known, placed, False)

    pairs = zip(tensors, _parsed(description), strict=True)
    return _fitted(op, tensors, (entry and expected(tensor, *entry) for tensor, entry in pairs))


_parsed = functools.lru_cache(1024)(json.loads)


def _fitted(op: str, saved: tuple[Any, ...], descriptions: Iterable[Any]) -> tuple[Any, ...]:
    name, pairs = "a tensor that was saved for the backward", zip(saved, descriptions, strict=True)
    layouts = [_checked(op, name, tensor, description) for tensor, description in pairs]
    return tuple(map(_laid_out, saved, layouts))


def _checked(op: str, name: str, tensor: Tensor | None, description: Any) -> _Layout | None:
    if tensor is None or description is None:
        return None
    layout, advice = _Layout(*description), "change a model or its inputs only after the backward"
    if tensor.dtype != layout.dtype:
        raise TypeError(f"{op}: {name} must have dtype {layout.dtype}, as in the forward; got {tensor.dtype}; {advice}")
    if tensor.shape != layout.shape:
        got = tuple(tensor.shape)
        raise ValueError(f"{op}: {name} must have shape {layout.shape}, as in the forward; got {got}; {advice}")
    if tensor.get_device() != layout.gpu or tensor.is_meta or tensor.layout is not torch.strided:
        raise ValueError(f"{op}: {name} must be dense and on the forward's device; got one on {tensor.device}")
    check_storage(op, name, tensor)
    return layout


def _laid_out(tensor: Any, layout: _Layout | None) -> Any:
    """Saved-tensor hooks may give back the same values in any order."""
    if layout is None:
        return tensor
    misaligned = layout.aligned and tensor.data_ptr() % 16
    if tensor.stride() == layout.strides and not misaligned:
        return tensor
    # Gaps and overlaps are not worth restoring: only inputs have them, and those may have any strides.
    dense = torch.empty_like(torch.empty_strided(layout.shape, layout.strides, device="meta")).stride()
    if tensor.stride() == dense and not misaligned:
        return tensor
    return tensor.new_empty_strided(layout.shape, dense).copy_(tensor)
