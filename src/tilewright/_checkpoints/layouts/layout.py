"""What every layout is, and the steps that several share."""

import re
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from tilewright._checkpoints.files import FLOATS, Stored
from tilewright._kernels.formats import FORMATS, SMALLEST_SCALE
from tilewright._ops.quantize import QuantizedTensor
from tilewright._runtime.layout import ceil_div

Config = Mapping[str, Any]


class Layout:
    """Reads one library's tensors. It is made from a `quantization_config`, and refuses the options that we lack."""

    marks: ClassVar[tuple[str, ...]]  # a key with one of these suffixes shows a packed weight
    others: ClassVar[tuple[str, ...]] = ()  # the other suffixes that such a weight may have
    turns: ClassVar[tuple[int, ...]] = ()  # weights with these many axes are (..., N, K) even where a module's are not
    unrounded: frozenset[str] = frozenset()  # the options that ask for quantized activations, or a quantized cache

    def __init__(self, config: Config) -> None:
        raise NotImplementedError

    def read(self, stored: Stored) -> QuantizedTensor:
        raise NotImplementedError


class Layer(NamedTuple):
    """A weight to write, as its checkpoint would hold it if it were not packed."""

    stem: str  # its key, less any ".weight"
    module: str  # its module's name in the model; an expert's is its stem
    kind: str  # "Linear", "Embedding", "Conv1D", "expert", or "stack" for experts that a checkpoint keeps together
    q: QuantizedTensor

    def refuse(self, reason: str) -> ValueError:
        return ValueError(
            f"save_pretrained: cannot write {self.stem} in {self.q.format}: {reason}. Nothing was written"
        )


class Written(NamedTuple):
    tensors: dict[str, Tensor]
    config: dict[str, Any]
    metadata: dict[str, str]


def option(config: Config, name: str, allowed: Sequence[Any], default: Any = None, within: str = "") -> Any:
    """The option's value, if it is one that we can honour. Empty counts as absent."""
    value = default if config.get(name) in (None, {}, []) else config[name]
    if value not in allowed:
        wanted = " or ".join("absent" if choice is None else repr(choice) for choice in allowed)
        raise refuse_option(within + name, wanted, value)
    return value


def refuse_option(name: str, wanted: str, value: Any) -> ValueError:
    return ValueError(f"from_pretrained: quantization_config's {name} must be {wanted}; got {value!r:.200}")


def mapping_option(config: Config, name: str, within: str = "") -> Config:
    if not isinstance(value := config.get(name) or {}, Mapping):
        raise refuse_option(within + name, "a mapping", value)
    return value


def pattern_option(pattern: str, name: str) -> None:
    try:
        re.compile(pattern)
    except re.error as error:
        raise refuse_option(name, "made of regular expressions", pattern) from error


def group_option(value: Any, name: str) -> int:
    if type(value) is not int or not (value > 0 or value == -1):
        raise refuse_option(name, "a positive integer or -1", value)
    return value


def block_option(value: Any, name: str) -> tuple[int, int]:
    if not isinstance(value, list | tuple) or len(value) != 2 or not all(type(n) is int and n > 0 for n in value):
        raise refuse_option(name, "two positive integers", value)
    return value[0], value[1]


def count(size: int, group: int) -> int:
    """How many groups cover `size`."""
    return 1 if group < 0 else ceil_div(size, group)


def packed(format: str, data: Tensor, width: int, scales: Tensor | None, **fields: Any) -> QuantizedTensor:
    scale = fields.pop("scale", torch.ones((), dtype=torch.float32, device=data.device))
    shape = torch.Size((*data.shape[:-1], width))
    scales = scales if scales is None else scales.contiguous()
    return QuantizedTensor(data.contiguous().view(FORMATS[format].dtype), scale, scales, format, shape, **fields)


def fields_of(words: Tensor, bits: int) -> Tensor:
    """The 4-bit or 8-bit fields of each row, low first, a byte to each."""
    data = words.flatten().view(torch.uint8).view(*words.shape[:-1], -1)
    return data if bits == 8 else torch.stack((data & 15, data >> 4), -1).flatten(-2)


def bytes_of(fields: Tensor, bits: int) -> Tensor:
    """The inverse of `fields_of`, filled up with zeros."""
    if bits == 8:
        return fields
    pairs = F.pad(fields, (0, fields.shape[-1] % 2)).unflatten(-1, (-1, 2))
    return pairs[..., 0] | pairs[..., 1] << 4


def flip_sign(codes: Tensor, bits: int) -> Tensor:
    """Between other libraries' unsigned codes and ours, of which the 8-bit ones are signed."""
    return codes.view(torch.uint8) ^ 128 if bits == 8 else codes.view(torch.uint8)


def integers(
    bits: int, data: Tensor, width: int, scales: Tensor, group: int, zeros: Tensor | None, order: Tensor | None = None
) -> QuantizedTensor:
    """From rows of unsigned codes and zero points. With an `order`, the codes are sorted into their groups."""
    if order is not None:
        data = bytes_of(fields_of(data, bits).index_select(-1, order), bits)
    if zeros is not None:
        symmetric = bool((zeros == 2 ** (bits - 1)).all())
        zeros = None if symmetric else flip_sign(zeros.contiguous(), bits).view(torch.int8)
    data = flip_sign(data[:, : count(width * bits, 8)], bits)
    return packed(f"int{bits}", data, width, scales, group_size=group, zero_points=zeros, permutation=order)


def activation_order(stored: Stored, suffix: str, width: int, group: int) -> Tensor | None:
    """The columns in the order of their groups; None if they are in it already."""
    groups, order = stored.read(suffix, ("I32", "I64"), (width,)).sort(stable=True)
    if groups[0] < 0 or groups[-1] >= count(width, group):
        raise stored.refuse(suffix, f"must be from 0 to {count(width, group) - 1}; got {groups[0]} to {groups[-1]}")
    columns = torch.arange(width, device=order.device)
    if (groups != columns // (width if group < 0 else group)).any():
        raise stored.refuse(suffix, f"must give each group {group} columns; got {groups.bincount().tolist()}")
    return None if torch.equal(order, columns) else order.int()


def block_scales(stored: Stored, suffix: str, shape: Sequence[int], block: tuple[int, int]) -> Tensor:
    """Scales of two-dimensional blocks, repeated down their rows."""
    *stack, rows, width = shape
    grid = (*stack, count(rows, block[0]), count(width, block[1]))
    scales = stored.scales(suffix, (*FLOATS, "F8_E8M0", "U8"), grid)
    return (scales.float() if scales.itemsize == 1 else scales).repeat_interleave(block[0], -2)[..., :rows, :]


def tensor_scale(stored: Stored, suffix: str, *, inverse: bool = False) -> Tensor:
    given = stored.scales(suffix, FLOATS, (), (1,), (1, 1)).float()
    scale = given.reciprocal() if inverse else given
    if not (scale.isfinite() and scale >= SMALLEST_SCALE):
        raise stored.refuse(suffix, f"must be positive, and have a reciprocal in float32; got {given}")
    return scale
