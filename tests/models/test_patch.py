"""`tw.patch` on Llama, against the stock model."""

import copy
import gc
import inspect
import pickle
import weakref

import pytest
import torch
import zoo
from tiny_models import assert_close_to, batch, loss_and_gradients, ops_called, tiny, twins
from transformers import AutoModelForCausalLM
from transformers.models.llama import modeling_llama

import tilewright as tw

TRAINING_OPS = {"attention", "rms_norm", "add_rms_norm", "rope", "silu_and_mul", "linear_cross_entropy"}


@pytest.mark.parametrize("config", [{}, {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True}])
def test_loss_and_every_gradient(place, config):
    stock, patched = twins(device=place.device, **config)
    inputs = batch(place.device)
    seen = tw.explain(loss_and_gradients, patched, inputs)
    assert seen.backend == place.backend
    assert {call.op for call in seen.calls} >= TRAINING_OPS
    assert_close_to(seen.result, loss_and_gradients(stock, inputs))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("autocast", [False, True])
def test_16_bit_training_is_no_further_from_float64_than_stock(native, dtype, autocast):
    stock, patched = twins(device=native.device, dtype=torch.float32 if autocast else dtype)
    inputs = batch(native.device, (4, 32))
    exact = loss_and_gradients(copy.deepcopy(stock).double(), inputs)
    with torch.autocast(native.device, dtype, enabled=autocast):
        ours, theirs = loss_and_gradients(patched, inputs), loss_and_gradients(stock, inputs)
    for name, result in ours.items():
        assert result.dtype == theirs[name].dtype
        floor = 0.1 * torch.finfo(dtype).eps * exact[name].norm()
        assert (result - exact[name]).norm() <= 2 * (theirs[name] - exact[name]).norm() + floor, name


@pytest.mark.parametrize("frozen", ["embed_tokens", "_proj", "norm", "lm_head", "layers.0"])
def test_frozen_parameters(frozen):
    (stock, patched), inputs = twins(), batch()
    for name, parameter in [*stock.named_parameters(), *patched.named_parameters()]:
        parameter.requires_grad_(frozen not in name and "embed_tokens" not in name)
    assert_close_to(loss_and_gradients(patched, inputs), loss_and_gradients(stock, inputs))


def test_it_keeps_less_for_the_backward():
    def kept(model):
        storages = {}

        def note(tensor):
            storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            output = model(**batch(shape=(16, 64)))
        assert output.loss.requires_grad
        return sum(storages.values())

    stock, patched = twins()
    assert kept(patched) < 0.55 * kept(stock)


def test_when_logits_are_returned():
    (stock, patched), inputs = twins(), batch()
    expected = stock(**inputs)
    assert "skip_logits=False" in str(tw.patch(patched))
    assert patched(**inputs).logits is None
    assert patched(**inputs, return_dict=False)[1] is None
    assert patched.eval()(**inputs, skip_logits=True).logits is None
    kept = [patched.eval()(**inputs), patched.train()(**inputs, skip_logits=False)]
    tw.patch(patched, logits="keep")
    for output in (*kept, patched(**inputs)):
        torch.testing.assert_close((output.loss, output.logits), (expected.loss, expected.logits))
    assert "cross_entropy" in ops_called(patched, **inputs)
    with pytest.raises(ValueError, match="needs labels"):
        patched(inputs["input_ids"], skip_logits=True)


@pytest.mark.parametrize("logits", ["auto", "keep"])
def test_a_float64_model_has_stocks_float32_loss(logits):
    (stock, patched), inputs = twins(dtype=torch.float64, patch={"logits": logits}), batch()
    assert_close_to(loss_and_gradients(patched, inputs), loss_and_gradients(stock, inputs))


def test_num_items_in_batch_and_shift_labels():
    (stock, patched), inputs = twins(), batch()
    for extra in ({"num_items_in_batch": 7}, {"num_items_in_batch": torch.tensor(7), "shift_labels": inputs["labels"]}):
        assert_close_to(loss_and_gradients(patched, inputs | extra), loss_and_gradients(stock, inputs | extra))
    alone = patched(inputs["input_ids"], shift_labels=inputs["labels"])
    torch.testing.assert_close(alone.loss, stock(**inputs, shift_labels=inputs["labels"]).loss)


def test_hidden_states_and_attentions():
    (stock, patched), inputs = twins(attn_implementation="eager"), batch()
    ours, theirs = (model(**inputs, output_hidden_states=True, output_attentions=True) for model in (patched, stock))
    assert len(ours.hidden_states) == 3
    torch.testing.assert_close((ours.hidden_states, ours.attentions), (theirs.hidden_states, theirs.attentions))


@pytest.mark.parametrize("reentrant", [False, True])
def test_gradient_checkpointing(native, reentrant):
    (stock, patched), inputs = twins(device=native.device), batch(native.device)
    patched.gradient_checkpointing_enable({"use_reentrant": reentrant})
    runs = []
    patched.model.layers[0].self_attn.o_proj.register_forward_hook(lambda *_: runs.append(1))
    assert_close_to(loss_and_gradients(patched, inputs), loss_and_gradients(stock, inputs))
    assert len(runs) == 2


LAYER_PARTS = ["", ".input_layernorm", ".post_attention_layernorm", ".self_attn", ".self_attn.k_proj", ".mlp"]
LAYER_PARTS += [".mlp.up_proj", ".mlp.act_fn", ".mlp.down_proj"]


@pytest.mark.parametrize("name", [*(f"model.layers.1{part}" for part in LAYER_PARTS), "lm_head"])
@pytest.mark.parametrize("how", ["hook", "pre-hook", "wrapper"])
def test_no_fusion_bypasses_a_hook_or_wrapper(name, how):
    def doubled(output):
        return (2 * output[0], *output[1:]) if isinstance(output, tuple) else 2 * output

    def before(module, args, kwargs):
        return (doubled(args), kwargs) if args else (args, kwargs | {"hidden_states": 2 * kwargs["hidden_states"]})

    (stock, patched), inputs = twins(), batch()
    for module in (stock.get_submodule(name), patched.get_submodule(name)):
        if how == "hook":
            module.register_forward_hook(lambda module, args, output: doubled(output))
        elif how == "pre-hook":
            module.register_forward_pre_hook(before, with_kwargs=True)
        else:
            module.forward = lambda *args, inner=module.forward, **kwargs: doubled(inner(*args, **kwargs))
    assert_close_to(loss_and_gradients(patched, inputs), loss_and_gradients(stock, inputs), 1e-4)


def test_copies_are_patched_and_independent():
    (stock, patched), inputs = twins(), batch()
    copies = copy.deepcopy(patched), pickle.loads(pickle.dumps(patched))
    for parameter in patched.parameters():
        parameter.detach().zero_()
    for model in copies:
        assert ops_called(model, **inputs) >= TRAINING_OPS
        assert_close_to(loss_and_gradients(model, inputs), loss_and_gradients(stock, inputs))


def test_save_pretrained_gives_a_stock_checkpoint(tmp_path):
    (stock, patched), inputs = twins(tie_word_embeddings=True), batch()
    patched.save_pretrained(tmp_path)
    loaded = AutoModelForCausalLM.from_pretrained(tmp_path)
    assert loaded.config.architectures == ["LlamaForCausalLM"]
    assert not ops_called(loaded, **inputs)
    assert torch.equal(loaded(**inputs).logits, stock(**inputs).logits)


def test_patch_twice_then_unpatch():
    stock, inputs = tiny(), batch()
    model = copy.deepcopy(stock)
    parameters, signature = dict(model.named_parameters()), inspect.signature(model.forward)
    assert tw.patch(model) == tw.patch(model)
    assert inspect.signature(model.forward) == signature
    assert all(parameters[name] is parameter for name, parameter in model.named_parameters())
    assert not ops_called(stock, **inputs)

    mlp, calls = model.model.layers[0].mlp, []
    mlp.forward = lambda x, inner=mlp.forward: calls.append(1) or inner(x)
    tw.unpatch(model)
    assert [type(module) for module in model.modules()] == [type(module) for module in stock.modules()]
    assert not ops_called(model, **inputs)
    assert calls == [1]
    assert torch.equal(model(**inputs).logits, stock(**inputs).logits)


@pytest.mark.parametrize("op", sorted(TRAINING_OPS))
def test_skip(op):
    (stock, patched), inputs = twins(patch={"skip": [op]}), batch()
    assert op not in ops_called(patched, **inputs)
    assert_close_to(loss_and_gradients(patched, inputs), loss_and_gradients(stock, inputs))


@pytest.mark.parametrize("options", [{"logits": "never"}, {"skip": ["rope", "rmsnorm"]}, {"skip": 3}])
def test_bad_options_change_nothing(options):
    model = tiny()
    with pytest.raises((ValueError, TypeError), match="patch: "):
        tw.patch(model, **options)
    assert not ops_called(model, **batch())


def test_what_differs_is_left_alone_and_reported(monkeypatch):
    class ScaledMLP(modeling_llama.LlamaMLP):
        def forward(self, x):
            return 3 * super().forward(x)

    monkeypatch.setattr(modeling_llama, "apply_rotary_pos_emb", lambda q, k, cos, sin: (q, k))
    stock, inputs = tiny(), batch()
    stock.model.layers[0].mlp.__class__ = ScaledMLP
    stock.model.layers[1].mlp.act_fn = torch.nn.ReLU()
    stock.loss_function = lambda logits, **_: logits.square().mean()
    patched = copy.deepcopy(stock)
    left = (report := tw.patch(patched)).left
    assert "not one that we know" in left["model.layers.0.mlp"]
    assert "ReLU" in left["model.layers.1.mlp"]
    assert "attention; apply_rotary_pos_emb stays" in report.replaced["model.layers.0.self_attn"]
    assert "loss function" in left[""]
    assert_close_to(loss_and_gradients(patched, inputs), loss_and_gradients(stock, inputs))


def test_an_unknown_model():
    assert "Nothing was replaced" in str(tw.patch(torch.nn.Sequential(torch.nn.Conv1d(2, 2, 1))))
    with pytest.raises(TypeError, match=r"torch\.nn\.Module"):
        tw.patch("llama")


def test_compiles_with_no_graph_break(native):
    (stock, patched), inputs = twins(device=native.device, num_hidden_layers=1), batch(native.device)
    torch.compiler.reset()
    patched.compile(fullgraph=True, backend="aot_eager")
    seen = tw.explain(loss_and_gradients, patched, inputs)
    assert {call.op for call in seen.calls} >= TRAINING_OPS
    assert_close_to(seen.result, loss_and_gradients(stock, inputs))


def test_a_hub_kernel_is_left_with_advice():
    norm = (model := tiny()).model.norm
    norm.forward, norm._kernel_repo = lambda x: x, "kernels-community/liger"
    assert "use_kernels=False" in tw.patch(model).left["model.norm"]


@pytest.mark.parametrize("kind", ["llama", "gpt_oss", "gemma3", "t5"])
def test_del_frees_a_trained_model_without_the_collector(kind):
    model = zoo.tiny(kind, "cpu", torch.float32)
    gc.disable()
    try:
        assert tw.patch(model).replaced
        zoo.loss_of(model(**zoo.batch(model, "right"))).backward()
        weights = [weakref.ref(each) for each in model.parameters()]
        del model
        assert not any(each() is not None for each in weights)
    finally:
        gc.enable()
