"""`PackedWeight`: a frozen parameter that has a dense weight's shape and dtype, and holds only packed bytes."""

import sys
from dataclasses import replace
from typing import Any, NamedTuple, NoReturn

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tilewright._kernels.formats.operand import Operand
from tilewright._models.observers import FSDP
from tilewright._ops.experts import grouped_matmul
from tilewright._ops.matmul import linear
from tilewright._ops.quantize import QuantizedTensor, dequantize
from tilewright._ops.quantize.tensor import operand_of
from tilewright._runtime import scope
from tilewright._runtime.torch_internals import (
    copy_to,
    grouped_mm,
    no_torch_function,
    pytree,
    schema_arguments,
    without_dispatch_modes,
    without_torch_function,
    wrapper_subclass,
)

STORED_VERSION = 1
_PARTS = ("codes", "scale", "block_scales", "zero_points", "permutation")
_DTYPES = (torch.float32, torch.float16, torch.bfloat16, torch.float64)
_aten = torch.ops.aten


class Holding(NamedTuple):
    """How a module holds a `QuantizedTensor`."""

    dtype: torch.dtype  # that it reads as
    transposed: bool = False  # as (..., K, N)
    activations: str | None = None


class _ReadOnly(Tensor):
    """Any op reads its values. One that would write to it raises."""

    __torch_function__ = no_torch_function

    def expanded(self) -> Tensor:
        raise NotImplementedError

    def __tensor_flatten__(self) -> tuple[list[str], Any]:
        raise NotImplementedError

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        if (result := op.decompose(*args, **kwargs)) is not NotImplemented:  # inference mode leaves that to us
            return result
        handler = _STAYING_PACKED.get(op) if type(args[0]) is PackedWeight else None
        if not op.is_view:
            result = handler(*args, **kwargs) if handler else None
            return _on_values(op, args, kwargs) if result is None else result
        with torch.inference_mode(args[0].is_inference()):  # a view shares its base's version counter
            if handler and (result := handler(*args, **kwargs)) is not None:
                return result
            _refuse_fsdp()
            return pytree.tree_map_only(Tensor, _View, op(args[0].expanded().contiguous(), *args[1:], **kwargs))

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "requires_grad" and value:
            _refuse("be trained, and so cannot require a gradient")
        if name == "data":
            if not (type(self) is type(value) is PackedWeight):
                _refuse_writing("assigning to .data")
            vars(self).pop("_operand", None)
            vars(self).update({field: getattr(value, field) for field in (*_PARTS, "packing", "holding")})
        super().__setattr__(name, value)

    def requires_grad_(self, requires_grad: bool = True) -> Any:
        self.requires_grad = requires_grad
        return self

    def tolist(self) -> Any:
        return self.expanded().tolist()

    # Its own storage has a size and no memory, so whoever read that would crash.

    def __dlpack__(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise BufferError("a packed weight has no values to export; `weight + 0` is a tensor of them")

    def storage(self) -> NoReturn:
        """safetensors asks for this."""
        raise RuntimeError(
            "a packed weight has no values to write. Use save_pretrained on the model that was given to "
            "tw.quantize_model, or torch.save, or expand the model first with tw.dequantize_model(model)"
        )

    def share_memory_(self) -> Any:
        for name in self.__tensor_flatten__()[0]:
            getattr(self, name).share_memory_()
        return self

    def is_shared(self) -> bool:
        return all(getattr(self, name).is_shared() for name in self.__tensor_flatten__()[0])


class _View(_ReadOnly):
    """Of a packed weight's values. A write to a plain tensor in its place would be lost."""

    def __new__(cls, values: Tensor) -> "_View":
        return wrapper_subclass(cls, values.shape, values.stride(), dtype=values.dtype, device=values.device)

    def __init__(self, values: Tensor) -> None:
        self.of_weight = values

    def expanded(self) -> Tensor:
        return self.of_weight

    def __tensor_flatten__(self) -> tuple[list[str], None]:
        return ["of_weight"], None

    @staticmethod
    def __tensor_unflatten__(parts: dict[str, Tensor], context: None, size: Any, stride: Any) -> "_View":
        return _View(parts["of_weight"])

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.of_weight.__reduce_ex__(protocol)

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(self.of_weight)


class PackedWeight(_ReadOnly):
    """`F.linear`, `addmm`, `grouped_mm` and `F.embedding` read the packed bytes; other ops, values that last a call."""

    def __new__(cls, q: QuantizedTensor, holding: Holding) -> "PackedWeight":
        shape = (*q.shape[:-2], q.shape[-1], q.shape[-2]) if holding.transposed else q.shape
        return wrapper_subclass(cls, shape, dtype=holding.dtype, device=q.device)

    def __init__(self, q: QuantizedTensor, holding: Holding) -> None:
        # The compiler needs each tensor as an attribute, and `data` is taken.
        self.codes, self.scale, self.block_scales = q.data, q.scale, q.block_scales
        self.zero_points, self.permutation = q.zero_points, q.permutation
        self.packing, self.holding = (q.format, tuple(q.shape), q.group_size), holding

    def quantized(self) -> QuantizedTensor:
        """(..., N, K), whichever way round this is. It shares the memory.

        torch.compile follows `PackedWeight.quantized(weight)`, and not the method of a tensor.
        """
        format, shape, group_size = self.packing
        parts = self.codes, self.scale, self.block_scales
        return QuantizedTensor(*parts, format, torch.Size(shape), group_size, self.zero_points, self.permutation)

    @property
    def operand(self) -> Operand:
        """The same for kernels, outside torch.compile."""
        if (found := vars(self).get("_operand")) is None:
            with without_dispatch_modes(), torch.inference_mode(False):
                found = vars(self)["_operand"] = operand_of(self.quantized(), self.holding.activations == "int8")
        return found

    def project(self, x: Tensor, bias: Tensor | None) -> Tensor:
        """The work of the linear layer that holds it."""
        return linear(x, PackedWeight.quantized(self), bias, activations=self.holding.activations)

    def stack(self) -> Any:
        """For the experts' ops, and the same way round as this."""
        q = PackedWeight.quantized(self)
        return q.mT if self.holding.transposed else q

    def project_groups(self, x: Tensor, ends: Tensor) -> Tensor:
        """The work of `grouped_mm`, which promises nothing about rows past the last group's end."""
        sizes = F.pad(F.pad(ends[:-1], (0, 1), value=x.shape[0]), (1, 0)).diff()
        return grouped_matmul(x, PackedWeight.stack(self), sizes, activations=self.holding.activations).to(x.dtype)

    def expanded(self) -> Tensor:
        scope.note("a packed weight was expanded for code that reads its values")
        values = dequantize(self.quantized(), self.holding.dtype)
        return values.mT if self.holding.transposed else values

    @property
    def nbytes(self) -> int:  # type: ignore[override]
        return self.quantized().nbytes

    def element_size(self) -> Any:
        """A fraction, since transformers and others multiply it by the count of elements to learn the memory."""
        return self.nbytes / max(1, self.numel())

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is F.linear and not kwargs and is_matrix(args[1], transposed=False):
            return cls.project(args[1], args[0], args[2] if len(args) > 2 else None)
        if function is torch.addmm and not kwargs and is_matrix(args[2], transposed=True) and args[0].ndim == 1:
            return cls.project(args[2], args[1], args[0])
        if function is grouped_mm and _is_by_groups_of_rows(args, kwargs or {}):
            return cls.project_groups(args[1], args[0], kwargs["offs"])
        with without_torch_function():
            return function(*args, **(kwargs or {}))

    def __tensor_flatten__(self) -> tuple[list[str], Any]:
        return [name for name in _PARTS if getattr(self, name) is not None], (self.packing, self.holding)

    @staticmethod
    def __tensor_unflatten__(parts: Any, context: Any, size: Any, stride: Any) -> "PackedWeight":
        (format, shape, group_size), holding = context
        codes, scale, block_scales, *others = map(parts.get, _PARTS)
        q = QuantizedTensor(codes, scale, block_scales, format, torch.Size(shape), group_size, *others)
        return PackedWeight(q, holding)

    def __reduce_ex__(self, protocol: Any) -> Any:
        state = {"version": STORED_VERSION, "quantized": self.quantized(), **self.holding._asdict()}
        return _restore, (state | {"parameter": isinstance(self, nn.Parameter)},)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return nn.Parameter(self.clone(), False) if isinstance(self, nn.Parameter) else self.clone()

    def __repr__(self) -> str:  # type: ignore[override]
        return f"PackedWeight({self.quantized()}, shape={tuple(self.shape)}, dtype={self.dtype})"


def is_matrix(weight: Any, *, transposed: bool) -> bool:
    """Whether it is the packed weight of a linear layer that holds its weight this way round."""
    return type(weight) is PackedWeight and weight.holding.transposed is transposed and len(weight.packing[1]) == 2


def _is_by_groups_of_rows(args: Any, kwargs: dict[str, Any]) -> bool:
    options = [name for name, value in kwargs.items() if value is not None]
    return options == ["offs"] and [each.ndim for each in args] == [2, 3] and type(args[1]) is PackedWeight


def _restore(state: dict[str, Any]) -> Tensor:
    """Saved models and state dicts name this function."""
    if (version := state.get("version")) != STORED_VERSION:
        raise ValueError(
            f"a packed weight's version must be {STORED_VERSION}, which this Tilewright reads; got {version}"
        )
    weight = PackedWeight(state["quantized"], Holding(*(state[field] for field in Holding._fields)))
    return nn.Parameter(weight, False) if state["parameter"] else weight


torch.serialization.add_safe_globals([_restore])


def _refuse(what: str) -> NoReturn:
    raise RuntimeError(
        f"a packed weight cannot {what}. Train it through adapters, or leave it out with quantize_model's skip, or "
        "expand the model first with tw.dequantize_model(model)"
    )


def _refuse_writing(how: str) -> NoReturn:
    _refuse(f"be changed by {how}, as PEFT's merge_and_unload, merge_adapter, PiSSA, OLoRA and LoftQ would do")


def _refuse_fsdp() -> None:
    """It would copy slices of the values into dense shards, and nobody would learn that the model had grown."""
    frame: Any = sys._getframe()
    while frame := frame.f_back:
        if frame.f_globals.get("__name__", "").startswith(FSDP) and frame.f_code.co_name == "__init__":
            raise RuntimeError("FSDP cannot shard a packed weight. Use DDP, or name it in FSDP's ignored_params")


def _on_values(op: Any, args: Any, kwargs: Any) -> Any:
    for position, parameter in enumerate(schema_arguments(op)):
        value = args[position] if position < len(args) else kwargs.get(parameter.name)
        written = parameter.alias_info is not None and parameter.alias_info.is_write
        # Collectives declare no writes. DDP sends through a flat view, and then copies that to the weight.
        sent = op.namespace == "c10d" and position == 0
        for each in pytree.tree_leaves(value) if written or sent else ():
            if isinstance(each, _ReadOnly if written else PackedWeight):
                _refuse_writing(op.__name__.partition(".")[0])
    args, kwargs = pytree.tree_map_only(_ReadOnly, lambda each: each.expanded(), (args, kwargs))
    return op(*args, **kwargs)


# Each of these returns None where the op must take the values instead.


def _alias(weight: PackedWeight) -> Tensor:
    return PackedWeight(weight.quantized(), weight.holding)


def _clone(weight: PackedWeight, **options: Any) -> Tensor:
    return PackedWeight(pytree.tree_map_only(Tensor, Tensor.clone, weight.quantized()), weight.holding)


def _convert(weight: PackedWeight, *, dtype: Any = None, device: Any = None, **options: Any) -> Tensor | None:
    q, holding = weight.quantized(), weight.holding._replace(dtype=dtype or weight.holding.dtype)
    if holding.dtype not in _DTYPES:
        return None
    # Autocast comes here on each call. A result in the same dtype is a copy that was asked for.
    copy, non_blocking = holding == weight.holding, bool(options.get("non_blocking"))
    q = pytree.tree_map_only(Tensor, lambda part: part.to(device or q.device, non_blocking=non_blocking, copy=copy), q)
    return PackedWeight(q, holding)


def _transpose(weight: PackedWeight, first: int = 0, second: int = 1) -> Tensor | None:
    if {first % weight.ndim, second % weight.ndim} != {weight.ndim - 2, weight.ndim - 1}:
        return None
    return PackedWeight(weight.quantized(), weight.holding._replace(transposed=not weight.holding.transposed))


def _permute(weight: PackedWeight, order: list[int]) -> Tensor | None:
    return _transpose(weight, -1, -2) if list(order) in ([1, 0], [0, 2, 1]) else None


def _taken(q: QuantizedTensor, take: Any) -> QuantizedTensor:
    """Some of the rows of a matrix, or of the matrices of a stack."""

    def of(part: Any) -> Any:  # not every device indexes each float8 dtype
        return take(part.view(torch.uint8)).view(part.dtype) if part.itemsize == 1 else take(part)

    parts = {name: getattr(q, name) for name in ("data", "block_scales", "zero_points")}
    parts |= {"scale": q.scale if q.scale.ndim else None, "permutation": q.permutation if len(q.shape) > 2 else None}
    parts = {name: of(part) for name, part in parts.items() if part is not None}
    return replace(q, **parts, shape=torch.Size((*parts["data"].shape[:-1], q.shape[-1])))


def _select(weight: PackedWeight, axis: int, index: int) -> Tensor | None:
    if weight.ndim != 3 or axis != 0:
        return None
    return PackedWeight(_taken(weight.quantized(), lambda part: part[index]), weight.holding)


def _slice(weight: PackedWeight, axis: int = 0, start: Any = None, end: Any = None, step: int = 1) -> Tensor | None:
    if axis != 0 or step != 1 or is_matrix(weight, transposed=True):
        return None
    return PackedWeight(_taken(weight.quantized(), lambda part: part[start:end]), weight.holding)


def _index(weight: PackedWeight, indices: list[Any]) -> Tensor | None:
    if weight.ndim != 3 or len(indices) != 1 or indices[0].ndim != 1:
        return None
    return PackedWeight(_taken(weight.quantized(), lambda part: part[indices[0]]), weight.holding).expanded()


def _embed(weight: PackedWeight, ids: Tensor, *options: Any) -> Tensor | None:
    if not is_matrix(weight, transposed=False):
        return None
    rows = _taken(weight.quantized(), lambda part: part.index_select(0, ids.reshape(-1)))
    return dequantize(rows, weight.holding.dtype).view(*ids.shape, weight.shape[1])


def _copy(weight: PackedWeight, source: Any, non_blocking: bool = False) -> Tensor:
    """Takes a weight that is packed alike, as `load_state_dict` gives, or the values that it has, as DDP does."""
    if type(source) is PackedWeight and _layout(source) == _layout(weight):
        for name in weight.__tensor_flatten__()[0]:
            getattr(weight, name).copy_(getattr(source, name), non_blocking)
    elif not any(_reads_as(weight, source, dtype) for dtype in {weight.dtype, source.dtype} & set(_DTYPES)):
        _refuse_writing(f"copying {'a weight packed otherwise' if type(source) is PackedWeight else 'other values'}")
    return weight


def _reads_as(weight: PackedWeight, values: Tensor, dtype: torch.dtype) -> bool:
    read = PackedWeight(weight.quantized(), weight.holding._replace(dtype=dtype)).expanded()
    return bool((read == values.to(weight.device, dtype)).all())


def _layout(weight: PackedWeight) -> Any:
    parts = {name: getattr(weight, name) for name in weight.__tensor_flatten__()[0]}
    return weight.packing, weight.holding.transposed, {name: (part.shape, part.dtype) for name, part in parts.items()}


_STAYING_PACKED: dict[Any, Any] = {
    _aten.detach.default: _alias,
    _aten.alias.default: _alias,
    _aten.clone.default: _clone,
    copy_to: _convert,
    _aten.t.default: _transpose,
    _aten.transpose.int: _transpose,
    _aten.permute.default: _permute,
    _aten.select.int: _select,
    _aten.slice.Tensor: _slice,
    _aten.index.Tensor: _index,
    _aten.embedding.default: _embed,
    _aten.copy_.default: _copy,
}
