"""A layer's rehearsal makes the launches of its first step, and leaves no trace."""

import copy
import sys

import pytest
import torch
from tiny_models import tiny, with_lora
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS
from zoo import float8_at_any_size
from zoo_models import tiny_or_skip

import tilewright as tw
from tilewright._models import warming
from tilewright._models.layer import DecoderLayer
from tilewright._runtime import scope


def trained(model, padded):
    ids = torch.randint(3, 200, (4, 300), generator=torch.Generator().manual_seed(1)).to(model.device)
    mask = (torch.arange(300) < torch.tensor([[300], [100], [250], [9]])).to(model.device) if padded else None
    torch.manual_seed(2)
    with torch.autocast(model.device.type, torch.bfloat16):
        output = model(input_ids=ids, attention_mask=mask, labels=ids)
    output.loss.backward()
    return [output.loss, *[each.grad for each in model.parameters() if each.requires_grad]]


@pytest.fixture
def rehearsals(monkeypatch, native):
    """The gradients that they asked for. A CPU would not rehearse, and its kernels do run."""
    asked, grad, halves = [], torch.autograd.grad, DecoderLayer._halves

    def counted(*arguments, **options):
        result = grad(*arguments, **options)
        if sys._getframe(1).f_globals is vars(warming):
            asked.append(result)
        return result

    monkeypatch.setattr(torch.autograd, "grad", counted)
    monkeypatch.setattr(warming, "_warm", set())
    monkeypatch.setattr(warming, "NARROWEST", 1)
    if native.device == "cpu":

        def rehearsed_first(role, layer, x, options):
            warming.warm_up(layer, role, halves.__get__(role), x, options)
            return halves(role, layer, x, options)

        monkeypatch.setattr(DecoderLayer, "_halves", rehearsed_first)
        monkeypatch.setattr(warming, "compile_ahead", lambda rehearse, device: scope.unexplained()(rehearse)())
        monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)
    return asked


@pytest.mark.parametrize("kind", ["plain", "padded", "checkpointed", "qlora", "float8"])
@float8_at_any_size()
def test_it_changes_no_bit(native, rehearsals, kind):
    model = tiny("qwen3", native.device, torch.bfloat16, intermediate_size=128, max_position_embeddings=300).train()
    if kind == "qlora":
        tw.quantize_model(model, "nf4")
        model = with_lora(model, target_modules="all-linear", lora_dropout=0.1)
    if kind == "checkpointed":
        model.gradient_checkpointing_enable({"use_reentrant": False})
    models = model, copy.deepcopy(model)
    for each in models:
        tw.patch(each, precision="float8" if kind == "float8" else None, skip=["graphs"])
    first, second = (trained(each, kind == "padded") for each in models)
    assert len(rehearsals) == 2  # one layer of the first model, and its head
    assert all(map(torch.equal, first, second)) and all(each.isfinite().all() and each.any() for each in first)


@pytest.mark.parametrize("witness", ["hook", "subclass", "parametrization", "attention function", "router"])
def test_nobody_else_sees_one(native, rehearsals, monkeypatch, witness):
    family, calls = "mixtral" if witness == "router" else "llama", []
    model = tiny(family, native.device, max_position_embeddings=300, output_router_logits=False)
    projection = model.model.layers[0].self_attn.q_proj

    class Counting(torch.nn.Linear):
        def forward(self, x):
            calls.append(1)
            return super().forward(x)

    def attend(*arguments, **options):
        calls.append(1)
        return sdpa_attention_forward(*arguments, **options)

    if witness == "hook":
        projection.register_forward_hook(lambda *arguments: calls.append(1))
    elif witness == "subclass":
        projection.__class__ = Counting
    elif witness == "parametrization":
        torch.nn.utils.parametrizations.spectral_norm(projection)
    elif witness == "attention function":
        monkeypatch.setitem(ALL_ATTENTION_FUNCTIONS._global_mapping, "sdpa", attend)
    tw.patch(model)
    trained(model, False)
    assert (rehearsals, len(calls)) == ([], {"hook": 1, "subclass": 1, "attention function": 2}.get(witness, 0))


@pytest.mark.parametrize("model_type", ["gemma3_text", "qwen3_5_text"])
def test_each_kind_of_layer_has_one(native, rehearsals, model_type):
    model = tiny_or_skip(model_type).to(native.device).train()
    tw.patch(model)
    ids = torch.randint(3, 50, (2, 40), device=native.device)
    model(input_ids=ids, labels=ids).loss.backward()
    assert len(rehearsals) == 4
