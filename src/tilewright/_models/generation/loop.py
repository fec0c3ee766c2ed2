"""Greedy and sampled decoding, with the host a fixed number of steps behind the device."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tilewright._fused.decoding.records import Rows
from tilewright._fused.graphs import drawing
from tilewright._kernels.dropout import draw_seed
from tilewright._models.generation.cache import LAG, Cache
from tilewright._models.generation.progress import Progress
from tilewright._models.generation.request import Request
from tilewright._models.generation.rules import Rules
from tilewright._models.generation.stepper import Stepper, stepping
from tilewright._models.generation.watching import Watcher
from tilewright._ops.sample import Replies, bind_next_tokens

_RING = LAG + 1  # the device holds only the tokens that the host has yet to read


def run_loop(request: Request, rules: Rules, cache: Cache, logits: Tensor, streamer: Any) -> Any:
    replies = _replies(request, rules)
    watcher = Watcher(request, rules, replies) if Watcher.is_needed(request, rules) else None

    def bind_choice(rows: Rows, logits: Tensor) -> Callable[[], None]:
        return bind_next_tokens(logits, rows, replies, rules.sampling, watcher.scores_for(logits) if watcher else None)

    with stepping(request, cache, logits, bind_choice) as stepper:
        columns = _decode(request, rules, stepper, replies, watcher, streamer)
    if request.cache is not None:
        cache.append_to(request.cache, request.mask.shape[1], len(columns) - 1)
    if streamer is not None:
        streamer.end()
    sequences = torch.cat((request.input_ids, torch.stack(columns, 1).to(request.input_ids.device)), 1)
    for criterion in rules.length_criteria:  # for its warning of a reply beyond the model's context
        criterion(sequences[:, :-1], None)
    if not request.config.return_dict_in_generate:
        return sequences
    from transformers.generation import GenerateDecoderOnlyOutput

    records = watcher.records(len(columns)) if watcher else {}
    return GenerateDecoderOnlyOutput(sequences=sequences, **records, **{request.cache_name: request.cache})


def _replies(request: Request, rules: Rules) -> Replies:
    batch, vocabulary, device = len(request.mask), request.decoder.vocabulary, request.device
    numbers = functools.partial(torch.full, (batch,), dtype=torch.int32, device=device)
    seen, seed = None, torch.zeros(2, dtype=torch.long, device=device)
    if rules.penalized is not None:
        ids = request.input_ids.to(device, torch.long)
        ids = ids.where(rules.penalized.to(device, non_blocking=True), vocabulary).clamp(0, vocabulary)
        seen = ids.new_zeros((batch, vocabulary + 1), dtype=torch.bool).scatter_(1, ids, True)[:, :-1].contiguous()
    if rules.sampling.temperature:
        with drawing(device):
            seed = draw_seed(device)
    return Replies(
        tokens=torch.zeros((batch, _RING), dtype=torch.long, device=device),
        counts=numbers(0),
        minimums=numbers(min(rules.fewest_tokens, request.most_tokens)),
        limits=numbers(request.most_tokens),
        end_tokens=torch.tensor(rules.end_tokens, dtype=torch.long, device="cpu").to(device, non_blocking=True),
        seed=seed,
        seen=seen,
    )


def _decode(
    request: Request, rules: Rules, stepper: Stepper, replies: Replies, watcher: Watcher | None, streamer: Any
) -> list[Tensor]:
    """Each step's (B,) tokens, on the host."""
    progress, lag = Progress(stepper.workspace), lag_on(request.device) if rules.criteria_are_pure else 0
    columns: list[Tensor] = []
    batch, ends = len(request.mask), torch.tensor(rules.end_tokens, dtype=torch.long, device="cpu")
    ended, ended_count, chosen = torch.zeros(batch, dtype=torch.bool, device="cpu"), 0, 1
    while True:
        progress.mark(watcher.after_step(stepper, chosen) if watcher else replies.tokens)
        while len(columns) < chosen - (lag if chosen < request.most_tokens else 0):
            if watcher:
                tokens, ended = (seen := progress.read())[0].clone(), seen[1].bool()
            else:
                tokens = progress.read()[:, len(columns) % _RING].clone()
                if ended_count:
                    tokens.masked_fill_(ended, rules.pad_token or 0)
                ended |= torch.isin(tokens, ends)
            columns.append(tokens)
            if streamer is not None:
                streamer.put(tokens.clone())
            before, ended_count = ended_count, int(ended.sum())
            if ended_count == batch or len(columns) == request.most_tokens:
                return columns
            if ended_count > before and not (watcher and watcher.keeps_rows):
                stepper.keep((~ended).nonzero()[:, 0].tolist())
        stepper.step()
        chosen += 1


def lag_on(device: torch.device) -> int:
    return LAG if device.type == "cuda" else 0
