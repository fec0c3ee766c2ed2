"""compressed-tensors, which llm-compressor writes and vLLM reads: a scheme for each group of layers."""

import json
import math
import re
from collections import defaultdict
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from tilewright._checkpoints.files import FLOATS, Stored
from tilewright._checkpoints.layouts import layout
from tilewright._checkpoints.layouts.layout import Config, Layer, Layout, Written, count, option, refuse_option
from tilewright._kernels.formats import FORMATS, group_length
from tilewright._ops.quantize import QuantizedTensor

_CONTAINERS = {
    "int4": "pack-quantized",
    "int8": "pack-quantized",
    "fp8_e4m3": "naive-quantized",
    "mxfp8": "mxfp8-quantized",
    "mxfp4": "mxfp4-pack-quantized",
    "nvfp4": "nvfp4-pack-quantized",
}
_READ = (*dict.fromkeys(_CONTAINERS.values()), "int-quantized", "float-quantized", "mixed-precision")
_GLOBAL = ".weight_global_scale"
# NVFP4's scale is stored as its reciprocal, and some floats are no float's reciprocal. The metadata has those.
_EXACT = "tilewright.v1.reciprocal:"
_BLOCK_ROWS = 128


class Scheme(NamedTuple):
    format: str
    strategy: str
    block: tuple[int, int]  # the rows and columns to a scale; -1 is all the columns
    symmetric: bool
    ordered: bool


class CompressedTensors(Layout):
    marks = (".weight_packed", ".weight_scale", ".weight_zero_point", ".weight_shape", ".weight_g_idx", _GLOBAL)
    others = (
        ".weight",
        *(f".{of}_{part}" for of in ("input", "output") for part in ("scale", "zero_point", "global_scale")),
    )

    def __init__(self, config: Config) -> None:
        option(layout.mapping_option(config, "sparsity_config"), "format", ("dense",), "dense", "sparsity_config.")
        for name in ("transform_config", "moe_sparsity_config"):
            option(config, name, (None,))
        option(config, "format", (*_READ, None))
        self.ignore = _targets(config, "ignore")
        self.unrounded = frozenset(filter(config.get, ["kv_cache_scheme"]))
        self.schemes: dict[str, Scheme] = {}
        for name in (groups := layout.mapping_option(config, "config_groups")):
            group, within = layout.mapping_option(groups, name, "config_groups."), f"config_groups.{name}."
            self.unrounded |= set(filter(group.get, ["input_activations", "output_activations"]))
            if weights := layout.mapping_option(group, "weights", within):
                container = option(group, "format", (*_READ, None), config.get("format"), within)
                scheme = _scheme(weights, container, within + "weights.")
                self.schemes |= dict.fromkeys(_targets(group, "targets", within), scheme)

    def read(self, stored: Stored) -> QuantizedTensor:
        scheme = self._scheme_for(stored)
        if scheme.symmetric and stored.has(".weight_zero_point"):
            zeros = stored.read(".weight_zero_point", ("I8", "F8_E4M3", "U8"))  # early releases kept these
            if zeros.view(torch.uint8).any():
                raise stored.refuse(".weight_zero_point", "is not zero, but quantization_config says symmetric")
        if scheme.format.startswith("int"):
            return _read_integers(stored, scheme)
        if stored.has(".weight_g_idx"):
            raise stored.refuse(".weight_g_idx", f"is read for integers only; got {scheme.format}")
        return _read_floats(stored, scheme)

    def _scheme_for(self, stored: Stored) -> Scheme:
        """A layer's name outranks a regular expression, and that its class."""
        if not any(_names(target, stored) or target == stored.kind for target in self.ignore):
            for target in sorted(self.schemes, key=lambda target: (target.startswith("re:"), target)):
                if _names(target, stored):
                    return self.schemes[target]
            if stored.kind in self.schemes:
                return self.schemes[stored.kind]
        raise stored.refuse("", "is packed, but quantization_config's targets and ignore leave it out")


def _targets(config: Config, name: str, within: str = "") -> list[str]:
    targets = config.get(name) or []
    if not isinstance(targets, list) or not all(isinstance(target, str) for target in targets):
        raise refuse_option(within + name, "a list of names", targets)
    for target in targets:
        if target.startswith("re:"):
            layout.pattern_option(target[3:], within + name)
    return targets


def _names(target: str, stored: Stored) -> bool:
    if target.startswith("re:"):
        return any(re.match(target[3:], name) for name in stored.modules)
    return target in stored.modules


def _scheme(weights: Config, container: str | None, within: str) -> Scheme:
    kind = option(weights, "type", ("int", "float"), "int", within)
    bits = option(weights, "num_bits", (4, 8), 8, within)
    symmetric = option(weights, "symmetric", (True, False) if kind == "int" else (True,), True, within)
    ordered = weights.get("actorder") in (True, "group", "dynamic")
    option(weights, "sub_block_structure", (None,), None, within)
    size = weights.get("group_size")
    implied = "tensor" if size is None else "channel" if size == -1 else "group"
    if kind == "float" and bits == 4:
        size = option(weights, "group_size", (16, 32), None, within)
        strategy = option(weights, "strategy", ("tensor_group" if size == 16 else "group",), implied, within)
        return Scheme("nvfp4" if size == 16 else "mxfp4", strategy, (1, size), True, False)
    strategies = ("tensor", "channel", "group", *(("block",) if kind == "float" else ()))
    strategy, block = option(weights, "strategy", strategies, implied, within), (1, -1)
    if strategy == "group":
        block = (1, layout.group_option(size, within + "group_size"))
    elif strategy == "block":
        block = layout.block_option(weights.get("block_structure"), within + "block_structure")
    if (
        kind == "float"
        and block == (1, 32)
        and (container == "mxfp8-quantized" or "uint8" in str(weights.get("scale_dtype")))
    ):
        return Scheme("mxfp8", strategy, block, True, False)
    return Scheme(f"int{bits}" if kind == "int" else "fp8_e4m3", strategy, block, symmetric, ordered)


def _read_integers(stored: Stored, scheme: Scheme) -> QuantizedTensor:
    bits, group = FORMATS[scheme.format].element.bits, scheme.block[1]
    if in_words := not stored.has(".weight"):
        rows, width = stored.read(".weight_shape", ("I64", "I32"), (2,)).tolist()
        data = layout.fields_of(stored.read(".weight_packed", ("I32",), (rows, count(width * bits, 32))), 8)
    else:
        rows, width = stored.shape(".weight", 2)
        data = layout.bytes_of(_unsigned(stored, ".weight", bits, (rows, width)), bits)
    grid, whole = (rows, count(width, group)), scheme.strategy == "tensor"
    shapes = [(1,), ()] if whole else [grid]
    scales, zeros = stored.scales(".weight_scale", FLOATS, *shapes, signed=True).expand(grid), None
    if not scheme.symmetric:
        stored.shape(".weight_zero_point")
        if in_words and stored.files.entries[stored.stem + ".weight_zero_point"].dtype == "I32":
            words = stored.read(".weight_zero_point", ("I32",), (count(rows * bits, 32), grid[1]))
            zeros = layout.fields_of(words.T, bits)[:, :rows].T
        else:
            zeros = _unsigned(stored, ".weight_zero_point", bits, *shapes).expand(grid)
    ordered = scheme.ordered or stored.has(".weight_g_idx")
    order = layout.activation_order(stored, ".weight_g_idx", width, group) if ordered else None
    return layout.integers(bits, data, width, scales, group, zeros, order)


def _unsigned(stored: Stored, suffix: str, bits: int, *shapes: tuple[int, ...]) -> Tensor:
    codes = stored.read(suffix, ("I8",), *shapes).view(torch.uint8) + 2 ** (bits - 1)
    if bits == 4 and (codes > 15).any():
        raise stored.refuse(suffix, "must be from -8 to 7, since quantization_config says 4 bits")
    return codes


def _read_floats(stored: Stored, scheme: Scheme) -> QuantizedTensor:
    suffix, dtype, per_byte = (".weight_packed", "U8", 2) if "fp4" in scheme.format else (".weight", "F8_E4M3", 1)
    (rows, size), data = stored.shape(suffix, 2), stored.read(suffix, (dtype,))
    width = size * per_byte
    if scheme.format != "fp8_e4m3":
        grid = (rows, count(width, scheme.block[1]))
        scales = stored.scales(".weight_scale", ("F8_E4M3" if scheme.format == "nvfp4" else "U8",), grid)
        q = layout.packed(scheme.format, data, width, scales)
        if scheme.format == "nvfp4":
            q.scale = _read_global_scale(stored)
        return q
    if scheme.strategy == "tensor":
        return layout.packed(scheme.format, data, width, None, scale=layout.tensor_scale(stored, ".weight_scale"))
    scales = layout.block_scales(stored, ".weight_scale", (rows, width), scheme.block)
    return layout.packed(scheme.format, data, width, scales, group_size=scheme.block[1])


def _read_global_scale(stored: Stored) -> Tensor:
    scale = layout.tensor_scale(stored, _GLOBAL, inverse=True)
    # Only a neighbour counts, in case another tool has changed the tensor and kept the metadata.
    neighbours = {repr(near.item()): near for near in (scale.nextafter(scale * 2), scale.nextafter(scale / 2))}
    return neighbours.get(stored.files.metadata.get(_EXACT + stored.stem + _GLOBAL, ""), scale)


def write(layers: list[Layer], dense: list[str]) -> Written:
    tensors: dict[str, Tensor] = {}
    metadata, groups = {}, defaultdict(list)
    for layer in layers:
        q = layer.q
        if q.format not in _CONTAINERS:
            raise layer.refuse(f"compressed-tensors has layouts only for {', '.join(_CONTAINERS)}")
        if layer.kind in ("Conv1D", "stack"):
            what = "experts that a checkpoint keeps in one tensor" if layer.kind == "stack" else "Conv1D"
            raise layer.refuse(f"compressed-tensors has no layout for {what}")
        if q.permutation is not None:
            raise layer.refuse("compressed-tensors no longer reads activation order")
        parts, weights = _write_floats(layer) if FORMATS[q.format].element.kind == "float" else _write_integers(q)
        tensors |= {layer.stem + suffix: part.contiguous() for suffix, part in parts.items()}
        if q.format == "nvfp4" and parts[_GLOBAL].reciprocal() != q.scale:
            metadata[_EXACT + layer.stem + _GLOBAL] = repr(q.scale.item())
        weights = {"num_bits": FORMATS[q.format].element.bits, "dynamic": False, **weights}
        groups[json.dumps({"format": _CONTAINERS[q.format], "weights": weights})].append(layer)
    schemes = [
        json.loads(scheme) | {"targets": _write_targets(members, by_class=i == 0)}
        for i, (scheme, members) in enumerate(sorted(groups.items(), key=lambda item: -len(item[1])))
    ]
    containers = {scheme["format"] for scheme in schemes}
    config = {
        "quant_method": "compressed-tensors",
        "quantization_status": "compressed",
        "format": containers.pop() if len(containers) == 1 else "mixed-precision",
        "config_groups": {f"group_{i}": scheme for i, scheme in enumerate(schemes)},
        "ignore": dense,
    }
    return Written(tensors, config, metadata)


def _write_targets(layers: list[Layer], by_class: bool) -> list[str]:
    targets = ["Linear"] * by_class
    for layer in layers:
        if layer.kind == "expert" and not by_class:  # transformers finds the experts' scheme by a regular expression
            targets.append(f"re:{re.escape(layer.stem)}$")
        elif layer.kind == "Embedding" or not by_class:
            targets += dict.fromkeys((layer.module, layer.stem))
    return targets


def _even_groups(q: QuantizedTensor, *parts: Tensor) -> tuple[dict[str, Any], list[Tensor]]:
    """The library has no short last group, so such a weight is written in smaller ones that repeat their scales."""
    width = q.shape[-1]
    group = group_length(q.group_size, width)
    if group == width and q.group_size != width:
        return {"strategy": "channel"}, list(parts)
    even = math.gcd(width, group)
    finer = [part.repeat_interleave(group // even, -1)[:, : width // even] for part in parts]
    return {"strategy": "group", "group_size": even}, finer


def _words(data: Tensor) -> Tensor:
    data = F.pad(data, (0, spare)) if (spare := -data.shape[-1] % 4) else data
    return data.flatten().view(torch.int32).view(len(data), -1)


def _write_integers(q: QuantizedTensor) -> tuple[dict[str, Tensor], dict[str, Any]]:
    bits = FORMATS[q.format].element.bits
    weights, (scales, *zeros) = _even_groups(q, *(part for part in (q.block_scales, q.zero_points) if part is not None))
    parts = {
        ".weight_packed": _words(layout.flip_sign(q.data, bits)),
        ".weight_scale": scales,
        ".weight_shape": torch.tensor(q.shape),
    }
    if zeros:
        parts[".weight_zero_point"] = _words(layout.bytes_of(layout.flip_sign(zeros[0], bits).T, bits)).T
    return parts, {"type": "int", "symmetric": not zeros, **weights}


def _write_floats(layer: Layer) -> tuple[dict[str, Tensor], dict[str, Any]]:
    q, scales, block = layer.q, layer.q.block_scales, FORMATS[layer.q.format].block
    (rows, width), parts = q.shape, {".weight_packed" if "fp4" in q.format else ".weight": q.data}
    weights: dict[str, Any]
    if scales is None:
        scales = q.scale.reshape(-1, 1) if q.scale.ndim else q.scale.reshape(1)
        weights = {"strategy": "channel" if q.scale.ndim else "tensor"}
    elif block and width % block:
        raise layer.refuse(f"compressed-tensors needs rows of whole blocks of {block}; got {width} elements")
    elif q.format == "nvfp4":
        parts[_GLOBAL] = q.scale.reciprocal().reshape(1)
        weights = {"strategy": "tensor_group", "group_size": block, "scale_dtype": "torch.float8_e4m3fn"}
    elif block:
        scales = scales.view(torch.uint8)
        weights = {"strategy": "group", "group_size": block, "scale_dtype": "torch.uint8"}
    elif q.group_size != -1 and torch.equal(scales[::_BLOCK_ROWS].repeat_interleave(_BLOCK_ROWS, 0)[:rows], scales):
        scales, weights = scales[::_BLOCK_ROWS], {"strategy": "block", "block_structure": [_BLOCK_ROWS, q.group_size]}
    else:
        weights, (scales,) = _even_groups(q, scales)
    return parts | {".weight_scale": scales}, {"type": "float", "symmetric": True, **weights}
