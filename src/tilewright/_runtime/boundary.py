"""The checks that every op gets on the way in, forward and backward, whatever its own arguments are.

A kernel trusts its tensors' shapes, dtypes, strides and storage. An op's function checks the first three, but a
storage can be freed under its tensors, and anything can happen to a saved tensor before the backward reads it.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar, cast

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from tilewright._C import Layouts, find_freed

Function = TypeVar("Function", bound=Callable[..., Any])


class StorageError(ValueError):
    """A tensor has lost its memory. PyTorch's own kernels crash on one, so nothing may fall back to them."""


def guarded(op: str, function: Function) -> Function:
    """`function`, refusing any tensor among its arguments that does not lie inside its storage."""

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        if not is_dynamo_compiling() and find_freed(args, kwargs) is not None:
            for name, value in inspect.signature(function).bind(*args, **kwargs).arguments.items():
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
    ctx.layouts = Layouts(tensors), Layouts(results if isinstance(results, tuple) else (results,))


def restore(op: str, ctx: Any, grads: tuple[Any, ...]) -> tuple[Any, ...]:
    """The saved tensors, laid out as the forward left them. Raises if they, or the gradients, no longer fit it."""
    saved, (of_saved, of_results) = ctx.saved_tensors, ctx.layouts
    if not of_results.match(grads, False):
        for index, grad in enumerate(grads):
            _checked(op, "an incoming gradient", grad, of_results.describe(index))
    if of_saved.match(saved, True):
        return saved
    name = "a tensor that was saved for the backward"
    layouts = [_checked(op, name, tensor, of_saved.describe(index)) for index, tensor in enumerate(saved)]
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
    # Gaps and overlaps are not worth restoring: only inputs have them, and those may have any strides.
    dense = torch.empty_like(torch.empty_strided(layout.shape, layout.strides, device="meta")).stride()
    if tensor.stride() in (layout.strides, dense) and not (layout.aligned and tensor.data_ptr() % 16):
        return tensor
    return tensor.new_empty_strided(layout.shape, dense).copy_(tensor)
