"""InfoNCE's scores in Triton. A program takes some of one query's negatives, and the first also its positive."""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from tilewright._runtime.gpu_math import aligned, sum_partials
from tilewright._runtime.launch import launcher
from tilewright._runtime.layout import alignment, ceil_div, next_power_of_2
from tilewright._runtime.targets import target_of

_TILE = {"nvidia": (4096, 128), "default": (2048, 256)}  # elements, threads
_TILES_A_RUN = 8  # backward: tiles that share one partial gradient of the query
_RUN_TIME = ["batch_stride", "key_stride", "count", "width", "runs"]


@triton.jit(do_not_specialize=_RUN_TIME)
def _scores(
    query: tl.tensor,
    positive: tl.tensor,
    negatives: tl.tensor,
    scores: tl.tensor,
    batch_stride: tl.tensor,
    key_stride: tl.tensor,
    count: tl.tensor,
    width: tl.tensor,
    runs: tl.tensor,
    scale: tl.tensor,
    KEYS: tl.constexpr,
    BLOCK: tl.constexpr,
    ALIGN: tl.constexpr,
) -> None:
    width, b, run = aligned(width, ALIGN), (tl.program_id(0) // runs).to(tl.int64), tl.program_id(0) % runs
    key = run.to(tl.int64) * KEYS + tl.arange(0, KEYS)[:, None]
    negatives += b * aligned(batch_stride, ALIGN) + key * aligned(key_stride, ALIGN)
    sums, lane = tl.zeros((KEYS, BLOCK), tl.float32), tl.arange(0, BLOCK)[None, :]
    for first in range(0, width, BLOCK):
        column = first + lane
        q = tl.load(query + b * width + column, column < width, 0.0).to(tl.float32)
        sums += q * tl.load(negatives + column, (key < count) & (column < width), 0.0).to(tl.float32)
    tl.store(scores + b * (count + 1) + 1 + key, tl.sum(sums, 1, keep_dims=True) * scale, key < count)
    if run == 0:
        own = tl.zeros((1, BLOCK), tl.float32)
        for first in range(0, width, BLOCK):
            offsets, inside = b * width + first + lane, first + lane < width
            q = tl.load(query + offsets, inside, 0.0).to(tl.float32)
            own += q * tl.load(positive + offsets, inside, 0.0).to(tl.float32)
        tl.store(scores + b * (count + 1), tl.sum(own) * scale)


@triton.jit(do_not_specialize=[*_RUN_TIME, "batch", "run_length"])
def _backward(
    grad: tl.tensor,
    query: tl.tensor,
    positive: tl.tensor,
    negatives: tl.tensor,
    dquery: tl.tensor,
    dpositive: tl.tensor,
    dnegatives: tl.tensor,
    batch_stride: tl.tensor,
    key_stride: tl.tensor,
    count: tl.tensor,
    width: tl.tensor,
    runs: tl.tensor,
    batch: tl.tensor,
    run_length: tl.tensor,
    scale: tl.tensor,
    KEYS: tl.constexpr,
    BLOCK: tl.constexpr,
    ALIGN: tl.constexpr,
) -> None:
    """`dquery` has a row for each run and query."""
    width, program = aligned(width, ALIGN), tl.num_programs(0) - 1 - tl.program_id(0)
    blocks = tl.cdiv(width, BLOCK)
    column = (program % blocks).to(width.dtype) * BLOCK + tl.arange(0, BLOCK)[None, :]
    b, run = (program // blocks // runs).to(tl.int64), (program // blocks % runs).to(tl.int64)
    q = tl.load(query + b * width + column, column < width, 0.0).to(tl.float32)
    grad += b * (count + 1)
    sums = tl.zeros((KEYS, BLOCK), tl.float32)
    for first in range(run * run_length, tl.minimum((run + 1) * run_length, count), KEYS):
        key = first + tl.arange(0, KEYS).to(tl.int64)[:, None]
        inside, slope = (key < count) & (column < width), tl.load(grad + 1 + key, key < count, 0.0) * scale
        offsets = b * aligned(batch_stride, ALIGN) + key * aligned(key_stride, ALIGN) + column
        sums += slope * tl.load(negatives + offsets, inside, 0.0).to(tl.float32)
        if dnegatives is not None:
            tl.store(dnegatives + (b * count + key) * width + column, slope * q, inside)
    total = tl.sum(sums, 0, keep_dims=True)
    if run == 0:
        own = tl.load(grad) * scale
        total += own * tl.load(positive + b * width + column, column < width, 0.0).to(tl.float32)
        tl.store(dpositive + b * width + column, own * q, column < width)
    tl.store(dquery + (run * batch + b) * width + column, total, column < width)


def _tiles(negatives: Tensor) -> dict[str, Any]:
    target, width = target_of(negatives), negatives.shape[2]
    wide_loads = alignment(width, *negatives.stride()[:2]) == 8
    tile, threads = target.pick(_TILE)
    tile, block = tile if wide_loads else tile // 2, min(max(next_power_of_2(width), 32), 256)
    return {"KEYS": tile // block, "BLOCK": block, "ALIGN": 8 if wide_loads else 1, "num_warps": target.warps(threads)}


def info_nce_scores(query: Tensor, positive: Tensor, negatives: Tensor, scores: Tensor, scale: float) -> None:
    tiles, (batch, count, width) = _tiles(negatives), negatives.shape
    runs = max(1, ceil_div(count, tiles["KEYS"]))
    sizes = (*negatives.stride()[:2], count, width, runs)
    launcher(_scores, **tiles)((batch * runs,), query, positive, negatives, scores, *sizes, scale)


def info_nce_scores_backward(
    grad: Tensor,
    query: Tensor,
    positive: Tensor,
    negatives: Tensor,
    dquery: Tensor,
    dpositive: Tensor,
    dnegatives: Tensor | None,
    scale: float,
) -> None:
    tiles, (batch, count, width) = _tiles(negatives), negatives.shape
    run_length = _TILES_A_RUN * tiles["KEYS"]
    runs = max(1, ceil_div(count, run_length))
    partials = dquery if runs == 1 else grad.new_empty(runs, batch * width)
    grid = (batch * runs * ceil_div(width, tiles["BLOCK"]),)
    sizes = (*negatives.stride()[:2], count, width, runs, batch, run_length)
    launcher(_backward, **tiles)(grid, grad, query, positive, negatives, partials, dpositive, dnegatives, *sizes, scale)
    if runs > 1:
        sum_partials(partials, dquery)
