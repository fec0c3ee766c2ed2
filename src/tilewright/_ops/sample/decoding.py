"""All that happens between one decoding step and the next."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tilewright._ops.sample import reference
from tilewright._ops.sample.arguments import check_exact, check_logits, options_of, too_wide
from tilewright._ops.sample.records import Replies, Rows, Sampling
from tilewright._runtime import checks
from tilewright._runtime.primitive import primitive
from tilewright._runtime.registry import Op, Route

NEXT_TOKENS = Op("next_tokens", __package__, reference.next_tokens)
NEXT_TOKENS.internal = True


def bind_next_tokens(
    logits: Tensor, rows: Rows, replies: Replies, sampling: Sampling, scores: Tensor | None = None
) -> Callable[[], None]:
    """Checks and plans once. Each call of the result chooses a token for every live row, from what `logits` then holds.

    logits: (B, V). The token is appended to the reply of the row's sequence, and the row moves on to it.
    `scores`, (B, V) float32, gets the processed logits of the live rows, with -inf for what was filtered out.
    A draw depends only on the seed, the sequence's number and its count. On a GPU a call only launches kernels, and
    the result owns their scratch memory.
    """
    route, arguments = _prepare(logits, rows, replies, sampling, scores)
    if route.fallback:
        return functools.partial(route.fallback, logits, rows, replies, sampling, scores)
    if route is NEXT_TOKENS.triton:
        return route.kernels.bind_next_tokens(*arguments)
    return functools.partial(route.kernels.next_tokens, *arguments)


@NEXT_TOKENS.public
def next_tokens(logits: Tensor, rows: Rows, replies: Replies, sampling: Sampling, scores: Tensor | None = None) -> None:
    """One call of what `bind_next_tokens` returns."""
    route, arguments = _prepare(logits, rows, replies, sampling, scores)
    if route.fallback:
        route.fallback(logits, rows, replies, sampling, scores)
    else:
        _advance(route, *arguments)


def _prepare(
    logits: Tensor, rows: Rows, replies: Replies, sampling: Sampling, scores: Tensor | None
) -> tuple[Route, tuple[Any, ...]]:
    """The route, and the kernels' arguments. There an empty tensor stands for no `seen` or `scores`."""
    op = "next_tokens"
    check_logits(op, logits)
    batch, vocabulary = logits.shape
    if logits.stride(1) != 1 and vocabulary > 1:
        raise ValueError(f"{op}: the rows of logits must be dense; got strides {logits.stride()}")
    check_exact(op, "rows.tokens", rows.tokens, logits, torch.int64, batch)
    for name in ("positions", "lengths", "slots"):
        check_exact(op, f"rows.{name}", getattr(rows, name), logits, torch.int32, batch)
    check_exact(op, "replies.tokens", replies.tokens, logits, torch.int64, -1, -1)
    sequences, capacity = replies.tokens.shape
    if not capacity:
        raise ValueError(f"{op}: replies.tokens must have room for a token; got shape {tuple(replies.tokens.shape)}")
    for name in ("counts", "minimums", "limits"):
        check_exact(op, f"replies.{name}", getattr(replies, name), logits, torch.int32, sequences)
    check_exact(op, "replies.end_tokens", replies.end_tokens, logits, torch.int64, -1)
    check_exact(op, "replies.seed", replies.seed, logits, torch.int64, 2)
    penalty, seen = checks.positive(op, "repetition_penalty", sampling.repetition_penalty), replies.seen
    if seen is not None or penalty != 1:
        check_exact(op, "replies.seen", seen, logits, torch.bool, sequences, vocabulary)
    if scores is not None:
        check_exact(op, "scores", scores, logits, torch.float32, batch, vocabulary)
    options = options_of(op, logits, *sampling[1:])
    if any(values is not None for values in options[:4]):
        raise TypeError(f"{op}: sampling must hold numbers; got a tensor")
    return NEXT_TOKENS.choose(logits, unsupported=too_wide(logits)), (
        *(logits.detach(), rows.tokens, rows.positions, rows.lengths, rows.slots, *replies[:6]),
        logits.new_empty(0, dtype=torch.bool) if seen is None else seen,
        logits.new_empty(0, dtype=torch.float32) if scores is None else scores,
        *(penalty, options.temperature, options.top_k, options.top_p, options.min_p),
    )


@primitive(
    "next_tokens(Tensor logits, Tensor(a!) tokens, Tensor(b!) positions, Tensor(c!) lengths, Tensor slots, "
    "Tensor(d!) replies, Tensor(e!) counts, Tensor minimums, Tensor limits, Tensor end_tokens, Tensor seed, "
    "Tensor(f!) seen, Tensor(g!) scores, float penalty, float temperature, SymInt top_k, float top_p, "
    "float min_p) -> ()"
)
def _advance(kernels: Any, *arguments: Any) -> None:
    kernels.next_tokens(*arguments)
