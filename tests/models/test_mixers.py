"""Models with convolutions and gated delta nets, against stock."""

import copy
import functools
import inspect
import io
import itertools
import random
import sys
import types

import pytest
import torch
import transformers
import zoo
from tiny_models import CACHE, assert_close_to, loss_and_gradients, twins_of, with_lora
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from zoo_models import tiny_or_skip

import tilewright as tw

OPS = {"causal_conv1d", "gated_delta_rule", "gated_rms_norm"}
TOLERANCE = 5e-4
LEAK = "from one packed sequence into the next"


@functools.cache
def _made(kind, device, **config):
    return tiny_or_skip(kind, device, **config)


def twins(kind="qwen3_5_text", device="cpu", config=None, **options):
    return twins_of(copy.deepcopy(_made(kind, device, **config or {})), **options)


def mixer_of(model):
    return next(each for each in model.modules() if hasattr(each, "conv1d"))


def rows(model, *masks):
    """A batch from masks such as "0111"."""
    mask = torch.tensor([[int(flag) for flag in row] for row in masks], device=model.device)
    ids = torch.randint(3, 90, mask.shape, generator=torch.Generator().manual_seed(0)).to(model.device)
    predicted = (mask * mask.roll(1, 1)).bool()
    return {"input_ids": ids, "attention_mask": mask, "labels": ids.masked_fill(~predicted, -100), "use_cache": False}


def trained_alike(stock, patched, inputs, tolerance=TOLERANCE):
    seen = tw.explain(loss_and_gradients, patched, inputs)
    assert_close_to(seen.result, loss_and_gradients(stock, inputs), tolerance)
    return seen


def ops_of(seen):
    return {call.op for call in seen.calls}


def is_packed(seen):
    return "attention_varlen" in ops_of(seen)


@pytest.mark.parametrize("kind", ["qwen3_5_text", "qwen3_5_moe_text", "qwen3_5", "qwen3_next"])
def test_delta_nets_train_on_the_real_tokens(native, kind):
    stock, patched = twins(kind, native.device)
    seen = trained_alike(stock, patched, zoo.batch(stock))
    assert {(call.op, call.backend) for call in seen.calls if call.op in OPS} == {(op, native.backend) for op in OPS}
    assert is_packed(seen) and "add_rms_norm" in ops_of(seen) and not seen.notes


@pytest.mark.parametrize("kind", ["mamba", "jamba", "lfm2_moe"])
def test_other_mixers_get_the_convolution(native, kind):
    stock, patched = twins(kind, native.device)
    seen = trained_alike(stock, patched, zoo.batch(stock))
    assert {call.backend for call in seen.calls if call.op in OPS} == {native.backend}
    assert is_packed(seen) == (kind == "lfm2_moe")


def states_of(cache):
    layers = [layer for layer in cache.layers if hasattr(layer, "conv_states")]
    states = [
        (name, i, getattr(each, name)[0])
        for i, each in enumerate(layers)
        for name in ("conv_states", "recurrent_states")
    ]
    return {f"{name} {i}": state.clone() for name, i, state in states if state is not None}


@pytest.mark.parametrize("kind", ["qwen3_5_text", "qwen3_next", "mamba2"])
@torch.no_grad()
def test_a_cache_is_filled_and_continued_as_by_stock(native, kind):
    models = [model.eval() for model in twins(kind, native.device)]
    inputs, caches = (
        rows(models[0], "0" + "1" * 10, "1" * 11),
        [transformers.DynamicCache(config=each.config) for each in models],
    )
    name = "cache_params" if kind == "mamba2" and CACHE != "cache" else CACHE
    for start, end in itertools.pairwise((0, 2, 8, 9, 11)):  # fewer tokens than the convolution's width, and one
        call = {"input_ids": inputs["input_ids"][:, start:end], "use_cache": True}
        call |= {} if kind == "mamba2" else {"attention_mask": inputs["attention_mask"][:, :end]}
        theirs, ours = (tw.explain(model, **call, **{name: cache}) for model, cache in zip(models, caches, strict=True))
        assert "causal_conv1d" in ops_of(ours) and (kind == "mamba2" or ops_of(ours) >= OPS)
        results = (
            states_of(cache) | {"logits": seen.result.logits[:, -1]}
            for cache, seen in zip(caches[::-1], (ours, theirs), strict=True)
        )
        assert_close_to(*results, TOLERANCE)


@pytest.mark.parametrize(
    ("masks", "bias", "why"),
    [
        (("0001111", "1111100", "0000000", "0111110"), False, ""),
        (("1101111", "1111100"), False, "decay the state"),
        (("0001111", "1111100"), True, "through a bias"),
        (("1111111", "1111100"), True, ""),
    ],
)
def test_padding_stays_where_it_reaches_the_state(native, masks, bias, why):
    stock, patched = twins(device=native.device)
    for convolution in [mixer_of(each).conv1d for each in (stock, patched)] * bias:
        convolution.bias = torch.nn.Parameter(torch.ones_like(convolution.weight[:, 0, 0]))
    tw.patch(patched)
    seen = trained_alike(stock, patched, rows(stock, *masks))
    assert is_packed(seen) == (not why) and why in " ".join(seen.notes)


def test_a_pad_that_predicts_the_first_token():
    stock, patched = twins()
    inputs = rows(stock, "0001111", "1111100")
    inputs["labels"][0, 3] = 7
    assert is_packed(trained_alike(stock, patched, inputs))


def test_the_cache_of_a_training_call_has_the_state_after_each_row(native):
    stock, patched = twins(device=native.device, config={"use_cache": True})
    inputs = {name: x for name, x in rows(stock, "0001111", "0000000", "0000011").items() if name != "use_cache"}
    seen = tw.explain(patched, **inputs)
    ours, theirs = (states_of(each[CACHE]) for each in (seen.result, stock(**inputs)))
    for states in (ours, theirs):
        states["conv_states 0"] = states["conv_states 0"][:, :, 1:]  # no convolution reads the oldest input
    assert is_packed(seen) and seen.result[CACHE].get_seq_length() == 7
    assert_close_to(ours, theirs, TOLERANCE)


def packed(model, *lengths):
    """Rows of documents, with all that transformers' flattening collator gives."""
    positions = torch.stack([torch.cat([torch.arange(each) for each in row]) for row in lengths])
    ids = torch.randint(3, 90, positions.shape, generator=torch.Generator().manual_seed(0))
    boundaries = torch.tensor([0, *itertools.accumulate(itertools.chain(*lengths))], dtype=torch.int32)
    inputs = {"input_ids": ids, "labels": ids.masked_fill(positions == 0, -100), "position_ids": positions}
    inputs |= {"seq_idx": (positions == 0).cumsum(1).int() - 1, "cu_seq_lens_q": boundaries}
    return {name: x.to(model.device) for name, x in inputs.items()}


def one_by_one(stock, inputs):
    """Each document in a row of its own."""
    lengths = inputs["cu_seq_lens_q"].diff().tolist()
    ids, labels = (
        torch.nn.utils.rnn.pad_sequence(inputs[name].flatten().split(lengths), True, filler)
        for name, filler in (("input_ids", 0), ("labels", -100))
    )
    return loss_and_gradients(stock, {"input_ids": ids, "labels": labels, "use_cache": False})


@pytest.mark.parametrize("kind", ["qwen3_5_text", "qwen3_next", "olmo_hybrid", "lfm2"])
def test_a_delta_net_does_not_leak_across_documents(native, kind):
    stock, patched = twins(kind, native.device)
    inputs = packed(stock, (5, 1, 70))
    expected = one_by_one(stock, inputs)
    for padding, given in itertools.product(("auto", "keep"), ((), ("seq_idx",), ("cu_seq_lens_q",))):
        tw.patch(patched, padding=padding)
        call = {name: inputs[name] for name in ("input_ids", "labels", "position_ids", *given)} | {"use_cache": False}
        seen = tw.explain(loss_and_gradients, patched, call)
        assert_close_to(seen.result, expected, TOLERANCE)
        assert is_packed(seen) == (padding == "auto") and LEAK not in " ".join(seen.notes)


@pytest.mark.parametrize("seed", range(4))
@torch.no_grad()
def test_a_mixer_keeps_apart_the_sequences_that_its_keywords_name(native, seed):
    rng, (stock, patched) = random.Random(seed), twins(device=native.device)
    keyword, count = [("cu_seq_lens_q", 1), ("seq_idx", 3)][seed % 2]
    edges = [[0, *sorted(rng.sample(range(1, 12), rng.randrange(1, 4))), 12] for _ in range(count)]
    inputs = packed(stock, *([b - a for a, b in itertools.pairwise(row)] for row in edges))
    x = torch.randn(count, 17, stock.config.hidden_size, generator=torch.Generator().manual_seed(seed)).to(
        native.device
    )
    (earlier, x), cache = x.split((5, 12), 1), transformers.DynamicCache(config=stock.config) if seed > 1 else None
    if cache is not None:  # each row's first sequence continues these
        mixer_of(patched)(earlier, cache)
    ours = mixer_of(patched)(x, cache, **{keyword: inputs[keyword]})
    for row, places in enumerate(edges):
        for start, end in itertools.pairwise(places):
            before = earlier[row, : 5 * (cache is not None and not start)]
            own = transformers.DynamicCache(config=stock.config)
            alone = mixer_of(stock)(torch.cat((before, x[row, start:end]))[None], own)[0, len(before) :]
            assert_close_to({"y": ours[row, start:end]}, {"y": alone}, TOLERANCE)
        if cache is not None:
            final, expected = (states_of(each)["recurrent_states 0"] for each in (cache, own))
            assert_close_to({"state": final[row]}, {"state": expected[0]}, TOLERANCE)


def test_boundaries_that_do_not_fit_are_refused():
    mixer, x = mixer_of(twins()[1]), torch.zeros(2, 6, zoo.sizes.WIDTH)
    with pytest.raises(ValueError, match="batch of 1"):
        mixer(x, cu_seq_lens_q=torch.tensor([0, 2, 12]))
    with pytest.raises(IndexError, match="cu_seqlens"):
        mixer(x[:1], cu_seq_lens_q=torch.tensor([0, 2, 12]))
    with pytest.raises(ValueError, match="seq_idx must have shape"):
        mixer(x, seq_idx=torch.zeros(2, 7))


@pytest.mark.parametrize(
    ("kind", "use_cache", "why"),
    [
        ("jamba", False, "may mix tokens in other ways"),
        ("mamba", False, "no causal backbone"),
        ("qwen4_text", False, "no causal backbone"),
        ("qwen3_5_text", True, "pass use_cache=False"),
    ],
)
@torch.no_grad()
def test_a_leak_that_we_cannot_stop_is_explained(kind, use_cache, why):
    stock, patched = twins(kind)
    for lengths in ((5, 4), (9,)):
        inputs = packed(patched, lengths)
        call = {"input_ids": inputs["input_ids"], "position_ids": inputs["position_ids"], "use_cache": use_cache}
        seen = tw.explain(patched, **call)
        assert [why in note for note in seen.notes if LEAK in note] == [True] * (len(lengths) - 1)
        assert_close_to({"logits": seen.result.logits}, {"logits": stock(**call).logits}, TOLERANCE)


@pytest.mark.parametrize(
    ("kind", "skip"), [("lfm2", ["causal_conv1d"]), ("qwen3_5_text", ["causal_conv1d", "gated_delta_rule"])]
)
@torch.no_grad()
def test_a_leak_through_a_mixer_that_is_skipped_is_explained(kind, skip):
    inputs = packed(patched := twins(kind, skip=skip)[1], (5, 4))
    seen = tw.explain(patched, inputs["input_ids"], position_ids=inputs["position_ids"], use_cache=False)
    assert LEAK in " ".join(seen.notes)


@pytest.mark.parametrize("kind", ["zamba", "bamba"])
@torch.no_grad()
def test_packed_rows_beside_another_scan_are_stocks_to_run_or_refuse(kind):
    stock, patched = twins(kind)
    call = {name: x for name, x in packed(stock, (5, 4)).items() if name != "labels"} | {"use_cache": False}
    try:
        expected = stock(**call).logits
    except ValueError:  # in newer releases
        with pytest.raises(ValueError, match="packed sequences"):
            patched(**call)
    else:
        assert_close_to({"logits": patched(**call).logits}, {"logits": expected}, TOLERANCE)


@pytest.mark.parametrize(("padding", "keyword"), [("auto", "seq_idx"), ("keep", "cu_seq_lens_q")])
def test_a_configs_cache_does_not_join_the_documents_that_a_call_names(padding, keyword):
    stock, patched = twins("qwen3_5", padding=padding)
    patched.config.get_text_config().use_cache = True  # as `Trainer` leaves it
    inputs = packed(stock, (5, 1, 7))
    inputs["input_ids"] += 40  # so none stands for an image
    call = {name: inputs[name] for name in ("input_ids", "labels", "position_ids", keyword)}
    seen = tw.explain(loss_and_gradients, patched, call)
    assert_close_to(seen.result, one_by_one(stock, inputs), TOLERANCE)
    assert LEAK not in " ".join(seen.notes) and patched(**call, use_cache=True)[CACHE].get_seq_length() == 13


@pytest.mark.parametrize("patch_first", [False, True])
def test_lora_with_checkpoints(native, patch_first):
    stock, patched = twins(device=native.device)
    if not patch_first:
        tw.unpatch(patched)
    for model in (stock, patched):
        model.gradient_checkpointing_enable({"use_reentrant": False})
    stock, patched = (with_lora(model, target_modules="all-linear") for model in (stock, patched))
    if not patch_first:
        tw.patch(patched)
    seen = trained_alike(stock, patched, rows(stock, "0001111", "1111100"))
    assert (
        is_packed(seen)
        and "lora_linear" in ops_of(seen)
        and not any("PEFT" in note or "fused" in note for note in seen.notes)
    )


def test_an_adapter_on_the_convolution_counts_as_much_as_in_stock():
    from peft import LoraConfig, get_peft_model

    stock = twins()[0]
    config = LoraConfig(r=mixer_of(stock).conv1d.groups, target_modules=["conv1d", "out_proj"], init_lora_weights=False)
    tw.patch(patched := copy.deepcopy(stock := get_peft_model(stock, config)))
    assert ops_of(trained_alike(stock, patched, rows(stock, "1111111", "1111100"))) >= OPS


def test_int8_weights(native):
    tw.quantize_model(patched := twins(device=native.device)[0], "int8")
    tw.dequantize_model(stock := copy.deepcopy(patched))
    tw.patch(patched)
    for name, weight in stock.named_parameters():
        weight.requires_grad_(patched.get_parameter(name).requires_grad)
    seen = trained_alike(stock, patched, rows(stock, "1111111", "1111100"))
    assert is_packed(seen) and ops_of(seen) >= OPS


@pytest.mark.parametrize("op", sorted(OPS))
def test_skip(op):
    stock, patched = twins(skip=[op])
    seen = trained_alike(stock, patched, rows(stock, "1111111", "1111100"))
    assert ops_of(seen) & OPS == OPS - {op}
    assert is_packed(seen) == (op == "gated_rms_norm")


def test_saved_whole_hooked_and_unpatched():
    (stock, patched), file, shapes = twins(), io.BytesIO(), []
    torch.save(patched, file)
    loaded, inputs = torch.load(io.BytesIO(file.getvalue()), weights_only=False), rows(stock, "1111111", "1111100")
    assert ops_of(trained_alike(stock, loaded, inputs)) >= OPS
    for model in (stock, loaded):
        for part in (mixer_of(model).in_proj_z, mixer_of(model).norm, mixer_of(model)):
            part.register_forward_hook(lambda module, args, y: shapes.append(y.shape) or 2 * y)
    assert ops_of(trained_alike(stock, loaded, inputs)) >= OPS and shapes[:3] == shapes[3:] and len(shapes) == 6
    tw.unpatch(loaded)
    assert not trained_alike(stock, loaded, inputs, 0).calls


@pytest.mark.parametrize(("kind", "lengths"), [("qwen3_5_text", [(3, 1, 4), (2, 6)]), ("lfm2", [(3, 1, 4)])])
def test_one_graph_that_keeps_documents_apart(kind, lengths):
    (stock, patched), graphs = twins(kind, config={"conv_bias": True} if kind == "lfm2" else None), []
    torch.compiler.reset()
    inputs = packed(stock, *lengths)
    call = {name: inputs[name] for name in ("input_ids", "labels", "position_ids")} | {"use_cache": False}
    # With fullgraph=True, the compiler would also take sizes that depend on values.
    ours = loss_and_gradients(torch.compile(patched, backend=lambda graph, _: graphs.append(graph) or graph), call)
    ours = {name.removeprefix("_orig_mod."): x for name, x in ours.items()}
    assert_close_to(ours, one_by_one(stock, inputs), TOLERANCE)
    assert len(graphs) == 1


def test_q_and_k_are_not_repeated_or_sliced():
    class Ops(TorchDispatchMode):
        def __torch_dispatch__(self, op, kinds, args, kwargs=None):
            calls.append((op.__name__, args))
            return op(*args, **kwargs or {})

    mixer, calls = mixer_of(twins()[1]), []
    with Ops():
        mixer(torch.randn(2, 7, mixer.hidden_size)).sum().backward()
    (q, _, v), *_ = (args[:3] for name, args in calls if name.startswith("gated_delta_rule"))
    assert 2 * q.shape[2] == v.shape[2]
    assert not [name for name, _ in calls if name.startswith(("slice_backward", "clone"))]


def remote_twins(*changes):
    """Their mixers come from a copy of the file, such as remote code has."""
    models = twins()[0], twins()[0]
    source = inspect.getsource(modeling := sys.modules[type(models[0]).__module__])
    source = source[source.index("class Qwen3_5RMSNormGated") : source.index("def rotate_half")]
    for old, new in changes:
        assert old in source
        source = source.replace(old, new)
    remote = types.ModuleType("remote")
    vars(remote).update(vars(modeling), __name__="remote")
    exec(source, vars(remote))
    zoo.without_libraries(remote)
    for layer in (each.model.layers[0] for each in models):
        weights, layer.linear_attn = layer.linear_attn.state_dict(), remote.Qwen3_5GatedDeltaNet(models[0].config, 0)
        layer.linear_attn.load_state_dict(weights)
    return models


@pytest.mark.parametrize(
    ("change", "lost", "why"),
    [
        (("", ""), "", ""),
        (("eps=1e-6)", "eps=1e-5)"), "gated_delta_rule", "computes something else"),
        (("decay = g  #", "decay = g.detach()  #"), "gated_delta_rule", "computes something else"),
        (("decay = g  #", "decay = kwargs.get('decay', g)  #"), "gated_delta_rule", "takes other arguments"),
        (
            ("ACT2FN[activation](out)", "ACT2FN[activation](out).clamp(max=7)"),
            "causal_conv1d",
            "computes something else",
        ),
        (('"causal_conv1d_fn", ', '"another", '), "causal_conv1d", "no kernel that transformers declares"),
        (("self.activation](gate", "self.activation](-gate"), "gated_rms_norm", "not one that we know"),
    ],
)
def test_a_copy_is_patched_and_a_changed_one_is_reported(change, lost, why):
    stock, patched = remote_twins(change)
    assert why in str(tw.patch(patched))
    seen = trained_alike(stock, patched, rows(stock, "1111111", "1111100"))
    assert ops_of(seen) & OPS == OPS - {lost}


def test_a_convolution_that_we_cannot_reach_keeps_the_padding():
    again = "def again(y):\n    return causal_conv1d_fn(y.mT, torch.ones(y.shape[2], 2)).mT\n"
    again += "def twice(y):\n    return again(y)\n\n\ndef l2norm("
    stock, patched = remote_twins(("def l2norm(", again), ("        return output\n", "        return twice(output)\n"))
    tw.patch(patched)
    assert not is_packed(trained_alike(stock, patched, rows(stock, "1111100", "1111111")))


@pytest.mark.parametrize("name", ["torch_chunk_gated_delta_rule", "causal_conv1d_fn", "l2norm"])
@pytest.mark.parametrize("patch_first", [False, True])
def test_a_users_replacement_runs(monkeypatch, name, patch_first):
    stock, patched = twins()
    theirs = getattr(modeling := sys.modules[type(stock).__module__], name)

    def doubled(x, *args, **kwargs):
        return theirs(x, *args, **kwargs) * 2 if name == "l2norm" else theirs(2 * x + 1, *args, **kwargs)

    monkeypatch.setattr(modeling, name, functools.wraps(inspect.unwrap(theirs), updated=())(doubled))
    said = "" if patch_first else str(tw.patch(patched))
    seen = trained_alike(stock, patched, rows(stock, "1111111", "1111100"))
    assert f"its {name} is wrapped or replaced" in " ".join(seen.notes) if patch_first else " stays: " in said


def test_a_hub_kernel_is_left_in_place():
    stock, patched = twins()
    if not hasattr(mixer_of(stock), "_kernel_funcs"):
        pytest.skip("this needs the kernels package")
    for function in (mixer_of(each)._kernel_funcs["causal_conv1d_fn"] for each in (stock, patched)):
        function.forward = types.MethodType(lambda self, x, *args, **kwargs: x.tanh(), function)
    seen = trained_alike(stock, patched, rows(stock, "1111111", "1111100"))
    assert "calls Hub kernels" in " ".join(seen.notes) and "use_kernels=False" in str(tw.patch(patched))


class InFloat64(TorchFunctionMode):
    """Stock code converts to float32 for its norms and its delta rule, whatever the model's dtype."""

    def __torch_function__(self, function, kinds, args=(), kwargs=None):
        def wide(value):
            return torch.float64 if value is torch.float32 else value

        function = torch.Tensor.double if function is torch.Tensor.float else function
        return function(*map(wide, args), **{name: wide(each) for name, each in (kwargs or {}).items()})


def test_a_dilated_convolution_in_a_method(native):
    """The decay is so strong that in float32, stock's own gradients of it are off by several percent."""
    ngrams = {"ple_layer_ids": [1], "ngram_vocab_size_base": 50, "heads_per_ngram": 2, "eos_token_id": 2}
    stock = tiny_or_skip("qwen4_exp_text", native.device, **ngrams)
    layer, inputs = stock.model.layers[0].ple, zoo.batch(stock)
    if "causal_conv1d_fn" not in inspect.unwrap(type(layer)._short_conv).__code__.co_names:
        pytest.skip("this transformers calls the convolution's module")
    tw.patch(patched := copy.deepcopy(stock))
    seen = tw.explain(loss_and_gradients, patched, inputs)
    stock.double().set_experts_implementation("eager")
    with InFloat64():
        exact = loss_and_gradients(stock, inputs)
    assert_close_to(seen.result, {name: x.float() for name, x in exact.items()}, TOLERANCE)
    assert layer.conv1d.dilation[0] > 1 and [call.op for call in seen.calls].count("causal_conv1d") == 2
