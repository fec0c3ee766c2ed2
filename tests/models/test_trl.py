"""TRL's trainers with the mixin and a patched model, against TRL alone. test_trainers.py has SFT's runs."""

import copy

import pytest
import torch
import zoo
from generating import OURS, which_ran
from tiny_models import assert_close_to, batch, tiny, twins, with_lora, word_tokenizer
from torch.nn.attention import SDPBackend, sdpa_kernel
from zoo_models import tiny_or_skip

import tilewright as tw
from tilewright._models.trl_heads import adopt_fused_head, summing
from tilewright.hf import TrainerMixin

trl, datasets = pytest.importorskip("trl"), pytest.importorskip("datasets")

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
ARGUMENTS = {
    "per_device_train_batch_size": 4,
    "max_steps": 2,
    "optim": "sgd",
    "learning_rate": 0.1,
    "logging_steps": 1,
    "save_strategy": "no",
    "report_to": "none",
    "disable_tqdm": True,
    "bf16": False,
    "use_cpu": DEVICE == "cpu",
}
ROLLOUTS = {"max_completion_length": 4, "temperature": 0.8}
ONLINE = ROLLOUTS | {"num_generations": 2, "beta": 0.1}
OUTPUTS = ("log_probs", "entropy", "log_sum_sq_probs", "mean_logits", "is_top1")


def texts(shift):
    return [
        " ".join(map(str, ids[: 2 + (i + shift) % 4 * 3].tolist())) + " "
        for i, ids in enumerate(batch(shape=(4, 12))["input_ids"])
    ]


def reward(completion_ids, **unused):
    return [float(sum(ids) % 7) for ids in completion_ids]


def train(name, model, folder, mixin, arguments, skip=(), late=False):
    """The trainer, what it logged, and what `explain` saw."""
    torch.manual_seed(2)
    columns, others = {"prompt": texts(0)}, {}
    if name == "DPO":
        columns |= {"chosen": texts(1), "rejected": texts(2)}
    elif name == "KTO":
        columns |= {"completion": texts(1), "label": [True, False, False, True]}
    elif name == "Distillation":
        others = {"teacher_model": tiny("gemma2", hidden_size=32)}
    else:
        others = {"reward_funcs": reward}
    if mixin and not late:
        tw.patch(model, skip=skip)
    kind = getattr(trl, f"{name}Trainer")
    kind = type(kind.__name__, (TrainerMixin, kind), {}) if mixin else kind
    config = getattr(trl, f"{name}Config")(str(folder), **ARGUMENTS | arguments)
    data = datasets.Dataset.from_dict(columns)
    trainer = kind(model=model, args=config, train_dataset=data, processing_class=word_tokenizer(), **others)
    if late:
        assert "only generate" in str(tw.patch(trainer.model))
    seen = tw.explain(trainer.train)
    steps = [entry for entry in trainer.state.log_history if "loss" in entry]
    logged = {(i, key): value for i, step in enumerate(steps) for key, value in step.items() if "time" not in key}
    return trainer, logged, seen


@pytest.mark.parametrize(
    ("name", "lora", "arguments"),
    [
        ("DPO", False, {"use_weighting": True}),
        ("DPO", True, {}),
        ("KTO", True, {}),
        ("GRPO", True, ONLINE),
        ("RLOO", False, ONLINE),
        ("Distillation", False, ROLLOUTS | {"beta": 0.5}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_trainer_logs_and_learns_as_alone(name, lora, arguments, tmp_path):
    tiny().save_pretrained(tmp_path)
    stock = type(tiny()).from_pretrained(tmp_path)
    stock = with_lora(stock, target_modules="all-linear") if lora else stock
    start, patched = copy.deepcopy(stock), copy.deepcopy(stock)
    _, expected, _ = train(name, stock, tmp_path, False, arguments)
    # Our loop would draw other rollouts from the same seed.
    trainer, logged, seen = train(name, patched, tmp_path, True, arguments, skip="generate")

    op = "linear_divergence" if name == "Distillation" else "linear_logprobs"
    backend = "triton" if DEVICE == "cuda" else "cpu"
    assert {(call.op, call.backend) for call in seen.calls} >= {(op, backend), ("attention_varlen", backend)}
    assert not [note for note in seen.notes if "TRL" in note]
    assert logged == pytest.approx(expected, rel=1e-3, abs=1e-4, nan_ok=True)

    def learned(model):
        before = dict(start.named_parameters())
        return torch.cat([(p.cpu() - before[key]).flatten() for key, p in model.named_parameters() if key in before])

    assert (learned(patched) - learned(stock)).norm() < 1e-3 * learned(stock).norm()
    if not lora:
        teachers = getattr(trainer, "teacher_models", None) or {None: getattr(trainer, "teacher_model", None)}
        other = teachers[None] or trainer.ref_model
        assert tw.explain(other, **batch(DEVICE)).calls


@pytest.mark.parametrize(("lora", "late"), [(False, False), (True, False), (False, True)])
def test_rollouts_run_in_our_loop(lora, late, tmp_path):
    model = with_lora(tiny(), target_modules="all-linear") if lora else tiny()
    arguments = ONLINE | {"beta": 0.0, "bf16": True, "gradient_checkpointing": True}
    _, logged, seen = train("GRPO", model, tmp_path, True, arguments, late=late)
    assert which_ran(seen) == OURS, seen.notes
    assert logged[1, "grad_norm"] > 0


def test_rollouts_of_a_delta_net_run_in_our_loop(tmp_path):
    model = with_lora(tiny_or_skip("qwen3_5_text", vocab_size=tiny().config.vocab_size), target_modules="all-linear")
    arguments = ONLINE | {"beta": 0.0, "bf16": True, "gradient_checkpointing": True}
    _, logged, seen = train("GRPO", model, tmp_path, True, arguments)
    assert which_ran(seen) == OURS, seen.notes
    assert logged[1, "grad_norm"] > 0


def with_heads(family, device, skip=(), **options):
    """A stock model with TRL's head, and a patched one with ours."""
    models = twins(family, device, patch={"skip": skip})
    for model in models:
        trl.trainer.utils.add_fused_lm_head(model, outputs=OUTPUTS, **options)
    adopt_fused_head(models[1])
    return models


@pytest.mark.parametrize("family", ["gemma2", "granite"])
@sdpa_kernel(SDPBackend.MATH)  # PyTorch's fused kernels differ on a token that sees no key
def test_the_fused_head_gives_trls_values_and_gradients(family):
    inputs, found = batch(DEVICE), []
    inputs["attention_mask"] = (inputs["labels"] != -100).long()  # so a masked token predicts the first label
    for model in with_heads(family, DEVICE, temperature=0.7):
        with torch.no_grad():
            inputs["labels"][1, 1::2] = model(inputs["input_ids"]).logits.argmax(-1)[1, :-1:2]
        seen = tw.explain(model, **inputs, fused_lm_head=True)
        (seen.result.log_probs.square().sum() + seen.result.entropy.sum()).backward()
        found.append({name: seen.result[name].float() for name in OUTPUTS} | {"head": model.lm_head.weight.grad})
    assert "linear_logprobs" in {call.op for call in seen.calls}
    assert seen.result.is_top1.dtype == torch.bool and found[0]["is_top1"].sum() >= 6
    assert_close_to(found[1], found[0], 1e-4)


@pytest.mark.parametrize("kind", ["cohere", "hyperclovax", "muse_glimmer", "qwen3_vl"])
def test_the_fused_head_has_the_models_own_scale_and_cap(kind):
    model = tiny_or_skip(kind, DEVICE)
    inputs = zoo.batch(model)
    expected = model(**inputs).loss
    tw.patch(model)
    trl.trainer.utils.add_fused_lm_head(model)
    adopt_fused_head(model)
    seen = tw.explain(model, **inputs, fused_lm_head=True)
    assert "linear_logprobs" in {call.op for call in seen.calls}
    torch.testing.assert_close(seen.result.loss, expected, rtol=1e-4, atol=0)


def test_what_we_do_not_serve_is_left_to_trl():
    stock, patched = with_heads("llama", DEVICE, skip=["linear_logprobs"])
    inputs = batch(DEVICE) | {"fused_lm_head": True}
    assert "named in skip" in str(tw.explain(patched, **inputs))
    if "score_log_probs" in trl.trainer.utils.FusedCausalLMOutput.__dataclass_fields__:
        tw.patch(patched)
        seen = tw.explain(patched, **(inputs := inputs | {"score_ids": inputs["input_ids"][..., None]}))
        assert "TRL's own head ran, since the call gives score_ids" in seen.notes
        torch.testing.assert_close(seen.result.score_log_probs, stock(**inputs).score_log_probs, atol=1e-4, rtol=0)


def test_a_sum_that_is_weighed_unevenly_is_not_silently_wrong():
    model = with_heads("llama", DEVICE)[1]
    with summing():
        model(**batch(DEVICE), fused_lm_head=True).log_probs.square().sum().backward()
    assert model.lm_head.weight.grad.isnan().any()


def test_a_batch_with_no_label_has_zero_gradients():
    model, inputs = with_heads("llama", DEVICE)[1], batch(DEVICE)
    with summing():
        model(inputs["input_ids"], labels=inputs["labels"].fill_(-100), fused_lm_head=True).loss.backward()
    assert not any(parameter.grad.any() for parameter in model.parameters())
