"""A layer decides once for each structure."""

import copy
import gc
import weakref

import pytest
import torch
from tiny_models import assert_close_to, batch, loss_and_gradients, twins
from torch import nn

from tilewright._models import layer
from tilewright._models.settling import settled


class Doubling(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


CHANGES = {
    "forward hook": lambda leaf, parent, _: leaf.register_forward_hook(print),
    "pre-hook": lambda leaf, parent, _: leaf.register_forward_pre_hook(print),
    "backward hook": lambda leaf, parent, _: leaf.register_full_backward_hook(print),
    "hook with keywords": lambda leaf, parent, _: parent.register_forward_hook(print, with_kwargs=True),
    "own forward": lambda leaf, parent, _: setattr(leaf, "forward", print),
    "other class": lambda leaf, parent, _: setattr(leaf, "__class__", Doubling),
    "other child": lambda leaf, parent, _: parent.add_module("0", nn.Identity()),
    "no child": lambda leaf, parent, _: parent.add_module("0", None),
    "parametrization": lambda leaf, parent, _: nn.utils.parametrizations.weight_norm(leaf),
    "compiled": lambda leaf, parent, _: leaf.compile(backend="eager"),
    "wrapped class": lambda leaf, parent, monkeypatch: monkeypatch.setattr(nn.Linear, "forward", print),
    "wrapped call": lambda leaf, parent, monkeypatch: monkeypatch.setattr(nn.Module, "_call_impl", print),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_decision_stands_until_the_structure_changes(change, monkeypatch):
    module, count = nn.Sequential(nn.Sequential(nn.Linear(2, 2))), iter(range(9))
    decide = settled(lambda _: next(count))
    assert [decide(module), decide(module), decide(copy.deepcopy(module))] == [0, 0, 0]
    CHANGES[change](module[0][0], module[0], monkeypatch)
    assert [decide(module), decide(module)] == [1, 1]


def test_a_step_plans_nothing_again(monkeypatch):
    (stock, patched), inputs = twins(), batch()
    patched(**inputs)
    monkeypatch.setattr(layer, "LayerPlan", None)
    assert_close_to(loss_and_gradients(patched, inputs), loss_and_gradients(stock, inputs))


def test_a_settled_layer_follows_new_parameters_and_children():
    models, inputs = twins(), batch()
    models[1](**inputs)
    weight, bias, down = torch.randn(64, 64) / 8, torch.randn(64), Doubling(112, 64)
    for model in models:
        first, second = model.model.layers
        first.self_attn.q_proj.weight = nn.Parameter(weight.clone())
        first.self_attn.q_proj.bias = nn.Parameter(bias.clone())
        first.input_layernorm.variance_epsilon = 0.5
        second.mlp.down_proj = copy.deepcopy(down)
    stock, patched = (loss_and_gradients(model, inputs) for model in models)
    assert_close_to(patched, stock)


def test_a_plan_keeps_no_module_alive():
    patched = twins()[1]
    patched(**batch()).loss.backward()
    alive = [weakref.ref(each) for each in (*patched.modules(), *patched.parameters())]
    del patched
    gc.collect()
    assert not any(reference() is not None for reference in alive)
