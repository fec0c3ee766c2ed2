"""`generate` on models that are adapted, quantized, watched, changed, shared or interrupted."""

import copy
import functools
import gc
import inspect
import io
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers
from generating import FORWARD, OURS, THEIRS, assert_same, eval_twins, generate_alike, prompts, which_ran
from tiny_models import assert_close_to, packed_twins, tiny, with_lora, word_tokenizer

import tilewright as tw
from tilewright._fused import graphs
from tilewright._models import layer
from tilewright._models.generation import cache, methods, stepper, warming

LOGITS = {"return_dict_in_generate": True, "output_logits": True, "max_new_tokens": 4}
SAMPLED = {"max_new_tokens": 8, "do_sample": True}


@pytest.fixture
def llama(native):
    return *eval_twins(device=native.device), prompts(native.device)


def test_skip_and_unpatch(llama):
    stock, patched, inputs = llama
    patched.generate(**inputs, max_new_tokens=4)
    kept = weakref.ref(stepper._idle[patched][0])
    assert "generate" not in str(tw.patch(patched, skip="generate"))
    assert kept() is None
    generate_alike(stock, patched, inputs, FORWARD, "named in skip")
    tw.patch(patched, skip=["linear_cross_entropy", "cross_entropy", "graphs"], padding="keep")
    generate_alike(stock, patched, inputs, because="with their padding")
    tw.unpatch(patched)
    assert not tw.explain(patched.generate, **inputs, max_new_tokens=2).calls


def test_a_second_prompt_and_new_weights_meet_nothing_stale(llama):
    stock, patched, inputs = llama
    generate_alike(stock, patched, inputs, max_new_tokens=8)
    before, _ = generate_alike(stock, patched, other := prompts(patched.device), max_new_tokens=64)
    for model in (stock, patched):
        model.model.layers[1].mlp.down_proj.weight.data = model.model.layers[1].mlp.down_proj.weight * -3
    after, _ = generate_alike(stock, patched, other, max_new_tokens=8)
    assert not torch.equal(after, before[:, : after.shape[1]])


@pytest.mark.parametrize("patch_first", [False, True])
def test_adapters_as_they_are_at_each_call(native, patch_first):
    pytest.importorskip("peft")
    base, inputs = tiny(device=native.device), prompts(native.device)
    stock = with_lora(copy.deepcopy(base), target_modules="all-linear").eval()
    if patch_first:
        tw.patch(base)
    patched = with_lora(base, target_modules="all-linear").eval()
    if not patch_first:
        tw.patch(patched)
    before, _ = generate_alike(stock, patched, inputs, **LOGITS)
    for model in (stock, patched):
        for name, parameter in model.named_parameters():
            if "lora_B" in name:
                parameter.data.mul_(-2)
    after, _ = generate_alike(copy.deepcopy(stock).merge_and_unload(), patched, inputs, **LOGITS)
    assert not torch.equal(before.sequences, after.sequences)
    with stock.disable_adapter(), patched.disable_adapter():
        generate_alike(stock, patched, inputs, **LOGITS)
    generate_alike(stock, patched, inputs, FORWARD, adapter_names=["default", "__base__", "default"])


def test_an_adapters_dropout_spreads_the_logits_as_stocks_does(native):
    def logits(model, seed):
        torch.manual_seed(seed)
        ids, options = torch.full((200, 1), 5, device=native.device), {"output_logits": True, "max_new_tokens": 3}
        bias = {"sequence_bias": {(5,): 1e4}, "return_dict_in_generate": True}
        return torch.stack(model.generate(input_ids=ids, **options, **bias).logits)

    adapters = {"target_modules": ["v_proj", "down_proj", "lm_head"], "lora_dropout": 0.25, "lora_alpha": 4}
    stock, patched = (with_lora(each, **adapters).train() for each in eval_twins(device=native.device))
    seen = tw.explain(logits, patched, 0)
    assert which_ran(seen) == THEIRS
    ours, theirs = logits(patched, 0), logits(stock, 0)
    assert torch.equal(ours, seen.result)
    assert not torch.equal(ours, logits(patched, 1))
    spread = theirs.std(1).mean(1)
    torch.testing.assert_close(ours.std(1).mean(1), spread, rtol=0.1, atol=0)
    assert ((ours.mean(1) - theirs.mean(1)).abs().mean(1) < 0.2 * spread).all()


def test_dropout_in_the_prompts_keeps_to_the_seed_and_holds_off_captures(monkeypatch):
    pytest.importorskip("peft")
    model, inputs = with_lora(eval_twins()[1], lora_dropout=0.25).train(), prompts() | SAMPLED
    torch.manual_seed(0)
    later, drawing = model.generate(**inputs), []

    def warm_up(request):
        drawing.extend(graphs._drawing)
        warming.rehearse(request, request.decoder, [0, 1])

    monkeypatch.setattr(warming, "_PROMPTS", [(1, 8)])
    monkeypatch.setattr(warming, "_BATCHES", [1])
    monkeypatch.setattr(methods, "warm_up", warm_up)
    torch.manual_seed(0)
    assert torch.equal(model.generate(**inputs), later)
    assert drawing == [threading.get_ident()]


def test_prompt_tuning_is_pefts_to_run(llama):
    peft = pytest.importorskip("peft")
    *models, inputs = llama
    config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3)
    stock, patched = ((torch.manual_seed(1), peft.get_peft_model(model, config))[1].eval() for model in models)
    generate_alike(stock, patched, inputs, FORWARD, "prepare_inputs_for_generation", max_new_tokens=3)


@pytest.mark.parametrize(("family", "format"), [("llama", "int4"), ("qwen3", "nf4"), ("qwen3_moe", "int8")])
def test_quantized_models(native, family, format):
    dense, packed = packed_twins(family, native.device, format, config={"output_router_logits": False}, skip=())
    tw.patch(packed)
    generate_alike(dense.eval(), packed.eval(), prompts(native.device), **LOGITS)


def test_a_mixture_that_is_set_to_return_its_router_logits(native):
    stock, patched = eval_twins("mixtral", native.device)
    patched.config.output_router_logits = True
    generate_alike(stock, patched, prompts(native.device), **LOGITS)


@pytest.mark.parametrize(
    "path", ["", "model", "model.embed_tokens", "model.rotary_emb", "model.layers.1", "model.layers.0.mlp", "lm_head"]
)
@pytest.mark.parametrize("how", ["hook", "wrapper"])
def test_a_watched_module_is_called_for_each_token(llama, path, how):
    _, patched, inputs = llama
    module, calls = patched.get_submodule(path), []
    run = functools.partial(tw.explain, patched.generate, **inputs, max_new_tokens=3, min_new_tokens=3)
    assert which_ran(run()) == OURS
    if how == "hook":
        undo = module.register_forward_hook(lambda *args: calls.append(1)).remove
    else:
        inner, undo = module.forward, functools.partial(delattr, module, "forward")
        module.forward = functools.wraps(inner)(lambda *args, **kwargs: calls.append(1) or inner(*args, **kwargs))
    assert (which_ran(run()), len(calls)) == (FORWARD, 3)
    undo()
    assert which_ran(run()) == OURS


def test_a_class_with_its_own_loop_keeps_it(llama, monkeypatch):
    _, patched, inputs = llama
    monkeypatch.setattr(transformers.GenerationMixin, "_sample", lambda *args, **kwargs: "theirs")
    assert patched.generate(**inputs, max_new_tokens=2) == "theirs"


@pytest.mark.parametrize("order", [(0, 2), (0, 2, 1)], ids=["pruned", "swapped"])
def test_layers_that_were_moved(native, order):
    stock, patched = eval_twins(device=native.device, num_hidden_layers=3)
    for model in (stock, patched):
        model.model.layers = torch.nn.ModuleList(model.model.layers[i] for i in order)
    generate_alike(stock, patched, inputs := prompts(native.device), FORWARD, "layer_idx is 2; set it to 1", **LOGITS)
    for number, each in enumerate(patched.model.layers):
        each.self_attn.layer_idx = number
    generate_alike(stock, patched, inputs, **LOGITS)


@pytest.mark.parametrize(
    ("family", "path", "name"),
    [
        ("granite", "model", "embedding_multiplier"),
        ("gemma3_text", "model.embed_tokens", "embed_scale"),
        ("llama", "model.layers.1.self_attn", "scaling"),
    ],
)
def test_a_factor_that_is_no_number(native, family, path, name):
    stock, patched = eval_twins(family, native.device)
    for model in (stock, patched):
        factor = torch.tensor(0.3) if name == "scaling" else torch.linspace(1, 2, 64, device=native.device)
        setattr(model.get_submodule(path), name, factor)
    assert "generate calls the model's forward" in str(tw.patch(patched))
    generate_alike(stock, patched, prompts(native.device), FORWARD, **LOGITS)


def test_the_report_says_when_the_step_will_not_run():
    hooked, deeper, empty = tiny(), tiny("qwen2"), tiny().to("meta")
    hooked.register_forward_hook(lambda *args: None)
    deeper.model.layers.append(deeper.model.layers[0])
    deeper.config.num_hidden_layers += 1
    for model, why in ((hooked, "hooked"), (deeper, "cannot follow Qwen2Model"), (empty, "not yet loaded")):
        assert why in tw.patch(model).notes[-1]


def test_a_window_that_only_the_cache_has(llama):
    stock, patched, inputs = llama
    stock.config.sliding_window = patched.config.sliding_window = 3
    generate_alike(stock, patched, inputs, FORWARD, "window", cache_implementation="static", disable_compile=True)


def test_a_model_that_says_when_to_stop(llama):
    stock, patched, inputs = llama
    for model in (stock, patched):
        model._has_unfinished_sequences = lambda *args, **kwargs: False
    generate_alike(stock, patched, inputs, FORWARD, "_has_unfinished_sequences")


def test_gradients_through_generate_without_its_decorator():
    models, inputs = eval_twins(), prompts()
    for model in models:
        sum(inspect.unwrap(type(model).generate)(model, **inputs, **LOGITS).logits).square().mean().backward()
    theirs, ours = ({"gradient": model.model.layers[0].mlp.up_proj.weight.grad} for model in models)
    assert_close_to(ours, theirs, 1e-3)


def test_a_call_outlives_the_models_weights_and_its_patch(llama, monkeypatch):
    stock, patched, inputs = llama
    monkeypatch.setattr(cache, "GRAIN", 4)  # the step is bound again

    def unload(ids, scores):
        if ids.shape[1] == 13:
            tw.unpatch(patched)
            for parameter in patched.parameters():
                parameter.data = torch.zeros_like(parameter)
        return False

    options = inputs | LOGITS | {"max_new_tokens": 14}
    assert_same(patched.generate(**options, stopping_criteria=[unload]), stock.generate(**options))
    assert not patched.lm_head.weight.any()


def test_explain_does_not_advise_against_the_cache(llama, monkeypatch):
    pytest.importorskip("peft")
    _, model, inputs = llama
    tw.patch(model := with_lora(model).eval())
    monkeypatch.setattr(layer, "runs_graphs", lambda x: True)
    assert "as a graph" not in str(tw.explain(model.generate, **inputs, max_new_tokens=2))
    notes = " ".join(tw.explain(model.generate, **inputs, max_new_tokens=2, prefill_chunk_size=4).notes)
    assert "has a cache" in notes
    assert "use_cache" not in notes


def test_inference_mode_and_then_training(llama):
    stock, patched, inputs = llama
    with torch.inference_mode():
        generate_alike(stock, patched, inputs, **LOGITS)
    ours, _ = generate_alike(stock, patched, inputs)
    patched.train()(ours, labels=ours).loss.backward()


def test_training_mode_with_checkpointing(llama):
    stock, patched, inputs = llama
    patched.train().gradient_checkpointing_enable()
    patched.enable_input_require_grads()
    generate_alike(stock, patched, inputs, **LOGITS)


@pytest.mark.parametrize("through", ["autocast", "accelerate"])
def test_mixed_precision(llama, through):
    stock, patched, inputs = llama
    device = patched.device.type
    if through == "accelerate":
        operations = pytest.importorskip("accelerate.utils.operations")
        forward = operations.convert_outputs_to_fp32(torch.autocast(device, torch.bfloat16)(type(patched).forward))
        patched.forward = forward.__get__(patched)
    with torch.autocast(device, torch.bfloat16, enabled=through == "autocast"):
        assert which_ran(tw.explain(patched.generate, **inputs, **LOGITS)) == OURS
        ours = patched.generate(**inputs, **LOGITS, min_new_tokens=4)
    mask = torch.nn.functional.pad(inputs["attention_mask"], (0, 4), value=1)
    expected = stock(ours.sequences, mask, (mask.cumsum(1) - 1).clamp(0)).logits[:, -5:-1]
    logits = torch.stack(ours.logits, 1)
    assert torch.equal(logits, logits.bfloat16().float())
    assert (logits - expected).abs().max() < 0.04 * expected.abs().max()


def test_a_pipeline(llama):
    *models, _ = llama
    tokenizer = word_tokenizer()
    tokenizer.padding_side = "left"
    theirs, ours = (
        tw.explain(
            transformers.pipeline("text-generation", model, tokenizer=tokenizer, device=model.device),
            ["5 6 7", "8"],
            batch_size=2,
            max_new_tokens=5,
            do_sample=False,
        )
        for model in models
    )
    assert which_ran(ours) == OURS
    assert ours.result == theirs.result


def test_a_model_that_was_saved_whole_after_generating(llama):
    stock, patched, inputs = llama
    patched.generate(**inputs, max_new_tokens=4)
    torch.save(patched, file := io.BytesIO())
    file.seek(0)
    generate_alike(stock, torch.load(file, weights_only=False), inputs)


@pytest.mark.parametrize("error", [KeyboardInterrupt, torch.OutOfMemoryError])
@pytest.mark.parametrize("call", [1, 2])  # on a GPU, the second is captured
def test_an_interrupted_call_leaves_it_usable(llama, monkeypatch, error, call):
    stock, patched, inputs = llama
    bind, calls = stepper.bind_step, []

    def failing(*args):
        def step():
            real()
            calls.append(1)
            if len(calls) >= call:
                raise error

        real = bind(*args)
        return step

    with monkeypatch.context() as patches, pytest.raises(error):
        patches.setattr(stepper, "bind_step", failing)
        patched.generate(**inputs, max_new_tokens=6)
    generate_alike(stock, patched, inputs)
    assert patched.generate(**inputs, **SAMPLED).shape[1] > 9


def test_threads_share_a_model(llama, monkeypatch):
    stock, patched, _ = llama
    monkeypatch.setattr(cache, "GRAIN", 4)  # many captures
    jobs = [prompts(patched.device, lengths) | {"max_new_tokens": 20} for lengths in ((3,), (5, 2), (4, 4, 1))]
    jobs[2] |= {"do_sample": True, "top_k": 1, "no_repeat_ngram_size": 2}  # it draws from PyTorch's generator
    start = threading.Barrier(len(jobs), timeout=100)

    def run(job):
        start.wait()
        return [patched.generate(**job) for _ in range(2)]

    with ThreadPoolExecutor(len(jobs)) as pool:
        results = list(pool.map(run, jobs))
    for job, (first, second) in zip(jobs, results, strict=True):
        assert_same(first, stock.generate(**job))
        assert_same(second, first)


@pytest.mark.gpu
def test_steps_replay_from_a_graph_and_memory_stays_level(monkeypatch):
    (stock, patched), inputs, replays = eval_twins(device="cuda"), prompts("cuda"), []
    options, replay = inputs | {"max_new_tokens": 30, "min_new_tokens": 30}, torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: replays.append(1) or replay(graph))
    assert_same(patched.generate(**options), expected := stock.generate(**options))
    assert len(replays) == 28  # the prompt gives the first token, and the second is launched from Python

    def used():
        for _ in range(3):
            patched.generate(**options, do_sample=True)
        gc.collect()
        return torch.cuda.memory_allocated(), torch.cuda.memory_reserved()

    assert used() >= used()
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        assert_same(patched.generate(**options), expected)
    with tw.use_backend("reference"):  # which no graph can hold
        assert_same(patched.generate(**options), expected)
