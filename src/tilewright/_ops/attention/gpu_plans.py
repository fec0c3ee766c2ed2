"""Small kernels that run before attention: one divides packed sequences into tiles, one finds a mask's extent."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from tilewright._kernels.gpu.launch import launcher
from tilewright._ops.attention.gpu_tiles import PLAN_FIELDS
from tilewright._runtime.layout import ceil_div

_SLOTS = tl.constexpr(256)


@triton.jit
def _count_faults(bounds: tl.tensor, sequences: tl.tensor, tokens: tl.tensor, longest: tl.tensor) -> tl.tensor:
    faults = tl.zeros((_SLOTS,), tl.int32)
    for first in range(0, sequences + 1, _SLOTS):
        i = tl.minimum(first + tl.arange(0, _SLOTS), sequences)
        start, end = tl.load(bounds + i), tl.load(bounds + tl.minimum(i + 1, sequences))
        faults += ((start < 0) | (end < start) | (end > tokens) | (end - start > longest)).to(tl.int32)
    return tl.sum(faults)


@triton.jit
def _fill(target: tl.tensor, count: tl.tensor, stride: tl.tensor, value: tl.tensor) -> None:
    for first in range(0, count, _SLOTS):
        i = first + tl.arange(0, _SLOTS)
        tl.store(target + i.to(tl.int64) * stride, value, i < count)


@triton.jit(
    do_not_specialize=[
        *("sequences", "tokens", "other_tokens", "longest", "other_longest", "group", "block", "slots"),
        *("heads", "width", "second_width"),
    ],
    do_not_specialize_on_alignment=["bounds", "other_bounds"],
)
def _plan_tiles(
    plan: tl.tensor,
    bounds: tl.tensor,
    other_bounds: tl.tensor,
    result: tl.tensor,
    second_result: tl.tensor,
    lse: tl.tensor,
    sequences: tl.tensor,
    tokens: tl.tensor,
    other_tokens: tl.tensor,
    longest: tl.tensor,
    other_longest: tl.tensor,
    group: tl.tensor,
    block: tl.tensor,
    slots: tl.tensor,
    heads: tl.tensor,
    width: tl.tensor,
    second_width: tl.tensor,
) -> None:
    faults = _count_faults(bounds, sequences, tokens, longest)
    if other_bounds is not None:
        faults += _count_faults(other_bounds, sequences, other_tokens, other_longest)
    sound = faults == 0

    # Sequence i's tiles start at slot bounds[i] * group // block + i, which leaves room for each short last tile.
    slot = tl.program_id(0) * _SLOTS + tl.arange(0, _SLOTS)
    sequence = tl.zeros((_SLOTS,), tl.int32)
    remaining = sequences
    while remaining > 1:
        probe = sequence + remaining // 2
        sequence = tl.where(tl.load(bounds + probe).to(tl.int64) * group // block + probe <= slot, probe, sequence)
        remaining -= remaining // 2
    following = tl.minimum(sequence + 1, sequences)
    start = tl.load(bounds + sequence).to(tl.int64)
    length, first = tl.load(bounds + following) - start, (slot - start * group // block - sequence) * block
    used = sound & (first >= 0) & (first < length * group)
    other_start, other_length = start * 0, start * 0
    if other_bounds is not None:
        other_start = tl.load(other_bounds + sequence)
        other_length = tl.load(other_bounds + following) - other_start
    fields = (sequence, first, start, length, other_start, other_length)
    for field in tl.static_range(6):
        tl.store(plan + slot * PLAN_FIELDS + field, tl.where(used, fields[field], 0), slot < slots)

    # No tile covers the tokens outside every sequence, or any token at all if the bounds are unsound.
    begin = tl.where(sound, tl.load(bounds), 0).to(tl.int32)
    covered = tl.where(sound, tl.load(bounds + sequences), 0).to(tl.int32) - begin
    filler = tl.where(sound, 0.0, float("nan"))
    for i in range(tl.program_id(0), tokens - covered, tl.num_programs(0)):
        token = tl.where(i < begin, i, i + covered).to(tl.int64)
        _fill(result + token * heads * width, heads * width, 1, filler)
        if second_result is not None:
            _fill(second_result + token * heads * second_width, heads * second_width, 1, filler)
        if lse is not None:
            _fill(lse + token, heads, tokens, filler - float("inf"))


def plan_tiles(
    own: tuple[Tensor, int, int],
    other: tuple[Tensor | None, int, int],
    group: int,
    block: int,
    result: Tensor,
    second_result: Tensor | None = None,
    lse: Tensor | None = None,
) -> Tensor:
    """A row for each tile of `block` rows, where a token has `group` rows. Some rows stand for empty tiles.

    `own` and `other` are each side's (cu_seqlens, tokens, longest sequence). The results, which have heads inside
    tokens, get zeros where no tile will write. Unsound bounds give no tiles, and NaN throughout.
    """
    (bounds, tokens, longest), (other_bounds, other_tokens, other_longest) = own, other
    sequences = bounds.shape[0] - 1
    slots = tokens * group // block + sequences
    plan = bounds.new_empty((slots, PLAN_FIELDS.value), dtype=torch.int32)
    lengths = (sequences, tokens, other_tokens, min(longest, tokens), min(other_longest, other_tokens))
    widths = (result.shape[1], result.shape[3], 0 if second_result is None else second_result.shape[3])
    tensors = (plan, bounds, other_bounds, result, second_result, lse)
    programs = max(ceil_div(slots, _SLOTS.value), min(tokens, 128))
    launcher(_plan_tiles, num_warps=4)((programs,), *tensors, *lengths, group, block, slots, *widths)
    return plan


@triton.jit(do_not_specialize=["heads", "rows", "columns"])
def _find_extents(
    extents: tl.tensor,
    mask: tl.tuple,
    heads: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    blocks = tl.cdiv(rows, ROWS)
    matrix = (tl.program_id(0) // blocks).to(tl.int64)
    row = (tl.program_id(0) % blocks * ROWS + tl.arange(0, ROWS)).to(tl.int64)
    pointers = mask[0] + matrix // heads * mask[1] + matrix % heads * mask[2] + row[:, None] * mask[3]
    begin, end = tl.zeros((ROWS, COLUMNS), tl.int32) + columns, tl.zeros((ROWS, COLUMNS), tl.int32)
    for first in range(0, columns, COLUMNS):
        column = first + tl.arange(0, COLUMNS)[None, :]
        inside = (row < rows)[:, None] & (column < columns)
        value = tl.load(pointers + column.to(tl.int64) * mask[4], inside, 0)
        visible = inside & (value != (float("-inf") if value.dtype.is_floating() else 0))
        begin, end = tl.where(visible, tl.minimum(begin, column), begin), tl.where(visible, column + 1, end)
    target = extents + (matrix * rows + row) * 2
    tl.store(target, tl.min(begin, 1), row < rows)
    tl.store(target + 1, tl.max(end, 1), row < rows)


def find_extents(mask: Tensor) -> tuple[Tensor, int, int, int]:
    """For each row of a (B, H, rows, columns) mask, its first visible column and one past its last; and strides."""
    batch, heads, rows = (size if stride else 1 for size, stride in zip(mask.shape[:3], mask.stride(), strict=False))
    extents = mask.new_empty((batch, heads, rows, 2), dtype=torch.int32)
    block, step = (64, 32) if mask.stride(2) == 1 else (8, 256)
    launch = launcher(_find_extents, ROWS=block, COLUMNS=step, num_warps=4)
    launch((batch * heads * ceil_div(rows, block),), extents, (mask, *mask.stride()), heads, rows, mask.shape[3])
    return extents, 2 * heads * rows * (batch > 1), 2 * rows * (heads > 1), 2 * (rows > 1)


@triton.jit
def narrow(
    begin: tl.tensor,
    end: tl.tensor,
    extents: tl.tuple,
    batch: tl.tensor,
    head: tl.tensor,
    row: tl.tensor,
    inside: tl.tensor,
) -> tuple[tl.tensor, tl.tensor]:
    """The part of a range in which the mask lets any of these rows see something."""
    if extents is not None:
        at = extents[0] + batch.to(tl.int64) * extents[1] + head.to(tl.int64) * extents[2] + row * extents[3]
        begin = tl.maximum(begin, tl.min(tl.load(at, inside, 2**30)))
        end = tl.minimum(end, tl.max(tl.load(at + 1, inside, 0)))
    return begin, end
