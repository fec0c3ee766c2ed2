"""A model that `quantize_model` has packed is the stock model with the same values."""

import copy
import io
import weakref
from pathlib import Path

import pytest
import safetensors.torch
import torch
from hypothesis import given
from hypothesis import strategies as st
from tiny_models import assert_close_to, batch, loss_and_gradients, ops_called, packed_twins, tiny
from torch import nn

import tilewright as tw
from tilewright._models import quantized_model
from tilewright._models.quantized import packed_weights, set_packed

FIXTURE = Path(__file__).parents[1] / "fixtures" / "packed_state_v1.pt"


def layers(device="cpu"):
    return nn.Sequential(nn.Linear(40, 24), nn.ReLU(), nn.Linear(24, 6, bias=False)).to(device)


def packed_layers(device="cpu", format="int4", **options):
    tw.quantize_model(model := layers(device), format, **options)
    return model


@pytest.mark.parametrize(
    ("family", "format", "options"),
    [
        ("llama", "int4", {"group_size": 32, "symmetric": False}),
        ("gemma", "nf4", {"skip": ()}),
        ("qwen2", "fp8_e4m3", {"skip": ()}),
        ("gpt2", "int8", {"skip": ()}),
        ("mixtral", "nvfp4", {}),
    ],
)
def test_it_trains_and_generates_with_or_without_patch(native, family, format, options):
    dense, packed = packed_twins(family, native.device, format, **options)
    inputs = batch(native.device)
    expected = loss_and_gradients(dense, inputs)
    for change in (lambda model: None, tw.patch, tw.unpatch):
        change(packed)
        seen = tw.explain(loss_and_gradients, packed, inputs)
        assert_close_to(seen.result, expected, 1e-4)
        assert ("linear_cross_entropy" in {call.op for call in seen.calls}) == (change is tw.patch)
        assert "reference" not in {call.backend for call in seen.calls}
    tw.patch(packed)
    dense.config.output_router_logits = packed.config.output_router_logits = False  # transformers 5.17 cannot generate
    with torch.inference_mode():
        ours, theirs = (model.eval().generate(inputs["input_ids"], max_new_tokens=3) for model in (packed, dense))
        assert torch.equal(ours, theirs)
        assert "quantized_linear" in ops_called(packed, inputs["input_ids"][:, :1])


def test_what_is_packed_and_what_the_report_says():
    model = tiny("qwen3_moe", tie_word_embeddings=True)
    count, report = (
        model.num_parameters(),
        tw.quantize_model(model, "int4", group_size=32, skip=["lm_head", "layers.0"]),
    )
    assert set(report.packed) == set(packed_weights(model)) and len(report.packed) == 6
    assert report.left["model.layers.1.mlp.gate.weight"] == "a router"
    assert report.left["lm_head.weight"] == report.left["model.layers.0.mlp.up_proj.weight"] == "named in skip"
    assert "6 × int4, in groups of 32" in str(report) and report.bytes_before == 4 * count

    again = tw.quantize_model(model, "int8", skip=())
    assert len(again.packed) == 8 and set(report.packed) < set(again.left)
    assert model.lm_head.weight is model.model.embed_tokens.weight
    dense = sum(each.nbytes for each in model.parameters() if type(each) is nn.Parameter)
    assert again.bytes_after == dense + sum(q.nbytes for q in packed_weights(model).values()) < count * 1.2
    assert model.get_memory_footprint(return_buffers=False) == pytest.approx(again.bytes_after)
    assert model.num_parameters() == count
    with pytest.raises(TypeError, match=r"write `tw.quantize_model\(model, ...\)`"):
        tw.patch(again)


def test_a_head_of_another_name_a_shared_layer_and_a_meta_model():
    from transformers import AutoModelForSequenceClassification

    classifier = AutoModelForSequenceClassification.from_config(tiny().config)
    assert tw.quantize_model(classifier, "int8").left["score.weight"] == "named in skip"
    shared, tied = nn.Linear(8, 8), nn.Linear(8, 8)
    tied.weight = shared.weight
    assert len(tw.quantize_model(nn.Sequential(shared, shared, tied), "int8").packed) == 1
    assert tied.weight is shared.weight

    real, skeleton, x = packed_layers(), packed_layers("meta"), torch.randn(3, 40)
    skeleton.load_state_dict(real.state_dict(), assign=True)
    assert torch.equal(skeleton(x), real(x))


def test_an_empty_weight_is_left():
    model = nn.Sequential(nn.Linear(64, 64), nn.Linear(64, 1), nn.Linear(64, 64))
    model[1].weight = nn.Parameter(torch.empty(0, 64))  # as in MobileBERT
    assert "it is empty" in str(tw.quantize_model(model, "int8", skip=()))
    assert list(dict(packed_weights(model))) == ["0.weight", "2.weight"]


def test_a_nested_head_is_left_and_a_tower_beside_the_backbone_is_packed():
    from transformers import BertConfig, BertForMaskedLM

    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2, "num_hidden_layers": 1}
    model = BertForMaskedLM(BertConfig(vocab_size=16, **sizes))
    model.tower = nn.Sequential(nn.ModuleList([nn.Linear(8, 8)]))
    report = tw.quantize_model(model, "int8")
    assert report.left["cls.predictions.decoder.weight"] == "named in skip"
    assert [name for name in packed_weights(model) if ".encoder." not in name] == ["tower.0.0.weight"]


def test_each_dense_weight_is_freed_before_the_next_is_packed(monkeypatch):
    model, alive, pack = tiny(), [], quantized_model.pack
    dense = [weakref.ref(each.untyped_storage()) for name, each in model.named_parameters() if "proj" in name]

    def counting(*args, **options):
        alive.append(sum(each() is not None for each in dense))
        return pack(*args, **options)

    monkeypatch.setattr(quantized_model, "pack", counting)
    tw.quantize_model(model, "int8")
    assert alive == list(range(14, 0, -1))


@pytest.mark.parametrize(
    ("format", "options", "message"),
    [
        ("int3", {}, "format"),
        ("int4", {"group_size": 0}, "group_size"),
        ("mxfp4", {"group_size": 32}, "group_size"),
        ("nf4", {"symmetric": False}, "symmetric"),
        ("int4", {"activations": "int4"}, "activations"),
        ("int4", {"skip": ["lm_haed"]}, "lm_haed"),
        ("int4", {"skip": None}, "skip"),
        ("int4", {}, r"2\.weight must be finite"),
    ],
)
def test_bad_input_changes_nothing(format, options, message):
    model = layers()
    model[2].weight.data[1, 1] = torch.nan
    with pytest.raises((TypeError, ValueError), match=f"quantize_model: .*{message}"):
        tw.quantize_model(model, format, **options)
    assert packed_weights(model) == {}


@pytest.mark.parametrize("failure", [torch.OutOfMemoryError("no room"), KeyboardInterrupt()], ids=repr)
def test_a_failure_half_way_says_how_far_it_came(monkeypatch, failure):
    model, pack, x = layers(), quantized_model.pack, torch.randn(3, 40)
    before = model(x)

    def failing(values, *args, **options):
        if len(values) == 6:
            raise failure
        return pack(values, *args, **options)

    with monkeypatch.context() as patches, pytest.raises(type(failure), match=r"at 2\.weight, with 1 of 2 weights"):
        patches.setattr(quantized_model, "pack", failing)
        tw.quantize_model(model, "int8")
    assert_close_to({"y": model(x)}, {"y": before}, 0.02)
    assert list(tw.quantize_model(model, "int8").packed) == ["2.weight"]


def test_conversions_and_copies_keep_the_bits(native):
    model, x = packed_layers(symmetric=False, group_size=16), torch.randn(3, 40)
    bits = copy.deepcopy(packed_weights(model)["2.weight"].state_dict())
    model.half().bfloat16().double().float().to(native.device)
    for each in model.parameters():
        each.data = each.data.to(torch.bfloat16)
    assert model[2].weight.dtype == model(x.to(native.device, torch.bfloat16)).dtype == torch.bfloat16
    expected = model.float()(x := x.to(native.device))

    loaded = packed_layers(native.device, symmetric=False, group_size=16)
    assert not torch.equal(loaded(x), expected)
    loaded.load_state_dict(saved_and_loaded(model.state_dict()))
    dense = layers(native.device)
    dense.load_state_dict(model.state_dict())
    torch.testing.assert_close(dense(x), expected)
    for each in (loaded, copy.deepcopy(model), saved_and_loaded(model, weights_only=False)):
        assert torch.equal(each(x), expected) and isinstance(each[2].weight, nn.Parameter)
        torch.testing.assert_close(packed_weights(each.cpu())["2.weight"].state_dict(), bits, rtol=0, atol=0)
        assert each[2].weight.codes.data_ptr() != model[2].weight.codes.data_ptr()


def test_what_would_read_its_empty_storage_does_not_crash():
    model, x = packed_layers(), torch.randn(3, 40)
    expected, weight = model(x), model[0].weight
    assert not weight.is_shared() and model.share_memory()[0].weight.is_shared() and weight.codes.is_shared()
    assert torch.equal(model(x), expected)
    with pytest.raises(BufferError, match="packed weight"):
        torch.from_dlpack(weight)
    with pytest.raises(RuntimeError, match="a packed weight has no values to write"):
        safetensors.torch.save(model.state_dict())


def saved_and_loaded(value, **options):
    torch.save(value, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), **options)


def test_version_1_still_loads():
    stored, model = torch.load(FIXTURE), layers()
    model.requires_grad_(False).load_state_dict(stored["state"], assign=True)
    torch.testing.assert_close(model(stored["x"]), stored["y"])
    assert [q.format for q in packed_weights(model).values()] == ["int4", "nvfp4"]
    restore, (state,) = model[0].weight.__reduce_ex__(2)
    with pytest.raises(ValueError, match="version must be 1"):
        restore(state | {"version": 2})


READS = [
    lambda w: w.mT,
    lambda w: w[-1],
    lambda w: w[1:3],
    lambda w: w[..., ::2],
    lambda w: w[torch.tensor([0, 0, -1])],
    lambda w: w.flatten(),
    lambda w: w.detach().clone(),
    lambda w: w.double(),
    lambda w: w.chunk(2)[0],
    lambda w: w * 2,
]


@given(st.sampled_from(["int4", "nvfp4", "fp8_e5m2"]), st.booleans(), st.lists(st.sampled_from(READS), max_size=3))
def test_any_reading_gives_the_values(format, transposed, reads):
    stack = nn.Module()
    stack.is_transposed, stack.weight = transposed, nn.Parameter(torch.randn(4, 6, 10))
    tw.quantize_model(stack, format)
    ours, values = stack.weight, tw.dequantize(packed_weights(stack)["weight"])
    values = values.mT if transposed else values
    for read in reads:
        if values.ndim > 1 and values.numel():
            ours, values = read(ours), read(values)
    assert ours.dtype == values.dtype and ours.tolist() == values.tolist()


@pytest.mark.parametrize(
    "write",
    [
        lambda layer: layer.weight.data.add_(1),
        lambda layer: layer.weight[0].zero_(),
        lambda layer: layer.weight.T[:, 1:3].view(-1)[2:].fill_(1),
        lambda layer: layer.weight.__setitem__((0, 0), 5.0),
        lambda layer: torch.mul(layer.weight, 2, out=layer.weight),
        lambda layer: torch._foreach_mul_([layer.weight], 2),
        lambda layer: setattr(layer.weight, "data", torch.zeros(24, 40)),
        lambda layer: layer.reset_parameters(),
        lambda layer: layer.load_state_dict(layers()[0].state_dict()),
        lambda layer: layer.load_state_dict(packed_layers(format="nf4")[0].state_dict()),
        lambda layer: layer.requires_grad_(),
    ],
)
def test_a_write_raises_and_changes_nothing(write):
    layer = packed_layers()[0]
    before = layer.weight + 0
    with pytest.raises(RuntimeError, match="a packed weight cannot"):
        write(layer)
    assert torch.equal(layer.weight, before)


def test_a_permuted_weight_with_a_scale_for_each_row_serves_an_embedding_and_its_head(native):
    model = tiny(device=native.device, tie_word_embeddings=True)
    dense, q = copy.deepcopy(model), tw.quantize(model.lm_head.weight, "int4", group_size=16, symmetric=False)
    q.permutation, q.scale = torch.randperm(64).int().to(native.device), 1 + torch.rand(211, device=native.device)
    set_packed(model, "lm_head.weight", q)
    dense.lm_head.weight.data = tw.dequantize(q)
    ids = batch(native.device)["input_ids"]
    assert_close_to({"logits": model(ids).logits}, {"logits": dense(ids).logits})
    with pytest.raises(ValueError, match=r"q_proj.weight: the packed weight must have shape \(64, 64\)"):
        set_packed(model, "model.layers.0.self_attn.q_proj.weight", q)


def test_int8_activations_reach_the_product():
    exact, x = layers(), torch.randn(3, 40)
    rounded = copy.deepcopy(exact)
    tw.quantize_model(exact, "int8")
    tw.quantize_model(rounded, "int8", activations="int8")
    weight, bias = packed_weights(exact)["0.weight"], exact[0].bias
    assert torch.equal(rounded[0](x), tw.linear(x, weight, bias, activations="int8"))
    assert rounded[0].weight.operand.int8_activations and not exact[0].weight.operand.int8_activations


@pytest.mark.parametrize(("family", "patched"), [("gpt2", False), ("llama", True)])
def test_it_compiles_whole(native, family, patched):
    torch.compiler.reset()
    dense, packed = packed_twins(family, native.device, "int4", skip=(), config={"num_hidden_layers": 1})
    dense.loss_type = packed.loss_type = "ForCausalLM"
    if patched:
        tw.patch(packed)
    inputs = batch(native.device) | {"use_cache": False}
    packed.compile(fullgraph=True, backend="aot_eager")
    seen = tw.explain(loss_and_gradients, packed, inputs)
    assert_close_to(seen.result, loss_and_gradients(dense, inputs), 1e-4)
    assert "quantized_linear" in {call.op for call in seen.calls}
    assert packed.bfloat16().dtype == torch.bfloat16
