"""Models that have been cut, changed in mid-step or used in unusual ways: stock's result, or an error."""

import copy
import io
from pathlib import Path
from types import MethodType

import accelerate
import pytest
import torch
from accelerate.utils import convert_outputs_to_fp32, convert_to_fp32, extract_model_from_parallel
from tiny_models import assert_close_to, batch, loss_and_gradients, ops_called, tiny, twins
from torch import nn
from torch.utils._pytree import tree_map
from torch.utils.flop_counter import FlopCounterMode
from transformers import AutoModelForCausalLM

import tilewright as tw


@pytest.fixture(params=[False, True], ids=["two blocks", "one block"])
def any_blocks(request, monkeypatch):
    if request.param:
        monkeypatch.setattr("tilewright._models.mlp.beats_the_vendor", lambda *_: True)


def with_parameters(device, shapes, **config):
    """Twins whose parameters of these names have these shapes."""
    stock = tiny(device=device, hidden_size=128, intermediate_size=160, **config)
    for name, shape in shapes.items():
        owner, _, attribute = name.rpartition(".")
        module = stock.get_submodule(owner if owner == "lm_head" else f"model.layers.0.{owner}")
        setattr(module, attribute, nn.Parameter(0.1 * torch.randn(shape, device=device)))
    patched = copy.deepcopy(stock)
    tw.patch(patched)
    return stock, patched


@pytest.mark.parametrize(
    "shapes",
    [
        {"mlp.gate_proj.weight": (144, 128), "mlp.up_proj.weight": (144, 128)},
        {"mlp.down_proj.weight": (128, 176)},
        {"mlp.down_proj.weight": (136, 160)},
        {"mlp.gate_proj.weight": (160, 136)},
        {"self_attn.q_proj.weight": (128, 120)},
        {"self_attn.k_proj.bias": (3,)},
    ],
    ids=str,
)
def test_projections_that_do_not_fit_give_stocks_error(native, any_blocks, shapes):
    errors, inputs = [], batch(native.device)
    for model in with_parameters(native.device, shapes):
        with pytest.raises(RuntimeError) as caught:
            model(**inputs)
        errors.append(str(caught.value))
    assert errors[0] == errors[1]


@pytest.mark.parametrize(
    "shapes",
    [
        {"self_attn.q_proj.bias": (1,)},
        {"mlp.up_proj.bias": (1,)},
        {"mlp.down_proj.bias": (1,)},
        {"lm_head.bias": (1,)},
        {"mlp.up_proj.weight": (1, 128)},
        {"mlp.down_proj.weight": (1, 160)},
        {"self_attn.o_proj.weight": (1, 128)},
        {"input_layernorm.weight": (1,)},
        {"post_attention_layernorm.weight": (1, 128)},
    ],
    ids=str,
)
def test_what_broadcasts_in_stock_gives_stocks_loss(native, any_blocks, shapes):
    (stock, patched), inputs = with_parameters(native.device, shapes), batch(native.device)
    ours, theirs = loss_and_gradients(patched, inputs), loss_and_gradients(stock, inputs)
    largest = max(grad.abs().max() for name, grad in theirs.items() if name != "loss")
    for name in [name for name in theirs if name.endswith("bias")]:  # a sum of many terms, which all but cancel
        torch.testing.assert_close(ours.pop(name), theirs.pop(name), rtol=1e-4, atol=1e-4 * largest)
    assert_close_to(ours, theirs, 1e-4)


@pytest.mark.parametrize("name", ["self_attn.q_proj", "mlp.up_proj", "mlp.down_proj", "post_attention_layernorm"])
@pytest.mark.parametrize("change", ["emptied", "freed", "narrowed"])
def test_a_weight_that_changes_before_the_backward_is_refused(native, any_blocks, name, change):
    patched = twins(device=native.device)[1]
    loss, weight = patched(**batch(native.device)).loss, patched.get_submodule(f"model.layers.0.{name}").weight
    if change == "freed":
        weight.untyped_storage().resize_(0)
    else:
        weight.data = weight.new_empty(0) if change == "emptied" else weight.bfloat16()
    with pytest.raises((TypeError, ValueError), match="a tensor that was saved for the backward must"):
        loss.backward()


def test_a_freed_weight_is_refused_in_the_forward(native, any_blocks):
    patched = twins(device=native.device)[1]
    patched.model.layers[0].mlp.up_proj.weight.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match="must lie inside its storage"):
        patched(**batch(native.device))


def test_saved_tensors_may_come_back_column_major(native, any_blocks):
    (stock, patched), inputs = twins(device=native.device), batch(native.device)
    with torch.autograd.graph.saved_tensors_hooks(
        torch.Tensor.detach, lambda x: x.mT.contiguous().mT if x.ndim > 1 else x
    ):
        ours = loss_and_gradients(patched, inputs)
    assert_close_to(ours, loss_and_gradients(stock, inputs))


@pytest.mark.parametrize("family", ["llama", "gemma2", "mixtral"])
def test_outputs_keep_their_places(family):
    (stock, patched), inputs = twins(family), batch()
    ours, theirs = patched(**inputs), stock(**inputs)
    place = list(theirs).index("logits")
    assert list(ours) == list(theirs)
    assert ours["logits"] is None and ours[place] is None
    for rebuilt in (convert_to_fp32(ours), tree_map(lambda x: x, ours), copy.copy(ours)):
        assert isinstance(rebuilt, type(theirs)) and list(rebuilt) == list(theirs) and rebuilt[place] is None
    as_tuple = patched(**inputs, return_dict=False)
    assert [index for index, value in enumerate(as_tuple) if value is None] == [place]
    torch.testing.assert_close(as_tuple[:place], theirs[:place])


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore:`torch.jit:DeprecationWarning")
def test_jit_trace_gives_a_stock_trace():
    class Logits(nn.Module):
        def __init__(self, model):
            super().__init__()
            self.model = model

        def forward(self, ids):
            return self.model(ids, use_cache=False).logits

    stock, patched = (Logits(model.eval()) for model in twins(attn_implementation="eager"))
    file, ids = io.BytesIO(), batch()["input_ids"]
    torch.jit.save(torch.jit.trace(patched, batch()["input_ids"]), file)
    traced = torch.jit.load(io.BytesIO(file.getvalue()))
    assert "tilewright::" not in str(traced.inlined_graph)
    torch.testing.assert_close(traced(ids), stock(ids))


@pytest.mark.parametrize("family", ["llama", "mixtral"])
def test_flops_are_stocks(native, family):
    counts, inputs = [], batch(native.device)
    config = {"attn_implementation": "eager", "experts_implementation": "eager", "hidden_size": 160}
    for model in twins(family, native.device, **config):
        with FlopCounterMode(display=False) as counter:
            model(**inputs).loss.backward()
        counts.append(counter.get_total_flops())
    assert counts[1] == counts[0] > 0


def test_a_peft_method_that_reads_the_logits_gets_them():
    from peft import CPTConfig, get_peft_model

    def with_cpt(model):
        torch.manual_seed(1)
        tokens = {"cpt_token_ids": [5, 6, 7, 8], "cpt_mask": [1] * 4, "cpt_tokens_type_mask": [1, 2, 3, 4]}
        return get_peft_model(model, CPTConfig(task_type="CAUSAL_LM", **tokens)).train()

    (stock, patched), inputs = map(with_cpt, twins()), batch()
    assert_close_to(loss_and_gradients(patched, inputs), loss_and_gradients(stock, inputs), 1e-4)
    assert "CPT reads them" in str(tw.patch(patched))


def test_shift_labels_with_a_count_still_skip_the_logits():
    inputs = batch()
    assert twins()[1](inputs["input_ids"], shift_labels=inputs["labels"], num_items_in_batch=7).logits is None


@pytest.mark.parametrize("name", ["model.layers.0.mlp.gate_proj", "model.layers.0.mlp.act_fn", "lm_head"])
def test_a_torchscript_child_is_called(name):
    (stock, patched), inputs = twins(), batch()
    patched.set_submodule(name, torch.jit.script(stock.get_submodule(name)))
    for _ in range(2):
        torch.testing.assert_close(patched(**inputs).loss, stock(**inputs).loss)
        tw.patch(patched)


def test_the_report_of_a_quantized_model_says_what_will_run():
    quantization = pytest.importorskip("torchao.quantization")
    model = tiny(hidden_size=128)
    quantization.quantize_(model, quantization.Int8WeightOnlyConfig())
    report = tw.patch(model)
    assert not any(entry.startswith("Linear") for entry in report.replaced.values())
    assert "its weight is a" in report.left["lm_head"]
    assert "on the full logits" in report.replaced[""] and "logits are None" not in str(report)
    assert not ops_called(model, **batch()) & {"linear", "linear_cross_entropy"}


def test_layers_that_compressed_tensors_has_yet_to_expand_are_left_to_it(tmp_path):
    pytest.importorskip("compressed_tensors")
    tw.quantize_model(packed := tiny(num_hidden_layers=1), "int8")
    packed.save_pretrained(tmp_path)
    stock, patched = (AutoModelForCausalLM.from_pretrained(tmp_path) for _ in range(2))
    report, ids = tw.patch(patched), batch()["input_ids"]
    assert "another library" in report.left["model.layers.0.mlp.up_proj"]
    assert "in 1 of 8 linear" in str(report)
    seen = tw.explain(patched, ids)
    assert {call.op for call in seen.calls} >= {"attention", "rope", "silu_and_mul"}
    assert_close_to({"logits": seen.result.logits}, {"logits": stock(ids).logits})


def offload_and_undo(model):
    accelerate.hooks.remove_hook_from_submodules(accelerate.cpu_offload(model, "cpu"))


def mix_precision_and_undo(model):
    """As `Accelerator.prepare` wraps it, with no state for the whole process."""
    model._original_forward = model.forward
    model.forward = MethodType(convert_outputs_to_fp32(model.forward.__func__), model)
    extract_model_from_parallel(model, keep_fp32_wrapper=False)


@pytest.mark.parametrize("wrap_and_undo", [offload_and_undo, mix_precision_and_undo])
@pytest.mark.parametrize("before", [False, True], ids=["stock", "patched"])
def test_a_wrapper_that_was_taken_off_leaves_no_obstacle(wrap_and_undo, before):
    stock, inputs = tiny(), batch()
    model, never_wrapped = copy.deepcopy(stock), copy.deepcopy(stock)
    if before:
        tw.patch(model)
    wrap_and_undo(model)
    assert tw.patch(model) == tw.patch(never_wrapped)
    assert ops_called(model, **inputs) == ops_called(never_wrapped, **inputs) >= {"linear_cross_entropy"}
    assert_close_to(loss_and_gradients(model, inputs), loss_and_gradients(stock, inputs))
    wrap_and_undo(model)
    tw.unpatch(model)
    assert tw.patch(model) == tw.patch(never_wrapped)


def test_the_report_is_not_mistaken_for_the_model():
    report = tw.patch(tiny())
    for use in (lambda: report(**batch()), lambda: report.parameters(), lambda: tw.unpatch(report)):
        with pytest.raises((TypeError, AttributeError), match=r"write `tw.patch\(model\)`"):
            use()
    assert repr(report) == str(report) and "Replaced:" in repr(report) and len(repr(report)) < 1000
    assert copy.deepcopy(report) == report


@pytest.mark.parametrize("family", ["llama", "mixtral", "gpt2"])
def test_a_model_that_the_first_release_saved_whole_still_trains(family):
    saved = torch.load(Path(__file__).parent.parent / "fixtures" / "patched_models_0.1.0.pt", weights_only=False)[
        family
    ]
    # transformers' own attributes differ between its releases, and with the `kernels` package.
    for old, new in zip(saved["model"].modules(), tiny(family, num_hidden_layers=1).modules(), strict=False):
        vars(old).update({name: value for name, value in vars(new).items() if name not in vars(old)})
    assert ops_called(saved["model"], **saved["inputs"]) >= {"attention", "linear_cross_entropy"}
    assert_close_to(loss_and_gradients(saved["model"], saved["inputs"]), saved["results"], 1e-4)
    model, ids = saved["model"].eval(), saved["inputs"]["input_ids"]
    model.config.output_router_logits = False
    reply = model.generate(ids, max_new_tokens=3)
    tw.unpatch(model)
    assert torch.equal(reply, model.generate(ids, max_new_tokens=3))
