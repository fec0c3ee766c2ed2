import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

import tilewright as tw
from tilewright import rl
from tilewright._testing.suite import call

POLICY_LOSSES = [rl.ppo_policy_loss, rl.grpo_policy_loss, rl.cispo_policy_loss]


def assert_close(result, expected, rtol=1e-5, atol=0.0):
    torch.testing.assert_close(result.detach().cpu(), torch.as_tensor(expected).float(), rtol=rtol, atol=atol)


@settings(max_examples=8)
@given(groups=st.integers(2, 5), tokens=st.integers(2, 700), mask_axes=st.integers(2, 3))
def test_advantages_and_masks_align_on_the_leading_axes(place, groups, tokens, mask_axes):
    def arguments(make):
        shape = (2, groups, tokens)
        new, old, ref = (make.randn(*shape, scale=0.3) for _ in range(3))
        advantages, mask = make.randn(2, groups, 1), make.randint(3, *shape[:mask_axes])
        return call(new, old, advantages=advantages, mask=mask, ref_logp=ref, kl_coef=0.1, reduction="none")

    place.check("cispo_policy_loss", arguments)


def test_ppo_clips_only_where_that_is_pessimistic(place):
    new = torch.tensor([1.5, 1.5, 0.5, 0.5, 1.1], device=place.device).log().requires_grad_()
    advantages = torch.tensor([1.0, -1.0, 1.0, -1.0, 2.0], device=place.device)
    values = rl.ppo_policy_loss(new, torch.zeros_like(new), advantages, reduction="none")
    assert_close(values, [-1.2, 1.5, -0.5, 0.8, -2.2])
    assert_close(torch.autograd.grad(values.sum(), new)[0], [0, 1.5, -0.5, 0, -2.2])


def test_a_clipped_ratio_may_overflow(place):
    new = torch.zeros(2, device=place.device, requires_grad=True)
    loss = rl.ppo_policy_loss(new, new.detach() - 1000, new.new_tensor([1, 0]), reduction="sum")
    assert_close(loss, -1.2)
    assert_close(torch.autograd.grad(loss, new)[0], [0, 0])


def test_cispo_clips_the_weight_and_keeps_the_gradient(place):
    new = torch.full((1,), math.log(1.5), device=place.device, requires_grad=True)
    loss = rl.cispo_policy_loss(new, torch.zeros_like(new), advantages=torch.ones_like(new), epsilon_high=1.28)
    assert_close(torch.autograd.grad(loss, new)[0], [-1.28])


def test_a_tiny_kl_keeps_its_relative_accuracy(place):
    gaps = torch.tensor([1e-6, -1e-3, 0.499, -0.501, 5.0], device=place.device)
    zeros = torch.zeros_like(gaps)
    values = rl.ppo_policy_loss(zeros, zeros, zeros, ref_logp=gaps, kl_coef=1, reduction="none")
    assert_close(values, (gaps.double().expm1() - gaps).cpu())


def run_with_garbage_under_the_mask(loss, device):
    mask = torch.tensor([True, False, False, False, True], device=device)
    tensors = [torch.tensor([v, math.nan, math.inf, -math.inf, v], device=device) for v in (-1.0, -1.1, 2.0, -0.7)]
    new, old, advantages, ref = leaves = [tensor.requires_grad_() for tensor in tensors]
    result = loss(new, old, advantages=advantages, mask=mask, ref_logp=ref, kl_coef=0.3)
    assert result == loss(new[mask], old[mask], advantages=advantages[mask], ref_logp=ref[mask], kl_coef=0.3)
    for gradient in torch.autograd.grad(result, leaves, materialize_grads=True):
        assert gradient[~mask].eq(0).all()
        assert gradient.isfinite().all()
    assert loss(new, old, advantages=advantages, mask=mask & False, ref_logp=ref, kl_coef=0.3) == 0


@pytest.mark.parametrize("loss", POLICY_LOSSES)
def test_a_masked_position_may_hold_anything(place, loss):
    run_with_garbage_under_the_mask(loss, place.device)


@pytest.mark.parametrize("loss", POLICY_LOSSES)
def test_the_reference_masks_likewise(loss):
    with tw.use_backend("reference"):
        run_with_garbage_under_the_mask(loss, "cpu")


def test_advantages_match_scipy(place):
    rewards = torch.randn(4, 7, dtype=torch.float32)
    rewards[0, 2] = math.nan
    expected = torch.from_numpy(stats.zscore(rewards.double().numpy(), axis=1, nan_policy="omit")).nan_to_num()
    rewards = rewards.to(place.device)
    assert_close(rl.normalize_group_advantages(rewards, mask=~rewards.isnan()), expected, atol=1e-6)


@pytest.mark.parametrize("size", [1, 3, 7, 50])
def test_equal_rewards_give_exactly_zero(place, size):
    rewards = torch.tensor([0.1, 0.7, 1234.567], device=place.device)[:, None].expand(3, size)
    assert rl.normalize_group_advantages(rewards).eq(0).all()


def test_from_hidden_states_matches_the_full_logits(native):
    with torch.device(native.device):
        hidden, head = torch.randn(2, 3, 5, 16, requires_grad=True), torch.randn(40, 16, requires_grad=True)
        tokens, rewards = torch.randint(40, (2, 3, 5)), torch.randn(2, 3)
    exact = (hidden.double() @ head.double().T).log_softmax(-1).gather(-1, tokens[..., None])[..., 0]
    old = exact.detach().float() + 0.1
    seen = tw.explain(lambda: rl.grpo_policy_loss(tw.linear_logprobs(hidden, head, tokens), old, rewards))
    assert {made.backend for made in seen.calls} <= {native.backend, "vendor"}
    expected = torch.autograd.grad(rl.grpo_policy_loss(exact, old, rewards), (hidden, head))
    torch.testing.assert_close(torch.autograd.grad(seen.result, (hidden, head)), expected, rtol=1e-4, atol=1e-6)


LOGP, REWARDS = torch.zeros(2, 3, 4), torch.zeros(2, 3)


@pytest.mark.parametrize("loss", [rl.grpo_policy_loss, rl.cispo_policy_loss])
@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({}, ValueError, "rewards or advantages must be given"),
        ({"rewards": torch.zeros(3, 4)}, ValueError, "rewards must match the leading axes"),
        ({"rewards": REWARDS, "group_dim": 2}, IndexError, "group_dim must be between"),
        ({"rewards": REWARDS, "kl_coef": 0.1}, ValueError, "ref_logp must be given"),
        ({"advantages": REWARDS, "mask": torch.ones(4)}, ValueError, "mask must match the leading axes"),
        ({"advantages": [1.0]}, TypeError, "advantages must be a floating, integer or bool tensor"),
    ],
)
def test_bad_arguments(loss, options, error, message):
    with pytest.raises(error, match=f"^{loss.__name__}: {message}"):
        loss(LOGP, LOGP, **options)
