"""The load-balancing loss in Triton: each run of tokens leaves its sums and counts, and a second kernel adds them."""

import triton
import triton.language as tl
from torch import Tensor

from tilewright._kernels.gpu.dependent_launch import await_earlier_kernels
from tilewright._kernels.gpu.launch import launcher
from tilewright._kernels.gpu.math import aligned
from tilewright._kernels.gpu.tiles import Tile
from tilewright._ops.losses.arguments import check_range
from tilewright._runtime.layout import ceil_div, next_power_of_2
from tilewright._runtime.targets import target_of

_TILE = {"nvidia": Tile(elements=2048, threads=128), "default": Tile(elements=2048, threads=256)}
_RUNS_A_CORE = 6
_MOST_EXPERTS = 1024  # that a program holds; with more, the top-1 choice is made beforehand


@triton.jit(do_not_specialize=["tokens", "experts", "runs"])
def tw_load_balance_loss_count(
    probs: tl.tensor,
    assignment: tl.tensor,
    partials: tl.tensor,
    tokens: tl.tensor,
    experts: tl.tensor,
    runs: tl.tensor,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    ALIGN: tl.constexpr,
) -> None:
    await_earlier_kernels()
    experts, b = aligned(experts, ALIGN), (tl.program_id(0) // runs).to(tl.int64)
    expert = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[None, :]
    sums, counts = tl.zeros((ROWS, BLOCK), tl.float32), tl.zeros((ROWS, BLOCK), tl.float32)
    for first in tl.range((tl.program_id(0) % runs).to(tokens.dtype) * ROWS, tokens, runs * ROWS, num_stages=3):
        token = first + tl.arange(0, ROWS)[:, None]
        source, inside = probs + (b * tokens + token) * experts + expert, (token < tokens) & (expert < experts)
        values = tl.load(source, inside, 0.0, eviction_policy="evict_first").to(tl.float32)
        sums += values
        if assignment is None:
            ranked = tl.where(expert < experts, values, float("-inf"))
            chosen = tl.min(tl.where(ranked == tl.max(ranked, 1, keep_dims=True), expert, BLOCK), 1, keep_dims=True)
            weight = tl.where(token < tokens, 1.0, 0.0)
        else:
            given = tl.load(assignment + b * tokens + token, token < tokens, 0)
            valid = (given >= 0) & (given < experts)
            chosen = tl.where(valid, given, 0).to(tl.int32)
            weight = tl.where(valid, tl.where(token < tokens, 1.0, 0.0), float("nan"))
        counts += tl.where(expert == chosen, weight, 0.0)
    partials += tl.program_id(0).to(tl.int64) * 2 * experts + expert
    tl.store(partials, tl.sum(sums, 0, keep_dims=True), expert < experts)
    tl.store(partials + experts, tl.sum(counts, 0, keep_dims=True), expert < experts)


@triton.jit(do_not_specialize=["runs"])
def tw_load_balance_loss_finish(
    partials: tl.tensor,
    losses: tl.tensor,
    dprobs: tl.tensor,
    experts: tl.tensor,
    runs: tl.tensor,
    scale: tl.tensor,
    RUNS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    await_earlier_kernels()
    b, loss = tl.program_id(0).to(tl.int64), tl.zeros((BLOCK,), tl.float32)
    for left in range(0, experts, BLOCK):
        expert = left + tl.arange(0, BLOCK)
        sums, counts = tl.zeros((RUNS, BLOCK), tl.float32), tl.zeros((RUNS, BLOCK), tl.float32)
        for first in range(0, runs, RUNS):
            run = first + tl.arange(0, RUNS)[:, None]
            source, inside = partials + (b * runs + run) * 2 * experts + expert, (run < runs) & (expert < experts)
            sums, counts = sums + tl.load(source, inside, 0.0), counts + tl.load(source + experts, inside, 0.0)
        dprob = tl.sum(counts, 0) * scale
        tl.store(dprobs + b * experts + expert, dprob, expert < experts)
        loss += dprob * tl.sum(sums, 0)
    tl.store(losses + b, tl.sum(loss))


def load_balance_loss(probs: Tensor, assignment: Tensor | None, losses: Tensor, dprobs: Tensor) -> None:
    target, batch, (tokens, experts) = target_of(probs), losses.numel(), probs.shape[-2:]
    if assignment is not None:
        check_range("load_balance_loss", "assignment", assignment, 0, experts - 1)
    elif experts > _MOST_EXPERTS:
        assignment = probs.argmax(-1)
    (tile, threads), align = target.pick(_TILE), 8 if experts % 8 == 0 else 1
    block = min(max(next_power_of_2(experts), 8), _MOST_EXPERTS)
    rows = (tile if align == 8 else tile // 2) // block
    runs = max(1, min(ceil_div(tokens, rows), ceil_div(_RUNS_A_CORE * target.cores, max(batch, 1))))
    partials = losses.new_empty(batch, runs, 2, experts)
    count = launcher(tw_load_balance_loss_count, ROWS=rows, BLOCK=block, ALIGN=align, num_warps=target.warps(threads))
    count((batch * runs, ceil_div(experts, block)), probs, assignment, partials, tokens, experts, runs)
    finish = launcher(tw_load_balance_loss_finish, RUNS=64, BLOCK=64, num_warps=target.warps(512))
    finish((batch,), partials, losses, dprobs, experts, runs, experts / max(tokens, 1) ** 2)
