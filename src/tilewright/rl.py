"""Policy losses for reinforcement learning. `tw.linear_logprobs` gives their log-probabilities without the logits."""

from tilewright._ops.losses.advantages import normalize_group_advantages
from tilewright._ops.losses.pointwise.policy import cispo_policy_loss, grpo_policy_loss, ppo_policy_loss

__all__ = ["cispo_policy_loss", "grpo_policy_loss", "normalize_group_advantages", "ppo_policy_loss"]
