"""`save_pretrained` writes layouts that their own libraries read, and all or nothing."""

import copy
import io
import json

import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file
from tiny_checkpoints import (
    FIXTURES,
    assert_near,
    assert_same_weights,
    decoded_by_its_library,
    load,
    logits,
    small,
    values,
)
from tiny_models import with_lora
from transformers import AutoModelForCausalLM
from zoo_models import tiny_or_skip

import tilewright as tw
from tilewright._models.quantized import packed_weights

SCHEMES = [
    ("llama", "int4", {}),
    ("llama", "int4", {"group_size": 32, "symmetric": False}),
    ("llama", "int4", {"group_size": 64}),  # the last group of a row of 96 is short
    ("llama", "int8", {}),
    ("llama", "int8", {"group_size": 32, "symmetric": False}),
    ("llama", "fp8_e4m3", {}),
    ("llama", "fp8_e4m3", {"group_size": -1}),
    ("llama", "fp8_e4m3", {"group_size": 32}),
    ("llama", "fp8_e4m3", {"group_size": (128, 32)}),
    ("llama", "nvfp4", {}),
    ("llama", "mxfp4", {}),
    ("llama", "mxfp8", {}),
    ("llama", "nf4", {}),
    ("gpt2", "nf4", {}),
    ("mixtral", "int4", {"group_size": 32}),
    ("mixtral", "int4", {"group_size": 32, "symmetric": False}),
    ("mixtral", "fp8_e4m3", {}),
    ("mixtral", "nvfp4", {}),
    ("mixtral", "nf4", {}),
]


def packed(family="llama", format="int4", device="cpu", config=None, **options):
    model = small(family, **config or {}).to(device)
    tw.quantize_model(model, format, **options)
    return model


def by_transformers(folder, dtype=torch.float32):
    method = json.loads((folder / "config.json").read_text())["quantization_config"]["quant_method"]
    pytest.importorskip(method.replace("-", "_"))
    model, info = AutoModelForCausalLM.from_pretrained(folder, dtype=dtype, device_map="cpu", output_loading_info=True)
    assert model.is_quantized and not info["missing_keys"] and not info["unexpected_keys"]
    return model.dequantize() if method == "bitsandbytes" else model  # its CPU kernel may round to bfloat16


@pytest.mark.filterwarnings("ignore:.*NVFP4 experts")
@pytest.mark.parametrize(("family", "format", "options"), SCHEMES)
def test_we_and_the_layouts_library_read_what_we_write(family, format, options, native, tmp_path):
    model = packed(family, format, native.device, **options)
    model.save_pretrained(tmp_path, max_shard_size="30KB")
    assert_same_weights(load(tmp_path, device_map=native.device), model)
    assert not hasattr(model.config, "quantization_config")
    if family != "gpt2":  # whose weights only transformers knows to transpose
        theirs = decoded_by_its_library(tmp_path, small(family))
        for name, weight in values(model).items():
            assert_near(theirs.get_parameter(name), weight, 4e-3 if format == "nvfp4" else 1e-6)


@pytest.mark.parametrize(
    ("family", "format", "options"),
    [
        ("llama", "int4", {"symmetric": False}),
        ("llama", "nvfp4", {}),
        ("llama", "nf4", {}),
        ("gpt2", "nf4", {}),
        ("mixtral", "int4", {"group_size": 32}),
        ("mixtral", "fp8_e4m3", {}),
    ],
)
def test_transformers_runs_what_we_write(family, format, options, tmp_path):
    # It expands NVFP4 in bfloat16, and 5.17 does so for float8 experts too.
    dtype, tolerance = (torch.bfloat16, 3e-2) if format in ("nvfp4", "fp8_e4m3") else (torch.float32, 1e-5)
    tw.quantize_model(model := small(family).to(dtype), format, **options)
    model.save_pretrained(tmp_path)
    assert_near(logits(by_transformers(tmp_path, dtype)), logits(model), tolerance)


def test_experts_that_transformers_would_misread_are_saved_with_a_warning(tmp_path):
    with pytest.warns(UserWarning, match="NVFP4 experts.*wrong values") as caught:
        packed("mixtral", "nvfp4").save_pretrained(tmp_path)
        packed("mixtral", "nvfp4", skip=["experts"]).save_pretrained(tmp_path)
    assert [each.filename for each in caught if "NVFP4" in str(each.message)] == [__file__]


@settings(max_examples=8)
@given(st.sampled_from(["int4", "int8"]), st.integers(1, 70), st.sampled_from([-1, 3, 16, 128]), st.booleans())
def test_integers_of_any_width_come_back(tmp_path_factory, format, width, group_size, symmetric):
    model = packed("llama", format, config={"intermediate_size": width}, group_size=group_size, symmetric=symmetric)
    model.save_pretrained(folder := tmp_path_factory.mktemp("saved"))
    assert_same_weights(load(folder), model)


@pytest.mark.parametrize("formats", [("int4", "int8"), ("nf4", "nf4")])
def test_a_tied_head_is_tied_again_by_us_and_runs_in_transformers(formats, tmp_path):
    model = packed("llama", formats[0], config={"tie_word_embeddings": True}, skip=["lm_head", "self_attn"])
    tw.quantize_model(model, formats[1], skip=())
    model.save_pretrained(tmp_path)
    assert_same_weights(again := load(tmp_path), model)
    assert again.lm_head.weight is again.model.embed_tokens.weight
    assert again.config.tie_word_embeddings and model.config.tie_word_embeddings
    assert_near(logits(by_transformers(tmp_path)), logits(model), 1e-5)


def test_a_tied_bias_comes_back_with_its_head(tmp_path):
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2, "num_hidden_layers": 1}
    model = transformers.BertForMaskedLM(transformers.BertConfig(vocab_size=16, **sizes)).eval()
    model.cls.predictions.bias.data.normal_()
    tw.quantize_model(model, "int8", skip=())
    model.save_pretrained(tmp_path)
    again = load(tmp_path)
    assert dict(again.named_parameters()).keys() == dict(model.named_parameters()).keys()
    assert_near(logits(again), logits(model), 1e-5)


def test_names_are_converted_once_for_a_class_with_a_method_of_its_own(tmp_path):
    tw.quantize_model(model := tiny_or_skip("granite_speech"), "int8", skip=())
    model.save_pretrained(tmp_path)
    assert "language_model.lm_head.weight_packed" in load_file(tmp_path / "model.safetensors")
    assert_same_weights(load(tmp_path), model)


@pytest.mark.parametrize("by_name", [False, True])
def test_arguments_reach_us_through_a_method_that_does_not_name_them(by_name, tmp_path):
    class Wrapping(transformers.LlamaForCausalLM):
        def save_pretrained(self, *args, **kwargs):
            super().save_pretrained(*args, **kwargs)

    tw.quantize_model(model := Wrapping(small().config), "int4")
    state = (other := packed()).state_dict()
    if by_name:
        model.save_pretrained(save_directory=tmp_path, state_dict=state)
    else:
        model.save_pretrained(tmp_path, True, state)
    assert_same_weights(load(tmp_path), other)


def test_a_method_with_other_arguments_gets_just_those(tmp_path):
    class Noting(transformers.MixtralForCausalLM):
        def save_pretrained(self, path, note):
            self.config.note = note
            super().save_pretrained(path)

    tw.quantize_model(model := Noting(small("mixtral").config), "int4", group_size=32)
    model.save_pretrained(tmp_path, "kept")
    assert_same_weights(again := load(tmp_path), model)
    assert again.config.note == "kept"


@pytest.mark.parametrize("name", ["awq", "gptq_v2", "block_fp8"])
def test_one_librarys_checkpoint_becomes_compressed_tensors(name, tmp_path):
    load(FIXTURES / name).save_pretrained(tmp_path)  # nothing else holds the model
    assert_same_weights(load(tmp_path), load(FIXTURES / name))
    tw.dequantize_model(like := load(FIXTURES / name))
    theirs = decoded_by_its_library(tmp_path, like)
    assert_near(logits(theirs), load_file(FIXTURES / name / "decoded.safetensors")["logits"], 3e-3)


def test_experts_of_two_modules_that_a_checkpoint_numbers_as_one(tmp_path):
    tw.quantize_model(model := tiny_or_skip("ernie4_5_vl_moe"), "int8")
    model.save_pretrained(tmp_path)
    assert_same_weights(load(tmp_path), model)


def test_gpt_oss_keeps_its_own_layout(tmp_path):
    load(FIXTURES / "gpt_oss", dtype="auto").save_pretrained(tmp_path)
    written, original = (load_file(folder / "model.safetensors") for folder in (tmp_path, FIXTURES / "gpt_oss"))
    assert written.keys() == original.keys() and all(torch.equal(written[key], original[key]) for key in original)
    options = {"dtype": torch.float32, "quantization_config": transformers.Mxfp4Config(dequantize=True)}
    theirs = AutoModelForCausalLM.from_pretrained(tmp_path, **options).float()
    assert_near(logits(theirs), load_file(FIXTURES / "gpt_oss" / "decoded.safetensors")["logits"], 1e-5)


def _mixed_with_nf4():
    tw.quantize_model(model := packed(format="nf4", skip=["lm_head", "mlp"]), "int8")
    return model


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: packed(format="mxfp6"), "q_proj in mxfp6"),
        (lambda: packed(format="fp8_e5m2"), "q_proj in fp8_e5m2"),
        (lambda: packed("gpt2"), "c_attn in int4.*Conv1D"),
        (lambda: packed(format="mxfp4", config={"intermediate_size": 40}), "down_proj in mxfp4.*whole blocks"),
        (lambda: packed(format="nf4", group_size=16), "in nf4.*groups of 16"),
        (lambda: load(FIXTURES / "gptq"), "in int4.*activation order"),
        (lambda: with_lora(packed()).get_base_model(), "under an adapter"),
        (_mixed_with_nf4, "in int8.*other weights are in nf4"),
    ],
)
def test_what_has_no_layout_is_refused_by_name(make, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        make().save_pretrained(tmp_path / "new" / "folder")
    assert list(tmp_path.iterdir()) == []


def test_a_failed_write_leaves_the_old_checkpoint_and_a_good_one_replaces_it(tmp_path, monkeypatch):
    small().save_pretrained(tmp_path)
    before, model = {path: path.read_bytes() for path in tmp_path.iterdir()}, packed()
    write, calls = transformers.modeling_utils.safe_save_file, []

    def fills_the_disk(*args, **kwargs):
        calls.append(write(*args, **kwargs))
        if len(calls) == 2:
            raise OSError("No space left on device")

    monkeypatch.setattr(transformers.modeling_utils, "safe_save_file", fills_the_disk)
    with pytest.raises(OSError, match="No space"):
        model.save_pretrained(tmp_path, max_shard_size="20KB")
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before
    model.save_pretrained(tmp_path, max_shard_size="20KB")
    assert not (tmp_path / "model.safetensors").exists()
    assert_same_weights(load(tmp_path), model)


def test_a_copy_saves_itself_and_an_expanded_model_saves_as_stock(tmp_path):
    model = load(FIXTURES / "awq")
    torch.save(model, file := io.BytesIO())
    file.seek(0)
    for twin in (copy.deepcopy(model), torch.load(file, weights_only=False)):
        twin.config.note = "a copy"
        twin.save_pretrained(tmp_path)
        assert_same_weights(again := load(tmp_path), model)
        assert again.config.note == "a copy"
    tw.dequantize_model(model)
    model.save_pretrained(tmp_path)
    stock = AutoModelForCausalLM.from_pretrained(tmp_path)
    assert not packed_weights(stock) and not hasattr(stock.config, "quantization_config")
    assert_near(logits(stock), logits(model), 1e-5)
