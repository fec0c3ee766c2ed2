"""Which axes of a tensor count tokens, and what PyTorch's ops do to them.

An op is refused unless each token's result is known to depend on that token alone, wherever it lies in the batch.
"""

import enum
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch


class MixesError(Exception):
    """The op may mix tokens, or tell them apart by their places."""


class Count(enum.Enum):
    """The size of an axis of tokens."""

    BATCH = enum.auto()
    LENGTH = enum.auto()
    ROWS = enum.auto()  # both, flattened, and perhaps with the heads


@dataclass(frozen=True, eq=False)
class Fixed:
    """A number, a tensor or any other value that owes nothing to the tokens. As a size, it equals only itself."""

    number: int = 0  # if it is known. Nothing assumes it, so it may only be a reason to refuse


class Opaque:
    """A value that may only be passed on."""


@dataclass(frozen=True)
class Minus(Opaque):
    """Of a `Count`. A slice of that axis may start there, and then takes it all."""

    count: Count | int


@dataclass(frozen=True)
class Axes:
    """A tensor. Each size is a `Count`, a `Fixed` or an int."""

    sizes: tuple[Any, ...]

    def replaced(self, dim: Any, *sizes: Any) -> "Axes":
        """With `sizes` in the place of an axis that counts no tokens."""
        if isinstance(self.sizes[dim := _dim(dim, len(self.sizes))], Count):
            raise MixesError
        return Axes((*self.sizes[:dim], *sizes, *self.sizes[dim + 1 :]))

    @property
    def kinds(self) -> tuple[Count | None, ...]:
        return tuple(size if isinstance(size, Count) else None for size in self.sizes)


@dataclass(frozen=True)
class Pieces:
    """Any number of tensors with these axes."""

    each: Axes


def per_token(features: int = 1) -> Axes:
    return Axes((Count.BATCH, Count.LENGTH, *(Fixed() for _ in range(features))))


def leaves(value: Any) -> Iterator[Any]:
    if isinstance(value, slice):
        value = value.start, value.stop, value.step
    if type(value) in (tuple, list):
        for each in value:
            yield from leaves(each)
    else:
        yield value


def has_tokens(value: Any) -> bool:
    return any(
        isinstance(each, (Count, Opaque, Pieces)) or (type(each) is Axes and any(each.kinds)) for each in leaves(value)
    )


def result_of(op: str, args: Sequence[Any], options: dict[str, Any]) -> Any:
    """Raises `MixesError`."""
    name = op.removesuffix("_")
    rule = _RULES.get(name) or (_pointwise if is_pointwise(name) else None)
    try:
        if rule is None or options.get("out") is not None:
            raise MixesError
        result = rule(*args, **options)
    except (MixesError, TypeError, ValueError, AttributeError, LookupError):  # arguments that the rule does not foresee
        if has_tokens((*args, *options.values())):
            raise MixesError from None
        return Fixed()
    if name != op and has_tokens(result) and getattr(args[0], "kinds", None) != result.kinds:  # its aliases would lag
        raise MixesError
    return result


@functools.cache
def is_pointwise(name: str) -> bool:
    packet: Any = getattr(torch.ops.aten, name, None)
    overloads = [getattr(packet, each) for each in packet.overloads()] if hasattr(packet, "overloads") else []
    return name in _ALSO_POINTWISE or any(torch.Tag.pointwise in each.tags for each in overloads)


def _dim(dim: Any, ndim: int) -> int:
    if type(dim) is not int or not -ndim <= dim < ndim:
        raise MixesError
    return dim % ndim


def _number(size: Any) -> int:
    return size if type(size) is int else getattr(size, "number", 0)


def _pointwise(*args: Any, **options: Any) -> Any:
    operands = [*args, *options.values()]
    tensors = [each for each in operands if type(each) is Axes]
    if not tensors or has_tokens([each for each in operands if type(each) is not Axes]):
        raise MixesError
    if not has_tokens(tensors) and any(type(each) is Fixed for each in operands):  # which may have more axes
        raise MixesError
    sizes = []
    for back in range(max(len(each.sizes) for each in tensors), 0, -1):
        found = {each.sizes[-back] for each in tensors if len(each.sizes) >= back} - {1} or {1}
        counts = {each for each in found if isinstance(each, Count)}
        number = max(map(_number, found))
        if len(counts) > 1 or (counts and number > 1):  # as with a table that has a row for each place
            raise MixesError
        sizes.append(counts.pop() if counts else found.pop() if len(found) == 1 else Fixed(number))
    if len(axes := [each for each in sizes if isinstance(each, Count)]) > len(set(axes)):  # pairs of tokens
        raise MixesError
    return Axes(tuple(sizes))


def _same(x: Axes, *args: Any, **options: Any) -> Axes:
    """Of the other arguments, only dtypes and devices count."""
    if type(x) is not Axes or any(isinstance(each, (Count, Minus)) for each in leaves((*args, *options.values()))):
        raise MixesError
    return x


def _add(left: Any, right: Any, **options: Any) -> Any:
    return left + right if type(left) is type(right) is tuple else _pointwise(left, right, **options)


def _multiply(left: Any, right: Any) -> Any:
    if {type(left), type(right)} <= {Fixed, int}:
        return Fixed(_number(left) * _number(right))
    return Count.ROWS if (left, right) in (_BOTH, _BOTH[::-1]) else _pointwise(left, right)


def _subtract(left: Any, right: Any, **options: Any) -> Any:
    return left if isinstance(left, Count) and _is_zero(right) else _pointwise(left, right, **options)


def _is_zero(value: Any) -> bool:
    return type(value) is int and not value


def _compare(op: str, left: Any, right: Any) -> Any:
    left = 1 if isinstance(left, Count) and _is_zero(right) else left  # there are tokens
    return getattr(left, f"__{op}__")(right) if type(left) is type(right) is int else _pointwise(left, right)


def _where(*args: Any) -> Axes:
    if len(args) != 3:  # it lists places
        raise MixesError
    return _pointwise(*args)


def _attribute(x: Any, name: str) -> Any:
    values = {"shape": x.sizes, "ndim": len(x.sizes), "T": Axes(x.sizes[::-1]), "real": x, "imag": x, "data": x}
    values |= dict.fromkeys(("dtype", "device", "is_cuda"), Fixed())
    return _transpose(x, -1, -2) if name == "mT" else values[name]


def _index(x: Any, index: Any) -> Any:
    if type(x) is tuple:
        return x[index]
    if type(x) is Pieces and type(index) is int:
        return x.each
    if type(index) is Axes and not has_tokens(x):  # a table's entries
        return Axes((*index.sizes, *x.sizes[1:]))
    items = list(index) if type(index) is tuple else [index]
    if not all(each is None or each is ... or type(each) in (int, slice) for each in items):
        raise MixesError
    items += [...] * (... not in items)
    at, taken = items.index(...), sum(each is not None and each is not ... for each in items)
    items[at : at + 1] = [slice(None)] * (len(x.sizes) - taken)
    sizes, rest = [], list(x.sizes)
    for each in items:
        size = 1 if each is None else rest.pop(0)
        if each is None or is_whole(each) or each == slice(Minus(size), None):
            sizes.append(size)
        elif isinstance(size, Count) or has_tokens(each):
            raise MixesError
        elif type(each) is slice:
            sizes.append(Fixed())
    return Axes(tuple(sizes))


def is_whole(index: Any) -> bool:
    return type(index) is slice and index.start in (None, 0) and index.stop is None and index.step in (None, 1)


def _assign(x: Axes, index: Any, value: Any) -> Axes:
    if _pointwise(part := _index(x, index), value).kinds != part.kinds:
        raise MixesError
    return x


def _checked(sizes: Sequence[Any]) -> tuple[Any, ...]:
    sizes = sizes[0] if len(sizes) == 1 and type(sizes[0]) is tuple else sizes
    if not all(type(each) in (int, Fixed, Count) for each in sizes):
        raise MixesError
    return tuple(sizes)


def _leading(sizes: Sequence[Any]) -> list[Any]:
    """Up to the last count of tokens, without ones."""
    last = max((i for i, each in enumerate(sizes) if isinstance(each, Count)), default=-1)
    return [each for each in sizes[: last + 1] if each != 1]


def _holds_more(sizes: Sequence[Any], others: Sequence[Any]) -> bool:
    """Whether the `sizes` that count no tokens are known to have a larger product than the `others`."""
    rest, divisor = list(sizes), 1
    for each in others:
        if each in rest:
            rest.remove(each)
        elif not isinstance(each, Count):
            divisor *= _number(each)
    return 0 < divisor < math.prod(max(1, _number(each)) for each in rest)


def _reshape(x: Axes, *shape: Any) -> Axes:
    """A size of -1 takes the tokens that no other does."""
    sizes, before = list(_checked(shape)), _leading(x.sizes)
    if -1 in sizes:
        missing = [each for each in _BOTH if each not in sizes] if before and Count.ROWS not in sizes else []
        if len(missing) == 1 and sizes[-1] == -1:  # it would hold the features too
            raise MixesError
        if missing and _holds_more(sizes, x.sizes):  # groups of tokens
            raise MixesError
        sizes[sizes.index(-1)] = Count.ROWS if len(missing) == 2 else missing[0] if missing else Fixed()
    if len(counts := [each for each in sizes if isinstance(each, Count)]) > 1 and Count.ROWS in counts:
        raise MixesError
    in_order = [list(_BOTH), [Count.ROWS]]
    if (after := _leading(sizes)) != before and not (before in in_order and after in in_order):
        raise MixesError
    return Axes(tuple(sizes))


def _flatten(x: Axes, start_dim: int = 0, end_dim: int = -1) -> Axes:
    start, end = _dim(start_dim, len(x.sizes)), _dim(end_dim, len(x.sizes))
    if not any(x.kinds[start : end + 1]):
        return Axes((*x.sizes[:start], Fixed(), *x.sizes[end + 1 :]))
    merged = [each for each in x.sizes[start : end + 1] if each != 1]
    return _reshape(x, *x.sizes[:start], merged[0] if len(merged) == 1 else Count.ROWS, *x.sizes[end + 1 :])


def _unflatten(x: Axes, dim: int, sizes: tuple[Any, ...]) -> Axes:
    dim = _dim(dim, len(x.sizes))
    if x.kinds[dim] or has_tokens(sizes):
        return _reshape(x, *x.sizes[:dim], *sizes, *x.sizes[dim + 1 :])
    return x.replaced(dim, *(Fixed() for _ in sizes))


def _expand(x: Axes, *shape: Any) -> Axes:
    sizes = _checked(shape)
    old = (1,) * (len(sizes) - len(x.sizes)) + x.sizes
    result = Axes(tuple(was if size == -1 else size for was, size in zip(old, sizes, strict=True)))
    if _pointwise(result, x).kinds != result.kinds:
        raise MixesError
    return result


def _repeat(x: Axes, *shape: Any) -> Axes:
    times = _checked(shape)
    x = Axes((1,) * (len(times) - len(x.sizes)) + x.sizes)
    for dim, each in enumerate(times):
        x = x if each == 1 else _resized(x, each, dim=dim)
    return x


def _permute(x: Axes, *dims: int) -> Axes:
    return Axes(tuple(x.sizes[_dim(each, len(x.sizes))] for each in dims))


def _transpose(x: Axes, dim0: int, dim1: int) -> Axes:
    order = list(range(len(x.sizes)))
    order[dim0], order[dim1] = order[dim1], order[dim0]
    return _permute(x, *order)


def _unsqueeze(x: Axes, dim: int, size: Any = 1) -> Axes:
    dim = _dim(dim, len(x.sizes) + 1)
    return Axes((*x.sizes[:dim], size, *x.sizes[dim:]))


def _squeeze(x: Axes, dim: int) -> Axes:
    if x.sizes[dim] != 1:  # it might stay
        raise MixesError
    return x.replaced(dim)


def _reduce(x: Axes, dim: Any, keepdim: bool = False, **options: Any) -> Axes:
    dims = sorted({_dim(each, len(x.sizes)) for each in leaves(dim)}, reverse=True)
    if not dims or type(keepdim) is not bool or has_tokens(list(options.values())):
        raise MixesError
    return functools.reduce(lambda x, each: x.replaced(each, *[1] * keepdim), dims, x)


def _extreme(x: Axes, dim: Any, keepdim: bool = False) -> Any:
    """Of two tensors, or along an axis and with the indices."""
    if type(dim) is Axes:
        return _pointwise(x, dim)
    return (result := _reduce(x, dim, keepdim)), result


def _resized(x: Axes, *args: Any, dim: int, **options: Any) -> Axes:
    if has_tokens((*args, *options.values())):
        raise MixesError
    return x.replaced(dim, Fixed())


def _along(x: Axes, dim: int, **options: Any) -> Axes:
    _resized(x, dim=dim, **options)
    return x


def _top(x: Axes, k: Any, dim: int = -1, **options: Any) -> tuple[Axes, Axes]:
    return (result := _resized(x, k, dim=dim, **options)), result


def _split(x: Axes, sizes: Any, dim: int = 0) -> Pieces:
    return Pieces(_resized(x, sizes, dim=dim))


def _split_at(x: Axes, places: Any, dim: int = 0) -> Any:
    """At the end of its tokens, the second piece is empty."""
    return (x, Opaque()) if places == (x.sizes[dim],) else _split(x, places, dim)


def _join(tensors: tuple[Axes, ...], dim: int = 0) -> Axes:
    if type(tensors) is tuple and len(tensors) == 1 and type(tensors[0]) is Axes:
        return tensors[0]
    if len({each.kinds for each in tensors}) != 1:
        raise MixesError
    return _pointwise(*tensors).replaced(dim, Fixed())


def _stack(tensors: tuple[Axes, ...], dim: int = 0) -> Axes:
    return _join(tuple(_unsqueeze(each, dim) for each in tensors), dim)


def _gather(x: Axes, dim: int, index: Axes) -> Axes:
    return _join((x, index), dim)


def _scatter(x: Axes, dim: int, index: Axes, src: Any = None, value: Any = None) -> Axes:
    _join((x, index, *[each for each in (src, value) if has_tokens(each)]), dim)
    return x


def _last_axes(x: Axes, shape: Any, *args: Any, **options: Any) -> Axes:
    for back in range(1, len(shape) + 1):
        _resized(x, *args, dim=-back, **options)
    return x


def _linear(x: Axes, weight: Any, *args: Any, **options: Any) -> Axes:
    result = _resized(x, weight, *args, dim=-1, **options)
    return result.replaced(-1, weight.sizes[0]) if type(weight) is Axes and len(weight.sizes) == 2 else result


def _matmul(left: Axes, right: Axes) -> Axes:
    """The sum of a broadcast product over its last axis but one."""
    if min(len(left.sizes), len(right.sizes)) < 2:
        raise MixesError
    return _reduce(_pointwise(_unsqueeze(left, -1), _unsqueeze(right, -3)), -2)


def _filled(*shape: Any, **options: Any) -> Axes:
    result = _expand(Axes(()), *shape)
    if Count.BATCH in result.sizes and Count.LENGTH not in result.sizes:  # it may take a random number for each row
        raise MixesError
    return result


_BOTH = Count.BATCH, Count.LENGTH
_ALSO_POINTWISE = frozenset(
    (
        *("and", "or", "xor", "invert", "floordiv", "mod", "masked_fill", "copy", "polar", "complex"),
        *("gelu", "silu", "mish", "relu6", "leaky_relu", "softplus", "logsigmoid", "hardtanh", "elu"),
    )
)
_RULES: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(("to", "contiguous", "clone", "detach", "bool", "long", "int", "dropout", "uniform"), _same),
    **dict.fromkeys(("zeros_like", "ones_like", "empty_like", "full_like", "randn_like"), _same),
    **dict.fromkeys(("mean", "sum", "amax", "amin", "argmax", "logsumexp", "any", "all"), _reduce),
    **dict.fromkeys(("softmax", "log_softmax", "cumsum"), _along),
    **dict.fromkeys(("max", "min"), _extreme),
    **dict.fromkeys(("view", "reshape"), _reshape),
    **dict.fromkeys(("view_as", "reshape_as"), lambda x, other: _reshape(x, *other.sizes)),
    **dict.fromkeys(("layer_norm", "rms_norm"), _last_axes),
    **dict.fromkeys(("scatter", "scatter_add"), _scatter),
    **dict.fromkeys(("where", "Tensor.where"), _where),
    **dict.fromkeys(("zeros", "ones", "empty"), _filled),
    **dict.fromkeys(("new_zeros", "new_ones", "new_empty"), lambda x, *shape, **options: _filled(*shape)),
    **{op: functools.partial(_compare, op) for op in ("eq", "ne", "lt", "le", "gt", "ge")},
    "add": _add,
    "cat": _join,
    "chunk": lambda x, chunks, dim=0: _split(x, chunks, dim),
    "dim": lambda x: len(x.sizes),
    "expand": _expand,
    "expand_as": lambda x, other: _expand(x, *other.sizes),
    "flatten": _flatten,
    "gather": _gather,
    "getattr": _attribute,
    "getitem": _index,
    "linear": _linear,
    "matmul": _matmul,
    "mm": lambda left, right, out_dtype=None: _matmul(left, right),
    "mul": _multiply,
    "neg": lambda x: Minus(x) if isinstance(x, Count) else _pointwise(x),
    "normalize": lambda x, p=2, dim=1, eps=0: _along(x, dim),
    "permute": _permute,
    "repeat": _repeat,
    "repeat_interleave": _resized,
    "setitem": _assign,
    "split": _split,
    "squeeze": _squeeze,
    "stack": _stack,
    "sub": _subtract,
    "t": lambda x: _transpose(x, 0, 1),
    "tensor_split": _split_at,
    "topk": _top,
    "transpose": _transpose,
    "unbind": lambda x, dim=0: Pieces(x.replaced(dim)),
    "unflatten": _unflatten,
    "unsqueeze": lambda x, dim: _unsqueeze(x, dim),
    "var": lambda x, dim, keepdim=False, **options: _reduce(x, dim, keepdim),
    "view_as_complex": lambda x: x.replaced(-1),
    "view_as_real": lambda x: _unsqueeze(x, -1, 2),
}
