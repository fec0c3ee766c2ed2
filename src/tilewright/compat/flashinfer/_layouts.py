"""FlashInfer's ways of describing tensors: ragged `indptr` arrays, and the NHD and HND caches."""

from typing import Any

import torch
from torch import Tensor

from tilewright._runtime import checks

PagedCache = Tensor | tuple[Tensor, Tensor]


def check_vector(op: str, name: str, value: Any, beside: Any = None, length: int | None = None) -> None:
    """`value` is an integer vector, of this length and on the device of `beside` where those are given."""
    checks.indices(op, name, value, value if beside is None else beside)
    if value.ndim != 1 or (length is not None and value.shape[0] != length):
        expected = "one axis" if length is None else f"shape ({length},)"
        raise ValueError(f"{op}: {name} must have {expected}; got shape {tuple(value.shape)}")


def count_segments(op: str, name: str, indptr: Any, beside: Any = None) -> int:
    check_vector(op, name, indptr, beside)
    if indptr.shape[0] < 1:
        raise ValueError(f"{op}: {name} must have shape (batch_size + 1,); got {tuple(indptr.shape)}")
    return indptr.shape[0] - 1


def spread(indptr: Tensor, starts: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """For each of `count` items: its segment, and `starts[segment]` plus its place there. (-1, 0) if it is in none."""
    items = torch.arange(count, device=indptr.device)
    segment = torch.searchsorted(indptr.long().contiguous(), items, right=True) - 1
    outside = (segment < 0) | (segment >= starts.shape[0])
    shifts = torch.nn.functional.pad(starts.long() - indptr[:-1], (0, 1))
    return segment.masked_fill(outside, -1), (items + shifts[segment]).masked_fill(outside, 0)


def tokens_first(op: str, name: str, x: Any, kv_layout: str, axes: int) -> Tensor:
    """A view of keys or values that ends in (tokens, heads, D)."""
    checks.one_of(op, "kv_layout", kv_layout, ("NHD", "HND"))
    if not isinstance(x, Tensor) or not x.is_floating_point():
        raise TypeError(f"{op}: {name} must be a floating tensor; got {checks.describe(x)}")
    if x.ndim != axes:
        raise ValueError(f"{op}: {name} must have {axes} axes; got shape {tuple(x.shape)}")
    return x if kv_layout == "NHD" else x.transpose(-3, -2)


def one_head(op: str, name: str, x: Any, axes: int) -> Tensor:
    """A view of a latent, which has `axes` axes and none for heads, that ends in (1, D)."""
    return tokens_first(op, name, x, "NHD", axes).unsqueeze(-2)


def split_cache(op: str, cache: Any, kv_layout: str) -> tuple[Tensor, Tensor]:
    """Views of the keys and the values as (pages, page_size, heads, D). Pages of one token may lack that axis."""
    if isinstance(cache, Tensor):
        if cache.ndim not in (4, 5) or cache.shape[1] != 2:
            raise ValueError(f"{op}: paged_kv_cache must have shape (pages, 2, ...); got {tuple(cache.shape)}")
        cache = cache[:, 0], cache[:, 1]
    if not isinstance(cache, (tuple, list)) or len(cache) != 2:
        raise TypeError(f"{op}: paged_kv_cache must be a tensor or a pair of them; got {checks.describe(cache)}")
    k, v = (x.unsqueeze(1 if kv_layout == "NHD" else 2) if getattr(x, "ndim", 0) == 3 else x for x in cache)
    return tokens_first(op, "paged_kv_cache", k, kv_layout, 4), tokens_first(op, "paged_kv_cache", v, kv_layout, 4)
