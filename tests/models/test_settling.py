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
    "compiled": lambda leaf, parent, _: leaf.compile(backend="eager"),
    "wrapped class": lambda leaf, parent, monkeypatch: monkeypatch.setattr(nn.Linear, "forward", print),
    "wrapped call": lambda leaf, parent, monkeypatch: monkeypatch.setattr(nn.Module, "_call_impl", print),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_decision_stands_until_the_structure_changes(change, monkeypatch):
    parent = nn.Sequential(nn.Linear(2, 2))
    module, count = nn.Sequential(nn.Sequential(nn.Sequential(parent))), iter(range(9))
    decide = settled(lambda _: next(count))
    assert [decide(module), decide(module), decide(copy.deepcopy(module))] == [0, 0, 0]
    CHANGES[change](parent[0], parent, monkeypatch)
    assert [decide(module), decide(module)] == [1, 1]


def test_a_step_plans_nothing_again(monkeypatch):
    (stock, patched), inputs = twins(), batch()
    patched(**inputs)
    monkeypatch.setattr(layer, "AttentionPlan", None)
    monkeypatch.setattr(layer, "FeedForwardPlan", None)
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


@pytest.mark.parametrize("hooked", ["self_attn", "post_attention_layernorm", "mlp.gate_proj"])
@pytest.mark.parametrize("later", ["mlp.act_fn", "mlp.down_proj"])
def test_a_hook_that_another_adds_during_the_call_runs(hooked, later):
    models, inputs = twins(num_hidden_layers=1), batch()
    plain = loss_and_gradients(models[1], inputs)
    for model in models:

        def add(*_, first=model.model.layers[0]):
            first.get_submodule(later).register_forward_hook(lambda module, args, output: output / 2)

        model.model.layers[0].get_submodule(hooked).register_forward_hook(add)
    stock, patched = (loss_and_gradients(model, inputs) for model in models)
    assert not torch.allclose(stock["loss"], plain["loss"])
    assert_close_to(patched, stock)


def test_a_compilation_in_another_thread_leaves_no_mark_on_a_plan(monkeypatch):
    first = twins()[1].model.layers[0]
    with monkeypatch.context() as elsewhere:
        elsewhere.setattr(torch.compiler, "is_compiling", lambda: True)
        plan = settled(layer._plan_attention)(first.input_layernorm, first.self_attn)
    assert [reader.name for reader in plan.inputs] == ["q_proj", "k_proj", "v_proj"]


@pytest.mark.parametrize("parametrized", [False, True])
def test_a_plan_keeps_no_module_alive(parametrized):
    patched = twins()[1]
    if parametrized:
        nn.utils.parametrizations.weight_norm(patched.model.layers[0].mlp.up_proj)
    patched(**batch()).loss.backward()
    alive = [weakref.ref(each) for each in (*patched.modules(), *patched.parameters())]
    del patched
    gc.collect()
    assert not any(reference() is not None for reference in alive)
