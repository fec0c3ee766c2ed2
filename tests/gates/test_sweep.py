"""The gate over every model type, with faults planted for it to catch."""

import dataclasses
import re
import time

import pytest
import sweep
import sweep_goals
import sweep_page
import torch
import zoo
from sweep_type import COLUMNS, Outcome, sweep_type

import tilewright as tw
from tilewright._tools import workers

EVERYTHING = dict.fromkeys(COLUMNS, "yes")
NOT_IN_LLAMA = dict.fromkeys(("delta rule", "convolution", "tower"), "")


def outcome_with(monkeypatch, change, model_type="llama", dtype=torch.float32, **options):
    """`change` is given each model that the gate patches."""
    patch = tw.patch
    monkeypatch.setattr(tw, "patch", lambda model, **given: (patch(model, **given | options), change(model))[0])
    return sweep_type(model_type, "cpu", dtype)


def titles(outcome):
    return {fault.partition(":")[0] for fault in outcome.faults}


def test_llama_gets_everything(native):
    outcome = sweep_type("llama", native.device, torch.float32)
    assert (outcome.faults, outcome.unchecked, outcome.got) == ([], [], EVERYTHING | NOT_IN_LLAMA)


def test_what_is_skipped_is_not_counted(monkeypatch):
    skip = ["rms_norm", "add_rms_norm", "silu_and_mul", "rope", "attention", "linear_cross_entropy", "lora", "generate"]
    outcome = outcome_with(monkeypatch, id, skip=skip, padding="keep")
    assert (outcome.faults, outcome.got) == ([], dict.fromkeys(COLUMNS, "no") | NOT_IN_LLAMA | {"quantized": "yes"})


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("factor", [0, -1])
def test_one_wrong_gradient_is_caught(monkeypatch, factor, dtype):
    def spoil(model, args):
        if (weight := model.get_decoder().layers[0].input_layernorm.weight).requires_grad:
            weight.register_hook(lambda gradient: factor * gradient)

    outcome = outcome_with(monkeypatch, lambda model: model.register_forward_pre_hook(spoil), dtype=dtype)
    assert titles(outcome) == {"training", "training without padding", "long rows", "quantized"}
    assert "the gradient of model.layers.0.input_layernorm.weight is off by" in outcome.faults[0]


@pytest.mark.parametrize(
    ("model_type", "name", "unaffected"),
    [
        ("llama", "layers.1.mlp.down_proj", set()),
        ("qwen3_vl", "visual.blocks.0.attn.proj", {"training without padding"}),
    ],
)
def test_a_wrong_sign_is_caught_wherever_it_matters(monkeypatch, model_type, name, unaffected):
    def spoil(model):
        (module,) = [module for path, module in model.named_modules() if path.endswith(name)]
        module.register_forward_hook(lambda module, args, result: -result)

    everywhere = {"training", "training without padding", "long rows", "inference", "generating", "LoRA", "quantized"}
    assert titles(outcome_with(monkeypatch, spoil, model_type)) == everywhere - unaffected


def test_an_error_in_a_patched_model_is_a_fault(monkeypatch):
    outcome = outcome_with(monkeypatch, lambda model: setattr(model, "generate", lambda **options: 1 / 0))
    assert outcome.faults == ["generating: ZeroDivisionError: division by zero"]


def test_a_tiny_model_and_its_batch_are_the_same_each_time():
    state, (first, second) = torch.get_rng_state(), [zoo.tiny("gemma3") for _ in range(2)]
    torch.testing.assert_close(zoo.batch(first), zoo.batch(second), rtol=0, atol=0)
    torch.testing.assert_close(first.state_dict(), second.state_dict(), rtol=0, atol=0)
    assert torch.equal(torch.get_rng_state(), state)


def test_a_batch_marks_the_image_where_no_token_stands_for_it():
    inputs = zoo.batch(zoo.tiny("kosmos-2"), "left")
    assert inputs["attention_mask"][inputs["image_embeds_position_mask"].bool()].tolist() == [1] * 8


def test_a_large_model_is_never_allocated():
    with pytest.raises(ValueError, match=r"did not shrink.*embed_tokens"):
        zoo.tiny("llama", vocab_size=10**12)


def misbehaving(model_type, device, dtype, seconds):
    sweep.sweep_type = lambda *_: time.sleep(600) if model_type == "bert" else "fine"
    return IN_WORKER(model_type, device, dtype, seconds)


IN_WORKER = sweep._in_worker


def test_a_hang_costs_only_its_own_type(monkeypatch):
    monkeypatch.setattr(sweep, "_in_worker", misbehaving)
    results = sweep.run(["bert", "llama"], "cpu", torch.float32, jobs=1, seconds=1)
    assert (results["bert"].faults, results["llama"]) == (["the process died"], "fine")


@pytest.fixture
def passing():
    """Exactly as many types as must get everything."""
    kinds = dict.fromkeys([*sweep_goals.LIGER, *(f"text{i}" for i in range(80 - len(sweep_goals.LIGER)))], "language")
    kinds |= {f"image{i}": "image-text" for i in range(30)}
    found = {name: Outcome(kind, got=dict(EVERYTHING), structure=name[:4]) for name, kind in kinds.items()}
    return found | {"odd": Outcome("language", unbuilt="ValueError: no")}


@pytest.mark.parametrize(
    ("name", "change", "failure"),
    [
        ("text0", {"faults": ["training: off"]}, "text0: training: off"),
        ("text0", {"got": EVERYTHING | {"attention": "most"}}, "79 language types"),
        ("image0", {"got": EVERYTHING | {"MLP": "no"}}, "29 image-text types"),
        ("gpt_oss", {"got": EVERYTHING | {"loss": "no"}}, "lack our layers or loss: gpt_oss"),
        ("llava", {"got": {}, "unbuilt": "ValueError: no"}, "lack our layers or loss: llava"),
    ],
)
def test_a_missed_goal_fails_the_gate(passing, name, change, failure, tmp_path, capsys):
    arguments = ["--recorded", str(path := tmp_path / "sweep.json")]
    sweep.save(path, passing, whole=True)
    assert sweep.main(arguments) == 0
    sweep.save(path, passing | {name: dataclasses.replace(passing[name], **change)}, whole=True)
    assert sweep.main(arguments) == 1
    assert failure in capsys.readouterr().out


def test_ci_runs_one_type_of_each_structure_and_checks_its_row(passing, tmp_path, monkeypatch, capsys):
    passing["llama4"].got |= {"RoPE": "no", "tower": ""}
    sweep.save(results := tmp_path / "sweep.json", passing, whole=True)
    page = tmp_path / "models.md"
    assert sweep.main(["--recorded", str(results), "--write", str(page)]) == 0
    rows = sweep_page.bold_rows(page.read_text())
    assert {name for name in rows if name.startswith(("llam", "imag"))} == {"llama", "llama4", "image0"}
    assert page.read_text().endswith("odd.\n")

    monkeypatch.setattr(workers, "run_all", lambda function, tasks, *_, **__: [passing[task[0]] for task in tasks])
    assert sweep.main(["--check", str(page)]) == 0
    assert re.search("not run, .* lacks them: .*image0", capsys.readouterr().out)
    passing["llama4"].got["RoPE"] = "yes"
    assert sweep.main(["--check", str(page)]) == 1
    assert "llama4: the page is stale, so run `make models`: RoPE is yes, not no" in capsys.readouterr().out


def test_the_page_names_what_was_not_compared(passing):
    assert "Partly checked" not in sweep_page.page({"5": passing})
    passing["llama"].unchecked += ["generating: ValueError: no", "LoRA: one way", "LoRA: another"]
    passing["gemma"].unchecked += ["LoRA: one way"]
    assert "\n- LoRA: gemma, llama.\n- generating: llama.\n" in sweep_page.page({"5": passing})


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("lama", "no such type here: lama"),
        ("llama --write page.md", "needs a sweep of all types"),
        ("--recorded none.json", "there is no file"),
        ("--recorded part.json --write page.md", "holds only some types"),
        ("--check none.md", "cannot read"),
        ("--check part.json", "has no types in bold"),
    ],
)
def test_a_mistake_is_refused(arguments, message, passing, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    sweep.save(tmp_path / "part.json", passing, whole=False)
    with pytest.raises(SystemExit, match="2"):
        sweep.main(arguments.split())
    assert message in capsys.readouterr().err
    assert not (tmp_path / "page.md").exists()
