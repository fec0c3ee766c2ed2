"""The choice of tokens in plain PyTorch."""

import math

import torch
from torch import Tensor

from tilewright._kernels.dropout import mix
from tilewright._ops.sample.records import Replies, Rows, Sampling


def _noise(seed: Tensor, sequences: Tensor, numbers: Tensor, vocabulary: int) -> Tensor:
    """Gumbel noise in float64, for token `numbers` of `sequences`."""
    words = mix(seed + mix((seed >> 32) + 1))
    first, second = mix(words[..., 0] + sequences)[:, None], mix(words[..., 1] + numbers)[:, None]
    bits = mix(mix(torch.arange(vocabulary, device=seed.device) + first + second) ^ second ^ mix(first))
    return -(-torch.log1p((bits.double() + 0.5) / -(2**32))).log()


def _filtered(scores: Tensor, sampling: Sampling) -> Tensor:
    scores = scores / sampling.temperature
    if 0 < sampling.top_k < scores.shape[1]:
        scores = scores.masked_fill(scores < scores.topk(sampling.top_k).values[:, -1:], -math.inf)
    if sampling.top_p < 1:
        ascending, order = scores.double().sort(stable=True)
        dropped = ascending.softmax(-1).cumsum(-1) <= 1 - sampling.top_p
        dropped[:, -1] = False
        scores = scores.masked_fill(dropped.scatter(1, order, dropped), -math.inf)
    return scores.masked_fill((scores - scores.amax(-1, keepdim=True)).exp() < sampling.min_p, -math.inf)


def next_tokens(logits: Tensor, rows: Rows, replies: Replies, sampling: Sampling, scores: Tensor | None = None) -> None:
    live = (rows.lengths >= 0).nonzero()[:, 0]
    slots, values = rows.slots[live].long(), logits[live].float()
    counts, columns = replies.counts[slots], torch.arange(logits.shape[1], device=logits.device)
    if replies.seen is not None:
        penalty = sampling.repetition_penalty
        values = torch.where(replies.seen[slots], torch.where(values < 0, values * penalty, values / penalty), values)
    too_soon = (counts < replies.minimums[slots])[:, None] & torch.isin(columns, replies.end_tokens)
    values = values.masked_fill(too_soon, -math.inf)
    if sampling.temperature:
        values = _filtered(values, sampling)
        tokens = (values + _noise(replies.seed, slots, counts, len(columns))).argmax(-1)
    else:
        tokens = values.argmax(-1)
    if scores is not None:
        scores[live] = values
    if replies.seen is not None:
        replies.seen[slots, tokens] = True
    replies.tokens[slots, counts % replies.tokens.shape[1]] = tokens
    replies.counts[slots] = counts + 1
    ended = torch.isin(tokens, replies.end_tokens) | (counts + 1 >= replies.limits[slots])
    rows.tokens[live] = tokens
    rows.positions[live] += 1
    rows.lengths[live] = torch.where(ended, -1, rows.lengths[live] + 1)
