"""What a dense attention mask amounts to.

transformers writes causality, windows, padding and packing into one (B, 1, S, S) mask, and a kernel that is given
only that must visit every tile. The pattern is read from the values, so it holds for a mask of any origin.
"""

import itertools
from collections.abc import Hashable
from dataclasses import dataclass, replace
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from tilewright._runtime.registry import PLAIN_TYPES
from tilewright._runtime.torch_internals import writes_to

SHORTEST = 256  # below this there are too few tiles to skip
FEWEST_KEYS, FEWEST_PAIRS = 64, 2**17  # the same for a mask of the keys alone, which is quicker to read


class Spans(NamedTuple):
    """For `attention_varlen` on the flattened batch. The padding is in sequences of its own, with no queries."""

    cu_seqlens_q: Tensor
    cu_seqlens_k: Tensor
    max_seqlen_q: int
    max_seqlen_k: int


@dataclass(frozen=True)
class Pattern:
    """Nothing outside `window` is visible; None is no limit."""

    window: tuple[int, int] | None
    exact: bool = False  # the window, `keys` and `boundaries` say it all
    keys: Tensor | None = None  # (B, 1, 1, S): False at padding
    boundaries: Tensor | None = None  # of the sequences that are packed in the flattened batch
    longest: int = 0
    causal: bool = True
    blind: bool = False  # some query sees no key
    share: float = 1.0  # at most this much of the mask is visible
    spans: Spans | None = None  # the same as `keys`, where each row's are adjacent


@dataclass(frozen=True, eq=False)
class Packing:
    """Given to a layer in place of a mask: its (1, T, H) input holds sequences end to end, each causal in itself.

    Tokens after the last boundary see no key, and attention gives them zeros.
    """

    boundaries: Tensor  # int32 cu_seqlens, on the device
    longest: int
    window: tuple[int, int] | None = None  # (left, 0)
    in_sequences: Tensor | None = None  # (1, T) flags, if there are such tokens
    ndim: ClassVar[int] = 4  # GPT-2 reshapes a mask with fewer

    def to(self, device: torch.device, non_blocking: bool = False) -> "Packing":
        """accelerate calls this for a layer on another device."""
        boundaries, flags = (
            None if x is None else x.to(device, non_blocking=non_blocking) for x in (self.boundaries, self.in_sequences)
        )
        return replace(self, boundaries=boundaries, in_sequences=flags)  # type: ignore[arg-type]


class _Seen(NamedTuple):
    state: Hashable  # what the mask was read for
    pattern: Pattern | None
    layers: set[Hashable]  # that have asked


_seen = WeakIdKeyDictionary()  # by the mask


def pattern_of(mask: Tensor, q: Tensor, k: Tensor, model: Hashable, layer: Hashable, causal: bool) -> Pattern | None:
    """Read once for all the layers of a forward pass. On a GPU that synchronises, as making the mask did.

    `causal` is only what to look for first. An additive mask has a pattern if it holds 0 and its lowest values alone.
    """
    if torch.compiler.is_compiling() or type(mask) not in PLAIN_TYPES or not q.ndim == k.ndim == 4:
        return None
    (batch, _, queries, _), keys = q.shape, k.shape[2]
    square = queries == keys >= SHORTEST
    by_keys = not causal and keys >= FEWEST_KEYS and queries > 1 and batch * queries * keys >= FEWEST_PAIRS
    if not ((square or by_keys) and batch and k.shape[0] == batch and mask.device == q.device):
        return None
    if mask.shape != (batch, 1, queries, keys) and mask.shape != (batch, 1, 1, keys):
        return None
    if mask.requires_grad or (mask.is_cuda and torch.cuda.is_current_stream_capturing()):
        return None
    # What was read in inference mode cannot be saved for a backward.
    state = writes_to(mask), model, queries, by_keys, torch.is_inference_mode_enabled()
    entry = _seen.get(mask)
    # A layer that asks again is in a new pass, and not every write to a tensor changes its version.
    if entry is None or entry.state != state or layer in entry.layers:
        entry = _seen[mask] = _Seen(state, _read_any(mask[:, 0], queries, square, by_keys), set())
    entry.layers.add(layer)
    return entry.pattern


def _read_any(mask: Tensor, queries: int, square: bool, by_keys: bool) -> Pattern | None:
    if mask.is_floating_point():
        rows = mask[:1] if mask.stride(0) == 0 else mask
        visible = rows == 0
        if not (visible | (rows <= torch.finfo(mask.dtype).min)).all():
            return None
        mask = visible.expand_as(mask)
    elif mask.dtype != torch.bool:
        return None
    if (by_keys or mask.shape[1] == 1) and (pattern := _read_keys(mask, queries)):
        return pattern
    return _read(mask) if square else None


def _read_keys(mask: Tensor, queries: int) -> Pattern | None:
    """If all the queries of a row see the same keys."""
    length = mask.shape[2]
    keys = mask[:, 0].clone()  # a view would keep the mask in `_seen` for good
    position = torch.arange(length, device=mask.device)
    first, last, alike = keys.max(1).indices, (position * keys).amax(1), (mask == mask[:, :1]).flatten(1).all(1)
    firsts, lasts, counts, alikes = torch.stack((first, last, keys.sum(1), alike)).tolist()
    if not all(alikes):
        return None
    pattern = Pattern(None, exact=True, causal=False, blind=not min(counts), share=sum(counts) / len(counts) / length)
    if min(counts) == length:
        return pattern
    pattern = replace(pattern, keys=keys[:, None, None])
    if any(last - first + 1 != count for first, last, count in zip(firsts, lasts, counts, strict=True)):
        return pattern
    cu_q, cu_k = [0], [0]
    for row, (first, count) in enumerate(zip(firsts, counts, strict=True)):
        cu_q += row * queries, (row + 1) * queries
        cu_k += row * length + first, row * length + first + count
    longest = max(end - start for start, end in itertools.pairwise(cu_k))
    on_q, on_k = (torch.tensor(each, dtype=torch.int32, device=mask.device) for each in (cu_q, cu_k))
    return replace(pattern, spans=Spans(on_q, on_k, queries, longest))


def _read(mask: Tensor) -> Pattern | None:
    batch, length, _ = mask.shape
    rows = mask[:1] if mask.stride(0) == 0 else mask
    position = torch.arange(length, device=mask.device)
    sees_any, first = rows.max(2)  # of equal values, the first
    keys, first_seen_by = rows.max(1)
    reaches = torch.stack(((position - first) * sees_any, (position - first_seen_by) * keys))
    left, right = reaches.flatten(1).amax(1).clamp(min=0).tolist()
    band, keys = rows.new_ones((length, length)).tril(right).triu(-left), keys.unsqueeze(1)
    starts = sees_any & (first == position)
    own_start = (position * starts).cummax(1).values
    packing = band & (own_start.unsqueeze(1) == own_start.unsqueeze(2))
    tests = sees_any.all(), keys.all(), (rows == band & keys).all(), (rows == packing).all()
    all_see, unpadded, banded, packed = torch.stack(tests).tolist()

    def within(longest: int) -> Pattern:
        is_open = left >= longest - 1 and (not right or right >= longest - 1)
        share = min(left + right + 1, longest) / length
        return Pattern(None if is_open else (left, right), causal=not right, blind=not all_see, share=share)

    if banded:
        return replace(within(length), exact=True, keys=None if unpadded else keys.unsqueeze(1))
    if not packed:
        return None if right else within(length)
    boundaries = torch.cat((starts.expand(batch, -1).flatten(), starts.new_ones(1))).nonzero()[:, 0].int()
    longest = int(boundaries.diff().max())
    return replace(within(longest), exact=True, boundaries=boundaries, longest=longest)
