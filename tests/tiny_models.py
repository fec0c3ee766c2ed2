"""Tiny transformers models, and comparing a patched one with its stock twin."""

import copy

import torch
from transformers import AutoConfig, AutoModelForCausalLM

import tilewright as tw

SIZES = {
    "vocab_size": 211,
    "hidden_size": 64,
    "intermediate_size": 112,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 64,
    "initializer_range": 0.1,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}


def tiny(family="llama", device="cpu", dtype=torch.float32, **config):
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **SIZES | config))
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.ndim == 1:  # norms start at one and biases at zero, which would hide a mix-up
                parameter.add_(0.2 * torch.randn_like(parameter))
    return model.to(device, dtype).train()


def twins(*args, patch=None, **kwargs):
    """A stock model and a patched copy."""
    stock = tiny(*args, **kwargs)
    patched = copy.deepcopy(stock)
    tw.patch(patched, **patch or {})
    return stock, patched


def batch(device="cpu", shape=(2, 13)):
    ids = torch.randint(3, SIZES["vocab_size"], shape, device=device)
    labels = ids.clone()
    labels[0, :4] = -100
    return {"input_ids": ids, "labels": labels}


def loss_and_gradients(model, inputs):
    model.zero_grad()
    loss = model(**inputs).loss
    loss.backward()
    return {"loss": loss.detach()} | {name: p.grad for name, p in model.named_parameters() if p.grad is not None}


def assert_close_to(results, expected, tolerance=2e-5):
    """Each tensor is within `tolerance` of its twin, relative to that twin's largest value."""
    assert results.keys() == expected.keys()
    for name, result in results.items():
        assert result.dtype == expected[name].dtype, name
        assert (result - expected[name]).abs().max() <= tolerance * expected[name].abs().max(), name


def ops_called(function, *args, **kwargs):
    return {call.op for call in tw.explain(function, *args, **kwargs).calls}
