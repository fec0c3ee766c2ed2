"""A stable sort of the tokens' choices by expert.

Few choices take one launch, in which each expert reads them all. More take a counting sort, in three: each chunk of
choices is counted by expert, each expert's counts are summed over the chunks before, and each chunk is put in place.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from tilewright._kernels.gpu.dependent_launch import await_earlier_kernels
from tilewright._kernels.gpu.launch import launcher
from tilewright._kernels.gpu.tiles import Tile
from tilewright._runtime.layout import ceil_div
from tilewright._runtime.targets import target_of

_MOST_IN_ONE_LAUNCH = 1024
_FEW, _SCAN = Tile(elements=512, threads=128), Tile(elements=512, threads=128)
_CHUNK = Tile(elements=128, threads=128)
_AT_ONCE = tl.constexpr(32)  # what a chunk's choices are compared with


class Choices(NamedTuple):
    """The (token, choice) pairs as rows, in order of expert."""

    tokens: Tensor  # each row's token
    positions: Tensor  # (T, top_k): each choice's row
    scales: Tensor  # each row's routing weight, float32; NaN if its expert does not exist


@triton.jit
def _load_experts(
    ids: tl.tensor, choice: tl.tensor, count: tl.tensor, experts: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """Each choice's expert, with 0 for one that does not exist and `experts` past the end; and whether it exists."""
    wanted = tl.load(ids + choice, choice < count, 0).to(tl.int64)
    exists = (wanted >= 0) & (wanted < experts)
    return tl.where(choice < count, tl.where(exists, wanted, 0).to(tl.int32), experts), exists


@triton.jit
def _place(
    choices: Choices,
    weights: tl.tensor,
    choice: tl.tensor,
    row: tl.tensor,
    top_k: tl.tensor,
    exists: tl.tensor,
    wanted: tl.tensor,
) -> None:
    weight = tl.load(weights + choice, wanted, 0.0).to(tl.float32)
    tl.store(choices.positions + choice, row, wanted)
    tl.store(choices.tokens + row, choice // top_k, wanted)
    tl.store(choices.scales + row, tl.where(exists, weight, float("nan")), wanted)


@triton.jit(do_not_specialize=["count", "top_k"])
def tw_experts_sort(
    ids: tl.tensor,
    weights: tl.tensor,
    sizes: tl.tensor,
    tokens: tl.tensor,
    positions: tl.tensor,
    scales: tl.tensor,
    count: tl.tensor,
    top_k: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """One expert finds where its rows start, and then takes its choices in order. No program waits for another."""
    expert, experts = tl.program_id(0), tl.num_programs(0)
    earlier = tl.zeros((BLOCK,), tl.int32)
    for first in range(0, count, BLOCK):
        earlier += (_load_experts(ids, first + tl.arange(0, BLOCK), count, experts)[0] < expert).to(tl.int32)
    start = tl.sum(earlier)
    end = start
    for first in range(0, count, BLOCK):
        choice = first + tl.arange(0, BLOCK)
        chosen, exists = _load_experts(ids, choice, count, experts)
        mine = chosen == expert
        row = end + tl.cumsum(mine.to(tl.int32), 0) - 1
        _place(Choices(tokens, positions, scales), weights, choice, row, top_k, exists, mine)
        end += tl.sum(mine.to(tl.int32))
    tl.store(sizes + expert, end - start)


@triton.jit(do_not_specialize=["count", "experts"])
def tw_experts_count(
    ids: tl.tensor, counts: tl.tensor, count: tl.tensor, experts: tl.tensor, CHUNK: tl.constexpr
) -> None:
    """Fills a chunk's column of `counts`, (experts, chunks)."""
    await_earlier_kernels()
    chunk = tl.program_id(0)
    chosen = _load_experts(ids, chunk * CHUNK + tl.arange(0, CHUNK), count, experts)[0]
    for first in range(0, experts, _AT_ONCE):
        expert = first + tl.arange(0, _AT_ONCE)
        found = tl.sum((expert[:, None] == chosen[None, :]).to(tl.int32), 1)
        tl.store(counts + expert.to(tl.int64) * tl.num_programs(0) + chunk, found, expert < experts)


@triton.jit(do_not_specialize=["chunks"])
def tw_experts_scan(
    counts: tl.tensor, before: tl.tensor, sizes: tl.tensor, chunks: tl.tensor, BLOCK: tl.constexpr
) -> None:
    await_earlier_kernels()
    start, size = tl.program_id(0).to(tl.int64) * chunks, 0
    for first in range(0, chunks, BLOCK):
        chunk = first + tl.arange(0, BLOCK)
        found = tl.load(counts + start + chunk, chunk < chunks, 0)
        tl.store(before + start + chunk, size + tl.cumsum(found, 0) - found, chunk < chunks)
        size += tl.sum(found)
    tl.store(sizes + tl.program_id(0), size)


@triton.jit(do_not_specialize=["count", "top_k", "experts"])
def tw_experts_place(
    ids: tl.tensor,
    weights: tl.tensor,
    before: tl.tensor,
    sizes: tl.tensor,
    tokens: tl.tensor,
    positions: tl.tensor,
    scales: tl.tensor,
    count: tl.tensor,
    top_k: tl.tensor,
    experts: tl.tensor,
    CHUNK: tl.constexpr,
) -> None:
    """A choice's row follows those of earlier experts, and its own expert's of earlier chunks and of this one."""
    await_earlier_kernels()
    chunk = tl.program_id(0)
    choice = chunk * CHUNK + tl.arange(0, CHUNK)
    chosen, exists = _load_experts(ids, choice, count, experts)
    row = tl.load(before + chosen.to(tl.int64) * tl.num_programs(0) + chunk, choice < count, 0)
    ahead = tl.zeros((CHUNK, _AT_ONCE), tl.int32)
    for first in tl.static_range(0, CHUNK, _AT_ONCE):
        other = (chunk * CHUNK + first + tl.arange(0, _AT_ONCE))[None, :]
        alike = _load_experts(ids, other, count, experts)[0] == chosen[:, None]
        ahead += (alike & (other < choice[:, None])).to(tl.int32)
    for first in range(0, experts, _AT_ONCE):
        expert = (first + tl.arange(0, _AT_ONCE))[None, :]
        ahead += tl.where(expert < chosen[:, None], tl.load(sizes + expert, expert < experts, 0).to(tl.int32), 0)
    _place(Choices(tokens, positions, scales), weights, choice, row + tl.sum(ahead, 1), top_k, exists, choice < count)


def sort_by_expert(ids: Tensor, weights: Tensor, experts: int) -> tuple[Tensor, Choices]:
    """The size of each expert's group, and its rows."""
    ids, weights = ids.contiguous(), weights.contiguous()
    count, top_k, target = ids.numel(), ids.shape[1], target_of(ids)
    sizes, tokens = ids.new_empty(experts, dtype=torch.int64), ids.new_empty(count, dtype=torch.int32)
    choices = Choices(tokens, ids.new_empty(ids.shape, dtype=torch.int32), ids.new_empty(count, dtype=torch.float32))
    if count <= _MOST_IN_ONE_LAUNCH:
        sort = launcher(tw_experts_sort, BLOCK=_FEW.elements, num_warps=target.warps(_FEW.threads))
        sort((experts,), ids, weights, sizes, *choices, count, top_k)
        return sizes, choices
    chunks, warps = ceil_div(count, _CHUNK.elements), target.warps(_CHUNK.threads)
    counts, before = tokens.new_empty(experts, chunks), tokens.new_empty(experts, chunks)
    launcher(tw_experts_count, CHUNK=_CHUNK.elements, num_warps=warps)((chunks,), ids, counts, count, experts)
    scan = launcher(tw_experts_scan, BLOCK=_SCAN.elements, num_warps=target.warps(_SCAN.threads))
    scan((experts,), counts, before, sizes, chunks)
    place = launcher(tw_experts_place, CHUNK=_CHUNK.elements, num_warps=warps)
    place((chunks,), ids, weights, before, sizes, *choices, count, top_k, experts)
    return sizes, choices
