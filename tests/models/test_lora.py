"""PEFT's adapters on a patched model."""

import copy

import pytest
import torch
from tiny_models import assert_close_to, batch, loss_and_gradients, ops_called, tiny, with_lora

import tilewright as tw

TARGETS = {
    "attention": {"target_modules": ["q_proj", "v_proj"]},
    "mlp": {"target_modules": ["gate_proj", "down_proj"]},
    "all": {"target_modules": "all-linear", "use_dora": True},
    "head": {"target_modules": ["up_proj", "lm_head"]},
    "saved copies": {"target_modules": ["o_proj"], "modules_to_save": ["lm_head", "input_layernorm"]},
}


@pytest.mark.parametrize("targets", TARGETS)
@pytest.mark.parametrize("order", ["patch, then wrap", "wrap, then patch"])
def test_adapters_train_as_on_the_stock_model(native, targets, order):
    base, inputs = tiny(device=native.device), batch(native.device)
    stock = with_lora(copy.deepcopy(base), **TARGETS[targets])
    if order == "patch, then wrap":
        tw.patch(base)
    patched = with_lora(base, **TARGETS[targets])
    if order == "wrap, then patch":
        tw.patch(patched)
    loss = "lora_cross_entropy" if targets == "head" else "linear_cross_entropy"
    assert ops_called(patched, **inputs) >= {"rms_norm", "add_rms_norm", "rope", "attention", "silu_and_mul", loss}
    assert_close_to(loss_and_gradients(patched, inputs), loss_and_gradients(stock, inputs), 5e-5)


def test_disabling_generating_and_merging():
    base, inputs = tiny(), batch()
    plain, stock, patched = base, *(with_lora(copy.deepcopy(base), target_modules="all-linear") for _ in range(2))
    tw.patch(patched)
    with patched.disable_adapter():
        torch.testing.assert_close(patched(**inputs).loss, plain(**inputs).loss)
    options = {"input_ids": inputs["input_ids"], "max_new_tokens": 5, "do_sample": False}
    assert torch.equal(patched.generate(**options), stock.generate(**options))
    merged = patched.merge_and_unload()
    assert "linear_cross_entropy" in ops_called(merged, **inputs)
    torch.testing.assert_close(merged(**inputs).loss, stock(**inputs).loss)


def test_adapters_on_the_experts_weights():
    base, inputs = tiny("mixtral"), batch()
    options = {"target_modules": [], "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}
    stock, patched = (with_lora(copy.deepcopy(base), **options) for _ in range(2))
    tw.patch(patched)
    assert "moe_swiglu" in ops_called(patched, **inputs)
    assert_close_to(loss_and_gradients(patched, inputs), loss_and_gradients(stock, inputs), 5e-5)
