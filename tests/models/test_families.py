"""Every family that `tw.patch` knows, against the stock model."""

import copy

import pytest
import torch
from tiny_models import FAMILIES, assert_close_to, batch, loss_and_gradients, ops_called, tiny, twins

import tilewright as tw

_DENSE = {"rms_norm", "add_rms_norm", "rope", "attention", "silu_and_mul", "linear_cross_entropy"}
_GEMMA = _DENSE - {"silu_and_mul"} | {"gelu_tanh_and_mul"}
OPS = {
    "gemma": _GEMMA,
    "gemma2": _GEMMA - {"attention"},
    "gemma3_text": _GEMMA,
    "olmo2": _DENSE - {"add_rms_norm"},
    "gpt2": {"layer_norm", "attention", "linear_cross_entropy"},
    "mixtral": _DENSE - {"silu_and_mul"} | {"moe_swiglu"},
    "qwen3_moe": _DENSE | {"moe_swiglu"},
}
every_family = pytest.mark.parametrize("family", FAMILIES)
# The longer tests go to one family of each structure. These others differ from Llama only in options.
_LIKE_LLAMA = ("mistral", "qwen3", "smollm3")
every_kind = pytest.mark.parametrize("family", [family for family in FAMILIES if family not in _LIKE_LLAMA])


@every_family
def test_logits_loss_and_every_gradient(native, family):
    (stock, patched), inputs = twins(family, native.device), batch(native.device)
    left = tw.patch(patched).left
    assert not [reason for reason in left.values() if "vendor's product" not in reason]
    seen = tw.explain(loss_and_gradients, patched, inputs)
    assert {call.op for call in seen.calls} >= OPS.get(family, _DENSE)
    assert {call.backend for call in seen.calls} <= {native.backend, "vendor"}
    assert_close_to(seen.result, loss_and_gradients(stock, inputs), 5e-5)
    with torch.no_grad():
        ours, theirs = (model.eval()(**inputs) for model in (patched, stock))
    assert_close_to({"logits": ours.logits, "loss": ours.loss}, {"logits": theirs.logits, "loss": theirs.loss})


@pytest.mark.parametrize("family", ["llama", "qwen2"])
def test_generated_tokens_with_the_caches_own_sizes(native, family):
    stock, patched = (model.eval() for model in twins(family, native.device, output_router_logits=False))
    ids = batch(native.device)["input_ids"]
    ids[0, :5] = 0
    options = {"attention_mask": ids != 0, "max_new_tokens": 8, "min_new_tokens": 8, "do_sample": False}
    options |= {"return_dict_in_generate": True, "output_logits": True}
    assert "decode_step" in ops_called(patched.generate, ids, **options)
    ours, theirs = patched.generate(ids, **options), stock.generate(ids, **options)
    assert torch.equal(ours.sequences, theirs.sequences)
    torch.testing.assert_close(ours.logits, theirs.logits, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("family", [family for family in FAMILIES if family != "gpt2"])  # whose stock code reads values
@pytest.mark.parametrize("training", [True, False])
def test_the_meta_device_gives_stocks_shapes_and_dtypes(family, training):
    def layouts(model):
        results = loss_and_gradients(model.train(training), inputs) | {"logits": model(inputs["input_ids"]).logits}
        return {name: (result.shape, result.dtype, result.is_meta) for name, result in results.items()}

    # transformers 5.17's router loss reads values.
    (stock, patched), inputs = twins(family, "meta", torch.bfloat16, output_router_logits=False), batch("meta")
    assert layouts(patched) == layouts(stock)


@every_kind
def test_a_training_run_follows_stock(native, family):
    def train(model, clip):
        optimizer, losses = torch.optim.SGD(model.parameters(), lr=0.5), []
        for _ in range(6):
            losses.append(loss_and_gradients(model, inputs)["loss"])
            clip(model.parameters(), 1.0)
            optimizer.step()
        return torch.stack(losses)

    (stock, patched), inputs = twins(family, native.device), batch(native.device)
    expected = train(stock, torch.nn.utils.clip_grad_norm_)
    assert expected[-1] < 0.9 * expected[0]
    torch.testing.assert_close(train(patched, tw.clip_grad_norm_), expected, rtol=1e-3, atol=0)


@every_kind
@pytest.mark.parametrize("autocast", [False, True])
def test_bfloat16_keeps_the_stock_dtypes_and_accuracy(native, family, autocast):
    # With every expert chosen, rounding cannot change a token's route.
    routing = (
        {"num_experts_per_tok": 4, "experts_implementation": "eager"} if "moe_swiglu" in OPS.get(family, ()) else {}
    )
    stock, patched = twins(family, native.device, torch.float32 if autocast else torch.bfloat16, **routing)
    inputs = batch(native.device, (4, 16)) | {"use_cache": False}
    exact = loss_and_gradients(copy.deepcopy(stock).double(), inputs)
    with torch.autocast(native.device, torch.bfloat16, enabled=autocast):
        ours, theirs = loss_and_gradients(patched, inputs), loss_and_gradients(stock, inputs)
        assert dtypes_returned(patched, inputs) == dtypes_returned(stock, inputs)
    for name, result in ours.items():
        floor = torch.finfo(torch.bfloat16).eps * exact[name].norm() * (0.1 if name == "loss" else 1)
        assert (result - exact[name]).norm() <= 2 * (theirs[name] - exact[name]).norm() + floor, name


def dtypes_returned(model, inputs):
    dtypes = {}
    for name, module in model.named_modules():
        module.register_forward_hook(
            lambda module, args, output, name=name: dtypes.update(
                {name: (output if torch.is_tensor(output) else output[0]).dtype}
            )
        )
    model(**inputs)
    return dtypes


@pytest.mark.parametrize("family", ["gemma3_text", "phi3", "granite", "gpt2", "qwen3_moe"])
def test_compiles_with_no_graph_break(family):
    (stock, patched), inputs = twins(family), batch()
    # transformers itself breaks the graph to warn of GPT-2's unnamed loss, and to install its hooks on the routers.
    patched.loss_type = "ForCausalLM"
    patched(**inputs)
    torch.compiler.reset()
    patched.compile(fullgraph=True, backend="eager")
    seen = tw.explain(loss_and_gradients, patched, inputs)
    assert {call.op for call in seen.calls} >= OPS.get(family, _DENSE)
    assert_close_to(seen.result, loss_and_gradients(stock, inputs), 5e-5)


@pytest.mark.parametrize("family", ["mixtral", "qwen3_moe"])
def test_the_router_loss_is_kept(family):
    (stock, patched), inputs = twins(family), batch()
    ours, theirs = patched(**inputs), stock(**inputs)
    assert ours.logits is None
    torch.testing.assert_close((ours.aux_loss, ours.router_logits), (theirs.aux_loss, theirs.router_logits))
    assert ours.loss > patched(**inputs, output_router_logits=False).loss + 0.1


@pytest.mark.parametrize(
    ("family", "config"), [("phi3", {"resid_pdrop": 0.3}), ("mixtral", {"router_jitter_noise": 0.2})], ids=str
)
def test_noise_inside_a_layer_is_drawn_as_in_stock(family, config):
    results, inputs = [], batch()
    for model in twins(family, **config):
        torch.manual_seed(1)
        results.append(loss_and_gradients(model, inputs))
    assert_close_to(*results)


def test_gpt2s_transposed_products_and_cross_attention():
    stock, patched = twins("gpt2", hidden_size=128, add_cross_attention=True)
    inputs = batch() | {"encoder_hidden_states": torch.randn(2, 17, 128)}
    assert_close_to(loss_and_gradients(patched, inputs), loss_and_gradients(stock, inputs), 1e-4)


def test_parallel_experts_are_left_alone():
    model = tiny("mixtral")
    tw.patch(model)
    for layer in model.model.layers:
        layer.mlp.experts._is_expert_parallel = True
    assert "moe_swiglu" not in ops_called(model, **batch())


def test_a_subclass_with_its_own_norm_is_left_alone():
    stock, inputs = tiny("gemma"), batch()
    norm = stock.model.layers[0].post_attention_layernorm
    norm.__class__ = type("CentredNorm", (type(norm),), {"_norm": lambda self, x: x - x.mean(-1, keepdim=True)})
    patched = copy.deepcopy(stock)
    assert "_norm" in tw.patch(patched).left["model.layers.0.post_attention_layernorm"]
    assert_close_to(loss_and_gradients(patched, inputs), loss_and_gradients(stock, inputs))


def test_remote_code_with_the_same_names_is_left_alone():
    class LlamaRMSNorm(torch.nn.Module):
        def forward(self, hidden_states):
            return hidden_states

    assert "not one that we know" in tw.patch(LlamaRMSNorm()).left[""]


@pytest.mark.parametrize("family", ["llama", "gemma3_text", "phi3", "gpt2", "mixtral"])
def test_a_pass_without_gradients_has_the_same_bits(native, family):
    patched, ids = twins(family, native.device, torch.bfloat16)[1], batch(native.device)["input_ids"]
    with_gradients = patched(ids).logits
    with torch.inference_mode():
        assert torch.equal(patched.eval()(ids).logits, with_gradients)
