"""The decoding step on a CPU."""

from collections.abc import Callable, Sequence

from torch import Tensor

from tilewright._fused.decoding import reference
from tilewright._fused.decoding.records import Decoder, LayerCache, Rows


def bind(decoder: Decoder, rows: Rows, caches: Sequence[LayerCache], logits: Tensor) -> Callable[[], None]:
    def step() -> None:  # a stand-in, until the C++ step replaces it
        logits.copy_(reference.decode_step(*rows, decoder, caches).detach())

    return step
