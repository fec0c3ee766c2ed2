"""QuantizedTensor, and its stored forms."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from tilewright._kernels.formats import FORMATS, LARGEST_SCALE, NAMES, SMALLEST_SCALE
from tilewright._kernels.formats.operand import Operand
from tilewright._runtime import checks
from tilewright._runtime.boundary import check_storage
from tilewright._runtime.torch_internals import pytree

STORED_VERSION = 1


@dataclass(eq=False, repr=False)
class QuantizedTensor:
    """A tensor of `shape` in a low-precision `format`: value = element × block scale × scale.

    `data` holds the packed elements, `scale` is a float32 scalar, and `block_scales` is None for a format without
    blocks.
    """

    data: Tensor
    scale: Tensor
    block_scales: Tensor | None
    format: str
    shape: torch.Size
    group_size: int | None = None
    zero_points: Tensor | None = None
    permutation: Tensor | None = None

    @property
    def device(self) -> torch.device:
        return self.data.device

    @property
    def nbytes(self) -> int:
        """The size of the elements and all the scales."""
        return sum(part.nbytes for part in (self.data, self.scale, self.block_scales) if part is not None)

    def to(self, device: torch.device | str | int, non_blocking: bool = False) -> "QuantizedTensor":
        """The same bits on `device`."""
        if not isinstance(device, (torch.device, str, int)):
            raise TypeError(f"QuantizedTensor.to: device must be a device (for a dtype, dequantize); got {device!r}")
        data, scale = (part.to(device, non_blocking=non_blocking) for part in (self.data, self.scale))
        block_scales = None if self.block_scales is None else self.block_scales.to(device, non_blocking=non_blocking)
        return QuantizedTensor(data, scale, block_scales, self.format, self.shape)

    def cpu(self) -> "QuantizedTensor":
        return self.to("cpu")

    def cuda(self, device: torch.device | str | int | None = None) -> "QuantizedTensor":
        return self.to("cuda" if device is None else device)

    def state_dict(self, prefix: str = "") -> dict[str, Tensor]:
        """Plain tensors, for safetensors. With a `prefix` on the keys, many can share a file."""
        check_consistent("state_dict", self)
        state = {
            "version": torch.tensor(STORED_VERSION, device="cpu"),
            "format": torch.tensor(list(self.format.encode()), dtype=torch.uint8, device="cpu"),
            "shape": torch.tensor(self.shape, dtype=torch.int64, device="cpu"),
            "data": self.data.view(torch.uint8).contiguous(),  # safetensors lacks some of the float8 dtypes
            "scale": self.scale,
        }
        if self.block_scales is not None:
            state["block_scales"] = self.block_scales.view(torch.uint8).contiguous()
        return {prefix + key: value for key, value in state.items()}

    @classmethod
    def from_state_dict(cls, state: Mapping[str, Tensor], prefix: str = "") -> "QuantizedTensor":
        """The inverse of `state_dict`. Refuses a state that is incomplete, damaged or of an unknown version."""
        op = "from_state_dict"
        if not isinstance(state, Mapping):
            raise TypeError(f"{op}: state must be a mapping of names to tensors; got {checks.describe(state)}")

        def entry(key: str, dtype: torch.dtype, axes: int | None = None) -> Tensor:
            if prefix + key not in state:
                raise ValueError(f"{op}: state must have the key {prefix + key!r}; got {list(state)[:12]}")
            value = state[prefix + key]
            _check_dense(op, key, value, dtype)
            if axes is not None and value.ndim != axes:
                raise ValueError(f"{op}: {key} must have {axes} axes; got shape {tuple(value.shape)}")
            return value

        _check_version(op, entry("version", torch.int64, 0).item())
        name = bytes(entry("format", torch.uint8, 1).tolist()).decode(errors="replace")
        checks.one_of(op, "format", name, NAMES)
        format, block_scales = FORMATS[name], None
        if format.block or prefix + "block_scales" in state:
            block_scales = entry("block_scales", torch.uint8).view(format.block_dtype)
        shape = torch.Size(entry("shape", torch.int64, 1).tolist())
        q = cls(entry("data", torch.uint8).view(format.dtype), entry("scale", torch.float32), block_scales, name, shape)
        check_consistent(op, q)
        _check_scales(op, q)
        return q

    # Not `state_dict`: torch.load's map_location would move its header tensors too, even to the meta device.
    def __getstate__(self) -> dict[str, Any]:
        return {"version": STORED_VERSION, **vars(self), "shape": tuple(self.shape)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        _check_version("QuantizedTensor", state.get("version"))
        for field in self.__dataclass_fields__:
            setattr(self, field, state.get(field))
        check_consistent("QuantizedTensor", self)
        _check_scales("QuantizedTensor", self)
        self.shape = torch.Size(self.shape)

    def __repr__(self) -> str:
        return f"QuantizedTensor(format={self.format!r}, shape={tuple(self.shape)}, device='{self.device}')"


def operand_of(q: QuantizedTensor, int8_activations: bool = False) -> Operand:
    """A consistent `q` as kernels take it."""
    spec, width = FORMATS[q.format], q.shape[-1] if len(q.shape) else 1
    block_scales = q.block_scales.view(torch.uint8) if spec.block and q.block_scales is not None else q.block_scales
    block_scales, zero_points, permutation = (
        part if part is None else part.contiguous() for part in (block_scales, q.zero_points, q.permutation)
    )
    return Operand(
        q.data.view(torch.uint8).contiguous(),
        spec,
        q.scale.detach().contiguous(),
        block_scales,
        width,
        group_size=0 if q.group_size is None else max(1, width if q.group_size < 0 else min(q.group_size, width)),
        zero_points=zero_points,
        permutation=permutation,
        int8_activations=int8_activations,
    )


def check_consistent(op: str, q: QuantizedTensor) -> None:
    """Every part has the dtype, shape and device that the format and shape call for."""
    checks.one_of(op, "format", q.format, NAMES)
    if not isinstance(q.shape, (tuple, list, torch.Size)):
        raise TypeError(f"{op}: shape must be a sequence of integers; got {checks.describe(q.shape)}")
    for size in q.shape:
        if not isinstance(size, (int, torch.SymInt)) or size < 0:
            raise ValueError(f"{op}: shape must hold non-negative integers; got {tuple(q.shape)}")
    format = FORMATS[q.format]
    parts: list[Any] = [
        ("data", q.data, format.dtype, format.data_shape(q.shape)),
        ("scale", q.scale, torch.float32, ()),
    ]
    if format.block:
        parts.append(("block_scales", q.block_scales, format.block_dtype, format.block_shape(q.shape)))
    elif q.block_scales is not None:
        raise ValueError(f"{op}: block_scales must be None for {q.format}; got {checks.describe(q.block_scales)}")
    for name, part, dtype, shape in parts:
        _check_dense(op, name, part, dtype)
        check_storage(op, name, part)
        checks.shape(op, name, part, shape)
        if part.device != q.data.device:
            raise ValueError(f"{op}: {name} must be on {q.data.device}, with the data; got {part.device}")


def _check_scales(op: str, q: QuantizedTensor) -> None:
    """Refuses what `quantize` never writes. A NaN passes, since that is how it records one in its input."""
    if q.scale.is_meta or type(q.scale) is not Tensor:
        return
    if not math.isnan(scale := q.scale.item()):
        checks.number(op, "scale", scale, SMALLEST_SCALE, LARGEST_SCALE)
    if q.block_scales is not None and q.block_scales.dtype is torch.float8_e4m3fn:
        bits = q.block_scales.view(torch.uint8)
        if ((bits > 0x80) & (bits < 0xFF)).any():
            raise ValueError(
                f"{op}: block_scales must not be negative; got {q.block_scales.float().nan_to_num().min()}"
            )


def _check_dense(op: str, name: str, value: Any, dtype: torch.dtype) -> None:
    if not isinstance(value, Tensor) or value.dtype != dtype or value.layout is not torch.strided:
        raise TypeError(f"{op}: {name} must be a {dtype} tensor; got {checks.describe(value)}")


def _check_version(op: str, version: object) -> None:
    if version != STORED_VERSION:
        raise ValueError(f"{op}: version must be {STORED_VERSION}, the one that this Tilewright reads; got {version}")


def _flatten(q: QuantizedTensor) -> tuple[list[Any], Any]:
    return [q.data, q.scale, q.block_scales], (q.format, tuple(q.shape))


def _flatten_with_keys(q: QuantizedTensor) -> tuple[list[Any], Any]:
    parts, context = _flatten(q)
    return list(zip(map(pytree.GetAttrKey, ("data", "scale", "block_scales")), parts, strict=True)), context


def _unflatten(parts: Any, context: Any) -> QuantizedTensor:
    data, scale, block_scales = parts
    format, shape = context
    return QuantizedTensor(data, scale, block_scales, format, torch.Size(shape))


QuantizedTensor.__module__ = "tilewright"  # pickles hold this name, so it must be the public one
torch.serialization.add_safe_globals([QuantizedTensor])
pytree.register_pytree_node(
    QuantizedTensor,
    _flatten,
    _unflatten,
    serialized_type_name="tilewright.QuantizedTensor",
    flatten_with_keys_fn=_flatten_with_keys,
)
