"""A checkpoint's safetensors files, read one checked tensor at a time."""

import json
import math
import os
from collections.abc import Collection, Iterable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

_DTYPES = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
FLOATS = tuple(_DTYPES)
_BYTES = {"F64": 8, "I64": 8, "F32": 4, "I32": 4, "F16": 2, "BF16": 2}


class Entry(NamedTuple):
    file: Any
    dtype: str  # by safetensors' name
    shape: tuple[int, ...]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * _BYTES.get(self.dtype, 1)


class Files:
    def __init__(self, paths: Iterable[str], until: ExitStack) -> None:
        self.entries: dict[str, Entry] = {}
        self.metadata: dict[str, str] = {}
        for path in paths:
            try:  # not mapped, so that what was read and repacked does not stay resident
                file = until.enter_context(safe_open(path, framework="pt", backend="pread"))
            except SafetensorError as error:
                raise ValueError(f"from_pretrained: {path} is {_damage(path)} ({error})") from error
            self.metadata |= file.metadata() or {}
            for key in file.keys():  # noqa: SIM118
                if key in self.entries:
                    raise ValueError(f"from_pretrained: {key} is in two shards, of which {path} is one")
                header = file.get_slice(key)
                self.entries[key] = Entry(file, header.get_dtype(), tuple(header.get_shape()))

    def usual_dtype(self) -> torch.dtype | None:
        """That of the largest tensor of floats. The first, which transformers goes by, may be scales."""
        floats = [entry for entry in self.entries.values() if entry.dtype in FLOATS]
        return _DTYPES[max(floats, key=lambda entry: math.prod(entry.shape)).dtype] if floats else None


def _damage(path: str) -> str:
    """safetensors does not say which tensor a file ends in."""
    size = os.path.getsize(path)
    try:
        with open(path, "rb") as file:
            header = json.loads(file.read(min(int.from_bytes(file.read(8), "little"), size, 10**8)))
            room = size - file.tell()
        ends = ((entry["data_offsets"][1], key) for key, entry in header.items() if key != "__metadata__")
        return f"cut short, at {min(end for end in ends if end[0] > room)[1]}"
    except (ValueError, LookupError, TypeError, AttributeError):
        return "damaged, or not a safetensors file"


@dataclass(frozen=True)
class Stored:
    """The tensors that hold one packed weight. Each one's key is `stem` and a suffix."""

    files: Files
    stem: str
    modules: tuple[str, ...]  # what a config may call its layer: the checkpoint's name, and the model's
    kind: str = "Linear"
    device: torch.device | str | int = "cpu"

    def has(self, suffix: str) -> bool:
        return self.stem + suffix in self.files.entries

    def refuse(self, suffix: str, fault: str) -> ValueError:
        return ValueError(f"from_pretrained: {self.stem}{suffix} {fault}")

    def shape(self, suffix: str, axes: int | None = None) -> tuple[int, ...]:
        if not self.has(suffix):
            raise self.refuse(suffix, "is missing from the checkpoint")
        shape = self.files.entries[self.stem + suffix].shape
        if axes not in (None, len(shape)) or 0 in shape:
            raise self.refuse(suffix, f"must have {axes or 'only'} axes that are not empty; got shape {shape}")
        return shape

    def read(self, suffix: str, dtypes: Collection[str], *shapes: Sequence[int]) -> Tensor:
        """The tensor, which has one of `shapes` if any are given, and is returned in the first."""
        shape, entry = self.shape(suffix), self.files.entries[self.stem + suffix]
        if entry.dtype not in dtypes:
            raise self.refuse(suffix, f"must be {' or '.join(dtypes)}; got {entry.dtype}")
        if shapes and shape not in map(tuple, shapes):
            beside = (f"{key} {e.shape}" for key, e in self.files.entries.items() if key.startswith(self.stem + "."))
            raise self.refuse(
                suffix,
                f"must have shape {tuple(shapes[0])}, to agree with the config and its layer's other tensors; "
                f"got {shape}. {', '.join(beside)}".rstrip(),
            )
        return entry.file.get_tensor(self.stem + suffix).to(self.device).reshape(shapes[0] if shapes else shape)

    def scales(self, suffix: str, dtypes: Collection[str], *shapes: Sequence[int], signed: bool = False) -> Tensor:
        """As `read`, for finite scales. Bytes are exponents."""
        scales = self.read(suffix, dtypes, *shapes)
        scales = scales.view(torch.float8_e8m0fnu) if scales.dtype is torch.uint8 else scales
        values = scales.float()
        if (wrong := ~values.isfinite() if signed else ~values.isfinite() | (values < 0)).any():
            raise self.refuse(suffix, f"must be finite{'' if signed else ' and not negative'}; got {values[wrong][0]}")
        return scales
