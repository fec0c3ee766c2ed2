"""Tiny transformers models, and comparing a patched one with its stock twin."""

import copy
import inspect

import torch
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast
from transformers.masking_utils import create_causal_mask

import tilewright as tw
from tilewright._models.quantized import along_k, packed_weights
from tilewright._ops.quantize import reference

CACHE = "cache" if "cache" in inspect.signature(create_causal_mask).parameters else "past_key_values"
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

# What sets each family apart is switched on, and strongly enough to show. The windows are shorter than a batch.
_WINDOWED = {"sliding_window": 6, "layer_types": ["sliding_attention", "full_attention"]}
_ROUTED = {"num_experts_per_tok": 2, "output_router_logits": True, "router_aux_loss_coef": 0.1}
FAMILIES = {
    "llama": {},
    "mistral": {"sliding_window": 6},
    "qwen2": _WINDOWED | {"use_sliding_window": True},
    "qwen3": {"head_dim": 32},
    "smollm3": {"no_rope_layers": [1, 0]},
    "gemma": {"head_dim": 16},
    "gemma2": _WINDOWED
    | {"head_dim": 16, "attn_logit_softcapping": 0.5, "final_logit_softcapping": 3.0, "attn_implementation": "eager"},
    "gemma3_text": _WINDOWED | {"head_dim": 16, "query_pre_attn_scalar": 9},
    "phi3": {"partial_rotary_factor": 0.5, "original_max_position_embeddings": 64},
    "olmo2": {},
    "granite": {"residual_multiplier": 0.6, "logits_scaling": 1.5, "attention_multiplier": 0.2},
    "gpt2": {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0, "scale_attn_by_inverse_layer_idx": True},
    "mixtral": _ROUTED | {"num_local_experts": 4},
    "qwen3_moe": _ROUTED | {"num_experts": 4, "moe_intermediate_size": 48, "mlp_only_layers": [0]},
}
# Of these, only the experts are patched.
OTHER_MIXTURES = {
    "gpt_oss": _ROUTED
    | _WINDOWED
    | {"num_local_experts": 4, "intermediate_size": 64, "head_dim": 16, "swiglu_limit": 0.7},
    "olmoe": _ROUTED | {"num_experts": 4},
}


def tiny(family="llama", device="cpu", dtype=torch.float32, **config):
    config = SIZES | copy.deepcopy((FAMILIES | OTHER_MIXTURES)[family]) | config
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **config))
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            # Norms start at one and biases at zero, which would hide a mix-up.
            if parameter.ndim == 1 or name.endswith("_bias"):
                parameter.add_(0.2 * torch.randn_like(parameter))
    return model.to(device, dtype).train()


def twins(*args, patch=None, **kwargs):
    """A stock model and a patched copy."""
    return twins_of(tiny(*args, **kwargs), **patch or {})


def twins_of(stock, **options):
    tw.patch(patched := copy.deepcopy(stock), **options)
    return stock, patched


def batch(device="cpu", shape=(2, 13)):
    ids = torch.randint(3, SIZES["vocab_size"], shape, device=device)
    labels = ids.clone()
    labels[0, :4] = -100
    return {"input_ids": ids, "labels": labels}


def word_tokenizer():
    """Each word is its own id, written out."""
    from tokenizers import Tokenizer, models, pre_tokenizers

    words = Tokenizer(models.WordLevel({str(i): i for i in range(SIZES["vocab_size"])}, "3"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    return PreTrainedTokenizerFast(tokenizer_object=words, pad_token="0", bos_token="1", eos_token="2")


def loss_and_gradients(model, inputs):
    model.zero_grad()
    return after_backward(model, model(**inputs).loss)


def after_backward(model, loss):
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


def with_lora(model, **config):
    """`model` with adapters that are the same each time and, unlike new ones, change its output."""
    from peft import LoraConfig, get_peft_model

    torch.manual_seed(1)
    return get_peft_model(model, LoraConfig(r=4, init_lora_weights=False, task_type="CAUSAL_LM", **config))


def packed_twins(family, device, format, *, config=None, **options):
    return packed_twins_of(tiny(family, device, **config or {}), format, **options)


def packed_twins_of(dense, format, **options):
    """The stock model with the packed values, frozen, and the packed model."""
    tw.quantize_model(packed := copy.deepcopy(dense), format, **options)
    for name, q in packed_weights(packed).items():
        weight = dense.get_parameter(name).requires_grad_(False)
        weight.copy_(along_k(dense, name, reference.dequantize(q)))
    return dense, packed
