"""Layers with adapters as graphs. A CPU has no graphs, but takes the same padded path when it is made to."""

import copy
import gc
import weakref

import pytest
import torch
from tiny_models import after_backward, assert_close_to, batch, loss_and_gradients, tiny, twins_of, with_lora
from zoo_models import tiny_or_skip

import tilewright as tw
from tilewright._fused import small_batch
from tilewright._models import layer, small_batches

REPLAYED = 3  # the first call runs as it is, and the second is captured


@pytest.fixture(autouse=True)
def calls(monkeypatch):
    """The count of tokens in each forward of a layer that took this path."""
    seen, forward = [], small_batch._Call.forward
    monkeypatch.setattr(layer, "runs_graphs", lambda x: True)
    monkeypatch.setattr(small_batch, "padded_count", lambda tokens: -(-tokens // 32) * 32)
    monkeypatch.setattr(
        small_batch._Call, "forward", lambda *args: (seen.append(args[1].x.shape[:2].numel()), forward(*args))
    )
    return seen


def adapted_twins(family, device, **options):
    return twins_of(with_lora(tiny(family, device, use_cache=False), **{"target_modules": "all-linear"} | options))


def ragged(device, *lengths):
    inputs = batch(device, (len(lengths), max(lengths)))
    mask = torch.arange(max(lengths), device=device) < torch.tensor(lengths, device=device)[:, None]
    return inputs | {"attention_mask": mask.long(), "labels": inputs["labels"].masked_fill(~mask, -100)}


def assert_trains_alike(stock, patched, inputs, times=1):
    expected = loss_and_gradients(stock, inputs)
    for _ in range(times):
        assert_close_to(loss_and_gradients(patched, inputs), expected, 5e-5)


def graphs_of(model):
    return [
        graph
        for each in model.modules()
        if each in small_batches._graphs
        for graph in small_batches._graphs[each]._graphs
    ]


@pytest.mark.parametrize("family", ["llama", "qwen2", "qwen3", "smollm3", "gemma3_text", "phi3", "granite"])
def test_each_family_trains_as_stock_on_new_lengths(native, calls, family):
    stock, patched = adapted_twins(family, native.device)
    for lengths in [(13, 9, 8), (7, 13, 6), (9, 8, 9, 2)]:
        assert_trains_alike(stock, patched, ragged(native.device, *lengths))
    assert calls == [30, 30, 26, 26, 28, 28]
    assert len(graphs_of(patched)) == (4 if native.device == "cuda" else 0)


def test_left_padding_that_predicts_a_label(native, calls):
    inputs = batch(native.device, (3, 9))
    inputs["attention_mask"] = mask = ragged(native.device, 9, 4, 6)["attention_mask"].flip(1)
    inputs["labels"].masked_fill_(mask == 0, -100)
    assert_trains_alike(*adapted_twins("llama", native.device), inputs)
    assert calls == [21, 21]


@pytest.mark.parametrize("reentrant", [False, True])
def test_under_checkpointing_and_with_whole_rows(native, calls, reentrant):
    models = adapted_twins("llama", native.device)
    for model in models:
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
        model.enable_input_require_grads()
    assert_trains_alike(*models, batch(native.device), REPLAYED)
    assert len(calls) == 2 * REPLAYED * (1 + reentrant)
    (stock, patched), inputs = models, batch(native.device)
    patched.zero_grad()
    loss = tw.explain(patched, **inputs).result.loss  # the recomputation is not explained
    assert_close_to(after_backward(patched, loss), loss_and_gradients(stock, inputs), 5e-5)


def test_a_graph_follows_every_change_to_its_layer(native, calls):
    models, inputs = adapted_twins("llama", native.device), batch(native.device)

    def replace_weight(first):
        first.mlp.up_proj.base_layer.weight.data = first.mlp.up_proj.base_layer.weight.data * 2

    changes = [
        lambda first: first.mlp.up_proj.lora_B["default"].weight.data.mul_(3),
        replace_weight,
        lambda first: first.self_attn.q_proj.scaling.update(default=0.3),
        lambda first: setattr(first.self_attn, "scaling", 0.7),
        lambda first: setattr(first.input_layernorm, "variance_epsilon", 0.5),
        lambda first: first.post_attention_layernorm.weight.requires_grad_(),
        lambda first: first.self_attn.o_proj.enable_adapters(False),
        lambda first: first.mlp.act_fn.register_forward_hook(lambda module, args, output: output / 2),
    ]
    assert_trains_alike(*models, inputs, REPLAYED)
    for change in changes:
        for model in models:
            change(model.get_base_model().model.layers[0])
        calls.clear()
        assert_trains_alike(*models, inputs, times := REPLAYED if native.device == "cuda" else 1)
        assert len(calls) == times * (1 if change is changes[-1] else 2)


def test_two_forwards_before_their_backwards_and_a_parameters_hook(native, calls):
    models, batches = adapted_twins("llama", native.device), [ragged(native.device, 9, 4), ragged(native.device, 5, 11)]
    results = []
    for model in models:
        learned = {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
        next(iter(learned.values())).register_hook(lambda grad: grad * 2)
        for _ in range(REPLAYED):
            first, second = (model(**inputs).loss for inputs in batches)
            first.backward(retain_graph=True)
            (first + second).backward()
        results.append({name: parameter.grad for name, parameter in learned.items()})
    assert_close_to(*reversed(results), 5e-5)
    assert calls


def test_dropout_draws_anew_on_each_replay_and_again_in_the_backward(native, calls):
    model, inputs = adapted_twins("llama", native.device, lora_dropout=0.3)[1], batch(native.device)
    torch.manual_seed(5)
    first, *others = (loss_and_gradients(model, inputs) for _ in range(1 + REPLAYED))
    assert len({step["loss"].item() for step in (first, *others)}) == 1 + REPLAYED
    torch.manual_seed(5)
    assert_close_to(loss_and_gradients(model, inputs), first, 0)
    assert calls
    tw.patch(model, skip="graphs")
    torch.manual_seed(5)
    assert_close_to(loss_and_gradients(model, inputs), first, 5e-5)


def test_a_batch_that_overflowed_leaves_nothing_behind(native, calls):
    stock, patched = adapted_twins("llama", native.device)
    embeddings = torch.full((1, 30, 64), torch.nan, device=native.device)
    patched(inputs_embeds=embeddings, labels=batch(native.device, (1, 30))["labels"]).loss.backward()
    assert calls
    assert_trains_alike(stock, patched, batch(native.device))


def test_a_pass_without_gradients_gives_the_same_bits(native, calls):
    model, ids = adapted_twins("llama", native.device)[1], batch(native.device)["input_ids"]
    with torch.inference_mode():
        results = [model(ids).logits for _ in range(REPLAYED)]
    assert all(torch.equal(model(ids).logits, result) for result in results)
    assert len(calls) == 4 * REPLAYED


@pytest.mark.parametrize("change", [lambda weight: weight.mul_(2), lambda weight: setattr(weight, "data", weight[:2])])
def test_a_parameter_that_changed_before_the_backward_is_refused(native, change):
    model = adapted_twins("llama", native.device)[1]
    loss = model(**batch(native.device)).loss
    with torch.no_grad():
        change(model.get_base_model().model.layers[0].mlp.up_proj.base_layer.weight)
    with pytest.raises(RuntimeError, match="modified since the forward"):
        loss.backward()


def test_asking_for_hidden_states_before_a_recomputation(native, calls):
    (stock, patched), inputs = adapted_twins("llama", native.device), batch(native.device)
    patched.gradient_checkpointing_enable({"use_reentrant": False})
    loss = patched(**inputs).loss
    assert len(patched(**inputs, output_hidden_states=True).hidden_states) == 3
    assert_close_to(after_backward(patched, loss), loss_and_gradients(stock, inputs), 5e-5)
    assert_trains_alike(stock, patched, inputs)
    assert len(calls) == 6


def test_explain_says_why_there_is_no_graph(native):
    model = adapted_twins("llama", native.device)[1]
    assert "pass use_cache=False" in str(tw.explain(model, **batch(native.device), use_cache=True))


def test_a_graph_does_not_leave_out_an_attentions_gate(calls):
    tw.patch(model := with_lora(tiny_or_skip("qwen3_5_text", use_cache=False), target_modules="all-linear"))
    assert "a gate or another rotation" in str(tw.explain(model, **ragged("cpu", 9, 5)))
    assert not calls


@pytest.mark.filterwarnings("ignore:Anomaly Detection")
def test_under_anomaly_detection(native, calls):
    with torch.autograd.detect_anomaly():
        assert_trains_alike(*adapted_twins("llama", native.device), batch(native.device), REPLAYED)
    assert calls


@pytest.mark.parametrize("unpatch", [False, True])
def test_graphs_end_with_their_model_or_its_patch(native, unpatch):
    stock, patched = adapted_twins("llama", native.device)
    assert_trains_alike(stock, patched, batch(native.device), REPLAYED)
    alive = [weakref.ref(small_batches._graphs[patched.get_base_model().model.layers[0]].workspace)]
    if unpatch:
        tw.unpatch(patched)
    else:
        alive += [weakref.ref(each) for each in (*patched.modules(), *patched.parameters())]
        del patched
    gc.collect()
    assert not any(reference() is not None for reference in alive)


@pytest.mark.gpu
@pytest.mark.parametrize("lengths", [(300, 170), (2000, 1900, 150), (2000, 2000, 2000, 2000, 700)], ids=str)
@pytest.mark.parametrize("family", ["llama", "qwen2"])
def test_at_sizes_that_reach_the_large_kernels(monkeypatch, family, lengths):
    """The last is too large for a graph."""
    monkeypatch.undo()
    sizes = {"hidden_size": 1024, "intermediate_size": 4096, "num_attention_heads": 16, "num_key_value_heads": 4}
    base = tiny(family, "cuda", torch.bfloat16, use_cache=False, initializer_range=0.02, **sizes)
    stock, inputs = with_lora(base, target_modules="all-linear"), ragged("cuda", *lengths)
    tw.patch(patched := copy.deepcopy(stock), padding="drop")
    exact = loss_and_gradients(copy.deepcopy(stock).float(), inputs)
    with torch.autocast("cuda", torch.bfloat16):
        theirs, *ours = (loss_and_gradients(model, inputs) for model in (stock, *[patched] * REPLAYED))
    for name, value in exact.items():
        assert (ours[0][name] - value).norm() <= max(2 * (theirs[name] - value).norm(), 0.01 * value.norm()), name
    assert_close_to(ours[-1], ours[0], 0)
    assert len(graphs_of(patched)) == (4 if len(lengths) < 5 else 0)

    for name, parameter in patched.named_parameters():
        if "lora_B" in name:
            parameter.data.zero_()
    del inputs["labels"]
    policy = patched(**inputs).logits
    with torch.no_grad(), patched.disable_adapter():
        assert torch.equal(patched(**inputs).logits, policy)
