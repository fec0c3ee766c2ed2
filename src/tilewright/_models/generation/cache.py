"""The keys, values and states of one call. Keys grow with the reply, and a layer with a window keeps a ring."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tilewright._fused.decoding.records import Decoder
from tilewright._models.generation.states import States
from tilewright._runtime.layout import ceil_div

GRAIN = 256  # tokens
LAG = 2  # steps that may run before the host learns that the reply has ended. A ring has room for them


class Tokens(NamedTuple):
    """Where tokens lie in a layer's (rows, heads, columns, head_dim), and in our cache. Each is (T,), on the host."""

    rows: Tensor
    columns: Tensor
    slots: Tensor
    numbers: Tensor  # in its sequence, not counting padding


class Cache:
    """Sequence i has slot i. `lengths`, on the host, are those of the prompts; `rings` are the windows or None."""

    def __init__(
        self, decoder: Decoder, device: torch.device, lengths: Tensor, rings: Sequence[int | None], most_steps: int
    ) -> None:
        self._device, self._lengths, self._rings, self._most_steps = device, lengths, rings, most_steps
        self._longest = int(lengths.max())
        self.capacity = _whole_grains(self._longest + min(most_steps, GRAIN))
        self.states = States(decoder, device, lengths)
        self.layers = {  # the keys and values of those that have no states
            i: torch.zeros(
                (2, len(lengths), layer.attention.kv_heads, self._capacity_of(ring), layer.attention.head_dim),
                dtype=decoder.dtype,
                device=device,
            )
            for i, (layer, ring) in enumerate(zip(decoder.layers, rings, strict=True))
            if i not in self.states.layers
        }

    @property
    def room(self) -> int:
        """How many steps fit."""
        return self.capacity - self._longest

    def _capacity_of(self, ring: int | None) -> int:
        return self.capacity if ring is None else min(self.capacity, _whole_grains(ring + LAG))

    def grow(self) -> None:
        """A layer at a time, so that only one is held twice. A ring has not wrapped while it can still grow."""
        wanted = min(self.capacity * 3 // 2, self._longest + self._most_steps)
        self.capacity = _whole_grains(max(wanted, self.capacity + 1))
        for i in self.layers:
            if added := self._capacity_of(self._rings[i]) - self.layers[i].shape[3]:
                self.layers[i] = torch.nn.functional.pad(self.layers[i], (0, 0, 0, added))

    def reorder(self, sources: Tensor, steps: int) -> None:
        self.states.reorder(sources)
        for layer in self.layers.values():
            used = layer[:, :, :, : self._longest + steps]
            used.copy_(used.index_select(1, sources))

    def places(self, tokens: Tokens, layer: int) -> Tensor:
        """Of those tokens that the layer keeps, for `write`."""
        capacity = self.layers[layer].shape[3]
        places = torch.stack((*tokens[:3], tokens.numbers % capacity))
        if capacity < self._longest:
            places = places[:, tokens.numbers >= self._lengths[tokens.slots] - capacity]
        return places.to(self._device, non_blocking=True)

    def write(self, layer: int, places: Tensor, keys: Tensor, values: Tensor) -> None:
        rows, columns, slots, numbers = places
        for ours, theirs in zip(self.layers[layer], (keys, values), strict=True):
            ours[slots, :, numbers] = theirs[rows, :, columns].to(ours.dtype)

    def append_to(self, theirs: Any, width: int, steps: int) -> None:
        """Brings transformers' cache up to `steps` after the prompts, which it pads on the left to `width`.

        What a ring has lost, a sliding layer of theirs drops too. Ours goes as theirs grows.
        """
        columns = torch.arange(int(theirs.get_seq_length()) - width, steps, device="cpu")
        if not len(columns):
            return
        numbers = (self._lengths.unsqueeze(1) + columns).to(self._device)[None, :, None, :, None]
        self.states.append_to(theirs, len(columns), steps)
        for i in list(self.layers):
            layer = self.layers.pop(i)
            places = (numbers % layer.shape[3]).expand(2, -1, layer.shape[2], -1, layer.shape[4])
            theirs.update(*layer.gather(3, places).masked_fill_(numbers < 0, 0), i)


def _whole_grains(tokens: int) -> int:
    return max(1, ceil_div(tokens, GRAIN)) * GRAIN
