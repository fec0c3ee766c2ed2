"""Packed sequences on a GPU, where the host does not read their boundaries."""

import triton
import triton.language as tl
from torch import Tensor

from tilewright._kernels.gpu.launch import launcher
from tilewright._kernels.sequences import check_boundaries
from tilewright._runtime.targets import target_of

_BLOCK, _THREADS = 1024, 256


@triton.jit(do_not_specialize=["sequences", "tokens"], do_not_specialize_on_alignment=["cu_seqlens"])
def tw_sequences_check(
    cu_seqlens: tl.tensor, bounds: tl.tensor, sequences: tl.tensor, tokens: tl.tensor, BLOCK: tl.constexpr
) -> None:
    faults = tl.zeros((BLOCK,), tl.int32)
    for first in range(0, sequences + 1, BLOCK):
        i = first + tl.arange(0, BLOCK)
        bound = tl.load(cu_seqlens + i, i <= sequences, 0)
        before = tl.load(cu_seqlens + i - 1, (i > 0) & (i <= sequences), 0)
        faults |= ((bound < before) | (bound > tokens)).to(tl.int32)
    fault = tl.max(faults)
    for first in range(0, sequences + 2, BLOCK):
        i = first + tl.arange(0, BLOCK)
        bound = tl.load(cu_seqlens + i, (i <= sequences) & (fault == 0), 0)
        tl.store(bounds + i, tl.where(i > sequences, fault, bound), i <= sequences + 1)


def safe_bounds(op: str, cu_seqlens: Tensor, tokens: int) -> Tensor:
    """A copy of contiguous int64 `cu_seqlens` that kernels may trust, followed by a flag for `filler`.

    If the values fall or pass the end, every sequence in it is empty.
    """
    check_boundaries(op, "cu_seqlens", cu_seqlens, tokens)
    bounds = cu_seqlens.new_empty(len(cu_seqlens) + 1)
    launch = launcher(tw_sequences_check, BLOCK=_BLOCK, num_warps=target_of(bounds).warps(_THREADS))
    launch((1,), cu_seqlens, bounds, len(cu_seqlens) - 1, tokens)
    return bounds


@triton.jit
def filler(bounds: tl.tensor, sequences: tl.tensor) -> tl.tensor:
    """Zero, or NaN if the boundaries were bad: the result for tokens in no sequence, and a term for the others."""
    return tl.where(tl.load(bounds + sequences + 1) != 0, float("nan"), 0.0)


@triton.jit(do_not_specialize=["sequences", "tokens"])
def tw_sequences_fill_outside(
    results: tl.tuple,
    widths: tl.tuple,
    bounds: tl.tensor,
    sequences: tl.tensor,
    tokens: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    head, inside = tl.load(bounds), tl.load(bounds + sequences) - tl.load(bounds)
    value = filler(bounds, sequences) + tl.zeros((BLOCK,), tl.float32)
    for which in tl.static_range(len(results)):
        width = widths[which]
        for first in range(tl.program_id(0) * BLOCK, (tokens - inside) * width, tl.num_programs(0) * BLOCK):
            at = first + tl.arange(0, BLOCK)
            at += tl.where(at < head * width, 0, inside * width)
            tl.store(results[which] + at, value, at < tokens.to(tl.int64) * width)


def fill_outside(bounds: Tensor, *results: Tensor) -> None:
    """Writes `filler` to the tokens that are in no sequence, in each contiguous (1, tokens, ...)."""
    target, tokens = target_of(bounds), results[0].shape[1]
    if tokens:
        launch = launcher(tw_sequences_fill_outside, BLOCK=_BLOCK, num_warps=target.warps(_THREADS))
        widths = tuple([result.numel() // tokens for result in results])
        launch((target.cores,), results, widths, bounds, len(bounds) - 2, tokens)


@triton.jit
def first_slot(bounds: tl.tensor, sequence: tl.tensor, CHUNK: tl.constexpr) -> tl.tensor:
    """With each sequence cut into chunks, the slot of its first. The rest follow, and a slot may be left unused."""
    return tl.load(bounds + sequence) // CHUNK + sequence


def count_slots(tokens: int, sequences: int, chunk: int) -> int:
    return tokens // chunk + sequences


@triton.jit
def sequence_at(bounds: tl.tensor, sequences: tl.tensor, slot: tl.tensor, CHUNK: tl.constexpr) -> tl.tensor:
    """The last sequence whose first slot is not after `slot`, or 0 if there is none. There must be a sequence."""
    found, span = 0, sequences
    while span > 1:
        span = tl.cdiv(span, 128)
        sequence = found + tl.arange(0, 128) * span
        starts = tl.load(bounds + sequence, sequence < sequences, 0) // CHUNK + sequence
        found += tl.maximum(tl.sum(((sequence < sequences) & (starts <= slot)).to(tl.int32)) - 1, 0) * span
    return found
