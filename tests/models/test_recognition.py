"""A module is known by what its `forward` does: under any name, and only while it does exactly that."""

import copy
import functools
import inspect
import pickle
import textwrap
import types

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import zoo
from hypothesis import given, settings
from hypothesis import strategies as st
from tiny_models import assert_close_to, batch, loss_and_gradients, ops_called, tiny, twins
from torch import nn
from transformers.models.gemma import modeling_gemma
from transformers.models.llama import modeling_llama

import tilewright as tw
from tilewright._models.tracing import argument, trace_forward

PARTS = {"norm": "model.layers.0.input_layernorm", "mlp": "model.layers.0.mlp", "layer": "model.layers.0"}


def defined(source, **names):
    """The `forward` in this source, from a file of its own, as remote code has."""
    names = {"__name__": "transformers_modules.someone", "torch": torch, "F": F, "nn": nn} | names
    exec(compile("from __future__ import annotations\n" + textwrap.dedent(source), "<remote>", "exec"), names)
    return names["forward"]


def rewrite(module, old="", new="", **names):
    """Give the module a class of another name, whose `forward` is a copy of its own with one edit."""
    source = inspect.getsource(inspect.unwrap(type(module).forward))
    source = source[source.index("    def forward") :]
    assert old in source
    module.__class__ = type("Thing", (nn.Module,), {"forward": defined(source.replace(old, new, 1), **names)})


def thing(source, names=None, **attributes):
    module = type("Thing", (nn.Module,), {"forward": defined(source, **names or {})})()
    for name, value in attributes.items():
        setattr(module, name, value)
    return module


def a_norm(body, names=None, **attributes):
    return thing(f"def forward(self, x):\n    {body}", names, w=nn.Parameter(torch.randn(24)), **attributes)


def an_mlp(body, **attributes):
    children = {"a": nn.Linear(24, 40), "b": nn.Linear(24, 40), "ab": nn.Linear(24, 80), "c": nn.Linear(40, 24)}
    return thing(f"def forward(self, x):\n    {body}", **children, **attributes)


def ops_beside_stock(module, x, tolerance=2e-5):
    """Those of a patched copy, whose result and gradients must be the module's."""
    tw.patch(patched := copy.deepcopy(module), skip="linear")

    def results(model):
        model.zero_grad()
        y = model(given := x.clone().requires_grad_())
        y.backward(torch.arange(y.numel(), device=y.device).view(y.shape).cos().to(y.dtype))
        return {"y": y, "dx": given.grad} | {name: p.grad for name, p in model.named_parameters() if p.grad is not None}

    seen = tw.explain(results, patched)
    assert_close_to(seen.result, results(module), tolerance)
    assert all(call.backend != "reference" for call in seen.calls)
    return {call.op for call in seen.calls}


def test_copies_under_other_names_are_patched(native):
    stock, inputs = tiny(device=native.device, num_hidden_layers=1), batch(native.device)
    for module in list(stock.modules()):
        if type(module).__name__ in ("LlamaRMSNorm", "LlamaMLP", "LlamaDecoderLayer"):
            rewrite(module)
    report = tw.patch(patched := copy.deepcopy(stock))
    assert all(report.replaced[path].startswith("Thing") for path in PARTS.values())
    seen = tw.explain(loss_and_gradients, patched, inputs)
    assert {call.op for call in seen.calls} >= {"rms_norm", "add_rms_norm", "silu_and_mul"}
    assert {call.backend for call in seen.calls} <= {native.backend, "vendor"}
    assert_close_to(seen.result, loss_and_gradients(stock, inputs), 5e-5)


@pytest.mark.parametrize(
    ("part", "old", "new"),
    [
        ("norm", "variance + self", "variance - self"),
        ("norm", "pow(2)", "pow(4)"),
        ("norm", "mean(-1", "mean(-2"),
        ("norm", "mean(", "sum("),
        ("norm", "self.weight *", "self.weight +"),
        ("norm", "return self.weight", "return -self.weight"),
        ("norm", "to(torch.float32)", "to(torch.bfloat16)"),
        ("mlp", ") * self.up_proj", ") + self.up_proj"),
        ("mlp", ") * self.up_proj", ") * -self.up_proj"),
        ("mlp", "return down_proj", "return -down_proj"),
        ("mlp", "return down_proj", "return down_proj * 2"),
        ("mlp", "self.gate_proj(x)", "self.gate_proj(-x)"),
        ("layer", "residual + hidden_states", "residual - hidden_states"),
        ("layer", "residual + hidden_states", "residual + hidden_states * 0.5"),
        ("layer", "position_embeddings=position_embeddings", "position_embeddings=position_embeddings[::-1]"),
        ("layer", "return hidden_states", "return hidden_states if attention_mask is not None else -hidden_states"),
        ("layer", "return hidden_states", "return hidden_states if kwargs.get('plain') else -hidden_states"),
        ("layer", "return hidden_states", "return -hidden_states if use_cache is False else hidden_states"),
        ("layer", "return hidden_states", "return -hidden_states if self.training else hidden_states"),
        ("layer", "return hidden_states", "return -hidden_states if residual.shape[1] > 9 else hidden_states"),
    ],
)
def test_a_copy_that_differs_is_left_alone_and_reported(part, old, new):
    stock, inputs = tiny(num_hidden_layers=1), batch()
    rewrite(stock.get_submodule(PARTS[part]), old, new)
    patched = copy.deepcopy(stock)
    assert "not one that we know" in tw.patch(patched).left[PARTS[part]]
    assert_close_to(loss_and_gradients(patched, inputs), loss_and_gradients(stock, inputs), 1e-4)


@pytest.mark.parametrize(
    ("op", "body"),
    [
        ("rms_norm", "return x / (x * x).mean(dim=-1, keepdim=True).add(1e-2).sqrt() * self.w"),
        ("rms_norm", "return self.w * x * torch.pow(0.5 + torch.mean(x**2, -1, True), -0.5)"),
        ("rms_norm", "return (x.float() * (x.square().mean(-1, True) + 0.5).rsqrt() * (self.w + 2)).type_as(x)"),
        ("rms_norm", "return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 0.5)"),
        ("rms_norm", "return x * torch.rsqrt(x.pow(2).mean(axis=[-1], keepdims=True) + 0.5)"),
        ("rms_norm", "return F.rms_norm(x, (24,), self.w, eps=0.5)"),
        ("layer_norm", "return F.layer_norm(x, (24,), self.w + 1, None, 0.5)"),
        ("layer_norm", "x = x - x.mean(-1, True); return x * (x.pow(2).mean(-1, True) + 0.5).rsqrt() * self.w"),
    ],
)
def test_other_spellings_of_a_norm(native, op, body):
    assert ops_beside_stock(a_norm(body).to(native.device), torch.randn(3, 5, 24, device=native.device)) == {op}


@pytest.mark.parametrize("family", ["llama", "gemma", "olmo2", "t5", "cohere"])
@pytest.mark.parametrize(("x", "weight"), [(torch.bfloat16, torch.float32), (torch.float32, torch.bfloat16)])
def test_a_norm_returns_the_dtype_that_stock_does(family, x, weight):
    norm = next(each for each in zoo.tiny(family).modules() if type(each).__name__.endswith("Norm"))
    assert ops_beside_stock(norm.to(weight), torch.randn(3, 5, len(norm.weight)).to(x), 2e-2)


@pytest.mark.parametrize(
    ("op", "body"),
    [
        ("silu_and_mul", "return self.c(self.b(x) * F.silu(self.a(x)))"),
        ("silu_and_mul", "g = self.a(x); return self.c(g * torch.sigmoid(g) * self.b(x))"),
        ("gelu_and_mul", "g, u = self.ab(x).chunk(2, dim=-1); return self.c(nn.functional.gelu(g) * u)"),
        ("gelu_tanh_and_mul", "return self.c(self.gelu(self.a(x)) * self.b(x))"),
        ("silu_and_mul", "u, g = self.ab(x).chunk(2, dim=-1); return self.c(self.silu(g) * u)"),
        ("silu_and_mul", "return self.c(self.b(x).clamp(-self.k, self.k) * self.silu(self.a(x) * self.k)) * self.k"),
        ("silu_and_mul", "u, g = self.ab(x).chunk(2, dim=-1); return self.c(torch.mul(self.silu(g), u))"),
        ("silu_and_mul", "u, g = self.ab(x).chunk(2, dim=-1); return self.c(self.silu(g).mul(u))"),
        ("silu_and_mul", "u, g = self.ab(x).chunk(2, dim=-1); return self.c(u.mul(self.silu(g)))"),
        (None, "u, g = self.a(x), self.b(x); return self.c(u if self.silu.inplace else self.silu(g) * u.clamp(0))"),
        (None, "g = self.a(x); return self.c(self.in_place(g) * g)"),
        (None, "g, u = self.ab(x).chunk(2, dim=1); return self.c(F.silu(g) * u)"),
        (None, "y = self.silu(self.a(x)); return self.c(y * self.b(x)) * self.c(y)"),
    ],
)
def test_other_spellings_of_an_mlp(native, op, body):
    mlp = an_mlp(body, gelu=nn.GELU("tanh"), silu=nn.SiLU(), in_place=nn.SiLU(inplace=True), k=0.4)
    mlp.c = nn.Linear(80, 24) if "dim=1" in body else mlp.c
    ops = ops_beside_stock(mlp.to(native.device), torch.randn(3, 6, 24, device=native.device))
    assert op in ops if op else not ops


RMS = "x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 0.5) * self.w"


@pytest.mark.parametrize(
    "effect",
    [
        "seen.append(1)",
        "self.seen.append(1)",
        "self.last = x",
        "self.count.add_(1)",
        "x[0] = 0",
        "x.view(-1).mul_(2)",
        "x.retain_grad()",
        "global calls; calls = 1",
        "import os",
        "print(x)",
        "torch.manual_seed(0)",
        "x = x + 1 if x.dtype is torch.float32 else x",
    ],
)
def test_a_forward_with_an_effect_is_left_alone_and_tracing_has_none(effect, capsys):
    norm = a_norm(f"{effect}; return {RMS}", {"seen": (seen := [])}, seen=[], count=torch.zeros(()))
    state = torch.get_rng_state()
    assert not tw.patch(norm).replaced
    assert not (seen or norm.seen or norm.count or hasattr(norm, "last") or capsys.readouterr().out)
    assert "calls" not in type(norm).forward.__globals__ and torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize(
    "effect",
    ["self.__class__.last = x", "Stats.last = x", "helper.last = x", "len(self.seen); self.seen.append(1)"],
)
def test_a_forward_that_keeps_something_elsewhere_is_left_alone(effect):
    names = {"Stats": type("Stats", (), {}), "helper": lambda: None}
    assert not tw.patch(a_norm(f"{effect}; return {RMS}", names, seen=[])).replaced


@pytest.mark.parametrize(
    "condition",
    [
        "isinstance(self.w, nn.Parameter)",
        "self.function == F.silu",
        "self.kind in (nn.SiLU, nn.GELU)",
        "self.function.__name__ == 'silu'",
        "hasattr(self.kind, 'forward')",
        "self.__class__.__name__ == 'Thing'",
        "x.is_cpu is True",
        "self.w.grad is None",
        "x.grad_fn is None",
        "(training := self.training) is True",
        "is_on(self.training)",
        "'namespace' in str(self.config)",
    ],
)
def test_a_stand_in_never_answers_for_itself(condition):
    attributes = {"function": F.silu, "kind": nn.SiLU, "config": types.SimpleNamespace()}
    norm = a_norm(f"y = {RMS}; return -y if {condition} else y", {"is_on": lambda flag: flag is True}, **attributes)
    assert not ops_beside_stock(norm, torch.randn(3, 24))


@pytest.mark.parametrize(
    ("condition", "value"),
    [
        ("self.extra is not None", 0.5),
        ("self.extra is not None", torch.ones(())),
        ("self.extra", types.SimpleNamespace()),
        ("getattr(self, 'extra', None) is not None", 3),
        ("is_given(self.extra)", torch.ones(())),
    ],
)
def test_an_attribute_that_becomes_none_later_is_noticed(condition, value):
    names = {"is_given": lambda value: value is not None}
    norm, x = a_norm(f"y = {RMS}; return y if {condition} else -y", names, extra=value), torch.randn(3, 24)
    assert tw.patch(norm).replaced
    before, norm.extra = norm(x), None
    torch.testing.assert_close(norm(x), -before)


def test_a_module_that_branches_on_a_numpy_number_is_left_alone():
    norm, x = a_norm(f"y = {RMS}; return -y if self.rate else y", rate=np.float64(0)), torch.randn(3, 24)
    assert not tw.patch(norm).replaced
    before, norm.rate = norm(x), np.float64(0.5)
    torch.testing.assert_close(norm(x), -before)


def test_properties_are_traced_and_not_run():
    def counted(self):
        self.reads += 1
        return 0.5

    body, x = f"return {RMS.replace('0.5', 'self.eps')}", torch.randn(3, 24)
    for getter in (property(counted), functools.cached_property(counted)):
        type(norm := a_norm(body, reads=0)).eps = getter
        getter.__set_name__(type(norm), "eps")
        assert not tw.patch(norm).replaced and norm.reads == 0
    norm = a_norm(body, {"__name__": __name__}, config=types.SimpleNamespace(eps=0.5))  # the compiler imports that
    type(norm).eps = property(lambda self: self.config.eps)
    assert ops_beside_stock(norm, x) == {"rms_norm"}
    stock = type(norm).forward
    tw.patch(norm)
    compiled = torch.compile(norm, fullgraph=True, backend="eager")
    for norm.config.eps in (0.5, 3.0):
        for each in (norm, compiled):
            torch.testing.assert_close(each(x), stock(norm, x))


@pytest.mark.parametrize(
    "body",
    [
        "for _ in range(60): x = x + self.b(self.silu(self.a(x)) * x)\n    return x if self.training else x.view(-1)",
        "for _ in range(2000): x = self.a(x)\n    return self.silu(x) * x",
        "while x.dim() < 4: x = x.unsqueeze(0)\n    return x",
    ],
)
def test_a_long_forward_is_left_alone(body):
    assert "" not in tw.patch(an_mlp(body, silu=nn.SiLU())).replaced


def test_a_norm_that_runs_as_written_sees_its_own_globals():
    norm, x = a_norm("return F.layer_norm(x, (24,), self.w, None, EPS)", {"EPS": 0.5}), torch.randn(3, 24)
    stock = type(norm).forward
    assert tw.patch(norm).replaced
    stock.__globals__["EPS"] = 3.0
    torch.testing.assert_close(norm(x), stock(norm, x))
    norm = a_norm("global last; last = x; return F.layer_norm(x, (24,))")
    names = type(norm).forward.__globals__
    tw.patch(norm)
    norm(x)
    assert names["last"] is x


def test_a_layer_that_takes_any_arguments_runs():
    stock, inputs = tiny(num_hidden_layers=1), batch()
    source = """
        def forward(self, x, *args, attention_mask=None, position_embeddings=None, position_ids=None,
                    past_key_values=None, cache=None, use_cache=None):
            x = x + self.self_attn(self.input_layernorm(x), position_embeddings=position_embeddings,
                                   attention_mask=attention_mask)[0]
            return x + self.mlp(self.post_attention_layernorm(x))
    """
    stock.model.layers[0].__class__ = type("Thing", (nn.Module,), {"forward": defined(source)})
    tw.patch(patched := copy.deepcopy(stock))
    assert_close_to(loss_and_gradients(patched, inputs), loss_and_gradients(stock, inputs), 1e-4)


def test_a_copy_may_begin_at_a_module_that_refers_to_its_owner():
    (stock, patched), inputs = twins(num_hidden_layers=1), batch()
    mlp = patched.model.layers[0].mlp
    mlp.owners = [patched]
    for copied in (copy.deepcopy(mlp), pickle.loads(pickle.dumps(mlp))):
        seen = tw.explain(loss_and_gradients, copied.owners[0], inputs)
        assert {"add_rms_norm", "linear_cross_entropy"} <= {call.op for call in seen.calls}
        assert_close_to(seen.result, loss_and_gradients(stock, inputs), 1e-4)


def test_a_helper_a_constant_or_a_flag_that_changes_later_is_noticed():
    body = "y = x * torch.rsqrt(square(x).mean(-1, True) + EPS); return y * self.w if self.scales else y"
    norm = a_norm(body, {"square": lambda x: x * x, "EPS": 0.5}, scales=True)
    stock, x, names = type(norm).forward, torch.randn(3, 24), type(norm).forward.__globals__
    tw.patch(norm)
    for place, name, value in [(names, "square", torch.abs), (names, "EPS", 2.0), (vars(norm), "scales", False)]:
        before = norm(x)
        with pytest.MonkeyPatch.context() as changing:
            changing.setitem(place, name, value)
            seen = tw.explain(norm, x)
            assert f"its {name} is" in str(seen) and torch.equal(seen.result, stock(norm, x))
            assert not torch.allclose(seen.result, before)
        assert ops_called(norm, x) == {"rms_norm"}


def test_a_flag_of_a_bypassed_module_that_changes_later_is_noticed():
    stock, inputs = tiny(num_hidden_layers=1), batch()
    layer = stock.model.layers[0]
    for module, old in [(layer.mlp, "down_proj"), (layer.input_layernorm, "self.weight")]:
        rewrite(module, f"return {old}", f"return ({old} if self.plain else -{old})")
        module.plain = True
    tw.patch(patched := copy.deepcopy(stock))
    assert {"silu_and_mul", "add_rms_norm"} <= ops_called(patched, **inputs)
    for name in ("mlp", "input_layernorm"):
        for model in (stock, patched):
            getattr(model.model.layers[0], name).plain = False
        assert_close_to(loss_and_gradients(patched, inputs), loss_and_gradients(stock, inputs), 1e-4)


def test_a_compiled_model_notices_a_replaced_helper(monkeypatch):
    (stock, patched), inputs = twins("gemma", num_hidden_layers=1), batch()
    torch.compiler.reset()
    patched.compile(fullgraph=True, backend="eager")
    before = patched(**inputs).loss
    monkeypatch.setattr(modeling_gemma.GemmaRMSNorm, "_norm", lambda self, x: x)
    torch.testing.assert_close(after := patched(**inputs).loss, stock(**inputs).loss)
    assert not torch.allclose(before, after)


def test_a_saved_model_is_recognised_again_where_it_is_loaded(monkeypatch):
    (stock, patched), inputs = twins("gemma", num_hidden_layers=1), batch()
    saved = pickle.dumps(patched)
    loaded = pickle.loads(saved)
    assert "rms_norm" in ops_called(loaded, **inputs)
    monkeypatch.setattr(modeling_gemma.GemmaRMSNorm, "_norm", lambda self, x: x)
    for model in (loaded, pickle.loads(saved)):
        assert_close_to(loss_and_gradients(model, inputs), loss_and_gradients(stock, inputs), 1e-4)


@pytest.mark.parametrize(
    "family", ["gpt_oss", "glm4", "lfm2", "jamba", "qwen3_next", "qwen2_5_vl", "gemma4_text", "llama4_text"]
)
def test_layers_that_call_their_parts_in_other_ways(native, family):
    stock = zoo.tiny(family, native.device)
    tw.patch(patched := copy.deepcopy(stock))
    seen = tw.explain(loss_and_gradients, patched, inputs := zoo.batch(stock))
    assert "add_rms_norm" in {call.op for call in seen.calls}
    assert_close_to(seen.result, loss_and_gradients(stock, inputs), 2e-3)


@pytest.mark.parametrize(
    ("old", "new", "is_llamas"),
    [
        ("", "", True),
        ("scaling=self.scaling", "scaling=self.scaling * 3", True),
        ("scaling=self.scaling", "scaling=-self.scaling", False),
        ("cos, sin)", "cos, -sin)", False),
        ("cos, sin)", "sin, cos)", False),
        ("self.v_proj(hidden_states)", "self.v_proj(-hidden_states)", False),
        ("self.v_proj(hidden_states)", "self.k_proj(hidden_states)", True),
        ("self.o_proj(attn_output)", "self.o_proj(attn_output if attention_mask is None else -attn_output)", False),
        ("scaling=self.scaling", "scaling=self.scaling, is_causal=False", False),
    ],
)
def test_the_decoding_step_stands_in_only_for_an_attention_that_it_equals(old, new, is_llamas):
    stock, ids = tiny().eval(), batch()["input_ids"]
    names = ("ALL_ATTENTION_FUNCTIONS", "apply_rotary_pos_emb", "eager_attention_forward")
    rewrite(stock.model.layers[1].self_attn, old, new, **{name: getattr(modeling_llama, name) for name in names})
    tw.patch(patched := copy.deepcopy(stock))
    options = {"max_new_tokens": 4, "min_new_tokens": 4, "output_logits": True, "return_dict_in_generate": True}
    seen = tw.explain(patched.generate, ids, **options)
    assert ("called the model's forward" not in str(seen)) is is_llamas
    assert_close_to(*({"logits": torch.stack(each.logits)} for each in (seen.result, stock.generate(ids, **options))))


def evaluated(expr, module, x):
    if not hasattr(expr, "op"):
        return expr
    if expr.op in ("input", "attribute"):
        return x if expr.op == "input" else getattr(module, *expr.args)
    args = [evaluated(each, module, x) for each in expr.args]
    if expr.op == "if":
        return args[1] if args[0] else args[2]
    options = {name: evaluated(value, module, x) for name, value in expr.options}
    return getattr(torch, expr.op)(torch.as_tensor(args[0]), *args[1:], **options)


FORMULAS = st.recursive(
    st.sampled_from(["x", "self.w", "(x * self.k)"]),
    lambda inner: st.one_of(
        st.builds("({} {} {})".format, inner, st.sampled_from("+-*"), inner),
        st.builds(str.format, st.sampled_from(["(2 - {})", "(-{})", "{}.square()", "torch.mean({}, -1, True)"]), inner),
        st.builds("({} if {} else {})".format, inner, st.sampled_from(["self.k > 1", "x.sum() > 0"]), inner),
    ),
    max_leaves=8,
)


@settings(max_examples=60, derandomize=True, deadline=None)
@given(FORMULAS, st.sampled_from([0.5, 2.0]), st.sampled_from([-1, 1]))
def test_a_trace_computes_what_the_code_does(formula, k, sign):
    module, x = a_norm(f"return {formula}", k=k), sign * torch.rand(3, 24)
    found = trace_forward(module, argument("x"), allow_effects=True)
    torch.testing.assert_close(evaluated(found.result, module, x), module(x))
