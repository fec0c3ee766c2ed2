"""How the convolution's programs share out the tokens.

The sequences lie end to end on a line, each after a head of `HEAD` places that stands for the cost of starting it. A
program takes one run of that line, so it has as much work as the next whatever the lengths, and every sequence, even an
empty one, has a program that owns its first place and writes its states. `bounds` is cu_seqlens, or None for a batch.
"""

import triton
import triton.language as tl

HEAD = tl.constexpr(8)
_SCAN = tl.constexpr(256)


@triton.jit
def sequences_of_run(
    bounds: tl.tensor, sequences: tl.tensor, tokens: tl.tensor, run_start: tl.tensor, run_end: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The first sequence that the run touches, how many it does, and whether the boundaries are valid.

    Each program checks them as it searches them, which spares a launch. If they are bad, every sequence is empty.
    Loops that follow must count from 0: from Triton 3.7 on, one that starts at a value that an earlier loop gave
    loses its wide stores.
    """
    if bounds is None:
        first, last, valid = run_start // (tokens + HEAD), tl.cdiv(run_end, tokens + HEAD), True
    else:
        passed = tl.zeros((_SCAN,), tl.int32)
        reached, faults = passed, passed
        for scanned in range(0, sequences + 1, _SCAN):
            index = scanned + tl.arange(0, _SCAN)
            exists = index <= sequences
            bound = tl.load(bounds + index, exists, 0).to(tl.int64)
            before = tl.load(bounds + index - 1, exists & (index > 0), 0).to(tl.int64)
            place = bound + index.to(tl.int64) * HEAD
            passed += (exists & (index > 0) & (place <= run_start)).to(tl.int32)
            reached += (exists & (place < run_end)).to(tl.int32)
            faults |= ((bound < before) | (bound > tokens)).to(tl.int32)
        valid = tl.max(faults) == 0
        first = tl.where(valid, tl.sum(passed), run_start // HEAD)
        last = tl.where(valid, tl.sum(reached), tl.cdiv(run_end, HEAD))
    return first, tl.minimum(last, sequences) - first, valid


@triton.jit
def piece_of(
    bounds: tl.tensor,
    sequence: tl.tensor,
    tokens: tl.tensor,
    run_start: tl.tensor,
    run_end: tl.tensor,
    valid: tl.tensor,
) -> tuple[tl.tensor, ...]:
    """The sequence's row of the batch, start and end; the run's first token and count of it; whether it owns it."""
    if bounds is None:
        row, start, end = sequence, 0, tokens
        shift = sequence * (tokens + HEAD) + HEAD
    else:
        row = 0
        start = tl.load(bounds + sequence, valid, 0).to(tl.int64)
        end = tl.load(bounds + sequence + 1, valid, 0).to(tl.int64)
        shift = (sequence + 1) * HEAD
    begin = tl.minimum(tl.maximum(run_start - shift, start), end)
    count = tl.maximum(tl.minimum(run_end - shift, end) - begin, 0).to(tl.int32)
    return row, start, end, begin, count, run_start <= start + shift - HEAD


@triton.jit
def spoiled(values: tl.tensor, bounds: tl.tensor, valid: tl.tensor) -> tl.tensor:
    if bounds is not None:
        values = tl.where(valid, values, float("nan"))
    return values


@triton.jit
def fill_outside(
    columns: tl.tensor,
    inside: tl.tensor,
    channels: tl.tensor,
    bounds: tl.tensor,
    sequences: tl.tensor,
    tokens: tl.tensor,
    run_start: tl.tensor,
    run_end: tl.tensor,
    valid: tl.tensor,
) -> None:
    """Zeros for the run's tokens that are in no sequence."""
    if bounds is not None:
        zeros = spoiled(tl.zeros(columns.shape, tl.float32), bounds, valid)
        heads = tl.cast(sequences, tl.int64) * HEAD
        for token in range(run_start, tl.minimum(run_end, tl.load(bounds, valid, 0).to(tl.int64))):
            tl.store(columns + tl.cast(token, tl.int64) * channels, zeros, inside)
        tail = tl.maximum(run_start - heads, tl.load(bounds + sequences, valid, 0).to(tl.int64))
        for token in range(tl.minimum(run_end - heads, tokens) - tail):
            tl.store(columns + (tail + token) * channels, zeros, inside)
