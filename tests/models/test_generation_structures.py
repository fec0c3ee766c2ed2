"""The step serves the models whose structure is its own, whatever the family, and no others."""

import copy

import pytest
import torch
import zoo
from generating import FORWARD, OURS, THEIRS, eval_twins, generate_alike, prompts
from tiny_models import CACHE, SIZES, tiny, with_lora
from transformers import LlamaForCausalLM
from transformers.masking_utils import create_causal_mask
from transformers.modeling_outputs import BaseModelOutputWithPast, CausalLMOutputWithPast
from zoo_models import tiny_or_skip

import tilewright as tw

LOGITS = {"return_dict_in_generate": True, "output_logits": True, "max_new_tokens": 8, "min_new_tokens": 8}


def twins_of(model_type, device="cpu", **config):
    tw.patch(patched := copy.deepcopy(stock := tiny_or_skip(model_type, device, **config).eval()))
    return stock, patched, zoo.prompts(stock)


def naming_its_cache(forward):
    """As this release does."""
    names = tuple(CACHE if name == "cache" else name for name in forward.__code__.co_varnames)
    forward.__code__ = forward.__code__.replace(co_varnames=names)
    return forward


# Interleaved and partial RoPE, sinks, a softmax after the top-k, a shared expert, and images with one or three
# positions a token.
@pytest.mark.parametrize(
    "model_type", ["glm4", "granite_swa", "granitemoe", "qwen2_moe", "smolvlm", "qwen2_5_vl", "qwen3_vl"]
)
def test_other_families_give_stocks_logits(native, model_type):
    stock, patched, inputs = twins_of(model_type, native.device)
    generate_alike(stock, patched, inputs, **LOGITS)
    assert tw.patch(patched).notes[-1].startswith("generate runs on the fused")


@pytest.mark.parametrize(
    ("model_type", "packs"), [("llava", True), ("qwen2_5_vl", True), ("qwen3_5", True), ("gemma3", False)]
)
def test_prompts_without_images_run_without_their_padding(native, model_type, packs):
    stock, patched, _ = twins_of(model_type, native.device)
    inputs = prompts(native.device)
    inputs["input_ids"] = inputs["input_ids"] % 100 + 40 * inputs["attention_mask"]  # so none stands for an image
    if model_type.startswith("qwen"):  # as their processors give it for text too
        inputs["mm_token_type_ids"] = torch.zeros_like(inputs["input_ids"])
    generate_alike(stock, patched, inputs, **LOGITS)
    assert ("with their padding" not in str(tw.explain(patched.generate, **inputs, max_new_tokens=1))) == packs


@pytest.mark.parametrize("keeps", [False, True], ids=["every token's logits", "logits_to_keep is only a count"])
def test_a_head_that_passes_its_arguments_by_place(keeps):
    def whole(self, input_ids=None, attention_mask=None, position_ids=None, labels=None, cache=None, **kwargs):
        output = self.model(input_ids, attention_mask, position_ids, cache, use_cache=True)
        return CausalLMOutputWithPast(logits=self.lm_head(output.last_hidden_state), **{CACHE: output[CACHE]})

    def last(self, input_ids, attention_mask, position_ids, labels=None, cache=None, logits_to_keep=0, **kwargs):
        output = self.model(input_ids, attention_mask, position_ids, cache, use_cache=True)
        logits = self.lm_head(output.last_hidden_state[:, -logits_to_keep:])
        return CausalLMOutputWithPast(logits=logits, **{CACHE: output[CACHE]})

    models = with_method(eval_twins(), "", "forward", naming_its_cache(last if keeps else whole))
    generate_alike(*models, **LOGITS)
    assert "with their padding" not in str(tw.explain(models[1].generate, **models[2], max_new_tokens=1))


def test_a_chat_about_an_image_goes_on_from_its_cache():
    stock, patched, inputs = twins_of("qwen2_vl")
    generate_alike(stock, patched, inputs, THEIRS, num_beams=2, max_new_tokens=3)
    results = []
    for model, first in zip((patched, stock), generate_alike(stock, patched, inputs, **LOGITS), strict=True):
        mask = torch.nn.functional.pad(inputs["attention_mask"], (0, 8), value=1)
        name = "cache" if "cache" in first else "past_key_values"
        results.append(
            tw.explain(model.generate, first.sequences, attention_mask=mask, **{name: first[name]}, **LOGITS)
        )
    assert "decode_step" in {call.op for call in results[0].calls}, results[0].notes
    torch.testing.assert_close(results[0].result.logits, results[1].result.logits, rtol=2e-4, atol=2e-4)


def test_positions_that_differ_by_axis_at_the_end_of_a_prompt():
    stock, patched, inputs = twins_of("qwen2_vl")
    text = {name: inputs[name].clamp(min=0 if "mask" in name else 40) for name in ("input_ids", "attention_mask")}
    positions = torch.arange(text["input_ids"].shape[1]).expand(4, 2, -1) + torch.arange(4).view(4, 1, 1)
    generate_alike(stock, patched, text, FORWARD, "ends inside an image", position_ids=positions, **LOGITS)


@pytest.mark.parametrize(
    ("model_type", "why"),
    [
        ("gpt_oss", "routes its tokens in a way"),
        ("ministral3", "the attention does more"),
        ("t5", "no encoder-decoder"),
    ],
)
def test_the_report_says_why_not(model_type, why):
    assert why in tw.patch(twins_of(model_type)[1]).notes[-1]


def with_method(models, path, name, function):
    """Gives a module of each model a subclass with that method, and patches the second again."""
    tw.unpatch(models[1])
    for module in (model.get_submodule(path) for model in models):
        module.__class__ = type("Own", (type(module),), {name: function})
    tw.patch(models[1])
    return *models, prompts()


@pytest.mark.parametrize("shift", [0, 1])
def test_a_model_that_prepares_its_own_inputs(shift):
    def prepare(self, input_ids, **kwargs):
        tokens = input_ids.clamp(max=100) if shift else input_ids
        return super(LlamaForCausalLM, self).prepare_inputs_for_generation(tokens, **kwargs)

    models = with_method(eval_twins(), "", "prepare_inputs_for_generation", prepare)
    generate_alike(*models, FORWARD if shift else OURS, **LOGITS)


@pytest.mark.parametrize(
    ("angles", "why"),
    [
        (lambda each: torch.cat((each, each), -1), ""),
        (lambda each: each.repeat_interleave(2, -1), "different angles"),
        (lambda each: torch.cat((each, each), -1) / each.amax(), "may mix tokens"),
    ],
)
def test_a_rotary_module_of_the_users(angles, why):
    def forward(self, x, position_ids):
        turned = angles(position_ids[..., None] * self.inv_freq * 0.7 + 0.1)
        return turned.cos(), turned.sin()

    generate_alike(
        *with_method(eval_twins(), "model.rotary_emb", "forward", forward), FORWARD if why else OURS, why, **LOGITS
    )


@pytest.mark.parametrize("scores", [lambda x: x.softmax(-1), lambda x: x.sigmoid()])
def test_a_router_of_the_users(scores):
    def forward(self, x):
        logits = torch.nn.functional.linear(x, self.weight)
        weights, chosen = scores(logits).topk(self.top_k)
        return logits, weights, chosen

    models = with_method(eval_twins("mixtral"), "model.layers.1.mlp.gate", "forward", forward)
    generate_alike(*models, OURS if scores(torch.zeros(1)) == 1 else FORWARD, **LOGITS)


def test_a_head_that_takes_the_images_itself():
    def forward(
        self,
        input_ids=None,
        attention_mask=None,
        position_ids=None,
        pixel_values=None,
        labels=None,
        cache=None,
        **kwargs,
    ):
        kwargs |= {"attention_mask": attention_mask, "position_ids": position_ids, CACHE: cache}
        if pixel_values is None:
            return stock_forward(self, input_ids, **kwargs)
        return stock_forward(self, inputs_embeds=self.model.embed_tokens(input_ids) + pixel_values, **kwargs)

    def stock_forward(self, input_ids=None, logits_to_keep=0, return_dict=True, **kwargs):
        output = self.model(input_ids=input_ids, **kwargs)
        kept = slice(-logits_to_keep, None) if isinstance(logits_to_keep, int) else logits_to_keep
        return CausalLMOutputWithPast(logits=self.lm_head(output.last_hidden_state[:, kept]), **{CACHE: output[CACHE]})

    *models, inputs = with_method(eval_twins(), "", "forward", naming_its_cache(forward))
    generate_alike(*models, inputs | {"pixel_values": torch.randn(3, 1, SIZES["hidden_size"])}, **LOGITS)


@pytest.mark.parametrize("why", ["", "each token's position", "cannot read the model"])
def test_a_backbone_of_the_users(why):
    counts, needs_a_mask = "position" in why, "read" in why

    def forward(self, input_ids=None, attention_mask=None, position_ids=None, inputs_embeds=None, **kwargs):
        x, cache = self.embed_tokens(input_ids) if inputs_embeds is None else inputs_embeds, {CACHE: kwargs.get(CACHE)}
        if needs_a_mask:
            attention_mask = attention_mask.view(x.shape[0], -1)
        mask = create_causal_mask(config=self.config, inputs_embeds=x, attention_mask=attention_mask, **cache)
        if counts:
            seen = 0 if cache[CACHE] is None else cache[CACHE].get_seq_length()
            position_ids = torch.arange(x.shape[1])[None] + seen
        tables = self.rotary_emb(x, position_ids)
        for layer in self.layers:
            x = layer(x, attention_mask=mask, position_embeddings=tables, **cache)
        return BaseModelOutputWithPast(last_hidden_state=self.norm(x), **cache)

    models = with_method(eval_twins(), "model", "forward", forward)
    generate_alike(*models, FORWARD if why else OURS, why, **LOGITS)


@pytest.mark.parametrize("model_type", ["phi3", "gemma3", "gemma4"])
def test_a_second_call_traces_nothing(model_type, monkeypatch):
    _, patched, inputs = twins_of(model_type)
    notes = tw.explain(patched.generate, **inputs, max_new_tokens=2).notes
    monkeypatch.delattr("tilewright._models.tracing.Tracer")
    assert tw.explain(patched.generate, **inputs, max_new_tokens=2).notes == notes


@pytest.mark.filterwarnings("ignore:Lazy modules")
def test_a_model_that_is_not_ready_to_run_is_patched():
    model = twins_of("gemma3_text")[0]
    model.model.embed_tokens.embed_scale = torch.ones((), device="meta")
    model.adapter = torch.nn.LazyLinear(8)
    *_, packing, padding, generation = tw.patch(model).notes
    assert "cannot tell whether packing applies" in packing
    assert "leave out masked tokens" in padding
    assert "cannot tell whether the fused decoding step applies" in generation


def test_the_report_counts_adapters_and_packed_weights():
    pytest.importorskip("peft")
    notes = tw.patch(model := tiny()).notes
    assert "LoRA would run on lora_linear in 15 of 15 linear layers." in notes
    assert "tw.quantize_model would pack 71% of the parameters." in notes
    tw.quantize_model(model, "int8")
    assert "71% of the parameters are packed." in tw.patch(model).notes
    model = with_lora(model, target_modules=["q_proj", "v_proj"])
    model.get_decoder().layers[0].self_attn.q_proj.lora_A["default"].register_forward_hook(lambda *args: None)
    assert "LoRA runs on lora_linear in 3 of 4 adapted layers." in tw.patch(model).notes
