"""Vision towers that split their tokens and attend to each image or window in turn: one kernel does them all.

The `forward` runs as written. Its `torch.split` marks the pieces; the call for the first piece computes every piece's
result, and a later call gets its own if it asks for just what was computed.
"""

import functools
import itertools
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tilewright._models.attention_masked import Scores, attend_in_spans
from tilewright._models.masks import Spans
from tilewright._runtime.registry import PLAIN_TYPES
from tilewright._runtime.torch_internals import writes_to

_MARK = "_tilewright_piece"


@dataclass(eq=False)
class _Split:
    whole: Tensor  # (1, H, tokens, D)
    lengths: tuple[int, ...]
    request: tuple[Any, ...] = ()  # for the queries: what `results` answer
    results: list[Tensor | None] | None = None


class _Piece(NamedTuple):
    split: _Split
    number: int


class MarkingTorch:
    """Stands in for the module `torch`."""

    def __getattr__(self, name: str) -> Any:
        return getattr(torch, name)

    def split(self, tensor: Any, split_size_or_sections: Any, dim: int = 0) -> Any:
        pieces = torch.split(tensor, split_size_or_sections, dim)
        if torch.compiler.is_compiling() or type(tensor) not in PLAIN_TYPES:
            return pieces
        if tensor.ndim == 4 and tensor.shape[0] == 1 and dim in (2, -2) and len(pieces) > 1:
            split = _Split(tensor, tuple(piece.shape[2] for piece in pieces))
            for number, piece in enumerate(pieces):
                setattr(piece, _MARK, _Piece(split, number))
        return pieces


def pieces_beside(q: Tensor) -> int:
    """With itself."""
    return len(getattr(q, _MARK).split.lengths) if hasattr(q, _MARK) else 1


def attend_to_piece(q: Tensor, k: Tensor, v: Tensor, scores: Scores) -> Tensor | None:
    """Unmasked attention, if these are like pieces of three splits."""
    if torch.compiler.is_compiling() or not (hasattr(q, _MARK) and hasattr(k, _MARK) and hasattr(v, _MARK)):
        return None
    (queries, number), (keys, k_number), (values, v_number) = (getattr(x, _MARK) for x in (q, k, v))
    if not number == k_number == v_number:
        return None
    # A write to any piece counts for its whole.
    versions = [writes_to(x) for x in (q, k, v)]
    request = keys, values, versions, scores, torch.is_grad_enabled(), torch.is_autocast_enabled(q.device.type)
    if queries.results is None:
        if not queries.lengths == keys.lengths == values.lengths:
            return None
        spans = _spans(queries.lengths, q.device)
        together = attend_in_spans(queries.whole, keys.whole, values.whole, spans, **scores)
        queries.request, queries.results = request, list(together.split(queries.lengths, 1))
    if queries.request != request:
        return None
    result, queries.results[number] = queries.results[number], None
    return result


@functools.lru_cache(8)
def _spans(lengths: tuple[int, ...], device: torch.device) -> Spans:
    with torch.inference_mode(False):
        boundaries = torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32, device=device)
    return Spans(boundaries, boundaries, max(lengths), max(lengths))
