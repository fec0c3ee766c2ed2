"""Comparing a patched model's `generate` with its stock twin's."""

import pytest
import torch
from tiny_models import SIZES, twins

import tilewright as tw
from tilewright._models.generation import cache, loop, stepper

OURS, THEIRS, FORWARD = "our loop", "transformers' loop on the step", "the forward"


@pytest.fixture(autouse=True)
def as_on_a_gpu(monkeypatch):
    """Caches grow and rings wrap within a short reply, the host lags, and batches have idle rows."""
    bucket, gpu = stepper.bucket, torch.device("cuda")
    monkeypatch.setattr(cache, "GRAIN", 4)
    monkeypatch.setattr(loop, "lag_on", lambda device: cache.LAG)
    monkeypatch.setattr(stepper, "bucket", lambda rows, device: bucket(rows, gpu))


def eval_twins(family="llama", device="cpu", **config):
    return [model.eval() for model in twins(family, device, **{"output_router_logits": False} | config)]


def prompts(device="cpu", lengths=(9, 4, 7)):
    """Padded on the left."""
    ids = torch.randint(3, SIZES["vocab_size"], (len(lengths), max(lengths)))
    mask = torch.arange(max(lengths)).flip(0) < torch.tensor(lengths)[:, None]
    return {"input_ids": (ids * mask).to(device), "attention_mask": mask.long().to(device)}


def which_ran(seen):
    ops = {call.op for call in seen.calls}
    notes = " ".join(note for note in seen.notes if note.startswith("generate"))
    ran = FORWARD if "forward for each token" in notes else THEIRS if notes else OURS
    assert ("decode_step" in ops, "next_tokens" in ops) == (ran != FORWARD, ran == OURS), seen
    assert "reference" not in {call.backend for call in seen.calls if call.op in ("decode_step", "next_tokens")}, seen
    return ran


def cache_of(output):
    return output["cache" if "cache" in output else "past_key_values"]


def assert_same(ours, theirs):
    assert type(ours) is type(theirs)
    if isinstance(theirs, torch.Tensor):
        return torch.testing.assert_close(ours, theirs, rtol=0, atol=0)
    assert ours.keys() == theirs.keys()
    for name in theirs.keys() - {"cache", "past_key_values"}:
        torch.testing.assert_close(ours[name], theirs[name], rtol=2e-4, atol=2e-4, msg=lambda text, n=name: n + text)


def generate_alike(stock, patched, inputs, expect=OURS, because="", **options):
    """Both outputs. On a GPU the patched model runs twice, since `explain` turns graphs off."""
    options = {"max_new_tokens": 12, "do_sample": False} | inputs | options
    theirs, seen = stock.generate(**options), tw.explain(patched.generate, **options)
    assert which_ran(seen) == expect, seen.notes
    assert because in " ".join(seen.notes)
    assert_same(ours := seen.result, theirs)
    if patched.device.type == "cuda":
        assert_same(ours := patched.generate(**options), theirs)
    return ours, theirs


def ending_early(stock, inputs):
    """End tokens with which the rows stop at different steps."""
    replies = stock.generate(**inputs, max_new_tokens=10, eos_token_id=None, do_sample=False)[:, -10:]
    return [int(reply[1 + 3 * i % 9]) for i, reply in enumerate(replies)]
