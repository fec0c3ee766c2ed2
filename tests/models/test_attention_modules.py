"""`tw.attention` inside a patched model."""

import pytest
import torch
from tiny_models import assert_close_to, batch, loss_and_gradients, ops_called, twins
from transformers import AttentionInterface, DynamicCache
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.models.llama import modeling_llama

import tilewright as tw


@pytest.mark.parametrize("layout", ["left padding", "right padding", "packed"])
def test_padded_and_packed_batches(native, layout):
    (stock, patched), inputs = twins(device=native.device, patch={"padding": "keep"}), batch(native.device)
    unmasked = loss_and_gradients(stock, inputs)
    if layout == "packed":
        positions = torch.tensor([[*range(5), *range(8)], [*range(9), *range(4)]], device=native.device)
        inputs |= {"position_ids": positions, "use_cache": False}
    else:
        inputs["attention_mask"] = torch.ones_like(inputs["labels"])
        inputs["attention_mask"][1, slice(4) if layout == "left padding" else slice(-4, None)] = 0
    expected = loss_and_gradients(stock, inputs)
    assert not torch.allclose(expected["loss"], unmasked["loss"], rtol=1e-4)
    assert "attention" in ops_called(patched, **inputs)
    assert_close_to(loss_and_gradients(patched, inputs), expected)


@pytest.mark.parametrize("options", [{}, {"cache_implementation": "static"}, {"num_beams": 2}], ids=str)
def test_generate_through_the_forward(native, options):
    stock, patched = (model.eval() for model in twins(device=native.device, patch={"skip": "generate"}))
    ids = batch(native.device)["input_ids"]
    options = options | {"max_new_tokens": 6, "do_sample": False, "disable_compile": True}
    assert "attention" in ops_called(patched.generate, ids, **options)
    assert torch.equal(patched.generate(ids, **options), stock.generate(ids, **options))


def test_several_tokens_after_a_cached_prefix():
    (stock, patched), ids = twins(), batch()["input_ids"]
    cache = patched(ids[:, :8], use_cache=True).past_key_values
    torch.testing.assert_close(patched(ids[:, 8:], past_key_values=cache).logits, stock(ids).logits[:, 8:])


def test_only_the_stock_sdpa_is_replaced(monkeypatch):
    (_, patched), inputs = twins(), batch()
    assert patched.config._attn_implementation == "sdpa"
    patched.set_attn_implementation("eager")
    assert "attention" not in ops_called(patched, **inputs)
    patched.set_attn_implementation("sdpa")
    assert "attention" in ops_called(patched, **inputs)
    monkeypatch.setitem(AttentionInterface._global_mapping, "sdpa", lambda *a, **k: sdpa_attention_forward(*a, **k))
    assert "attention" not in ops_called(patched, **inputs)


def test_skipping_both_ops_keeps_the_fusion_with_the_norm():
    (stock, patched), inputs = twins(patch={"skip": ["rope", "attention"]}), batch()
    node = patched.model.layers[0].self_attn.o_proj
    seen = []
    node.register_forward_pre_hook(lambda module, args: seen.append(args[0].grad_fn))
    assert_close_to(loss_and_gradients(patched, inputs), loss_and_gradients(stock, inputs))
    for node in seen:
        seen.extend(parent for parent, _ in node.next_functions if parent is not None)
    assert any("FusedBlock" in node.name() for node in seen)


@pytest.mark.parametrize("name", ["apply_rotary_pos_emb", "eager_attention_forward"])
def test_a_function_that_is_replaced_after_patching_is_used(monkeypatch, name):
    (stock, patched), inputs = twins(attn_implementation="eager"), batch()
    function = getattr(modeling_llama, name)

    def doubled(*args, **kwargs):
        first, second = function(*args, **kwargs)
        return 2 * first, second

    monkeypatch.setattr(modeling_llama, name, doubled)
    assert_close_to(loss_and_gradients(patched, inputs), loss_and_gradients(stock, inputs))


def test_autocast_widens_the_heads_only_for_a_cache(native):
    (stock, patched), inputs = twins("qwen3", native.device), batch(native.device)
    heads = []

    def note(tensor):
        heads.extend([tensor.dtype] if tensor.ndim == 4 else [])
        return tensor

    with torch.autocast(native.device, torch.bfloat16):
        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            patched(**inputs, use_cache=False)
        caches = [DynamicCache(), DynamicCache()]
        for model, cache in zip((stock, patched), caches, strict=True):
            model(**inputs, past_key_values=cache)
    assert heads.count(torch.bfloat16) > heads.count(torch.float32) <= 2  # each layer's log-sum-exp may have four axes
    assert caches[0].layers[0].keys.dtype == caches[1].layers[0].keys.dtype


def test_decoding_runs_on_our_kernel(native):
    (_, patched), token = twins(device=native.device), batch(native.device, (1, 1))["input_ids"]
    assert {call.backend for call in tw.explain(patched, token).calls if call.op == "attention"} == {native.backend}


@pytest.mark.gpu
def test_a_long_batch_takes_one_back_end_with_and_without_gradients():
    patched = twins("llama", "cuda", torch.bfloat16, hidden_size=512, num_hidden_layers=1)[1]
    ids = batch("cuda", (17, 1024))["input_ids"]
    with_gradients = patched(ids).logits
    with torch.no_grad():
        assert torch.equal(patched(ids).logits, with_gradients)
