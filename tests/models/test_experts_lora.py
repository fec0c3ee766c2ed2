"""PEFT's adapters on the experts' weights of a patched model."""

import copy
import functools

import pytest
import torch
from peft import LoraConfig
from peft.tuners.lora.layer import ParamWrapper
from tiny_models import assert_close_to, batch, loss_and_gradients, ops_called, tiny, with_lora
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import tilewright as tw
from tilewright._models import experts_lora

BOTH = ["experts.gate_up_proj", "experts.down_proj"]


def adapted_twins(family="mixtral", device="cpu", dtype=torch.float32, *, patch_first=False, skip=(), **options):
    """A stock model with adapters, and a patched one."""
    base, options = tiny(family, device, dtype), {"target_modules": [], "target_parameters": BOTH} | options
    stock = with_lora(copy.deepcopy(base), **options)
    if patch_first:
        tw.patch(base, skip=skip)
    patched = with_lora(base, **options)
    if not patch_first:
        tw.patch(patched, skip=skip)
    return stock, patched


def wrappers_of(model):
    return [module for module in model.modules() if isinstance(module, ParamWrapper)]


def assert_trains_alike(stock, patched, op="lora_moe_swiglu", device="cpu"):
    """`op` is the only one that ran the experts. Returns what `explain` saw."""
    seen = tw.explain(loss_and_gradients, patched, inputs := batch(device))
    ran = {(call.op, call.backend) for call in seen.calls if "moe" in call.op}
    assert ran == {(op, "cpu" if device == "cpu" else "triton")}
    assert any("lora_B" in name for name in seen.result)
    assert_close_to(seen.result, loss_and_gradients(stock, inputs), 5e-5)
    return seen


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("mixtral", {}),
        ("mixtral", {"patch_first": True, "use_rslora": True, "lora_alpha": 3}),
        ("qwen3_moe", {"rank_pattern": {"down_proj": 19}, "alpha_pattern": {"gate_up_proj": 5}}),
        ("qwen3_moe", {"target_parameters": BOTH[:1], "target_modules": ["q_proj"], "patch_first": True}),
        ("mixtral", {"target_parameters": BOTH[1:]}),
    ],
)
def test_adapters_on_the_experts_weights(native, family, options):
    assert_trains_alike(*adapted_twins(family, native.device, **options), device=native.device)


@pytest.mark.parametrize("autocast", [False, True])
def test_float32_adapters_beside_bfloat16_experts(native, autocast):
    def results(model, dtype):
        experts_block, inputs = model.base_model.model.model.layers[0].mlp, x.to(dtype).requires_grad_()
        experts_block.gate.forward = lambda x: (None, weights, ids)  # rounding must not change the choice
        with torch.autocast(native.device, torch.bfloat16, enabled=autocast):
            y = experts_block(inputs)
        leaves = [inputs, *(each for each in experts_block.parameters() if each.requires_grad)]
        return [y, *torch.autograd.grad(y.square().sum(), leaves)]

    stock, patched = adapted_twins(device=native.device, dtype=torch.bfloat16)
    x = torch.randn(1, 40, 64, device=native.device).bfloat16()
    weights, ids = torch.rand(40, 4, device=native.device).topk(2)
    stock.base_model.model.set_experts_implementation("eager")
    seen, exact = tw.explain(results, patched, torch.bfloat16), results(stock.double(), torch.float64)
    assert [call.op for call in seen.calls] == ["lora_moe_swiglu"]
    assert [each.dtype for each in seen.result] == [torch.bfloat16] * 2 + [torch.float32] * 4
    assert_close_to(dict(enumerate(each.double() for each in seen.result)), dict(enumerate(exact)), 0.02)


def test_nothing_as_large_as_a_frozen_weight_is_made():
    class NewTensors(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            results = func(*args, **(kwargs or {}))
            shapes.update(each.shape for each in tree_leaves(results) if torch.is_tensor(each) and not func.is_view)
            return results

    for model, makes_them in zip(adapted_twins(), (True, False), strict=True):
        shapes = set()
        with NewTensors():
            loss_and_gradients(model, batch())
        assert any(sorted(shape) in ([4, 64, 224], [4, 64, 112]) for shape in shapes) == makes_them


def test_several_disabled_and_merged_adapters():
    stock, patched = models = adapted_twins()
    for model in models:
        torch.manual_seed(2)
        options = {"target_modules": [], "target_parameters": BOTH, "init_lora_weights": False}
        try:
            model.add_adapter("other", LoraConfig(r=3, lora_alpha=2, **options))
        except ValueError:
            pytest.skip("this PEFT allows one adapter on parameters")
        model.base_model.set_adapter(["default", "other"])
    assert_trains_alike(stock, patched)
    for model in models:
        model.base_model.set_adapter(["other"])
        wrappers_of(model)[0].merge()
    assert_trains_alike(stock, patched)

    def assert_plain_and_alike():
        seen = tw.explain(patched, **(inputs := batch()))
        assert {call.op for call in seen.calls if "moe" in call.op} == {"moe_swiglu"}
        torch.testing.assert_close(seen.result.loss, stock(**inputs).loss)

    with stock.disable_adapter(), patched.disable_adapter():
        assert_plain_and_alike()
    assert not wrappers_of(patched)[0].merged
    stock, patched = (model.merge_and_unload() for model in models)
    assert_plain_and_alike()


@pytest.mark.parametrize("reentrant", [False, True])
def test_gradient_checkpointing(reentrant):
    for model in (models := adapted_twins()):
        model.config.output_router_logits = False
        model.enable_input_require_grads()
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert_trains_alike(*models)


@pytest.mark.parametrize("depth", [0, 1, 2])
def test_a_hook_runs_as_under_peft(depth):
    for model in (models := adapted_twins()):
        loss_and_gradients(model, batch())
        for outermost in wrappers_of(model)[::2]:
            hooked = functools.reduce(getattr, ["base_layer"] * depth, outermost)
            hooked.register_forward_hook(lambda module, args, output: output / 2)
    assert "their adapters are hooked or wrapped" in str(assert_trains_alike(*models, "moe_swiglu"))


@pytest.mark.parametrize("method", ["forward", "get_delta_weight", "_activate_lora"])
def test_a_wrapped_method_is_called(method, monkeypatch):
    models, inner = adapted_twins(), getattr(ParamWrapper, method)
    assert "lora_moe_swiglu" in ops_called(models[1], **batch())
    monkeypatch.setattr(ParamWrapper, method, functools.wraps(inner)(lambda *args, **kwargs: inner(*args, **kwargs)))
    assert "ParamWrapper is not one that we know" in str(assert_trains_alike(*models, "moe_swiglu"))


def test_skipping_lora():
    assert_trains_alike(*adapted_twins(skip=["lora"]), "moe_swiglu")


def test_the_layout_from_before_peft_0_19(monkeypatch):
    def transposed(wrapper, *args, **kwargs):
        wrapper._did_swap_in_out_features = True  # so that it does not
        update_layer(wrapper, *args, **kwargs)
        wrapper._did_swap_in_out_features = False

    update_layer = ParamWrapper.update_layer
    monkeypatch.setattr(ParamWrapper, "update_layer", transposed)
    stock, patched = adapted_twins()
    assert {wrapper.lora_A["default"].in_features for wrapper in wrappers_of(patched)} == {224, 64}
    assert_trains_alike(stock, patched)


def test_factors_that_peft_reads_otherwise_stay_its_own(monkeypatch):
    def misread(wrapper, name):
        return (update := read(wrapper, name))._replace(b=update.b.flip(0))

    read = experts_lora._update
    monkeypatch.setattr(experts_lora, "_update", misread)
    monkeypatch.setattr(experts_lora, "_agrees_on_a_sample", experts_lora._agrees_on_a_sample.__wrapped__)
    assert "lays out its factors in a way" in str(assert_trains_alike(*adapted_twins(), "moe_swiglu"))


def test_generation_follows_an_update():
    stock, patched = (model.eval() for model in adapted_twins())
    options = {"input_ids": batch()["input_ids"], "max_new_tokens": 4, "do_sample": False}
    for model in (stock, patched):
        model.config.output_router_logits = False
        before = model.generate(**options)
        for wrapper in wrappers_of(model):
            wrapper.lora_B["default"].weight.detach().mul_(-9)
    seen = tw.explain(patched.generate, **options)
    assert "lora_moe_swiglu" in {call.op for call in seen.calls}
    assert torch.equal(seen.result, stock.generate(**options))
    assert not torch.equal(seen.result, before)


def test_a_block_compiles_whole():
    stock, patched = (model.base_model.model.model.layers[0].mlp for model in adapted_twins())
    x, compiled = torch.randn(2, 5, 64), torch.compile(patched, fullgraph=True, backend="aot_eager")
    assert "lora_moe_swiglu" in ops_called(compiled, x)
    for block in (compiled, stock):
        block(x).square().sum().backward()
    ours, theirs = ({n: p.grad for n, p in block.named_parameters() if p.requires_grad} for block in (patched, stock))
    assert_close_to(ours, theirs)
