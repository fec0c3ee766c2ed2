"""Which tokens of a (B, S) batch the layers run on. It is worked out on the host, from one copy of the mask."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tilewright._models.masks import Packing


@dataclass(frozen=True)
class Causal:
    """What a backbone's own code holds in the place of a causal mask. Its layers get a `Packing`."""

    window: int | None = None  # how many tokens each sees, itself included

    def __getitem__(self, index: Any) -> "Causal":
        return self  # the plan has checked that it takes everything

    def over(self, packing: Packing) -> Packing:
        if self.window is None or packing.longest <= self.window:
            return packing
        return replace(packing, window=(self.window - 1, 0))


@dataclass(frozen=True)
class Layout:
    batch: int
    length: int
    packing: Packing
    index: Tensor | None = None  # of each token in the flattened batch; None if that is all of them, in order
    column: Tensor | None = None  # and in its row

    def gather(self, x: Tensor) -> Tensor:
        """(B or 1, S, ...) -> (1, T, ...)"""
        if self.index is None or self.column is None:
            return x.expand(self.batch, *x.shape[1:]).flatten(0, 1).unsqueeze(0)
        if x.shape[0] == 1:
            return x.index_select(1, self.column.to(x.device))  # a device_map may put the rotary tables elsewhere
        return x.flatten(0, 1).index_select(0, self.index.to(x.device)).unsqueeze(0)

    def scatter_rows(self, rows: Tensor) -> Tensor:
        """(T, N) -> (B × S, N), with zeros for the tokens that were left out."""
        if self.index is None:
            return rows
        return rows.new_zeros(self.batch * self.length, rows.shape[1]).index_copy_(0, self.index.to(rows.device), rows)

    def by_row(self, states: Tensor) -> Tensor:
        """(sequences, ...) -> (B, ...), where no row has two. One with none gets zeros."""
        if len(states) == self.batch or self.index is None:
            return states
        rows = (self.index[self.packing.boundaries[:-1]] // self.length).to(states.device)
        return states.new_zeros(self.batch, *states.shape[1:]).index_copy(0, rows, states)

    def scatter(self, x: Tensor) -> Tensor:
        """(1, T, N) -> (B, S, N)"""
        return self.scatter_rows(x.squeeze(0)).unflatten(0, (self.batch, self.length))


def without_padding(
    mask: Tensor,
    needed: Tensor | None,
    window: int | None,
    device: torch.device,
    *,
    eager: bool = False,
    why_left_pads_count: Callable[[], str] | None = None,
) -> Layout | str:
    """The tokens that are unmasked or `needed`. Or why they would not get stock's values; empty if none is masked.

    `why_left_pads_count` is given for layers that carry a state from token to token.
    """
    batch, length = mask.shape
    if needed is None:
        real = mask.cpu().bool()
    else:
        real, needed = torch.stack((mask.bool(), needed.to(mask.device))).cpu()
    seen = real.cumsum(1)
    lengths = seen[:, -1]
    index = real.flatten().nonzero().squeeze(1)
    if len(index) == batch * length:
        return ""
    if not len(index):
        return "every token is masked"
    boundaries = F.pad(lengths[lengths > 0].cumsum(0), (1, 0))

    if why_left_pads_count or (window is not None and window < length):
        spans = index[boundaries[1:] - 1] - (firsts := index[boundaries[:-1]]) + 1
    if why_left_pads_count:
        if (spans > boundaries.diff()).any():
            return "a row has masked tokens inside it, which decay the state and take a place in the convolution"
        pads_count = (firsts % length).any() or (needed is not None and (needed & (seen == 0)).any())
        if pads_count and (why := why_left_pads_count()):
            return why
    if window is not None and window < length and ((spans > window) & (spans > boundaries.diff())).any():
        return "a row has masked tokens inside it, which the sliding window counts"
    packing = packing_of(boundaries, device)
    if needed is not None and (loose := needed & ~real).any():
        if seen[loose].any():
            return "a masked token after a real one predicts a label; set that label to -100"
        if eager:  # whose softmax spreads such a token over all the masked keys
            return 'a pad predicts the first token of its row, and the attention is "eager"; set that label to -100'
        # These see no key, and attention gives them zeros, as it does for tokens after the last sequence.
        index = torch.cat((index, loose.flatten().nonzero().squeeze(1)))
        packing = replace(packing, in_sequences=torch.arange(len(index), device=device)[None] < int(boundaries[-1]))
    index, column = torch.stack((index, index % length)).to(device, non_blocking=True)
    return Layout(batch, length, packing, index, column)


def read_dense(masks: dict[str, Any], window: int | None) -> tuple[Tensor, dict[str, Causal]] | str:
    """The (B, S) mask that these (B, 1, S, S) ones were made from, and what each adds. Empty if none hides a token."""
    dense = [each for each in masks.values() if each is not None]
    if len(dense) < len(masks) or not dense:
        return ""
    shape: Any = getattr(dense[0], "shape", ())
    if any(type(each) is not Tensor or each.shape != shape for each in dense) or shape[1:] != (1, *shape[-1:] * 2):
        return ""
    seen = [each[:, 0] if each.dtype is torch.bool else each[:, 0] == 0 for each in dense]
    keys = seen[0].diagonal(0, 1, 2)
    causal = keys.new_ones(shape[2:]).tril()
    bands = {Causal(): causal, Causal(window): causal.triu(1 - (window or shape[2]))}
    tests = [(each == band & keys.unsqueeze(1)).all() for each in seen for band in bands.values()]
    tests += [
        (each.masked_fill(each == 0, -torch.inf) <= torch.finfo(each.dtype).min).all()
        for each in dense
        if each.is_floating_point()
    ]
    results = iter(torch.stack(tests).tolist())
    kinds = [[kind for kind in bands if next(results)] for _ in seen]
    if not (all(kinds) and all(results)):
        return "its masks are not plainly causal, as where an image's tokens see each other"
    return keys, {name: kind[0] for name, kind in zip(masks, kinds, strict=True)}


def of_packed_rows(position_ids: Tensor, batch: int, device: torch.device) -> Layout | str:
    """A sequence starts wherever a position is not the last one plus 1, as in transformers. Empty if only rows do."""
    positions = position_ids.cpu().expand(batch, -1)
    boundaries = boundaries_at(positions.diff() != 1)
    return Layout(batch, positions.shape[1], packing_of(boundaries, device)) if len(boundaries) > batch + 1 else ""


def boundaries_at(restarts: Tensor) -> Tensor:
    """Of the flattened batch, from (B, S - 1) flags for all but each row's first token. A GPU synchronises."""
    starts = F.pad(restarts, (1, 0), value=True)
    return F.pad(starts.flatten(), (0, 1), value=True).nonzero().squeeze(1)


def packing_of(boundaries: Tensor, device: torch.device) -> Packing:
    return Packing(boundaries.int().to(device, non_blocking=True), int(boundaries.diff().max()))
