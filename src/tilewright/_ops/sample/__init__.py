"""Choosing tokens from logits, without a sort.

Every filter keeps the first tokens in one order, so together they come to one cut: a logit and, since top-p may part
equal logits, an id. The kernels find it by narrowing down. The token is then the largest kept logit after Gumbel noise,
which is a hash of the seed and the id, so that no sum and no order of work can change a draw.
"""

from tilewright._ops.sample.decoding import bind_next_tokens, next_tokens
from tilewright._ops.sample.distributions import distribution
from tilewright._ops.sample.drafts import verify_drafts
from tilewright._ops.sample.draws import draw_tokens, sample
from tilewright._ops.sample.records import Replies, Sampling

__all__ = [
    "Replies",
    "Sampling",
    "bind_next_tokens",
    "distribution",
    "draw_tokens",
    "next_tokens",
    "sample",
    "verify_drafts",
]
