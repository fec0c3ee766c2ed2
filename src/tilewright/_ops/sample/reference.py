"""The choice of tokens in plain PyTorch, with a sort and in float64."""

import math
from typing import Any

import torch
from torch import Tensor

from tilewright._kernels.dropout import draw_seed, mix
from tilewright._ops.sample.arguments import options_of
from tilewright._ops.sample.records import Options, Replies, Rows, Sampling

# float32 rounds 0.8 up, which must not cost ten equal tokens a ninth.
_TOP_P_SLACK = 1 - 2**-23


def _uniform(seeds: Tensor, numbers: Any, like: Tensor, sequences: Tensor | None = None) -> Tensor:
    """A value in (0, 1) for each of `like`. Rows that share a seed are told apart by their sequence, or their place."""
    rows, columns = like.shape
    if sequences is None:
        sequences = torch.arange(rows, device=seeds.device) * (seeds.ndim == 1)
    words = mix(seeds + mix((seeds >> 32) + 1))
    first, second = mix(words[..., 0] + sequences)[:, None], mix(words[..., 1] + numbers).reshape(-1, 1)
    bits = mix(mix(torch.arange(columns, device=seeds.device) + first + second) ^ second ^ mix(first))
    return (bits.double() + 0.5) / 2**32


def _column(values: Tensor | None, number: float, like: Tensor) -> Tensor:
    """An option as (B, 1), rounded as the kernels get it."""
    if values is None:
        values = like.new_full(like.shape[:1], number, dtype=torch.int64 if type(number) is int else torch.float32)
    return values.double()[:, None]


def _read(logits: Tensor, options: Options) -> Tensor:
    values = logits.detach().double()
    if options.softcap:
        values = (values / options.softcap).tanh() * options.softcap
    return values.masked_fill(values <= 0, -math.inf) if options.probabilities else values


def _ranked(values: Tensor) -> Tensor:
    return values.masked_fill(values.isnan(), math.inf)


def _gaps(values: Tensor, options: Options) -> Tensor:
    """The logarithm of each token's probability over the largest."""
    top = values.amax(1, keepdim=True)
    if options.probabilities:
        return (values.clamp(min=0) / top.clamp(min=0)).log()
    return (values - top) / _column(options.temperatures, options.temperature, values)


def _is_greedy(values: Tensor, options: Options) -> Tensor:
    temperature = _column(options.temperatures, options.temperature, values)
    return ~((temperature > 0) & values.amax(1, keepdim=True).isfinite())


def _kept(values: Tensor, options: Options) -> Tensor:
    vocabulary = values.shape[1]
    if not options.filters(vocabulary):
        return torch.ones_like(values, dtype=torch.bool)
    # Of equal tokens the highest id comes first, as when transformers reads a stable ascending sort from the end.
    ordered, order = (result.flip(1) for result in values.sort(dim=1, stable=True))
    top_k, top_p = _column(options.top_ks, options.top_k, values), _column(options.top_ps, options.top_p, values)
    places = torch.where(top_k > 0, top_k, vocabulary).clamp(max=vocabulary).long() - 1
    kept = ordered >= ordered.gather(1, places)
    weights = ordered.clamp(min=0) / ordered[:, :1] if options.probabilities else _gaps(ordered, options).exp()
    total = (weights if options.joint else weights * kept).sum(1, keepdim=True)
    needed = (weights.cumsum(1) < top_p * _TOP_P_SLACK * total).sum(1, keepdim=True).clamp(max=vocabulary - 1)
    if options.keeps_ties:
        kept = kept & ((ordered >= ordered.gather(1, needed)) | (top_p >= 1))
    else:
        kept = kept & ((torch.arange(vocabulary, device=values.device) <= needed) | (top_p >= 1))
    kept = kept & (weights >= _column(options.min_ps, options.min_p, values).clamp(max=1))
    return kept.scatter(1, order, kept) | _is_greedy(values, options)


def _race(values: Tensor, kept: Tensor, options: Options, uniform: Tensor) -> Tensor:
    """Gumbel's trick: the largest of the logits plus this noise is a draw from their softmax."""
    perturbed = _gaps(values, options).masked_fill(~kept, -math.inf) - (-torch.log1p(-uniform)).log()
    return torch.where(_is_greedy(values, options), values, perturbed).argmax(1)


def draw_tokens(
    logits: Tensor, seeds: Tensor | None, options: Options, sources: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    values = _ranked(_read(logits, options))
    kept = _kept(values, options)
    if sources is not None:
        inside = (sources >= 0) & (sources < len(values))
        if sources.is_cpu and not inside.all():
            raise IndexError(f"draw_tokens: indices must be between 0 and {len(values) - 1}; got {sources[~inside][0]}")
        sources = sources.long() * inside
        values, kept = values[sources].masked_fill(~inside[:, None], -math.inf), kept[sources]
        if options.temperatures is not None:
            options = options._replace(temperatures=options.temperatures[sources])
    tokens = values.argmax(1) if seeds is None else _race(values, kept, options, _uniform(seeds, 0, values))
    return tokens, values.amax(1).isfinite()


def sample(
    logits: Tensor,
    *,
    temperature: Any = 1.0,
    top_k: Any = None,
    top_p: Any = None,
    min_p: Any = None,
    generator: torch.Generator | None = None,
) -> Tensor:
    options = options_of("sample", logits, temperature, top_k, top_p, min_p)
    return draw_tokens(logits, None if options.greedy else draw_seed(logits.device, generator), options)[0]


def next_tokens(logits: Tensor, rows: Rows, replies: Replies, sampling: Sampling, scores: Tensor | None = None) -> None:
    if logits.is_meta:
        return
    live = (rows.lengths >= 0).nonzero()[:, 0]
    slots, values = rows.slots[live].long(), logits.detach()[live].float()
    counts, columns = replies.counts[slots], torch.arange(logits.shape[1], device=logits.device)
    if replies.seen is not None:
        penalty = values.new_full((), sampling.repetition_penalty)
        values = torch.where(replies.seen[slots], torch.where(values < 0, values * penalty, values / penalty), values)
    too_soon = (counts < replies.minimums[slots])[:, None] & torch.isin(columns, replies.end_tokens)
    values = values.masked_fill(too_soon, -math.inf)
    options, ranked = options_of("next_tokens", logits, *sampling[1:]), _ranked(values.double())
    kept = _kept(ranked, options)
    tokens = _race(ranked, kept, options, _uniform(replies.seed, counts.long(), values, slots))
    if scores is not None:
        scores[live] = (values / (sampling.temperature or 1.0)).masked_fill(~kept, -math.inf)
    if replies.seen is not None:
        replies.seen[slots, tokens] = True
    replies.tokens[slots, counts % replies.tokens.shape[1]] = tokens
    replies.counts[slots] = counts + 1
    ended = torch.isin(tokens, replies.end_tokens) | (counts + 1 >= replies.limits[slots])
    rows.tokens[live] = tokens
    rows.positions[live] += 1
    rows.lengths[live] = torch.where(ended, -1, rows.lengths[live] + 1)


def distribution(
    logits: Tensor, options: Options, form: str, dtype: torch.dtype | None = None, tokens: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor]:
    values = _read(logits, options)
    ranked = _ranked(values)
    kept = _kept(ranked, options)
    gaps = _gaps(ranked, options).masked_fill(~kept, -math.inf)
    log_total = gaps.exp().sum(1, keepdim=True).log()
    logarithms, top = gaps - log_total, ranked.amax(1, keepdim=True)
    top = top.log() if options.probabilities else top / _column(options.temperatures, options.temperature, values)
    result = values.masked_fill(~kept, -math.inf) if form == "logits" else logarithms
    result = result.exp() if form == "probabilities" else result
    if tokens is not None:
        inside = (tokens >= 0) & (tokens < logits.shape[1])
        result = result.gather(1, tokens.long() * inside).masked_fill(~inside, math.nan)
    wide = torch.promote_types(logits.dtype, torch.float32)
    entropy = torch.special.entr(logarithms.exp()).sum(1)
    return result.to(dtype or logits.dtype), (top + log_total)[:, 0].to(wide), entropy.to(wide)


def verify_drafts(target: Tensor, draft: Tensor, tokens: Tensor, seeds: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    rows, length, vocabulary = draft.shape
    target, draft, tokens = target.detach().double(), draft.detach().double(), tokens.long()
    inside = (tokens >= 0) & (tokens < vocabulary)
    wanted, offered = (part.gather(2, (tokens * inside)[..., None])[..., 0] for part in (target[:, :length], draft))
    passed = inside & (_uniform(seeds, 1, tokens) * offered < wanted)
    emitted = passed.long().cumprod(1).sum(1, keepdim=True)
    place = emitted[..., None].expand(rows, 1, vocabulary)
    draft = torch.nn.functional.pad(draft.where(inside[..., None], 0.0), (0, 0, 0, 1))
    excess = (target - draft).gather(1, place)[:, 0]
    excess = torch.where((excess <= 0).all(1, keepdim=True), target.gather(1, place)[:, 0], excess)
    last = draw_tokens(excess, seeds, Options(probabilities=True))[0]
    places = torch.arange(length + 1, device=tokens.device)
    chain = torch.nn.functional.pad(tokens, (0, 1)).masked_fill(places > emitted, -1).scatter(1, emitted, last[:, None])
    return chain.int(), passed.sum(1).int(), emitted[:, 0].int()
