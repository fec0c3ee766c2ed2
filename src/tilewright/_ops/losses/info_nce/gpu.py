"""InfoNCE in Triton. A program takes one run of one query's negatives, and a second kernel merges the runs."""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from tilewright._kernels.gpu.dependent_launch import await_earlier_kernels
from tilewright._kernels.gpu.launch import launcher
from tilewright._kernels.gpu.math import LARGEST, aligned, exp
from tilewright._kernels.gpu.tiles import Tile
from tilewright._runtime.layout import alignment, ceil_div, next_power_of_2
from tilewright._runtime.targets import target_of

_FORWARD = {"nvidia": Tile(elements=4096, threads=64), "default": Tile(elements=4096, threads=256)}
_MERGE = {"default": Tile(elements=2048, threads=256)}
_BACKWARD = {"nvidia": Tile(elements=8192, threads=256), "default": Tile(elements=2048, threads=256)}


@triton.jit
def _vector(source: tl.tensor, row: tl.tensor, column: tl.tensor, width: tl.tensor) -> tl.tensor:
    return tl.load(source + row * width + column, column < width, 0.0).to(tl.float32)


@triton.jit(do_not_specialize=["batch_stride", "key_stride", "count", "width", "runs"])
def tw_info_nce_loss_scores(
    query: tl.tensor,
    negatives: tl.tensor,
    scores: tl.tensor,
    run_sums: tl.tensor,
    key_sums: tl.tensor,
    batch_stride: tl.tensor,
    key_stride: tl.tensor,
    count: tl.tensor,
    width: tl.tensor,
    runs: tl.tensor,
    scale: tl.tensor,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    ALIGN: tl.constexpr,
    WIDE: tl.constexpr,
) -> None:
    """A run's scores and their max; and relative to that, the sums of their exponentials and of its weighted keys."""
    await_earlier_kernels()
    width, program = aligned(width, ALIGN), tl.program_id(0).to(tl.int64)
    b, key = (tl.program_id(0) // runs).to(tl.int64), (tl.program_id(0) % runs).to(tl.int64) * ROWS
    key += tl.arange(0, ROWS)[:, None]
    negatives += b * aligned(batch_stride, ALIGN) + key * aligned(key_stride, ALIGN)
    lane = tl.arange(0, BLOCK)[None, :]
    first_keys = tl.load(negatives + lane, (key < count) & (lane < width), 0.0)
    # Loaded as a single row, the query would force the keys into its own layout, of one element a thread.
    column = tl.broadcast_to(lane, (ROWS, BLOCK))
    products = first_keys.to(tl.float32) * _vector(query, b, column, width)
    if WIDE:
        for first in range(BLOCK, width, BLOCK):
            keys = tl.load(negatives + first + lane, (key < count) & (first + lane < width), 0.0).to(tl.float32)
            products += keys * _vector(query, b, first + column, width)
    run_scores = tl.where(key < count, tl.sum(products, 1, keep_dims=True) * scale, float("-inf"))
    max_score = tl.maximum(tl.max(run_scores), -LARGEST)
    exps = exp(run_scores - max_score)
    tl.store(scores + b * count + key, run_scores, key < count)
    tl.store(run_sums + 2 * program, max_score)
    tl.store(run_sums + 2 * program + 1, tl.sum(exps))
    if key_sums is not None:
        key_sums += program * width
        tl.store(key_sums + lane, tl.sum(first_keys.to(tl.float32) * exps, 0, keep_dims=True), lane < width)
        if WIDE:
            for first in range(BLOCK, width, BLOCK):  # out of the cache
                keys = tl.load(negatives + first + lane, (key < count) & (first + lane < width), 0.0).to(tl.float32)
                tl.store(key_sums + first + lane, tl.sum(keys * exps, 0, keep_dims=True), first + lane < width)


@triton.jit(do_not_specialize=["width", "runs"])
def tw_info_nce_loss_merge(
    query: tl.tensor,
    positive: tl.tensor,
    run_sums: tl.tensor,
    key_sums: tl.tensor,
    losses: tl.tensor,
    summary: tl.tensor,
    unscaled_dquery: tl.tensor,
    width: tl.tensor,
    runs: tl.tensor,
    scale: tl.tensor,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    ALIGN: tl.constexpr,
) -> None:
    await_earlier_kernels()
    width, b = aligned(width, ALIGN), tl.program_id(0).to(tl.int64)
    lane, step = tl.arange(0, BLOCK)[None, :], tl.arange(0, ROWS)[:, None]
    run_sums += 2 * b * runs
    max_scores, sums = tl.full((ROWS, 1), -LARGEST, tl.float32), tl.zeros((ROWS, 1), tl.float32)
    for first in range(0, runs, ROWS):
        run = first + step
        found, added = (
            tl.load(run_sums + 2 * run, run < runs, -LARGEST),
            tl.load(run_sums + 2 * run + 1, run < runs, 0.0),
        )
        higher = tl.maximum(max_scores, found)
        max_scores, sums = higher, sums * exp(max_scores - higher) + added * exp(found - higher)
    products = tl.zeros((1, BLOCK), tl.float32)
    for left in range(0, width, BLOCK):
        products += _vector(query, b, left + lane, width) * _vector(positive, b, left + lane, width)
    positive_score = tl.sum(products) * scale
    max_score = tl.maximum(tl.max(max_scores), positive_score)
    others = tl.sum(sums * exp(max_scores - max_score))
    total = others + exp(positive_score - max_score)
    tl.store(losses + b, max_score - positive_score + tl.log(total))
    tl.store(summary + 3 * b, max_score)
    tl.store(summary + 3 * b + 1, 1.0 / total)
    tl.store(summary + 3 * b + 2, others / total)
    if unscaled_dquery is not None:
        for left in range(0, width, BLOCK):
            column, weighted = left + lane, tl.zeros((ROWS, BLOCK), tl.float32)
            for first in range(0, runs, ROWS):
                run = first + step
                part = tl.load(key_sums + (b * runs + run) * width + column, (run < runs) & (column < width), 0.0)
                weighted += part * exp(tl.load(run_sums + 2 * run, run < runs, -LARGEST) - max_score)
            result = tl.sum(weighted, 0, keep_dims=True) - others * _vector(positive, b, column, width)
            tl.store(unscaled_dquery + b * width + column, result / total, column < width)


@triton.jit(do_not_specialize=["count", "width", "runs"])
def tw_info_nce_loss_backward(
    grad: tl.tensor,
    query: tl.tensor,
    scores: tl.tensor,
    summary: tl.tensor,
    unscaled_dquery: tl.tensor,
    dquery: tl.tensor,
    dpositive: tl.tensor,
    dnegatives: tl.tensor,
    count: tl.tensor,
    width: tl.tensor,
    runs: tl.tensor,
    scale: tl.tensor,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    ALIGN: tl.constexpr,
) -> None:
    """One block of columns of one run. The first run also has the query and the positive."""
    await_earlier_kernels()
    width, program = aligned(width, ALIGN), tl.program_id(0)
    blocks = tl.cdiv(width, BLOCK)
    column = (program % blocks).to(width.dtype) * BLOCK + tl.arange(0, BLOCK)[None, :]
    b, run = (program // blocks // runs).to(tl.int64), (program // blocks % runs).to(tl.int64)
    factor = tl.load(grad + b) * scale
    q = _vector(query, b, column, width) * factor
    if dnegatives is not None:
        key = run * ROWS + tl.arange(0, ROWS)[:, None]
        probs = exp(tl.load(scores + b * count + key, key < count, 0.0) - tl.load(summary + 3 * b))
        probs *= tl.load(summary + 3 * b + 1)
        tl.store(dnegatives + (b * count + key) * width + column, probs * q, (key < count) & (column < width))
    if run == 0:
        tl.store(dpositive + b * width + column, -tl.load(summary + 3 * b + 2) * q, column < width)
        if unscaled_dquery is not None:
            tl.store(dquery + b * width + column, _vector(unscaled_dquery, b, column, width) * factor, column < width)


def _constants(table: dict[str, Tile], query: Tensor, *strides: int) -> dict[str, Any]:
    target, width = target_of(query), query.shape[1]
    wide_loads = alignment(width, *strides) == 8
    tile, threads = target.pick(table)
    tile, block = tile if wide_loads else min(tile, 16 * threads, 2048), min(max(next_power_of_2(width), 32), 128)
    return {"ROWS": tile // block, "BLOCK": block, "ALIGN": 8 if wide_loads else 1, "num_warps": target.warps(threads)}


def info_nce_forward(
    query: Tensor,
    positive: Tensor,
    negatives: Tensor,
    losses: Tensor,
    scores: Tensor,
    summary: Tensor,
    unscaled_dquery: Tensor | None,
    scale: float,
) -> None:
    (batch, count, width), strides = negatives.shape, negatives.stride()[:2]
    constants = _constants(_FORWARD, query, *strides)
    runs = ceil_div(count, constants["ROWS"])
    run_sums, key_sums = (
        losses.new_empty((batch, runs, 2)),
        None if unscaled_dquery is None else losses.new_empty((batch, runs, width)),
    )
    launcher(tw_info_nce_loss_scores, **constants, WIDE=width > constants["BLOCK"])(
        (batch * runs,), query, negatives, scores, run_sums, key_sums, *strides, count, width, runs, scale
    )
    merge = launcher(tw_info_nce_loss_merge, **_constants(_MERGE, query))
    merge((batch,), query, positive, run_sums, key_sums, losses, summary, unscaled_dquery, width, runs, scale)


def info_nce_backward(
    grad: Tensor,
    query: Tensor,
    scores: Tensor,
    summary: Tensor,
    unscaled_dquery: Tensor | None,
    dquery: Tensor | None,
    dpositive: Tensor,
    dnegatives: Tensor | None,
    scale: float,
) -> None:
    constants, (batch, count), width = _constants(_BACKWARD, query), scores.shape, query.shape[1]
    runs = 1 if dnegatives is None else max(1, ceil_div(count, constants["ROWS"]))
    tensors = grad, query, scores, summary, unscaled_dquery, dquery, dpositive, dnegatives
    launcher(tw_info_nce_loss_backward, **constants)(
        (batch * runs * ceil_div(width, constants["BLOCK"]),), *tensors, count, width, runs, scale
    )
