"""The MLP as one block, which by default only large batches on Hopper reach."""

import copy
import itertools

import pytest
import torch
from places import ON_HOPPER
from tiny_models import assert_close_to, batch, loss_and_gradients, ops_called, twins

from tilewright._models import mlp


@pytest.fixture
def everywhere(monkeypatch):
    monkeypatch.setattr(mlp, "beats_the_vendor", lambda *_: True)


@pytest.mark.parametrize(
    ("family", "frozen"),
    [*itertools.product(["llama", "phi3"], ["nothing", "gate", "down_proj", "norm"]), ("llama", "up_proj")],
)
def test_loss_and_every_gradient(native, everywhere, family, frozen):
    (stock, patched), inputs = twins(family, native.device), batch(native.device)
    for name, parameter in [*stock.named_parameters(), *patched.named_parameters()]:
        parameter.requires_grad_(frozen not in name)
    assert "grouped_swiglu" in ops_called(patched, **inputs)
    assert_close_to(loss_and_gradients(patched, inputs), loss_and_gradients(stock, inputs))


@pytest.mark.parametrize("config", [{"mlp_bias": True}, {"hidden_act": "gelu"}])
def test_other_mlps_keep_their_own_blocks(everywhere, config):
    (stock, patched), inputs = twins(**config), batch()
    assert "grouped_swiglu" not in ops_called(patched, **inputs)
    assert_close_to(loss_and_gradients(patched, inputs), loss_and_gradients(stock, inputs))


def test_projections_that_do_not_fit_raise(everywhere):
    patched = twins()[1]
    patched.model.layers[0].mlp.up_proj = torch.nn.Linear(64, 104, bias=False)
    with pytest.raises(ValueError, match="up must have shape"):
        patched(**batch())


def test_a_hook_on_the_down_projection_still_runs(everywhere):
    patched, runs = twins()[1], []
    patched.model.layers[0].mlp.down_proj.register_forward_hook(lambda *_: runs.append(1))
    patched(**batch())
    assert runs == [1]


@pytest.mark.gpu
@pytest.mark.skipif(not ON_HOPPER, reason="needs a Hopper GPU")
@pytest.mark.parametrize(("family", "autocast"), [("llama", False), ("llama", True), ("phi3", False)])
def test_a_large_batch_is_no_further_from_float64_than_stock(family, autocast):
    sizes = {"hidden_size": 2048, "intermediate_size": 4104, "num_attention_heads": 16, "initializer_range": 0.02}
    stock, patched = twins(family, "cuda", torch.float32 if autocast else torch.bfloat16, num_hidden_layers=1, **sizes)
    inputs = batch("cuda", (140, 61))
    exact = loss_and_gradients(copy.deepcopy(stock).double(), inputs)
    with torch.autocast("cuda", torch.bfloat16, enabled=autocast):
        assert "grouped_swiglu" in ops_called(patched, **inputs)
        ours, theirs = loss_and_gradients(patched, inputs), loss_and_gradients(stock, inputs)
        with torch.no_grad():
            assert torch.equal(patched(**inputs).loss, ours["loss"])
    for name, result in ours.items():
        floor = 0.1 * torch.finfo(torch.bfloat16).eps * exact[name].norm()
        assert (result - exact[name]).norm() <= 2 * (theirs[name] - exact[name]).norm() + floor, name
