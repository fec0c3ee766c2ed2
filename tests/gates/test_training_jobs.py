"""The jobs of `tilewright bench training --train`, on a tiny shape. Nothing here depends on a time."""

import dataclasses
import functools
import inspect
import json
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers
import zoo
from tiny_models import SIZES

from tilewright._tools import cli, measure, workers
from tilewright._tools.training import command as training
from tilewright._tools.training import contenders as training_contenders
from tilewright._tools.training import jobs as training_jobs
from tilewright._tools.training import meter as training_meter
from tilewright._tools.training import passes as training_passes
from tilewright._tools.training import race as training_race
from tilewright._tools.training import trl as training_trl

with_trl = pytest.mark.skipif(
    torch.cuda.is_available(), reason="TRL 1.15's own head needs Triton's interpreter on a CPU"
)


@pytest.fixture
def bench(monkeypatch, capsys):
    config = SIZES | {"model_type": "llama", "vocab_size": 300, "intermediate_size": 128, "num_hidden_layers": 1}
    monkeypatch.setitem(training_jobs.SHAPES, "tiny", (config, (2, 16)))
    monkeypatch.setattr(workers, "quiet_process", lambda: ThreadPoolExecutor(1))  # another process has no such shape
    monkeypatch.setattr(measure, "free_memory", lambda: None)
    monkeypatch.setattr(measure, "copy_rate", lambda device: 1.0)

    def run(*arguments):
        status = cli.main(["bench", "training", "--device", "cpu", "--json", "--steps", "1", *arguments])
        out, errors = capsys.readouterr()
        return status, json.loads(out)["training"] if out else errors

    return run


@with_trl
def test_every_way_to_run_a_job_trains_on_the_same_tokens(bench):
    jobs = [f"tiny,lora,r4,short{more}" for more in ("", ",flat,ckpt", ",flat,sft", ",dpo")]
    status, result = bench("--dtype", "float32", "--train", *jobs)
    assert (status, result["failed"], result["skipped"]) == (0, {}, {})
    losses = [[result["jobs"][job][name]["last_loss"] for name in ("eager", "tilewright")] for job in jobs]
    torch.testing.assert_close(losses[:3], [[losses[0][0]] * 2] * 3, rtol=1e-4, atol=0)
    assert losses[3] == pytest.approx([0.693] * 2, abs=0.01)
    lengths = training_jobs.parse_job(jobs[0]).lengths()
    tokens = [sum(next(lengths)) for _ in range(2)][1]
    for figures in (each for contenders in result["jobs"].values() for each in contenders.values()):
        assert figures["tokens_per_second"] * figures["seconds"] == pytest.approx(tokens)
    assert training_race.format_result(result).count("×") == len(jobs)


@pytest.fixture
def qwen35(monkeypatch):
    sizes = {"vocab_size": 300, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 4, "head_dim": 32}
    config = training_jobs.SHAPES["qwen35-small"][0] | sizes | {"linear_key_head_dim": 8, "linear_value_head_dim": 8}
    monkeypatch.setitem(training_jobs.SHAPES, "qwen35-small", (config, (2, 16)))
    modeling = pytest.importorskip("transformers.models.qwen3_5.modeling_qwen3_5")
    names = dict(vars(modeling))
    yield config
    vars(modeling).update(names)  # a contender expects a process of its own


def test_a_job_says_what_ran_in_the_delta_nets(bench, qwen35):
    status, result = bench(
        "--train", job := "qwen35-small,float32,lora,r4,short", "--contenders", "tilewright", "eager"
    )
    ours, eager = result["jobs"][job].values()
    assert status == 0 and ours["last_loss"] == pytest.approx(eager["last_loss"], rel=1e-4)
    assert "eager's delta nets ran transformers' PyTorch code" in training_race.format_result(result)


@with_trl
def test_a_grpo_step_is_timed_with_its_rollouts(bench, monkeypatch):
    events, trainer = [], pytest.importorskip("trl").GRPOTrainer
    for kind, name in ((training_meter.Meter, "begin"), (training_meter.Meter, "end"), (trainer, "_generate")):
        method = getattr(kind, name)
        monkeypatch.setattr(kind, name, lambda *args, name=name, method=method: events.append(name) or method(*args))
    status, result = bench("--dtype", "float32", "--train", job := "tiny,lora,r4,grpo,b8,n3")
    assert (result["skipped"], events) == ({}, ["begin", "_generate", "end"] * 4)
    prompt = training_trl._grpo_rows(training_jobs.parse_job(job), 2)[1]["prompt"]
    for figures in result["jobs"][job].values():
        assert figures["tokens_per_second"] * figures["seconds"] == pytest.approx(8 * (len(prompt) + 3))
    assert (status, result["failed"], result["jobs"][job]["tilewright"]["loop"]) == (0, {}, "ours")


def test_an_nf4_job_trains_the_same_packed_model_as_bitsandbytes(bench, monkeypatch):
    pytest.importorskip("bitsandbytes")
    # With bitsandbytes' scales left in float32, as ours are, the two bases hold the same values.
    scheme = transformers.BitsAndBytesConfig
    initialise, unrounded = scheme.__init__, {"bnb_4bit_use_double_quant": False}
    monkeypatch.setattr(scheme, "__init__", lambda self, **options: initialise(self, **options | unrounded))
    train, weights = training_contenders._train, {}

    def watched(name, job, model, meter):
        weights[name] = type(model.get_decoder().layers[0].mlp.up_proj.base_layer.weight).__name__
        return train(name, job, model, meter)

    monkeypatch.setattr(training_contenders, "_train", watched)
    status, result = bench("--dtype", "float32", "--train", job := "tiny,lora,ckpt,nf4,packed")
    assert (status, weights) == (0, {"eager": "Params4bit", "tilewright": "PackedWeight"})
    theirs, ours = (result["jobs"][job][name]["last_loss"] for name in weights)
    assert ours == pytest.approx(theirs, rel=1e-5)


def test_float8_and_our_optimizer_are_for_our_contender_alone(bench, monkeypatch):
    tw, asked = training_contenders.tw, []
    for owner, name in ((tw, "patch"), (tw.optim, "AdamW")):
        real = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *args, real=real, **more: asked.append(more) or real(*args, **more))
    with zoo.float8_at_any_size():
        status, result = bench("--train", "tiny", "tiny,float8,adam8")
    assert (status, result["skipped"]) == (0, {})
    assert asked == [
        *({"precision": None}, {"max_grad_norm": 1.0, "state_bits": None}),
        *({"precision": "float8"}, {"max_grad_norm": 1.0, "state_bits": 8}),
    ]
    plain, coarse = ({name: each["last_loss"] for name, each in job.items()} for job in result["jobs"].values())
    assert coarse == {"eager": plain["eager"], "tilewright": pytest.approx(plain["eager"], rel=0.01)}


def test_torchao_takes_float8_jobs_with_its_layers_and_its_loss_compiled(bench, monkeypatch):
    float8 = pytest.importorskip("torchao.float8")
    monkeypatch.setattr(float8, "Float8LinearConfig", functools.partial(float8.Float8LinearConfig, emulate=True))
    train, converted, compiled = training_contenders._train, [], []
    monkeypatch.setattr(torch, "compile", lambda function: compiled.append(function) or function)

    def watched(name, job, model, meter):
        converted.extend(path for path, each in model.named_modules() if type(each).__name__ == "Float8Linear")
        return train(name, job, model, meter)

    monkeypatch.setattr(training_contenders, "_train", watched)
    status, result = bench("--train", "tiny", "tiny,float8", "--contenders", "eager", "torchao")
    assert (status, result["skipped"], list(result["jobs"]["tiny"])) == (0, {}, ["eager"])
    assert len(converted) == 7 and "lm_head" not in converted
    regions = [type(each.__self__).__name__ if inspect.ismethod(each) else each.__name__ for each in compiled]
    assert regions == ["LlamaDecoderLayer", "LlamaRMSNorm", "ForCausalLMLoss"]
    eager, theirs = (figures["last_loss"] for figures in result["jobs"]["tiny,float8"].values())
    assert theirs == pytest.approx(eager, rel=0.01)


def test_the_plain_step_takes_our_optimizer_too(bench, monkeypatch):
    optim, asked = training_contenders.tw.optim, []
    real = optim.AdamW
    monkeypatch.setattr(optim, "AdamW", lambda *args, **more: asked.append(more) or real(*args, **more))
    monkeypatch.setattr(training, "_generation_rate", lambda model, prompt: None)
    status, result = bench("--shape", "tiny", "--dtype", "float32")
    eager, ours = (step["last_loss"] for step in result["steps"].values())
    assert (status, asked) == (0, [{"max_grad_norm": 1.0, "state_bits": None}])
    assert ours == pytest.approx(eager, rel=1e-4)


@pytest.mark.parametrize("job", ["vit,b2", "vae,b1,channels_last"])
def test_a_pass_runs_the_same_model_stock_and_patched(bench, monkeypatch, job):
    pytest.importorskip("diffusers")
    shape, patched = job.partition(",")[0], []
    vit = {"hidden_size": 24, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1}
    small = vit if shape == "vit" else {"block_out_channels": (8,), "norm_num_groups": 2}
    monkeypatch.setitem(training_passes.PASSES, shape, dataclasses.replace(training_passes.PASSES[shape], config=small))
    patch = training_passes.tw.patch
    monkeypatch.setattr(training_passes.tw, "patch", lambda model: patched.append(patch(model)))
    status, result = bench("--dtype", "float32", "--train", job, "--contenders", "eager", "tilewright", "compile")
    eager, ours = (figures["last_loss"] for figures in result["jobs"][job].values())
    assert (status, len(patched), ours) == (0, 1, pytest.approx(eager, rel=1e-4))


def test_torchao_is_refused_without_a_job(bench):
    status, message = bench("--contenders", "torchao")
    assert (status, "float8 jobs only" in message) == (2, True)


def test_a_failure_of_ours_fails_the_command_and_loses_no_other_figure(bench, monkeypatch):
    monkeypatch.setattr(training_contenders.tw, "patch", lambda model, **options: 1 / 0)
    status, result = bench("--train", "tiny", "--contenders", "tilewright", "eager")
    assert (status, list(result["failed"]), list(result["jobs"]["tiny"])) == (1, ["tilewright on tiny"], ["eager"])


@pytest.mark.parametrize(
    ("job", "options", "fault"),
    [
        ("tiny,lora", {"skip": ("lora",)}, "no adapter ran on our kernels"),
        pytest.param("tiny,sft", {"skip": ("rms_norm",)}, "no norm ran on our kernels", marks=with_trl),
        ("tiny", {"logits": "keep"}, "no loss ran on our kernels"),
        ("tiny,float8", {}, "no float8 product ran on our kernels"),  # its products are too small
    ],
)
def test_a_job_fails_if_what_it_names_was_not_ours(bench, monkeypatch, job, options, fault):
    patch = training_contenders.tw.patch
    monkeypatch.setattr(training_contenders.tw, "patch", lambda model, **given: patch(model, **given | options))
    status, result = bench("--dtype", "float32", "--train", job, "--contenders", "tilewright")
    assert status == 1 and result["failed"][f"tilewright on {job}"].startswith(fault)


def test_a_job_fails_on_the_reference(bench, monkeypatch):
    def forced(*arguments):
        with training_contenders.tw.use_backend("reference"):
            return training_contenders.run_job(*arguments)

    monkeypatch.setattr(training_race, "run_job", forced)
    status, result = bench("--train", "tiny", "--contenders", "tilewright")
    assert status == 1 and "rms_norm ran on the reference" in result["failed"]["tilewright on tiny"]


@pytest.mark.parametrize(
    "job",
    [
        "2b",
        "1b,raged",
        "1b,r64",
        "1b,nf4",
        "1b,lora,packed",
        "1b,lora,dropout2",
        "1b,dpo,b3",
        "1b,b0",
        "1b,grpo,b4",
        "1b,grpo,dpo",
        "1b,n8",
        "1b,float8,sft",
        "1b,adam8,dpo",
        "qwen3-vl,ragged",
        "whisper,lora",
        "1b,channels_last",
    ],
)
def test_a_bad_job_is_refused(bench, job):
    status, message = bench("--train", job)
    assert (status, f"job {job}:" in message) == (2, True)


@pytest.mark.gpu
def test_only_compilations_after_the_tenth_step_count():
    import tilewright as tw

    meter = training_meter.Meter("cuda", 2, 10)
    with meter.running():
        for step in range(meter.steps):
            meter.begin()
            x = torch.ones(1, 1, 1, 94 if step < 11 else 98, device="cuda")  # widths that no other test rotates
            tw.rope(x, x, x[0], x[0])
            meter.end()
    assert set(meter.figures([1] * meter.steps, 0.0)["compiled_late"]) == {"tw_rope_rotate"}
    assert len(meter.compiled_late) <= 2  # a kernel that spills is compiled again


def test_an_image_job_trains_the_tower_too(bench, monkeypatch):
    config = training_jobs.IMAGE_SHAPES["qwen3-vl"][0]
    tower = {"depth": 1, "hidden_size": 64, "intermediate_size": 64, "num_heads": 2, "deepstack_visual_indexes": [0]}
    small = {
        "text_config": config["text_config"] | SIZES | {"num_hidden_layers": 1},
        "vision_config": config["vision_config"] | tower | {"out_hidden_size": 64, "patch_size": 4},
        "image_token_id": 200,
    }
    monkeypatch.setitem(training_jobs.IMAGE_SHAPES, "qwen3-vl", (config | small, (2, 16)))
    monkeypatch.setattr(training_jobs, "IMAGE_PATCHES", (4, 6))
    train, moved = training_contenders._train, []

    def watched(name, job, model, meter):
        before = (weight := model.model.visual.patch_embed.proj.weight).clone()
        figures = train(name, job, model, meter)
        moved.append((weight - before).abs().mean() > 5e-6)  # half a step of AdamW
        return figures

    monkeypatch.setattr(training_contenders, "_train", watched)
    status, result = bench("--dtype", "float32", "--train", "qwen3-vl")
    theirs, ours = (figures["last_loss"] for figures in result["jobs"]["qwen3-vl"].values())
    assert (status, moved, ours) == (0, [True, True], pytest.approx(theirs, rel=1e-4))


@pytest.mark.parametrize(("shape", "billions"), [("8b8", 2.80), ("oss", 4.45), ("gemma4", 4.63), ("qwen3-vl", 2.13)])
def test_a_shape_has_its_models_size(shape, billions):
    model = training_contenders.random_model(training_jobs.parse_job(shape).config, "meta", torch.bfloat16)
    assert model.num_parameters() / 1e9 == pytest.approx(billions, abs=0.01)
