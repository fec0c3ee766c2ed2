"""Hooks and wrappers on a patched model see, and change, what they would on the stock one."""

import functools
import pickle

import pytest
import torch
from tiny_models import assert_close_to, batch, loss_and_gradients, ops_called, tiny, twins
from torch import nn
from transformers import AttentionInterface, activations
from transformers.integrations import sdpa_attention
from transformers.loss import loss_utils
from transformers.models.gemma import modeling_gemma
from transformers.models.llama import modeling_llama
from transformers.models.mixtral import modeling_mixtral

import tilewright as tw


def halving(function):
    def halve(output):
        if isinstance(output, tuple):
            return output[0] / 2, *output[1:]
        if isinstance(output, dict):
            output["loss"] = output["loss"] / 2
            return output
        return output / 2

    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        assert not any("tilewright" in name for name in kwargs)
        return halve(function(*args, **kwargs))

    return wrapper


LLAMA_CLASSES = ["MLP", "RMSNorm", "Attention", "DecoderLayer", "ForCausalLM"]
PLACES = [
    *(("llama", getattr(modeling_llama, f"Llama{name}"), "forward") for name in LLAMA_CLASSES),
    ("llama", modeling_llama.LlamaMLP, "__call__"),
    ("llama", modeling_llama.LlamaRMSNorm, "_call_impl"),
    ("llama", nn.Linear, "forward"),
    ("llama", activations.SiLUActivation, "forward"),
    ("llama", modeling_llama, "rotate_half"),
    ("llama", modeling_llama, "apply_rotary_pos_emb"),
    ("llama", loss_utils, "fixed_cross_entropy"),
    ("gemma", modeling_gemma.GemmaRMSNorm, "_norm"),
    ("phi3", nn.Dropout, "forward"),
    ("mixtral", modeling_mixtral.MixtralExperts, "forward"),
    ("mixtral", modeling_mixtral.MixtralExperts, "_apply_gate"),
    ("gpt2", nn.LayerNorm, "forward"),
]


@pytest.mark.parametrize("when", ["before", "after"])
@pytest.mark.parametrize(("family", "owner", "name"), PLACES, ids=lambda value: getattr(value, "__name__", value))
def test_a_wrapper_on_a_class_or_helper_runs_until_it_is_removed(family, owner, name, when, monkeypatch):
    (stock, patched), inputs = twins(family), batch()
    plain = loss_and_gradients(stock, inputs)
    with monkeypatch.context() as wrapped:
        wrapped.setattr(owner, name, halving(getattr(owner, name)))
        if when == "before":
            tw.patch(patched)
        expected = loss_and_gradients(stock, inputs)
        assert not torch.allclose(expected["loss"], plain["loss"], rtol=1e-5)
        assert_close_to(loss_and_gradients(patched, inputs), expected, 1e-4)
    assert_close_to(loss_and_gradients(patched, inputs), plain, 1e-4)


@pytest.mark.parametrize("skip", [[], ["attention"]], ids=str)
@pytest.mark.parametrize("replaced", ["repeat_kv", "table"])
def test_replaced_helpers_of_sdpa_run(replaced, skip, monkeypatch):
    (stock, patched), inputs = twins(patch={"skip": skip}), batch()
    inputs["attention_mask"] = torch.arange(13) < torch.tensor([[13], [9]])
    plain = loss_and_gradients(patched, inputs)
    if replaced == "table":
        table = AttentionInterface()
        table["sdpa"] = halving(table["sdpa"])
        monkeypatch.setattr(modeling_llama, "ALL_ATTENTION_FUNCTIONS", table)
    else:
        monkeypatch.setattr(sdpa_attention, "repeat_kv", halving(sdpa_attention.repeat_kv))
    expected = loss_and_gradients(stock, inputs)
    assert not torch.allclose(expected["loss"], plain["loss"], rtol=1e-5)
    assert_close_to(loss_and_gradients(patched, inputs), expected, 1e-4)


def test_a_wrapped_class_is_reported_and_ours_returns_after_it(monkeypatch):
    model, inputs = tiny(), batch()
    with monkeypatch.context() as wrapped:
        wrapped.setattr(modeling_llama.LlamaMLP, "forward", halving(modeling_llama.LlamaMLP.forward))
        assert "forward is wrapped" in tw.patch(model).left["model.layers.0.mlp"]
        seen, copy = tw.explain(model, **inputs), pickle.loads(pickle.dumps(model))
    assert "silu_and_mul" not in {call.op for call in seen.calls}
    assert "LlamaMLP ran stock code" in str(seen)
    assert "silu_and_mul" in ops_called(model, **inputs) & ops_called(copy, **inputs)


@pytest.mark.parametrize("part", ["mlp", "input_layernorm", "self_attn", "mlp.down_proj"])
def test_a_wrapper_on_the_patched_class_runs_and_outlives_unpatch(part, monkeypatch):
    (stock, patched), inputs = twins(), batch()
    kinds = [type(model.get_submodule(f"model.layers.0.{part}")) for model in (stock, patched)]
    with monkeypatch.context() as wrapped:
        wrapped.setattr(kinds[0], "forward", halving(kinds[0].forward))
        expected = loss_and_gradients(stock, inputs)
    monkeypatch.setattr(kinds[1], "forward", halving(kinds[1].forward))
    assert_close_to(loss_and_gradients(patched, inputs), expected, 1e-4)
    tw.unpatch(patched)
    assert_close_to(loss_and_gradients(patched, inputs), expected, 1e-4)


def test_a_compiled_model_notices_a_new_wrapper(monkeypatch):
    (stock, patched), inputs = twins(num_hidden_layers=1), batch()
    torch.compiler.reset()
    patched.compile(fullgraph=True, backend="eager")
    patched(**inputs)
    for owner in (activations.SiLUActivation, modeling_llama.LlamaRMSNorm):
        monkeypatch.setattr(owner, "forward", halving(owner.forward))
        torch.testing.assert_close(patched(**inputs).loss, stock(**inputs).loss)


@pytest.mark.parametrize("everywhere", [False, True])
def test_a_hook_sees_the_stock_keywords_and_their_gradients(everywhere):
    inputs, seen = batch(), []

    def retain(module, args, kwargs, output):
        if isinstance(module, modeling_llama.LlamaAttention):
            kwargs["hidden_states"].retain_grad()
            seen.append(kwargs)

    for model in twins(num_hidden_layers=1):
        attention = model.model.layers[0].self_attn
        register = nn.modules.module.register_module_forward_hook if everywhere else attention.register_forward_hook
        with register(retain, with_kwargs=True):
            model(**inputs).loss.backward()
    theirs, ours = seen
    assert ours.keys() == theirs.keys()
    assert_close_to({"x": ours["hidden_states"].grad}, {"x": theirs["hidden_states"].grad})


def test_explain_says_why_the_logits_were_computed():
    patched = twins()[1]
    patched.lm_head.register_forward_hook(lambda *_: None)
    assert "full logits were computed, since lm_head is hooked" in str(tw.explain(patched, **batch()))
