"""Tiny checkpoints that other libraries wrote, and editing them."""

import json
import shutil
import warnings
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from tiny_models import tiny
from torch import nn
from transformers import AutoModelForCausalLM

import tilewright as tw
from tilewright._models.quantized import along_k, packed_weights

FIXTURES = Path(__file__).parent / "fixtures" / "checkpoints"
IDS = torch.arange(3, 11)[None]
SIZES = {"num_hidden_layers": 1, "intermediate_size": 96, "vocab_size": 48}


def small(family="llama", **config):
    return tiny(family, **SIZES | config).eval()


def load(folder, **options):
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "from_pretrained does not apply")
        return tw.from_pretrained(folder, **{"dtype": torch.float32} | options)


def logits(model):
    with torch.no_grad():
        return model(IDS.to(model.device)).logits.cpu()


def values(model):
    """Of the packed weights, as a dense model would hold them."""
    return {name: along_k(model, name, tw.dequantize(q)).cpu() for name, q in packed_weights(model).items()}


def assert_near(got, expected, tolerance):
    assert got.shape == expected.shape
    assert (error := (got - expected).abs().max() / expected.abs().max()) <= tolerance, error


def assert_same_weights(model, other):
    ours, theirs = values(model), values(other)
    assert ours and ours.keys() == theirs.keys()
    assert [name for name in ours if not torch.equal(ours[name], theirs[name])] == []


def copy_of(name, tmp_path):
    return Path(shutil.copytree(FIXTURES / name, tmp_path / name))


@contextmanager
def editing(path):
    """The contents of a JSON or safetensors file, which are written back."""
    is_json = path.suffix == ".json"
    contents = json.loads(path.read_text()) if is_json else {k: v.clone() for k, v in load_file(path).items()}
    yield contents
    path.write_text(json.dumps(contents)) if is_json else save_file(contents, path, {"format": "pt"})


def shard(folder):
    """In two, with each layer's tensors in both."""
    tensors = load_file(folder / "model.safetensors")
    places = {key: f"model-0000{i % 2 + 1}-of-00002.safetensors" for i, key in enumerate(tensors)}
    for file in set(places.values()):
        save_file({key: tensors[key] for key in places if places[key] == file}, folder / file, {"format": "pt"})
    (folder / "model.safetensors").unlink()
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": places}))
    return folder


def _layers_by_key(tensors):
    """Modules under a checkpoint's own names, with a layer for each expert, as llm-compressor arranges them."""
    root = nn.Module()
    for key, tensor in tensors.items():
        *path, attribute = key.split(".")
        parent, weight = root, tensors.get(".".join((*path, "weight")))
        for depth, part in enumerate(path, 1):
            if not hasattr(parent, part):
                linear = depth == len(path) and weight is not None and weight.ndim == 2 and "embed" not in key
                parent.add_module(part, nn.Linear(*weight.shape[::-1], bias=False) if linear else nn.Module())
            parent = getattr(parent, part)
        setattr(parent, attribute, nn.Parameter(tensor.clone(), requires_grad=False))
    return root


def _with_weights(dense, decoded):
    """The stock model in the folder `dense`, with these in place of its tensors."""
    with editing(dense / "model.safetensors") as tensors:
        tensors |= {key: decoded[key].float().contiguous() for key in tensors}
    return AutoModelForCausalLM.from_pretrained(dense)


def decoded_by_its_library(folder, like):
    """A stock model such as `like`, with the weights that the layout's library alone reads from `folder`."""
    config = json.loads((folder / "config.json").read_text())["quantization_config"]
    library = pytest.importorskip(config["quant_method"].replace("-", "_"))
    tensors = {key: each for file in folder.glob("*.safetensors") for key, each in load_file(file).items()}
    like.save_pretrained(dense := folder / "dense")
    if config["quant_method"] == "bitsandbytes":
        for key in [key.removesuffix(".absmax") for key in tensors if key.endswith(".absmax")]:
            parts = {name.removeprefix(key + "."): each for name, each in tensors.items() if name.startswith(key + ".")}
            state = library.functional.QuantState.from_dict(parts, "cpu")
            tensors[key] = library.functional.dequantize_4bit(tensors[key], state)
        return _with_weights(dense, tensors)
    layers = _layers_by_key(load_file(dense / "model.safetensors"))
    config = library.quantization.QuantizationConfig.model_validate(config)
    library.quantization.apply_quantization_config(layers, config)
    (compressor := library.compressors.ModelCompressor(quantization_config=config)).compress_model(layers)
    layers.load_state_dict(tensors, assign=True)
    compressor.decompress_model(layers)
    return _with_weights(dense, layers.state_dict())


def by_compressed_tensors(folder, model, scheme, ignore=("lm_head", "re:.*gate$")):
    """Has the library quantize and write `model`. Returns a stock model with the weights that it decodes."""
    pytest.importorskip("compressed_tensors")
    from compressed_tensors.compressors import ModelCompressor
    from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    model.save_pretrained(dense := folder / "dense")
    layers = _layers_by_key(load_file(dense / "model.safetensors"))
    groups = {scheme: ["Linear"]} if isinstance(scheme, str) else {"a": {"targets": ["Linear"], "weights": scheme}}
    apply_quantization_config(layers, QuantizationConfig(config_groups=groups, ignore=list(ignore)))
    for layer in layers.modules():
        if hasattr(layer, "weight_scale"):
            options, weight, outer = layer.quantization_scheme.weights, layer.weight, None
            rows, columns = (*layer.weight_scale.shape, 1)[:2]
            blocks = weight.view(rows, len(weight) // rows, columns, -1)
            if hasattr(layer, "weight_global_scale"):
                layer.weight_global_scale.data = outer = generate_gparam(weight.min(), weight.max())
            scale, zero = calculate_qparams(blocks.amin((1, 3)), blocks.amax((1, 3)), options, outer)
            layer.weight_scale.data = scale.view_as(layer.weight_scale)
            if hasattr(layer, "weight_zero_point"):
                layer.weight_zero_point.data = zero.view_as(layer.weight_zero_point)
    compressor = ModelCompressor.from_pretrained_model(layers)
    compressor.compress_model(layers)
    model.config.save_pretrained(folder)
    compressor.update_config(str(folder))
    save_file({key: each.contiguous() for key, each in layers.state_dict().items()}, folder / "model.safetensors")
    compressor.decompress_model(layers)
    return _with_weights(dense, layers.state_dict())
