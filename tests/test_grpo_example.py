import runpy
from pathlib import Path

import pytest
import torch

import tilewright as tw

pytest.importorskip("transformers")

from tiny_models import tiny


def test_the_reward_rises(native):
    train = runpy.run_path(str(Path(__file__).parents[1] / "examples" / "grpo.py"))["train"]
    model = tiny(device=native.device, vocab_size=16, num_hidden_layers=1).eval()
    prompts = torch.tensor([[1, 5], [1, 9]], device=native.device)

    def high_tokens(completion):
        return (completion >= 12).sum().item() / 4

    seen = tw.explain(list, train(model, prompts, high_tokens, steps=12, group=16, length=4, lr=5e-3))
    assert {"linear_logprobs", "normalize_group_advantages", "ppo_policy_loss"} <= {call.op for call in seen.calls}
    assert seen.backend == native.backend
    assert seen.result[0] < 0.45
    assert seen.result[-1] > 0.8
