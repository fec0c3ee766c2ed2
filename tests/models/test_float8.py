"""`tw.patch(model, precision="float8")`."""

import copy
import functools
import io
import warnings
from unittest import mock

import pytest
import torch
import transformers
from tiny_models import batch, loss_and_gradients, ops_called, packed_twins, tiny, twins, with_lora
from torch import nn
from torch.utils.flop_counter import FlopCounterMode
from zoo import float8_at_any_size
from zoo_models import tiny_or_skip

import tilewright as tw
from tilewright._kernels.float8 import weights
from tilewright._models import float8
from tilewright._models.swapping import settings_of
from tilewright._ops.float8_linear.reference import float8_linear
from tilewright.hf import TrainerMixin

FLOAT8 = {"precision": "float8"}


@pytest.fixture
def any_size():
    with float8_at_any_size():
        yield


def rounded_in_pytorch(stock):
    """A copy whose layers' projections are the reference's."""
    model = copy.deepcopy(stock)
    for path, module in model.named_modules():
        if type(module) is nn.Linear and "layers" in path and "lora" not in path:
            module.forward = functools.partial(float8_linear, weight=module.weight, bias=module.bias)
    return model


def errors(model, exact, inputs):
    found = loss_and_gradients(model, inputs)
    assert found.keys() == exact.keys()
    return torch.stack([(found[name] - exact[name]).norm() / exact[name].norm() for name in exact if name != "loss"])


def assert_as_accurate_as_the_recipe(stock, patched, inputs):
    """Roundings that tip either way soon part two runs, so their errors against float64 are compared."""
    exact = loss_and_gradients(copy.deepcopy(stock).double(), inputs)
    ours, recipe = errors(patched, exact, inputs), errors(rounded_in_pytorch(stock), exact, inputs)
    assert 0.6 * recipe.mean() < ours.mean() < 1.4 * recipe.mean() < 0.4
    assert ours.max() < 2 * recipe.max()


def products_in_float8(model, inputs):
    return sum(call.op == "float8_linear" and not call.part for call in tw.explain(model, **inputs).calls)


def assert_same_bits(results, expected):
    assert results.keys() == expected.keys()
    assert all(torch.equal(results[name], expected[name]) for name in expected)


@pytest.mark.parametrize("family", ["llama", "qwen2", "gemma3_text", "phi3", "olmo2"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_every_projection_is_rounded_and_no_worse(native, any_size, family, dtype):
    stock, patched = twins(family, native.device, dtype, patch=FLOAT8, initializer_range=0.03)
    inputs = batch(native.device)
    assert products_in_float8(patched, inputs) == sum(type(each) is nn.Linear for each in stock.model.modules())
    assert_as_accurate_as_the_recipe(stock, patched, inputs)
    assert [p.dtype for p in patched.parameters()] == [p.dtype for p in stock.parameters()]


def test_the_products_of_a_block_that_declines_are_listed_once(native, any_size):
    """As every block does beside a float16 residual."""
    _, model = twins("llama", native.device, torch.float16, patch=FLOAT8)
    assert products_in_float8(model, batch(native.device)) == 14


def test_under_autocast_and_with_hooks(native, any_size):
    (stock, patched), inputs = twins("llama", native.device, patch=FLOAT8, initializer_range=0.03), batch(native.device)
    seen = []
    patched.model.layers[0].mlp.up_proj.register_forward_hook(lambda module, x, y: seen.append(y.dtype))
    with torch.autocast(native.device, torch.bfloat16):
        assert products_in_float8(patched, inputs) == 14
        assert_as_accurate_as_the_recipe(stock, patched, inputs)
    assert seen == [torch.bfloat16] * 2


@pytest.mark.parametrize("order", ["patch, then wrap", "wrap, then patch"])
@pytest.mark.parametrize("base", ["dense", "nf4"])
def test_a_frozen_base_under_lora(native, any_size, order, base):
    config = {"initializer_range": 0.03}
    if base == "dense":
        model = copy.deepcopy(stock := tiny("llama", native.device, **config))
    else:
        stock, model = packed_twins("llama", native.device, base, config=config)
    options = FLOAT8 | {"skip": "graphs"}
    if order == "patch, then wrap":
        tw.patch(model, **options)
    stock, model = (with_lora(each, target_modules="all-linear", lora_alpha=1) for each in (stock, model))
    if order == "wrap, then patch":
        tw.patch(model, **options)
    inputs = batch(native.device)
    assert products_in_float8(model, inputs) == 14
    assert "lora_linear" in ops_called(model, **inputs)
    assert_as_accurate_as_the_recipe(stock, model, inputs)


@pytest.mark.parametrize(("family", "op"), [("mixtral", "moe_swiglu"), ("gpt_oss", "moe_swiglu"), ("gpt2", "linear")])
def test_experts_and_transposed_weights(native, any_size, family, op):
    every_expert = {} if family == "gpt2" else {"num_experts_per_tok": 4}  # so that no choice can tip
    stock, patched = twins(family, native.device, patch=FLOAT8, initializer_range=0.03, **every_expert)
    inputs = batch(native.device)
    assert f"float8_{op}" in ops_called(patched, **inputs)
    found = errors(patched, loss_and_gradients(stock, inputs), inputs)
    assert 0.01 < found.median() < 0.12


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("family", ["llama", "mixtral"])
def test_checkpointing_gives_the_same_bits(native, any_size, family, reentrant):
    config = {"output_router_logits": False} if family == "mixtral" else {}
    _, model = twins(family, native.device, torch.bfloat16, patch=FLOAT8, **config)
    inputs = batch(native.device) | {"use_cache": False}
    expected = loss_and_gradients(model, inputs)
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert_same_bits(loss_and_gradients(model, inputs), expected)


def test_no_earlier_step_changes_a_later_one(native, any_size):
    """Whether by its scales, or by the weights' copies, however those were written."""
    (_, model), inputs = twins("llama", native.device, patch=FLOAT8), batch(native.device)
    optimizer = torch.optim.AdamW(model.parameters(), 0.1, fused=True)
    down = model.model.layers[0].mlp.down_proj
    changes = optimizer.step, lambda: down.weight.data[3, 5:6].add_(1), lambda: down.weight.data.mul_(1e4)
    for change in changes:
        (model(**inputs).loss * 1e8).backward()
        change()
        assert_same_bits(loss_and_gradients(model, inputs), loss_and_gradients(copy.deepcopy(model), inputs))


@pytest.mark.parametrize("second_backward", [False, True])
@pytest.mark.parametrize("family", ["llama", "mixtral"])
def test_a_pass_on_other_weights_before_the_backward(native, any_size, family, second_backward):
    """As with a teacher that is a moving average of the model."""
    (_, model), inputs = twins(family, native.device, patch=FLOAT8), batch(native.device)
    expected, parameters = loss_and_gradients(model, inputs), dict(model.named_parameters())
    loss = model(**inputs).loss
    if second_backward:
        torch.autograd.grad(loss, list(parameters.values()), retain_graph=True)
    for parameter in parameters.values():
        parameter.data.neg_()
    with torch.no_grad():
        model(**inputs)
    for parameter in parameters.values():
        parameter.data.neg_()
    gradients = torch.autograd.grad(loss, list(parameters.values()))
    assert_same_bits({"loss": loss} | dict(zip(parameters, gradients, strict=True)), expected)


@pytest.mark.parametrize("reentrant", [None, False, True])
def test_a_plain_backward_does_not_check_the_weights(any_size, reentrant):
    _, model = twins(patch=FLOAT8)
    if reentrant is not None:
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    with (
        mock.patch.object(weights, "_cast", wraps=weights._cast) as cast,
        mock.patch.object(weights, "for_forward", wraps=weights.for_forward) as for_forward,
    ):
        for _ in range(2):
            loss_and_gradients(model, batch() | {"use_cache": False})
    assert cast.call_count == for_forward.call_count >= 28


def test_a_layer_has_its_own_precision_inside_a_fusion(any_size):
    _, model = twins()
    for layer in (model.model.layers[0].mlp.down_proj, model.model.layers[1].self_attn.q_proj):
        tw.patch(layer, **FLOAT8)
    assert products_in_float8(model, batch()) == 2


def test_the_report_on_bitsandbytes_layers(any_size):
    layer = pytest.importorskip("bitsandbytes").nn.Linear4bit(64, 64, quant_type="nf4").to("cpu")
    report = str(tw.patch(layer, **FLOAT8))
    assert "Calls of 8 tokens or more" in report and "nothing is gained" in report
    assert "float8_linear" in ops_called(layer, torch.randn(8, 64))


def test_the_report_on_experts_that_run_stock_code(any_size):
    model = tiny("mixtral", num_hidden_layers=1)
    assert "Experts run in float8" in str(tw.patch(model, **FLOAT8))
    model.model.layers[0].mlp.experts.act_fn.register_forward_hook(lambda *_: None)
    assert "Experts run in float8" not in str(tw.patch(model, **FLOAT8))


def test_the_report_on_experts_that_their_block_runs(any_size):
    model = tiny_or_skip("llama4_text")
    said = tw.patch(model, **FLOAT8).replaced["model.layers.0.feed_forward.experts"]
    assert "float8_moe_swiglu" in said and "float8_moe_swiglu" in ops_called(model, batch()["input_ids"] % 32)


def test_the_report_on_packed_layers(any_size):
    report = str(tw.patch(packed_twins("llama", "cpu", "nf4")[1], **FLOAT8))
    assert "float8_linear, on its nf4 weight" in report and "Under torch.compile" in report


def test_the_report_when_the_large_layers_are_skipped(any_size):
    assert "Nothing runs in float8: the layers that are large enough are left" in str(
        tw.patch(tiny(), skip="linear", **FLOAT8)
    )


def test_heads_of_any_name_and_layers_that_are_never_called_keep_their_dtype(any_size):
    model = nn.ModuleDict(
        {
            "tokens": nn.Embedding(96, 64),
            "attention": nn.MultiheadAttention(64, 4),
            "body": nn.Linear(64, 64),
            "output": nn.Linear(64, 96),
            "loss": tw.nn.LinearCrossEntropyLoss(64, 96),
        }
    )
    model.output.weight = model.tokens.weight
    assert [path for path, what in tw.patch(model, **FLOAT8).replaced.items() if "float8" in what] == ["body"]


def test_a_reference_model_needs_as_many_tokens_as_a_policy_with_adapters(any_size):
    def thresholds(model):
        return {settings.float8_rows for settings in map(settings_of, model.modules()) if settings}

    trainer = TrainerMixin()
    trainer.model, trainer.ref_model = with_lora(tiny(), target_modules="all-linear"), tiny()
    with mock.patch.object(float8, "LEAST_WORK", 1e7):
        tw.patch(trainer.model, **FLOAT8)
        assert thresholds(trainer.ref_model) == thresholds(trainer.model) != {0}


@pytest.mark.parametrize(("patched", "problem"), [(False, "is not patched"), (True, "has another precision")])
def test_a_reference_model_in_another_precision_is_warned_of(any_size, patched, problem):
    class Trainer:
        model, ref_model = twins(patch=FLOAT8)[1], twins()[patched]

        def compute_loss(self):
            self.model(**batch())

    with pytest.warns(UserWarning, match=rf'{problem}.*tw.patch\(trainer.ref_model, precision="float8"\)'):
        Trainer().compute_loss()
    tw.patch(Trainer.ref_model, **FLOAT8)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        Trainer().compute_loss()


def test_unpatching_frees_the_copies(any_size):
    _, model = twins(patch=FLOAT8)
    storage = model.model.layers[0].mlp.down_proj.weight.untyped_storage()
    loss_and_gradients(model, batch())
    assert storage in weights._kept
    tw.unpatch(model)
    assert storage not in weights._kept


def test_small_products_stay_as_they_were():
    plain, inputs = twins()[1], batch()
    report = tw.patch(model := copy.deepcopy(plain), **FLOAT8)
    assert "Nothing runs in float8" in str(report)
    assert_same_bits(loss_and_gradients(model, inputs), loss_and_gradients(plain, inputs))


def test_any_model_with_large_layers_and_enough_rows(native):
    model = nn.ModuleDict(
        {"body": nn.Linear(1024, 776), "narrow": nn.Linear(1024, 512), "lm_head": nn.Linear(1024, 1024)}
    ).to(native.device)
    report = tw.patch(model, **FLOAT8)
    assert [path for path, what in report.replaced.items() if "float8" in what] == ["body"]
    assert ("nothing is gained" in str(report)) == (not tw._kernels.float8.has_units(model.body.weight))
    x = torch.randn(1024 if native.device == "cpu" else 80000, 1024, device=native.device)
    with torch.no_grad():
        few, many = tw.explain(model.body, x[:1000]), tw.explain(model.body, x)
        torch.testing.assert_close(few.result, nn.functional.linear(x[:1000], *model.body.parameters()))
        torch.testing.assert_close(many.result, float8_linear(x, *model.body.parameters()), atol=3e-3, rtol=0)
    assert "would not gain from float8" in str(few)
    assert many.calls[0].op == "float8_linear"


@pytest.mark.parametrize(("adapted", "tokens"), [(False, "6,912"), (True, "13,824")])
def test_the_report_says_how_many_tokens_a_gpu_needs(adapted, tokens):
    llama_1b = {"hidden_size": 2048, "intermediate_size": 8192, "num_attention_heads": 32, "num_key_value_heads": 8}
    with torch.device("meta"):
        model = transformers.LlamaForCausalLM(transformers.LlamaConfig(num_hidden_layers=2, **llama_1b))
        if adapted:
            peft = pytest.importorskip("peft")
            model = peft.get_peft_model(model, peft.LoraConfig(target_modules="all-linear"))
    assert f"Calls of {tokens} tokens or more run in float8" in " ".join(tw.patch(model, **FLOAT8).notes)


def test_compiled_and_counted(native, any_size):
    stock, patched = twins("llama", native.device, patch=FLOAT8, num_hidden_layers=1, initializer_range=0.03)
    inputs, counts = batch(native.device), []
    for model in (twins("llama", native.device, num_hidden_layers=1)[1], patched):
        with FlopCounterMode(display=False) as counter:
            loss_and_gradients(model, inputs)
        counts.append(counter.get_total_flops())
    assert counts[0] == counts[1] > 0
    patched.compile(backend="aot_eager", fullgraph=True)
    assert_as_accurate_as_the_recipe(stock, patched, inputs)


def two_layers():
    stock = nn.Sequential(nn.Linear(64, 48), nn.Tanh(), nn.Linear(48, 64))
    tw.patch(patched := copy.deepcopy(stock), **FLOAT8)
    return stock, patched, torch.randn(32, 64)


def test_second_derivatives_under_the_reference(any_size):
    (*models, x), found = two_layers(), []
    for model in models:
        with tw.use_backend("reference"):
            gradients = torch.autograd.grad(model(x).square().mean(), list(model.parameters()), create_graph=True)
            found.append(torch.autograd.grad(sum(each.square().sum() for each in gradients), list(model.parameters())))
    assert all(0 < (ours - exact).norm() < 0.15 * exact.norm() for exact, ours in zip(*found, strict=True))


def test_forward_mode(any_size):
    *models, x = two_layers()
    point = dict(models[0].named_parameters()), x
    direction = {name: torch.randn_like(each) / 8 for name, each in point[0].items()}, torch.randn_like(x)
    exact, ours = (
        torch.func.jvp(functools.partial(torch.func.functional_call, model), point, direction)[1] for model in models
    )
    assert 0 < (ours - exact).norm() < 0.1 * exact.norm()


def test_a_saved_model_keeps_its_precision(any_size):
    (_, model), inputs, file = twins(patch=FLOAT8), batch(), io.BytesIO()
    torch.save(model, file)
    file.seek(0)
    assert products_in_float8(torch.load(file, weights_only=False), inputs) == 14


def test_an_unknown_precision_changes_nothing():
    with pytest.raises(ValueError, match=r"precision.*'float8'.*'fp8'"):
        tw.patch(model := tiny(), precision="fp8")
    assert not ops_called(model, **batch())


def test_the_trainer_follows_the_stock_model(any_size, tmp_path):
    class Trainer(TrainerMixin, transformers.Trainer):
        pass

    data = [{"input_ids": ids, "labels": ids} for ids in batch(shape=(8, 12))["input_ids"]]
    options = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2, "learning_rate": 3e-3}
    quiet = {"save_strategy": "no", "report_to": "none", "disable_tqdm": True, "use_cpu": not torch.cuda.is_available()}
    arguments = transformers.TrainingArguments(tmp_path, max_steps=12, logging_steps=4, **options, **quiet)
    curves = []
    for kind, model in zip((transformers.Trainer, Trainer), twins(patch=FLOAT8), strict=True):
        ran = ops_called((trainer := kind(model, arguments, train_dataset=data)).train)
        curves.append([entry["loss"] for entry in trainer.state.log_history if "loss" in entry])
    assert "float8_linear" in ran
    assert curves[1] == pytest.approx(curves[0], rel=0.02)
    assert curves[1][-1] < 0.7 * curves[1][0]
