"""The layers run on the real tokens only, and the results are stock's."""

import functools

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from tiny_models import FAMILIES, assert_close_to, batch, loss_and_gradients, ops_called, twins, with_lora
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

import tilewright as tw
from tilewright._models import padding
from tilewright._models.padding_layout import without_padding

# The windows are 6 long.
RIGHT = ["1111111111111", "1111111100000", "1000000000000"]
LEFT = ["0000111111111", "0000000000000", "0011111111000"]
HOLES = ["1101111001111", "0010100000000", "1111111111110"]


@pytest.fixture(autouse=True)
def by_the_formula():
    """What a token that sees no key gets differs between PyTorch's fused kernels."""
    with sdpa_kernel(SDPBackend.MATH):
        yield


def padded(rows, device="cpu"):
    """Every real token is a label, so the masked token before one predicts it."""
    mask = torch.tensor([[int(digit) for digit in row] for row in rows], device=device)
    ids = batch(device, mask.shape)["input_ids"]
    return {"input_ids": ids, "attention_mask": mask, "labels": ids.masked_fill(mask == 0, -100)}


def without_guesses(inputs):
    """No masked token predicts a label."""
    inputs["labels"][:, 1:].masked_fill_(inputs["attention_mask"][:, :-1] == 0, -100)
    return inputs


def count(rows):
    return "".join(rows).count("1")


def rows_run(model, inputs):
    """How many tokens the last norm got, and an explanation whose result is the loss and gradients."""
    backbone = next(module for module in model.modules() if hasattr(module, "ln_f") or hasattr(module, "norm"))
    norm = backbone.ln_f if hasattr(backbone, "ln_f") else backbone.norm
    seen = []

    def hook(module, args):
        seen.append(args[0].shape[:2].numel())

    hook.__module__ = "transformers.utils.output_capturing"  # any other hook would keep the padding
    with norm.register_forward_pre_hook(hook):
        explained = tw.explain(loss_and_gradients, model, inputs)
    return seen[0], explained


def check(stock, patched, inputs, tokens, note=""):
    ran, explained = rows_run(patched, inputs)
    assert ran == tokens
    assert_close_to(explained.result, loss_and_gradients(stock, inputs), 5e-5)
    varlen = {call.backend for call in explained.calls if call.op == "attention_varlen"}
    assert varlen == (set() if note else {"triton" if inputs["labels"].is_cuda else "cpu"})
    assert note in " ".join(explained.notes)


@pytest.mark.parametrize("family", FAMILIES)
def test_each_family(native, family):
    stock, patched = twins(family, native.device)
    inputs = padded(RIGHT + LEFT, native.device)
    if family == "gemma2":
        check(stock, patched, inputs, 6 * 13, 'the attention is "eager"; set that label to -100')
        check(stock, patched, without_guesses(inputs), count(RIGHT + LEFT))
    else:
        check(stock, patched, inputs, count(RIGHT + LEFT) + 2)  # two last pads predict their rows' first tokens


@functools.cache
def shared_twins(family):
    return twins(family)


@settings(max_examples=40)
@given(st.integers(0, 2**32), st.sampled_from(["llama", "mistral"]), st.sampled_from([0.2, 0.8]), st.booleans())
def test_any_mask_with_any_labels_and_positions(seed, family, density, guesses):
    torch.manual_seed(seed)
    inputs = padded(["".join(str(int(bit)) for bit in row) for row in torch.rand(3, 9) < density] + ["000001111"])
    inputs["position_ids"] = torch.randint(40, (4, 9))
    if not guesses:
        without_guesses(inputs)
    stock, patched = shared_twins(family)
    ran, explained = rows_run(patched, inputs)
    assert_close_to(explained.result, loss_and_gradients(stock, inputs), 5e-5)
    if family == "llama" and not guesses:
        assert ran == inputs["attention_mask"].sum()


def test_holes(native):
    check(*twins("llama", native.device), without_guesses(padded(HOLES, native.device)), count(HOLES))
    check(*twins(), padded(HOLES), 39, "a masked token after a real one predicts a label")
    check(*twins("qwen2"), without_guesses(padded(HOLES)), 39, "the sliding window counts")
    check(*twins("qwen2"), without_guesses(padded(HOLES[1:])), count(HOLES[1:]))


def test_a_rotation_that_depends_on_the_length_sees_the_padded_one():
    rope = {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 100.0}
    check(*twins(max_position_embeddings=4, rope_parameters=rope), padded(RIGHT[1:]), count(RIGHT[1:]))


@pytest.mark.filterwarnings("ignore:`gradient_checkpointing_enable` is deprecated")
@pytest.mark.parametrize("reentrant", [False, True])
def test_lora_under_checkpointing(native, reentrant):
    models = [with_lora(model, target_modules="all-linear") for model in twins("qwen2", native.device)]
    for model in models:
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
        model.enable_input_require_grads()
    check(*models, padded(LEFT, native.device), count(LEFT) + 2)


def test_pytorchs_checkpoint_wrappers_and_device_hooks_are_no_observers():
    from accelerate.hooks import AlignDevicesHook, add_hook_to_module
    from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

    models = twins(use_cache=False)
    for layers in (model.model.layers for model in models):
        layers[0] = checkpoint_wrapper(layers[0])
        add_hook_to_module(layers[1], AlignDevicesHook("cpu"))
    check(*models, padded(LEFT), count(LEFT) + 2)


def test_embeddings_get_their_gradients():
    inputs, gradients = padded(LEFT), []
    embeddings = torch.randn(*inputs.pop("input_ids").shape, 64, requires_grad=True)
    for model in twins("granite"):
        gradients += torch.autograd.grad(model(inputs_embeds=embeddings, **inputs).loss, embeddings)
    assert_close_to({"embeddings": gradients[1]}, {"embeddings": gradients[0]})


@pytest.mark.parametrize(("family", "skip"), [("mixtral", ()), ("gpt2", ()), ("mixtral", "attention")])
def test_drop_gives_zeros_even_where_the_layers_must_run_on_padding(native, family, skip):
    stock, patched = (model.eval() for model in twins(family, native.device, patch={"padding": "drop", "skip": skip}))
    inputs = padded(LEFT, native.device) | {"use_cache": False, "output_hidden_states": True}
    real = inputs["attention_mask"].unsqueeze(2)
    del inputs["labels"]
    explained, expected = tw.explain(patched.base_model, **inputs), stock.base_model(**inputs)
    assert any(call.op == "attention_varlen" for call in explained.calls) == (not skip)
    for name in ["hidden_states", "router_logits"][: 1 + (family == "mixtral")]:
        masked = [(x.view(3, 13, -1) * real).view_as(x) for x in expected[name]]
        assert_close_to(dict(enumerate(explained.result[name])), dict(enumerate(masked)))
    first, *rest = patched.base_model(**inputs, return_dict=False)
    assert torch.equal(first, explained.result.last_hidden_state)
    assert len(rest) == len(expected) - 1


@pytest.mark.parametrize("options", [{"skip_logits": False}, {"output_hidden_states": True}, {"use_cache": True}])
def test_auto_keeps_what_the_call_returns(options):
    (stock, patched), inputs = twins(), padded(LEFT)
    ours = patched(**inputs | options)
    theirs = stock(**inputs | {name: value for name, value in options.items() if name != "skip_logits"})
    last = {"logits": lambda x: x.logits, "hidden_states": lambda x: x.hidden_states[-1]}
    last["cache"] = lambda x: x.past_key_values.layers[-1].keys
    (read,) = (read for name, read in last.items() if name in next(iter(options)))
    assert_close_to({"": read(ours)}, {"": read(theirs)})


@pytest.mark.parametrize("family", ["gpt2", "mixtral", "gemma3_text"])
@pytest.mark.filterwarnings("ignore:`past_key_values` is deprecated")
def test_the_default_cache_continues_as_stocks(family):
    models, inputs = twins(family), padded(RIGHT)
    assert "attention_varlen" in ops_called(models[1], **inputs)
    mask = torch.nn.functional.pad(inputs["attention_mask"], (0, 2), value=1)
    following = {"input_ids": inputs["input_ids"][:, :2], "attention_mask": mask, "output_router_logits": False}
    theirs, ours = (model(**following, past_key_values=model(**inputs).past_key_values).logits for model in models)
    assert_close_to({"": ours}, {"": theirs})
    assert models[1](**inputs, use_cache=False).past_key_values is None


@pytest.mark.parametrize("rows", [1, 3])
def test_rotary_tables_on_another_device(rows):
    from torch._subclasses import FakeTensorMode

    layout = without_padding(padded(RIGHT)["attention_mask"], None, None, torch.device("cpu"))
    with FakeTensorMode(allow_non_fake_inputs=True):  # it refuses mixed devices, as a GPU does
        assert layout.gather(torch.empty(rows, 13, 8, device="meta")).shape == (1, count(RIGHT), 8)


def test_a_checkpoint_of_the_whole_backbone():
    from torch.distributed import _composable

    (stock, patched), inputs = twins(use_cache=False), padded(LEFT)
    _composable.checkpoint(patched.model)
    assert_close_to(loss_and_gradients(patched, inputs), loss_and_gradients(stock, inputs), 5e-5)


def test_the_cache_and_the_report():
    (stock, patched), inputs = twins(), padded(LEFT)
    assert 'padding="keep"' in str(tw.patch(patched, padding="drop"))
    del inputs["labels"]
    assert patched.eval()(**inputs).past_key_values.get_seq_length() == 13
    prompts = padded(LEFT[:1]) | {"max_new_tokens": 3, "do_sample": False}
    del prompts["labels"]
    assert torch.equal(patched.generate(**prompts), stock.eval().generate(**prompts))
    with pytest.raises(ValueError, match="padding must be one of"):
        tw.patch(patched, padding=True)


@pytest.mark.parametrize("path", ["model", "model.layers.1", "model.layers.0.mlp.up_proj", "model.norm"])
@pytest.mark.parametrize("kind", ["hook", "wrapper"])
def test_observers_see_the_padded_batch_until_they_leave(path, kind):
    (stock, patched), inputs = twins(), padded(RIGHT)
    patched(**inputs)
    module = patched.get_submodule(path)
    if kind == "hook":
        undo = module.register_forward_hook(lambda *args: None).remove
    else:
        module.forward, undo = functools.partial(module.forward), lambda: delattr(module, "forward")
    check(stock, patched, inputs, 39, "has a hook" if kind == "hook" else "is wrapped")
    undo()
    check(stock, patched, inputs, count(RIGHT))


def test_a_hook_on_the_embeddings_sees_the_padded_batch_and_costs_nothing():
    models = twins()
    for model in models:  # as NEFTune's noise depends on the shape
        model.get_input_embeddings().register_forward_hook(lambda module, args, x: x + 1 / x.shape[1])
    check(*models, padded(RIGHT), count(RIGHT))


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("mode", ["auto", "keep"])
def test_dropping_holds_for_a_later_recomputation(native, mode, reentrant):
    (stock, patched), mask = twins("llama", native.device, patch={"padding": mode}), padded(LEFT)["attention_mask"]
    mask, x = mask.to(native.device), torch.randn(3, 13, 64, device=native.device, requires_grad=True)
    weights, results = torch.randn_like(x), []
    for model in (patched, stock):
        with padding.dropping(model):
            call = functools.partial(model.model, None, mask, None, None, use_cache=False)
            hidden = checkpoint(lambda x, call=call: call(x)[0], x, use_reentrant=reentrant)
        hidden = hidden * mask.unsqueeze(2) if model is stock and mode == "auto" else hidden
        x.grad = None
        (hidden * weights).sum().backward()
        results.append({"hidden": hidden, "gradient": x.grad})
    assert_close_to(*results)
    assert patched.model(inputs_embeds=x, attention_mask=mask)[0].all()


def test_packed_rows(native):
    positions = torch.tensor([[*range(9), *range(4)], [0, *range(10), 5, 6]], device=native.device)
    inputs = batch(native.device) | {"position_ids": positions}
    models = twins("qwen2", native.device)
    check(*models, inputs | {"use_cache": False}, 26)
    assert_close_to(*(loss_and_gradients(model, inputs) for model in models), 5e-5)  # stock ignores them with a cache


def test_padding_that_becomes_many_sequences(native):
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    stock, patched = twins("llama", native.device, **sizes)
    ids = batch(native.device, (1, 70_100))["input_ids"]
    positions = torch.nn.functional.pad(torch.arange(100, device=native.device), (0, 70_000)).unsqueeze(0)
    with torch.no_grad():
        ours = patched.model(ids, position_ids=positions, use_cache=False)[0]
        assert_close_to({"": ours[:, :100]}, {"": stock.model(ids[:, :100])[0]})
        assert_close_to({"": ours[0, -9:]}, {"": stock.model(ids[0, -9:, None])[0][:, 0]})


@pytest.mark.gpu
def test_a_step_synchronises_once():
    (_, patched), inputs = twins("llama", "cuda"), padded(LEFT, "cuda")
    del inputs["labels"]
    with padding.dropping(patched):
        patched.model(**inputs)[0].sum().backward()
        try:
            torch.cuda.set_sync_debug_mode("warn")
            with pytest.warns(UserWarning, match="synchronizing CUDA operation") as caught:
                patched.model(**inputs)[0].sum().backward()
        finally:
            torch.cuda.set_sync_debug_mode("default")
    assert sum("called a synchronizing" in str(each.message) for each in caught) == 1


def test_drop_gives_zeros_under_torch_compile():
    (stock, patched), inputs = twins(num_hidden_layers=1, patch={"padding": "drop"}), padded(LEFT)
    ids, mask = inputs["input_ids"], inputs["attention_mask"]
    with torch.no_grad():
        ours = torch.compile(patched.model, backend="eager", fullgraph=True)(ids, mask, use_cache=False)[0]
        assert_close_to({"": ours}, {"": stock.model(ids, mask)[0] * mask.unsqueeze(2)})
