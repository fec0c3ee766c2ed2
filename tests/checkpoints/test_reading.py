"""`from_pretrained` on files that each layout's own library wrote, against what that library decodes from them."""

import copy
import gc
import os
import shutil
import weakref

import pytest
import torch
import transformers
from safetensors.torch import load_file
from tiny_checkpoints import (
    FIXTURES,
    IDS,
    assert_near,
    assert_same_weights,
    by_compressed_tensors,
    copy_of,
    editing,
    load,
    logits,
    shard,
    small,
    values,
)
from tiny_models import with_lora
from transformers import AutoModelForCausalLM

import tilewright as tw
from tilewright._checkpoints import quantizer
from tilewright._models.quantized import packed_weights

# The libraries decode integers in float16, which rounds by up to 2^-11.
WRITTEN = {
    "gptq": ({"int4", "int8"}, 7, 6e-4),
    "gptq_v2": ({"int4", "int8"}, 7, 6e-4),
    "gptq_experts": ({"int4"}, 6, 6e-4),
    "auto_round": ({"int4"}, 7, 6e-4),
    "awq": ({"int4"}, 7, 6e-4),
    "actorder": ({"int4"}, 7, 6e-4),
    "block_fp8": ({"fp8_e4m3"}, 6, 1e-7),
    "gpt_oss": ({"mxfp4"}, 2, 0),
}
LAYER = "model.layers.0.self_attn.k_proj"


@pytest.mark.parametrize("name", WRITTEN)
def test_a_librarys_files_stay_packed_and_mean_what_it_says(name, native):
    formats, count, tolerance = WRITTEN[name]
    model, decoded = load(FIXTURES / name, device_map=native.device), load_file(FIXTURES / name / "decoded.safetensors")
    packed, ours = packed_weights(model), values(model)
    assert ({q.format for q in packed.values()}, len(packed)) == (formats, count)
    assert {q.device.type for q in packed.values()} == {native.device}
    assert any(q.permutation is not None for q in packed.values()) == (name in ("gptq", "gptq_experts", "actorder"))
    assert decoded.keys() & ours.keys()
    for key in decoded.keys() & ours.keys():
        assert_near(ours[key], decoded[key].float(), tolerance)
    assert_near(logits(model), decoded["logits"], 4 * tolerance + 1e-5)
    explanation = tw.explain(logits, model)
    assert native.backend in {call.backend for call in explanation.calls}
    assert [note for note in explanation.notes if "expanded" in note] == []


@pytest.mark.parametrize("name", ["gptq_experts", "gpt_oss"])
def test_shards_may_part_a_weight_from_its_scales(name, tmp_path):
    assert_same_weights(load(shard(copy_of(name, tmp_path))), load(FIXTURES / name))


def test_a_name_on_the_hub_is_found_in_its_cache(tmp_path):
    repository, commit = tmp_path / "models--someone--tiny", "0" * 40
    shard(shutil.copytree(FIXTURES / "awq", repository / "snapshots" / commit))
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(commit)
    model = load("someone/tiny", cache_dir=tmp_path, local_files_only=True)
    assert_same_weights(model, load(FIXTURES / "awq"))
    assert model.name_or_path == "someone/tiny"


@pytest.mark.parametrize(("version", "expected"), [("gptq", 0.5), ("gptq_v2", 1.0)])
def test_gptqs_first_version_stores_its_zero_points_less_one(version, expected, tmp_path):
    folder = copy_of("auto_round", tmp_path)
    with editing(folder / "config.json") as config:
        config["quantization_config"]["checkpoint_format"] = version
    with editing(folder / "model.safetensors") as tensors:
        tensors[LAYER + ".qweight"].view(torch.uint8).fill_(0x99)
        tensors[LAYER + ".qzeros"].view(torch.uint8).fill_(0x77)
        tensors[LAYER + ".scales"].fill_(0.5)
    assert values(load(folder))[LAYER + ".weight"].unique().tolist() == [expected]


def _integers(bits, **options):
    return {"num_bits": bits, "type": "int", "strategy": "group", "group_size": 32} | options


@pytest.mark.parametrize(
    ("family", "scheme", "format"),
    [
        ("llama", _integers(4), "int4"),
        ("mixtral", _integers(4, symmetric=False), "int4"),
        ("llama", _integers(8, symmetric=False), "int8"),
        ("llama", "W8A16", "int8"),
        ("llama", "W8A8", "int8"),
        ("mixtral", "FP8", "fp8_e4m3"),
        ("llama", "FP8_DYNAMIC", "fp8_e4m3"),
        ("llama", {"num_bits": 8, "type": "float", "strategy": "block", "block_structure": [16, 32]}, "fp8_e4m3"),
        ("llama", "NVFP4", "nvfp4"),
        ("mixtral", "NVFP4A16", "nvfp4"),
        ("llama", "MXFP4A16", "mxfp4"),
        ("llama", "MXFP8A16", "mxfp8"),
    ],
)
def test_compressed_tensors(family, scheme, format, tmp_path):
    sizes = {"hidden_size": 128, "intermediate_size": 128} if scheme == "W8A16" else {}
    decoded = by_compressed_tensors(tmp_path, small(family, **sizes), scheme)
    model = load(tmp_path)
    assert [q.format for q in packed_weights(model).values()] == [format] * (6 if family == "mixtral" else 7)
    tolerance = 4e-3 if format == "nvfp4" else 1e-6  # the library decodes that in bfloat16
    for name, weight in values(model).items():
        assert_near(weight, decoded.get_parameter(name), tolerance)
    assert_near(logits(model), logits(decoded), 10 * tolerance)


@pytest.mark.parametrize("embedding", ["absent", "dense", "packed alike", "packed otherwise"])
def test_a_packed_head_is_tied_unless_the_embedding_differs(embedding, tmp_path):
    decoded = by_compressed_tensors(tmp_path, small(), _integers(4), ignore=())
    with editing(tmp_path / "config.json") as config:
        config["tie_word_embeddings"] = True
        config["quantization_config"]["config_groups"]["group_0"]["targets"].append("Embedding")
    with editing(tmp_path / "model.safetensors") as tensors:
        if embedding != "dense":
            del tensors["model.embed_tokens.weight"]
        for part in ("packed", "scale", "shape") if "packed" in embedding else ():
            factor = 2 if (part, embedding) == ("scale", "packed otherwise") else 1
            tensors[f"model.embed_tokens.weight_{part}"] = tensors[f"lm_head.weight_{part}"] * factor
    model, head = load(tmp_path), decoded.lm_head.weight
    assert (model.lm_head.weight is model.model.embed_tokens.weight) == (embedding in ("absent", "packed alike"))
    rows = {"dense": decoded.model.embed_tokens.weight, "packed otherwise": 2 * head}.get(embedding, head)
    assert torch.equal(model.model.embed_tokens(IDS), rows[IDS])
    assert torch.equal(tw.dequantize(model.lm_head.weight.quantized()), head)


def test_zero_points_that_do_not_fill_their_last_word(tmp_path):
    dense = small(head_dim=12, num_attention_heads=8, num_key_value_heads=1)
    decoded = by_compressed_tensors(tmp_path, dense, _integers(4, symmetric=False))
    assert load_file(tmp_path / "model.safetensors")[LAYER + ".weight_zero_point"].shape == (2, 2)
    weight = values(load(tmp_path))[LAYER + ".weight"]
    assert weight.shape == (12, 64) and torch.equal(weight, decoded.get_parameter(LAYER + ".weight"))


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("llama", {}),
        ("llama", {"bnb_4bit_use_double_quant": True}),
        ("llama", {"bnb_4bit_quant_storage": torch.float32}),
        ("gpt2", {}),
    ],
)
def test_bitsandbytes(family, options, native, tmp_path):
    bnb = pytest.importorskip("bitsandbytes")
    small(family, tie_word_embeddings=True).save_pretrained(tmp_path / "dense")
    config = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", **options)
    theirs = AutoModelForCausalLM.from_pretrained(
        tmp_path / "dense", quantization_config=config, device_map=native.device
    )
    theirs.save_pretrained(tmp_path, max_shard_size="20KB")
    model = load(tmp_path, device_map=native.device)
    layers = {name: each for name, each in theirs.named_parameters() if isinstance(each, bnb.nn.Params4bit)}
    assert layers and layers.keys() == packed_weights(model).keys()
    for name, q in packed_weights(model).items():
        state = layers[name].quant_state
        assert q.shape == state.shape
        state.shape = torch.Size((1, q.shape.numel()))  # on AVX-512, 0.50 misreads a block that runs into the next row
        assert_near(
            tw.dequantize(q).view(1, -1), bnb.functional.dequantize_4bit(layers[name].data, state).view(1, -1), 1e-6
        )
    assert model.get_output_embeddings().weight is model.get_input_embeddings().weight


@pytest.mark.parametrize(
    ("family", "config", "format", "options"),
    [
        ("llama", {}, "int4", {"group_size": 32, "symmetric": False, "skip": ["lm_head", "o_proj"]}),
        ("llama", {"tie_word_embeddings": True}, "int8", {"skip": (), "activations": "int8"}),
        ("mixtral", {"num_local_experts": 11}, "nvfp4", {}),
        ("gpt2", {}, "nf4", {}),
    ],
)
def test_packing_on_the_way_in_is_packing_afterwards(family, config, format, options, native, tmp_path):
    (dense := small(family, **config)).save_pretrained(tmp_path, max_shard_size="100KB")
    model = load(tmp_path, quantize=format, device_map=native.device, **options)
    tw.quantize_model(dense.to(native.device), format, **options)
    tw.patch(dense)
    assert_same_weights(model, dense)
    assert torch.equal(logits(model), logits(dense))


def test_one_dense_weight_is_alive_at_a_time_and_the_model_is_freed_at_once(tmp_path, monkeypatch):
    small("mixtral", num_hidden_layers=2).save_pretrained(tmp_path)
    seen, alive, pack = [], [], quantizer.pack

    def watching(values, *args, **kwargs):
        alive.append(sum(each() is not None for each in seen))
        seen.append(weakref.ref(values))
        return pack(values, *args, **kwargs)

    monkeypatch.setattr(quantizer, "pack", watching)
    gc.disable()
    try:
        model = load(tmp_path, quantize="int4")
        codes = [weakref.ref(q.data) for q in packed_weights(model).values()]
        del model
        assert (alive, [each() for each in codes]) == ([0] * 12, [None] * 12)
    finally:
        gc.enable()


def test_transformers_keywords_keep_their_meaning():
    options = {"attn_implementation": "eager", "rms_norm_eps": 0.5, "output_loading_info": True}
    model, info = tw.from_pretrained(FIXTURES.as_posix(), subfolder="awq", **options)
    assert (model.dtype, model.config._attn_implementation, model.config.rms_norm_eps) == (torch.half, "eager", 0.5)
    assert not info["missing_keys"] and not info["unexpected_keys"] and not model.use_kernels

    config = transformers.AutoConfig.from_pretrained(FIXTURES / "awq", num_labels=3)
    before = copy.deepcopy(config)
    classifier = load(FIXTURES / "awq", config=config, model_class=transformers.AutoModelForSequenceClassification)
    assert classifier(IDS).logits.shape == (1, 3) and config == before
    assert_same_weights(classifier, model)


@pytest.mark.parametrize("has_code", [False, True])
def test_trusting_remote_code_gives_the_class_that_the_checkpoint_names(has_code, tmp_path, monkeypatch):
    monkeypatch.setattr(transformers.dynamic_module_utils, "HF_MODULES_CACHE", os.fspath(tmp_path / "modules"))
    monkeypatch.syspath_prepend(tmp_path / "modules")
    saved = transformers.LlamaForSequenceClassification(small(tie_word_embeddings=True).config).eval()
    saved.save_pretrained(tmp_path)
    if has_code:
        parent = "LlamaForSequenceClassification"
        (tmp_path / "own.py").write_text(f"from transformers import {parent}\nclass Own({parent}): pass\n")
        with editing(tmp_path / "config.json") as config:
            config.update(architectures=["Own"], auto_map={"AutoModelForSequenceClassification": "own.Own"})
    model = load(tmp_path, trust_remote_code=True, code_revision="main")
    assert type(model).__name__ == ("Own" if has_code else type(saved).__name__)
    assert_near(logits(model), logits(saved), 1e-5)


def test_a_generation_config_that_transformers_would_pass_over_is_said(tmp_path):
    (file := copy_of("awq", tmp_path) / "generation_config.json").write_text('{"eos_token_id": [2, 7],}')
    with pytest.warns(UserWarning, match="generation_config.json is not JSON in UTF-8 .*line 1") as caught:
        tw.from_pretrained(file.parent)
    assert caught[0].filename == __file__


def test_a_quantization_config_leaves_the_loading_to_transformers():
    model = load(FIXTURES / "gpt_oss", quantization_config=transformers.Mxfp4Config(dequantize=True)).float()
    assert not packed_weights(model)
    assert_near(logits(model), load_file(FIXTURES / "gpt_oss" / "decoded.safetensors")["logits"], 1e-5)


def test_a_config_without_a_dtype_takes_the_dense_weights(tmp_path):
    with editing((folder := copy_of("gpt_oss", tmp_path)) / "config.json") as config:
        del config["dtype"]
    assert tw.from_pretrained(folder).dtype == torch.bfloat16


def test_what_is_not_rounded_is_said(tmp_path):
    with pytest.warns(UserWarning, match="does not apply quantization_config's activation_scheme"):
        tw.from_pretrained(FIXTURES / "block_fp8")
    with editing((folder := copy_of("actorder", tmp_path)) / "config.json") as config:
        config["quantization_config"]["kv_cache_scheme"] = {"num_bits": 8, "type": "float"}
        config["quantization_config"]["config_groups"]["group_0"]["input_activations"] = {"num_bits": 8}
    with pytest.warns(UserWarning, match="input_activations and kv_cache_scheme") as caught:
        tw.from_pretrained(folder)
    assert caught[0].filename == __file__


@pytest.mark.parametrize("name", ["gptq", "gpt_oss"])
def test_adapters_train_as_on_the_expanded_model(name, tmp_path):
    model, expanded = (load(FIXTURES / name) for _ in range(2))
    tw.dequantize_model(expanded)
    tw.unpatch(expanded)
    rows, losses = [{"input_ids": IDS[0], "labels": IDS[0]}] * 2, []
    arguments = transformers.TrainingArguments(
        os.fspath(tmp_path),
        max_steps=3,
        logging_steps=1,
        learning_rate=1e-2,
        use_cpu=not torch.cuda.is_available(),
        report_to=[],
        disable_tqdm=True,
    )
    for each in (expanded, model):
        trainer = transformers.Trainer(with_lora(each, target_modules=["q_proj", "o_proj"]), arguments, None, rows)
        trainer.train()
        losses.append([entry["loss"] for entry in trainer.state.log_history if "loss" in entry])
    assert losses[1] == pytest.approx(losses[0], rel=1e-3) and losses[1][2] < 0.95 * losses[1][0]
    assert (tmp_path / "checkpoint-3" / "adapter_model.safetensors").exists()
