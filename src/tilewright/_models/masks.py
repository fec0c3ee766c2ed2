"""What a dense attention mask amounts to.

transformers writes causality, windows, padding and packing into one (B, 1, S, S) mask, and a kernel that is given
only that must visit every tile. The pattern is read from the values, so it holds for a mask of any origin.
"""

from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from tilewright._runtime.registry import PLAIN_TYPES
from tilewright._runtime.torch_internals import version_of

SHORTEST = 256  # below this there are too few tiles to skip


@dataclass(frozen=True)
class Pattern:
    """A causal mask. Nothing further than `window` to the left is visible; None is no limit."""

    window: tuple[int, int] | None
    exact: bool = False  # the window, `keys` and `boundaries` say it all
    keys: Tensor | None = None  # (B, 1, 1, S): False at padding
    boundaries: Tensor | None = None  # of the sequences that are packed in the flattened batch
    longest: int = 0


@dataclass(frozen=True, eq=False)
class Packing:
    """Given to a layer in place of a mask: its (1, T, H) input holds sequences end to end, each causal in itself.

    Tokens after the last boundary see no key, and attention gives them zeros.
    """

    boundaries: Tensor  # int32 cu_seqlens, on the device
    longest: int
    window: tuple[int, int] | None = None  # (left, 0)
    ndim: ClassVar[int] = 4  # GPT-2 reshapes a mask with fewer

    def to(self, device: torch.device, non_blocking: bool = False) -> "Packing":
        """accelerate calls this for a layer on another device."""
        return Packing(self.boundaries.to(device, non_blocking=non_blocking), self.longest, self.window)


_seen = WeakIdKeyDictionary()  # a mask -> its version, its pattern, and the layers that have asked


def pattern_of(mask: Tensor, q: Tensor, k: Tensor, layer: int | None) -> Pattern | None:
    """Read once for all the layers of a forward pass. On a GPU that synchronises, as making the mask did."""
    batch, _, length, _ = q.shape
    if torch.compiler.is_compiling() or length < SHORTEST or k.shape[2] != length or k.shape[0] != batch or not batch:
        return None
    if type(mask) not in PLAIN_TYPES or mask.dtype != torch.bool or mask.shape != (batch, 1, length, length):
        return None
    if mask.is_cuda and torch.cuda.is_current_stream_capturing():
        return None
    version = None if mask.is_inference() else version_of(mask)
    entry = _seen.get(mask)
    # A layer that asks again is in a new pass, and not every write to a tensor changes its version.
    if entry is None or entry[0] != version or layer in entry[2]:
        entry = _seen[mask] = version, _read(mask[:, 0]), set()
    entry[2].add(layer)
    return entry[1]


def _read(mask: Tensor) -> Pattern | None:
    batch, length, _ = mask.shape
    rows = mask[:1] if mask.stride(0) == 0 else mask
    position = torch.arange(length, device=mask.device)
    sees_any, first = rows.max(2)  # of equal values, the first
    left = int(((position - first) * sees_any).max().clamp(min=0))
    causal = rows.new_ones((length, length)).tril()
    band, keys = causal.triu(-left), rows.any(1, keepdim=True)
    starts = sees_any & (first == position)
    own_start = (position * starts).cummax(1).values
    packing = band & (position >= own_start.unsqueeze(2))
    tests = (rows & ~causal).any(), keys.all(), (rows == band & keys).all(), (rows == packing).all()
    looks_ahead, unpadded, banded, packed = torch.stack(tests).tolist()

    if looks_ahead:
        return None
    window = (left, 0) if left < length - 1 else None
    if banded:
        return Pattern(window, exact=True, keys=None if unpadded else keys.unsqueeze(1))
    if not packed:
        return Pattern(window)
    boundaries = torch.cat((starts.expand(batch, -1).flatten(), starts.new_ones(1))).nonzero()[:, 0].int()
    longest = int(boundaries.diff().max())
    return Pattern(window if left < longest - 1 else None, exact=True, boundaries=boundaries, longest=longest)
