"""All that happens between one decoding step and the next."""

import functools
from collections.abc import Callable

from torch import Tensor

from tilewright._ops.sample import reference
from tilewright._ops.sample.records import Replies, Rows, Sampling


def bind_next_tokens(
    logits: Tensor, rows: Rows, replies: Replies, sampling: Sampling, scores: Tensor | None = None
) -> Callable[[], None]:
    """Checks and plans once. Each call of the result chooses a token for every live row, from what `logits` then holds.

    logits: (B, V). The token is appended to the reply of the row's sequence, and the row moves on to it.
    `scores`, (B, V) float32, gets the processed logits of the live rows, with -inf for what was filtered out.
    A draw depends only on the seed, the sequence's number and its count. On a GPU a call only launches kernels.
    """
    return functools.partial(reference.next_tokens, logits, rows, replies, sampling, scores)
