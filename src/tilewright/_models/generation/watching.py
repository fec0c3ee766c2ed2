"""What follows each step for a caller who sees more than tokens, or has stopping criteria. It stays on the device."""

from typing import Any

import torch
from torch import Tensor

from tilewright._models.generation.request import Request
from tilewright._models.generation.rules import Rules
from tilewright._models.generation.stepper import Stepper
from tilewright._ops.sample import Replies


def _returned(config: Any) -> list[str]:
    asked = {"scores": config.output_scores, "logits": config.output_logits}
    return [name for name in asked if asked[name] and config.return_dict_in_generate]


def _keeps_rows(request: Request, rules: Rules) -> bool:
    """Whether the caller could tell if a row stopped at the end of its reply, and not with the last one."""
    goes_on = bool(rules.criteria) and rules.pad_token is None
    may_end_early = len(request.mask) > 1 and bool(rules.end_tokens or rules.criteria)
    return bool(_returned(request.config)) or (may_end_early and (goes_on or request.cache is not None))


class Watcher:
    @staticmethod
    def is_needed(request: Request, rules: Rules) -> bool:
        return bool(rules.criteria) or _keeps_rows(request, rules)

    def __init__(self, request: Request, rules: Rules, replies: Replies) -> None:
        self._rules, self._replies, self._sequences = rules, replies, request.input_ids
        self.keeps_rows = _keeps_rows(request, rules)
        self._records: dict[str, tuple[Tensor, ...]] = dict.fromkeys(_returned(request.config), ())
        self._lengths = request.lengths.int().to(request.device, non_blocking=True)
        self._ended = torch.zeros_like(self._lengths, dtype=torch.bool)
        self._seen = replies.seen.clone() if self.keeps_rows and replies.seen is not None else None
        self._scores: Tensor | None = None

    def scores_for(self, logits: Tensor) -> Tensor | None:
        if "scores" in self._records and self._scores is None:
            self._scores = torch.empty_like(logits, dtype=torch.float32)
        return self._scores

    def records(self, steps: int) -> dict[str, tuple[Tensor, ...]]:
        return {name: each[:steps] for name, each in self._records.items()}

    def after_step(self, stepper: Stepper, count: int) -> Tensor:
        """(2, B): each sequence's token number `count`, and whether it has ended."""
        rules, replies, rows, batch = self._rules, self._replies, stepper.rows, len(self._ended)
        for name in self._records:
            source = self._scores if name == "scores" and self._scores is not None else stepper.logits
            self._records[name] += (source[:batch].to(self._sequences.device, torch.float32, copy=True),)
        tokens = replies.tokens[:, (count - 1) % replies.tokens.shape[1]]
        if rules.pad_token is not None:
            tokens = tokens.masked_fill(self._ended, rules.pad_token)
        self._ended |= (tokens[:, None] == replies.end_tokens).any(1)
        if rules.criteria:
            self._sequences = torch.cat((self._sequences, tokens[:, None].to(self._sequences.device)), 1)
            for criterion in rules.criteria:
                stops = criterion(self._sequences, self._records.get("scores"))
                self._ended |= torch.as_tensor(stops, dtype=torch.bool, device=tokens.device)

        if self.keeps_rows:  # they go on with the pad token, whatever `next_tokens` chose or ended
            rows.tokens[:batch] = tokens
            torch.add(self._lengths, count - 1, out=rows.lengths[:batch])
            rows.lengths.masked_fill_(self._ended.all(), -1)  # steps that run ahead of the host would change the states
            if self._seen is not None and replies.seen is not None:
                replies.seen.copy_(self._seen.scatter_(1, tokens[:, None], True))
        else:
            rows.lengths.masked_fill_(self._ended[rows.slots], -1)
        return torch.stack((tokens, self._ended.long()))
