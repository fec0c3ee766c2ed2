"""Small kernels that run before attention: one divides packed sequences into tiles, one finds a mask's extent."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from tilewright._kernels.gpu.launch import launcher
from tilewright._kernels.gpu.math import aligned, off_by_a_remainder
from tilewright._ops.attention.gpu_tiles import PLAN_FIELDS
from tilewright._runtime.layout import ceil_div

_SLOTS = tl.constexpr(256)


class PackedSequences(NamedTuple):
    """The queries or the keys of a packed call."""

    cu_seqlens: Any  # None for paged keys
    tokens: int
    longest: int  # no sequence has more tokens


@triton.jit
def _count_invalid(cu_seqlens: tl.tensor, sequences: tl.tensor, tokens: tl.tensor, longest: tl.tensor) -> tl.tensor:
    invalid = tl.zeros((_SLOTS,), tl.int32)
    for first in range(0, sequences + 1, _SLOTS):
        i = tl.minimum(first + tl.arange(0, _SLOTS), sequences)
        start, end = tl.load(cu_seqlens + i), tl.load(cu_seqlens + tl.minimum(i + 1, sequences))
        invalid += ((start < 0) | (end < start) | (end > tokens) | (end - start > longest)).to(tl.int32)
    return tl.sum(invalid)


@triton.jit
def _fill(target: tl.tensor, count: tl.tensor, stride: tl.tensor, value: tl.tensor) -> None:
    for first in range(0, count, _SLOTS):
        i = first + tl.arange(0, _SLOTS)
        tl.store(target + i.to(tl.int64) * stride, value, i < count)


@triton.jit(
    do_not_specialize=[
        *("sequences", "tokens", "other_tokens", "longest", "other_longest", "group", "block", "slots"),
        *("heads", "head_dim", "second_head_dim"),
    ],
    do_not_specialize_on_alignment=["cu_seqlens", "other_cu_seqlens"],
)
def tw_attention_plan_tiles(
    plan: tl.tensor,
    cu_seqlens: tl.tensor,
    other_cu_seqlens: tl.tensor,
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
    head_dim: tl.tensor,
    second_head_dim: tl.tensor,
) -> None:
    invalid = _count_invalid(cu_seqlens, sequences, tokens, longest)
    if other_cu_seqlens is not None:
        invalid += _count_invalid(other_cu_seqlens, sequences, other_tokens, other_longest)
    valid = invalid == 0

    # Sequence i's tiles start at slot cu_seqlens[i] * group // block + i, which leaves room for each short last tile.
    slot = tl.program_id(0) * _SLOTS + tl.arange(0, _SLOTS)
    sequence = tl.zeros((_SLOTS,), tl.int32)
    remaining = sequences
    while remaining > 1:
        probe = sequence + remaining // 2
        sequence = tl.where(tl.load(cu_seqlens + probe).to(tl.int64) * group // block + probe <= slot, probe, sequence)
        remaining -= remaining // 2
    following = tl.minimum(sequence + 1, sequences)
    start = tl.load(cu_seqlens + sequence).to(tl.int64)
    length, first = tl.load(cu_seqlens + following) - start, (slot - start * group // block - sequence) * block
    used = valid & (first >= 0) & (first < length * group)
    other_start, other_length = start * 0, start * 0
    if other_cu_seqlens is not None:
        other_start = tl.load(other_cu_seqlens + sequence)
        other_length = tl.load(other_cu_seqlens + following) - other_start
    fields = (sequence, first, start, length, other_start, other_length)
    for field in tl.static_range(6):
        tl.store(plan + slot * PLAN_FIELDS + field, tl.where(used, fields[field], 0), slot < slots)

    # No tile covers the tokens outside every sequence, or any token at all if cu_seqlens is invalid.
    begin = tl.where(valid, tl.load(cu_seqlens), 0).to(tl.int32)
    covered = tl.where(valid, tl.load(cu_seqlens + sequences), 0).to(tl.int32) - begin
    filler = tl.where(valid, 0.0, float("nan"))
    for i in range(tl.program_id(0), tokens - covered, tl.num_programs(0)):
        token = tl.where(i < begin, i, i + covered).to(tl.int64)
        _fill(result + token * heads * head_dim, heads * head_dim, 1, filler)
        if second_result is not None:
            _fill(second_result + token * heads * second_head_dim, heads * second_head_dim, 1, filler)
        if lse is not None:
            _fill(lse + token, heads, tokens, filler - float("inf"))


def plan_tiles(
    own: PackedSequences,
    other: PackedSequences,
    group: int,
    block: int,
    result: Tensor,
    second_result: Tensor | None = None,
    lse: Tensor | None = None,
) -> Tensor:
    """A row for each tile of `block` rows, where a token has `group` rows. Some rows stand for empty tiles.

    The tiles divide `own`. The results, which have heads inside tokens, get zeros where no tile will write.
    An invalid `cu_seqlens` gives no tiles, and NaN throughout.
    """
    (cu_seqlens, tokens, longest), (other_cu_seqlens, other_tokens, other_longest) = own, other
    sequences = cu_seqlens.shape[0] - 1
    slots = tokens * group // block + sequences
    plan = cu_seqlens.new_empty((slots, PLAN_FIELDS.value), dtype=torch.int32)
    lengths = (sequences, tokens, other_tokens, min(longest, tokens), min(other_longest, other_tokens))
    result_sizes = (result.shape[1], result.shape[3], 0 if second_result is None else second_result.shape[3])
    tensors = (plan, cu_seqlens, other_cu_seqlens, result, second_result, lse)
    programs = max(ceil_div(slots, _SLOTS.value), min(tokens, 128))
    launcher(tw_attention_plan_tiles, num_warps=4)((programs,), *tensors, *lengths, group, block, slots, *result_sizes)
    return plan


@triton.jit(do_not_specialize=["heads", "rows", "columns"])
def tw_attention_mask_extents(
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
    pointer, batch_stride, head_stride, row_stride, column_stride = mask
    pointers = pointer + matrix // heads * batch_stride + matrix % heads * head_stride + row[:, None] * row_stride
    begin, end = tl.zeros((ROWS, COLUMNS), tl.int32) + columns, tl.zeros((ROWS, COLUMNS), tl.int32)
    for first in range(0, columns, COLUMNS):
        column = first + tl.arange(0, COLUMNS)[None, :]
        inside = (row < rows)[:, None] & (column < columns)
        value = tl.load(pointers + column.to(tl.int64) * column_stride, inside, 0)
        visible = inside & (value != (float("-inf") if value.dtype.is_floating() else 0))
        begin, end = tl.where(visible, tl.minimum(begin, column), begin), tl.where(visible, column + 1, end)
    target = extents + (matrix * rows + row) * 2
    tl.store(target, tl.min(begin, 1), row < rows)
    tl.store(target + 1, tl.max(end, 1), row < rows)


def find_extents(mask: Tensor) -> tuple[Any, ...]:
    """For each row of a (B, H, rows, columns) mask, its first visible column and one past its last; and strides."""
    batch, heads, rows = (size if stride else 1 for size, stride in zip(mask.shape[:3], mask.stride(), strict=False))
    extents = mask.new_empty((batch, heads, rows, 2), dtype=torch.int32)
    block, step = (64, 32) if mask.stride(2) == 1 else (8, 256)
    launch = launcher(tw_attention_mask_extents, ROWS=block, COLUMNS=step, num_warps=4)
    launch((batch * heads * ceil_div(rows, block),), extents, (mask, *mask.stride()), heads, rows, mask.shape[3])
    strides = 2 * heads * rows * (batch == mask.shape[0]), 2 * rows * (heads > 1), 2 * (rows > 1)
    return extents, *off_by_a_remainder(strides, 2)


@triton.jit
def clip_to_mask(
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
        pointer, batch_stride, head_stride, row_stride = extents
        at = pointer + batch.to(tl.int64) * aligned(batch_stride, 2) + head.to(tl.int64) * aligned(head_stride, 2)
        at += row * aligned(row_stride, 2)
        begin = tl.maximum(begin, tl.min(tl.load(at, inside, 2**30)))
        end = tl.minimum(end, tl.max(tl.load(at + 1, inside, 0)))
    return begin, end
