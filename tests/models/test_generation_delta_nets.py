"""`generate` on models with gated delta nets, whose states no step may advance twice or in vain."""

import copy
import functools
import inspect
import textwrap

import pytest
import torch
import transformers
import zoo
from generating import (
    FORWARD,
    OURS,
    THEIRS,
    as_on_a_gpu,  # noqa: F401
    assert_same,
    cache_of,
    ending_early,
    generate_alike,
    prompts,
    which_ran,
)
from hypothesis import example, given, settings
from hypothesis import strategies as st
from tiny_models import packed_twins_of, twins_of, with_lora
from zoo_models import tiny_or_skip

import tilewright as tw
from tilewright._models.generation import methods, warming

pytestmark = pytest.mark.filterwarnings("ignore:`past_key_values` is deprecated")

LOGITS = {"return_dict_in_generate": True, "output_logits": True, "max_new_tokens": 7}
MIXER = "model.layers.0.linear_attn"


@functools.cache
def _made(model_type, device, **config):
    model = tiny_or_skip(model_type, device, **config).eval()
    for name, parameter in model.named_parameters():
        if name.endswith("A_log"):  # or a state would be forgotten within a token
            parameter.data.uniform_(-4, -1, generator=torch.Generator(device).manual_seed(0))
    model.generation_config.update(pad_token_id=0, eos_token_id=2)
    return model


def made(model_type="qwen3_5_text", device="cpu", **config):
    return copy.deepcopy(_made(model_type, device, **config))


@pytest.fixture
def qwen(native):
    return *twins_of(made(device=native.device)), prompts(native.device, (9, 2, 7))


def assert_same_states(ours, theirs):
    assert [type(each) for each in ours.layers] == [type(each) for each in theirs.layers]
    assert ours.get_seq_length() == theirs.get_seq_length() == ours.layers[1].get_seq_length()
    ours, theirs = (
        (each.conv_states[0][..., 1:], each.recurrent_states[0]) for each in (ours.layers[0], theirs.layers[0])
    )
    torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=1e-5)  # nothing reads the oldest input


@pytest.mark.parametrize(
    ("model_type", "config"),
    [
        ("qwen3_5_text", {"linear_num_key_heads": 4, "linear_conv_kernel_dim": 2}),
        ("qwen3_5_moe_text", {"linear_num_key_heads": 1, "linear_value_head_dim": 24}),
        ("qwen3_next", {"linear_key_head_dim": 32}),
        ("qwen3_5", {}),
        ("qwen3_5_moe", {}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_every_form_gives_stocks_tokens_and_logits(native, model_type, config):
    stock, patched = twins_of(made(model_type, native.device, **config))
    for inputs in (zoo.prompts(stock), prompts(native.device)):  # the first has the images
        generate_alike(stock, patched, inputs, **LOGITS, min_new_tokens=7)
    assert tw.patch(patched).notes[-1].startswith("generate runs on the fused")


@settings(max_examples=6)
@example(lengths=[5], most=10, returned={"return_dict_in_generate": True})  # the host learns of its end late
@given(
    lengths=st.lists(st.integers(1, 9), min_size=1, max_size=5),
    most=st.integers(2, 10),
    returned=st.sampled_from([{}, {"return_dict_in_generate": True}, LOGITS]),
)
def test_any_batch_with_any_ends(qwen, lengths, most, returned):
    stock, patched, _ = qwen
    torch.manual_seed(most)
    inputs = prompts(patched.device, lengths)
    options = returned | {"eos_token_id": ending_early(stock, inputs), "max_new_tokens": most}
    outputs = generate_alike(stock, patched, inputs, **options)
    if returned:
        assert_same_states(*map(cache_of, outputs))


def test_prompts_run_without_padding_and_repeats_and_rows_leave(qwen, monkeypatch):
    stock, patched, inputs = qwen
    inputs, shapes, embed = {name: each[[0] * 18 + [1, 2, 2]] for name, each in inputs.items()}, [], torch.embedding
    monkeypatch.setattr(torch, "embedding", lambda *args: shapes.append(args[1].shape) or embed(*args))
    generate_alike(stock, patched, inputs, eos_token_id=ending_early(stock, inputs)[0])
    assert (1, 9 + 2 + 7) in shapes


def test_a_bias_that_carries_the_padding_into_the_state(native):
    stock = made(device=native.device)
    convolution = stock.get_submodule(MIXER).conv1d
    convolution.bias = torch.nn.Parameter(torch.randn(convolution.out_channels).to(native.device))
    generate_alike(*twins_of(stock), prompts(native.device), because="with their padding", **LOGITS)


def test_padding_on_the_right_and_inside(qwen):
    stock, patched, inputs = qwen
    inputs["attention_mask"][1, -1] = inputs["attention_mask"][2, -3] = 0
    generate_alike(stock, patched, inputs, because="not all of it is on the left", **LOGITS)


@pytest.mark.parametrize("rows", [1, 3])
def test_the_steps_after_a_criterions_end_change_no_state(qwen, monkeypatch, rows):
    stock, patched, inputs = qwen
    inputs = {name: each[:rows] for name, each in inputs.items()}
    monkeypatch.setattr("tilewright._models.generation.rules._PURE_CRITERIA", ("",))  # so the host lags
    stops = {"stopping_criteria": [lambda ids, scores: ids.shape[1] >= 12], "return_dict_in_generate": True}
    assert_same_states(*map(cache_of, generate_alike(stock, patched, inputs, **stops)))


@pytest.mark.parametrize(("most", "options"), [(1, {}), (2, {}), (9, {}), (2, {"num_beams": 2}), (7, {"num_beams": 2})])
def test_a_chat_continues_from_its_cache(qwen, most, options):
    stock, patched, inputs = qwen
    options, new, outputs = LOGITS | options | {"max_new_tokens": most}, inputs["input_ids"][:1, -2:].expand(3, -1), []
    for model in (patched, stock):
        first = model.generate(**inputs, **options)
        ids = torch.cat((first.sequences, new), 1)
        mask = torch.nn.functional.pad(inputs["attention_mask"], (0, ids.shape[1] - 9), value=1)
        seen = tw.explain(model.generate, ids, attention_mask=mask, past_key_values=cache_of(first), **options)
        assert ("decode_step" in {call.op for call in seen.calls}) == (model is patched and most > 1)
        outputs.append(seen.result)
    assert_same(*outputs)
    assert_same_states(*map(cache_of, outputs))


def test_an_interrupted_reply_leaves_the_cache_as_after_its_prompt(qwen):
    def interrupt(ids, scores):
        if ids.shape[1] == 15:
            raise KeyboardInterrupt
        return False

    stock, patched, inputs = qwen
    ours, theirs = (transformers.DynamicCache(config=stock.config) for _ in range(2))
    for model, cache in ((patched, ours), (stock, theirs)):
        torch.no_grad()(model.forward)(**{name: each[:, :8] for name, each in inputs.items()}, past_key_values=cache)
    with pytest.raises(KeyboardInterrupt):
        patched.generate(
            **inputs, past_key_values=ours, min_new_tokens=9, max_new_tokens=9, stopping_criteria=[interrupt]
        )
    stock.generate(**inputs, past_key_values=theirs, max_new_tokens=1)
    assert_same_states(ours, theirs)
    generate_alike(stock, patched, inputs, **LOGITS)


@pytest.mark.parametrize(
    ("options", "expect"),
    [
        ({"no_repeat_ngram_size": 1}, THEIRS),
        ({"num_beams": 3, "num_return_sequences": 2}, THEIRS),
        ({"do_sample": True, "top_k": 1, "num_return_sequences": 2}, OURS),
        ({"prefill_chunk_size": 4}, OURS),
        ({"cache_implementation": "static", "disable_compile": True, "return_dict_in_generate": False}, OURS),
    ],
    ids=lambda value: next(iter(value)) if isinstance(value, dict) else "",
)
def test_other_options(qwen, options, expect):
    generate_alike(*qwen, expect, **LOGITS | options)


def test_a_cache_that_can_be_rolled_back_is_transformers_to_fill(qwen):
    stock, patched, inputs = qwen
    (cache := transformers.DynamicCache(config=stock.config)).activate_past_recording()
    seen = tw.explain(patched.generate, **inputs, past_key_values=cache, max_new_tokens=3)
    assert which_ran(seen) == FORWARD
    assert "earlier recurrent states" in " ".join(seen.notes)
    assert_same(seen.result, stock.generate(**inputs, max_new_tokens=3))


def test_assisted_decoding(qwen):
    stock, patched, _ = qwen
    if getattr(stock, "_is_stateful", False):
        pytest.skip("this transformers cannot roll a state back")
    inputs, assistant = prompts(patched.device, (6,)) | {"max_new_tokens": 10}, copy.deepcopy(patched)
    assistant.generation_config.update(num_assistant_tokens=3, assistant_confidence_threshold=0.0)
    assistant.lm_head.weight.data[::2] = 0  # so that some drafts are wrong
    assert_same(patched.generate(**inputs, assistant_model=assistant), stock.generate(**inputs))


def test_warming_up_changes_no_state(qwen, monkeypatch):
    monkeypatch.setattr(warming, "_PROMPTS", [(2, 8)])
    monkeypatch.setattr(warming, "_BATCHES", [1])
    monkeypatch.setattr(methods, "warm_up", lambda each: rehearsed.append(warming.rehearse(each, each.decoder, [0, 1])))
    (stock, patched, inputs), rehearsed = qwen, []
    assert_same(patched.generate(**inputs, **LOGITS), stock.generate(**inputs, **LOGITS))
    assert rehearsed


@pytest.mark.parametrize("model_type", ["qwen3_5_text", "qwen3_5_moe_text", "qwen3_next"])
def test_adapters(native, model_type):
    pytest.importorskip("peft")
    base = made(model_type, native.device)
    names = [name for name, each in base.named_modules() if type(each) is torch.nn.Linear and "layers" in name]
    if model_type == "qwen3_next":  # PEFT takes the name of a shared expert's projection to mean every expert's
        names = [name for name in names if ".shared_expert." not in name]
    generate_alike(*twins_of(with_lora(base, target_modules=names).eval()), prompts(native.device), **LOGITS)


@pytest.mark.parametrize(("model_type", "format"), [("qwen3_5_text", "int4"), ("qwen3_next", "int8")])
def test_quantized_models(native, model_type, format):
    dense, packed = packed_twins_of(made(model_type, native.device), format)
    tw.patch(packed)
    generate_alike(dense, packed, prompts(native.device), **LOGITS)


@pytest.mark.parametrize("through", ["autocast", "weights"])
def test_16_bits(qwen, through):
    stock, patched, inputs = qwen
    patched.to(torch.bfloat16 if through == "weights" else torch.float32)
    with torch.autocast(patched.device.type, torch.bfloat16, enabled=through == "autocast"):
        assert which_ran(tw.explain(patched.generate, **inputs, **LOGITS)) == OURS
        ours = patched.generate(**inputs, **LOGITS, min_new_tokens=7)
    mask = torch.nn.functional.pad(inputs["attention_mask"], (0, 7), value=1)
    expected = stock(ours.sequences, mask, (mask.cumsum(1) - 1).clamp(0)).logits[:, -8:-1]
    assert (torch.stack(ours.logits, 1) - expected).norm() < 0.04 * expected.norm()


@pytest.mark.parametrize(
    "name", ["linear_attn", "linear_attn.norm", "linear_attn.in_proj_ba", "mlp.shared_expert", "mlp.shared_expert_gate"]
)
def test_a_watched_part_is_called_for_each_token(name):
    model, calls = twins_of(made("qwen3_next"))[1], []
    model.model.layers[0].get_submodule(name).register_forward_hook(lambda *args: calls.append(1))
    seen = tw.explain(model.generate, **prompts(), max_new_tokens=3, min_new_tokens=3)
    assert (which_ran(seen), len(calls)) == (FORWARD, 3)


@pytest.mark.parametrize("name", ["gated_delta_rule", "causal_conv1d", "gated_rms_norm"])
def test_an_op_that_is_skipped(name):
    tw.patch(patched := made(), skip=name)
    generate_alike(made(), patched, prompts(), FORWARD, "in layer 0", max_new_tokens=2)


def test_a_kernel_that_is_wrapped_later_is_called_for_each_token(monkeypatch):
    model, calls, name = twins_of(made())[1], [], "torch_recurrent_gated_delta_rule"
    run = functools.partial(tw.explain, model.generate, **prompts(), max_new_tokens=3, min_new_tokens=3)
    assert which_ran(run()) == OURS
    rule = getattr(modeling := inspect.getmodule(type(made())), name)
    monkeypatch.setattr(modeling, name, lambda *args, **kwargs: calls.append(1) or rule(*args, **kwargs))
    assert (which_ran(run()), len(calls)) == (FORWARD, 2)


def test_a_convolution_alone_is_no_delta_net():
    models = twins_of(tiny_or_skip("lfm2").eval())
    generate_alike(*models, prompts(), FORWARD, max_new_tokens=2)


def edited(model, path, old, new):
    """The module gets a `forward` like its own, in the same file."""
    module, found = model.get_submodule(path), {}
    written = inspect.unwrap(type(module).forward)
    source = (source := textwrap.dedent(inspect.getsource(written)))[source.index("def forward") :]
    assert old in source
    exec(source.replace(old, new), written.__globals__, found)
    module.__class__ = type("Own", (type(module),), found)
    return model


@pytest.mark.parametrize(
    ("path", "old", "new", "why"),
    [
        (MIXER, "b.sigmoid()", "torch.sigmoid(b.float())", ""),
        (MIXER, "b = self.in_proj_b(", "b = self.in_proj_a(", "once each"),
        (MIXER, "beta = b.sigmoid()", "a, beta = b, a.sigmoid()", ""),
        (MIXER, "b.sigmoid()", "2 * b.sigmoid()", "decay or beta"),
        (MIXER, "+ self.dt_bias", "- self.dt_bias", "decay or beta"),
        (MIXER, "use_qk_l2norm_in_kernel=True", "use_qk_l2norm_in_kernel=False", "other options"),
        (MIXER, "query, key, value = torch", "key, query, value = torch", "another order"),
        (MIXER, "beta = b.sigmoid()", "beta = torch.cat((b[..., 1:], b[..., :1]), -1).sigmoid()", "laid out"),
        (MIXER, "beta = b.sigmoid()", "beta = torch.cat((b[1:], b[:1])).sigmoid()", "laid out"),
        (MIXER, "self.norm(core_attn_out, z)", "self.norm(z, core_attn_out)", "another order"),
        (MIXER, "self.norm(core_attn_out, z)", "self.norm(core_attn_out, z + 1)", "further step (add)"),
        (MIXER, "state(last_recurrent_state,", "state(last_recurrent_state * 0.5,", "with its cache"),
        (MIXER, "self.activation", "None", "another activation"),
        ("model.layers.1.self_attn", "query_states, gate =", "gate, query_states =", "attention does more"),
        ("model.layers.1.self_attn", "torch.sigmoid(gate)", "torch.tanh(gate)", "attention does more"),
        ("model.layers.1.mlp", "F.sigmoid(self.shared_expert_gate(hidden_states_reshaped)) * ", "", ""),
        ("model.layers.1.mlp", "F.sigmoid(", "F.silu(", "MLP does more"),
        ("model.layers.1.mlp", "expert_output + shared", "expert_output - shared", "MLP does more"),
    ],
)
def test_a_forward_with_one_edit(path, old, new, why):
    stock = edited(made("qwen3_5_moe_text" if "mlp" in path else "qwen3_5_text"), path, old, new)
    generate_alike(*twins_of(stock), prompts(), FORWARD if why else OURS, why, **LOGITS | {"max_new_tokens": 3})


def test_a_second_call_traces_nothing(monkeypatch):
    model, inputs = twins_of(made("qwen3_next"))[1], prompts() | {"max_new_tokens": 2}
    model.generate(**inputs)
    monkeypatch.delattr("tilewright._models.tracing.Tracer")
    assert which_ran(tw.explain(model.generate, **inputs)) == OURS
