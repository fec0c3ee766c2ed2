"""Attention of each kind that the families have: latent, bidirectional, cross, biased, eager and split by image."""

import contextlib
import copy
import functools
import inspect
import sys
import types

import pytest
import torch
import zoo
from tiny_models import assert_close_to, ops_called, twins_of
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.models.gemma2 import modeling_gemma2
from transformers.models.llama import modeling_llama
from zoo_models import tiny_or_skip

import tilewright as tw
from tilewright._models import attention_vendor, masks
from tilewright._models.attention_pieces import MarkingTorch
from tilewright._models.sdpa import in_place_of_sdpa

LONG = masks.SHORTEST + 4


def twins(kind, device="cpu", patch=None, **config):
    return twins_of(tiny_or_skip(kind, device, torch.float32, **config), **{"padding": "keep"} | (patch or {}))


def gradients(model, inputs):
    """In one tensor, since some are zero but for rounding, as a key's bias is."""
    model.zero_grad()
    (loss := zoo.loss_of(model(**inputs))).backward()
    found = {name: each.grad.flatten() for name, each in model.named_parameters() if each.grad is not None}
    own = {name: each for name, each in found.items() if name.endswith(("sinks", "relative_attention_bias.weight"))}
    return {"loss": loss.detach(), "all": torch.cat(list(found.values()))} | own


def compare(stock, patched, inputs):
    """What `explain` saw of the patched model's step."""
    seen = tw.explain(gradients, patched, inputs)
    assert_close_to(seen.result, gradients(stock, inputs), 1e-4)
    return seen


def attention_ops(seen, native=None):
    calls = [call for call in seen.calls if call.op in ("attention", "attention_varlen", "rope")]
    assert native is None or {call.backend for call in calls} <= {native.backend, "vendor"}
    return {call.op for call in calls}


@pytest.fixture
def unrouted(monkeypatch):
    """On a GPU, these small calls would stay on PyTorch's kernel."""
    monkeypatch.setattr(attention_vendor, "is_on_nvidia", lambda q: False)


@pytest.mark.parametrize(
    ("kind", "rotates"),
    [(kind, True) for kind in ("deepseek_v3", "gemma4_text", "cohere", "glm4", "llama4_text", "gpt_oss", "granite_swa")]
    + [(kind, False) for kind in ("vit", "siglip", "whisper", "t5", "nllb-moe")],
)
def test_a_family_attends_on_our_kernels(native, unrouted, kind, rotates):
    stock, patched = twins(kind, native.device)
    seen = compare(stock, patched, zoo.batch(stock))
    assert attention_ops(seen, native) == {"attention", *["rope"] * rotates}
    assert not [note for note in seen.notes if "attention stayed" in note or "rope" in note]


@pytest.mark.parametrize("side", ["left", "right", "holes"])
@pytest.mark.parametrize("kind", ["bert", "modernbert", "t5"])
def test_an_encoders_padding_is_skipped_and_its_padded_rows_are_stocks(native, unrouted, monkeypatch, kind, side):
    stock, patched = twins(kind, native.device, max_position_embeddings=LONG)
    inputs = zoo.batch(stock, None, LONG)
    inputs["attention_mask"] = mask = torch.ones_like(inputs["input_ids"])
    # ModernBERT's local layers leave each row a key: what one with none gets differs between PyTorch's own kernels.
    hidden = 2 if kind == "modernbert" else 100
    mask[0, {"left": slice(hidden), "right": slice(-hidden, None), "holes": slice(1, None, 3)}[side]] = 0
    patterns = []
    monkeypatch.setattr(
        masks, "_read_any", lambda *args, read=masks._read_any: patterns.append(read(*args)) or patterns[-1]
    )
    seen = compare(stock, patched, inputs)
    assert patterns
    assert all(each.exact for each in patterns)
    assert any(each.window and each.window[1] for each in patterns) == (kind == "modernbert")
    if kind != "t5" and side != "holes":
        assert attention_ops(seen, native) >= {"attention_varlen"}
    with torch.no_grad():
        ours, theirs = (model(**inputs, output_hidden_states=True) for model in (patched.eval(), stock.eval()))
    name = "encoder_hidden_states" if kind == "t5" else "hidden_states"
    assert_close_to({"last": ours[name][-1]}, {"last": theirs[name][-1]}, 1e-4)


@pytest.mark.parametrize("queries", [512, 200])
def test_keys_are_skipped_in_half_precision(native, unrouted, queries):
    """Large enough on a GPU for the Hopper kernels."""
    batch, heads = (16, 16) if native.device == "cuda" else (3, 1)
    q, k, v = (
        torch.randn(batch, length, heads, 64, device=native.device).bfloat16().transpose(1, 2).requires_grad_()
        for length in (queries, 512, 512)
    )
    position, (starts, ends) = torch.arange(512), (torch.randint(*each, (batch, 1)) for each in [(0, 99), (99, 513)])
    mask = ((position >= starts) & (position < ends)).to(native.device)[:, None, None].repeat(1, 1, queries, 1)
    module, weights = types.SimpleNamespace(is_causal=False), torch.randn(batch, queries, heads, 64).to(native.device)

    def results(function, *operands):
        out = function(module, *operands, mask)[0].float()
        return dict(enumerate((out, *torch.autograd.grad(out, (q, k, v), weights))))

    seen = tw.explain(results, lambda *args: in_place_of_sdpa(sdpa_attention_forward, *args), q, k, v)
    assert attention_ops(seen, native) == {"attention_varlen"}
    assert_close_to(seen.result, results(sdpa_attention_forward, q.float(), k.float(), v.float()), 2e-2)


@pytest.mark.parametrize(
    ("call", "is_ours"),
    [
        ({}, False),
        ({"is_causal": True}, True),
        ({"is_causal": True, "position_bias": torch.ones(1, 1, 512, 512).bfloat16()}, False),
        ({"is_causal": True, "is_encoder_decoder": True}, False),
        ({"keys": 400}, False),
        ({"keys": 200}, True),
        ({"keys": 200, "dropout": 0.1}, False),
        ({"keys": 200, "least_work": 2**30}, False),
        ({"keys": 200, "dtype": torch.float32}, False),
        ({"window": 8, "dtype": torch.float32}, True),
        ({"pieces": 8}, False),
        ({"pieces": 16}, True),
        ({"keys": 400, "backend": "cpu"}, True),
    ],
)
def test_on_an_nvidia_gpu_ours_must_skip_most_of_a_call_that_is_not_causal(monkeypatch, call, is_ours):
    call, reads, layers = dict(call), [], [torch.nn.Identity() for _ in range(2)]
    monkeypatch.setattr(attention_vendor, "is_on_nvidia", lambda q: True)
    monkeypatch.setattr(attention_vendor, "LEAST_WORK", call.pop("least_work", 2**20))
    monkeypatch.setattr(masks, "_read_any", lambda *args, read=masks._read_any: reads.append(1) or read(*args))
    x, mask = torch.randn(1, 1, 512, 16).to(call.pop("dtype", torch.bfloat16)), None
    if keys := call.pop("keys", None):
        mask = (torch.arange(512) < keys).expand(1, 1, 512, 512)
    if window := call.pop("window", None):
        mask = torch.ones(1, 1, 512, 512, dtype=torch.bool).tril(window).triu(-window)
    piece, backend = MarkingTorch().split(x, 512 // call.pop("pieces", 1), 2)[0], call.pop("backend", None)
    config = types.SimpleNamespace(is_encoder_decoder=call.pop("is_encoder_decoder", False))
    for layer in layers:
        layer.is_causal, layer.config = False, config
    with tw.use_backend(backend) if backend else contextlib.nullcontext():
        attend = functools.partial(in_place_of_sdpa, sdpa_attention_forward)
        seen = tw.explain(lambda: [attend(layer, piece, piece, piece, mask, **call) for layer in layers])
    assert {each.backend for each in seen.calls} == {"cpu" if is_ours else "vendor"}
    assert len(reads) <= 1


@pytest.mark.parametrize("kind", ["qwen2_5_vl", "qwen3_vl"])
def test_a_towers_images_share_one_call(native, unrouted, kind):
    stock, patched = twins(kind, native.device)
    inputs = zoo.batch(stock)
    compare(stock, patched, inputs)
    tower = patched.model.visual
    calls = list(tw.explain(tower, inputs["pixel_values"], inputs["image_grid_thw"]).calls)
    assert {call.op for call in calls if "attention" in call.op or call.op == "rope"} == {
        "rope",
        "attention_varlen",
    }
    assert len(inputs["image_grid_thw"]) > 1
    assert sum(call.op == "attention_varlen" and not call.part for call in calls) == len(tower.blocks)


@pytest.mark.parametrize("change", ["scale", "order", "write"])
def test_a_piece_that_asks_for_something_else_is_computed_alone(change):
    def attend(split, function):
        torch.manual_seed(0)
        qs, ks, vs = (split(torch.randn(1, 2, 12, 8), [4, 4, 4], dim=2) for _ in range(3))
        results = []
        for index, (q, k, v) in enumerate(zip(qs, ks, vs[::-1] if change == "order" else vs, strict=True)):
            if change == "write":
                k.mul_(2)
            results.append(function(None, q, k, v, None, is_causal=False, scaling=1.0 + index * (change == "scale"))[0])
        return torch.cat(results, 1)

    ours = attend(
        MarkingTorch().split, lambda *args, **kwargs: in_place_of_sdpa(sdpa_attention_forward, *args, **kwargs)
    )
    torch.testing.assert_close(ours, attend(torch.split, sdpa_attention_forward))


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("kind", ["gpt_oss", "gemma2"])
def test_long_eager_batches_with_rows_that_see_no_key(native, kind, side):
    # Among this many gates, one is within rounding of a clamp that bites, where its gradient jumps.
    sizes = {"max_position_embeddings": LONG, "swiglu_limit": 100.0}
    stock, patched = twins(kind, native.device, attn_implementation="eager", **sizes)
    inputs = zoo.batch(stock, None, LONG)
    inputs["attention_mask"] = torch.ones_like(inputs["input_ids"])
    inputs["attention_mask"][0, slice(40) if side == "left" else slice(-40, None)] = 0
    assert "attention" in attention_ops(compare(stock, patched, inputs), native)  # the padding has labels too


@pytest.fixture
def capped():
    stock, patched = twins("gemma2", attn_implementation="eager")
    return stock, patched, zoo.batch(stock)


@pytest.mark.parametrize("way", ["call", "config", "hook", "caller"])
def test_whoever_looks_gets_the_attention_weights(capped, way):
    def weights(model):
        attention, seen = model.model.layers[0].self_attn, []
        if way == "call":
            return model(**inputs, output_attentions=True).attentions[0]
        if way == "config":
            model.config.output_attentions = True
            return model(**inputs).attentions[0]
        if way == "hook":
            attention.register_forward_hook(lambda module, args, output: seen.append(output[1]))
            model(**inputs)
            return seen[0]
        x = model.model.embed_tokens(inputs["input_ids"])
        tables = model.model.rotary_emb(x, torch.arange(x.shape[1])[None])
        assert ("attention" in ops_called(lambda: attention(x, tables)[0])) == (model is patched)
        _, found = attention(x, tables)
        return found

    stock, patched, inputs = capped
    torch.testing.assert_close(weights(patched), weights(stock))


def test_a_checkpoint_recomputes_eager_attention_as_it_computed_it(capped):
    stock, patched, inputs = capped
    patched.gradient_checkpointing_enable({"use_reentrant": False})
    assert "attention" in attention_ops(compare(stock, patched, inputs))
    assert "attention" not in attention_ops(compare(stock, patched, inputs | {"output_attentions": True}))


def test_compiled_sinks_have_no_graph_break():
    stock, patched = twins("granite_swa", num_hidden_layers=2)
    inputs, graphs = zoo.batch(stock) | {"use_cache": False}, []
    patched.compile(fullgraph=True, backend=lambda graph, _: graphs.append(graph) or graph)
    assert_close_to(gradients(patched, inputs), gradients(stock, inputs), 1e-4)
    assert "tilewright.attention" in graphs[0].code


def rewritten(module, monkeypatch, names, old, new):
    """A copy of these functions or classes with one change, in a file of its own, as remote code is."""
    source = "\n".join(inspect.getsource(inspect.unwrap(getattr(module, name))) for name in names)
    assert old in source
    remote = types.ModuleType("remote_code")
    monkeypatch.setitem(sys.modules, remote.__name__, remote)
    vars(remote).update({name: each for name, each in vars(module).items() if not name.startswith("__")})
    exec(source.replace(old, new), vars(remote))
    return remote


@pytest.mark.parametrize(
    ("old", "new", "is_ours"),
    [
        ("key_states", "repeated", True),
        ("attn_weights + attention_mask", "attn_weights - attention_mask", False),
        ("attn_weights * softcap", "attn_weights * scaling", False),
        ("dim=-1", "dim=-2", False),
        ("training=module.training", "training=True", False),
        ("hidden_states[:, :, None, :, :]", "hidden_states.flip(1)[:, :, None, :, :]", False),
    ],
)
def test_a_copy_of_an_eager_attention_is_known_by_what_it_does(monkeypatch, old, new, is_ours):
    names = ("repeat_kv", "eager_attention_forward", "Gemma2Attention")
    remote, stock = (
        rewritten(modeling_gemma2, monkeypatch, names, old, new),
        zoo.tiny("gemma2", attn_implementation="eager"),
    )
    for layer in stock.model.layers:
        layer.self_attn.__class__ = remote.Gemma2Attention
    report = tw.patch(patched := copy.deepcopy(stock), padding="keep")
    assert ("attention stays" not in report.replaced["model.layers.0.self_attn"]) == is_ours
    assert ("attention" in attention_ops(compare(stock, patched, zoo.batch(stock)))) == is_ours


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("self.k_proj(hidden_states)", "self.k_proj(2 * hidden_states)"),
        ("self.v_proj(hidden_states)", "(self.v_proj(hidden_states).mul_(2) + self.q_proj.weight.mean())"),
        ("input_shape = hidden_states", "self.calls = 1; input_shape = hidden_states"),
        (
            "cos, sin = position_embeddings",
            "cos, sin = position_embeddings; value_states = value_states * hidden_states.mean()",
        ),
    ],
)
def test_a_forward_that_differs_from_llamas_runs_as_written(monkeypatch, old, new):
    remote, stock = rewritten(modeling_llama, monkeypatch, ["LlamaAttention"], old, new), zoo.tiny("llama")
    for layer in stock.model.layers:
        layer.self_attn.__class__ = remote.LlamaAttention
    tw.patch(patched := copy.deepcopy(stock), padding="keep")
    assert attention_ops(compare(stock, patched, zoo.batch(stock))) == {"rope", "attention"}
    assert hasattr(patched.model.layers[0].self_attn, "calls") == ("self.calls" in new)


def remote_twins(monkeypatch, old, new, **names):
    """Of an eager Gemma 2 whose attention has one change, each with a file of its own."""
    models = []
    for _ in range(2):
        remote = rewritten(modeling_gemma2, monkeypatch, ("eager_attention_forward", "Gemma2Attention"), old, new)
        vars(remote).update(copy.deepcopy(names))
        model = zoo.tiny("gemma2", attn_implementation="eager")
        kind = type("Attention", (modeling_gemma2.Gemma2Attention,), {"forward": remote.Gemma2Attention.forward})
        for layer in model.model.layers:
            layer.self_attn.__class__ = kind  # transformers collects the weights of its own class
        models.append((model, remote))
    tw.patch(models[1][0], padding="keep")
    return models


RESHAPE = "attn_output = attn_output.reshape(*input_shape, -1)"


@pytest.mark.parametrize(
    "keeping",
    [
        "KEPT.append(attn_weights)",
        "if KEEPS: KEPT.append(attn_weights)",
        "if kwargs.get('keeps'): KEPT.append(attn_weights)",
        "global KEPT; KEPT = [attn_weights]",
        "PROBE.kept = KEPT; PROBE.kept.append(attn_weights)",
    ],
)
def test_a_forward_that_keeps_its_attention_weights_gets_them(monkeypatch, keeping):
    new, kept = f"{keeping}\n        {RESHAPE}", []
    for model, remote in remote_twins(monkeypatch, RESHAPE, new, KEPT=[], KEEPS=False, PROBE=torch.nn.Identity()):
        remote.KEPT, remote.KEEPS = [], True
        model(**zoo.batch(model), keeps=True)
        kept.append(remote.KEPT)
    assert kept[0]
    torch.testing.assert_close(kept[1], kept[0])


@pytest.mark.parametrize("compiled", [False, True])
def test_a_forward_sees_the_globals_of_now(monkeypatch, compiled):
    pairs = remote_twins(monkeypatch, RESHAPE, RESHAPE.replace("= attn", "= GAIN * later(3) * attn"), GAIN=1.0)
    (stock, _), (patched, _) = pairs
    if compiled:
        patched.compile(fullgraph=True, backend="eager")
    for _, remote in pairs:
        remote.GAIN, remote.later = 2.0, lambda x: x
    compare(stock, patched, zoo.batch(stock) | {"use_cache": False})


@pytest.mark.parametrize("checkpoints", [False, True])
def test_output_attentions_need_not_reach_the_attention_function(monkeypatch, checkpoints):
    (stock, _), (patched, _) = remote_twins(monkeypatch, "            **kwargs,\n        )", "        )")
    inputs = zoo.batch(stock)
    if checkpoints:
        patched.gradient_checkpointing_enable({"use_reentrant": False})
    assert "attention" in attention_ops(compare(stock, patched, inputs | {"output_hidden_states": True}))
    compare(stock, patched, inputs := inputs | {"output_attentions": True})
    expected = stock(**inputs).attentions
    assert expected
    torch.testing.assert_close(patched(**inputs).attentions, expected)


@pytest.mark.parametrize("kind", ["qwen3", "gemma2"])
def test_someones_own_attention_function_gets_the_module_itself(monkeypatch, kind):
    _, patched = twins(kind, attn_implementation="eager")
    attentions, seen = [layer.self_attn for layer in patched.model.layers], []
    modeling = sys.modules[type(patched).__module__]

    def own(module, *args, eager=modeling.eager_attention_forward, **kwargs):
        seen.append(module)
        return eager(module, *args, **kwargs)

    monkeypatch.setattr(modeling, "eager_attention_forward", own)
    patched(**zoo.batch(patched, length=LONG))
    assert seen == attentions


@pytest.mark.parametrize("then", ["is changed", "trains"])
def test_a_mask_that_another_model_read_in_inference_mode(then):
    (_, teacher), (stock, student) = (twins("llama", max_position_embeddings=LONG) for _ in range(2))
    inputs = zoo.batch(stock, None, LONG)
    with torch.inference_mode(then == "is changed"):
        inputs["attention_mask"] = mask = torch.ones(2, 1, LONG, LONG, dtype=torch.bool).tril()
        mask[0, :, :, 5:50] = False
    with torch.inference_mode():
        teacher(**inputs)
        if then == "is changed":
            mask[:, :, :, 60:200] = False
            return torch.testing.assert_close(student(**inputs).loss, stock(**inputs).loss)
    compare(stock, student, inputs)


@pytest.mark.parametrize("write", ["k.mul_(2)", "k *= 2", "k[...] = 2 * k"])
def test_a_tower_that_writes_to_its_pieces_in_inference_mode(write):
    source = f"""
class Tower(torch.nn.Module):
    is_causal = False

    def forward(self, x, lengths):
        attend, results = ALL_ATTENTION_FUNCTIONS.get_interface("sdpa", None), []
        for q, k, v in zip(*[torch.split(x.clone(), lengths.tolist(), dim=2) for _ in range(3)]):
            {write}
            results.append(attend(self, q, k, v, None)[0])
        return torch.cat(results, 1)
"""
    file = {"__name__": "tower", "torch": torch, "ALL_ATTENTION_FUNCTIONS": modeling_llama.ALL_ATTENTION_FUNCTIONS}
    exec(source, file)
    stock, patched, inputs = file["Tower"](), file["Tower"](), (torch.randn(1, 2, 12, 8), torch.tensor([4, 8]))
    tw.patch(patched)
    with torch.inference_mode():
        seen = tw.explain(patched, *inputs)
        torch.testing.assert_close(seen.result, stock(*inputs))
    assert attention_ops(seen) == {"attention"}
