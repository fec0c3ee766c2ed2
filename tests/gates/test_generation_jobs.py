"""The jobs of `tilewright bench generation`, on tiny shapes. Nothing here depends on a time."""

import json
import multiprocessing
import os
import tempfile
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import pytest
import torch

import tilewright as tw
from tilewright._tools import cli, generation_loop, libraries, measure, workers
from tilewright._tools.generation import command as generation
from tilewright._tools.generation import contenders as generation_contenders
from tilewright._tools.generation import llama_cpp as generation_llama_cpp
from tilewright._tools.generation import meter as generation_meter
from tilewright._tools.generation.jobs import parse_job
from tilewright._tools.training import jobs as training_jobs

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
TINY = training_jobs.SHAPES["tiny"][0]
EXPERTS = {"model_type": "qwen3_moe", "num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
LAYER = 128 * (2 * 128 + 2 * 64 + 3 * 256 + 2)  # parameters
TOKEN = 2 * 2 * 64  # values in the cache


@pytest.fixture
def bench(monkeypatch, capsys):
    """Its clock gives a reply a millisecond for each token of the prompt, and ten for each new one."""

    def clock(work, device):
        work()
        _, prompt, tokens = work.args
        return (prompt + 10 * tokens) / 1e3

    monkeypatch.setattr(workers, "quiet_process", lambda: ThreadPoolExecutor(1))
    monkeypatch.setattr(generation_meter, "_MOST_ROUNDS", 2)
    monkeypatch.setattr(measure, "wall_seconds", clock)
    monkeypatch.setattr(measure, "free_memory", lambda: None)
    monkeypatch.setattr(measure, "copy_rate", lambda device: 1e9)
    monkeypatch.setattr(measure, "read_rate", lambda: 1e9)

    def run(*arguments, device=DEVICE):
        status = cli.main(["bench", "generation", "--device", device, "--json", "--steps", "2", *arguments])
        out, errors = capsys.readouterr()
        return status, json.loads(out)["generation"] if out else errors

    return run


def test_the_figures_of_jobs_that_share_a_model(bench, monkeypatch):
    made, make = [], generation_contenders.quick_model
    monkeypatch.setattr(generation_contenders, "quick_model", lambda *args: made.append(args) or make(*args))
    jobs = {"tiny,p6": 1, "tiny,p6,b3,sample": 3}
    status, result = bench("--generate", *jobs, "--contenders", "tilewright", "eager")
    assert (status, result["failed"], result["skipped"], len(made)) == (0, {}, {}, 2)
    short = parse_job("tiny", DEVICE).short
    for (job, rows), first in zip(jobs.items(), ("first_seconds", "next_first_seconds"), strict=True):
        fewest = 2 * (512 * 128 + 2 * LAYER + 128 + rows * TOKEN * (6 + short + 0.5))
        expected = {"step_seconds": 0.01, "tokens_per_second": 100 * rows, "roof_seconds": fewest / 1e9}
        expected |= {"prompt_tokens_per_second": rows * 6 / 0.016, first: (26 + 10 * short) / 1e3}
        for name in ("tilewright", "eager"):
            assert {key: result["jobs"][job][name][key] for key in expected} == pytest.approx(expected)
        assert [result["jobs"][job][name]["loop"] for name in ("tilewright", "eager")] == ["ours", "transformers'"]
    assert generation.format_result(result).count("1.00×") == 4


def test_a_fall_back_fails_the_command_and_gets_no_ratio(bench, monkeypatch):
    monkeypatch.setattr(tw, "patch", lambda model: None)
    status, result = bench("--generate", "tiny,p2", "--contenders", "tilewright", "eager")
    assert (status, result["failed"]) == (1, {"tilewright on tiny,p2": "the loop was transformers'"})
    assert "×" not in generation.format_result(result)


def test_each_lesser_loop_is_named_with_its_reason():
    model = generation_contenders.quick_model(TINY, "cpu", torch.float32).eval()
    tw.patch(model)

    def why(**options):
        seen = tw.explain(model.generate, torch.tensor([[3, 4]]), max_new_tokens=3, min_new_tokens=3, **options)
        return generation_loop.fall_back(seen)

    assert why() is None
    assert why(no_repeat_ngram_size=2).startswith("the loop was transformers', on our step; generate ")
    assert why(use_cache=False).startswith("the loop was transformers'; generate ")
    with tw.use_backend("reference"):
        assert "ours, on the reference of decode_step and next_tokens" in why()


def test_a_job_that_fails_loses_no_other_on_its_model(bench, monkeypatch):
    monkeypatch.setattr(generation_contenders, "_SAMPLING", {"do_sample": True, "top_p": -1.0})
    status, result = bench("--generate", "tiny,p2,sample", "tiny,p2", "--contenders", "eager")
    assert (status, list(result["skipped"])) == (0, ["eager on tiny,p2,sample"])
    assert list(result["jobs"]["tiny,p2"]) == ["eager"]


def test_a_process_that_dies_is_an_error_each_time_it_is_asked():
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as process:
        assert "BrokenProcessPool" in workers.ask(process, os._exit, 1)
        assert "BrokenProcessPool" in workers.ask(process, abs, 1)


def test_the_roof_counts_packed_bytes_and_adapters():
    pytest.importorskip("peft")

    def fewest(text):
        job = parse_job(text, "cpu", steps=1)
        return generation_contenders.Transformers("tilewright", job.model, "cpu").describe(job)["bytes"]

    dense, weights = fewest("tiny"), 512 * 128 + 2 * (LAYER - 256)
    assert 0.5 < 2 - (dense - fewest("tiny,q4_0")) / weights < 0.65
    assert fewest("tiny,lora,r4") - dense == 4 * 4 * 2 * (2 * 256 + 2 * 192 + 3 * 384)


def test_the_roof_counts_only_the_experts_that_are_chosen():
    model = generation_contenders.quick_model(TINY | EXPERTS | {"head_dim": 64}, "cpu", torch.float32).eval()
    ids, chosen = torch.randint(512, (3, 5), generator=torch.Generator().manual_seed(0)), []
    for layer in model.model.layers:
        layer.mlp.experts.register_forward_pre_hook(lambda module, args: chosen.append(args[1].view(3, 5, 2)))
    one, three = (generation_contenders.fewest_bytes(model, ids[:rows], 1) for rows in (1, 3))
    expert, used = 4 * 3 * 128 * 32, sum(len(each[:, -1].unique()) for each in chosen)
    assert one == sum(each.nbytes for each in model.parameters()) - 2 * 6 * expert + 4 * 5 * TOKEN
    assert 4 < used < 16
    assert three - one == pytest.approx((used - 4) * expert + 2 * 4 * 5 * TOKEN)


@pytest.mark.parametrize("layers", [3, 4])
def test_the_roof_counts_states_twice(layers):
    small = {name: each for name, each in TINY.items() if name != "model_type"} | {"num_hidden_layers": layers}
    small |= {"head_dim": 64, "linear_num_key_heads": 1, "linear_num_value_heads": 2}
    model = generation_contenders.quick_model(parse_job("qwen35", "cpu").model.config | small, "cpu", torch.float32)
    one, two = (generation_contenders.fewest_bytes(model, torch.zeros(rows, 5), 1) for rows in (1, 2))
    states = 2 * 2 * 128 * 128 + 4 * 4 * 128
    assert (
        two - one == one - sum(each.nbytes for each in model.parameters()) == 4 * (3 * states + layers // 4 * 5 * 128)
    )
    assert [parse_job(text, "cpu").model.config["num_hidden_layers"] for text in ("qwen35", "qwen35,l4")] == [24, 4]


def test_quick_weights_are_tied_and_random():
    model = generation_contenders.quick_model(TINY, "cpu", torch.float32)
    assert model.lm_head.weight is model.model.embed_tokens.weight
    for weight in model.parameters():
        assert weight.std().item() == pytest.approx(0.02 if weight.ndim > 1 else 0, rel=0.1)


@pytest.mark.parametrize(("options", "kind"), [("", "BF16"), (",q8_0", "Q8_0"), (",q4_0", "Q4_0")])
def test_the_gguf_file_has_the_models_parameters(tmp_path, options, kind):
    gguf, model = pytest.importorskip("gguf"), parse_job(f"tiny{options}", "cpu").model
    read = generation_llama_cpp.write_gguf(model, tmp_path / "file")
    tensors = gguf.GGUFReader(tmp_path / "file").tensors
    assert sum(each.n_elements for each in tensors) == 512 * 128 + 2 * LAYER + 128
    assert {each.tensor_type.name for each in tensors if len(each.shape) == 2} == {kind}
    assert read == sum(each.n_bytes for each in tensors)


def test_llama_cpp_runs_and_leaves_no_file(bench, monkeypatch, tmp_path):
    for package in libraries.modules(["llama.cpp"]):
        pytest.importorskip(package)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    qwen3 = TINY | {"model_type": "qwen3", "head_dim": 128, "tie_word_embeddings": False}
    monkeypatch.setitem(training_jobs.SHAPES, "qwen3", (qwen3, (1, 1)))
    jobs = ["tiny,float32", "tiny,q4_0", "tiny,q4_0,b3", "qwen3,q8_0", "qwen3"]
    _, result = bench("--generate", *jobs, "tiny,nf4", "--contenders", "llama.cpp", device="cpu")
    assert [result["jobs"][job]["llama.cpp"]["loop"] for job in jobs] == ["llama.cpp's"] * len(jobs)
    assert (list(result["skipped"]), list(tmp_path.iterdir())) == (["llama.cpp on tiny,nf4"], [])


def test_a_compiled_model_serves_one_batch_size():
    jobs = [parse_job(text, "cuda") for text in ("1b", "1b,sample", "1b,b32", "1b,int4")]
    entries = generation._entries(dict.fromkeys(jobs, ("tilewright", "compile")), "cuda", skipped := {})
    served = [(name, [jobs.index(job) for job in each]) for name, each in entries]
    assert served == [("tilewright", [0, 1, 2]), ("compile", [0, 1]), ("compile", [2]), ("tilewright", [3])]
    assert list(skipped) == ["compile on 1b,int4"]


@pytest.mark.parametrize("job", ["2b", "1b,int3", "1b,r8", "1b,g32", "1b,head", "1b,b0", "1b,q4_0,g64", "1b,q4_0,q8_0"])
def test_a_bad_job_is_refused(bench, job):
    status, message = bench("--generate", job)
    assert (status, f"job {job}:" in message) == (2, True)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["generation", "--contenders", "liger"], "got liger"),
        (["training", "--contenders", "llama.cpp"], "got llama.cpp"),
        (["generation", "--shape", "llama"], "in place of --shape"),
        (["generation", "--steps", "0"], "at least 1"),
        (["generation", "--check"], "no baseline"),
        (["--generate", "1b"], "goes with"),
    ],
)
def test_arguments_that_do_not_go_together(command, monkeypatch, arguments, cause):
    monkeypatch.setattr(measure, "copy_rate", lambda device: 1e9)
    status, message = command("bench", *arguments)
    assert (status, cause in message) == (2, True)
