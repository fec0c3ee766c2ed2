"""`tw.patch` on `torch.nn`'s own modules."""

import copy

import pytest
import torch
from accelerate import dispatch_model
from tiny_models import assert_close_to, batch, loss_and_gradients, ops_called, tiny
from torch import nn
from torch.nn.utils import parametrizations, parametrize

import tilewright as tw
from tilewright._ops.matmul import prefers_our_linear


def output_and_gradients(model, x):
    y = model(x)
    (y * torch.arange(y.shape[-1], device=x.device).sin()).sum().backward()
    return {"y": y.detach()} | {name: p.grad for name, p in model.named_parameters()}


def test_norms_and_linear_layers_in_any_model(native):
    layers = nn.Linear(128, 160), nn.GroupNorm(2, 6), nn.Tanh(), nn.LayerNorm((6, 160)), nn.Tanh(), nn.RMSNorm(160)
    stock = nn.Sequential(*layers).to(native.device)
    patched, x = copy.deepcopy(stock), torch.randn(3, 6, 128, device=native.device)
    report = tw.patch(patched)
    assert ("0" in report.replaced) == (native.device == "cpu")
    products = {"linear"} if prefers_our_linear(stock[0].weight) else set()
    assert ops_called(patched, x) == {"group_norm", "layer_norm", "rms_norm"} | products
    assert_close_to(output_and_gradients(patched, x), output_and_gradients(stock, x))
    with torch.autocast(native.device, torch.bfloat16):
        assert [layer(stock[0](x)).dtype for layer in patched[1:]] == [layer(stock[0](x)).dtype for layer in stock[1:]]
    assert "linear" not in ops_called(patched.double(), x.double())


def test_rms_norm_keeps_the_default_eps():
    norm, x = nn.RMSNorm(32), 1e-4 * torch.randn(4, 32)
    expected = norm(x)
    tw.patch(norm)
    assert ops_called(norm, x=x) == {"rms_norm"}
    torch.testing.assert_close(norm(x), expected)


@pytest.mark.parametrize("layer", [nn.LayerNorm(128), nn.Linear(128, 128)], ids=["LayerNorm", "Linear"])
def test_nested_tensors_take_the_stock_forward(layer):
    x = torch.nested.nested_tensor([torch.randn(2, 128), torch.randn(3, 128)], layout=torch.jagged)
    expected = layer(x)
    tw.patch(layer)
    assert torch.equal(layer(x).values(), expected.values())


def test_a_parametrization_can_still_be_removed():
    layer = parametrizations.weight_norm(nn.Linear(4, 4))
    assert "parametrized" in tw.patch(layer).left[""]
    assert type(parametrize.remove_parametrizations(layer, "weight")) is nn.Linear


@pytest.mark.parametrize("offloaded", [False, True])
def test_a_model_spread_by_device_map(offloaded, tmp_path):
    stock, inputs = tiny(), batch()
    devices = dict.fromkeys(("model.embed_tokens", "model.rotary_emb", "model.layers.0", "model.norm"), "cpu")
    devices |= dict.fromkeys(("model.layers.1", "lm_head"), "disk" if offloaded else "cpu")
    spread = dispatch_model(copy.deepcopy(stock), devices, "cpu", offload_dir=tmp_path, force_hooks=True)
    assert tw.patch(spread) == tw.patch(spread)
    assert not tw.patch(spread).left
    calls = [call.op for call in tw.explain(spread, **inputs).calls]
    assert calls.count("rope") == calls.count("silu_and_mul") == 2
    torch.testing.assert_close(spread(**inputs).loss, stock(**inputs).loss)
    if not offloaded:
        assert_close_to(loss_and_gradients(spread, inputs), loss_and_gradients(stock, inputs))
    tw.unpatch(spread)
    assert not ops_called(spread, **inputs)
