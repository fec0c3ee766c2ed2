"""`rope` in the place of a modeling file's rotary helpers."""

import functools
import inspect
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from tilewright._models.assumptions import Assumption, changed
from tilewright._models.fallback import or_stock
from tilewright._models.function_copies import file_of, globals_read, sets_a_global, snapshot_of
from tilewright._models.observers import origin
from tilewright._models.recognition.rotations import FLOAT32, Form, Rotation, Table, rotation_of
from tilewright._models.swapping import with_names
from tilewright._ops.rope import rope
from tilewright._runtime import scope


class _Around(NamedTuple):
    function: Any
    wide: Any  # its copies
    narrow: Any
    snapshot: tuple[Assumption, ...]


class Helper:
    """A function that a `forward` finds under `name` in its file, where people may replace it at any time."""

    def __init__(self, modeling: Any, name: str) -> None:
        self.modeling, self.name = modeling, name
        self._known: tuple[Any, Rotation | None] = None, None  # the last function that was a rotation
        self._is_llamas = False
        self._around: _Around | None = None  # or that called one

    def read(self) -> Rotation | str:
        """Traces it again, unless it is still the rotation that it was."""
        if (known := self.rotation()) is not None:
            return known
        found = getattr(self.modeling, self.name, None)
        function = written_function(found)
        rotation = rotation_of(function) if inspect.isfunction(function) else "it is no Python function"
        if not isinstance(rotation, str):
            self._known, self._is_llamas = (found, rotation), is_llamas(rotation)
        return rotation

    def why_it_stays(self) -> str:
        """Empty if it is a rotation, or calls one, as for each axis of an image: it then runs around ours."""
        why, function = self.read(), getattr(self.modeling, self.name, None)
        if not isinstance(why, str):
            return ""
        if not inspect.isfunction(function) or hasattr(function, "__wrapped__") or sets_a_global(function.__code__):
            return why
        inner = helpers_of(function, names := globals_read(function.__code__))
        if all(isinstance(each.read(), str) for each in inner):
            return why
        wide, narrow = (
            with_names(function, {each.name: getattr(each, way) for each in inner}) for way in ("wide", "narrow")
        )
        self._around = _Around(function, wide, narrow, snapshot_of(function, names - {each.name for each in inner}))
        return ""

    def rotation(self) -> Rotation | None:
        """What it computes now, if that is what `read` found."""
        function, known = self._known
        if known is None or getattr(self.modeling, self.name, None) is not function:
            return None
        return None if changed(known.assumptions) else known

    def stock(self, *args: Any, **kwargs: Any) -> Any:
        return getattr(self.modeling, self.name)(*args, **kwargs)

    def wide(self, *args: Any, **kwargs: Any) -> Any:
        """The results have stock's dtypes."""
        return self._call(True, args, kwargs)

    def narrow(self, *args: Any, **kwargs: Any) -> Any:
        """They keep their arguments'."""
        return self._call(False, args, kwargs)

    def _call(self, promotes: bool, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if (rotation := self.rotation()) is None:
            around = self._around
            if around and around.function is getattr(self.modeling, self.name) and not changed(around.snapshot):
                return (around.wide if promotes else around.narrow)(*args, **kwargs)
            if self._known[1] is not None or around:
                scope.note(f"stock code ran, since {self.name} or a helper of it is wrapped or replaced")
        elif self._is_llamas and len(args) == 4 and not kwargs and _suit_rope(*args, rotation.form.partial):
            return or_stock(rope, self.stock, *args)  # the usual call, with the least host time
        elif (given := _bound(rotation, args, kwargs)) is not None:
            ours = _rotate_and_promote if promotes else _rotate
            return or_stock(lambda: ours(rotation, given), lambda: self.stock(*args, **kwargs))
        return self.stock(*args, **kwargs)


def helpers_of(function: Any, names: frozenset[str]) -> list[Helper]:
    """The functions among these of its globals."""
    found = {name: function.__globals__.get(name) for name in sorted(names)}
    functions = [name for name, each in found.items() if inspect.isfunction(written_function(each))]
    return [helper_of(file_of(function), name) for name in functions]


@functools.cache
def helper_of(modeling: Any, name: str) -> Helper:
    return Helper(modeling, name)


def written_function(function: Any) -> Any:
    """Where the `kernels` package is installed, transformers wraps a function in a module."""
    if isinstance(function, nn.Module) and origin(type(function).forward).startswith(("kernels.", "transformers.")):
        return inspect.getclosurevars(type(function).forward).nonlocals.get("func")
    return function


def is_llamas(rotation: Rotation | str | None) -> bool:
    """Whether `helper(q, k, cos, sin)` is `rope(q, k, cos, sin)`, where the four have one dtype."""
    if not isinstance(rotation, Rotation):
        return False
    if not len(rotation.parameters) - len(rotation.defaults) <= 4 <= len(rotation.parameters):
        return False
    (q, k, cos, sin, *_), form = rotation.parameters, rotation.form
    plain = form == Form(cos, sin, Table(form.table.axis), interleaved=False, partial=form.partial)
    axis = rotation.defaults.get(form.table.axis) if isinstance(form.table.axis, str) else form.table.axis
    keeps_dtypes = not any(FLOAT32 in each for each in rotation.dtypes)
    return plain and axis == 1 and rotation.heads == (q, k) and keeps_dtypes and not rotation.tests_for_none


def _suit_rope(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, partial: bool) -> bool:
    alike = q.dtype is k.dtype is cos.dtype is sin.dtype and q.ndim == 4 and cos.ndim == 3
    return alike and (partial or cos.shape[2] == q.shape[3])


def _bound(rotation: Rotation, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any] | None:
    """The arguments by name; None unless the call is one that the trace holds for."""
    names = rotation.parameters
    given = {**rotation.defaults, **dict(zip(names, args, strict=False)), **kwargs}
    if not len(args) <= len(given) == len(names) or (kwargs and any(name not in names[len(args) :] for name in kwargs)):
        return None
    if rotation.tests_for_none and not all(isinstance(each, Tensor) or type(each) is int for each in given.values()):
        return None
    return given


def _rotate_and_promote(rotation: Rotation, given: dict[str, Any]) -> Any:
    results = _rotate(rotation, given)
    if len(rotation.heads) == 1:
        return _promoted(results, rotation.dtypes[0], given)
    return _promoted(results[0], rotation.dtypes[0], given), _promoted(results[1], rotation.dtypes[1], given)


def _promoted(x: Tensor, sources: tuple[str, ...], given: dict[str, Any]) -> Tensor:
    dtype = None
    for name in sources:
        each = torch.float32 if name == FLOAT32 else given[name].dtype
        dtype = each if dtype is None or dtype is each else torch.promote_types(dtype, each)
    return x if dtype is x.dtype else x.to(dtype)


def _rotate(rotation: Rotation, given: dict[str, Any]) -> Any:
    form, heads = rotation.form, [given[name] for name in rotation.heads]
    cos, sin = given[form.cos], given[form.sin or form.cos]
    for each in (*heads, cos, sin):
        if not isinstance(each, Tensor):
            raise TypeError(f"rope: the heads and the tables must be tensors; got {type(each).__name__}")
    if form.sin is None:
        if not cos.is_complex() or heads[0].ndim != 4:
            raise ValueError("rope: one table must be complex, and the heads must then have four axes")
        cos, sin = cos.real, cos.imag
    if form.per_pair or form.table.halved or form.table.repeated:
        cos, sin = for_each_feature(cos, form), for_each_feature(sin, form)
    if form.sorts:
        heads = [x.unflatten(-1, (-1, 2)).mT.flatten(-2) for x in heads]
    if not form.partial and cos.shape[-1:] != heads[0].shape[-1:]:
        raise ValueError(f"rope: the tables must be as wide as the heads; got shape {tuple(cos.shape)}")
    axis = given[form.table.axis] if isinstance(form.table.axis, str) else form.table.axis
    interleaved = form.interleaved and not form.sorts
    if axis == 1 and len(heads) == 2 and cos.ndim == 3 and heads[0].ndim == 4:
        return rope(heads[0], heads[1], cos, sin, interleaved=interleaved)
    if form.table.axis is not None:
        if type(axis) is not int or not -cos.ndim - 1 <= axis < cos.ndim or axis == -1:
            raise ValueError(f"rope: the tables must have the features last; got a new axis at {axis!r}")
        cos, sin = cos.unsqueeze(axis), sin.unsqueeze(axis)
    results = _rotate_broadcast(heads, cos, sin, interleaved)
    return results[0] if len(results) == 1 else results


def for_each_feature(table: Tensor, form: Form) -> Tensor:
    if form.table.halved:
        table = table[..., : table.shape[-1] // 2]
    if form.table.repeated or (form.per_pair and form.interleaved and not form.sorts):
        return torch.stack((table, table), -1).flatten(-2)
    return torch.cat((table, table), -1) if form.per_pair else table


def _rotate_broadcast(heads: list[Tensor], cos: Tensor, sin: Tensor, interleaved: bool) -> tuple[Tensor, ...]:
    """The tables broadcast to heads of (B, H, S, D) or (B, S, H, D), with or without B."""
    ndim = heads[0].ndim
    if ndim not in (3, 4) or heads[-1].ndim != ndim or not 1 <= cos.ndim == sin.ndim <= ndim:
        raise ValueError(f"rope: the heads must have 3 or 4 axes, and the tables no more; got {ndim} and {cos.ndim}")
    shape = (1,) * (4 - cos.ndim) + tuple(cos.shape)
    heads = [x if ndim == 4 else x.unsqueeze(0) for x in heads]
    heads_first = shape[1] == 1 and shape[2] == heads[0].shape[2] == heads[-1].shape[2]
    if not (heads_first or shape[2] == 1) or sin.shape != cos.shape:
        raise ValueError(f"rope: the heads must share their tables; got shape {tuple(cos.shape)}")
    cos, sin = (table.reshape(shape[0], shape[1] * shape[2], shape[3]) for table in (cos, sin))
    q, *others = heads if heads_first else [x.transpose(1, 2) for x in heads]
    k = others[0] if others else q.new_empty((q.shape[0], 0, *q.shape[2:]))
    results = rope(q, k, cos, sin, interleaved=interleaved)[: len(heads)]
    results = results if heads_first else tuple(x.transpose(1, 2) for x in results)
    return results if ndim == 4 else tuple(x.squeeze(0) for x in results)
