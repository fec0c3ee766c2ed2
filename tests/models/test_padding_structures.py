"""Padding is left out where the layers treat each token alike, whatever the family, and nowhere else."""

import copy
import inspect
import random

import pytest
import torch
import torch.nn.functional as F
import zoo
from tiny_models import SIZES, assert_close_to, loss_and_gradients, tiny
from torch import nn
from transformers.masking_utils import create_causal_mask
from transformers.modeling_outputs import BaseModelOutputWithPast
from transformers.models.llama import modeling_llama
from zoo_models import tiny_or_skip

import tilewright as tw
from tilewright._models.recognition.token_axes import Count, MixesError, per_token, result_of

WIDTH = SIZES["hidden_size"]
NO_CACHE = dict.fromkeys({"cache", "past_key_values"} & set(inspect.signature(create_causal_mask).parameters))


def run(stock, inputs, **options):
    """The report's notes, and the explanation of a training step that gives stock's results."""
    patched = copy.deepcopy(stock)
    report = tw.patch(patched, **options)
    seen = tw.explain(loss_and_gradients, patched, inputs)
    expected = loss_and_gradients(stock, inputs)
    largest = max(each.abs().max() for name, each in expected.items() if name != "loss")
    for name in [name for name, each in expected.items() if each.abs().max() < 1e-4 * largest]:  # as of a key's bias
        assert seen.result.pop(name).abs().max() < 2e-4 * largest
        del expected[name]
    assert_close_to(seen.result, expected, 5e-4)
    return " ".join(report.notes), seen


def rows_of_the_last_layer(model):
    """A list that gets the number of tokens in each call. It survives `deepcopy`."""
    rows = []

    def hook(module, args, kwargs):
        rows.append((args[0] if args else kwargs["hidden_states"]).shape[:2].numel())

    hook.__module__ = "transformers.utils.output_capturing"  # any other hook would keep the padding
    getattr(model.get_decoder(), "model", model.get_decoder()).layers[-1].register_forward_pre_hook(
        hook, with_kwargs=True
    )
    return rows


@pytest.mark.parametrize(
    ("model_type", "config"),
    [
        ("cohere2", {}),
        ("deepseek_v2", {}),  # one table of complex numbers
        ("deepseek_v3", {}),
        ("gpt_oss", {}),
        ("gemma4_text", {"global_head_dim": 32}),  # inputs for each layer, and shared keys
        ("smolvlm", {}),  # it makes the cache itself
        ("qwen3_vl", {}),  # it adds features between layers
    ],
)
def test_the_layers_get_the_real_tokens(native, model_type, config):
    stock = tiny_or_skip(model_type, native.device, **config)
    inputs, rows = zoo.batch(stock), rows_of_the_last_layer(stock)
    notes, seen = run(stock, inputs)
    assert rows == [inputs["attention_mask"].sum(), inputs["attention_mask"].numel()]
    assert {call.backend for call in seen.calls if call.op == "attention_varlen"} == {native.backend}
    assert "leave out masked tokens" in notes


def test_masks_that_a_wrapper_made_are_read(native):
    stock = tiny_or_skip("gemma3", native.device)
    inputs, rows = zoo.batch(stock), rows_of_the_last_layer(stock)
    assert "an image's tokens see each other" in " ".join(run(stock, inputs)[1].notes)
    run(stock, {name: inputs[name] for name in ("input_ids", "attention_mask", "labels")})
    assert rows[::2] == [inputs["attention_mask"].numel(), inputs["attention_mask"].sum()]


def test_a_hook_on_the_wrapper_sees_every_token():
    stock = tiny_or_skip("llava")
    inputs, rows = zoo.batch(stock), rows_of_the_last_layer(stock)
    stock.model.register_forward_hook(lambda *args: None)
    assert "LlavaModel has a hook" in run(stock, inputs)[0]
    assert rows[0] == inputs["attention_mask"].numel()


@pytest.mark.parametrize(
    ("model_type", "why"),
    [("llama4_text", "layers.0.self_attn"), ("doge", "layers.0.self_attn"), ("falcon_h1", "layers.0.mamba")],
)
def test_families_that_tell_tokens_apart_keep_their_padding(model_type, why):
    stock = tiny_or_skip(model_type)
    inputs, rows = zoo.batch(stock), rows_of_the_last_layer(stock)
    notes, seen = run(stock, inputs, padding="drop")
    assert rows[0] == inputs["attention_mask"].numel()
    assert why in notes
    assert why in " ".join(seen.notes)


def padded_batch():
    ids, mask = torch.randint(3, 200, (3, 9)), torch.arange(9) < torch.tensor([[9], [5], [4]])
    return {"input_ids": ids, "attention_mask": mask.long(), "labels": ids.masked_fill(~mask, -100)}


def around(function):
    class Around(nn.Module):
        def __init__(self, inner):
            super().__init__()
            self.inner = inner

        def forward(self, x):
            return function(self.inner(x))

    return Around


def with_capacity(x):
    chosen = (x.flatten(0, 1) > 0).long()
    return x * (chosen.cumsum(0) < 5).view_as(x)


@pytest.mark.parametrize(
    ("function", "mixes"),
    [
        (lambda x: x.softmax(-1) * x.unflatten(2, (4, -1)).transpose(1, 2).tanh().transpose(1, 2).flatten(2), False),
        (lambda x: x + x.roll(1, 1), True),
        (lambda x: x + F.pad(x, (0, 0, 1, -1)), True),
        (lambda x: x - x.mean(1, keepdim=True), True),
        (lambda x: x / x.abs().amax(), True),
        (lambda x: x * torch.arange(x.shape[1])[:, None], True),
        (lambda x: x / x.shape[1], True),
        (lambda x: x * 2 if x.shape[1] > 10 else x, True),
        (lambda x: x.transpose(1, 2).reshape(x.shape), True),
        (lambda x: x @ x.mT @ x, True),
        (with_capacity, True),
        (lambda x: x.view(-1, 4, x.shape[2] // 4).softmax(1).view_as(x), False),
        (lambda x: x.view(-1, 3, x.shape[2]).cumsum(1).view_as(x), True),  # groups of tokens
        (lambda x: x.view(x.shape[0], -1, 3 * WIDTH).softmax(2).view_as(x), True),
        (lambda x: x.view(-1, x.shape[2] * 3).softmax(1).view_as(x), True),
        (lambda x: x * F.dropout(x.new_ones(x.shape[0], 1, 1), 0.0), True),  # one draw for each row
    ],
)
def test_a_module_of_the_users_is_judged_by_what_it_does(function, mixes):
    stock = tiny()
    stock.model.layers[0].mlp = around(function)(stock.model.layers[0].mlp)
    rows = rows_of_the_last_layer(stock)
    notes, _ = run(stock, padded_batch(), padding="drop" if mixes else "auto")
    assert rows[0] == (27 if mixes else 18)
    assert ("layers.0.mlp" in notes) == mixes


class Rounding(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x / x.abs().max()

    @staticmethod
    def backward(ctx, gradient):
        return gradient


class ScaledByTheBatch(nn.Linear):
    def forward(self, x):
        return F.linear(Rounding.apply(x), self.weight)


class WithATable(nn.Linear):
    def __init__(self, *sizes):
        super().__init__(*sizes)
        self.table = nn.Parameter(torch.randn(9, self.out_features))

    def forward(self, x):
        return F.linear(x, self.weight, self.bias) + self.table


@pytest.mark.parametrize("kind", [ScaledByTheBatch, WithATable])
def test_a_linear_layer_of_the_users_is_not_taken_on_trust(kind, monkeypatch):
    stock = tiny()
    stock.model.layers[0].mlp.down_proj = layer = kind(SIZES["intermediate_size"], WIDTH)
    layer.bias.requires_grad_(kind is WithATable)
    rows = rows_of_the_last_layer(stock)
    assert "layers.0.mlp.down_proj" in run(stock, padded_batch())[0]
    assert rows[0] == 27

    tw.patch(stock)
    stock(**padded_batch())
    monkeypatch.delattr("tilewright._models.tracing.Tracer")  # a refusal is remembered too
    assert "down_proj" in " ".join(tw.explain(stock, **padded_batch()).notes)


def test_experts_with_a_loop_of_the_users():
    from transformers.integrations.moe import use_experts_implementation

    stock = tiny("mixtral", experts_implementation="eager")
    experts = stock.model.layers[0].mlp.experts

    @use_experts_implementation
    class Limited(type(experts)):
        def forward(self, hidden_states, top_k_index, top_k_weights):
            fits = (top_k_index == 0).cumsum(0) < 3
            gate, up = F.linear(hidden_states, self.gate_up_proj[0]).chunk(2, -1)
            return F.linear(gate * up, self.down_proj[0]) * (top_k_weights * fits).sum(1, keepdim=True)

    experts.__class__, rows = Limited, rows_of_the_last_layer(stock)
    assert "layers.0.mlp.experts" in run(stock, padded_batch())[0]
    assert rows[0] == 27


@pytest.mark.parametrize("mixes", [False, True])
def test_a_backbone_of_the_users_may_work_between_its_layers(mixes):
    def forward(self, input_ids=None, attention_mask=None, use_cache=None, **kwargs):
        x, places = self.embed_tokens(input_ids), torch.arange(input_ids.shape[1])[None]
        mask = create_causal_mask(config=self.config, inputs_embeds=x, attention_mask=attention_mask, **NO_CACHE)
        for layer in self.layers:
            x = layer(x, attention_mask=mask, position_embeddings=self.rotary_emb(x.new_empty(0), places))
            x = x.cumsum(1 if mixes else 2) * places[..., None]
        return BaseModelOutputWithPast(last_hidden_state=self.norm(x))

    stock = tiny(use_cache=False)
    stock.model.__class__ = type("Own", (modeling_llama.LlamaModel,), {"forward": forward})
    rows = rows_of_the_last_layer(stock)
    notes, _ = run(stock, padded_batch())
    assert rows[0] == (27 if mixes else 18), notes
    assert ("between its layers (cumsum)" in notes) == mixes


def random_step(draw, ndim):
    dim, other = draw.randrange(-ndim, ndim), draw.randrange(ndim)
    index = tuple(draw.choice([slice(None)] * 4 + [slice(1, None), 0]) for _ in range(draw.randint(1, ndim)))
    return draw.choice(
        [
            *[("transpose", (dim, other), {})] * 2,
            *[(op, (), {"dim": dim}) for op in ("softmax", "cumsum", "unsqueeze", "sum")],
            ("mean", (), {"dim": dim, "keepdim": True}),
            ("flatten", (), {"start_dim": other, "end_dim": min(other + 1, ndim - 1)}),
            ("unflatten", (dim, (2, -1)), {}),
            ("getitem", (index,), {}),
            ("repeat_interleave", (), {"repeats": 2, "dim": dim}),
            (
                "reshape",
                draw.choice([(-1, 4), (Count.BATCH, Count.LENGTH, -1), (Count.BATCH, 2, Count.LENGTH, -1)]),
                {},
            ),
        ]
    )


def test_what_the_rules_accept_gives_a_token_the_same_wherever_it_lies():
    def tokens_first(x, axes, count):
        dims = [axes.sizes.index(each) for each in Count if each in axes.sizes]
        return x.movedim(dims, list(range(len(dims)))).reshape(count, -1)

    def applied(x, steps):
        sizes = {Count.BATCH: x.shape[0], Count.LENGTH: x.shape[1]}
        for op, args, options in steps:
            args = [sizes[each] if isinstance(each, Count) else each for each in args]
            x = x[args[0]] if op == "getitem" else getattr(x, op)(*args, **options)
        return x

    draw, x, accepted = random.Random(0), torch.randn(3, 5, 8, dtype=torch.float64), 0
    for _ in range(3000):
        axes, steps = per_token(), []
        try:
            for _ in range(draw.randint(1, 4)):
                steps.append(step := random_step(draw, len(axes.sizes)))
                axes = result_of(step[0], (axes, *step[1]), step[2])
            alone = [tokens_first(applied(each.view(1, 1, 8), steps), axes, 1) for each in x.flatten(0, 1)]
        except (MixesError, RuntimeError, IndexError):  # refused, or it cannot run on one token
            continue
        torch.testing.assert_close(tokens_first(applied(x, steps), axes, 15), torch.cat(alone), msg=str(steps))
        accepted += 1
    assert accepted > 300
