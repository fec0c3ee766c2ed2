"""Models whose experts are packed, against stock twins that hold the same values."""

import io
from pathlib import Path

import pytest
import torch
from peft import PeftModel
from peft.tuners.lora.layer import ParamWrapper
from tiny_models import assert_close_to, batch, loss_and_gradients, packed_twins, tiny, with_lora

import tilewright as tw
from tilewright._models.quantized import packed_weights

BOTH = ["experts.gate_up_proj", "experts.down_proj"]
EXPERTS_OPS = {"moe_swiglu", "lora_moe_swiglu", "grouped_matmul"}


def twins(family, device="cpu", format="int4", **options):
    config = {"num_hidden_layers": 1, "layer_types": ["full_attention"], "mlp_only_layers": []}
    dense, packed = packed_twins(family, device, format, config=config, **options)
    dense.set_experts_implementation("eager")  # the family's own code
    return dense, packed


def adapted_twins(*args, targets=BOTH, **options):
    return [with_lora(each, target_modules=["q_proj"], target_parameters=targets) for each in twins(*args, **options)]


def assert_ran_packed(seen, op, device="cpu"):
    ran = {(call.op, call.backend) for call in seen.calls if call.op in EXPERTS_OPS}
    assert ran == {(op, "cpu" if device == "cpu" else "triton")}
    assert "expanded" not in str(seen)


def assert_trains_alike(dense, packed, op, device="cpu"):
    seen = tw.explain(loss_and_gradients, packed, inputs := batch(device))
    assert_ran_packed(seen, op, device)
    assert_close_to(seen.result, loss_and_gradients(dense, inputs), 1e-4)
    return seen.result


def block_of(model):
    return next(module for name, module in model.named_modules() if name.endswith(".mlp"))


@pytest.mark.parametrize(
    ("family", "format", "options"),
    [
        ("mixtral", "int4", {"group_size": 32, "symmetric": False}),
        ("qwen3_moe", "fp8_e4m3", {"skip": ["down_proj", "lm_head"]}),
        ("olmoe", "nf4", {}),
        ("gpt_oss", "mxfp4", {}),
    ],
)
def test_they_train_and_generate_with_or_without_patch(native, family, format, options):
    dense, packed = twins(family, native.device, format, **options)
    packed.set_experts_implementation("grouped_mm")
    if not options.get("skip"):
        assert_trains_alike(dense, packed, "grouped_matmul", native.device)
    tw.patch(packed)
    gradients = assert_trains_alike(dense, packed, "moe_swiglu", native.device)
    assert any(name.endswith(("gate.weight", "router.weight")) for name in gradients)
    assert any("down_proj_bias" in name for name in gradients) == (family == "gpt_oss")

    for model in (dense, packed):
        model.eval().config.output_router_logits = False
    with torch.inference_mode():
        seen = tw.explain(packed.generate, ids := batch(native.device)["input_ids"], max_new_tokens=3)
        assert torch.equal(seen.result, dense.generate(ids, max_new_tokens=3))
    assert_ran_packed(seen, "moe_swiglu", native.device)


@pytest.mark.parametrize(
    ("family", "format", "targets"),
    [
        ("mixtral", "nf4", BOTH),
        ("qwen3_moe", "nvfp4", BOTH[:1]),
        ("olmoe", "int8", BOTH[1:]),
        ("gpt_oss", "mxfp4", BOTH),
    ],
)
def test_adapters_on_packed_experts(native, family, format, targets):
    dense, packed = adapted_twins(family, native.device, format, targets=targets)
    before, inputs = packed_weights(packed), batch(native.device)
    assert_close_to(loss_and_gradients(packed, inputs), loss_and_gradients(dense, inputs), 1e-4)  # by PEFT's sums
    assert {name: q.data.data_ptr() for name, q in packed_weights(packed).items()} == {
        name: q.data.data_ptr() for name, q in before.items()
    }
    tw.patch(packed)
    gradients = assert_trains_alike(dense, packed, "lora_moe_swiglu", native.device)
    assert sum("experts" in name for name in gradients) == 2 * len(targets)
    with dense.disable_adapter(), packed.disable_adapter():
        seen = tw.explain(packed, **inputs)
        assert_ran_packed(seen, "moe_swiglu", native.device)
        torch.testing.assert_close(seen.result.loss, dense(**inputs).loss)


@pytest.mark.parametrize("family", ["mixtral", "gpt_oss"])
@pytest.mark.parametrize("autocast", [False, True])
def test_float32_adapters_beside_bfloat16_experts(native, family, autocast):
    def results(model, dtype):
        block, inputs = block_of(model), x.to(dtype).requires_grad_()
        router = block.router if family == "gpt_oss" else block.gate
        router.forward = lambda x: (None, weights.to(dtype), ids)  # rounding must not change the choice
        with torch.autocast(native.device, torch.bfloat16, enabled=autocast and dtype != torch.float64):
            y = block(inputs)
        y = y[0] if family == "gpt_oss" else y
        leaves = [inputs, *(each for each in block.parameters() if each.requires_grad)]
        return dict(enumerate(each.double() for each in (y, *torch.autograd.grad(y.square().sum(), leaves))))

    dense, packed = twins(family, native.device, "mxfp4")
    dense, packed = (with_lora(each.bfloat16(), target_modules=[], target_parameters=BOTH) for each in (dense, packed))
    for model in (dense, packed):
        block_of(model).experts.get_base_layer().limit = 100.0  # nor which values gpt-oss clamps
    tw.patch(packed)
    x = torch.randn(1, 700 if native.device == "cuda" else 40, 64, device=native.device).bfloat16()
    weights, ids = torch.rand(x.shape[1], 4, device=native.device).bfloat16().topk(2)
    seen = tw.explain(results, packed, torch.bfloat16)
    assert_ran_packed(seen, "lora_moe_swiglu", native.device)
    assert_close_to(seen.result, results(dense.double(), torch.float64), 0.03)


@pytest.mark.parametrize("reentrant", [False, True])
def test_packing_last_under_checkpointing(reentrant):
    dense, _ = adapted_twins("gpt_oss")
    torch.manual_seed(0)
    packed = tiny("gpt_oss", num_hidden_layers=1, layer_types=["full_attention"])
    tw.patch(packed)
    tw.quantize_model(packed := with_lora(packed, target_modules=["q_proj"], target_parameters=BOTH), "int4")
    for model in (dense, packed):
        model.config.output_router_logits = False
        model.enable_input_require_grads()
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert_trains_alike(dense, packed, "lora_moe_swiglu")


@pytest.mark.parametrize("name", ["gptq_experts", "gpt_oss"])
def test_a_checkpoint_is_fine_tuned_packed_and_its_adapters_load_again(native, name, tmp_path):
    def load():
        folder = Path(__file__).parents[1] / "fixtures" / "checkpoints" / name
        return tw.from_pretrained(folder, dtype=torch.float32, device_map=native.device)

    tw.unpatch(dense := load())
    tw.dequantize_model(dense)
    dense.set_experts_implementation("eager")
    models = [with_lora(each, target_modules=[], target_parameters=BOTH).train() for each in (dense, load())]
    ids = torch.randint(dense.config.vocab_size, (2, 9), device=native.device)
    inputs, losses = {"input_ids": ids, "labels": ids}, []
    for model in models:
        optimizer = torch.optim.SGD([each for each in model.parameters() if each.requires_grad], 0.1)
        for _ in range(3):
            seen = tw.explain(loss_and_gradients, model, inputs)
            losses.append(seen.result["loss"].item())
            optimizer.step()
    assert_ran_packed(seen, "lora_moe_swiglu", native.device)
    assert losses[3:] == pytest.approx(losses[:3], rel=1e-4)
    assert losses[5] < losses[3] * 0.999

    model.save_pretrained(tmp_path)
    again = PeftModel.from_pretrained(load(), tmp_path)
    torch.testing.assert_close(again(**inputs).loss, models[0](**inputs).loss, rtol=1e-4, atol=0)


def test_merging_is_refused_until_the_experts_are_expanded():
    dense, packed = adapted_twins("gpt_oss")
    tw.patch(packed)
    with pytest.raises(RuntimeError, match="dequantize_model"):
        next(module for module in packed.modules() if isinstance(module, ParamWrapper)).merge()
    assert_trains_alike(dense, packed, "lora_moe_swiglu")
    tw.dequantize_model(packed)
    inputs = batch()
    torch.testing.assert_close(packed.merge_and_unload()(**inputs).loss, dense(**inputs).loss)


def test_a_hooked_or_other_activation_runs_between_packed_products():
    dense, packed = models = twins("mixtral")
    tw.patch(packed)
    hooks = [block_of(each).experts.act_fn.register_forward_hook(lambda *args: args[2] / 2) for each in models]
    assert_trains_alike(dense, packed, "grouped_matmul")
    for model, hook in zip(models, hooks, strict=True):
        hook.remove()
        block_of(model).experts.act_fn = torch.nn.Tanh()
    assert_trains_alike(dense, packed, "grouped_matmul")


def test_a_flag_that_we_do_not_know_leaves_the_experts_alone():
    _, packed = twins("gpt_oss")
    block_of(packed).experts.has_a_new_step = True
    assert "we do not know what its has_a_new_step asks for" in str(tw.patch(packed))


@pytest.mark.parametrize("family", ["mixtral", "gpt_oss"])
def test_int8_activations_beside_a_dense_weight(family):
    dense, packed = twins(family, format="int8", group_size=32, activations="int8", skip=["down_proj", "self_attn"])
    tw.patch(packed)
    x = torch.randn(1, 9, 64)
    seen = tw.explain(block_of(packed), x)
    assert_ran_packed(seen, "moe_swiglu")
    assert_close_to({"y": seen.result[0]}, {"y": block_of(dense)(x)[0]}, 0.03)


def test_a_patched_model_is_saved_whole():
    dense, packed = adapted_twins("gpt_oss")
    tw.patch(packed)
    torch.save(packed, file := io.BytesIO())
    file.seek(0)
    assert_trains_alike(dense, torch.load(file, weights_only=False), "lora_moe_swiglu")


@pytest.mark.parametrize("family", ["mixtral", "gpt_oss"])
def test_a_block_compiles_whole(family):
    dense, packed = adapted_twins(family)
    tw.patch(packed)
    blocks, x = (block_of(packed), block_of(dense)), torch.randn(1, 5, 64)
    seen = tw.explain(torch.compile(blocks[0], fullgraph=True, backend="aot_eager"), x)
    assert "lora_moe_swiglu" in {call.op for call in seen.calls}
    for y in (seen.result, blocks[1](x)):
        y[0].square().sum().backward()
    assert_close_to(*({n: p.grad for n, p in each.named_parameters() if p.requires_grad} for each in blocks), 1e-4)


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["mixtral", "gpt_oss"])
@torch.no_grad()
def test_nothing_synchronises(family):
    tw.patch(packed := twins(family, "cuda", "mxfp4")[1].bfloat16())
    block_of(packed)(x := torch.randn(1, 3, 64, device="cuda").bfloat16())
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = block_of(packed)(x)[0]
    x.normal_()
    graph.replay()
    assert torch.equal(y, block_of(packed)(x)[0])
