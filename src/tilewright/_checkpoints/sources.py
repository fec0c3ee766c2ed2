"""Which of a checkpoint's tensors make which of a model's packed weights."""

import copy
import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key

from tilewright._checkpoints.files import FLOATS, Files, Stored
from tilewright._checkpoints.layouts.layout import Layout
from tilewright._checkpoints.rows import Rows
from tilewright._models.quantized import along_k
from tilewright._ops.quantize import QuantizedTensor

_LAST_NUMBER = re.compile(r"(?<=\.)\d+(?=\.)(?!.*\.\d+\.)")


@dataclass
class Sources:
    """Those of one parameter. There are several where transformers stacks experts, or joins projections."""

    converter: Any
    stored: list[Stored] = field(default_factory=list)
    patterns: list[str] = field(default_factory=list)  # the converter's, that each matched
    keys: list[str] = field(default_factory=list)  # of all their tensors, after renaming
    nbytes: int = 0

    def read(self, layout: Layout, model: Any, target: str, device: Any) -> dict[str, QuantizedTensor]:
        """By parameter: `target`, and any others that the converter splits from the same tensors."""
        self._check_complete(model, target)
        weights = {each.stem: layout.read(replace(each, device=device)) for each in self.stored}
        if self.converter is None:
            stem, q = weights.popitem()
            if len(q.shape) not in layout.turns and along_k(model, target, torch.empty(0, 1)).shape != (0, 1):
                raise ValueError(f"from_pretrained: {stem} is packed along its outputs, and we multiply along inputs")
            return {target: q}
        rows, results = Rows("from_pretrained", weights), {}
        for name, labels in self._converted(rows.labels(), model, target).items():
            if (joined := rows.follow(name, along_k(model, name, labels))) is None:
                cause = f"transformers rearranges its columns to make {name} ({self.converter.operations})"
                raise self.stored[0].refuse("", f"cannot stay packed, since {cause}")
            results[name] = joined
        return results

    def read_dense(self, model: Any, target: str, device: Any) -> dict[str, Tensor]:
        """As `read`, for a checkpoint that is not packed."""
        self._check_complete(model, target)
        dtype = model.get_parameter(target).dtype
        dense = {each.stem: replace(each, device=device).read("", (*FLOATS, "F64")).to(dtype) for each in self.stored}
        return self._converted(dense, model, target) if self.converter else {target: dense.popitem()[1]}

    def _converted(self, tensors: dict[str, Tensor], model: Any, target: str) -> dict[str, Tensor]:
        """Empties `tensors`, so that each is freed once it has been copied."""
        converter, shapes = copy.deepcopy(self.converter), {stem: each.shape for stem, each in tensors.items()}
        for stem, pattern in zip(shapes, self.patterns, strict=True):
            converter.add_tensor(target, stem, pattern, tensors.pop(stem))
        try:
            return converter.convert(target, model=model, config=model.config)
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:
            usual = max(shapes.values(), key=list(shapes.values()).count)
            odd = next((stem for stem, shape in shapes.items() if shape != usual), self.stored[0].stem)
            raise ValueError(f"from_pretrained: {odd} does not fit the other parts of {target} ({error})") from error

    def _check_complete(self, model: Any, target: str) -> None:
        if self.converter is None:
            if len(self.stored) > 1:
                raise self.stored[0].refuse("", f"and {self.stored[1].stem} are both {target}")
            return
        experts = model.get_parameter(target).shape[0]
        for pattern in self.converter.source_patterns:
            stems = [each.stem for each, matched in zip(self.stored, self.patterns, strict=True) if matched == pattern]
            if not stems:
                raise self.stored[0].refuse("", f"must be joined with {pattern}, which is missing or packed otherwise")
            if "*" in pattern and len(self.converter.target_patterns) == 1:
                for stem in (_LAST_NUMBER.sub(str(number), stems[0]) for number in range(experts)):
                    if stem not in stems:
                        raise ValueError(f"from_pretrained: {stem} is missing, or is not stored as other experts are")


def find_sources(
    files: Files, layout: Layout | None, model: Any, conversions: list[Any], to_pack: Collection[str]
) -> dict[str, Sources]:
    """By parameter, for those that are packed or are `to_pack`.

    It refuses any other tensor that would change a packed layer's meaning, or be cast to floats.
    """
    renamings = [each for each in conversions if isinstance(each, WeightRenaming)]
    converters = [each for each in conversions if isinstance(each, WeightConverter)]
    by_pattern = {pattern: each for each in converters for pattern in each.source_patterns}
    state, modules = model.state_dict(), dict(model.named_modules())
    in_layers = set(filter(_LAST_NUMBER.search, modules))

    def renamed(key: str) -> str:
        return rename_source_key(key, renamings, [])[0]

    def destination(key: str) -> tuple[str, str | None]:
        target, pattern = rename_source_key(key, renamings, converters, model.base_model_prefix, state)
        return (key, None) if target not in state and key in state else (target, pattern)

    found: dict[str, Sources] = {}
    stems, claimed, elsewhere = _stems(files, layout), set(), set()
    for stem in stems:
        assert layout is not None
        keys = [stem + suffix for suffix in (*layout.marks, *layout.others) if stem + suffix in files.entries]
        target, pattern = destination(stem + ".weight")
        if target not in state:
            target, pattern = destination(stem)
        if target not in state or state[target].ndim < 2:
            if renamed(stem) in modules or renamed(stem).rpartition(".")[0] in in_layers:
                raise ValueError(f"from_pretrained: {keys[0]} belongs to no linear layer, and we cannot apply it")
            claimed.update(keys)  # such as a head for speculation. transformers lists those
            elsewhere.add(stem)
            continue
        sources = found.setdefault(target, Sources(by_pattern.get(pattern)))
        path = target.rpartition(".")[0]
        kind = "Embedding" if isinstance(model.get_submodule(path), nn.Embedding) else "Linear"
        sources.stored.append(Stored(files, stem, (stem, renamed(stem), *[path] * (pattern is None)), kind))
        sources.patterns.append(pattern or "")
        sources.keys += map(renamed, keys)
        sources.nbytes += sum(files.entries[key].nbytes for key in keys)
        claimed.update(keys)

    for key in _in_order(files.entries.keys() - claimed):
        (target, pattern), dtype, stem = destination(key), files.entries[key].dtype, key.rpartition(".")[0]
        if layout and target in found:
            raise ValueError(f"from_pretrained: {key} is not packed, but other tensors of {target} are")
        if target in state and state[target].is_floating_point() and dtype not in (*FLOATS, "F64"):
            cause = "its scales are missing" if layout else "config.json has no quantization_config"
            raise ValueError(f"from_pretrained: {key} is {dtype}, and {cause}")
        if key.endswith((".qweight", ".weight_packed", "_blocks")) and target not in state:
            cause = "is for another layout" if layout else "is not in config.json"
            raise ValueError(f"from_pretrained: {key} is packed, but quantization_config {cause}")
        if target in to_pack:
            sources = found.setdefault(target, Sources(by_pattern.get(pattern)))
            sources.stored.append(Stored(files, key, ()))
            sources.patterns.append(pattern or "")
            sources.keys.append(renamed(key))
        stray = target not in state and stem in stems and stem not in elsewhere
        if stray and (not key.endswith(".bias") or Stored(files, key, ()).read("", FLOATS).any()):  # AutoGPTQ's are 0
            raise ValueError(f"from_pretrained: {key} is part of a packed layer, and we cannot apply it")
    return found


def _stems(files: Files, layout: Layout | None) -> dict[str, None]:
    marks = sorted(layout.marks if layout else (), key=len, reverse=True)
    stems = {next((key.removesuffix(m) for m in marks if key.endswith(m)), "") for key in files.entries} - {""}
    return dict.fromkeys(_in_order(stems))


def _in_order(keys: Iterable[str]) -> list[str]:
    """That in which transformers stacks them."""
    return sorted(keys, key=lambda key: re.sub(r"\d+", lambda number: number[0].zfill(9), key))
