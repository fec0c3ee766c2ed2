"""Choosing tokens from logits."""

from tilewright._ops.sample.decoding import bind_next_tokens
from tilewright._ops.sample.records import Replies, Sampling

__all__ = ["Replies", "Sampling", "bind_next_tokens"]
