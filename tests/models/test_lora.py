"""PEFT's adapters on a patched model."""

import copy
import pickle
from unittest import mock

import pytest
import torch
from peft import IA3Config, LoraConfig, get_peft_model
from tiny_models import assert_close_to, batch, loss_and_gradients, ops_called, tiny, twins_of, with_lora

import tilewright as tw
from tilewright._fused import projection
from tilewright._models import late_adapters

ALL = {"target_modules": "all-linear"}
CONFIGS = {
    "all": ALL,
    "attention": {"target_modules": ["q_proj", "v_proj", "o_proj"]},
    "mlp": {"target_modules": ["gate_proj", "down_proj"]},
    "own ranks and scales": ALL | {"rank_pattern": {"k_proj": 21, "up_proj": 70}, "alpha_pattern": {"v_proj": 3}},
    "rsLoRA": ALL | {"use_rslora": True, "lora_alpha": 6},
    "head": {"target_modules": ["up_proj", "lm_head"]},
    "saved copies": {"target_modules": ["o_proj"], "modules_to_save": ["lm_head", "input_layernorm"]},
}


def adapted_twins(*args, lora=ALL, patch=None, **kwargs):
    return twins_of(with_lora(tiny(*args, **kwargs), **lora), **patch or {})


def assert_trains_alike(stock, patched, inputs, tolerance=5e-5):
    assert_close_to(loss_and_gradients(patched, inputs), loss_and_gradients(stock, inputs), tolerance)


def adapters_run(model, inputs):
    return sum(call.op == "lora_linear" and not call.part for call in tw.explain(model, **inputs).calls)


def count_adapted(model):
    return sum(hasattr(module, "lora_A") for module in model.get_base_model().model.modules())


@pytest.mark.parametrize("config", CONFIGS)
@pytest.mark.parametrize("order", ["patch, then wrap", "wrap, then patch"])
def test_adapters_train_as_on_the_stock_model(native, config, order):
    base, inputs = tiny(device=native.device), batch(native.device)
    stock = with_lora(copy.deepcopy(base), **CONFIGS[config])
    if order == "patch, then wrap":
        tw.patch(base)
    patched = with_lora(base, **CONFIGS[config])
    if order == "wrap, then patch":
        tw.patch(patched)
    assert ops_called(patched, **inputs) >= {"rms_norm", "add_rms_norm", "rope", "silu_and_mul", "lora_linear"}
    assert config == "saved copies" or adapters_run(patched, inputs) >= count_adapted(patched)
    assert_trains_alike(stock, patched, inputs)


@pytest.mark.parametrize("family", ["qwen2", "phi3", "olmo2", "gpt2", "mixtral"])
def test_other_families_and_their_biases(native, family):
    targets = {"target_modules": ["q_proj", "o_proj"]} if family == "mixtral" else ALL
    options = {"fan_in_fan_out": family == "gpt2", "bias": "all"}
    stock, patched = adapted_twins(family, native.device, lora=targets | options)
    inputs = batch(native.device)
    assert "lora_linear" in ops_called(patched, **inputs)
    assert_trains_alike(stock, patched, inputs)


@pytest.mark.parametrize("autocast", [False, True])
def test_float32_adapters_on_a_16_bit_base_are_as_accurate_as_pefts(native, autocast):
    (stock, patched), inputs = adapted_twins("llama", native.device, torch.bfloat16), batch(native.device)
    exact = loss_and_gradients(copy.deepcopy(stock).double(), inputs)
    with torch.autocast(native.device, torch.bfloat16, autocast):
        results = [loss_and_gradients(model, inputs) for model in (stock, patched)]
    theirs, ours = (sum((found[name] - exact[name]).norm() / exact[name].norm() for name in exact) for found in results)
    assert {grad.dtype for grad in results[1].values()} == {torch.float32}
    assert ours <= 1.5 * theirs < 0.5 * len(exact)


def test_several_adapters_switching_disabling_and_merging(native):
    models, inputs = adapted_twins(device=native.device), batch(native.device)
    stock, patched = models
    for model in models:
        torch.manual_seed(2)
        model.add_adapter("other", LoraConfig(r=18, init_lora_weights=False, target_modules=["q_proj", "down_proj"]))
    for active in (["default", "other"], ["other"], ["default"]):
        for model in models:
            model.base_model.set_adapter(active)
        assert_trains_alike(stock, patched, inputs)
        assert adapters_run(patched, inputs) == (4 if active == ["other"] else 14)
    with stock.disable_adapter(), patched.disable_adapter():
        torch.testing.assert_close(patched(**inputs).loss, stock(**inputs).loss)
        assert not adapters_run(patched, inputs)
    expected = stock(**inputs).loss
    patched.merge_adapter(["default"])
    torch.testing.assert_close(patched(**inputs).loss, expected)
    patched.unmerge_adapter()
    merged = patched.merge_and_unload(adapter_names=["default"])
    assert "linear_cross_entropy" in ops_called(merged, **inputs)
    torch.testing.assert_close(merged(**inputs).loss, expected)


@pytest.mark.parametrize("family", ["llama", "qwen2"])
def test_a_new_adapter_gives_the_bits_of_a_disabled_one(native, family):
    """DPO then starts at ln 2."""
    model = get_peft_model(tiny(family, native.device, torch.bfloat16), LoraConfig(**ALL))
    tw.patch(model)
    ids = batch(native.device)["input_ids"]
    policy = model(ids, use_cache=False).logits
    with torch.no_grad(), model.disable_adapter():
        assert torch.equal(model(ids, use_cache=False).logits, policy)


def test_an_update_below_the_base_results_last_bit_is_kept_on_average(native):
    """PEFT loses most of it, which is why an early DPO loss differs from the stock model's."""
    stock = get_peft_model(tiny("llama", native.device, torch.bfloat16), LoraConfig(**ALL))
    for name, parameter in stock.named_parameters():
        if "lora_B" in name:
            parameter.data.normal_(0, 3e-4)
    tw.patch(patched := copy.deepcopy(stock))
    ids = batch(native.device, (32, 64))["input_ids"]
    assert "lora_linear" in ops_called(patched, input_ids=ids, use_cache=False)

    @torch.no_grad()
    def change(model):
        adapted = model(ids, use_cache=False).logits.double()
        with model.disable_adapter():
            return (adapted - model(ids, use_cache=False).logits).flatten()

    exact = change(copy.deepcopy(stock).double())
    theirs, ours = (change(model) @ exact / (exact @ exact) for model in (stock, patched))
    assert theirs < 0.7
    assert 0.8 < ours < 1.2


@pytest.mark.parametrize("checkpoint", [None, {"use_reentrant": False}, {"use_reentrant": True}], ids=str)
def test_the_backward_drops_what_the_forward_dropped(native, checkpoint):
    (stock, model), inputs = adapted_twins(device=native.device, lora=ALL | {"lora_dropout": 0.3}), batch(native.device)
    if checkpoint:
        model.gradient_checkpointing_enable(checkpoint)
        model.enable_input_require_grads()

    def step(seed=5):
        torch.manual_seed(seed)
        return loss_and_gradients(model, inputs)

    found, parameters = step(), {name: p for name, p in model.named_parameters() if p.requires_grad}
    assert step(6)["loss"] != found["loss"]
    length = sum(found[name].square().sum() for name in parameters).sqrt()
    losses = []
    for move in (0.001, -0.002, 0.001):  # along the gradient, whose length is then the slope
        for name, parameter in parameters.items():
            parameter.data += move * found[name] / length
        losses.append(step()["loss"])
    torch.testing.assert_close((losses[0] - losses[1]) / 0.002, length, rtol=5e-3, atol=0)
    torch.testing.assert_close(model.eval()(**inputs).loss, stock.eval()(**inputs).loss)


@pytest.mark.parametrize("lora", [False, True])
def test_a_recomputation_leaves_out_a_layers_last_product(monkeypatch, lora):
    stock = with_lora(tiny(), **ALL) if lora else tiny()
    tw.patch(patched := copy.deepcopy(stock))
    patched.gradient_checkpointing_enable({"use_reentrant": False})
    shapes, forward, inputs = [], projection.Dense.forward, batch()
    monkeypatch.setattr(
        projection.Dense, "forward", lambda *args: (shapes.append(args[0].weight.shape), forward(*args))
    )
    assert_trains_alike(stock, patched, inputs)
    assert (shapes.count((112, 64)), shapes.count((64, 112))) == (8, 2)


@pytest.mark.parametrize(
    ("config", "why"),
    [
        (LoraConfig(use_dora=True, init_lora_weights=False, **ALL), "DoraLinearVariant"),
        (LoraConfig(lora_bias=True, init_lora_weights=False, target_modules=["q_proj"]), "a bias of its own"),
        (IA3Config(init_ia3_weights=False), "this kind of adapter"),
    ],
    ids=["DoRA", "bias", "IA3"],
)
def test_other_variants_run_as_pefts_and_the_report_says_so(config, why):
    stock, inputs = get_peft_model(tiny("qwen2"), config), batch()
    report = str(tw.patch(patched := copy.deepcopy(stock)))
    assert "PEFT's own code" in report
    assert why in report
    assert "lora_linear" not in ops_called(patched, **inputs)
    assert_trains_alike(stock, patched, inputs)


@pytest.mark.parametrize("part", ["", ".base_layer", ".lora_A.default", ".lora_B.default", ".lora_dropout.default"])
def test_a_hook_on_any_part_of_an_adapter_runs(native, part):
    models, inputs = adapted_twins(device=native.device), batch(native.device)
    plain = loss_and_gradients(models[1], inputs)
    for model in models:
        for name in ("self_attn.k_proj", "self_attn.o_proj", "mlp.down_proj"):
            hooked = model.get_base_model().get_submodule(f"model.layers.0.{name}{part}")
            hooked.register_forward_hook(lambda module, args, output: output / 2)
    assert not torch.allclose(models[0](**inputs).loss, plain["loss"])
    assert_trains_alike(*models, inputs)


def test_a_batch_with_an_adapter_for_each_row():
    models, ids = adapted_twins(), batch()["input_ids"]
    stock, patched = (model.eval()(ids, adapter_names=["default", "__base__"]).logits for model in models)
    torch.testing.assert_close(patched, stock, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("name", ["lora", "lora_linear"])
def test_skip_leaves_the_adapters_to_peft(native, name):
    (stock, patched), inputs = adapted_twins(device=native.device, patch={"skip": name}), batch(native.device)
    assert "lora_linear" not in ops_called(patched, **inputs)
    assert_trains_alike(stock, patched, inputs)


def test_a_second_derivative_raises():
    layer = adapted_twins()[1].get_base_model().model.layers[0].mlp.up_proj
    (grad,) = torch.autograd.grad(layer(torch.randn(1, 3, 64)).sum(), layer.lora_A["default"].weight, create_graph=True)
    with pytest.raises(RuntimeError, match="no second derivative"):
        grad.square().sum().backward()


def test_a_narrowed_adapter_gets_pefts_error():
    patched = adapted_twins()[1]
    second = patched.get_base_model().model.layers[0].mlp.up_proj.lora_B["default"]
    second.weight.data = second.weight.data[:, :3]
    with pytest.raises((RuntimeError, ValueError), match="shape"):
        patched(**batch())


def test_adapters_that_come_after_the_patch_are_patched_in_any_model():
    """On a GPU, neither a linear layer nor its parent need be patched. `skip` leaves them so here."""

    def ran(model):
        model = get_peft_model(model, LoraConfig(r=2, target_modules=["0"]))
        model.add_adapter("other", LoraConfig(r=2, target_modules=["2"]))
        model.base_model.set_adapter(["default", "other"])
        return [call.op for call in tw.explain(model, torch.randn(3, 8)).calls if not call.part].count("lora_linear")

    stock = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Tanh(), torch.nn.Linear(8, 8))
    patched, skipped, unpatched = (copy.deepcopy(stock) for _ in range(3))
    for model, skip in ((patched, ["linear"]), (skipped, ["lora"]), (unpatched, [])):
        tw.patch(model, skip=skip)
    tw.unpatch(unpatched)
    assert vars(unpatched[0]).keys() == vars(stock[0]).keys()
    assert [ran(each) for each in (copy.deepcopy(patched), patched, skipped, unpatched, stock)] == [2, 2, 0, 0, 0]


@pytest.mark.filterwarnings("ignore:`torch.jit")
def test_the_watch_for_adapters_starts_with_a_loaded_model_and_passes_other_children():
    tw.patch(layer := torch.nn.Linear(8, 8))
    with mock.patch.object(late_adapters, "watch") as watch:
        pickle.loads(pickle.dumps(layer))
    watch.assert_called()
    for child in (None, torch.jit.script(torch.nn.Tanh()), torch.nn.Module()):
        layer.add_module("child", child)
        assert layer.child is child
