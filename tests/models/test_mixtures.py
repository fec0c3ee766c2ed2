"""The experts of any family, in a patched model against the stock one."""

import copy
import inspect
import io
import sys
import textwrap

import pytest
import torch
import zoo
from tiny_models import assert_close_to, loss_and_gradients, with_lora
from zoo_models import tiny_or_skip

import tilewright as tw

EXPERTS_OPS = {"moe_swiglu", "lora_moe_swiglu", "grouped_matmul"}
BOTH = ["experts.gate_up_proj", "experts.down_proj"]
LOOP = "    for expert_idx in expert_hit:"


def tiny(family, device="cpu", implementation="eager"):
    model = tiny_or_skip(family, device)
    if family != "llama4_text":
        model.set_experts_implementation(implementation)
    return model


def experts_of(model):
    return next((path, module) for path, module in model.named_modules() if path.endswith(".experts"))


def block_of(model):
    return model.get_submodule(experts_of(model)[0].removesuffix(".experts"))


def routing(experts, device="cpu"):
    width = experts.down_proj.shape[2 if getattr(experts, "is_transposed", False) else 1]
    weights, ids = torch.rand(11, experts.num_experts, device=device).topk(2)
    return 3 * torch.randn(11, width, device=device), ids, weights


def results(module, x, *others):
    leaves = {"x": x.clone().requires_grad_()} | {n: p for n, p in module.named_parameters() if p.requires_grad}
    y = module(leaves["x"], *others)
    y = y[0] if isinstance(y, tuple) else y
    grads = torch.autograd.grad(y.square().sum(), list(leaves.values()), allow_unused=True)
    return {"y": y} | {name: grad for name, grad in zip(leaves, grads, strict=True) if grad is not None}


def assert_alike(stock, patched, op, *arguments):
    seen = tw.explain(results, patched, *arguments)
    backend = "triton" if arguments[0].is_cuda else "cpu"
    assert {(call.op, call.backend) for call in seen.calls if call.op in EXPERTS_OPS} == (
        {(op, backend)} if op else set()
    )
    assert_close_to(seen.result, results(stock, *arguments), 5e-5)
    return seen


def patched_copy(module):
    return (patched := copy.deepcopy(module)), tw.patch(patched)


def rewrite(module, method, old="", new=""):
    """Gives `module` a subclass with an edited copy of a method, as remote code might have."""
    function = inspect.unwrap(getattr(type(module), method))
    source = textwrap.dedent(inspect.getsource(function)).replace(function.__name__, method, 1)
    assert old in source
    names = vars(sys.modules[function.__module__]) | {"__name__": "remote", "Stock": type(module)}
    exec(f"class RemoteExperts(Stock):\n{textwrap.indent(source.replace(old, new), '    ')}", names)
    module.__class__ = names["RemoteExperts"]


@pytest.mark.parametrize(
    ("family", "op"),
    [
        ("gpt_oss", "moe_swiglu"),  # biases; interleaved and clamped
        ("gemma4", "moe_swiglu"),  # tanh GELU
        ("deepseek_v4", "moe_swiglu"),  # clamped
        ("minimax_m3_vl", "moe_swiglu"),  # gpt-oss's gate on halves
        ("beam", "moe_swiglu"),  # a gate in float32
        ("nemotron_h", "grouped_matmul"),  # no gate
        ("muse_spark", "grouped_matmul"),  # a norm after each expert
    ],
)
def test_each_kind_of_experts(native, family, op):
    stock = experts_of(tiny(family, native.device))[1]
    patched, report = patched_copy(stock)
    assert f": {op}" in report.replaced[""]
    assert_alike(stock, patched, op, *routing(stock, native.device))


@pytest.mark.parametrize(
    ("family", "targets"),
    [
        ("deepseek_v3", None),
        ("glm4_moe", BOTH),
        ("qwen2_moe", BOTH),
        ("granitemoehybrid", None),
        ("gpt_oss", BOTH),
        ("gemma4", BOTH),
        ("llama4_text", None),
        ("llama4_text", BOTH),
    ],
)
def test_whole_models_with_shared_experts_and_adapters(native, family, targets):
    if family == "glm4_moe":
        pytest.importorskip("peft", "0.22", "older releases take its shared experts' names for the routed ones'")
    stock = tiny(family, native.device)
    inputs, shared = zoo.batch(stock), [name for name, each in stock.named_modules() if "shared" in name]
    if targets:
        linears = [name for name in shared if type(stock.get_submodule(name)) is torch.nn.Linear]
        stock = with_lora(stock, target_modules=linears, target_parameters=targets)
    seen = tw.explain(loss_and_gradients, patched_copy(stock)[0], inputs)
    assert {call.op for call in seen.calls} & EXPERTS_OPS == {"lora_moe_swiglu" if targets else "moe_swiglu"}
    expected = {
        name: each for name, each in loss_and_gradients(stock, inputs).items() if "expert" in name or "mlp" in name
    }
    assert any("shared" in name for name in expected) == (family not in ("gpt_oss", "gemma4"))
    assert_close_to({name: seen.result[name] for name in expected}, expected, 2e-4)


def test_a_copy_of_the_loop_is_patched():
    rewrite(stock := experts_of(tiny("mixtral"))[1], "forward")
    for name in ("has_gate", "has_bias", "is_transposed", "is_concatenated", "config"):
        delattr(stock, name)
    assert_alike(stock, patched_copy(stock)[0], "moe_swiglu", *routing(stock))


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("(gate) * up", "(gate) * -up"),
        ("gate, up =", "up, gate ="),
        ("top_k_pos, None]", "0, None]"),
        ("expert_idx == self.num_experts", "expert_idx == 0"),
        ("dim=(-1, -2)), 0)", "dim=(-1, -2)), 6)"),
        ("zeros_like", "ones_like"),
        ("hidden_states.dtype))\n", "hidden_states.dtype))\n        break\n"),
        ("hidden_states.dtype))\n", "hidden_states.dtype))\n        top_k_weights = top_k_weights / 2\n"),
        (".to(final_hidden_states.dtype)", ".half().to(final_hidden_states.dtype)"),
        ("current_state = hidden", "with torch.no_grad():\n            current_state = hidden"),
        ("    return final", "    final_hidden_states.data.mul_(2)\n    return final"),
        ("return final_hidden_states", "return final_hidden_states.float()"),
        ("in expert_hit:", "in [each for each in expert_hit][:3]:"),
        (LOOP, f"    turns = 0\n{LOOP}\n        if (turns := turns + 1) > 3:\n            break"),
        (
            LOOP,
            f"    seen = []\n{LOOP}\n        if len(seen) == 3:\n            break\n        seen.append(expert_idx)",
        ),
    ],
)
def test_a_loop_that_differs_is_left_alone(old, new):
    rewrite(stock := experts_of(tiny("mixtral"))[1], "forward", old, new)
    patched, report = patched_copy(stock)
    assert "its forward" in report.left[""]
    assert_alike(stock, patched, None, *routing(stock))


@pytest.mark.parametrize(
    ("old", "new", "op"),
    [
        ("(up + 1)", "(0.5 + up)", "moe_swiglu"),
        ("self.alpha", "3", "moe_swiglu"),
        ("(up + 1)", "(up - 1)", "grouped_matmul"),
        ("min=-self.limit", "min=-0.1", "grouped_matmul"),
        ("min=None, max=self.limit", "max=2 * self.limit", "grouped_matmul"),
        ("gate, up =", "up, gate =", "grouped_matmul"),
        ("return gated_output", "return torch.stack([row.flip(0) for row in list(gated_output)])", "grouped_matmul"),
    ],
)
def test_a_gate_that_differs(old, new, op):
    rewrite(stock := experts_of(tiny("gpt_oss"))[1], "_apply_gate", old, new)
    assert_alike(stock, patched_copy(stock)[0], op, *routing(stock))


def test_a_loop_that_asks_for_float32_keeps_it(native):
    modeling = pytest.importorskip("transformers.models.openai_privacy_filter.modeling_openai_privacy_filter")
    config = modeling.OpenAIPrivacyFilterConfig(hidden_size=32, intermediate_size=16, num_local_experts=4)
    config._experts_implementation = "eager"
    stock = modeling.OpenAIPrivacyFilterExperts(config).to(native.device)
    for each in stock.parameters():
        torch.nn.init.normal_(each, std=0.3)
    patched, report = patched_copy(stock)
    assert "multiplies in float32" in report.left[""]
    assert_alike(stock, patched, None, *routing(stock, native.device))
    config._experts_implementation = "batched_mm"
    assert_alike(stock, patched_copy(stock)[0], "moe_swiglu", *routing(stock, native.device))


def test_the_id_that_a_loop_skips_is_skipped(native):
    stock = experts_of(tiny("mixtral", native.device))[1]
    source = inspect.getsource(inspect.unwrap(type(stock).forward))
    if "num_experts + 1" not in source:
        rewrite(stock, "forward", "num_classes=self.num_experts", "num_classes=self.num_experts + 1")
    x, ids, weights = routing(stock, native.device)
    ids[::3, 1] = ids[4] = stock.num_experts
    assert_alike(stock, patched_copy(stock)[0], "moe_swiglu", x, ids, weights)


@pytest.mark.parametrize("family", ["mixtral", "nemotron_h"])
@pytest.mark.parametrize("implementation", ["eager", "batched_mm"])
def test_a_hook_on_the_activation_sees_the_rows_that_it_would(family, implementation):
    stock = experts_of(tiny(family, implementation=implementation))[1]
    arguments, seen = routing(stock), ([], [])
    for module, rows in zip((stock, patched_copy(stock)[0]), seen, strict=True):
        module.act_fn.register_forward_hook(lambda _, args, output, rows=rows: rows.append(output))
        explained = tw.explain(module, *arguments)
    assert "hooked or wrapped" in str(explained)
    torch.testing.assert_close(*seen)
    assert "stock code" in tw.patch(stock).replaced[""]


def test_a_block_may_read_its_adapted_experts():
    stock = tiny("mixtral")
    rewrite(block_of(stock), "forward", "return hidden_states", "return hidden_states / self.experts.num_experts")
    stock, inputs = with_lora(stock, target_modules=[], target_parameters=BOTH), zoo.batch(stock)
    seen = tw.explain(loss_and_gradients, patched_copy(stock)[0], inputs)
    assert {call.op for call in seen.calls} & EXPERTS_OPS == {"lora_moe_swiglu"}
    assert_close_to(seen.result, loss_and_gradients(stock, inputs), 2e-4)


def test_a_limit_after_the_activation():
    stock = experts_of(tiny("step3p7"))[1]
    stock.limit = 0.25
    if "is_transposed" not in vars(stock):
        pytest.skip("this transformers clamps inside a loop of another form")
    assert_alike(stock, patched_copy(stock)[0], "moe_swiglu", *routing(stock))


def test_only_the_eager_implementation_runs_the_loop():
    """Mixtral's spells its gate out, and the others call `_apply_gate`."""
    stock = experts_of(tiny("mixtral", implementation="batched_mm"))[1]
    rewrite(stock, "_apply_gate", "* up", "* (up + 1)")
    patched, arguments = patched_copy(stock)[0], routing(stock)
    assert_alike(stock, patched, "moe_swiglu", *arguments)
    for each in (stock, patched):
        each.config._experts_implementation = "eager"
    assert "is not a loop" in str(assert_alike(stock, patched, None, *arguments))


def test_changes_after_patching_are_followed(monkeypatch):
    stock = experts_of(tiny("gpt_oss", implementation="batched_mm"))[1]
    patched, arguments = patched_copy(stock)[0], routing(stock)
    stock.limit = patched.limit = 0.2
    assert_alike(stock, patched, "moe_swiglu", *arguments)
    stock.limit = patched.limit = torch.tensor(0.3)
    assert_alike(stock, patched, "grouped_matmul", *arguments)
    with monkeypatch.context() as changes:
        changes.setattr(type(stock), "_apply_gate", lambda self, gate_up: gate_up[..., ::2])
        assert "_apply_gate is wrapped or replaced" in str(assert_alike(stock, patched, None, *arguments))

    from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

    inner = ALL_EXPERTS_FUNCTIONS["batched_mm"]
    ALL_EXPERTS_FUNCTIONS["batched_mm"] = lambda *arguments: inner(*arguments) / 2
    try:
        assert "someone has replaced" in str(assert_alike(stock, patched, None, *arguments))
    finally:
        del ALL_EXPERTS_FUNCTIONS["batched_mm"]


def test_llama4_runs_only_the_chosen_experts(native):
    stock = block_of(tiny("llama4_text", native.device))
    stock.router.top_k = 2
    patched, x = patched_copy(stock)[0], torch.randn(2, 9, stock.hidden_dim, device=native.device)
    x[0, 0] = 0  # every expert ties
    assert_alike(stock, patched, "moe_swiglu", x)
    for block in (stock, patched):
        block.router.register_forward_hook(lambda module, args, output: (output[0] + 0.1, output[1]))
    assert "ran every expert on every token" in str(assert_alike(stock, patched, None, x))


@pytest.mark.parametrize(
    ("child", "old", "new"),
    [
        ("router", 'float("-inf")', "-2.0"),
        ("router", "self.top_k", "self.top_k + 1"),
        ("experts", "self.act_fn(gate))", "self.act_fn(gate) + 1)"),
        ("", "routed_in * router", "routed_in + router"),
    ],
)
def test_a_llama4_whose_other_experts_count_is_left_alone(child, old, new):
    stock = block_of(tiny("llama4_text"))
    if child == "router":  # its `super()` must still be the linear layer's
        stock.router.__class__ = type("Router", (torch.nn.Linear,), {"forward": type(stock.router).forward})
        rewrite(stock.router, "forward", old, new)
        type(stock.router).__bases__ = (torch.nn.Linear,)
    else:
        rewrite(stock.get_submodule(child), "forward", old, new)
    assert_alike(stock, patched_copy(stock)[0], None, torch.randn(1, 9, stock.hidden_dim))


@pytest.mark.parametrize(
    ("family", "op"), [("gpt_oss", "moe_swiglu"), ("llama4_text", "moe_swiglu"), ("nemotron_h", "grouped_matmul")]
)
def test_they_are_saved_whole_and_compile(family, op):
    model = tiny(family, implementation="batched_mm")
    stock = block_of(model) if family == "llama4_text" else experts_of(model)[1]
    torch.save(patched_copy(stock)[0], file := io.BytesIO())
    file.seek(0)
    compiled = torch.load(file, weights_only=False)
    compiled.compile(fullgraph=True, dynamic=True, backend="aot_eager")
    assert_alike(
        stock, compiled, op, *([torch.randn(1, 9, stock.hidden_dim)] if family == "llama4_text" else routing(stock))
    )
