"""What the delta nets remember of one call's sequences. A step changes it for good, so none may run in vain."""

from typing import Any

import torch
from torch import Tensor

from tilewright._fused.decoding.records import Decoder, DeltaCache, DeltaNet


def zero_states(net: DeltaNet, slots: int, dtype: torch.dtype, device: torch.device) -> DeltaCache:
    channels, width = net.taps.shape
    return DeltaCache(
        torch.zeros((slots, width, channels), dtype=dtype, device=device),
        torch.zeros((slots, net.value_heads, net.key_dim, net.value_dim), dtype=torch.float32, device=device),
    )


class States:
    """Sequence i has slot i. `lengths`, on the host, are those of the prompts."""

    def __init__(self, decoder: Decoder, device: torch.device, lengths: Tensor) -> None:
        self._device, self._lengths = device, lengths
        self._known_places: dict[tuple[int, int, int], Tensor] = {}
        self.layers = {
            number: zero_states(layer.attention, len(lengths), decoder.dtype, device)
            for number, layer in enumerate(decoder.layers)
            if type(layer.attention) is DeltaNet
        }

    def _places(self, recent: Tensor, count: int, steps: int) -> Tensor:
        """(slots, count, channels): of each sequence's last inputs, the oldest first, `steps` after its prompt."""
        _, width, channels = recent.shape
        if (key := (width, count, steps)) not in self._known_places:
            numbers = self._lengths.unsqueeze(1) + torch.arange(steps - count, steps, device="cpu")
            self._known_places[key] = (numbers % width).to(self._device, non_blocking=True).unsqueeze(2)
        return self._known_places[key].expand(-1, -1, channels)

    def write_inputs(self, layer: int, inputs: Tensor) -> None:
        """The convolution's last ones in each prompt, (slots, any number, channels)."""
        recent = self.layers[layer].recent
        inputs = inputs[:, -recent.shape[1] :]
        recent.scatter_(1, self._places(recent, inputs.shape[1], 0), inputs.to(recent.dtype))

    def write_state(self, layer: int, state: Tensor) -> None:
        self.layers[layer].state.copy_(state)

    def read_from(self, theirs: Any) -> None:
        """transformers' cache, after the prompts. It keeps its own copy, which an interrupted reply leaves alone."""
        for number in self.layers:
            self.write_inputs(number, theirs.layers[number].conv_states[0].mT)
            self.write_state(number, theirs.layers[number].recurrent_states[0])

    def reorder(self, sources: Tensor) -> None:
        """Among sequences of equal lengths."""
        for layer in self.layers.values():
            for each in layer:
                each.copy_(each.index_select(0, sources))

    def append_to(self, theirs: Any, added: int, steps: int) -> None:
        """Brings transformers' cache up to `steps` after the prompts, which is `added` tokens on. Ours goes."""
        for number in list(self.layers):
            recent, state = self.layers.pop(number)
            count = min(added, width := recent.shape[1])
            inputs = recent.gather(1, self._places(recent, count, steps))
            theirs.update_conv_state(inputs.mT, number, conv_kernel_size=width)
            theirs.update_recurrent_state(state, number)
            # Newer releases count a layer's tokens, and have seen only the last few.
            if (counter := getattr(theirs.layers[number], "cumulative_length_linear", None)) is not None:
                counter.add_(added - count)
