"""The loss without logits for each kind of head, and the full logits wherever a forward reads them."""

import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
import transformers
import zoo
from tiny_models import SIZES, assert_close_to, batch, tiny
from torch.utils.checkpoint import checkpoint
from transformers.modeling_outputs import CausalLMOutputWithPast
from zoo_models import tiny_or_skip

import tilewright as tw
from tilewright._models.head_reading import read_head

FUSED, V = "linear_cross_entropy", SIZES["vocab_size"]
KINDS = {
    "a factor": "cohere",
    "a factor and a cap": "muse_glimmer",
    "a cap in float32, in a module": "inkling2_text",
    "a padded vocabulary": "inkling_text",
    "image-text": "qwen3_vl",
    "image-text with a cap": "gemma4",
    "a nested language model": "llama4",
    "labels given to a nested model": "pix2struct",
    "logits after the image's": "git",
    "selected by the mask": "qwen2_audio",
    "CrossEntropyLoss": "t5",
    "a bias": "bart",
    "another name": "whisper",
    "behind a transform": "bert",
    "the masked-LM loss": "modernbert",
}


def twins_of(kind, *args, **config):
    stock = tiny_or_skip(kind, *args, **config)
    return stock, copy.deepcopy(stock)


def step(model, inputs):
    """The output, and its loss with all the gradients end to end, since some are zeros but for rounding."""
    model.zero_grad()
    output = model(**inputs)
    output["loss"].backward()
    gradients = [each.grad.flatten() for each in model.parameters() if each.grad is not None]
    return output, {"loss": output["loss"].detach(), "gradients": torch.cat(gradients)}


def compare(stock, patched, inputs, tolerance=1e-4):
    """What `explain` saw of the patched model, and the two outputs."""
    theirs, expected = step(stock, inputs)
    seen = tw.explain(step, patched, inputs)
    ours, found = seen.result
    assert_close_to(found, expected, tolerance)
    assert list(ours) == list(theirs)
    return seen, ours, theirs


def is_fused(seen):
    return FUSED in {call.op for call in seen.calls}


@pytest.mark.parametrize("kind", KINDS.values(), ids=KINDS)
def test_each_kind_of_head_gives_stocks_loss_without_logits(native, kind):
    stock, patched = twins_of(kind, native.device)
    report, inputs = tw.patch(patched), zoo.batch(stock)
    seen, ours, theirs = compare(stock, patched, inputs)
    assert ours.logits is None and FUSED in report.replaced[""] and "full logits," not in report.replaced[""]
    assert {call.backend for call in seen.calls if call.op == FUSED} - {"vendor"} == {native.backend}
    kept = patched(**inputs, skip_logits=False)
    assert_close_to({"loss": kept.loss, "logits": kept.logits}, {"loss": theirs.loss, "logits": theirs.logits}, 1e-4)


@pytest.mark.parametrize("kind", ["t5", "bart", "gemma3"])
@pytest.mark.parametrize("autocast", [False, True])
def test_the_loss_has_stocks_dtype_and_use_of_the_count(kind, autocast):
    stock, patched = twins_of(kind, "cpu", torch.float32 if autocast else torch.bfloat16)
    tw.patch(patched)
    inputs = zoo.batch(stock) | {"num_items_in_batch": torch.tensor(5)}
    with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
        ours, theirs = patched(**inputs), stock(**inputs)
    assert ours.logits is None
    torch.testing.assert_close(ours.loss, theirs.loss, rtol=2e-2, atol=0)


@pytest.mark.parametrize("kind", ["llama4", "m2m_100"])
def test_a_head_that_collects_outputs_still_does(kind):
    stock, patched = twins_of(kind)
    tw.patch(patched)
    inputs = zoo.batch(stock) | {"output_hidden_states": True}
    ours, theirs = patched(**inputs), stock(**inputs)
    assert list(ours) == list(theirs) and ours.logits is None
    assert patched(**inputs, return_dict=False)[1] is None


def test_a_hook_between_the_model_and_its_head_sees_the_logits():
    stock, patched = twins_of("bert")
    tw.patch(patched)
    for model in (stock, patched):
        model.cls.register_forward_hook(lambda module, args, logits: logits.flip(-1))
    seen, ours, _ = compare(stock, patched, zoo.batch(stock))
    assert "cls, which holds the head, is hooked" in str(seen) and ours.logits is not None


@pytest.mark.parametrize("kind", ["t5", "whisper", "qwen3_vl"])
def test_generated_tokens_are_stocks(kind):
    stock, patched = twins_of(kind)
    tw.patch(patched)
    inputs = zoo.prompts(stock) | {"max_new_tokens": 4, "do_sample": False}
    assert torch.equal(patched.eval().generate(**inputs), stock.eval().generate(**inputs))


@pytest.mark.parametrize("kind", ["bart", "bert", "cohere"])
def test_compiles_with_no_graph_break(kind):
    stock, patched = twins_of(kind)
    tw.patch(patched, skip=["linear", "layer_norm", "attention"])
    for model in (stock, patched):
        model.base_model.eval()  # in training, BART's layers branch on a random number
    torch.compiler.reset()
    patched.compile(fullgraph=True, backend="eager")
    seen, ours, _ = compare(stock, patched, zoo.batch(stock, padding=None) | {"use_cache": False})
    assert is_fused(seen) and ours.logits is None


def test_a_graph_break_before_the_head_changes_nothing():
    tw.patch(patched := copy.deepcopy(stock := tiny("gemma2")))
    torch.compiler.reset()
    patched.model.forward = torch.compiler.disable(patched.model.forward)
    patched.compile(backend="eager")
    seen, ours, _ = compare(stock, patched, batch())
    assert is_fused(seen) and ours.logits is None


# Remote code: Llama's backbone under a head of one's own.


def remote(finish, *, traceable=True, **config):
    """A stock model and a patched one. `finish(model, hidden, labels)` gives the loss and the logits."""

    class Remote(transformers.LlamaForCausalLM):
        def forward(self, input_ids=None, attention_mask=None, labels=None, **kwargs):
            if not traceable:
                import math  # noqa: F401
            hidden = self.model(input_ids=input_ids, attention_mask=attention_mask, **kwargs).last_hidden_state
            loss, logits = finish(self, hidden, labels)
            return CausalLMOutputWithPast(loss=loss, logits=logits)

    stock = tiny(num_hidden_layers=1, **config)
    stock.__class__, stock.offset = Remote, torch.nn.Parameter(torch.randn(V))
    patched = copy.deepcopy(stock)
    return stock, patched, tw.patch(patched)


def after(change):
    def finish(model, hidden, labels):
        logits = change(model, model.lm_head(hidden))
        return None if labels is None else model.loss_function(logits, labels, V), logits

    return finish


def taking(loss):
    def finish(model, hidden, labels):
        logits = model.lm_head(hidden)
        return loss(logits, labels), logits

    return finish


def scaled_in_place(model, logits):
    logits *= 3
    return logits


def masked(model, logits):
    logits[..., 1] = -5
    return logits


def changed_through_a_view(model, logits):
    copied, rows = logits * 2, logits.view(-1, V)
    rows.mul_(3)
    return logits + copied


def with_a_metric(model, logits):
    with torch.no_grad():
        model.best = logits.argmax(-1)
    return logits


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, logits):
        return 2 * logits

    @staticmethod
    def backward(ctx, gradient):
        return 2 * gradient


def shifted(logits, labels, **options):
    return F.cross_entropy(logits[:, :-1].contiguous().flatten(0, 1), labels[:, 1:].flatten(), **options)


DEFERRED = {
    "negated": after(lambda model, logits: -logits),
    "in place": after(scaled_in_place),
    "a negative cap": after(lambda model, logits: -2 * torch.tanh(logits / 0.5) / 3),
    "a learned bias": after(lambda model, logits: (model.offset + 2 * logits).float().tanh()),
    "a smoothed sum": taking(lambda *given: shifted(*given, reduction="sum", label_smoothing=0.2)),
    "for each token": taking(lambda *given: shifted(*given, reduction="none").square().mean()),
    "another ignore_index": taking(lambda logits, labels: shifted(logits, labels.clamp(min=7), ignore_index=7)),
}
COMPUTED = {
    "a constant": after(lambda model, logits: logits + 1.5),
    "two caps": after(lambda model, logits: (3 * logits.tanh()).tanh()),
    "a bias after the cap": after(lambda model, logits: logits.tanh() + model.offset),
    "a factor for each class": after(lambda model, logits: logits * model.offset),
    "masked": after(masked),
    "through a view": after(changed_through_a_view),
    "a metric": after(with_a_metric),
    "a z-loss": taking(lambda logits, labels: shifted(logits, labels) + logits.logsumexp(-1).square().mean()),
    "class weights": taking(lambda *given: shifted(*given, weight=torch.arange(V) / V)),
    "classes second": taking(lambda logits, labels: F.cross_entropy(logits.transpose(1, 2), labels)),
    "an autograd function": after(lambda model, logits: Doubled.apply(logits.tanh() * 2)),
}


@pytest.mark.parametrize("traceable", [True, False])
@pytest.mark.parametrize("name", DEFERRED)
def test_remote_code_gets_the_loss_without_logits(name, traceable):
    stock, patched, report = remote(DEFERRED[name], traceable=traceable)
    seen, ours, _ = compare(stock, patched, batch())
    assert is_fused(seen) and ours.logits is None
    assert FUSED in report.replaced[""] and ("if its forward reads them" in report.replaced[""]) != traceable


@pytest.mark.parametrize("traceable", [True, False])
@pytest.mark.parametrize("name", COMPUTED)
def test_a_forward_that_reads_its_logits_gets_them(name, traceable):
    stock, patched, report = remote(COMPUTED[name], traceable=traceable, tie_word_embeddings=True)
    seen, ours, theirs = compare(stock, patched, batch())
    assert type(ours.logits) is torch.Tensor
    assert_close_to({"logits": ours.logits}, {"logits": theirs.logits})
    assert "the full logits were computed, since the model's forward" in str(seen)
    assert "full logits" in report.replaced[""]
    assert hasattr(patched, "best") == hasattr(stock, "best")


def masking_in_place(model, hidden, labels):
    labels[:, 5:9] = -100
    labels[0, :4] = 7
    return after(lambda model, logits: logits)(model, hidden, labels)


def asking_for_classes(model, logits):
    logits = 2 * logits if isinstance(model.lm_head, torch.nn.Linear) else logits
    return 3 * logits if isinstance(model, transformers.LlamaForCausalLM) else logits


def checkpointing_the_head(model, hidden, labels):
    logits = checkpoint(model.lm_head, hidden, use_reentrant=True)
    return model.loss_function(logits, labels, V) + hidden.square().mean(), logits


@pytest.mark.parametrize("traceable", [True, False])
@pytest.mark.parametrize("finish", [masking_in_place, after(asking_for_classes), checkpointing_the_head])
def test_the_forward_cannot_tell_that_its_logits_are_deferred(finish, traceable):
    (stock, patched, _), inputs = remote(finish, traceable=traceable), batch()
    found, expected = (step(model, copy.deepcopy(inputs))[1] for model in (patched, stock))
    assert_close_to(found, expected, 1e-4)


def test_a_forward_that_asks_for_classes_gets_the_full_logits_when_compiled():
    stock, patched, report = remote(after(asking_for_classes))
    torch.compiler.reset()
    patched.compile(backend="eager", fullgraph=True)
    assert compare(stock, patched, batch())[1].logits is not None and "when compiled" in report.replaced[""]


def test_logits_that_are_read_outside_autocast_are_computed_under_it():
    def finish(model, hidden, labels):
        logits = model.lm_head(hidden.bfloat16())
        with torch.autocast("cpu", enabled=False):
            return logits.float().logsumexp(-1).mean(), logits

    (stock, patched, _), inputs = remote(finish, traceable=False), batch()
    with torch.autocast("cpu", torch.bfloat16):
        torch.testing.assert_close(patched(**inputs).loss, stock(**inputs).loss, rtol=2e-2, atol=0)


def test_logits_that_outlive_the_call_are_those_of_its_weights():
    kept, inputs = [], batch()
    for model in remote(after(lambda model, logits: kept.append(logits) or logits))[:2]:
        step(model, inputs)
        torch.optim.SGD(model.parameters(), lr=1).step()
    assert_close_to({"logits": kept[1] + 0}, {"logits": kept[0]}, 1e-4)


def test_shift_labels_alone_give_a_loss_only_if_the_forward_passes_them_on():
    inputs = batch()
    inputs["shift_labels"] = inputs.pop("labels")
    assert remote(after(lambda model, logits: logits))[1](**inputs).loss is None


def subclassed(kind):
    stock = tiny(num_hidden_layers=1)
    stock.__class__ = kind
    tw.patch(patched := copy.deepcopy(stock))
    return stock, patched


def test_what_a_subclass_adds_to_the_output_stays():
    class Adding(transformers.LlamaForCausalLM):
        def forward(self, input_ids=None, labels=None, **kwargs):
            output = super().forward(input_ids=input_ids, labels=labels, use_cache=False, **kwargs)
            output["perplexity"], output.tokens = output.loss.detach().exp(), labels.numel()
            return output

    _, ours, theirs = compare(*subclassed(Adding), batch())
    for each in (ours, pickle.loads(pickle.dumps(ours))):
        assert list(each) == list(type(each)(dict(each))) == ["loss", "logits", "perplexity"]
        assert each.logits is None and each.tokens == theirs.tokens
        torch.testing.assert_close(each.perplexity, theirs.perplexity, rtol=1e-4, atol=0)


def test_a_forward_may_call_the_model_and_name_its_base():
    class Base(transformers.LlamaForCausalLM):
        def forward(self, input_ids=None, labels=None, **kwargs):
            return super().forward(input_ids=input_ids, labels=labels, **kwargs)

    class Twice(Base):
        def forward(self, input_ids=None, labels=None, **kwargs):
            output = Base.forward(self, input_ids=input_ids, labels=labels, **kwargs)
            if labels is not None:
                output["loss"] = output.loss + self(input_ids.flip(1)).logits.square().mean()
            return output

    class Again(transformers.LlamaForCausalLM):
        def forward(self, input_ids=None, labels=None, **kwargs):
            output = super().forward(input_ids=input_ids, labels=labels, **kwargs)
            if labels is not None:
                output["loss"] = output.loss + self(input_ids.flip(1)).logits.square().mean()
            return output

    for kind in (Twice, Again):
        assert is_fused(compare(*subclassed(kind), batch())[0])


def test_a_positional_argument_is_not_taken_for_labels_that_are_given_by_name():
    class Passing(transformers.LlamaForCausalLM):
        def forward(self, *args, labels=None, **kwargs):
            return super().forward(*args, labels=labels, **kwargs)

    (stock, patched), (ids, labels) = subclassed(Passing), batch().values()
    ours, theirs = (model(ids, None, labels=labels) for model in (patched, stock))
    assert ours.logits is None
    torch.testing.assert_close(ours.loss, theirs.loss, rtol=1e-4, atol=0)


def test_a_subclass_may_call_its_base():
    class Penalised(transformers.LlamaForCausalLM):
        penalty = 0.0

        def forward(self, input_ids=None, labels=None, **kwargs):
            output = super().forward(input_ids=input_ids, labels=labels, **kwargs)
            if self.penalty:
                output["loss"] = output.loss + self.penalty * output.logits.square().mean()
            return output

    stock, patched = subclassed(Penalised)
    assert compare(stock, patched, batch())[1].logits is None
    stock.penalty = patched.penalty = 0.5
    assert compare(stock, patched, batch())[1].logits is not None


@pytest.mark.parametrize("seed", range(20))
def test_any_run_of_steps_gives_stocks_loss(seed):
    steps = [
        lambda model, x: x * 1.7,
        lambda model, x: x / -0.6,
        lambda model, x: x.tanh(),
        lambda model, x: x + model.offset[: x.shape[-1]],
        lambda model, x: x[..., : x.shape[-1] - 1],
        lambda model, x: x.reshape(-1, x.size(-1)),
        lambda model, x: x[1:] if len(x) > 2 else x[:1, ...],
        lambda model, x: x[torch.arange(len(x)) % 3 != 1],
        lambda model, x: x.float().contiguous(),
    ]
    chosen = torch.randint(len(steps), (5,), generator=torch.Generator().manual_seed(seed)).tolist()

    def finish(model, hidden, labels):
        logits = model.lm_head(hidden)
        for index in chosen:
            logits = steps[index](model, logits)
        rows = logits.reshape(-1, logits.shape[-1])
        return F.cross_entropy(rows, labels.flatten()[: len(rows)].remainder(V - 5)), logits

    seen = compare(*remote(finish, traceable=False)[:2], batch())[0]
    assert is_fused(seen) or 2 in chosen


@pytest.mark.parametrize(
    ("finish", "drops"),
    [
        (after(lambda model, logits: logits / 2), True),
        (lambda model, hidden, labels: after(lambda _, x: x)(model, hidden.roll(1, 1), labels), False),
        (lambda model, hidden, labels: (model.loss_function(model.lm_head(hidden), labels.roll(1, 0), V), None), False),
        (lambda model, x, labels: (model.loss_function(model.lm_head(x), labels, V) + x.square().mean(), None), False),
    ],
    ids=["plain", "moved tokens", "other labels", "a penalty on the hidden states"],
)
def test_padding_is_dropped_only_if_nothing_reads_it(finish, drops):
    inputs = batch() | {"attention_mask": (torch.arange(13) < torch.tensor([[13], [6]])).long()}
    inputs["labels"][1, 6:] = -100
    seen = compare(*remote(finish)[:2], inputs)[0]
    assert is_fused(seen) and ("attention_varlen" in {call.op for call in seen.calls}) == drops


def test_the_decoding_step_is_told_the_scale_and_cap_of_the_moment():
    tw.patch(model := tiny("gemma2", num_hidden_layers=2))
    assert read_head(model) == ("model", "lm_head", 1.0, 3.0)
    model.config.final_logit_softcapping = None
    assert read_head(model) == ("model", "lm_head", 1.0, None)
    model.config.final_logit_softcapping = 30.0
    assert read_head(model) == ("model", "lm_head", 1.0, 30.0)
    assert read_head(remote(DEFERRED["a negative cap"])[1])[2:] == pytest.approx((-0.75, 2 / 3))
    assert all(isinstance(read_head(remote(finish)[1]), str) for finish in (after(masked), COMPUTED["a constant"]))
