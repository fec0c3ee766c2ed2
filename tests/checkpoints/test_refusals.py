"""A checkpoint that is damaged, or in a scheme that we lack, is refused by the tensor's or the option's name."""

import codecs
import json
import re

import pytest
import torch
from tiny_checkpoints import FIXTURES, assert_same_weights, copy_of, editing, load, shard, small
from tiny_models import with_lora

import tilewright as tw

K = "model.layers.0.self_attn.k_proj"
EXPERT = "model.layers.0.mlp.experts.1"
STACK = "model.layers.0.mlp.experts.down_proj"


def _checkpoint(name, tmp_path):
    if (FIXTURES / name).exists():
        return copy_of(name, tmp_path)
    model = small("mixtral" if name == "dense" else "llama")
    if name != "dense":
        tw.quantize_model(model, name)
    model.save_pretrained(tmp_path)
    return tmp_path


def _gone(tensor):
    return None


def _short(tensor):
    return tensor[:-1].clone()


def _first_is(value):
    return lambda tensor: tensor.flatten().index_fill(0, torch.tensor(0), value).view_as(tensor)


@pytest.mark.parametrize(
    ("name", "key", "change"),
    [
        ("gptq", K + ".qweight", _gone),
        ("gptq", K + ".qweight", lambda tensor: tensor.float()),
        ("gptq", K + ".qzeros", _short),
        ("gptq", K + ".scales", _first_is(torch.nan)),
        ("gptq", K + ".g_idx", _gone),
        ("gptq", K + ".g_idx", _first_is(2)),
        ("gptq", K + ".g_idx", _first_is(-1)),
        ("gptq", K + ".g_idx", torch.zeros_like),
        ("gptq", K + ".bias", lambda _: torch.ones(32)),
        ("gptq", K + ".weight", lambda _: torch.ones(32, 64)),
        ("gptq", "model.norm.weight", _gone),
        ("gptq", "lm_head.weight", _gone),
        ("gptq_experts", EXPERT + ".up_proj.scales", _gone),
        ("awq", K + ".scales", _short),
        ("awq", "model.layers.0.mlp.act.scales", lambda _: torch.ones(96)),
        ("actorder", K + ".weight_g_idx", _gone),
        ("actorder", K + ".weight_packed", _short),
        ("block_fp8", K + ".weight_scale_inv", _first_is(-1)),
        ("block_fp8", EXPERT + ".down_proj.weight", _gone),
        ("gpt_oss", STACK + "_scales", _first_is(255)),
        ("gpt_oss", STACK + "_scales", _short),
        ("nvfp4", K + ".weight_global_scale", torch.zeros_like),
        ("nf4", K + ".weight", _short),
        ("nf4", K + ".weight.absmax", _first_is(torch.inf)),
        ("nf4", K + ".weight.quant_map", lambda table: table.flip(0)),
        ("nf4", K + ".weight.quant_state.bitsandbytes__nf4", _short),
        ("dense", K + ".weight", _first_is(torch.nan)),
        ("dense", K + ".weight", _short),
        ("dense", "model.layers.0.block_sparse_moe.experts.2.w1.weight", _gone),
        ("dense", "model.layers.0.block_sparse_moe.experts.2.w2.weight", _short),
    ],
)
def test_a_wrong_tensor(name, key, change, tmp_path):
    with editing((folder := _checkpoint(name, tmp_path)) / "model.safetensors") as tensors:
        if (changed := change(tensors.pop(key, None))) is not None:
            tensors[key] = changed
    with pytest.raises(ValueError, match=f"from_pretrained: {re.escape(key)} "):
        load(folder, quantize="int4" if name == "dense" else None)


@pytest.mark.parametrize(
    ("name", "path", "value", "message"),
    [
        ("gptq", "quant_method", "hqq", "quant_method must be"),
        ("gptq", "bits", 3, "bits must be 4 or 8; got 3"),
        ("gptq", "bits", 8, r"\.qzeros must have shape"),
        ("gptq", "group_size", 0, "group_size must be"),
        ("gptq", "group_size", 16, r"\.qzeros must have shape"),
        ("gptq", "checkpoint_format", "marlin", "checkpoint_format must be"),
        ("gptq", "dynamic", {"(": {}}, "dynamic must be"),
        ("awq", "version", "gemv", "version must be"),
        ("awq", "quant_method", "gptq", r"\.qzeros must have shape"),
        ("awq", "quant_method", "fp8", r"\.qweight is packed"),
        ("actorder", "config_groups.group_0.weights.num_bits", 2, "weights.num_bits must be"),
        ("actorder", "config_groups.group_0.weights.symmetric", False, "weight_zero_point is missing"),
        ("actorder", "config_groups.group_0.targets", ["re:.*mlp"], "targets and ignore leave it out"),
        ("actorder", "sparsity_config", {"format": "sparse-24-bitmask"}, "sparsity_config.format must be"),
        ("actorder", "transform_config", {"config_groups": {"u": {}}}, "transform_config must be"),
        ("block_fp8", "weight_block_size", [128, 128], "weight_scale_inv must have shape"),
        ("nf4", "bnb_4bit_quant_type", "fp4", "bnb_4bit_quant_type must be"),
        ("nf4", "load_in_8bit", True, "load_in_8bit must be"),
    ],
)
def test_a_wrong_option(name, path, value, message, tmp_path):
    with editing((folder := _checkpoint(name, tmp_path)) / "config.json") as config:
        *parents, last = ["quantization_config", *path.split(".")]
        for parent in parents:
            config = config[parent]
        config[last] = value
    with pytest.raises(ValueError, match=message):
        load(folder)


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("awq", {"quantization_config": None}, "qweight is packed, but quantization_config is not in config.json"),
        ("block_fp8", {"quantization_config": None}, "weight is F8_E4M3, and config.json has no quantization_config"),
        ("awq", {"intermediate_size": 64}, r"_proj.weight must have shape \(64, 64\)"),
        ("awq", {"transformers_weights": "adapter_model.bin"}, "transformers_weights must be a safetensors file"),
        ("gptq_experts", {"num_experts": 3, "num_local_experts": 3}, r"experts.2.\w+ is missing"),
    ],
)
def test_a_config_that_is_not_the_tensors(name, change, message, tmp_path):
    with editing((folder := copy_of(name, tmp_path)) / "config.json") as config:
        config.update(change)
    with pytest.raises(ValueError, match=message):
        load(folder)


def test_a_head_is_not_made_up_where_the_config_names_no_class(tmp_path):
    with editing((folder := copy_of("awq", tmp_path)) / "config.json") as config:
        config.pop("architectures", None)
    with editing(folder / "model.safetensors") as tensors:
        del tensors["lm_head.weight"]
    with pytest.raises(ValueError, match=r"lm_head\.weight is missing"):
        load(folder)


def test_experts_projections_in_two_orders_cannot_be_joined(tmp_path):
    with editing((folder := copy_of("gptq_experts", tmp_path)) / "model.safetensors") as tensors:
        tensors[EXPERT + ".up_proj.g_idx"] = 1 - tensors[EXPERT + ".up_proj.g_idx"]
    with pytest.raises(ValueError, match=r"1.gate_proj and .*1.up_proj .* the same activation order"):
        load(folder)


@pytest.mark.parametrize(
    ("length", "message"), [(-1, r"cut short, at (model|lm_head)\."), (20, "damaged"), (0, "damaged")]
)
def test_a_file_that_is_cut_short(length, message, tmp_path):
    file = shard(copy_of("awq", tmp_path)) / "model-00002-of-00002.safetensors"
    file.write_bytes(file.read_bytes()[:length])
    with pytest.raises(ValueError, match=f"{file.name} is {message}"):
        load(file.parent)


def test_a_wrong_index(tmp_path):
    index = shard(folder := copy_of("awq", tmp_path)) / "model.safetensors.index.json"
    good = json.loads(index.read_text())
    index.write_text(json.dumps(good, indent=2), newline="\r\n")
    assert_same_weights(load(folder), load(FIXTURES / "awq"))

    def with_shard(file):
        return json.dumps(good | {"weight_map": good["weight_map"] | {"lm_head.weight": file}}).encode()

    for text, message in [
        (codecs.BOM_UTF8 + json.dumps(good).encode(), "index.json is not JSON in UTF-8 .*BOM"),
        (b"{}", "must have a mapping called weight_map"),
        (with_shard("lost.safetensors"), "no lost.safetensors, the shard that holds lm_head.weight"),
        (with_shard("a.bin"), "shard for lm_head.weight must be a safetensors file"),
        (with_shard("../a.safetensors"), "inside the checkpoint"),
    ]:
        index.write_bytes(text)
        with pytest.raises((ValueError, FileNotFoundError), match=message):
            load(folder)


def test_a_config_with_a_byte_order_mark(tmp_path):
    config = copy_of("awq", tmp_path) / "config.json"
    config.write_bytes(codecs.BOM_UTF8 + config.read_bytes())
    with pytest.raises(OSError, match=r"config\.json .* is not JSON in UTF-8 .*BOM"):
        load(config.parent)


def test_a_file_in_place_of_its_folder():
    with pytest.raises(NotADirectoryError, match=r"must be a folder .*; got the file .*model\.safetensors"):
        load(FIXTURES / "awq" / "model.safetensors")


def test_neither_a_pickle_nor_an_adapter_is_read(tmp_path):
    (model := small()).config.save_pretrained(tmp_path)
    torch.save(model.state_dict(), tmp_path / "pytorch_model.bin")
    with pytest.raises(FileNotFoundError, match="Pickles"):
        load(tmp_path)
    with_lora(model).save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="holds an adapter"):
        load(tmp_path)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"quantize": "int3"}, "quantize must be"),
        ({"quantize": "int4"}, "is quantized already"),
        ({"quantize": "nvfp4", "group_size": 64}, "group_size must be None"),
        ({"group_size": 64}, "need a format in quantize"),
        ({"activations": "int4"}, "activations must be"),
        ({"use_safetensors": False}, "nothing is unpickled"),
        ({"gguf_file": "a.gguf"}, "gguf_file is not supported"),
        ({"device_map": {"model": "disk", "lm_head": "cpu"}, "offload_folder": "."}, "offloads .* to disk"),
    ],
)
def test_a_wrong_argument(options, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ValueError, match=f"from_pretrained: .*{message}"):
        load(FIXTURES / "awq", **options)
