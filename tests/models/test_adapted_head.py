"""The loss without logits under PEFT's adapters on `lm_head`, and its saved copies."""

import copy

import pytest
import torch
from peft import LoraConfig
from tiny_models import assert_close_to, batch, loss_and_gradients, ops_called, tiny, with_lora

import tilewright as tw

pytestmark = pytest.mark.filterwarnings("ignore:.*tie_word_embeddings")
ON_HEAD = {"target_modules": ["lm_head"]}


def adapted_twins(base, patch=None, **config):
    stock, patched = (with_lora(copy.deepcopy(base), **config) for _ in range(2))
    tw.patch(patched, **patch or {})
    return stock, patched


def assert_trains_alike(stock, patched, inputs, op, tolerance=5e-5):
    seen = tw.explain(patched, **inputs)
    assert {call.op for call in seen.calls if "cross_entropy" in call.op} == {op}
    assert "reference" not in {call.backend for call in seen.calls}
    assert (seen.result.logits is None) == (op != "cross_entropy")
    found = []
    for model in (patched, stock):
        torch.manual_seed(3)
        found.append(loss_and_gradients(model, inputs))
    assert_close_to(*found, tolerance)


@pytest.mark.parametrize(
    ("family", "config", "op"),
    [
        ("granite", ON_HEAD | {"use_rslora": True, "lora_dropout": 0.3}, "lora_cross_entropy"),
        ("gemma2", ON_HEAD, "lora_cross_entropy"),
        ("llama", ON_HEAD | {"use_dora": True}, "cross_entropy"),
        ("llama", {"target_modules": ["o_proj"], "modules_to_save": ["lm_head"]}, "linear_cross_entropy"),
    ],
)
def test_trains_as_under_peft(native, family, config, op):
    assert_trains_alike(*adapted_twins(tiny(family, native.device), **config), batch(native.device), op)


def test_float32_adapters_beside_a_bfloat16_head(native):
    models = adapted_twins(tiny(device=native.device, dtype=torch.bfloat16), **ON_HEAD)
    assert_trains_alike(*models, batch(native.device), "lora_cross_entropy", 5e-2)


def test_several_disabled_and_merged_adapters(native):
    models, inputs = adapted_twins(tiny(device=native.device), **ON_HEAD), batch(native.device)
    for model in models:
        torch.manual_seed(2)
        model.add_adapter("other", LoraConfig(r=3, lora_alpha=5, init_lora_weights=False, **ON_HEAD))
        model.base_model.set_adapter(["default", "other"])
    assert_trains_alike(*models, inputs, "lora_cross_entropy")
    stock, patched = models
    with stock.disable_adapter(), patched.disable_adapter():
        torch.testing.assert_close(patched(**inputs).loss, stock(**inputs).loss)
    patched.merge_adapter()
    assert "linear_cross_entropy" in ops_called(patched, **inputs)
    torch.testing.assert_close(patched(**inputs).loss, stock(**inputs).loss)


def test_a_disabled_copy_gives_way_to_the_original():
    base, inputs = tiny(), batch()
    patched = adapted_twins(base, target_modules=["o_proj"], modules_to_save=["lm_head"])[1]
    torch.nn.init.zeros_(patched.lm_head.modules_to_save["default"].weight)
    with patched.disable_adapter():
        torch.testing.assert_close(patched(**inputs).loss, base(**inputs).loss)


@pytest.mark.parametrize("obstacle", ["skip", "base_layer", "lora_B.default"])
def test_peft_runs_an_adapter_that_is_skipped_or_hooked(obstacle):
    models = adapted_twins(tiny(), {"skip": ["lora"] * (obstacle == "skip")}, **ON_HEAD)
    for model in models if obstacle != "skip" else ():
        model.lm_head.get_submodule(obstacle).register_forward_hook(lambda module, args, output: output * 2)
    assert_trains_alike(*models, batch(), "cross_entropy")


def test_compiles_whole():
    (stock, patched), inputs = adapted_twins(tiny(num_hidden_layers=0), **ON_HEAD), batch()
    torch.compiler.reset()
    patched.compile(fullgraph=True, backend="aot_eager")
    assert_close_to(loss_and_gradients(patched, inputs), loss_and_gradients(stock, inputs), 5e-5)
