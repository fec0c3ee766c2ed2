"""Once a model has taken a step, other lengths and batch sizes compile no kernel."""

import functools

import pytest
import torch
from tiny_models import tiny
from zoo_models import tiny_or_skip

import tilewright as tw
from tilewright._ops.attention import tuning
from tilewright._runtime import targets

triton = pytest.importorskip("triton")


@pytest.fixture
def specialisations(monkeypatch):
    """What Triton would compile for, by its own rules. No kernel is compiled or run."""
    from triton.backends.compiler import GPUTarget
    from triton.compiler import make_backend
    from triton.runtime.interpreter import InterpretedFunction
    from triton.runtime.jit import create_function_from_signature

    from tilewright._kernels.gpu import launch
    from tilewright._kernels.product import gpu_portable

    found = set()

    @functools.cache
    def binder(kernel):
        kernel = triton.JITFunction(kernel.fn, **kernel.kwargs) if isinstance(kernel, InterpretedFunction) else kernel
        return create_function_from_signature(kernel.signature, kernel.params, make_backend(GPUTarget("cuda", 90, 32)))

    def run(kernel, *args, grid, warmup, **options):
        if kernel.fn.__module__ != gpu_portable.__name__:
            found.add((kernel.fn.__name__, str(binder(kernel)(*args, **options)[1:])))

    monkeypatch.setattr(triton.JITFunction, "run", run)
    monkeypatch.setattr(triton.JITFunction, "__hash__", object.__hash__)  # Gluon's own refuses interpreted helpers
    monkeypatch.setattr(InterpretedFunction, "run", run)
    monkeypatch.setattr(launch, "without_spills", lambda kernel, arguments, constants: constants)
    # Only a forced back end gives the projections to these, which are tiled by size.
    monkeypatch.setattr(gpu_portable, "sum_partials", lambda *arguments: None)
    with targets.use_target(targets.TARGETS["sm90"]), tw.use_backend("triton"):
        yield found


@pytest.mark.parametrize(
    ("layout", "head_dim"),
    [("packed", 24), ("packed on Hopper", 64), ("full on Hopper", 24), ("padded", 64), ("dense mask", 24)],
)
def test_attention_rope_norms_and_gating(specialisations, monkeypatch, layout, head_dim):
    if "Hopper" in layout:
        monkeypatch.setattr(tuning, "HOPPER_FROM", 1)
    sizes = {"num_hidden_layers": 1, "num_attention_heads": 3, "num_key_value_heads": 1, "head_dim": head_dim}
    model = tiny("qwen3", dtype=torch.bfloat16, **sizes).model
    tw.patch(model, padding="drop" if "packed" in layout else "keep")
    after_the_first = None
    for rows, length in [(2, 301), (2, 304), (3, 264), (4, 512), (16, 258), (1, 1001)]:
        mask = torch.arange(length) < torch.arange(length - rows, length)[:, None]
        if layout == "dense mask":
            mask = mask[:, None, None].repeat(1, 1, length, 1)
        positions = torch.arange(length).repeat(rows, 1)
        ids = torch.ones_like(positions)
        model(ids, None if "full" in layout else mask, positions, use_cache=False)[0].sum().backward()
        after_the_first = after_the_first or set(specialisations)

    assert {name for name, _ in specialisations - after_the_first} == set()
    names = {name for name, _ in specialisations}
    assert names >= {"tw_rope_rotate", "tw_rms_norm_backward", "tw_sum_partials", "tw_gated_activation"}
    assert ("tw_attention_forward_hopper" if "Hopper" in layout else "tw_attention_forward") in names


def test_the_delta_rule(specialisations):
    from tilewright._ops.gated_delta.cases import Shape, sample
    from tilewright._testing.suite import Inputs

    def step(batch, tokens, heads, **options):
        inputs, options = sample(Shape(batch, tokens, 1, heads), **options)(Inputs(torch.bfloat16, "cpu"))
        tw.gated_delta_rule(*inputs, **options | {"return_state": False}).sum().backward()
        return set(specialisations)

    first = step(1, 70, 2, bounds=[0, 5, 70])
    assert sum("gated_delta" in name for name, _ in first) == 6
    assert step(1, 1, 1) == step(2, 64, 16, state=True) == step(3, 33, 3, normalize=False) == first


@pytest.mark.parametrize("packed", [False, True])
def test_the_convolution_and_the_gated_norm(specialisations, packed):
    weight, scales = torch.ones(64, 4, requires_grad=True), torch.ones(32, requires_grad=True)
    after_the_first = None
    for sequences, length in [(2, 301), (1, 1), (16, 16), (15, 1), (300, 7)]:
        projected = torch.ones(sequences, length, 128, requires_grad=True)
        projected = projected.flatten(0, 1)[None] if packed else projected
        cu_seqlens = torch.arange(sequences + 1) * length if packed else None
        x = tw.causal_conv1d(projected[..., :64], weight, activation="silu", cu_seqlens=cu_seqlens)
        y = tw.gated_rms_norm(x.unflatten(2, (2, 32)), projected[..., 64:].unflatten(2, (2, 32)), scales)
        y.backward(torch.ones_like(y))
        after_the_first = after_the_first or set(specialisations)
    assert specialisations == after_the_first
    assert {name for name, _ in specialisations} >= {"tw_causal_conv1d_backward", "tw_gated_rms_norm_backward"}


@pytest.mark.gpu
@pytest.mark.parametrize("format", [None, "int4"])
def test_the_first_generate_compiles_for_the_later_ones(monkeypatch, format):
    from tilewright._models.generation import warming

    monkeypatch.setattr(warming, "SMALLEST_HEAD", 0)
    sizes = {"hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 1, "max_position_embeddings": 4096}
    model = tiny("llama", "cuda", torch.bfloat16, **sizes).eval()
    if format:
        tw.quantize_model(model, format)
    tw.patch(model)

    def reply(rows, length, **options):
        ids = (3 + torch.arange(rows * length, device="cuda") % 199).view(rows, length)
        return model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=4, min_new_tokens=4, **options)

    first, compiled = reply(1, 20), []
    monkeypatch.setattr(triton.knobs.compilation, "listener", lambda *, src, **rest: compiled.append(src.name))
    for rows, length in [(1, 3), (5, 41), (32, 128), (70, 9), (1, 3001)]:
        reply(rows, length, do_sample=True)
    assert compiled == []
    assert torch.equal(reply(1, 20), first)


def rehearsed(model, monkeypatch):
    from tilewright._models.generation import methods, warming

    class RehearsedError(Exception):
        pass

    def rehearse(request):
        warming.rehearse(request, request.decoder, [0, 1])
        raise RehearsedError

    monkeypatch.setattr(methods, "warm_up", rehearse)
    tw.patch(model.eval())
    with pytest.raises(RehearsedError):
        model.generate(torch.tensor([[3, 4]]), max_new_tokens=3)
    monkeypatch.setattr(methods, "warm_up", lambda request: None)
    return model


def test_after_a_rehearsal_no_prompt_of_a_delta_net_needs_another_kernel(specialisations, monkeypatch):
    model = rehearsed(tiny_or_skip("qwen3_5_text", dtype=torch.bfloat16), monkeypatch)
    known = set(specialisations)
    assert {name for name, _ in known} >= {"tw_decode_recur", "tw_gated_delta_scan", "tw_causal_conv1d_forward"}
    for rows, length in [(1, 1), (1, 3), (8, 41), (1, 301)]:
        ids = (3 + torch.arange(rows * length) % 97).view(rows, length)
        model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=2, min_new_tokens=2)
    assert specialisations == known


def test_a_rehearsal_reaches_the_kernels_of_a_call(specialisations, monkeypatch):
    rehearsed(tiny("qwen3_moe", dtype=torch.bfloat16, output_router_logits=False), monkeypatch)
    expected = {"decode_vector", "decode_dense", "decode_join", "decode_route", "attention_forward", "experts_sort"}
    assert {name.removeprefix("tw_") for name, _ in specialisations} >= expected | {"next_tokens_advance"}


def test_the_choice_of_tokens(specialisations):
    from tilewright._fused.decoding.records import Rows
    from tilewright._ops.sample import Replies, Sampling, next_tokens

    def choose(batch, capacity, ends, sampling):
        def zeros(*shape, dtype=torch.int32):
            return torch.zeros(shape, dtype=dtype)

        rows = Rows(zeros(batch, dtype=torch.int64), zeros(batch), zeros(batch), zeros(batch))
        tokens, end_tokens, seed = (zeros(*shape, dtype=torch.int64) for shape in ((batch, capacity), (ends,), (2,)))
        replies = Replies(tokens, zeros(batch), zeros(batch), zeros(batch), end_tokens, seed)
        next_tokens(torch.zeros(batch, 5000), rows, replies, sampling)
        return set(specialisations)

    choose(3, 7, 2, Sampling(top_k=1))
    first = choose(3, 7, 2, Sampling(top_p=0.9))
    assert len(first) == 10
    assert choose(1, 1, 1, Sampling(temperature=0.5, top_k=5)) == first
    assert choose(16, 16, 16, Sampling(top_k=1000)) == first
    assert choose(32, 64, 0, Sampling(min_p=0.1)) == first
